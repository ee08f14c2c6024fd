//! The PT decoder against libipt.

use anyhow::Result;
use xshell::cmd;

use crate::corpus;
use crate::workspace::Workspace;

pub fn run(workspace: &Workspace) -> Result<()> {
    let (sh, corpus) = (workspace.shell()?, corpus::ensure(workspace)?);
    Ok(cmd!(sh, "cargo bench --package ptagent-pt --bench libipt -- {corpus}").run()?)
}
