//! How the slow call differs from the others, as far as the software recorder shows them.

use ptagent_snapshot::{Stack, StackKind};
use rustc_hash::{FxHashMap, FxHashSet};

use super::baseline::{Contrast, REMARKABLE};
use crate::recording::Recording;
use crate::symbols::{Frame, FrameId};
use crate::timeline::sampled;
use crate::tree::{NodeId, Tree};

/// A sample this close to one of a burst is of a call that was overdue too.
const BURST_REACH: u64 = 7_000_000;
/// Absence means something only where the slow call's share would have given this many samples.
const FEWEST_EXPECTED: f64 = 5.0;

pub fn contrasts(recording: &Recording, tree: &Tree) -> FxHashMap<NodeId, Contrast> {
    let mut contrasts = FxHashMap::default();
    let Some(call) = tree.trigger else { return contrasts };
    let ((samples, seen), timed) = (other_samples(recording), other_calls(recording));
    let mut pending = tree.nodes[call].children.clone();
    while let Some(id) = pending.pop() {
        let node = &tree.nodes[id];
        let is_function =
            |&frame: &FrameId| matches!(recording.symbols.frame(frame), Frame::Function { inlined: false, .. });
        let contrast = node.frame.filter(is_function).and_then(|frame| {
            if let Some(&(calls, time)) = timed.get(&frame).filter(|_| node.calls > 0) {
                let mean = time / calls;
                return (node.total / node.calls / REMARKABLE > mean).then_some(Contrast::Quicker { calls, mean });
            }
            let seen = seen.get(&frame).copied().unwrap_or(0);
            let expected = samples as f64 * node.samples as f64 / tree.nodes[call].samples.max(1) as f64;
            let is_rarer = expected >= FEWEST_EXPECTED && ((seen * REMARKABLE) as f64) < expected;
            is_rarer.then_some(Contrast::Rarer { seen, samples })
        });
        contrasts.extend(contrast.map(|contrast| (id, contrast)));
        if !matches!(contrast, Some(Contrast::Rarer { seen: 0, .. })) {
            pending.extend(&node.children);
        }
    }
    contrasts
}

/// How many samples fell in the function's calls that were not overdue, and how many of those in each callee.
fn other_samples(recording: &Recording) -> (u64, FxHashMap<FrameId, u64>) {
    let (mut samples, mut seen) = (0, FxHashMap::default());
    let Some((trigger, call)) = recording.timed() else { return (samples, seen) };
    for (id, thread) in recording.threads.iter().enumerate() {
        let is_usual = |sample: &&Stack| {
            let near = sample.time.saturating_sub(BURST_REACH)..sample.time.saturating_add(BURST_REACH);
            let is_slow = id == trigger.thread && call.contains(&sample.time);
            !is_slow && !thread.stacks_in(near, StackKind::Sample).any(|other| other.burst)
        };
        for sample in thread.stacks_in(0..u64::MAX, StackKind::Sample).filter(is_usual) {
            let frames = sampled::functions(recording, id, sample);
            if let Some(depth) = frames.iter().position(|&frame| frame == trigger.frame) {
                samples += 1;
                FxHashSet::from_iter(&frames[depth..]).into_iter().for_each(|&it| *seen.entry(it).or_default() += 1);
            }
        }
    }
    (samples, seen)
}

/// For each function that `--calls` timed: its calls outside the slow one, and their time.
fn other_calls(recording: &Recording) -> FxHashMap<FrameId, (u64, u64)> {
    let mut timed = FxHashMap::<_, (u64, u64)>::default();
    for (id, thread) in recording.threads.iter().enumerate() {
        let slow = recording.timed_on(id).map_or(0..0, |(_, call)| call);
        for call in thread.calls.iter().filter(|call| call.end < slow.start || call.start > slow.end) {
            let (calls, time) = timed.entry(recording.function(id, call.address, call.start).frame).or_default();
            (*calls, *time) = (*calls + 1, time.saturating_add(call.end.saturating_sub(call.start)));
        }
    }
    timed
}
