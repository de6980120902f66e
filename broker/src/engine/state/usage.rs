//! What the live records and messages take, on disk and in memory.

use std::collections::BTreeMap;

use keelmq_storage::Extent;

use super::Chunk;

/// The bytes of live records in each segment. A segment with none can be freed.
#[derive(Debug, Default)]
pub struct Usage {
    by_segment: BTreeMap<u32, u64>,
    pub live: u64,
    /// What non-persistent messages take in memory.
    pub memory: usize,
}

impl Usage {
    pub fn of(&self, segment: u32) -> u64 {
        self.by_segment.get(&segment).copied().unwrap_or(0)
    }

    pub(super) fn add(&mut self, extent: Extent) {
        *self.by_segment.entry(extent.start().segment()).or_default() += u64::from(extent.length());
        self.live += u64::from(extent.length());
    }

    pub(super) fn remove(&mut self, extent: Extent) {
        let segment = extent.start().segment();
        let bytes = self.by_segment.get_mut(&segment).expect("a live record is counted");
        *bytes -= u64::from(extent.length());
        if *bytes == 0 {
            self.by_segment.remove(&segment);
        }
        self.live -= u64::from(extent.length());
    }

    pub(super) fn replace(&mut self, old: Option<Extent>, new: Option<Extent>) {
        new.into_iter().for_each(|extent| self.add(extent));
        old.into_iter().for_each(|extent| self.remove(extent));
    }

    pub(super) fn remove_chunk(&mut self, chunk: Chunk) {
        match chunk {
            Chunk::Logged(extent) => self.remove(extent),
            Chunk::Memory(bytes) => self.memory -= bytes.len(),
        }
    }
}
