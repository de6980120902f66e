//! What the log says of a message that waits, has failed, or could not be delivered.

use keelmq_protocol::{Address, DeadLetter, Reason, Refusal};
use serde::{Deserialize, Serialize};

use super::stored;
use crate::ids::QueueId;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub backouts: u16,
    pub history: History,
}

impl Counts {
    /// The counts of a message that has not failed yet.
    pub fn delayed_until(due: Option<u64>) -> Self {
        Self {
            backouts: 0,
            history: History {
                due,
                ..History::default()
            },
        }
    }
}

/// Most messages have the default, which takes no memory.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub retries: u32,
    /// It is not delivered before this time.
    pub due: Option<u64>,
    pub last_error: Option<String>,
    /// Set while it is parked: it has used up its attempts, and no backout queue takes it.
    pub failure: Option<Failure>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: u16,
    /// Whether the later messages of its key wait for it.
    pub holds_key: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetterHeader {
    pub reason: u16,
    pub text: String,
    #[serde(with = "stored")]
    pub intended: Address,
    pub time: u64,
    pub by_qmgr: String,
    pub by: String,
    /// None unless consumers failed with it.
    pub backout: Option<Backout>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backout {
    /// The message's counts when it came to its present queue. That queue's limits apply only to later failures.
    pub backouts: u16,
    pub retries: u32,
    /// The queues on which the message has failed. The broker never moves it back to one of them.
    pub trail: Vec<QueueId>,
    /// The queue on which its key waits for it, and the sequence of its place there.
    pub held_turn: Option<(QueueId, u64)>,
}

impl DeadLetterHeader {
    pub fn to_dead_letter(&self) -> DeadLetter {
        let Self {
            reason,
            text,
            intended,
            time,
            by_qmgr,
            by,
            ..
        } = self.clone();
        DeadLetter {
            cause: Refusal::new(Reason(reason), text),
            intended,
            time,
            by_qmgr,
            by,
        }
    }
}
