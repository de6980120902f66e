//! The one queue of deadlines in uptime.
//!
//! Expiry times, delays and deduplication windows are not here. They are part of the log's state, in steady time.

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::HashMap;

use super::api::{Call, ConnectionId};
use crate::ids::{ChannelId, QueueId};

/// What is to happen at a deadline. Each has one deadline at most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Timer {
    /// A delivery's lease runs out.
    Lease {
        connection: ConnectionId,
        delivery: u64,
    },
    /// MAXRATE allows the queue another delivery.
    Rate(QueueId),
    /// A consumer has waited long enough beside a suspect of this queue.
    Isolation(QueueId),
    /// A selection of this queue has had no reader for too long.
    IdleSelections(QueueId),
    /// A consumer has had a full window, and has settled nothing, for too long.
    Window(Call),
    /// A waiting get gives up.
    Get(Call),
    /// The queue's triggering is looked at again.
    Trigger(QueueId),
    /// The channel tries to connect again.
    Channel(ChannelId),
    ChannelConnection(ConnectionId),
    /// The session that has been without its client for longest ends.
    OldestSession,
    /// Parked messages get another chance to move.
    Unpark,
    /// More deduplication ids are shortened to a new DEDUPINT.
    DedupReview,
}

#[derive(Debug, Default)]
pub struct Timers {
    queue: BTreeSet<(Duration, Timer)>,
    deadlines: HashMap<Timer, Duration>,
}

impl Timers {
    pub fn set(&mut self, timer: Timer, deadline: Duration) {
        if let Some(old) = self.deadlines.insert(timer, deadline) {
            self.queue.remove(&(old, timer));
        }
        self.queue.insert((deadline, timer));
    }

    /// An earlier deadline stays. Its owner then sets the next.
    pub fn set_unless_earlier(&mut self, timer: Timer, deadline: Duration) {
        if self
            .deadlines
            .get(&timer)
            .is_none_or(|earlier| deadline < *earlier)
        {
            self.set(timer, deadline);
        }
    }

    pub fn is_set(&self, timer: Timer) -> bool {
        self.deadlines.contains_key(&timer)
    }

    pub fn cancel(&mut self, timer: Timer) {
        if let Some(deadline) = self.deadlines.remove(&timer) {
            self.queue.remove(&(deadline, timer));
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.queue.first().map(|(deadline, _)| *deadline)
    }

    /// Removes and returns the first timer that is due.
    pub fn take_due(&mut self, now: Duration) -> Option<Timer> {
        let &(_, timer) = self
            .queue
            .first()
            .filter(|(deadline, _)| *deadline <= now)?;
        self.cancel(timer);
        Some(timer)
    }
}
