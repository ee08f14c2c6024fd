//! The real servers that tests talk to, and that Debian lacks.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::cache;
use crate::host::{has_program, set_up};

const PACKAGES: [&str; 5] = ["etcd", "kubernetes-client", "kubernetes-server", "prometheus", "seaweedfs"];

/// The directory that holds their programs.
pub fn ensure(sh: &Shell) -> Result<PathBuf> {
    let entry = cache::ensure("servers", PACKAGES, |entry| {
        ensure!(has_program("micromamba"), "some tests need servers from conda-forge: install micromamba");
        set_up(cmd!(sh, "micromamba create -y -q -p {entry}/prefix -c conda-forge {PACKAGES...}"))
    })?;
    Ok(entry.join("prefix/bin"))
}
