//! What this host is, and what it lets the agent do.

use std::io;
use std::path::Path;

use anyhow::{Result, bail};
use procfs::KernelVersion;
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

const OLDEST_KERNEL: KernelVersion = KernelVersion { major: 6, minor: 1, patch: 0 };
/// Links for many uprobes came in 6.6, but until this version their process filter matched only one thread.
const UPROBE_MULTI: KernelVersion = KernelVersion { major: 6, minor: 10, patch: 0 };

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

fn kernel_is_at_least(version: KernelVersion) -> bool {
    kernel_release().parse::<KernelVersion>().is_ok_and(|running| running >= version)
}

pub fn check_kernel() -> Result<()> {
    if !kernel_is_at_least(OLDEST_KERNEL) {
        bail!("Linux {} is too old to record on; use 6.1 or later", kernel_release());
    }
    Ok(())
}

pub fn has_uprobe_multi() -> bool {
    kernel_is_at_least(UPROBE_MULTI)
}

/// From Linux 7.0 a raw tracepoint's program can be preempted, and until it resumes it is not run on that CPU.
pub fn skips_raw_tracepoints() -> bool {
    let is_off = |option: &String| option == "preempt=none" || option == "preempt=voluntary";
    kernel_is_at_least(KernelVersion::new(7, 0, 0))
        && !procfs::cmdline().is_ok_and(|options| options.iter().any(is_off))
}

/// Where tracefs is mounted, if it is and may be read.
pub fn tracefs() -> Option<&'static Path> {
    ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"]
        .map(Path::new)
        .into_iter()
        .find(|it| it.join("events").exists())
}

pub fn online_cpus() -> io::Result<Vec<u32>> {
    aya::util::online_cpus().map_err(|(path, error)| io::Error::new(error.kind(), format!("{path}: {error}")))
}

pub fn has_capability(capability: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|held| held.effective.contains(capability))
}

pub fn sysctl(name: &str) -> Option<i64> {
    std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

/// Above 2, the kernels of Debian and Ubuntu keep perf events for CAP_SYS_ADMIN. Others take it for 2.
fn is_paranoid() -> bool {
    sysctl("perf_event_paranoid") > Some(2) && !has_capability(CapabilitySet::SYS_ADMIN)
}

const PARANOID: &str = "kernel.perf_event_paranoid is above 2, which on Debian and Ubuntu demands CAP_SYS_ADMIN; set it \
                        to 2, or grant that";

/// Fails, naming what to grant, unless the agent has the capabilities to load eBPF programs and open perf events.
pub fn check_privileges() -> Result<()> {
    let is_whole = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    if !std::fs::read_to_string("/proc/self/uid_map").map_or(true, is_whole) {
        bail!(
            "capabilities in a user namespace do not reach eBPF; run ptagent in the host's, not in a rootless container \
             or with `hostUsers: false`"
        );
    }
    if has_capability(CapabilitySet::SYS_ADMIN) {
        return Ok(());
    }
    let needed = [(CapabilitySet::BPF, "CAP_BPF"), (CapabilitySet::PERFMON, "CAP_PERFMON")];
    let mut missing = Vec::from_iter(needed.into_iter().filter(|&(it, _)| !has_capability(it)).map(|(_, name)| name));
    if !has_uprobe_multi() {
        missing.push("CAP_SYS_ADMIN (because this kernel is older than 6.10)");
    }
    if !missing.is_empty() {
        let also = if is_paranoid() && has_uprobe_multi() { format!(". Also, {PARANOID}") } else { String::new() };
        bail!("recording needs {}; run ptagent with sudo, or grant that{also}", missing.join(" and "));
    }
    Ok(())
}

/// Explains a failure to open the first perf event, given the capabilities.
pub fn explain_perf_failure(error: io::Error) -> anyhow::Error {
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    let is_filtered = status.is_ok_and(|status| status.seccomp.is_some_and(|mode| mode != 0));
    let why = match error.raw_os_error() {
        Some(libc::EACCES) if is_paranoid() => PARANOID,
        Some(libc::EPERM | libc::ENOSYS) if is_filtered => {
            "a seccomp filter is in force; have it allow perf_event_open and bpf, or run unconfined"
        }
        Some(libc::EACCES | libc::EPERM) => "see whether SELinux or AppArmor has refused it",
        Some(libc::EMFILE) => "raise `ulimit -n`",
        _ => "the kernel needs CONFIG_PERF_EVENTS",
    };
    anyhow::anyhow!("cannot open a perf event: {error}; {why}")
}

/// Fails unless ids in /proc are those that system calls take.
pub fn check_proc() -> Result<()> {
    if std::fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*std::process::id().to_string()) {
        return Ok(());
    }
    bail!("/proc is not that of this PID namespace; mount one that is, for example with `unshare --mount-proc`")
}

/// Takes as many descriptors and as much locked memory as the hard limits allow.
pub fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let limit = getrlimit(resource);
        // Raising the soft limit to the hard one is always allowed.
        let _ = setrlimit(resource, rustix::process::Rlimit { current: limit.maximum, ..limit });
    }
}

/// Explains a failure to map perf rings of this many bytes in all.
pub fn explain_ring_failure(error: io::Error, bytes: usize) -> anyhow::Error {
    if error.raw_os_error() != Some(libc::EPERM) {
        return anyhow::Error::new(error).context(format!("cannot map {bytes} bytes of rings; try a smaller --buffer"));
    }
    let per_user =
        sysctl("perf_event_mlock_kb").unwrap_or(0) as u64 * 1024 * online_cpus().map_or(1, |it| it.len() as u64);
    let allowed = per_user.saturating_add(getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX));
    anyhow::anyhow!(
        "the rings need {bytes} bytes of locked memory, and at most {allowed} are allowed; raise `ulimit -l` or \
         kernel.perf_event_mlock_kb, grant CAP_IPC_LOCK, or use a smaller --buffer"
    )
}
