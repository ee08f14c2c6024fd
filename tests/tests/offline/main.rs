//! The commands that need no privileges, on saved snapshots and on bad input.

mod bad_input;
mod fixtures;

fn main() {
    ptagent_tests::run_suite(&[fixtures::TESTS, bad_input::TESTS], || {});
}
