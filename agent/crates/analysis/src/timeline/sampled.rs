//! Stacks and thread states become estimated spans.
//!
//! The states are exact, and so are the calls that `--calls` timed. Only the rest of each moment's stack is in doubt.

use std::ops::Range;

use ptagent_snapshot::Stack;
use rustc_hash::FxHashSet;

use super::evidence::{Cell, Evidence};
use super::exact::{self, Division, Nest};
use super::{Basis, Detail, Outcome, Sink, Span};
use crate::recording::{Recording, ThreadId, Trigger};
use crate::states::{State, Stint, length, overlap};
use crate::symbols::{Activity, Frame, FrameId};

pub fn replay(recording: &Recording, detail: Detail, sink: &mut impl Sink) -> Outcome {
    let mut outcome = Outcome::default();
    let window = &recording.manifest.window;
    for thread in 0..recording.threads.len() {
        let inlined = detail == Detail::Everywhere;
        let mut painter = Painter::new(recording, thread, sink);
        let whole = |stack: &Stack| spans(recording, thread, stack, 0, inlined);
        match recording.timed_on(thread) {
            None => painter.paint(window.clone(), &[], whole),
            Some((trigger, call)) => {
                painter.paint(window.start..call.start, &[], whole);
                let callers = Callers::of(recording, trigger);
                let mut base = callers.spans(inlined);
                base.push(Span::new(trigger.frame, Basis::Trigger));
                painter.paint_call(call.clone(), &base, &callers);
                painter.paint(call.end..window.end, &[], whole);
                let covered = window.start.max(recording.manifest.stacks_since)..window.end;
                outcome.is_one_call = trigger.is_call;
                outcome.uncovered = length(&call) - length(&overlap(&call, &covered));
            }
        }
        painter.finish();
    }
    outcome
}

/// Fills a part of the triggering call that has no trace with what the stacks say. Its span is already open.
pub fn fill(recording: &Recording, trigger: &Trigger, time: Range<u64>, sink: &mut impl Sink) {
    let mut painter = Painter { now: time.start, ..Painter::new(recording, trigger.thread, sink) };
    painter.paint_call(time, &[], &Callers::of(recording, trigger));
    painter.finish();
}

/// One stretch of one thread, from the stacks taken then.
pub fn replay_part(recording: &Recording, thread: ThreadId, time: Range<u64>, sink: &mut impl Sink) {
    let mut painter = Painter::new(recording, thread, sink);
    painter.paint(time, &[], |stack| spans(recording, thread, stack, 0, true));
    painter.finish();
}

/// The spans of a stack, outermost first, less its `skip` outermost frames.
pub fn spans(recording: &Recording, thread: ThreadId, stack: &Stack, skip: usize, inlined: bool) -> Vec<Span> {
    let symbols = &recording.symbols;
    let mut spans = Vec::new();
    if stack.truncated && skip == 0 {
        spans.push(Span::new(symbols.activity(Activity::UnknownFrames), Basis::Sampled));
    }
    for (index, &address) in stack.frames.iter().enumerate().rev().skip(skip) {
        let place = recording.threads[thread].space.place(address, stack.time);
        let site = stack.frames.get(index + 1).copied().unwrap_or(0);
        spans.push(Span { frame: symbols.function(place).frame, basis: Basis::Sampled, site });
        if inlined {
            let scopes = symbols.scopes(place);
            spans.extend(scopes[1..].iter().map(|scope| Span {
                frame: scope.frame,
                basis: Basis::Sampled,
                site: address,
            }));
        }
    }
    spans
}

/// What lies above the triggering call, by which its place in other stacks is found.
pub struct Callers<'a> {
    recording: &'a Recording<'a>,
    trigger: &'a Trigger<'a>,
    /// The hit's stack, less the call and its callees.
    stack: Stack,
    /// The functions of that stack, outermost first.
    functions: Vec<FrameId>,
}

impl<'a> Callers<'a> {
    pub fn of(recording: &'a Recording<'a>, trigger: &'a Trigger<'a>) -> Self {
        let mut stack = trigger.stack.filter(|_| trigger.is_call).cloned().unwrap_or_default();
        let mut functions = functions(recording, trigger.thread, &stack);
        let depth = if trigger.hit.running {
            // Of nested calls that are still running, the outermost is the first to be overdue.
            functions.iter().position(|&frame| frame == trigger.frame).unwrap_or(0)
        } else {
            // After a tail call the exit probe is in the caller.
            functions.len() - usize::from(functions.last() == Some(&trigger.frame))
        };
        stack.frames.drain(..functions.len() - depth);
        functions.truncate(depth);
        Self { recording, trigger, stack, functions }
    }

    /// The callers, outermost first.
    pub fn spans(&self, inlined: bool) -> Vec<Span> {
        spans(self.recording, self.trigger.thread, &self.stack, 0, inlined)
    }

    /// The part of a stack that lies within the call.
    pub fn within(&self, stack: &Stack, inlined: bool) -> Vec<Span> {
        let (recording, &Trigger { thread, frame, .. }) = (self.recording, self.trigger);
        if !self.trigger.is_call {
            return spans(recording, thread, stack, 0, inlined);
        }
        let functions = functions(recording, thread, stack);
        let depth = self.depth_in(&functions, stack.truncated).or_else(|| functions.iter().position(|&f| f == frame));
        let Some(depth) = depth else {
            return spans(recording, thread, &Stack { truncated: true, ..stack.clone() }, 0, inlined);
        };
        let mut within = spans(recording, thread, &Stack { truncated: false, ..stack.clone() }, depth, inlined);
        match within.first_mut() {
            Some(first) if first.frame == frame => drop(within.remove(0)),
            // The function left by a tail call, from a place that no stack shows.
            Some(first) => first.site = 0,
            None => {}
        }
        within
    }

    /// How many of a stack's outermost `functions` are callers. Either stack may lack its outer end, so they are
    /// aligned where they agree over the most frames.
    fn depth_in(&self, functions: &[FrameId], truncated: bool) -> Option<usize> {
        let known = self.functions.len();
        let fits = |depth: usize| {
            let shared = depth.min(known);
            (depth >= known || truncated)
                && (depth <= known || self.stack.truncated)
                && functions[depth - shared..depth] == self.functions[known - shared..]
        };
        let depths = (1..=functions.len()).rev().filter(|&depth| known > 0 && fits(depth));
        depths.max_by_key(|&depth| depth.min(known))
    }
}

/// The functions of a stack, outermost first, without those inlined.
pub fn functions(recording: &Recording, thread: ThreadId, stack: &Stack) -> Vec<FrameId> {
    stack.frames.iter().rev().map(|&address| recording.function(thread, address, stack.time).frame).collect()
}

/// Turns the stacks of successive moments into the spans that they have in common.
pub struct Painter<'a, S> {
    recording: &'a Recording<'a>,
    thread: ThreadId,
    sink: &'a mut S,
    open: Vec<Span>,
    /// The end of what has been painted.
    now: u64,
}

impl<'a, S: Sink> Painter<'a, S> {
    pub fn new(recording: &'a Recording<'a>, thread: ThreadId, sink: &'a mut S) -> Self {
        Self { recording, thread, sink, open: Vec::new(), now: 0 }
    }

    /// Closes every span.
    pub fn finish(mut self) {
        self.show(self.now, &[]);
    }

    pub fn estimate(&mut self, duration: u64, samples: u32) {
        self.sink.estimate(self.thread, duration, samples);
    }

    /// Paints all of `time`, marking what the records do not cover.
    fn paint_call(&mut self, time: Range<u64>, base: &[Span], callers: &Callers) {
        let unrecorded = [base, &[self.activity(Activity::Unrecorded)]].concat();
        let stints: Vec<_> = self.recording.threads[self.thread].states.within(time.clone()).collect();
        let covered = stints.first().zip(stints.last()).map(|(first, last)| first.time.start..last.time.end);
        let covered = covered.unwrap_or(time.end..time.end);
        self.advance(time.start..time.start, base);
        if time.start < covered.start {
            self.advance(time.start..covered.start, &unrecorded);
        }
        self.paint(covered.clone(), base, |stack| callers.within(stack, true));
        if covered.end < time.end {
            self.advance(covered.end..time.end, &unrecorded);
        }
    }

    /// Paints the thread's stints within `time`, using only the stacks taken then. A stack speaks only for time within
    /// the same timed functions as it was taken in.
    fn paint(&mut self, time: Range<u64>, base: &[Span], spans_of: impl Fn(&Stack) -> Vec<Span>) {
        let Division { nests, kinds, stints } = exact::divide(self.recording, self.thread, time);
        let mut alike = vec![Vec::new(); kinds];
        stints.iter().for_each(|(stint, nest)| alike[nests[*nest].kind].push(stint));
        let (thread, since) = (&self.recording.threads[self.thread], self.recording.manifest.stacks_since);
        let evidence = Vec::from_iter(alike.iter().map(|stints| Evidence::gather(thread, stints, since)));
        let below = |nest: &Nest, stack: &Stack| {
            let mut spans = spans_of(stack);
            for &function in &nest.functions {
                spans.drain(..spans.iter().position(|span| span.frame == function).map_or(0, |at| at + 1));
            }
            spans
        };
        // The frames between a timed call and the one around it are those of some stack in such a call, or in its callees.
        let mut witnesses = vec![None; kinds];
        for nest in nests.iter().rev() {
            witnesses[nest.kind] = evidence[nest.kind].any_near(nest.start).or(witnesses[nest.kind]);
            witnesses[nests[nest.parent].kind] = witnesses[nests[nest.parent].kind].or(witnesses[nest.kind]);
        }
        let mut bases = vec![base.to_vec()];
        for (nest, &frame) in nests.iter().filter_map(|nest| Some((nest, nest.functions.last()?))) {
            let witness = evidence[nest.kind].any_near(nest.start).or(witnesses[nest.kind]);
            let mut way = witness.map(|stack| below(&nests[nest.parent], stack)).unwrap_or_default();
            let found = way.iter().position(|span| span.frame == frame);
            let site = found.map_or(0, |at| way[at].site);
            way.truncate(found.unwrap_or(0));
            bases.push([&bases[nest.parent], &way, &[Span { frame, basis: Basis::Called, site }][..]].concat());
        }
        let mut counted = FxHashSet::default();
        for (stint, index) in &stints {
            let nest = &nests[*index];
            let stack_of = |stack: Option<&Stack>, leaf: Option<Span>| {
                let below = stack.into_iter().flat_map(|stack| below(nest, stack));
                Vec::from_iter(bases[*index].iter().copied().chain(below).chain(leaf))
            };
            self.paint_stint(stint, &evidence[nest.kind], stack_of, &mut counted);
        }
    }

    /// `counted` has the times of the samples that have been used already.
    fn paint_stint(
        &mut self,
        stint: &Stint,
        evidence: &Evidence,
        stack_of: impl Fn(Option<&Stack>, Option<Span>) -> Vec<Span>,
        counted: &mut FxHashSet<u64>,
    ) {
        if stint.state != State::Running {
            let (stack, is_own) = evidence.of_wait(stint);
            self.advance(stint.time.clone(), &stack_of(stack, Some(self.activity(Activity::OffCpu(stint.state)))));
            if stack.is_some() && !is_own {
                self.estimate(length(&stint.time), 0);
            }
            return;
        }
        let mut start = stint.time.start;
        while start < stint.time.end {
            let next = evidence.cell_from(start);
            let Some(Cell { time, sample }) = next.filter(|cell| cell.time.start <= start) else {
                let end = next.map_or(u64::MAX, |cell| cell.time.start).min(stint.time.end);
                self.advance(start..end, &stack_of(None, Some(self.activity(Activity::Unsampled))));
                start = end;
                continue;
            };
            let end = time.end.min(stint.time.end);
            let work = sample.in_kernel.then(|| self.recording.kernel_work(self.thread, sample));
            let leaf = work.map(|work| Span { basis: Basis::Sampled, ..self.activity(work) });
            self.advance(start..end, &stack_of(Some(sample), leaf));
            self.estimate(end - start, counted.insert(sample.time).into());
            start = end;
        }
    }

    fn activity(&self, activity: Activity) -> Span {
        Span::new(self.recording.symbols.activity(activity), Basis::Measured)
    }

    pub fn advance(&mut self, time: Range<u64>, stack: &[Span]) {
        if time.start > self.now {
            // Nothing is known of the time between, so no span but the measured one may reach across it.
            let in_call = stack
                .iter()
                .position(|span| span.basis == Basis::Trigger)
                .filter(|&at| self.open.get(at) == stack.get(at));
            self.show(self.now, &stack[..in_call.map_or(0, |at| at + 1)]);
        }
        self.show(time.start, stack);
        self.now = time.end;
    }

    /// Makes `stack` the open spans from `time` on.
    fn show(&mut self, time: u64, stack: &[Span]) {
        let is_inlined =
            |span: &Span| matches!(self.recording.symbols.frame(span.frame), Frame::Function { inlined: true, .. });
        // An inlined frame's site is the sampled address itself, which moves within one call.
        let same = |(a, b): &(&Span, &Span)| a == b || (a.frame, a.basis) == (b.frame, b.basis) && is_inlined(a);
        let kept = self.open.iter().zip(stack).take_while(same).count();
        for _ in self.open.drain(kept..) {
            self.sink.leave(self.thread, time);
        }
        for &span in &stack[kept..] {
            self.sink.enter(self.thread, time, span);
            self.open.push(span);
        }
    }
}
