//! `cargo xtask`: builds, tests and measures ptagent, and installs what those jobs need.

mod cache;
mod corpus;
mod ebpf;
mod host;
mod vm;
mod workspace;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::workspace::Workspace;

/// Builds, tests and measures ptagent. What a task installs is kept in $XDG_CACHE_HOME/ptagent.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the eBPF programs into agent/ptagent.bpf.o
    BuildEbpf {
        /// Write nothing, and fail if the checked-in object differs
        #[arg(long)]
        check: bool,
    },
    /// Run a command as root in a virtual machine that has Intel PT
    Vm(vm::Args),
    /// Record real programs with Intel PT, and print the directory of the recordings
    Corpus,
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> Result<ExitCode> {
    let workspace = &Workspace::locate()?;
    match task {
        Task::BuildEbpf { check: false } => ebpf::update(workspace)?,
        Task::BuildEbpf { check: true } => ebpf::check(workspace)?,
        Task::Vm(args) => return vm::run(workspace, args).map(ExitCode::from),
        Task::Corpus => println!("{}", corpus::ensure(workspace)?.display()),
    }
    Ok(ExitCode::SUCCESS)
}
