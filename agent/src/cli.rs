//! The command line.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use humantime::parse_duration;

use crate::probes::timing::Timing;
use crate::recorder::Choice;
use crate::recorder::pt::config::Resolution;
use crate::target::select::Selection;

const EXAMPLES: &str = "\
Examples:
  sudo ptagent -p 4121 --trigger 'OrderBook::match:latency>5ms'
  sudo ptagent --trigger 'syscall:fsync:latency>10ms' -- ./server --port 8080
  ptagent report ptagent-out/0001.ptsnap

Exit status: 0 done; 1 nothing fired; 2 bad usage or input; 3 the host or target cannot be traced, or output failed.";

/// A flight recorder for the one slow call in ten thousand
#[derive(Parser)]
#[command(name = "ptagent", version, args_conflicts_with_subcommands = true, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub record: RecordArgs,
    /// Say more about what goes wrong
    #[arg(help_heading = None::<&str>)]
    #[arg(short, long, global = true, env = "PTAGENT_VERBOSE", value_parser = BoolishValueParser::new())]
    pub verbose: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show a site's latency histogram, what probing it costs, and a trigger to try
    Stat(StatArgs),
    /// List the functions, USDT probes and system calls that can be triggers
    List(ListArgs),
    /// Say what this host can do, and the remedy for what it cannot
    Doctor(DoctorArgs),
    /// Explain a snapshot
    Report(ReportArgs),
    /// Convert a snapshot for another tool
    Export(ExportArgs),
    /// List an Intel PT trace's packets, calls or instructions
    Dump(DumpArgs),
}

#[derive(Args)]
#[command(next_help_heading = "Target (with none, every visible process that has the site)")]
pub struct TargetArgs {
    /// These processes, with their threads and children
    #[arg(short, long, value_name = "PID[,PID]", value_delimiter = ',', env = "PTAGENT_PID", group = "target")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pid: Vec<u32>,
    /// Every process that runs this program, by path or file name
    #[arg(long, value_name = "PATH", env = "PTAGENT_EXE", group = "target")]
    pub exe: Option<PathBuf>,
    /// Every process in this cgroup directory or below it
    #[arg(long, value_name = "PATH", env = "PTAGENT_CGROUP", group = "target")]
    pub cgroup: Option<PathBuf>,
    /// Every visible process that has the site, however many programs that is
    #[arg(long, env = "PTAGENT_ALL", group = "target", value_parser = BoolishValueParser::new())]
    pub all: bool,
    /// Start this command, armed before its first instruction
    #[arg(last = true, value_name = "COMMAND", group = "target")]
    pub command: Vec<OsString>,
    /// Wait for the target or the site to appear, and again after a restart
    #[arg(long, env = "PTAGENT_WAIT", conflicts_with = "pid", value_parser = BoolishValueParser::new())]
    pub wait: bool,
    /// Look for separate debug files here too
    #[arg(long, value_name = "DIR", env = "PTAGENT_DEBUG_DIR")]
    pub debug_dir: Vec<PathBuf>,
}

impl TargetArgs {
    /// Of running processes: a COMMAND is not one yet.
    pub fn selection(&self) -> Selection {
        match self {
            Self { pid, .. } if !pid.is_empty() => Selection::Pids(pid.clone()),
            Self { exe: Some(path), .. } => Selection::Executable(path.clone()),
            Self { cgroup: Some(path), .. } => Selection::Cgroup(path.clone()),
            _ => Selection::WithSite { any_number: self.all },
        }
    }
}

#[derive(Args)]
pub struct RecordArgs {
    /// When to take a snapshot, such as 'func:latency>5ms'; repeat it for "or"
    #[arg(short, long, env = "PTAGENT_TRIGGER")]
    pub trigger: Vec<String>,
    /// Where snapshots go; none is ever overwritten
    #[arg(short, long, value_name = "DIR", default_value = "ptagent-out", env = "PTAGENT_OUTPUT")]
    pub output: PathBuf,
    /// Stop after this many snapshots; 0 is no limit [default: 1, or 0 with --keep-worst]
    #[arg(long, value_name = "N", env = "PTAGENT_COUNT")]
    count: Option<u64>,
    /// Stop after this long, such as 10m
    #[arg(long, value_name = "D", value_parser = parse_duration, env = "PTAGENT_DURATION")]
    pub duration: Option<Duration>,
    /// Suppress hits for this long at first
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "0s", env = "PTAGENT_WARMUP")]
    pub warmup: Duration,
    /// Suppress hits for this long after each snapshot [default: 1s, or 0 with --keep-worst]
    #[arg(long, value_name = "D", value_parser = parse_duration, env = "PTAGENT_COOLDOWN")]
    cooldown: Option<Duration>,
    /// Go on recording for this long after a hit
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "0s", env = "PTAGENT_AFTER")]
    pub after: Duration,
    /// Keep only the snapshots of this run's N slowest calls
    #[arg(long, value_name = "N", env = "PTAGENT_KEEP_WORST")]
    pub keep_worst: Option<NonZeroUsize>,
    /// What records the program
    #[arg(long, value_enum, default_value = "auto", env = "PTAGENT_RECORDER")]
    pub recorder: Choice,
    /// How calls are timed
    #[arg(long, value_enum, default_value = "auto", env = "PTAGENT_TIMING")]
    pub timing: Timing,
    /// Detach if uprobes cost more than this share of one CPU over a second
    #[arg(long, value_name = "PCT", value_parser = parse_percent, env = "PTAGENT_MAX_OVERHEAD")]
    pub max_overhead: Option<f64>,
    /// Intel PT: each CPU's ring, rounded up to a power of two
    #[arg(long, value_name = "SIZE", value_parser = parse_buffer, default_value = "4MiB", env = "PTAGENT_BUFFER")]
    pub buffer: usize,
    /// Intel PT: how finely calls are timed
    #[arg(long, value_enum, default_value = "normal", env = "PTAGENT_RESOLUTION")]
    pub resolution: Resolution,
    /// Intel PT: trace kernel code too
    #[arg(long, env = "PTAGENT_KERNEL", conflicts_with = "filter", value_parser = BoolishValueParser::new())]
    pub kernel: bool,
    /// Intel PT: trace only within this function, or 0xSTART-0xEND of the executable
    #[arg(long, value_name = "RANGE", env = "PTAGENT_FILTER")]
    pub filter: Vec<String>,
    /// Intel PT: keep the whole run, up to 2GiB of trace, not only the end of it
    #[arg(long, env = "PTAGENT_FULL", value_parser = BoolishValueParser::new())]
    pub full: bool,
    /// Print one JSON object a line
    #[arg(long, env = "PTAGENT_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
    #[command(flatten)]
    pub target: TargetArgs,
}

impl RecordArgs {
    /// There is none if there is no limit.
    pub fn count(&self) -> Option<u64> {
        Some(self.count.unwrap_or(self.keep_worst.is_none().into())).filter(|&count| count != 0)
    }

    pub fn cooldown(&self) -> Duration {
        self.cooldown.unwrap_or(Duration::from_secs(self.keep_worst.is_none().into()))
    }
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim_end_matches('%').parse().ok();
    percent.filter(|&percent| percent > 0.0).ok_or("give a percentage above zero, such as 2 or 0.5%")
}

fn parse_buffer(text: &str) -> Result<usize, String> {
    let size = text.parse::<ByteSize>().ok().filter(|size| (ByteSize::kib(16)..=ByteSize::gib(1)).contains(size));
    Ok(size.ok_or("give a size from 16KiB to 1GiB")?.as_u64().next_power_of_two() as usize)
}

#[derive(Args)]
pub struct StatArgs {
    /// A function, system call or span, as in a trigger but with no condition
    pub site: String,
    /// Stop after this long; otherwise at Ctrl-C
    #[arg(long, value_name = "D", value_parser = parse_duration, env = "PTAGENT_DURATION")]
    pub duration: Option<Duration>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub target: TargetArgs,
}

#[derive(Args)]
pub struct ListArgs {
    /// Only names that match, such as '*Book*' or 'usdt:*'
    pub glob: Option<String>,
    #[command(flatten)]
    pub target: TargetArgs,
}

#[derive(Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    pub target: TargetArgs,
}

#[derive(Args)]
pub struct InputArgs {
    /// A snapshot, or a perf.data file with Intel PT
    pub input: PathBuf,
    /// For perf.data: the directory that stands for the recording host's root
    #[arg(long, value_name = "DIR")]
    pub symfs: Option<PathBuf>,
    /// For perf.data: perf's cache of files by build id
    #[arg(long, value_name = "DIR")]
    pub buildid_dir: Option<PathBuf>,
}

#[derive(Args)]
pub struct ReportArgs {
    #[command(flatten)]
    pub input: InputArgs,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct DumpArgs {
    #[command(flatten)]
    pub input: InputArgs,
    /// Packets, with their offsets and times; the input may also be raw PT bytes
    #[arg(long, group = "what")]
    pub packets: bool,
    /// Calls, indented, with times, instruction counts and source lines
    #[arg(long, group = "what")]
    pub calls: bool,
    /// Instructions, disassembled
    #[arg(long, group = "what")]
    pub insn: bool,
    /// With --calls: one JSON object for each call and return instruction, and each gap
    #[arg(long, conflicts_with_all = ["packets", "insn"])]
    pub json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportFormat {
    /// A timeline for ui.perfetto.dev
    Perfetto,
    /// Chrome's JSON trace events
    Chrome,
    /// A line for each stack, with its nanoseconds
    Folded,
    /// An SVG flame graph
    Flamegraph,
    /// A profile for pprof
    Pprof,
    /// The text that `nix --trace-function-calls` writes
    Calltracer,
    /// A perf.data file (Intel PT only)
    Perf,
    /// Each buffer's packets, and the side-band (Intel PT only)
    RawPt,
    /// The snapshot as one file, with the programs that it refers to
    Bundle,
}

#[derive(Args)]
pub struct ExportArgs {
    #[command(flatten)]
    pub input: InputArgs,
    #[arg(short, long, value_enum)]
    pub format: ExportFormat,
    /// The file to write; otherwise standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}
