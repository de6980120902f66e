//! The records of the log: every change of the engine's state that must survive a restart.
//!
//! Invariant: a released record never changes shape, and a new variant goes last, because bincode
//! stores only positions. Records hold ids and never file offsets, so compaction can move them.

#[cfg(test)]
mod golden;

use std::collections::BTreeMap;
use std::sync::Arc;

use keelmq_protocol::{Address, CorrelId, Descriptor, MessageId};
use serde::{Deserialize, Serialize};

use crate::objects::{Kind, Value};

/// Names an object, a stored message or a unit of work. One counter gives them all, and never goes back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub u64);

/// A message's rank on its queue: the lowest is delivered first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place(pub u64);

impl Place {
    const SEQUENCE_BITS: u32 = 60;

    /// `sequence` comes from the counter of ids. In an uncommitted put it counts from 0 within the unit.
    pub fn new(priority: u8, sequence: u64) -> Self {
        Self(u64::from(15 - priority) << Self::SEQUENCE_BITS | sequence)
    }

    pub fn committed_at(self, first_sequence: u64) -> Self {
        Self(self.0 + first_sequence)
    }

    pub fn sequence(self) -> u64 {
        self.0 & ((1 << Self::SEQUENCE_BITS) - 1)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Record {
    /// Keeps the counter of ids, before segments are freed.
    Checkpoint { next_id: u64 },
    /// Makes an object, or replaces its attributes.
    Define { object: Id, kind: Kind, name: String, attributes: Vec<(String, Value)> },
    /// Removes an object, and a queue's messages with it.
    Delete { object: Id },
    /// Removes a queue's messages.
    Clear { queue: Id },
    /// A put, or compaction's copy, which replaces all that earlier records said. Its body is the message's.
    Message { state: MessageState, envelope: Envelope },
    /// Part of a long body. It counts only once its `Message` is logged.
    Chunk { message: Id, index: u32 },
    /// A get outside a unit of work, or expiry.
    Remove { message: Id },
    /// A delivery came back, and counts.
    BackOut { message: Id },
    /// A get inside a unit of work.
    Take { message: Id, unit: Id },
    /// The unit's puts take their places from `first_sequence`, and its gets are removed.
    Commit { unit: Id, first_sequence: u64, puts: u32 },
    /// The unit's puts are removed, and its gets return to their places.
    Rollback { unit: Id, counted: bool },
}

/// What the engine knows of a message.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MessageState {
    pub id: Id,
    pub queue: Id,
    pub message_id: MessageId,
    /// A non-persistent message is logged only when memory is short, and replay skips it.
    pub persistent: bool,
    pub priority: u8,
    pub place: Place,
    pub standing: Standing,
    pub backout_count: u16,
    pub expires_at: Option<u64>,
    /// The body's length, if `Chunk` records hold it.
    pub chunked_length: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    Queued,
    PutIn(Id),
    TakenIn(Id),
}

/// What only the receiver needs. It stays on disk until delivery.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    pub put_time: u64,
    pub user: Arc<str>,
    pub correl_id: Option<CorrelId>,
    pub reply_to: Option<Address>,
    pub content_type: Option<String>,
    pub properties: BTreeMap<String, String>,
}

impl Envelope {
    pub fn new(put_time: u64, user: Arc<str>, descriptor: Descriptor) -> Self {
        let Descriptor { correl_id, reply_to, content_type, properties } = descriptor;
        Self { put_time, user, correl_id, reply_to, content_type, properties }
    }

    pub fn into_descriptor(self) -> Descriptor {
        let Self { correl_id, reply_to, content_type, properties, .. } = self;
        Descriptor { correl_id, reply_to, content_type, properties }
    }
}
