//! Keeps each file's probes attached to the targets that map it.
//!
//! A probe that is attached to one process does not cover its children, and attaching to a child takes a moment in
//! which calls pass unseen. So a target's own executable is probed in every process, provided that only targets run
//! it. When another process is seen to trap, every probe is narrowed to the targets for good. Libraries are shared
//! with everything, and are only ever probed process by process.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, anyhow};
use ptagent_common::probe::role;
use rustc_hash::FxHashMap;

use crate::bpf::{Kernel, Links, Scope, Uprobe};
use crate::target::files::{FileId, MappedFile};

const ENOTSUPP: i32 = 524;

struct Batch {
    /// Set for the exits of a rule that may be timed lazily.
    exits_of: Option<u16>,
    probes: Vec<Uprobe>,
    active: bool,
    links: FxHashMap<Scope, Links>,
}

struct Probed {
    file: Arc<MappedFile>,
    users: BTreeSet<u32>,
    /// Zero, `FILE_WIDE` or `SUCCESSOR`.
    reach: u8,
    /// By the offset of the probe. The kernel wants all the probes on one instruction to name the same semaphore.
    semaphores: FxHashMap<u64, u64>,
    batches: Vec<Batch>,
}

pub struct Attachments {
    files: FxHashMap<FileId, Probed>,
    kernel: Arc<Kernel>,
}

/// Closing a link waits for the kernel for tens of milliseconds, which the caller need not.
pub fn close_later(links: Vec<Links>) {
    if !links.is_empty() {
        // If there is no thread to be had, the closure is dropped here and closes them all the same.
        let _ = std::thread::Builder::new().spawn(move || drop(Links::from_iter(links)));
    }
}

impl Probed {
    /// Attaches whatever is missing.
    fn attach(&mut self, kernel: &Kernel) -> Result<()> {
        let scopes = match self.reach {
            role::FILE_WIDE => Vec::from_iter(self.users.first().map(|_| Scope::File)),
            _ => self.users.iter().copied().map(Scope::Process).collect(),
        };
        for batch in self.batches.iter_mut().filter(|batch| batch.active) {
            for &scope in &scopes {
                if batch.links.contains_key(&scope) {
                    continue;
                }
                let mut probes = batch.probes.clone();
                probes.iter_mut().for_each(|it| it.probe.roles |= self.reach);
                let links = match kernel.attach_uprobes(&self.file.handle, scope, &probes) {
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Links::default(),
                    result => result.map_err(|error| explain(&error, &self.file))?,
                };
                batch.links.insert(scope, links);
            }
        }
        Ok(())
    }

    fn detach(&mut self, scope: Scope) -> impl Iterator<Item = Links> {
        self.batches.iter_mut().filter_map(move |batch| batch.links.remove(&scope))
    }
}

fn explain(error: &std::io::Error, file: &MappedFile) -> anyhow::Error {
    let path = &file.path;
    match error.raw_os_error() {
        Some(ENOTSUPP) => {
            anyhow!("the kernel cannot probe an instruction of the site in {path:?}; choose a caller or callee")
        }
        Some(libc::EMFILE) => anyhow!("cannot probe {path:?}: {error}; raise `ulimit -n`, or use a narrower name"),
        _ => anyhow!("cannot probe {path:?}: {error}; `ptagent doctor` says what this host lacks"),
    }
}

impl Attachments {
    pub fn new(kernel: Arc<Kernel>) -> Self {
        Self { files: FxHashMap::default(), kernel }
    }

    pub fn files(&self) -> impl Iterator<Item = &MappedFile> {
        self.files.values().map(|probed| &*probed.file)
    }

    pub fn knows(&self, file: &FileId) -> bool {
        self.files.contains_key(file)
    }

    pub fn add_file(&mut self, file: &Arc<MappedFile>, only_targets_run_it: bool, semaphores: FxHashMap<u64, u64>) {
        let wide = only_targets_run_it && self.kernel.control().narrowed.load(Relaxed) == 0;
        let reach = if wide { role::FILE_WIDE } else { 0 };
        self.files.insert(
            file.id,
            Probed { file: file.clone(), users: BTreeSet::new(), reach, semaphores, batches: Vec::new() },
        );
    }

    /// The probes go in, in order, at the next [`Attachments::attach`].
    pub fn add_probes(&mut self, file: &FileId, exits_of: Option<u16>, mut probes: Vec<Uprobe>) {
        if let Some(probed) = self.files.get_mut(file).filter(|_| !probes.is_empty()) {
            probes.iter_mut().for_each(|probe| probe.semaphore = probed.semaphores.get(&probe.offset).copied());
            probed.batches.push(Batch { exits_of, probes, active: true, links: FxHashMap::default() });
        }
    }

    /// Takes back the probes that were added last, after they failed to attach.
    pub fn withdraw_last(&mut self, file: &FileId) {
        self.files.get_mut(file).and_then(|probed| probed.batches.pop());
    }

    /// Brings a file's probes up to date, for one more process if given.
    pub fn attach(&mut self, file: &FileId, user: Option<u32>) -> Result<()> {
        let Some(probed) = self.files.get_mut(file) else { return Ok(()) };
        if user.is_some_and(|pid| !probed.users.insert(pid)) {
            return Ok(());
        }
        probed.attach(&self.kernel)
    }

    pub fn set_exits(&mut self, file: &FileId, rule: u16, active: bool) -> Result<()> {
        let batches = self.files.get_mut(file).into_iter().flat_map(|probed| &mut probed.batches);
        for batch in batches.filter(|batch| batch.exits_of == Some(rule) && batch.active != active) {
            batch.active = active;
            close_later(batch.links.drain().map(|(_, links)| links).collect());
        }
        self.attach(file, None)
    }

    pub fn remove_process(&mut self, pid: u32) {
        let mut closing = Vec::new();
        self.files.retain(|_, probed| {
            if probed.users.remove(&pid) {
                closing.extend(probed.detach(if probed.reach == role::FILE_WIDE && probed.users.is_empty() {
                    Scope::File
                } else {
                    Scope::Process(pid)
                }));
            }
            !probed.users.is_empty() || !probed.batches.is_empty()
        });
        close_later(closing);
    }

    /// If a process that is no target has trapped, replaces the file-wide probes with no moment of both or neither.
    pub fn narrow_if_shared(&mut self) -> Result<()> {
        let control = self.kernel.control();
        if control.foreign.load(Relaxed) == 0 || control.narrowed.load(Relaxed) != 0 {
            return Ok(());
        }
        let mut closing = Vec::new();
        for probed in self.files.values_mut().filter(|probed| probed.reach == role::FILE_WIDE) {
            probed.reach = role::SUCCESSOR;
            probed.attach(&self.kernel)?;
            closing.extend(probed.detach(Scope::File));
        }
        control.narrowed.store(1, Relaxed);
        close_later(closing);
        Ok(())
    }

    /// The offsets at which each file has had probes.
    pub fn offsets(&self) -> FxHashMap<FileId, Vec<u64>> {
        let offsets =
            |probed: &Probed| probed.batches.iter().flat_map(|batch| &batch.probes).map(|it| it.offset).collect();
        self.files.iter().map(|(&id, probed)| (id, offsets(probed))).collect()
    }

    /// Whether a process that maps the file is without some of its probes.
    pub fn leaves_out(&self, file: &FileId, pid: u32) -> bool {
        self.files.get(file).is_some_and(|probed| {
            let covered = probed.users.contains(&pid) || probed.reach == role::FILE_WIDE && !probed.users.is_empty();
            !covered && !probed.batches.is_empty()
        })
    }

    pub fn close(&mut self) {
        let batches = self.files.values_mut().flat_map(|probed| &mut probed.batches);
        close_later(batches.flat_map(|batch| batch.links.drain().map(|(_, links)| links)).collect());
    }
}
