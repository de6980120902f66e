//! What can go wrong, and whether trying again can help.

use std::time::Duration;

use keelmq_protocol::{Reason, Refusal, Response};

/// A failed call. Its text names the cause and the remedy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request had no effect. The connection is still good.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// There is no connection, and the request had no effect.
    #[error("{0}")]
    Disconnected(Refusal),
    /// The connection ended after the request was sent, and reconnecting could not tell more. The request took effect
    /// whole, or not at all.
    #[error("{}: The request may or may not have taken effect, because the connection ended first. {}", Reason::CALL_INTERRUPTED, .0.text)]
    OutcomeUnknown(Refusal),
    /// A request was stored, and no reply came in this time. It may still be carried out.
    #[error("{reason}: The request was stored, and no reply came in {0:?}.", reason = Reason::NO_MSG_AVAILABLE)]
    NoReply(Duration),
}

/// What a caller can do about an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retry {
    /// Try again after a pause, as when a queue is full.
    Later,
    /// Connect again, and then try again.
    AfterConnecting,
    /// The first try may have worked, so a second could double it.
    OnlyIfIdempotent,
    /// The same request fails again until the program or a definition changes.
    Never,
}

impl Error {
    /// The reason code.
    pub fn reason(&self) -> Reason {
        match self {
            Self::Refused(refusal) | Self::Disconnected(refusal) => refusal.reason,
            Self::OutcomeUnknown(_) => Reason::CALL_INTERRUPTED,
            Self::NoReply(_) => Reason::NO_MSG_AVAILABLE,
        }
    }

    /// Whether and how trying again can help.
    pub fn retry(&self) -> Retry {
        match self {
            Self::OutcomeUnknown(_) | Self::NoReply(_) => Retry::OnlyIfIdempotent,
            _ if !self.reason().is_transient() => Retry::Never,
            Self::Refused(Refusal {
                cause: Some(cause), ..
            }) if !cause.is_transient() => Retry::Never,
            Self::Refused(_) => Retry::Later,
            Self::Disconnected(_) => Retry::AfterConnecting,
        }
    }

    /// When the broker expects that the same request could succeed.
    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::Refused(refusal) = self {
            refusal.retry_after_ms.map(Duration::from_millis)
        } else {
            None
        }
    }

    /// Whether trying again is safe, and can succeed.
    pub fn is_retryable(&self) -> bool {
        matches!(self.retry(), Retry::Later | Retry::AfterConnecting)
    }

    pub(crate) fn unexpected(response: &Response) -> Self {
        let kind = keelmq_protocol::Frame::kind(response);
        Refusal::new(
            Reason::PROTOCOL_ERROR,
            format!("The broker answered with a frame of kind {kind}, which has no place here."),
        )
        .into()
    }
}
