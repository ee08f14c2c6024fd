//! The output directory.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ptagent_snapshot::Snapshot;
use tempfile::NamedTempFile;

const SNAPSHOT: &str = "ptsnap";
pub const TRACE: &str = "pftrace";

pub struct Store {
    pub directory: PathBuf,
    next: u64,
}

pub struct Saved {
    pub number: u64,
    pub path: PathBuf,
}

/// A file with mode 0600 that gets its name only when it is complete.
pub fn draft(directory: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().prefix(".ptagent-").suffix(".part").tempfile_in(directory)
}

impl Store {
    /// Fails now, rather than at the hit, if nothing can be written there.
    pub fn open(directory: &Path) -> Result<Self> {
        let open = || {
            std::fs::create_dir_all(directory)?;
            draft(directory)?;
            let numbers =
                directory.read_dir()?.filter_map(|entry| entry.ok()?.path().file_stem()?.to_str()?.parse::<u32>().ok());
            io::Result::Ok(Self { directory: directory.to_owned(), next: u64::from(numbers.max().unwrap_or(0)) + 1 })
        };
        open().map_err(|error| {
            anyhow::anyhow!("cannot write to {directory:?}: {}; choose a writable directory with -o", error.kind())
        })
    }

    /// Publishes the snapshot whole, under a number that no other has.
    pub fn save(&mut self, snapshot: &Snapshot) -> io::Result<Saved> {
        let mut file = draft(&self.directory)?;
        snapshot.write(BufWriter::new(file.as_file_mut()))?;
        file.as_file().sync_data()?;
        loop {
            let saved = Saved { number: self.next, path: self.directory.join(format!("{:04}.{SNAPSHOT}", self.next)) };
            self.next += 1;
            match file.persist_noclobber(&saved.path) {
                Ok(_) => return File::open(&self.directory)?.sync_all().map(|()| saved),
                Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => file = taken.file,
                Err(failure) => return Err(failure.error),
            }
        }
    }
}

impl Saved {
    /// Deletes the snapshot and its trace.
    pub fn delete(&self) -> Result<()> {
        std::fs::remove_file(&self.path).with_context(|| format!("cannot delete {:?}", self.path))?;
        // There is no trace if the export failed.
        let _ = std::fs::remove_file(self.path.with_extension(TRACE));
        Ok(())
    }
}
