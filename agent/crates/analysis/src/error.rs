use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Snapshot(#[from] ptagent_snapshot::Error),
    #[error("this recording has no Intel PT trace; record with `--recorder pt`, or use `ptagent report`")]
    NoTrace,
    #[error("the input holds no Intel PT packets; give a snapshot, a perf.data file or a raw trace with a PSB in it")]
    NotATrace,
    #[error("{path:?} {problem}")]
    Perf { path: PathBuf, problem: &'static str },
    #[error("the recording holds no activity to draw; record while the target is running")]
    Empty,
    /// The only error that is not the input's fault.
    #[error("cannot write the output: {0}")]
    Write(#[from] io::Error),
}
