//! A queue's last hour, for the console's plots.
//!
//! Invariant: it keeps at most [`POINTS`] samples, and none for an interval in which the queue was not used.

use std::collections::VecDeque;
use std::time::Duration;

use crate::status::{POINT_SECONDS, POINTS, Point};

#[derive(Debug, Default)]
pub struct History {
    closed: VecDeque<Sample>,
    open: Open,
}

/// The interval in which the queue was last used.
#[derive(Debug, Default)]
struct Open {
    number: u32,
    greatest_depth: u64,
    arrived: u64,
    departed: u64,
    wait: Mean,
    consumer_time: Mean,
}

#[derive(Debug, Default)]
struct Mean {
    micros: u64,
    count: u64,
}

/// It is kept small, since each busy queue has an hour of them. A mean of nothing is NaN.
#[derive(Debug, Clone, Copy)]
struct Sample {
    number: u32,
    greatest_depth: u32,
    arrived: u32,
    departed: u32,
    wait: f32,
    consumer_time: f32,
}

impl Mean {
    fn add(&mut self, took: Duration) {
        self.micros = self.micros.saturating_add(took.as_micros() as u64);
        self.count += 1;
    }

    fn seconds(&self) -> f32 {
        self.micros as f32 / self.count as f32 / 1e6
    }
}

impl Open {
    fn sample(&self) -> Sample {
        let narrow = |count: u64| count.try_into().unwrap_or(u32::MAX);
        Sample {
            number: self.number,
            greatest_depth: narrow(self.greatest_depth),
            arrived: narrow(self.arrived),
            departed: narrow(self.departed),
            wait: self.wait.seconds(),
            consumer_time: self.consumer_time.seconds(),
        }
    }
}

fn number_of(uptime: Duration) -> u32 {
    (uptime.as_secs() / POINT_SECONDS) as u32
}

impl History {
    fn open_at(&mut self, now: Duration) -> &mut Open {
        let number = number_of(now);
        if number != self.open.number {
            let is_old = |sample: &mut Sample| sample.number + POINTS as u32 <= number;
            while self.closed.pop_front_if(is_old).is_some() {}
            self.closed.push_back(self.open.sample());
            self.open = Open {
                number,
                ..Open::default()
            };
        }
        &mut self.open
    }

    /// `depth` is the queue's after these messages have come and gone.
    pub fn note_flow(&mut self, now: Duration, arrived: u64, departed: u64, depth: u64) {
        let open = self.open_at(now);
        open.arrived += arrived;
        open.departed += departed;
        open.greatest_depth = open.greatest_depth.max(depth);
    }

    pub fn note_wait(&mut self, now: Duration, took: Duration) {
        self.open_at(now).wait.add(took);
    }

    pub fn note_consumer_time(&mut self, now: Duration, took: Duration) {
        self.open_at(now).consumer_time.add(took);
    }

    /// Oldest first. The last point is the interval that is still running, and `depth` is the queue's now.
    pub fn points(&self, now: Duration, mut depth: u64) -> Vec<Point> {
        let last = number_of(now);
        let closed = self.closed.iter().rev().copied();
        let mut samples = [self.open.sample()].into_iter().chain(closed).peekable();
        let mut points = Vec::new();
        for number in (0..=last).rev().take(POINTS as usize) {
            let mut point = Point {
                depth,
                ..Point::default()
            };
            if let Some(sample) = samples.next_if(|sample| sample.number == number) {
                let begun = now.as_secs_f32() - (u64::from(number) * POINT_SECONDS) as f32;
                let seconds = begun.clamp(1.0, POINT_SECONDS as f32);
                let measured = |mean: f32| (!mean.is_nan()).then_some(mean);
                depth = (depth + u64::from(sample.departed)).saturating_sub(sample.arrived.into());
                point = Point {
                    depth: point.depth.max(depth).max(sample.greatest_depth.into()),
                    rate_in: sample.arrived as f32 / seconds,
                    rate_out: sample.departed as f32 / seconds,
                    wait: measured(sample.wait),
                    consumer_time: measured(sample.consumer_time),
                };
            }
            points.push(point);
        }
        points.reverse();
        points
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interval(number: u64) -> Duration {
        Duration::from_secs(number * POINT_SECONDS + 10)
    }

    #[test]
    fn quiet_intervals_keep_the_depth_and_a_burst_shows_its_peak() {
        let mut history = History::default();
        history.note_flow(interval(1), 100, 0, 107);
        history.note_flow(interval(1), 0, 60, 47);
        history.note_wait(interval(1), Duration::from_secs(1));
        history.note_wait(interval(1), Duration::from_secs(3));
        history.note_flow(interval(3), 0, 40, 7);
        let points = history.points(interval(4), 7);
        assert_eq!(
            Vec::from_iter(points.iter().map(|point| point.depth)),
            [7, 107, 47, 47, 7]
        );
        let Point {
            rate_in,
            rate_out,
            wait,
            ..
        } = points[1];
        assert_eq!((rate_in, rate_out, wait), (5.0, 3.0, Some(2.0)));
        assert_eq!((points[3].rate_out, points[3].wait), (2.0, None));
    }

    #[test]
    fn a_queue_that_is_always_busy_keeps_one_hour() {
        let mut history = History::default();
        for number in 0..1000 {
            history.note_flow(interval(number), 1, 0, number + 1);
        }
        assert!(history.closed.len() <= POINTS as usize);
        let points = history.points(interval(999), 1000);
        assert_eq!(
            (points.len() as u64, points[0].depth),
            (POINTS, 1001 - POINTS)
        );
        assert!(points.iter().all(|point| point.rate_in > 0.0));
    }
}
