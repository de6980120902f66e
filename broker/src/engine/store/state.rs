//! What the log describes: definitions, messages and open units of work.
//!
//! Invariant: this state changes durably only through [`State::apply`], which live operation and
//! recovery both call, and which depends only on the record and the state before it. Since compaction
//! moves records forward, a record may name a queue that is defined later, or a message that is gone.

mod bodies;
mod changes;
mod dedup;
mod growth;
mod keys;
mod linking;
mod links;
mod message_ids;
mod messages;
mod order;
mod pages;
mod queue;
mod release;
mod selections;
mod sessions;
mod tables;
mod units;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use bodies::{Chunk, ChunkedBody};
use bytes::Bytes;
pub use changes::OWN_FIELDS;

use foldhash::HashMap;
use growth::Growth;
use keelmq_protocol::Address;

use dedup::DedupEntries;
use keelmq_storage::{Extent, Position};
pub use links::Links;
pub use messages::{BodyLocation, Entry, MessageStatus, Messages, Slot};
pub use queue::{Queue, depths_of};
pub use selections::SelectionId;
use sessions::Sessions;
use slab::Slab;
use usage::Usage;
pub use usage::{UsageKind, packed};

use super::WORK_PER_HOLD;
use crate::engine::catalog::Catalog;
use crate::ids::{ChannelId, ObjectId, QueueId, UnitId};
use crate::journal::{ClockOffset, Envelope, Id, Prepared, QueuePosition, Record};
use crate::objects::{Attributes, Object};

/// A queue with at most this many messages is cleared at once.
const CLEARED_AT_ONCE: u64 = 1024;

/// Where the record that is being applied was put.
pub enum Stored {
    Log(Extent),
    /// Nowhere: only its body, if it has one, is kept.
    Memory(Bytes),
}

#[derive(Debug, Default)]
pub struct State {
    pub catalog: Catalog,
    pub queues: Slab<Queue>,
    queue_keys: HashMap<QueueId, u32>,
    pub messages: Messages,
    pub bodies: HashMap<Id, ChunkedBody>,
    maybe_unused: Vec<Id>,
    /// By topic and message, with the envelope for later copies.
    pub retained: BTreeMap<(Arc<str>, Id), Envelope>,
    /// Queues whose messages or definition have changed since the engine last looked.
    touched: Vec<QueueId>,
    /// The queue and the id of each trigger message that has gone since then.
    pub ended_triggers: Vec<(QueueId, Id)>,
    /// The messages and deduplication ids of each open unit of work. Some may be gone, or listed twice.
    pub units: BTreeMap<UnitId, Vec<Id>>,
    pub prepared: BTreeMap<UnitId, (Prepared, Option<Extent>)>,
    pub xids: BTreeMap<String, UnitId>,
    /// The messages of each key, oldest first.
    turns: BTreeMap<keys::Turn, Slot>,
    /// Delayed messages, soonest first.
    pub delayed: BTreeSet<(u64, Id)>,
    /// Parked messages, by the key of their queue.
    pub parked: BTreeSet<(u32, Id)>,
    /// The end of the last record that was applied.
    applied_to: Position,
    /// Queued messages that expire, soonest first.
    pub expiring: BTreeSet<(u64, Id)>,
    pub links: Links,
    pub sessions: Sessions,
    pub dedup: DedupEntries,
    /// Lets the messages for one queue share its name.
    destinations: BTreeSet<Arc<Address>>,
    pub usage: Usage,
    pub growth: Growth,
    /// The persistent messages that ask for reports.
    pub report_requests: u64,
    /// What copies of the persistent retained publications would take, which a new subscription may have to log.
    pub retained_bytes: u64,
    pub clock: ClockOffset,
    pub clock_record: Option<Extent>,
    /// The messages that became ready since the engine last looked.
    pub became_ready: Vec<Id>,
    /// The messages that were blocked, since the engine last looked, behind a predecessor that a unit of work has got.
    pub became_next_in_key: Vec<Id>,
    /// The messages that were added, changed or removed since this was last reset.
    pub work: usize,
    /// No live record lies in an earlier segment, by the word of a group's leader.
    pub released_before: u32,
    last_id: u64,
    last_selection: SelectionId,
}

impl State {
    /// Takes `count` ids, and returns the first.
    pub fn take_ids(&mut self, count: u64) -> Id {
        self.last_id += count;
        Id(self.last_id + 1 - count)
    }

    /// The id that is given out next.
    pub fn next_id(&self) -> u64 {
        self.last_id + 1
    }

    pub fn checkpoint(&self) -> Record {
        Record::Checkpoint {
            next_id: self.last_id + 1,
        }
    }

    pub fn queue_key(&self, queue: QueueId) -> u32 {
        self.queue_keys[&queue]
    }

    pub fn queue(&self, queue: QueueId) -> &Queue {
        &self.queues[self.queue_key(queue) as usize]
    }

    pub fn queue_of(&self, slot: Slot) -> &Queue {
        &self.queues[self.messages[slot].queue as usize]
    }

    /// Whether its time is over, and nothing has been done about that yet.
    pub fn is_expired(&self, slot: Slot, steady_time: u64) -> bool {
        self.messages
            .pending_expiry(slot)
            .is_some_and(|time| time <= steady_time)
    }

    /// The error says why a record cannot belong to this log.
    pub fn apply(&mut self, record: Record, stored: Stored) -> Result<(), String> {
        let logged = if let Stored::Log(extent) = stored {
            Some(extent)
        } else {
            None
        };
        let end = logged.map_or_else(Position::default, Extent::end);
        self.applied_to = self.applied_to.max(end);
        match record {
            Record::Checkpoint { next_id } => self.note_id(next_id.saturating_sub(1)),
            Record::Define {
                object,
                kind,
                name,
                attributes,
            } => {
                let attributes = Attributes::from_stored(kind, attributes)?;
                self.define(
                    Object {
                        logged,
                        ..Object::new(object, kind, name, attributes)
                    },
                    end,
                );
            }
            Record::Delete { object } => self.delete(object, end),
            Record::Clear { queue } => self.clear(queue, end),
            Record::Message { state, envelope } => self.insert(state, envelope, stored, end),
            Record::Chunk { body, index } => self.add_chunk(body, index, stored),
            Record::Remove { message } => {
                if let Some(slot) = self.messages.find(message) {
                    self.remove(slot, end);
                }
            }
            Record::Requeue { message, counts } => {
                if let Some(slot) = self.messages.find(message) {
                    self.change_fields(slot, end, |messages| messages.set_counts(slot, counts));
                }
            }
            Record::Prepare { unit, prepared } => self.prepare(unit, prepared, logged),
            Record::Take { message, unit } => {
                self.note_id(unit.0);
                if let Some(slot) = self.messages.find(message) {
                    self.set_status(slot, MessageStatus::Taken);
                    self.enlist(slot, unit);
                }
            }
            Record::Commit {
                unit,
                first_sequence,
                puts,
            } => self.commit(unit, first_sequence, puts, end),
            Record::Move {
                message,
                queue,
                place,
                header,
                counts,
            } => self.move_message(message, queue, place, header, counts, end),
            Record::Link { link, state } => self.set_link(link, state, logged),
            Record::Batch { link, batch, first } => self.begin_batch(link, batch, first),
            Record::Bind {
                link,
                message,
                number,
                place,
            } => self.bind(link, message, number, place),
            Record::Confirm {
                link,
                number,
                batch,
            } => self.confirm(link, number, batch, end),
            Record::Unbind { link } => self.unbind(link, end),
            Record::Receive {
                link,
                number,
                batch,
                unit,
                first_sequence,
                puts,
            } => {
                self.commit(unit, first_sequence, puts, end);
                self.confirm(link, number, batch, end);
            }
            Record::Expire { message } => {
                if let Some(slot) = self.messages.find(message) {
                    self.mark_expired(slot, end);
                }
            }
            Record::Clock(clock) => self.set_clock(clock, logged),
            Record::Release { before } => self.release_before(before),
            Record::EndGroup | Record::AbandonGroup => {}
            Record::Session { session, state } => self.set_session(session, state, logged),
            Record::EndSession { session } => self.end_session(session),
            Record::Dedup { id, entry } => self.set_dedup_entry(id, entry, logged),
            Record::Rollback { unit, counted } => self.roll_back(unit, counted, end),
        }
        Ok(())
    }

    pub fn set_place(&mut self, slot: Slot, status: MessageStatus, place: QueuePosition) {
        self.relink(slot, |messages| {
            messages[slot].status = status;
            messages[slot].place = place;
        });
        self.note_new_place(slot);
    }

    fn set_clock(&mut self, clock: ClockOffset, logged: Option<Extent>) {
        self.clock = clock;
        if let Some(extent) = logged {
            self.usage
                .replace(UsageKind::Other, self.clock_record.replace(extent), logged);
        }
    }

    fn note_id(&mut self, id: u64) {
        self.last_id = self.last_id.max(id);
    }

    fn ensure_queue(&mut self, queue: QueueId) -> u32 {
        *self
            .queue_keys
            .entry(queue)
            .or_insert_with(|| self.queues.insert(Queue::new(queue)) as u32)
    }

    fn mark_changed(&mut self, key: u32, end: Position) {
        let queue = &mut self.queues[key as usize];
        queue.changed_at = queue.changed_at.max(end);
    }

    /// Nothing on the queue is delivered before the log is synced to `end`.
    pub fn hold_back(&mut self, queue: QueueId, end: Position) {
        self.mark_released(self.queue_key(queue), end);
    }

    fn mark_released(&mut self, key: u32, end: Position) {
        self.mark_changed(key, end);
        let queue = &mut self.queues[key as usize];
        queue.released_at = queue.released_at.max(end);
    }

    fn define(&mut self, object: Object, end: Position) {
        self.note_id(object.id.0);
        let Object { id, logged, .. } = object;
        let replaced = self.catalog.insert(object);
        self.usage.replace(
            UsageKind::Definitions,
            replaced.as_ref().and_then(|old| old.logged),
            logged,
        );
        // Compaction's copy changes nothing, so nobody need wait for it.
        if replaced.is_some_and(|old| old.attributes == self.catalog[id].attributes) {
            return;
        }
        self.catalog.note_change(end);
        if let Some(queue) = self.catalog[id].as_queue() {
            let key = self.ensure_queue(queue.id);
            self.mark_released(key, end);
            self.touch_key(key);
        }
    }

    fn delete(&mut self, object: ObjectId, end: Position) {
        // In replay the object's definition may be gone already, so its type is unknown.
        let queue = QueueId(object.0);
        self.clear(queue, end);
        self.delete_links(ChannelId(object.0));
        if let Some(key) = self.queue_keys.remove(&queue) {
            self.queues.remove(key as usize);
        }
        let logged = self.catalog.remove(object).and_then(|old| old.logged);
        self.usage.replace(UsageKind::Definitions, logged, None);
        self.catalog.note_change(end);
    }

    /// A deep queue is replaced by an empty one, and [`Self::remove_cleared`] then takes the old one apart.
    fn clear(&mut self, id: QueueId, end: Position) {
        let Some(&key) = self.queue_keys.get(&id) else {
            return;
        };
        let old = &self.queues[key as usize];
        // One hold can delete many queues, as when a connection with temporary ones ends.
        if old.depth
            <= CLEARED_AT_ONCE.saturating_sub(self.work.saturating_sub(WORK_PER_HOLD) as u64)
        {
            while let Some(slot) = self.queues[key as usize].any() {
                self.remove(slot, end);
            }
            return;
        }
        let mut new = Queue::new(id);
        new.departed = old.departed + old.depth;
        new.released_at = old.released_at;
        new.changed_at = old.changed_at.max(end);
        let selections = std::mem::take(&mut self.queues[key as usize].selections);
        for (id, selection) in selections {
            new.selections.insert(id, selection.emptied());
        }
        let new_key = self.queues.insert(new) as u32;
        self.queue_keys.insert(id, new_key);
        self.touch_key(new_key);
        self.messages.mark_cleared(key);
    }

    /// Removes up to `count` messages of the queues that were cleared. The log already says that they are gone.
    pub fn remove_cleared(&mut self, count: usize) {
        for _ in 0..count {
            let Some(key) = self.messages.next_cleared_queue() else {
                return;
            };
            match self.queues[key as usize].any() {
                Some(slot) => self.remove(slot, Position::default()),
                None => {
                    self.queues.remove(key as usize);
                    self.messages.forget_cleared_queue();
                }
            }
        }
    }

    /// Without those that were cleared.
    pub fn all_queues(&self) -> impl Iterator<Item = &Queue> {
        let is_current =
            |(key, queue): &(usize, &Queue)| self.queue_keys.get(&queue.id) == Some(&(*key as u32));
        self.queues
            .iter()
            .filter(is_current)
            .map(|(_, queue)| queue)
    }
}
