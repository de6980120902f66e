//! Exponential backoff with jitter.

use std::time::Duration;

/// Waits that double up to a cap. Each is drawn from the upper half of its range, so that those who
/// failed together do not all come back together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// No wait is shorter than `first`, or longer than `longest`. Where they conflict, `longest` holds.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    /// The time to wait before the next attempt, when `earlier` waits have gone before it.
    pub fn wait(self, earlier: u32) -> Duration {
        self.wait_drawn(earlier, &mut fastrand::Rng::new())
    }

    /// The first wait, doubled once for each of `earlier` waits, for a caller that does not need jitter.
    pub fn wait_without_jitter(self, earlier: u32) -> Duration {
        self.first
            .saturating_mul(2u32.saturating_pow(earlier))
            .min(self.longest)
    }

    /// As [`Self::wait`], with the jitter drawn from `random`, so that a simulation can be
    /// repeated.
    pub fn wait_drawn(self, earlier: u32, random: &mut fastrand::Rng) -> Duration {
        let most = self.wait_without_jitter(earlier.saturating_add(1));
        let least = (most / 2).max(self.first).min(most);
        least + (most - least).mul_f64(random.f64())
    }
}

#[test]
fn waits_double_spread_and_stop_at_the_cap() {
    let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));
    let mut random = fastrand::Rng::with_seed(1);
    for (earlier, least, most) in [
        (0, 1, 2),
        (1, 2, 4),
        (4, 16, 32),
        (9, 150, 300),
        (u32::MAX, 150, 300),
    ] {
        let waits: Vec<f64> = (0..200)
            .map(|_| backoff.wait_drawn(earlier, &mut random).as_secs_f64())
            .collect();
        assert!(
            waits
                .iter()
                .all(|wait| (least.into()..=most.into()).contains(wait))
        );
        let middle = f64::from(least + most) / 2.0;
        assert!((60..140).contains(&waits.iter().filter(|wait| **wait < middle).count()));
    }
}
