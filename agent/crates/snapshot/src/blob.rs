//! Bulk data, named by its checksum. A blob is either inside the snapshot or in a directory beside it, which all the
//! snapshots there share.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, BufReader, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fmt, str};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use twox_hash::XxHash3_128;

use crate::Error;

/// The name of the shared directory, and the prefix of blobs inside a snapshot.
pub const SHARED_DIRECTORY: &str = "files";

/// The 128-bit XXH3 of a blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct BlobId(u128);

impl BlobId {
    pub fn of(bytes: &[u8]) -> Self {
        Self(XxHash3_128::oneshot(bytes))
    }

    /// The id of what `fill` writes, which also goes to `out`.
    pub fn of_written(out: impl Write, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<Self> {
        let mut hashing = Hashing { out, hasher: XxHash3_128::new() };
        fill(&mut hashing)?;
        Ok(Self(hashing.hasher.finish_128()))
    }

    /// Notes that this process took the checksum of the very bytes in a file, and that it was this id. The file is then
    /// not read through again, for as long as it stays unchanged.
    pub fn vouch_for(self, file: &Metadata) {
        VOUCHED.lock().expect("no holder panics").insert(self, Stamp::of(file));
    }

    /// Whether a file that has just been opened holds this blob. It is read, as a mapping would stay resident.
    pub fn matches(self, file: &File) -> io::Result<bool> {
        let metadata = file.metadata()?;
        if VOUCHED.lock().expect("no holder panics").get(&self) == Some(&Stamp::of(&metadata)) {
            return Ok(true);
        }
        let read = |out: &mut dyn Write| io::copy(&mut BufReader::with_capacity(1 << 17, file), out).map(drop);
        let matches = metadata.is_file() && Self::of_written(io::sink(), read)? == self;
        if matches {
            self.vouch_for(&metadata);
        }
        Ok(matches)
    }
}

static VOUCHED: Mutex<BTreeMap<BlobId, Stamp>> = Mutex::new(BTreeMap::new());

/// Tells a file from any other, and from itself after a write. Unlike its mtime, its ctime cannot be set back.
#[derive(PartialEq)]
struct Stamp([u64; 3], [i64; 2]);

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self([file.dev(), file.ino(), file.len()], [file.ctime(), file.ctime_nsec()])
    }
}

struct Hashing<W> {
    out: W,
    hasher: XxHash3_128,
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write(bytes).inspect(|&written| self.hasher.write(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl fmt::Display for BlobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl From<BlobId> for String {
    fn from(id: BlobId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for BlobId {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&text, 16).map(Self)
    }
}

/// Maps a whole file, read-only.
pub fn map_file(file: &File) -> io::Result<Bytes> {
    #[expect(unsafe_code, reason = "programs run to gigabytes, of which little is read")]
    // SAFETY: the mapping is never written. These are programs and finished recordings, which are replaced by rename;
    // one that is rewritten in place yields wrong bytes, which every reader of them must withstand anyway.
    let mapping = unsafe { memmap2::Mmap::map(file) }?;
    Ok(Bytes::from_owner(mapping))
}

/// Makes sure that the shared directory for snapshots in `directory` holds the blob `id`, whose contents are `bytes`.
pub fn share(directory: &Path, id: BlobId, bytes: &[u8]) -> io::Result<()> {
    let shared = directory.join(SHARED_DIRECTORY);
    let path = shared.join(id.to_string());
    if fs::metadata(&path).is_ok_and(|file| file.len() == bytes.len() as u64) {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(&shared)?;
    let mut file = NamedTempFile::new_in(&shared)?;
    file.write_all(bytes)?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    File::open(shared)?.sync_all()
}

#[derive(Debug, Default)]
pub struct Blobs {
    pub(crate) inside: BTreeMap<BlobId, Bytes>,
    pub(crate) shared: Option<PathBuf>,
    /// Blobs that have been found intact in a file, or written to one.
    on_disk: Mutex<BTreeMap<BlobId, (PathBuf, Bytes)>>,
    unpacked: Mutex<Vec<tempfile::TempPath>>,
}

impl Blobs {
    /// Adds a blob that will be saved inside the snapshot.
    pub fn insert(&mut self, bytes: Bytes) -> BlobId {
        let id = BlobId::of(&bytes);
        self.inside.insert(id, bytes);
        id
    }

    pub fn bytes(&self, id: BlobId) -> Result<Bytes, Error> {
        match self.inside.get(&id) {
            Some(bytes) => Ok(bytes.clone()),
            None => Ok(self.file(id)?.1),
        }
    }

    /// The path of a file that holds the blob for as long as `self` lives.
    pub fn path(&self, id: BlobId) -> Result<PathBuf, Error> {
        Ok(self.file(id)?.0)
    }

    fn file(&self, id: BlobId) -> Result<(PathBuf, Bytes), Error> {
        let mut on_disk = self.on_disk.lock().expect("no holder panics");
        if let Some(found) = on_disk.get(&id) {
            return Ok(found.clone());
        }
        let found = match self.inside.get(&id) {
            Some(bytes) => (self.unpack(bytes).map_err(Error::Unpack)?, bytes.clone()),
            None => self.open_shared(id)?,
        };
        Ok(on_disk.entry(id).or_insert(found).clone())
    }

    fn unpack(&self, bytes: &[u8]) -> io::Result<PathBuf> {
        let mut file = NamedTempFile::new()?;
        file.write_all(bytes)?;
        let path = file.path().to_owned();
        self.unpacked.lock().expect("no holder panics").push(file.into_temp_path());
        Ok(path)
    }

    fn open_shared(&self, id: BlobId) -> Result<(PathBuf, Bytes), Error> {
        let path = self.shared.as_ref().ok_or(Error::Missing(id))?.join(id.to_string());
        match File::open(&path).and_then(|file| Ok((id.matches(&file)?, map_file(&file)?))) {
            Ok((true, bytes)) => Ok((path, bytes)),
            Ok(_) => Err(Error::Damaged { path, cause: "its checksum is wrong".into() }),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(Error::Missing(id)),
            Err(cause) => Err(Error::Read { path, cause }),
        }
    }
}
