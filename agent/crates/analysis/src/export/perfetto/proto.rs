//! The few messages of Perfetto's trace format that ptagent writes. A trace is its packets, each as field 1.

use prost::Message;

use crate::export::category::Category;

pub const SLICE_BEGIN: u32 = 1;
pub const SLICE_END: u32 = 2;
pub const INSTANT: u32 = 3;
pub const COUNTER: u32 = 4;
pub const STATE_CLEARED: u32 = 1;

#[derive(Message)]
pub struct Packet {
    #[prost(uint64, optional, tag = "8")]
    pub timestamp: Option<u64>,
    #[prost(uint32, tag = "10")]
    pub sequence: u32,
    #[prost(message, optional, tag = "11")]
    pub event: Option<Event>,
    #[prost(message, optional, tag = "12")]
    pub interned: Option<Interned>,
    #[prost(uint32, tag = "13")]
    pub sequence_flags: u32,
    #[prost(message, optional, tag = "60")]
    pub track: Option<Track>,
}

#[derive(Message)]
pub struct Event {
    #[prost(uint32, tag = "3")]
    pub category_id: u32,
    #[prost(message, repeated, tag = "4")]
    pub annotations: Vec<Annotation>,
    #[prost(uint32, tag = "9")]
    pub kind: u32,
    #[prost(uint64, tag = "11")]
    pub track: u64,
    #[prost(string, optional, tag = "23")]
    pub name: Option<String>,
    #[prost(uint64, optional, tag = "30")]
    pub value: Option<u64>,
    #[prost(fixed64, repeated, packed = "false", tag = "47")]
    pub flows: Vec<u64>,
    #[prost(fixed64, repeated, packed = "false", tag = "48")]
    pub ended_flows: Vec<u64>,
}

impl Event {
    pub fn named(kind: u32, category: Category, name: String) -> Self {
        Self { kind, category_id: category as u32, name: Some(name), ..Self::default() }
    }
}

/// A [`Packet`] with only the fields of a common slice, of which there are millions.
#[derive(Message)]
pub struct SlicePacket {
    #[prost(uint64, required, tag = "8")]
    pub timestamp: u64,
    #[prost(uint32, required, tag = "10")]
    pub sequence: u32,
    #[prost(message, required, tag = "11")]
    pub event: SliceEvent,
}

#[derive(Message)]
pub struct SliceEvent {
    #[prost(uint32, tag = "3")]
    pub category_id: u32,
    #[prost(uint32, required, tag = "9")]
    pub kind: u32,
    #[prost(uint32, tag = "10")]
    pub name_id: u32,
    #[prost(uint64, required, tag = "11")]
    pub track: u64,
    #[prost(uint32, tag = "34")]
    pub line_id: u32,
}

#[derive(Message)]
pub struct Annotation {
    #[prost(string, required, tag = "6")]
    pub value: String,
    #[prost(string, tag = "10")]
    pub name: String,
}

#[derive(Message)]
pub struct Interned {
    #[prost(message, repeated, tag = "1")]
    pub categories: Vec<Name>,
    #[prost(message, repeated, tag = "2")]
    pub names: Vec<Name>,
    #[prost(message, repeated, tag = "4")]
    pub lines: Vec<Line>,
}

#[derive(Message)]
pub struct Line {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(string, tag = "2")]
    pub file: String,
    #[prost(uint32, tag = "4")]
    pub number: u32,
}

#[derive(Message)]
pub struct Name {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(string, tag = "2")]
    pub name: String,
}

#[derive(Message)]
pub struct Track {
    #[prost(uint64, tag = "1")]
    pub uuid: u64,
    #[prost(string, optional, tag = "2")]
    pub name: Option<String>,
    #[prost(message, optional, tag = "3")]
    pub process: Option<Process>,
    #[prost(message, optional, tag = "4")]
    pub thread: Option<Thread>,
    #[prost(uint64, optional, tag = "5")]
    pub parent: Option<u64>,
    #[prost(message, optional, tag = "8")]
    pub counter: Option<Counter>,
}

#[derive(Message)]
pub struct Counter {
    #[prost(string, tag = "6")]
    pub unit: String,
}

#[derive(Message)]
pub struct Process {
    #[prost(uint32, required, tag = "1")]
    pub pid: u32,
    #[prost(string, tag = "6")]
    pub name: String,
}

#[derive(Message)]
pub struct Thread {
    #[prost(uint32, required, tag = "1")]
    pub pid: u32,
    #[prost(uint32, required, tag = "2")]
    pub tid: u32,
    #[prost(string, tag = "5")]
    pub name: String,
}
