//! Planted causes of slowness, which the first five lines of the report must name.

fn main() {
    ptagent_tests::run_suite(&[], || {});
}
