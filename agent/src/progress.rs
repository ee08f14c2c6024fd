//! What a recording says about itself: when it is armed, while it runs, and at its end.

use std::sync::atomic::Ordering::Relaxed;

use ptagent_analysis::{count, duration, printable};
use ptagent_trigger::Trigger;
use serde_json::json;

use crate::bpf::Counts;
use crate::recorder::Recorder;
use crate::session::Session;
use crate::{console, sys};

const SECOND: u64 = 1_000_000_000;

pub fn armed(session: &Session, recorder: &Recorder, json: bool) {
    let (pids, (recorder, recorder_in_words)) = (Vec::from_iter(session.targets.alive()), recorder.names());
    let threads: usize = session.targets.processes.values().map(|process| process.threads.len()).sum();
    if json {
        let sites = session.probes.rules.entries.len();
        return console::print_json(
            &json!({"event": "armed", "recorder": recorder, "pids": pids, "threads": threads, "sites": sites}),
        );
    }
    let sites = match Vec::from_iter(session.triggers.iter().map(Trigger::site_name)).join(", ") {
        none if none.is_empty() => "no trigger (Ctrl-C or SIGUSR1 takes a snapshot)".into(),
        sites => sites,
    };
    let targets = match pids.len() {
        0 => "waiting for the target".into(),
        1 => count(threads as u64, "thread"),
        processes => format!("{} in {processes} processes", count(threads as u64, "thread")),
    };
    console::print(format!("armed: {}, {targets}, {recorder_in_words}\n", printable(&sites)));
}

/// The slowest call, if every call has been timed.
fn slowest(session: &Session, counts: &[Counts]) -> Option<u64> {
    let all_timed = (0..counts.len()).all(|trigger| session.tuner.timed_every_call(trigger));
    counts.iter().map(|counts| counts.slowest).max().filter(|&slowest| slowest > 0 && all_timed)
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

pub fn status(session: &Session, snapshots: u64) {
    // A COMMAND has the terminal to itself.
    if session.command.is_some() {
        return;
    }
    let (counts, elapsed) = (session.counts(), sys::now() - session.armed_at);
    let mut parts = vec![format!("recording for {} s", elapsed / SECOND)];
    parts.extend((!counts.is_empty()).then(|| count(counts.iter().map(|counts| counts.calls).sum(), "call")));
    parts.extend(slowest(session, &counts).map(|slowest| format!("slowest {}", duration(slowest))));
    parts.push(count(snapshots, "snapshot"));
    parts.extend(session.overhead(&counts).map(|cost| format!("probes {:.2}% of a CPU", percent(cost, elapsed))));
    console::status(&parts.join(", "));
}

/// Watches the probes' cost, a second at a time.
pub struct OverheadLimit {
    percent: f64,
    since: u64,
    cost: u64,
}

impl OverheadLimit {
    pub fn new(percent: f64, session: &Session) -> Self {
        Self { percent, since: session.armed_at, cost: 0 }
    }

    /// Returns a message once the limit is passed.
    pub fn check(&mut self, session: &Session) -> Option<String> {
        let now = Some(sys::now()).filter(|now| now - self.since >= SECOND)?;
        let cost = session.overhead(&session.counts())?;
        let share =
            percent(cost - std::mem::replace(&mut self.cost, cost), now - std::mem::replace(&mut self.since, now));
        (share > self.percent).then(|| {
            format!(
                "detached: the probes cost {share:.1}% of a CPU, above --max-overhead {}; choose a site that runs less often",
                self.percent
            )
        })
    }
}

/// The counts at the end of a run.
pub struct Totals {
    counts: Vec<Counts>,
    hits: u64,
    suppressed: u64,
    elapsed: u64,
}

impl Totals {
    /// Disarms the session.
    pub fn settle(session: &mut Session) -> Self {
        let (counts, control) = (session.disarm(), session.kernel.control());
        let (suppressed, passed) = (control.suppressed.load(Relaxed), control.passed.load(Relaxed));
        Self { counts, hits: suppressed + passed, suppressed, elapsed: sys::now() - session.armed_at }
    }

    pub fn print(&self, session: &Session, snapshots: u64, json: bool) {
        let sum = |field: fn(&Counts) -> u64| self.counts.iter().map(field).sum::<u64>();
        let (calls, untimed, unreadable) = (sum(|it| it.calls), sum(|it| it.untimed), sum(|it| it.unreadable));
        let (lost, late) = (session.kernel.control().lost.load(Relaxed), session.late);
        let (slowest, overhead) = (slowest(session, &self.counts), session.overhead(&self.counts));
        for (_, trigger) in
            (0..).zip(&*session.triggers).filter(|&(index, _)| session.probes.rules.of(index).next().is_none())
        {
            log::warn!(
                "{} was never found in a target; `ptagent list` shows the sites",
                printable(&trigger.site_name())
            );
        }
        if late.times > 0 {
            log::warn!(
                "{} ran for up to {} before the probes were in place; calls that ended by then were not seen",
                match late.times {
                    1 => "a new process or library".into(),
                    times => format!("{times} new processes or libraries"),
                },
                duration(late.longest)
            );
        }
        if json {
            let lazy = (0..self.counts.len()).any(|trigger| session.tuner.is_lazy(trigger));
            return console::print_json(&json!({
                "event": "summary", "calls": calls, "hits": self.hits, "snapshots": snapshots,
                "suppressed": self.suppressed, "untimed": untimed, "lost": lost, "unreadable": unreadable,
                "late_attaches": late.times, "timing": if lazy { "lazy" } else { "exact" }, "slowest_ns": slowest,
                "probe_cost_ns": overhead, "elapsed_ns": self.elapsed,
            }));
        }
        let mut parts = vec![count(calls, "call"), count(self.hits, "hit"), count(snapshots, "snapshot")];
        let troubles =
            [(self.suppressed, "suppressed"), (untimed, "untimed"), (unreadable, "unreadable"), (lost, "lost")];
        parts
            .extend(troubles.iter().filter(|(number, _)| *number > 0).map(|(number, what)| format!("{number} {what}")));
        parts.extend(slowest.map(|slowest| format!("slowest {}", duration(slowest))));
        parts.extend(overhead.filter(|_| calls > 0).map(|cost| {
            format!(
                "probes cost about {} a call ({:.2}% of a CPU)",
                duration(cost / calls),
                percent(cost, self.elapsed)
            )
        }));
        console::print(format!("summary: {}\n", parts.join(", ")));
    }
}
