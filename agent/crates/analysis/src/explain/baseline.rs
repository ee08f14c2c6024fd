//! What the fast calls of the triggering function did, in the trace before the slow one ended.

use rustc_hash::FxHashMap;

use crate::recording::{Recording, ThreadId};
use crate::states::length;
use crate::symbols::FrameId;
use crate::timeline::{Basis, Sink, Span};

#[derive(Default)]
pub struct Baseline {
    pub calls: u64,
    times: FxHashMap<FrameId, u64>,
}

impl Baseline {
    /// The time of all the fast calls in `frame` and its callees. There is none if they never got there.
    pub fn time(&self, frame: FrameId) -> Option<u64> {
        self.times.get(&frame).copied()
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
