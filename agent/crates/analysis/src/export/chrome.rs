//! Chrome's JSON trace events. Times are microseconds, to three decimals.

use std::fmt;
use std::io::Write;

use rustc_hash::FxHashMap;
use serde_json::{Map, Value, json};

use super::category::Category;
use crate::Error;
use crate::output::Output;
use crate::recording::{Recording, ThreadId};
use crate::symbols::FrameId;
use crate::timeline::{self, Detail, Sink, Span};

pub fn write(recording: &Recording, mut out: impl Write) -> Result<(), Error> {
    let name =
        |kind, pid, tid, name| json!({ "ph": "M", "name": kind, "pid": pid, "tid": tid, "args": { "name": name } });
    let processes =
        recording.manifest.processes.iter().map(|process| name("process_name", process.pid, 0, &*process.name));
    let threads = recording.threads.iter().map(|thread| name("thread_name", thread.pid, thread.tid, thread.name));
    out.write_all(b"{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{\"ph\":\"M\",\"name\":\"ptagent\",\"pid\":0}")?;
    processes.chain(threads).try_for_each(|event| write!(out, ",\n{event}"))?;

    let firsts = vec![None; recording.threads.len()];
    let mut writer = Writer { recording, out: Output::new(out), names: FxHashMap::default(), firsts };
    timeline::replay(recording, Detail::Everywhere, &mut writer)?;
    if let Some(trigger) = recording.trigger.as_ref().filter(|trigger| trigger.time.is_none()) {
        writer.begin('i', trigger.thread, trigger.hit.time, trigger.frame, Category::Trigger);
    }
    Ok(writer.out.finish()?.write_all(b"\n]}\n")?)
}

struct Writer<'a, W> {
    recording: &'a Recording<'a>,
    out: Output<W>,
    /// As JSON.
    names: FxHashMap<FrameId, String>,
    /// When each thread's outermost slice so far began.
    firsts: Vec<Option<u64>>,
}

impl<W: Write> Writer<'_, W> {
    fn begin(&mut self, phase: char, thread: ThreadId, time: u64, frame: FrameId, category: Category) {
        let recording = self.recording;
        let name = self
            .names
            .entry(frame)
            .or_insert_with(|| Value::from(recording.symbols.frame(frame).to_string()).to_string());
        let trigger = recording.trigger.as_ref().filter(|_| category == Category::Trigger);
        let args = trigger
            .map(|trigger| trigger.notes().map(|(name, text)| (name.into(), text.into())).collect::<Map<_, _>>());
        let args = args.map(|args| format!(",\"args\":{}", Value::from(args))).unwrap_or_default();
        let (event, category) = (event(recording, phase, thread, time), category.name());
        self.out.write(|out| write!(out, "{event},\"name\":{name},\"cat\":\"{category}\"{args}}}"));
    }
}

/// The start of an event.
fn event(recording: &Recording, phase: char, thread: ThreadId, time: u64) -> impl fmt::Display {
    let (pid, tid) = (recording.threads[thread].pid, recording.threads[thread].tid);
    fmt::from_fn(move |f| {
        write!(f, ",\n{{\"ph\":\"{phase}\",\"pid\":{pid},\"tid\":{tid},\"ts\":{}.{:03}", time / 1000, time % 1000)
    })
}

impl<W: Write> Sink for Writer<'_, W> {
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        self.firsts[thread].get_or_insert(time);
        self.begin('B', thread, time, span.frame, Category::of(self.recording, span));
    }

    fn leave(&mut self, thread: ThreadId, time: u64) {
        self.out.write(|out| write!(out, "{}}}", event(self.recording, 'E', thread, time)));
    }

    fn enclose(&mut self, thread: ThreadId, frame: FrameId) {
        let time = super::just_before(&mut self.firsts[thread]);
        self.begin('B', thread, time, frame, Category::Inferred);
    }
}
