//! What the live records and messages take, on disk and in memory.

use std::collections::BTreeMap;

use keelmq_storage::Extent;

use super::Chunk;

/// The most that live records take in segments after compaction, with padding and the unused end of each segment.
pub fn packed(live: u64) -> u64 {
    live + live / 8
}

/// What a record keeps, as a refusal explains it to an operator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UsageKind {
    Messages,
    DedupIds,
    Definitions,
    /// Sessions, channels' numbers and prepared units of work.
    Other,
}

/// The bytes of live records in each segment. A segment with none can be freed.
#[derive(Debug, Default)]
pub struct Usage {
    by_segment: BTreeMap<u32, u64>,
    by_kind: [u64; UsageKind::Other as usize + 1],
    live: u64,
    /// None during replay.
    segment_size: Option<u64>,
    overfill: u64,
    /// What non-persistent messages take in memory.
    pub memory: usize,
}

impl Usage {
    pub fn of(&self, segment: u32) -> u64 {
        self.by_segment.get(&segment).copied().unwrap_or(0)
    }

    /// The oldest segment with a live record.
    pub fn oldest_segment(&self) -> Option<u32> {
        self.by_segment.keys().next().copied()
    }

    pub fn live(&self) -> u64 {
        self.live
    }

    pub fn held_by(&self, kind: UsageKind) -> u64 {
        self.by_kind[kind as usize]
    }

    /// How much more than their present files the fullest segments may need once compaction has copied them.
    pub fn overfill(&self) -> u64 {
        self.overfill
    }

    pub fn set_segment_size(&mut self, bytes: u64) {
        self.segment_size = Some(bytes);
        self.overfill = self
            .by_segment
            .values()
            .map(|live| self.overfill_of(*live))
            .sum();
    }

    fn overfill_of(&self, live: u64) -> u64 {
        self.segment_size
            .map_or(0, |size| packed(live).saturating_sub(size))
    }

    pub(super) fn add(&mut self, kind: UsageKind, extent: Extent) {
        self.change(kind, extent, extent.length().into());
    }

    pub(super) fn remove(&mut self, kind: UsageKind, extent: Extent) {
        self.change(kind, extent, -i64::from(extent.length()));
    }

    fn change(&mut self, kind: UsageKind, extent: Extent, bytes: i64) {
        let segment = extent.start().segment();
        let count = self.by_segment.entry(segment).or_default();
        let before = *count;
        let after = before.strict_add_signed(bytes);
        *count = after;
        if after == 0 {
            self.by_segment.remove(&segment);
        }
        self.overfill = self.overfill + self.overfill_of(after) - self.overfill_of(before);
        for total in [&mut self.live, &mut self.by_kind[kind as usize]] {
            *total = total.strict_add_signed(bytes);
        }
    }

    pub(super) fn replace(&mut self, kind: UsageKind, old: Option<Extent>, new: Option<Extent>) {
        if let Some(extent) = new {
            self.add(kind, extent);
        }
        if let Some(extent) = old {
            self.remove(kind, extent);
        }
    }

    pub(super) fn remove_chunk(&mut self, chunk: Chunk) {
        match chunk {
            Chunk::Logged(extent) => self.remove(UsageKind::Messages, extent),
            Chunk::Memory(bytes) => self.memory -= bytes.len(),
        }
    }
}
