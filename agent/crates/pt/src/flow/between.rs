//! What happens between two instructions: interrupts, transactions, PSBs and losses.

use super::Opening;
use super::execute::Verdict;
use super::walk::{Step, Walk};
use crate::cue::{Cue, CueKind};
use crate::insn::Flow;
use crate::thread::Stop;
use crate::{Cause, Gap, Kind, Tsx, is_kernel};

impl Walk<'_, '_> {
    /// Acts on the next cue, if it is for the point before the next instruction.
    pub(super) fn heed_cue(&mut self) -> Option<Step> {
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
}
