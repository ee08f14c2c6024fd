//! Recording: set up, turn each hit into a snapshot, and wind down.

mod recording;
mod reload;
mod rig;

use std::time::Duration;

use anyhow::{Result, anyhow};

use self::recording::{End, Recording};
use self::rig::Rig;
use crate::cli::RecordArgs;
use crate::exit::Status;
use crate::monitor::Monitor;
use crate::signals::{Request, Signals};
use crate::tally::Reading;
use crate::upload::Destination;
use crate::{console, progress};

/// How long each of these is waited for after SIGTERM. Kubernetes allows 30 s in all.
const LAST_EXPLANATIONS: Duration = Duration::from_secs(15);
const LAST_UPLOADS: Duration = Duration::from_secs(10);
const LAST_OUTPUT: Duration = Duration::from_secs(1);

pub async fn run(args: RecordArgs) -> Result<Status> {
    let (triggers, service) = (rig::parse_triggers(&args, &args.trigger)?, &args.service);
    let destination = service.upload.as_ref().map(|url| Destination::open(url, service.instance_credentials));
    let (destination, monitor) = (destination.transpose()?, service.listen.map(Monitor::start).transpose()?);
    let rig = Rig::open(&args, triggers, None)?;
    // Not earlier: a COMMAND inherits the signals that ptagent was started ignoring.
    let mut signals = Signals::catch()?;
    if args.config.is_some() {
        signals.catch_hangup()?;
    }
    let mut recording = Recording::start(args, rig, destination, monitor)?;
    console::never_block()?;
    progress::armed("armed", &recording.rig.session, &recording.rig.recorder, recording.args.json);
    recording.rig.session.command.iter_mut().try_for_each(|command| command.release())?;

    let end = recording.record(&mut signals).await;
    let wants_one = match &end {
        Ok(End::Signal(request)) => *request == Request::Interrupt,
        Ok(End::Finished) => recording.args.trigger.is_empty(),
        _ => false,
    };
    let terminated = matches!(end, Ok(End::Signal(Request::Terminate)));
    recording.monitor.iter().for_each(Monitor::show_end);
    recording.successor = None;
    let drained = recording.drain(wants_one).await;
    let Recording { args, rig, worker, uploader, ledger, .. } = recording;
    let Rig { mut session, recorder, .. } = rig;
    // The kernel patches itself as perf events come and go, and its code is read when a snapshot is saved.
    let recorder = args.kernel.then_some(recorder);
    let counts = session.disarm();
    let tally = ledger.total(&session, &Reading::with(&session, counts));
    let patience = |short| if terminated { short } else { Duration::MAX };
    let (output, mut failed) = worker.finish(patience(LAST_EXPLANATIONS));
    drop(recorder);
    progress::warn_of_blind_spots(&session, &tally);
    progress::summary(&tally, output, args.json);
    let command = session.close();
    let end = end.and_then(|end| drained.map(|()| end));
    if let Ok(End::TooCostly(message)) = &end {
        log::error!("{message}");
    }

    if let Some(uploader) = uploader {
        let sent = signals.allow(patience(LAST_UPLOADS), uploader.finish()).await;
        if let Err(error) = sent.unwrap_or_else(|| Err(anyhow!("uploading is not finished"))) {
            let level = if terminated { log::Level::Warn } else { log::Level::Error };
            log::log!(level, "{error:#}; the next run with this -o and --upload sends the rest");
            failed |= !terminated;
        }
    }
    signals.allow(patience(LAST_OUTPUT), console::flush()).await;
    if !terminated {
        signals.wait_for(command).await?;
    }
    console::finish()?;
    Ok(match end? {
        End::TooCostly(_) => Status::Failed,
        _ if failed => Status::Failed,
        End::Finished if output.snapshots == 0 => Status::NothingFired,
        _ => Status::Done,
    })
}
