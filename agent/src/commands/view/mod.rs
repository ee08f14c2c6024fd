use anyhow::Result;

use crate::cli::ViewArgs;
use crate::exit::Status;

pub async fn run(_: &ViewArgs) -> Result<Status> {
    anyhow::bail!("not written yet")
}
