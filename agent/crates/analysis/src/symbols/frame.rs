//! What a span of a timeline can stand for.

use std::fmt;
use std::sync::Arc;

use ptagent_pt::Gap;

use crate::states::{State, syscall_name};

/// An interned [`Frame`]. Ids are dense, from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FrameId(pub u32);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Frame {
    Function {
        name: Arc<str>,
        module: Option<usize>,
        inlined: bool,
    },
    /// A trigger's site that is not a function.
    Site(Arc<str>),
    Activity(Activity),
}

/// Time that is not a function's own instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activity {
    /// On a CPU, in a system call, fault or interrupt.
    Kernel,
    /// The same, where a sample says which.
    Syscall(u32),
    PageFaults,
    /// The trace is stopped, and nothing says whether the thread kept its CPU.
    Untraced,
    /// In code outside the address filters.
    Filtered,
    OurProbe,
    OtherProbe,
    OffCpu(State),
    /// A goroutine is on no thread: it waits for something, or it has been preempted.
    Parked,
    Queued,
    /// On a CPU, with no sample to say where.
    Unsampled,
    /// The frames that a truncated stack lacks, or all those of a wait that has no stack.
    UnknownFrames,
    /// Beyond what the recording covers.
    Unrecorded,
    /// Trace was lost, for this reason.
    Gap(Loss),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Loss {
    Overflow,
    NoCode,
    Mismatch,
    BadPacket,
    Paused,
    /// One piece of trace ends before the next begins.
    Missing,
}

impl From<Gap> for Loss {
    fn from(gap: Gap) -> Self {
        match gap {
            Gap::Overflow => Self::Overflow,
            Gap::NoCode => Self::NoCode,
            Gap::Mismatch => Self::Mismatch,
            Gap::BadPacket => Self::BadPacket,
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Overflow => Gap::Overflow.fmt(f),
            Self::NoCode => Gap::NoCode.fmt(f),
            Self::Mismatch => Gap::Mismatch.fmt(f),
            Self::BadPacket => Gap::BadPacket.fmt(f),
            Self::Paused => f.write_str("tracing was paused"),
            Self::Missing => f.write_str("trace is missing"),
        }
    }
}

impl Frame {
    pub fn activity(&self) -> Option<Activity> {
        match self {
            Self::Activity(activity) => Some(*activity),
            _ => None,
        }
    }

    /// Whether it is a function that is known only by its address.
    pub fn is_unnamed(&self) -> bool {
        matches!(self, Self::Function { name, module: Some(_), .. } if name.contains("+0x"))
    }

    /// Whether its time must be charged to no function.
    pub fn is_lost(&self) -> bool {
        matches!(self, Self::Activity(Activity::Gap(_) | Activity::Unrecorded))
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Function { name, .. } | Self::Site(name) => f.write_str(name),
            Self::Activity(Activity::Kernel) => f.write_str("[kernel]"),
            Self::Activity(Activity::Syscall(number)) => write!(f, "[running {} in the kernel]", syscall_name(*number)),
            Self::Activity(Activity::PageFaults) => f.write_str("[page faults]"),
            Self::Activity(Activity::Untraced) => f.write_str("[kernel or off CPU]"),
            Self::Activity(Activity::Filtered) => f.write_str("[outside the filters]"),
            Self::Activity(Activity::OurProbe) => f.write_str("[ptagent's probe]"),
            Self::Activity(Activity::OtherProbe) => f.write_str("[another tracer's probe]"),
            Self::Activity(Activity::OffCpu(state)) => write!(f, "[{state}]"),
            Self::Activity(Activity::Parked) => f.write_str("[parked by Go]"),
            Self::Activity(Activity::Queued) => f.write_str("[waiting for Go's scheduler]"),
            Self::Activity(Activity::Unsampled) => f.write_str("[on CPU, no sample]"),
            Self::Activity(Activity::UnknownFrames) => f.write_str("[unknown frames]"),
            Self::Activity(Activity::Unrecorded) => f.write_str("[not recorded]"),
            Self::Activity(Activity::Gap(reason)) => write!(f, "[gap: {reason}]"),
        }
    }
}
