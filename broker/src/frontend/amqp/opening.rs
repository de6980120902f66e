//! The start of an AMQP connection: its headers, SASL, and the open frames.
//!
//! SASL only checks the password. The client is admitted after its open frame, which may name a channel, and which
//! can be answered with a refusal that has a text.

use std::time::Duration;

use bytes::Buf;
use keelmq_amqp::frame::{self, AMQP_HEADER, Frame, Layer, MAX_FRAME, SASL_HEADER};
use keelmq_amqp::types::definitions::{AmqpError, Fields};
use keelmq_amqp::types::performatives::{ChannelMax, Close, MaxFrameSize, Open};
use keelmq_amqp::types::primitives::{Symbol, Value};
use keelmq_amqp::types::sasl::{
    SaslChallenge, SaslCode, SaslInit, SaslMechanisms, SaslOutcome, SaslResponse,
};
use keelmq_amqp::{Error, MAX_SESSIONS, decode, error};
use keelmq_protocol::{Login, Outbound, Reason};
use serde::Serialize;
use tokio::io::AsyncWriteExt;

use super::address::TOPIC_PREFIX;
use super::errors::describe;
use crate::frontend::wire::{Socket, Wire};
use crate::server::acceptor::RemotePeer;
use crate::server::port::SessionPort;

pub const SOLE_CONNECTION: &str = "sole-connection-for-container";
/// The longest frame before a client is admitted.
const MAX_OPENING_FRAME: u32 = 8 << 10;

/// Why a connection ends before its open frame.
pub enum Failure {
    /// The peer has left, or the cause has been logged.
    Silent,
    /// The cause is for the log.
    Refused(String),
}

impl From<std::io::Error> for Failure {
    fn from(_: std::io::Error) -> Self {
        Self::Silent
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(describe(&error))
    }
}

/// Reads the start of a connection. What it leaves in `last` must be sent before the socket is closed.
pub struct Opening<'a, S> {
    pub wire: &'a mut Wire<S>,
    pub last: &'a mut Outbound,
}

impl<S: Socket> Opening<'_, S> {
    /// Returns the client's open frame, and the password that it gave.
    pub async fn run(
        &mut self,
        port: &SessionPort,
        peer: &RemotePeer,
    ) -> Result<(Open, Option<Login>), Failure> {
        let mut login = None;
        let mut header = self.read_header().await?;
        if header == SASL_HEADER {
            login = self.authenticate(port, peer).await?;
            header = self.read_header().await?;
        }
        if header != AMQP_HEADER {
            self.last.push_bytes(&SASL_HEADER);
            let text = "It speaks another version of AMQP than 1.0, such as the 0-9-1 of most RabbitMQ clients.";
            return Err(Failure::Refused(text.to_owned()));
        }
        self.last.push_bytes(&AMQP_HEADER);
        let open = match self.read_frame(Layer::Amqp).await? {
            Ok(frame) => decode(&frame.body).map(|(open, _)| open),
            Err(error) => Err(error),
        };
        let open = open.inspect_err(|error| {
            refuse(
                self.last,
                &port.handle().port_settings().qmgr,
                error.clone(),
            )
        })?;
        Ok((open, login))
    }

    /// Sends what waits, since the peer may be waiting for that, and then reads more.
    async fn exchange(&mut self) -> Result<(), Failure> {
        self.wire.writing.write_all_buf(self.last).await?;
        match self.wire.read_more().await? {
            0 => Err(Failure::Silent),
            _ => Ok(()),
        }
    }

    async fn read_header(&mut self) -> Result<[u8; 8], Failure> {
        loop {
            if let Some(&header) = self.wire.input.bytes.first_chunk() {
                self.wire.input.bytes.advance(AMQP_HEADER.len());
                return Ok(header);
            }
            self.exchange().await?;
        }
    }

    async fn read_frame(&mut self, layer: Layer) -> Result<Result<Frame, Error>, Failure> {
        loop {
            match frame::read(&mut self.wire.input.bytes, layer, MAX_OPENING_FRAME) {
                Ok(Some(frame)) if frame.body.is_empty() => {}
                Ok(Some(frame)) => return Ok(Ok(frame)),
                Ok(None) => self.exchange().await?,
                Err(error) => return Ok(Err(error)),
            }
        }
    }

    fn write_sasl(&mut self, performative: &impl Serialize) {
        frame::write(self.last, Layer::Sasl, 0, performative, 0);
    }

    async fn authenticate(
        &mut self,
        port: &SessionPort,
        peer: &RemotePeer,
    ) -> Result<Option<Login>, Failure> {
        // A client prefers EXTERNAL to all others, so it is offered only where it can work.
        let has_certificate = peer
            .caller
            .secured
            .as_ref()
            .is_some_and(|secured| secured.subject.is_some());
        let offered = &["EXTERNAL", "PLAIN", "ANONYMOUS"][usize::from(!has_certificate)..];
        self.last.push_bytes(&SASL_HEADER);
        self.write_sasl(&SaslMechanisms {
            sasl_server_mechanisms: offered.iter().copied().map(Symbol::from).collect(),
        });
        let (init, _): (SaslInit, _) = decode(&self.read_frame(Layer::Sasl).await??.body)?;
        let mut login = None;
        if init.mechanism.as_str() == "PLAIN" {
            login = parse_plain(&match init.initial_response {
                Some(response) => response,
                None => {
                    self.write_sasl(&SaslChallenge {
                        challenge: Default::default(),
                    });
                    decode::<SaslResponse>(&self.read_frame(Layer::Sasl).await??.body)?
                        .0
                        .response
                }
            });
        }
        if !offered.contains(&init.mechanism.as_str())
            || (init.mechanism.as_str() == "PLAIN" && login.is_none())
        {
            self.write_outcome(SaslCode::Auth, None);
            return Err(Failure::Refused(
                "Its SASL mechanism was not offered, or its response is malformed.".to_owned(),
            ));
        }
        // A peer over a limit is refused after its open frame, and must cost no hashing.
        if let Some(login) = login.clone().filter(|_| peer.over_limit.is_none())
            && let Err(why) = port.check_password(&peer.caller, login).await
        {
            let code = if why.reason == Reason::NOT_AUTHORIZED {
                SaslCode::Auth
            } else {
                SaslCode::SysTemp
            };
            self.write_outcome(code, Some(why.to_string()));
            return Err(Failure::Silent);
        }
        self.write_outcome(SaslCode::Ok, None);
        Ok(login)
    }

    fn write_outcome(&mut self, code: SaslCode, text: Option<String>) {
        self.write_sasl(&SaslOutcome {
            code,
            additional_data: text.map(|text| text.into_bytes().into()),
        });
    }
}

/// The response is an identity to act as, the user and the password, with NUL between them.
fn parse_plain(response: &[u8]) -> Option<Login> {
    let parts: Vec<&str> = std::str::from_utf8(response).ok()?.split('\0').collect();
    match parts[..] {
        [acts_as, user, password] if acts_as.is_empty() || acts_as == user => Some(Login {
            user: user.to_owned(),
            password: password.to_owned(),
        }),
        _ => None,
    }
}

fn open_frame(qmgr: &str, properties: Fields) -> Open {
    let capabilities = [
        "ANONYMOUS-RELAY",
        "DELAYED_DELIVERY",
        "SHARED-SUBS",
        SOLE_CONNECTION,
    ];
    Open {
        container_id: qmgr.to_owned(),
        hostname: None,
        max_frame_size: MaxFrameSize(MAX_FRAME),
        channel_max: ChannelMax(MAX_SESSIONS - 1),
        idle_time_out: None,
        outgoing_locales: None,
        incoming_locales: None,
        offered_capabilities: Some(capabilities.into_iter().map(Symbol::from).collect()),
        desired_capabilities: None,
        properties: Some(properties),
    }
}

/// `heartbeat` is how often the client must send something.
pub fn welcome(out: &mut Outbound, qmgr: &str, heartbeat: Duration) {
    let properties = [
        ("product", "keelmq"),
        ("version", env!("CARGO_PKG_VERSION")),
        ("topic-prefix", TOPIC_PREFIX),
    ];
    let properties = properties
        .into_iter()
        .map(|(name, value)| (Symbol::from(name), Value::from(value)));
    let open = Open {
        idle_time_out: Some(heartbeat.as_millis() as u32),
        ..open_frame(qmgr, properties.collect())
    };
    frame::write(out, Layer::Amqp, 0, &open, 0);
}

/// AMQP refuses a connection by opening and closing it. The property tells the client to wait for the close.
pub fn refuse(out: &mut Outbound, qmgr: &str, error: Error) {
    let failed = (
        Symbol::from("amqp:connection-establishment-failed"),
        Value::Bool(true),
    );
    frame::write(
        out,
        Layer::Amqp,
        0,
        &open_frame(qmgr, [failed].into_iter().collect()),
        0,
    );
    frame::write(out, Layer::Amqp, 0, &Close { error: Some(error) }, 0);
}

/// Qpid JMS makes an `InvalidClientIDException` of this.
pub fn client_id_error(text: String) -> Error {
    let field = (
        Symbol::from("invalid-field"),
        Value::Symbol("container-id".into()),
    );
    Error {
        info: Some(Box::new([field].into_iter().collect())),
        ..error(AmqpError::InvalidField, text)
    }
}
