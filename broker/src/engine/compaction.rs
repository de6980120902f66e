//! Emptying segments, and giving them up.
//!
//! Compaction logs the present state of whatever still lives in that segment, never its old records.
//! The driver reads the bytes, so everything is checked again here when they come back.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use keelmq_storage::{Extent, Pinned, Segment};

use super::Engine;
use super::state::{Chunk, Slot, State, Status};
use crate::journal::{Id, MessageState, Record, Standing};

/// So much garbage, in segments, is never worth a copy.
const SLACK: u64 = 2;
/// Writers are slowed once the garbage is twice the live data, and so many segments more.
const FAR_BEHIND: u64 = 16;

/// What a record keeps alive.
#[derive(Debug, Clone, Copy)]
pub enum Subject {
    Object(Id),
    Message(Id),
    Chunk(Id, u32),
    Link(Id),
    Session(Id),
    Claim(Id),
    Prepared(Id),
}

impl Subject {
    /// None for a record that only changes what an earlier one made.
    pub fn of(record: &Record) -> Option<Self> {
        match record {
            Record::Define { object, .. } => Some(Self::Object(*object)),
            Record::Message { state, .. } => Some(Self::Message(state.id)),
            Record::Chunk { body, index } => Some(Self::Chunk(*body, *index)),
            Record::Link { link, .. } => Some(Self::Link(*link)),
            Record::Session { session, .. } => Some(Self::Session(*session)),
            Record::Claim { id, .. } => Some(Self::Claim(*id)),
            Record::Prepare { unit, .. } => Some(Self::Prepared(*unit)),
            _ => None,
        }
    }
}

impl Engine {
    /// The segment from which it is time to copy what lives there. `stuck` are those that cannot be emptied.
    pub fn segment_to_compact(&mut self, stuck: &BTreeSet<u32>) -> Option<u32> {
        let (oldest, size) = (self.tail.oldest_segment(), u64::from(self.tail.segment_size().bytes()));
        let (open, usage) = (self.gate.synced().segment(), &self.state.usage);
        if !self.log_holders.is_empty() {
            self.compaction_behind = false;
            return None;
        }
        if self.must_pick_and_choose(stuck) {
            self.compaction_behind = false;
            let candidates = self
                .sealed_files()
                .filter(|segment| !stuck.contains(segment) && (1..size / 2).contains(&usage.of(*segment)));
            return candidates.min_by_key(|segment| usage.of(*segment));
        }
        let live = usage.live - (open..=self.tail.end().segment()).map(|open| usage.of(open)).sum::<u64>();
        let garbage = (u64::from(open - oldest) - self.tail.hollow_segments().len() as u64) * size - live;
        self.compaction_behind = garbage > 2 * live + FAR_BEHIND * size;
        // A few definitions or stragglers are cheap to move, and would pin all that follows.
        let tolerated = SLACK * size + if usage.of(oldest) < size / 64 { 0 } else { live * 3 / 4 };
        (garbage > tolerated && usage.of(oldest) > 0).then_some(oldest)
    }

    /// Going oldest first reaches new garbage only after copying the whole backlog. A full disk has no
    /// room for that, and an unreadable message stops it.
    fn must_pick_and_choose(&self, stuck: &BTreeSet<u32>) -> bool {
        self.log_holders.is_empty()
            && (self.disk_full || self.is_log_too_large() || stuck.contains(&self.tail.oldest_segment()))
    }

    fn sealed_files(&self) -> impl Iterator<Item = u32> {
        (self.tail.oldest_segment()..self.gate.synced().segment())
            .filter(|segment| !self.tail.hollow_segments().contains(segment))
    }

    /// An empty segment whose file is needed before its turn comes.
    pub fn segment_to_hollow(&self, stuck: &BTreeSet<u32>) -> Option<u32> {
        self.must_pick_and_choose(stuck).then(|| {
            self.sealed_files().find(|segment| self.state.usage.of(*segment) == 0 && !stuck.contains(segment))
        })?
    }

    pub fn hollow_out(&mut self, segment: u32) -> Arc<Segment> {
        assert_eq!(self.state.usage.of(segment), 0, "nothing comes to life in a sealed segment");
        self.tail.hollow_out(segment)
    }

    /// Pins the record if it is still what keeps its subject.
    pub fn pin_if_live(&self, subject: Subject, extent: Extent) -> Option<Pinned> {
        (self.state.extent_of(subject) == Some(extent)).then(|| self.tail.pin(extent))
    }

    /// Logs a copy of the record at `extent`, in its subject's present state, if it is still live.
    pub fn copy_forward(&mut self, extent: Extent, record: Record, body: Bytes) {
        if Subject::of(&record).is_some_and(|subject| self.state.extent_of(subject) == Some(extent)) {
            self.log_behind(self.state.brought_up_to_date(record), body);
        }
    }

    /// Whether [`Self::retire_empty_segments`] would retire any.
    pub fn oldest_segment_is_empty(&self) -> bool {
        let oldest = self.tail.oldest_segment();
        self.log_holders.is_empty()
            && oldest < self.gate.synced().segment()
            && self.state.usage.of(oldest) == 0
    }

    /// Takes the oldest segments in which nothing lives. They may be freed once all that is logged so
    /// far is synced, since that covers every record that emptied them.
    pub fn retire_empty_segments(&mut self) -> Option<Vec<Arc<Segment>>> {
        let mut retired = Vec::new();
        while self.oldest_segment_is_empty() {
            retired.push(self.tail.retire_oldest());
        }
        (!retired.is_empty()).then(|| {
            self.record(self.state.checkpoint(), true);
            retired
        })
    }
}

impl State {
    /// The record that keeps a subject now.
    pub(super) fn extent_of(&self, subject: Subject) -> Option<Extent> {
        match subject {
            Subject::Object(id) => self.catalog.get(id)?.logged,
            Subject::Link(id) => self.links.logged(id),
            Subject::Session(id) => self.sessions.all.get(&id)?.1,
            Subject::Prepared(id) => self.prepared.get(&id)?.1,
            Subject::Claim(id) => self.claims.all.get(&id)?.1,
            Subject::Message(id) => self.messages[self.messages.find(id)?].home.extent(),
            Subject::Chunk(id, index) => match self.bodies.get(&id)?.chunks.get(&index)? {
                Chunk::Logged(extent) => Some(*extent),
                Chunk::Memory(_) => None,
            },
        }
    }

    /// A live record, with all that later ones have changed.
    pub(super) fn brought_up_to_date(&self, record: Record) -> Record {
        match record {
            Record::Message { state, envelope } => {
                let slot = self.messages.find(state.id).expect("it is live");
                Record::Message { state: self.present_state(slot), envelope }
            }
            Record::Link { link, .. } => Record::Link { link, state: self.links[link].clone() },
            Record::Session { session, .. } => {
                Record::Session { session, state: self.sessions.all[&session].0.clone() }
            }
            Record::Claim { id, .. } => Record::Claim { id, claim: self.claims.all[&id].0.clone() },
            unchanged => unchanged,
        }
    }

    fn present_state(&self, slot: Slot) -> MessageState {
        let (entry, messages) = (&self.messages[slot], &self.messages);
        MessageState {
            id: entry.id,
            queue: self.queue_of(slot).id,
            message_id: entry.message_id,
            persistent: entry.is_persistent(),
            priority: entry.priority,
            place: entry.place,
            standing: match entry.status {
                Status::Pending => Standing::PutIn(messages.units[&slot]),
                Status::Taken => Standing::TakenIn(messages.units[&slot]),
                Status::Bound => {
                    let (link, number) = messages.bindings[&slot];
                    Standing::Bound { link, number }
                }
                Status::Ready
                | Status::Delayed
                | Status::Blocked
                | Status::Parked
                | Status::Held
                | Status::Damaged => Standing::Queued,
            },
            counts: messages.counts(slot),
            expires_at: messages.expiry_times.get(&slot).copied(),
            chunked: messages.bodies.get(&slot).map(|body| (*body, self.bodies[body].length)),
            header: messages.headers.get(&slot).cloned(),
        }
    }
}
