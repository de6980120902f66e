//! The server side of AMQP 1.0, without I/O and without any knowledge of queues.
//!
//! [`frame`] reads and writes frames, [`Endpoint`] keeps one connection's sessions and links, and [`message`]
//! finds the sections of a message. All input passes [`decode`], which checks it before the decoder sees it.
#![warn(missing_docs)]

mod encoding;
mod endpoint;
pub mod frame;
pub mod message;

pub use encoding::{decode, encode};
pub use endpoint::{Endpoint, Event, Incoming, LinkId, MAX_SESSIONS, Sent};
pub use fe2o3_amqp_types as types;
pub use serde_amqp::described::Described;
pub use serde_amqp::descriptor::Descriptor;
pub use types::definitions::Error;
use types::definitions::ErrorCondition;

/// An error with a description.
pub fn error(condition: impl Into<ErrorCondition>, description: impl Into<String>) -> Error {
    Error::new(condition, description.into(), None)
}
