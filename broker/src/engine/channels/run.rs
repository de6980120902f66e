//! What is known of a link since the broker started: its connection, its next call, its counters and its last error.

use std::collections::BTreeSet;
use std::time::Duration;

use keelmq_protocol::{Backoff, Refusal};

use crate::engine::api::ConnectionId;
use crate::engine::env::Level;
use crate::engine::metrics::Timing;
use crate::engine::store::Store;
use crate::ids::{ChannelId, QueueId};
use crate::objects::ChannelConfig;
use crate::token_bucket::{Rate, TokenBucket};

const FIRST_WAIT: Duration = Duration::from_millis(20);
/// A retry timer of 0 still waits this long, so that a dead partner is not called in a tight loop.
const SHORTEST_TIMER: Duration = Duration::from_millis(100);
const REPEATED_ERROR_RATE: Rate = Rate {
    interval: Duration::from_secs(60),
    burst: Duration::ZERO,
};
const DEAD_LETTER_RATE: Rate = Rate {
    interval: Duration::from_secs(1),
    burst: Duration::ZERO,
};

#[derive(Debug, Default)]
pub struct LinkRun {
    pub connection: Option<ConnectionId>,
    pub retries: Retries,
    pub counters: Counters,
    pub partner: String,
    pub address: String,
    pub last_error: Option<Refusal>,
    repeated_errors: TokenBucket,
    dead_letters: TokenBucket,
    /// The queues that have used up MRRTY, until they next take a message.
    pub exhausted: BTreeSet<QueueId>,
}

impl LinkRun {
    /// Keeps it for DISPLAY CHSTATUS. The log gets each new reason, and the same one once a minute.
    pub fn note_error(&mut self, store: &mut Store, channel: ChannelId, why: &Refusal) {
        if self.is_worth_logging(store.uptime(), why) {
            store.env.log(
                Level::Warning,
                format!("{}: {why}", store.catalog()[channel]),
            );
        }
    }

    pub fn note_dead_letter(&mut self, store: &mut Store, channel: ChannelId, why: &Refusal) {
        self.counters.dead_letters += 1;
        self.log_lost_message(store, channel, why, "made a dead letter");
    }

    pub fn note_dropped(&mut self, store: &mut Store, channel: ChannelId, why: &Refusal) {
        self.counters.dropped += 1;
        self.log_lost_message(store, channel, why, "dropped a non-persistent message");
    }

    fn log_lost_message(
        &mut self,
        store: &mut Store,
        channel: ChannelId,
        why: &Refusal,
        what: &str,
    ) {
        if self.is_worth_logging(store.uptime(), why)
            && self.dead_letters.try_take(DEAD_LETTER_RATE, store.uptime())
        {
            store.env.log(
                Level::Warning,
                format!("{} {what}: {why}", store.catalog()[channel]),
            );
        }
    }

    fn is_worth_logging(&mut self, now: Duration, why: &Refusal) -> bool {
        if self
            .last_error
            .replace(why.clone())
            .is_none_or(|last| last.reason != why.reason)
        {
            self.repeated_errors = TokenBucket::default();
        }
        self.repeated_errors.try_take(REPEATED_ERROR_RATE, now)
    }
}

/// When a started channel without a connection calls.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum NextCall {
    #[default]
    Now,
    At(Duration),
    /// A sender that hung up calls when it has a message.
    WhenFed,
    /// A requester waits for its partner to call it.
    WhenCalled,
    /// It waits for an administrator to start it.
    Never,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Retries {
    pub next: NextCall,
    /// The tries whose wait was still growing. They do not count against SHORTRTY.
    quick_tries: u32,
    /// Calls that ended before the handshake did. Each moves the next on to another address.
    pub failed_handshakes: usize,
    pub short_tries: u64,
    pub long_tries: u64,
}

impl Retries {
    pub fn bring_forward(&mut self, now: Duration) {
        if let NextCall::At(time) = &mut self.next {
            *time = now;
        }
    }

    /// None means that all tries are used up.
    pub fn next_wait(&mut self, channel: &ChannelConfig) -> Option<Duration> {
        if self.short_tries < channel.short_tries {
            let longest = channel.short_wait.max(SHORTEST_TIMER);
            let wait = Backoff::new(FIRST_WAIT, longest).wait_without_jitter(self.quick_tries);
            if wait == longest {
                self.short_tries += 1;
            } else {
                self.quick_tries += 1;
            }
            return Some(wait);
        }
        self.long_tries += 1;
        (self.long_tries <= channel.long_tries).then(|| channel.long_wait.max(SHORTEST_TIMER))
    }
}

/// A moving average in which the newest value counts an eighth.
#[derive(Debug, Clone, Copy, Default)]
pub struct MovingAverage(Option<f64>);

impl MovingAverage {
    fn add(&mut self, value: f64) {
        self.0 = Some(
            self.0
                .map_or(value, |average| average + (value - average) / 8.0),
        );
    }

    pub fn get(self) -> u64 {
        self.0.unwrap_or(0.0).round() as u64
    }
}

#[derive(Debug, Default)]
pub struct Counters {
    pub messages: u64,
    pub bytes: u64,
    pub batches: u64,
    /// A wall time.
    pub last_batch_at: Option<u64>,
    pub batch_size: MovingAverage,
    pub transit_micros: MovingAverage,
    pub transit: Timing,
    pub dead_letters: u64,
    pub dropped: u64,
}

impl Counters {
    pub fn count_batch(&mut self, messages: u32, bytes: u64, wall: u64) {
        self.last_batch_at = Some(wall);
        self.messages += u64::from(messages);
        self.bytes += bytes;
        self.batches += 1;
        self.batch_size.add(messages.into());
    }

    pub fn note_transit(&mut self, now: Duration, took: Duration) {
        self.transit_micros.add(took.as_micros() as f64);
        self.transit.record(now, took);
    }
}
