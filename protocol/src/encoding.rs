//! The one place that calls bincode: little-endian, with variable-length integers.

use bytes::BytesMut;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Stops a false length from reserving memory. bincode counts decoded sizes, where one byte of
/// input can cost eight, so this is well above the 64 KiB that fields may take on the wire.
const DECODED_LIMIT: usize = 1 << 20;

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

struct Appender<'a>(&'a mut BytesMut);

/// Most writes are of one byte, and inline to a store. Through `io::Write` each would be a call.
impl bincode::enc::write::Writer for Appender<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), bincode::error::EncodeError> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }
}

/// Appends `value` to `out`.
pub fn encode(value: &impl Serialize, out: &mut BytesMut) {
    bincode::serde::encode_into_writer(value, Appender(out), bincode::config::standard())
        .expect("plain data always encodes, and the buffer grows");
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
