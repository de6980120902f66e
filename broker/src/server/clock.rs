//! Reads the machine's clocks for the engine.

use std::time::{Duration, Instant, SystemTime};

use rustix::time::{ClockId, clock_gettime};

use crate::engine::{Now, SMALLEST_STEP};

pub struct Clock {
    started: Instant,
    /// The last reading that is known to be consistent.
    trusted: Now,
}

impl Clock {
    pub fn new(started: Instant) -> Self {
        Self {
            started,
            trusted: read_consistently(started),
        }
    }

    pub fn now(&mut self) -> Now {
        let now = Now {
            wall: wall_time(),
            uptime: self.started.elapsed(),
            ..self.trusted
        };
        if now.skew().abs_diff(self.trusted.skew()) < tolerance().as_micros() as u64 {
            return now;
        }
        // The clock was stepped, the machine was suspended, or this thread was paused between the two readings.
        self.trusted = read_consistently(self.started);
        self.trusted
    }
}

fn tolerance() -> Duration {
    SMALLEST_STEP / 5
}

pub fn wall_time() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |since| since.as_micros() as u64)
}

fn read_consistently(started: Instant) -> Now {
    let read = |clock| Duration::try_from(clock_gettime(clock)).unwrap_or_default();
    loop {
        let uptime = started.elapsed();
        let suspended = read(ClockId::Boottime).saturating_sub(read(ClockId::Monotonic));
        let now = Now {
            wall: wall_time(),
            uptime,
            suspended,
        };
        if started.elapsed() - uptime < tolerance() {
            return now;
        }
    }
}
