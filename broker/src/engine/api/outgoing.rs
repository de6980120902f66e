//! A message that the engine has a front end send.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use keelmq_protocol::{Descriptor, MessageId, MessageStanding, Stamp};
use keelmq_storage::Pinned;

use super::{Bodies, OfferTerms, Transfer};
use crate::journal::{Content, Counts, Envelope, Header, Id, Subject};
use crate::selector::{self, Expression};

/// Why a message is sent.
#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    Delivery {
        delivery: u64,
        lease: Option<Duration>,
        offer: Option<OfferTerms>,
    },
    Browse {
        standing: MessageStanding,
        bodies: Bodies,
        /// The cursor with which a browse goes on after this message.
        place: u64,
        /// The length of the whole body.
        length: u32,
    },
    Transfer(Transfer),
}

/// Where to find bytes that the engine does not read itself.
#[derive(Debug)]
pub enum Source<T> {
    Memory(T),
    Log(Logged),
}

/// A record to read. If its segment is recycled first, its subject leads to the copy that compaction made.
#[derive(Debug, Clone)]
pub struct Logged {
    pub subject: Subject,
    pub pinned: Pinned,
}

/// A message on its way out. The front end fetches its envelope and body, away from the engine's lock.
#[derive(Debug)]
pub struct Outgoing {
    /// The number of the get, consumer or browse.
    pub number: u64,
    pub purpose: Purpose,
    pub stored: Id,
    pub content: Source<Arc<Content>>,
    /// The body, if it is long or shared. The content's own body is then empty.
    pub chunks: Vec<Source<Bytes>>,
    pub length: u32,
    pub(in crate::engine) message_id: MessageId,
    pub(in crate::engine) persistent: bool,
    pub(in crate::engine) priority: u8,
    pub(in crate::engine) counts: Counts,
    pub(in crate::engine) expires_at: Option<u64>,
    pub(in crate::engine) header: Option<Header>,
    /// In a browse, the message is sent only if it matches this.
    pub(in crate::engine) selector: Option<Arc<Expression>>,
}

impl Outgoing {
    /// What it keeps in memory. The engine stops counting a body once its message is acknowledged.
    pub(super) fn weight(&self) -> usize {
        let mut weight = size_of::<Self>() + size_of_val(&self.chunks[..]);
        if let Source::Memory(content) = &self.content {
            weight += content.cost();
        }
        for chunk in &self.chunks {
            if let Source::Memory(bytes) = chunk {
                weight += bytes.len();
            }
        }
        weight
    }

    pub fn subject<'a>(&self, envelope: &'a Envelope) -> selector::Subject<'a> {
        selector::Subject::new(envelope, self.message_id, self.priority, self.persistent)
    }

    /// False for a message that its browser's selector leaves out.
    pub fn is_wanted(&self, envelope: &Envelope) -> bool {
        self.selector
            .as_ref()
            .is_none_or(|selector| selector.selects(&self.subject(envelope)))
    }

    /// What the broker and the sender say about the message. `qmgr` is this broker's name.
    pub fn describe(&self, mut envelope: Envelope, qmgr: &str) -> (Stamp, Descriptor) {
        let (destination, dead_letter) = match &self.header {
            Some(Header::Transit(transit)) => (Some(Arc::clone(&transit.destination)), None),
            Some(Header::Dead(header)) => (None, Some(Box::new(header.to_dead_letter()))),
            _ => (None, None),
        };
        let stamp = Stamp {
            id: self.message_id,
            persistent: self.persistent,
            priority: self.priority,
            backout_count: self.counts.backouts.into(),
            retry_count: self.counts.history.retries,
            last_error: self.counts.history.last_error.clone(),
            due_at: self.counts.history.due,
            feedback: envelope.feedback,
            publication: envelope.publication.take(),
            put_time: envelope.put_time,
            expires_at: self.expires_at,
            user: Arc::clone(&envelope.user),
            destination,
            dead_letter,
        };
        if let (Purpose::Transfer(_), Some(reply_to)) = (self.purpose, &mut envelope.reply_to) {
            // Beyond the channel, an address without a queue manager would mean another one.
            reply_to.qmgr.get_or_insert_with(|| qmgr.to_owned());
        }
        (stamp, envelope.into_descriptor())
    }
}
