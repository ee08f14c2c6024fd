//! The thread that waits for hits. It blocks at real-time priority, so that the trace is stopped within microseconds
//! however busy the machine is, and copies the rings at ordinary priority, so that it takes no CPU from the target.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use aya::maps::{MapData, RingBuf};
use ptagent_common::control::Hit;
use ptagent_common::flight::Sched;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use zerocopy::FromBytes;

use super::Recorder;
use super::pt::PtCopy;
use crate::bpf::Kernel;
use crate::bpf::rings::{self, Copied, RawStack};
use crate::{host, sys};

const CLOCK_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// The recording as it stood at one moment.
pub struct Frozen {
    pub hit: Option<Hit>,
    /// When every ring had been stopped.
    pub time: u64,
    pub wall_time: SystemTime,
    /// The stretch for which `sched` is complete.
    pub window: Range<u64>,
    pub sched: Vec<Sched>,
    pub stacks: Copied<RawStack>,
    pub pt: Option<PtCopy>,
}

pub struct Freezer {
    /// Ends after [`Freezer::finish`], once every hit has come through. The kernel bounds how many can be waiting.
    pub frozen: UnboundedReceiver<Result<Frozen>>,
    requests: Option<mpsc::Sender<()>>,
    wake: Arc<OwnedFd>,
}

struct Worker {
    kernel: Arc<Kernel>,
    recorder: Recorder,
    after: Duration,
    cpus: Vec<u32>,
    /// The stretches in which scheduler records were dropped: the last but one, and the last.
    holes: [Range<u64>; 2],
    frozen: UnboundedSender<Result<Frozen>>,
}

impl Freezer {
    /// Scheduler records have been complete `since` that time.
    pub fn start(
        kernel: Arc<Kernel>,
        hits: RingBuf<MapData>,
        recorder: Recorder,
        after: Duration,
        since: u64,
    ) -> Result<Self> {
        let wake = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let ((requests, requested), (sender, frozen)) = (mpsc::channel(), unbounded_channel());
        let holes = [0..since, 0..since];
        let mut worker = Worker { kernel, recorder, after, cpus: host::online_cpus()?, holes, frozen: sender };
        let (woken, (ready, is_ready)) = (wake.clone(), mpsc::channel());
        std::thread::Builder::new().name("freezer".into()).spawn(move || {
            let _ = ready.send(sys::process::set_real_time(true));
            worker.run(hits, &requested, &woken);
        })?;
        if is_ready.recv()?.is_err() {
            log::info!(
                "SCHED_FIFO is not allowed, so a busy machine may delay a freeze; grant CAP_SYS_NICE to allow it"
            );
        }
        Ok(Self { frozen, requests: Some(requests), wake })
    }

    /// Asks for a snapshot with no hit.
    pub fn request(&self) {
        let _ = self.requests.as_ref().map(|requests| requests.send(()));
        self.wake();
    }

    pub fn finish(&mut self) {
        self.requests = None;
        self.wake();
    }

    fn wake(&self) {
        // It fails only if the counter is full, and then the thread is awake anyway.
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }
}

impl Worker {
    fn run(&mut self, mut hits: RingBuf<MapData>, requested: &mpsc::Receiver<()>, wake: &OwnedFd) {
        loop {
            let request = requested.try_recv();
            while let Some(hit) = hits.next().and_then(|bytes| Hit::read_from_bytes(&bytes).ok()) {
                self.freeze(Some(hit));
            }
            match request {
                Ok(()) => self.freeze(None),
                Err(mpsc::TryRecvError::Disconnected) => return,
                Err(mpsc::TryRecvError::Empty) => {
                    let mut sources = [PollFd::new(&hits, PollFlags::IN), PollFd::new(wake, PollFlags::IN)];
                    if poll(&mut sources, Some(&CLOCK_PERIOD)) == Ok(0) {
                        self.recorder.pt().into_iter().for_each(|mut pt| pt.read_clock());
                    } else if !sources[1].revents().is_empty() {
                        let _ = rustix::io::read(wake, &mut [0; 8]);
                    }
                }
            }
        }
    }

    fn freeze(&mut self, hit: Option<Hit>) {
        if let Some(hit) = hit {
            std::thread::sleep(self.after.saturating_sub(Duration::from_nanos(sys::now() - hit.time)));
        }
        let frozen = self.copy(hit);
        let _ = sys::process::set_real_time(true);
        // Nobody listens if the agent is already failing.
        let _ = self.frozen.send(frozen);
    }

    fn copy(&mut self, hit: Option<Hit>) -> Result<Frozen> {
        let (control, rings) = (self.kernel.control(), &self.kernel.rings);
        let mut pt = self.recorder.pt();
        let paused = pt.as_mut().map(|pt| pt.pause(hit.map(|hit| (hit.tid, hit.cpu))));
        rings.freeze(control);
        let (time, wall_time) = (sys::now(), SystemTime::now());
        let _ = sys::process::set_real_time(false);

        for &cpu in &self.cpus {
            // It fails if the CPU has gone offline, and then nothing runs there.
            let _ = self.kernel.mark_running(cpu);
        }
        let pt = pt.map(|mut pt| pt.copy_and_resume());
        let (sched, stacks) = (rings.sched(control), rings.stacks(control));
        rings::thaw(control);
        if control.sched.last_drop.load(Relaxed) > self.holes[1].end {
            let last_kept = sched.records.iter().map(|record| record.time).max().unwrap_or(0);
            self.holes = [self.holes[1].clone(), last_kept..sys::now()];
        }

        let [earlier, last] = &self.holes;
        let moment = hit.map_or(time, |hit| hit.time);
        let (start, end) = if moment >= last.end { (last.end, time) } else { (earlier.end, last.start.min(time)) };
        paused.transpose().context("cannot pause Intel PT")?;
        Ok(Frozen {
            hit,
            time,
            wall_time,
            window: start.max(sched.since).min(end)..end,
            sched: sched.records,
            stacks,
            pt: pt.transpose().context("cannot resume Intel PT")?,
        })
    }
}
