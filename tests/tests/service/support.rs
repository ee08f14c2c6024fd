//! What the suite's tests share.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;
use std::time::{Duration, Instant};

use ptagent_snapshot::Snapshot;
use ptagent_tests::{Ptagent, Running, directory, installed};

pub const ENDLESS: [&str; 2] = ["--count=0", "--cooldown=0s"];

/// Returns what it printed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    Running::start(command).finish().expect_status(0).text()
}

/// Compiles the workload, with any further sources.
pub fn compile(program: &Path, sources: &[&Path]) {
    let mut compiler = Command::new(installed("cc"));
    compiler.args(["-O2", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"]).arg(program);
    succeed(compiler.arg(directory().join("workloads/service/daemon.c")).args(sources));
}

pub fn daemon() -> &'static str {
    const PATH: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/daemon");
    static COMPILED: Once = Once::new();
    COMPILED.call_once_force(|_| compile(Path::new(PATH), &[]));
    PATH
}

pub fn held(scenario: &str) -> Running {
    Running::held(&[daemon(), scenario])
}

/// A target that calls `request` and `other` once for each [`step`].
pub fn stepper() -> Running {
    started("steps")
}

pub fn started(scenario: &str) -> Running {
    let mut target = held(scenario);
    target.go();
    target
}

pub fn step(target: &mut Running) {
    target.go();
    target.wait_for("step");
}

/// Arms an agent that takes every hit for as long as it runs.
pub fn watch(ptagent: &Ptagent, target: &Running, options: &[&str]) -> Running {
    ptagent.arm(&[&ENDLESS[..], &["-p", &target.pid()], options].concat())
}

pub fn event(agent: &mut Running, name: &str) -> serde_json::Value {
    serde_json::from_str(&agent.wait_for(&format!(r#""event":"{name}""#))).unwrap()
}

#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// The body of a successful answer.
pub fn curl(arguments: &[&str]) -> Option<Vec<u8>> {
    let mut curl = Command::new(installed("curl"));
    let output =
        curl.args(["--silent", "--fail", "--noproxy", "*", "--max-time", "20"]).args(arguments).output().unwrap();
    output.status.success().then_some(output.stdout)
}

/// The value of a series, written as the agent at the address writes it.
pub fn metric(address: &str, series: &str) -> Option<f64> {
    let text = String::from_utf8(curl(&[&format!("http://{address}/metrics")])?).unwrap();
    text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

/// Every file in the directory and below it, in order.
pub fn files(directory: &Path) -> Vec<PathBuf> {
    let paths = directory.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut paths = Vec::from_iter(paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }));
    paths.sort();
    paths
}

/// Opens each snapshot in the directory, with all the files that it refers to.
pub fn whole_snapshots(directory: &Path) -> Vec<Snapshot> {
    let open = |path: PathBuf| {
        let mut snapshot = Snapshot::open(&path).unwrap();
        snapshot.bundle().unwrap();
        snapshot
    };
    files(directory).into_iter().filter(|path| path.extension().is_some_and(|it| it == "ptsnap")).map(open).collect()
}
