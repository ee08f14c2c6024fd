//! Planted causes that both recorders must name.

use serde_json::Value;

use crate::{Finished, Ptagent, Recording, Running, in_vm, number, words, workload};

pub const TRIGGER: [&str; 2] = ["--trigger", "func:latency>20ms"];

/// One slow call, caught with default settings.
pub struct Caught {
    pub snapshot: Value,
    /// The first five lines of its report.
    pub lead: String,
    /// What the program printed.
    pub printed: Finished,
}

/// Runs a scenario of causes.c ahead of whatever else the machine is doing. `meanwhile` is called once it is armed, and
/// must let it go.
pub fn catch(ptagent: &Ptagent, wrapper: &[&str], scenario: &str, meanwhile: impl FnOnce(&mut Running)) -> Caught {
    // An emulated agent is slow enough to be the cause itself, so it has the other CPU.
    let first = if in_vm() { &["taskset", "1"][..] } else { &["nice", "-n", "-20"] };
    let mut target = Running::held(&[first, wrapper, &[&workload("causes"), scenario]].concat());
    let mut agent = ptagent.arm(&[&["-p", &target.pid()], &TRIGGER[..]].concat());
    meanwhile(&mut target);
    target.wait_for("done");
    let (printed, snapshot) = (target.finish().expect_status(0), Recording::of(&mut agent).expect_hits(1).clone());
    let report = ptagent.run(&["report", snapshot["path"].as_str().unwrap()]).expect_status(0);
    Caught { snapshot, lead: report.lines[..5].join("\n"), printed }
}

impl Caught {
    #[track_caller]
    pub fn expect_cause(&self, kind: &str, words: &[&str]) {
        assert!(words.iter().all(|word| self.lead.contains(word)), "{words:?} are not all in\n{}", self.lead);
        assert_eq!(self.snapshot["cause"]["kind"], kind, "{}", self.lead);
    }
}

pub fn a_cpu_loop(ptagent: &Ptagent) -> Caught {
    let caught = catch(ptagent, &[], "computes", Running::go);
    caught.expect_cause("code", &["chiefly computing", "crunch < func"]);
    caught
}

pub fn a_sleep(ptagent: &Ptagent) -> Caught {
    let caught = catch(ptagent, &[], "sleeps", Running::go);
    caught.expect_cause("blocked", &["chiefly blocked in clock_nanosleep", "back_off", "woken by the kernel"]);
    caught
}

pub fn a_contended_mutex(ptagent: &Ptagent) -> Caught {
    let caught = catch(ptagent, &[], "contends", Running::go);
    let words_in_lead = ["blocked in futex", "mutex_lock < update_table", "compactor ended", "rebuild_index < compact"];
    caught.expect_cause("blocked", &words_in_lead);
    let waker = &caught.snapshot["waker"];
    assert!(words(&waker["stack"]).contains(&"compact") && waker["meanwhile"]["kind"] == "code", "{waker}");
    assert_eq!(number(&caught.snapshot["cause"]["party"]["tid"]), number(&waker["tid"]));
    caught
}
