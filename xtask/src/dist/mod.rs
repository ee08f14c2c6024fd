use anyhow::Result;

use crate::workspace::Workspace;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Workspace, _: &Args) -> Result<()> {
    anyhow::bail!("not written yet")
}
