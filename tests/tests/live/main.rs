//! The shipped binary against the running kernel, with the software recorder.

mod accuracy;
mod bad_input;
mod blame;
mod commands;
mod conditions;
mod examples;
mod harm;
mod names;
mod options;
mod targets;

use ptagent_tests::{in_vm, require, run_suite};

fn main() {
    let mut modules = vec![
        blame::TESTS,
        examples::TESTS,
        conditions::TESTS,
        names::TESTS,
        harm::TESTS,
        targets::TESTS,
        options::TESTS,
        commands::TESTS,
        bad_input::TESTS,
        accuracy::TESTS,
    ];
    if !in_vm() {
        modules.extend([blame::WITH_HOST_TOOLS, names::WITH_HOST_TOOLS]);
    }
    run_suite(&modules, || require(rustix::process::geteuid().is_root(), "recording needs root"));
}
