//! What one tool costs while it watches one hot site.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::target::{Site, Step, Target};
use super::tool::{Rig, Tool};
use super::{OTHER_SYSCALL, WATCHED_SYSCALL};

/// `--timing auto` decides within half a second.
const DECIDING_MS: u32 = 700;
const BRIEF_MS: u32 = 60;
pub const STEADY_MS: u32 = 400;

pub struct Cost {
    /// Nanoseconds of the target's CPU time, for each call.
    pub added: f64,
    /// The same for a process that is no target, in the watched system call and in another. Only if one is watched.
    pub added_to_others: Vec<f64>,
    /// Of one CPU.
    pub cpu_percent: f64,
    pub resident_mb: f64,
    pub ms_to_arm: f64,
    pub was_lazy: bool,
}

fn time_calls(target: &mut Target, site: Site) -> Result<f64> {
    Ok(target.run(&[Step::Fast(site, BRIEF_MS)])?.cpu_ns_per_call())
}

pub fn measure(rig: &Rig, tool: Tool, site: Site) -> Result<Cost> {
    let (mut target, mut other) = (rig.target()?, rig.target()?);
    let others_sites: &[Site] = if site == WATCHED_SYSCALL { &[WATCHED_SYSCALL, OTHER_SYSCALL] } else { &[] };
    let mut time_others = || others_sites.iter().map(|&site| time_calls(&mut other, site)).collect::<Result<Vec<_>>>();
    let (untraced, others_untraced) = (time_calls(&mut target, site)?, time_others()?);

    // A slow call at each end shows that the tool was armed when it said so, and still judges calls when lazy.
    let armed = rig.arm(tool, site, &target, false)?;
    let first = target.run(&[Step::Slow(site)])?;
    armed.next_snapshot()?;
    let has_to_decide = tool == Tool::Ptagent && site != WATCHED_SYSCALL;
    let warm_up = target.run(&[Step::Fast(site, if has_to_decide { DECIDING_MS } else { BRIEF_MS })])?;

    let (began, cpu_before) = (Instant::now(), HashMap::<_, _>::from_iter(armed.cpu_times()?));
    let steady = target.run(&[Step::Fast(site, STEADY_MS)])?;
    let cpu: u64 = armed.cpu_times()?.iter().map(|(tid, time)| time - cpu_before.get(tid).unwrap_or(&0)).sum();
    let cpu_percent = 100.0 * cpu as f64 / began.elapsed().as_nanos() as f64;
    let resident_mb = armed.resident_bytes()? as f64 / 1e6;
    let added_to_others = time_others()?.iter().zip(others_untraced).map(|(traced, before)| traced - before).collect();
    let last = target.run(&[Step::Slow(site)])?;

    let ms_to_arm = armed.time_to_arm.as_secs_f64() * 1e3;
    let events = armed.finish(target)?;
    let made = [first, warm_up, steady, last];
    let (hits, was_lazy) = if tool == Tool::Bpftrace {
        // Counting calls would add to bpftrace's cost, so it is checked by its hits alone.
        (1 + events.len() as u64, false)
    } else {
        let summary = events.last().context("there is no summary")?;
        let calls: u64 = made.iter().map(|totals| totals.calls).sum();
        ensure!(summary["calls"] == calls, "the target made {calls} calls, but the summary is {summary}");
        (summary["hits"].as_u64().context("the summary has no hits")?, summary["timing"] == "lazy")
    };
    let possible = 2..=made.iter().map(|totals| totals.possible_hits).sum();
    ensure!(possible.contains(&hits), "{hits} hits, where the target's own clock allows {possible:?}");
    let added = steady.cpu_ns_per_call() - untraced;
    Ok(Cost { added, added_to_others, cpu_percent, resident_mb, ms_to_arm, was_lazy })
}
