//! Turns the kernel's scheduler records into a snapshot's.

use std::ops::Range;

use ptagent_common::flight::{self, sched};
use ptagent_snapshot::{Sched, SchedKind};
use rustc_hash::FxHashMap;

/// Keeps the records within the window, in order, and adds a `Run` for each thread that was on a CPU before its first
/// record. `watched_since` gives the time from which a thread has been a target, or nothing for one that is unknown.
pub fn normalize(
    mut raw: Vec<flight::Sched>,
    window: &Range<u64>,
    watched_since: impl Fn(u32) -> Option<u64>,
) -> Vec<Sched> {
    raw.sort_by_key(|record| (record.time, record.sequence));
    // For each CPU, the thread on it and the time of its last change.
    let mut cpus = FxHashMap::<u32, (Option<u32>, u64)>::default();
    let mut records = Vec::with_capacity(raw.len());
    for flight::Sched { time, tid, cpu, kind, syscall, .. } in raw.into_iter().filter(|it| it.time >= window.start) {
        let Some(since) = watched_since(tid) else { continue };
        let mut keep = |time, kind: SchedKind, syscall| {
            if time <= window.end {
                records.push(Sched { time, tid, cpu, kind: kind.into(), syscall });
            }
        };
        if kind != sched::WAKE {
            let (running, changed) = cpus.entry(cpu).or_insert((None, window.start));
            if kind != sched::RUN && *running != Some(tid) {
                keep(since.max(*changed).min(time), SchedKind::Run, None);
            }
            (*running, *changed) = ((kind == sched::RUN || kind == sched::RUNNING).then_some(tid), time);
        }
        match kind {
            sched::RUN => keep(time, SchedKind::Run, None),
            sched::PREEMPT => keep(time, SchedKind::Preempt, None),
            sched::BLOCK => keep(time, SchedKind::Block, syscall.try_into().ok()),
            sched::WAKE => keep(time, SchedKind::Wake, None),
            sched::EXIT => keep(time, SchedKind::Exit, None),
            _ => {}
        }
    }
    records.sort_by_key(|record| record.time);
    records
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normalized(raw: &[(u64, u32, u32, u32)]) -> Vec<(u64, u32, SchedKind)> {
        let record = |&(time, tid, cpu, kind)| flight::Sched { sequence: time, time, tid, cpu, kind, syscall: -1 };
        let since = |tid| [(1, 0), (2, 0), (3, 130)].into_iter().find(|it| it.0 == tid).map(|it| it.1);
        let records = normalize(raw.iter().map(record).collect(), &(100..200), since);
        records.iter().map(|record| (record.time, record.tid, record.kind())).collect()
    }

    #[test]
    fn a_thread_that_never_switched_ran_throughout() {
        assert_eq!(normalized(&[(205, 1, 0, sched::RUNNING)]), [(100, 1, SchedKind::Run)]);
    }

    #[test]
    fn a_thread_that_got_its_cpu_after_the_freeze_did_not() {
        assert_eq!(normalized(&[(202, 1, 0, sched::RUN), (205, 1, 0, sched::RUNNING)]), []);
    }

    #[test]
    fn nothing_is_claimed_of_a_thread_before_it_was_a_target() {
        let records = normalized(&[(150, 3, 0, sched::BLOCK), (160, 9, 0, sched::RUN), (90, 2, 1, sched::WAKE)]);
        assert_eq!(records, [(130, 3, SchedKind::Run), (150, 3, SchedKind::Block)]);
    }
}
