//! Keeps each message in the indexes that its status calls for.
//!
//! Invariant: a message changes only while it is in none of them. For one that nobody holds, the status
//! is worked out here, from its verdict, its key and its delay.

use super::{Messages, Slot, State, Status};
use crate::journal::Header;

impl State {
    pub(super) fn relink(&mut self, slot: Slot, change: impl FnOnce(&mut Messages)) {
        let old_turn = self.turn_of(slot);
        self.unlink(slot);
        change(&mut self.messages);
        self.change_turn(slot, old_turn, self.turn_of(slot));
        self.link(slot);
    }

    /// A delay is served on the queue that the message is for, and not on the way there.
    fn due_time(&self, slot: Slot) -> Option<u64> {
        let due = self.messages.histories.get(&slot)?.due;
        due.filter(|_| !matches!(self.messages.headers.get(&slot), Some(Header::Transit(_))))
    }

    pub(super) fn link(&mut self, slot: Slot) {
        let (id, queue) = (self.messages[slot].id, self.messages[slot].queue);
        if self.messages[slot].status.is_queued() {
            self.expiring.extend(self.messages.expiry_times.get(&slot).map(|time| (*time, id)));
            self.messages[slot].status = if self.messages.verdict(slot).is_some() {
                self.parked.insert(id);
                Status::Parked
            } else if self.is_behind_its_key(slot) {
                Status::Blocked
            } else if let Some(due) = self.due_time(slot) {
                self.delayed.insert((due, id));
                Status::Delayed
            } else {
                self.became_ready.push(id);
                Status::Ready
            };
        }
        self.queues[queue as usize].link(slot, &self.messages);
    }

    pub(super) fn unlink(&mut self, slot: Slot) {
        let entry = &self.messages[slot];
        self.queues[entry.queue as usize].unlink(slot, &self.messages);
        if let Some(time) = self.messages.expiry_times.get(&slot) {
            self.expiring.remove(&(*time, entry.id));
        }
        match entry.status {
            Status::Parked => _ = self.parked.remove(&entry.id),
            Status::Delayed => {
                _ = self.delayed.remove(&(self.due_time(slot).expect("it is delayed"), entry.id))
            }
            _ => {}
        }
    }

    /// A change that the log need not know: a delivery, its uncounted return, or damage.
    pub fn set_status(&mut self, slot: Slot, status: Status) {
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
