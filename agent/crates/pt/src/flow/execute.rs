//! One instruction, and what the trace says about it.

use super::walk::{Step, Walk};
use crate::cue::{Cue, CueKind};
use crate::insn::{Flow, Insn};
use crate::thread::{Detour, Stop};
use crate::{Cause, Gap, Kind};

/// What the trace says about a branch.
pub(super) enum Verdict {
    Outcome(bool),
    Target(u64),
    /// Tracing stopped, with this target or 0.
    Stopped(u64),
    Mismatch,
}

impl Walk<'_, '_> {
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

    pub(super) fn execute(&mut self) -> Step {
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
