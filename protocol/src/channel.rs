//! The frames between two brokers. They use the header of client frames, with request number 0.

use bytes::BytesMut;
use serde::{Deserialize, Serialize};

use crate::encoding::{self, Malformed};
use crate::frame::frames;
use crate::{Address, Descriptor, Frame, Refusal, RouteStep, Stamp};

frames! {
    /// A frame of a channel. `docs/internals/channel-protocol.md` gives their order.
    pub enum ChannelFrame {
        /// Shows that this end is alive.
        102 Heartbeat {},
        /// Ends the connection because of a fault. A broker that knows no channels can send it too.
        104 Refused {
            /// Why.
            refusal: Refusal,
        },
        /// The caller's first frame.
        201 Join {
            /// [`crate::MAGIC`].
            magic: [u8; 6],
            /// The oldest version that the caller speaks.
            min_version: u16,
            /// The newest version that the caller speaks.
            max_version: u16,
            /// The channel's name, which is the same at both ends.
            channel: String,
            /// The caller's name.
            qmgr: String,
            /// What the caller wants.
            intent: Intent,
        },
        /// One end's limits. Each sends them first, and again whenever they change.
        202 Terms {
            /// This end's name.
            qmgr: String,
            /// Its limits.
            terms: Terms,
        },
        /// What the receiver has durably committed.
        203 Position {
            /// A random id of the receiver's record of the channel. It changes if that record is
            /// replaced.
            identity: [u8; 16],
            /// The last message's number.
            number: u64,
            /// The id of that message's batch.
            batch: u64,
            /// Whether an administrator set the number.
            was_reset: bool,
        },
        /// Sets the receiver's position, after an administrator's RESET. Answered by `Position`.
        204 Reset {
            /// The number before the next message's.
            number: u64,
            /// A new batch id.
            batch: u64,
        },
        /// One message.
        205 Message {
            /// None for a fast non-persistent message.
            number: Option<u64>,
            /// The random id of its batch.
            batch: u64,
            /// The sender's clock, against which the expiry time is read.
            sent_at: u64,
            /// The channels that it has crossed before this one.
            hops: u8,
            /// Whether it may become non-persistent to reach a temporary queue.
            may_drop_persistence: bool,
            /// The fields that the broker set, such as the message's id and destination.
            stamp: Box<Stamp>,
            /// The fields that the application set.
            descriptor: Box<Descriptor>,
        } + body & descriptor,
        /// Asks the receiver to commit.
        206 EndBatch {},
        /// The receiver has durably dealt with the next messages.
        207 Confirm {
            /// How many, fast ones included.
            count: u32,
            /// Its last number now.
            number: u64,
        },
        /// The receiver cannot place the next message, and discards all until `Rewound`.
        208 Halt {
            /// Why.
            obstacle: StallReason,
        },
        /// The sender has returned every unconfirmed message to its transmission queue.
        209 Rewound {},
        /// Reports why the channel is stalled at this end, or that it no longer is.
        210 Obstructed {
            /// The cause.
            obstacle: Option<StallReason>,
        },
        /// Ends the connection with nothing wrong.
        211 Goodbye {},
        /// Asks for the limits on the rest of a route. Answered by `Traced`.
        212 Trace {
            /// An id of the caller's choice, which `Traced` repeats.
            id: u64,
            /// Where to. None asks only whether the channel answers.
            address: Option<Address>,
            /// The channels that were crossed before this one.
            hops: u8,
        },
        /// The rest of a route.
        213 Traced {
            /// The id from `Trace`.
            id: u64,
            /// In order.
            steps: Vec<RouteStep>,
        },
        /// The called broker's first frame, if both ends speak a version above 1.
        214 Version {
            /// The version that both ends now speak.
            version: u16,
        },
    }
}

/// Why one broker calls another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    /// To send messages.
    Send,
    /// To be sent messages, as a requester.
    Receive,
    /// To ask one `Trace`. It touches no sequence number.
    Probe,
}

/// The limits of one end of a channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// The longest body.
    pub max_length: u32,
    /// The most messages in a batch.
    pub batch_size: u32,
    /// Seconds between heartbeats, or 0 for none.
    pub heartbeat: u32,
    /// Whether non-persistent messages go without a number.
    pub fast: bool,
}

impl Terms {
    /// The limits that both ends use, which are the same whichever end computes them.
    pub fn agree(self, other: Self) -> Self {
        Self {
            max_length: self.max_length.min(other.max_length),
            batch_size: self.batch_size.min(other.batch_size).max(1),
            heartbeat: if self.heartbeat.min(other.heartbeat) == 0 {
                0
            } else {
                self.heartbeat.max(other.heartbeat)
            },
            fast: self.fast && other.fast,
        }
    }
}

/// Why a connected channel does not deliver.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StallReason {
    /// True while the receiver waits for room. False if the message can be neither delivered nor
    /// dead-lettered.
    pub paused: bool,
    /// The cause and the remedy.
    pub refusal: Refusal,
}
