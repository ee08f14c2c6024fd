//! Adds up a text trace as it streams past.

use std::io::Read;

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
    lines::for_each(input, |number, text| {
        let Some(event) = line::parse(text).map_err(|problem| malformed(number, problem, text))? else {
            is_binary |= !is_trace && text.contains(&0);
            return Ok(());
        };
        is_trace = true;
        keys.of(event.location).map_or(Ok(()), |key| tally.add(number, key, &event))
    })?;
    match (is_trace, is_binary) {
        (true, _) => Ok(tally.finish()),
        (false, true) => Err(Error::NotText),
        (false, false) => {
            let warning = "no line begins with `function-trace`; nix writes those to its standard error";
            Ok(Ranking { totals: Vec::new(), warnings: vec![warning.into()] })
        }
    }
}

#[cold]
fn malformed(line: u64, problem: &'static str, text: &[u8]) -> Error {
    Error::Malformed { line, problem, excerpt: String::from_utf8_lossy(&text[..text.len().min(EXCERPT_BYTES)]).into() }
}

#[derive(Default)]
struct Tally {
    timers: FxHashMap<Box<[u8]>, Timer>,
    key_bytes: usize,
    /// The line of the first exit that could not be counted, and how many there were.
    strays: Option<(u64, u64)>,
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
            self.strays.get_or_insert((line, 0)).1 += 1;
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
        let strays = self.strays.map(|(first, count)| {
            format!("exits with no entry at an earlier time are not counted: {count}, the first on line {first}")
        });
        let running = self.timers.values().filter(|timer| timer.is_running()).count();
        let running = (running > 0)
            .then(|| format!("the trace ends within a call, which is not counted, of {running} of its locations"));
        Ranking {
            totals: self.timers.into_iter().map(|(key, timer)| (key, timer.total())).collect(),
            warnings: strays.into_iter().chain(running).collect(),
        }
    }
}
