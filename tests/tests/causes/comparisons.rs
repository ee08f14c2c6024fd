//! The slow call against the usual ones, and snapshots against each other.

use ptagent_tests::causes::{TRIGGER, catch};
use ptagent_tests::{Ptagent, Running, Test, number, tests, workload};

pub const TESTS: &[Test] = tests![what_the_fast_calls_never_did_comes_first, a_directory_is_grouped_by_cause];

fn what_the_fast_calls_never_did_comes_first() {
    let caught = catch(&Ptagent::software(), &[], "computes_after_others", Running::go);
    caught.expect_cause("code", &["crunch: not in the", "samples of other calls"]);
}

fn a_directory_is_grouped_by_cause() {
    let ptagent = Ptagent::software();
    let scenarios = ["sleeps", "contends", "sleeps", "sleeps"];
    let snapshots = scenarios.map(|it| ptagent.record(&TRIGGER, &[&workload("causes"), it]).expect_hits(1).clone());
    std::fs::write(ptagent.path("ptagent-out/0009.ptsnap"), "torn").unwrap();
    let run = ptagent.run(&["report", "--json", "ptagent-out"]).expect_status(0);
    assert!(run.errors.contains("0009.ptsnap"), "{run:#?}");
    let groups = &run.objects()[0]["groups"];
    let worst =
        [0, 2, 3].map(|index| &snapshots[index]).into_iter().max_by_key(|it| number(&it["latency_ns"])).unwrap();
    assert!(
        groups[0]["count"] == 3 && groups[0]["function"] == "nap" && groups[0]["worst"] == worst["path"],
        "{groups}"
    );
    assert!(groups[1]["count"] == 1 && groups[1]["function"] == "update_table" && groups[2].is_null(), "{groups}");
    let text = ptagent.run(&["report", "ptagent-out"]).expect_status(0).text();
    assert!(text.starts_with("4 snapshots in 2 groups\n\n3 x func: blocked in clock_nanosleep in "), "{text}");
    ptagent.run(&["report", "ptagent-out/files"]).expect_error(2, &["holds no snapshot"]);
}
