//! The careful path: a run, one instruction at a time.

use super::{Opening, State};
use crate::cue::CueKind;
use crate::insn::Insn;
use crate::{Cache, Code, Event, Gap, Kind, Resume, Thread, is_kernel};

/// So many instructions with no branch are taken to be data.
const LONGEST_STRAIGHT: u64 = 1 << 17;

/// What a step came to.
#[derive(PartialEq, Eq)]
pub(super) enum Step {
    Straight,
    Branched,
    RunEnded,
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
                self.forget_place(ip);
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
        let give_up = self.state.instructions + LONGEST_STRAIGHT;
        while self.state.instructions < give_up {
            self.state.cues.top_up();
            let announced = if self.state.bits.is_empty() { self.heed_cue() } else { None };
            match announced.unwrap_or_else(|| self.execute()) {
                Step::Straight => {}
                step => return step == Step::Branched,
            }
        }
        self.gap(Gap::Mismatch);
        false
    }

    pub(super) fn emit(&mut self, kind: Kind, from: u64, to: u64) {
        let tag = match kind {
            Kind::Stop(_) | Kind::Gap(_) | Kind::Frequency { .. } | Kind::Instruction { .. } => 0,
            _ => self.cache.tag(self.code, to),
        };
        (self.sink)(Event { kind, time: self.state.time, from, to, tag, instructions: self.state.instructions });
    }

    /// Reports an event that is no branch.
    pub(super) fn note(&mut self, kind: Kind) {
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
        match gap {
            Gap::NoCode | Gap::Mismatch => self.forget_place(self.state.ip),
            Gap::Overflow | Gap::BadPacket => self.thread.place = Default::default(),
        }
        Step::RunEnded
    }

    /// The flow is lost around `ip`. If that is in the kernel, the thread still waits where it left user code.
    fn forget_place(&mut self, ip: u64) {
        if !is_kernel(ip) {
            self.thread.place = Default::default();
        }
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
}
