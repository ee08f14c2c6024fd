//! Arming, freezing and memory as the target's threads multiply, against bpftrace.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::probes::{COLUMNS, Memory, Rig, Site, Step, Tool, row};
use super::report::{self, percentile, verdict};
use crate::workspace::Workspace;

const THREADS: [u32; 3] = [10, 100, 1000];
const ROUNDS: usize = 7;
const HITS: usize = 5;
const SITE: Site = Site::Function("push");
/// Every thread has made a call by then.
const SETTLING: Duration = Duration::from_millis(600);
const ARMING_GOAL: f64 = 0.5;
const MEMORY_GOAL: f64 = 0.25;

struct Run {
    ms_to_arm: f64,
    memory: Memory,
    /// For each hit: microseconds until it was frozen, and milliseconds until it was reported. Only ptagent has these.
    hits: Vec<[f64; 2]>,
}

fn measure(rig: &Rig, tool: Tool, threads: u32) -> Result<Run> {
    let mut target = rig.target_with(threads)?;
    // It answers once its threads have started.
    target.run(&[Step::Fast(SITE, 0)])?;
    let armed = rig.arm(tool, SITE, &target, tool == Tool::Ptagent)?;
    std::thread::sleep(SETTLING);
    let mut run =
        Run { ms_to_arm: armed.time_to_arm.as_secs_f64() * 1e3, memory: rig.memory(&armed)?, hits: Vec::new() };
    while tool == Tool::Ptagent && run.hits.len() < HITS {
        target.run(&[Step::Slow(SITE)])?;
        let (hit, snapshot) = (Instant::now(), armed.next_snapshot()?);
        let frozen = snapshot["freeze_ns"].as_f64().with_context(|| format!("no freeze_ns in {snapshot}"))?;
        run.hits.push([frozen / 1e3, hit.elapsed().as_secs_f64() * 1e3]);
    }
    armed.finish(target)?;
    Ok(run)
}

pub fn run(workspace: &Workspace, ptagent: &Path) -> Result<()> {
    let rig = Rig::new(workspace, ptagent)?;
    let heading = report::heading(rig.programs())?;
    let mut runs = HashMap::<_, Vec<Run>>::new();
    for round in 1..=ROUNDS {
        eprintln!("Round {round} of {ROUNDS}");
        for (threads, tool) in THREADS.into_iter().flat_map(|it| [(it, Tool::Ptagent), (it, Tool::Bpftrace)]) {
            let run = measure(&rig, tool, threads).with_context(|| format!("{tool:?} with {threads} threads"))?;
            runs.entry((tool, threads)).or_default().push(run);
        }
    }
    let median = |tool, threads, figure: Figure| percentile(runs[&(tool, threads)].iter().flat_map(figure), 50);

    let mut rows = Vec::new();
    for ((name, figure), goal) in FIGURES.into_iter().zip([ARMING_GOAL, MEMORY_GOAL]) {
        rows.extend(THREADS.map(|threads| {
            let both = [Tool::Ptagent, Tool::Bpftrace].map(|tool| median(tool, threads, figure));
            row(&format!("{name}, {threads} threads"), both, Some(goal))
        }));
    }
    let method = format!(
        "Each is the median of {ROUNDS} runs. Memory is what is resident, and the kernel's memory for eBPF maps, less the \
         rings,\n{SETTLING:?} after arming and before any hit."
    );
    report::print(&heading, COLUMNS, rows, &method);

    let growth = FIGURES.map(|(name, figure)| {
        let [few, some, many] = THREADS.map(|threads| median(Tool::Ptagent, threads, figure));
        let [a, b, c, ratio] = [few, some, many, many / few].map(|value| format!("{value:.1}"));
        [name.into(), a, b, c, ratio, verdict(some <= 10.0 * few && many <= 10.0 * some)]
    });
    let columns = ["Measure", "10 threads", "100", "1,000", "Growth", "No faster than the threads"];
    let method = format!("Each run has {HITS} hits. The time to the report is from the end of the slow call.");
    report::print("ptagent alone, with the software recorder", columns, growth.into(), &method);
    Ok(())
}

type Figure = fn(&Run) -> Vec<f64>;

const FIGURES: [(&str, Figure); 5] = [
    ("Start to armed, ms", |run| vec![run.ms_to_arm]),
    ("Idle memory beyond the rings, MB", |run| vec![run.memory.other as f64 / 1e6]),
    ("Rings, MB", |run| vec![run.memory.rings as f64 / 1e6]),
    ("Hit to frozen ring, us", |run| run.hits.iter().map(|hit| hit[0]).collect()),
    ("Hit to report, ms", |run| run.hits.iter().map(|hit| hit[1]).collect()),
];
