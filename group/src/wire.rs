//! What members say to each other. A connection begins with a [`Hello`], and each request has one answer, in order.

use std::io;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendError, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::Stream;
use crate::peers::Report;
use crate::raft::{GroupId, LogId, MemberId, SnapshotMeta, Types, Vote};

/// It rises with any change to these messages or to the log's records. Members of different levels refuse each other.
pub const FEATURE_LEVEL: u32 = 1;
/// An append carries about this many bytes of frames, and at most one largest frame more.
pub const APPEND_BYTES: usize = 4 << 20;
const MAX_MESSAGE: usize = 3 * APPEND_BYTES;

#[derive(Serialize, Deserialize)]
pub struct Hello {
    /// It stays the first field in every release.
    pub feature_level: u32,
    pub names: Vec<String>,
    pub to_name: String,
    /// Who the caller takes the member for. A connection without it may only ask for reports.
    pub to: Option<(GroupId, MemberId)>,
}

/// The answer to a [`Hello`]. The error says why the caller is refused.
pub type Welcome = Result<(), String>;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Report,
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    TakeOver(TransferLeaderRequest<Types>),
    /// Asks the leader to hand over, to this member if one is named.
    Switch(Option<String>),
    /// Tells a member that it lacks entries which it had acknowledged.
    EntriesLost,
    /// Begins a snapshot, with the bytes of its outline.
    Offer(Vec<u8>),
    Piece {
        bytes: Bytes,
    },
    EndSegment(u32),
    Install {
        vote: Vote,
        meta: SnapshotMeta,
        next_frame: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Response {
    Done,
    Refused(String),
    Report(Report),
    Appended(Result<Option<LogId>, StreamAppendError<Types>>),
    Voted(VoteResponse<Types>),
    TookOver(TransferLeaderResponse<Types>),
    /// The new leader's name.
    Switched(String),
    /// The segments of a snapshot that are still to be sent.
    Lacking(Vec<u32>),
    Installed(SnapshotResponse<Types>),
}

impl Response {
    /// The error for an answer that is not the one which the request should get.
    pub fn into_error(self) -> io::Error {
        match self {
            Self::Refused(why) => io::Error::other(why),
            _ => io::Error::other("the answer does not fit the request"),
        }
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, bincode::config::standard())
        .expect("plain data always encodes")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let config = bincode::config::standard().with_limit::<{ 2 * MAX_MESSAGE }>();
    let (value, _) = bincode::serde::decode_from_slice(bytes, config).map_err(io::Error::other)?;
    Ok(value)
}

/// Whole messages over a stream.
pub struct Link(pub Framed<Box<dyn Stream>, LengthDelimitedCodec>);

impl Link {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        let mut codec = LengthDelimitedCodec::new();
        codec.set_max_frame_length(MAX_MESSAGE);
        Self(Framed::new(stream, codec))
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.send(Bytes::from(encode(message))).await
    }

    /// It loses nothing if it is cancelled.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        match self.0.next().await {
            Some(Ok(message)) => decode(&message),
            Some(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            _ => Err(io::Error::other("it closed the connection")),
        }
    }

    /// Sends a request, and waits for its answer. A [`Response::Refused`] becomes an error.
    pub async fn call(&mut self, request: &Request) -> io::Result<Response> {
        self.send(request).await?;
        match self.receive().await? {
            refused @ Response::Refused(_) => Err(refused.into_error()),
            response => Ok(response),
        }
    }
}

/// Fails work that takes longer than `patience`.
pub async fn within<T>(
    patience: std::time::Duration,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    match tokio::time::timeout(patience, work).await {
        Ok(result) => result,
        Err(_) => Err(io::Error::other(format!("no answer in {patience:?}"))),
    }
}
