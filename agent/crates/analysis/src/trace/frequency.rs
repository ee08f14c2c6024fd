//! The clock rate of the cores, from the trace's CBR packets.

use memchr::memmem::Finder;
use ptagent_pt::{Packet, Packets};

use super::lane::Lane;
use super::{Trace, clock};

const BUS_CLOCK_MHZ: u64 = 100;
/// The ratio follows this.
const CBR_OPCODE: [u8; 2] = [0x02, 0x03];
const PSB_PATTERN: [u8; 2] = [0x02, 0x82];

impl Trace<'_> {
    /// The time of each change in a lane's clock rate, and the new rate in MHz.
    pub fn frequencies(&self, lane: &Lane) -> Vec<(u64, u64)> {
        let (cbr, psb) = (Finder::new(&CBR_OPCODE), Finder::new(&PSB_PATTERN.repeat(8)).into_owned());
        let (mut changes, mut current) = (Vec::new(), None);
        for buffer in lane.streams().flatten() {
            let mut starts = psb.find_iter(buffer).peekable();
            while let Some(start) = starts.next() {
                // Each stretch from a PSB on repeats the ratio. Parsing it is slow beside seeing that it has no other.
                let stretch = &buffer[start..starts.peek().copied().unwrap_or(buffer.len())];
                if cbr.find_iter(stretch).all(|at| stretch.get(at + CBR_OPCODE.len()) == current.as_ref()) {
                    continue;
                }
                for at in Packets::new(&self.config, stretch) {
                    if let Packet::Cbr(ratio) = at.packet
                        && current.replace(ratio) != Some(ratio)
                    {
                        changes.push((clock::time(&self.pt.clock, at.time), u64::from(ratio) * BUS_CLOCK_MHZ));
                    }
                }
            }
        }
        changes
    }
}
