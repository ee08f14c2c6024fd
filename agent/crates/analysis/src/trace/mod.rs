//! Decodes a snapshot's Intel PT buffers into one stream, in which each event has its thread and its time.

pub mod clock;
mod code;
mod owners;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::ControlFlow;

use bytes::Bytes;
use clock::Slope;
#[cfg(test)]
pub use code::tag;
pub use code::{Program, untag};
use owners::Owners;
pub use owners::distance;
use ptagent_pt::{Cache, Config, Cpu, Decoder, Event, Kind, Run, is_kernel};
use ptagent_snapshot::{BufferOwner, Pt, PtBuffer};
use rustc_hash::FxHashMap;

use crate::Error;
use crate::recording::{Recording, ThreadId};
use crate::space::{AddressSpace, KERNEL_PID};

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

    fn event(&mut self, at: At, event: Event);

    /// Asked every few kilobytes of trace.
    fn proceed(&self) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

pub struct Trace<'a> {
    recording: &'a Recording<'a>,
    pub pt: &'a Pt,
    config: Config,
    lanes: Vec<Lane>,
    owners: Owners,
    /// How far an event's time may be from the truth.
    pub tolerance: u64,
}

/// The buffers of one CPU or thread, oldest first, each with whether trace was lost before it.
struct Lane {
    owner: BufferOwner,
    buffers: Vec<(Bytes, bool)>,
}

/// Trace with nothing lost in it.
pub struct Stream {
    /// The same for all the streams of one owner, counting from zero.
    pub lane: usize,
    pub owner: BufferOwner,
    pub pieces: Vec<Bytes>,
}

impl Stream {
    pub fn len(&self) -> usize {
        self.pieces.iter().map(Bytes::len).sum()
    }
}

/// Decodes a lane's buffers one after another.
struct Reader<'t> {
    config: &'t Config,
    owner: BufferOwner,
    rest: &'t [(Bytes, bool)],
    decoder: Decoder<'t>,
    /// The thread of the last run, and until when it has the lane.
    turn: Option<(ThreadId, u64)>,
}

impl Reader<'_> {
    fn next_run(&mut self) -> Option<Run> {
        loop {
            if let Some(run) = self.decoder.next_run() {
                return Some(run);
            }
            self.decoder = Decoder::new(self.config, &self.rest.split_off_first()?.0);
        }
    }
}

/// What the decoder has learnt of an address space.
#[derive(Default)]
struct Learnt {
    cache: Cache,
    /// When code was replaced, in order, and how many of those times the cache has seen.
    changes: Vec<u64>,
    epoch: usize,
}

#[derive(Clone, Copy, Default)]
struct Follower {
    thread: ptagent_pt::Thread,
    stopped_at: u64,
}

impl<'a> Trace<'a> {
    pub fn new(recording: &'a Recording<'a>) -> Result<Self, Error> {
        let pt = recording.manifest.pt.as_ref().ok_or(Error::NoTrace)?;
        let mut lanes = BTreeMap::new();
        for &PtBuffer { owner, trace, wrapped } in &pt.buffers {
            let key = match owner {
                BufferOwner::Cpu(cpu) => (0, cpu),
                BufferOwner::Thread(tid) => (1, tid),
            };
            let lane = lanes.entry(key).or_insert(Lane { owner, buffers: Vec::new() });
            lane.buffers.push((recording.snapshot.blobs.bytes(trace)?, wrapped));
        }
        let config = config(pt);
        let (ticks, crystal) = config.tsc_ratio;
        let mtc_ticks = (u64::from(ticks) << config.mtc_period) / u64::from(crystal.max(1));
        let slope = Slope::near(&pt.clock, config.reference_tsc);
        let mtc_ns =
            slope.time(config.reference_tsc.wrapping_add(mtc_ticks)).abs_diff(slope.time(config.reference_tsc));
        Ok(Self {
            recording,
            pt,
            config,
            lanes: lanes.into_values().collect(),
            owners: Owners::new(recording),
            tolerance: CLOCK_ERROR_NS.saturating_add(mtc_ns),
        })
    }

    /// The buffers in runs that each follow on from the last, in the order of their lanes.
    pub fn streams(&self) -> Vec<Stream> {
        let mut streams: Vec<Stream> = Vec::new();
        for (lane, Lane { owner, buffers }) in self.lanes.iter().enumerate() {
            for (bytes, wrapped) in buffers {
                match streams.last_mut().filter(|stream| stream.lane == lane && !wrapped) {
                    Some(stream) => stream.pieces.push(bytes.clone()),
                    None => streams.push(Stream { lane, owner: *owner, pieces: vec![bytes.clone()] }),
                }
            }
        }
        streams
    }

    /// For each thread, the time after which none of its trace has been overwritten. A thread that moves can leave
    /// older trace on one CPU than is left of it on another.
    pub fn intact_since(&self) -> Vec<u64> {
        let mut since = vec![0; self.recording.threads.len()];
        for lane in &self.lanes {
            let (BufferOwner::Cpu(cpu), Some((_, true))) = (lane.owner, lane.buffers.first()) else { continue };
            let first = self.reader(lane).next_run().map_or(u64::MAX, |run| clock::time(&self.pt.clock, run.time));
            for (turn, thread) in self.owners.turns(cpu).iter().take_while(|(turn, _)| turn.start < first) {
                since[*thread] = since[*thread].max(turn.end.min(first));
            }
        }
        since
    }

    fn reader<'t>(&'t self, lane: &'t Lane) -> Reader<'t> {
        let decoder = Decoder::new(&self.config, &[]);
        Reader { config: &self.config, owner: lane.owner, rest: &lane.buffers, decoder, turn: None }
    }

    fn holds(&self, owner: BufferOwner, thread: ThreadId) -> bool {
        match owner {
            BufferOwner::Cpu(cpu) => self.owners.turns(cpu).iter().any(|&(_, other)| other == thread),
            BufferOwner::Thread(tid) => self.recording.threads[thread].tid == tid,
        }
    }

    /// Decodes every buffer, or `only` those that hold a thread. Each thread's events come in order.
    pub fn decode<C: Consumer>(&self, only: Option<ThreadId>, consumer: &mut C) {
        let recording = self.recording;
        let lanes = self.lanes.iter().filter(|lane| only.is_none_or(|thread| self.holds(lane.owner, thread)));
        let mut readers: Vec<_> = lanes.map(|lane| self.reader(lane)).collect();
        let starts =
            readers.iter_mut().enumerate().filter_map(|(index, reader)| Some((reader.next_run()?.time, index)));
        let mut queue: BinaryHeap<_> = starts.map(Reverse).collect();
        let mut followers = vec![Follower::default(); recording.threads.len()];
        let mut spaces = FxHashMap::<u32, Learnt>::default();

        while let Some(Reverse((_, index))) = queue.pop().filter(|_| consumer.proceed().is_continue()) {
            let Some(run) = readers[index].next_run() else { continue };
            let Reader { owner, decoder, turn: last, .. } = &mut readers[index];
            let slope = Slope::near(&self.pt.clock, run.time);
            let time = slope.time(run.time);
            let in_kernel = run.address.is_some_and(is_kernel);
            if !run.continues || last.is_none() {
                *last = self.owner(*owner, &run, time, &followers);
            }
            let (pid, space) = self.space(last.map(|(thread, _)| thread), in_kernel);
            let mut program = Program { recording, space, time: time.saturating_add(self.tolerance) };
            let learnt = spaces.entry(pid).or_insert_with(|| Learnt { changes: space.changes(), ..Learnt::default() });
            let epoch = learnt.changes.partition_point(|&change| change <= program.time);
            if std::mem::replace(&mut learnt.epoch, epoch) != epoch {
                learnt.cache.clear();
            }

            let first_owner = last.map(|(thread, _)| thread);
            let mut follower = first_owner.map(|thread| followers[thread]).unwrap_or_default();
            let cpu = if let BufferOwner::Cpu(cpu) = *owner { Some(cpu) } else { None };
            let mut thread = first_owner;
            // Only in the kernel can the thread change within a run.
            let mut until = last.filter(|_| in_kernel).map_or(u64::MAX, |(_, until)| until);
            let sink = |event: Event| {
                let time = slope.time(event.time);
                if time >= until {
                    *last = cpu.and_then(|cpu| self.owners.at(cpu, time, 0, |_| true));
                    (thread, until) = (last.map(|(thread, _)| thread), last.map_or(u64::MAX, |(_, until)| until));
                }
                if let Kind::Stop(_) = event.kind {
                    follower.stopped_at = event.from;
                }
                consumer.event(At { thread, cpu, time }, event);
            };
            if C::INSTRUCTIONS {
                decoder.run_instructions(&mut program, &mut learnt.cache, &mut follower.thread, sink);
            } else {
                decoder.run(&mut program, &mut learnt.cache, &mut follower.thread, sink);
            }
            if let Some(thread) = first_owner {
                followers[thread] = follower;
            }
            queue.extend(readers[index].next_run().map(|run| Reverse((run.time, index))));
        }
    }

    /// The thread that a run belongs to, and until when.
    fn owner(&self, owner: BufferOwner, run: &Run, time: u64, followers: &[Follower]) -> Option<(ThreadId, u64)> {
        const SYSCALL_LENGTH: u64 = 2;
        let resumes = |thread: ThreadId| {
            run.address.is_some_and(|address| address.wrapping_sub(followers[thread].stopped_at) <= SYSCALL_LENGTH)
        };
        match owner {
            BufferOwner::Thread(tid) => Some((self.recording.thread_id(tid)?, u64::MAX)),
            BufferOwner::Cpu(cpu) => self.owners.at(cpu, time, self.tolerance, resumes),
        }
    }

    /// The address space in which a run executes, and a key for it.
    pub fn space(&self, thread: Option<ThreadId>, in_kernel: bool) -> (u32, AddressSpace<'a>) {
        let pid = match (thread, &self.recording.manifest.processes[..]) {
            _ if in_kernel => KERNEL_PID,
            (Some(thread), _) => self.recording.threads[thread].pid,
            (None, [only]) => only.pid,
            (None, _) => 0,
        };
        (pid, self.recording.spaces.get(&pid).copied().unwrap_or_default())
    }
}
