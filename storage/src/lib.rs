//! The segment log of keelmq: opaque records in, positions out. It knows nothing of queues.
//!
//! [`open`] replays the log and returns its four parts, each for another thread:
//!
//! - the [`Tail`] gives a record its position, in memory;
//! - the [`Writer`] turns what the tail gathered into one write and one sync;
//! - the [`Reader`] returns a record, from recent frames or from disk;
//! - the [`SegmentManager`] prepares, summarises and frees segment files.
//!
//! A member of a group opens its log as a [`MemberLog`], which takes frames that a leader has encoded.
//!
//! The crate starts no thread and reads no clock. `docs/internals/storage.md` gives the format.
#![warn(missing_docs)]

mod backup;
mod ballast;
mod cache;
pub mod disk;
mod error;
mod files;
mod format;
mod inspect;
mod manager;
mod manifest;
mod member;
mod pool;
mod position;
mod reader;
mod recovery;
mod scan;
mod segment;
mod shared;
mod summary;
mod tail;
mod writer;

pub use backup::{Snapshot, back_up};
pub use ballast::retry_if_full;
pub use error::Error;
pub use format::SegmentSize;
pub use inspect::{Findings, Inspector, Problem, Severity};
pub use manager::{Inventory, SegmentManager, Urgency};
pub use member::{
    Contents, EncodedFrame, Frames, LogEnd, MemberLog, Opened, Outline, Retention, Staging,
    leave_group,
};
pub use position::{Extent, Position};
pub use reader::{Pinned, Reader, Record};
pub use recovery::{Log, NewLog, TornTail, open, open_by_segment};
pub use segment::Segment;
pub use summary::Summary;
pub use tail::{Frame, Tail};
pub use writer::Writer;
