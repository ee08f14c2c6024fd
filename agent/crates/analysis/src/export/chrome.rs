//! Chrome's JSON trace events. Times are microseconds, to three decimals.

use std::io::Write;

use rustc_hash::FxHashMap;
use serde_json::{Map, Value, json};

use super::category::Category;
use super::part::Part;
use crate::Error;
use crate::output::Output;
use crate::recording::{Recording, Thread, ThreadId};
use crate::symbols::FrameId;
use crate::timeline::{Sink, Span};

pub fn write(part: &Part, mut out: impl Write) -> Result<(), Error> {
    let recording = part.recording;
    let name =
        |kind, pid, tid, name| json!({ "ph": "M", "name": kind, "pid": pid, "tid": tid, "args": { "name": name } });
    let processes =
        recording.manifest.processes.iter().map(|process| name("process_name", process.pid, 0, &*process.name));
    let threads = recording.threads.iter().map(|thread| name("thread_name", thread.pid, thread.tid, thread.name));
    out.write_all(b"{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{\"ph\":\"M\",\"name\":\"ptagent\",\"pid\":0}")?;
    processes.chain(threads).try_for_each(|event| write!(out, ",\n{event}"))?;

    let lane = |Thread { pid, tid, .. }: &Thread| Lane {
        head: format!(",\n{{\"pid\":{pid},\"tid\":{tid},\"ts\":"),
        first: None,
    };
    let lanes = recording.threads.iter().map(lane).collect();
    let mut writer = Writer { recording, out: Output::new(out), tails: FxHashMap::default(), lanes };
    part.replay(&mut writer)?;
    if let Some(trigger) = part.instant() {
        let tail = tail(recording, 'i', trigger.frame, Category::Trigger);
        event(&mut writer.out, &writer.lanes[trigger.thread], trigger.hit.time, &tail);
    }
    Ok(writer.out.finish()?.write_all(b"\n]}\n")?)
}

struct Lane {
    /// The text of its events, up to their times.
    head: String,
    /// When its outermost slice so far began.
    first: Option<u64>,
}

struct Writer<'a, W> {
    recording: &'a Recording<'a>,
    out: Output<W>,
    tails: FxHashMap<(FrameId, Category), String>,
    lanes: Vec<Lane>,
}

/// The text of an event after its time.
fn tail(recording: &Recording, phase: char, frame: FrameId, category: Category) -> String {
    let name = Value::from(recording.symbols.frame(frame).to_string());
    let trigger = recording.trigger.as_ref().filter(|_| category == Category::Trigger);
    let args =
        trigger.map(|trigger| trigger.notes().map(|(name, text)| (name.into(), text.into())).collect::<Map<_, _>>());
    let args = args.map(|args| format!(",\"args\":{}", Value::from(args))).unwrap_or_default();
    format!(",\"ph\":\"{phase}\",\"name\":{name},\"cat\":\"{}\"{args}}}", category.name())
}

#[inline]
fn event(out: &mut Output<impl Write>, lane: &Lane, time: u64, tail: &str) {
    let digit = |place: u64| b'0' + (time % 1000 / place % 10) as u8;
    let (mut whole, fraction) = (itoa::Buffer::new(), [b'.', digit(100), digit(10), digit(1)]);
    out.pieces([lane.head.as_bytes(), whole.format(time / 1000).as_bytes(), &fraction, tail.as_bytes()]);
}

impl<W: Write> Writer<'_, W> {
    #[inline]
    fn begin(&mut self, thread: ThreadId, time: u64, frame: FrameId, category: Category) {
        let tail = self.tails.entry((frame, category)).or_insert_with(|| tail(self.recording, 'B', frame, category));
        event(&mut self.out, &self.lanes[thread], time, tail);
    }
}

impl<W: Write> Sink for Writer<'_, W> {
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        self.lanes[thread].first.get_or_insert(time);
        self.begin(thread, time, span.frame, Category::of(self.recording, span));
    }

    fn leave(&mut self, thread: ThreadId, time: u64) {
        event(&mut self.out, &self.lanes[thread], time, ",\"ph\":\"E\"}");
    }

    fn enclose(&mut self, thread: ThreadId, frame: FrameId) {
        let time = super::just_before(&mut self.lanes[thread].first);
        self.begin(thread, time, frame, Category::Inferred);
    }
}
