//! How far decoding has got, for a display on another thread. It is of the whole process, which decodes one trace at
//! a time.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

const IDLE: u8 = u8::MAX;
static PERCENT: AtomicU8 = AtomicU8::new(IDLE);

/// The percentage of its bytes that the pass over a trace has read, if one is under way.
pub fn decoding_progress() -> Option<u8> {
    Some(PERCENT.load(Relaxed)).filter(|&percent| percent != IDLE)
}

/// Takes the bytes that are left and the bytes in all, or `None` at the end.
pub fn report(bytes: Option<(usize, usize)>) {
    PERCENT.store(bytes.map_or(IDLE, |(left, all)| 100 - (left * 100 / all.max(1)) as u8), Relaxed);
}
