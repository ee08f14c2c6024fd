//! The options of recording.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use clap::builder::BoolishValueParser;
use humantime::parse_duration;

use super::TargetArgs;
use crate::probes::timing::Timing;
use crate::recorder::Choice;
use crate::recorder::pt::config::Resolution;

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
