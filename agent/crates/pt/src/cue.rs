//! Packets to cues: only what the walk through the code needs, timed, with each FUP's meaning settled.

use crate::packet::{self, IP_BYTES, MTC, Packet, TIP, expand_ip};
use crate::reader::{Packets, is_cut_cyc};
use crate::tnt::{self, Bits};
use crate::{Gap, Tsx};

/// Cues made at a time: few enough to stay in the L1 cache.
const BATCH: usize = 256;
/// How many cues can be looked at after [`Cues::top_up`].
pub(crate) const LOOKAHEAD: usize = 8;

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
    pub queue: Vec<Cue>,
    /// The index of the next cue.
    pub at: usize,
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
        let mut cues = Self {
            queue: Vec::new(),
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
        };
        cues.push(CueKind::More, 0);
        cues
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
        self.queue[(self.at + ahead).min(self.queue.len() - 1)]
    }

    pub fn take(&mut self) -> Cue {
        let cue = self.peek(0);
        self.at = (self.at + 1).min(self.queue.len() - 1);
        cue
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
        self.queue.pop();
        self.queue.drain(..self.at);
        self.dropped += std::mem::take(&mut self.at);
        let last = loop {
            if self.psb >= self.cut && !matches!(self.expect, Expect::Status { .. }) {
                break CueKind::Cut;
            }
            if self.tracing && self.expect == Expect::Anything && self.packets.context.item_bytes == 0 {
                self.read_common();
            }
            if self.queue.len() >= BATCH {
                break CueKind::More;
            }
            let Some(timed) = self.packets.next() else { break CueKind::End };
            if timed.packet == Packet::Psb {
                self.psb = timed.offset;
                self.ceiling = self.packets.next_psb_time().filter(|&time| time >= self.time).unwrap_or(u64::MAX);
            } else {
                self.time = self.time.max(timed.time.min(self.ceiling));
            }
            self.interpret(timed.packet);
        };
        self.push(last, 0);
    }

    /// Reads TIP, short TNT, CYC, MTC and PAD, which are nearly all of a trace, until something else comes.
    fn read_common(&mut self) {
        let packets = &mut self.packets;
        let mut rest = &packets.trace[packets.offset..packets.limit];
        let (mut ip, mut time) = (packets.context.last_ip, self.time);
        while let Some(window) = rest.first_chunk::<24>()
            && self.queue.len() < BATCH
        {
            let eight = |at: usize| *window[at & 15..].first_chunk::<8>().expect("the window is long enough");
            let header = window[0];
            let ip_bytes = usize::from(IP_BYTES[usize::from(header >> 5)]);
            let (kind, len) = if header & 0x1f == TIP && ip_bytes != 0 {
                ip = expand_ip(header, u64::from_le_bytes(eight(1)), ip);
                (CueKind::Tip, 1 + ip_bytes)
            } else if tnt::is_short(header) {
                (CueKind::Tnt, 0)
            } else {
                let len = match header {
                    _ if header & 3 == 3 && !is_cut_cyc(window) => {
                        let Ok((cycles, len)) = packet::cyc(window) else { break };
                        packets.clock.cyc(cycles);
                        len
                    }
                    MTC => {
                        packets.clock.mtc(window[1]);
                        2
                    }
                    0 => 1,
                    _ => break,
                };
                time = time.max(packets.clock.now.min(self.ceiling));
                rest = &rest[len..];
                continue;
            };
            let (bits, tnt_len) = Bits::gather(eight(len));
            self.queue.push(Cue { kind, bitness: self.bitness, ip, bits, time });
            rest = &rest[len + tnt_len..];
        }
        packets.offset = packets.limit - rest.len();
        (packets.context.last_ip, self.time) = (ip, time);
    }

    fn push(&mut self, kind: CueKind, ip: u64) {
        self.queue.push(Cue { kind, bitness: self.bitness, ip, bits: Bits::NONE, time: self.time });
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
                self.queue.last_mut().expect("just pushed").bits = Bits::new(bits, count);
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
