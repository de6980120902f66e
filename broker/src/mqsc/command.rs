//! A command that has passed every check that needs no engine.

use super::vocabulary::Table;
use crate::engine::{Definition, Existing, Resolution, Stop};
use crate::objects::{Attribute, Attributes, Kind, RuleAction, Value};

#[derive(Debug, Clone, PartialEq)]
pub enum Command {
    Define {
        definition: Definition,
        like: Option<String>,
        existing: Existing,
    },
    Alter(Definition),
    /// The name must have one of these kinds.
    Delete {
        kinds: Vec<Kind>,
        name: String,
        purge: bool,
        may_be_missing: bool,
    },
    Clear {
        name: String,
    },
    ClearRetained {
        topic: String,
    },
    Display(Query),
    ResetStatistics(Pattern),
    Channel {
        name: String,
        order: ChannelOrder,
    },
    ResolveTransaction {
        xid: String,
        resolution: Resolution,
    },
    SetRule {
        profile: String,
        given: Attributes,
        action: RuleAction,
    },
    SetAuthority(Attributes),
    DeleteAuthority(Attributes),
    StopConnection(String),
    StartService(String),
    /// It is valid, and there is nothing to do. The text says why.
    Nothing(&'static str),
    Dump,
    ServerCommand(ServerCommand),
    /// MQSC that keelmq knows of and does not have. The text names it.
    Unavailable(String),
}

impl Command {
    pub fn changes_something(&self) -> bool {
        !matches!(
            self,
            Self::Display(_)
                | Self::ResetStatistics(_)
                | Self::Dump
                | Self::Nothing(_)
                | Self::ServerCommand(ServerCommand::PingChannel(_) | ServerCommand::PingQmgr)
        )
    }

    pub fn settles_doubt(&self) -> bool {
        matches!(
            self,
            Self::Channel {
                order: ChannelOrder::Reset(_) | ChannelOrder::Resolve(_),
                ..
            } | Self::ResolveTransaction { .. }
        )
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChannelOrder {
    Start,
    Stop(Stop),
    /// Sets the sequence number of the next message.
    Reset(u64),
    Resolve(Resolution),
}

/// A command that needs the network, so that the server carries it out and not the engine.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ServerCommand {
    StartListener(String),
    StopListener(String),
    PingChannel(String),
    PingQmgr,
    RefreshSecurity { keys: bool },
}

/// Where the rows of a DISPLAY come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum View {
    Definition,
    Status,
    /// The handles of queues.
    QueueHandles(OpenType),
    ConnectionHandles {
        /// Whether a connection that has nothing open gets a row.
        includes_idle: bool,
    },
    Table(Table),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OpenType {
    All,
    Input,
    Output,
}

/// An exact name, or a prefix that was written with `*` after it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Pattern {
    Exact(String),
    Prefix(String),
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        text.strip_suffix('*').map_or_else(
            || Self::Exact(text.to_owned()),
            |stem| Self::Prefix(stem.to_owned()),
        )
    }

    pub fn exact(&self) -> Option<&str> {
        if let Self::Exact(name) = self {
            Some(name)
        } else {
            None
        }
    }

    pub fn matches(&self, text: &str) -> bool {
        match self {
            Self::Exact(name) => text == name,
            Self::Prefix(stem) => text.starts_with(stem),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Query {
    /// Empty only for a table.
    pub kinds: Vec<Kind>,
    pub view: View,
    pub pattern: Pattern,
    pub shown: Shown,
    pub filter: Option<Filter>,
    /// The attributes that select among channel rules or authority records.
    pub given: Attributes,
    pub matching: Match,
    /// The requested keywords that IBM MQ shows and keelmq does not.
    pub unbuilt: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Match {
    Generic,
    Exact,
    /// Every rule whose profile covers the name.
    All,
    /// The rule that would decide on a caller.
    RunCheck,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Shown {
    All,
    Only(Vec<&'static str>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Filter {
    pub attribute: &'static Attribute,
    pub test: Test,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Test {
    /// Passes if the attribute compares with the value in one of these ways.
    Compare(&'static [std::cmp::Ordering], Value),
    Contains {
        pattern: Pattern,
        negated: bool,
    },
    Like {
        pattern: Pattern,
        negated: bool,
    },
}

impl Test {
    pub fn passes(&self, found: &Value) -> bool {
        match self {
            Self::Compare(accepted, value) => accepted.contains(&found.cmp(value)),
            Self::Contains { pattern, negated } => {
                found
                    .to_string()
                    .split(',')
                    .any(|item| pattern.matches(item))
                    != *negated
            }
            Self::Like { pattern, negated } => pattern.matches(&found.to_string()) != *negated,
        }
    }
}
