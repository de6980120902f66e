//! For each selector that readers use on a queue, the ready messages that match it.
//!
//! Properties lie on disk, so a backlog is tested by scans, away from the engine's lock. A new message is
//! tested as it is put, and no message is scanned twice unless its place changes.
//!
//! Invariant: every message in front of a selection's frontier has been tested, so the first match in front of
//! the frontier is the first of the whole queue.

use std::sync::Arc;
use std::time::Duration;

use super::order::Order;
use super::{MessageStatus, Messages, Slot, State};
use crate::ids::{Id, QueueId};
use crate::journal::{Envelope, QueuePosition};
use crate::selector::{Expression, Subject};

/// With this many matches ready, further messages stay untested. That bounds a selection's memory.
const MAX_READY: u64 = 4096;
/// What the tests of one put may cost, in the units of `Expression::cost`. Scans do the rest.
const COST_PER_PUT: u64 = 256 << 10;
/// This much of that cost takes about as long as a change to one message.
const COST_PER_WORK: u64 = 512;
/// One scan reads at most this many messages, and stops once it has `SCAN_BYTES`.
const SCAN_MESSAGES: usize = 512;
const SCAN_BYTES: u32 = 4 << 20;

/// An id is never reused, so a message may keep the id of a selection that has ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SelectionId(pub u64);

#[derive(Debug)]
pub struct Selection {
    pub expression: Arc<Expression>,
    /// The handles that read through it.
    pub users: u32,
    pub idle_since: Duration,
    ready: Order,
    /// The matches that are known, by their status.
    counts: [u64; MessageStatus::COUNT],
    /// For each rank of places: the place behind which messages are untested, if any are.
    untested_after: [Option<QueuePosition>; QueuePosition::RANKS],
    /// The same place for the scan that is under way.
    scanning_after: Option<QueuePosition>,
    /// Uncommitted puts from this id on were tested when they were put.
    tested_from: Id,
}

impl Selection {
    /// `next_id` is above the id of every message that exists.
    pub fn new(expression: Arc<Expression>, next_id: Id) -> Self {
        Self {
            expression,
            users: 0,
            idle_since: Duration::ZERO,
            ready: Order::default(),
            counts: Default::default(),
            untested_after: Default::default(),
            scanning_after: None,
            tested_from: next_id,
        }
    }

    /// For a queue that has been cleared.
    pub(super) fn emptied(self) -> Self {
        Self {
            users: self.users,
            idle_since: self.idle_since,
            scanning_after: self.scanning_after,
            ..Self::new(self.expression, self.tested_from)
        }
    }

    fn frontier(&self) -> Option<QueuePosition> {
        let untested = self.untested_after.iter().flatten().next();
        untested
            .into_iter()
            .chain(&self.scanning_after)
            .min()
            .copied()
    }

    /// Whether every message of the queue has been tested.
    pub fn is_complete(&self) -> bool {
        self.frontier().is_none()
    }

    /// The message that a reader takes next, once it is certain that no other match comes before it.
    pub fn first_ready(&self, messages: &Messages) -> Option<Slot> {
        let first = self.ready.first()?;
        let is_certain = self
            .frontier()
            .is_none_or(|frontier| messages[first].place <= frontier);
        is_certain.then_some(first)
    }

    pub fn count(&self, status: MessageStatus) -> u64 {
        self.counts[status as usize]
    }

    pub fn needs_scan(&self, messages: &Messages) -> bool {
        let runs_low = self.count(MessageStatus::Ready) < MAX_READY / 2
            || self.first_ready(messages).is_none();
        self.users > 0 && self.scanning_after.is_none() && !self.is_complete() && runs_low
    }

    /// Has a scan test the messages of this place's rank, from this place on.
    pub(super) fn rewind_to(&mut self, place: QueuePosition) {
        let before = QueuePosition::in_rank(place.rank(), place.sequence().saturating_sub(1));
        let untested = &mut self.untested_after[place.rank()];
        *untested = Some(untested.map_or(before, |old| old.min(before)));
    }

    /// Whether a message that arrives at this place is left to a scan.
    fn leaves_to_scan(&self, place: QueuePosition) -> bool {
        self.untested_after[place.rank()].is_some() || self.count(MessageStatus::Ready) >= MAX_READY
    }

    pub(super) fn link(&mut self, slot: Slot, messages: &Messages) {
        let status = messages[slot].status;
        self.counts[status as usize] += 1;
        if status == MessageStatus::Ready {
            self.ready.insert(slot, |slot| messages[slot].place);
        }
    }

    pub(super) fn unlink(&mut self, slot: Slot, messages: &Messages) {
        let status = messages[slot].status;
        self.counts[status as usize] -= 1;
        if status == MessageStatus::Ready {
            self.ready.remove(slot, |slot| messages[slot].place);
        }
    }
}

impl State {
    pub fn selection(&self, queue: QueueId, id: SelectionId) -> Option<&Selection> {
        let key = *self.queue_keys.get(&queue)?;
        self.queues[key as usize].selections.get(&id)
    }

    pub fn selection_mut(&mut self, queue: QueueId, id: SelectionId) -> Option<&mut Selection> {
        let key = *self.queue_keys.get(&queue)?;
        self.queues[key as usize].selections.get_mut(&id)
    }

    pub fn add_selection(&mut self, queue: QueueId, expression: Arc<Expression>) -> SelectionId {
        self.last_selection.0 += 1;
        let mut selection = Selection::new(expression, Id(self.next_id()));
        let key = self.queue_key(queue) as usize;
        for head in self.queues[key].heads(&self.messages) {
            selection.rewind_to(self.messages[head].place);
        }
        let selections = &mut self.queues[key].selections;
        selections.insert(self.last_selection, selection);
        self.last_selection
    }

    pub fn remove_selection(&mut self, queue: QueueId, id: SelectionId) {
        let key = self.queue_key(queue);
        self.queues[key as usize].selections.remove(&id);
    }

    /// Tests a new message, before it is linked.
    pub(super) fn test_new_message(&mut self, slot: Slot, envelope: &Envelope) {
        let entry = &self.messages[slot];
        let selections = &mut self.queues[entry.queue as usize].selections;
        if selections.is_empty() {
            return;
        }
        let subject = Subject::new(
            envelope,
            self.messages.message_id(slot),
            entry.priority,
            entry.is_persistent(),
        );
        let length = envelope.logged_length();
        let is_pending = entry.status == MessageStatus::Pending;
        let mut spent = 0;
        let mut matched = Vec::new();
        for (id, selection) in selections {
            let cost = selection.expression.cost(length);
            let is_affordable = spent + cost <= COST_PER_PUT;
            if is_pending && !is_affordable {
                selection.tested_from = Id(entry.id.0 + 1);
            } else if !is_pending && (!is_affordable || selection.leaves_to_scan(entry.place)) {
                selection.rewind_to(entry.place);
            } else {
                spent += cost;
                if selection.expression.selects(&subject) {
                    matched.push(*id);
                }
            }
        }
        self.work += (spent / COST_PER_WORK) as usize;
        if !matched.is_empty() {
            self.messages.selections.insert(slot, matched);
        }
    }

    /// For a put that its commit has just given a place.
    pub(super) fn note_committed(&mut self, slot: Slot) {
        let entry = &self.messages[slot];
        let mut surplus = Vec::new();
        for (id, selection) in &mut self.queues[entry.queue as usize].selections {
            let is_surplus = selection.count(MessageStatus::Ready) > MAX_READY
                && self.messages.selections_of(slot).contains(id);
            if is_surplus {
                selection.unlink(slot, &self.messages);
                surplus.push(*id);
            }
            if is_surplus || entry.id < selection.tested_from {
                selection.rewind_to(entry.place);
            }
        }
        if !surplus.is_empty()
            && let Some(mut ids) = self.messages.selections.remove(&slot)
        {
            ids.retain(|id| surplus.binary_search(id).is_err());
            self.messages.selections.insert(slot, ids);
        }
    }

    /// For a message that has come to a new place. Its envelope is not at hand.
    pub(super) fn note_new_place(&mut self, slot: Slot) {
        let entry = &self.messages[slot];
        for selection in self.queues[entry.queue as usize].selections.values_mut() {
            selection.rewind_to(entry.place);
        }
    }

    /// Takes the next messages to test. [`Self::end_scan`] must follow.
    pub fn begin_scan(&mut self, queue: QueueId, id: SelectionId) -> Vec<Slot> {
        let key = self.queue_key(queue);
        let contents = &mut self.queues[key as usize];
        let after = contents.selections[&id]
            .frontier()
            .expect("it needs a scan");
        let mut slots = contents.visible_after(
            key,
            after,
            &Default::default(),
            SCAN_MESSAGES + 1,
            false,
            &self.messages,
        );
        slots.retain(|slot| self.messages[*slot].place.rank() == after.rank());
        let mut bytes = 0;
        let fits = |slot: &&Slot| {
            let has_room = bytes < SCAN_BYTES;
            bytes += self.messages[**slot]
                .location
                .extent()
                .map_or(0, |extent| extent.length());
            has_room
        };
        let count = slots.iter().take(SCAN_MESSAGES).take_while(fits).count();
        let selection = contents.selections.get_mut(&id).expect("it was just used");
        selection.scanning_after = Some(after);
        selection.untested_after[after.rank()] =
            (count < slots.len()).then(|| self.messages[slots[count - 1]].place);
        slots.truncate(count);
        self.work += count;
        slots
    }

    /// `matches` is None if the messages could not be read, and must be scanned again.
    pub fn end_scan(&mut self, queue: QueueId, id: SelectionId, matches: Option<Vec<Id>>) {
        let Some(selection) = self.selection_mut(queue, id) else {
            return;
        };
        let after = selection.scanning_after.take().expect("a scan has begun");
        let Some(matches) = matches else {
            return selection.rewind_to(QueuePosition(after.0 + 1));
        };
        let key = self.queue_key(queue);
        let selections = &mut self.queues[key as usize].selections;
        for message in matches {
            let Some(slot) = self.messages.find(message) else {
                continue;
            };
            if self.messages[slot].queue != key || self.messages.selections_of(slot).contains(&id) {
                continue;
            }
            let mut ids = self.messages.selections.remove(&slot).unwrap_or_default();
            ids.retain(|id| selections.contains_key(id));
            ids.push(id);
            self.messages.selections.insert(slot, ids);
            let selection = selections.get_mut(&id).expect("it was just used");
            selection.link(slot, &self.messages);
            self.work += 1;
        }
    }
}
