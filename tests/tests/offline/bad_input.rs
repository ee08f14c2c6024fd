//! Mistakes that are caught before anything is attached, and damaged files.

use ptagent_tests::{Ptagent, Test, tests};

use crate::fixtures::{fixture, report};

pub const TESTS: &[Test] = tests![
    a_bad_trigger_gets_a_caret_and_a_remedy,
    bad_options,
    a_file_that_is_no_snapshot,
    damage_is_refused_or_harmless,
];

fn a_bad_trigger_gets_a_caret_and_a_remedy() {
    for (trigger, remedy) in
        [("f:latency>5", "latency>5ms"), ("f:latency", "quote"), ("f:arg0=1", "=="), ("syscall:fsnyc", "fsync")]
    {
        Ptagent::software().run(&["--trigger", trigger, "-p", "1"]).expect_error(2, &[trigger, "^", remedy]);
    }
}

fn bad_options() {
    let ptagent = Ptagent::software();
    ptagent.run(&["--buffer=2GiB"]).expect_error(2, &["16KiB to 1GiB"]);
    ptagent.run(&["--duration=5"]).expect_error(2, &["unit"]);
    ptagent.run(&["--keep-worst=3", "-t", "f"]).expect_error(2, &["latency"]);
    ptagent.run(&["-t", "f"].repeat(17)).expect_error(2, &["more than 16 triggers"]);
}

fn a_file_that_is_no_snapshot() {
    let ptagent = Ptagent::software();
    ptagent.run(&["report", "missing"]).expect_error(2, &["missing", "check the path"]);
    for contents in ["", "some text"] {
        std::fs::write(ptagent.path("file"), contents).unwrap();
        ptagent.run(&["report", "file"]).expect_error(2, &["damaged or is not a snapshot"]);
    }
}

/// A bit in a part of the archive that nothing reads may change. No other damage may pass.
fn damage_is_refused_or_harmless() {
    let (ptagent, mut random) = (Ptagent::software(), fastrand::Rng::with_seed(1));
    for file in ["v1-pt.ptsnap", "v1-software.ptsnap"].map(fixture) {
        let (intact, expected) = (std::fs::read(&file).unwrap(), report(&ptagent, &file));
        for round in 0..150 {
            let (mut bytes, at) = (intact.clone(), random.usize(..intact.len()));
            if round % 5 == 0 {
                bytes.truncate(at)
            } else {
                bytes[at] ^= 1 << random.u8(..8)
            }
            std::fs::write(ptagent.path("damaged"), bytes).unwrap();
            let run = ptagent.run(&["report", "--json", "damaged"]);
            match run.status {
                0 => assert_eq!(run.objects(), std::slice::from_ref(&expected), "byte {at} of {file}"),
                _ => run.expect_error(2, &["damaged"]),
            }
        }
    }
}
