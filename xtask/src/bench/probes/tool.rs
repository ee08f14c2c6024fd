//! ptagent and bpftrace, each given the same job, and each answering in ptagent's JSON events.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use procfs::process::Process;
use serde_json::Value;
use xshell::{Shell, cmd};

use super::THRESHOLD_MS;
use super::memory::{self, Memory};
use super::target::{Site, Target};
use crate::cache::Scratch;
use crate::host::{self, set_up};
use crate::vm::Image;
use crate::workspace::Workspace;

const PATIENCE: Duration = Duration::from_secs(60);
/// Runs in a mount namespace of its own. Only bpftrace needs tracefs. Snapshots go to a tmpfs, so that no file of
/// root's is left behind. The process id is the tool's, even under sudo.
const LAUNCH: &str = r#"mount -t tracefs tracefs "$0" 2>/dev/null || mountpoint -q "$0"
mount -t tmpfs tmpfs "$1"
cd "$1"
shift
echo "{\"event\":\"started\",\"pid\":$$}"
exec "$@""#;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tool {
    Ptagent,
    PtagentExact,
    Bpftrace,
}

/// What starts targets and tools.
pub struct Rig<'a> {
    sh: Shell,
    ptagent: &'a Path,
    image: Image,
    scratch: Scratch,
}

impl<'a> Rig<'a> {
    pub fn new(workspace: &Workspace, ptagent: &'a Path) -> Result<Self> {
        let rig = Self { sh: workspace.shell()?, ptagent, image: Image::ensure(workspace)?, scratch: Scratch::new()? };
        for (name, source) in [("calls", "sidecar/threads.c"), ("peer", "bench/peer.c")] {
            let program = rig.file(name);
            set_up(cmd!(
                rig.sh,
                "cc -O2 -Wall -Wextra -Werror -pthread -static -o {program} tests/workloads/{source}"
            ))?;
        }
        fs::create_dir(rig.file("output"))?;
        Ok(rig)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn programs(&self) -> [Command; 2] {
        [Command::new(self.ptagent), self.image.host_command("bpftrace")]
    }

    pub fn target(&self) -> Result<Target> {
        self.target_with(1)
    }

    pub fn target_with(&self, threads: u32) -> Result<Target> {
        Target::start(&self.file("calls"), threads)
    }

    pub fn memory(&self, armed: &Armed) -> Result<Memory> {
        memory::measure(&self.sh, armed.process.pid)
    }

    /// BEGIN's output is read only once every probe is attached.
    fn script(&self, site: Site, pid: u32) -> String {
        let (name, program) = (site.name(), self.file("calls"));
        // `-p` restricts uprobes in the kernel, but not tracepoints.
        let [entry, exit] = match site {
            Site::Function(_) => ["uprobe", "uretprobe"].map(|kind| format!("{kind}:{program:?}:{name}")),
            Site::Syscall(_) => {
                ["enter", "exit"].map(|end| format!("tracepoint:syscalls:sys_{end}_{name} /pid == {pid}/"))
            }
        };
        format!(
            r#"BEGIN {{ printf("{{\"event\":\"armed\"}}\n"); }}
            {entry} {{ @start[tid] = nsecs(monotonic); }}
            {exit} {{
                $now = nsecs(monotonic);
                $tid = tid;
                $start = @start[$tid];
                if ($start) {{
                    if ($now - $start > {THRESHOLD_MS} * 1000000) {{
                        printf("{{\"event\":\"snapshot\",\"time\":%llu}}\n", $now);
                    }}
                    delete(@start, $tid);
                }}
            }}"#
        )
    }

    /// Returns once `tool` says that it is armed. With `freeze_every_hit`, each hit gives a snapshot event with a
    /// `freeze_ns`.
    pub fn arm(&self, tool: Tool, site: Site, target: &Target, freeze_every_hit: bool) -> Result<Armed> {
        let pid = target.pid().to_string();
        let [mut ptagent, mut bpftrace] = self.programs();
        let program = if tool == Tool::Bpftrace {
            bpftrace.args(["-q", "-B", "none", "-p", &pid, "-e", &self.script(site, target.pid())])
        } else {
            let kind = if matches!(site, Site::Syscall(_)) { "syscall:" } else { "" };
            let trigger = format!("{kind}{}:latency>{THRESHOLD_MS}ms", site.name());
            ptagent.args(["--json", "--count=0", "-p", &pid, "--trigger", &trigger]);
            ptagent.args((tool == Tool::PtagentExact).then_some("--timing=exact"));
            ptagent.args(freeze_every_hit.then_some("--cooldown=0s"))
        };

        let log = self.file("log");
        let mut launch = Command::from(host::as_root(&self.sh)?);
        launch.args(["unshare", "--mount", "sh", "-ec", LAUNCH, "/sys/kernel/tracing"]).arg(self.file("output"));
        launch.arg(program.get_program()).args(program.get_args());
        let mut child = launch.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(File::create(&log)?).spawn()?;
        let mut output = child.stdout.take().expect("it is piped");
        let mut children = vec![child];
        if freeze_every_hit && tool == Tool::Bpftrace {
            let mut peer = Command::from(host::as_root(&self.sh)?.arg(self.file("peer")).arg(&pid));
            let mut peer = peer.stdin(output).stdout(Stdio::piped()).spawn()?;
            output = peer.stdout.take().expect("it is piped");
            children.push(peer);
        }

        let (sender, lines) = channel();
        let mut printed = BufReader::new(output).lines().map_while(Result::ok).filter(|line| !line.is_empty());
        thread::spawn(move || printed.try_for_each(|line| sender.send((Instant::now(), line))));
        let events = Events { lines, log };
        let (started, event) = events.expect("started")?;
        let process = Process::new(serde_json::from_value(event["pid"].clone())?)?;
        let time_to_arm = events.expect("armed")?.0 - started;
        Ok(Armed { children, process, events, time_to_arm })
    }
}

struct Events {
    /// Each with the time at which it was read.
    lines: Receiver<(Instant, String)>,
    log: PathBuf,
}

impl Events {
    /// There is none once the tool has ended.
    fn next(&self) -> Result<Option<(Instant, Value)>> {
        match self.lines.recv_timeout(PATIENCE) {
            Ok((time, line)) => Ok(Some((time, serde_json::from_str(&line).with_context(|| format!("in {line:?}"))?))),
            Err(RecvTimeoutError::Disconnected) => Ok(None),
            Err(RecvTimeoutError::Timeout) => bail!("no event for {PATIENCE:?}\n{}", self.errors()),
        }
    }

    fn expect(&self, kind: &str) -> Result<(Instant, Value)> {
        let event = self.next()?.filter(|(_, event)| event["event"] == kind);
        event.with_context(|| format!("the `{kind}` event did not come\n{}", self.errors()))
    }

    fn errors(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }
}

/// A tool at work. It ends when its target does.
pub struct Armed {
    children: Vec<Child>,
    process: Process,
    events: Events,
    pub time_to_arm: Duration,
}

impl Armed {
    pub fn next_snapshot(&self) -> Result<Value> {
        Ok(self.events.expect("snapshot")?.1)
    }

    /// Nanoseconds, for each living thread by id.
    pub fn cpu_times(&self) -> Result<Vec<(i32, u64)>> {
        let times = self.process.tasks()?.flatten().filter_map(|task| Some((task.tid, task.schedstat().ok()?)));
        let times = Vec::from_iter(times.map(|(tid, stat)| (tid, stat.sum_exec_runtime)));
        ensure!(!times.is_empty(), "this kernel has no /proc/PID/schedstat");
        Ok(times)
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        Ok(self.process.status()?.vmrss.context("the tool has died")? * 1024)
    }

    /// Ends the target, and returns the events that have not been read.
    pub fn finish(self, target: Target) -> Result<Vec<Value>> {
        drop(target);
        let mut rest = Vec::new();
        while let Some((_, event)) = self.events.next()? {
            rest.push(event);
        }
        for mut child in self.children {
            let status = child.wait()?;
            ensure!(status.success(), "the tool failed ({status})\n{}", self.events.errors());
        }
        Ok(rest)
    }
}
