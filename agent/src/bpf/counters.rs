use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ptagent_common::control::Stats;
use ptagent_common::histogram;

/// What the kernel has counted for a trigger.
#[derive(Clone, Debug)]
pub struct Counts {
    pub calls: u64,
    /// Probes passed: emulated ones, and single-stepped ones.
    pub traps: [u64; 2],
    /// Those of them that did not start a call.
    pub later_traps: [u64; 2],
    pub untimed: u64,
    pub unreadable: u64,
    pub slowest: u64,
    pub histogram: Vec<u64>,
}

impl Counts {
    pub(super) fn sum(shards: &[Stats]) -> Self {
        let sum = |field: &dyn Fn(&Stats) -> &AtomicU64| shards.iter().map(|shard| field(shard).load(Relaxed)).sum();
        let entries: [u64; 3] = [0, 1, 2].map(|kind| sum(&|shard| &shard.calls[kind]));
        let later_traps = [0, 1].map(|kind| sum(&|shard| &shard.traps[kind]));
        Self {
            calls: entries.iter().sum(),
            traps: [0, 1].map(|kind| entries[kind] + later_traps[kind]),
            later_traps,
            untimed: sum(&|shard| &shard.untimed),
            unreadable: sum(&|shard| &shard.unreadable),
            slowest: shards.iter().map(|shard| shard.slowest.load(Relaxed)).max().unwrap_or(0),
            histogram: (0..histogram::BUCKETS).map(|bucket| sum(&|shard| &shard.histogram[bucket])).collect(),
        }
    }

    pub fn timed(&self) -> u64 {
        self.histogram.iter().sum()
    }

    /// The middle of the bucket that holds the quantile.
    pub fn quantile(&self, quantile: f64) -> Option<u64> {
        histogram::quantile(&self.histogram, quantile).map(|bucket| bucket.start.midpoint(bucket.end).min(self.slowest))
    }
}
