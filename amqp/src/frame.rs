//! Frames, and the headers that begin each layer of a connection.

use bytes::{Buf, BytesMut};
use keelmq_protocol::Outbound;
use serde::Serialize;

use crate::types::definitions::ConnectionError;
use crate::{Error, encode, error};

/// Begins the layer that carries messages.
pub const AMQP_HEADER: [u8; 8] = *b"AMQP\x00\x01\x00\x00";
/// Begins the layer that authenticates, which comes first if there is one.
pub const SASL_HEADER: [u8; 8] = *b"AMQP\x03\x01\x00\x00";
/// The longest frame in either direction.
pub const MAX_FRAME: u32 = 128 << 10;
/// The size (4), the offset of the body in words (1), the layer (1) and the channel (2).
const HEADER: usize = 8;

/// The layer that a frame belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is named after its header")]
pub enum Layer {
    Amqp = 0,
    Sasl = 1,
}

/// A frame whose body is not yet decoded. An empty body is a heartbeat.
#[derive(Debug)]
pub struct Frame {
    /// Its session.
    pub channel: u16,
    /// A performative, and then any payload.
    pub body: BytesMut,
}

/// Takes one frame of at most `limit` bytes from the input, once all of it has arrived.
pub fn read(input: &mut BytesMut, layer: Layer, limit: u32) -> Result<Option<Frame>, Error> {
    let Some(mut header) = input.get(..HEADER) else {
        return Ok(None);
    };
    let size = header.get_u32();
    let offset = usize::from(header.get_u8()) * 4;
    let kind = header.get_u8();
    let channel = header.get_u16();
    if size > limit {
        let text = format!("A frame claims {size} bytes, and the limit here is {limit}.");
        return Err(error(ConnectionError::FramingError, text));
    }
    let size = size as usize;
    if !(HEADER..=size).contains(&offset) || kind != layer as u8 {
        return Err(error(
            ConnectionError::FramingError,
            "A frame's header is not valid.",
        ));
    }
    if input.len() < size {
        input.reserve(size - input.len());
        return Ok(None);
    }
    let mut body = input.split_to(size);
    body.advance(offset);
    Ok(Some(Frame { channel, body }))
}

/// Adds a frame up to its payload, which the caller adds next.
pub fn write(
    out: &mut Outbound,
    layer: Layer,
    channel: u16,
    performative: &impl Serialize,
    payload: usize,
) {
    let [high, low] = channel.to_be_bytes();
    let mut bytes = Vec::with_capacity(64);
    bytes.extend([0, 0, 0, 0, 2, layer as u8, high, low]);
    encode(performative, &mut bytes);
    let size = (bytes.len() + payload) as u32;
    bytes[..4].copy_from_slice(&size.to_be_bytes());
    out.push_bytes(&bytes);
}

/// Adds an empty frame, which shows that this end is alive.
pub fn write_heartbeat(out: &mut Outbound) {
    out.push_bytes(&[0, 0, 0, 8, 2, 0, 0, 0]);
}
