//! Follows a goroutine's call from thread to thread, and through the time that it spends on none.
//!
//! Nothing records Go's own switches, so this is an estimate. A thread's time is the goroutine's if the stack that speaks
//! for it is. The rest goes by the nearest look that the watchdog took at the goroutine.

use std::ops::Range;

use ptagent_snapshot::{Stack, StackKind};

use super::evidence::Evidence;
use super::sampled::{self, Painter};
use super::{Basis, Sink, Span};
use crate::recording::{Recording, Trigger};
use crate::states::{State, length, overlap};
use crate::symbols::{Activity, Frame};

/// A stretch in which the goroutine was on a thread.
struct Piece<'a> {
    time: Range<u64>,
    stack: &'a Stack,
    leaf: Option<Activity>,
}

fn stacks<'a>(recording: &Recording<'a>, call: Range<u64>) -> impl Iterator<Item = &'a Stack> {
    recording.snapshot.records.stacks.iter().filter(move |stack| stack.of_goroutine && call.contains(&stack.time))
}

fn is_look(stack: &&Stack) -> bool {
    matches!(stack.kind(), StackKind::Parked | StackKind::Scheduled)
}

/// Whether the call is a goroutine's, and one that did not stay on its thread. With no look at it, a sign of that is that
/// the thread waited outside it.
pub fn roams(recording: &Recording) -> bool {
    let Some((trigger, call)) = recording.timed() else { return false };
    let own = || stacks(recording, call.start..call.end.saturating_add(1));
    let waits = || recording.threads[trigger.thread].stacks_in(call.clone(), StackKind::Wait);
    let has_strayed = || !own().any(|stack| is_look(&stack)) && waits().any(|wait| !wait.of_goroutine);
    own().any(|stack| stack.kind() == StackKind::Parked)
        || own().next().is_some() && (trigger.hit.start_tid.is_some() || has_strayed())
}

fn pieces<'a>(recording: &Recording<'a>, call: &Range<u64>) -> Vec<Piece<'a>> {
    let mut pieces = Vec::new();
    for (id, thread) in recording.threads.iter().enumerate() {
        let stints = Vec::from_iter(thread.states.within(call.clone()));
        let evidence = Evidence::gather(thread, &Vec::from_iter(&stints), recording.manifest.stacks_since);
        for stint in &stints {
            if stint.state != State::Running {
                let leaf = Some(Activity::OffCpu(stint.state));
                pieces.extend(evidence.of_wait(stint).0.map(|stack| Piece { time: stint.time.clone(), stack, leaf }));
                continue;
            }
            let cells =
                std::iter::successors(evidence.cell_from(stint.time.start), |it| evidence.cell_from(it.time.end));
            pieces.extend(cells.take_while(|cell| cell.time.start < stint.time.end).map(|cell| {
                let leaf = cell.sample.in_kernel.then(|| recording.kernel_work(id, cell.sample));
                Piece { time: overlap(&cell.time, &stint.time), stack: cell.sample, leaf }
            }));
        }
    }
    pieces.retain(|piece| piece.stack.of_goroutine);
    pieces.sort_by_key(|piece| piece.time.start);
    pieces
}

/// Replays only the call, as if it had all been on the thread where it fired.
pub fn replay(recording: &Recording, trigger: &Trigger, call: Range<u64>, sink: &mut impl Sink) {
    let looks = Vec::from_iter(stacks(recording, call.clone()).filter(is_look));
    let unparked = if looks.is_empty() { Activity::Unrecorded } else { Activity::Unsampled };
    let (mut painter, mut counted) = (Painter::new(recording, trigger.thread, sink), rustc_hash::FxHashSet::default());
    let mut paint = |time: Range<u64>, stack: Option<&Stack>, leaf: Option<Activity>| {
        let mut spans =
            stack.map(|stack| sampled::spans(recording, trigger.thread, stack, 0, true)).unwrap_or_default();
        spans.drain(..spans.iter().position(|span| span.frame == trigger.frame).map_or(0, |at| at + 1));
        spans.insert(0, Span::new(trigger.frame, Basis::Trigger));
        spans.extend(leaf.map(|leaf| Span::new(recording.symbols.activity(leaf), Basis::Sampled)));
        let is_new =
            stack.is_some_and(|stack| stack.kind() == StackKind::Sample && counted.insert((stack.time, stack.tid)));
        painter.advance(time.clone(), &spans);
        painter.estimate(length(&time), is_new.into());
    };
    let mut now = call.start;
    for piece in pieces(recording, &call).into_iter().map(Some).chain([None]) {
        let until = piece.as_ref().map_or(call.end, |piece| piece.time.start);
        while now < until {
            let next = looks.partition_point(|look| look.time <= now);
            let bound = |after: usize| Some(looks.get(after.checked_sub(1)?)?.time.midpoint(looks.get(after)?.time));
            let nearest = if bound(next).is_some_and(|bound| bound <= now) { next } else { next.saturating_sub(1) };
            let end = bound(nearest + 1).unwrap_or(until).clamp(now + 1, until);
            let parked = looks.get(nearest).copied().filter(|look| look.kind() == StackKind::Parked);
            paint(now..end, parked, Some(parked.map_or(unparked, |look| off_thread(recording, trigger, look))));
            now = end;
        }
        if let Some(Piece { time, stack, leaf }) = piece.filter(|piece| piece.time.end > now) {
            paint(now..time.end, Some(stack), leaf);
            now = time.end;
        }
    }
    painter.finish();
}

/// A goroutine that waits has called `gopark`. Any other that is on no thread was preempted.
fn off_thread(recording: &Recording, trigger: &Trigger, look: &Stack) -> Activity {
    let innermost = sampled::functions(recording, trigger.thread, look).pop().map(|it| recording.symbols.frame(it));
    let waits = matches!(innermost, Some(Frame::Function { name, .. }) if &*name == "runtime.gopark");
    if waits { Activity::Parked } else { Activity::Queued }
}
