//! A snapshot in the formats of other tools.

mod calltracer;
mod category;
mod chrome;
mod flame;
mod perfetto;
mod perfetto_proto;
mod pprof;
mod raw;

use std::io::{BufWriter, Write};

use ptagent_snapshot::Snapshot;

use crate::recording::Recording;
use crate::timeline::{self, Detail};
use crate::tree::{Tree, TreeBuilder};
use crate::{Error, output, perf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Perfetto,
    /// Chrome's JSON trace events.
    Chrome,
    /// A line for each stack, with its nanoseconds.
    Folded,
    /// SVG.
    Flamegraph,
    Pprof,
    /// The text that `nix --trace-function-calls` writes.
    Calltracer,
    /// perf.data. Only for Intel PT.
    Perf,
    /// A zip archive of the trace buffers and their side-band. Only for Intel PT.
    RawPt,
}

/// Writes the snapshot in `format`, and returns warnings, which are safe to print. `out` needs no buffer.
pub fn export(snapshot: &Snapshot, format: Format, out: impl Write) -> Result<Vec<String>, Error> {
    let recording = Recording::new(snapshot);
    let mut out = BufWriter::with_capacity(output::BUFFER_BYTES, out);
    match format {
        Format::Perfetto => perfetto::write(&recording, &mut out)?,
        Format::Chrome => chrome::write(&recording, &mut out)?,
        Format::Folded => flame::folded(&recording, &mut out)?,
        Format::Flamegraph => flame::graph(&recording, &mut out)?,
        Format::Pprof => pprof::write(&recording, &mut out)?,
        Format::Calltracer => calltracer::write(&recording, &mut out)?,
        Format::Perf => perf::write(&recording, &mut out)?,
        Format::RawPt => raw::write(&recording, &mut out)?,
    }
    out.flush()?;
    Ok(recording.take_warnings())
}

fn tree(recording: &Recording) -> Result<Tree, Error> {
    let mut builder = TreeBuilder::new(recording);
    timeline::replay(recording, Detail::Everywhere, &mut builder)?;
    Ok(builder.finish())
}

/// The time for a slice that encloses all since `first`, which it then replaces. Viewers sort by time, so a slice that
/// is written late is outermost if it begins a nanosecond before the others.
fn just_before(first: &mut Option<u64>) -> u64 {
    *first.insert(first.unwrap_or(0).saturating_sub(1))
}
