//! Order by key: of a queue's messages with one key, only the oldest can be delivered.
//!
//! Invariant: a message's turn follows from its own state alone, so replay may meet messages in any order.

use std::sync::Arc;

use super::{MessageStatus, Slot, State};
use crate::ids::QueueId;
use crate::journal::Header;

/// A queue, a key, and the sequence of the message's place.
pub type Turn = (QueueId, Arc<str>, u64);

impl State {
    pub fn turn_of(&self, slot: Slot) -> Option<Turn> {
        let key = self.messages.keys.get(&slot)?;
        let entry = &self.messages[slot];
        let has_left_its_key = self
            .messages
            .failure(slot)
            .is_some_and(|failure| !failure.holds_key);
        let (queue, sequence) = match self.messages.headers.get(&slot) {
            _ if matches!(
                entry.status,
                MessageStatus::Pending | MessageStatus::Damaged
            ) =>
            {
                return None;
            }
            _ if self.messages.is_marked_expired(slot) => return None,
            // A channel keeps the order by itself, and would crawl at one message a round trip.
            Some(Header::Transit(_) | Header::Retained(_) | Header::Trigger(_)) => return None,
            Some(Header::Dead(header)) => header.backout.as_ref()?.held_turn?,
            None if has_left_its_key => return None,
            None => (self.queue_of(slot).id, entry.place.sequence()),
        };
        Some((queue, Arc::clone(key), sequence))
    }

    fn first_with_key(&self, (queue, key, _): &Turn) -> Option<Slot> {
        let ((found_queue, found_key, _), slot) =
            self.turns.range((*queue, Arc::clone(key), 0)..).next()?;
        (found_queue == queue && found_key == key).then_some(*slot)
    }

    /// The message just before this one in its key.
    pub fn predecessor(&self, slot: Slot) -> Option<Slot> {
        let turn = self.turn_of(slot)?;
        let ((queue, key, _), found) = self.turns.range(..&turn).next_back()?;
        (*queue == turn.0 && *key == turn.1).then_some(*found)
    }

    /// The same, if an open unit of work has got it.
    pub fn taken_predecessor(&self, slot: Slot) -> Option<Slot> {
        self.predecessor(slot)
            .filter(|found| self.messages[*found].status == MessageStatus::Taken)
    }

    /// The message just behind this one in its key.
    pub fn successor(&self, slot: Slot) -> Option<Slot> {
        let turn = self.turn_of(slot)?;
        let ((queue, key, _), found) = self.turns.range(&turn..).nth(1)?;
        (*queue == turn.0 && *key == turn.1).then_some(*found)
    }

    /// Whether a message of the queue may wait for the key of one that was cleared, and is not yet removed.
    pub fn may_be_blocked_by_cleared(&self, queue: QueueId) -> bool {
        // Only a dead letter can hold a key on another queue than its own.
        let holds_turns = |key: &u32| {
            let cleared = &self.queues[*key as usize];
            cleared.id == queue || cleared.last_keyed_priority().is_some()
        };
        self.messages.cleared_queues().iter().any(holds_turns)
            && self.queue(queue).count(MessageStatus::Blocked) > 0
    }

    pub(super) fn is_behind_its_key(&self, slot: Slot) -> bool {
        self.turn_of(slot)
            .is_some_and(|turn| self.first_with_key(&turn) != Some(slot))
            && !self.messages.headers.contains_key(&slot)
    }

    /// `slot` must be in no collection of its queue.
    pub(super) fn change_turn(&mut self, slot: Slot, old: Option<Turn>, new: Option<Turn>) {
        if old == new {
            return;
        }
        if let Some(old) = old {
            self.turns.remove(&old);
            if let Some(next) = self
                .first_with_key(&old)
                .filter(|next| self.messages[*next].status == MessageStatus::Blocked)
            {
                self.relink(next, |_| {});
                self.mark_released(self.messages[next].queue, self.applied_to);
            }
        }
        if let Some(new) = new {
            let former_first = self.first_with_key(&new);
            self.turns.insert(new.clone(), slot);
            if let Some(passed) = former_first.filter(|_| self.first_with_key(&new) == Some(slot)) {
                self.relink(passed, |_| {});
            }
        }
    }
}
