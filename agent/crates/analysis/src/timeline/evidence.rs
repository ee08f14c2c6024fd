//! Which stack speaks for each moment of a thread.
//!
//! A wait has the stack with which it began. Time on a CPU has that of the nearest sample, on a clock that runs only
//! while the thread does: samples come at a varying rate, so counting them would favour the bursts.

use std::ops::Range;

use ptagent_snapshot::{Stack, StackKind};
use rustc_hash::FxHashMap;

use crate::recording::Thread;
use crate::states::{Cause, State, Stint, length};

/// The stretch whose time on a CPU is nearer to this sample than to any other.
pub struct Cell<'a> {
    pub time: Range<u64>,
    pub sample: &'a Stack,
}

/// The stacks that speak for a run of stints.
#[derive(Default)]
pub struct Evidence<'a> {
    cells: Vec<Cell<'a>>,
    /// The stacks of waits, in time order.
    waits: FxHashMap<Cause, Vec<&'a Stack>>,
    /// Nothing speaks for the time before this.
    since: u64,
}

impl<'a> Evidence<'a> {
    pub fn gather(thread: &Thread<'a>, stints: &[&Stint], since: u64) -> Self {
        let mut evidence = Self { since, ..Self::default() };
        let mut running = Vec::new();
        let mut samples = Vec::new();
        let mut clock = 0;
        for stint in stints {
            if let Some((left, cause)) = stint.left {
                let own = thread.stacks_in(left..left.saturating_add(1), StackKind::Wait).next();
                evidence.waits.entry(cause).or_default().extend(own);
            } else if stint.state == State::Running && stint.time.end > since {
                let time = stint.time.start.max(since)..stint.time.end;
                samples.extend(
                    thread.stacks_in(time.clone(), StackKind::Sample).map(|s| (clock + (s.time - time.start), s)),
                );
                running.push((clock, time.start));
                clock += length(&time);
            }
        }
        let wall_time = |reading: u64| {
            let (clock, start) = running[running.partition_point(|&(clock, _)| clock <= reading) - 1];
            start + (reading - clock)
        };
        let mut start = since;
        for (index, &(reading, sample)) in samples.iter().enumerate() {
            let end = samples.get(index + 1).map_or(u64::MAX, |next| wall_time(reading.midpoint(next.0)));
            evidence.cells.push(Cell { time: start..end, sample });
            start = end;
        }
        evidence
    }

    /// The cell that holds a moment, or else the next.
    pub fn cell_from(&self, time: u64) -> Option<&Cell<'a>> {
        self.cells.get(self.cells.partition_point(|cell| cell.time.end <= time))
    }

    /// Some stack, if there is any: the nearest sample, or else the earliest wait.
    pub fn any_near(&self, time: u64) -> Option<&'a Stack> {
        let waits = self.waits.values().filter_map(|waits| waits.first().copied());
        self.cell_from(time).map(|cell| cell.sample).or_else(|| waits.min_by_key(|wait| wait.time))
    }

    /// The stack of a wait, and whether it is its own. If not, it is that of the nearest wait with the same cause.
    pub fn of_wait(&self, stint: &Stint) -> (Option<&'a Stack>, bool) {
        let Some((left, cause)) = stint.left.filter(|&(left, _)| left >= self.since) else { return (None, false) };
        let alike = &self.waits[&cause];
        let after = alike.partition_point(|stack| stack.time < left);
        let nearest = alike[after.saturating_sub(1)..].iter().take(2).min_by_key(|stack| stack.time.abs_diff(left));
        if nearest.is_some_and(|stack| stack.time == left) {
            return (nearest.copied(), true);
        }
        // A thread is preempted wherever it happens to be, which the samples estimate.
        let cell = self.cells.get(self.cells.partition_point(|cell| cell.time.end < left));
        (cell.filter(|_| cause == Cause::Preempted).map(|cell| cell.sample).or(nearest.copied()), false)
    }
}
