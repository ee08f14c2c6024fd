//! The decoder's copy of the CPU's stack for return compression.

const DEPTH: usize = 64;

/// Every near return pops, compressed or not. The CPU may empty its stack unseen, which does no harm: it compresses
/// only returns whose calls came later.
pub(super) struct Returns {
    /// A return address, and a guess at the index of its block. The guess may be from another cache.
    entries: [(u64, u32); DEPTH],
    top: usize,
    len: usize,
}

impl Default for Returns {
    fn default() -> Self {
        Self { entries: [(0, 0); DEPTH], top: 0, len: 0 }
    }
}

impl Returns {
    #[inline]
    pub fn push(&mut self, address: u64, block: u32) {
        self.top = self.top.wrapping_add(1);
        self.entries[self.top % DEPTH] = (address, block);
        self.len = DEPTH.min(self.len + 1);
    }

    #[inline]
    pub fn last(&self) -> Option<(u64, u32)> {
        (self.len > 0).then(|| self.entries[self.top % DEPTH])
    }

    #[inline]
    pub fn pop(&mut self) {
        self.top = self.top.wrapping_sub(1);
        self.len = self.len.saturating_sub(1);
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }
}
