//! Refusals as AMQP errors. A client library picks its exception by the condition, and shows the description.

use keelmq_amqp::Error;
use keelmq_amqp::types::definitions::{
    AmqpError, ConnectionError, ErrorCondition, Fields, LinkError,
};
use keelmq_amqp::types::primitives::Value;
use keelmq_amqp::types::transaction::TransactionError;
use keelmq_protocol::{Reason, Refusal};

fn condition_of(reason: Reason) -> ErrorCondition {
    match reason {
        Reason::UNKNOWN_OBJECT_NAME
        | Reason::UNKNOWN_ALIAS_BASE_Q
        | Reason::UNKNOWN_REMOTE_Q_MGR
        | Reason::UNKNOWN_XMIT_Q
        | Reason::UNKNOWN_CHANNEL_NAME
        | Reason::OBJECT_NAME_ERROR
        | Reason::TOPIC_STRING_ERROR
        | Reason::NO_SUBSCRIPTION => AmqpError::NotFound.into(),
        Reason::NOT_AUTHORIZED => AmqpError::UnauthorizedAccess.into(),
        Reason::Q_FULL
        | Reason::Q_SPACE_NOT_AVAILABLE
        | Reason::WAIT_TOO_LONG
        | Reason::PUBLICATION_FAILURE
        | Reason::HANDLE_NOT_AVAILABLE
        | Reason::SYNCPOINT_LIMIT_REACHED
        | Reason::MAX_CONNS_LIMIT_REACHED
        | Reason::CHANNEL_NOT_AVAILABLE
        | Reason::LIMIT_REACHED => AmqpError::ResourceLimitExceeded.into(),
        Reason::MSG_TOO_BIG_FOR_Q | Reason::MSG_TOO_BIG_FOR_Q_MGR | Reason::DATA_LENGTH_ERROR => {
            LinkError::MessageSizeExceeded.into()
        }
        Reason::OBJECT_IN_USE | Reason::SUBSCRIPTION_IN_USE => AmqpError::ResourceLocked.into(),
        Reason::Q_DELETED => AmqpError::ResourceDeleted.into(),
        Reason::SELECTOR_SYNTAX_ERROR | Reason::MD_ERROR | Reason::EXPIRY_ERROR => {
            AmqpError::InvalidField.into()
        }
        Reason::FUNCTION_NOT_SUPPORTED => AmqpError::NotImplemented.into(),
        Reason::BACKED_OUT => TransactionError::Rollback.into(),
        Reason::Q_MGR_STOPPING | Reason::CONNECTION_QUIESCING | Reason::CONNECTION_BROKEN => {
            ConnectionError::ConnectionForced.into()
        }
        _ => AmqpError::NotAllowed.into(),
    }
}

pub fn error_of(refusal: &Refusal) -> Error {
    let mut info = Fields::new();
    info.insert("reason".into(), Value::Int(refusal.reason.0.into()));
    if let Some(wait) = refusal.retry_after_ms {
        info.insert("retry-after".into(), Value::Ulong(wait));
    }
    Error::new(condition_of(refusal.reason), refusal.to_string(), info)
}

pub fn refused(reason: Reason, text: impl Into<String>) -> Error {
    error_of(&Refusal::new(reason, text))
}

/// For the broker's log, and for a message's last error.
pub fn describe(error: &Error) -> String {
    match &error.description {
        Some(description) => description.clone(),
        None => format!("{:?}", error.condition),
    }
}
