//! Finds the traced call that a hit measured.
//!
//! The hit's two times were read inside probes near the call's entry and exit. Of the calls of that function on that
//! thread, it is the one whose own bounds, or probes, lie nearest to both.

use std::ops::Range;

use super::sampled::Callers;
use super::{Basis, Sink, Span};
use crate::recording::{Recording, ThreadId, Trigger};
use crate::states::length;
use crate::symbols::{Activity, FrameId};
use crate::trace::distance;

/// Which span is the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Anchor {
    /// How many spans of the function are entered before it, counting those in [`Location::outer`] first.
    pub ordinal: usize,
    /// Whether it begins and ends near enough to the hit's times to be moved there, and not cut.
    pub starts_with_hit: bool,
    pub ends_with_hit: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Location {
    /// The callers that are older than the trace, outermost first.
    pub outer: Vec<FrameId>,
    /// Those of them that the trace never shows, and so never leaves.
    pub unseen: Option<Range<usize>>,
    /// There is none if the hit is no one traced call.
    pub anchor: Option<Anchor>,
}

#[derive(Clone, Copy)]
enum Origin {
    Entered(usize),
    /// Its index among the enclosures.
    Enclosed(usize),
}

struct Candidate {
    origin: Origin,
    /// How many spans are outside it.
    depth: usize,
    start_error: u64,
    end_error: u64,
    entered: u64,
}

pub struct Locator<'a> {
    recording: &'a Recording<'a>,
    trigger: &'a Trigger<'a>,
    call: Range<u64>,
    slack: u64,
    probe: FrameId,
    depth: usize,
    /// When the first span began, and when the latest ended.
    first: Option<u64>,
    now: u64,
    entries: usize,
    /// Innermost first.
    enclosures: Vec<FrameId>,
    /// How many of them had been found when the trigger fired.
    before_hit: usize,
    first_function: Option<FrameId>,
    probe_since: Option<u64>,
    open: Vec<Candidate>,
    best: Option<Candidate>,
}

impl<'a> Locator<'a> {
    pub fn new(recording: &'a Recording<'a>, trigger: &'a Trigger<'a>, call: Range<u64>, slack: u64) -> Self {
        Self {
            recording,
            trigger,
            call,
            slack,
            probe: recording.symbols.activity(Activity::OurProbe),
            depth: 0,
            first: None,
            now: 0,
            entries: 0,
            enclosures: Vec::new(),
            before_hit: 0,
            first_function: None,
            probe_since: None,
            open: Vec::new(),
            best: None,
        }
    }

    fn consider(&mut self, origin: Origin, entered: u64) {
        // A call that is older than the trace can begin no earlier than the trace does.
        let start_error = entered.abs_diff(self.call.start.max(self.first.unwrap_or(0)));
        self.open.push(Candidate { origin, depth: self.depth, start_error, end_error: u64::MAX, entered });
    }

    pub fn finish(mut self) -> Location {
        let limit = (length(&self.call) / 2).saturating_add(self.slack.saturating_mul(2));
        let best = self.best.take().filter(|best| self.trigger.is_call && best.error() <= limit);
        let unseen = best.is_none().then(|| self.insert_unseen_call()).flatten();
        let (origin, starts_with_hit, ends_with_hit) = match best {
            Some(best) => {
                let ends_with_hit = !self.trigger.hit.running && best.end_error <= self.slack;
                (Some(best.origin), best.start_error <= self.slack, ends_with_hit)
            }
            None => (unseen.as_ref().map(|unseen| Origin::Enclosed(unseen.end - 1)), true, false),
        };
        let calls = |frames: &[FrameId]| frames.iter().filter(|&&frame| frame == self.trigger.frame).count();
        let ordinal = origin.map(|origin| match origin {
            Origin::Entered(ordinal) => calls(&self.enclosures) + ordinal,
            Origin::Enclosed(index) => calls(&self.enclosures[index + 1..]),
        });
        self.enclosures.reverse();
        let count = self.enclosures.len();
        Location {
            unseen: unseen.map(|unseen| count - unseen.end..count - unseen.start),
            outer: self.enclosures,
            anchor: ordinal.map(|ordinal| Anchor { ordinal, starts_with_hit, ends_with_hit }),
        }
    }

    /// A call that is older than the trace never shows in it if it is still running, or has left by a tail call. Adds
    /// it to the enclosures, after the frames below it that the hit's stack names, and returns where they are.
    fn insert_unseen_call(&mut self) -> Option<Range<usize>> {
        let is_older = self.trigger.is_call && self.first? > self.call.start;
        let outermost = self.enclosures.last().copied().or(self.first_function).filter(|_| is_older)?;
        let below = self.trigger.stack.map(|stack| Callers::of(self.recording, self.trigger).within(stack, false));
        let below: Vec<_> = below.into_iter().flatten().map(|span| span.frame).collect();
        let unseen = &below[..below.iter().position(|&frame| frame == outermost).unwrap_or(0)];
        // After a tail call the exit probe is in the caller, which is then the last enclosure before the hit.
        let index = if self.trigger.hit.running { self.enclosures.len() } else { self.before_hit.saturating_sub(1) };
        self.enclosures.splice(index..index, unseen.iter().rev().copied().chain([self.trigger.frame]));
        Some(index..index + unseen.len() + 1)
    }
}

impl Candidate {
    fn error(&self) -> u64 {
        self.start_error.saturating_add(self.end_error)
    }
}

impl Sink for Locator<'_> {
    fn enter(&mut self, _: ThreadId, time: u64, span: Span) {
        self.first.get_or_insert(time);
        if span.basis != Basis::Measured {
            self.first_function.get_or_insert(span.frame);
        }
        if span.frame == self.trigger.frame {
            self.consider(Origin::Entered(self.entries), time);
            self.entries += 1;
        }
        self.probe_since = (span.frame == self.probe).then_some(time);
        self.depth += 1;
    }

    fn leave(&mut self, _: ThreadId, time: u64) {
        self.depth -= 1;
        let depth = self.depth;
        if let Some(since) = self.probe_since.take()
            && let Some(probed) = self.open.last_mut().filter(|candidate| candidate.depth + 1 == depth)
        {
            if since.saturating_sub(probed.entered) <= self.slack {
                probed.start_error = probed.start_error.min(distance(&(since..time), self.call.start));
            }
            probed.end_error = distance(&(since..time), self.call.end);
        }
        if let Some(mut left) = self.open.pop_if(|candidate| candidate.depth == depth) {
            let time = if self.trigger.hit.running { time.min(self.call.end) } else { time };
            left.end_error = left.end_error.min(time.abs_diff(self.call.end));
            // Of two that fit alike, the outer is the one whose time the hit measured.
            self.best = self.best.take().filter(|best| best.error() < left.error()).or(Some(left));
        }
        self.now = time;
    }

    fn enclose(&mut self, _: ThreadId, frame: FrameId) {
        if frame == self.trigger.frame {
            self.consider(Origin::Enclosed(self.enclosures.len()), self.first.unwrap_or(0));
        }
        self.enclosures.push(frame);
        if self.now <= self.call.end {
            self.before_hit = self.enclosures.len();
        }
        self.depth += 1;
    }
}
