//! Replays a recording as nested spans, thread by thread. Both recorders meet here.

mod clip;
mod evidence;
mod exact;
pub mod goroutine;
mod locate;
mod marker;
pub mod sampled;
mod stack;
pub mod traced;

pub use self::clip::Clip;
use self::locate::Locator;
use self::marker::Marker;
use crate::Error;
use crate::recording::{Recording, ThreadId};
use crate::symbols::FrameId;
use crate::trace::Trace;

/// About the longest that a probe takes.
const PROBE_NS: u64 = 20_000;

/// What is known of a span's beginning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// The call was traced.
    Called,
    /// The function was running when the trace began or resumed.
    Inferred,
    /// It is a piece of a span that was cut at an edge of the trigger, and the call is counted in another piece.
    Resumed,
    /// It is estimated from stacks.
    Sampled,
    /// It is no function, but a wait, a gap or the like, whose bounds were recorded.
    Measured,
    /// It is the call or span that fired, with exactly the measured bounds.
    Trigger,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub frame: FrameId,
    pub basis: Basis,
    /// An address within the instruction that called it, or zero.
    pub site: u64,
}

impl Span {
    pub fn new(frame: FrameId, basis: Basis) -> Self {
        Self { frame, basis, site: 0 }
    }
}

/// Takes a timeline as it is replayed. On each thread time never goes back, and every span is left in the end.
/// Threads interleave in no particular order.
pub trait Sink {
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span);

    /// Ends the innermost span.
    fn leave(&mut self, thread: ThreadId, time: u64);

    /// With no span open: everything on this thread so far took place within `frame`, which is now open.
    fn enclose(&mut self, thread: ThreadId, frame: FrameId);

    /// The next `duration` of the innermost span is an estimate, which rests on this many further CPU samples.
    fn estimate(&mut self, _thread: ThreadId, _duration: u64, _samples: u32) {}
}

impl<S: Sink> Sink for &mut S {
    #[inline]
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        S::enter(self, thread, time, span);
    }

    #[inline]
    fn leave(&mut self, thread: ThreadId, time: u64) {
        S::leave(self, thread, time);
    }

    fn enclose(&mut self, thread: ThreadId, frame: FrameId) {
        S::enclose(self, thread, frame);
    }

    fn estimate(&mut self, thread: ThreadId, duration: u64, samples: u32) {
        S::estimate(self, thread, duration, samples);
    }
}

impl<A: Sink, B: Sink> Sink for (A, B) {
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        self.0.enter(thread, time, span);
        self.1.enter(thread, time, span);
    }

    fn leave(&mut self, thread: ThreadId, time: u64) {
        self.0.leave(thread, time);
        self.1.leave(thread, time);
    }

    fn enclose(&mut self, thread: ThreadId, frame: FrameId) {
        self.0.enclose(thread, frame);
        self.1.enclose(thread, frame);
    }

    fn estimate(&mut self, thread: ThreadId, duration: u64, samples: u32) {
        self.0.estimate(thread, duration, samples);
        self.1.estimate(thread, duration, samples);
    }
}

/// Which sampled stacks get their inlined frames, for which debug data must be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Trigger,
    Everywhere,
}

/// What replaying found out about the triggering call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// How much of it the recorder does not cover.
    pub uncovered: u64,
    /// Its span is that of a function's call. If not, it is outermost, and holds the thread's whole stacks.
    pub is_one_call: bool,
}

pub fn replay(recording: &Recording, detail: Detail, sink: &mut impl Sink) -> Result<Outcome, Error> {
    if recording.manifest.pt.is_none() {
        return Ok(sampled::replay(recording, detail, sink));
    }
    let trace = Trace::new(recording)?;
    if trace.is_ownerless() {
        recording.warn("nothing says which thread the trace is of; record context switches too".to_owned());
    }
    let Some((trigger, call)) = recording.timed() else {
        traced::replay(recording, &trace, None, sink);
        return Ok(Outcome::default());
    };
    let slack = trace.tolerance.saturating_add(PROBE_NS);
    let mut locator = Locator::new(recording, trigger, call.clone(), slack);
    traced::replay(recording, &trace, Some(trigger.thread), &mut locator);
    let mut marker = Marker::new(recording, trigger, call, slack, locator.finish(), sink);
    traced::replay(recording, &trace, None, &mut marker);
    Ok(marker.finish())
}
