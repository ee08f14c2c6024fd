//! Loads the programs that a run needs, side by side, since the verifier takes most of the time to arm.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::programs::{Program, RawTracePoint, RawTracePointRunOptions, TestRun};

use super::Needs;
use crate::host;

const COMMAND: &str = "run_command";
const SAMPLE: &str = "sample";

pub fn refused(name: &str) -> String {
    format!("the kernel refused the eBPF program {name}; `ptagent doctor` says what this host lacks")
}

/// A program, and its tracepoint. A raw one is named after that.
type Hook = (&'static str, &'static str);

/// An exit comes before its entry, so that no call is left open.
fn tracepoints(needs: Needs) -> Vec<Hook> {
    let is_traced = needs.syscalls && host::skips_raw_tracepoints() && host::tracefs().is_some();
    let raw = [
        ("sched_process_fork", true),
        ("sched_process_exit", needs.recording),
        ("sched_switch", needs.recording),
        ("sched_waking", needs.recording),
        ("sys_exit", needs.syscalls && !is_traced),
        ("sys_enter", needs.syscalls && !is_traced),
        ("signal_generate", needs.signals),
    ];
    let traced = [("traced_exit", "sys_exit"), ("traced_enter", "sys_enter")].into_iter().filter(|_| is_traced);
    raw.into_iter().filter_map(|(name, needed)| needed.then_some((name, name))).chain(traced).collect()
}

pub fn load(ebpf: &mut Ebpf, needs: Needs) -> Result<()> {
    let tracepoints = tracepoints(needs);
    let is_needed = |name: &str| match name {
        COMMAND => true,
        SAMPLE => needs.recording,
        _ => tracepoints.iter().any(|&(needed, _)| needed == name),
    };
    let load = |name: &str, program: &mut Program| match program {
        Program::RawTracePoint(program) => program.load().with_context(|| refused(name)),
        Program::TracePoint(program) => program.load().with_context(|| refused(name)),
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
    for (name, tracepoint) in tracepoints(needs) {
        let attached = match ebpf.program_mut(name) {
            Some(Program::RawTracePoint(program)) => program.attach(tracepoint).map(drop),
            Some(Program::TracePoint(program)) => program.attach("raw_syscalls", tracepoint).map(drop),
            _ => bail!(refused(name)),
        };
        attached.with_context(|| format!("cannot attach to tracepoint {tracepoint}"))?;
    }
    Ok(())
}

/// How many events the kernel has not run a tracepoint's program for, because one was already under way on that CPU.
pub fn skipped(ebpf: &Ebpf) -> u64 {
    let misses = |program: &Program| {
        let about = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", program.fd().ok()?.as_fd().as_raw_fd()));
        about.ok()?.lines().find_map(|line| line.strip_prefix("recursion_misses:"))?.trim().parse::<u64>().ok()
    };
    ebpf.programs().filter(|(_, it)| !matches!(it, Program::PerfEvent(_))).filter_map(|(_, it)| misses(it)).sum()
}

/// There is none if it was not needed.
pub fn sampler(ebpf: &Ebpf) -> Option<BorrowedFd<'_>> {
    Some(ebpf.program(SAMPLE)?.fd().ok()?.as_fd())
}

/// Runs a [`ptagent_common::control::command`], on the given CPU if there is one.
pub fn run(ebpf: &Ebpf, arguments: &[u64], cpu: Option<u32>) -> Result<u32> {
    let program: &RawTracePoint = ebpf.program(COMMAND).with_context(|| refused(COMMAND))?.try_into()?;
    let mut options = RawTracePointRunOptions { cpu, ..Default::default() };
    options.args[..arguments.len()].copy_from_slice(arguments);
    Ok(program.test_run(options)?.return_value)
}
