//! The agent left on unattended: settings, metrics, disk, uploads and faults.

fn main() {
    ptagent_tests::run_suite(&[], || {});
}
