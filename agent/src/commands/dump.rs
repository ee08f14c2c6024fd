use anyhow::Result;
use ptagent_analysis::Dump;

use super::files;
use crate::cli::DumpArgs;
use crate::exit::Status;

pub fn run(args: &DumpArgs) -> Result<Status> {
    let what = match args {
        DumpArgs { packets: true, .. } => Dump::Packets,
        DumpArgs { insn: true, .. } => Dump::Insn,
        DumpArgs { json: true, .. } => Dump::CallsJson,
        _ => Dump::Calls,
    };
    let snapshot = files::open(&args.input)?;
    files::to_stdout(|out| {
        files::warn(&ptagent_analysis::dump(&snapshot, what, out)?);
        Ok(())
    })
}
