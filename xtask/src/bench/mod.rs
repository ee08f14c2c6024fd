//! Benchmarks, a module each. Every one prints its own table.

mod decoder;

use anyhow::Result;
use clap::ValueEnum;

use crate::host;
use crate::workspace::Workspace;

#[derive(Clone, Copy, ValueEnum)]
pub enum Benchmark {
    /// The PT decoder against libipt, on recordings of real programs
    Decoder,
}

/// Runs one benchmark, or all of them.
pub fn run(workspace: &Workspace, only: Option<Benchmark>) -> Result<()> {
    host::install_packages(&workspace.shell()?)?;
    for benchmark in only.as_ref().map_or(Benchmark::value_variants(), std::slice::from_ref) {
        match benchmark {
            Benchmark::Decoder => decoder::run(workspace)?,
        }
    }
    Ok(())
}
