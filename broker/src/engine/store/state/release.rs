//! What a `Release` record does to a replica.
//!
//! A leader forgets lapsed deduplication ids and unused bodies without a record. A replica forgets those of a segment
//! when the leader releases it. On the leader they are gone by then, so the record changes nothing there.

use keelmq_storage::Extent;

use super::{Chunk, State};

impl State {
    pub(super) fn release_before(&mut self, before: u32) {
        self.released_before = self.released_before.max(before);
        if self
            .usage
            .oldest_segment()
            .is_none_or(|oldest| oldest >= before)
        {
            return;
        }
        let is_released = |extent: &Extent| extent.start().segment() < before;
        let entries = self.dedup.all.iter();
        let lapsed = entries.filter(|(_, (_, logged))| logged.as_ref().is_some_and(is_released));
        for id in lapsed.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.drop_dedup_entry(id);
        }
        let usage = &mut self.usage;
        self.bodies.retain(|_, body| {
            if body.users > 0 {
                return true;
            }
            let is_dropped = |_: &u32, chunk: &mut Chunk| matches!(chunk, Chunk::Logged(extent) if is_released(extent));
            for (_, chunk) in body.chunks.extract_if(.., is_dropped) {
                usage.remove_chunk(chunk);
            }
            !body.chunks.is_empty()
        });
    }

    /// Empties the lists of changes that only an engine reads, so that they do not grow in a replica.
    pub fn forget_changes(&mut self) {
        self.maybe_unused.clear();
        self.ended_triggers.clear();
        // A new engine must still look at each queue once, so only deleted queues leave this list.
        if self.touched.len() > 2 * self.queue_keys.len() {
            let mut listed = std::collections::BTreeSet::new();
            self.touched
                .retain(|queue| self.queue_keys.contains_key(queue) && listed.insert(*queue));
        }
    }
}
