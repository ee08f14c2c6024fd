//! Targets in other namespaces and containers, and the image and manifests.

fn main() {
    ptagent_tests::run_suite(&[], || {});
}
