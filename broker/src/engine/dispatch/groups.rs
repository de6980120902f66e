//! Lets one unit of work get several messages of one key, as a JMS application does with a message group.
//!
//! A key's next message normally waits until its predecessor is gone. Here it goes to the consumer whose open unit
//! has got that predecessor. Only consumers with a window are served so: they have one handler, and one unit at a time.
//!
//! Invariant: such a message is acknowledged only in the unit that has its predecessor, or once that is gone.

use std::collections::VecDeque;

use foldhash::HashMap;
use keelmq_protocol::{Reason, Refusal};

use super::Dispatcher;
use crate::engine::api::{Call, ConnectionId};
use crate::engine::store::{MessageStatus, Slot, Store, Wanted};
use crate::ids::{Id, QueueId, UnitId};

/// What one consumer has got in its latest unit of work.
#[derive(Debug, Default)]
pub(super) struct Groups {
    unit: Option<UnitId>,
    /// Those that have a key.
    taken: Vec<Id>,
    /// Their successors, which wait for the consumer's credit.
    next: VecDeque<Id>,
}

impl Groups {
    pub fn forget(&mut self, consumer: Call, key_holders: &mut HashMap<Id, Call>) {
        for message in self.taken.drain(..) {
            // After a rollback another consumer may have got the message.
            if key_holders.get(&message) == Some(&consumer) {
                key_holders.remove(&message);
            }
        }
        self.next.clear();
    }
}

/// Refuses the acknowledgement of a message that would overtake its predecessor, whose unit was rolled back.
pub fn check_key_order(store: &Store, slot: Slot, unit: Option<UnitId>) -> Result<(), Refusal> {
    let messages = store.messages();
    match store.state().predecessor(slot) {
        Some(before) if unit.is_none() || messages.units.get(&before) != unit.as_ref() => {
            let text = "An earlier message with the same key is not yet committed, so this one went back to its queue. Receive both again.";
            Err(Refusal::new(Reason::LEASE_LOST, text))
        }
        _ => Ok(()),
    }
}

impl Dispatcher {
    /// For a message that a consumer has just acknowledged in a unit of work.
    pub fn note_got_in_unit(&mut self, store: &mut Store, call: Call, slot: Slot) {
        let unit = store.messages().units.get(&slot).copied();
        let Some(window) = self.window(call) else {
            return;
        };
        let mut groups = std::mem::take(&mut window.groups);
        let key_holders = &mut self.queue(store.queue_of(slot)).key_holders;
        if groups.unit != unit {
            groups.forget(call, key_holders);
            groups.unit = unit;
        }
        let messages = store.messages();
        if messages.keys.contains_key(&slot) {
            key_holders.insert(messages[slot].id, call);
            groups.taken.push(messages[slot].id);
            groups
                .next
                .extend(store.state().successor(slot).map(|next| messages[next].id));
        }
        self.window(call).expect("it was just used").groups = groups;
        self.serve_key_holder(store, call);
    }

    /// For a connection that is about to end. A consumer with an open unit was working on that unit's messages.
    pub(super) fn note_open_units(&mut self, store: &Store, connection: ConnectionId) {
        let numbers: Vec<u64> = self.recipient(connection).readers.keys().copied().collect();
        for number in numbers {
            let unit = self
                .window(Call { connection, number })
                .and_then(|window| window.groups.unit);
            if unit.is_some_and(|unit| store.state().units.contains_key(&unit)) {
                self.recipient(connection).ended_in_unit.insert(number);
            }
        }
    }

    pub(super) fn offer_to_key_holder(&mut self, store: &mut Store, message: Id) {
        let Some(slot) = store.messages().find(message) else {
            return;
        };
        if let Some(before) = store.state().taken_predecessor(slot)
            && let Some(readers) = self.queues.get(&store.queue_of(slot))
            && let Some(&call) = readers.key_holders.get(&store.messages()[before].id)
            && let Some(window) = self.window(call)
        {
            window.groups.next.push_back(message);
            self.serve_key_holder(store, call);
        }
    }

    pub(super) fn serve_key_holders(&mut self, store: &mut Store, queue: QueueId) {
        let readers = self.queue(queue);
        if !readers.key_holders.is_empty() {
            for call in readers.consumers.values().copied().collect::<Vec<_>>() {
                self.serve_key_holder(store, call);
            }
        }
    }

    /// Delivers the successors that wait for this consumer, as far as its credit and MAXRATE allow.
    pub(super) fn serve_key_holder(&mut self, store: &mut Store, call: Call) {
        while let Some(&message) = self
            .window(call)
            .and_then(|window| window.groups.next.front())
        {
            let reader = self.reader(call).expect("it has a window");
            let queue = reader.handle.queue;
            let wanted = reader.handle.wanted.clone();
            if reader.turn.is_none() {
                return;
            }
            let unit = self.window(call).and_then(|window| window.groups.unit);
            let slot = store
                .messages()
                .find(message)
                .filter(|slot| is_next_in_unit(store, *slot, unit));
            let slot = match slot {
                Some(slot) if matches(store, slot, &wanted) => Some(slot),
                Some(_) if store.awaits_scan(queue, &wanted) => return,
                _ => None,
            };
            if let Some(slot) = slot
                && (!self.has_token(store, queue) || !self.may_offer(store, call, queue, slot))
            {
                return;
            }
            self.window(call)
                .expect("it has a window")
                .groups
                .next
                .pop_front();
            if let Some(slot) = slot {
                self.deliver(store, call, slot);
            }
        }
    }
}

/// Whether the message waits for nothing but a predecessor that this unit has got.
fn is_next_in_unit(store: &Store, slot: Slot, unit: Option<UnitId>) -> bool {
    let messages = store.messages();
    let due = messages
        .histories
        .get(&slot)
        .and_then(|history| history.due);
    let before = store.state().taken_predecessor(slot);
    messages[slot].status == MessageStatus::Blocked
        && !store.is_expired(slot)
        && due.is_none_or(|due| due <= store.steady_time())
        && before.is_some_and(|before| messages.units.get(&before) == unit.as_ref())
}

fn matches(store: &Store, slot: Slot, wanted: &Wanted) -> bool {
    let messages = store.messages();
    match wanted {
        Wanted::Ids(ids) => {
            ids.correl_id.is_none()
                || ids.correl_id.as_ref() == messages.correl_ids.get(&slot).map(|id| &**id)
        }
        Wanted::Selection(id) => messages.selections_of(slot).contains(id),
    }
}
