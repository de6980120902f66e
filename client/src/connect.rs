//! Finding a broker, and the handshake.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use keelmq_protocol::limits::MAX_BODY;
use keelmq_protocol::{
    Decoder, MAGIC, Outbound, Piece, Pulse, Quoted, ReadBuffer, Reason, Refusal, Request, Response, VERSION,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_util::codec::Decoder as _;

use crate::driver::Driver;
use crate::link::Link;
use crate::message::whole_millis;
use crate::{Client, Error};

const DEFAULT_PORT: u16 = 1414;
/// The longest body, and the most that fields and header can add.
const MAX_FRAME: u32 = MAX_BODY + (1 << 17);
const MAX_APPLICATION: usize = 128;

/// Connects with the default [`Options`].
///
/// `servers` is `host`, `host:port` or `unix:PATH`, or several with commas between, tried in order.
pub async fn connect(servers: impl Display) -> Result<Client, Error> {
    Options::new().connect(servers).await
}

/// How to connect.
#[derive(Debug, Clone)]
#[must_use]
pub struct Options {
    application: String,
    channel: Option<String>,
    heartbeat: Duration,
    timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        let program = std::env::current_exe()
            .ok()
            .and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
        Self {
            application: program.unwrap_or_default(),
            channel: None,
            heartbeat: Duration::from_secs(10),
            timeout: Duration::from_secs(10),
        }
    }
}

impl Options {
    /// The defaults: the program's own name, and 10 s for both times.
    pub fn new() -> Self {
        Self::default()
    }

    /// The name that operators see. The broker gets its first 128 bytes.
    pub fn application(mut self, name: impl Into<String>) -> Self {
        self.application = name.into();
        self
    }

    /// The SVRCONN channel, whose MAXMSGL and MAXINST then apply. The default is one with no limits.
    pub fn channel(mut self, name: impl Into<String>) -> Self {
        self.channel = Some(name.into());
        self
    }

    /// Each end gives the other up after two such intervals of silence. The broker grants 100 ms to 300 s.
    ///
    /// A task on the caller's runtime sends the heartbeats, so do not block all of its threads for long.
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        self.heartbeat = interval;
        self
    }

    /// How long to wait for each server.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Connects to the first of `servers` that answers. See [`connect`].
    pub async fn connect(&self, servers: impl Display) -> Result<Client, Error> {
        let (servers, mut failures) = (servers.to_string(), Vec::new());
        for server in servers.split(',').map(str::trim) {
            let failure = match tokio::time::timeout(self.timeout, self.dial(server)).await {
                Ok(Ok(admitted)) => return admitted.map_err(Error::Disconnected),
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("no answer in {:?}", self.timeout),
            };
            failures.push(format!("{} ({failure})", Quoted(server)));
        }
        let text = format!(
            "No broker answers at {}. Check the address, and that `keelmq serve` is running.",
            failures.join(" or ")
        );
        Err(Error::Disconnected(Refusal::new(Reason::HOST_NOT_AVAILABLE, text)))
    }

    async fn dial(&self, server: &str) -> std::io::Result<Result<Client, Refusal>> {
        if let Some(path) = server.strip_prefix("unix:") {
            return self.greet(UnixStream::connect(path).await?).await;
        }
        let bare = server.trim_matches(['[', ']']);
        let stream = match !server.contains(':') || bare.parse::<IpAddr>().is_ok() {
            true => TcpStream::connect((bare, DEFAULT_PORT)).await?,
            false => TcpStream::connect(server).await?,
        };
        stream.set_nodelay(true)?;
        self.greet(stream).await
    }

    async fn greet(
        &self,
        mut socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> std::io::Result<Result<Client, Refusal>> {
        let hello = Request::Hello {
            magic: MAGIC,
            min_version: VERSION,
            max_version: VERSION,
            heartbeat_ms: whole_millis(self.heartbeat).try_into().unwrap_or(u32::MAX),
            application: self.application[..self.application.floor_char_boundary(MAX_APPLICATION)].to_owned(),
            // No channel has so long a name, so the broker refuses it either way.
            channel: self
                .channel
                .as_ref()
                .map(|name| name[..name.floor_char_boundary(MAX_APPLICATION)].to_owned()),
        };
        let mut outbound = Outbound::default();
        outbound.push(0, &hello, Bytes::new());
        socket.write_all_buf(&mut outbound).await?;

        let foreign = || std::io::Error::other("what listens there is not keelmq");
        let (mut decoder, mut input) = (Decoder::new(MAX_FRAME, MAX_BODY as usize), ReadBuffer::default());
        let answer = loop {
            if socket.read_buf(input.with_room()).await? == 0 {
                return Err(std::io::Error::other("it closed the connection"));
            }
            if let Some(piece) = decoder.decode(&mut input.bytes).map_err(|_| foreign())? {
                break piece;
            }
        };
        match answer {
            Piece::Whole { frame: Response::Refused { refusal }, .. } => Ok(Err(refusal)),
            Piece::Whole { frame: Response::Welcome { qmgr, session, heartbeat_ms, .. }, .. } => {
                let link = Arc::new(Link::new(session));
                let pulse = Pulse::new(Duration::from_millis(heartbeat_ms.into()));
                tokio::spawn(Driver::new(Arc::clone(&link), decoder, input, pulse).run(socket));
                Ok(Ok(Client::new(link, qmgr)))
            }
            _ => Err(foreign()),
        }
    }
}
