//! The input and output of the commands that work offline.

use std::io::{self, BufWriter, ErrorKind, Write};

use anyhow::Result;
use ptagent_analysis::InputOptions;
use ptagent_snapshot::Snapshot;

use crate::cli::InputArgs;
use crate::exit::Status;

pub fn open(args: &InputArgs) -> Result<Snapshot> {
    let options = InputOptions { symfs: args.symfs.clone(), buildid_dir: args.buildid_dir.clone() };
    Ok(ptagent_analysis::open(&args.input, &options)?)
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
