//! Listings of an Intel PT trace: its packets, its calls, or its instructions.

use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;

use iced_x86::{DecoderOptions, Formatter, IntelFormatter};
use ptagent_pt::{Config, Event, Kind, Packets, is_kernel};
use ptagent_snapshot::{BufferOwner, Snapshot};
use serde::Serialize;

use crate::Error;
use crate::output::{BUFFER_BYTES, Output};
use crate::recording::{Recording, ThreadId};
use crate::symbols::{FrameId, Line};
use crate::text::{duration, file_name, printable, seconds};
use crate::timeline::traced::Calls;
use crate::timeline::{Basis, Sink, Span};
use crate::trace::{self, At, Consumer, Program, Trace};

/// Deeper calls are indented no further.
const MAX_INDENT: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dump {
    Packets,
    /// Indented, with times, instruction counts and source lines.
    Calls,
    /// A line of JSON for each call and return instruction that ran, and for each gap.
    CallsJson,
    Insn,
}

/// Lists a snapshot's trace, and returns warnings, which are safe to print. `out` needs no buffer.
pub fn dump(snapshot: &Snapshot, what: Dump, out: impl Write) -> Result<Vec<String>, Error> {
    let recording = &Recording::new(snapshot);
    let trace = &Trace::new(recording)?;
    let mut out = Output::new(BufWriter::with_capacity(BUFFER_BYTES, out));
    match what {
        Dump::Packets => {
            for buffer in &trace.pt.buffers {
                let bytes = snapshot.blobs.bytes(buffer.trace)?;
                out.line(|out| match buffer.owner {
                    BufferOwner::Cpu(cpu) => write!(out, "# cpu {cpu}, {} bytes", bytes.len()),
                    BufferOwner::Thread(tid) => write!(out, "# tid {tid}, {} bytes", bytes.len()),
                });
                out.write(|out| list_packets(&trace::config(trace.pt), &bytes, out));
            }
        }
        Dump::Calls => {
            let lanes = vec![Lane::default(); recording.threads.len()];
            let mut sink = CallLines { recording, out: &mut out, lanes };
            let mut calls = CountedCalls(Calls::new(recording, trace, trace.intact_since(), &mut sink));
            trace.decode(&recording.symbols, None, &mut calls);
            calls.0.finish();
        }
        Dump::CallsJson => trace.decode(&recording.symbols, None, &mut RawCalls { recording, out: &mut out }),
        Dump::Insn => {
            let (formatter, text) = (IntelFormatter::new(), String::new());
            trace.decode(
                &recording.symbols,
                None,
                &mut Instructions { recording, trace, out: &mut out, formatter, text, function: None },
            );
        }
    }
    out.finish()?.flush()?;
    Ok(recording.take_warnings())
}

/// Lists raw Intel PT bytes. With nothing known of the recording, only TSC packets move the time.
pub fn dump_packets(trace: &[u8], out: impl Write) -> Result<(), Error> {
    let config = Config::default();
    if Packets::new(&config, trace).next().is_none() {
        return Err(Error::NotATrace);
    }
    let mut out = BufWriter::new(out);
    list_packets(&config, trace, &mut out)?;
    Ok(out.flush()?)
}

fn list_packets(config: &Config, trace: &[u8], out: &mut impl Write) -> io::Result<()> {
    Packets::new(config, trace).try_for_each(|at| writeln!(out, "{:08x}  {:016x}  {}", at.offset, at.time, at.packet))
}

struct RawCalls<'a, W: Write> {
    recording: &'a Recording<'a>,
    out: &'a mut Output<W>,
}

#[derive(Serialize)]
struct RawCall {
    tid: Option<u32>,
    cpu: Option<u32>,
    time: u64,
    tsc: u64,
    kind: &'static str,
    from: u64,
    to: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

impl<W: Write> Consumer for RawCalls<'_, W> {
    fn event(&mut self, At { thread, cpu, time }: At, event: &Event) {
        let (kind, reason) = match event.kind {
            Kind::Call { .. } => ("call", None),
            Kind::Return => ("return", None),
            Kind::Gap(gap) => ("gap", Some(gap.to_string())),
            _ => return,
        };
        let tid = thread.map(|thread| self.recording.threads[thread].tid);
        let call = RawCall { tid, cpu, time, tsc: event.time, kind, from: event.from, to: event.to, reason };
        self.out.line(|out| Ok(serde_json::to_writer(out, &call)?));
    }

    fn proceed(&self) -> ControlFlow<()> {
        self.out.proceed()
    }
}

#[derive(Clone, Default)]
struct Lane {
    now: u64,
    instructions: u64,
    /// Each open span, with its time and instruction count when it began.
    open: Vec<(Span, u64, u64)>,
}

struct CallLines<'a, W: Write> {
    recording: &'a Recording<'a>,
    out: &'a mut Output<W>,
    lanes: Vec<Lane>,
}

impl<W: Write> CallLines<'_, W> {
    fn write(&mut self, thread: ThreadId, time: u64, mark: &str, frame: FrameId, detail: std::fmt::Arguments) {
        let (tid, indent) = (self.recording.threads[thread].tid, 2 * self.lanes[thread].open.len().min(MAX_INDENT));
        let name = self.recording.symbols.frame(frame).to_string();
        self.out
            .line(|out| write!(out, "{} {tid:>7}  {:indent$}{mark}{}{detail}", seconds(time), "", printable(&name)));
    }
}

impl<W: Write> Sink for CallLines<'_, W> {
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        if span.basis != Basis::Measured {
            let place = self.recording.threads[thread].space.place(span.site, time);
            let detail = match self.recording.symbols.call_line(place, span.frame) {
                Some(Line { file, number, .. }) => format!("  {}:{number}", printable(file_name(&file))),
                None if span.basis == Basis::Called => String::new(),
                None => "  (inferred)".to_owned(),
            };
            self.write(thread, time, "> ", span.frame, format_args!("{detail}"));
        }
        let lane = &mut self.lanes[thread];
        lane.open.push((span, time, lane.instructions));
    }

    fn leave(&mut self, thread: ThreadId, time: u64) {
        let lane = &mut self.lanes[thread];
        lane.now = time;
        let Some((span, since, before)) = lane.open.pop() else { return };
        let (took, instructions) = (duration(time - since), lane.instructions - before);
        if span.basis == Basis::Measured {
            self.write(thread, since, "", span.frame, format_args!("  {took}"));
        } else {
            self.write(thread, time, "< ", span.frame, format_args!("  {took}, {instructions} instructions"));
        }
    }

    fn enclose(&mut self, thread: ThreadId, frame: FrameId) {
        self.enter(thread, self.lanes[thread].now, Span::new(frame, Basis::Inferred));
    }
}

/// Counts each thread's instructions for the listing.
struct CountedCalls<'a, 'b, W: Write>(Calls<'a, CallLines<'b, W>>);

impl<W: Write> Consumer for CountedCalls<'_, '_, W> {
    const INSTRUCTIONS: bool = true;

    fn event(&mut self, at: At, event: &Event) {
        let Some(lane) = at.thread.map(|thread| &mut self.0.sink_mut().lanes[thread]) else { return };
        match event.kind {
            Kind::Instruction { .. } => lane.instructions += 1,
            _ => self.0.event(at, event),
        }
    }

    fn proceed(&self) -> ControlFlow<()> {
        self.0.sink().out.proceed()
    }
}

struct Instructions<'a, W: Write> {
    recording: &'a Recording<'a>,
    trace: &'a Trace<'a>,
    out: &'a mut Output<W>,
    formatter: IntelFormatter,
    text: String,
    /// The thread and function of the last instruction.
    function: Option<(Option<ThreadId>, FrameId)>,
}

impl<W: Write> Consumer for Instructions<'_, W> {
    const INSTRUCTIONS: bool = true;

    fn event(&mut self, At { thread, time, .. }: At, &Event { kind, from, .. }: &Event) {
        let tid = thread.map_or(0, |thread| self.recording.threads[thread].tid);
        self.text.clear();
        match kind {
            Kind::Instruction { .. } => {
                let (recording, (_, space)) = (self.recording, self.trace.space(thread, is_kernel(from)));
                let frame = recording.symbols.function(space.place(from, time)).frame;
                if self.function.replace((thread, frame)) != Some((thread, frame)) {
                    self.out.line(|out| write!(out, "{}:", printable(&recording.symbols.frame(frame).to_string())));
                }
                let code = Program { symbols: &recording.symbols, space, time }.code(from);
                let instruction = iced_x86::Decoder::with_ip(64, code, from, DecoderOptions::NONE).decode();
                self.formatter.format(&instruction, &mut self.text);
            }
            Kind::Gap(gap) => self.text = format!("[gap: {gap}]"),
            Kind::Stop(_) => self.text.push_str("[trace stops]"),
            _ => return,
        }
        self.out.line(|out| write!(out, "{} {tid:>7}  {from:>16x}  {}", seconds(time), self.text));
    }

    fn proceed(&self) -> ControlFlow<()> {
        self.out.proceed()
    }
}
