//! The handshake. Until it succeeds, a peer gets one small frame and a few seconds.

use std::ops::RangeInclusive;
use std::time::Duration;

use keelmq_protocol::limits::MAX_GREETING;
use keelmq_protocol::{DecodeError, Decoder, MAGIC, Piece, Quoted, Reason, Refusal, Request, VERSION};
use tokio::io::AsyncReadExt;
use tokio_util::codec::Decoder as _;

use super::wire::{Socket, Wire};
use crate::engine::Peer;

const DEADLINE: Duration = Duration::from_secs(10);
const HEARTBEAT_MS: RangeInclusive<u32> = 100..=300_000;

/// What the listener knows of a new connection.
pub struct Caller {
    /// For the broker's own log.
    pub origin: String,
    pub peer: Result<Peer, Refusal>,
}

pub struct Greeting {
    pub number: u64,
    pub heartbeat_ms: u32,
    pub application: String,
}

/// None means that the peer left without a word, as a health check does.
pub async fn receive<S: Socket>(wire: &mut Wire<S>) -> Result<Option<Greeting>, Refusal> {
    let foreign = |why: &dyn std::fmt::Display| {
        Refusal::new(
            Reason::PROTOCOL_ERROR,
            format!("This port speaks keelmq's own protocol, which begins with a Hello frame, and {why}."),
        )
    };
    let first = match tokio::time::timeout(DEADLINE, first_frame(wire)).await {
        Ok(Err(DecodeError::Io(_)) | Ok(None)) => return Ok(None),
        Ok(Ok(Some(piece))) => piece,
        Ok(Err(error)) => return Err(foreign(&error)),
        Err(_) => return Err(foreign(&format_args!("none came in {DEADLINE:?}"))),
    };
    match first {
        Piece::Whole {
            number,
            frame: Request::Hello { magic: MAGIC, min_version, max_version, heartbeat_ms, application },
            ..
        } => {
            if !(min_version..=max_version).contains(&VERSION) {
                let text = format!(
                    "Client {} speaks protocol versions {min_version} to {max_version}, and this broker speaks {VERSION}. Upgrade the older of the two.",
                    Quoted(&application)
                );
                return Err(Refusal::new(Reason::UNSUPPORTED_VERSION, text));
            }
            Ok(Some(Greeting {
                number,
                heartbeat_ms: heartbeat_ms.clamp(*HEARTBEAT_MS.start(), *HEARTBEAT_MS.end()),
                application,
            }))
        }
        _ => Err(foreign(&"something else came")),
    }
}

async fn first_frame<S: Socket>(wire: &mut Wire<S>) -> Result<Option<Piece<Request>>, DecodeError> {
    let mut decoder = Decoder::new(MAX_GREETING, MAX_GREETING as usize);
    loop {
        if wire.reading.read_buf(wire.input.with_room()).await? == 0 {
            return decoder.decode_eof(&mut wire.input.bytes);
        }
        if let Some(piece) = decoder.decode(&mut wire.input.bytes)? {
            return Ok(Some(piece));
        }
    }
}
