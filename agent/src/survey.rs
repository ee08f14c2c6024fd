//! From the command line to the processes that are running and meant, before anything is attached.

use anyhow::{Result, bail};

use crate::cli::TargetArgs;
use crate::probes::plan::Planner;
use crate::target::files::Files;
use crate::target::launch::{self, Launched};
use crate::target::process::Process;
use crate::target::select::Selection;

/// Starts a COMMAND, held, and says which processes are meant.
pub fn choose(args: &TargetArgs) -> Result<(Option<Launched>, Selection)> {
    let command = (!args.command.is_empty()).then(|| Launched::start(&args.command)).transpose()?;
    let selection = command.as_ref().map_or_else(|| args.selection(), |command| Selection::Pids(vec![command.pid()]));
    Ok((command, selection))
}

fn scan(args: &TargetArgs, selection: &Selection, files: &mut Files) -> Result<Vec<Process>> {
    let mut processes = selection.scan(files)?;
    if !args.command.is_empty() {
        processes.iter_mut().for_each(|process| launch::expect_libraries(process, files));
    }
    Ok(processes)
}

/// The processes that are meant, only to be looked at. A COMMAND never runs.
pub fn inspect(args: &TargetArgs, files: &mut Files) -> Result<(Option<Launched>, Vec<Process>)> {
    let (command, selection) = choose(args)?;
    Ok((command, scan(args, &selection, files)?))
}

/// The running processes that are meant, with every site found in them.
pub fn find_targets(
    args: &TargetArgs,
    selection: &Selection,
    files: &mut Files,
    planner: &mut Planner,
) -> Result<Vec<Process>> {
    let mut processes = scan(args, selection, files)?;
    let with_site: Vec<bool> = processes.iter().map(|process| planner.has_site(process)).collect::<Result<_>>()?;
    let is_open = matches!(selection, Selection::WithSite { .. });
    if processes.is_empty() && !args.wait {
        bail!("no such process is running; check the TARGET, share its PID namespace, or give --wait");
    }
    if !(args.wait && (is_open || processes.is_empty() || !args.command.is_empty())) {
        planner.check_found(&processes)?;
    }
    let mut with_site = with_site.into_iter();
    processes.retain(|_| with_site.next() == Some(true) || !is_open);
    selection.check_breadth(&processes)?;
    Ok(processes)
}
