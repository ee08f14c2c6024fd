//! The input and output of the commands that work offline.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use ptagent_analysis::{InputOptions, decoding_progress};
use ptagent_snapshot::Snapshot;

use crate::cli::InputArgs;
use crate::console;
use crate::exit::Status;
use crate::parallel::both;

const PROGRESS_PERIOD: Duration = Duration::from_millis(400);

pub fn open(args: &InputArgs) -> Result<Snapshot> {
    let options = InputOptions { symfs: args.symfs.clone(), buildid_dir: args.buildid_dir.clone() };
    Ok(ptagent_analysis::open(&args.input, &options)?)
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
