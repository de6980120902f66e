//! What every part of the engine may use: the time, randomness, timers, the broker's log, and news for other parts.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use keelmq_protocol::{MessageId, SessionId};

use super::api::ConnectionId;
use super::timers::{Timer, Timers};
use crate::ids::{ChannelId, Id, ObjectId, QueueId};
use crate::journal::DeadLetterHeader;
use crate::token_bucket::{Rate, TokenBucket};

/// An object gets one warning a second, so that a run of poison messages cannot flood the log.
const WARNING_RATE: Rate = Rate {
    interval: Duration::from_secs(1),
    burst: Duration::ZERO,
};

/// The time, as the driver reads it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Now {
    /// Microseconds since 1970.
    pub wall: u64,
    /// It never goes back. Timers run by it.
    pub uptime: Duration,
    /// How long the machine has been suspended. That time has passed, although `uptime` leaves it out.
    pub suspended: Duration,
}

impl Now {
    /// Microseconds by which the wall clock is ahead of real time. Only a step changes it.
    pub fn skew(self) -> i64 {
        self.wall as i64 - (self.uptime + self.suspended).as_micros() as i64
    }
}

/// A line for the broker's log.
#[derive(Debug)]
pub struct Notice {
    pub level: Level,
    pub text: String,
}

/// The last two also go to the audit log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Info,
    Warning,
    Change,
    Refusal,
}

/// What is counted for a queue or a subscription since the start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Counter {
    Expired,
    Retried,
    BackedOut,
    Slowed,
    Lapsed,
    Shed,
    Unstreamed,
    Copies,
    Skipped,
}

/// What a lower part has to tell a higher one. The facade passes it on after each operation.
#[derive(Debug)]
pub enum News {
    Counted(ObjectId, Counter),
    /// A handler or a channel has taken a message. `arrival` is an id from the moment at which it reached the queue.
    Sent {
        queue: QueueId,
        arrival: Id,
        /// The time since it was taken.
        ago: Duration,
    },
    /// The time that a consumer took over one message.
    Handled {
        queue: QueueId,
        took: Duration,
    },
    /// The time from the end of a channel's batch to its confirmation.
    Transited(Duration),
    QueueFull(QueueId),
    DeadLettered {
        queue: QueueId,
        message_id: MessageId,
        header: Arc<DeadLetterHeader>,
    },
    ChannelStopped {
        channel: ChannelId,
        why: Box<str>,
    },
    /// A trigger monitor could not run the worker of this queue.
    WorkerFailed {
        queue: QueueId,
        error: Box<str>,
    },
    Deleted(ObjectId),
}

#[derive(Debug)]
pub struct Env {
    now: Now,
    /// The driver seeds it, so that a run can be repeated.
    pub random: fastrand::Rng,
    pub timers: Timers,
    /// It begins the ids of the messages that the broker makes in this run.
    run_id: SessionId,
    last_connection: u64,
    notices: Vec<Notice>,
    warnings: HashMap<ObjectId, TokenBucket>,
    news: Vec<News>,
}

impl Env {
    pub fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            now: Now::default(),
            run_id: SessionId(random.u128(..).to_le_bytes()),
            random,
            timers: Timers::default(),
            last_connection: 0,
            notices: Vec::new(),
            warnings: HashMap::default(),
            news: Vec::new(),
        }
    }

    pub fn now(&self) -> Now {
        self.now
    }

    pub fn set_now(&mut self, now: Now) {
        self.now = now;
    }

    pub fn set_timer_after(&mut self, timer: Timer, wait: Duration) {
        self.timers.set(timer, self.now.uptime.saturating_add(wait));
    }

    pub fn own_message_id(&self, number: Id) -> MessageId {
        MessageId::new(self.run_id, number.0)
    }

    pub fn new_connection_id(&mut self) -> ConnectionId {
        self.last_connection += 1;
        ConnectionId(self.last_connection)
    }

    pub fn log(&mut self, level: Level, text: String) {
        self.notices.push(Notice { level, text });
    }

    /// Whether a warning about this object may be logged now.
    pub fn may_warn_about(&mut self, object: impl Into<ObjectId>) -> bool {
        self.warnings
            .entry(object.into())
            .or_default()
            .try_take(WARNING_RATE, self.now.uptime)
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub fn publish(&mut self, news: News) {
        if let News::Deleted(object) = &news {
            self.warnings.remove(object);
        }
        self.news.push(news);
    }

    pub fn count(&mut self, object: impl Into<ObjectId>, counter: Counter) {
        self.news.push(News::Counted(object.into(), counter));
    }

    /// Exchanges the news for an empty list, so that neither list is allocated again.
    pub fn swap_news(&mut self, empty: &mut Vec<News>) {
        std::mem::swap(&mut self.news, empty);
    }
}

/// Lets a burst of log lines through, and then one in each interval.
#[derive(Debug, Clone, Copy, Default)]
pub struct LineLimiter {
    bucket: TokenBucket,
    missed: u64,
}

impl LineLimiter {
    const BURST: u32 = 200;

    /// Returns how many lines it has left out since the last, or None to leave this one out.
    pub fn admit(&mut self, now: Duration, interval: Duration) -> Option<u64> {
        if self.bucket.try_take(
            Rate {
                interval,
                burst: interval * (Self::BURST - 1),
            },
            now,
        ) {
            Some(std::mem::take(&mut self.missed))
        } else {
            self.missed += 1;
            None
        }
    }
}
