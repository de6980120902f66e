//! The dispatcher: it brings ready messages and waiting readers together, and keeps what each connection holds.
//!
//! Invariant: between operations, no reader waits while a message that it wants is ready, unless its queue is
//! deferred to the next tick, or `offers.rs` keeps that message from it. Readers take turns, one message each, and a
//! reader that asks for a certain message comes before the others.

mod deliveries;
mod groups;
mod matching;
mod offers;
mod pacing;
mod peak;
mod readers;
mod window;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
pub use groups::check_key_order;
use keelmq_protocol::{CorrelId, MessageId};
use keelmq_storage::Position;
use offers::{Holding, Offer, Pull};
use pacing::Pace;
use peak::RecentPeak;
use window::Window;

use super::api::{Call, ConnectionId, DisconnectReason};
use super::routing::Route;
use super::store::{SelectionId, Store, Wanted};
use crate::ids::{ChannelId, Id, ObjectId, QueueId};

#[derive(Debug, Default)]
pub struct Dispatcher {
    recipients: HashMap<ConnectionId, Recipient>,
    queues: HashMap<QueueId, QueueReaders>,
    /// Readers that may have become able to take what is ready, by their queue and what they want.
    to_feed: Vec<(QueueId, MatchKey)>,
    /// An empty list, which is exchanged for the store's list of ready messages.
    spare_ready: Vec<Id>,
    /// Transmission queues on which a message has become ready, until the channels are told.
    fed_transmission_queues: BTreeSet<QueueId>,
    /// What lost connections held, where that was too much to return in one hold of the lock.
    returns: VecDeque<Return>,
    /// Deferred queues are served in a circle, from the one after this.
    last_deferred: Option<QueueId>,
    /// The last ticket that was given out. Waiting readers are served in the order of their tickets.
    last_ticket: u64,
}

/// A client's connection, as the dispatcher sees it.
#[derive(Debug, Default)]
struct Recipient {
    /// Its SVRCONN, whose MAXMSGL applies to deliveries.
    channel: Option<ChannelId>,
    /// Consumers and waiting gets, by the number of the call that began them.
    readers: BTreeMap<u64, Reader>,
    /// The same numbers, by handle.
    by_handle: BTreeSet<(u32, u64)>,
    held: BTreeMap<u64, Held>,
    holdings: HashMap<QueueId, Holding>,
    /// A get that asked not to wait, and whose queue is deferred. Later requests must not overtake it.
    deferred_get: Option<u64>,
    /// Whether the connection is paused until that get has ended.
    is_paused: bool,
    /// Consumers that have ended with a unit of work open. No handler had the other messages that they held.
    ended_in_unit: BTreeSet<u64>,
    /// Deliveries whose leases ran out.
    lapsed: BTreeSet<u64>,
    last_delivery: u64,
    /// The deliveries up to this one went through earlier connections.
    lost_through: u64,
}

#[derive(Debug, Default)]
struct QueueReaders {
    count: u64,
    /// Readers that can take a message now, by what they want and then by their turn.
    waiting: BTreeMap<(MatchKey, u64), Call>,
    /// By seniority, which picks the one that an exclusive queue serves.
    consumers: BTreeMap<u64, Call>,
    /// Consumers that want a message, and have no turn so that a suspect stays alone.
    passed_over: BTreeSet<Call>,
    /// Gets whose time is up, and consumers that drain. They are answered once it is known that nothing is ready.
    unanswered: BTreeSet<Call>,
    /// The consumers that may be given the next message of a key, by the predecessor that they have got.
    key_holders: HashMap<Id, Call>,
    pace: Pace,
    last_get: Option<Duration>,
    recent_handlers: RecentPeak,
}

/// An open handle through which messages may be got.
#[derive(Debug, Clone)]
pub struct ReadHandle {
    pub number: u32,
    pub queue: QueueId,
    pub route: Route,
    pub wanted: Wanted,
}

/// A consumer, or a waiting get. A get is a reader with credit for one message.
#[derive(Debug)]
struct Reader {
    handle: ReadHandle,
    kind: ReaderKind,
    /// Its key among the queue's waiting readers, while it is one.
    turn: Option<(MatchKey, u64)>,
    /// Its last event waits for this, so the next must too.
    after: Position,
    last_settled: Duration,
}

#[derive(Debug)]
enum ReaderKind {
    Get { has_deadline: bool },
    Consumer(Consumer),
}

#[derive(Debug)]
struct Consumer {
    message_credit: u32,
    /// One message may take this below zero, so that no message is too long for the credit.
    byte_credit: i64,
    is_inhibited: bool,
    /// Whether each credit is a handler that waits now.
    is_paced: bool,
    /// What it was last told that its queue wants.
    was_told_paced: bool,
    seniority: u64,
    /// For a consumer that states its demand, in place of a credit in messages.
    pull: Option<Pull>,
    /// For a consumer whose demand the broker works out. Its credit in messages applies too.
    window: Option<Box<Window>>,
}

impl Consumer {
    fn has_credit(&self) -> bool {
        let needs_messages = self.pull.is_none() || self.window.is_some();
        self.byte_credit > 0
            && (self.message_credit > 0 || !needs_messages)
            && self.pull.as_ref().is_none_or(Pull::wants_more)
    }
}

/// The key under which a reader waits, so that a new message finds its reader without a scan.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum MatchKey {
    Any,
    Message(MessageId),
    Correlated(Arc<CorrelId>),
    Selected(SelectionId),
}

/// A delivery that is not yet settled.
#[derive(Debug, Clone, Copy)]
struct Held {
    message: Id,
    /// The number of the get or consumer.
    reader: u64,
    /// Whether a handler asked for this very message, so that it lies in no buffer.
    was_asked_for: bool,
    /// Whether it was delivered before its key's predecessor was gone. See `groups.rs`.
    is_early: bool,
    since: Duration,
    lease: Option<Duration>,
    offer: Option<Offer>,
}

/// The deliveries of a connection that has ended, on their way back to their queues.
#[derive(Debug)]
struct Return {
    connection: ConnectionId,
    held: BTreeMap<u64, Held>,
    /// They deliver nothing until all have come back, so that the messages keep their order.
    queues: BTreeSet<QueueId>,
    holdings: HashMap<QueueId, Holding>,
    reason: DisconnectReason,
    blamed_readers: BTreeSet<u64>,
    /// Whether the connection's last answer waits until all are back.
    is_awaited: bool,
}

impl Dispatcher {
    /// `last_delivery` is the highest that the client has seen through earlier connections.
    pub fn connect(
        &mut self,
        connection: ConnectionId,
        channel: Option<ChannelId>,
        last_delivery: u64,
    ) {
        let recipient = Recipient {
            channel,
            last_delivery,
            lost_through: last_delivery,
            ..Recipient::default()
        };
        self.recipients.insert(connection, recipient);
    }

    /// The connection must have no reader, and hold nothing.
    pub fn disconnect(&mut self, connection: ConnectionId) {
        self.recipients.remove(&connection);
    }

    pub fn forget(&mut self, object: ObjectId) {
        self.queues.remove(&QueueId(object.0));
    }

    /// The consumers and waiting gets of a queue.
    pub fn reader_count(&self, queue: QueueId) -> u64 {
        self.queues.get(&queue).map_or(0, |readers| readers.count)
    }

    /// Whether a reader that comes and goes, as one over HTTP does, has asked within the last minute.
    pub fn is_polled(&self, store: &Store, queue: QueueId) -> bool {
        let last_get = self.queues.get(&queue).and_then(|readers| readers.last_get);
        last_get.is_some_and(|time| store.uptime() < time + Duration::from_secs(60))
    }

    pub fn next_fed_transmission_queue(&mut self) -> Option<QueueId> {
        self.fed_transmission_queues.pop_first()
    }

    fn recipient(&mut self, connection: ConnectionId) -> &mut Recipient {
        self.recipients
            .get_mut(&connection)
            .expect("the driver uses only connections that it has not ended")
    }

    fn reader(&mut self, call: Call) -> Option<&mut Reader> {
        self.recipient(call.connection)
            .readers
            .get_mut(&call.number)
    }

    fn queue(&mut self, queue: QueueId) -> &mut QueueReaders {
        self.queues.entry(queue).or_default()
    }
}
