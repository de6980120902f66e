//! Every stored message of every queue: a 48-byte entry, and side tables for what few messages have.

use std::hash::{BuildHasher, RandomState};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use foldhash::fast::FixedState;
use keelmq_protocol::{CorrelId, MessageId, Stamp};
use keelmq_storage::Extent;

use super::message_ids::{MessageIds, ShortId};
use super::pages::Pages;
use super::selections::SelectionId;
use super::tables::{Bucket, SlotIndex, SlotMap, SlotSet};
use crate::ids::{LinkId, UnitId};
use crate::journal::{
    Content, Counts, DeadLetterHeader, Envelope, Failure, Header, History, Id, MessageState,
    QueuePosition,
};

/// This many neighbouring ids share a part of the index, which keeps a queue's ends in the processor's cache.
/// A put takes two ids, so the messages of a plain backlog just fill a table of 2,048 buckets.
const IDS_PER_PART: u64 = 2 * 1792;

/// Where a message's entry lies. It is reused once the message is gone, so only an [`Id`] may be kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MessageStatus {
    Ready,
    /// Its delay or backoff is not over.
    Delayed,
    /// An earlier message has its key.
    Blocked,
    /// It has used up its attempts, and has nowhere to go.
    Parked,
    /// A dead letter that has expired. A get can take it, and a consumer cannot.
    Expired,
    /// Delivered, and not yet settled. The log does not know: after a restart it is ready.
    Held,
    /// Put in a unit of work that is still open.
    Pending,
    /// Got in a unit of work that is still open.
    Taken,
    /// Numbered by a channel, whose receiver may have it. Only that channel can settle it.
    Bound,
    /// Its record could not be read.
    Damaged,
}

impl MessageStatus {
    pub const COUNT: usize = Self::Damaged as usize + 1;

    /// Whether it is on its queue for all to see, and nobody has it.
    pub fn is_queued(self) -> bool {
        matches!(
            self,
            Self::Ready | Self::Delayed | Self::Blocked | Self::Parked | Self::Expired
        )
    }
}

/// Where a message's envelope and body are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BodyLocation {
    Persistent(Extent),
    Memory,
    /// Non-persistent, and in the log because memory was short.
    Spilled(Extent),
}

impl BodyLocation {
    pub fn extent(self) -> Option<Extent> {
        match self {
            Self::Persistent(extent) | Self::Spilled(extent) => Some(extent),
            Self::Memory => None,
        }
    }
}

#[derive(Debug)]
pub struct Entry {
    pub id: Id,
    pub place: QueuePosition,
    /// [`Messages::message_id`] gives the whole of it.
    short_id: ShortId,
    pub location: BodyLocation,
    /// The key of its queue in [`super::State::queues`].
    pub queue: u32,
    pub backout_count: u16,
    pub priority: u8,
    pub status: MessageStatus,
}

const _: () = assert!(size_of::<Entry>() == 48);

impl Entry {
    pub fn is_persistent(&self) -> bool {
        matches!(self.location, BodyLocation::Persistent(_))
    }
}

#[derive(Debug, Default)]
pub struct Messages {
    entries: Pages<Entry>,
    message_ids: MessageIds,
    by_id: SlotIndex,
    /// Keyed by queue too, since all copies of a publication have one id. It is built at its first use, a step at a
    /// time, because few applications ask for a message by id.
    by_message_id: SlotIndex,
    /// The slots below this are in that index. `usize::MAX` means that it is whole, and is kept so.
    indexed_below: usize,
    /// The keys of the queues that were cleared, and whose messages are still being removed.
    cleared_queues: Vec<u32>,
    /// Clients choose part of a message id, so its hash is keyed. No result depends on the key.
    keyed: RandomState,
    pub correl_ids: SlotMap<Arc<CorrelId>>,
    pub expiry_times: SlotMap<u64>,
    /// The unit of work of each message that is pending or taken.
    pub units: SlotMap<UnitId>,
    /// The link and the number of each bound message.
    pub bindings: SlotMap<(LinkId, u64)>,
    pub headers: SlotMap<Header>,
    /// The ids of chunked bodies.
    pub bodies: SlotMap<Id>,
    pub keys: SlotMap<Arc<str>>,
    pub histories: SlotMap<History>,
    /// Levels of suspicion that the log had no room for. They last until the message's counts next change.
    pub unlogged_suspicions: SlotMap<u8>,
    /// The envelopes of those that ask for reports, without their properties.
    pub report_requests: SlotMap<Box<Envelope>>,
    pub contents: SlotMap<Arc<Content>>,
    /// How often clients have declined each since the start.
    pub declines: SlotMap<u16>,
    /// Those that have an extension block.
    pub extended: SlotSet,
    /// The selections that a message is known to match.
    pub selections: SlotMap<Vec<SelectionId>>,
}

fn message_id_bucket(keyed: &RandomState, queue: u32, id: MessageId) -> Bucket {
    let hash = keyed.hash_one((queue, id));
    Bucket::of_random_hash(hash)
}

fn id_bucket(id: Id) -> Bucket {
    Bucket {
        part: id.0 / IDS_PER_PART,
        hash: FixedState::default().hash_one(id),
    }
}

impl Messages {
    pub fn message_id(&self, slot: Slot) -> MessageId {
        self.message_ids.get(self[slot].short_id)
    }

    pub fn counts(&self, slot: Slot) -> Counts {
        Counts {
            backouts: self[slot].backout_count,
            history: self.histories.get(&slot).cloned().unwrap_or_default(),
        }
    }

    pub fn set_counts(&mut self, slot: Slot, counts: Counts) {
        self[slot].backout_count = counts.backouts;
        self.unlogged_suspicions.remove(&slot);
        if counts.history == History::default() {
            self.histories.remove(&slot);
        } else {
            self.histories.insert(slot, counts.history);
        }
    }

    pub fn selections_of(&self, slot: Slot) -> &[SelectionId] {
        self.selections.get(&slot).map_or(&[], Vec::as_slice)
    }

    pub fn failure(&self, slot: Slot) -> Option<Failure> {
        self.histories.get(&slot)?.failure
    }

    /// The retries since the message came to its present queue.
    pub fn retries_here(&self, slot: Slot) -> u32 {
        let Some(history) = self.histories.get(&slot) else {
            return 0;
        };
        let earlier = self
            .dead_letter_header(slot)
            .and_then(|header| header.backout.as_ref());
        history
            .retries
            .saturating_sub(earlier.map_or(0, |earlier| earlier.retries))
    }

    /// Whether it waits for an operator, as a dead letter or parked.
    pub fn is_set_aside(&self, slot: Slot) -> bool {
        self.dead_letter_header(slot).is_some() || self.failure(slot).is_some()
    }

    /// Whether it has expired, and stays because it is set aside.
    pub fn is_marked_expired(&self, slot: Slot) -> bool {
        self.expiry_times.get(&slot) == Some(&Stamp::EXPIRED)
    }

    /// The time at which it is yet to be discarded or marked.
    pub fn pending_expiry(&self, slot: Slot) -> Option<u64> {
        self.expiry_times
            .get(&slot)
            .copied()
            .filter(|time| *time != Stamp::EXPIRED)
    }

    pub fn dead_letter_header(&self, slot: Slot) -> Option<&DeadLetterHeader> {
        if let Header::Dead(header) = self.headers.get(&slot)? {
            Some(header)
        } else {
            None
        }
    }

    /// Adds a message that has no counts yet, and nothing in the side tables.
    pub fn insert(
        &mut self,
        state: &MessageState,
        location: BodyLocation,
        queue: u32,
        status: MessageStatus,
    ) -> Slot {
        let entry = Entry {
            id: state.id,
            place: state.place,
            short_id: self.message_ids.insert(state.message_id),
            location,
            queue,
            backout_count: 0,
            priority: state.priority,
            status,
        };
        let slot =
            Slot(u32::try_from(self.entries.insert(entry)).expect("puts are refused before this"));
        self.by_id
            .insert(slot, |slot| id_bucket(self.entries[slot.0 as usize].id));
        self.index_message_id(slot);
        slot
    }

    fn index_message_id(&mut self, slot: Slot) {
        if (slot.0 as usize) < self.indexed_below {
            self.by_message_id.insert(slot, |slot| {
                let entry = &self.entries[slot.0 as usize];
                message_id_bucket(
                    &self.keyed,
                    entry.queue,
                    self.message_ids.get(entry.short_id),
                )
            });
        }
    }

    fn unindex_message_id(&mut self, slot: Slot) {
        if (slot.0 as usize) < self.indexed_below {
            let bucket = message_id_bucket(&self.keyed, self[slot].queue, self.message_id(slot));
            self.by_message_id.remove(slot, bucket);
        }
    }

    pub fn has_message_id_index(&self) -> bool {
        self.indexed_below == usize::MAX
    }

    /// Adds up to `count` more slots to the index by message id.
    pub fn build_message_id_index(&mut self, count: usize) {
        let start = self.indexed_below;
        let end = start.saturating_add(count).min(self.entries.capacity());
        self.indexed_below = if end == self.entries.capacity() {
            usize::MAX
        } else {
            end
        };
        for key in start..end {
            if self.entries.contains(key) {
                self.index_message_id(Slot(key as u32));
            }
        }
    }

    /// From now on, [`Self::find`] treats the queue's messages as gone.
    pub(super) fn mark_cleared(&mut self, queue: u32) {
        self.cleared_queues.push(queue);
    }

    pub(super) fn cleared_queues(&self) -> &[u32] {
        &self.cleared_queues
    }

    pub fn next_cleared_queue(&self) -> Option<u32> {
        self.cleared_queues.last().copied()
    }

    pub(super) fn forget_cleared_queue(&mut self) {
        self.cleared_queues.pop();
    }

    pub fn change_queue(&mut self, slot: Slot, queue: u32) {
        self.unindex_message_id(slot);
        self[slot].queue = queue;
        self.selections.remove(&slot);
        self.index_message_id(slot);
    }

    pub fn remove(&mut self, slot: Slot) -> (Entry, Option<Arc<Content>>) {
        self.unindex_message_id(slot);
        let entry = self.entries.remove(slot.0 as usize);
        self.by_id.remove(slot, id_bucket(entry.id));
        self.message_ids.remove(entry.short_id);
        self.correl_ids.remove(&slot);
        self.expiry_times.remove(&slot);
        self.units.remove(&slot);
        self.bindings.remove(&slot);
        self.headers.remove(&slot);
        self.bodies.remove(&slot);
        self.keys.remove(&slot);
        self.histories.remove(&slot);
        self.unlogged_suspicions.remove(&slot);
        self.report_requests.remove(&slot);
        self.extended.remove(slot);
        self.declines.remove(&slot);
        self.selections.remove(&slot);
        let content = self.contents.remove(&slot);
        (entry, content)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn find(&self, id: Id) -> Option<Slot> {
        let slot = self
            .by_id
            .candidates(id_bucket(id))
            .find(|slot| self[*slot].id == id)?;
        (!self.cleared_queues.contains(&self[slot].queue)).then_some(slot)
    }

    /// In no particular order.
    pub fn with_message_id(&self, queue: u32, message_id: MessageId) -> impl Iterator<Item = Slot> {
        assert!(
            self.has_message_id_index(),
            "a request that names a message id waits for the index"
        );
        self.by_message_id
            .candidates(message_id_bucket(&self.keyed, queue, message_id))
            .filter(move |slot| (self[*slot].queue, self.message_id(*slot)) == (queue, message_id))
    }
}

impl Index<Slot> for Messages {
    type Output = Entry;

    fn index(&self, slot: Slot) -> &Entry {
        &self.entries[slot.0 as usize]
    }
}

impl IndexMut<Slot> for Messages {
    fn index_mut(&mut self, slot: Slot) -> &mut Entry {
        &mut self.entries[slot.0 as usize]
    }
}
