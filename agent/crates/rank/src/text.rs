//! Adds up a text trace as it streams past.

use std::io::Read;

use memchr::memmem::Finder;
use rustc_hash::FxHashMap;

use crate::line::{self, Event};
use crate::{Error, Keys, MAX_KEY_BYTES, MAX_KEYS, Ranking, Timer, lines};

/// An error shows this much of a line.
const EXCERPT_BYTES: usize = 200;

/// Reads lines of `function-trace entered|exited FILE:LINE:COL at NANOSECONDS`, and skips all others. `input` needs no
/// buffer.
pub fn read(input: impl Read, keys: &Keys) -> Result<Ranking, Error> {
    let mut tally = Tally::default();
    let (mut is_trace, mut is_binary) = (false, false);
    let mark = Finder::new("function-trace e");
    lines::for_each(input, |number, text| {
        let Some(event) = line::parse(text).map_err(|problem| malformed(number, problem, text))? else {
            is_binary |= !is_trace && text.contains(&0);
            if mark.find(text).is_some() {
                tally.hidden.add(number);
            }
            return Ok(());
        };
        is_trace = true;
        keys.of(event.location).map_or(Ok(()), |key| tally.add(number, key, &event))
    })?;
    if !is_trace && is_binary {
        return Err(Error::NotText);
    }
    let mut ranking = tally.finish();
    if !is_trace && ranking.warnings.is_empty() {
        ranking.warnings.push("no line begins with `function-trace`; nix writes those to its standard error".into());
    }
    Ok(ranking)
}

#[cold]
fn malformed(line: u64, problem: &'static str, text: &[u8]) -> Error {
    Error::Malformed { line, problem, excerpt: String::from_utf8_lossy(&text[..text.len().min(EXCERPT_BYTES)]).into() }
}

#[derive(Default)]
struct Tally {
    timers: FxHashMap<Box<[u8]>, Timer>,
    key_bytes: usize,
    /// Exits that could not be counted.
    strays: Oddities,
    /// Trace lines with something before them.
    hidden: Oddities,
}

/// The number of the first line of some kind, and how many there were.
#[derive(Default)]
struct Oddities(Option<(u64, u64)>);

impl Oddities {
    fn add(&mut self, line: u64) {
        self.0.get_or_insert((line, 0)).1 += 1;
    }

    fn warning(&self, what: &str) -> Option<String> {
        self.0.map(|(first, count)| format!("{what}: {count}, the first on line {first}"))
    }
}

impl Tally {
    #[inline]
    fn add(&mut self, line: u64, key: &[u8], event: &Event) -> Result<(), Error> {
        let timer = match self.timers.get_mut(key) {
            Some(timer) => timer,
            None => self.insert(line, key)?,
        };
        if event.entered {
            timer.enter(event.time);
        } else if !timer.exit(event.time) {
            self.strays.add(line);
        }
        Ok(())
    }

    #[cold]
    fn insert(&mut self, line: u64, key: &[u8]) -> Result<&mut Timer, Error> {
        self.key_bytes += key.len();
        if self.timers.len() == MAX_KEYS || self.key_bytes > MAX_KEY_BYTES {
            return Err(Error::ManyKeys { line });
        }
        Ok(self.timers.entry(key.into()).or_default())
    }

    fn finish(self) -> Ranking {
        let strays = self.strays.warning("exits with no entry at an earlier time are not counted");
        let hidden =
            self.hidden.warning("trace lines behind other text, such as a time stamp or a colour code, are skipped");
        let running = self.timers.values().filter(|timer| timer.is_running()).count();
        let running = (running > 0)
            .then(|| format!("the trace ends within a call, which is not counted, of {running} of its locations"));
        Ranking {
            totals: self.timers.into_iter().map(|(key, timer)| (key, timer.total())).collect(),
            warnings: [hidden, strays, running].into_iter().flatten().collect(),
        }
    }
}
