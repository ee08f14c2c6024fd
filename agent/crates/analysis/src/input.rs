//! Opens whatever a command takes as its input.

use std::path::{Path, PathBuf};

use ptagent_snapshot::Snapshot;

use crate::Error;

/// Where to find the programs that a perf.data file names. A snapshot carries its own.
#[derive(Clone, Debug, Default)]
pub struct InputOptions {
    /// A directory that stands for the recording host's root.
    pub symfs: Option<PathBuf>,
    /// perf's cache of files by build id.
    pub buildid_dir: Option<PathBuf>,
}

pub fn open(path: &Path, _options: &InputOptions) -> Result<Snapshot, Error> {
    Ok(Snapshot::open(path)?)
}
