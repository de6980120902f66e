//! One row of an attribute table, and how text becomes its value.

use std::fmt;
use std::time::Duration;

use keelmq_protocol::{Quoted, check_name};
use serde::{Deserialize, Serialize};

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
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(min, max) => write!(f, "a number from {min} to {max}"),
            Self::NumberOr(words, min, max) => {
                write!(f, "{}, or a number from {min} to {max}", words.join(" or "))
            }
            Self::Size(min, max) => write!(f, "{min} to {max} bytes, or a size such as 64KB or 4MB"),
            Self::Megabytes(max) => write!(f, "DEFAULT, 1 to {max} megabytes, or a size such as 2GB"),
            Self::Time(min, max) => {
                write!(f, "a time from {} to {}, such as 30s", show_time(*min), show_time(*max))
            }
            Self::Choice(choices) => f.write_str(&choices.join(" or ")),
            Self::Flag => f.write_str("YES or NO"),
            Self::Text(max) => write!(f, "text of up to {max} characters"),
            Self::QueueName => f.write_str("a queue's name"),
            Self::Name => f.write_str("a name"),
            Self::Addresses => f.write_str("'host(port)', or several with commas between"),
        }
    }
}

/// A figure that the engine reports.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Depth,
    QueueSize,
    LogSize,
    Readers,
    Producers,
    Uncommitted,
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
    Version,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// An administrator sets it, and it works.
    Setting,
    /// It is stored and shown. Setting it to anything but its default draws a note with its help.
    NoEffect,
    /// The broker sets it when it makes the object.
    Fixed,
    Status(Status),
}

#[derive(Debug, PartialEq, Eq)]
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
        Self { name, synonym: None, values, default, role: Role::Setting, help }
    }

    pub(super) const fn count(name: &'static str, status: Status, help: &'static str) -> Self {
        Self::new(name, Type::Number(0, u64::MAX), "0", help).role(Role::Status(status))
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
        matches!(self.role, Role::Setting | Role::NoEffect)
    }

    pub fn default_value(&self) -> Value {
        self.parse(self.default).expect("a test parses every default")
    }

    /// The error is a sentence for the user.
    pub fn parse(&self, text: &str) -> Result<Value, String> {
        let refuse = |why: &str| format!("{} takes {}, and {} {why}.", self.name, self.values, Quoted(text));
        let in_range = |number: Option<u64>, min, max| match number {
            Some(number) if (min..=max).contains(&number) => Ok(Value::Number(number)),
            Some(_) => Err(refuse("is out of range")),
            None => Err(refuse("is not one")),
        };
        let word = text.trim().to_ascii_uppercase();
        match self.values {
            Type::NumberOr(words, ..) if words.contains(&word.as_str()) => Ok(Value::Text(word)),
            Type::Number(min, max) | Type::NumberOr(_, min, max) => in_range(word.parse().ok(), min, max),
            Type::Size(min, max) => in_range(parse_size(&word), min, max),
            Type::Time(min, max) => in_range(parse_time(&word), min, max)
                .map(|value| if let Value::Number(millis) = value { Value::Time(millis) } else { value }),
            Type::Megabytes(_) if word == "DEFAULT" => Ok(Value::Text(word)),
            Type::Megabytes(max) => {
                in_range(word.parse().ok().or_else(|| Some(parse_size(&word)?.div_ceil(1 << 20))), 1, max)
            }
            Type::Choice(choices) if choices.contains(&word.as_str()) => Ok(Value::Text(word)),
            Type::Flag if word == "YES" || word == "NO" => Ok(Value::Flag(word == "YES")),
            Type::Choice(_) | Type::Flag => Err(refuse("is none of them")),
            Type::Text(_) if text.chars().any(char::is_control) => Err(refuse("holds a control character")),
            Type::Text(max) if text.trim_end().chars().count() > max => Err(refuse("is longer")),
            Type::Text(_) => Ok(Value::Text(text.trim_end().to_owned())),
            Type::QueueName | Type::Name | Type::Addresses if word.is_empty() => Ok(Value::Text(word)),
            Type::Addresses if parse_addresses(text).is_some() => Ok(Value::Text(text.trim().to_owned())),
            Type::Addresses => Err(refuse("is not that")),
            Type::QueueName | Type::Name => match check_name(text.trim_end()) {
                Ok(()) => Ok(Value::Text(text.trim_end().to_owned())),
                Err(why) => Err(refuse(&format!("is not one: {why}"))),
            },
        }
    }
}

/// Reads a CONNAME into hosts and ports. It also takes `host:port`, and the port defaults to 1414.
pub fn parse_addresses(text: &str) -> Option<Vec<(String, u16)>> {
    const MAX_LENGTH: usize = 264;
    let address = |text: &str| {
        let (host, port) = match text.strip_suffix(')') {
            Some(text) => text.split_once('(')?,
            None if text.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok() => (text, "1414"),
            None => text.rsplit_once(':').unwrap_or((text, "1414")),
        };
        let host = host.trim().trim_matches(['[', ']']);
        let is_host =
            !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:%".contains(c));
        Some((host.to_owned(), port.trim().parse().ok().filter(|port| is_host && *port != 0)?))
    };
    let is_short_line = text.len() <= MAX_LENGTH && !text.contains(char::is_control);
    is_short_line.then(|| text.split(',').map(|part| address(part.trim())).collect())?
}

/// Reads `4096`, `64KB` or `4MiB`, in either case. Every unit is binary, as MAXMSGL(4MB) must be 4194304.
pub fn parse_size(text: &str) -> Option<u64> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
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
    Some(time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX))
}

/// In the largest unit that holds it exactly, and with no space, so that MQSC can read it back.
fn show_time(millis: u64) -> String {
    let units = [(3_600_000, "h"), (60_000, "m"), (1000, "s")];
    match units.into_iter().find(|(size, _)| millis.is_multiple_of(*size)) {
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
            assert!(attribute.parse(attribute.default).is_ok(), "{}", attribute.name);
        }
    }

    #[test]
    fn a_conname_is_read_in_every_usual_spelling() {
        let expected = [("a", 1414), ("b", 1), ("c", 2), ("::1", 3), ("::1", 4), ("::1", 1414)];
        let parsed = parse_addresses("a, b (1),c:2,::1(3),[::1]:4,::1").unwrap();
        assert_eq!(parsed, expected.map(|(host, port)| (host.to_owned(), port)));
        assert!(
            ["a(", "a(0)", "a(70000)", "a b", "(1)", "a,"].iter().all(|text| parse_addresses(text).is_none())
        );
    }

    #[test]
    fn sizes_are_binary_and_never_overflow() {
        let sizes =
            ["4MB", "4 mib", "64k", "12", "MB", "4TB", "99999999999999GB", "-1", "1.5MB"].map(parse_size);
        assert_eq!(
            sizes,
            [Some(4 << 20), Some(4 << 20), Some(65536), Some(12), None, None, None, None, None]
        );
    }
}
