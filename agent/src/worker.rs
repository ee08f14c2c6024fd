//! Saves snapshots and explains them, on two threads of their own, so that neither delays a freeze and no explanation
//! delays a save.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use ptagent_analysis::{Format, InputOptions, printable};
use ptagent_snapshot::Snapshot;
use serde_json::{Value, json};

use crate::bpf::Kernel;
use crate::capture::Capture;
use crate::console;
use crate::store::{self, Saved, Store};
use crate::target::files::Contents;

/// Snapshots that may be waiting for their explanation. Beyond this, saving waits, and then hits are suppressed.
const MAX_UNEXPLAINED: usize = 64;
const ANALYSIS_NICENESS: i32 = 10;

struct Job {
    saved: Saved,
    latency: u64,
    /// From the hit until the agent had stopped the recording.
    freeze: Option<u64>,
}

#[derive(Default)]
pub struct Outcome {
    pub snapshots: u64,
    /// Something could not be saved or explained.
    pub failed: bool,
}

pub struct Worker {
    /// The kernel bounds how many can be waiting.
    captures: Sender<Capture>,
    saver: JoinHandle<Outcome>,
    analyst: JoinHandle<bool>,
}

impl Worker {
    pub fn start(store: Store, kernel: Arc<Kernel>, json: bool, keep_worst: Option<usize>) -> Result<Self> {
        let ((captures, to_save), (jobs, to_explain)) = (channel(), sync_channel(MAX_UNEXPLAINED));
        let (thread, shared) = (|name: &str| std::thread::Builder::new().name(name.into()), kernel.clone());
        let saver = thread("saver").spawn(move || save_all(store, &shared, to_save, &jobs))?;
        let analyst = thread("analyst").spawn(move || explain_all(&kernel, to_explain, json, keep_worst))?;
        Ok(Self { captures, saver, analyst })
    }

    pub fn submit(&self, capture: Capture) {
        // If the thread has died, `finish` says so.
        let _ = self.captures.send(capture);
    }

    /// Waits until everything submitted has been saved and explained.
    pub fn finish(self) -> Outcome {
        drop(self.captures);
        let saved = self.saver.join().unwrap_or(Outcome { snapshots: 0, failed: true });
        Outcome { failed: !self.analyst.join().unwrap_or(false) || saved.failed, ..saved }
    }
}

fn save_all(mut store: Store, kernel: &Kernel, captures: Receiver<Capture>, jobs: &SyncSender<Job>) -> Outcome {
    let (vdso, mut outcome) = (Contents::vdso(), Outcome::default());
    for capture in captures {
        let hit = capture.frozen.hit;
        let freeze = hit.map(|hit| capture.frozen.time - hit.time);
        let latency = capture.hit.as_ref().and_then(|hit| Some(hit.time - hit.start?)).unwrap_or(0);
        match capture.into_snapshot(&store.directory, vdso.as_ref()).and_then(|snapshot| store.save(&snapshot)) {
            Ok(saved) => {
                outcome.snapshots += 1;
                let _ = jobs.send(Job { saved, latency, freeze });
            }
            Err(error) => {
                log::error!(
                    "a snapshot is lost: cannot write to {:?}: {error}; make room, or use another -o",
                    store.directory
                );
                kernel.control().lost.fetch_add(hit.is_some().into(), Relaxed);
                outcome.failed = true;
            }
        }
        kernel.control().pending.fetch_sub(1, Relaxed);
    }
    outcome
}

/// Returns whether all went well.
fn explain_all(kernel: &Kernel, jobs: Receiver<Job>, json: bool, keep_worst: Option<usize>) -> bool {
    // On Linux this is the priority of the calling thread alone. Lowering it is always allowed.
    let _ = rustix::process::nice(ANALYSIS_NICENESS);
    let (mut kept, mut fine) = (Vec::new(), true);
    let mut check = |result: Result<()>| fine &= result.map_err(|error| log::error!("{error:#}")).is_ok();
    for job in jobs {
        let mut event = json!({"event": "snapshot", "path": job.saved.path.to_string_lossy()});
        let explained = explain(&job, json.then_some(&mut event));
        check(explained.with_context(|| format!("{:?} is saved, but cannot be explained", job.saved.path)));
        if json {
            console::print_json(&event);
        }
        if let Some(limit) = keep_worst.filter(|_| job.freeze.is_some()) {
            kept.insert(kept.partition_point(|other: &Job| other.latency >= job.latency), job);
            for Job { saved, .. } in kept.drain(limit.min(kept.len())..) {
                log::info!("deleting {:?}: it is no longer among the {limit} slowest", saved.path);
                check(saved.delete());
            }
            kernel.control().floor.store(kept.get(limit - 1).map_or(0, |fastest| fastest.latency + 1), Relaxed);
        }
    }
    fine
}

/// Works from the saved file, as `ptagent report` does. The findings go into `event` if there is one.
fn explain(job: &Job, event: Option<&mut Value>) -> Result<()> {
    let path = &job.saved.path;
    let snapshot = ptagent_analysis::open(path, &InputOptions::default())?;
    let explanation = ptagent_analysis::explain(&snapshot)?;
    explanation.warnings().iter().for_each(|warning| log::warn!("{warning}"));
    let trace = path.with_extension(store::TRACE);
    if let Some(Value::Object(fields)) = event {
        fields.extend(serde_json::to_value(explanation.summary())?.as_object().cloned().unwrap_or_default());
        let frozen_by = snapshot.manifest.pt.as_ref().map(|pt| if pt.frozen_in_kernel { "kernel" } else { "ioctl" });
        fields.extend(frozen_by.map(|by| ("frozen_by".into(), json!(by))));
        fields.insert("freeze_ns".into(), json!(job.freeze));
        write_trace(&snapshot, &trace)?;
        fields.insert("trace".into(), json!(trace.to_string_lossy()));
    } else {
        let mut text = Vec::new();
        explanation.write_text(Some(job.saved.number), &mut text)?;
        console::print(text);
        write_trace(&snapshot, &trace)?;
        let names = format!("{} and {}", path.display(), trace.file_name().unwrap_or_default().display());
        console::print(format!("   saved {}\n", printable(&names)));
    }
    Ok(())
}

fn write_trace(snapshot: &Snapshot, path: &std::path::Path) -> Result<()> {
    let mut file = store::draft(path.parent().unwrap_or(path))?;
    ptagent_analysis::export(snapshot, Format::Perfetto, file.as_file_mut())?;
    file.persist_noclobber(path)?;
    Ok(())
}
