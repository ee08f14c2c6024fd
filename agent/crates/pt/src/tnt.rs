//! Taken and not-taken bits.

/// Up to 63 branch outcomes, the oldest in the top bit, followed by a one that marks their end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bits(u64);

/// Each byte's outcomes as the top byte of a `Bits`: none if the byte is no short TNT packet.
const SHORT: [u8; 256] = {
    let mut table = [0x80; 256];
    let mut byte = 4u8;
    while byte != 0 {
        table[byte as usize] = (byte | 1) << (byte.leading_zeros() + 1);
        byte = byte.wrapping_add(2);
    }
    table
};

/// Whether `byte` is a short TNT packet. 0 is PAD, and 2 begins a longer packet.
#[inline]
pub(crate) fn is_short(byte: u8) -> bool {
    byte & 1 == 0 && byte > 2
}

impl Bits {
    pub const NONE: Self = Self(1 << 63);

    /// The low `count` bits of `bits`, the oldest highest.
    pub fn new(bits: u64, count: u8) -> Self {
        Self((bits << 1 | 1) << (63 - count))
    }

    /// Joins the short TNT packets that `bytes` begins with, up to the first that is not full, and counts them. Their
    /// number is unpredictable, so this does not branch.
    #[inline]
    pub fn gather(bytes: [u8; 8]) -> (Self, usize) {
        const EACH: u64 = 0x0101_0101_0101_0101;
        let word = u64::from_be_bytes(bytes);
        let full = ((word & (0x81 * EACH) ^ (0x80 * EACH)) | 1).leading_zeros() / 8;
        let sixes = word >> 1 & (0x3f * EACH);
        let twelves = (sixes & 0x3f00_3f00_3f00_3f00) >> 2 | sixes & 0x003f_003f_003f_003f;
        let halves = (twelves & 0x0fff_0000_0fff_0000) >> 4 | twelves & 0x0000_0fff_0000_0fff;
        let joined = (halves >> 32) << 40 | (halves & 0xff_ffff) << 16;
        let last = SHORT[usize::from((word << (8 * full) >> 56) as u8)];
        let bits = joined & !(u64::MAX >> (6 * full)) | u64::from(last) << 56 >> (6 * full);
        (Self(bits), full as usize + usize::from(last != 0x80))
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// The oldest outcome, of which there must be one.
    #[inline]
    pub fn first(self) -> bool {
        self.0 >> 63 != 0
    }

    /// Removes the oldest outcome, of which there must be one.
    #[inline]
    pub fn take(&mut self) -> bool {
        let taken = self.first();
        self.0 <<= 1;
        taken
    }
}
