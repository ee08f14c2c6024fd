//! The calls that `--calls` timed divide a thread's stints, so that each piece lies in one nest of them.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::PROBE_NS;
use crate::recording::{Recording, ThreadId};
use crate::states::Stint;
use crate::symbols::FrameId;

/// Calls nested more deeply are left to the samples.
const MAX_DEPTH: usize = 64;

/// A timed call, within the calls around it.
pub struct Nest {
    pub start: u64,
    /// Outermost first.
    pub functions: Vec<FrameId>,
    /// Nests with the same functions have the same kind. They are numbered from zero.
    pub kind: usize,
    pub parent: usize,
}

/// Nest 0 is outside every call. Each nest comes after its parent.
pub struct Division {
    pub nests: Vec<Nest>,
    pub kinds: usize,
    /// In order, each with its nest.
    pub stints: Vec<(Stint, usize)>,
}

/// Only calls that lie wholly within `time` count.
pub fn divide(recording: &Recording, thread: ThreadId, time: Range<u64>) -> Division {
    let (calls, states) = (&recording.threads[thread].calls, &recording.threads[thread].states);
    let outside = Nest { start: time.start, functions: Vec::new(), kind: 0, parent: 0 };
    let (mut nests, mut kinds, mut stints) = (vec![outside], FxHashMap::default(), Vec::new());
    let (mut open, mut now) = (vec![(0, time.end)], time.start);
    let mut advance = |nest: usize, to: u64| {
        stints.extend(states.within(now..to).map(|stint| (stint, nest)));
        now = to;
    };
    let calls = calls[calls.partition_point(|call| call.start < time.start)..].iter();
    for call in calls.take_while(|call| call.start < time.end).filter(|call| call.start < call.end) {
        while let Some((nest, end)) = open.pop_if(|&mut (_, end)| end <= call.start) {
            advance(nest, end);
        }
        let frame = recording.function(thread, call.address, call.start).frame;
        let is_trigger = recording.timed_on(thread).is_some_and(|(trigger, slow)| {
            trigger.frame == frame
                && slow.start.abs_diff(call.start) < PROBE_NS
                && slow.end.abs_diff(call.end) < PROBE_NS
        });
        // Calls on two stacks, of coroutines say, can overlap without nesting.
        let Some(&(parent, _)) = open.last().filter(|&&(_, end)| call.end <= end) else { continue };
        if !is_trigger && open.len() <= MAX_DEPTH {
            advance(parent, call.start);
            let next = kinds.len() + 1;
            let kind = *kinds.entry((nests[parent].kind, frame)).or_insert(next);
            let functions = [&nests[parent].functions[..], &[frame]].concat();
            open.push((nests.len(), call.end));
            nests.push(Nest { start: call.start, functions, kind, parent });
        }
    }
    open.into_iter().rev().for_each(|(nest, end)| advance(nest, end));
    Division { nests, kinds: kinds.len() + 1, stints }
}
