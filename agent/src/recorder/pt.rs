//! Traces the targets with Intel PT into one overwrite ring for each CPU.
//!
//! Every thread that exists when its process is attached gets an event on every CPU. Later threads and children
//! inherit those. A CPU-wide event would be simpler, but would trace other processes too.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use perf_event::events::Dynamic;
use perf_event::{Builder, Counter};
use ptagent_snapshot::Pt;

use super::clock::Clock;
use super::pt_config::{self, Resolution};
use crate::sys::perf::AuxRing;
use crate::target::process::thread_ids;
use crate::{host, sys};

/// Only so many earlier pauses can still be in a ring.
const PAUSES_KEPT: usize = 1024;

#[derive(Clone, Debug)]
pub struct PtOptions {
    /// For each CPU; a power of two.
    pub ring_bytes: usize,
    pub resolution: Resolution,
}

/// The events of one process, and the live processes that depend on them: itself and its descendants.
struct Family {
    members: BTreeSet<u32>,
    /// With the thread and CPU of each.
    events: Vec<(u32, u32, Counter)>,
}

pub struct PtRecorder {
    event: Dynamic,
    rings: Vec<(u32, AuxRing)>,
    families: Vec<Family>,
    description: Pt,
    clock: Clock,
}

pub struct PtCopy {
    /// With no buffers yet.
    pub description: Pt,
    /// Each CPU, its trace, and whether that has wrapped.
    pub traces: Vec<(u32, Bytes, bool)>,
}

fn explain(error: std::io::Error) -> anyhow::Error {
    match error.raw_os_error() {
        Some(libc::EBUSY) => {
            anyhow!("another program, such as perf or ptagent, is using Intel PT; stop it, or use --recorder software")
        }
        Some(libc::EMFILE) => anyhow!("it takes a descriptor for each thread on each CPU; raise `ulimit -n`"),
        _ => anyhow!("the kernel refused the intel_pt event: {error}; `ptagent doctor` says what this host lacks"),
    }
}

impl PtRecorder {
    pub fn start(options: &PtOptions, pids: &[u32]) -> Result<Self> {
        let (event, cpus) = (pt_config::event(options.resolution)?, host::online_cpus()?);
        let ring = |&cpu: &u32| {
            // An event on ourselves, which is never enabled, owns the ring, so that no target's exit can take it away.
            let owner = Builder::new(event).one_cpu(cpu as usize).build().map_err(explain)?;
            let all = (options.ring_bytes + AuxRing::CONTROL_BYTES) * cpus.len();
            Ok((cpu, AuxRing::map(owner, options.ring_bytes).map_err(|error| host::explain_ring_failure(error, all))?))
        };
        let rings = cpus.iter().map(ring).collect::<Result<_>>()?;
        let mut recorder = Self {
            event,
            rings,
            families: Vec::new(),
            description: pt_config::describe(event)?,
            clock: Clock::default(),
        };
        recorder.read_clock();
        for &pid in pids {
            recorder.attach(pid, false)?;
        }
        Ok(recorder)
    }

    /// Traces a process from now on. `may_inherit` says that it may be traced already, through its parent.
    pub fn attach(&mut self, pid: u32, mut may_inherit: bool) -> Result<()> {
        let (mut family, mut seen) = (Family { members: [pid].into(), events: Vec::new() }, BTreeSet::new());
        // A thread may start meanwhile from one that has no event yet, so the list is read until it brings no news.
        loop {
            let before = family.events.len();
            for tid in thread_ids(pid).unwrap_or_default().into_iter().filter(|&tid| seen.insert(tid)) {
                for (cpu, ring) in &self.rings {
                    let mut builder = Builder::new(self.event);
                    let mut event = match builder.observe_pid(tid as i32).one_cpu(*cpu as usize).inherit(true).build() {
                        Ok(event) => event,
                        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => break,
                        Err(error) if error.raw_os_error() == Some(libc::EBUSY) && may_inherit => continue,
                        Err(error) => bail!(explain(error)),
                    };
                    ring.take_output_of(&event).and_then(|()| event.enable()).map_err(explain)?;
                    family.events.push((tid, *cpu, event));
                }
            }
            if family.events.len() == before {
                break;
            }
            may_inherit = true;
        }
        self.families.push(family);
        Ok(())
    }

    pub fn forked(&mut self, parent: u32, child: u32) {
        for family in self.families.iter_mut().filter(|family| family.members.contains(&parent)) {
            family.members.insert(child);
        }
    }

    pub fn ended(&mut self, pid: u32) {
        self.families.retain_mut(|family| !family.members.remove(&pid) || !family.members.is_empty());
    }

    pub fn read_clock(&mut self) {
        self.clock.read();
    }

    /// Stops tracing, on the given CPU and for the given thread first. Only DISABLE does that: PAUSE_OUTPUT leaves PT
    /// running.
    pub fn pause(&mut self, first: Option<(u32, u32)>) -> std::io::Result<()> {
        let now = sys::now();
        self.description.pauses.push(now..u64::MAX);
        let mut events = Vec::from_iter(self.families.iter_mut().flat_map(|family| &mut family.events));
        if let Some((first_tid, first_cpu)) = first {
            events.sort_by_key(|&&mut (tid, cpu, _)| (cpu != first_cpu, tid != first_tid));
        }
        events.into_iter().try_for_each(|(.., event)| event.disable())
    }

    /// Copies the paused rings and traces on.
    pub fn copy_and_resume(&mut self) -> std::io::Result<PtCopy> {
        self.clock.read();
        let copy = |(cpu, ring): &(u32, AuxRing)| {
            let (trace, wrapped) = ring.copy();
            (!trace.is_empty()).then(|| (*cpu, trace.into(), wrapped))
        };
        let traces = self.rings.iter().filter_map(copy).collect();
        self.families.iter_mut().flat_map(|family| &mut family.events).try_for_each(|(.., event)| event.enable())?;
        let pauses = &mut self.description.pauses;
        pauses.drain(..pauses.len().saturating_sub(PAUSES_KEPT));
        pauses.last_mut().into_iter().for_each(|pause| pause.end = sys::now());
        Ok(PtCopy { description: Pt { clock: self.clock.readings(), ..self.description.clone() }, traces })
    }
}
