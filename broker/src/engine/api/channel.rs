//! What the engine and a channel's front end say to each other.

use bytes::Bytes;
use keelmq_protocol::{Address, Descriptor, Intent, Refusal, RouteStep, StallReason, Stamp, Terms};

/// What the two ends of a channel tell each other, besides messages.
/// `docs/internals/channel-protocol.md` gives the order.
#[derive(Debug, Clone)]
pub enum Signal {
    /// The caller's first signal. An incoming one goes to `Engine::answer_call`.
    Join(Join),
    /// The called end's first signal, if both ends speak a version above 1.
    Version(u16),
    Terms {
        qmgr: String,
        terms: Terms,
    },
    /// What the receiver has durably committed.
    Position {
        identity: [u8; 16],
        number: u64,
        batch: u64,
        was_reset: bool,
    },
    Reset {
        number: u64,
        batch: u64,
    },
    EndBatch,
    Confirm {
        count: u32,
        number: u64,
    },
    /// The receiver cannot place the next message, and discards all until `Rewound`.
    Halt(StallReason),
    Rewound,
    /// What holds the channel up at this end, or `None` once that is gone.
    Stalled(Option<StallReason>),
    Goodbye,
    Refused(Refusal),
    /// A question about a route, and its answer. The engine only passes these on.
    Trace {
        id: u64,
        address: Option<Address>,
        hops: u8,
    },
    Traced {
        id: u64,
        steps: Vec<RouteStep>,
    },
}

/// What another broker says when it calls.
#[derive(Debug, Clone)]
pub struct Join {
    pub channel: String,
    pub qmgr: String,
    pub intent: Intent,
    /// The newest version of the protocol that both ends speak.
    pub version: u16,
}

/// What a channel says of one message that it carries.
#[derive(Debug, Clone, Copy)]
pub struct Transfer {
    /// `None` for a fast non-persistent message.
    pub number: Option<u64>,
    pub batch: u64,
    /// The sender's clock, against which the message's deadlines are read.
    pub sent_at: u64,
    /// The channels that it has crossed before this one.
    pub hops: u8,
    pub may_drop_persistence: bool,
}

/// A message from the other end of a channel, without its body.
#[derive(Debug)]
pub struct Incoming {
    pub transfer: Transfer,
    pub stamp: Box<Stamp>,
    pub descriptor: Box<Descriptor>,
}

/// What arrives from the other end of a channel.
#[derive(Debug)]
pub enum ChannelInput {
    Signal(Signal),
    Message {
        message: Incoming,
        body: Bytes,
    },
    /// A message whose body follows in parts.
    BeginMessage {
        message: Incoming,
        length: u32,
    },
    Part(Bytes),
}
