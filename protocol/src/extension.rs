//! The extension block: all that a message carries beyond the fields of the first release.
//!
//! It follows the last field of a frame or a record, so a message without one keeps its released bytes.
//! Entries with unknown tags are kept and forwarded.

use bytes::BytesMut;

use crate::CorrelId;
use crate::encoding::{self, Malformed};

/// A tag and a length, each of two bytes.
const ENTRY_HEADER: usize = 4;

/// What an entry of the [`Extension`] holds. `docs/reference/protocol.md` gives the bytes of each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag(pub u16);

impl Tag {
    /// The type of each property that is not text.
    pub const PROPERTY_TYPES: Self = Self(1);
    /// The id that the sender gave the message.
    pub const SENDER_ID: Self = Self(2);
    /// The subject, which JMS calls `JMSType`.
    pub const SUBJECT: Self = Self(3);
    /// The message's number within its key.
    pub const KEY_SEQUENCE: Self = Self(4);
    /// The AMQP sections around the body, as they arrived.
    pub const AMQP_SECTIONS: Self = Self(5);
    /// Empty. It says that the body is in AMQP's encoding, as that of a JMS `MapMessage` is.
    pub const AMQP_BODY: Self = Self(6);
    /// When the sender made the message, by its own clock.
    pub const CREATION_TIME: Self = Self(7);
}

/// Entries of a tag, a length and bytes, in the order of their tags.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Extension(Vec<u8>);

/// Splits off the first entry.
fn first_entry(bytes: &[u8]) -> Option<(Tag, &[u8], &[u8])> {
    let (&[a, b, c, d], rest) = bytes.split_first_chunk::<ENTRY_HEADER>()?;
    let (value, rest) = rest.split_at_checked(u16::from_le_bytes([c, d]).into())?;
    Some((Tag(u16::from_le_bytes([a, b])), value, rest))
}

impl Extension {
    /// Reads a block that fills `bytes` exactly.
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut rest = bytes;
        let mut last = None;
        while !rest.is_empty() {
            match first_entry(rest) {
                Some((tag, _, after)) if Some(tag) > last => {
                    last = Some(tag);
                    rest = after;
                }
                _ => return Err(Malformed::Trailing(rest.len())),
            }
        }
        Ok(Self(bytes.to_vec()))
    }

    /// The block as frames and records hold it.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Whether the message is a plain one.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The bytes of one entry.
    pub fn get(&self, wanted: Tag) -> Option<&[u8]> {
        let (tag, value, _) = first_entry(&self.0[self.offset_of(wanted)..])?;
        (tag == wanted).then_some(value)
    }

    /// Adds or replaces an entry. A value is cut at 65,535 bytes, which is far more than a descriptor may hold.
    pub fn set(&mut self, tag: Tag, value: &[u8]) {
        self.remove(tag);
        let value = &value[..value.len().min(u16::MAX.into())];
        let later = self.0.split_off(self.offset_of(tag));
        self.0.reserve(ENTRY_HEADER + value.len() + later.len());
        self.0.extend_from_slice(&tag.0.to_le_bytes());
        self.0
            .extend_from_slice(&(value.len() as u16).to_le_bytes());
        self.0.extend_from_slice(value);
        self.0.extend_from_slice(&later);
    }

    /// Removes an entry, if there is one.
    pub fn remove(&mut self, tag: Tag) {
        if let Some(length) = self.get(tag).map(<[u8]>::len) {
            let start = self.offset_of(tag);
            self.0.drain(start..start + ENTRY_HEADER + length);
        }
    }

    /// Where the entry with this tag starts, or would start.
    fn offset_of(&self, wanted: Tag) -> usize {
        let mut rest = &self.0[..];
        while let Some((tag, _, after)) = first_entry(rest)
            && tag < wanted
        {
            rest = after;
        }
        self.0.len() - rest.len()
    }
}

/// The entries that applications use.
impl Extension {
    /// The id that the sender gave the message. A reply carries it as its correlation id.
    pub fn sender_id(&self) -> Option<CorrelId> {
        encoding::decode(self.get(Tag::SENDER_ID)?).ok()
    }

    /// Sets [`Self::sender_id`].
    pub fn set_sender_id(&mut self, id: &CorrelId) {
        let mut bytes = BytesMut::new();
        encoding::encode(id, &mut bytes);
        self.set(Tag::SENDER_ID, &bytes);
    }

    /// What kind of message it is, in the application's words.
    pub fn subject(&self) -> Option<&str> {
        std::str::from_utf8(self.get(Tag::SUBJECT)?).ok()
    }

    /// Sets [`Self::subject`].
    pub fn set_subject(&mut self, subject: &str) {
        self.set(Tag::SUBJECT, subject.as_bytes());
    }

    /// The sender's number for the message within its key.
    pub fn key_sequence(&self) -> Option<u32> {
        let bytes = self.get(Tag::KEY_SEQUENCE)?.try_into().ok()?;
        Some(u32::from_le_bytes(bytes))
    }

    /// Sets [`Self::key_sequence`].
    pub fn set_key_sequence(&mut self, sequence: u32) {
        self.set(Tag::KEY_SEQUENCE, &sequence.to_le_bytes());
    }

    /// When the sender made the message, in milliseconds since 1970.
    pub fn creation_time(&self) -> Option<i64> {
        let bytes = self.get(Tag::CREATION_TIME)?.try_into().ok()?;
        Some(i64::from_le_bytes(bytes))
    }

    /// Sets [`Self::creation_time`].
    pub fn set_creation_time(&mut self, time: i64) {
        self.set(Tag::CREATION_TIME, &time.to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_entry_survives_changes_to_the_others() {
        let mut block = Extension::decode(&[99, 0, 2, 0, 7, 8]).unwrap();
        block.set_subject("first");
        block.set_key_sequence(5);
        block.set_subject("order");
        block.remove(Tag::KEY_SEQUENCE);
        assert_eq!(block.as_bytes(), b"\x03\0\x05\0order\x63\0\x02\0\x07\x08");
        assert_eq!(block.subject(), Some("order"));
        assert_eq!(block.key_sequence(), None);
    }

    #[test]
    fn a_cut_or_unordered_block_is_malformed() {
        for bytes in [&[1, 0, 2, 0, 7][..], &[1], &[2, 0, 0, 0, 2, 0, 0, 0]] {
            assert!(Extension::decode(bytes).is_err(), "{bytes:?}");
        }
    }
}
