//! The records of the log: every change of the engine's state that must survive a restart.
//!
//! Invariant: a released record never changes shape, and a new variant goes last, because bincode
//! stores only positions. Records hold ids and never file offsets, so compaction can move them.

mod entry;
#[cfg(test)]
mod golden;
mod redelivery;
mod session;
mod stored;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

pub use entry::{Entry, Groups, Mark, RequestMark};
use keelmq_protocol::encoding::{encoded_length, shared_text};
use keelmq_protocol::{
    Address, CorrelId, Descriptor, Extension, Feedback, MessageId, Publication, Reports,
};
pub use redelivery::{Backout, Counts, DeadLetterHeader, Failure, History};
use serde::{Deserialize, Serialize};
pub use session::{DedupEntry, DedupScope, SessionState};

pub use crate::ids::Id;
use crate::ids::{ChannelId, LinkId, ObjectId, QueueId, SessionKey, UnitId};
use crate::objects::{Attributes, Kind, Object, Value};

/// A message's place on its queue: a rank, which follows from its priority, and then a sequence.
/// The lowest place is delivered first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueuePosition(pub u64);

impl QueuePosition {
    const SEQUENCE_BITS: u32 = 60;
    pub const RANKS: usize = 1 << (u64::BITS - Self::SEQUENCE_BITS);

    pub fn in_rank(rank: usize, sequence: u64) -> Self {
        Self((rank as u64) << Self::SEQUENCE_BITS | sequence)
    }

    /// The places of one priority have one rank. A new message comes last in its rank.
    pub fn rank(self) -> usize {
        (self.0 >> Self::SEQUENCE_BITS) as usize
    }

    /// `sequence` comes from the counter of ids. In an uncommitted put it counts from 0 within the unit.
    pub fn new(priority: u8, sequence: u64) -> Self {
        Self(u64::from(15 - priority) << Self::SEQUENCE_BITS | sequence)
    }

    /// Ahead of every priority. A message that a channel has once sent keeps its turn this way.
    pub fn in_front(sequence: u64) -> Self {
        Self(1 << Self::SEQUENCE_BITS | sequence)
    }

    /// A place from `in_front` gives a priority above 9.
    pub fn priority(self) -> u8 {
        15 - (self.0 >> Self::SEQUENCE_BITS) as u8
    }

    pub fn is_in_front(self) -> bool {
        self.0 >> Self::SEQUENCE_BITS == 1
    }

    pub fn committed_at(self, first_sequence: u64) -> Self {
        Self(self.0 + first_sequence)
    }

    pub fn sequence(self) -> u64 {
        self.0 & ((1 << Self::SEQUENCE_BITS) - 1)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(
    clippy::large_enum_variant,
    reason = "the largest is the commonest, and a box would cost each put"
)]
pub enum Record {
    /// Keeps the counter of ids, before segments are freed.
    Checkpoint { next_id: u64 },
    /// Makes an object, or replaces its attributes.
    Define {
        object: ObjectId,
        kind: Kind,
        name: String,
        attributes: Vec<(String, Value)>,
    },
    /// Removes an object, and a queue's messages with it.
    Delete { object: ObjectId },
    /// Removes a queue's messages.
    Clear { queue: QueueId },
    /// A put, or compaction's copy, which replaces all that earlier records said. Its body is the message's.
    Message {
        state: MessageState,
        envelope: Envelope,
    },
    /// Part of a long or shared body. It counts only while a `Message` names it.
    Chunk { body: Id, index: u32 },
    /// A get outside a unit of work, or expiry.
    Remove { message: Id },
    /// A delivery came back, with new backout and retry counts. The message is at its old place.
    Requeue { message: Id, counts: Counts },
    /// A get inside a unit of work.
    Take { message: Id, unit: UnitId },
    /// The unit's puts take their places from `first_sequence`, and its gets are removed.
    Commit {
        unit: UnitId,
        first_sequence: u64,
        puts: u32,
    },
    /// The unit's puts are removed, and its gets return to their places.
    Rollback { unit: UnitId, counted: bool },
    /// A message goes to another queue. Its body stays where it was logged.
    Move {
        message: Id,
        queue: QueueId,
        place: QueuePosition,
        header: Option<Header>,
        counts: Counts,
    },
    /// Makes a link, or replaces all but its bound messages.
    Link { link: LinkId, state: LinkState },
    /// A sender begins a batch, at the number after its last.
    Batch {
        link: LinkId,
        batch: u64,
        first: u64,
    },
    /// A sender gives a message its number. From here the receiver may have it.
    Bind {
        link: LinkId,
        message: Id,
        number: u64,
        place: QueuePosition,
    },
    /// The receiver has all up to `number`, so a sender removes them.
    Confirm {
        link: LinkId,
        number: u64,
        batch: u64,
    },
    /// The receiver has none of the messages that are still bound, so they are ready again.
    Unbind { link: LinkId },
    /// A receiver's `Commit`, and its new last number, in one record.
    Receive {
        link: LinkId,
        number: u64,
        batch: u64,
        unit: UnitId,
        first_sequence: u64,
        puts: u32,
    },
    /// Ends an atomic group. The records before it that are marked `InGroup` now take effect.
    EndGroup,
    /// Discards the records of an atomic group that a crash cut short.
    AbandonGroup,
    /// Begins a session, or replaces all that is known of it.
    Session {
        session: SessionKey,
        state: SessionState,
    },
    /// Ends a session, because its client said goodbye or stayed away for longer than SESSINT.
    EndSession { session: SessionKey },
    /// Uses up a deduplication id.
    Dedup { id: Id, entry: DedupEntry },
    /// Prepares a unit of work. It then survives disconnects and restarts, until somebody commits it or rolls it back.
    Prepare { unit: UnitId, prepared: Prepared },
    /// The wall clock was stepped. Format 2 adds this record.
    Clock(ClockOffset),
    /// A dead letter or a parked message has expired, and stays. Format 2 adds this record.
    Expire { message: Id },
    /// A group's leader has given up the segments before this one. Format 2 adds this record.
    Release { before: u32 },
}

impl Record {
    pub fn define(object: &Object, attributes: &Attributes) -> Self {
        Self::Define {
            object: object.id,
            kind: object.kind,
            name: object.name.clone(),
            attributes: attributes.to_stored(),
        }
    }
}

/// What a record keeps alive.
#[derive(Debug, Clone, Copy)]
pub enum Subject {
    Object(ObjectId),
    Message(Id),
    Chunk(Id, u32),
    Link(LinkId),
    Session(SessionKey),
    Dedup(Id),
    Prepared(UnitId),
    Clock,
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
            Record::Dedup { id, .. } => Some(Self::Dedup(*id)),
            Record::Prepare { unit, .. } => Some(Self::Prepared(*unit)),
            Record::Clock(_) => Some(Self::Clock),
            _ => None,
        }
    }
}

/// What turns the wall clock into steady time, in which the log keeps deadlines.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockOffset {
    /// In microseconds. It cancels every step so far.
    pub offset: i64,
    /// Messages from this id on were put after the last step.
    pub first_id: u64,
    /// The wall time just after the last step.
    pub wall: u64,
    /// The total by which the wall clock was found to be behind at restarts, less what has been corrected since.
    pub behind: u64,
}

/// What the engine knows of a message.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MessageState {
    pub id: Id,
    pub queue: QueueId,
    #[serde(with = "stored")]
    pub message_id: MessageId,
    /// A non-persistent message is logged only when memory is short, and replay skips it.
    pub persistent: bool,
    pub priority: u8,
    pub place: QueuePosition,
    pub standing: Standing,
    pub counts: Counts,
    /// In steady time, or [`Stamp::EXPIRED`](keelmq_protocol::Stamp::EXPIRED) after an `Expire` record.
    pub expires_at: Option<u64>,
    /// The body's id and length, if `Chunk` records hold it.
    pub chunked: Option<(Id, u32)>,
    pub header: Option<Header>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    Queued,
    PutIn(UnitId),
    TakenIn(UnitId),
    Bound { link: LinkId, number: u64 },
}

/// What a broker adds to a message that is not on the queue that it was put to. MAXMSGL never counts it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Header {
    Transit(Transit),
    Dead(Arc<DeadLetterHeader>),
    /// The publication that is kept for this topic.
    Retained(Arc<str>),
    /// A trigger message for this queue.
    Trigger(QueueId),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transit {
    #[serde(with = "stored")]
    pub destination: Arc<Address>,
    /// The channels that it has crossed.
    pub hops: u8,
    /// Its sender left persistence to the default, so a temporary queue may take it as non-persistent.
    pub may_drop_persistence: bool,
}

/// A unit of work that waits for its coordinator.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prepared {
    pub xid: String,
    pub user: Arc<str>,
    pub time: u64,
    pub puts: u32,
}

/// What an administrator last asked of a channel.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DesiredState {
    /// It answers calls, and makes none.
    #[default]
    Inactive,
    Started,
    Stopped,
}

/// One end's durable knowledge of a channel. Each channel has one of its own, and a receiving channel
/// has one more for each queue manager that sends to it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkState {
    pub channel: ChannelId,
    /// The sending queue manager, or empty in the channel's own link.
    pub partner: String,
    pub desired: DesiredState,
    /// The last message that both ends are known to be done with, and its batch.
    pub number: u64,
    pub batch: u64,
    /// An administrator set the number, and the other end does not know yet.
    pub was_reset: bool,
    /// In a receiver: the id of the last reset that it obeyed.
    pub last_reset: u64,
    /// In a sender: the receiver that these numbers are about.
    pub receiver: Option<[u8; 16]>,
    /// In a sender: the last number given. Those after `number` are in doubt.
    pub last_bound: u64,
    /// In a sender: the id and first number of each batch in doubt.
    pub batches: VecDeque<(u64, u64)>,
}

impl LinkState {
    pub fn new(channel: ChannelId, partner: String) -> Self {
        Self {
            channel,
            partner,
            desired: DesiredState::Inactive,
            number: 0,
            batch: 0,
            was_reset: false,
            last_reset: 0,
            receiver: None,
            last_bound: 0,
            batches: VecDeque::new(),
        }
    }

    pub fn in_doubt(&self) -> u64 {
        self.last_bound.saturating_sub(self.number)
    }

    /// The batch of the last confirmed message, or of one in doubt.
    pub fn batch_of(&self, number: u64) -> Option<u64> {
        if number == self.number {
            return Some(self.batch);
        }
        let begun = self
            .batches
            .iter()
            .take_while(|(_, first)| *first <= number)
            .last();
        begun
            .filter(|_| (self.number..=self.last_bound).contains(&number))
            .map(|(batch, _)| *batch)
    }
}

/// What only the receiver needs. It stays on disk until delivery.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    pub put_time: u64,
    #[serde(deserialize_with = "shared_text")]
    pub user: Arc<str>,
    #[serde(with = "stored")]
    pub correl_id: Option<CorrelId>,
    #[serde(with = "stored")]
    pub reply_to: Option<Address>,
    pub content_type: Option<String>,
    pub properties: BTreeMap<String, String>,
    pub key: Option<String>,
    #[serde(with = "stored")]
    pub reports: Reports,
    #[serde(with = "stored")]
    pub feedback: Option<Feedback>,
    #[serde(with = "stored")]
    pub publication: Option<Box<Publication>>,
    pub origin: Origin,
    /// [`Entry`] logs it behind the record's other fields.
    #[serde(skip)]
    pub extension: Extension,
}

/// How a message came to this broker, which decides how far its user's name can be trusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    Broker,
    Channel,
    Client,
    Administrator,
}

impl Envelope {
    pub fn new(put_time: u64, user: Arc<str>, descriptor: Descriptor) -> Self {
        let Descriptor {
            correl_id,
            reply_to,
            content_type,
            properties,
            key,
            reports,
            extension,
        } = descriptor;
        Self {
            put_time,
            user,
            correl_id,
            reply_to,
            content_type,
            properties,
            key,
            reports,
            feedback: None,
            publication: None,
            origin: Origin::Broker,
            extension,
        }
    }

    /// The bytes that it takes in the log.
    pub fn logged_length(&self) -> u64 {
        encoded_length(self) + self.extension.as_bytes().len() as u64
    }

    /// The correlation id of a reply or a report. `own` is the id that the broker gave the message.
    pub fn id_for_replies(&self, own: MessageId) -> CorrelId {
        self.extension.sender_id().unwrap_or(CorrelId::Id(own))
    }

    pub fn into_descriptor(self) -> Descriptor {
        let Self {
            correl_id,
            reply_to,
            content_type,
            properties,
            key,
            reports,
            extension,
            ..
        } = self;
        Descriptor {
            correl_id,
            reply_to,
            content_type,
            properties,
            key,
            reports,
            extension,
        }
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
        let Envelope {
            properties,
            content_type,
            ..
        } = &self.envelope;
        let properties = properties
            .iter()
            .map(|(name, value)| PER_PROPERTY + name.len() + value.len());
        size_of::<Self>()
            + self.body.len()
            + self.envelope.extension.as_bytes().len()
            + content_type.as_ref().map_or(0, String::len)
            + properties.sum::<usize>()
    }
}
