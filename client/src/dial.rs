//! The connection to one server, and the handshake.

use std::time::Duration;

use bytes::Bytes;
use keelmq_protocol::limits::MAX_BODY;
use keelmq_protocol::{
    Continuity, Decoder, Heartbeat, MAGIC, Outbound, Piece, Quoted, ReadBuffer, Reason, Refusal,
    Request, Response, Ticket, VERSION, VERSION_2, parse_addresses,
};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_util::codec::Decoder as _;

use crate::Options;
use crate::message::whole_millis;

/// The longest body, and the most that fields and header can add.
pub(crate) const MAX_FRAME: u32 = MAX_BODY + (1 << 17);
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

/// Why one server gave no connection.
pub(crate) enum Miss {
    /// Nothing that could be the wanted broker is there.
    Absent(String),
    /// It is a member of a group, and does not lead.
    NotLeader(Refusal),
    Refused(Refusal),
}

impl Options {
    /// Connects to one server.
    pub(crate) async fn dial(
        &self,
        server: &str,
        continuity: &Continuity,
    ) -> Result<Connection, Miss> {
        let greet = |socket| self.handshake(socket, server, continuity);
        self.attempt(server, self.timeout, greet).await
    }

    /// Opens a socket to the server, and has `exchange` use it.
    pub(crate) async fn attempt<T, F: Future<Output = std::io::Result<Result<T, Refusal>>>>(
        &self,
        server: &str,
        timeout: Duration,
        exchange: impl FnOnce(Box<dyn Socket>) -> F,
    ) -> Result<T, Miss> {
        let attempt = async {
            match self.open_socket(server).await? {
                Ok(socket) => Ok::<_, std::io::Error>(exchange(socket).await?.map_err(|refusal| {
                    match refusal.reason {
                        Reason::HOST_NOT_AVAILABLE => Miss::NotLeader(refusal),
                        Reason::Q_MGR_NAME_ERROR => Miss::Absent(refusal.text),
                        _ => Miss::Refused(refusal),
                    }
                })),
                Err(refusal) if refusal.reason == Reason::HOST_NOT_AVAILABLE => {
                    Ok(Err(Miss::Absent(refusal.text)))
                }
                Err(refusal) => Ok(Err(Miss::Refused(refusal))),
            }
        };
        match tokio::time::timeout(timeout, attempt).await {
            Ok(Ok(result)) => result,
            // In TLS 1.3, a rejected client certificate shows only at the first read after the handshake.
            Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                let text = format!(
                    "TLS with {} failed. {error} The broker's audit log has the exact cause.",
                    Quoted(server)
                );
                Err(Miss::Refused(Refusal::new(
                    Reason::SSL_INITIALIZATION_ERROR,
                    text,
                )))
            }
            Ok(Err(error)) => Err(Miss::Absent(error.to_string())),
            Err(_) => Err(Miss::Absent(format!("no answer in {timeout:?}"))),
        }
    }

    async fn open_socket(&self, server: &str) -> std::io::Result<Result<Box<dyn Socket>, Refusal>> {
        if let Some(path) = server.strip_prefix("unix:") {
            #[cfg(unix)]
            return Ok(Ok(Box::new(tokio::net::UnixStream::connect(path).await?)));
            #[cfg(not(unix))]
            return Err(std::io::Error::other(format!(
                "{path} is a Unix socket, which this system lacks"
            )));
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
        let mut decoder = Decoder::new(MAX_FRAME, MAX_BODY as usize);
        let mut input = ReadBuffer::default();
        let answer = first_answer(
            &mut socket,
            &self.hello(continuity),
            &mut decoder,
            &mut input,
        )
        .await?;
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

pub(crate) fn not_keelmq() -> std::io::Error {
    std::io::Error::other("what listens there is not keelmq")
}

/// Sends a connection's first frame, and reads the answer.
pub(crate) async fn first_answer(
    socket: &mut Box<dyn Socket>,
    request: &Request,
    decoder: &mut Decoder<Response>,
    input: &mut ReadBuffer,
) -> std::io::Result<Piece<Response>> {
    let mut outbound = Outbound::default();
    outbound.push(0, request, Bytes::new());
    socket.write_all_buf(&mut outbound).await?;
    loop {
        match decoder.decode(&mut input.bytes).map_err(|_| not_keelmq())? {
            // `Welcome` waits until the session is synced, so heartbeats may come first.
            Some(Piece::Whole {
                frame: Response::Heartbeat {},
                ..
            }) => {}
            Some(piece) => return Ok(piece),
            None if input.read_from(socket).await? == 0 => {
                return Err(std::io::Error::other("it closed the connection"));
            }
            None => {}
        }
    }
}

impl Connection {
    /// Ends the session of a connection that was made and is not wanted.
    pub(crate) async fn decline(mut self) {
        let goodbye = Request::Goodbye {};
        let parting = async {
            let mut outbound = Outbound::default();
            outbound.push(0, &goodbye, Bytes::new());
            self.socket.write_all_buf(&mut outbound).await?;
            self.input.read_from(&mut self.socket).await
        };
        _ = tokio::time::timeout(Duration::from_secs(1), parting).await;
    }
}
