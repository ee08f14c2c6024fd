//! The files that targets run. Each is held open from when it is first seen, so that it outlives its process and its
//! name.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use ptagent_snapshot::{BlobId, map_file};
use ptagent_trigger::{DebugLinks, Image, debug_links, is_debug_file_for};
use rustc_hash::FxHashMap;
use rustix::fs::{Mode, OFlags, ResolveFlags};

/// A process's root directory. Paths from the process resolve inside it and cannot lead out.
#[derive(Clone)]
pub struct Root(Arc<OwnedFd>);

impl Root {
    pub fn of(pid: u32) -> io::Result<Self> {
        let root = rustix::fs::open(format!("/proc/{pid}/root"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self(Arc::new(root)))
    }

    /// Opens a regular file. Anything else is refused unopened, since opening a device or a pipe can act or block.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let found = File::from(rustix::fs::openat2(&self.0, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?);
        reopen(&found)
    }
}

fn shares_mounts(pid: u32) -> bool {
    let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    namespace(&pid.to_string()).is_some_and(|theirs| Some(theirs) == namespace("self"))
}

fn reopen(found: &File) -> io::Result<File> {
    if !found.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(crate::sys::path_of(found))
}

/// Tells files apart, and a file from what it was before it was overwritten in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    inode: u64,
    modified: (i64, i64),
}

impl FileId {
    pub fn of(metadata: &std::fs::Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

/// Some bytes, and their checksum once it is needed.
pub struct Contents {
    pub bytes: Bytes,
    id: OnceLock<BlobId>,
}

impl Contents {
    fn map(file: &File) -> io::Result<Self> {
        Ok(Self { bytes: map_file(file)?, id: OnceLock::new() })
    }

    /// The kernel gives every 64-bit process the same vDSO, so this is the agent's own.
    pub fn vdso() -> Option<Self> {
        let (_, mappings) = super::process::code_mappings(std::process::id()).ok()?;
        let addresses = &mappings.iter().find(|mapping| mapping.name == Path::new("[vdso]"))?.addresses;
        let mut bytes = vec![0; (addresses.end - addresses.start) as usize];
        File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, addresses.start).ok()?;
        Some(Self { bytes: bytes.into(), id: OnceLock::new() })
    }

    pub fn id(&self) -> BlobId {
        *self.id.get_or_init(|| BlobId::of(&self.bytes))
    }
}

pub struct MappedFile {
    pub id: FileId,
    /// As the target sees it.
    pub path: PathBuf,
    pub handle: File,
    pub contents: Contents,
    /// There are none if it is not a 64-bit x86 ELF file.
    pub links: Option<DebugLinks>,
    root: Root,
    debug_dirs: Arc<[PathBuf]>,
    debug: OnceLock<Option<Contents>>,
    image: OnceLock<Option<Image>>,
}

impl MappedFile {
    pub fn image(&self) -> Option<&Image> {
        let open = || Image::new(self.contents.bytes.clone(), self.debug().map(|debug| debug.bytes.clone())).ok();
        self.image.get_or_init(open).as_ref()
    }

    /// Its separate debug file, from the target's root or a `--debug-dir`.
    pub fn debug(&self) -> Option<&Contents> {
        self.debug.get_or_init(|| self.find_debug_file()).as_ref()
    }

    fn find_debug_file(&self) -> Option<Contents> {
        let links = self.links.as_ref().filter(|links| !links.has_dwarf)?;
        let directory = self.path.parent()?;
        let by_id = links.build_id.as_deref().and_then(<[u8]>::split_first);
        let by_id =
            by_id.map(|(first, rest)| PathBuf::from(format!(".build-id/{first:02x}/{}.debug", hex::encode(rest))));
        let name = links.debug_link.as_ref().and_then(|(name, _)| name.file_name());
        let mirrored = name.map(|name| directory.strip_prefix("/").unwrap_or(directory).join(name));
        let within_debug_dir = [by_id, mirrored, name.map(PathBuf::from)].into_iter().flatten();

        let beside = name.into_iter().flat_map(|name| [directory.join(name), directory.join(".debug").join(name)]);
        let inside = within_debug_dir.clone().map(|path| Path::new("/usr/lib/debug").join(path)).chain(beside);
        let ours =
            self.debug_dirs.iter().flat_map(|dir| within_debug_dir.clone().map(|path| File::open(dir.join(path))));
        let candidates = inside.map(|path| self.root.open(&path)).chain(ours);
        candidates
            .filter_map(|file| Contents::map(&file.ok()?).ok())
            .find(|candidate| candidate.bytes != self.contents.bytes && is_debug_file_for(links, &candidate.bytes))
    }

    /// Whether it is the executable of a running process.
    pub fn is_run_by(&self, pid: u32) -> bool {
        std::fs::metadata(format!("/proc/{pid}/exe")).is_ok_and(|executable| FileId::of(&executable) == self.id)
    }

    /// What the file holds at a link-time address, before any relocation.
    pub fn word_at(&self, address: u64) -> Option<u64> {
        let offset = self.image()?.offset_of(address)?;
        Some(u64::from_ne_bytes(*self.contents.bytes.get(offset as usize..)?.first_chunk()?))
    }

    /// The link-time address of a byte of code.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.image()?.address_of(offset)
    }
}

/// A file as the kernel describes a mapping of it.
pub struct FileName<'a> {
    pub path: &'a Path,
    pub inode: u64,
    pub addresses: std::ops::Range<u64>,
}

pub struct Files {
    open: FxHashMap<FileId, Weak<MappedFile>>,
    debug_dirs: Arc<[PathBuf]>,
}

impl Files {
    pub fn new(debug_dirs: &[PathBuf]) -> Self {
        Self { open: FxHashMap::default(), debug_dirs: debug_dirs.into() }
    }

    /// Opens the very file that a process has mapped, never another that now has its name.
    pub fn open_mapped(&mut self, pid: u32, root: &Root, name: &FileName) -> io::Result<Arc<MappedFile>> {
        let bytes = name.path.as_os_str().as_encoded_bytes();
        let path = Path::new(<OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(
            bytes.strip_suffix(b" (deleted)").unwrap_or(bytes),
        ));
        let direct =
            |path: &Path| reopen(&rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into());
        let std::ops::Range { start, end } = name.addresses;
        // Only the first way works for any deleted file, and it needs CAP_CHECKPOINT_RESTORE. The last is for a
        // chroot, whose paths the kernel gives as seen from our root. Device numbers are no test: overlayfs has two.
        let ways: [&dyn Fn() -> io::Result<File>; 4] = [
            &|| direct(format!("/proc/{pid}/map_files/{start:x}-{end:x}").as_ref()),
            &|| root.open(path),
            &|| direct(format!("/proc/{pid}/exe").as_ref()),
            &|| if shares_mounts(pid) { direct(path) } else { Err(io::ErrorKind::NotFound.into()) },
        ];
        let is_same = |file: &File| file.metadata().is_ok_and(|found| found.ino() == name.inode);
        let file = ways.iter().filter_map(|open| open().ok()).find(is_same);
        self.adopt(file.ok_or_else(|| io::Error::other("it was deleted, replaced or is unreadable"))?, path, root)
    }

    pub fn adopt(&mut self, handle: File, path: &Path, root: &Root) -> io::Result<Arc<MappedFile>> {
        let id = FileId::of(&handle.metadata()?);
        if let Some(known) = self.open.get(&id).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let contents = Contents::map(&handle)?;
        let file = Arc::new(MappedFile {
            id,
            path: path.to_owned(),
            handle,
            links: debug_links(&contents.bytes).ok(),
            contents,
            root: root.clone(),
            debug_dirs: self.debug_dirs.clone(),
            debug: OnceLock::new(),
            image: OnceLock::new(),
        });
        self.open.insert(id, Arc::downgrade(&file));
        Ok(file)
    }

    pub fn forget_closed(&mut self) {
        self.open.retain(|_, file| file.strong_count() > 0);
    }
}
