//! What perf-event2 lacks: descriptors that can be borrowed, shared rings, and the AUX ring.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering;

use perf_event::Counter;
use ptagent_common::flight::PAGE_BYTES;

use super::shared::Region;

const PERF_EVENT_IOC_SET_OUTPUT: libc::Ioctl = 0x2405;
// Offsets in `struct perf_event_mmap_page`.
const AUX_HEAD: usize = 1056;
const AUX_OFFSET: usize = 1072;
const AUX_SIZE: usize = 1080;

pub fn borrow(event: &Counter) -> BorrowedFd<'_> {
    // SAFETY: the counter owns the descriptor.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}

/// An AUX ring in overwrite mode, and the event that owns it.
pub struct AuxRing {
    data: Region,
    control: Region,
    owner: Counter,
}

impl AuxRing {
    /// The control page, and the one page of ordinary records that must go with it. Nothing reads those.
    pub const CONTROL_BYTES: usize = 2 * PAGE_BYTES;

    pub fn map(owner: Counter, bytes: usize) -> io::Result<Self> {
        let control = Region::map(borrow(&owner), 0, Self::CONTROL_BYTES, true)?;
        control.word(AUX_OFFSET).store(Self::CONTROL_BYTES as u64, Ordering::Release);
        control.word(AUX_SIZE).store(bytes as u64, Ordering::Release);
        // Mapping it read-only is what selects overwrite mode.
        let data = Region::map(borrow(&owner), Self::CONTROL_BYTES, bytes, false)?;
        Ok(Self { data, control, owner })
    }

    /// Sends another event's trace here. It must be for the same CPU.
    pub fn take_output_of(&self, event: &Counter) -> io::Result<()> {
        // SAFETY: this request takes a descriptor by value.
        let result = unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_OUTPUT, self.owner.as_raw_fd()) };
        super::check(result.into()).map(drop)
    }

    /// The trace, oldest byte first, and whether older bytes were overwritten. Every writer must be disabled: only
    /// then is the head published.
    pub fn copy(&self) -> (Vec<u8>, bool) {
        let size = self.data.len();
        let head = self.control.word(AUX_HEAD).load(Ordering::Acquire) as usize % size;
        // The kernel does not report a wrap, but the pages start as zeros and no trace has a page of padding.
        let last_page = head.max(size - PAGE_BYTES);
        let mut trace = Vec::new();
        self.data.copy(last_page, size - last_page, &mut trace);
        let wrapped = trace.drain(..).any(|byte| byte != 0);
        if wrapped {
            trace.reserve(size);
            self.data.copy(head, size - head, &mut trace);
        }
        self.data.copy(0, head, &mut trace);
        (trace, wrapped)
    }
}
