//! What the fast calls of the triggering function did, in the trace before the slow one ended.

use std::fmt;

use rustc_hash::FxHashMap;

use crate::recording::{Recording, ThreadId};
use crate::states::length;
use crate::symbols::{Frame, FrameId};
use crate::text::{count, duration};
use crate::timeline::{Basis, Sink, Span};
use crate::tree::{NodeId, Tree};

/// Taking this many times as long as in a fast call is worth a remark.
pub const REMARKABLE: u64 = 4;

#[derive(Default)]
pub struct Baseline {
    calls: u64,
    /// The time of all the fast calls in each frame that they reached, with its callees.
    times: FxHashMap<FrameId, u64>,
}

/// How a part of the slow call differs from the fast calls.
#[derive(Clone, Copy)]
pub enum Contrast {
    Absent {
        calls: u64,
    },
    Shorter {
        mean: u64,
    },
    /// By the samples in the function's other calls.
    Rarer {
        seen: u64,
        samples: u64,
    },
    /// By its own other calls, which `--calls` timed.
    Quicker {
        calls: u64,
        mean: u64,
    },
}

impl fmt::Display for Contrast {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Absent { calls } => write!(f, "not in the {} before it", count(calls, "fast call")),
            Self::Shorter { mean } => write!(f, "{} in an average fast call", duration(mean)),
            Self::Rarer { seen: 0, samples } => write!(f, "not in the {samples} samples of other calls"),
            Self::Rarer { seen, samples } => write!(f, "in {seen} of {samples} samples of other calls"),
            Self::Quicker { calls, mean } => {
                write!(f, "{} on average in {}", duration(mean), count(calls, "other call"))
            }
        }
    }
}

impl Baseline {
    /// The traced nodes of the slow call that differ. Below one that is absent from the fast calls, all do.
    pub fn contrasts(&self, recording: &Recording, tree: &Tree) -> FxHashMap<NodeId, Contrast> {
        let mut contrasts = FxHashMap::default();
        let call = tree.trigger.filter(|_| self.calls > 0);
        let mut pending = call.map(|call| tree.nodes[call].children.clone()).unwrap_or_default();
        while let Some(id) = pending.pop() {
            let node = &tree.nodes[id];
            let is_comparable = |&frame: &FrameId| {
                let frame = recording.symbols.frame(frame);
                // A trace does not show inlined functions.
                node.estimated == 0 && !frame.is_lost() && !matches!(frame, Frame::Function { inlined: true, .. })
            };
            let Some(frame) = node.frame.filter(is_comparable) else { continue };
            let Some(mean) = self.times.get(&frame).map(|time| time / self.calls) else {
                contrasts.insert(id, Contrast::Absent { calls: self.calls });
                continue;
            };
            contrasts.extend((node.total / REMARKABLE > mean).then_some((id, Contrast::Shorter { mean })));
            pending.extend(&node.children);
        }
        contrasts
    }
}

/// A call of the function, in progress.
#[derive(Clone, Default)]
struct Lane {
    /// The call and its open callees, each with its start.
    open: Vec<(FrameId, u64)>,
    /// For each frame: how many of its spans are open, and the time of the outermost ones.
    times: FxHashMap<FrameId, (u32, u64)>,
    /// It holds the slow call, or a gap that could hide anything.
    spoilt: bool,
}

pub struct BaselineBuilder<'a> {
    recording: &'a Recording<'a>,
    /// The function, when the slow call ended, and the most that a fast one takes.
    slow: Option<(FrameId, u64, u64)>,
    lanes: Vec<Lane>,
    baseline: Baseline,
}

impl<'a> BaselineBuilder<'a> {
    pub fn new(recording: &'a Recording<'a>) -> Self {
        let slow = recording.timed().map(|(trigger, call)| (trigger.frame, call.end, length(&call) / 2));
        Self { recording, slow, lanes: vec![Lane::default(); recording.threads.len()], baseline: Baseline::default() }
    }

    pub fn finish(self) -> Baseline {
        self.baseline
    }
}

impl Sink for BaselineBuilder<'_> {
    #[inline]
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        let lane = &mut self.lanes[thread];
        if !lane.open.is_empty() || span.basis == Basis::Called && self.slow.is_some_and(|slow| slow.0 == span.frame) {
            lane.open.push((span.frame, time));
            lane.times.entry(span.frame).or_default().0 += 1;
            lane.spoilt |= span.basis == Basis::Trigger
                || span.basis == Basis::Measured && self.recording.symbols.frame(span.frame).is_lost();
        }
    }

    #[inline]
    fn leave(&mut self, thread: ThreadId, time: u64) {
        let lane = &mut self.lanes[thread];
        let Some((frame, since)) = lane.open.pop() else { return };
        let (open, total) = lane.times.entry(frame).or_default();
        *open -= 1;
        *total += if *open == 0 { time - since } else { 0 };
        if lane.open.is_empty() {
            let is_fast = self.slow.is_some_and(|(_, end, longest)| time < end && time - since <= longest);
            let times = lane.times.drain();
            if !std::mem::take(&mut lane.spoilt) && is_fast {
                self.baseline.calls += 1;
                times.for_each(|(frame, (_, time))| *self.baseline.times.entry(frame).or_default() += time);
            }
        }
    }

    fn enclose(&mut self, _: ThreadId, _: FrameId) {}
}
