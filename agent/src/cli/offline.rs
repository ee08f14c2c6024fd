//! The options of the commands that need no target.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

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

#[derive(Args)]
pub struct ViewArgs {}

#[derive(Args)]
pub struct RankArgs {}

#[derive(Args)]
pub struct GenerateArgs {}
