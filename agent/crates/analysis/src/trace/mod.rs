//! Decodes a snapshot's Intel PT buffers into one stream, in which each event has its thread and its time.

pub mod clock;
mod code;
mod frequency;
mod lane;
mod merge;
mod owners;

use std::ops::{ControlFlow, Range};
use std::sync::mpsc;

use clock::Slope;
pub use code::{Program, untag};
use lane::Lane;
use merge::{Batch, Merge};
use owners::Owners;
pub use owners::distance;
use ptagent_pt::{Config, Cpu, Event};
use ptagent_snapshot::{BufferOwner, Pt};
use rustc_hash::FxHashMap;

use crate::recording::{Recording, Thread, ThreadId};
use crate::space::{AddressSpace, KERNEL_PID};
use crate::symbols::Symbols;
use crate::{Error, progress};

/// How far decoding may run ahead of its consumer.
const BATCHES_IN_FLIGHT: usize = 16;
/// How well the clock readings tie the TSC to the other records.
const CLOCK_ERROR_NS: u64 = 2_000;
const MTC_PERIOD_SHIFT: u32 = 14;

pub fn config(pt: &Pt) -> Config {
    Config {
        cpu: Cpu { family: pt.cpu.family, model: pt.cpu.model, stepping: pt.cpu.stepping },
        mtc_period: (pt.config >> MTC_PERIOD_SHIFT & 0xf) as u8,
        tsc_ratio: pt.tsc_per_crystal,
        max_nonturbo_ratio: pt.max_nonturbo_ratio,
        reference_tsc: pt.clock.last().map_or(0, |reading| reading.tsc),
        ..Config::default()
    }
}

/// Whose an event is, and when it happened.
#[derive(Clone, Copy, Debug)]
pub struct At {
    /// There is none if the trace is older than the scheduler records.
    pub thread: Option<ThreadId>,
    pub cpu: Option<u32>,
    pub time: u64,
}

pub trait Consumer {
    /// Whether there is to be an event for each instruction.
    const INSTRUCTIONS: bool = false;

    fn event(&mut self, at: At, event: &Event);

    /// Asked every few kilobytes of trace.
    fn proceed(&self) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

pub struct Trace<'a> {
    pub pt: &'a Pt,
    pub lanes: Vec<Lane>,
    /// How far an event's time may be from the truth.
    pub tolerance: u64,
    config: Config,
    threads: &'a [Thread<'a>],
    spaces: &'a FxHashMap<u32, AddressSpace<'a>>,
    owners: Owners,
    /// In order of their starts, each with the latest end so far.
    pauses: Vec<Range<u64>>,
}

impl<'a> Trace<'a> {
    pub fn new(recording: &'a Recording<'a>) -> Result<Self, Error> {
        let pt = recording.manifest.pt.as_ref().ok_or(Error::NoTrace)?;
        let config = config(pt);
        let (ticks, crystal) = config.tsc_ratio;
        let mtc_ticks = (u64::from(ticks) << config.mtc_period) / u64::from(crystal.max(1));
        let slope = Slope::near(&pt.clock, config.reference_tsc);
        let mtc_ns =
            slope.time(config.reference_tsc.wrapping_add(mtc_ticks)).abs_diff(slope.time(config.reference_tsc));
        let mut pauses: Vec<_> = pt.pauses.iter().filter(|pause| !pause.is_empty()).cloned().collect();
        pauses.sort_by_key(|pause| pause.start);
        for index in 1..pauses.len() {
            pauses[index].end = pauses[index].end.max(pauses[index - 1].end);
        }
        Ok(Self {
            pauses,
            pt,
            lanes: Lane::all(pt, &recording.snapshot.blobs)?,
            tolerance: CLOCK_ERROR_NS.saturating_add(mtc_ns),
            config,
            threads: &recording.threads,
            spaces: &recording.spaces,
            owners: Owners::new(recording),
        })
    }

    /// For each thread, the time after which none of its trace has been overwritten. A thread that moves can leave
    /// older trace on one CPU than is left of it on another.
    pub fn intact_since(&self) -> Vec<u64> {
        let mut since = vec![0; self.threads.len()];
        for (lane, cpu) in
            self.lanes.iter().filter(|lane| lane.is_wrapped()).filter_map(|lane| Some((lane, lane.cpu()?)))
        {
            let first =
                lane.reader(&self.config).next_run().map_or(u64::MAX, |run| clock::time(&self.pt.clock, run.time));
            for (turn, thread) in self.owners.turns(cpu).iter().take_while(|(turn, _)| turn.start < first) {
                since[*thread] = since[*thread].max(turn.end.min(first));
            }
        }
        since
    }

    /// Whether scheduler records are needed to tell whose the trace is, and there are none.
    pub fn is_ownerless(&self) -> bool {
        self.lanes.iter().all(|lane| lane.cpu().is_some_and(|cpu| self.owners.turns(cpu).is_empty()))
    }

    /// The first moment of `time` at which tracing was stopped, if it was.
    pub fn paused_from(&self, time: &Range<u64>) -> Option<u64> {
        let pause = self.pauses.get(self.pauses.partition_point(|pause| pause.end <= time.start))?;
        Some(pause.start.max(time.start)).filter(|&from| from < time.end)
    }

    fn holds(&self, lane: &Lane, thread: ThreadId) -> bool {
        match lane.owner {
            BufferOwner::Cpu(cpu) => self.owners.turns(cpu).iter().any(|&(_, other)| other == thread),
            BufferOwner::Thread(tid) => self.threads[thread].tid == tid,
        }
    }

    /// Decodes every lane, or `only` those that hold a thread. Each thread's events come in order.
    ///
    /// Decoding and consuming cost about the same, so the decoder runs on a thread of its own.
    pub fn decode<C: Consumer>(&self, symbols: &Symbols, only: Option<ThreadId>, consumer: &mut C) {
        let lanes: Vec<_> =
            self.lanes.iter().filter(|lane| only.is_none_or(|thread| self.holds(lane, thread))).collect();
        let (send, full) = mpsc::sync_channel(BATCHES_IN_FLIGHT);
        let (recycle, empty) = mpsc::channel();
        let (tables, instructions) = (symbols.tables(), C::INSTRUCTIONS);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let symbols = Symbols::new(tables);
                let mut merge = Merge::new(self, &symbols, &lanes, instructions);
                let (mut batch, all) = (Batch::default(), merge.bytes_left());
                while merge.fill(&mut batch) && send.send(batch).is_ok() {
                    batch = empty.try_recv().unwrap_or_default();
                    progress::report(Some((merge.bytes_left().min(all), all)));
                }
                progress::report(None);
            });
            for mut batch in full {
                if Batch::drain(&mut batch, consumer).is_break() {
                    break;
                }
                // The decoder may have finished.
                recycle.send(batch).ok();
            }
        });
    }

    /// The address space in which a run executes, and a key for it.
    pub fn space(&self, thread: Option<ThreadId>, in_kernel: bool) -> (u32, AddressSpace<'a>) {
        let pid = match thread {
            _ if in_kernel => KERNEL_PID,
            Some(thread) => self.threads[thread].pid,
            None => self.spaces.keys().next().copied().filter(|_| self.spaces.len() == 1).unwrap_or(0),
        };
        (pid, self.spaces.get(&pid).copied().unwrap_or_default())
    }
}
