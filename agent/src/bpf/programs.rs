//! Loads the programs that a run needs, side by side, since the verifier takes most of the time to arm.

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::programs::{PerfEvent, Program, ProgramFd, RawTracePoint, RawTracePointRunOptions, TestRun};

use super::Needs;

const COMMAND: &str = "run_command";
pub const SAMPLE: &str = "sample";
pub const LAZY_EXIT: &str = "lazy_exit";

pub fn refused(name: &str) -> String {
    format!("the kernel refused the eBPF program {name}; `ptagent doctor` says what this host lacks")
}

/// Each program is named after its tracepoint. An exit comes before its entry, so that no call is left open.
fn tracepoints(needs: Needs) -> impl Iterator<Item = &'static str> {
    let all = [
        ("sched_process_fork", true),
        ("sched_process_exit", needs.recording),
        ("sched_switch", needs.recording),
        ("sched_waking", needs.recording),
        ("sys_exit", needs.syscalls),
        ("sys_enter", needs.syscalls),
        ("signal_generate", needs.signals),
    ];
    all.into_iter().filter_map(|(name, needed)| needed.then_some(name))
}

pub fn load(ebpf: &mut Ebpf, needs: Needs) -> Result<()> {
    let is_needed = |name: &str| match name {
        COMMAND => true,
        SAMPLE => needs.recording,
        LAZY_EXIT => needs.uprobes && needs.timed,
        _ => tracepoints(needs).any(|needed| needed == name),
    };
    let load = |name: &str, program: &mut Program| match program {
        Program::RawTracePoint(program) => program.load().with_context(|| refused(name)),
        Program::PerfEvent(program) => program.load().with_context(|| refused(name)),
        _ => bail!(refused(name)),
    };
    std::thread::scope(|scope| {
        let needed = ebpf.programs_mut().filter(|(name, _)| is_needed(name));
        let loading = Vec::from_iter(needed.map(|(name, program)| scope.spawn(move || load(name, program))));
        loading.into_iter().try_for_each(|loading| loading.join().expect("loading does not panic"))
    })
}

pub fn attach_tracepoints(ebpf: &mut Ebpf, needs: Needs) -> Result<()> {
    for name in tracepoints(needs) {
        let program: &mut RawTracePoint = ebpf.program_mut(name).with_context(|| refused(name))?.try_into()?;
        program.attach(name).with_context(|| format!("cannot attach to tracepoint {name}"))?;
    }
    Ok(())
}

/// There is none if it was not needed.
pub fn perf_program<'a>(ebpf: &'a Ebpf, name: &str) -> Option<&'a ProgramFd> {
    <&PerfEvent>::try_from(ebpf.program(name)?).ok()?.fd().ok()
}

/// Runs a [`ptagent_common::control::command`], on the given CPU if there is one.
pub fn run(ebpf: &Ebpf, arguments: &[u64], cpu: Option<u32>) -> Result<u32> {
    let program: &RawTracePoint = ebpf.program(COMMAND).with_context(|| refused(COMMAND))?.try_into()?;
    let mut options = RawTracePointRunOptions { cpu, ..Default::default() };
    options.args[..arguments.len()].copy_from_slice(arguments);
    Ok(program.test_run(options)?.return_value)
}
