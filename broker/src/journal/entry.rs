//! A record as it lies in the log: with a mark that ties it to its request, or to the records around it.

use bytes::BytesMut;
use keelmq_protocol::Extension;
use keelmq_protocol::encoding::{self, Malformed};
use serde::{Deserialize, Serialize};

use super::Record;
use crate::ids::SessionKey;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub record: Record,
    pub mark: Mark,
}

impl Entry {
    /// A message's extension block comes last. Format 2 adds it.
    pub fn encode(&self, fields: &mut BytesMut) {
        encoding::encode(self, fields);
        if let Record::Message { envelope, .. } = &self.record {
            fields.extend_from_slice(envelope.extension.as_bytes());
        }
    }

    pub fn decode(fields: &[u8]) -> Result<Self, Malformed> {
        let (mut entry, rest): (Self, _) = encoding::decode_prefix(fields)?;
        match &mut entry.record {
            _ if rest.is_empty() => {}
            Record::Message { envelope, .. } => envelope.extension = Extension::decode(rest)?,
            _ => return Err(Malformed::Trailing(rest.len())),
        }
        Ok(entry)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    Plain,
    /// The record counts only once its group has an [`Record::EndGroup`].
    InGroup,
    /// The record is the one by which a request took effect.
    Request(RequestMark),
    /// Compaction copied the record with a body that was already damaged. Format 2 adds this mark.
    Damaged,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestMark {
    pub session: SessionKey,
    pub number: u64,
    /// The client will not ask again about a lower number.
    pub settled: u64,
}

/// Holds back the records of an atomic group during replay, until it is known to be whole.
#[derive(Debug)]
pub struct Groups<T>(Vec<(T, Entry)>);

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Groups<T> {
    /// Gives `apply` the entries that count from here on, in order.
    pub fn admit<E>(
        &mut self,
        place: T,
        entry: Entry,
        mut apply: impl FnMut(T, Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        match (entry.mark, &entry.record) {
            (Mark::InGroup, _) => self.0.push((place, entry)),
            (_, Record::AbandonGroup) => self.0.clear(),
            _ => {
                self.0
                    .drain(..)
                    .try_for_each(|(place, entry)| apply(place, entry))?;
                apply(place, entry)?;
            }
        }
        Ok(())
    }

    /// Whether the log ends inside a group.
    pub fn is_unfinished(&self) -> bool {
        !self.0.is_empty()
    }
}
