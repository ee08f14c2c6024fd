//! What the kernel did with a thread while its user code was not running: uprobes and signals.
//!
//! A uprobe's breakpoint looks like an interrupt before the probed instruction. Where the thread resumes tells the rest:
//! at one of the instruction's successors if the kernel emulated it, or in a slot of the `[uprobes]` page if a copy is
//! stepped there. The copy is walked as if it were the original.

use super::execute::Verdict;
use super::walk::{Step, Walk};
use crate::cue::CueKind;
use crate::insn::{Flow, Insn};
use crate::thread::{Detour, Place, Stop, begins_slot, begins_trampoline, in_trampoline};
use crate::{Cause, Kind, Resume, is_kernel};

/// How a thread gets from where it stopped to where it resumes.
struct Way {
    resume: Resume,
    /// Where it is in the program's own code.
    ip: u64,
    detour: Option<Detour>,
    /// What the kernel did for it at `ip`.
    done: Option<Done>,
}

enum Done {
    Emulated(Insn),
    Returned,
}

impl Way {
    fn to(ip: u64, resume: Resume) -> Self {
        Self { resume, ip, detour: None, done: None }
    }
}

impl Walk<'_, '_> {
    /// Reports that user code resumes at `ip`, by an event of this `kind`.
    pub(super) fn resume(&mut self, kind: fn(Resume) -> Kind, from: Option<u64>) {
        let address = self.state.ip;
        let place = self.thread.place;
        let way = self.way(place, address).or_else(|| self.way_back(place, address)).unwrap_or_else(|| {
            if place.stop.is_none() {
                return Way::to(address, Resume::Unknown);
            }
            self.thread.suspend(place);
            Way::to(address, Resume::Diverted)
        });
        self.thread.place = Place { stop: None, detour: way.detour };
        self.emit(kind(way.resume), from.unwrap_or(way.ip), way.ip);
        match way.done {
            None => self.state.ip = way.ip,
            // The CPU saw no call, so there is no return to compress.
            Some(Done::Emulated(insn)) => {
                self.count(&insn);
                self.report(&insn, address);
            }
            Some(Done::Returned) => self.emit(Kind::Return, way.ip, address),
        }
    }

    /// The way to `address` from where a signal came, if the thread has just made a system call.
    fn way_back(&mut self, place: Place, address: u64) -> Option<Way> {
        let Some(Stop::Syscall { .. }) = place.stop else { return None };
        let mut suspended = self.thread.suspended.into_iter().enumerate();
        let (index, way) = suspended.find_map(|(index, place)| Some((index, self.way(place, address)?)))?;
        self.thread.restore(index);
        Some(Way { resume: Resume::Restored, ..way })
    }

    fn way(&mut self, place: Place, address: u64) -> Option<Way> {
        let stop = place.stop?;
        if self.code.is_uprobe_page(address) {
            return way_in_page(place, stop, address);
        }
        match (place.detour, stop) {
            (Some(Detour::Return { at }), _) => {
                // Elsewhere in the trampoline, and at an address that no call returns to, this is a signal.
                let trapped = !matches!(stop, Stop::Interrupt { at } if !begins_trampoline(at));
                (trapped && self.follows_call(address))
                    .then_some(Way { done: Some(Done::Returned), ..Way::to(at, Resume::Probe) })
            }
            (Some(Detour::Nop { next, .. }), _) => (address == next).then_some(Way::to(next, Resume::Probe)),
            (Some(Detour::Slot { .. }), Stop::Interrupt { at }) => {
                (address == at).then_some(Way::to(at, Resume::Probe))
            }
            (_, Stop::Syscall { at, next }) => {
                (address == next || address == at).then_some(Way::to(address, Resume::Continued))
            }
            (None, Stop::Interrupt { at }) if address == at => Some(Way::to(at, Resume::Continued)),
            (None, Stop::Interrupt { at }) => self.way_by_emulation(at, address),
        }
    }

    fn way_by_emulation(&mut self, at: u64, address: u64) -> Option<Way> {
        let insn = self.insn(at)?;
        let resume = match insn.flow {
            Flow::Jump | Flow::Call | Flow::Conditional if address == insn.target => Resume::Probe,
            Flow::Plain | Flow::WideNop | Flow::Conditional if address == insn.next() => Resume::Probe,
            // The program's own `int` is reported like an interrupt before it.
            Flow::Syscall if address == insn.next() => Resume::Continued,
            _ => return None,
        };
        Some(Way { done: Some(Done::Emulated(insn)), ..Way::to(at, resume) })
    }

    fn follows_call(&mut self, address: u64) -> bool {
        const CALL_LENGTHS: std::ops::RangeInclusive<u64> = 2..=9;
        CALL_LENGTHS
            .filter_map(|len| self.insn(address.wrapping_sub(len)))
            .any(|insn| matches!(insn.flow, Flow::Call | Flow::IndirectCall) && insn.next() == address)
    }

    /// Decides whether the kernel has turned this nop into a call to its trampoline, which no packet marks.
    pub(super) fn enter_optimized_probe(&mut self, nop: &Insn) -> bool {
        if self.thread.place.detour.is_some() || is_kernel(nop.address) {
            return false;
        }
        let cues = &self.state.cues;
        let upcoming = [0, 1, 2].map(|n| cues.upcoming().filter(|&(kind, _)| kind != CueKind::PsbOff).nth(n));
        let mut in_trampoline = |ip| in_trampoline(ip) && self.code.is_uprobe_page(ip);
        let entered = match upcoming {
            [Some((CueKind::Interrupt | CueKind::Psb, ip)), ..] => in_trampoline(ip),
            [Some((CueKind::Stop, 0)), Some((CueKind::Start, ip)), Some((CueKind::Tip, to))] if in_trampoline(ip) => {
                to == nop.next()
            }
            // The thread does not come straight back. But it made a system call, and the file's code has none.
            [Some((CueKind::Stop, 0)), ..] if self.state.filters.is_empty() => self.reaches(|_, flow| {
                matches!(flow, Some(Flow::Conditional | Flow::IndirectJump | Flow::IndirectCall | Flow::Return))
            }),
            _ => false,
        };
        if entered {
            self.state.returns.push(nop.next(), 0);
            self.thread.place.detour = Some(Detour::Nop { at: nop.address, next: nop.next() });
        }
        entered
    }

    /// A trampoline has two branches: a system call, and a return to the program.
    pub(super) fn execute_trampoline(&mut self) -> Step {
        let at = self.state.ip;
        if self.state.bits.is_empty() {
            let cue = self.await_branch();
            if cue.kind == CueKind::Stop || cue.kind == CueKind::Tip && is_kernel(cue.ip) {
                return self.transfer(Cause::Syscall, Some(Stop::Syscall { at, next: at }));
            }
        }
        let to = match (self.verdict(true), self.state.returns.last()) {
            (Verdict::Target(to), _) | (Verdict::Outcome(true), Some(to)) => to,
            _ => return self.mismatch(),
        };
        self.state.returns.pop();
        self.state.ip = to;
        if let Some(Detour::Return { .. }) = self.thread.place.detour.take() {
            self.emit(Kind::Return, at, to);
        }
        Step::Branched
    }
}

/// The way to an `address` in a uprobe page.
fn way_in_page(place: Place, stop: Stop, address: u64) -> Option<Way> {
    let within = |ip, interrupted| Way {
        detour: place.detour,
        ..Way::to(ip, if interrupted { Resume::Continued } else { Resume::Probe })
    };
    match (place.detour, stop) {
        (Some(Detour::Return { at } | Detour::Nop { at, .. }), _) => {
            Some(within(at, stop == Stop::Interrupt { at: address }))
        }
        (Some(Detour::Slot { .. }), _) if place.original(address) != address => {
            Some(within(place.original(address), true))
        }
        (_, Stop::Interrupt { at }) if begins_slot(address) => {
            Some(Way { detour: Some(Detour::Slot { slot: address, probe: at }), ..Way::to(at, Resume::Probe) })
        }
        _ => None,
    }
}
