//! Attaches the uprobe program: by one link for many probes where the kernel can, and otherwise by a perf event each.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya_obj::{Function, Object};
use perf_event::Builder;
use perf_event::events::Software;
use ptagent_common::probe::Probe;

use super::programs::refused;
use super::{OBJECT, map_fd};
use crate::host;
use crate::sys::bpf::{self, ProgramKind};

const UPROBE_TYPE: &str = "/sys/bus/event_source/devices/uprobe/type";
const PROGRAM: &str = "probe";
const LAZY_EXIT: &str = "lazy_exit";
/// Closing a link mostly waits for the kernel, so this many are closed at once.
const CLOSING_THREADS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// Every process that maps the file, now or later.
    File,
    Process(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Uprobe {
    pub offset: u64,
    pub semaphore: Option<u64>,
    pub probe: Probe,
}

/// Probes that stay in place until this is dropped, or the agent dies.
#[derive(Default)]
pub struct Links(Vec<OwnedFd>);

impl FromIterator<Self> for Links {
    fn from_iter<I: IntoIterator<Item = Self>>(all: I) -> Self {
        Self(all.into_iter().flat_map(|mut links| std::mem::take(&mut links.0)).collect())
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        let share = self.0.len().div_ceil(CLOSING_THREADS);
        std::thread::scope(|scope| {
            while self.0.len() > share {
                let links = self.0.split_off(self.0.len() - share);
                // If there is no thread to be had, the closure is dropped here and closes them all the same.
                let _ = std::thread::Builder::new().spawn_scoped(scope, move || drop(links));
            }
            self.0.clear();
        });
    }
}

pub struct Uprobes {
    program: OwnedFd,
    multi: bool,
    lazy_exit: (Source, OnceLock<Option<OwnedFd>>),
    btf: OwnedFd,
    /// The descriptors that its instructions name.
    _maps: Vec<OwnedFd>,
}

struct Source {
    function: Function,
    license: CString,
}

impl Source {
    fn load(&self, btf: &OwnedFd, kind: ProgramKind) -> io::Result<OwnedFd> {
        let load = |log: &mut [u8]| bpf::load_program(&self.function, &self.license, btf.as_fd(), kind, log);
        load(&mut []).or_else(|error| {
            let mut log = vec![0; 1 << 24];
            load(&mut log).map_err(|_| {
                log::debug!("{}", CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy());
                error
            })
        })
    }
}

impl Uprobes {
    /// The kind of link must be named when a program is loaded, which aya cannot do. So this relocates a second copy
    /// of the object against the maps that aya made.
    pub fn relocate(ebpf: &Ebpf) -> Result<(Object, OwnedFd, Vec<OwnedFd>)> {
        let mut object = Object::parse(OBJECT)?;
        let features = aya::features().btf().with_context(|| refused(PROGRAM))?;
        let btf = object.fixup_and_sanitize_btf(features)?.context("the eBPF object has no BTF")?;
        let btf = bpf::load_btf(&btf.to_bytes()).with_context(|| refused(PROGRAM))?;
        let sections = object.functions.keys().map(|&(section, _)| section).collect();
        let maps = std::mem::take(&mut object.maps);
        let fds = maps.keys().map(|name| Ok(map_fd(ebpf, name)?.try_clone_to_owned()?)).collect::<Result<Vec<_>>>()?;
        let maps = maps.iter().zip(&fds).map(|((name, map), fd)| (name.as_str(), fd.as_raw_fd(), map));
        object.relocate_maps(maps, &sections)?;
        object.relocate_calls(&sections)?;
        Ok((object, btf, fds))
    }

    pub fn load((object, btf, _maps): (Object, OwnedFd, Vec<OwnedFd>)) -> Result<Self> {
        let source = |name| {
            let program = &object.programs[name];
            Source { function: object.functions[&program.function_key()].clone(), license: program.license.clone() }
        };
        let multi = host::has_uprobe_multi();
        let program = source(PROGRAM).load(&btf, ProgramKind::Uprobe { multi }).with_context(|| refused(PROGRAM))?;
        Ok(Self { program, multi, lazy_exit: (source(LAZY_EXIT), OnceLock::new()), btf, _maps })
    }

    /// The program for breakpoints. Most runs never need it, so it is loaded at its first use.
    pub fn lazy_exit(&self) -> Option<BorrowedFd<'_>> {
        let (source, loaded) = &self.lazy_exit;
        loaded.get_or_init(|| source.load(&self.btf, ProgramKind::PerfEvent).ok()).as_ref().map(AsFd::as_fd)
    }

    /// Puts the probes in place, in order.
    pub fn attach(&self, file: &File, scope: Scope, probes: &[Uprobe]) -> io::Result<Links> {
        let path = CString::new(crate::sys::path_of(file))?;
        let mut links = Links::default();
        if !self.multi {
            for probe in probes {
                links.0.push(self.attach_one(&path, scope, probe)?);
            }
        } else if !probes.is_empty() {
            let pid = if let Scope::Process(pid) = scope { pid } else { 0 };
            let probes = probes.iter().map(|it| [it.offset, it.semaphore.unwrap_or(0), it.probe.to_cookie()]);
            links.0.push(bpf::link_uprobes(self.program.as_fd(), &path, pid, &Vec::from_iter(probes))?);
        }
        Ok(links)
    }

    /// The program runs for every thread and on every CPU, whichever the event names.
    fn attach_one(&self, path: &CStr, scope: Scope, probe: &Uprobe) -> io::Result<OwnedFd> {
        // perf-event2's own uprobe type cannot be built into an event, and has no semaphore.
        let mut builder = Builder::new(Software::DUMMY);
        let attrs = builder.attrs_mut();
        attrs.type_ = std::fs::read_to_string(UPROBE_TYPE)?.trim().parse().map_err(io::Error::other)?;
        attrs.config = probe.semaphore.unwrap_or(0) << 32;
        attrs.uprobe_path = path.as_ptr() as u64;
        attrs.probe_offset = probe.offset;
        match scope {
            Scope::File => builder.any_pid().one_cpu(host::online_cpus()?[0] as usize),
            Scope::Process(pid) => builder.observe_pid(pid as i32),
        };
        bpf::link_perf_event(self.program.as_fd(), &builder.enabled(true).build()?, probe.probe.to_cookie())
    }
}
