//! Output from callbacks that cannot fail.

use std::io::{self, Write};
use std::ops::ControlFlow;

pub const BUFFER_BYTES: usize = 1 << 17;

/// Remembers the first error, and writes nothing after it.
pub struct Output<W> {
    out: W,
    written: io::Result<()>,
}

impl<W: Write> Output<W> {
    pub fn new(out: W) -> Self {
        Self { out, written: Ok(()) }
    }

    #[inline]
    pub fn write(&mut self, write: impl FnOnce(&mut W) -> io::Result<()>) {
        if self.written.is_ok() {
            self.written = write(&mut self.out);
        }
    }

    /// For text that is written millions of times, for which `write!` is too slow.
    #[inline]
    pub fn pieces<const N: usize>(&mut self, pieces: [&[u8]; N]) {
        self.write(|out| pieces.into_iter().try_for_each(|piece| out.write_all(piece)));
    }

    pub fn line(&mut self, write: impl FnOnce(&mut W) -> io::Result<()>) {
        self.write(|out| write(out).and_then(|()| out.write_all(b"\n")));
    }

    pub fn proceed(&self) -> ControlFlow<()> {
        if self.written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    pub fn finish(self) -> io::Result<W> {
        self.written.map(|()| self.out)
    }
}
