//! A command that has passed every check that needs no engine.

use crate::engine::{Definition, Existing};
use crate::objects::{Attribute, Kind, Value};

#[derive(Debug, Clone, PartialEq)]
pub enum Command {
    Define {
        definition: Definition,
        like: Option<String>,
        existing: Existing,
    },
    Alter(Definition),
    Delete {
        kind: Kind,
        name: String,
        purge: bool,
    },
    Clear {
        name: String,
    },
    Display(Query),
    /// MQSC that keelmq knows of and does not have. The text names it.
    Unavailable(String),
}

/// A name, or all names with a beginning.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Pattern {
    Exact(String),
    Prefix(String),
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        text.strip_suffix('*')
            .map_or_else(|| Self::Exact(text.to_owned()), |stem| Self::Prefix(stem.to_owned()))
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
    /// Of one namespace, and never empty.
    pub kinds: Vec<Kind>,
    pub pattern: Pattern,
    pub shown: Shown,
    pub filter: Option<Filter>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Shown {
    All,
    /// The figures that the engine counts.
    Status,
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
    Like {
        pattern: Pattern,
        negated: bool,
    },
}

impl Test {
    pub fn passes(&self, found: &Value) -> bool {
        match self {
            Self::Compare(accepted, value) => accepted.contains(&found.cmp(value)),
            Self::Like { pattern, negated } => pattern.matches(&found.to_string()) != *negated,
        }
    }
}
