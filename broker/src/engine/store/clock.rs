//! Steady time: the wall clock with its steps taken out.
//!
//! Expiry times, delays and deduplication windows are kept in steady time, in memory and in the log. A step of the
//! wall clock changes only the offset between the two, so every deadline keeps its remaining time.

use std::time::Duration;

use super::Store;
use crate::engine::env::{Level, Now};
use crate::journal::{ClockOffset, Record};
use crate::status::humanize;

/// A smaller difference between the clocks is taken for an error in reading them.
pub const SMALLEST_STEP: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub(super) struct Clock {
    /// None until the first reading.
    skew: Option<i64>,
    /// The last wall time that the log knew at this start.
    last_logged_time: u64,
    /// Whether the offset has changed since it was logged.
    is_unlogged: bool,
}

impl Clock {
    pub fn after_restart(last_logged_time: u64) -> Self {
        Self {
            last_logged_time,
            ..Self::default()
        }
    }

    /// The microseconds by which the wall clock has been stepped since the last reading, if it has.
    fn find_step(&mut self, now: Now, behind: u64) -> Option<i64> {
        let step = match (self.skew, now.wall as i64 - self.last_logged_time as i64) {
            (Some(skew), _) => now.skew() - skew,
            // A machine may start with its clock far behind.
            (None, gap @ ..0) => gap,
            // That clock may then be corrected while the broker is stopped.
            (None, gap) if gap >= behind as i64 => behind as i64,
            (None, _) => 0,
        };
        let is_step = step.unsigned_abs() >= SMALLEST_STEP.as_micros() as u64;
        if is_step || self.skew.is_none() {
            self.skew = Some(now.skew());
        }
        is_step.then_some(step)
    }
}

impl Store {
    /// Begins a hold of the lock. Every call until the next takes place at this time, and shares one budget.
    pub fn set_time(&mut self, now: Now) {
        self.env.set_now(now);
        self.state.work = 0;
        let is_start = self.clock.skew.is_none();
        if let Some(step) = self.clock.find_step(now, self.state.clock.behind) {
            self.cancel_step(step, is_start);
        }
        if self.clock.is_unlogged && !self.is_out_of_room() {
            self.clock.is_unlogged = false;
            self.record(Record::Clock(self.state.clock), true);
        }
    }

    fn cancel_step(&mut self, step: i64, is_start: bool) {
        let ClockOffset { offset, behind, .. } = self.state.clock;
        self.state.clock = ClockOffset {
            offset: offset.saturating_sub(step),
            first_id: self.state.next_id(),
            wall: self.env.now().wall,
            behind: if is_start || step > 0 {
                behind.saturating_sub_signed(step)
            } else {
                behind
            },
        };
        self.clock.is_unlogged = true;
        let text = format!(
            "The system clock was set {} by {}. New times follow it, and pending expiries, delays and deduplication ids keep their remaining time.",
            if step < 0 { "back" } else { "forward" },
            humanize::time(step.unsigned_abs() as f64 / 1e6)
        );
        self.env.log(Level::Warning, text);
    }

    pub fn steady_time(&self) -> u64 {
        self.env
            .now()
            .wall
            .saturating_add_signed(self.state.clock.offset)
    }

    pub fn steady_time_after(&self, wait: Duration) -> u64 {
        self.steady_time()
            .saturating_add(wait.as_micros().try_into().unwrap_or(u64::MAX))
    }

    /// A deadline as clients and other brokers see it.
    pub(super) fn to_wall_time(&self, steady_time: u64) -> u64 {
        steady_time.saturating_sub_signed(self.state.clock.offset)
    }

    pub fn to_steady_time(&self, wall_time: u64) -> u64 {
        wall_time.saturating_add_signed(self.state.clock.offset)
    }

    /// The uptime at which the first expiry, delay or deduplication window ends.
    pub fn next_steady_deadline(&self) -> Option<Duration> {
        let deadlines = [
            &self.state.expiring,
            &self.state.delayed,
            &self.state.dedup.lapsing,
        ];
        let first = deadlines
            .into_iter()
            .filter_map(|times| Some(times.first()?.0))
            .min()?;
        Some(self.uptime().saturating_add(Duration::from_micros(
            first.saturating_sub(self.steady_time()),
        )))
    }
}
