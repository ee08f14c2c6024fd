//! What has been learnt of a snapshot's modules, shared by the threads that analyse it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use bytes::Bytes;
use ptagent_snapshot::{BlobId, Module, ModuleKind, Snapshot};
use ptagent_trigger::GoTable;
use rustc_hash::FxHashMap;

use super::index::Index;
use super::layout::{Layout, has_absurd_section, has_dwarf};
use super::{Frame, FrameId, Function};
use crate::space::{PERF_PRODUCER, Place};
use crate::text::printable;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}

#[derive(Default)]
pub struct Image {
    pub contents: Bytes,
    pub layout: Layout,
    /// The files that may hold its symbols, best first, each with whether it has DWARF.
    pub files: Vec<(PathBuf, bool)>,
    pub index: Index,
    pub go: Option<GoTable>,
    /// What `go` needs to name inlined calls.
    pub go_inlining: OnceLock<Option<Bytes>>,
    /// The functions that have been looked up, by their first address, each with its end.
    pub functions: Mutex<BTreeMap<u64, (u64, Function)>>,
}

#[derive(Default)]
pub struct Frames {
    /// Each frame, and for a function its entry.
    pub list: Vec<(Frame, Option<Place>)>,
    ids: FxHashMap<Frame, FrameId>,
}

impl Frames {
    pub fn intern(&mut self, frame: Frame, entry: Option<Place>) -> FrameId {
        let id = *self.ids.entry(frame).or_insert_with_key(|frame| {
            self.list.push((frame.clone(), None));
            FrameId(self.list.len() as u32 - 1)
        });
        let known = &mut self.list[id.0 as usize].1;
        *known = known.or(entry);
        id
    }
}

pub struct Tables<'a> {
    snapshot: &'a Snapshot,
    images: Vec<OnceLock<Image>>,
    frames: Mutex<Frames>,
    /// The first thing that went wrong with each module.
    warnings: Mutex<BTreeMap<usize, String>>,
}

impl<'a> Tables<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Arc<Self> {
        let images = snapshot.manifest.modules.iter().map(|_| OnceLock::new()).collect();
        Arc::new(Self { snapshot, images, frames: Mutex::default(), warnings: Mutex::default() })
    }

    pub fn frames(&self) -> MutexGuard<'_, Frames> {
        lock(&self.frames)
    }

    pub fn module(&self, index: usize) -> &'a Module {
        &self.snapshot.manifest.modules[index]
    }

    pub fn image(&self, index: usize) -> &Image {
        self.images[index].get_or_init(|| {
            self.load(index).map_err(|cause| self.warn(index, "code and names", cause)).unwrap_or_default()
        })
    }

    fn load(&self, index: usize) -> Result<Image, String> {
        const LOST: &str = "names or lines";
        let (module, blobs) = (self.module(index), &self.snapshot.blobs);
        let contents = module.contents.map(|id| blobs.bytes(id)).transpose().map_err(|cause| cause.to_string())?;
        let debug = module.debug.and_then(|id| blobs.bytes(id).map_err(|cause| self.warn(index, LOST, cause)).ok());
        if let ModuleKind::Anonymous | ModuleKind::Uprobes = module.kind {
            return Ok(Image {
                contents: contents.unwrap_or_default(),
                layout: Layout::flat(),
                index: debug.map(Index::of_perf_map).unwrap_or_default(),
                ..Image::default()
            });
        }
        let contents = contents.ok_or(match &*self.snapshot.manifest.producer {
            PERF_PRODUCER => "no file with its build id was found; give --symfs or --buildid-dir, or for the kernel record with --kcore",
            _ => "the snapshot has no copy of it",
        })?;
        let layout = Layout::parse(&contents).map_err(|cause| self.warn(index, "names", cause)).unwrap_or_default();
        let path = |id: BlobId| {
            let bytes = blobs.bytes(id).ok()?;
            if has_absurd_section(&bytes) {
                self.warn(index, "source lines", "a compressed section is damaged, or expands to over 8 GiB");
                return None;
            }
            Some((blobs.path(id).map_err(|cause| self.warn(index, LOST, cause)).ok()?, has_dwarf(&bytes)))
        };
        let files = [debug.as_ref().and(module.debug), module.contents.filter(|_| module.kind == ModuleKind::Elf)];
        Ok(Image {
            index: Index::of_elf(&Vec::from_iter(debug.into_iter().chain([contents.clone()]))),
            go: GoTable::find(&contents),
            contents,
            layout,
            files: files.into_iter().flatten().filter_map(path).collect(),
            ..Image::default()
        })
    }

    pub fn warn(&self, module: usize, lost: &str, cause: impl Display) {
        lock(&self.warnings).entry(module).or_insert_with(|| {
            format!("{lost} in {} are missing: {}", printable(&self.module(module).path), printable(&cause.to_string()))
        });
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut *lock(&self.warnings)).into_values().collect()
    }
}
