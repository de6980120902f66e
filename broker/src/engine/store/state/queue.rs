//! The messages of one local queue, indexed so that no get or browse scans it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included};
use std::sync::Arc;

use keelmq_protocol::{CorrelId, Depths, Selector};
use keelmq_storage::Position;

use super::order::Order;
use super::selections::{Selection, SelectionId};
use super::{MessageStatus, Messages, Slot};
use crate::ids::QueueId;
use crate::journal::QueuePosition;
use crate::status::OFTEN_RETRIED;

/// Messages in the order of delivery.
#[derive(Debug, Default)]
struct Ordered {
    order: Order,
    by_correl_id: BTreeMap<(Arc<CorrelId>, QueuePosition), Slot>,
}

impl Ordered {
    fn insert(&mut self, slot: Slot, messages: &Messages) {
        self.order.insert(slot, |slot| messages[slot].place);
        if let Some(correl_id) = messages.correl_ids.get(&slot) {
            self.by_correl_id
                .insert((Arc::clone(correl_id), messages[slot].place), slot);
        }
    }

    fn remove(&mut self, slot: Slot, messages: &Messages) {
        self.order.remove(slot, |slot| messages[slot].place);
        if let Some(correl_id) = messages.correl_ids.get(&slot) {
            self.by_correl_id
                .remove(&(Arc::clone(correl_id), messages[slot].place));
        }
    }

    /// `status` is that of the messages which it holds.
    fn first(
        &self,
        status: MessageStatus,
        key: u32,
        selector: &Selector,
        messages: &Messages,
    ) -> Option<Slot> {
        match (&selector.message_id, &selector.correl_id) {
            (None, None) => self.order.first(),
            (None, correl_id) => self
                .after(QueuePosition(0), correl_id.as_ref(), 1, messages)
                .pop(),
            (Some(_), _) => by_message_id(key, selector, messages)
                .filter(|slot| messages[*slot].status == status)
                .min_by_key(|slot| messages[*slot].place),
        }
    }

    fn after(
        &self,
        place: QueuePosition,
        correl_id: Option<&CorrelId>,
        count: usize,
        messages: &Messages,
    ) -> Vec<Slot> {
        let Some(correl_id) = correl_id.cloned().map(Arc::new) else {
            return self
                .order
                .after(place, |slot| messages[slot].place)
                .take(count)
                .collect();
        };
        let range = (
            Excluded((Arc::clone(&correl_id), place)),
            Included((correl_id, QueuePosition(u64::MAX))),
        );
        self.by_correl_id
            .range(range)
            .map(|(_, slot)| *slot)
            .take(count)
            .collect()
    }
}

/// Invariant: each message is in the one collection that its status names, and its status and place
/// change only while it is in none.
#[derive(Debug)]
pub struct Queue {
    pub id: QueueId,
    ready: Ordered,
    expired: Ordered,
    /// Those that a browse shows, and a get cannot take.
    unavailable: Ordered,
    /// Those that only a listing shows.
    damaged: Ordered,
    /// Uncommitted puts, which nobody sees.
    pending: BTreeSet<Slot>,
    pub selections: BTreeMap<SelectionId, Selection>,
    pub depth: u64,
    /// Of its messages' bodies.
    pub bytes: u64,
    /// The messages that have left it since the start.
    pub departed: u64,
    /// The messages that have been retried on it [`OFTEN_RETRIED`] times or more, and are not parked.
    pub often_retried: u64,
    /// The messages that have a dead-letter header.
    pub dead_letters: u64,
    /// Whether it is among the state's touched queues.
    pub is_touched: bool,
    by_status: [u64; MessageStatus::COUNT],
    ready_by_priority: [u64; 10],
    /// By the priority of their places: all messages, and those whose key's order depends on their places.
    by_priority: [u64; 10],
    keyed_by_priority: [u64; 10],
    /// The end of the last record that made an older message deliverable, or defined the queue.
    pub released_at: Position,
    /// The end of the last record that changed the queue in any way.
    pub changed_at: Position,
}

impl Queue {
    pub fn new(id: QueueId) -> Self {
        Self {
            id,
            ready: Ordered::default(),
            expired: Ordered::default(),
            unavailable: Ordered::default(),
            damaged: Ordered::default(),
            pending: BTreeSet::new(),
            selections: BTreeMap::new(),
            depth: 0,
            bytes: 0,
            departed: 0,
            often_retried: 0,
            dead_letters: 0,
            is_touched: false,
            by_status: Default::default(),
            ready_by_priority: Default::default(),
            by_priority: Default::default(),
            keyed_by_priority: Default::default(),
            released_at: Position::default(),
            changed_at: Position::default(),
        }
    }

    pub fn link(&mut self, slot: Slot, messages: &Messages) {
        let status = messages[slot].status;
        match status {
            MessageStatus::Ready => self.ready.insert(slot, messages),
            MessageStatus::Expired => self.expired.insert(slot, messages),
            MessageStatus::Damaged => self.damaged.insert(slot, messages),
            MessageStatus::Pending => _ = self.pending.insert(slot),
            _ => self.unavailable.insert(slot, messages),
        }
        self.for_each_match(slot, messages, Selection::link);
        self.adjust_counts(slot, messages, 1);
    }

    pub fn unlink(&mut self, slot: Slot, messages: &Messages) {
        let status = messages[slot].status;
        match status {
            MessageStatus::Ready => self.ready.remove(slot, messages),
            MessageStatus::Expired => self.expired.remove(slot, messages),
            MessageStatus::Damaged => self.damaged.remove(slot, messages),
            MessageStatus::Pending => _ = self.pending.remove(&slot),
            _ => self.unavailable.remove(slot, messages),
        }
        self.for_each_match(slot, messages, Selection::unlink);
        self.adjust_counts(slot, messages, -1);
    }

    fn for_each_match(
        &mut self,
        slot: Slot,
        messages: &Messages,
        change: fn(&mut Selection, Slot, &Messages),
    ) {
        for id in messages.selections_of(slot) {
            if let Some(selection) = self.selections.get_mut(id) {
                change(selection, slot, messages);
            }
        }
    }

    fn adjust_counts(&mut self, slot: Slot, messages: &Messages, change: i64) {
        let entry = &messages[slot];
        let priority = usize::from(entry.place.priority()).min(9);
        let add = |count: &mut u64| *count = count.strict_add_signed(change);
        add(&mut self.depth);
        add(&mut self.by_status[entry.status as usize]);
        if entry.status == MessageStatus::Ready {
            add(&mut self.ready_by_priority[priority]);
        }
        if !matches!(entry.status, MessageStatus::Parked | MessageStatus::Expired)
            && messages.retries_here(slot) >= OFTEN_RETRIED
        {
            add(&mut self.often_retried);
        }
        if messages.dead_letter_header(slot).is_some() {
            add(&mut self.dead_letters);
        }
        if !entry.place.is_in_front() {
            add(&mut self.by_priority[priority]);
            if messages.keys.contains_key(&slot) && messages.headers.contains_key(&slot) {
                add(&mut self.keyed_by_priority[priority]);
            }
        }
    }

    /// The priority at which a new message comes behind all others.
    pub fn last_priority(&self) -> Option<u8> {
        (0..)
            .zip(self.by_priority)
            .find_map(|(priority, count)| (count > 0).then_some(priority))
    }

    /// The same, among the dead letters and the messages in transit that have a key.
    pub fn last_keyed_priority(&self) -> Option<u8> {
        (0..)
            .zip(self.keyed_by_priority)
            .find_map(|(priority, count)| (count > 0).then_some(priority))
    }

    pub fn count(&self, status: MessageStatus) -> u64 {
        self.by_status[status as usize]
    }

    /// The ready messages that are placed at this priority or above.
    pub fn ready_from(&self, priority: u8) -> u64 {
        self.ready_by_priority[priority.into()..].iter().sum()
    }

    pub fn uncommitted(&self) -> u64 {
        self.count(MessageStatus::Pending) + self.count(MessageStatus::Taken)
    }

    pub fn depths(&self) -> Depths {
        depths_of(|status| self.count(status))
    }

    /// The first of each priority, among those that can be seen. The oldest is one of them.
    pub fn heads(&self, messages: &Messages) -> impl Iterator<Item = Slot> {
        let starts = (0..=9)
            .map(|priority| QueuePosition::new(priority, 0))
            .chain([QueuePosition(0)])
            .filter(|_| self.depth > 0);
        starts
            .flat_map(move |start| {
                [&self.ready, &self.expired, &self.unavailable].map(|ordered| {
                    ordered
                        .order
                        .after(start, |slot| messages[slot].place)
                        .next()
                })
            })
            .flatten()
    }

    /// Some message, whatever its status.
    pub fn any(&self) -> Option<Slot> {
        let collections = [&self.ready, &self.expired, &self.unavailable, &self.damaged];
        collections
            .into_iter()
            .find_map(|ordered| ordered.order.first())
            .or(self.pending.first().copied())
    }

    /// Every message, whatever its status.
    pub fn slots(&self, messages: &Messages) -> Vec<Slot> {
        let of = |ordered: &Ordered| ordered.after(QueuePosition(0), None, usize::MAX, messages);
        [
            of(&self.ready),
            of(&self.expired),
            of(&self.unavailable),
            of(&self.damaged),
            self.pending.iter().copied().collect(),
        ]
        .concat()
    }

    /// The message that a reader with this selector takes. `key` is this queue's.
    pub fn first_ready(&self, key: u32, selector: &Selector, messages: &Messages) -> Option<Slot> {
        self.ready
            .first(MessageStatus::Ready, key, selector, messages)
    }

    /// The expired dead letter that a get takes if nothing is ready.
    pub fn first_expired(
        &self,
        key: u32,
        selector: &Selector,
        messages: &Messages,
    ) -> Option<Slot> {
        self.expired
            .first(MessageStatus::Expired, key, selector, messages)
    }

    /// The next `count` messages that a browse shows, or `with_damaged` that a listing shows.
    pub fn visible_after(
        &self,
        key: u32,
        place: QueuePosition,
        selector: &Selector,
        count: usize,
        with_damaged: bool,
        messages: &Messages,
    ) -> Vec<Slot> {
        let mut found: Vec<Slot> = if selector.message_id.is_some() {
            let is_shown = |slot: &Slot| match messages[*slot].status {
                MessageStatus::Pending => false,
                MessageStatus::Damaged => with_damaged,
                _ => true,
            };
            by_message_id(key, selector, messages)
                .filter(|slot| messages[*slot].place > place && is_shown(slot))
                .collect()
        } else {
            let collections = [&self.ready, &self.expired, &self.unavailable]
                .into_iter()
                .chain(with_damaged.then_some(&self.damaged));
            collections
                .flat_map(|ordered| {
                    ordered.after(place, selector.correl_id.as_ref(), count, messages)
                })
                .collect()
        };
        found.sort_by_key(|slot| messages[*slot].place);
        found.truncate(count);
        found
    }
}

pub fn depths_of(count: impl Fn(MessageStatus) -> u64) -> Depths {
    Depths {
        ready: count(MessageStatus::Ready),
        held: count(MessageStatus::Held)
            + count(MessageStatus::Taken)
            + count(MessageStatus::Bound),
        delayed: count(MessageStatus::Delayed),
        blocked: count(MessageStatus::Blocked),
        parked: count(MessageStatus::Parked) + count(MessageStatus::Expired),
    }
}

fn by_message_id(key: u32, selector: &Selector, messages: &Messages) -> impl Iterator<Item = Slot> {
    let candidates = selector
        .message_id
        .into_iter()
        .flat_map(move |id| messages.with_message_id(key, id));
    candidates.filter(move |slot| {
        let correl_id = messages.correl_ids.get(slot).map(Arc::as_ref);
        selector
            .correl_id
            .as_ref()
            .is_none_or(|wanted| Some(wanted) == correl_id)
    })
}
