use anyhow::Result;

use super::files;
use crate::cli::ReportArgs;
use crate::exit::Status;

pub fn run(args: &ReportArgs) -> Result<Status> {
    let snapshot = files::open(&args.input)?;
    let explanation = files::with_progress(|| ptagent_analysis::explain(&snapshot))?;
    files::warn(explanation.warnings());
    files::to_stdout(|out| match args.json {
        true => Ok(writeln!(out, "{}", serde_json::to_string(&explanation.report())?)?),
        false => Ok(explanation.write_text(None, out)?),
    })
}
