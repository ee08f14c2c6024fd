//! The input and output of the commands that work offline.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use ptagent_analysis::{Bounds, Format, InputOptions, decoding_progress};
use ptagent_snapshot::Snapshot;

use crate::cli::{InputArgs, SearchArgs};
use crate::console;
use crate::exit::Status;
use crate::parallel::both;

const PROGRESS_PERIOD: Duration = Duration::from_millis(400);

pub fn open(args: &InputArgs) -> Result<Snapshot> {
    open_path(&args.input, &args.search)
}

pub fn open_path(path: &Path, search: &SearchArgs) -> Result<Snapshot> {
    let options = InputOptions { symfs: search.symfs.clone(), buildid_dir: search.buildid_dir.clone() };
    Ok(ptagent_analysis::open(path, &options)?)
}

/// Runs a job that decodes, and shows how far it has got if it takes long.
pub fn with_progress<T>(job: impl FnOnce() -> T) -> T {
    let (running, ended) = mpsc::channel::<()>();
    let show = move || {
        while ended.recv_timeout(PROGRESS_PERIOD) == Err(RecvTimeoutError::Timeout) {
            console::status(&decoding_progress().map(|percent| format!("decoding: {percent}%")).unwrap_or_default());
        }
        console::status("");
    };
    both(show, || (job(), drop(running)).0).1
}

pub fn export(snapshot: &Snapshot, format: Format, bounds: &Bounds, out: &mut dyn Write) -> Result<()> {
    warn(&with_progress(|| ptagent_analysis::export_part(snapshot, format, bounds, out))?);
    Ok(())
}

pub fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| log::warn!("{warning}"));
}

/// Writes to standard output. A reader that has had enough, such as `head`, is no failure.
pub fn to_stdout(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Status> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let is_closed = |cause: &(dyn std::error::Error + 'static)| {
        cause.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe)
    };
    match write(&mut out).and_then(|()| Ok(out.flush()?)) {
        Err(error) if !error.chain().any(is_closed) => Err(error),
        _ => Ok(Status::Done),
    }
}
