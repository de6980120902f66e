//! Emptying segments, and giving them up.
//!
//! Compaction logs the present state of whatever still lives in the oldest segment, never its old records.
//! The driver reads the bytes, so everything is checked again here when they come back.

use std::sync::Arc;

use bytes::Bytes;
use keelmq_protocol::encoding::encoded_length;
use keelmq_storage::{Extent, Pinned, Segment};

use super::Store;
use super::account::Write;
use super::state::{Chunk, MessageStatus, Slot, State};
use crate::journal::{Entry, Header, Mark, MessageState, Record, Standing, Subject};

/// Freeing segments logs a checkpoint, which takes a frame.
const CHECKPOINT_ROOM: u64 = 32 << 10;

/// A live record that compaction has read.
pub struct Copied {
    pub extent: Extent,
    pub record: Record,
    pub body: Bytes,
    /// Whether the body differs from the one that was put.
    pub is_damaged: bool,
}

impl Store {
    pub fn oldest_segment(&self) -> u32 {
        self.tail.oldest_segment()
    }

    /// The oldest segment, if it is time to copy what lives there.
    pub fn segment_to_compact(&self) -> Option<u32> {
        let oldest = self.tail.oldest_segment();
        (oldest < self.tail.end().segment() && self.is_compaction_due()).then_some(oldest)
    }

    /// Pins the record if it is still what keeps its subject.
    pub fn pin_if_live(&self, subject: Subject, extent: Extent) -> Option<Pinned> {
        (self.state.extent_of(subject) == Some(extent)).then(|| self.tail.pin(extent))
    }

    /// Pins the record that keeps a subject now. It may not be synced yet.
    pub fn locate(&self, subject: Subject) -> Option<Pinned> {
        self.state
            .extent_of(subject)
            .map(|extent| self.tail.pin(extent))
    }

    /// Logs the present state of the records that are still live. They came from `passed` bytes of the oldest
    /// segment. Returns false if there was no room for all of them.
    pub fn copy_forward(&mut self, copies: Vec<Copied>, passed: u64) -> bool {
        let start = self.log_length();
        let mut has_room = true;
        for Copied {
            extent,
            record,
            body,
            is_damaged,
        } in copies
        {
            let is_live = |subject: &Subject| self.state.extent_of(*subject) == Some(extent);
            let Some(subject) = Subject::of(&record).filter(is_live) else {
                continue;
            };
            has_room = self.account().can_copy();
            if !has_room {
                break;
            }
            let record = self.present_record(record);
            self.append(
                Entry {
                    record,
                    mark: if is_damaged {
                        Mark::Damaged
                    } else {
                        Mark::Plain
                    },
                },
                body,
            );
            if is_damaged {
                self.state.mark_damaged(subject);
            }
        }
        if self.log_length() > start {
            // The frame's padding is compaction's too.
            self.tail.close_frame();
        }
        self.note_compaction(passed, self.log_length() - start);

        has_room
    }

    /// A session's set of requests grows without asking for room. If there is none for it, the session forgets.
    fn present_record(&self, record: Record) -> Record {
        let logged = if matches!(record, Record::Session { .. }) {
            encoded_length(&record)
        } else {
            0
        };
        let mut record = self.state.updated_record(record);
        if logged > 0 {
            let growth = encoded_length(&record).saturating_sub(logged);
            if let Record::Session { state, .. } = &mut record
                && growth > 0
                && !self.has_space(Write::Bookkeeping, growth)
            {
                state.done.forget_all();
            }
        }
        record
    }

    /// Sends further records to a new segment if `segment` is the open one, and there are spares for that.
    pub fn seal_segment(&mut self, segment: u32) {
        if self.account().headroom() > 0 {
            self.tail.seal(segment);
        }
    }

    /// Whether [`Self::retire_empty_segments`] would retire any.
    pub fn oldest_segment_is_empty(&self) -> bool {
        let oldest = self.tail.oldest_segment();
        oldest < self.gate.synced().segment()
            && self.state.usage.of(oldest) == 0
            && !self.space.has_backup()
            && self.account().allocated() >= CHECKPOINT_ROOM
    }

    /// Takes the oldest segments in which nothing lives. They may be freed once all that is logged so
    /// far is synced, since that covers every record that emptied them.
    pub fn retire_empty_segments(&mut self) -> Option<Vec<Arc<Segment>>> {
        let mut retired = Vec::new();
        while self.oldest_segment_is_empty() {
            retired.push(self.tail.retire_oldest());
        }
        (!retired.is_empty()).then(|| {
            self.space.note_freeing();
            self.record(self.state.checkpoint(), true);
            if self.log.is_replicated {
                let before = self.tail.oldest_segment();
                self.record(Record::Release { before }, true);
            }
            retired
        })
    }
}

impl State {
    /// The record that keeps a subject now.
    pub(super) fn extent_of(&self, subject: Subject) -> Option<Extent> {
        match subject {
            Subject::Object(id) => self.catalog.get(id)?.logged,
            Subject::Clock => self.clock_record,
            Subject::Link(id) => self.links.logged(id),
            Subject::Session(id) => self.sessions.logged(id),
            Subject::Prepared(id) => self.prepared.get(&id)?.1,
            Subject::Dedup(id) => self.dedup.all.get(&id)?.1,
            Subject::Message(id) => self.messages[self.messages.find(id)?].location.extent(),
            Subject::Chunk(id, index) => match self.bodies.get(&id)?.chunks.get(&index)? {
                Chunk::Logged(extent) => Some(*extent),
                Chunk::Memory(_) => None,
            },
        }
    }

    /// A live record, with all that later ones have changed.
    pub(super) fn updated_record(&self, record: Record) -> Record {
        match record {
            Record::Message { state, envelope } => {
                let slot = self.messages.find(state.id).expect("it is live");
                Record::Message {
                    state: self.present_state(slot),
                    envelope,
                }
            }
            Record::Link { link, .. } => Record::Link {
                link,
                state: self.links[link].clone(),
            },
            Record::Session { session, .. } => Record::Session {
                session,
                state: self.sessions[session].clone(),
            },
            Record::Dedup { id, .. } => Record::Dedup {
                id,
                entry: self.dedup.all[&id].0.clone(),
            },
            Record::Clock(_) => Record::Clock(self.clock),
            unchanged => unchanged,
        }
    }

    /// Takes the messages that depend on a damaged record out of circulation.
    pub(super) fn mark_damaged(&mut self, subject: Subject) {
        let mut slots: Vec<Slot> = match subject {
            Subject::Message(id) => self.messages.find(id).into_iter().collect(),
            Subject::Chunk(id, _) => self
                .messages
                .bodies
                .iter()
                .filter(|(_, body)| **body == id)
                .map(|(slot, _)| *slot)
                .collect(),
            _ => Vec::new(),
        };
        slots.sort_unstable();
        for slot in slots {
            // A channel decides for itself whether later messages may overtake one that it cannot read.
            let is_in_transit =
                matches!(self.messages.headers.get(&slot), Some(Header::Transit(_)));
            if self.messages[slot].status.is_queued() && !is_in_transit {
                self.set_status(slot, MessageStatus::Damaged);
            }
        }
    }

    fn present_state(&self, slot: Slot) -> MessageState {
        let messages = &self.messages;
        let entry = &messages[slot];
        MessageState {
            id: entry.id,
            queue: self.queue_of(slot).id,
            message_id: messages.message_id(slot),
            persistent: entry.is_persistent(),
            priority: entry.priority,
            place: entry.place,
            standing: match entry.status {
                MessageStatus::Pending => Standing::PutIn(messages.units[&slot]),
                MessageStatus::Taken => Standing::TakenIn(messages.units[&slot]),
                MessageStatus::Bound => {
                    let (link, number) = messages.bindings[&slot];
                    Standing::Bound { link, number }
                }
                MessageStatus::Ready
                | MessageStatus::Delayed
                | MessageStatus::Blocked
                | MessageStatus::Parked
                | MessageStatus::Expired
                | MessageStatus::Held
                | MessageStatus::Damaged => Standing::Queued,
            },
            counts: messages.counts(slot),
            expires_at: messages.expiry_times.get(&slot).copied(),
            chunked: messages
                .bodies
                .get(&slot)
                .map(|body| (*body, self.bodies[body].length)),
            header: messages.headers.get(&slot).cloned(),
        }
    }
}
