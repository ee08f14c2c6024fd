//! Perfetto's protobuf trace: for each thread, a track of nested slices and a track of its states, and under Intel PT
//! each CPU's frequency.

mod calls;
mod proto;
mod states;
mod stream;

use std::io::Write;

use ptagent_snapshot::BufferOwner;

use self::stream::{Stream, Track};
use super::part::Part;
use crate::Error;
use crate::recording::Recording;
use crate::trace::Trace;

pub fn write(part: &Part, mut out: impl Write) -> Result<(), Error> {
    let mut stream = Stream::new(part.recording, &mut out);
    describe(part.recording, &mut stream);
    states::write(part, &mut stream);
    if part.recording.manifest.pt.is_some() {
        frequencies(part, &Trace::new(part.recording)?, &mut stream);
    }
    calls::write(part, &mut stream)?;
    Ok(stream.finish()?)
}

fn describe(recording: &Recording, stream: &mut Stream) {
    for process in &recording.manifest.processes {
        let (pid, name) = (process.pid, process.name.clone());
        stream
            .track(Track::Process(pid), proto::Track { process: Some(proto::Process { pid, name }), ..<_>::default() });
    }
    for (id, thread) in recording.threads.iter().enumerate() {
        let thread = Some(proto::Thread { pid: thread.pid, tid: thread.tid, name: thread.name.to_owned() });
        stream.track(Track::Calls(id), proto::Track { thread, ..<_>::default() });
        let (name, parent) = (Some("state".to_owned()), Some(Track::Calls(id).uuid()));
        stream.track(Track::States(id), proto::Track { name, parent, ..<_>::default() });
    }
}

fn frequencies(part: &Part, trace: &Trace, stream: &mut Stream) {
    let start = part.time.start.max(part.recording.manifest.window.start);
    for (index, lane) in trace.lanes.iter().enumerate() {
        let mut changes = trace.frequencies(lane);
        changes.retain(|&(time, _)| time < part.time.end);
        let in_force = changes.partition_point(|&(time, _)| time <= start).saturating_sub(1);
        if changes.is_empty() {
            continue;
        }
        let name = match lane.owner {
            BufferOwner::Cpu(cpu) => format!("CPU {cpu} frequency"),
            BufferOwner::Thread(tid) => format!("tid {tid} CPU frequency"),
        };
        let (track, counter) = (Track::Frequency(index), Some(proto::Counter { unit: "MHz".to_owned() }));
        stream.track(track, proto::Track { name: Some(name), counter, ..<_>::default() });
        for &(time, megahertz) in &changes[in_force..] {
            let event = proto::Event { kind: proto::COUNTER, value: Some(megahertz), ..<_>::default() };
            stream.event(track, time.max(start), event);
        }
    }
}
