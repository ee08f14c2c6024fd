//! The terminal: results on standard output, and messages and the status line on standard error.

mod outlet;

use std::io::{self, IsTerminal};
use std::sync::{Mutex, MutexGuard};

use log::{Level, LevelFilter, Metadata, Record};

use self::outlet::Outlet;

const ERASE_LINE: &str = "\r\x1b[K";

struct Console {
    /// How many lines of status are on the screen, below everything else.
    status_lines: usize,
}

static CONSOLE: Mutex<Console> = Mutex::new(Console { status_lines: 0 });
static RESULTS: Outlet = Outlet::new(|| Box::new(io::stdout()));
static MESSAGES: Outlet = Outlet::new(|| Box::new(io::stderr()));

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
    MESSAGES.write(text.as_bytes());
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
    let _console = clear();
    RESULTS.write(lines.as_ref());
}

/// From now on a reader that stops reading holds nothing up.
pub fn never_block() -> io::Result<()> {
    RESULTS.detach("stdout").and(MESSAGES.detach("stderr"))
}

/// Waits until all has been written.
pub async fn flush() {
    while !(RESULTS.is_idle() && MESSAGES.is_idle()) {
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}

/// How many results could not be written.
pub fn dropped() -> u64 {
    RESULTS.dropped()
}

pub fn print_json(value: &serde_json::Value) {
    print(format!("{value}\n"));
}

/// Fails if some result could not be written.
pub fn finish() -> anyhow::Result<()> {
    let _console = clear();
    match RESULTS.failure() {
        Some(cause) => anyhow::bail!("cannot write to standard output: {cause}; keep its reader open, and reading"),
        None => Ok(()),
    }
}

pub fn shows_status() -> bool {
    io::stderr().is_terminal()
}

/// Shows text that the next status replaces, if standard error is a terminal.
pub fn status(text: &str) {
    if shows_status() {
        let mut console = clear();
        console.status_lines = text.lines().count();
        if !text.is_empty() {
            // Wrapping is off meanwhile, so that each line takes one row.
            say(&format!("\x1b[?7l{}\x1b[?7h", text.trim_end()));
        }
    }
}
