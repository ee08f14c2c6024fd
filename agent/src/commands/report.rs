//! Explains one recording, or groups a directory of snapshots by cause.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ptagent_analysis::{Explanation, Groups, InputOptions};
use serde::Serialize;

use super::files;
use crate::cli::ReportArgs;
use crate::exit::{BadInput, Status};
use crate::parallel;

pub fn run(args: &ReportArgs) -> Result<Status> {
    let input = &args.input.input;
    // `perf record --kcore` makes a directory too.
    if input.is_dir() && !input.join("data").is_file() {
        let groups = group(input)?;
        return print(args.json, groups.report(), |out| groups.write_text(out));
    }
    let snapshot = files::open(&args.input)?;
    let explanation = files::with_progress(|| ptagent_analysis::explain(&snapshot))?;
    files::warn(explanation.warnings());
    print(args.json, explanation.report(), |out| explanation.write_text(None, out))
}

fn print(json: bool, object: impl Serialize, text: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Status> {
    files::to_stdout(|out| Ok(if json { writeln!(out, "{}", serde_json::to_string(&object)?) } else { text(out) }?))
}

/// A snapshot that does not open is named, and the rest are grouped without it.
fn group(directory: &Path) -> Result<Groups> {
    let list = || directory.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
    let mut paths =
        list().context(BadInput(format!("cannot list {directory:?}; snapshots are for their owner only")))?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "ptsnap"));
    paths.sort();
    let explain = |path: &PathBuf| -> Result<Explanation> {
        Ok(ptagent_analysis::explain(&ptagent_analysis::open(path, &InputOptions::default())?)?)
    };
    let (mut groups, mut warnings) = (Groups::default(), Vec::new());
    parallel::in_order(&paths, explain, |path, explained| match explained {
        Ok(explanation) => {
            groups.add(&path.to_string_lossy(), &explanation);
            warnings.extend_from_slice(explanation.warnings());
        }
        Err(error) => log::warn!("left out: {error:#}"),
    });
    warnings.sort();
    warnings.dedup();
    files::warn(&warnings);
    if groups.snapshots() == 0 {
        bail!(BadInput(format!("{directory:?} holds no snapshot that opens; give the directory that -o named")));
    }
    Ok(groups)
}
