//! What a front end and the engine say to each other. None of it is a frame of any protocol.

mod channel;
mod outgoing;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub use channel::*;
use keelmq_protocol::{
    Address, Depths, Descriptor, HeldLog, Import, Launch, Listed, MessageId, MessageRef, Outcome,
    PutOptions, PutTarget, Redrive, Refusal, RouteStep, Selector, Ticket,
};
pub use outgoing::*;

use crate::selector::Expression;

/// A client's connection, or one connection of a channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(super) u64);

impl std::fmt::Display for ConnectionId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016X}", self.0)
    }
}

/// One operation of one connection. Numbers rise, and 0 asks for no reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Call {
    pub connection: ConnectionId,
    pub number: u64,
}

/// Why a client's connection ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DisconnectReason {
    /// The client died or broke the protocol. A message that it held may be the cause.
    ClientLeft,
    /// The client said that it will not come back.
    Goodbye,
    /// The broker ended it, so no backout count rises.
    BrokerStops,
}

/// What a client asks of the engine. Handles and units of work have numbers of the client's choice.
#[derive(Debug, Clone)]
pub enum Operation {
    Open {
        handle: u32,
        target: OpenTarget,
    },
    Close {
        handle: u32,
    },
    Unsubscribe {
        name: String,
    },
    Put {
        put: Put,
        body: Bytes,
    },
    /// Begins a put whose body follows in parts, each no longer than `Engine::piece_length`.
    BeginPut {
        put: Put,
        length: u32,
    },
    /// The next part of the body that `BeginPut` announced. The call's number is ignored.
    PutPart(Bytes),
    /// A part of a body whose length is not known until its end. Only the call of the last part is answered.
    PutStreamed {
        stream: u32,
        put: Put,
        part: Bytes,
        is_last: bool,
    },
    /// Drops the parts that a stream has had so far.
    AbortStream {
        stream: u32,
    },
    /// A `wait` of `None` has no end.
    Get {
        handle: u32,
        selector: Selector,
        wait: Option<Duration>,
    },
    Consume(Consume),
    /// `consumer` is the number of the call that began it.
    AddCredit {
        consumer: u64,
        credit: Credit,
    },
    SetDemand {
        consumer: u64,
        demand: Demand,
    },
    /// For [`Flow::Window`]: sets how many deliveries the consumer may have had in all.
    SetLimit {
        consumer: u64,
        deliveries: u64,
    },
    /// For [`Flow::Window`]: sends what is ready, withdraws the rest of the credit, and is answered after that.
    Drain {
        consumer: u64,
        extent: DrainExtent,
    },
    /// The offers that handlers have taken, each with the time since it was taken.
    NoteTaken(Vec<(u64, Duration)>),
    Cancel(Cancel),
    Settle {
        delivery: u64,
        settlement: Settlement,
    },
    /// A `length` of `None` repeats the lease's own.
    ExtendLease {
        delivery: u64,
        length: Option<Duration>,
    },
    /// `operations` counts the puts and acknowledgements that the client sent in the unit.
    Commit {
        unit: u64,
        operations: u32,
    },
    Rollback {
        unit: u64,
    },
    Prepare {
        unit: u64,
        operations: u32,
        xid: String,
    },
    Resolve {
        xid: String,
        resolution: Resolution,
    },
    ListPrepared {
        after: String,
    },
    Browse(Browse),
    List {
        handle: u32,
        message_id: Option<MessageId>,
        after: u64,
    },
    Count {
        handle: u32,
    },
    Redrive {
        handle: u32,
        chosen: Chosen,
        action: Redrive,
        dry_run: bool,
    },
    /// Asks what to run for a held trigger message.
    Launch {
        delivery: u64,
    },
    /// Declares a worker of `queue` that is running already.
    Adopt {
        handle: u32,
        queue: String,
    },
    HoldLog,
    ReleaseLog,
    /// Lets the session forget what became of the calls below this number.
    ForgetBelow {
        number: u64,
    },
    /// Does nothing, and is answered after all earlier calls that have taken effect.
    Barrier,
    /// Does nothing, and is answered like any other.
    Ping,
}

/// `last_stored` is the last put that the handle stored before a lost connection, or 0.
#[derive(Debug, Clone)]
pub enum OpenTarget {
    Queue {
        address: Address,
        dynamic_name: Option<String>,
        producer: bool,
        last_stored: u64,
    },
    Topic {
        topic: String,
        last_stored: u64,
    },
    /// A queue, of which the handle sees only the messages that match.
    Selection {
        address: Address,
        selector: Option<Arc<Expression>>,
    },
    Subscription(Subscribe),
    /// The front end has found the request wrong. The engine refuses it, in its turn.
    Invalid(Refusal),
}

/// Makes or resumes a subscription.
#[derive(Debug, Clone, Default)]
pub struct Subscribe {
    /// An empty filter only resumes.
    pub filter: String,
    /// One that is not durable has a name only if it is shared.
    pub name: Option<String>,
    pub is_durable: bool,
    /// Whether several handles may have it open, and share its messages.
    pub is_shared: bool,
    pub new_only: bool,
    pub selector: Option<Arc<Expression>>,
    /// It gets nothing that a connection with this client id publishes.
    pub excluded_client: Option<Arc<str>>,
    /// Whether one that exists with another definition is replaced. Otherwise the call is refused.
    pub replaces: bool,
}

#[derive(Debug, Clone)]
pub struct Put {
    pub target: PutTarget,
    pub unit: Option<u64>,
    pub options: PutOptions,
    pub descriptor: Box<Descriptor>,
    /// Never together with a unit of work.
    pub import: Option<Box<Import>>,
}

#[derive(Debug, Clone, Copy)]
pub struct Credit {
    pub messages: u32,
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct Consume {
    pub handle: u32,
    pub credit: Credit,
    pub flow: Flow,
    /// A consumer whose place it takes.
    pub replaces: Option<Cancel>,
}

/// What decides how many messages a consumer is sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    /// Its credit. With `paced`, each credit stands for a handler that is waiting now.
    Credit { paced: bool },
    /// Its [`Demand`]. It gets offers, and its credit in bytes is restored as it takes them.
    Demand,
    /// The broker, from the pace at which it settles. Its credit is only a ceiling.
    Window {
        /// If it uses units of work, it acknowledges each message in one as it hands that to its handler.
        acknowledges_on_receipt: bool,
    },
}

/// How much a drain sends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DrainExtent {
    /// As much as the credit allows.
    Credit,
    /// A little more than the window, for a client that drains only to learn whether there is a message.
    Window,
}

/// What a consumer wants now. The offers that it has not yet taken count against it.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    /// The handlers that wait.
    pub waiting: u32,
    /// The messages that it wants in its buffer besides.
    pub ahead: u32,
}

/// What a consumer needs to judge whether it may still hand a message to a handler.
#[derive(Debug, Clone, Copy)]
pub struct OfferTerms {
    pub uptime: Duration,
    pub expires_in: Option<Duration>,
    /// Whether it is only for a handler that waits.
    pub paced: bool,
}

/// Ends a get or a consumer. Its deliveries after `seen_through` go back uncounted.
#[derive(Debug, Clone, Copy)]
pub struct Cancel {
    /// The number of the call that began it.
    pub reader: u64,
    pub seen_through: u64,
}

/// How a client ends a delivery.
#[derive(Debug, Clone)]
pub enum Settlement {
    Acknowledge {
        unit: Option<u64>,
    },
    /// The message goes back, and its backout count stays.
    Release,
    /// As `Release`, from a client that does so when its handler fails. After many, the message is slowed.
    Decline,
    BackOut {
        error: Option<String>,
    },
    /// A `delay` of `None` takes the queue's backoff.
    Retry {
        delay: Option<Duration>,
        error: Option<String>,
    },
    Reject {
        error: String,
    },
}

#[derive(Debug, Clone)]
pub struct Browse {
    pub handle: u32,
    pub selector: Selector,
    /// The cursor from the last page, or 0.
    pub after: u64,
    pub count: u32,
    pub bodies: Bodies,
}

/// How much of each body a browse brings.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bodies {
    None,
    /// The first of the parts in which a long body is stored.
    Start,
    Whole,
}

impl Bodies {
    pub fn whole_if(are_wanted: bool) -> Self {
        if are_wanted { Self::Whole } else { Self::None }
    }
}

/// The messages that a redrive acts on.
#[derive(Debug, Clone)]
pub enum Chosen {
    ById(Vec<MessageId>),
    Listed(Vec<MessageRef>),
    /// As `Listed`, but only those that still are as they were shown. The reply ends early, with the first refusal
    /// after which a later message could overtake.
    Shown(Vec<MessageRef>, Shown),
}

/// What was true of some messages when an operator was shown them.
#[derive(Debug, Clone, Copy)]
pub struct Shown {
    /// A message that has been moved since then has this sequence, or a higher one.
    pub before: u64,
    /// Each was a dead letter, parked or damaged.
    pub had_failed: bool,
}

impl Shown {
    /// Whether the other messages may go on after this refusal of one.
    pub fn concerns_one(refusal: &Refusal) -> bool {
        use keelmq_protocol::Reason;
        [
            Reason::NO_MSG_AVAILABLE,
            Reason::NOT_A_DEAD_LETTER,
            Reason::MESSAGE_EXPIRED,
            Reason::MESSAGE_DAMAGED,
        ]
        .contains(&refusal.reason)
    }
}

/// How a prepared unit of work, or a channel's doubt, is settled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resolution {
    Commit,
    Backout,
}

/// What a client is told when it has connected.
#[derive(Debug, Clone, Copy)]
pub struct Connected {
    pub ticket: Ticket,
    /// The longest body that its channel carries.
    pub max_length: u32,
    /// The longest time between heartbeats that its channel allows, if that has a limit.
    pub max_heartbeat: Option<Duration>,
}

/// A subscription whose queue is open.
#[derive(Debug)]
pub struct Subscribed {
    pub queue: String,
    pub is_durable: bool,
    pub filter: String,
    pub selector: String,
}

/// The answer to a call. A get, a consumer and a browse also get [`Event::Message`].
#[derive(Debug)]
pub enum Reply {
    Connected(Box<Connected>),
    Done,
    Refused(Refusal),
    /// The put stored nothing, because this message has its deduplication id.
    Duplicate(MessageId),
    Opened {
        name: String,
        owns_queue: bool,
    },
    Subscribed(Box<Subscribed>),
    /// A consumer that pulls has started.
    Pulling {
        uptime: Duration,
    },
    /// Tells a consumer whether its queue delivers only to handlers that are waiting.
    Pace {
        paced: bool,
    },
    BrowseEnd {
        next: Option<u64>,
    },
    Listed {
        messages: Vec<Listed>,
        next: Option<u64>,
    },
    Counted(Depths),
    /// One entry for each message. `None` means that it was done.
    Redriven(Vec<Option<Refusal>>),
    Prepared(Vec<String>),
    Launch(Box<Launch>),
    LogHeld(HeldLog),
    /// The output of MQSC, or the status as JSON.
    Output {
        outcome: Outcome,
        text: Bytes,
    },
    Traced(Vec<RouteStep>),
}

/// What the engine has for a connection. Events must reach it in order.
#[derive(Debug)]
pub enum Event {
    Reply {
        number: u64,
        reply: Reply,
    },
    Message(Box<Outgoing>),
    /// For the other end of a channel.
    Signal(Box<Signal>),
    /// The connection is to end. A client is told why.
    Close(Option<Refusal>),
    /// The connection that was paused may be read again.
    Resume,
}

impl Event {
    /// Roughly the memory that it takes.
    pub fn weight(&self) -> usize {
        let contents = match self {
            Self::Reply {
                reply: Reply::Refused(refusal),
                ..
            } => refusal.text.len(),
            Self::Reply {
                reply: Reply::Redriven(refusals),
                ..
            } => refusals
                .iter()
                .flatten()
                .map(|refusal| refusal.text.len())
                .sum(),
            Self::Reply {
                reply: Reply::Listed { messages, .. },
                ..
            } => size_of_val(&messages[..]),
            Self::Reply {
                reply: Reply::Output { text, .. },
                ..
            } => text.len(),
            Self::Message(message) => message.weight(),
            Self::Signal(_) => size_of::<Signal>(),
            Self::Reply { .. } | Self::Resume | Self::Close(_) => 0,
        };
        size_of::<Self>() + contents
    }
}
