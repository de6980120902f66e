//! Every frame of the protocol, with its kind's number.
//!
//! Invariant: a released kind never changes shape, because bincode does not describe itself. A new
//! field needs a new kind, or for a message a new tag in its extension block.
//! `tests/golden.rs` pins the bytes of each.

use bytes::BytesMut;

use crate::encoding::{self, Malformed};
use crate::{
    Address, Continuity, Depths, Descriptor, HeldLog, Import, Launch, Listed, Login, MessageId,
    MessageRef, MessageStanding, Outcome, OutputFormat, PutOptions, PutTarget, Redrive, Refusal,
    RouteStep, Selector, Stamp, Ticket,
};

/// The protocol version that every client and broker speaks.
pub const VERSION: u16 = 1;
/// The newest version. It adds [`Request::Pull`] with its frames, selectors and the extension block.
pub const VERSION_2: u16 = 2;
/// The first field of [`Request::Hello`].
pub const MAGIC: [u8; 6] = *b"KEELMQ";

/// Length (4), kind (2), length of the fields (2), request number (8).
pub(crate) const HEADER: usize = 16;

/// The frames of one direction.
pub trait Frame: Sized {
    /// The number of this frame's kind.
    fn kind(&self) -> u16;
    /// Whether a body may follow the fields.
    fn takes_body(&self) -> bool;
    /// Appends the fields to `out`.
    fn encode_fields(&self, out: &mut BytesMut);
    /// Reads the fields of a frame. None means that the kind is unknown.
    fn decode_fields(kind: u16, fields: &[u8]) -> Option<Result<Self, Malformed>>;
}

/// Declares an enum of frames: `kind Name { fields }`, then `+ body` if it takes one, then `& field` if that
/// field is a descriptor, whose extension block follows the fields.
/// Large fields are boxed, because even an empty answer is copied at the size of the largest.
macro_rules! frames {
    (@takes body) => { true };
    (@takes) => { false };
    (@extend $rest:ident $descriptor:ident) => { $descriptor.extension = crate::Extension::decode($rest)? };
    (@extend $rest:ident) => { if !$rest.is_empty() { return Err(Malformed::Trailing($rest.len())) } };
    ($(#[$meta:meta])* $visibility:vis enum $name:ident { $(
        $(#[$variant_meta:meta])*
        $kind:literal $variant:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? } $(+ $body:ident)? $(& $descriptor:ident)?,
    )* }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, PartialEq, Eq)]
        $visibility enum $name {
            $($(#[$variant_meta])* $variant { $($(#[$field_meta])* $field: $type),* },)*
        }

        impl Frame for $name {
            fn kind(&self) -> u16 {
                match self { $(Self::$variant { .. } => $kind,)* }
            }

            fn takes_body(&self) -> bool {
                match self { $(Self::$variant { .. } => frames!(@takes $($body)?),)* }
            }

            fn encode_fields(&self, out: &mut BytesMut) {
                match self { $(Self::$variant { $($field),* } => {
                    encoding::encode(&($($field,)*), out);
                    $(out.extend_from_slice($descriptor.extension.as_bytes());)?
                })* }
            }

            fn decode_fields(kind: u16, fields: &[u8]) -> Option<Result<Self, Malformed>> {
                match kind {
                    $($kind => Some(encoding::decode_prefix::<($($type,)*)>(fields).and_then(|(($($field,)*), rest)| {
                        $(let mut $descriptor = $descriptor;)?
                        frames!(@extend rest $($descriptor)?);
                        Ok(Self::$variant { $($field),* })
                    })),)*
                    _ => None,
                }
            }
        }
    };
}

pub(crate) use frames;

frames! {
    /// A frame from a client. Numbers rise with each request, and 0 asks for no answer.
    pub enum Request {
        /// Starts the handshake. Answered by `Welcome`.
        1 Hello {
            /// [`MAGIC`].
            magic: [u8; 6],
            /// The oldest version that the client speaks.
            min_version: u16,
            /// The newest version that the client speaks.
            max_version: u16,
            /// The interval between heartbeats that the client asks for.
            heartbeat_ms: u32,
            /// The program's name, for operators.
            application: String,
            /// The SVRCONN channel. None takes the supplied one.
            channel: Option<String>,
            /// Whether the client may come back.
            continuity: Continuity,
            /// Who it claims to be.
            login: Option<Login>,
        },
        /// Shows that the client is alive.
        2 Heartbeat {},
        /// Closes the connection. Open units of work roll back.
        3 Goodbye {},
        /// Opens a queue, or makes one from a model. Answered by `Opened`. Under number 0, a refusal
        /// is kept for each use of the handle.
        4 Open {
            /// A number of the client's choice that is not in use.
            handle: u32,
            /// The queue.
            address: Address,
            /// The name of the queue to make from a model. A last `*` becomes a unique ending.
            dynamic_name: Option<String>,
            /// Whether the handle counts in OPPROCS before its first put.
            producer: bool,
            /// The last put that the handle stored before a lost connection, or 0.
            last_stored: u64,
        },
        /// Closes a handle, and ends its gets and consumers.
        5 Close {
            /// The handle.
            handle: u32,
        },
        /// Stores the body as a message.
        6 Put {
            /// Where to.
            target: PutTarget,
            /// The unit of work: a number of the client's choice, which its first use begins.
            unit: Option<u64>,
            /// How to treat the message.
            options: PutOptions,
            /// What to tell the receiver.
            descriptor: Box<Descriptor>,
        } + body & descriptor,
        /// Asks for one message. Answered by `Delivery`, or refused with 2033.
        7 Get {
            /// The queue.
            handle: u32,
            /// What must match.
            selector: Selector,
            /// How long to wait. None is for ever.
            wait_ms: Option<u64>,
        },
        /// Starts a consumer. Answered by `Done`, then by a `Delivery` for each message.
        8 Consume {
            /// The queue.
            handle: u32,
            /// The first credit, in messages.
            messages: u32,
            /// The first credit, in bytes of bodies.
            bytes: u64,
            /// Whether each credit stands for a handler that is waiting now. See [`Response::Pace`].
            paced: bool,
            /// A consumer whose place it takes, and the last delivery seen from that one, as in `Cancel`.
            replaces: Option<(u64, u64)>,
        },
        /// Adds to a consumer's credit.
        9 Credit {
            /// The number of the `Consume` request.
            consumer: u64,
            /// Messages to add.
            messages: u32,
            /// Bytes to add.
            bytes: u64,
        },
        /// Ends a get or a consumer, and returns what the application never saw, uncounted.
        10 Cancel {
            /// The number of the `Get` or `Consume` request.
            request: u64,
            /// The last delivery that the application saw, or 0.
            seen_through: u64,
        },
        /// Removes a delivered message: now, or when its unit of work commits.
        11 Ack {
            /// The delivery.
            delivery: u64,
            /// The unit of work.
            unit: Option<u64>,
        },
        /// Returns a delivered message to its old place.
        12 Return {
            /// The delivery.
            delivery: u64,
            /// Whether to add 1 to its backout count.
            counted: bool,
            /// What went wrong, if it counts.
            error: Option<String>,
        },
        /// Commits a unit of work, or rolls it back if any of its operations was refused.
        13 Commit {
            /// The unit of work.
            unit: u64,
            /// How many puts and acknowledgements the client sent in it.
            operations: u32,
        },
        /// Rolls a unit of work back.
        14 Rollback {
            /// The unit of work.
            unit: u64,
        },
        /// Reads messages and leaves them. Answered by `Browsed` for each, then by `BrowseEnd`.
        15 Browse {
            /// The queue.
            handle: u32,
            /// What must match.
            selector: Selector,
            /// The cursor from the last `BrowseEnd`, or 0 to start.
            after: u64,
            /// The most messages to return.
            count: u32,
            /// Whether to send the bodies.
            bodies: bool,
        },
        /// Runs the MQSC in the body. Answered by `Output`.
        16 Command {
            /// The form of the output.
            format: OutputFormat,
            /// The number of the body's first line in its file, for error messages.
            first_line: u32,
        } + body,
        /// Lists the objects on the way to a queue, through other brokers too. Answered by `Traced`.
        17 Route {
            /// The queue.
            address: Address,
        },
        /// Moves or discards messages, each in one step. Answered by `Redriven`.
        18 Redrive {
            /// Their queue.
            handle: u32,
            /// Up to [`crate::limits::MAX_REDRIVE`] of them.
            messages: Vec<MessageId>,
            /// What to do with each.
            action: Redrive,
            /// Whether only to check.
            dry_run: bool,
        },
        /// Stops the broker from freeing log files, for a backup, until `ReleaseLog` or the
        /// connection's end.
        19 HoldLog {},
        /// Ends the hold. Refused if the broker had to break it.
        20 ReleaseLog {},
        /// Lets the session forget what became of the requests below this number.
        21 Settled {
            /// The lowest put, acknowledgement or commit that has no answer, or the next number.
            below: u64,
        },
        /// Returns a delivered message for a later try, on the budget of RETRYLIM.
        22 Retry {
            /// The delivery.
            delivery: u64,
            /// How long it waits. None takes the queue's backoff.
            delay_ms: Option<u64>,
            /// What went wrong.
            error: Option<String>,
        },
        /// Sends a delivered message to the backout queue.
        23 Reject {
            /// The delivery.
            delivery: u64,
            /// What is wrong with it.
            error: String,
        },
        /// Starts a delivery's lease again.
        24 Extend {
            /// The delivery.
            delivery: u64,
            /// For how long. None is the queue's LEASE.
            lease_ms: Option<u64>,
        },
        /// Counts a queue's messages. Answered by `Counted`.
        25 Count {
            /// The queue.
            handle: u32,
        },
        /// The first phase of a commit. The unit then outlives the connection.
        26 Prepare {
            /// The unit of work.
            unit: u64,
            /// As in `Commit`.
            operations: u32,
            /// Its XA id.
            xid: String,
        },
        /// Ends a prepared unit of work.
        27 Resolve {
            /// Its XA id.
            xid: String,
            /// False rolls it back.
            commit: bool,
        },
        /// Lists prepared units of work. Answered by `Prepared`.
        28 Recover {
            /// The last XA id of the previous answer, or empty to start.
            after: String,
        },
        /// Opens a handle whose puts are publications. Answered as `Open` is.
        29 OpenTopic {
            /// As in `Open`.
            handle: u32,
            /// The topic string.
            topic: String,
            /// As in `Open`.
            last_stored: u64,
        },
        /// Makes or resumes a subscription, and opens a handle on its queue. Answered as `Open` is.
        30 Subscribe {
            /// As in `Open`.
            handle: u32,
            /// A topic string, which may have wildcards. Empty only resumes.
            filter: String,
            /// The name of a durable subscription. Without one it ends with the handle.
            durable: Option<String>,
            /// Whether a new subscription goes without the retained publications.
            new_only: bool,
        },
        /// Ends a durable subscription.
        31 Unsubscribe {
            /// Its name.
            name: String,
        },
        /// Asks what to run for a trigger message. Answered by `Run`.
        32 Launch {
            /// Its delivery.
            delivery: u64,
        },
        /// Declares a worker that is running already. Answered by the `Delivery` of its trigger message.
        33 Adopt {
            /// The initiation queue.
            handle: u32,
            /// The worker's queue.
            queue: String,
        },
        /// Asks for the broker's metrics and findings. Answered by `Output`, with JSON in the body.
        34 Status {},
        /// Names a queue's messages, damaged ones too, without reading them. Answered by `Listed`.
        35 List {
            /// The queue.
            handle: u32,
            /// Only the messages with this id.
            message_id: Option<MessageId>,
            /// The cursor from the last `Listed`, or 0 to start.
            after: u64,
        },
        /// As `Redrive`, for messages from a listing.
        36 RedriveListed {
            /// Their queue.
            handle: u32,
            /// Up to [`crate::limits::MAX_REDRIVE`] of them.
            messages: Vec<MessageRef>,
            /// What to do with each.
            action: Redrive,
            /// Whether only to check.
            dry_run: bool,
        },
        /// Starts a consumer that states its demand. Answered by `Pulling`, then by an `Offer` for each message.
        37 Pull {
            /// The queue.
            handle: u32,
            /// The bytes of bodies that may be offered and not yet taken. One message may overdraw them.
            bytes: u64,
            /// As in `Consume`.
            replaces: Option<(u64, u64)>,
        },
        /// Replaces a consumer's demand. The offers that it has not yet taken count against it.
        38 Demand {
            /// The number of the `Pull` request.
            consumer: u64,
            /// The handlers that wait now.
            waiting: u32,
            /// How many more messages it wants in its buffer.
            ahead: u32,
        },
        /// Says that handlers have taken offers. That ends each message's wait, and starts its lease.
        39 Taken {
            /// Up to [`crate::limits::MAX_TAKEN`] deliveries, each with the microseconds since it was taken.
            deliveries: Vec<(u64, u32)>,
        },
        /// As `Open`, for a handle whose gets, consumers, browses and counts see only the messages that match.
        40 OpenSelected {
            /// As in `Open`.
            handle: u32,
            /// The queue.
            address: Address,
            /// In the syntax of JMS.
            selector: String,
        },
        /// As `Subscribe`, for a subscription that gets only the publications that match.
        41 SubscribeSelected {
            /// As in `Open`.
            handle: u32,
            /// As in `Subscribe`.
            filter: String,
            /// As in `Subscribe`.
            durable: Option<String>,
            /// As in `Subscribe`.
            new_only: bool,
            /// In the syntax of JMS.
            selector: String,
        },
        /// In place of `Hello`: asks any member of a group for the group's status. Answered by `Output`, with JSON in
        /// the body. The connection then ends.
        42 GroupStatus {},
        /// As `GroupStatus`, after the group has moved its leadership.
        43 GroupSwitch {
            /// The member that is to lead, or None for any other.
            to: Option<String>,
        },
        /// As `Put` on a queue, for a message that was on one before. Answered by `Duplicate` if its place in its file
        /// was passed already.
        44 Import {
            /// As in `Put`.
            target: PutTarget,
            /// As in `Put`. A stamp replaces the expiry and the delay.
            options: PutOptions,
            /// What to keep, and where the message is in its file.
            import: Box<Import>,
            /// As in `Put`.
            descriptor: Box<Descriptor>,
        } + body & descriptor,
    }
}

frames! {
    /// A frame from the broker, under the number of the request that it answers.
    pub enum Response {
        /// Admits the client.
        101 Welcome {
            /// The version that both ends now speak.
            version: u16,
            /// The queue manager's name.
            qmgr: String,
            /// The session that was asked for, or else a new one.
            ticket: Ticket,
            /// The longest body that this connection carries. A queue may take less.
            max_length: u32,
            /// The interval between heartbeats.
            heartbeat_ms: u32,
        },
        /// Shows that the broker is alive.
        102 Heartbeat {},
        /// The request took effect.
        103 Done {},
        /// The request had no effect. Under number 0, the broker is closing the connection.
        104 Refused {
            /// Why.
            refusal: Refusal,
        },
        /// The handle is open.
        105 Opened {
            /// The name that was opened, or that of the queue made from a model.
            name: String,
            /// Whether it made a queue that ends with it.
            owns_queue: bool,
        },
        /// A message that the client now holds, until `Ack` or `Return`.
        106 Delivery {
            /// The number by which to settle it. It rises with each delivery to a reader.
            delivery: u64,
            /// How long the client may hold it.
            lease_ms: Option<u64>,
            /// What the broker says about it.
            stamp: Box<Stamp>,
            /// What the sender said about it.
            descriptor: Box<Descriptor>,
        } + body & descriptor,
        /// A copy of a message that stays on its queue.
        107 Browsed {
            /// Whether it could be got now, and if not, why.
            standing: MessageStanding,
            /// What the broker says about it.
            stamp: Box<Stamp>,
            /// What the sender said about it.
            descriptor: Box<Descriptor>,
        } + body & descriptor,
        /// Ends the answer to `Browse`.
        108 BrowseEnd {
            /// Where to go on, or None at the end of the queue.
            next: Option<u64>,
        },
        /// What MQSC printed, in the body.
        109 Output {
            /// The worst outcome among the commands.
            outcome: Outcome,
        } + body,
        /// A route.
        110 Traced {
            /// In order.
            steps: Vec<RouteStep>,
        },
        /// What became of each message of a `Redrive`.
        111 Redriven {
            /// In the request's order. None means that it was done.
            refusals: Vec<Option<Refusal>>,
        },
        /// Answers `HoldLog`.
        112 LogHeld {
            /// What to copy.
            log: HeldLog,
        },
        /// The put stored nothing, because an earlier one had its deduplication id.
        113 Duplicate {
            /// The earlier put's message.
            original: MessageId,
        },
        /// Tells a consumer whether its queue needs paced credit. On such a queue, a consumer that
        /// is not paced gets no deliveries. To one that `Pull` started, it says that the next message
        /// is only for a handler that waits.
        114 Pace {
            /// True for a queue with BOTHRESH, LEASE or MAXRATE.
            paced: bool,
        },
        /// Answers `Count`.
        115 Counted {
            /// The counts.
            depths: Depths,
        },
        /// Answers `Recover`.
        116 Prepared {
            /// The next XA ids, in order. None are left if it is empty.
            xids: Vec<String>,
        },
        /// Answers `Launch`.
        117 Run {
            /// What to run.
            launch: Box<Launch>,
        },
        /// A page of a listing.
        118 Listed {
            /// In the queue's order.
            messages: Vec<Listed>,
            /// Where to go on, or None at the end of the queue.
            next: Option<u64>,
        },
        /// Answers `Pull`.
        119 Pulling {
            /// The broker's monotonic clock.
            uptime_us: u64,
        },
        /// A delivery to a consumer that `Pull` started.
        120 Offer {
            /// As in `Delivery`.
            delivery: u64,
            /// How long the client may hold it, once a handler has taken it.
            lease_ms: Option<u64>,
            /// The broker's monotonic clock, when it chose the message.
            uptime_us: u64,
            /// The time that the message then had left.
            expires_in_us: Option<u64>,
            /// Whether it is only for a handler that waits, and may not lie in a buffer.
            paced: bool,
            /// What the broker says about it.
            stamp: Box<Stamp>,
            /// What the sender said about it.
            descriptor: Box<Descriptor>,
        } + body & descriptor,
    }
}

impl Request {
    /// Whether a broker of [`VERSION`] cannot read it.
    pub fn needs_version_2(&self) -> bool {
        match self {
            Self::Put { descriptor, .. } => !descriptor.extension.is_empty(),
            Self::OpenSelected { .. } | Self::SubscribeSelected { .. } | Self::Import { .. } => {
                true
            }
            Self::Redrive { action, .. } | Self::RedriveListed { action, .. } => {
                matches!(action, Redrive::Forward(_))
            }
            _ => false,
        }
    }

    /// Whether a session remembers that it took effect, so that it is safe to send again.
    pub fn takes_effect_once(&self) -> bool {
        matches!(
            self,
            Self::Put { unit: None, .. }
                | Self::Import { .. }
                | Self::Ack { unit: None, .. }
                | Self::Return { .. }
                | Self::Retry { .. }
                | Self::Reject { .. }
                | Self::Commit { .. }
                | Self::Prepare { .. }
                | Self::Resolve { .. }
        )
    }
}
