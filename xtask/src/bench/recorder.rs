//! What the software recorder costs while nothing is slow, against `perf record`, and how densely it samples a slow call.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use super::report::{self, percentile, verdict};
use crate::cache::Scratch;
use crate::host::{self, set_up};
use crate::vm::Image;
use crate::workspace::Workspace;

const ROUNDS: usize = 9;
const MOST_PERCENT: f64 = 1.0;
const MOST_OF_PERF: f64 = 0.1;
const FEWEST_SAMPLES: f64 = 150.0;
/// What a tool writes goes to memory, in a mount namespace of its own.
const IN_MEMORY: &str = r#"mount -t tmpfs tmpfs "$0"; cd "$0"; exec "$@""#;

struct Rig {
    sh: Shell,
    scratch: Scratch,
    program: PathBuf,
}

impl Rig {
    /// What the tool and its command print.
    fn output(&self, tool: &Command, scenario: &str) -> Result<String> {
        let run = host::as_root(&self.sh)?.args(["unshare", "--mount", "sh", "-ec", IN_MEMORY]);
        let run = run.arg(self.scratch.path().join("output")).arg(tool.get_program()).args(tool.get_args());
        let output = run.arg("--").arg(&self.program).arg(scenario).ignore_status().output()?;
        let printed = String::from_utf8(output.stdout)?;
        ensure!(printed.contains("done"), "{tool:?} failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(printed)
    }

    fn round_time(&self, tool: &Command, scenario: &str) -> Result<f64> {
        let printed = self.output(tool, scenario)?;
        Ok(printed.lines().find_map(|line| line.strip_prefix("round ")).context("no time was printed")?.parse()?)
    }
}

pub fn run(workspace: &Workspace, ptagent: &Path) -> Result<()> {
    let (image, scratch, sh) = (Image::ensure(workspace)?, Scratch::new()?, workspace.shell()?);
    let heading = report::heading([Command::new(ptagent), image.host_command("perf")])?;
    let program = scratch.path().join("work");
    set_up(cmd!(sh, "cc -O2 -g -Wall -Wextra -Werror -pthread -o {program} tests/workloads/bench/work.c"))?;
    sh.create_dir(scratch.path().join("output"))?;
    let rig = Rig { sh, scratch, program };
    let mut tools = [Command::new("env"), Command::new(ptagent), image.host_command("perf")];
    tools[1].args(["--json", "--recorder=software", "--count=0", "--cooldown=0s", "--trigger=func:latency>5ms"]);
    tools[2].args([
        "record",
        "--quiet",
        "--output=perf.data",
        "--no-buildid",
        "-e",
        "cpu-clock",
        "-F",
        "10000",
        "--call-graph",
        "dwarf",
    ]);

    let mut rows = Vec::new();
    for (scenario, label) in [("computes", "a thread that computes"), ("switches", "two threads that take turns")] {
        let mut slowdowns = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            let alone = rig.round_time(&tools[0], scenario)?;
            for (tool, slowdowns) in tools[1..].iter().zip(&mut slowdowns) {
                slowdowns.push((rig.round_time(tool, scenario)? / alone - 1.0) * 100.0);
            }
        }
        let [ours, theirs] = slowdowns.map(|slowdowns| percentile(slowdowns, 50));
        let (ratio, label) = (ours / theirs, format!("Slowdown of {label}, %"));
        let is_met = verdict(ours <= MOST_PERCENT && ratio <= MOST_OF_PERF);
        rows.push([label, format!("{ours:.2}"), format!("{theirs:.1}"), format!("{ratio:.3}"), is_met]);
    }
    let printed = rig.output(&tools[1], "stalls")?;
    let events = printed.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let samples = Vec::from_iter(events.filter_map(|event| event["samples"].as_f64()));
    ensure!(!samples.is_empty(), "no slow call was caught: {printed}");
    for (label, percent) in [("median", 50), ("fewest", 1)] {
        let samples = percentile(samples.clone(), percent);
        let label = format!("Samples in a 20 ms call, {label}");
        rows.push([label, samples.to_string(), String::new(), String::new(), verdict(samples >= FEWEST_SAMPLES)]);
    }
    let method = format!(
        "The threshold is 5 ms, and perf is `record -F 10000 --call-graph dwarf`. A slowdown is the median of {ROUNDS} \
         runs, each against a run alone just before it. The targets are {MOST_PERCENT}% and {MOST_OF_PERF} of perf's, \
         and {FEWEST_SAMPLES} samples."
    );
    report::print(&heading, ["Measure", "ptagent", "perf", "Ratio", "Met"], rows, &method);
    Ok(())
}
