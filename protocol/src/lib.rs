//! The wire protocol of keelmq, shared by the broker and the client.
//!
//! [`Request`] and [`Response`] list every frame. [`Decoder`] reads frames from a byte stream, and
//! [`Outbound`] gathers them for one vectored write. `docs/reference/protocol.md` gives the bytes.
#![warn(missing_docs)]

mod backoff;
mod channel;
mod conname;
mod decoder;
pub mod encoding;
mod extension;
mod fields;
mod frame;
mod heartbeat;
mod identity;
mod import;
pub mod limits;
mod message;
mod name;
mod outbound;
mod property;
mod read_buffer;
mod reason;
mod report;
mod session;
mod text;
mod text_file;
mod topic;

pub use backoff::Backoff;
pub use channel::{ChannelFrame, Intent, StallReason, Terms};
pub use conname::parse_addresses;
pub use decoder::{DecodeError, Decoder, Piece};
pub use extension::{Extension, Tag};
pub use fields::{
    Depths, HeldLog, Listed, MessageRef, MessageStanding, OLDEST_FIRST, Outcome, OutputFormat,
    PutTarget, Redrive, RouteStep, Selector, check_selector_length,
};
pub use frame::{Frame, MAGIC, Request, Response, VERSION, VERSION_2};
pub use heartbeat::Heartbeat;
pub use identity::{DistinguishedName, Login, Secured, glob, needs_tls13};
pub use import::{Import, Progress};
pub use message::{
    Address, CorrelId, DeadLetter, Descriptor, InvalidId, MessageId, Persistence, PutOptions,
    SessionId, Stamp,
};
pub use name::{InvalidName, check_name, check_xid};
pub use outbound::Outbound;
pub use property::{Properties, PropertyType, PropertyValue};
pub use read_buffer::ReadBuffer;
pub use reason::{Reason, Refusal};
pub use report::{Feedback, Reports};
pub use session::{Continuity, Resumption, Ticket};
pub use text::{Quoted, one_line};
pub use text_file::decode_text;
pub use topic::{Launch, Publication, check_topic};
