//! Opens whatever a command takes as its input.

use std::fs::File;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use ptagent_snapshot::{Snapshot, map_file};

use crate::{Error, perf};

/// Where to find the programs that a perf.data file names. A snapshot carries its own.
#[derive(Clone, Debug, Default)]
pub struct InputOptions {
    /// A directory that stands for the recording host's root.
    pub symfs: Option<PathBuf>,
    /// perf's cache of files by build id.
    pub buildid_dir: Option<PathBuf>,
}

/// Whether a path is meant for [`open`], be it intact or not. Nothing is taken from a pipe.
pub fn is_recording(path: &Path) -> bool {
    let bytes = || File::open(path).and_then(|file| map_file(&file));
    let is_marked = |bytes: Bytes| [&b"PK\x03\x04"[..], b"PERFILE"].iter().any(|magic| bytes.starts_with(magic));
    path.is_dir() || path.is_file() && bytes().is_ok_and(is_marked)
}

/// Opens a snapshot, a perf.data file with Intel PT, or the directory that `perf record --kcore` makes.
pub fn open(path: &Path, options: &InputOptions) -> Result<Snapshot, Error> {
    let data = Some(path.join("data")).filter(|data| data.is_file()).unwrap_or_else(|| path.to_owned());
    let file = File::open(&data).and_then(|file| map_file(&file));
    match file.ok().filter(|file| file.starts_with(perf::MAGIC)) {
        Some(file) => perf::read(path, &file, &data.with_file_name("kcore_dir"), options),
        None => Ok(Snapshot::open(path)?),
    }
}
