//! One thread's call stack, rebuilt from its branches.
//!
//! A trace has no stack pointer. A return normally goes to the address after the innermost call; when control arrives
//! anywhere else, by an exception, `longjmp` or a switch of stacks, the frame is found from the address or its function.

use std::collections::VecDeque;

use ptagent_pt::is_kernel;

use super::{Basis, Sink, Span};
use crate::recording::ThreadId;
use crate::symbols::{FrameId, Function, Role};

/// Calls nested deeper than this are counted to the frame at this depth.
pub const MAX_DEPTH: usize = 10_000;
/// A longer chain of tail calls, such as a threaded interpreter makes, replaces its last frame instead of nesting.
const MAX_TAIL_CALLS: usize = 8;
/// How many stacks of suspended coroutines are remembered.
const MAX_PARKED: usize = 64;
/// A retpoline calls a label at most this far ahead.
const MAX_RETPOLINE_HOP: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Link {
    Call,
    /// It was entered by a jump, and returns for the frame below too.
    Tail,
    /// It was not seen being called.
    Inferred,
    /// A signal or an interrupt brought control here.
    Handler,
    /// The code to which a signal handler returns.
    Restorer,
    /// A call to a stub or thunk, which has no span until it reaches the real callee.
    Pending,
    /// The call inside a retpoline, whose return is really a jump. It has no span.
    Hop,
}

#[derive(Clone, Copy, Debug)]
struct Open {
    frame: FrameId,
    role: Role,
    link: Link,
    /// It is the kernel's code.
    kernel: bool,
    /// It is the dynamic linker, which gives way to the function that it looks up.
    binder: bool,
    /// Where it returns to, or zero.
    returns_to: u64,
    /// Where a `longjmp` to it would arrive, or zero.
    landing: u64,
}

impl Open {
    fn new(frame: FrameId, link: Link, address: u64, returns_to: u64) -> Self {
        Self { frame, role: Role::Plain, link, kernel: is_kernel(address), binder: false, returns_to, landing: 0 }
    }

    fn has_span(&self) -> bool {
        !matches!(self.link, Link::Pending | Link::Hop)
    }
}

#[derive(Default)]
pub struct CallStack {
    open: Vec<Open>,
    /// Calls in progress beyond [`MAX_DEPTH`].
    excess: usize,
    parked: VecDeque<Vec<Open>>,
    /// Control has passed the stub that leads to the dynamic linker.
    binding: bool,
    /// The outermost frame does not date from the start of the trace, so its caller cannot enclose all of that.
    broken: bool,
}

/// A branch, and where to report what it does to the stack.
pub struct Step<'a, S> {
    pub sink: &'a mut S,
    pub thread: ThreadId,
    pub time: u64,
    pub from: u64,
    pub to: u64,
    pub function: Function,
}

impl CallStack {
    #[inline]
    pub fn call<S: Sink>(&mut self, step: &mut Step<S>, returns_to: u64) {
        let Function { frame, role, at_entry } = step.function;
        if self.open.len() >= MAX_DEPTH {
            self.excess += 1;
        } else if !at_entry && step.to.wrapping_sub(step.from) <= MAX_RETPOLINE_HOP {
            self.open.push(Open::new(frame, Link::Hop, step.to, returns_to));
        } else if role.is_veneer() {
            self.open.push(Open::new(frame, Link::Pending, step.to, returns_to));
        } else {
            self.push(step, Link::Call, Basis::Called, returns_to);
        }
    }

    #[inline]
    pub fn ret<S: Sink>(&mut self, step: &mut Step<S>) {
        match self.open.last() {
            _ if self.excess > 0 => self.excess -= 1,
            Some(top) if top.returns_to == step.to && top.link == Link::Call => {
                self.open.pop();
                step.sink.leave(step.thread, step.time);
            }
            _ => self.unusual_return(step),
        }
    }

    fn unusual_return<S: Sink>(&mut self, step: &mut Step<S>) {
        if self.open.pop_if(|top| top.link == Link::Hop && top.returns_to != step.to).is_some() {
            // A return thunk has the same shape as a retpoline, and only the target tells them apart.
            let stays =
                self.open.last().is_some_and(|top| top.link == Link::Pending || top.frame == step.function.frame);
            let returns = self.open.get(self.base()).is_some_and(|base| base.returns_to == step.to);
            if !returns && (stays || step.function.at_entry) {
                return self.jump(step, true);
            }
        }
        let base = self.base();
        let Some(&Open { link, returns_to, .. }) = self.open.get(base) else { return self.arrive(step, None) };
        let floor = self.floor();
        if returns_to == step.to {
            return self.unwind(step, base);
        }
        if link == Link::Handler && !is_kernel(step.to) {
            self.unwind(step, base);
            return self.push(step, Link::Restorer, Basis::Resumed, returns_to);
        }
        if let Some(depth) = self.find(step, floor, base) {
            return self.unwind(step, depth);
        }
        if !matches!(link, Link::Inferred | Link::Handler) {
            return self.switch(step);
        }
        self.unwind(step, base);
        if self.open.is_empty() && !self.broken {
            self.open.push(Open::new(step.function.frame, Link::Inferred, step.to, 0));
            step.sink.enclose(step.thread, step.function.frame);
        } else {
            self.push(step, Link::Inferred, Basis::Inferred, 0);
        }
    }

    #[inline]
    pub fn jump<S: Sink>(&mut self, step: &mut Step<S>, indirect: bool) {
        let Function { frame, role, at_entry } = step.function;
        match self.open.last() {
            _ if self.excess > 0 && at_entry => {}
            _ if role.is_veneer() => self.binding |= role == Role::BindingStub,
            Some(top) if top.link == Link::Pending => {
                let returns_to = top.returns_to;
                self.open.pop();
                step.from = returns_to.wrapping_sub(1);
                self.push(step, Link::Call, Basis::Called, returns_to);
                self.note_binder();
            }
            Some(top) if top.frame == frame && !at_entry => {}
            _ => self.far_jump(step, indirect),
        }
    }

    fn far_jump<S: Sink>(&mut self, step: &mut Step<S>, indirect: bool) {
        let base = self.base();
        if step.function.at_entry {
            let starts_coroutine = indirect && self.open.last().is_some_and(|top| top.role == Role::Switcher);
            return if starts_coroutine { self.switch(step) } else { self.tail_call(step, Basis::Called) };
        }
        // Only an indirect jump can leave a frame. A direct one goes to code that two functions share.
        match self.find(step, if indirect { self.floor() } else { base }, self.open.len()) {
            Some(depth) => self.unwind(step, depth),
            None if indirect => self.switch(step),
            None => self.tail_call(step, Basis::Resumed),
        }
    }

    fn tail_call<S: Sink>(&mut self, step: &mut Step<S>, basis: Basis) {
        let (base, depth) = (self.base(), self.open.len());
        let Some(&top) = self.open.last().filter(|_| depth < MAX_DEPTH) else { return self.arrive(step, None) };
        if top.binder {
            self.unwind(step, depth - 1);
            step.from = top.returns_to.saturating_sub(1);
            return self.push(step, top.link, basis, top.returns_to);
        }
        let again = (base + 1..depth).find(|&index| self.open[index].frame == step.function.frame);
        self.unwind(step, again.unwrap_or(depth.min(base + MAX_TAIL_CALLS)));
        self.push(step, Link::Tail, basis, 0);
        self.note_binder();
    }

    fn note_binder(&mut self) {
        if let Some(top) = self.open.last_mut() {
            top.binder = std::mem::take(&mut self.binding);
        }
    }

    /// A signal, an interrupt or a system call has taken control from `returns_to`.
    pub fn divert<S: Sink>(&mut self, step: &mut Step<S>, mut returns_to: u64) {
        // A handler that edits its context makes `sigreturn` a call from the interrupted code, as Go's does.
        if let Some(restorer) = self.open.last().filter(|top| top.link == Link::Restorer && !is_kernel(step.to)) {
            returns_to = restorer.returns_to;
            self.unwind(step, self.open.len() - 1);
        }
        if self.open.len() < MAX_DEPTH {
            step.from = 0;
            self.push(step, Link::Handler, Basis::Called, returns_to);
        }
    }

    /// The innermost signal handler or interrupt has finished.
    pub fn restore<S: Sink>(&mut self, step: &mut Step<S>) {
        let is_handler = |open: &Open| matches!(open.link, Link::Handler | Link::Restorer);
        let first = self.floor() + usize::from(is_kernel(step.to));
        if let Some(depth) = self.open.iter().rposition(is_handler).filter(|&depth| depth >= first) {
            self.unwind(step, depth);
        }
        self.carry_on(step);
    }

    /// Drops the kernel's frames, if control is in user code.
    pub fn leave_kernel<S: Sink>(&mut self, step: &mut Step<S>) {
        if !is_kernel(step.to) && self.open.last().is_some_and(|top| top.kernel) {
            self.unwind(step, self.floor());
        }
    }

    /// Control goes on in the innermost frame, if that is known.
    pub fn carry_on<S: Sink>(&mut self, step: &mut Step<S>) {
        if self.excess == 0 && self.open.last().is_none_or(|top| top.has_span() && top.frame != step.function.frame) {
            self.arrive(step, None);
        }
    }

    /// Control is at `step.to`, by a way that was not seen. If its function is not on the stack, the frames that led
    /// to it are marked with `unknown`.
    pub fn arrive<S: Sink>(&mut self, step: &mut Step<S>, unknown: Option<FrameId>) {
        while self.open.pop_if(|top| !top.has_span()).is_some() {}
        if step.function.role.is_veneer() {
            return;
        }
        if let Some(depth) = self.find(step, self.floor(), self.open.len()) {
            return self.unwind(step, depth);
        }
        if self.open.len() + 2 > MAX_DEPTH {
            return;
        }
        if let Some(unknown) = unknown.filter(|_| !self.open.is_empty()) {
            // What was pushed on top of an earlier mark is no better known now.
            let earlier = self.open.iter().rposition(|open| open.frame == unknown).filter(|&at| at >= self.floor());
            self.unwind(step, earlier.unwrap_or(self.open.len()));
            self.open.push(Open::new(unknown, Link::Inferred, step.to, 0));
            step.sink.enter(step.thread, step.time, Span::new(unknown, Basis::Inferred));
        }
        self.push(step, Link::Inferred, Basis::Inferred, 0);
    }

    /// Closes every span.
    pub fn clear(&mut self, sink: &mut impl Sink, thread: ThreadId, time: u64) {
        self.broken |= !self.open.is_empty();
        self.excess = 0;
        self.open.drain(..).filter(Open::has_span).for_each(|_| sink.leave(thread, time));
    }

    /// Control has gone to another stack: a coroutine's that was parked, or one not seen before.
    #[cold]
    fn switch<S: Sink>(&mut self, step: &mut Step<S>) {
        let floor = self.floor();
        let leaving = self.open[floor..].to_vec();
        self.unwind(step, floor);
        self.broken |= floor == 0;
        let resumed = self.parked.iter().enumerate().find_map(|(index, stack)| {
            Some((index, stack.iter().rposition(|open| open.returns_to == step.to).filter(|&depth| depth > 0)?))
        });
        match resumed.and_then(|(index, depth)| Some((self.parked.remove(index)?, depth))) {
            Some((stack, depth)) => {
                for open in stack.into_iter().take(depth).filter(Open::has_span) {
                    self.open.push(open);
                    step.sink.enter(step.thread, step.time, Span::new(open.frame, Basis::Resumed));
                }
            }
            None => {
                let basis = if step.function.at_entry { Basis::Called } else { Basis::Inferred };
                step.from = 0;
                self.push(step, Link::Inferred, basis, 0);
            }
        }
        if self.parked.len() == MAX_PARKED {
            self.parked.pop_front();
        }
        self.parked.push_back(leaving);
    }

    /// How many frames remain if control arrives at `step.to` in one of the frames from `floor` to `end`.
    fn find<S>(&self, step: &Step<S>, floor: usize, end: usize) -> Option<usize> {
        let (all, frames) = (&self.open[floor..], &self.open[floor..end.max(floor)]);
        let by_landing = || frames.iter().rposition(|open| open.landing == step.to).map(|index| index + 1);
        let by_return = || all.iter().rposition(|open| open.returns_to == step.to);
        let in_function = |open: &Open| open.has_span() && open.frame == step.function.frame;
        let by_function = || frames.iter().rposition(in_function).map(|index| index + 1);
        by_landing().or_else(by_return).or_else(by_function).map(|depth| floor + depth)
    }

    /// The index of the frame that the innermost one returns for.
    fn base(&self) -> usize {
        self.open.iter().rposition(|open| open.link != Link::Tail).unwrap_or(0)
    }

    /// Where the kernel's frames begin, if it is running. Nothing that it does ends a user frame.
    fn floor(&self) -> usize {
        let in_kernel = self.open.last().is_some_and(|top| top.kernel);
        if in_kernel { self.open.iter().rposition(|open| !open.kernel).map_or(0, |index| index + 1) } else { 0 }
    }

    #[inline]
    fn push<S: Sink>(&mut self, step: &mut Step<S>, link: Link, basis: Basis, returns_to: u64) {
        let Function { frame, role, .. } = step.function;
        if role == Role::Setjmp
            && let Some(caller) = self.open.last_mut()
        {
            caller.landing = if returns_to == 0 { caller.landing } else { returns_to };
        }
        self.open.push(Open { role, ..Open::new(frame, link, step.to, returns_to) });
        let site = if basis == Basis::Called { step.from } else { 0 };
        step.sink.enter(step.thread, step.time, Span { frame, basis, site });
    }

    /// Leaves all frames but the outermost `depth`.
    fn unwind<S: Sink>(&mut self, step: &mut Step<S>, depth: usize) {
        self.excess = 0;
        self.open.drain(depth..).filter(Open::has_span).for_each(|_| step.sink.leave(step.thread, step.time));
    }
}
