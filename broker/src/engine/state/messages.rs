//! Every stored message of every queue: a 64-byte entry, and side tables for what few messages have.

use std::cell::OnceCell;
use std::hash::{BuildHasher, RandomState};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use foldhash::fast::FixedState;
use hashbrown::HashTable;
use keelmq_protocol::{CorrelId, MessageId};
use keelmq_storage::Extent;

use super::pages::Pages;
use crate::journal::{Counts, Death, Envelope, Header, History, Id, Place, Verdict};

/// The tables give their memory back when they empty, if they have grown past this.
const KEPT_CAPACITY: usize = 1 << 16;

/// Where a message's entry lies. It is reused once the message is gone, so only an [`Id`] may be kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Ready,
    /// Its delay or backoff is not over.
    Delayed,
    /// An earlier message has its key.
    Blocked,
    /// It has failed for good, and has nowhere to go.
    Parked,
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

impl Status {
    /// Whether it is on its queue for all to see, and nobody has it.
    pub fn is_queued(self) -> bool {
        matches!(self, Self::Ready | Self::Delayed | Self::Blocked | Self::Parked)
    }
}

/// Where a message's envelope and body are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Home {
    Persistent(Extent),
    Memory,
    /// Non-persistent, and in the log because memory was short.
    Spilled(Extent),
}

impl Home {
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
    pub place: Place,
    pub message_id: MessageId,
    pub home: Home,
    /// The key of its queue in [`super::State::queues`].
    pub queue: u32,
    pub backout_count: u16,
    pub priority: u8,
    pub status: Status,
}

const _: () = assert!(size_of::<Entry>() == 64);

impl Entry {
    pub fn is_persistent(&self) -> bool {
        matches!(self.home, Home::Persistent(_))
    }

    fn hash_message_id(&self, keyed: &RandomState) -> u64 {
        hash_message_id(keyed, self.queue, self.message_id)
    }
}

/// The envelope and body of a message that is in memory alone.
#[derive(Debug)]
pub struct Content {
    pub envelope: Envelope,
    pub body: Bytes,
}

impl Content {
    /// Roughly the memory that it takes.
    pub fn cost(&self) -> usize {
        const PER_PROPERTY: usize = 128;
        let Envelope { properties, content_type, .. } = &self.envelope;
        let properties = properties.iter().map(|(name, value)| PER_PROPERTY + name.len() + value.len());
        size_of::<Self>()
            + self.body.len()
            + content_type.as_ref().map_or(0, String::len)
            + properties.sum::<usize>()
    }
}

#[derive(Debug, Default)]
pub struct Messages {
    entries: Pages<Entry>,
    by_id: HashTable<Slot>,
    /// By queue too, since all copies of a publication have one id. It is built at its first use,
    /// because few applications ask for a message by id.
    by_message_id: OnceCell<HashTable<Slot>>,
    /// Clients choose part of a message id, so its hash is keyed. No result depends on the key.
    keyed: RandomState,
    pub correl_ids: HashMap<Slot, Arc<CorrelId>>,
    pub expiry_times: HashMap<Slot, u64>,
    /// The unit of work of each message that is pending or taken.
    pub units: HashMap<Slot, Id>,
    /// The link and the number of each bound message.
    pub bindings: HashMap<Slot, (Id, u64)>,
    pub headers: HashMap<Slot, Header>,
    /// The ids of chunked bodies.
    pub bodies: HashMap<Slot, Id>,
    pub keys: HashMap<Slot, Arc<str>>,
    pub histories: HashMap<Slot, History>,
    /// The envelopes of those that ask for reports, without their properties.
    pub report_requests: HashMap<Slot, Box<Envelope>>,
    pub contents: HashMap<Slot, Arc<Content>>,
}

fn hash_message_id(keyed: &RandomState, queue: u32, id: MessageId) -> u64 {
    keyed.hash_one((queue, id))
}

fn hash_id(id: Id) -> u64 {
    FixedState::default().hash_one(id)
}

/// Most tables are empty most of the time, and then cost no hash.
fn forget<T>(table: &mut HashMap<Slot, T>, slot: Slot) -> Option<T> {
    if table.is_empty() { None } else { table.remove(&slot) }
}

impl Messages {
    pub fn counts(&self, slot: Slot) -> Counts {
        Counts {
            backouts: self[slot].backout_count,
            history: self.histories.get(&slot).cloned().unwrap_or_default(),
        }
    }

    pub fn set_counts(&mut self, slot: Slot, Counts { backouts, history }: Counts) {
        self[slot].backout_count = backouts;
        if history == History::default() {
            forget(&mut self.histories, slot)
        } else {
            self.histories.insert(slot, history)
        };
    }

    pub fn verdict(&self, slot: Slot) -> Option<Verdict> {
        self.histories.get(&slot)?.verdict
    }

    pub fn death(&self, slot: Slot) -> Option<&Death> {
        if let Header::Dead(death) = self.headers.get(&slot)? { Some(death) } else { None }
    }

    pub fn insert(&mut self, entry: Entry) -> Slot {
        let id = entry.id;
        let slot = Slot(u32::try_from(self.entries.insert(entry)).expect("puts are refused before this"));
        self.by_id.insert_unique(hash_id(id), slot, |slot| hash_id(self.entries[slot.0 as usize].id));
        self.index_message_id(slot);
        slot
    }

    fn index_message_id(&mut self, slot: Slot) {
        let Some(index) = self.by_message_id.get_mut() else { return };
        let hash = |slot: &Slot| self.entries[slot.0 as usize].hash_message_id(&self.keyed);
        index.insert_unique(hash(&slot), slot, hash);
    }

    fn unindex_message_id(&mut self, slot: Slot) {
        let Some(index) = self.by_message_id.get_mut() else { return };
        let hash = self.entries[slot.0 as usize].hash_message_id(&self.keyed);
        index.find_entry(hash, |other| *other == slot).expect("every entry is indexed").remove();
    }

    pub fn change_queue(&mut self, slot: Slot, queue: u32) {
        self.unindex_message_id(slot);
        self[slot].queue = queue;
        self.index_message_id(slot);
    }

    pub fn remove(&mut self, slot: Slot) -> (Entry, Option<Arc<Content>>) {
        self.unindex_message_id(slot);
        let entry = self.entries.remove(slot.0 as usize);
        self.by_id
            .find_entry(hash_id(entry.id), |other| *other == slot)
            .expect("every entry is indexed")
            .remove();
        forget(&mut self.correl_ids, slot);
        forget(&mut self.expiry_times, slot);
        forget(&mut self.units, slot);
        forget(&mut self.bindings, slot);
        forget(&mut self.headers, slot);
        forget(&mut self.bodies, slot);
        forget(&mut self.keys, slot);
        forget(&mut self.histories, slot);
        forget(&mut self.report_requests, slot);
        let content = forget(&mut self.contents, slot);
        if self.entries.len() == 0 && self.by_id.capacity() > KEPT_CAPACITY {
            *self = Self { keyed: self.keyed.clone(), ..Self::default() };
        }
        (entry, content)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn find(&self, id: Id) -> Option<Slot> {
        self.by_id.find(hash_id(id), |slot| self[*slot].id == id).copied()
    }

    /// In no particular order.
    pub fn with_message_id(&self, queue: u32, message_id: MessageId) -> impl Iterator<Item = Slot> {
        let index = self.by_message_id.get_or_init(|| {
            let mut index = HashTable::with_capacity(self.len());
            let hash = |slot: &Slot| self[*slot].hash_message_id(&self.keyed);
            for slot in self.entries.keys().map(|key| Slot(key as u32)) {
                index.insert_unique(hash(&slot), slot, hash);
            }
            index
        });
        let candidates = index.iter_hash(hash_message_id(&self.keyed, queue, message_id));
        candidates
            .copied()
            .filter(move |slot| (self[*slot].queue, self[*slot].message_id) == (queue, message_id))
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
