use anyhow::Result;

use crate::cli::GenerateArgs;
use crate::exit::Status;

pub fn run(_: &GenerateArgs) -> Result<Status> {
    anyhow::bail!("not written yet")
}
