//! What the broker remembers of a client, so that a request that is sent again takes effect once.

use std::collections::VecDeque;
use std::sync::Arc;

use keelmq_protocol::{MessageId, Ticket};
use serde::{Deserialize, Serialize};

use super::stored;
use crate::ids::UnitId;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionState {
    #[serde(with = "stored")]
    pub ticket: Ticket,
    pub user: Arc<str>,
    pub done: Done,
}

/// The numbers of the requests that took effect. A high-water mark would confirm a refused put.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Done {
    /// Nothing is known of lower numbers.
    floor: u64,
    /// A bit for each number, from the multiple of 64 at or below `floor`.
    words: VecDeque<u64>,
}

impl Done {
    /// The most numbers that it covers. Past them the floor rises, so a session's record stays small.
    pub const SPAN: u64 = 1 << 18;

    pub fn floor(&self) -> u64 {
        self.floor
    }

    pub fn is_empty(&self) -> bool {
        self.words.iter().all(|word| *word == 0)
    }

    /// None if it has been forgotten.
    pub fn contains(&self, number: u64) -> Option<bool> {
        let word = || {
            self.words
                .get(usize::try_from(number / 64 - self.floor / 64).ok()?)
        };
        (number >= self.floor).then(|| word().is_some_and(|word| word >> (number % 64) & 1 == 1))
    }

    pub fn insert(&mut self, number: u64) {
        self.forget_below(number.saturating_sub(Self::SPAN));
        if number >= self.floor {
            let index = (number / 64 - self.floor / 64) as usize;
            self.words.resize(self.words.len().max(index + 1), 0);
            self.words[index] |= 1 << (number % 64);
        }
    }

    /// Forgets every number that took effect, so that a request which is sent again has an unknown outcome.
    pub fn forget_all(&mut self) {
        self.forget_below(
            (self.floor / 64)
                .saturating_add(self.words.len() as u64)
                .saturating_mul(64),
        );
        self.words.clear();
    }

    pub fn forget_below(&mut self, floor: u64) {
        if floor > self.floor {
            self.words
                .drain(..(floor / 64 - self.floor / 64).min(self.words.len() as u64) as usize);
            if let Some(first) = self.words.front_mut() {
                *first &= u64::MAX << (floor % 64);
            }
            self.floor = floor;
        }
    }
}

/// Begins the deduplication key of a file's progress. No queue's name has a colon.
const IMPORT_PREFIX: &str = "import:";

/// A deduplication id that a put has used.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DedupEntry {
    /// The queue's address, a space, and the id.
    pub key: Arc<str>,
    #[serde(with = "stored")]
    pub message_id: MessageId,
    /// When it lapses, in steady time.
    pub until: u64,
    /// The unit of work that has yet to commit the put.
    pub unit: Option<UnitId>,
}

impl DedupEntry {
    pub fn key_for_queue(queue: impl std::fmt::Display, id: &str) -> Arc<str> {
        format!("{queue} {id}").into()
    }

    pub fn key_for_import(queue: impl std::fmt::Display, id: &str) -> Arc<str> {
        Self::key_for_queue(format_args!("{IMPORT_PREFIX}{queue}"), id)
    }

    /// No queue's name starts with a quote, and the quotes keep the topic apart from the id.
    pub fn key_for_topic(topic: &str, id: &str) -> Arc<str> {
        format!("{topic:?} {id}").into()
    }

    /// Splits a key into what it was made from.
    pub fn split_key(key: &str) -> (DedupScope<'_>, &str) {
        match key.strip_prefix('"').and_then(unquote) {
            Some((topic, rest)) => (DedupScope::Topic(topic), rest.get(1..).unwrap_or_default()),
            None => {
                let (queue, id) = key.split_once(' ').unwrap_or(("", key));
                let scope = if queue.starts_with(IMPORT_PREFIX) {
                    DedupScope::Import(queue)
                } else if queue.contains('@') {
                    DedupScope::RemoteQueue(queue)
                } else {
                    DedupScope::Queue(queue)
                };
                (scope, id)
            }
        }
    }
}

/// The destination within which a deduplication id is unique.
#[derive(Debug, PartialEq, Eq)]
pub enum DedupScope<'a> {
    /// Its name.
    Queue(&'a str),
    /// Its address.
    RemoteQueue(&'a str),
    /// The progress of files that are imported to one queue, and that queue's address behind a prefix.
    Import(&'a str),
    Topic(String),
}

impl std::fmt::Display for DedupScope<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Queue(address) | Self::RemoteQueue(address) | Self::Import(address) => {
                f.write_str(address)
            }
            Self::Topic(topic) => write!(f, "{topic:?}"),
        }
    }
}

/// Reads what `{:?}` wrote for a string, after its opening quote. Also returns what follows the closing one.
fn unquote(mut rest: &str) -> Option<(String, &str)> {
    let mut text = String::new();
    loop {
        let (plain, special) = rest.split_at(rest.find(['"', '\\'])?);
        text.push_str(plain);
        let Some(escaped) = special.strip_prefix('\\') else {
            return Some((text, &special[1..]));
        };
        let (letter, after) = escaped.split_at_checked(1)?;
        rest = after;
        text.push(match letter {
            "0" => '\0',
            "n" => '\n',
            "r" => '\r',
            "t" => '\t',
            "u" => {
                let (digits, after) = after.strip_prefix('{')?.split_once('}')?;
                rest = after;
                char::from_u32(u32::from_str_radix(digits, 16).ok()?)?
            }
            itself => itself.chars().next()?,
        });
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_deduplication_key_splits_into_what_it_was_made_from() {
        let id = "a\" b";
        for topic in ["prices", "cafe\u{301}/\" \\x\t"] {
            let key = DedupEntry::key_for_topic(topic, id);
            assert_eq!(
                DedupEntry::split_key(&key),
                (DedupScope::Topic(topic.to_owned()), id)
            );
        }
        let key = DedupEntry::key_for_queue("Q@QM", id);
        assert_eq!(
            DedupEntry::split_key(&key),
            (DedupScope::RemoteQueue("Q@QM"), id)
        );
        let key = DedupEntry::key_for_import("Q@QM", id);
        assert_eq!(
            DedupEntry::split_key(&key),
            (DedupScope::Import("import:Q@QM"), id)
        );
    }

    #[test]
    fn it_agrees_with_a_set_and_stays_small() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut done, mut expected, mut number) = (Done::default(), BTreeSet::new(), 0);
        for _ in 0..5000 {
            number += 1
                << if random.u8(..200) == 0 {
                    random.u8(..40)
                } else {
                    random.u8(..7)
                };
            done.insert(number);
            expected.insert(number);
            if random.u8(..20) == 0 {
                done.forget_below(number - random.u64(..=number.min(500)));
            }
            let asked = number + 64 - random.u64(..=number.min(600));
            assert_eq!(
                done.contains(asked),
                (asked >= done.floor()).then(|| expected.contains(&asked))
            );
            assert!(done.words.len() as u64 <= Done::SPAN / 64 + 1);
        }
        done.forget_below(number + 1);
        assert!(done.is_empty() && done.contains(u64::MAX) == Some(false));
    }
}
