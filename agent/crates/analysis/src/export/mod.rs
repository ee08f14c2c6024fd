//! A snapshot in the formats of other tools.

mod perfetto;
mod perfetto_proto;

use std::io::{BufWriter, Write};

use ptagent_snapshot::Snapshot;

use crate::Error;
use crate::recording::Recording;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Perfetto,
}

/// Writes the snapshot in `format`, and returns warnings, which are safe to print. `out` needs no buffer.
pub fn export(snapshot: &Snapshot, format: Format, out: impl Write) -> Result<Vec<String>, Error> {
    let recording = Recording::new(snapshot);
    let mut out = BufWriter::new(out);
    match format {
        Format::Perfetto => perfetto::write(&recording, &mut out)?,
    }
    out.flush()?;
    Ok(recording.take_warnings())
}
