//! A zip archive of each buffer's bytes, with the side-band that a decoder needs as JSON.

use std::io::{self, Write};

use ptagent_snapshot::BufferOwner;
use serde_json::json;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::Error;
use crate::recording::Recording;
use crate::trace::Trace;

pub fn write(recording: &Recording, out: impl Write) -> Result<(), Error> {
    let trace = Trace::new(recording)?;
    let mut zip = ZipWriter::new_stream(out);
    let options =
        SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored).unix_permissions(0o600);
    let mut buffers = Vec::new();
    let streams = trace.lanes.iter().flat_map(|lane| lane.streams().map(|pieces| (lane.owner, pieces)));
    for (number, (owner, pieces)) in streams.enumerate() {
        let name = match owner {
            BufferOwner::Cpu(cpu) => format!("{number}-cpu{cpu}.pt"),
            BufferOwner::Thread(tid) => format!("{number}-tid{tid}.pt"),
        };
        zip.start_file(
            &name,
            options.large_file(pieces.iter().map(|piece| piece.len()).sum::<usize>() > i32::MAX as usize),
        )
        .map_err(io::Error::from)?;
        pieces.iter().try_for_each(|piece| zip.write_all(piece))?;
        buffers.push(json!({ "file": name, "owner": owner }));
    }
    let switches = recording.snapshot.records.sched.iter().map(|record| {
        let kind = format!("{:?}", record.kind()).to_lowercase();
        json!({ "time": record.time, "tid": record.tid, "cpu": record.cpu, "kind": kind })
    });
    let sideband = json!({ "buffers": buffers, "manifest": recording.manifest, "sched": switches.collect::<Vec<_>>() });
    zip.start_file("sideband.json", options).map_err(io::Error::from)?;
    serde_json::to_writer(&mut zip, &sideband).map_err(io::Error::from)?;
    zip.finish().map_err(io::Error::from)?;
    Ok(())
}
