//! Writes packets, and interns the names and source lines that they repeat.

use std::io::{self, Write};

use rustc_hash::FxHashMap;

use super::proto::{self, Interned, Packet, SEQUENCE, Slice};
use crate::export::category::Category;
use crate::output::{BUFFER_BYTES, Output};
use crate::recording::{Recording, ThreadId};
use crate::symbols::{FrameId, Line};

#[derive(Clone, Copy)]
pub enum Track {
    Calls(ThreadId),
    States(ThreadId),
    /// By the index of a trace's lane.
    Frequency(usize),
    Process(u32),
}

impl Track {
    /// Those that are written most often are the shortest.
    #[inline]
    pub fn uuid(self) -> u64 {
        match self {
            Self::Calls(thread) => 1 + thread as u64,
            Self::States(thread) => 1 << 32 | thread as u64,
            Self::Frequency(lane) => 2 << 32 | lane as u64,
            Self::Process(pid) => 3 << 32 | u64::from(pid),
        }
    }
}

pub struct Stream<'a> {
    recording: &'a Recording<'a>,
    out: Output<&'a mut dyn Write>,
    chunk: Vec<u8>,
    names: FxHashMap<FrameId, u32>,
    lines: FxHashMap<(String, u32), u32>,
}

impl<'a> Stream<'a> {
    pub fn new(recording: &'a Recording<'a>, out: &'a mut dyn Write) -> Self {
        let (chunk, names, lines) = Default::default();
        let mut stream = Self { recording, out: Output::new(out), chunk, names, lines };
        let categories =
            Category::ALL.map(|category| proto::Name { id: category as u32, name: category.name().to_owned() }).into();
        let interned = Some(Interned { categories, ..Interned::default() });
        stream.packet(Packet { interned, sequence_flags: proto::STATE_CLEARED, ..Packet::default() });
        stream
    }

    pub fn track(&mut self, track: Track, description: proto::Track) {
        self.packet(Packet { track: Some(proto::Track { uuid: track.uuid(), ..description }), ..Packet::default() });
    }

    pub fn event(&mut self, track: Track, time: u64, event: proto::Event) {
        let event = Some(proto::Event { track: track.uuid(), ..event });
        self.packet(Packet { timestamp: Some(time), event, ..Packet::default() });
    }

    /// Takes the ids of a name, and of a line or else zero.
    #[inline]
    pub fn begin(&mut self, track: Track, timestamp: u64, category: Category, name_id: u32, line_id: u32) {
        let (category_id, kind, track) = (category as u32, proto::SLICE_BEGIN, track.uuid());
        self.put(|chunk| Slice { category_id, kind, name_id, track, line_id }.encode(timestamp, chunk));
    }

    #[inline]
    pub fn end(&mut self, track: Track, timestamp: u64) {
        let slice = Slice { kind: proto::SLICE_END, track: track.uuid(), ..Slice::default() };
        self.put(|chunk| slice.encode(timestamp, chunk));
    }

    pub fn name_id(&mut self, frame: FrameId) -> u32 {
        let next = self.names.len() as u32 + 1;
        let id = *self.names.entry(frame).or_insert(next);
        if id == next {
            let names = vec![proto::Name { id, name: self.recording.symbols.frame(frame).to_string() }];
            self.packet(Packet { interned: Some(Interned { names, ..Interned::default() }), ..Packet::default() });
        }
        id
    }

    pub fn line_id(&mut self, Line { file, number, .. }: Line) -> u32 {
        let next = self.lines.len() as u32 + 1;
        let id = *self.lines.entry((file.clone(), number)).or_insert(next);
        if id == next {
            let lines = vec![proto::Line { id, file, number }];
            self.packet(Packet { interned: Some(Interned { lines, ..Interned::default() }), ..Packet::default() });
        }
        id
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.flush();
        self.out.finish().map(drop)
    }

    fn packet(&mut self, packet: Packet) {
        self.put(|chunk| prost::encoding::message::encode(1, &Packet { sequence: SEQUENCE, ..packet }, chunk));
    }

    #[inline]
    fn put(&mut self, encode: impl FnOnce(&mut Vec<u8>)) {
        encode(&mut self.chunk);
        if self.chunk.len() >= BUFFER_BYTES {
            self.flush();
        }
    }

    fn flush(&mut self) {
        self.out.pieces([&self.chunk]);
        self.chunk.clear();
    }
}
