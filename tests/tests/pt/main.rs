//! The shipped binary with Intel PT, under the kernel's own driver, against what the emulated unit says that it traced.

mod capture;
mod interchange;
mod namespaces;
mod programs;
mod stacks;
mod truth;

use ptagent_tests::{kernel_is, require, run_suite};

fn main() {
    let modules = match std::env::var("TEST_VPT").unwrap_or_default().as_str() {
        "" if kernel_is("7.") => vec![capture::EVERY_KERNEL, capture::TESTS, stacks::TESTS],
        "" if kernel_is("6.12.") => {
            vec![capture::EVERY_KERNEL, programs::TESTS, programs::KERNEL, interchange::TESTS, namespaces::TESTS]
        }
        "" => vec![capture::EVERY_KERNEL],
        _ => vec![programs::TESTS],
    };
    run_suite(&modules, || {
        require(std::env::var_os("TEST_TRUTH").is_some(), "it needs the emulated PT unit; use `cargo xtask test`")
    });
}
