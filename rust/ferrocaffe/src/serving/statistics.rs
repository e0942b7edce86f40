//! What a server has done so far.

use std::time::Duration;

/// The buckets' upper bounds are these many microseconds, times each of so many powers of ten.
const STEPS: [u64; 6] = [10, 15, 20, 30, 50, 70];
const DECADES: usize = 7;
const BOUNDS: usize = STEPS.len() * DECADES;

/// The counters never fall. At any moment `accepted = queued + running + succeeded + failed + cancelled`.
#[derive(Clone, Debug, Default)]
pub struct Statistics {
    pub accepted: u64,
    /// Refused because the queue was full.
    pub rejected: u64,
    pub succeeded: u64,
    pub failed: u64,
    /// Withdrawn while they were queued.
    pub cancelled: u64,
    pub queued: u64,
    pub running: u64,
    /// The forward passes that were tried.
    pub passes: u64,
    /// From the arrival of each request that ran until a worker took it.
    pub queue_time: Histogram,
    /// From its arrival until its result.
    pub latency: Histogram,
}

/// Durations, counted in buckets from 10 microseconds to 70 seconds.
#[derive(Clone, Debug)]
pub struct Histogram {
    /// The last has no upper bound.
    counts: [u64; BOUNDS + 1],
    total: Duration,
    longest: Duration,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { counts: [0; BOUNDS + 1], total: Duration::ZERO, longest: Duration::ZERO }
    }
}

fn bounds() -> impl Iterator<Item = Duration> {
    (0..DECADES as u32).flat_map(|decade| STEPS.map(|step| Duration::from_micros(step * 10_u64.pow(decade))))
}

impl Histogram {
    pub(super) fn record(&mut self, duration: Duration) {
        self.counts[bounds().take_while(|&bound| bound < duration).count()] += 1;
        self.total = self.total.saturating_add(duration);
        self.longest = self.longest.max(duration);
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn total(&self) -> Duration {
        self.total
    }

    /// Each upper bound, with the number of durations that are at most as long.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        bounds().zip(self.counts).scan(0, |sum, (bound, count)| {
            *sum += count;
            Some((bound, *sum))
        })
    }

    /// What this share of the durations do not exceed, interpolated within its bucket. It is zero if there are none.
    pub fn quantile(&self, share: f64) -> Duration {
        let rank = share * self.count() as f64;
        let (mut lower, mut below) = (Duration::ZERO, 0);
        for (upper, at_most) in self.buckets().chain([(self.longest, self.count())]) {
            if at_most > below && at_most as f64 >= rank {
                let within = (rank - below as f64).max(0.0) / (at_most - below) as f64;
                return lower + (upper.min(self.longest) - lower).mul_f64(within);
            }
            (lower, below) = (upper, at_most);
        }
        self.longest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_of_evenly_spread_durations_are_those_durations() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.quantile(0.5), Duration::ZERO);
        (1..=900).for_each(|millis| histogram.record(Duration::from_millis(millis)));
        for share in [0.1, 0.5, 0.99, 1.0] {
            assert!((histogram.quantile(share).as_secs_f64() - 0.9 * share).abs() < 1e-6, "{share}");
        }
        assert!(histogram.buckets().any(|bucket| bucket == (Duration::from_millis(150), 150)));
        histogram.record(Duration::from_secs(100));
        assert_eq!((histogram.count(), histogram.quantile(1.0)), (901, Duration::from_secs(100)));
    }
}
