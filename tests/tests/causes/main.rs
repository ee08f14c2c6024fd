//! Planted causes of slowness, which the first five lines of the report must name.

mod comparisons;
mod planted;

use ptagent_tests::{require, run_suite};

fn main() {
    run_suite(&[planted::TESTS, comparisons::TESTS], || {
        require(rustix::process::geteuid().is_root(), "recording needs root")
    });
}
