//! What each packet means after those before it.

use super::{CueKind, Cues};
use crate::tnt::Bits;
use crate::{Gap, Packet, Tsx};

/// What earlier packets say about the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Expect {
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

impl Cues<'_> {
    /// Pushes a cue that settles whether tracing is on, and leaves nothing to be expected.
    fn settle(&mut self, kind: CueKind, ip: u64, tracing: bool) {
        self.push(kind, ip);
        (self.tracing, self.expect) = (tracing, Expect::Anything);
    }

    fn damaged(&mut self) {
        self.packets.skip_to_psb();
        self.settle(CueKind::Lost(Gap::BadPacket), 0, false);
    }

    pub(super) fn interpret(&mut self, packet: Packet) {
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
                (self.bitness, self.mode_holds) = (bitness, false);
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
            (Packet::PsbEnd, Some(_)) if self.tracing && self.mode_holds && bitness != self.bitness => self.damaged(),
            (Packet::PsbEnd, _) => {
                (self.bitness, self.mode_holds) = (bitness, ip.is_some());
                self.settle(if ip.is_some() { CueKind::Psb } else { CueKind::PsbOff }, ip.unwrap_or(0), ip.is_some());
            }
            (Packet::Tnt { .. } | Packet::Tip(_) | Packet::TipPge(_) | Packet::TipPgd(_), _) => self.damaged(),
            _ => {}
        }
    }
}
