//! What callers share with the driver task.
//!
//! Invariant: a request gets its number and becomes bytes under one lock, with no await between. So
//! numbers rise on the wire, and a dropped future never leaves half a frame.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use foldhash::HashMap;
use keelmq_protocol::{MessageId, Outbound, PutTarget, Reason, Refusal, Request, Response, SessionId};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::{Error, Message, Received};

/// A put waits while this many bytes of puts have no answer. A longer message goes alone.
const MAX_IN_FLIGHT: usize = 32 << 20;
/// What a put costs besides its body and descriptor.
const PUT_OVERHEAD: usize = 256;

pub(crate) type Answer = Result<(Response, Bytes), Error>;

pub(crate) enum Waiter {
    Once {
        answer: oneshot::Sender<Answer>,
        /// Whether the request changes something that outlives the connection.
        lasting: bool,
        _room: Option<OwnedSemaphorePermit>,
    },
    /// A consumer or a browse.
    Many(mpsc::UnboundedSender<Answer>),
    /// The consumer of the client's reply queue, which the driver serves itself.
    Replies,
}

#[derive(Default)]
pub(crate) struct State {
    last_number: u64,
    pub outbound: Outbound,
    pub waiters: HashMap<u64, Waiter>,
    /// Callers of `request`, by the id of what they sent.
    pub requesters: HashMap<MessageId, oneshot::Sender<Received>>,
    /// Why the broker ended the reply queue's consumer.
    pub replies_ended: Option<Refusal>,
    /// Why no more requests are taken.
    pub ended: Option<Refusal>,
}

impl State {
    pub fn send(&mut self, request: &Request, body: Bytes, waiter: Waiter) -> Result<u64, Error> {
        if let Some(why) = &self.ended {
            return Err(Error::Disconnected(why.clone()));
        }
        self.last_number += 1;
        self.outbound.push(self.last_number, request, body);
        self.waiters.insert(self.last_number, waiter);
        Ok(self.last_number)
    }

    /// Sends a request that needs no answer. Without a connection there is nothing left to say.
    pub fn tell(&mut self, request: &Request) {
        if self.ended.is_none() {
            self.outbound.push(0, request, Bytes::new());
        }
    }

    pub fn ask(
        &mut self,
        request: &Request,
        body: Bytes,
        room: Option<OwnedSemaphorePermit>,
    ) -> Result<Pending, Error> {
        let lasting = matches!(
            request,
            Request::Put { unit: None, .. }
                | Request::Ack { unit: None, .. }
                | Request::Commit { .. }
                | Request::Command { .. }
                | Request::Redrive { dry_run: false, .. }
        );
        let (answer, receiver) = oneshot::channel();
        let number = self.send(request, body, Waiter::Once { answer, lasting, _room: room })?;
        Ok(Pending { number, lasting, receiver })
    }
}

pub(crate) struct Link {
    pub state: Mutex<State>,
    pub has_output: Notify,
    room: Arc<Semaphore>,
    pub session: SessionId,
}

/// A message that passed its checks, and has room on the connection.
pub(crate) struct Admitted(Message, OwnedSemaphorePermit);

impl Admitted {
    pub fn send(self, state: &mut State, target: PutTarget, unit: Option<u64>) -> Result<Pending, Error> {
        let Self(Message { body, options, descriptor }, room) = self;
        if let PutTarget::Address(address) = &target {
            address.check()?;
        }
        state.ask(&Request::Put { target, unit, options, descriptor }, body, Some(room))
    }
}

impl Link {
    pub fn new(session: SessionId) -> Self {
        Self {
            state: Mutex::default(),
            has_output: Notify::new(),
            room: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
            session,
        }
    }

    pub fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let result = work(&mut self.state.lock());
        self.has_output.notify_one();
        result
    }

    pub fn ask(&self, request: &Request) -> Result<Pending, Error> {
        self.with_state(|state| state.ask(request, Bytes::new(), None))
    }

    pub fn tell(&self, request: &Request) {
        self.with_state(|state| state.tell(request));
    }

    /// Starts a request that has many answers.
    pub fn subscribe(&self, request: &Request) -> Result<(u64, mpsc::UnboundedReceiver<Answer>), Error> {
        let (sender, receiver) = mpsc::unbounded_channel();
        Ok((self.with_state(|state| state.send(request, Bytes::new(), Waiter::Many(sender)))?, receiver))
    }

    /// Ends a get or a consumer. The broker takes back what it delivered after `seen_through`.
    pub fn cancel(&self, request: u64, seen_through: u64) {
        self.with_state(|state| {
            state.waiters.remove(&request);
            state.tell(&Request::Cancel { request, seen_through });
        });
    }

    pub async fn admit(&self, message: Message) -> Result<Admitted, Error> {
        message.check()?;
        let cost = (message.body.len() + message.descriptor.size() + PUT_OVERHEAD).min(MAX_IN_FLIGHT);
        let room = Arc::clone(&self.room)
            .acquire_many_owned(cost as u32)
            .await
            .expect("the semaphore is never closed");
        Ok(Admitted(message, room))
    }
}

/// Why a connection ended whose driver said nothing.
pub(crate) fn runtime_gone() -> Refusal {
    Refusal::new(Reason::CONNECTION_BROKEN, "The runtime that made this connection has shut down.")
}

/// The one answer to a request that is on its way.
#[derive(Debug)]
pub(crate) struct Pending {
    pub number: u64,
    lasting: bool,
    receiver: oneshot::Receiver<Answer>,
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
    type Output = Answer;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Answer> {
        let answer = ready!(Pin::new(&mut self.receiver).poll(context));
        let lost = if self.lasting { Error::OutcomeUnknown } else { Error::Disconnected };
        Poll::Ready(answer.unwrap_or_else(|_| Err(lost(runtime_gone()))))
    }
}
