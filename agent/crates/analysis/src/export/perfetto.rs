//! Perfetto's protobuf trace: for each thread, a track of nested slices and a track of its states.

use std::io::{self, Write};

use prost::Message;

use super::perfetto_proto::{self as proto, Packet};
use crate::Error;
use crate::recording::{Recording, ThreadId, Trigger};
use crate::symbols::FrameId;
use crate::timeline::{self, Basis, Detail, Sink, Span};

const SEQUENCE: u32 = 1;
const CHUNK_BYTES: usize = 1 << 17;
/// Perfetto refuses slices nested much deeper than this.
const MAX_DEPTH: usize = 250;
/// The interned ids are the positions here, from one.
const CATEGORIES: [&str; 6] = ["traced", "inferred", "estimated", "measured", "gap", "state"];

pub fn write(recording: &Recording, out: impl Write) -> Result<(), Error> {
    let lanes = vec![Lane::default(); recording.threads.len()];
    let mut writer = Writer { recording, out, written: Ok(()), chunk: Vec::new(), named: Vec::new(), lanes, cut: 0 };
    writer.describe();
    writer.states();
    timeline::replay(recording, Detail::Everywhere, &mut writer)?;
    if let Some(trigger) = recording.trigger.as_ref().filter(|trigger| trigger.time.is_none()) {
        writer.trigger(trigger, trigger.hit.time, proto::INSTANT);
    }
    if writer.cut > 0 {
        recording.warn(format!("{} slices nested more than {MAX_DEPTH} deep are left out", writer.cut));
    }
    writer.flush();
    Ok(writer.written?)
}

#[derive(Clone, Default)]
struct Lane {
    depth: usize,
    /// The depth of the trigger's slice while it is open. It is never left out.
    trigger_depth: Option<usize>,
    /// When its outermost slice so far began.
    first: Option<u64>,
}

struct Writer<'a, W> {
    recording: &'a Recording<'a>,
    out: W,
    written: io::Result<()>,
    chunk: Vec<u8>,
    /// Whether each frame's name has been interned.
    named: Vec<bool>,
    lanes: Vec<Lane>,
    cut: u64,
}

fn call_track(thread: ThreadId) -> u64 {
    2 * thread as u64 + 1
}

fn state_track(thread: ThreadId) -> u64 {
    2 * thread as u64 + 2
}

fn category(name: &str) -> u32 {
    CATEGORIES.iter().position(|&category| category == name).map_or(0, |index| index as u32 + 1)
}

impl<W: Write> Writer<'_, W> {
    #[inline]
    fn put(&mut self, packet: &impl Message) {
        prost::encoding::message::encode(1, packet, &mut self.chunk);
        if self.chunk.len() >= CHUNK_BYTES {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if self.written.is_ok() {
            self.written = self.out.write_all(&self.chunk);
        }
        self.chunk.clear();
    }

    fn packet(&mut self, packet: Packet) {
        self.put(&Packet { sequence: SEQUENCE, ..packet });
    }

    fn track(&mut self, track: proto::Track) {
        self.packet(Packet { track: Some(track), ..Packet::default() });
    }

    fn describe(&mut self) {
        let categories = CATEGORIES.map(|name| proto::Name { id: category(name), name: name.to_owned() }).into();
        let interned = Some(proto::Interned { categories, names: Vec::new() });
        self.packet(Packet { interned, sequence_flags: proto::STATE_CLEARED, ..Packet::default() });
        for process in &self.recording.manifest.processes {
            let uuid = 1 << 40 | u64::from(process.pid);
            let process = Some(proto::Process { pid: process.pid, name: process.name.clone() });
            self.track(proto::Track { uuid, process, ..proto::Track::default() });
        }
        for (id, thread) in self.recording.threads.iter().enumerate() {
            let thread = Some(proto::Thread { pid: thread.pid, tid: thread.tid, name: thread.name.to_owned() });
            self.track(proto::Track { uuid: call_track(id), thread, ..proto::Track::default() });
            let (name, parent) = (Some("state".to_owned()), Some(call_track(id)));
            self.track(proto::Track { uuid: state_track(id), name, parent, ..proto::Track::default() });
        }
    }

    fn states(&mut self) {
        for (id, thread) in self.recording.threads.iter().enumerate() {
            for stint in thread.states.all() {
                let frame = self.recording.symbols.intern(crate::symbols::Frame::Site(stint.state.to_string().into()));
                self.begin(state_track(id), stint.time.start, frame, category("state"));
                self.end(state_track(id), stint.time.end);
            }
        }
    }

    fn trigger(&mut self, trigger: &Trigger, time: u64, kind: u32) {
        let hit = trigger.hit;
        let values = hit.values.iter().map(|value| (&*value.name, value.text.as_deref().unwrap_or("(unreadable)")));
        let notes = [("trigger", &*hit.trigger)].into_iter().chain(hit.running.then_some(("running", "true")));
        let annotate = |(name, value): (&str, &str)| proto::Annotation { name: name.into(), value: value.into() };
        let event = proto::Event {
            annotations: notes.chain(values).map(annotate).collect(),
            kind,
            track: call_track(trigger.thread),
            categories: vec!["trigger".to_owned()],
            name: Some(hit.site.name.clone()),
        };
        self.packet(Packet { timestamp: Some(time), event: Some(event), ..Packet::default() });
    }

    #[inline]
    fn begin(&mut self, track: u64, timestamp: u64, frame: FrameId, category_id: u32) {
        if self.named.get(frame.0 as usize) != Some(&true) {
            self.name(frame);
        }
        let event = proto::SliceEvent { category_id, kind: proto::SLICE_BEGIN, name_id: frame.0 + 1, track };
        self.put(&proto::SlicePacket { timestamp, sequence: SEQUENCE, event });
    }

    #[inline]
    fn end(&mut self, track: u64, timestamp: u64) {
        let event = proto::SliceEvent { category_id: 0, kind: proto::SLICE_END, name_id: 0, track };
        self.put(&proto::SlicePacket { timestamp, sequence: SEQUENCE, event });
    }

    #[cold]
    fn name(&mut self, frame: FrameId) {
        self.named.resize(self.named.len().max(frame.0 as usize + 1), false);
        self.named[frame.0 as usize] = true;
        let names = vec![proto::Name { id: frame.0 + 1, name: self.recording.symbols.frame(frame).to_string() }];
        self.packet(Packet { interned: Some(proto::Interned { categories: Vec::new(), names }), ..Packet::default() });
    }
}

impl<W: Write> Sink for Writer<'_, W> {
    #[inline]
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        let lane = &mut self.lanes[thread];
        lane.first.get_or_insert(time);
        lane.depth += 1;
        let category = match span.basis {
            Basis::Trigger => {
                lane.trigger_depth = Some(lane.depth);
                return self
                    .recording
                    .trigger
                    .iter()
                    .for_each(|trigger| self.trigger(trigger, time, proto::SLICE_BEGIN));
            }
            _ if lane.depth > MAX_DEPTH => return self.cut += 1,
            Basis::Called | Basis::Resumed => category("traced"),
            Basis::Inferred => category("inferred"),
            Basis::Sampled => category("estimated"),
            Basis::Measured if self.recording.symbols.frame(span.frame).is_lost() => category("gap"),
            Basis::Measured => category("measured"),
        };
        self.begin(call_track(thread), time, span.frame, category);
    }

    #[inline]
    fn leave(&mut self, thread: ThreadId, time: u64) {
        let lane = &mut self.lanes[thread];
        let depth = lane.depth;
        lane.depth -= 1;
        if lane.trigger_depth.take_if(|trigger| *trigger == depth).is_some() || depth <= MAX_DEPTH {
            self.end(call_track(thread), time);
        }
    }

    fn enclose(&mut self, thread: ThreadId, frame: FrameId) {
        // Perfetto sorts by time, so a slice written late encloses the others if it begins a nanosecond before them.
        let lane = &mut self.lanes[thread];
        let time = lane.first.unwrap_or(0).saturating_sub(1);
        lane.first = Some(time);
        lane.depth += 1;
        self.begin(call_track(thread), time, frame, category("inferred"));
    }
}
