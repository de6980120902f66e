//! The one place that calls bincode: little-endian, with variable-length integers.

use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

/// Stops a false length from reserving memory. bincode counts decoded sizes, where one byte of
/// input can cost eight, so this is well above the 64 KiB that fields may take on the wire.
const DECODED_LIMIT: usize = 1 << 20;

/// Most values take less. A longer one is measured, and encoded again.
const USUAL_LENGTH: usize = 256;

/// Bytes that are not a value of the expected type.
#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    /// The bytes end early or hold an impossible value.
    #[error(transparent)]
    Invalid(#[from] bincode::error::DecodeError),
    /// The value ends before the bytes do.
    #[error("{0} bytes follow the last field")]
    Trailing(usize),
}

/// Appends `value` to `out`.
pub fn encode(value: &impl Serialize, out: &mut BytesMut) {
    // A slice is several times faster to write than a buffer that may grow at any field.
    let write = |room: &mut [u8]| {
        bincode::serde::encode_into_slice(value, room, bincode::config::standard())
    };
    let start = out.len();
    out.put_bytes(0, USUAL_LENGTH);
    let length = write(&mut out[start..]).or_else(|_| {
        out.resize(start + encoded_length(value) as usize, 0);
        write(&mut out[start..])
    });
    out.truncate(start + length.expect("plain data always encodes, and its room was measured"));
}

/// The bytes that [`encode`] would append.
pub fn encoded_length(value: &impl Serialize) -> u64 {
    let mut counter = bincode::enc::write::SizeWriter::default();
    bincode::serde::encode_into_writer(value, &mut counter, bincode::config::standard())
        .expect("plain data always encodes");
    counter.bytes_written as u64
}

/// Reads a value that fills `bytes` exactly.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Malformed> {
    match decode_prefix(bytes)? {
        (value, []) => Ok(value),
        (_, rest) => Err(Malformed::Trailing(rest.len())),
    }
}

/// Reads a value, and returns the bytes that follow it.
pub fn decode_prefix<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8]), Malformed> {
    let config = bincode::config::standard().with_limit::<DECODED_LIMIT>();
    let (value, used) = bincode::serde::decode_from_slice(bytes, config)?;
    Ok((value, &bytes[used..]))
}

/// For `#[serde(deserialize_with)]`. It allocates once, where serde's own way builds a `String` first.
pub fn shared_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<str>, D::Error> {
    <&str>::deserialize(deserializer).map(Arc::from)
}

/// For `#[serde(with)]` on the bytes of a message id. It writes the same bytes as serde's own way, which takes them
/// one at a time.
///
/// They pass as three floats, because a float is the only wide type that bincode copies unchanged.
pub mod id_bytes {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    /// Writes the bytes.
    pub fn serialize<S: Serializer>(bytes: &[u8; 24], serializer: S) -> Result<S::Ok, S::Error> {
        let (words, _) = bytes.as_chunks();
        [words[0], words[1], words[2]]
            .map(f64::from_le_bytes)
            .serialize(serializer)
    }

    /// Reads the bytes.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<[u8; 24], D::Error> {
        let words = <[f64; 3]>::deserialize(deserializer)?.map(f64::to_le_bytes);
        Ok(words
            .as_flattened()
            .try_into()
            .expect("three words have 24 bytes"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MessageId;

    #[test]
    fn an_id_keeps_its_bytes_even_if_they_are_no_number_as_a_float() {
        let signalling_nan = 0x7ff0_0000_0000_0001_u64;
        let words = [signalling_nan, u64::MAX, 1 << 63].map(u64::to_le_bytes);
        let id = MessageId(words.as_flattened().try_into().unwrap());
        let mut out = BytesMut::new();
        encode(&id, &mut out);
        assert_eq!(out[..], id.0);
        assert_eq!(decode::<MessageId>(&out).unwrap(), id);
    }

    #[test]
    fn a_value_of_any_length_is_appended_whole() {
        for length in USUAL_LENGTH - 8..USUAL_LENGTH + 8 {
            let (text, mut out) = ("x".repeat(length), BytesMut::from("before"));
            encode(&text, &mut out);
            let fields = out.strip_prefix(b"before").unwrap();
            assert_eq!(decode::<String>(fields).unwrap(), text);
        }
    }
}
