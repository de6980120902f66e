//! The types of object that MQSC defines, and their attributes.
//!
//! One table for each type drives parsing, validation, DISPLAY, JSON and `docs/reference/attributes.md`.

mod access_tables;
mod attribute;
mod channel_tables;
mod config;
mod kinds;
mod made;
mod object;
mod patterns;
mod rights;
mod rules;
mod stored_tables;
mod supplied;
mod tables;
mod topic_tables;

use std::collections::BTreeMap;

pub use access_tables::{CONN, HANDLE};
pub use attribute::{
    Attribute, Calendar, HIDDEN, Metric, Role, Segment, StatusField, Type, Value, parse_size,
};
pub use channel_tables::{CHSTATUS, LSSTATUS};
pub use config::*;
pub use kinds::{Kind, Namespace};
pub use object::{ChannelDef, Object, QmgrDef, QueueDef, SubscriptionDef, TopicDef};
pub use patterns::{AddressPattern, name_specificity, profile_matches};
pub use rights::{AuthorityChange, CLASS_PROFILE, QMGR_PROFILE, Rights, authority_key};
pub use rules::{RuleAction, RuleChange, check_rule, shown_rule};
pub use supplied::*;
pub use tables::{QSTATS, TRANSACTION};
pub use topic_tables::{SBSTATUS, TPSTATUS};

/// Values by attribute name. An object has one for each attribute that works, and for others only if they were set.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Attributes(BTreeMap<&'static str, Value>);

impl Attributes {
    /// The table's defaults.
    pub fn defaults(kind: Kind) -> Self {
        let stored = kind
            .attributes()
            .iter()
            .filter(|attribute| matches!(attribute.role, Role::Setting | Role::Fixed));
        Self(
            stored
                .map(|attribute| (attribute.name, attribute.default_value()))
                .collect(),
        )
    }

    /// Reads what [`Self::to_stored`] gave. An attribute that is newer than the record takes its default.
    pub fn from_stored(kind: Kind, stored: Vec<(String, Value)>) -> Result<Self, String> {
        let mut attributes = Self::defaults(kind);
        for (name, value) in stored {
            let unknown = || format!("{} has no attribute {name}", kind.keyword());
            attributes.set(kind.attribute(&name).ok_or_else(unknown)?.name, value);
        }
        Ok(attributes)
    }

    pub fn to_stored(&self) -> Vec<(String, Value)> {
        self.0
            .iter()
            .map(|(name, value)| ((*name).to_owned(), value.clone()))
            .collect()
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
        let settable = other
            .0
            .iter()
            .filter(|(name, _)| kind.attribute(name).is_some_and(Attribute::is_settable));
        self.0
            .extend(settable.map(|(name, value)| (*name, value.clone())));
    }

    pub fn set_text(&mut self, name: &'static str, text: impl Into<String>) {
        self.set(name, Value::Text(text.into()));
    }

    /// Sets two attributes to a wall time, or to blanks.
    pub fn set_date_and_time(&mut self, [date, time]: [&'static str; 2], wall: Option<u64>) {
        self.set_text(date, Calendar::Date.show(wall));
        self.set_text(time, Calendar::Time.show(wall));
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    /// 0 if there is no such number.
    pub fn number(&self, name: &str) -> u64 {
        if let Some(Value::Number(number) | Value::Time(number)) = self.get(name) {
            *number
        } else {
            0
        }
    }

    /// Empty if there is no such text.
    pub fn text(&self, name: &str) -> &str {
        if let Some(Value::Text(text)) = self.get(name) {
            text
        } else {
            ""
        }
    }

    pub fn list(&self, name: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.text(name).split(',').filter(|item| !item.is_empty())
    }

    pub fn only(&self, names: &[&str]) -> Self {
        Self(
            self.0
                .iter()
                .filter(|(name, _)| names.contains(name))
                .map(|(name, value)| (*name, value.clone()))
                .collect(),
        )
    }

    /// What a DEFINE starts from: the values of `pattern`, and those of `old` that a REPLACE keeps.
    pub fn for_define(kind: Kind, old: Option<&Self>, pattern: Option<&Self>) -> Self {
        let defaults = Self::defaults(kind);
        let mut attributes = old.unwrap_or(&defaults).fixed(kind);
        attributes.adopt(kind, pattern.unwrap_or(&defaults));
        if let Some(hash) = old.and_then(|old| old.get("PWDHASH")) {
            // A dump has no passwords, and running one must not wipe them.
            attributes.set("PWDHASH", hash.clone());
        }
        attributes
    }

    /// The defaults, with this object's values for the attributes that cannot be set. A REPLACE keeps those.
    fn fixed(&self, kind: Kind) -> Self {
        let mut kept = Self::defaults(kind);
        let is_fixed = |name: &str| {
            kind.attribute(name)
                .is_some_and(|attribute| !attribute.is_settable())
        };
        kept.0.extend(
            self.0
                .iter()
                .filter(|(name, _)| is_fixed(name))
                .map(|(name, value)| (*name, value.clone())),
        );
        kept
    }

    /// The attributes with this role that differ from their defaults.
    pub fn changed(&self, kind: Kind, role: Role) -> impl Iterator<Item = &'static Attribute> {
        let candidates = kind
            .attributes()
            .iter()
            .filter(move |attribute| attribute.role == role);
        candidates.filter(|attribute| {
            self.get(attribute.name)
                .is_some_and(|value| *value != attribute.default_value())
        })
    }

    pub fn text_length(&self) -> usize {
        self.0.keys().map(|name| self.text(name).len()).sum()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name) == Some(&Value::Flag(true))
    }
}

/// A name as it must be typed in MQSC, which folds unquoted names to capitals.
pub fn in_mqsc(name: &str) -> String {
    if name
        .contains(|c: char| !c.is_ascii_uppercase() && !c.is_ascii_digit() && !"./_%".contains(c))
    {
        format!("'{}'", name.replace('\'', "''"))
    } else {
        name.to_owned()
    }
}
