//! The types of object that MQSC defines, and their attributes.
//!
//! One table for each type drives parsing, validation, DISPLAY, JSON and `docs/attributes.md`.

mod attribute;
mod channel_tables;
mod supplied;
mod tables;
mod topic_tables;

use std::collections::BTreeMap;

pub use attribute::{Attribute, Role, Status, Type, Value, parse_addresses, parse_size};
pub use channel_tables::{CHSTATUS, LSSTATUS};
use serde::{Deserialize, Serialize};
pub use supplied::*;
pub use tables::TRANSACTION;
pub use topic_tables::{SBSTATUS, TPSTATUS};

/// A type of object. The log stores its position in this list, so a new one goes last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    QueueManager,
    LocalQueue,
    AliasQueue,
    ModelQueue,
    RemoteQueue,
    Sender,
    Server,
    Receiver,
    Requester,
    ServerConnection,
    Listener,
    Process,
    Topic,
    Subscription,
}

/// Objects of one namespace cannot share a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Namespace {
    QueueManager,
    Queue,
    Channel,
    Listener,
    Process,
    Topic,
    Subscription,
}

impl Namespace {
    pub fn noun(self) -> &'static str {
        match self {
            Self::QueueManager => "queue manager",
            Self::Queue => "queue",
            Self::Channel => "channel",
            Self::Listener => "listener",
            Self::Process => "process",
            Self::Topic => "topic",
            Self::Subscription => "subscription",
        }
    }

    pub fn kinds(self) -> Vec<Kind> {
        Kind::ALL.into_iter().filter(|kind| kind.namespace() == self).collect()
    }
}

/// A kind's keyword, namespace, table, and the supplied object from which DEFINE copies what it is not given.
type KindRow = (&'static str, Namespace, &'static [Attribute], Option<&'static str>);

impl Kind {
    pub const ALL: [Self; 14] = [
        Self::QueueManager,
        Self::LocalQueue,
        Self::AliasQueue,
        Self::ModelQueue,
        Self::RemoteQueue,
        Self::Sender,
        Self::Server,
        Self::Receiver,
        Self::Requester,
        Self::ServerConnection,
        Self::Listener,
        Self::Process,
        Self::Topic,
        Self::Subscription,
    ];

    fn row(self) -> KindRow {
        use Namespace::{Channel, Queue};
        match self {
            Self::QueueManager => ("QMGR", Namespace::QueueManager, tables::QMGR, None),
            Self::LocalQueue => ("QLOCAL", Queue, tables::QLOCAL, Some("SYSTEM.DEFAULT.LOCAL.QUEUE")),
            Self::AliasQueue => ("QALIAS", Queue, tables::QALIAS, Some("SYSTEM.DEFAULT.ALIAS.QUEUE")),
            Self::ModelQueue => ("QMODEL", Queue, tables::QMODEL, Some(DEFAULT_MODEL)),
            Self::RemoteQueue => ("QREMOTE", Queue, tables::QREMOTE, Some("SYSTEM.DEFAULT.REMOTE.QUEUE")),
            Self::Sender => ("SDR", Channel, channel_tables::SENDING, Some("SYSTEM.DEF.SENDER")),
            Self::Server => ("SVR", Channel, channel_tables::SENDING, Some("SYSTEM.DEF.SERVER")),
            Self::Receiver => ("RCVR", Channel, channel_tables::RCVR, Some("SYSTEM.DEF.RECEIVER")),
            Self::Requester => ("RQSTR", Channel, channel_tables::RQSTR, Some("SYSTEM.DEF.REQUESTER")),
            Self::ServerConnection => {
                ("SVRCONN", Channel, channel_tables::SVRCONN, Some("SYSTEM.DEF.SVRCONN"))
            }
            Self::Listener => (
                "LISTENER",
                Namespace::Listener,
                channel_tables::LISTENER,
                Some("SYSTEM.DEFAULT.LISTENER.TCP"),
            ),
            Self::Process => {
                ("PROCESS", Namespace::Process, topic_tables::PROCESS, Some("SYSTEM.DEFAULT.PROCESS"))
            }
            Self::Topic => ("TOPIC", Namespace::Topic, topic_tables::TOPIC, Some("SYSTEM.DEFAULT.TOPIC")),
            Self::Subscription => {
                ("SUB", Namespace::Subscription, topic_tables::SUBSCRIPTION, Some("SYSTEM.DEFAULT.SUB"))
            }
        }
    }

    /// For a channel, its CHLTYPE.
    pub fn keyword(self) -> &'static str {
        self.row().0
    }

    pub fn namespace(self) -> Namespace {
        self.row().1
    }

    pub fn attributes(self) -> &'static [Attribute] {
        self.row().2
    }

    pub fn default_object(self) -> Option<&'static str> {
        self.row().3
    }

    /// Whether it is a channel that empties a transmission queue.
    pub fn sends(self) -> bool {
        matches!(self, Self::Sender | Self::Server)
    }

    /// Whether it is a channel that takes messages from another broker.
    pub fn receives(self) -> bool {
        matches!(self, Self::Receiver | Self::Requester)
    }

    /// Finds an attribute by its name in capitals.
    pub fn attribute(self, name: &str) -> Option<&'static Attribute> {
        self.attributes().iter().find(|attribute| attribute.name == name || attribute.synonym == Some(name))
    }
}

/// Values by attribute name. An object has one for each stored attribute of its table.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Attributes(BTreeMap<&'static str, Value>);

impl Attributes {
    /// The table's defaults.
    pub fn defaults(kind: Kind) -> Self {
        let stored = kind.attributes().iter().filter(|attribute| !matches!(attribute.role, Role::Status(_)));
        Self(stored.map(|attribute| (attribute.name, attribute.default_value())).collect())
    }

    /// Reads what [`Self::to_stored`] gave. An attribute that is newer than the record takes its default.
    pub fn from_stored(kind: Kind, stored: Vec<(String, Value)>) -> Result<Self, String> {
        let mut attributes = Self::defaults(kind);
        for (name, value) in stored {
            let unknown = || format!("{} has no attribute {name}", kind.keyword());
            *attributes.0.get_mut(name.as_str()).ok_or_else(unknown)? = value;
        }
        Ok(attributes)
    }

    pub fn to_stored(&self) -> Vec<(String, Value)> {
        self.0.iter().map(|(name, value)| ((*name).to_owned(), value.clone())).collect()
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.keys().copied()
    }

    pub fn into_sorted(self) -> impl Iterator<Item = (&'static str, Value)> {
        self.0.into_iter()
    }

    pub fn set(&mut self, name: &'static str, value: Value) {
        self.0.insert(name, value);
    }

    /// Takes each of `other`'s values that an administrator may set on an object of `kind`.
    pub fn adopt(&mut self, kind: Kind, other: &Self) {
        let settable =
            other.0.iter().filter(|(name, _)| kind.attribute(name).is_some_and(Attribute::is_settable));
        self.0.extend(settable.map(|(name, value)| (*name, value.clone())));
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    /// 0 if there is no such number.
    pub fn number(&self, name: &str) -> u64 {
        if let Some(Value::Number(number) | Value::Time(number)) = self.get(name) { *number } else { 0 }
    }

    /// Empty if there is no such text.
    pub fn text(&self, name: &str) -> &str {
        if let Some(Value::Text(text)) = self.get(name) { text } else { "" }
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name) == Some(&Value::Flag(true))
    }
}
