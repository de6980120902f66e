//! How far a message is suspected of killing its consumer.
//!
//! A client that dies cannot say which of its messages it was handling. So each is delivered more carefully the next
//! time, and no attempt is counted until one dies with a single message.
//!
//! The level is written in the message's last error. That keeps it across restarts and compaction with no record of
//! its own, shows it to an operator, and ends it as soon as a handler reports another error. On a full disk,
//! where an error may not grow, the level is kept in memory.

use std::time::Duration;

use super::redelivery;
use crate::engine::store::{Slot, Store};

/// The error of a message that a lost connection was counted against.
const CONSUMER_LEFT: &str = "Its consumer left while it held the message.";
/// The start of a suspect's last error, which the level follows. Logs hold this text, so it must not change.
const SUSPECTED: &str =
    "A consumer that had fetched it was lost, and no attempt was counted. Level of suspicion: ";
const FIRST_ISOLATION: Duration = Duration::from_secs(10);

/// From 1 the message lies in no buffer, and from 2 its connection gets nothing else from its queue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Suspicion(u8);

impl Suspicion {
    const UNBUFFERED: Self = Self(1);
    const ISOLATED: Self = Self(2);
    /// A client that still holds other messages at this level always will, so its loss counts all the same.
    pub const HIGHEST: Self = Self(6);

    pub fn of(store: &Store, slot: Slot) -> Self {
        if let Some(&level) = store.messages().unlogged_suspicions.get(&slot) {
            return Self(level);
        }
        let history = store.messages().histories.get(&slot);
        match history.and_then(|history| history.last_error.as_deref()) {
            None => Self(0),
            Some(CONSUMER_LEFT) => Self::ISOLATED,
            Some(error) => {
                let level = error
                    .strip_prefix(SUSPECTED)
                    .and_then(|level| level.parse().ok());
                Self(level.unwrap_or(0)).min(Self::HIGHEST)
            }
        }
    }

    pub fn is_raised(self) -> bool {
        self >= Self::UNBUFFERED
    }

    /// For how long after an offer the connection gets no other, unless it settles all that it holds.
    ///
    /// It has an end, because an application may settle nothing until it has a whole batch. It grows with each level,
    /// so that it comes to outlast any handler.
    pub fn isolation(self) -> Option<Duration> {
        let above = self.0.checked_sub(Self::ISOLATED.0)?;
        Some(FIRST_ISOLATION * 4u32.pow(above.into()))
    }
}

/// Returns a message uncounted, under more suspicion. `had_handler` says that it is known to have been in no buffer.
pub fn raise(store: &mut Store, slot: Slot, had_handler: bool) {
    let level = Suspicion(Suspicion::of(store, slot).0 + u8::from(had_handler));
    let level = level.clamp(Suspicion::UNBUFFERED, Suspicion::HIGHEST);
    redelivery::return_uncounted(store, slot, &format!("{SUSPECTED}{}", level.0));
    ensure(store, slot, level);
}

/// Counts a lost connection against a message.
pub fn blame(store: &mut Store, slot: Slot) {
    redelivery::back_out(store, slot, Some(CONSUMER_LEFT));
    ensure(store, slot, Suspicion::ISOLATED);
}

fn ensure(store: &mut Store, slot: Slot, level: Suspicion) {
    if Suspicion::of(store, slot) != level {
        store.keep_suspicion_in_memory(slot, level.0);
    }
}
