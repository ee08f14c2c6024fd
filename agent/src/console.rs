//! The terminal: results on standard output, and messages and the status line on standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard};

use log::{Level, LevelFilter, Metadata, Record};

const ERASE_LINE: &str = "\r\x1b[K";

struct Console {
    /// How many lines of status are on the screen, below everything else.
    status_lines: usize,
    /// The first failure to write a result.
    failure: Option<io::Error>,
}

static CONSOLE: Mutex<Console> = Mutex::new(Console { status_lines: 0, failure: None });

/// Takes the console, with no status on it.
fn clear() -> MutexGuard<'static, Console> {
    let mut console = CONSOLE.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    if let Some(above) = std::mem::take(&mut console.status_lines).checked_sub(1) {
        say(&format!("{}{ERASE_LINE}", format!("{ERASE_LINE}\x1b[A").repeat(above)));
    }
    console
}

fn say(text: &str) {
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(text.as_bytes());
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("ptagent")
    }

    fn log(&self, record: &Record) {
        let label = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        if self.enabled(record.metadata()) {
            let _console = clear();
            say(&format!("ptagent: {label}{}\n", record.args().to_string().trim_end()));
        }
    }

    fn flush(&self) {}
}

pub fn init(verbose: bool) {
    log::set_logger(&Logger).expect("it is set only here");
    log::set_max_level(if verbose { LevelFilter::Debug } else { LevelFilter::Info });
}

/// Writes whole lines to standard output at once, since a COMMAND may share it. A recording goes on if that fails.
pub fn print(lines: impl AsRef<[u8]>) {
    let (mut console, mut out) = (clear(), io::stdout().lock());
    if let Err(error) = out.write_all(lines.as_ref()).and_then(|()| out.flush()) {
        console.failure.get_or_insert(error);
    }
}

pub fn print_json(value: &serde_json::Value) {
    print(format!("{value}\n"));
}

/// Fails if some result could not be written.
pub fn finish() -> anyhow::Result<()> {
    match clear().failure.take() {
        Some(error) => anyhow::bail!("cannot write to standard output: {error}; keep its reader open"),
        None => Ok(()),
    }
}

/// Shows text that the next status replaces, if standard error is a terminal.
pub fn status(text: &str) {
    if io::stderr().is_terminal() {
        let mut console = clear();
        console.status_lines = text.lines().count();
        if !text.is_empty() {
            // Wrapping is off meanwhile, so that each line takes one row.
            say(&format!("\x1b[?7l{}\x1b[?7h", text.trim_end()));
        }
    }
}
