//! Snapshots and the files that they share.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use ptagent_snapshot::{BlobId, Error, Mapping, Module, Process, Sched, Snapshot, share};
use tempfile::TempDir;

const PROGRAM: &[u8] = b"the bytes of a program";

fn snapshot() -> Snapshot {
    let mut snapshot = Snapshot::default();
    snapshot.manifest.modules.push(Module { contents: Some(BlobId::of(PROGRAM)), ..Module::default() });
    snapshot.records.sched.push(Sched { time: 7, tid: 1, ..Sched::default() });
    snapshot
}

fn reopened(snapshot: &Snapshot, directory: &Path) -> Result<Snapshot, Error> {
    snapshot.write(File::create(directory.join("saved")).unwrap()).unwrap();
    Snapshot::open(&directory.join("saved"))
}

#[test]
fn a_bundle_needs_no_shared_files() {
    let (home, elsewhere, id) = (TempDir::new().unwrap(), TempDir::new().unwrap(), BlobId::of(PROGRAM));
    share(home.path(), id, PROGRAM).unwrap();
    let mut opened = reopened(&snapshot(), home.path()).unwrap();
    assert_eq!((&opened.manifest, &opened.records), (&snapshot().manifest, &snapshot().records));
    assert!(matches!(reopened(&opened, elsewhere.path()).unwrap().blobs.bytes(id), Err(Error::Missing(_))));

    opened.bundle().unwrap();
    let bundle = reopened(&opened, elsewhere.path()).unwrap();
    assert_eq!(fs::read(bundle.blobs.path(id).unwrap()).unwrap(), PROGRAM);
}

#[test]
fn a_shared_file_that_has_changed_is_refused() {
    let (home, id) = (TempDir::new().unwrap(), BlobId::of(PROGRAM));
    share(home.path(), id, b"the bytes of a pr0gram").unwrap();
    assert!(matches!(reopened(&snapshot(), home.path()).unwrap().blobs.bytes(id), Err(Error::Damaged { .. })));
}

#[test]
fn a_mapping_of_no_module_is_refused() {
    let mut snapshot = snapshot();
    let mappings = vec![Mapping { addresses: 0..1, offset: 0, module: 1, lifetime: 0..1 }];
    snapshot.manifest.processes.push(Process { mappings, ..Process::default() });
    assert!(matches!(reopened(&snapshot, TempDir::new().unwrap().path()), Err(Error::Damaged { .. })));
}

#[test]
fn a_later_version_asks_for_an_upgrade() {
    let mut zip = zip::ZipWriter::new(tempfile::NamedTempFile::new().unwrap());
    zip.start_file("ptsnap-version", zip::write::SimpleFileOptions::default()).unwrap();
    zip.write_all(b"1000").unwrap();
    let error = Snapshot::open(zip.finish().unwrap().path()).unwrap_err();
    assert!(matches!(error, Error::TooNew { version: 1000, .. }), "{error}");
}
