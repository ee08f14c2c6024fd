//! From a hit in the kernel to a stopped recording, while every CPU is busy.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyhow::{Context, Result, ensure};

use super::target::Step;
use super::tool::{Rig, Tool};
use super::{FUNCTIONS, OTHER_SYSCALL};
use crate::bench::report;

/// ptagent explains snapshots at low priority, and suppresses hits once 64 are waiting. So it gets an idle machine to
/// catch up on after each burst.
const HITS_IN_BURST: usize = 50;
const BURSTS: usize = 3;
/// The target works on between hits, as a service would, and so does not hand its CPU to the tool.
const SPACING_MS: u32 = 20;

fn while_busy<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (cpus, done) = (report::cpus()?, AtomicBool::new(false));
    thread::scope(|scope| {
        for _ in 0..cpus {
            // With no `spin_loop` hint: a hypervisor takes the CPU away from a guest that pauses.
            scope.spawn(|| while !std::hint::black_box(&done).load(Relaxed) {});
        }
        let result = work();
        done.store(true, Relaxed);
        result
    })
}

/// Microseconds, for each hit.
pub fn measure(rig: &Rig, tool: Tool) -> Result<Vec<f64>> {
    let (site, mut target) = (FUNCTIONS[0].0, rig.target()?);
    let armed = rig.arm(tool, site, &target, true)?;
    let spacing = Step::Fast(OTHER_SYSCALL, SPACING_MS);
    let burst = [[spacing, Step::Slow(site)].repeat(HITS_IN_BURST), vec![spacing]].concat();
    let mut delays = Vec::new();
    for _ in 0..BURSTS {
        while_busy(|| target.run(&burst))?;
        for hit in 0..HITS_IN_BURST {
            let snapshot =
                armed.next_snapshot().with_context(|| format!("{hit} of {HITS_IN_BURST} hits were frozen"))?;
            delays.push(snapshot["freeze_ns"].as_f64().with_context(|| format!("no freeze_ns in {snapshot}"))? / 1e3);
        }
    }
    for event in armed.finish(target)? {
        ensure!(event["event"] == "summary" && event["hits"] == delays.len(), "after {} hits: {event}", delays.len());
    }
    Ok(delays)
}
