//! The fast path through the packets.

use std::hint::select_unpredictable;

use super::{BATCH, Cue, CueKind, Cues};
use crate::packet::{self, expand_ip};
use crate::tnt::{self, Bits};

impl Cues<'_> {
    /// Reads TIP, short TNT, short CYC and PAD, which are nearly all of a trace, until something else comes.
    #[inline(never)]
    pub(super) fn read_common(&mut self) {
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
}
