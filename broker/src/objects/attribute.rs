//! One row of an attribute table, and how text becomes its value.

use std::fmt;
use std::time::Duration;

use keelmq_protocol::{DistinguishedName, Quoted, check_name, parse_addresses};
use serde::{Deserialize, Serialize};

use super::AddressPattern;
use super::access_tables::CIPHERS;

/// An attribute's value. The log stores this type, so a new variant goes last.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Value {
    Number(u64),
    Text(String),
    Flag(bool),
    /// In milliseconds.
    Time(u64),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
            Self::Time(millis) => f.write_str(&show_time(*millis)),
            Self::Flag(on) => f.write_str(if *on { "YES" } else { "NO" }),
        }
    }
}

/// The values that an attribute takes. Ranges include both ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Type {
    Number(u64, u64),
    /// A number, or one of these words.
    NumberOr(&'static [&'static str], u64, u64),
    /// Bytes, with an optional binary unit.
    Size(u64, u64),
    /// DEFAULT, or up to so many whole megabytes. A plain number counts megabytes.
    Megabytes(u64),
    /// Milliseconds, written with a unit. A plain number counts seconds.
    Time(u64, u64),
    Choice(&'static [&'static str]),
    /// Written `NAME`, `NONAME`, `NAME(YES)` or `NAME(NO)`.
    Flag,
    /// Up to so many characters.
    Text(usize),
    /// Blank, or the name of a queue that need not exist yet.
    QueueName,
    /// Blank, or a name on another queue manager.
    Name,
    /// Blank, or `host(port)` with commas between.
    Addresses,
    /// A pattern for callers' addresses.
    Address,
    /// One of IBM's names for a cipher.
    Cipher,
    DistinguishedName,
    /// Kept with commas between.
    List(&'static Type),
    /// A password that nothing here needs. Only the fact that one was given is kept.
    Secret,
    /// A password's hash. It is kept, and never shown.
    Hash,
}

/// What stands in for a secret.
pub const HIDDEN: &str = "********";
const MAX_LIST: usize = 16 << 10;

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(min, max) => write!(f, "a number from {min} to {max}"),
            Self::NumberOr(words, min, max) => {
                write!(f, "{}, or a number from {min} to {max}", words.join(" or "))
            }
            Self::Size(min, max) => {
                write!(f, "{min} to {max} bytes, or a size such as 64KB or 4MB")
            }
            Self::Megabytes(max) => {
                write!(f, "DEFAULT, 1 to {max} megabytes, or a size such as 2GB")
            }
            Self::Time(min, max) => {
                write!(
                    f,
                    "a time from {} to {}, such as 30s",
                    show_time(*min),
                    show_time(*max)
                )
            }
            Self::Choice(choices) => f.write_str(&choices.join(" or ")),
            Self::Flag => f.write_str("YES or NO"),
            Self::Text(max) => write!(f, "text of up to {max} characters"),
            Self::QueueName => f.write_str("a queue's name"),
            Self::Name => f.write_str("a name"),
            Self::Address => {
                f.write_str("an IP address, with * or a range such as 5-9 for any part")
            }
            Self::Cipher => f.write_str("one of IBM's cipher names, such as ANY_TLS12_OR_HIGHER"),
            Self::DistinguishedName => {
                f.write_str("a distinguished name, such as 'CN=shop*,O=Example'")
            }
            Self::List(item) => write!(f, "a list, each {item}"),
            Self::Secret => f.write_str("a password, which is not kept"),
            Self::Hash => f.write_str("an argon2 hash"),
            Self::Addresses => f.write_str("'host(port)', or several with commas between"),
        }
    }
}

/// The parts of a message's latency.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Segment {
    Processing,
    Sync,
    Wait,
    Transit,
    Consumer,
}

/// What is measured both of a queue and of the whole queue manager.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Metric {
    Depth,
    Bytes,
    Uncommitted,
    Age,
    RateIn,
    RateOut,
    /// 0, 1 and 2 stand for p50, p95 and p99.
    Percentile(Segment, usize),
}

/// A metric that the engine reports.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StatusField {
    Metric(Metric),
    QueueSize,
    LogSize,
    Readers,
    Producers,
    Delayed,
    Blocked,
    Parked,
    Retried,
    BackedOut,
    Slowed,
    Lapsed,
    Shed,
    Workers,
    WaitingTriggers,
    Triggering,
    Expired,
    Damaged,
    Connections,
    Sessions,
    Names,
    Version,
    Unstreamed,
    RecentWaits,
    LastPut(Calendar),
    LastGet(Calendar),
    Started(Calendar),
    QmgrId,
    HostName,
    /// It is always the attribute's default.
    Constant,
}

/// One half of a point in time, which MQSC shows as two attributes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Calendar {
    Date,
    Time,
}

impl Calendar {
    /// In UTC, as IBM MQ writes it. It is blank for what has not happened.
    pub fn show(self, wall: Option<u64>) -> String {
        let time =
            wall.and_then(|wall| jiff::Timestamp::from_microsecond(wall.try_into().ok()?).ok());
        let format = match self {
            Self::Date => "%Y-%m-%d",
            Self::Time => "%H.%M.%S",
        };
        time.map(|time| time.strftime(format).to_string())
            .unwrap_or_default()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// An administrator sets it, and it works.
    Setting,
    /// It is stored and shown, and is harmless. A command that sets it prints a note.
    NoEffect,
    /// It is stored and shown. Anything but its default asks for what is not built, and draws a warning.
    Unbuilt,
    /// As `Unbuilt`, but an object with such a value also refuses to work.
    Blocking,
    /// The broker sets it when it makes the object.
    Fixed,
    Status(StatusField),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Attribute {
    pub name: &'static str,
    pub synonym: Option<&'static str>,
    pub values: Type,
    /// As it is written in MQSC.
    pub default: &'static str,
    pub role: Role,
    pub help: &'static str,
}

impl Attribute {
    pub(super) const fn new(
        name: &'static str,
        values: Type,
        default: &'static str,
        help: &'static str,
    ) -> Self {
        Self {
            name,
            synonym: None,
            values,
            default,
            role: Role::Setting,
            help,
        }
    }

    pub(super) const fn count(name: &'static str, status: StatusField, help: &'static str) -> Self {
        Self::new(name, Type::Number(0, u64::MAX), "0", help).role(Role::Status(status))
    }

    pub(super) const fn status_text(
        name: &'static str,
        status: StatusField,
        help: &'static str,
    ) -> Self {
        Self::new(name, Type::Text(4096), "", help).role(Role::Status(status))
    }

    pub(super) const fn constant(
        name: &'static str,
        values: Type,
        value: &'static str,
        help: &'static str,
    ) -> Self {
        Self::new(name, values, value, help).role(Role::Status(StatusField::Constant))
    }

    pub(super) const fn role(mut self, role: Role) -> Self {
        self.role = role;
        self
    }

    /// A row of a status table, which has no stored values.
    pub(super) const fn shown(name: &'static str, values: Type, help: &'static str) -> Self {
        Self::new(name, values, "", help).role(Role::Fixed)
    }

    pub(super) const fn synonym(mut self, synonym: &'static str) -> Self {
        self.synonym = Some(synonym);
        self
    }

    pub fn is_settable(&self) -> bool {
        !matches!(self.role, Role::Fixed | Role::Status(_))
    }

    pub fn is_secret(&self) -> bool {
        matches!(self.values, Type::Secret | Type::Hash)
    }

    pub fn default_value(&self) -> Value {
        self.parse(self.default)
            .expect("a test parses every default")
    }

    /// The error is a sentence for the user.
    pub fn parse(&self, text: &str) -> Result<Value, String> {
        let refuse = |why: &str| {
            format!(
                "{} takes {}, and {} {why}.",
                self.name,
                self.values,
                Quoted(text)
            )
        };
        let in_range = |number: Option<u64>, min, max| match number {
            Some(number) if (min..=max).contains(&number) => Ok(Value::Number(number)),
            Some(_) => Err(refuse("is out of range")),
            None => Err(refuse("is not one")),
        };
        let word = text.trim().to_ascii_uppercase();
        match self.values {
            Type::NumberOr(words, ..) if words.contains(&word.as_str()) => Ok(Value::Text(word)),
            Type::Number(min, max) | Type::NumberOr(_, min, max) => {
                in_range(word.parse().ok(), min, max)
            }
            Type::Size(min, max) => in_range(parse_size(&word), min, max),
            Type::Time(min, max) => in_range(parse_time(&word), min, max).map(|value| {
                if let Value::Number(millis) = value {
                    Value::Time(millis)
                } else {
                    value
                }
            }),
            Type::Megabytes(_) if word == "DEFAULT" => Ok(Value::Text(word)),
            Type::Megabytes(max) => in_range(
                word.parse()
                    .ok()
                    .or_else(|| Some(parse_size(&word)?.div_ceil(1 << 20))),
                1,
                max,
            ),
            Type::Choice(choices) if choices.contains(&word.as_str()) => Ok(Value::Text(word)),
            Type::Flag if word == "YES" || word == "NO" => Ok(Value::Flag(word == "YES")),
            Type::Choice(_) | Type::Flag => Err(refuse("is none of them")),
            Type::Text(_) if text.chars().any(char::is_control) => {
                Err(refuse("holds a control character"))
            }
            Type::Text(max) if text.trim_end().chars().count() > max => Err(refuse("is longer")),
            Type::Text(_) => Ok(Value::Text(text.trim_end().to_owned())),
            _ if word.is_empty() => Ok(Value::Text(word)),
            Type::Secret => Ok(Value::Text(HIDDEN.to_owned())),
            Type::Hash if text.starts_with("$argon2") && text.len() <= 256 => {
                Ok(Value::Text(text.to_owned()))
            }
            Type::Hash => Err(format!(
                "{} takes {}. Set a password with `keelmq user passwd`.",
                self.name, self.values
            )),
            _ if text.contains(char::is_control) => Err(refuse("holds a control character")),
            Type::Cipher if CIPHERS.split_whitespace().any(|name| name == word) => {
                Ok(Value::Text(word))
            }
            Type::Address if AddressPattern::parse(text.trim()).is_some() => {
                Ok(Value::Text(text.trim().to_owned()))
            }
            Type::Cipher | Type::Address => Err(refuse("is not one")),
            Type::DistinguishedName if text.len() > 1024 => Err(refuse("has more than 1024 bytes")),
            Type::DistinguishedName => text
                .parse::<DistinguishedName>()
                .map(|_| Value::Text(text.trim().to_owned()))
                .map_err(|why| refuse(&format!("is not one: {why}"))),
            Type::List(_) if text.len() > MAX_LIST => {
                Err(format!("{} takes up to {MAX_LIST} bytes.", self.name))
            }
            Type::List(item) => {
                let items = text
                    .split(',')
                    .filter(|item| !item.trim().is_empty())
                    .map(|text| {
                        Ok(Self {
                            values: *item,
                            ..*self
                        }
                        .parse(text.trim())?
                        .to_string())
                    });
                items
                    .collect::<Result<Vec<_>, String>>()
                    .map(|items| Value::Text(items.join(",")))
            }
            Type::Addresses if parse_addresses(text).is_some() => {
                Ok(Value::Text(text.trim().to_owned()))
            }
            Type::Addresses => Err(refuse("is not that")),
            Type::QueueName | Type::Name => match check_name(text.trim_end()) {
                Ok(()) => Ok(Value::Text(text.trim_end().to_owned())),
                Err(why) => Err(refuse(&format!("is not one: {why}"))),
            },
        }
    }
}

/// Reads `4096`, `64KB` or `4MiB`, in either case. Every unit is binary, as MAXMSGL(4MB) must be 4194304.
pub fn parse_size(text: &str) -> Option<u64> {
    let (digits, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let shift = match unit.trim().to_ascii_uppercase().as_str() {
        "" | "B" => 0,
        "K" | "KB" | "KIB" => 10,
        "M" | "MB" | "MIB" => 20,
        "G" | "GB" | "GIB" => 30,
        _ => return None,
    };
    digits.parse::<u64>().ok()?.checked_mul(1 << shift)
}

/// Reads `30`, `500ms` or `1h30m`, in either case, as milliseconds.
fn parse_time(text: &str) -> Option<u64> {
    let time = text
        .parse()
        .map(Duration::from_secs)
        .or_else(|_| humantime::parse_duration(&text.to_ascii_lowercase()))
        .ok()?;
    Some(
        time.as_nanos()
            .div_ceil(1_000_000)
            .try_into()
            .unwrap_or(u64::MAX),
    )
}

/// In the largest unit that holds it exactly, and with no space, so that MQSC can read it back.
fn show_time(millis: u64) -> String {
    let units = [(3_600_000, "h"), (60_000, "m"), (1000, "s")];
    match units
        .into_iter()
        .find(|(size, _)| millis.is_multiple_of(*size))
    {
        _ if millis == 0 => "0".to_owned(),
        Some((size, unit)) => format!("{}{unit}", millis / size),
        None => format!("{millis}ms"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::Kind;

    #[test]
    fn every_default_is_a_value_of_its_own_row() {
        for attribute in Kind::ALL.iter().flat_map(|kind| kind.attributes()) {
            assert!(
                attribute.parse(attribute.default).is_ok(),
                "{}",
                attribute.name
            );
        }
    }

    #[test]
    fn sizes_are_binary_and_never_overflow() {
        let sizes = [
            "4MB",
            "4 mib",
            "64k",
            "12",
            "MB",
            "4TB",
            "99999999999999GB",
            "-1",
            "1.5MB",
        ]
        .map(parse_size);
        assert_eq!(
            sizes,
            [
                Some(4 << 20),
                Some(4 << 20),
                Some(65536),
                Some(12),
                None,
                None,
                None,
                None,
                None
            ]
        );
    }
}
