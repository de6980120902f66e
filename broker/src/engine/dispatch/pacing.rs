//! How fast a queue gives out messages, and whether it takes more: MAXRATE and MAXWAIT.

use std::collections::VecDeque;
use std::time::Duration;

use keelmq_protocol::{Reason, Refusal};

use super::Dispatcher;
use crate::engine::api::Settlement;
use crate::engine::env::Counter;
use crate::engine::store::{MessageStatus, Store};
use crate::engine::timers::Timer;
use crate::ids::QueueId;
use crate::objects::{QueueDef, Value};
use crate::token_bucket::{Rate, TokenBucket};

/// The bucket holds one token, plus those that accrue in this time. That makes up for a timer that fires late.
const BURST: Duration = Duration::from_millis(20);
/// The time between deliveries is averaged over about this many, or over `ROUNDS` for each busy handler if more.
const SAMPLES: f64 = 100.0;
const ROUNDS: f64 = 4.0;
const ENOUGH_SAMPLES: f64 = 10.0;
/// With this many retries in a row, and at least as many messages on the queue, the handlers count as failing.
const FAILING_FROM: u64 = 10;
const HANDLING_TIMES: usize = 9;

#[derive(Debug, Default)]
pub(super) struct Pace {
    bucket: TokenBucket,
    /// Since when messages have been ready and none has gone.
    waiting_since: Option<Duration>,
    seconds_per_delivery: f64,
    /// The deliveries that were measured in the present backlog.
    samples: f64,
    /// The handlers' times for the latest messages. They predict a backlog's pace before that can be measured.
    handling_times: VecDeque<Duration>,
    /// The retries since a message was last finished, and the time of the first.
    retries: u64,
    failing_since: Duration,
    last_admitted: Duration,
    /// Admitted puts a second, by priority, as of `arrivals_at`.
    arrivals: [f64; 10],
    arrivals_at: Duration,
}

fn rate_of(queue: QueueDef) -> Option<Rate> {
    Some(Rate {
        interval: Duration::from_nanos(1_000_000_000 / queue.max_rate?),
        burst: BURST,
    })
}

impl Dispatcher {
    /// The time until MAXRATE allows a delivery, if it allows none now.
    pub(super) fn wait_for_token(&mut self, store: &Store, queue: QueueId) -> Option<Duration> {
        let rate = rate_of(store.queue(queue))?;
        self.queue(queue).pace.bucket.wait(rate, store.uptime())
    }

    /// Whether MAXRATE allows a delivery now. If not, the queue is served again when it does.
    pub(super) fn has_token(&mut self, store: &mut Store, queue: QueueId) -> bool {
        let wait = self.wait_for_token(store, queue);
        if let Some(wait) = wait {
            store.env.set_timer_after(Timer::Rate(queue), wait);
        }
        wait.is_none()
    }

    /// For a delivery that no handler saw.
    pub(super) fn refund_token(&mut self, store: &Store, queue: QueueId) {
        if let Some(rate) = rate_of(store.queue(queue)) {
            self.queue(queue).pace.bucket.refund(rate);
        }
    }

    pub(super) fn note_delivery(&mut self, store: &Store, queue: QueueId) {
        let definition = store.queue(queue);
        let now = store.uptime();
        if let Some(rate) = rate_of(definition) {
            self.queue(queue).pace.bucket.take(rate, now);
        }
        let Some(max_wait) = definition.max_wait else {
            return;
        };
        let pace = &mut self.queue(queue).pace;
        if let Some(since) = pace.waiting_since {
            // One long outage must not spoil the mean for long after it.
            let sample = now.saturating_sub(since).min(2 * max_wait).as_secs_f64();
            let busy = store.state().queue(queue).count(MessageStatus::Held) as f64;
            pace.samples = SAMPLES.max(ROUNDS * busy).min(pace.samples + 1.0);
            pace.seconds_per_delivery += (sample - pace.seconds_per_delivery) / pace.samples;
        }
        pace.waiting_since = (store.state().queue(queue).ready_from(0) > 0).then_some(now);
    }

    pub(super) fn note_settled(
        &mut self,
        store: &Store,
        queue: QueueId,
        took: Duration,
        settlement: &Settlement,
    ) {
        if store.queue(queue).max_wait.is_some() {
            let pace = &mut self.queue(queue).pace;
            pace.handling_times.truncate(HANDLING_TIMES - 1);
            pace.handling_times.push_front(took);
            match settlement {
                Settlement::Retry { .. } => {
                    if pace.retries == 0 {
                        pace.failing_since = store.uptime();
                    }
                    pace.retries += 1;
                }
                Settlement::Acknowledge { .. } | Settlement::Reject { .. } => pace.retries = 0,
                _ => {}
            }
        }
    }

    /// Refuses a put of low priority that would wait for longer than MAXWAIT, and counts any other.
    pub fn check_wait(
        &mut self,
        store: &mut Store,
        queue: QueueId,
        priority: u8,
    ) -> Result<(), Refusal> {
        let definition = store.queue(queue);
        let Some(max_wait) = definition.max_wait else {
            return Ok(());
        };
        let target = max_wait.as_secs_f64();
        let rank = if definition.is_fifo {
            definition.object.policy.default_priority
        } else {
            priority
        };
        let horizon = (target / 2.0).clamp(0.5, 10.0);
        let pace = &mut self.queue(queue).pace;
        pace.decay_arrivals(store.uptime(), horizon);
        let (ahead, mut predicted) = pace.predict_wait(store, definition, rank, 1);
        let is_safe = priority >= definition.shed_below || predicted <= target;
        if !is_safe {
            // Counting the handlers visits every consumer, so it is done only if one handler would be too slow.
            let handlers = self.handlers(store, queue);
            store.charge(self.queue(queue).consumers.len());
            let definition = store.queue(queue);
            (_, predicted) = self
                .queue(queue)
                .pace
                .predict_wait(store, definition, rank, handlers);
        }
        let pace = &mut self.queue(queue).pace;
        if is_safe || predicted <= target {
            pace.arrivals[usize::from(rank)] += 1.0 / horizon;
            pace.last_admitted = store.uptime();
            return Ok(());
        }
        let definition = store.queue(queue);
        let after = (predicted - target).clamp(target / 20.0, target);
        let text = format!(
            "A message of priority {priority} would wait about {predicted:.1} s behind {ahead} others, and {definition} has MAXWAIT({}) SHEDPRTY({}). Try again in {after:.1} s, or add consumers.",
            Value::Time(max_wait.as_millis() as u64),
            definition.shed_below
        );
        store.env.count(queue, Counter::Shed);
        Err(Refusal {
            retry_after_ms: Some((after * 1000.0).ceil() as u64),
            ..Refusal::new(Reason::WAIT_TOO_LONG, text)
        })
    }
}

impl Pace {
    /// The median, so that one slow message does not make the next burst look hopeless.
    fn usual_handling_time(&self) -> Duration {
        let mut times = Vec::from_iter(self.handling_times.iter().copied());
        times.sort();
        times
            .get(times.len().saturating_sub(1) / 2)
            .copied()
            .unwrap_or_default()
    }

    /// For how long handlers have retried all that they got. A put is let through now and then, because a few
    /// messages that can never succeed would otherwise keep all others out for good.
    fn time_failing(&self, now: Duration, depth: u64, queue: QueueDef) -> Duration {
        let is_trial_due = now >= self.last_admitted + queue.max_wait.unwrap_or_default() / 10;
        if self.retries.min(depth) < FAILING_FROM || is_trial_due {
            return Duration::ZERO;
        }
        now.saturating_sub(self.failing_since)
    }

    fn decay_arrivals(&mut self, now: Duration, horizon: f64) {
        let decay = (-now.saturating_sub(self.arrivals_at).as_secs_f64() / horizon).exp();
        self.arrivals_at = now;
        for rate in &mut self.arrivals {
            *rate *= decay;
        }
    }

    /// The messages ahead of a new one at this priority, and the seconds that it would wait.
    fn predict_wait(
        &mut self,
        store: &Store,
        queue: QueueDef,
        priority: u8,
        handlers: u64,
    ) -> (u64, f64) {
        let now = store.uptime();
        let contents = store.state().queue(queue.id);
        let depths = contents.depths();
        let mut ahead = contents.ready_from(priority);
        if depths.ready > 0 {
            ahead += depths.blocked;
        } else {
            // With nothing ready the consumers keep up, and what waits behind a stuck key is ahead of nobody.
            self.waiting_since = None;
            self.samples = 0.0;
        }
        let stalled = now
            .saturating_sub(*self.waiting_since.get_or_insert(now))
            .as_secs_f64();
        // Handlers that began together end together, so less than two rounds of them shows no pace.
        let handlers = handlers.max(1) as f64;
        let measured = if self.samples < ENOUGH_SAMPLES.max(2.0 * handlers) {
            self.usual_handling_time().as_secs_f64() / handlers
        } else {
            self.seconds_per_delivery
        };
        let each = measured.max(rate_of(queue).map_or(0.0, |rate| rate.interval.as_secs_f64()));
        // Later puts of higher priority will pass it, and take their share of the consumers' time.
        let higher: f64 = self.arrivals[usize::from(priority) + 1..].iter().sum();
        let share = (1.0 - each * higher).max(0.01);
        let failing = self.time_failing(now, contents.depth, queue).as_secs_f64();
        (
            ahead,
            (ahead as f64 * each / share).max(stalled).max(failing),
        )
    }
}
