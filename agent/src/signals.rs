//! The signals that steer a run.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Request {
    /// SIGINT.
    Interrupt,
    /// SIGTERM.
    Terminate,
    /// SIGUSR1.
    Snapshot,
}

pub struct Signals([Signal; 3]);

impl Signals {
    /// From here on these signals no longer end the process.
    pub fn catch() -> io::Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::user_defined1())?,
        ]))
    }

    pub async fn next(&mut self) -> Request {
        let [interrupt, terminate, snapshot] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Request::Interrupt,
            _ = terminate.recv() => Request::Terminate,
            _ = snapshot.recv() => Request::Snapshot,
        }
    }

    /// Waits for a COMMAND to end, unless ptagent is told to stop first.
    pub async fn wait_for(&mut self, command: Option<crate::target::launch::Launched>) -> io::Result<()> {
        let Some(mut command) = command else { return Ok(()) };
        let mut children = signal(SignalKind::child())?;
        while !command.has_ended() {
            tokio::select! {
                _ = children.recv() => {}
                request = self.next() => if request != Request::Snapshot { break },
            }
        }
        Ok(())
    }
}
