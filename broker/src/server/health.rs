//! Whether the broker can do its job.
//!
//! Invariant: the check does not take the engine's lock, so it answers even when the engine is stuck.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

/// A write, or the gap between two ticks of the timers, may take this long.
const STUCK_AFTER: Duration = Duration::from_secs(5);

/// An optional moment of uptime, to the millisecond.
#[derive(Default)]
struct Moment(AtomicU64);

impl Moment {
    /// It is stored plus 1, so that 0 can stand for `None`.
    fn set(&self, time: Option<Duration>) {
        let stored = time.map_or(0, |time| time.as_millis() as u64 + 1);
        self.0.store(stored, Ordering::Relaxed);
    }

    /// The seconds since the moment, if they are more than [`STUCK_AFTER`].
    fn seconds_overdue(&self, now: Duration) -> Option<u64> {
        let millis = self.0.load(Ordering::Relaxed).checked_sub(1)?;
        let age = now.saturating_sub(Duration::from_millis(millis));
        (age > STUCK_AFTER).then_some(age.as_secs())
    }
}

#[derive(Default)]
pub struct Health {
    write_began: Moment,
    last_tick: Moment,
    log_problem: Mutex<Option<String>>,
}

impl Health {
    /// Runs one write to the log. The check fails while it takes too long.
    pub fn watch_write<T>(&self, began: Duration, write: impl FnOnce() -> T) -> T {
        self.write_began.set(Some(began));
        let result = write();
        self.write_began.set(None);
        result
    }

    pub fn note_tick(&self, now: Duration) {
        self.last_tick.set(Some(now));
    }

    /// Returns whether it differs from the last one.
    pub fn set_log_problem(&self, problem: Option<&str>) -> bool {
        let mut known = self.log_problem.lock();
        let has_changed = known.as_deref() != problem;
        if has_changed {
            *known = problem.map(str::to_owned);
        }
        has_changed
    }

    /// The error says what is wrong.
    pub fn check(&self, now: Duration) -> Result<(), String> {
        if let Some(seconds) = self.write_began.seconds_overdue(now) {
            return Err(format!(
                "A write to the log has not ended in {seconds} s. Check the disk."
            ));
        }
        if let Some(seconds) = self.last_tick.seconds_overdue(now) {
            return Err(format!(
                "The broker has served nobody for {seconds} s. Check the machine's load and memory."
            ));
        }
        self.log_problem.lock().clone().map_or(Ok(()), Err)
    }
}
