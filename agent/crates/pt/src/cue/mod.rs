//! Packets to cues: only what the walk through the code needs, timed, with each FUP's meaning settled.

mod common;
mod interpret;

use self::interpret::Expect;
use crate::reader::Packets;
use crate::tnt::Bits;
use crate::{Gap, Packet, Tsx};

/// Cues made at a time: few enough to stay in the L1 cache.
const BATCH: usize = 256;
/// How many cues can be looked at after [`Cues::top_up`].
const LOOKAHEAD: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CueKind {
    /// Only `bits`.
    Tnt,
    /// A branch went to `ip`; `bits` are for the branches after it.
    Tip,
    /// Tracing starts at `ip`.
    Start,
    /// Tracing stops on a branch to `ip`, which is 0 if it was suppressed.
    Stop,
    /// The flow is interrupted at `ip`. A `Tip` or a `Stop` follows.
    Interrupt,
    /// The flow passes `ip`, where something happens that does not change it.
    Passes,
    /// The flow passes `ip` and PSB+ is sent.
    Psb,
    /// PSB+ is sent with tracing off.
    PsbOff,
    /// The flow passes `ip`, or is interrupted there if the transaction aborts.
    Tsx(Tsx),
    /// A step in a transaction that came with tracing off.
    TsxUnseen(Tsx),
    /// CR3 is loaded.
    Paging,
    Frequency(u8),
    Lost(Gap),
    /// The buffer ends.
    End,
    /// The piece ends, and the next one goes on from the `Psb` just before.
    Cut,
    /// The batch ends.
    More,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cue {
    pub kind: CueKind,
    /// Of the code at `ip`.
    pub bitness: u8,
    pub ip: u64,
    pub bits: Bits,
    pub time: u64,
}

impl Cue {
    /// Whether nothing can happen before the next branch that needs the trace.
    #[inline]
    pub fn is_branch(&self) -> bool {
        matches!(self.kind, CueKind::Tnt | CueKind::Tip)
    }
}

/// A queue of cues that always ends in `More`, `End` or `Cut`.
#[derive(Clone)]
pub(crate) struct Cues<'t> {
    /// A packet makes at most two cues, and one more ends the queue.
    queue: Box<[Cue; BATCH + 2]>,
    len: usize,
    /// The index of the next cue.
    at: usize,
    /// How many cues have left the queue.
    dropped: usize,
    packets: Packets<'t>,
    /// The offsets of the last PSB and of the one at which to cut.
    psb: usize,
    cut: usize,
    expect: Expect,
    /// The kinds of CFE that the EVDs since the last one can belong to, a bit each.
    cfe_kinds: u32,
    tracing: bool,
    bitness: u8,
    /// The last PSB+ had tracing on, and no MODE.Exec has come since: the next must restate `bitness`.
    mode_holds: bool,
    ratio: u8,
    time: u64,
    /// The time of the next PSB. Holding times below it confines a damaged timing packet to its own stretch.
    ceiling: u64,
}

impl<'t> Cues<'t> {
    pub fn new(packets: Packets<'t>, cut: usize) -> Self {
        Self {
            queue: Box::new([Cue { kind: CueKind::More, bitness: 64, ip: 0, bits: Bits::NONE, time: 0 }; _]),
            len: 1,
            at: 0,
            dropped: 0,
            psb: packets.offset,
            packets,
            cut,
            expect: Expect::Anything,
            cfe_kinds: u32::MAX,
            tracing: false,
            bitness: 64,
            mode_holds: false,
            ratio: 0,
            time: 0,
            ceiling: u64::MAX,
        }
    }

    /// Makes the cues end after the PSB at `offset`.
    pub fn cut_at(&mut self, offset: usize) {
        self.cut = offset;
    }

    pub fn offset(&self) -> usize {
        self.packets.offset
    }

    /// Skips to the cut and removes it. Returns the last cue skipped.
    pub fn skip_past_cut(&mut self) -> Option<Cue> {
        let mut last = None;
        loop {
            self.top_up();
            match self.peek(0).kind {
                CueKind::End => return None,
                CueKind::Cut => break,
                _ => last = Some(self.take()),
            }
        }
        self.queue[self.at].kind = CueKind::More;
        self.cut = usize::MAX;
        last
    }

    pub fn peek(&self, ahead: usize) -> Cue {
        self.queue[(self.at + ahead).min(self.len - 1)]
    }

    /// The kinds and addresses of the next few cues that bear on the flow.
    pub fn upcoming(&self) -> impl Iterator<Item = (CueKind, u64)> {
        let cues = self.pending().iter().take(LOOKAHEAD).map(|cue| (cue.kind, cue.ip));
        cues.filter(|(kind, _)| !matches!(kind, CueKind::Paging | CueKind::Frequency(_) | CueKind::TsxUnseen(_)))
    }

    pub fn take(&mut self) -> Cue {
        let cue = self.peek(0);
        self.at = (self.at + 1).min(self.len - 1);
        cue
    }

    /// Takes the address of the next cue, a `Tip`, and leaves its outcomes.
    pub fn take_address(&mut self) {
        if self.peek(0).bits.is_empty() {
            self.take();
        } else {
            self.queue[self.at].kind = CueKind::Tnt;
        }
    }

    /// The cues that have been made and not taken.
    #[inline]
    pub fn pending(&self) -> &[Cue] {
        &self.queue[self.at..self.len]
    }

    /// Takes all but so many of the pending cues.
    #[inline]
    pub fn leave(&mut self, pending: usize) {
        self.at = self.len - pending;
    }

    /// How many cues have been taken.
    pub fn taken(&self) -> usize {
        self.dropped + self.at
    }

    /// Makes more cues if few are left, and says whether it did.
    #[inline]
    pub fn top_up(&mut self) -> bool {
        let low = self.peek(LOOKAHEAD).kind == CueKind::More;
        if low {
            self.refill();
        }
        low
    }

    fn refill(&mut self) {
        self.queue.copy_within(self.at..self.len - 1, 0);
        self.len -= self.at + 1;
        self.dropped += std::mem::take(&mut self.at);
        let last = loop {
            if self.psb >= self.cut && !matches!(self.expect, Expect::Status { .. }) {
                break CueKind::Cut;
            }
            if self.tracing && self.expect == Expect::Anything && self.packets.context.item_bytes == 0 {
                self.read_common();
            }
            if self.len >= BATCH {
                break CueKind::More;
            }
            let Some(timed) = self.packets.next() else { break CueKind::End };
            match timed.packet {
                Packet::Psb => self.psb = timed.offset,
                Packet::Tsc(_) => {
                    self.ceiling = self.packets.next_psb_time().filter(|&time| time >= self.time).unwrap_or(u64::MAX);
                }
                _ => {}
            }
            self.time = self.time.max(timed.time.min(self.ceiling));
            self.interpret(timed.packet);
        };
        self.push(last, 0);
    }

    fn push(&mut self, kind: CueKind, ip: u64) {
        self.queue[self.len] = Cue { kind, bitness: self.bitness, ip, bits: Bits::NONE, time: self.time };
        self.len += 1;
    }
}
