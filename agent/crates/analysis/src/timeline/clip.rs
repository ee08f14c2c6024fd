//! Keeps one stretch of one thread's timeline.

use std::ops::Range;

use super::{Sink, Span};
use crate::recording::ThreadId;
use crate::symbols::FrameId;

/// Spans outside the stretch are passed on with no length.
pub struct Clip<S> {
    pub thread: ThreadId,
    pub time: Range<u64>,
    pub sink: S,
}

impl<S: Sink> Sink for Clip<S> {
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        if thread == self.thread {
            self.sink.enter(thread, time.clamp(self.time.start, self.time.end), span);
        }
    }

    fn leave(&mut self, thread: ThreadId, time: u64) {
        if thread == self.thread {
            self.sink.leave(thread, time.clamp(self.time.start, self.time.end));
        }
    }

    fn enclose(&mut self, thread: ThreadId, frame: FrameId) {
        if thread == self.thread {
            self.sink.enclose(thread, frame);
        }
    }
}
