//! Opens whatever a command takes as its input.

use std::fs::File;
use std::path::{Path, PathBuf};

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

/// Opens a snapshot, a perf.data file with Intel PT, or the directory that `perf record --kcore` makes.
pub fn open(path: &Path, options: &InputOptions) -> Result<Snapshot, Error> {
    let data = Some(path.join("data")).filter(|data| data.is_file()).unwrap_or_else(|| path.to_owned());
    let file = File::open(&data).and_then(|file| map_file(&file));
    match file.ok().filter(|file| file.starts_with(perf::MAGIC)) {
        Some(file) => perf::read(path, &file, &data.with_file_name("kcore_dir"), options),
        None => Ok(Snapshot::open(path)?),
    }
}
