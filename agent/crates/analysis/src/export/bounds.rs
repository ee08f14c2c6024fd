//! The ends of the part of a recording that is to be exported.

use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::part;
use crate::Error;
use crate::recording::{Recording, ThreadId};
use crate::states::length;
use crate::symbols::FrameId;
use crate::text::{duration, seconds};
use crate::timeline::{Sink, Span};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Bound {
    AfterStart(u64),
    /// With no hit, it is before the end.
    BeforeHit(u64),
    /// A reading of the recording's clock.
    Clock(u64),
    /// The start or the end of the slow call.
    Hit,
    /// The first entry into a function, or the last exit from it.
    Function(String),
}

impl FromStr for Bound {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let nanoseconds = |text: &str| {
            let time = humantime::parse_duration(text).map_err(|cause| format!("{cause}; write a time such as 1.5ms"));
            time.map(|time| time.min(Duration::from_nanos(u64::MAX)).as_nanos() as u64)
        };
        let is_time = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
        match text.strip_prefix('-') {
            _ if text == "@hit" => Ok(Self::Hit),
            Some(rest) if is_time(rest) => nanoseconds(rest).map(Self::BeforeHit),
            _ if !is_time(text) => Ok(Self::Function(text.into())),
            _ if text.contains('.') && text.parse::<f64>().is_ok() => nanoseconds(&format!("{text}s")).map(Self::Clock),
            _ => nanoseconds(text).map(Self::AfterStart),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    pub from: Option<Bound>,
    pub to: Option<Bound>,
}

impl Bounds {
    pub fn is_whole(&self) -> bool {
        *self == Self::default()
    }

    /// The stretch of time that they leave.
    pub(super) fn resolve(&self, recording: &Recording) -> Result<Range<u64>, Error> {
        let mut finders = (Finder::new(recording, &self.from), Finder::new(recording, &self.to));
        if finders.0.name.or(finders.1.name).is_some() {
            part::replay_within(recording, part::ALWAYS, &mut finders)?;
        }
        let start = self.from.as_ref().map_or(Ok(0), |from| Ok::<_, Error>(time(recording, from, finders.0)?.start))?;
        let end = self.to.as_ref().map_or(Ok(u64::MAX), |to| Ok::<_, Error>(time(recording, to, finders.1)?.end))?;
        let window = &recording.manifest.window;
        let first = recording.timed().map_or(window.start, |(_, call)| call.start.min(window.start));
        if !self.is_whole() && start.max(first) >= end.min(window.end) {
            let (span, first, last) = (duration(length(window)), seconds(window.start), seconds(window.end));
            return Err(Error::NothingLeft(format!("{span}, from {first} to {last} on its clock")));
        }
        Ok(start..end)
    }
}

/// When a bound is: the start of this if it is the first, and the end if it is the second.
fn time(recording: &Recording, bound: &Bound, finder: Finder) -> Result<Range<u64>, Error> {
    let (window, hit) = (&recording.manifest.window, recording.manifest.hit.as_ref());
    let instant = match *bound {
        Bound::AfterStart(time) => window.start.saturating_add(time),
        Bound::BeforeHit(time) => hit.map_or(window.end, |hit| hit.time).saturating_sub(time),
        Bound::Clock(time) => time,
        Bound::Hit => return hit.map(|hit| hit.start.unwrap_or(hit.time)..hit.time).ok_or(Error::NoHit),
        Bound::Function(ref name) => return finder.found.ok_or_else(|| Error::NoFunction(name.clone())),
    };
    Ok(instant..instant)
}

/// Finds the stretch that holds all the spans of a function.
struct Finder<'a> {
    recording: &'a Recording<'a>,
    name: Option<&'a str>,
    matches: FxHashMap<FrameId, bool>,
    lanes: Vec<Lane>,
    found: Option<Range<u64>>,
}

#[derive(Clone, Default)]
struct Lane {
    first: Option<u64>,
    /// For each open span that is of the function, when it began.
    open: Vec<Option<u64>>,
}

impl<'a> Finder<'a> {
    fn new(recording: &'a Recording<'a>, bound: &'a Option<Bound>) -> Self {
        let name = if let Some(Bound::Function(name)) = bound { Some(&**name) } else { None };
        let lanes = vec![Lane::default(); recording.threads.len()];
        Self { recording, name, matches: FxHashMap::default(), lanes, found: None }
    }

    fn open(&mut self, thread: ThreadId, time: u64, frame: FrameId) {
        let Some(name) = self.name else { return };
        let is_match = self.matches.entry(frame).or_insert_with(|| {
            let whole = self.recording.symbols.frame(frame).to_string();
            whole.strip_suffix(name).is_some_and(|scope| scope.is_empty() || scope.ends_with("::"))
        });
        self.lanes[thread].open.push(is_match.then_some(time));
    }
}

impl Sink for Finder<'_> {
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        self.lanes[thread].first.get_or_insert(time);
        self.open(thread, time, span.frame);
    }

    fn leave(&mut self, thread: ThreadId, time: u64) {
        if let Some(start) = self.lanes[thread].open.pop().flatten() {
            let found = self.found.get_or_insert(start..time);
            *found = found.start.min(start)..found.end.max(time);
        }
    }

    fn enclose(&mut self, thread: ThreadId, frame: FrameId) {
        self.open(thread, self.lanes[thread].first.unwrap_or(0), frame);
    }
}
