//! A snapshot in the formats of other tools.

mod perfetto;
mod perfetto_proto;
mod raw;

use std::io::{BufWriter, Write};

use ptagent_snapshot::Snapshot;

use crate::recording::Recording;
use crate::{Error, perf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Perfetto,
    /// perf.data. Only for Intel PT.
    Perf,
    /// A zip archive of the trace buffers and their side-band. Only for Intel PT.
    RawPt,
}

/// Writes the snapshot in `format`, and returns warnings, which are safe to print. `out` needs no buffer.
pub fn export(snapshot: &Snapshot, format: Format, out: impl Write) -> Result<Vec<String>, Error> {
    let recording = Recording::new(snapshot);
    let mut out = BufWriter::new(out);
    match format {
        Format::Perfetto => perfetto::write(&recording, &mut out)?,
        Format::Perf => perf::write(&recording, &mut out)?,
        Format::RawPt => raw::write(&recording, &mut out)?,
    }
    out.flush()?;
    Ok(recording.take_warnings())
}
