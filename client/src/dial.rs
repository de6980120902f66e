//! Finding a broker, and the handshake.

use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use keelmq_protocol::limits::MAX_BODY;
use keelmq_protocol::{
    Continuity, Decoder, MAGIC, Outbound, Piece, Pulse, Quoted, ReadBuffer, Reason, Refusal, Request,
    Response, Ticket, VERSION,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_util::codec::Decoder as _;

use crate::Options;
use crate::message::whole_millis;

const DEFAULT_PORT: u16 = 1414;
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
    pub pulse: Pulse,
    pub server: String,
    pub qmgr: String,
    pub ticket: Ticket,
}

pub(crate) struct Dialler {
    pub options: Options,
    pub servers: String,
}

impl Dialler {
    /// Tries each server once.
    pub async fn dial_any(&self, continuity: &Continuity) -> Result<Connection, Refusal> {
        let (mut failures, mut refused, timeout) = (Vec::new(), None, self.options.timeout);
        for server in self.servers.split(',').map(str::trim) {
            let greeting = async { self.options.greet(open_socket(server).await?, server, continuity).await };
            let failure = match tokio::time::timeout(timeout, greeting).await {
                Ok(Ok(Ok(connection))) => return Ok(connection),
                Ok(Ok(Err(refusal))) if refusal.reason == Reason::Q_MGR_NAME_ERROR => refusal.text,
                Ok(Ok(Err(refusal))) => {
                    refused.get_or_insert(refusal);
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

async fn open_socket(server: &str) -> std::io::Result<Box<dyn Socket>> {
    if let Some(path) = server.strip_prefix("unix:") {
        return Ok(Box::new(UnixStream::connect(path).await?));
    }
    let bare = server.trim_matches(['[', ']']);
    let stream = match !server.contains(':') || bare.parse::<IpAddr>().is_ok() {
        true => TcpStream::connect((bare, DEFAULT_PORT)).await?,
        false => TcpStream::connect(server).await?,
    };
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

impl Options {
    async fn greet(
        &self,
        mut socket: Box<dyn Socket>,
        server: &str,
        continuity: &Continuity,
    ) -> std::io::Result<Result<Connection, Refusal>> {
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
            continuity: continuity.clone(),
        };
        let mut outbound = Outbound::default();
        outbound.push(0, &hello, Bytes::new());
        socket.write_all_buf(&mut outbound).await?;

        let foreign = || std::io::Error::other("what listens there is not keelmq");
        let (mut decoder, mut input) = (Decoder::new(MAX_FRAME, MAX_BODY as usize), ReadBuffer::default());
        let answer = loop {
            match decoder.decode(&mut input.bytes).map_err(|_| foreign())? {
                // The welcome waits for the disk.
                Some(Piece::Whole { frame: Response::Heartbeat {}, .. }) => {}
                Some(piece) => break piece,
                None if socket.read_buf(input.with_room()).await? == 0 => {
                    return Err(std::io::Error::other("it closed the connection"));
                }
                None => {}
            }
        };
        match answer {
            Piece::Whole { frame: Response::Refused { refusal }, .. } => Ok(Err(refusal)),
            Piece::Whole { frame: Response::Welcome { qmgr, ticket, heartbeat_ms, .. }, .. } => {
                let pulse = Pulse::new(Duration::from_millis(heartbeat_ms.into()));
                Ok(Ok(Connection { socket, decoder, input, pulse, server: server.to_owned(), qmgr, ticket }))
            }
            _ => Err(foreign()),
        }
    }
}
