//! Perfetto's protobuf trace: for each thread, a track of nested slices and a track of its states.

use std::io::Write;

use prost::Message;

use super::category::Category;
use super::perfetto_proto::{self as proto, Packet};
use crate::Error;
use crate::output::{BUFFER_BYTES, Output};
use crate::recording::{Recording, ThreadId, Trigger};
use crate::symbols::{Frame, FrameId};
use crate::timeline::{self, Detail, Sink, Span};

const SEQUENCE: u32 = 1;
/// Perfetto refuses slices nested much deeper than this.
const MAX_DEPTH: usize = 250;

pub fn write(recording: &Recording, out: impl Write) -> Result<(), Error> {
    let lanes = vec![Lane::default(); recording.threads.len()];
    let mut writer =
        Writer { recording, out: Output::new(out), chunk: Vec::new(), name_ids: Vec::new(), names: 0, lanes, cut: 0 };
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
    writer.out.finish()?;
    Ok(())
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
    out: Output<W>,
    chunk: Vec<u8>,
    /// The interned id of each frame's name, or zero, and how many there are.
    name_ids: Vec<u32>,
    names: u32,
    lanes: Vec<Lane>,
    cut: u64,
}

fn call_track(thread: ThreadId) -> u64 {
    2 * thread as u64 + 1
}

fn state_track(thread: ThreadId) -> u64 {
    2 * thread as u64 + 2
}

impl<W: Write> Writer<'_, W> {
    #[inline]
    fn put(&mut self, packet: &impl Message) {
        prost::encoding::message::encode(1, packet, &mut self.chunk);
        if self.chunk.len() >= BUFFER_BYTES {
            self.flush();
        }
    }

    fn flush(&mut self) {
        self.out.write(|out| out.write_all(&self.chunk));
        self.chunk.clear();
    }

    fn packet(&mut self, packet: Packet) {
        self.put(&Packet { sequence: SEQUENCE, ..packet });
    }

    fn track(&mut self, track: proto::Track) {
        self.packet(Packet { track: Some(track), ..Packet::default() });
    }

    fn describe(&mut self) {
        let categories =
            Category::ALL.map(|category| proto::Name { id: category as u32, name: category.name().to_owned() }).into();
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
                let frame = self.recording.symbols.intern(Frame::Site(stint.state.to_string().into()));
                self.begin(state_track(id), stint.time.start, frame, Category::State);
                self.end(state_track(id), stint.time.end);
            }
        }
    }

    fn trigger(&mut self, trigger: &Trigger, time: u64, kind: u32) {
        let annotate = |(name, value): (&str, &str)| proto::Annotation { name: name.into(), value: value.into() };
        let event = proto::Event {
            annotations: trigger.notes().map(annotate).collect(),
            kind,
            track: call_track(trigger.thread),
            categories: vec![Category::Trigger.name().to_owned()],
            name: Some(trigger.hit.site.name.clone()),
        };
        self.packet(Packet { timestamp: Some(time), event: Some(event), ..Packet::default() });
    }

    #[inline]
    fn begin(&mut self, track: u64, timestamp: u64, frame: FrameId, category: Category) {
        let known = self.name_ids.get(frame.0 as usize).copied().filter(|&id| id != 0);
        let name_id = known.unwrap_or_else(|| self.name(frame));
        let event = proto::SliceEvent { category_id: category as u32, kind: proto::SLICE_BEGIN, name_id, track };
        self.put(&proto::SlicePacket { timestamp, sequence: SEQUENCE, event });
    }

    #[inline]
    fn end(&mut self, track: u64, timestamp: u64) {
        let event = proto::SliceEvent { category_id: 0, kind: proto::SLICE_END, name_id: 0, track };
        self.put(&proto::SlicePacket { timestamp, sequence: SEQUENCE, event });
    }

    #[cold]
    fn name(&mut self, frame: FrameId) -> u32 {
        self.names += 1;
        self.name_ids.resize(self.name_ids.len().max(frame.0 as usize + 1), 0);
        self.name_ids[frame.0 as usize] = self.names;
        let names = vec![proto::Name { id: self.names, name: self.recording.symbols.frame(frame).to_string() }];
        self.packet(Packet { interned: Some(proto::Interned { categories: Vec::new(), names }), ..Packet::default() });
        self.names
    }
}

impl<W: Write> Sink for Writer<'_, W> {
    #[inline]
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        let lane = &mut self.lanes[thread];
        lane.first.get_or_insert(time);
        lane.depth += 1;
        match (Category::of(self.recording, span), &self.recording.trigger) {
            (Category::Trigger, Some(trigger)) => {
                lane.trigger_depth = Some(lane.depth);
                self.trigger(trigger, time, proto::SLICE_BEGIN);
            }
            _ if lane.depth > MAX_DEPTH => self.cut += 1,
            (category, _) => self.begin(call_track(thread), time, span.frame, category),
        }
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
        let lane = &mut self.lanes[thread];
        let time = super::just_before(&mut lane.first);
        lane.depth += 1;
        self.begin(call_track(thread), time, frame, Category::Inferred);
    }
}
