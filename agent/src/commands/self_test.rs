//! Records a workload whose calls are known, as a user would, and checks the report against them.

use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ptagent_analysis::{InputOptions, duration};
use serde_json::Value;

const NAP: Duration = Duration::from_millis(60);
const SPIN: Duration = Duration::from_millis(20);
const DEPTH: u32 = 14;
/// The calls that `known_tree(DEPTH)` makes, its own among them.
const TREE_CALLS: u64 = 1219;
const LEAF_CALLS: u64 = 1000;
/// By how much the recording's time for the nap may differ from the workload's own, beyond a twentieth.
const CLOCK_SLACK: Duration = Duration::from_millis(1);

#[inline(never)]
fn known_tree(depth: u32) -> u32 {
    if depth < 2 { depth } else { black_box(known_tree(depth - 1)) + black_box(known_tree(depth - 2)) }
}

#[inline(never)]
fn known_leaf(value: u64) -> u64 {
    black_box(value ^ 0x5e1f_7e57)
}

#[inline(never)]
fn known_spin() {
    let began = Instant::now();
    while began.elapsed() < SPIN {
        (0..10_000).fold(1u64, |state, turn| black_box(state.wrapping_mul(31) ^ turn));
    }
}

#[inline(never)]
fn known_nap() -> Duration {
    let began = Instant::now();
    std::thread::sleep(NAP);
    began.elapsed()
}

#[inline(never)]
fn known_call() -> [Duration; 2] {
    black_box(known_tree(black_box(DEPTH)));
    (0..LEAF_CALLS).fold(0, |sum, _| black_box(known_leaf as fn(u64) -> u64)(sum));
    known_spin();
    let began = Instant::now();
    [known_nap(), began.elapsed()]
}

/// Prints how long its nap took, in nanoseconds, as timed from inside and from outside.
pub fn workload() {
    crate::console::print(format!("{:?}\n", known_call().map(|time| time.as_nanos())));
}

/// Says what was found to be right, or fails with what was not.
pub fn run() -> Result<String> {
    let directory = tempfile::tempdir().context("cannot make a temporary directory; set TMPDIR to a writable one")?;
    let own = std::env::current_exe()?;
    let mut record = Command::new(&own);
    // A sidecar's settings, such as where to upload, are not for this run.
    record.env_clear().envs(std::env::var_os("PTAGENT_RECORDER").map(|choice| ("PTAGENT_RECORDER", choice)));
    record
        .args(["--json", "--buffer=16MiB", "--trigger=self_test::known_call:latency>10ms", "-o"])
        .arg(directory.path());
    let output = record.arg("--").arg(&own).args(["doctor", "--workload"]).output()?;
    let printed =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter().collect::<Result<Vec<Value>, _>>()?;
    let path = printed.iter().find_map(|event| event["path"].as_str());
    let (Some(path), Some(nap)) = (path, printed.iter().find_map(|it| Some([it[0].as_u64()?, it[1].as_u64()?]))) else {
        bail!("the workload's slow call was not caught: {}", String::from_utf8_lossy(&output.stderr).trim());
    };
    let snapshot = ptagent_analysis::open(path.as_ref(), &InputOptions::default())?;
    let report = serde_json::to_value(ptagent_analysis::explain(&snapshot)?.report())?;
    check(&report, nap).map_err(|error| {
        let kept = directory.keep();
        anyhow::anyhow!("{error}; use --recorder software if Intel PT is at fault, and report it with {kept:?}")
    })
}

fn check(report: &Value, [nap, around]: [u64; 2]) -> Result<String> {
    let figure = |name: &str, field: &str| {
        let mut functions = report["functions"].as_array().into_iter().flatten();
        let found = functions.find(|function| function["name"].as_str().is_some_and(|it| it.ends_with(name)));
        found.and_then(|function| function[field].as_u64()).unwrap_or(0)
    };
    ensure!(report["gaps"] == 0 && report["coverage"] == 1.0, "only {} of the call was recorded", report["coverage"]);
    let recorded = figure("known_nap", "total_ns");
    let error = nap.saturating_sub(recorded).max(recorded.saturating_sub(around));
    let times = format!("a sleep of {} was recorded as {}", duration(nap), duration(recorded));
    ensure!(error <= nap / 20 + CLOCK_SLACK.as_nanos() as u64, times);
    if report["recorder"] != "pt" {
        ensure!(figure("known_spin", "total_ns") > 0, "no sample found the function that was computing");
        return Ok(format!("the software recorder found the right functions, and {times}"));
    }
    for (name, made) in [("known_call", 1), ("known_tree", TREE_CALLS), ("known_leaf", LEAF_CALLS), ("known_spin", 1)] {
        let decoded = figure(name, "calls");
        ensure!(decoded == made, "Intel PT decoded {decoded} calls of {name}, of which there were {made}");
    }
    Ok(format!("Intel PT decoded all {} known calls with no gap, and {times}", TREE_CALLS + LEAF_CALLS))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_wrong_count_time_or_gap_fails() {
        let report = |tree: u64, nap: u64, gaps: u64| {
            let calls = [("known_call", 1), ("known_tree", tree), ("known_leaf", LEAF_CALLS), ("known_spin", 1)];
            let mut functions = calls.map(|(name, calls)| json!({"name": name, "calls": calls})).to_vec();
            functions.push(json!({"name": "known_nap", "total_ns": nap}));
            json!({"recorder": "pt", "gaps": gaps, "coverage": 1.0, "functions": functions})
        };
        const NAP: u64 = 60_000_000;
        let reports = [(TREE_CALLS, NAP, 0), (TREE_CALLS - 1, NAP, 0), (TREE_CALLS, NAP / 2, 0), (TREE_CALLS, NAP, 1)];
        let passed = reports.map(|(tree, nap, gaps)| check(&report(tree, nap, gaps), [NAP; 2]).is_ok());
        assert_eq!(passed, [true, false, false, false]);
    }
}
