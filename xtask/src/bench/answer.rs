use std::path::Path;

use anyhow::Result;

use crate::workspace::Workspace;

pub fn run(_: &Workspace, _: &Path) -> Result<()> {
    anyhow::bail!("not written yet")
}
