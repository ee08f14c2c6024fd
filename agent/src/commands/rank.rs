use anyhow::Result;

use crate::cli::RankArgs;
use crate::exit::Status;

pub fn run(_: &RankArgs) -> Result<Status> {
    anyhow::bail!("not written yet")
}
