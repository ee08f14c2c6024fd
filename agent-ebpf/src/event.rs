//! What is known of one passing of a site.

use crate::kernel;
use crate::values::Subject;

#[repr(C)]
pub struct Event {
    pub subject: Subject,
    pub time: u64,
    /// When and where the call or span began, once that is known. Otherwise zero.
    pub start: u64,
    /// How many page faults the thread on which it began had had by then.
    pub start_faults: u64,
    pub goroutine: u64,
    pub start_tid: u32,
    /// The system call or signal.
    pub number: u32,
    pub rule: u16,
    pub running: bool,
    padding: [u8; 5],
}

impl Event {
    #[inline(always)]
    pub fn new(subject: Subject, rule: u16, number: u32) -> Self {
        Self {
            subject,
            time: kernel::now(),
            start: 0,
            start_faults: 0,
            goroutine: 0,
            start_tid: 0,
            number,
            rule,
            running: false,
            padding: [0; 5],
        }
    }
}
