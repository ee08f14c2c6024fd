//! Timers that have the eBPF program take the stack of whichever target thread they interrupt.

use std::io;
use std::os::fd::OwnedFd;

use perf_event::Builder;
use perf_event::events::Software;

use crate::bpf::{Kernel, PerfProgram};

/// 99 Hz, which does not fall into step with work that runs on round periods.
pub const SPARSE_PERIOD: u64 = 1_000_000_000 / 99;
pub const STEADY_PERIOD: u64 = 1_000_000_000 / 499;

fn timer(period: u64) -> Builder<'static> {
    let mut timer = Builder::new(Software::CPU_CLOCK);
    timer.include_kernel().exclude_idle(true).sample_period(period);
    timer
}

/// A timer for each CPU covers every thread, present and future, at a cost that does not grow with their number.
pub fn sample_cpus(kernel: &Kernel, period: u64) -> io::Result<Vec<OwnedFd>> {
    let start = |cpu| kernel.attach_perf(PerfProgram::Sample, timer(period).any_pid().one_cpu(cpu as usize));
    crate::host::online_cpus()?.into_iter().map(start).collect()
}

pub fn sample_thread(kernel: &Kernel, tid: u32, period: u64) -> io::Result<OwnedFd> {
    kernel.attach_perf(PerfProgram::Sample, timer(period).observe_pid(tid as i32))
}
