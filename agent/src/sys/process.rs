//! Scheduling of our own threads, and access to other processes.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Above every ordinary thread, and below the kernel's interrupt threads at 50.
const REAL_TIME_PRIORITY: i32 = 10;

/// Moves the calling thread into or out of `SCHED_FIFO`.
pub fn set_real_time(on: bool) -> io::Result<()> {
    let (policy, priority) = if on { (libc::SCHED_FIFO, REAL_TIME_PRIORITY) } else { (libc::SCHED_OTHER, 0) };
    // SAFETY: the kernel's `struct sched_param` is this one integer, which it only reads.
    super::check(unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const priority) }).map(drop)
}

/// Makes the command stop once it has been loaded, before its first instruction, as a child traced by this thread.
pub fn stop_after_exec(command: &mut Command) -> &mut Command {
    // SAFETY: the hook makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(nix::sys::ptrace::traceme()?)) }
}
