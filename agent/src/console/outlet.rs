//! A standard stream that can be given a thread of its own.
//!
//! It cannot simply be made non-blocking, since a COMMAND shares it. A writer still waits a little for its text to go
//! out, which keeps the two streams and the COMMAND's output in order for as long as their readers keep up.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_millis(500);
const MAX_BACKLOG_BYTES: usize = 1 << 20;
const NOT_READ: &str = "nothing is reading it";

struct State {
    has_thread: bool,
    backlog: VecDeque<Vec<u8>>,
    /// With what is being written.
    backlog_bytes: usize,
    dropped: u64,
    /// Why the first text was dropped.
    failure: Option<String>,
}

pub struct Outlet {
    stream: fn() -> Box<dyn Write>,
    state: Mutex<State>,
    changed: Condvar,
}

impl State {
    fn note(&mut self, result: io::Result<()>) {
        if let Err(error) = result {
            self.dropped += 1;
            self.failure.get_or_insert_with(|| error.to_string());
        }
    }
}

impl Outlet {
    pub const fn new(stream: fn() -> Box<dyn Write>) -> Self {
        let state = State { has_thread: false, backlog: VecDeque::new(), backlog_bytes: 0, dropped: 0, failure: None };
        Self { stream, state: Mutex::new(state), changed: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    fn send(&self, text: &[u8]) -> io::Result<()> {
        let mut stream = (self.stream)();
        stream.write_all(text).and_then(|()| stream.flush())
    }

    pub fn write(&self, text: &[u8]) {
        let mut state = self.state();
        if !state.has_thread {
            return state.note(self.send(text));
        }
        if state.backlog_bytes > MAX_BACKLOG_BYTES {
            return state.note(Err(io::Error::other(NOT_READ)));
        }
        // If there is a backlog, an earlier writer has run out of patience.
        let patience = if state.backlog_bytes == 0 { PATIENCE } else { Duration::ZERO };
        state.backlog_bytes += text.len();
        state.backlog.push_back(text.to_vec());
        self.changed.notify_all();
        drop(self.changed.wait_timeout_while(state, patience, |state| state.backlog_bytes > 0));
    }

    pub fn detach(&'static self, name: &str) -> io::Result<()> {
        std::thread::Builder::new().name(name.into()).spawn(move || {
            loop {
                let state = self.changed.wait_while(self.state(), |state| state.backlog.is_empty());
                let text = state.expect("no holder panics").backlog.pop_front().unwrap_or_default();
                let result = self.send(&text);
                let mut state = self.state();
                state.backlog_bytes -= text.len();
                state.note(result);
                self.changed.notify_all();
            }
        })?;
        self.state().has_thread = true;
        Ok(())
    }

    pub fn is_idle(&self) -> bool {
        self.state().backlog_bytes == 0
    }

    pub fn dropped(&self) -> u64 {
        self.state().dropped
    }

    /// Why some text has not been written, if any has not.
    pub fn failure(&self) -> Option<String> {
        let state = self.state();
        state.failure.clone().or_else(|| (state.backlog_bytes > 0).then(|| NOT_READ.into()))
    }
}
