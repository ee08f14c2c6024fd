//! Cues and code to events.
//!
//! `blocks` follows cached blocks for as long as only ordinary branches come. `walk` goes by single instructions and
//! handles everything else: in `execute`, in `between` and, for what happened while a thread was stopped, in `probe`.
//! `seek` finds the next run.

mod between;
mod blocks;
mod execute;
mod probe;
mod returns;
mod seek;
mod walk;

use std::ops::Range;

use self::returns::Returns;
pub(crate) use self::walk::Walk;
use crate::config::Errata;
use crate::cue::{Cue, Cues};
use crate::tnt::Bits;
use crate::{Cause, Config, Gap, Kind};

/// So many direct branches with no use of the trace are taken to be an endless loop.
const PATIENCE: u32 = 1024;

/// How a run begins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Opening {
    /// With no event, after a PSB.
    Continue,
    /// Tracing starts, or the flow comes back from kernel code that could not be followed.
    Start,
    /// The trace tells where the flow is, which was unknown. If `quiet`, that is not worth an event unless there is code.
    Found {
        quiet: bool,
    },
    KernelEntry {
        from: u64,
        cause: Cause,
    },
    KernelExit {
        from: u64,
    },
    /// The run consists of this event.
    Only(Kind),
}

/// Where the flow is in a buffer.
pub(crate) struct State<'t> {
    pub cues: Cues<'t>,
    pub ip: u64,
    pub time: u64,
    pub instructions: u64,
    bitness: u8,
    /// What is left of the last cue's outcomes.
    bits: Bits,
    returns: Returns,
    /// How the next run begins, once that is known.
    opening: Option<Opening>,
    /// The gap that the flow is in.
    lost: Option<Gap>,
    /// The last gap since the last PSB, which is to blame if a compressed return has no call.
    last_gap: Option<Gap>,
    /// A TNT has overtaken a TIP since the last PSB.
    deferred: bool,
    /// The latest frequency and transaction step from between runs.
    unreported: [Option<Kind>; 2],
    /// Direct branches left until the next check for progress, and how far the trace had been used at the last.
    patience: u32,
    progress: (usize, Bits),
    filters: Vec<Range<u64>>,
    errata: Errata,
}

impl<'t> State<'t> {
    pub fn new(config: &Config, cues: Cues<'t>) -> Self {
        Self {
            cues,
            ip: 0,
            time: 0,
            instructions: 0,
            bitness: 64,
            bits: Bits::NONE,
            returns: Returns::default(),
            opening: None,
            lost: None,
            last_gap: None,
            deferred: false,
            unreported: [None; 2],
            patience: PATIENCE,
            progress: (usize::MAX, Bits::NONE),
            filters: config.filters.clone(),
            errata: config.cpu.errata(),
        }
    }

    /// Makes the next run begin where and when `cue` says.
    pub fn open_at(&mut self, cue: Cue, opening: Opening) {
        (self.ip, self.bitness, self.bits, self.time) = (cue.ip, cue.bitness, cue.bits, cue.time);
        self.opening = Some(opening);
    }

    /// Takes the next cue, whose time has come.
    fn take(&mut self) -> Cue {
        let cue = self.cues.take();
        self.time = cue.time;
        cue
    }

    /// Nothing before a PSB bears on what follows it.
    fn pass_psb(&mut self) {
        self.returns.clear();
        (self.last_gap, self.deferred) = (None, false);
    }

    fn lose(&mut self, gap: Gap) {
        self.returns.clear();
        (self.bits, self.lost, self.last_gap) = (Bits::NONE, Some(gap), Some(gap));
    }

    /// Counts a direct branch, and says whether the walk is going round without using the trace.
    fn is_stuck(&mut self) -> bool {
        if self.patience == 0 && !self.renew_patience() {
            (self.patience, self.progress) = (PATIENCE, (usize::MAX, Bits::NONE));
            return true;
        }
        self.patience -= 1;
        false
    }

    /// Allows more direct branches if the trace has been used since the last time.
    fn renew_patience(&mut self) -> bool {
        let progress = (self.cues.taken(), self.bits);
        let moved = progress != self.progress;
        if moved {
            (self.patience, self.progress) = (PATIENCE, progress);
        }
        moved
    }
}
