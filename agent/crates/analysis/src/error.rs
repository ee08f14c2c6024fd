use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Snapshot(#[from] ptagent_snapshot::Error),
    /// The only error that is not the input's fault.
    #[error("cannot write the output: {0}")]
    Write(#[from] io::Error),
}
