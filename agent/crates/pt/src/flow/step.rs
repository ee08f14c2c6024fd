//! The careful path: one instruction at a time.

use super::{Opening, State};
use crate::cue::{Cue, CueKind};
use crate::insn::{Flow, Insn};
use crate::thread::{Detour, Stop};
use crate::{Cache, Cause, Code, Event, Gap, Kind, Resume, Thread, Tsx, is_kernel};

/// What a step came to.
#[derive(PartialEq, Eq)]
pub(super) enum Step {
    Straight,
    Branched,
    RunEnded,
}

/// What the trace says about a branch.
pub(super) enum Verdict {
    Outcome(bool),
    Target(u64),
    /// Tracing stopped, with this target or 0.
    Stopped(u64),
    Mismatch,
}

/// A run in progress.
pub(crate) struct Walk<'a, 't> {
    pub(super) state: &'a mut State<'t>,
    pub(super) code: &'a mut dyn Code,
    pub(super) cache: &'a mut Cache,
    pub(super) thread: &'a mut Thread,
    sink: &'a mut dyn FnMut(Event),
    /// Instructions are reported.
    listing: bool,
}

impl<'a, 't> Walk<'a, 't> {
    pub fn new(
        state: &'a mut State<'t>,
        code: &'a mut dyn Code,
        cache: &'a mut Cache,
        thread: &'a mut Thread,
        sink: &'a mut dyn FnMut(Event),
        listing: bool,
    ) -> Self {
        Self { state, code, cache, thread, sink, listing }
    }

    /// Reports how the next run begins, and says whether it goes on.
    pub fn open(&mut self) -> bool {
        let Some(opening) = self.state.seek() else { return false };
        self.state.opening = None;
        let ip = self.state.ip;
        match opening {
            Opening::Continue => {}
            Opening::Start if is_kernel(ip) => self.emit(Kind::Start(Resume::Unknown), ip, ip),
            Opening::Start => self.resume(Kind::Start, None),
            Opening::KernelExit { from } => self.resume(Kind::KernelExit, Some(from)),
            Opening::KernelEntry { from, cause } => self.emit(Kind::KernelEntry(cause), from, ip),
            Opening::Found { quiet: true } if self.insn(ip).is_none() && self.state.lost == Some(Gap::NoCode) => {
                self.skip_missing_code();
                return false;
            }
            Opening::Found { .. } => {
                self.thread.place = Default::default();
                self.emit(Kind::Start(Resume::Unknown), ip, ip);
            }
            Opening::Only(kind) => {
                self.thread.place = Default::default();
                self.emit(kind, 0, 0);
                return false;
            }
        }
        self.state.lost = None;
        for kind in std::mem::take(&mut self.state.unreported).into_iter().flatten() {
            self.note(kind);
        }
        true
    }

    /// Walks past the next branch, and says whether the run goes on.
    pub fn step_to_branch(&mut self) -> bool {
        loop {
            self.state.cues.top_up();
            let announced = if self.state.bits.is_empty() { self.heed_cue() } else { None };
            match announced.unwrap_or_else(|| self.execute()) {
                Step::Straight => {}
                step => return step == Step::Branched,
            }
        }
    }

    pub(super) fn emit(&mut self, kind: Kind, from: u64, to: u64) {
        let tag = match kind {
            Kind::Stop(_) | Kind::Gap(_) | Kind::Frequency { .. } | Kind::Instruction { .. } => 0,
            _ => self.cache.tag(self.code, to),
        };
        (self.sink)(Event { kind, time: self.state.time, from, to, tag, instructions: self.state.instructions });
    }

    /// Reports an event that is no branch.
    fn note(&mut self, kind: Kind) {
        self.emit(kind, self.state.ip, self.state.ip);
    }

    pub(super) fn insn(&mut self, address: u64) -> Option<Insn> {
        self.cache.insn(self.code, address, self.state.bitness)
    }

    pub(super) fn count(&mut self, insn: &Insn) {
        self.state.instructions += 1;
        if self.listing {
            self.emit(Kind::Instruction { len: insn.len }, insn.address, insn.address);
        }
    }

    pub(super) fn gap(&mut self, gap: Gap) -> Step {
        self.note(Kind::Gap(gap));
        self.state.lose(gap);
        self.thread.place = Default::default();
        Step::RunEnded
    }

    /// Skips branches that lead to no code, since each would otherwise be a run.
    fn skip_missing_code(&mut self) {
        self.state.lose(Gap::NoCode);
        loop {
            self.state.cues.top_up();
            let cue = self.state.cues.peek(0);
            match cue.kind {
                CueKind::Tnt => {}
                CueKind::Tip if is_kernel(cue.ip) == is_kernel(self.state.ip) && self.insn(cue.ip).is_none() => {}
                _ => return,
            }
            self.state.take();
        }
    }

    /// Acts on the next cue, if it is for the point before the next instruction.
    fn heed_cue(&mut self) -> Option<Step> {
        let cue = self.state.cues.peek(0);
        if cue.kind == CueKind::Tsx(Tsx::Abort) && self.state.errata.bdm64 && !self.reaches(|ip, _| ip == cue.ip) {
            self.state.ip = cue.ip;
        }
        let here = self.thread.place.in_trampoline() || self.thread.place.original(cue.ip) == self.state.ip;
        Some(match cue.kind {
            CueKind::Cut => Step::RunEnded,
            CueKind::End => {
                self.state.take();
                self.note(Kind::Stop(Cause::End));
                self.thread.place = Default::default();
                Step::RunEnded
            }
            CueKind::Lost(gap) => {
                // The flow was last known at the last branch, not when the CPU recovered.
                self.state.cues.take();
                self.gap(gap)
            }
            CueKind::Start | CueKind::PsbOff | CueKind::TsxUnseen(_) => self.gap(Gap::Mismatch),
            CueKind::Frequency(ratio) => {
                self.state.take();
                self.note(Kind::Frequency { ratio });
                Step::Straight
            }
            CueKind::Passes if here => {
                self.state.take();
                Step::Straight
            }
            CueKind::Psb if here => {
                self.state.take();
                self.state.pass_psb();
                self.state.opening = Some(Opening::Continue);
                Step::RunEnded
            }
            CueKind::Tsx(step) if here => {
                self.state.take();
                self.note(Kind::Tsx(step));
                if step == Tsx::Abort { self.interrupt(cue) } else { Step::Straight }
            }
            CueKind::Interrupt if here => {
                self.state.take();
                if self.is_false_interrupt() { Step::Straight } else { self.interrupt(cue) }
            }
            _ => return None,
        })
    }

    /// Whether the flow soon gets to a `wanted` address or instruction with no help from the trace.
    pub(super) fn reaches(&mut self, wanted: impl Fn(u64, Option<Flow>) -> bool) -> bool {
        const HORIZON: usize = 64;
        let mut ip = self.state.ip;
        for _ in 0..HORIZON {
            ip = match self.insn(ip) {
                insn if wanted(ip, insn.map(|insn| insn.flow)) => return true,
                Some(insn) if matches!(insn.flow, Flow::Jump | Flow::Call) => insn.target,
                Some(insn) if !insn.is_branch() => insn.next(),
                _ => return false,
            };
        }
        false
    }

    /// Erratum SKD022.
    fn is_false_interrupt(&mut self) -> bool {
        self.state.errata.skd022
            && self.state.cues.peek(0).kind == CueKind::Stop
            && self.insn(self.state.ip).is_some_and(|insn| insn.flow == Flow::VmEntry)
    }

    fn interrupt(&mut self, cue: Cue) -> Step {
        let at = self.thread.place.original(cue.ip);
        // Inside a probe whose beginning was not seen, the address means nothing.
        let known = self.thread.place.detour.is_some() || !self.code.is_uprobe_page(at);
        self.transfer(Cause::Interrupt, known.then_some(Stop::Interrupt { at }))
    }

    /// Follows an interrupt or a far branch.
    pub(super) fn transfer(&mut self, cause: Cause, stop: Option<Stop>) -> Step {
        let from = self.state.ip;
        let bitness = self.await_branch().bitness;
        let to = match self.verdict(false) {
            Verdict::Target(to) => to,
            Verdict::Stopped(_) => {
                self.note(Kind::Stop(cause));
                self.remember(from, stop);
                return Step::RunEnded;
            }
            _ => return self.mismatch(),
        };
        (self.state.ip, self.state.bitness) = (to, bitness);
        self.state.opening = match (is_kernel(from), is_kernel(to)) {
            (false, true) => Some(Opening::KernelEntry { from, cause }),
            (true, false) => Some(Opening::KernelExit { from }),
            _ => {
                self.emit(if cause == Cause::Interrupt { Kind::Interrupt } else { Kind::Far }, from, to);
                return Step::Branched;
            }
        };
        self.remember(from, stop);
        Step::RunEnded
    }

    fn remember(&mut self, from: u64, stop: Option<Stop>) {
        if !is_kernel(from) {
            self.thread.place.stop = stop;
        }
    }

    /// The next cue is not what the code needs. If it tells of lost packets, they are the reason.
    pub(super) fn mismatch(&mut self) -> Step {
        let CueKind::Lost(gap) = self.state.cues.peek(0).kind else { return self.gap(Gap::Mismatch) };
        self.state.cues.take();
        self.gap(gap)
    }

    /// Passes cues that need not be in order with branches, and returns the next.
    pub(super) fn await_branch(&mut self) -> Cue {
        loop {
            self.state.cues.top_up();
            let cue = self.state.cues.peek(0);
            match cue.kind {
                CueKind::Paging | CueKind::Passes => {}
                CueKind::Frequency(ratio) => self.note(Kind::Frequency { ratio }),
                _ => return cue,
            }
            self.state.cues.take();
        }
    }

    /// Asks the trace about the branch at `ip`, for which a TNT bit may stand if `by_bit`.
    pub(super) fn verdict(&mut self, by_bit: bool) -> Verdict {
        if by_bit && !self.state.bits.is_empty() {
            return Verdict::Outcome(self.state.bits.take());
        }
        let mut cue = self.await_branch();
        if !by_bit && self.state.bits.is_empty() && cue.kind == CueKind::Tnt {
            self.state.bits = self.state.take().bits;
            cue = self.await_branch();
        }
        let state = &mut *self.state;
        match (cue.kind, state.bits.is_empty()) {
            (CueKind::Tnt, true) if by_bit => {
                state.bits = state.take().bits;
                Verdict::Outcome(state.bits.take())
            }
            (CueKind::Tip, true) => {
                state.bits = state.take().bits;
                Verdict::Target(cue.ip)
            }
            // A deferred TIP: the bits in hand come before those that follow it.
            (CueKind::Tip, false) => {
                state.deferred = true;
                state.cues.take_address();
                Verdict::Target(cue.ip)
            }
            (CueKind::Stop, true) => Verdict::Stopped(state.take().ip),
            _ => Verdict::Mismatch,
        }
    }

    fn execute(&mut self) -> Step {
        if self.thread.place.in_trampoline() {
            return self.execute_trampoline();
        }
        let Some(insn) = self.insn(self.state.ip) else { return self.gap(Gap::NoCode) };
        self.count(&insn);
        let cue = self.state.bits.is_empty().then(|| self.state.cues.peek(0));
        match (insn.flow, cue.map(|cue| cue.kind)) {
            (Flow::WideNop, Some(_)) if self.enter_optimized_probe(&insn) => Step::Straight,
            (Flow::LoadCr3, Some(CueKind::Stop)) => self.transfer(Cause::Other, None),
            (Flow::Plain | Flow::WideNop | Flow::LoadCr3, kind) => {
                if insn.flow == Flow::LoadCr3 && kind == Some(CueKind::Paging) {
                    self.state.take();
                }
                self.state.ip = insn.next();
                Step::Straight
            }
            (Flow::Jump | Flow::Call, _) => self.execute_direct(&insn, cue),
            (Flow::Conditional | Flow::IndirectJump | Flow::IndirectCall | Flow::Return, _) => {
                self.execute_traced(&insn)
            }
            (Flow::Syscall, _) => {
                self.transfer(Cause::Syscall, Some(Stop::Syscall { at: insn.address, next: insn.next() }))
            }
            (Flow::VmEntry | Flow::Far, _) => self.transfer(Cause::Other, None),
        }
    }

    fn execute_direct(&mut self, insn: &Insn, cue: Option<Cue>) -> Step {
        // The TIP.PGD may lack its target (erratum SKL014).
        let filters = &self.state.filters;
        let filtered = !filters.is_empty() && !filters.iter().any(|range| range.contains(&insn.target));
        if cue.is_some_and(|cue| cue.kind == CueKind::Stop && (cue.ip == insn.target || cue.ip == 0 && filtered)) {
            self.state.take();
            return self.leave_filters(insn, insn.target);
        }
        if self.state.is_stuck() {
            return self.gap(Gap::Mismatch);
        }
        self.branch(insn, insn.target)
    }

    fn execute_traced(&mut self, insn: &Insn) -> Step {
        let conditional = insn.flow == Flow::Conditional;
        // Left in place, the TIP is where decoding resumes.
        if conditional && self.state.bits.is_empty() && self.await_branch().kind == CueKind::Tip {
            return self.mismatch();
        }
        match self.verdict(conditional || insn.flow == Flow::Return) {
            Verdict::Outcome(true) if conditional => self.branch(insn, insn.target),
            Verdict::Outcome(false) if conditional => {
                self.state.ip = insn.next();
                Step::Branched
            }
            Verdict::Outcome(true) => match self.state.returns.last() {
                Some(to) => self.branch(insn, to),
                None => self.gap(self.state.last_gap.unwrap_or(Gap::Mismatch)),
            },
            Verdict::Target(to) if insn.flow == Flow::Return && self.code.is_uprobe_page(to) => {
                self.state.returns.pop();
                self.thread.place.detour = Some(Detour::Return { at: insn.address });
                Step::Straight
            }
            Verdict::Target(to) => self.branch(insn, to),
            Verdict::Stopped(0) => {
                // Only a branch that would send a TIP can hide its target.
                if conditional {
                    self.note(Kind::Gap(Gap::Mismatch));
                }
                self.note(Kind::Stop(Cause::Other));
                self.thread.place = Default::default();
                Step::RunEnded
            }
            Verdict::Stopped(to) => self.leave_filters(insn, to),
            Verdict::Outcome(false) => self.gap(Gap::Mismatch),
            Verdict::Mismatch => self.mismatch(),
        }
    }

    /// Follows a near branch that the CPU took.
    fn branch(&mut self, insn: &Insn, to: u64) -> Step {
        match insn.flow {
            Flow::Call | Flow::IndirectCall => self.state.returns.push(insn.next(), 0),
            Flow::Return => self.state.returns.pop(),
            _ => {}
        }
        self.report(insn, to);
        Step::Branched
    }

    /// Goes from `insn` to `to`, with an event if it deserves one.
    pub(super) fn report(&mut self, insn: &Insn, to: u64) {
        self.state.ip = to;
        let kind = match insn.flow {
            Flow::Call | Flow::IndirectCall => Kind::Call { return_address: insn.next() },
            Flow::Return => Kind::Return,
            Flow::IndirectJump => Kind::Jump { indirect: true },
            _ if insn.leaves && to == insn.target => Kind::Jump { indirect: false },
            _ => return,
        };
        self.emit(kind, insn.address, to);
    }

    fn leave_filters(&mut self, insn: &Insn, to: u64) -> Step {
        self.report(insn, to);
        self.emit(Kind::Stop(Cause::Filter), insn.address, to);
        self.thread.place = Default::default();
        Step::RunEnded
    }
}
