//! Packets to cues: only what the walk through the code needs, timed, with each FUP's meaning settled.

use std::hint::select_unpredictable;

use crate::packet::{self, Packet, expand_ip};
use crate::reader::Packets;
use crate::tnt::{self, Bits};
use crate::{Gap, Tsx};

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

/// What earlier packets say about the next.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Expect {
    Anything,
    /// The rest of PSB+, which has said this so far.
    Status {
        ip: Option<u64>,
        bitness: u8,
    },
    /// A FUP only says where the previous packet arose.
    Place,
    /// A FUP says where tracing resumes.
    Resumption,
    /// A FUP says where this happened.
    Tsx(Tsx),
    /// The TIP that completes an interrupt.
    Target,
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

    /// Reads TIP, short TNT, short CYC and PAD, which are nearly all of a trace, until something else comes.
    #[inline(never)]
    fn read_common(&mut self) {
        let segment = &self.packets.trace[..self.packets.limit];
        let (mut offset, mut ip) = (self.packets.offset, self.packets.context.last_ip);
        let (mut time, mut len) = (self.time, self.len);
        let (queue, clock, bitness, ceiling) = (&mut *self.queue, &mut self.packets.clock, self.bitness, self.ceiling);
        while len < BATCH
            && let Some(window) = segment.get(offset..).and_then(<[u8]>::first_chunk::<24>)
        {
            let eight = |at: usize| *window[at & 15..].first_chunk::<8>().expect("the window is long enough");
            let header = window[0];
            let (kind, bits);
            if packet::branch_len(header) > 1 {
                ip = expand_ip(header, u64::from_le_bytes(eight(1)), ip);
                let tip_len = 1 + packet::ip_bytes(header);
                let (gathered, tnt_len) = Bits::gather(eight(tip_len));
                (kind, bits) = (CueKind::Tip, gathered);
                offset += tip_len + tnt_len;
            } else if let Some((cycles, cyc_len)) = packet::short_cyc(header, window[1]) {
                // A CYC comes before a TIP about as often as before a TNT, so the two are read without a branch.
                let next = select_unpredictable(cyc_len == 1, window[1], window[2]);
                let next_len = packet::branch_len(next);
                if next_len == 0 {
                    break;
                }
                clock.cyc(cycles);
                time = time.max(clock.now.min(ceiling));
                let is_tip = next & 1 != 0;
                ip = select_unpredictable(is_tip, expand_ip(next, u64::from_le_bytes(eight(cyc_len + 1)), ip), ip);
                (kind, bits) = (select_unpredictable(is_tip, CueKind::Tip, CueKind::Tnt), Bits::short(next));
                offset += cyc_len + next_len;
            } else if tnt::is_short(header) {
                let (gathered, tnt_len) = Bits::gather(eight(0));
                (kind, bits) = (CueKind::Tnt, gathered);
                offset += tnt_len;
            } else if header == 0 {
                offset += 1;
                continue;
            } else {
                break;
            }
            queue[len] = Cue { kind, bitness, ip, bits, time };
            len += 1;
        }
        (self.packets.offset, self.packets.context.last_ip) = (offset, ip);
        (self.time, self.len) = (time, len);
    }

    fn push(&mut self, kind: CueKind, ip: u64) {
        self.queue[self.len] = Cue { kind, bitness: self.bitness, ip, bits: Bits::NONE, time: self.time };
        self.len += 1;
    }

    /// Pushes a cue that settles whether tracing is on, and leaves nothing to be expected.
    fn settle(&mut self, kind: CueKind, ip: u64, tracing: bool) {
        self.push(kind, ip);
        (self.tracing, self.expect) = (tracing, Expect::Anything);
    }

    fn damaged(&mut self) {
        self.packets.skip_to_psb();
        self.settle(CueKind::Lost(Gap::BadPacket), 0, false);
    }

    fn interpret(&mut self, packet: Packet) {
        if !self.fits_event_data(packet) {
            return self.damaged();
        }
        match (packet, self.expect) {
            (Packet::Psb, _) => self.expect = Expect::Status { ip: None, bitness: self.bitness },
            (Packet::Ovf, _) => {
                self.settle(CueKind::Lost(Gap::Overflow), 0, false);
                self.expect = Expect::Resumption;
            }
            (Packet::Cbr(ratio), _) if ratio != self.ratio && ratio != 0 => {
                self.ratio = ratio;
                self.push(CueKind::Frequency(ratio), 0);
            }
            (Packet::Bad { .. } | Packet::Tip(None) | Packet::TipPge(None), _) => self.damaged(),
            (_, Expect::Status { ip, bitness }) => self.interpret_status(packet, ip, bitness),

            (Packet::Tnt { count: 0, .. }, _) => {}
            (Packet::Tnt { bits, count }, _) => {
                self.settle(CueKind::Tnt, 0, true);
                self.queue[self.len - 1].bits = Bits::new(bits, count);
            }
            (Packet::Tip(Some(ip)), _) => self.settle(CueKind::Tip, ip, true),
            (Packet::TipPge(Some(ip)), expect) => {
                if let Expect::Tsx(step) = expect {
                    self.push(CueKind::TsxUnseen(step), 0);
                }
                self.settle(CueKind::Start, ip, true);
            }
            (Packet::TipPgd(ip), _) => self.settle(CueKind::Stop, ip.unwrap_or(0), false),
            (Packet::Fup(ip), expect) => self.interpret_fup(ip, expect),

            (Packet::ModeTsx(step), _) => self.expect = Expect::Tsx(step),
            (Packet::ModeExec { bitness, .. }, expect) => {
                self.bitness = bitness;
                // A FUP follows only under event tracing.
                if matches!(expect, Expect::Anything | Expect::Resumption) {
                    self.expect = Expect::Place;
                }
            }
            (Packet::Pip { .. }, Expect::Anything) if self.tracing => self.push(CueKind::Paging, 0),
            (
                Packet::Ptw { fup: true, .. }
                | Packet::ExStop { fup: true }
                | Packet::Cfe { fup: true, .. }
                | Packet::Bep { fup: true }
                | Packet::Trig { fup: true, .. },
                _,
            ) => self.expect = Expect::Place,
            _ => {}
        }
    }

    /// Under event tracing, EVDs give the details of the next CFE: CR2 for an interrupt, two fields for a VM exit.
    fn fits_event_data(&mut self, packet: Packet) -> bool {
        match packet {
            Packet::Evd { kind: 0, .. } => self.cfe_kinds &= 1 << 1,
            Packet::Evd { kind: 1 | 2, .. } => self.cfe_kinds &= 1 << 8 | 1 << 9,
            Packet::Cfe { kind, .. } => return std::mem::replace(&mut self.cfe_kinds, u32::MAX) >> kind & 1 != 0,
            Packet::Psb | Packet::Ovf => self.cfe_kinds = u32::MAX,
            _ => {}
        }
        true
    }

    fn interpret_fup(&mut self, ip: Option<u64>, expect: Expect) {
        let (ip, kind) = match (ip, expect) {
            (Some(ip), Expect::Tsx(step)) => (ip, CueKind::Tsx(step)),
            (Some(ip), Expect::Resumption) => (ip, CueKind::Passes),
            (Some(ip), Expect::Place) if self.tracing => (ip, CueKind::Passes),
            (Some(ip), Expect::Anything | Expect::Target) => (ip, CueKind::Interrupt),
            _ => return self.expect = Expect::Anything,
        };
        self.settle(kind, ip, true);
        if matches!(kind, CueKind::Interrupt | CueKind::Tsx(Tsx::Abort)) {
            self.expect = Expect::Target;
        }
    }

    /// The packets of PSB+ restate what is so, in any order.
    fn interpret_status(&mut self, packet: Packet, ip: Option<u64>, bitness: u8) {
        match (packet, ip) {
            (Packet::Fup(ip), _) => self.expect = Expect::Status { ip, bitness },
            (Packet::ModeExec { bitness, .. }, _) => self.expect = Expect::Status { ip, bitness },
            (Packet::PsbEnd, Some(_)) if self.tracing && bitness != self.bitness => self.damaged(),
            (Packet::PsbEnd, _) => {
                self.bitness = bitness;
                self.settle(if ip.is_some() { CueKind::Psb } else { CueKind::PsbOff }, ip.unwrap_or(0), ip.is_some());
            }
            (Packet::Tnt { .. } | Packet::Tip(_) | Packet::TipPge(_) | Packet::TipPgd(_), _) => self.damaged(),
            _ => {}
        }
    }
}
