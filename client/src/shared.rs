//! The state that callers share with the driver task.
//!
//! Invariant: a request gets its number and becomes bytes under one lock, with no await between. So
//! numbers rise on the wire, and a dropped future never leaves half a frame.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use foldhash::HashMap;
use keelmq_protocol::{CorrelId, Outbound, Reason, Refusal, Request, Response, Ticket, VERSION_2};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::feeds::Feeds;
use crate::waiter::{CallResult, Idempotence, Waiter};
use crate::{Error, Received};

/// A put waits while this many bytes of puts have no answer. A longer message goes alone.
pub(crate) const MAX_IN_FLIGHT: usize = 32 << 20;
/// How many requests pass between two `Settled` frames. The broker keeps a bit for each until then.
const SETTLED_EVERY: u64 = 256;

/// The request that opens a handle again after a reconnect.
pub(crate) struct OpenHandle {
    pub request: Request,
    /// Set once the handle is closed. An unanswered put up to this number may still need it
    /// reopened.
    pub closed_after: Option<u64>,
}

pub(crate) struct State {
    pub ticket: Ticket,
    /// The protocol version of the latest connection.
    pub version: u16,
    pub is_connected: bool,
    /// Counts the connections that were lost.
    pub epoch: u64,
    pub last_number: u64,
    /// An earlier connection may have carried requests up to this number.
    pub sent_through: u64,
    pub last_delivery: u64,
    /// The deliveries up to this one came through connections that are gone.
    pub lost_through: u64,
    pub outbound: Outbound,
    pub waiters: HashMap<u64, Waiter>,
    pub feeds: Feeds,
    /// The numbers of the requests whose outcome the session must remember, in order. Answered ones
    /// are removed only from the front.
    unsettled: VecDeque<u64>,
    /// The number in the last `Settled` frame.
    pub settled_below: u64,
    pub handles: BTreeMap<u32, OpenHandle>,
    /// Callers of `request`, by the id of what they sent.
    pub requesters: HashMap<CorrelId, oneshot::Sender<Received>>,
    /// Why the broker ended the reply queue's consumer.
    pub replies_ended: Option<Refusal>,
    /// Why no more requests are taken.
    pub ended: Option<Refusal>,
}

impl State {
    /// Without a connection, the request waits for the next one.
    pub fn send(&mut self, waiter: Waiter) -> Result<u64, Error> {
        if let Some(why) = &self.ended {
            return Err(Error::Disconnected(why.clone()));
        }
        self.last_number += 1;
        let number = self.last_number;
        if self.is_connected {
            let (request, body) = waiter.request();
            self.outbound.push(number, request, body);
        }
        self.waiters.insert(number, waiter);
        Ok(number)
    }

    /// Sends a request that needs no answer, and that a lost connection makes pointless.
    pub fn notify(&mut self, request: &Request) {
        if self.is_connected && self.ended.is_none() {
            self.outbound.push(0, request, Bytes::new());
        }
    }

    pub fn request(
        &mut self,
        request: Request,
        body: Bytes,
        room: Option<OwnedSemaphorePermit>,
    ) -> Result<Pending, Error> {
        if self.version < VERSION_2 && request.needs_version_2() {
            let text = "The broker runs an older release, which has no selectors, typed properties, subjects, senders' ids, imports or moves. Upgrade the broker.";
            return Err(Refusal::new(Reason::FUNCTION_NOT_SUPPORTED, text).into());
        }
        let idempotence = Idempotence::of(&request);
        if idempotence == Idempotence::Once {
            self.notify_settled(SETTLED_EVERY);
        }
        let (answer, receiver) = oneshot::channel();
        let number = self.send(Waiter::Single {
            answer,
            request,
            body,
            _room: room,
        })?;
        if idempotence == Idempotence::Once {
            self.unsettled.push_back(number);
        }
        Ok(Pending {
            number,
            idempotence,
            receiver,
        })
    }

    fn lowest_unsettled(&mut self) -> u64 {
        while self
            .unsettled
            .pop_front_if(|number| !self.waiters.contains_key(number))
            .is_some()
        {}
        self.unsettled
            .front()
            .copied()
            .unwrap_or(self.last_number + 1)
    }

    /// Sends `Settled`, so that the session can forget answered requests, if that frees `at_least`
    /// numbers.
    pub fn notify_settled(&mut self, at_least: u64) {
        let below = self.lowest_unsettled();
        if below >= self.settled_below + at_least {
            self.settled_below = below;
            self.notify(&Request::Settled { below });
        }
    }

    /// Closes a handle. `opening` is the number of the request that opens it, which may be
    /// unanswered.
    pub fn close_handle(&mut self, handle: u32, opening: u64) {
        self.notify(&Request::Close { handle });
        self.waiters.remove(&opening);
        self.handles
            .entry(handle)
            .and_modify(|open| open.closed_after = Some(self.last_number));
        let needed_from = self.lowest_unsettled();
        self.handles
            .retain(|_, open| open.closed_after.is_none_or(|last| last >= needed_from));
    }
}

pub(crate) struct Shared {
    pub state: Mutex<State>,
    pub has_output: Notify,
    /// One permit for each byte of unanswered puts that the connection may have.
    pub room: Arc<Semaphore>,
    pub qmgr: String,
}

/// A request that has many answers. They end with the connection that was current at its start.
#[derive(Debug)]
pub(crate) struct ResponseStream {
    pub answers: mpsc::UnboundedReceiver<CallResult>,
    epoch: u64,
}

impl ResponseStream {
    /// Whether its connection was lost and the client is reconnecting. The error means that the
    /// client has ended.
    pub fn was_disconnected(&self, shared: &Shared) -> Result<bool, Error> {
        if !self.answers.is_closed() {
            return Ok(false);
        }
        let state = shared.state.lock();
        match &state.ended {
            Some(why) => Err(Error::Disconnected(why.clone())),
            None => Ok(state.epoch != self.epoch),
        }
    }
}

impl Shared {
    pub fn new(qmgr: String, ticket: Ticket, version: u16) -> Self {
        let state = State {
            ticket,
            version,
            is_connected: true,
            epoch: 0,
            last_number: 0,
            sent_through: 0,
            last_delivery: 0,
            lost_through: 0,
            outbound: Outbound::default(),
            waiters: HashMap::default(),
            feeds: Feeds::default(),
            unsettled: VecDeque::new(),
            settled_below: 1,
            handles: BTreeMap::new(),
            requesters: HashMap::default(),
            replies_ended: None,
            ended: None,
        };
        Self {
            state: Mutex::new(state),
            has_output: Notify::new(),
            room: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
            qmgr,
        }
    }

    pub fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let result = work(&mut self.state.lock());
        self.has_output.notify_one();
        result
    }

    pub fn request(&self, request: Request) -> Result<Pending, Error> {
        self.with_state(|state| state.request(request, Bytes::new(), None))
    }

    pub fn notify(&self, request: &Request) {
        self.with_state(|state| state.notify(request));
    }

    /// Sends a request that has many responses, now or as soon as there is a connection.
    pub fn subscribe(&self, request: Request) -> Result<ResponseStream, Error> {
        let (sender, answers) = mpsc::unbounded_channel();
        self.with_state(|state| {
            state.send(Waiter::Stream(sender, request))?;
            Ok(ResponseStream {
                answers,
                epoch: state.epoch,
            })
        })
    }

    /// Ends a get. The broker takes back what it delivered.
    pub fn cancel(&self, request: u64) {
        self.with_state(|state| {
            state.waiters.remove(&request);
            state.notify(&Request::Cancel {
                request,
                seen_through: 0,
            });
        });
    }
}

/// The error for calls whose driver task was dropped, which happens when its runtime shuts down.
pub(crate) fn runtime_shut_down() -> Refusal {
    Refusal::new(
        Reason::CONNECTION_BROKEN,
        "The runtime that made this connection has shut down.",
    )
}

/// The one answer to a request that is on its way.
#[derive(Debug)]
pub(crate) struct Pending {
    pub number: u64,
    idempotence: Idempotence,
    receiver: oneshot::Receiver<CallResult>,
}

impl Pending {
    pub fn poll_done(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Pin::new(self).poll(context).map(|answer| match answer? {
            (Response::Done {}, _) => Ok(()),
            (other, _) => Err(Error::unexpected(&other)),
        })
    }

    pub async fn done(&mut self) -> Result<(), Error> {
        std::future::poll_fn(|context| self.poll_done(context)).await
    }
}

impl Future for Pending {
    type Output = CallResult;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<CallResult> {
        let answer = ready!(Pin::new(&mut self.receiver).poll(context));
        Poll::Ready(
            answer.unwrap_or_else(|_| Err(self.idempotence.error(true, runtime_shut_down()))),
        )
    }
}
