//! What perf-event2 lacks: descriptors that can be borrowed, filters, and the AUX ring.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering;

use perf_event::Counter;
use ptagent_common::flight::PAGE_BYTES;

use super::shared::Region;

const PERF_EVENT_IOC_SET_OUTPUT: libc::Ioctl = 0x2405;
const PERF_EVENT_IOC_SET_FILTER: libc::Ioctl = 0x4008_2406;
// Offsets in `struct perf_event_mmap_page`.
const AUX_HEAD: usize = 1056;
const AUX_OFFSET: usize = 1072;
const AUX_SIZE: usize = 1080;

pub fn borrow(event: &Counter) -> BorrowedFd<'_> {
    // SAFETY: the counter owns the descriptor.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}

pub fn set_filter(event: &Counter, filter: &CStr) -> io::Result<()> {
    // SAFETY: this request only reads the string.
    super::check(unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_FILTER, filter.as_ptr()) }.into()).map(drop)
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

    pub fn data(&self) -> &Region {
        &self.data
    }

    /// The offset of the next byte to be written. It is published only when the writers stop.
    pub fn head(&self) -> usize {
        self.control.word(AUX_HEAD).load(Ordering::Acquire) as usize % self.data.len()
    }
}
