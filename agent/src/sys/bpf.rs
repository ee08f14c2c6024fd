//! What aya 0.14 lacks: uprobe_multi links, the programs for them, and links to perf events that we opened.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use aya_obj::Function;
use aya_obj::generated::{BPF_F_SLEEPABLE, bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};
use zerocopy::{FromBytes, IntoBytes};

/// Lets aya's maps hold any type that zerocopy vouches for.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

// SAFETY: the bounds say that any bytes make a `T`, and that it has no padding.
unsafe impl<T: FromBytes + IntoBytes + Copy + 'static> aya::Pod for Plain<T> {}

/// Runs a command that returns a descriptor. Pointers that `fill` stores must outlive the call.
fn create(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: the union holds only integers. The kernel reads it and what it points to, and gives a new descriptor.
    unsafe {
        let mut attr: bpf_attr = std::mem::zeroed();
        fill(&mut attr);
        let fd = super::check(libc::syscall(libc::SYS_bpf, command as u32, &raw mut attr, size_of::<bpf_attr>()))?;
        Ok(OwnedFd::from_raw_fd(fd as RawFd))
    }
}

pub fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    create(bpf_cmd::BPF_BTF_LOAD, |attr| {
        attr.__bindgen_anon_7.btf = btf.as_ptr() as u64;
        attr.__bindgen_anon_7.btf_size = btf.len() as u32;
    })
}

#[derive(Clone, Copy)]
pub enum ProgramKind {
    /// A sleepable one, for perf events or for multi links.
    Uprobe {
        multi: bool,
    },
    PerfEvent,
}

/// Loads a relocated function. The verifier writes to `log` unless it is empty.
pub fn load_program(
    function: &Function,
    license: &CStr,
    btf: BorrowedFd,
    kind: ProgramKind,
    log: &mut [u8],
) -> io::Result<OwnedFd> {
    let functions = function.func_info.func_info_bytes();
    create(bpf_cmd::BPF_PROG_LOAD, |attr| {
        // SAFETY: every member of the union is plain integers.
        let load = unsafe { &mut attr.__bindgen_anon_3 };
        load.prog_type = bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT as u32;
        if let ProgramKind::Uprobe { multi } = kind {
            load.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
            load.expected_attach_type = if multi { bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32 } else { 0 };
            load.prog_flags = BPF_F_SLEEPABLE;
        }
        load.prog_name.iter_mut().zip(function.name.bytes().take(15)).for_each(|(to, from)| *to = from as _);
        (load.insns, load.insn_cnt) = (function.instructions.as_ptr() as u64, function.instructions.len() as u32);
        load.license = license.as_ptr() as u64;
        load.prog_btf_fd = btf.as_raw_fd() as u32;
        (load.func_info, load.func_info_cnt) = (functions.as_ptr() as u64, function.func_info.len() as u32);
        load.func_info_rec_size = function.func_info_rec_size as u32;
        if !log.is_empty() {
            (load.log_level, load.log_buf, load.log_size) = (1, log.as_mut_ptr() as u64, log.len() as u32);
        }
    })
}

/// Puts probes into the file at `path`, in order: in one process, or in all if `pid` is zero. Each probe is an offset,
/// the offset of a USDT semaphore or zero, and a cookie.
pub fn link_uprobes(program: BorrowedFd, path: &CStr, pid: u32, probes: &[[u64; 3]]) -> io::Result<OwnedFd> {
    let [offsets, semaphores, cookies] = [0, 1, 2].map(|field| Vec::from_iter(probes.iter().map(|probe| probe[field])));
    create(bpf_cmd::BPF_LINK_CREATE, |attr| {
        attr.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        attr.link_create.attach_type = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
        // SAFETY: every member of the union is plain integers.
        let multi = unsafe { &mut attr.link_create.__bindgen_anon_3.uprobe_multi };
        (multi.path, multi.pid, multi.cnt) = (path.as_ptr() as u64, pid, probes.len() as u32);
        (multi.offsets, multi.cookies) = (offsets.as_ptr() as u64, cookies.as_ptr() as u64);
        multi.ref_ctr_offsets = semaphores.as_ptr() as u64;
    })
}

/// Runs the program for each of the event's samples. The link keeps the event open.
pub fn link_perf_event(program: BorrowedFd, event: &impl AsRawFd, cookie: u64) -> io::Result<OwnedFd> {
    create(bpf_cmd::BPF_LINK_CREATE, |attr| {
        attr.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        attr.link_create.__bindgen_anon_2.target_fd = event.as_raw_fd() as u32;
        attr.link_create.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
        attr.link_create.__bindgen_anon_3.perf_event.bpf_cookie = cookie;
    })
}
