//! The start of a connection to a native port: TLS, and then the first frame, which tells a native client, an AMQP
//! client and another broker apart. Until it is admitted, a peer gets one small frame and a few seconds.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use keelmq_protocol::encoding::Malformed;
use keelmq_protocol::limits::MAX_GREETING;
use keelmq_protocol::{
    ChannelFrame, DecodeError, Frame, Login, MAGIC, Piece, Quoted, Reason, Refusal, Request,
    Response, VERSION, VERSION_2,
};
use keelmq_tls::{Flushing, secured};
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout, timeout_at};

use super::admin::commands::Commands;
use super::amqp::{self, ClientIds};
use super::channel::connection as channel;
use super::channel::routes::Routes;
use super::group::{self, Question};
use super::native::connection::{self as native, Hello};
use super::wire::{Socket, Wire};
use crate::engine::{Caller, Join};
use crate::server::acceptor::{HANDSHAKE_DEADLINE, RemotePeer};
use crate::server::port::{Admitted, SessionPort};
use crate::server::tls::KeyStore;

/// A peer over a limit that sends nothing for this long is refused as a client without TLS.
const SILENCE_OVER_LIMIT: Duration = Duration::from_millis(100);
/// The first bytes of a TLS record. Read as a frame's length, they would be far over the limit.
const TLS_START: [[u8; 3]; 3] = [[0x16, 3, 1], [0x16, 3, 2], [0x16, 3, 3]];

pub struct Handshake {
    pub port: Arc<SessionPort>,
    pub keys: Arc<KeyStore>,
    pub commands: Arc<Commands>,
    pub routes: Arc<Routes>,
    pub client_ids: ClientIds,
}

impl Handshake {
    /// Serves one connection to its end. A peer over a limit is read too, so that it gets its refusal
    /// in its own protocol, and inside TLS.
    pub async fn serve<S: Socket + Unpin>(self: Arc<Self>, mut socket: S, peer: RemotePeer) {
        let deadline = Instant::now() + HANDSHAKE_DEADLINE;
        let mut patience = HANDSHAKE_DEADLINE;
        if let Some(refusal) = &peer.over_limit {
            self.port.log_denial(format_args!(
                "{} is not admitted. {}",
                peer.origin, refusal.text
            ));
            patience = SILENCE_OVER_LIMIT;
        }
        let mut start = [0; 3];
        let reading = timeout(patience, socket.read_exact(&mut start));
        match self.port.stop_token().run_until_cancelled(reading).await {
            Some(Ok(Ok(_))) => {}
            Some(Err(_)) => {
                let refusal = peer.over_limit.unwrap_or_else(no_hello_in_time);
                return refuse_client(Wire::new(socket), refusal).await;
            }
            // The broker stops, or the peer left without sending anything, as a health check does.
            None | Some(Ok(Err(_))) => return,
        }
        if TLS_START.contains(&start) {
            // Boxed, so that the task of a connection without TLS stays small.
            return Box::pin(self.serve_tls(socket, start, peer, deadline)).await;
        }
        let mut wire = Wire::new(socket);
        wire.input.bytes.extend_from_slice(&start);
        self.serve_frames(wire, peer, deadline).await;
    }

    /// `start` is what has been read from the socket already.
    async fn serve_tls<S: Socket + Unpin>(
        &self,
        socket: S,
        start: [u8; 3],
        mut peer: RemotePeer,
        deadline: Instant,
    ) {
        let (reading, writing) = tokio::io::split(socket);
        let socket = tokio::io::join(std::io::Cursor::new(start).chain(reading), writing);
        let settings = self.port.handle().port_settings();
        let accepting = self.keys.accept(&settings, socket);
        let accepted = timeout_at(deadline, accepting).await;
        match accepted.unwrap_or_else(|_| Err(format!("It took over {HANDSHAKE_DEADLINE:?}."))) {
            Ok(stream) => {
                peer.caller.secured = Some(secured(stream.get_ref().1).into());
                self.serve_frames(Wire::new(Flushing::new(stream)), peer, deadline)
                    .await;
            }
            Err(why) => self.port.log_denial(format_args!(
                "The TLS handshake with {} failed: {why}",
                peer.origin
            )),
        }
    }

    async fn serve_frames<S: Socket>(
        &self,
        mut wire: Wire<S>,
        peer: RemotePeer,
        deadline: Instant,
    ) {
        if self.speaks_amqp(&mut wire, deadline).await {
            // Boxed, so that the task of a native connection stays small.
            return Box::pin(amqp::connection::serve(
                wire,
                &self.port,
                &self.client_ids,
                peer,
                deadline,
            ))
            .await;
        }
        let (number, first) = match self.read_first_frame(&mut wire, deadline).await {
            Ok(Some(first)) => first,
            Ok(None) => return,
            Err(refusal) => {
                return self
                    .log_and_refuse_client(wire, &peer.origin, refusal)
                    .await;
            }
        };
        if let Some(refusal) = peer.over_limit {
            return match first {
                FirstFrame::Client(_) => refuse_client(wire, refusal).await,
                FirstFrame::Broker(_) => refuse_broker(wire, refusal).await,
            };
        }
        match Opening::of(number, first) {
            Ok(Opening::Client(hello, login, versions)) => {
                let admitted = self
                    .admit_client(peer.caller, &hello, login, versions)
                    .await;
                self.serve_client(wire, admitted, &peer.origin, hello).await;
            }
            Ok(Opening::Broker(join, versions)) => {
                match self.admit_broker(peer.caller, &join, versions).await {
                    Ok(caller) => {
                        channel::answer(wire, caller, Arc::clone(&self.routes), &peer.origin, join)
                            .await
                    }
                    Err(refusal) => refuse_broker(wire, refusal).await,
                }
            }
            Ok(Opening::Group(question)) => {
                Box::pin(group::answer(wire, &self.port, &peer, number, question)).await
            }
            Err(refusal) => {
                self.log_and_refuse_client(wire, &peer.origin, refusal)
                    .await
            }
        }
    }

    /// Read as the length of a native frame, these four bytes would be far over the limit. If they do not come,
    /// the native protocol deals with that.
    async fn speaks_amqp<S: Socket>(&self, wire: &mut Wire<S>, deadline: Instant) -> bool {
        const START: &[u8] = b"AMQP";
        let reading = async {
            while wire.input.bytes.len() < START.len() && matches!(wire.read_more().await, Ok(1..))
            {
            }
        };
        self.port
            .stop_token()
            .run_until_cancelled(timeout_at(deadline, reading))
            .await;
        wire.input.bytes.starts_with(START)
    }

    /// Returns the frame with its number. `None` means that the peer has left, or the broker stops.
    async fn read_first_frame<S: Socket>(
        &self,
        wire: &mut Wire<S>,
        deadline: Instant,
    ) -> Result<Option<(u64, FirstFrame)>, Refusal> {
        let reading = timeout_at(deadline, wire.next_frame(MAX_GREETING));
        let Some(read) = self.port.stop_token().run_until_cancelled(reading).await else {
            return Ok(None);
        };
        match read.map_err(|_| no_hello_in_time())? {
            Ok(Some(Piece::Whole { number, frame, .. })) => Ok(Some((number, frame))),
            Ok(Some(_)) => unreachable!("a frame within the limit comes whole"),
            Ok(None) | Err(DecodeError::Io(_)) => Ok(None),
            Err(error) => Err(wrong_protocol(error)),
        }
    }

    async fn admit_client(
        &self,
        mut caller: Caller,
        hello: &Hello,
        login: Option<Login>,
        versions: Versions,
    ) -> Result<Admitted, Refusal> {
        versions.check(&hello.application)?;
        caller.application = hello.application.clone();
        caller.channel = hello.channel.clone();
        self.port.authenticate(caller, login).await
    }

    async fn admit_broker(
        &self,
        mut caller: Caller,
        join: &Join,
        versions: Versions,
    ) -> Result<Admitted, Refusal> {
        versions.check(&join.qmgr)?;
        // CHLAUTH rules, TLS and MCAUSER apply only to TCP, so the Unix socket would evade them.
        if caller.address.is_none() {
            return Err(Refusal::new(
                Reason::NOT_AUTHORIZED,
                "A channel must come over TCP.",
            ));
        }
        caller.channel = Some(join.channel.clone());
        caller.qmgr = Some(join.qmgr.clone());
        self.port.authenticate(caller, None).await
    }

    async fn serve_client<S: Socket>(
        &self,
        wire: Wire<S>,
        admitted: Result<Admitted, Refusal>,
        origin: &str,
        hello: Hello,
    ) {
        let served = match admitted {
            Ok(caller) => {
                native::serve(wire, caller, Arc::clone(&self.commands), origin, hello).await
            }
            Err(refusal) => Err((wire, refusal)),
        };
        if let Err((wire, refusal)) = served {
            self.log_and_refuse_client(wire, origin, refusal).await;
        }
    }

    async fn log_and_refuse_client<S: Socket>(
        &self,
        wire: Wire<S>,
        origin: &str,
        refusal: Refusal,
    ) {
        self.port.log_refusal(origin, &refusal);
        refuse_client(wire, refusal).await;
    }
}

async fn refuse_client<S: Socket>(wire: Wire<S>, refusal: Refusal) {
    wire.close_with(0, &Response::Refused { refusal }).await;
}

async fn refuse_broker<S: Socket>(wire: Wire<S>, refusal: Refusal) {
    wire.close_with(0, &ChannelFrame::Refused { refusal }).await;
}

fn wrong_protocol(why: impl std::fmt::Display) -> Refusal {
    let text = format!(
        "This port speaks AMQP 1.0 and keelmq's own protocol, which begins with a Hello frame, and {why}."
    );
    Refusal::new(Reason::PROTOCOL_ERROR, text)
}

fn no_hello_in_time() -> Refusal {
    wrong_protocol(format_args!("none came in {HANDSHAKE_DEADLINE:?}"))
}

/// A frame of either protocol. Their kinds have different numbers.
enum FirstFrame {
    Client(Request),
    Broker(ChannelFrame),
}

impl Frame for FirstFrame {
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
        match Request::decode_fields(kind, fields) {
            Some(request) => Some(request.map(Self::Client)),
            None => Some(ChannelFrame::decode_fields(kind, fields)?.map(Self::Broker)),
        }
    }
}

/// A first frame that may open a connection.
enum Opening {
    Client(Hello, Option<Login>, Versions),
    Broker(Join, Versions),
    Group(Question),
}

impl Opening {
    fn of(number: u64, frame: FirstFrame) -> Result<Self, Refusal> {
        match frame {
            FirstFrame::Client(Request::Hello {
                magic: MAGIC,
                min_version,
                max_version,
                heartbeat_ms,
                application,
                channel,
                continuity,
                login,
            }) => {
                let hello = Hello {
                    number,
                    version: max_version.min(VERSION_2),
                    heartbeat: Duration::from_millis(heartbeat_ms.into()),
                    application,
                    channel,
                    continuity,
                };
                Ok(Self::Client(
                    hello,
                    login,
                    Versions(min_version, max_version),
                ))
            }
            FirstFrame::Broker(ChannelFrame::Join {
                magic: MAGIC,
                min_version,
                max_version,
                channel,
                qmgr,
                intent,
            }) => {
                let join = Join {
                    channel,
                    qmgr,
                    intent,
                    version: max_version.min(VERSION_2),
                };
                Ok(Self::Broker(join, Versions(min_version, max_version)))
            }
            FirstFrame::Client(Request::GroupStatus {}) => Ok(Self::Group(Question::Status)),
            FirstFrame::Client(Request::GroupSwitch { to }) => {
                Ok(Self::Group(Question::Switch(to)))
            }
            _ => Err(wrong_protocol("something else came")),
        }
    }
}

/// The oldest and the newest version of the protocol that a peer speaks.
struct Versions(u16, u16);

impl Versions {
    fn check(self, peer: &str) -> Result<(), Refusal> {
        let Self(oldest, newest) = self;
        if oldest.max(VERSION) <= newest.min(VERSION_2) {
            return Ok(());
        }
        let text = format!(
            "{} speaks protocol versions {oldest} to {newest}, and this broker speaks {VERSION} to {VERSION_2}. Upgrade the older of the two.",
            Quoted(peer)
        );
        Err(Refusal::new(Reason::UNSUPPORTED_VERSION, text))
    }
}
