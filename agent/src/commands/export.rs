use std::io::{Cursor, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use ptagent_analysis::Format;
use ptagent_snapshot::Snapshot;

use super::files;
use crate::cli::{ExportArgs, ExportFormat};
use crate::exit::{BadInput, Status};
use crate::store;

pub fn run(args: &ExportArgs) -> Result<Status> {
    let mut snapshot = files::open(&args.input)?;
    let mut write = |out: &mut dyn Write| write(&mut snapshot, args.format, out);
    let Some(path) = args.output.as_deref().filter(|&path| path != "-") else {
        if std::io::stdout().is_terminal() {
            bail!(BadInput("the export is not for a terminal; name a file with -o".into()));
        }
        return files::to_stdout(write);
    };
    let real_path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    if args.input.input.canonicalize().is_ok_and(|input| input == real_path) {
        bail!(BadInput(format!("{path:?} is the input; name another file with -o")));
    }
    let unwritable = || format!("cannot write {path:?}; choose another file with -o");
    if real_path.metadata().is_ok_and(|existing| !existing.is_file()) {
        write(&mut std::fs::File::options().write(true).open(path).with_context(unwritable)?)?;
    } else {
        // What is there stays until its replacement is complete.
        let directory = real_path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."));
        let mut draft = store::draft(directory).with_context(unwritable)?;
        write(draft.as_file_mut())?;
        draft.persist(real_path).with_context(unwritable)?;
    }
    Ok(Status::Done)
}

fn write(snapshot: &mut Snapshot, format: ExportFormat, out: &mut dyn Write) -> Result<()> {
    let format = match format {
        ExportFormat::Perfetto => Format::Perfetto,
        ExportFormat::Chrome => Format::Chrome,
        ExportFormat::Folded => Format::Folded,
        ExportFormat::Flamegraph => Format::Flamegraph,
        ExportFormat::Pprof => Format::Pprof,
        ExportFormat::Calltracer => Format::Calltracer,
        ExportFormat::Perf => Format::Perf,
        ExportFormat::RawPt => Format::RawPt,
        ExportFormat::Bundle => {
            snapshot.bundle().map_err(BadInput::from)?;
            let mut bundle = Cursor::new(Vec::new());
            snapshot.write(&mut bundle)?;
            return Ok(out.write_all(bundle.get_ref())?);
        }
    };
    files::warn(&files::with_progress(|| ptagent_analysis::export(snapshot, format, out))?);
    Ok(())
}
