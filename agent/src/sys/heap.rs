//! The C library's allocator.

/// Gives freed memory back to the kernel. glibc keeps each thread's peak otherwise, and a reload starts new threads.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only what has been freed, under the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
