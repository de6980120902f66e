//! Reports: messages by which the broker tells a sender what became of its message.

use serde::{Deserialize, Serialize};

use crate::Reason;

/// The reports that a sender asks for. They go to its message's reply-to queue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reports {
    /// When it reaches the queue that it is for.
    pub arrival: bool,
    /// When a consumer's acknowledgement removes it.
    pub delivery: bool,
    /// When it is discarded at its expiry.
    pub expiry: bool,
    /// When it is dead-lettered, backed out or dropped.
    pub exception: bool,
}

impl Reports {
    /// Whether it asks for any.
    pub fn any(self) -> bool {
        self != Self::default()
    }

    /// Whether it asks for this one.
    pub fn wants(self, feedback: Feedback) -> bool {
        match feedback {
            Feedback::ARRIVED => self.arrival,
            Feedback::DELIVERED => self.delivery,
            Feedback::EXPIRED => self.expiry,
            _ => self.exception,
        }
    }
}

/// What a report says: one of the constants, or for an exception the number of its [`Reason`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Feedback(pub u16);

impl Feedback {
    /// The message expired.
    pub const EXPIRED: Self = Self(258);
    /// It reached its queue.
    pub const ARRIVED: Self = Self(259);
    /// A consumer acknowledged it.
    pub const DELIVERED: Self = Self(260);

    /// The name, such as `ARRIVED` or `Q_FULL`.
    pub fn name(self) -> &'static str {
        match self {
            Self::EXPIRED => "EXPIRED",
            Self::ARRIVED => "ARRIVED",
            Self::DELIVERED => "DELIVERED",
            Self(reason) => Reason(reason).name(),
        }
    }
}
