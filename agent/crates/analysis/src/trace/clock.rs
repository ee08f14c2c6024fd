//! From TSC ticks to the snapshot's nanoseconds.

use ptagent_snapshot::ClockReading;

const FRACTION_BITS: u32 = 40;

/// The straight line through two readings.
#[derive(Clone, Copy, Debug)]
pub struct Slope {
    origin: ClockReading,
    /// Nanoseconds a tick, in fixed point.
    rate: i64,
}

impl Slope {
    /// The line for the stretch between the `readings` on either side of `tsc`.
    pub fn near(readings: &[ClockReading], tsc: u64) -> Self {
        let after = readings.partition_point(|reading| reading.tsc <= tsc).min(readings.len().saturating_sub(1));
        let &[origin, next, ..] = &readings[after.saturating_sub(1)..] else {
            return Self { origin: ClockReading::default(), rate: 1 << FRACTION_BITS };
        };
        let ticks = u128::from(next.tsc.saturating_sub(origin.tsc).max(1));
        let rate = (u128::from(next.time.saturating_sub(origin.time)) << FRACTION_BITS) / ticks;
        Self { origin, rate: rate.try_into().unwrap_or(i64::MAX) }
    }

    #[inline]
    pub fn time(&self, tsc: u64) -> u64 {
        let ticks = tsc.wrapping_sub(self.origin.tsc) as i64;
        self.origin.time.saturating_add_signed(((i128::from(ticks) * i128::from(self.rate)) >> FRACTION_BITS) as i64)
    }
}

pub fn time(readings: &[ClockReading], tsc: u64) -> u64 {
    Slope::near(readings, tsc).time(tsc)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_linear_between_and_beyond_the_readings() {
        let readings = [(1000, 5000), (3000, 6000), (7000, 7000)].map(|(tsc, time)| ClockReading { tsc, time });
        assert_eq!([0, 2000, 3000, 5000, 11_000].map(|tsc| time(&readings, tsc)), [4500, 5500, 6000, 6500, 8000]);
    }
}
