//! The programs that run in the kernel. One object serves every trigger: what to do is in the maps.

#![no_std]
#![feature(asm_experimental_arch)]
#![expect(unsafe_code, reason = "kernel helpers and map values are reached through raw pointers")]

mod calls;
mod event;
mod flight;
mod hit;
mod kernel;
mod maps;
mod sites;
mod task;
mod values;
mod watch;

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::bpf_get_attach_cookie;
use aya_ebpf::macros::{perf_event, raw_tracepoint, tracepoint, uprobe};
use aya_ebpf::programs::{PerfEventContext, ProbeContext, RawTracePointContext, TracePointContext};
use ptagent_common::control::command;
use ptagent_common::flight::{sched, stack};
use ptagent_common::probe::Probe;
use ptagent_common::rule::reg;

use kernel::{forgo_private_stack, word};
use maps::setting;
use task::Task;

#[inline(always)]
fn cookie(context: &impl EbpfContext) -> u64 {
    // SAFETY: the helper is given the program's own context.
    unsafe { bpf_get_attach_cookie(context.as_ptr()) }
}

/// Sleepable, so that an argument on a page that is not resident can be read.
#[uprobe(sleepable)]
pub fn probe(context: ProbeContext) -> u32 {
    forgo_private_stack(setting!(never));
    let (sp, flags) = (word(&context, reg::RSP.into()), word(&context, reg::FLAGS.into()));
    sites::uprobe(Probe::from_cookie(cookie(&context)), sp, flags);
    0
}

/// A hardware breakpoint on a `ret`, which the watchdog has armed for an overdue call.
#[perf_event]
pub fn lazy_exit(context: PerfEventContext) -> u32 {
    sites::breakpoint(cookie(&context) as u16);
    0
}

#[raw_tracepoint]
pub fn sys_enter(context: RawTracePointContext) -> i32 {
    forgo_private_stack(setting!(never));
    sites::syscall_entry(word(&context, 1));
    0
}

#[raw_tracepoint]
pub fn sys_exit(_: RawTracePointContext) -> i32 {
    forgo_private_stack(setting!(never));
    sites::syscall_exit();
    0
}

/// The same two by way of perf, which keeps preemption off. A result of zero would withhold the event from its other users.
#[tracepoint]
pub fn traced_enter(context: TracePointContext) -> u32 {
    sites::syscall_entry(word(&context, 1));
    1
}

#[tracepoint]
pub fn traced_exit(_: TracePointContext) -> u32 {
    sites::syscall_exit();
    1
}

#[raw_tracepoint]
pub fn signal_generate(context: RawTracePointContext) -> i32 {
    sites::signal(word(&context, 0) as u32, Task(word(&context, 2)));
    0
}

/// The cookie is the kind of stack.
#[perf_event]
pub fn sample(context: PerfEventContext) -> u32 {
    let mode = if word(&context, reg::CS.into()) & 3 == 0 { stack::IN_KERNEL } else { 0 };
    if let Some(thread) = task::current() {
        flight::keep_stack(thread, kernel::now(), cookie(&context) as u16 | mode);
    }
    0
}

#[raw_tracepoint]
pub fn sched_switch(context: RawTracePointContext) -> i32 {
    let (preempted, state) = (word(&context, 0) as u8 != 0, word(&context, 3) as u32);
    flight::switch_out(if preempted || state == 0 { sched::PREEMPT } else { sched::BLOCK });
    flight::switch_in(Task(word(&context, 2)));
    0
}

#[raw_tracepoint]
pub fn sched_waking(context: RawTracePointContext) -> i32 {
    flight::wake(Task(word(&context, 0)), || task::waker(&context));
    0
}

#[raw_tracepoint]
pub fn sched_process_fork(context: RawTracePointContext) -> i32 {
    let child = Task(word(&context, 1));
    task::inherit(&context, child);
    flight::note(child, sched::WAKE);
    0
}

#[raw_tracepoint]
pub fn sched_process_exit(_: RawTracePointContext) -> i32 {
    flight::note(Task::current(), sched::EXIT);
    0
}

/// Attached to nothing: the agent runs it.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
pub fn run_command(context: *mut core::ffi::c_void) -> u32 {
    forgo_private_stack(setting!(never));
    let context = RawTracePointContext::new(context);
    match word(&context, 0) {
        command::LEARN_NAMESPACE => task::learn_namespace(word(&context, 1)),
        command::MARK_RUNNING => flight::note(Task::current(), sched::RUNNING),
        command::JUDGE_STUCK => {
            let key = zerocopy::transmute!([word(&context, 1), word(&context, 2), word(&context, 3)]);
            return calls::judge_stuck(&key, word(&context, 4), word(&context, 5) as u16).is_some().into();
        }
        _ => {}
    }
    0
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program in which this can be reached.
    loop {}
}
