//! Finding a broker, and the handshake.

use std::time::Duration;

use bytes::Bytes;
use keelmq_protocol::limits::MAX_BODY;
use keelmq_protocol::{
    Continuity, Decoder, Heartbeat, MAGIC, Outbound, Piece, Quoted, ReadBuffer, Reason, Refusal,
    Request, Response, Ticket, VERSION, VERSION_2, parse_addresses,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_util::codec::Decoder as _;

use crate::Options;
use crate::message::whole_millis;

/// The longest body, and the most that fields and header can add.
const MAX_FRAME: u32 = MAX_BODY + (1 << 17);
const MAX_APPLICATION: usize = 128;

pub(crate) trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

/// A socket whose handshake is over.
pub(crate) struct Connection {
    pub socket: Box<dyn Socket>,
    pub decoder: Decoder<Response>,
    pub input: ReadBuffer,
    pub heartbeat: Heartbeat,
    pub server: String,
    pub qmgr: String,
    pub ticket: Ticket,
    pub version: u16,
}

pub(crate) struct Dialer {
    pub options: Options,
    pub servers: String,
}

impl Dialer {
    /// Tries each server once, in order. If none accepts, a broker's refusal is reported in
    /// preference to a network error.
    pub async fn dial_any(&self, continuity: &Continuity) -> Result<Connection, Refusal> {
        let timeout = self.options.timeout;
        let mut failures = Vec::new();
        let mut refused = None;
        for server in self.servers.split(',').map(str::trim) {
            let attempt = async {
                match self.options.open_socket(server).await? {
                    Ok(socket) => self.options.handshake(socket, server, continuity).await,
                    Err(refusal) => Ok(Err(refusal)),
                }
            };
            let failure = match tokio::time::timeout(timeout, attempt).await {
                Ok(Ok(Ok(connection))) => return Ok(connection),
                Ok(Ok(Err(refusal)))
                    if matches!(
                        refusal.reason,
                        Reason::Q_MGR_NAME_ERROR | Reason::HOST_NOT_AVAILABLE
                    ) =>
                {
                    refusal.text
                }
                Ok(Ok(Err(refusal))) => {
                    refused.get_or_insert(refusal);
                    continue;
                }
                // In TLS 1.3, a rejected client certificate shows only at the first read after the
                // handshake.
                Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                    let text = format!(
                        "TLS with {} failed. {error} The broker's audit log has the exact cause.",
                        Quoted(server)
                    );
                    refused.get_or_insert(Refusal::new(Reason::SSL_INITIALIZATION_ERROR, text));
                    continue;
                }
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("no answer in {timeout:?}"),
            };
            failures.push(format!("{} ({failure})", Quoted(server)));
        }
        Err(refused.unwrap_or_else(|| {
            let text = format!(
                "No broker answers at {}. Check the address, and that `keelmq serve` is running.",
                failures.join(" or ")
            );
            Refusal::new(Reason::HOST_NOT_AVAILABLE, text)
        }))
    }
}

impl Options {
    async fn open_socket(&self, server: &str) -> std::io::Result<Result<Box<dyn Socket>, Refusal>> {
        if let Some(path) = server.strip_prefix("unix:") {
            return Ok(Ok(Box::new(UnixStream::connect(path).await?)));
        }
        let addresses = parse_addresses(server).unwrap_or_default();
        let [(host, port)] = &addresses[..] else {
            return Err(std::io::Error::other("write HOST, HOST:PORT or unix:PATH"));
        };
        let stream = TcpStream::connect((host.as_str(), *port)).await?;
        stream.set_nodelay(true)?;
        Ok(match &self.tls {
            Some(tls) => keelmq_tls::connect(tls, host, stream)
                .await
                .map(|stream| Box::new(stream) as _),
            None if self.login.is_some()
                && !self.allows_clear_password
                && !stream.peer_addr()?.ip().to_canonical().is_loopback() =>
            {
                let text = format!(
                    "The password was not sent, because it would cross the network to {} in clear. Use TLS (--ca), or allow it (--allow-clear-password).",
                    Quoted(server)
                );
                Err(Refusal::new(Reason::NOT_AUTHORIZED, text))
            }
            None => Ok(Box::new(stream)),
        })
    }

    fn hello(&self, continuity: &Continuity) -> Request {
        let truncated = |name: &str| name[..name.floor_char_boundary(MAX_APPLICATION)].to_owned();
        Request::Hello {
            magic: MAGIC,
            min_version: VERSION,
            max_version: VERSION_2,
            heartbeat_ms: whole_millis(self.heartbeat).try_into().unwrap_or(u32::MAX),
            application: truncated(&self.application),
            // No channel has so long a name, so the broker refuses it with or without the cut.
            channel: self.channel.as_deref().map(truncated),
            continuity: continuity.clone(),
            login: self.login.clone(),
        }
    }

    /// The outer error is the network's, and the inner one is the broker's refusal.
    async fn handshake(
        &self,
        mut socket: Box<dyn Socket>,
        server: &str,
        continuity: &Continuity,
    ) -> std::io::Result<Result<Connection, Refusal>> {
        let mut outbound = Outbound::default();
        outbound.push(0, &self.hello(continuity), Bytes::new());
        socket.write_all_buf(&mut outbound).await?;

        let not_keelmq = || std::io::Error::other("what listens there is not keelmq");
        let mut decoder = Decoder::new(MAX_FRAME, MAX_BODY as usize);
        let mut input = ReadBuffer::default();
        let answer = loop {
            match decoder.decode(&mut input.bytes).map_err(|_| not_keelmq())? {
                // `Welcome` waits until the session is synced, so heartbeats may come first.
                Some(Piece::Whole {
                    frame: Response::Heartbeat {},
                    ..
                }) => {}
                Some(piece) => break piece,
                None if socket.read_buf(input.with_room()).await? == 0 => {
                    return Err(std::io::Error::other("it closed the connection"));
                }
                None => {}
            }
        };
        match answer {
            Piece::Whole {
                frame: Response::Refused { refusal },
                ..
            } => Ok(Err(refusal)),
            Piece::Whole {
                frame:
                    Response::Welcome {
                        version,
                        qmgr,
                        ticket,
                        heartbeat_ms,
                        ..
                    },
                ..
            } => {
                let heartbeat = Heartbeat::new(Duration::from_millis(heartbeat_ms.into()));
                Ok(Ok(Connection {
                    socket,
                    decoder,
                    input,
                    heartbeat,
                    server: server.to_owned(),
                    qmgr,
                    ticket,
                    version,
                }))
            }
            _ => Err(not_keelmq()),
        }
    }
}
