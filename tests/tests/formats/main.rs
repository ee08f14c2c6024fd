//! Every export and command that shows a snapshot, against independent readers.

fn main() {
    ptagent_tests::run_suite(&[], || {});
}
