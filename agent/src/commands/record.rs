//! Recording: arm, turn each hit into a snapshot, and stop.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, bail};
use ptagent_common::MAX_TRIGGERS;
use ptagent_common::control::MAX_PENDING_HITS;
use ptagent_trigger::Trigger;

use crate::bpf::Needs;
use crate::capture::{self, Capture};
use crate::cli::RecordArgs;
use crate::console;
use crate::exit::{BadInput, Status};
use crate::probes::plan;
use crate::progress::{self, OverheadLimit};
use crate::recorder::freezer::{Freezer, Frozen};
use crate::recorder::history::History;
use crate::recorder::pt::{self, PtOptions, filter};
use crate::recorder::{Choice, Recorder};
use crate::session::{Session, Wakeup};
use crate::signals::{Request, Signals};
use crate::store::Store;
use crate::watchdog::Response;
use crate::worker::Worker;

/// Waits shorter than this, or than a twentieth of the threshold, are sampled and not all kept.
const SHORTEST_WAIT_PERIOD: u64 = 50_000;

#[derive(PartialEq)]
enum End {
    /// Enough snapshots were taken, the time is up, or the targets are gone.
    Finished,
    Signal(Request),
    TooCostly(String),
}

struct Recording<'a> {
    args: &'a RecordArgs,
    session: Session,
    recorder: Recorder,
    freezer: Freezer,
    worker: Worker,
    captured: u64,
}

pub async fn run(args: &RecordArgs) -> Result<Status> {
    if args.trigger.len() > MAX_TRIGGERS {
        bail!(BadInput(format!("there are more than {MAX_TRIGGERS} triggers; join some with || or a wildcard")));
    }
    let triggers = args.trigger.iter().map(|text| ptagent_trigger::parse(text)).collect::<Result<Vec<_>, _>>()?;
    if args.keep_worst.is_some() && !triggers.iter().any(Trigger::is_timed) {
        bail!(BadInput("--keep-worst ranks calls by latency; give a trigger such as 'func:latency>1ms'".into()));
    }
    let mut recording = Recording::start(args, triggers)?;
    let mut signals = Signals::catch()?;
    progress::armed(&recording.session, &recording.recorder, args.json);
    recording.session.command.iter_mut().try_for_each(|command| command.release())?;

    let end = recording.record(&mut signals).await;
    let wants_one = match &end {
        Ok(End::Signal(request)) => *request == Request::Interrupt,
        Ok(End::Finished) => args.trigger.is_empty(),
        _ => false,
    };
    let drained = recording.drain(wants_one).await;
    let Recording { mut session, worker, recorder, .. } = recording;
    // The kernel patches itself as perf events come and go, and its code is read when a snapshot is saved.
    let recorder = args.kernel.then_some(recorder);
    let totals = progress::Totals::settle(&mut session);
    let outcome = worker.finish();
    drop(recorder);
    totals.print(&session, outcome.snapshots, args.json);
    let command = session.close();
    let end = end.and_then(|end| drained.map(|()| end));
    if let Ok(End::TooCostly(message)) = &end {
        log::error!("{message}");
    }
    if !matches!(end, Ok(End::Signal(Request::Terminate))) {
        signals.wait_for(command).await?;
    }
    console::finish()?;
    Ok(match end? {
        End::TooCostly(_) => Status::Failed,
        _ if outcome.failed => Status::Failed,
        End::Finished if outcome.snapshots == 0 => Status::NothingFired,
        _ => Status::Done,
    })
}

impl<'a> Recording<'a> {
    fn start(args: &'a RecordArgs, triggers: Vec<Trigger>) -> Result<Self> {
        let halt = args.after.is_zero() && !args.full && args.recorder != Choice::Software && pt::config::is_present();
        let needs =
            Needs { recording: true, freeze_on_hit: args.after.is_zero(), halt_on_hit: halt, ..plan::needs(&triggers) };
        let (mut session, hits) = Session::open(&args.target, triggers, needs, args.timing)?;
        let store = Store::open(&args.output)?;
        let kernel = session.kernel.clone();
        let (control, focus) = (kernel.control(), session.probes.focus());
        control.all_waits.store((!focus.is_some_and(|focus| focus.follows_threads)).into(), Relaxed);
        control.wait_period.store(focus.map_or(0, |focus| focus.threshold / 20).max(SHORTEST_WAIT_PERIOD), Relaxed);
        control.cooldown.store(nanoseconds(args.cooldown()), Relaxed);
        control.limit.store(args.count().unwrap_or(u64::MAX), Relaxed);
        control.quiet_until.store(if args.warmup.is_zero() { 0 } else { u64::MAX }, Relaxed);

        let filters = args.filter.iter().map(|text| filter::resolve(text, &session.targets.processes));
        let filters = filters.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        let RecordArgs { buffer: ring_bytes, resolution, kernel: with_kernel, full, .. } = *args;
        let pt = PtOptions { ring_bytes, resolution, kernel: with_kernel, filters, full, halt };
        if full {
            session.targets.memory = u64::MAX;
        }
        let (pids, history) = (Vec::from_iter(session.targets.alive()), History::new(full));
        let recorder =
            Recorder::start(args.recorder, pt, &pids, &kernel, focus.is_some_and(|focus| focus.is_watched()))?;
        if with_kernel {
            capture::kernel::check()?;
        }
        control.halts.store(recorder.pt().is_some_and(|pt| pt.can_halt()).into(), Relaxed);
        let freezer = Freezer::start(kernel.clone(), hits, recorder.clone(), args.after, history)?;
        let worker = Worker::start(store, kernel.clone(), args.json, args.keep_worst.map(usize::from))?;
        let (bell, is_pt) = (freezer.bell.clone(), recorder.pt().is_some());
        session.arm(if is_pt {
            Response::Drain(Box::new(move |time| bell.drain_until(time)))
        } else {
            Response::Sample
        })?;
        if !args.warmup.is_zero() {
            control.quiet_until.store(session.armed_at.saturating_add(nanoseconds(args.warmup)), Relaxed);
        }
        Ok(Self { args, session, recorder, freezer, worker, captured: 0 })
    }

    async fn record(&mut self, signals: &mut Signals) -> Result<End> {
        let deadline = tokio::time::sleep(self.args.duration.unwrap_or(Duration::MAX));
        let mut deadline = std::pin::pin!(deadline);
        let mut limit = self.args.max_overhead.map(|percent| OverheadLimit::new(percent, &self.session));
        loop {
            if !self.session.expects_targets() || self.args.count().is_some_and(|count| self.captured >= count) {
                return Ok(End::Finished);
            }
            tokio::select! {
                biased;
                Some(frozen) = self.freezer.frozen.recv() => self.capture(frozen?)?,
                request = signals.next() => match request {
                    Request::Snapshot => self.request_snapshot(),
                    request => return Ok(End::Signal(request)),
                },
                () = &mut deadline => return Ok(End::Finished),
                wakeup = self.session.wakeup() => {
                    let wakeup = wakeup?;
                    self.follow(&wakeup)?;
                    if let Wakeup::Tick = wakeup {
                        progress::status(&self.session, self.captured);
                        if let Some(message) = limit.as_mut().and_then(|limit| limit.check(&self.session)) {
                            return Ok(End::TooCostly(message));
                        }
                    }
                }
            }
        }
    }

    fn follow(&mut self, wakeup: &Wakeup) -> Result<()> {
        let changes = self.session.handle(wakeup)?;
        let Some(mut pt) = self.recorder.pt() else { return Ok(()) };
        changes.forked.iter().for_each(|&(parent, child)| pt.forked(parent, child));
        for &pid in &changes.adopted {
            pt.attach(pid, true).unwrap_or_else(|error| log::warn!("pid {pid} is not traced: {error:#}"));
        }
        changes.ended.iter().for_each(|&pid| pt.ended(pid));
        Ok(())
    }

    fn request_snapshot(&self) {
        let control = self.session.kernel.control();
        if control.pending.load(Relaxed) >= MAX_PENDING_HITS {
            return log::warn!("no snapshot is taken: {MAX_PENDING_HITS} are still being saved; ask again in a moment");
        }
        control.pending.fetch_add(1, Relaxed);
        control.admitted.fetch_add(1, Relaxed);
        self.freezer.request();
    }

    fn capture(&mut self, frozen: Frozen) -> Result<()> {
        self.follow(&Wakeup::News)?;
        let Session { probes, targets, triggers, kernel, tuner, .. } = &self.session;
        let hit = frozen.hit.as_ref().map(|hit| {
            let entry = &probes.rules.entries[usize::from(hit.rule)];
            let counts = tuner.timed_every_call(entry.trigger).then(|| kernel.counts(entry.trigger));
            capture::hit::describe(hit, entry, &triggers[entry.trigger], counts, &targets.processes)
        });
        self.worker.submit(Capture {
            frozen,
            hit,
            processes: targets.processes.clone(),
            probes: probes.attachments.offsets(),
        });
        self.captured += 1;
        Ok(())
    }

    /// Admits no more hits, and takes in those that are on their way. If there has been no snapshot, `wants_one` asks
    /// for one.
    async fn drain(&mut self, wants_one: bool) -> Result<()> {
        let control = self.session.kernel.control();
        if wants_one && control.admitted.load(Relaxed) == 0 {
            self.request_snapshot();
        }
        control.limit.store(0, Relaxed);
        self.freezer.finish();
        while let Some(frozen) = self.freezer.frozen.recv().await {
            self.capture(frozen?)?;
        }
        Ok(())
    }
}

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
