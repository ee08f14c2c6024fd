//! Planted causes of slowness, which the first five lines of the report must name; and the README's own example.

mod comparisons;
mod planted;
mod readme;

use ptagent_tests::{require, run_suite};

fn main() {
    run_suite(&[planted::TESTS, comparisons::TESTS, readme::TESTS], || {
        require(rustix::process::geteuid().is_root(), "recording needs root")
    });
}
