//! From a hit to its printed report, against `perf report` on a recording of the same call.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use super::report::{self, percentile, verdict};
use crate::cache::{self, Scratch};
use crate::host::{self, set_up};
use crate::vm::Image;
use crate::workspace::Workspace;

const ROUNDS: usize = 3;
/// Times faster than perf.
const GOAL: f64 = 5.0;
/// From arming to a hit that does not come at once. The wait for a rare call is usually far longer.
const WAIT: Duration = Duration::from_secs(3);
/// Ample for the Perfetto trace, which is written after the report.
const PAUSE: Duration = Duration::from_millis(300);
const LARGE_DEBUG_BYTES: u64 = 200_000_000;
const FLAGS: [&str; 6] = ["-O2", "-g", "-Wall", "-Wextra", "-Werror", "-Wl,--build-id"];
/// Both reports must name it.
const CULPRIT: &str = "rebuild_index";

struct Rig<'a> {
    sh: Shell,
    ptagent: &'a Path,
    image: Image,
    /// On a real disk, so that syncing counts.
    scratch: Scratch,
}

pub fn run(workspace: &Workspace, ptagent: &Path) -> Result<()> {
    let rig = Rig { sh: workspace.shell()?, ptagent, image: Image::ensure(workspace)?, scratch: Scratch::new()? };
    let programs = programs(workspace)?;
    let heading = report::heading([Command::new(ptagent), rig.image.host_command("perf")])?;
    let mut rows = Vec::new();
    for (name, title) in [("small", "Small program"), ("large", "200 MB of debug data")] {
        eprintln!("{title}");
        let program = programs.join(name);
        let recording = rig.perf_record(&program)?;
        let rounds = (0..ROUNDS).map(|_| rig.round(&program, &recording)).collect::<Result<Vec<_>>>()?;
        let [perf, bare, first, later, at_once] =
            std::array::from_fn(|measure| percentile(rounds.iter().map(|round| round[measure]), 50));
        for (hit, ours) in [("first hit", first), ("later hit", later), ("hit as soon as armed", at_once)] {
            let [ratio, bare_ratio] = [perf, bare].map(|theirs| format!("{:.1}", theirs / ours));
            let met = verdict(perf / ours >= GOAL);
            let [ours, perf, bare] = [ours, perf, bare].map(|time| format!("{time:.1}"));
            rows.push([format!("{title}, {hit}"), ours, perf, ratio, met, bare, bare_ratio]);
        }
    }
    let met = format!("{GOAL} met");
    let columns = ["Case", "ptagent, ms", "`perf report`, ms", "Ratio", &met, "With `--no-inline`, ms", "Ratio"];
    let method = format!(
        "Wall time, the median of {ROUNDS} rounds. ptagent's runs from the end of a 20 ms call to its printed report, \
         and includes saving and syncing the snapshot in an empty directory. The first hit comes {WAIT:?} after \
         arming.\n\
         perf's is that of `perf report --stdio` alone, on `perf record -F 10000 --call-graph dwarf` of one such \
         call. ptagent shows inlined frames, which `--no-inline` leaves out."
    );
    report::print(&heading, columns, rows, &method);
    Ok(())
}

/// The directory of `small`, and of `large`, which is the same program with many copies of other code.
fn programs(workspace: &Workspace) -> Result<PathBuf> {
    let [main, bulk, header] =
        ["symbols/answer.c", "symbols/bulk.c", "workload.h"].map(|name| workspace.path("tests/workloads").join(name));
    let sources = [&main, &bulk, &header].into_iter().map(|path| cache::contents(path)).collect::<Result<Vec<_>>>()?;
    cache::ensure("answer", (sources, FLAGS, LARGE_DEBUG_BYTES), |entry| {
        let (sh, scratch) = (workspace.shell()?, Scratch::new()?);
        sh.change_dir(scratch.path());
        set_up(cmd!(sh, "cc {FLAGS...} -o {entry}/small {main}"))?;
        set_up(cmd!(sh, "cc {FLAGS...} -c -o bulk.o {bulk}"))?;
        // The linker keeps only one copy of the strings.
        let sizes = cmd!(sh, "size -A bulk.o").read()?;
        let debug = sizes.lines().filter(|line| line.starts_with(".debug_") && !line.contains("_str"));
        let bytes: u64 = debug.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum();
        ensure!(bytes > 0, "bulk.o has no debug data");
        let copies = Vec::from_iter((0..LARGE_DEBUG_BYTES.div_ceil(bytes)).map(|number| format!("part{number}_")));
        for copy in &copies {
            set_up(cmd!(sh, "objcopy --prefix-symbols={copy} bulk.o {copy}"))?;
        }
        set_up(cmd!(sh, "cc {FLAGS...} -fuse-ld=lld -o {entry}/large {copies...} {main}"))
    })
}

/// A process whose output is read by the line. Closing the workload's input ends both it and the agent.
struct Piped {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Piped {
    fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = child.stdout.take().expect("it is piped");
        Ok(Self { child, lines: BufReader::new(output).lines() })
    }

    fn wait_for(&mut self, text: &str) -> Result<String> {
        let found = self.lines.by_ref().map_while(Result::ok).find(|line| line.contains(text));
        found.with_context(|| format!("it ended without printing {text:?}"))
    }

    fn finish(mut self) -> Result<()> {
        self.child.stdin.take();
        self.lines.for_each(drop);
        ensure!(self.child.wait()?.success(), "it failed");
        Ok(())
    }
}

impl Rig<'_> {
    /// Neither tool is to fetch anything.
    fn as_root(&self, tool: &Command) -> Result<Command> {
        let mut command = Command::from(host::as_root(&self.sh)?);
        command.arg("DEBUGINFOD_URLS=").arg(tool.get_program()).args(tool.get_args()).current_dir(self.scratch.path());
        Ok(command)
    }

    fn perf_record(&self, program: &Path) -> Result<PathBuf> {
        let (recording, input) = (self.scratch.path().join("perf.data"), self.scratch.path().join("input"));
        fs::write(&input, "\n")?;
        let mut perf = self.as_root(&self.image.host_command("perf"))?;
        perf.args(["record", "-e", "cpu-clock", "-F", "10000", "--call-graph", "dwarf", "--no-buildid-cache", "-o"]);
        let output = perf.arg(&recording).arg(program).stdin(fs::File::open(input)?).output()?;
        ensure!(output.status.success(), "perf record failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(recording)
    }

    fn perf_report(&self, recording: &Path, options: &[&str]) -> Result<f64> {
        let mut perf = self.as_root(&self.image.host_command("perf"))?;
        let began = Instant::now();
        let output = perf.args(["report", "--stdio", "--input"]).arg(recording).args(options).output()?;
        let took = began.elapsed();
        if !output.status.success() || !String::from_utf8_lossy(&output.stdout).contains(CULPRIT) {
            bail!("perf report did not name {CULPRIT}: {}", String::from_utf8_lossy(&output.stderr));
        }
        Ok(took.as_secs_f64() * 1e3)
    }

    /// One run of the agent, with a hit after each pause.
    fn answers<const N: usize>(&self, program: &Path, pauses: [Duration; N]) -> Result<[f64; N]> {
        let mut target = Piped::start(&mut Command::new(program))?;
        target.wait_for("ready")?;
        let mut agent = self.as_root(&Command::new(self.ptagent))?;
        agent.args([
            "--recorder=software",
            "--count=0",
            "--cooldown=0s",
            "--trigger=request:latency>15ms",
            "-o",
            "out",
        ]);
        let mut agent = Piped::start(agent.args(["-p", &target.child.id().to_string()]))?;
        agent.wait_for("armed")?;
        let mut times = [0.0; N];
        for (time, pause) in times.iter_mut().zip(pauses) {
            thread::sleep(pause);
            target.child.stdin.as_mut().expect("it is piped").write_all(b"\n")?;
            agent.wait_for(CULPRIT)?;
            let printed = SystemTime::now();
            let ended = UNIX_EPOCH + Duration::from_nanos(target.wait_for("ended ")?["ended ".len()..].parse()?);
            *time = printed.duration_since(ended)?.as_secs_f64() * 1e3;
            agent.wait_for("saved")?;
        }
        target.finish()?;
        agent.finish()?;
        set_up(host::as_root(&self.sh)?.args(["rm", "-r"]).arg(self.scratch.path().join("out")))?;
        Ok(times)
    }

    fn round(&self, program: &Path, recording: &Path) -> Result<[f64; 5]> {
        let (perf, bare) = (self.perf_report(recording, &[])?, self.perf_report(recording, &["--no-inline"])?);
        let ([first, later], [at_once]) =
            (self.answers(program, [WAIT, PAUSE])?, self.answers(program, [Duration::ZERO])?);
        Ok([perf, bare, first, later, at_once])
    }
}
