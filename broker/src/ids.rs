//! The ids that the log stores. One counter gives them all, and never goes back.

use serde::{Deserialize, Serialize};

/// Names a stored message, a shared body or a deduplication entry. The other id types are converted from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub u64);

macro_rules! id_types {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl From<Id> for $name {
            fn from(id: Id) -> Self {
                Self(id.0)
            }
        }
    )*};
}

id_types! {
    /// An object of any type.
    ObjectId,
    /// A local queue. The engine gets one from `Object::as_queue`, which checks the type.
    QueueId,
    /// A channel. The engine gets one from `Object::as_channel`.
    ChannelId,
    /// A unit of work.
    UnitId,
    /// A channel's sequence numbers with one partner.
    LinkId,
    /// A client's session. The client knows it by its ticket.
    SessionKey,
}

impl From<QueueId> for ObjectId {
    fn from(queue: QueueId) -> Self {
        Self(queue.0)
    }
}

impl From<ChannelId> for ObjectId {
    fn from(channel: ChannelId) -> Self {
        Self(channel.0)
    }
}
