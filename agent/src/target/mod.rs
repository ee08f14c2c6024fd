//! The processes that are being watched, kept up to date as they fork, exec, load code and end.

pub mod files;
pub mod launch;
pub mod process;
pub mod select;
mod sideband;

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use ptagent_common::MAX_PROCESSES;
use rustix::event::{Timespec, epoll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use self::files::Files;
use self::process::{FOREVER, Process, Thread};
use self::select::Selection;
pub use self::sideband::Sideband;
use self::sideband::{Entry, Notice};
use crate::bpf::Kernel;
use crate::sys;

/// Long enough for the rings to have moved on.
const MEMORY_NS: u64 = 30_000_000_000;
/// In the epoll set, the key of a side-band ring. Any other key is a pid.
const SIDEBAND: u64 = 0;

pub type Processes = BTreeMap<u32, Arc<Process>>;

/// What a call of [`Targets::update`] found, as pids.
#[derive(Default)]
pub struct Changes {
    /// New targets that may have inherited nothing from another.
    pub adopted: Vec<u32>,
    /// Each parent and its child.
    pub forked: Vec<(u32, u32)>,
    pub loaded_code: Vec<u32>,
    pub ended: Vec<u32>,
}

pub struct Targets {
    pub processes: Processes,
    selection: Selection,
    files: Files,
    sideband: Sideband,
    kernel: Arc<Kernel>,
    /// One for each process that is alive.
    pidfds: BTreeMap<u32, OwnedFd>,
    ready: OwnedFd,
    /// A child from before this time may not have inherited all that its parent has been given.
    pub settled: u64,
    /// How long what has ended is remembered.
    pub memory: u64,
}

impl AsFd for Targets {
    /// Readable when there is something for [`Targets::update`] to do.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

impl Targets {
    /// The side-band must have been open since before any process was scanned.
    pub fn new(selection: Selection, files: Files, sideband: Sideband, kernel: Arc<Kernel>) -> Result<Self> {
        let ready = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for ring in sideband.descriptors() {
            epoll::add(&ready, ring, epoll::EventData::new_u64(SIDEBAND), epoll::EventFlags::IN)?;
        }
        Ok(Self {
            processes: Processes::new(),
            selection,
            files,
            sideband,
            kernel,
            pidfds: BTreeMap::new(),
            ready,
            settled: 0,
            memory: MEMORY_NS,
        })
    }

    pub fn alive(&self) -> impl Iterator<Item = u32> {
        self.pidfds.keys().copied()
    }

    /// Whether a process that is no target's child can still become one.
    pub fn may_grow(&self) -> bool {
        !matches!(self.selection, Selection::Pids(_))
    }

    /// Makes a running process a target.
    pub fn adopt(&mut self, mut process: Process) -> Result<()> {
        let inserted = self.kernel.tables().targets.insert(process.pid, 1, 0);
        inserted.with_context(|| format!("cannot watch more than {MAX_PROCESSES} processes; choose fewer"))?;
        process.watched.start = sys::now();
        self.insert(process)
    }

    fn insert(&mut self, mut process: Process) -> Result<()> {
        let pid = process.pid;
        match pidfd_open(Pid::from_raw(pid as i32).context("pid 0")?, PidfdFlags::empty()) {
            Ok(pidfd) => {
                epoll::add(&self.ready, &pidfd, epoll::EventData::new_u64(pid.into()), epoll::EventFlags::IN)?;
                self.pidfds.insert(pid, pidfd);
            }
            Err(rustix::io::Errno::MFILE) => {
                anyhow::bail!("cannot watch pid {pid}: too many open files; raise `ulimit -n`")
            }
            Err(_) => process.watched.end = sys::now(),
        }
        self.processes.insert(pid, Arc::new(process));
        Ok(())
    }

    fn is_target_in_kernel(&self, pid: u32) -> bool {
        self.kernel.tables().targets.get(&pid, 0).is_ok()
    }

    /// Takes in what has happened. `has_site` judges a newcomer, where the choice of targets was left to ptagent.
    pub fn update(&mut self, mut has_site: impl FnMut(&Process) -> bool) -> Result<Changes> {
        let mut changes = Changes::default();
        // Ends are noted first and acted on last, so that the notices of a process are all read before it is let go.
        let ended = self.newly_ended()?;
        let (entries, lost) = self.sideband.drain();
        let mut strangers = Vec::new();
        for entry in entries {
            self.apply(entry, &mut changes, &mut strangers)?;
        }
        if lost {
            for pid in Vec::from_iter(self.alive()) {
                let process = self.processes.get_mut(&pid).map(Arc::make_mut);
                changes.loaded_code.extend(process.and_then(|it| it.rescan(&mut self.files).ok()).map(|()| pid));
            }
            strangers = select::visible_pids();
        }
        strangers.sort_unstable();
        strangers.dedup();
        for pid in strangers {
            // The notice of a fork can be lost, or come late from another CPU.
            let is_child = self.is_target_in_kernel(pid);
            if self.pidfds.contains_key(&pid) || !is_child && !self.selection.admits(pid) {
                continue;
            }
            let Ok(process) = Process::scan(pid, &mut self.files) else { continue };
            if is_child || !matches!(self.selection, Selection::WithSite { .. }) || has_site(&process) {
                self.adopt(process)?;
                changes.adopted.push(pid);
            }
        }
        for pid in ended {
            self.end(pid, &mut changes);
        }
        Ok(changes)
    }

    fn newly_ended(&self) -> Result<Vec<u32>> {
        let mut events = vec![MaybeUninit::uninit(); self.pidfds.len() + self.sideband.descriptors().count()];
        let (ready, _) = epoll::wait(&self.ready, &mut events[..], Some(&Timespec::default()))?;
        Ok(ready.iter().map(|event| event.data.u64()).filter(|&key| key != SIDEBAND).map(|pid| pid as u32).collect())
    }

    /// The kernel's entry for the pid stays until [`Targets::tidy`]. It is harmless: a fork that reuses the pid resets it.
    fn end(&mut self, pid: u32, changes: &mut Changes) {
        if let (Some(_), Some(process)) = (self.pidfds.remove(&pid), self.processes.get_mut(&pid)) {
            Arc::make_mut(process).watched.end = sys::now();
            changes.ended.push(pid);
        }
    }

    fn apply(&mut self, entry: Entry, changes: &mut Changes, strangers: &mut Vec<u32>) -> Result<()> {
        let Entry { time, pid, tid, notice } = entry;
        if let (Notice::Forked { parent_pid, parent_tid }, true) = (&notice, pid == tid) {
            return self.fork(pid, (*parent_pid, *parent_tid), time, changes, strangers);
        }
        let Some(process) = self.processes.get_mut(&pid).filter(|process| process.watched.end >= time) else {
            strangers.extend(matches!(notice, Notice::Mapped(_)).then_some(pid));
            return Ok(());
        };
        let process = Arc::make_mut(process);
        match notice {
            Notice::Mapped(mapped) => {
                process.map(&mapped, time, &mut self.files);
                if changes.loaded_code.last() != Some(&pid) {
                    changes.loaded_code.push(pid);
                }
            }
            Notice::Named { name, by_exec } => {
                if by_exec {
                    process.exec(time);
                }
                if tid == pid {
                    process.name.clone_from(&name);
                }
                process.threads.insert(tid, Thread { name, ended: FOREVER });
            }
            Notice::Forked { parent_tid, .. } => {
                let name = process.thread_name(parent_tid);
                process.threads.insert(tid, Thread { name, ended: FOREVER });
            }
            Notice::Exited => process.threads.get_mut(&tid).into_iter().for_each(|thread| thread.ended = time),
        }
        Ok(())
    }

    fn fork(
        &mut self,
        pid: u32,
        parent: (u32, u32),
        time: u64,
        changes: &mut Changes,
        strangers: &mut Vec<u32>,
    ) -> Result<()> {
        if self.processes.get(&pid).is_some_and(|known| known.watched.start >= time) {
            return Ok(());
        }
        let Some(process) = self.processes.get(&parent.0).filter(|process| process.watched.end >= time) else {
            strangers.push(pid);
            return Ok(());
        };
        let child = process.forked(pid, parent.1, time);
        changes.forked.push((parent.0, pid));
        if time < process.watched.start.max(self.settled) {
            changes.adopted.push(pid);
            self.adopt(child)
        } else {
            self.insert(child)
        }
    }

    /// Forgets what ended long ago.
    pub fn tidy(&mut self) {
        let before = sys::now().saturating_sub(self.memory);
        self.processes.retain(|&pid, process| {
            Arc::make_mut(process).forget_before(before);
            let keep = process.watched.end >= before;
            if !keep {
                let _ = self.kernel.tables().targets.remove(&pid);
            }
            keep
        });
        self.files.forget_closed();
    }
}
