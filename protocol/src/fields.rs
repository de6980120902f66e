//! Types that frames carry, other than the parts of a message.

use serde::{Deserialize, Serialize};

use crate::limits::MAX_SELECTOR;
use crate::{Address, CorrelId, MessageId, Reason, Refusal};

/// What a message on a queue is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum MessageStanding {
    /// It can be got.
    Ready,
    /// A client or a channel has it.
    Held,
    /// It waits out a delay or a backoff.
    Delayed,
    /// It waits for an earlier message with its key.
    Blocked,
    /// It has used up its attempts or was rejected, and no backout queue could take it.
    Parked,
    /// The broker cannot read it from its disk. Only a listing shows such a message.
    Damaged,
}

/// The cursor that starts a browse or a listing in the order of arrival. With 0 they start in the order of delivery.
pub const OLDEST_FIRST: u64 = 2 << 60;

/// Names one stored message. Its id alone may not, because the copies of a publication share one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct MessageRef {
    /// The broker's own number for it.
    pub stored: u64,
    /// Its id.
    pub id: MessageId,
}

/// What a listing says of one message.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    /// Which message it is.
    pub message: MessageRef,
    /// Whether it could be got now, and if not, why.
    pub standing: MessageStanding,
    /// For a dead letter: why it is one, and the queue that it was meant for.
    pub dead_letter: Option<(Reason, Address)>,
    /// The length of its body.
    pub length: u32,
    /// Whether it has expired, and is kept because it was set aside.
    pub expired: bool,
}

/// How many of a queue's messages have each [`MessageStanding`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each is named after its standing")]
pub struct Depths {
    pub ready: u64,
    pub held: u64,
    pub delayed: u64,
    pub blocked: u64,
    pub parked: u64,
}

/// The queue of a put.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum PutTarget {
    /// An open queue.
    Handle {
        /// The handle.
        handle: u32,
        /// If set, the put is refused unless that one, or a later one, was stored through the handle.
        after: Option<u64>,
    },
    /// A queue that is opened for this put alone.
    Address(Address),
}

/// Which messages a get or browse wants. Every part that is set must match.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selector {
    /// The message's id.
    pub message_id: Option<MessageId>,
    /// The message's correlation id.
    pub correl_id: Option<CorrelId>,
}

/// Refuses a JMS selector that is too long. The broker checks its syntax.
pub fn check_selector_length(selector: &str) -> Result<(), Refusal> {
    if selector.len() > MAX_SELECTOR {
        let text = format!(
            "The selector has {} bytes, and may have {MAX_SELECTOR}. Shorten it.",
            selector.len()
        );
        return Err(Refusal::new(Reason::SELECTOR_SYNTAX_ERROR, text));
    }
    Ok(())
}

/// The files of a broker's log, and the part of them that holds all that it has confirmed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldLog {
    /// The folder's absolute path, on the broker's host.
    pub folder: String,
    /// The oldest segment.
    pub first: u32,
    /// The newest segment.
    pub last: u32,
    /// Where the synced frames end in that one.
    pub end: u32,
}

/// What to do with a dead letter.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Redrive {
    /// Move it to the queue that it was meant for, unless it has expired.
    Replay,
    /// Move it to this queue, unless it has expired.
    MoveTo(Address),
    /// Remove it.
    Discard,
    /// As `Replay`, but one that has expired goes too, without an expiry.
    ReplayEvenIfExpired,
    /// As `MoveTo`, but one that has expired goes too, without an expiry.
    MoveToEvenIfExpired(Address),
    /// Move it to this queue as it is. A dead letter stays one, and a delay goes on.
    Forward(Address),
}

impl Redrive {
    /// The queue that it names, if it names one.
    pub fn address(&self) -> Option<&Address> {
        match self {
            Self::MoveTo(address) | Self::MoveToEvenIfExpired(address) | Self::Forward(address) => {
                Some(address)
            }
            Self::Replay | Self::ReplayEvenIfExpired | Self::Discard => None,
        }
    }
}

/// The form of MQSC's output.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum OutputFormat {
    /// For people.
    Text,
    /// One JSON object a line, one line a command.
    Json,
}

/// How an MQSC command ended, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Outcome {
    /// It ran.
    Done,
    /// It was valid, and could not be carried out.
    Failed,
    /// It was not valid.
    SyntaxError,
}

/// One object on a message's way.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RouteStep {
    /// The queue manager that has it.
    pub qmgr: String,
    /// As it follows ALTER in MQSC, such as `CHANNEL(TO.QM2) CHLTYPE(SDR)`.
    pub object: String,
    /// Its MAXMSGL, if it has one.
    pub max_length: Option<u32>,
    /// True for a client channel that a reader of the queue could use, and none does now. It is also true for
    /// the backout queue and the dead-letter queue, which only a message that fails reaches.
    pub optional: bool,
    /// What delays a message here.
    pub note: Option<String>,
    /// What stops any message here.
    pub problem: Option<Refusal>,
}

impl RouteStep {
    /// Whether a body of this length exceeds its MAXMSGL.
    pub fn is_too_small_for(&self, length: u64) -> bool {
        self.max_length
            .is_some_and(|limit| u64::from(limit) < length)
    }

    /// Whether it is the backout queue or the dead-letter queue of the route's last queue.
    pub fn takes_failed_messages(&self) -> bool {
        self.optional && self.object.starts_with("QLOCAL")
    }

    /// The reason that a message gets if it is too long for this step.
    pub fn reason_if_too_long(&self) -> Reason {
        match self.object.as_str() {
            "QMGR" => Reason::MSG_TOO_BIG_FOR_Q_MGR,
            object if object.ends_with("(SVRCONN)") => Reason::DATA_LENGTH_ERROR,
            object if object.starts_with("CHANNEL") => Reason::MSG_TOO_BIG_FOR_CHANNEL,
            _ => Reason::MSG_TOO_BIG_FOR_Q,
        }
    }
}
