//! The types of object that MQSC defines, and their attributes.
//!
//! One table for each type drives parsing, validation, DISPLAY, JSON and `docs/attributes.md`.

mod attribute;
mod tables;

use std::collections::BTreeMap;

pub use attribute::{Attribute, Role, Status, Type, Value, parse_size};
use serde::{Deserialize, Serialize};

/// The model from which clients make their temporary queues.
pub const DEFAULT_MODEL: &str = "SYSTEM.DEFAULT.MODEL.QUEUE";

/// A type of object. The log stores its position in this list, so a new one goes last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    QueueManager,
    LocalQueue,
    AliasQueue,
    ModelQueue,
}

/// Objects of one namespace cannot share a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Namespace {
    QueueManager,
    Queue,
}

impl Namespace {
    pub fn noun(self) -> &'static str {
        match self {
            Self::QueueManager => "queue manager",
            Self::Queue => "queue",
        }
    }
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::QueueManager, Self::LocalQueue, Self::AliasQueue, Self::ModelQueue];

    pub fn keyword(self) -> &'static str {
        match self {
            Self::QueueManager => "QMGR",
            Self::LocalQueue => "QLOCAL",
            Self::AliasQueue => "QALIAS",
            Self::ModelQueue => "QMODEL",
        }
    }

    pub fn namespace(self) -> Namespace {
        match self {
            Self::QueueManager => Namespace::QueueManager,
            Self::LocalQueue | Self::AliasQueue | Self::ModelQueue => Namespace::Queue,
        }
    }

    pub fn attributes(self) -> &'static [Attribute] {
        match self {
            Self::QueueManager => tables::QMGR,
            Self::LocalQueue => tables::QLOCAL,
            Self::AliasQueue => tables::QALIAS,
            Self::ModelQueue => tables::QMODEL,
        }
    }

    /// Finds an attribute by its name in capitals.
    pub fn attribute(self, name: &str) -> Option<&'static Attribute> {
        self.attributes().iter().find(|attribute| attribute.name == name || attribute.synonym == Some(name))
    }

    /// The supplied object from which DEFINE copies what it is not given.
    pub fn default_object(self) -> Option<&'static str> {
        match self {
            Self::QueueManager => None,
            Self::LocalQueue => Some("SYSTEM.DEFAULT.LOCAL.QUEUE"),
            Self::AliasQueue => Some("SYSTEM.DEFAULT.ALIAS.QUEUE"),
            Self::ModelQueue => Some(DEFAULT_MODEL),
        }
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
        if let Some(Value::Number(number)) = self.get(name) { *number } else { 0 }
    }

    /// Empty if there is no such text.
    pub fn text(&self, name: &str) -> &str {
        if let Some(Value::Text(text)) = self.get(name) { text } else { "" }
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name) == Some(&Value::Flag(true))
    }
}
