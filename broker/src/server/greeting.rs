//! The first frame, which tells a client from another broker. Until it has come, a peer gets one
//! small frame and a few seconds.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use keelmq_protocol::encoding::Malformed;
use keelmq_protocol::limits::MAX_GREETING;
use keelmq_protocol::{
    ChannelFrame, DecodeError, Frame, MAGIC, Outbound, Piece, Quoted, Reason, Refusal, Request, Response,
    VERSION,
};

use super::connection::Hello;
use super::shared::Shared;
use super::wire::{Socket, Wire};
use super::{channel, connection};
use crate::engine::Peer;

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 10_000;

/// What the listener knows of a new connection.
pub struct Caller {
    /// For the broker's own log.
    pub origin: String,
    /// Who it is if it is a client, or why no client is admitted from there.
    pub client: Result<Peer, Refusal>,
}

enum First {
    Client(Request),
    Broker(ChannelFrame),
}

impl Frame for First {
    fn kind(&self) -> u16 {
        match self {
            Self::Client(frame) => frame.kind(),
            Self::Broker(frame) => frame.kind(),
        }
    }

    fn takes_body(&self) -> bool {
        false
    }

    fn encode_fields(&self, out: &mut BytesMut) {
        match self {
            Self::Client(frame) => frame.encode_fields(out),
            Self::Broker(frame) => frame.encode_fields(out),
        }
    }

    fn decode_fields(kind: u16, fields: &[u8]) -> Option<Result<Self, Malformed>> {
        let from_client = Request::decode_fields(kind, fields).map(|frame| frame.map(Self::Client));
        from_client.or_else(|| ChannelFrame::decode_fields(kind, fields).map(|frame| frame.map(Self::Broker)))
    }
}

pub async fn serve<S: Socket>(shared: Arc<Shared>, socket: S, Caller { origin, client }: Caller) {
    let mut wire = Wire::new(socket);
    let Some(first) =
        shared.stop.run_until_cancelled(tokio::time::timeout(DEADLINE, wire.next_frame(MAX_GREETING))).await
    else {
        return;
    };
    let (number, first) = match first {
        // It left without a word, as a health check does.
        Ok(Err(DecodeError::Io(_)) | Ok(None)) => return,
        Ok(Ok(Some(Piece::Whole { number, frame, .. }))) => (number, frame),
        Ok(Ok(Some(_))) => unreachable!("a frame within the limit comes whole"),
        Ok(Err(error)) => return refuse(wire, &origin, foreign(error)).await,
        Err(_) => return refuse(wire, &origin, foreign(format!("none came in {DEADLINE:?}"))).await,
    };
    let refusal = match first {
        _ if shared.tasks.len() > MAX_CONNECTIONS => {
            let text = format!(
                "The broker has {MAX_CONNECTIONS} connections, which is its limit. Share one connection in each program."
            );
            Refusal::new(Reason::MAX_CONNS_LIMIT_REACHED, text)
        }
        First::Client(Request::Hello {
            magic: MAGIC,
            min_version,
            max_version,
            heartbeat_ms,
            application,
            channel,
            continuity,
        }) => match check_version(&application, min_version, max_version).and(client) {
            Ok(peer) => {
                return connection::serve(
                    shared,
                    wire,
                    &origin,
                    peer,
                    Hello { number, heartbeat_ms, application, channel, continuity },
                )
                .await;
            }
            Err(refusal) => refusal,
        },
        First::Broker(ChannelFrame::Join {
            magic: MAGIC,
            min_version,
            max_version,
            channel,
            qmgr,
            intent,
        }) => match check_version(&qmgr, min_version, max_version) {
            Ok(()) => return channel::answer(shared, wire, origin, &channel, &qmgr, intent).await,
            Err(refusal) => refusal,
        },
        _ => foreign("something else came"),
    };
    refuse(wire, &origin, refusal).await;
}

pub async fn refuse<S: Socket>(wire: Wire<S>, origin: &str, refusal: Refusal) {
    tracing::warn!("Refused {origin}: {refusal}");
    let mut last = Outbound::default();
    last.push(0, &Response::Refused { refusal }, Bytes::new());
    wire.close(last).await;
}

fn foreign(why: impl std::fmt::Display) -> Refusal {
    Refusal::new(
        Reason::PROTOCOL_ERROR,
        format!("This port speaks keelmq's own protocol, which begins with a Hello frame, and {why}."),
    )
}

fn check_version(caller: &str, oldest: u16, newest: u16) -> Result<(), Refusal> {
    if (oldest..=newest).contains(&VERSION) {
        return Ok(());
    }
    let text = format!(
        "{} speaks protocol versions {oldest} to {newest}, and this broker speaks {VERSION}. Upgrade the older of the two.",
        Quoted(caller)
    );
    Err(Refusal::new(Reason::UNSUPPORTED_VERSION, text))
}
