//! The calls that openraft makes to another member.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendError, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias;
use openraft::{EntryPayload, LogIdOptionExt, RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::raft::{GroupId, MemberId, Types, Vote};
use crate::store::{SnapshotData, Store};
use crate::wire::{FEATURE_LEVEL, Hello, Link, Request, Response, Welcome, within};
use crate::{Host, Settings, snapshot};

/// The appends that may be unanswered on one connection, and their bytes. This bounds a catch-up's memory at both ends.
pub const PIPELINED_APPENDS: usize = 32;
const PIPELINED_BYTES: usize = 8 << 20;

/// Connects to a member. `to` is as in [`Hello`].
pub async fn connect(
    host: &dyn Host,
    settings: &Settings,
    name: &str,
    to: Option<(GroupId, MemberId)>,
) -> io::Result<Link> {
    let connecting = async {
        let mut link = Link::new(host.dial(name).await?);
        let hello = Hello {
            feature_level: FEATURE_LEVEL,
            names: settings.names.clone(),
            to_name: name.to_owned(),
            to,
        };
        link.send(&hello).await?;
        link.receive::<Welcome>().await?.map_err(io::Error::other)?;
        Ok(link)
    };
    within(settings.election_timeout(), connecting).await
}

/// What all of a member's outgoing connections share.
pub struct Network {
    pub settings: Arc<Settings>,
    pub store: Arc<Store>,
    /// The index of the first entry that each member has not acknowledged to this one, with the vote of that time.
    acknowledged: Mutex<BTreeMap<MemberId, (Vote, u64)>>,
    /// Entries before this index are about to be purged. openraft postpones that while a stream needs them.
    pub purge_before: AtomicU64,
}

impl Network {
    pub fn new(settings: Arc<Settings>, store: Arc<Store>) -> Self {
        Self {
            settings,
            store,
            acknowledged: Mutex::default(),
            purge_before: AtomicU64::new(0),
        }
    }
}

impl RaftNetworkFactory<Types> for Factory {
    type Network = Peer;

    async fn new_client(&mut self, id: MemberId, name: &String) -> Peer {
        Peer {
            network: Arc::clone(&self.0),
            id,
            name: name.clone(),
            idle: None,
        }
    }
}

pub struct Factory(pub Arc<Network>);

/// One of openraft's lines to a member. Heartbeats, entries and snapshots each have their own.
pub struct Peer {
    network: Arc<Network>,
    id: MemberId,
    name: String,
    /// A connection that owes no answer. A call takes it, so a call that is cancelled closes it.
    idle: Option<Link>,
}

fn unreachable(error: io::Error) -> RPCError<Types> {
    RPCError::Unreachable(Unreachable::new(&error))
}

/// An append that awaits its answer.
struct Sent {
    vote: Vote,
    bytes: usize,
    /// The index of its first entry.
    first: u64,
    /// Whether the member had acknowledged the entry before this append's first, when it was sent.
    follows_acknowledged: bool,
}

impl Peer {
    async fn link(&mut self) -> io::Result<Link> {
        if let Some(link) = self.idle.take() {
            return Ok(link);
        }
        let Network {
            settings, store, ..
        } = &*self.network;
        let to = (store.lock().entries.saved.group, self.id);
        connect(&*store.host, settings, &self.name, Some(to)).await
    }

    async fn call(&mut self, request: Request) -> io::Result<Response> {
        let mut link = self.link().await?;
        let patience = self.network.settings.failover_timeout;
        let response = within(patience, link.call(&request)).await?;
        self.idle = Some(link);
        Ok(response)
    }

    async fn ask_for_vote(
        &mut self,
        request: Request,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        match self.call(request).await.map_err(unreachable)? {
            Response::Voted(response) => Ok(response),
            other => Err(unreachable(other.into_error())),
        }
    }

    fn note_sending(&self, request: &AppendEntriesRequest<Types>) -> io::Result<Sent> {
        let first = request.prev_log_id.next_index();
        if !request.entries.is_empty() && first < self.network.purge_before.load(Ordering::Relaxed)
        {
            return Err(io::Error::other(
                "it is too far behind, and gets a snapshot",
            ));
        }
        let length = |entry: &crate::raft::Entry| match &entry.payload {
            EntryPayload::Normal(frame) => frame.0.len(),
            _ => 0,
        };
        Ok(Sent {
            vote: request.vote,
            bytes: request.entries.iter().map(length).sum(),
            first,
            follows_acknowledged: self.has_acknowledged(request.vote, first),
        })
    }

    /// Whether the member has acknowledged all entries before `first` under this vote.
    fn has_acknowledged(&self, vote: Vote, first: u64) -> bool {
        let acknowledged = self.network.acknowledged.lock().get(&self.id).copied();
        acknowledged.is_some_and(|(then, next)| then == vote && first <= next)
    }

    /// openraft must never hear that an acknowledged entry is gone, since its counts of majorities rest on those.
    async fn note_answer(
        &mut self,
        sent: Sent,
        response: Response,
    ) -> io::Result<AppendResult<Types>> {
        match response {
            Response::Appended(Ok(last)) => {
                let mut acknowledged = self.network.acknowledged.lock();
                let known = acknowledged.entry(self.id).or_insert((sent.vote, 0));
                let earlier = if known.0 == sent.vote { known.1 } else { 0 };
                *known = (sent.vote, earlier.max(last.next_index()));
                Ok(Ok(last))
            }
            Response::Appended(Err(StreamAppendError::Conflict(_)))
                if sent.follows_acknowledged =>
            {
                self.call(Request::EntriesLost).await?;
                Err(io::Error::other(
                    "it has lost entries that it had acknowledged",
                ))
            }
            Response::Appended(Err(StreamAppendError::Conflict(_)))
                if self.has_acknowledged(sent.vote, sent.first) =>
            {
                Err(io::Error::other(
                    "its answer is older than its last acknowledgement",
                ))
            }
            Response::Appended(Err(rejection)) => Ok(Err(rejection.into())),
            other => Err(other.into_error()),
        }
    }
}

/// Sends appends without waiting for the answers to earlier ones.
struct Pipeline<'a, S> {
    peer: &'a mut Peer,
    link: Option<Link>,
    /// None once it has ended.
    requests: Option<S>,
    unanswered: VecDeque<Sent>,
    /// When the next answer is overdue.
    deadline: Instant,
}

impl<S: Stream<Item = AppendEntriesRequest<Types>> + Unpin> Pipeline<'_, S> {
    async fn next_answer(&mut self) -> io::Result<Option<AppendResult<Types>>> {
        let patience = self.peer.network.settings.stall_timeout();
        while let Some(link) = &mut self.link {
            let bytes: usize = self.unanswered.iter().map(|sent| sent.bytes).sum();
            let has_room = self.unanswered.len() < PIPELINED_APPENDS && bytes < PIPELINED_BYTES;
            let requests = self.requests.as_mut().filter(|_| has_room);
            let may_send = requests.is_some();
            tokio::select! {
                biased;
                request = async { requests?.next().await }, if may_send => {
                    let Some(request) = request else {
                        self.requests = None;
                        continue;
                    };
                    if self.unanswered.is_empty() {
                        self.deadline = Instant::now() + patience;
                    }
                    self.unanswered.push_back(self.peer.note_sending(&request)?);
                    within(patience, link.send(&Request::Append(request))).await?;
                }
                response = tokio::time::timeout_at(self.deadline, link.receive()), if !self.unanswered.is_empty() => {
                    self.deadline = Instant::now() + patience;
                    let sent = self.unanswered.pop_front().expect("an answer was owed");
                    return self.peer.note_answer(sent, response??).await.map(Some);
                }
                else => break,
            }
        }
        Ok(None)
    }
}

impl<S> Drop for Pipeline<'_, S> {
    fn drop(&mut self) {
        if self.unanswered.is_empty() {
            self.peer.idle = self.link.take();
        }
    }
}

type Answers<'a> = BoxStream<'a, Result<AppendResult<Types>, RPCError<Types>>>;

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let sent = self.note_sending(&request).map_err(unreachable)?;
        let response = self.call(Request::Append(request)).await;
        let response = response.map_err(unreachable)?;
        self.note_answer(sent, response).await.map_err(unreachable)
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<Answers<'s>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        Box::pin(async move {
            let pipeline = Pipeline {
                link: Some(self.link().await.map_err(unreachable)?),
                peer: self,
                requests: Some(requests),
                unanswered: VecDeque::new(),
                deadline: Instant::now(),
            };
            let answers = futures_util::stream::unfold(Some(pipeline), |pipeline| async move {
                let mut pipeline = pipeline?;
                match pipeline.next_answer().await {
                    Ok(Some(Ok(last))) => Some((Ok(Ok(last)), Some(pipeline))),
                    Ok(Some(rejection)) => Some((Ok(rejection), None)),
                    Ok(None) => None,
                    Err(error) => {
                        pipeline.link = None;
                        Some((Err(unreachable(error)), None))
                    }
                }
            });
            Ok(answers.boxed())
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(Request::Vote(request)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(Request::PreVote(request)).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: alias::SnapshotOf<Types, SnapshotData>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let sending = async {
            let link = self.link().await?;
            snapshot::send(&self.network, link, vote, snapshot).await
        };
        tokio::select! {
            biased;
            closed = cancel => Err(StreamingError::Closed(closed)),
            sent = sending => sent.map_err(|error| StreamingError::Unreachable(Unreachable::new(&error))),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        match self
            .call(Request::TakeOver(request))
            .await
            .map_err(unreachable)?
        {
            Response::TookOver(response) => Ok(response),
            other => Err(unreachable(other.into_error())),
        }
    }

    fn backoff(&self) -> Option<Backoff> {
        let pause: Duration = self.network.settings.heartbeat() / 2;
        Some(Backoff::new(std::iter::repeat(pause)))
    }
}
