//! From a snapshot to the least perf.data that perf decodes. perf finds the programs by their paths and build ids.

use std::io::Write;

use bytes::BufMut;
use ptagent_snapshot::{BufferOwner, ClockReading, CpuModel, Mapping, Module, ModuleKind, Pt};

use super::container::Origin;
use super::{ANY, AUXTRACE_INTEL_PT, BUILD_ID_BYTES, FILE_HEADER_BYTES, MAGIC, feature, flag, misc, record, sample};
use crate::Error;
use crate::recording::Recording;
use crate::space::{KERNEL_PID, PERF_PRODUCER};
use crate::states::{Cause, State};
use crate::trace::{Trace, clock};

/// Any type that is not one of perf's own will do.
const PMU: u32 = 8;
const EVENT_ID: u64 = 1;
const ATTR_BYTES: usize = 112;
const TIME_SHIFT: u32 = 31;
/// A longer name could overflow a record's size.
const MAX_NAME_BYTES: usize = 4095;
const PROT_READ_EXEC: u32 = 5;
const MAP_PRIVATE: u32 = 2;

pub fn write(recording: &Recording, mut out: impl Write) -> Result<(), Error> {
    let trace = Trace::new(recording)?;
    let pt = trace.pt;
    let per_cpu = pt.buffers.iter().any(|buffer| matches!(buffer.owner, BufferOwner::Cpu(_)));
    let mut records = Records { bytes: Vec::new(), clock: PerfClock::new(pt) };
    records.info(pt, per_cpu);
    records.tasks(recording);
    records.switches(recording);

    let mut streams = Vec::new();
    for (index, lane) in (0..).zip(&trace.lanes) {
        let (tid, cpu) = match lane.owner {
            BufferOwner::Cpu(cpu) => (ANY, cpu),
            BufferOwner::Thread(tid) => (tid, ANY),
        };
        for (earlier, mut pieces) in (0..).zip(lane.streams()) {
            let size: usize = pieces.iter().map(|piece| piece.len()).sum();
            pieces.push(&[0; 8][..size.next_multiple_of(8) - size]);
            // How much came before it is not known, but only a stream that lacks nothing may be at offset 0.
            let offset = (earlier + u64::from(lane.is_wrapped())) * 8;
            let reference = pt.clock.last().map_or(0, |reading| reading.tsc);
            let body = [words(&[size.next_multiple_of(8) as u64, offset, reference]), halves(&[index, tid, cpu, 0])];
            streams.push((framed(record::AUXTRACE, 0, &body.concat()), pieces));
        }
    }
    let traces = || streams.iter().flat_map(|(header, pieces)| [&header[..]].into_iter().chain(pieces.iter().copied()));
    let trace_bytes: usize = traces().map(<[u8]>::len).sum();

    let has_kernel = recording.manifest.processes.iter().any(|process| process.pid == KERNEL_PID);
    let flags = flag::SAMPLE_ID_ALL | flag::CONTEXT_SWITCH | if has_kernel { 0 } else { flag::EXCLUDE_KERNEL };
    let sample_type = sample::IP | sample::TID | sample::TIME | sample::CPU | sample::IDENTIFIER;
    let mut attr = [halves(&[PMU, ATTR_BYTES as u32]), words(&[pt.config, 1, sample_type, 0, flags])].concat();
    attr.resize(ATTR_BYTES, 0);
    attr.extend(words(&[FILE_HEADER_BYTES, 8]));

    let (attr_at, attr_size) = (FILE_HEADER_BYTES + 8, attr.len() as u64);
    let (data_at, data_size) = (attr_at + attr_size, (records.bytes.len() + trace_bytes) as u64);
    let features = features(recording, &trace);
    let present = features.iter().map(|(feature, _)| 1 << feature).sum();
    out.write_all(MAGIC)?;
    out.write_all(&words(&[FILE_HEADER_BYTES, attr_size, attr_at, attr_size, data_at, data_size]))?;
    out.write_all(&words(&[0, 0, present, 0, 0, 0]))?;
    out.write_all(&[words(&[EVENT_ID]), attr, records.bytes].concat())?;
    traces().try_for_each(|bytes| out.write_all(bytes))?;

    let mut at = data_at + data_size + 16 * features.len() as u64;
    for (_, bytes) in &features {
        out.write_all(&words(&[at, bytes.len() as u64]))?;
        at += bytes.len() as u64;
    }
    Ok(features.iter().try_for_each(|(_, bytes)| out.write_all(bytes))?)
}

/// The optional sections, in order.
fn features(recording: &Recording, trace: &Trace) -> [(u64, Vec<u8>); 4] {
    // Given the vDSO's build id, perf looks for it only in its cache, where only perf puts it. Otherwise it takes its own.
    let cached = recording
        .manifest
        .modules
        .iter()
        .filter(|module| module.path == "[vdso]" && recording.manifest.producer == PERF_PRODUCER);
    let build_ids = cached.filter_map(|module| {
        let mut id = build_id(module)?;
        id.resize(24, 0);
        Some(framed(0, misc::USER, &[halves(&[ANY]), id, name(&module.path)].concat()))
    });
    let cpus = trace
        .lanes
        .iter()
        .filter_map(|lane| lane.cpu())
        .fold(recording.manifest.host.cpus, |cpus, cpu| cpus.max(cpu.saturating_add(1)));
    let CpuModel { family, model, stepping } = trace.pt.cpu;
    let cpuid = name(&format!("GenuineIntel,{family},{model},{stepping}"));
    [
        (feature::BUILD_ID, build_ids.flatten().collect()),
        (feature::CPUS, halves(&[cpus.max(1); 2])),
        (feature::CPUID, [halves(&[cpuid.len() as u32]), cpuid].concat()),
        // The index of the trace is empty, but without one perf refuses to print a branch's target.
        (feature::AUXTRACE, words(&[0])),
    ]
}

fn build_id(module: &Module) -> Option<Vec<u8>> {
    hex::decode(module.build_id.as_ref()?).ok().filter(|id| id.len() <= BUILD_ID_BYTES)
}

/// perf's clock is one straight line of the TSC, which the snapshot's need not be.
struct PerfClock {
    mult: u64,
    zero: u64,
    /// The snapshot's readings with their fields swapped, which turn a time into ticks.
    inverse: Vec<ClockReading>,
}

impl PerfClock {
    fn new(pt: &Pt) -> Self {
        let last = pt.clock.last().copied().unwrap_or_default();
        let mult = clock::time(&pt.clock, last.tsc.wrapping_add(1 << TIME_SHIFT)).wrapping_sub(last.time);
        let inverse = pt.clock.iter().map(|reading| ClockReading { tsc: reading.time, time: reading.tsc }).collect();
        let clock = Self { mult, zero: 0, inverse };
        Self { zero: last.time.wrapping_sub(clock.of_ticks(last.tsc)), ..clock }
    }

    fn of_ticks(&self, tsc: u64) -> u64 {
        self.zero.wrapping_add(((u128::from(tsc) * u128::from(self.mult)) >> TIME_SHIFT) as u64)
    }

    fn of_time(&self, time: u64) -> u64 {
        if time == 0 { 0 } else { self.of_ticks(clock::time(&self.inverse, time)) }
    }
}

struct Records {
    bytes: Vec<u8>,
    clock: PerfClock,
}

impl Records {
    fn add(&mut self, kind: u32, misc: u16, body: &[u8], Origin { pid, tid, time, cpu }: Origin) {
        let trailer = [halves(&[pid, tid]), words(&[self.clock.of_time(time), cpu.into(), EVENT_ID])].concat();
        self.bytes.extend(framed(kind, misc, &[body, &trailer].concat()));
    }

    fn info(&mut self, pt: &Pt, per_cpu: bool) {
        const SWITCH_RECORDS: u64 = 2;
        // These say which bits of the event's config hold each setting.
        let [tsc, noretcomp, mtc, mtc_period, cyc] = [0x400, 0x800, 0x200, 0x3c000, 0x2];
        let (ticks, crystal) = pt.tsc_per_crystal;
        let body = [
            halves(&[AUXTRACE_INTEL_PT, 0]),
            words(&[PMU.into(), TIME_SHIFT.into(), self.clock.mult, self.clock.zero, 1, tsc, noretcomp]),
            words(&[if per_cpu { SWITCH_RECORDS } else { 0 }, 1, per_cpu.into(), mtc, mtc_period]),
            words(&[ticks.into(), crystal.into(), cyc, pt.max_nonturbo_ratio.into(), 0, 0]),
        ];
        self.bytes.extend(framed(record::AUXTRACE_INFO, 0, &body.concat()));
    }

    fn tasks(&mut self, recording: &Recording) {
        for thread in &recording.threads {
            let (pid, tid) = (thread.pid, thread.tid);
            let body = [halves(&[pid, tid]), name(thread.name)].concat();
            self.add(record::COMM, 0, &body, Origin { pid, tid, ..Origin::default() });
        }
        for process in recording.manifest.processes.iter().filter(|process| process.pid != KERNEL_PID) {
            process.mappings.iter().for_each(|mapping| self.mapping(recording, process.pid, mapping));
        }
    }

    fn mapping(&mut self, recording: &Recording, pid: u32, mapping: &Mapping) {
        let Mapping { addresses, offset, module, lifetime } = mapping;
        let module = &recording.manifest.modules[*module];
        let id = build_id(module);
        let mut identity = id.as_ref().map(|id| [&halves(&[id.len() as u32])[..], id].concat()).unwrap_or_default();
        identity.resize(24, 0);
        let body = [
            halves(&[pid, pid]),
            words(&[addresses.start, addresses.end.wrapping_sub(addresses.start), *offset]),
            identity,
            halves(&[PROT_READ_EXEC, MAP_PRIVATE]),
            name(if module.kind == ModuleKind::Anonymous { "//anon" } else { &module.path }),
        ];
        let misc = misc::USER | if id.is_some() { misc::MMAP_BUILD_ID } else { 0 };
        self.add(record::MMAP2, misc, &body.concat(), Origin { pid, tid: pid, time: lifetime.start, cpu: 0 });
    }

    fn switches(&mut self, recording: &Recording) {
        let mut switches = Vec::new();
        for thread in &recording.threads {
            let stints = thread.states.all();
            for (index, stint) in stints.iter().enumerate().filter(|(_, stint)| stint.state == State::Running) {
                let origin = |time| Origin { pid: thread.pid, tid: thread.tid, time, cpu: stint.cpu };
                switches.push((origin(stint.time.start), 0));
                switches.extend(stints.get(index + 1).and_then(|next| next.left).map(|(time, cause)| {
                    let preempted = if cause == Cause::Preempted { misc::SWITCH_PREEMPT } else { 0 };
                    (origin(time), misc::SWITCH_OUT | preempted)
                }));
            }
        }
        // One thread leaves a CPU at the very time that the next gets it.
        switches.sort_by_key(|&(origin, misc)| (origin.time, misc == 0));
        switches.into_iter().for_each(|(origin, misc)| self.add(record::SWITCH, misc, &[], origin));
    }
}

fn framed(kind: u32, misc: u16, body: &[u8]) -> Vec<u8> {
    let mut record = halves(&[kind]);
    record.put_u16_le(misc);
    record.put_u16_le(body.len() as u16 + 8);
    record.put_slice(body);
    record
}

fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn halves(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// Ended and padded with NULs.
fn name(text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes()[..text.len().min(MAX_NAME_BYTES)].to_vec();
    bytes.resize((bytes.len() + 1).next_multiple_of(8), 0);
    bytes
}
