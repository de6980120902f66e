//! Hash tables in many parts, so that growing never rehashes more than a small share of a deep backlog at once.

use foldhash::HashMap;
use hashbrown::HashTable;

use super::Slot;

const PARTS: usize = 256;
/// This many neighbouring slots share a part of a [`SlotMap`].
const SLOTS_PER_PART: u32 = 8192;

/// A value for some of the messages.
#[derive(Debug)]
pub struct SlotMap<T> {
    parts: Vec<HashMap<Slot, T>>,
    len: usize,
}

impl<T> Default for SlotMap<T> {
    fn default() -> Self {
        Self {
            parts: Vec::new(),
            len: 0,
        }
    }
}

fn part_of(slot: Slot) -> usize {
    (slot.0 / SLOTS_PER_PART) as usize
}

impl<T> SlotMap<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn get(&self, slot: &Slot) -> Option<&T> {
        self.parts.get(part_of(*slot))?.get(slot)
    }

    pub fn contains_key(&self, slot: &Slot) -> bool {
        self.get(slot).is_some()
    }

    pub fn insert(&mut self, slot: Slot, value: T) -> Option<T> {
        let part = part_of(slot);
        if part >= self.parts.len() {
            self.parts.resize_with(part + 1, HashMap::default);
        }
        let old = self.parts[part].insert(slot, value);
        self.len += usize::from(old.is_none());
        old
    }

    pub fn remove(&mut self, slot: &Slot) -> Option<T> {
        // Most tables are empty most of the time, and then cost no hash.
        let part = self
            .parts
            .get_mut(part_of(*slot))
            .filter(|part| !part.is_empty())?;
        let old = part.remove(slot)?;
        self.len -= 1;
        if part.is_empty() && part_of(*slot) > 0 {
            *part = HashMap::default();
        }
        Some(old)
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (&Slot, &T)> {
        self.parts.iter().flatten()
    }
}

impl<T> Extend<(Slot, T)> for SlotMap<T> {
    fn extend<I: IntoIterator<Item = (Slot, T)>>(&mut self, values: I) {
        for (slot, value) in values {
            self.insert(slot, value);
        }
    }
}

impl<T> std::ops::Index<&Slot> for SlotMap<T> {
    type Output = T;

    fn index(&self, slot: &Slot) -> &T {
        self.get(slot).expect("the message has this value")
    }
}

/// One bit for each message.
#[derive(Debug, Default)]
pub struct SlotSet(Vec<u64>);

impl SlotSet {
    fn word_and_bit(slot: Slot) -> (usize, u64) {
        ((slot.0 / u64::BITS) as usize, 1 << (slot.0 % u64::BITS))
    }

    pub fn contains(&self, slot: Slot) -> bool {
        let (word, bit) = Self::word_and_bit(slot);
        self.0.get(word).is_some_and(|word| word & bit != 0)
    }

    pub fn insert(&mut self, slot: Slot) {
        let (word, bit) = Self::word_and_bit(slot);
        if word >= self.0.len() {
            self.0.resize(word + 1, 0);
        }
        self.0[word] |= bit;
    }

    pub fn remove(&mut self, slot: Slot) {
        let (word, bit) = Self::word_and_bit(slot);
        if let Some(word) = self.0.get_mut(word) {
            *word &= !bit;
        }
    }
}

/// Where a key lies in a [`SlotIndex`].
#[derive(Debug, Clone, Copy)]
pub struct Bucket {
    /// Any number that the key decides.
    pub part: u64,
    pub hash: u64,
}

impl Bucket {
    /// Parts of one size would all grow at the same moment, so the first gets twice the share of the last.
    pub fn of_random_hash(hash: u64) -> Self {
        const SCALE: u64 = 1 << 24;
        // A table uses the lowest and the highest bits of the hash, so the part comes from those between.
        let draw = (hash >> 32) % SCALE;
        let skewed = draw * (draw + 2 * SCALE) / (3 * SCALE);
        Self {
            part: skewed * PARTS as u64 / SCALE,
            hash,
        }
    }
}

/// Finds slots by a key that only their entries hold.
#[derive(Debug)]
pub struct SlotIndex(Box<[HashTable<Slot>; PARTS]>);

impl Default for SlotIndex {
    fn default() -> Self {
        Self(Box::new(std::array::from_fn(|_| HashTable::new())))
    }
}

impl SlotIndex {
    pub fn insert(&mut self, slot: Slot, bucket_of: impl Fn(Slot) -> Bucket) {
        let Bucket { part, hash } = bucket_of(slot);
        self.0[part as usize % PARTS].insert_unique(hash, slot, |other| bucket_of(*other).hash);
    }

    pub fn remove(&mut self, slot: Slot, Bucket { part, hash }: Bucket) {
        /// A part gives its memory back when it empties, if it has grown past this.
        const KEPT_CAPACITY: usize = 256;
        let table = &mut self.0[part as usize % PARTS];
        table
            .find_entry(hash, |other| *other == slot)
            .expect("every entry is indexed")
            .remove();
        if table.is_empty() && table.capacity() > KEPT_CAPACITY {
            *table = HashTable::new();
        }
    }

    /// The slots that may have the key.
    pub fn candidates(&self, Bucket { part, hash }: Bucket) -> impl Iterator<Item = Slot> {
        self.0[part as usize % PARTS].iter_hash(hash).copied()
    }
}
