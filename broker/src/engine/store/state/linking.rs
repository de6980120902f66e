//! Keeps each message in the indexes that its status calls for.
//!
//! Invariant: a message changes only while it is in none of them. For one that nobody holds, the status
//! is worked out here, from its failure, its key and its delay.

use super::{Entry, MessageStatus, Messages, Slot, State};
use crate::ids::QueueId;
use crate::journal::Header;

impl State {
    pub(super) fn relink(&mut self, slot: Slot, change: impl FnOnce(&mut Messages)) {
        let old_turn = self.turn_of(slot);
        self.unlink(slot);
        change(&mut self.messages);
        self.change_turn(slot, old_turn, self.turn_of(slot));
        self.link(slot);
    }

    /// A sender's delay is served on the queue that the message is for, and not on the way there.
    fn due_time(&self, slot: Slot) -> Option<u64> {
        let history = self.messages.histories.get(&slot)?;
        let has_failed = history.retries > 0 || self.messages[slot].backout_count > 0;
        history.due.filter(|_| {
            has_failed || !matches!(self.messages.headers.get(&slot), Some(Header::Transit(_)))
        })
    }

    pub(super) fn link(&mut self, slot: Slot) {
        let Entry { id, queue, .. } = self.messages[slot];
        if self.messages[slot].status.is_queued() {
            self.expiring
                .extend(self.messages.pending_expiry(slot).map(|time| (time, id)));
            self.messages[slot].status = if self.messages.failure(slot).is_some() {
                self.parked.insert((queue, id));
                MessageStatus::Parked
            } else if self.messages.is_marked_expired(slot) {
                MessageStatus::Expired
            } else if self.is_behind_its_key(slot) {
                if self.queues[queue as usize].count(MessageStatus::Taken) > 0
                    && self.taken_predecessor(slot).is_some()
                {
                    self.became_next_in_key.push(id);
                }
                MessageStatus::Blocked
            } else if let Some(due) = self.due_time(slot) {
                self.delayed.insert((due, id));
                MessageStatus::Delayed
            } else {
                self.became_ready.push(id);
                MessageStatus::Ready
            };
        }
        self.work += 1 + self.messages.selections_of(slot).len() / 8;
        self.touch_key(queue);
        self.queues[queue as usize].link(slot, &self.messages);
    }

    pub(super) fn unlink(&mut self, slot: Slot) {
        let entry = &self.messages[slot];
        self.queues[entry.queue as usize].unlink(slot, &self.messages);
        if let Some(time) = self.messages.pending_expiry(slot) {
            self.expiring.remove(&(time, entry.id));
        }
        match entry.status {
            MessageStatus::Parked => _ = self.parked.remove(&(entry.queue, entry.id)),
            MessageStatus::Delayed => {
                _ = self
                    .delayed
                    .remove(&(self.due_time(slot).expect("it is delayed"), entry.id))
            }
            _ => {}
        }
    }

    /// Has the engine look at a queue's triggers and events again.
    pub fn touch(&mut self, queue: QueueId) {
        if let Some(&key) = self.queue_keys.get(&queue) {
            self.touch_key(key);
        }
    }

    pub(super) fn touch_key(&mut self, key: u32) {
        let queue = &mut self.queues[key as usize];
        if !std::mem::replace(&mut queue.is_touched, true) {
            self.touched.push(queue.id);
        }
    }

    pub fn next_touched(&mut self) -> Option<QueueId> {
        let key = std::iter::from_fn(|| self.touched.pop())
            .find_map(|queue| self.queue_keys.get(&queue))?;
        let queue = &mut self.queues[*key as usize];
        queue.is_touched = false;
        Some(queue.id)
    }

    /// A change that the log need not know: a delivery, its uncounted return, or damage.
    pub fn set_status(&mut self, slot: Slot, status: MessageStatus) {
        self.relink(slot, |messages| messages[slot].status = status);
    }

    /// The log need not know: a delay that replay brings back is over at the first tick.
    pub fn end_delay(&mut self, slot: Slot) {
        self.relink(slot, |messages| {
            let mut counts = messages.counts(slot);
            counts.history.due = None;
            messages.set_counts(slot, counts);
        });
    }
}
