//! Gives the triggering call a span with exactly the measured bounds, in a traced timeline.
//!
//! The traced call becomes that span if it begins and ends with the hit, and times that the clocks put on the wrong
//! side of a bound are moved onto it. Any other span that is open at a bound is cut there, and resumed.

use std::ops::Range;

use super::locate::{Anchor, Location};
use super::{Basis, Outcome, Sink, Span, sampled};
use crate::recording::{Recording, ThreadId, Trigger};
use crate::states::length;
use crate::symbols::FrameId;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Before,
    During,
    After,
}

pub struct Marker<'a, S> {
    recording: &'a Recording<'a>,
    trigger: &'a Trigger<'a>,
    call: Range<u64>,
    slack: u64,
    sink: &'a mut S,
    /// Callers that have yet to be entered, outermost first.
    outer: Option<Vec<FrameId>>,
    unseen: Option<Range<usize>>,
    anchor: Option<Anchor>,
    phase: Phase,
    /// The thread's open spans, as they were traced.
    open: Vec<Span>,
    /// How many of them are outside the trigger's span, once that is known.
    level: Option<usize>,
    /// The span at that level is the traced call.
    anchored: bool,
    entries: usize,
    /// The latest time passed on.
    now: u64,
    uncovered: u64,
}

impl<'a, S: Sink> Marker<'a, S> {
    pub fn new(
        recording: &'a Recording<'a>,
        trigger: &'a Trigger<'a>,
        call: Range<u64>,
        slack: u64,
        location: Location,
        sink: &'a mut S,
    ) -> Self {
        let Location { outer, unseen, anchor } = location;
        let (outer, level) = (Some(outer), anchor.is_none().then_some(0));
        let (phase, open) = (Phase::Before, Vec::new());
        Self {
            recording,
            trigger,
            call,
            slack,
            sink,
            outer,
            unseen,
            anchor,
            phase,
            open,
            level,
            anchored: false,
            entries: 0,
            now: 0,
            uncovered: 0,
        }
    }

    pub fn finish(mut self) -> Outcome {
        if self.phase == Phase::Before {
            self.level = Some(0);
            self.begin(self.call.end);
        }
        if self.phase == Phase::During {
            self.end();
        }
        Outcome { uncovered: self.uncovered, is_one_call: self.anchor.is_some() }
    }

    /// Opens the trigger's span, for which there is no trace until `traced_from`.
    fn begin(&mut self, traced_from: u64) {
        let (thread, start, level) = (self.trigger.thread, self.call.start, self.level.unwrap_or(0));
        self.cut(level, start);
        self.sink.enter(thread, start, Span::new(self.trigger.frame, Basis::Trigger));
        (self.phase, self.now) = (Phase::During, start);
        let untraced = start..traced_from.min(self.call.end);
        if length(&untraced) > self.slack || traced_from >= self.call.end {
            (self.uncovered, self.now) = (length(&untraced), untraced.end);
            sampled::fill(self.recording, self.trigger, untraced, self.sink);
        }
        self.resume(level + usize::from(self.anchored), self.now);
    }

    fn end(&mut self) {
        let (end, level) = (self.call.end, self.level.unwrap_or(0));
        self.cut(level + usize::from(self.anchored), end);
        self.sink.leave(self.trigger.thread, end);
        (self.phase, self.now) = (Phase::After, end);
        self.resume(level, end);
    }

    fn cut(&mut self, depth: usize, time: u64) {
        self.open[depth..].iter().for_each(|_| self.sink.leave(self.trigger.thread, time));
    }

    fn resume(&mut self, depth: usize, time: u64) {
        for &span in &self.open[depth..] {
            let basis = if span.basis == Basis::Called { Basis::Resumed } else { span.basis };
            self.sink.enter(self.trigger.thread, time, Span { basis, ..span });
        }
    }

    /// Passes the bounds that lie before an event at `time`, and returns the time to give it.
    fn reach(&mut self, time: u64) -> u64 {
        if self.phase == Phase::Before && time > self.call.start && self.level.is_some() {
            self.begin(if self.open.is_empty() { time } else { self.call.start });
        }
        let ends_with_call = self.anchored && self.anchor.is_some_and(|anchor| anchor.ends_with_hit);
        if self.phase == Phase::During && time > self.call.end && !ends_with_call {
            self.end();
        }
        self.now = self.now.max(match self.phase {
            Phase::Before => time.min(self.call.start),
            Phase::During => time.min(self.call.end),
            Phase::After => time,
        });
        self.now
    }

    fn enter_own(&mut self, time: u64, mut span: Span) {
        // The trace may be paused for the hit before the traced call has returned. That is no gap in the call.
        if self.phase == Phase::During && time >= self.call.end && self.recording.symbols.frame(span.frame).is_lost() {
            self.end();
        }
        let now = self.reach(time);
        let is_call = span.frame == self.trigger.frame;
        let anchor = self.anchor.filter(|anchor| is_call && anchor.ordinal == self.entries);
        self.entries += usize::from(is_call);
        if let Some(anchor) = anchor {
            self.level = Some(self.open.len());
            if anchor.starts_with_hit || time >= self.call.start {
                self.begin(time);
                self.anchored = true;
                return self.open.push(span);
            }
            self.anchored = true;
            // The trigger's span will stand for this call, which is to count once.
            span.basis = if span.basis == Basis::Called { Basis::Resumed } else { span.basis };
        }
        self.open.push(span);
        self.sink.enter(self.trigger.thread, now, span);
    }

    fn leave_own(&mut self, time: u64) {
        let mut now = self.reach(time);
        let (level, depth) = (self.level.unwrap_or(0), self.open.len().saturating_sub(1));
        if self.phase == Phase::Before && self.anchored && depth == level {
            self.begin(self.call.start);
        }
        if self.phase == Phase::During && self.anchored && depth == level {
            // The span stays open for the exit probe, which after a tail call is in the caller.
            self.anchored = false;
            self.open.pop();
            return;
        }
        if self.phase == Phase::During && depth < level {
            self.end();
            now = self.now.max(time);
            self.now = now;
        }
        self.open.pop();
        self.sink.leave(self.trigger.thread, now);
    }
}

impl<S: Sink> Sink for Marker<'_, S> {
    #[inline]
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        if thread != self.trigger.thread {
            return self.sink.enter(thread, time, span);
        }
        for frame in self.outer.take().into_iter().flatten() {
            self.enter_own(time, Span::new(frame, Basis::Inferred));
        }
        self.enter_own(time, span);
    }

    #[inline]
    fn leave(&mut self, thread: ThreadId, time: u64) {
        if thread != self.trigger.thread {
            return self.sink.leave(thread, time);
        }
        self.leave_own(time);
        let unseen = self.unseen.take_if(|unseen| unseen.end == self.open.len());
        unseen.into_iter().flatten().for_each(|_| self.leave_own(time));
    }

    fn enclose(&mut self, thread: ThreadId, frame: FrameId) {
        if thread != self.trigger.thread {
            self.sink.enclose(thread, frame);
        }
    }
}
