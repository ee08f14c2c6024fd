//! On a loaded machine, with calls 20% either side of the threshold and judged by the program's own clock, there is
//! no false hit and no miss that goes uncounted.

use ptagent_tests::{Ptagent, Recording, Test, in_vm, tests, workload};

pub const TESTS: &[Test] = tests![exact, lazy, auto];

/// Returns the two runs.
fn check(timing: &str) -> [Recording; 2] {
    ["6000", "4000"].map(|microseconds| {
        let calls = if in_vm() { "200" } else { "2000" };
        let options = ["--timing", timing, "-t", "work:latency>5ms", "--warmup=1h"];
        let recording = Ptagent::software().record(&options, &[&workload("accuracy"), calls, microseconds]);
        let [surely, possibly] = ["surely", "possibly"].map(|label| recording.output.figures(label)[0]);
        let [hits, untimed] = ["hits", "untimed"].map(|name| recording.count(name));
        eprint!("[{microseconds} us: {hits} hits and {untimed} untimed, of {surely} to {possibly}] ");
        assert!(hits <= possibly && hits + untimed >= surely, "{recording:#?}");
        assert!(hits > 0 || microseconds == "4000", "{recording:#?}");
        recording
    })
}

fn exact() {
    assert!(check("exact").iter().all(|recording| recording.count("untimed") == 0));
}

fn lazy() {
    assert!(check("lazy").iter().all(|recording| recording.summary["timing"] == "lazy"));
}

fn auto() {
    check("auto");
}
