//! Threads for work that can wait.

use std::thread::JoinHandle;

const NICENESS: i32 = 10;

/// Starts a thread, which yields to the targets and to the recording, as do any that it starts.
pub fn in_background(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).spawn(|| {
        // On Linux this is the priority of the calling thread alone. Lowering it is always allowed.
        let _ = rustix::process::nice(NICENESS);
        work();
    })
}
