//! The connection of one HTTP request to the engine. It makes one call at a time, and waits for the answer.
//!
//! Dropping it puts back any message that it holds, and counts no backout. So a caller that hangs up takes nothing.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use bytes::Bytes;
use keelmq_client::Received;
use keelmq_protocol::limits::MAX_BROWSE;
use keelmq_protocol::{
    Address, Continuity, Descriptor, Listed, MessageId, MessageStanding, OLDEST_FIRST, PutOptions,
    PutTarget, Quoted, Reason, Refusal, Selector, SessionId, check_topic,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

use super::failure::Failure;
use super::site::IDLE_TIMEOUT;
use crate::engine::{
    Bodies, Browse, DisconnectReason, Event, OpenTarget, Operation, Purpose, Put, Reply, Settlement,
};
use crate::objects::HTTP_CHANNEL;
use crate::selector::Expression;
use crate::server::connection::{Closed, Connection};
use crate::server::outbox::Item;
use crate::server::port::Admitted;
use crate::server::shared_engine::stopping_refusal;

/// A request opens at most one queue or topic.
pub const HANDLE: u32 = 1;
/// The engine syncs a long body part by part, and other messages may wait for one part.
const MAX_PART: usize = 256 << 10;
/// How long a connection that the broker has ended waits for the answer that is in flight.
const LAST_ANSWER_DEADLINE: Duration = Duration::from_secs(2);

/// A message that this connection holds until it settles it.
pub struct Delivery {
    pub number: u64,
    /// The queue's LEASE.
    pub lease: Option<Duration>,
    pub message: Received,
}

/// A copy of a message that stays on its queue.
pub struct Browsed {
    pub standing: MessageStanding,
    pub message: Received,
    /// The broker's own number for it.
    pub stored: u64,
    /// The cursor with which a browse goes on after it.
    pub place: u64,
    /// The length of its whole body.
    pub length: u32,
}

enum Answer {
    Reply(Reply),
    Message(Purpose, Received),
    Browsed(Browsed),
}

/// The broker has ended the connection.
struct Ended {
    why: Refusal,
    deadline: Instant,
}

/// A body that was joined from its chunks. It counts against the bound on answers until it has been sent.
struct LongBody {
    bytes: Vec<u8>,
    _room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for LongBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub struct Requester {
    caller: Admitted,
    connection: Connection,
    session: SessionId,
    last_number: u64,
    ended: Option<Ended>,
    room_for_answers: Arc<Semaphore>,
}

impl Requester {
    pub async fn connect(
        caller: Admitted,
        room_for_answers: Arc<Semaphore>,
    ) -> Result<Self, Refusal> {
        let (connection, connected) = caller
            .connect(Some(HTTP_CHANNEL), &Continuity::None, 0)
            .await?;
        Ok(Self {
            caller,
            connection,
            session: connected.ticket.session,
            last_number: 0,
            ended: None,
            room_for_answers,
        })
    }

    pub fn caller(&self) -> &Admitted {
        &self.caller
    }

    /// Refuses a path that names another queue manager.
    pub fn check_qmgr(&self, named: &str) -> Result<(), Refusal> {
        let qmgr = &**self.caller.engine().qmgr_name();
        if qmgr == named {
            return Ok(());
        }
        let text = format!("This is {qmgr}, not {}.", Quoted(named));
        Err(Refusal::new(Reason::Q_MGR_NAME_ERROR, text))
    }

    pub async fn open_queue(&mut self, name: &str) -> Result<(), Failure> {
        let address = Address::from(name);
        address.check()?;
        let target = OpenTarget::Queue {
            address,
            dynamic_name: None,
            producer: false,
            last_stored: 0,
        };
        self.open(target).await
    }

    pub async fn open_selection(&mut self, name: &str, selector: &str) -> Result<(), Failure> {
        let address = Address::from(name);
        address.check()?;
        let selector = Expression::parse(selector)?;
        self.open(OpenTarget::Selection { address, selector }).await
    }

    pub async fn open_topic(&mut self, topic: &str) -> Result<(), Failure> {
        check_topic(topic)?;
        let target = OpenTarget::Topic {
            topic: topic.to_owned(),
            last_stored: 0,
        };
        self.open(target).await
    }

    async fn open(&mut self, target: OpenTarget) -> Result<(), Failure> {
        self.call(Operation::Open {
            handle: HANDLE,
            target,
        })
        .await?;
        Ok(())
    }

    /// Returns once the message is durable. For a duplicate the id is the original's.
    pub async fn put(
        &mut self,
        options: PutOptions,
        descriptor: Descriptor,
        body: Bytes,
    ) -> Result<MessageId, Failure> {
        descriptor.check()?;
        let put = Put {
            import: None,
            target: PutTarget::Handle {
                handle: HANDLE,
                after: None,
            },
            unit: None,
            options,
            descriptor: Box::new(descriptor),
        };
        let number = self.next_number();
        self.submit_put(number, put, body).await?;
        match self.reply(number).await? {
            Reply::Duplicate(original) => Ok(original),
            _ => Ok(MessageId::new(self.session, number)),
        }
    }

    async fn submit_put(&mut self, number: u64, put: Put, mut body: Bytes) -> Result<(), Failure> {
        let piece_length = self.caller.engine().piece_length();
        if body.len() <= piece_length {
            self.submit(number, Operation::Put { put, body }).await?;
            return Ok(());
        }
        let length = body.len() as u32;
        let mut wants_more = self
            .submit(number, Operation::BeginPut { put, length })
            .await?;
        while wants_more && !body.is_empty() {
            let part = body.split_to(body.len().min(piece_length).min(MAX_PART));
            wants_more = self.submit(0, Operation::PutPart(part)).await?;
        }
        Ok(())
    }

    /// `None` means that no message came within `wait`.
    pub async fn get(
        &mut self,
        selector: Selector,
        wait: Duration,
    ) -> Result<Option<Delivery>, Failure> {
        let number = self.next_number();
        let get = Operation::Get {
            handle: HANDLE,
            selector,
            wait: Some(wait),
        };
        self.submit(number, get).await?;
        match self.answer(number).await? {
            Answer::Message(
                Purpose::Delivery {
                    delivery, lease, ..
                },
                message,
            ) => Ok(Some(Delivery {
                number: delivery,
                lease,
                message,
            })),
            Answer::Reply(Reply::Refused(refusal))
                if refusal.reason == Reason::NO_MSG_AVAILABLE =>
            {
                Ok(None)
            }
            Answer::Reply(Reply::Refused(refusal)) => Err(refusal.into()),
            _ => Err(Failure::unexpected_answer()),
        }
    }

    pub async fn settle(&mut self, delivery: u64, settlement: Settlement) -> Result<(), Failure> {
        self.call(Operation::Settle {
            delivery,
            settlement,
        })
        .await?;
        Ok(())
    }

    /// Shows `visit` the first `limit` messages that match, in their order of delivery.
    pub async fn browse(
        &mut self,
        selector: Selector,
        bodies: Bodies,
        limit: usize,
        mut visit: impl FnMut(Browsed),
    ) -> Result<(), Failure> {
        let mut left = limit;
        let mut cursor = Some(0);
        // Each page is larger than the last, because a selector may match nothing on a small one.
        let mut count = limit.min(MAX_BROWSE as usize) as u32;
        while left > 0
            && let Some(after) = cursor
        {
            let page = Browse {
                handle: HANDLE,
                selector: selector.clone(),
                after,
                count,
                bodies,
            };
            count = MAX_BROWSE.min(2 * count);
            let visit_wanted = |browsed| {
                if left > 0 {
                    left -= 1;
                    visit(browsed);
                }
            };
            cursor = self.browse_page(page, visit_wanted).await?;
        }
        Ok(())
    }

    /// Returns the cursor of the next page, if there is one.
    pub async fn browse_page(
        &mut self,
        page: Browse,
        mut visit: impl FnMut(Browsed),
    ) -> Result<Option<u64>, Failure> {
        let number = self.next_number();
        self.submit(number, Operation::Browse(page)).await?;
        loop {
            match self.answer(number).await? {
                Answer::Browsed(browsed) => visit(browsed),
                Answer::Reply(Reply::BrowseEnd { next }) => return Ok(next),
                Answer::Reply(Reply::Refused(refusal)) => return Err(refusal.into()),
                _ => return Err(Failure::unexpected_answer()),
            }
        }
    }

    /// Shows `visit` the open queue's messages, oldest first and without reading any, until it returns false.
    /// Returns whether it saw all.
    pub async fn list(&mut self, mut visit: impl FnMut(Listed) -> bool) -> Result<bool, Failure> {
        let mut cursor = Some(OLDEST_FIRST);
        while let Some(after) = cursor {
            let list = Operation::List {
                handle: HANDLE,
                message_id: None,
                after,
            };
            let Reply::Listed { messages, next } = self.call(list).await? else {
                return Err(Failure::unexpected_answer());
            };
            if !messages.into_iter().all(&mut visit) {
                return Ok(false);
            }
            cursor = next;
        }
        Ok(true)
    }

    /// Submits an operation that has one reply. A refusal is returned as the error.
    pub async fn call(&mut self, operation: Operation) -> Result<Reply, Failure> {
        let number = self.next_number();
        self.submit(number, operation).await?;
        self.reply(number).await
    }

    /// Runs work that is no operation, such as MQSC, and returns its result once all that it may reveal is durable.
    ///
    /// The work goes on to its end even if the caller hangs up.
    pub async fn run_durably<T: Send + 'static>(
        &mut self,
        work: impl Future<Output = Result<T, Refusal>> + Send + 'static,
    ) -> Result<T, Failure> {
        self.wait_until_resumed().await?;
        let number = self.next_number();
        self.connection.begin_call(number)?;
        let (sender, result) = oneshot::channel();
        self.connection.answer_later(number, async move {
            _ = sender.send(work.await?);
            Ok(Reply::Done)
        });
        self.reply(number).await?;
        result.await.map_err(|_| Failure::unexpected_answer())
    }

    /// Returns once the broker has ended the connection. It is safe to cancel.
    pub async fn closed(&mut self) {
        loop {
            self.collect_events();
            if self.ended.is_some() || self.wait().await.is_err() {
                return;
            }
        }
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Returns whether the engine wants the rest of a long body.
    async fn submit(&mut self, number: u64, operation: Operation) -> Result<bool, Failure> {
        let mut batch = VecDeque::from([(number, operation)]);
        loop {
            self.wait_until_resumed().await?;
            let wants_more = self
                .connection
                .submit(&mut batch)
                .map_err(Failure::disconnected)?;
            if batch.is_empty() {
                return Ok(wants_more);
            }
        }
    }

    async fn wait_until_resumed(&mut self) -> Result<(), Failure> {
        self.connection.yield_if_busy().await;
        loop {
            self.collect_events();
            if let Some(ended) = &self.ended {
                return Err(Failure::disconnected(ended.why.clone()));
            }
            if !self.connection.is_paused() {
                return Ok(());
            }
            self.wait().await?;
        }
    }

    async fn reply(&mut self, number: u64) -> Result<Reply, Failure> {
        match self.answer(number).await? {
            Answer::Reply(Reply::Refused(refusal)) => Err(refusal.into()),
            Answer::Reply(reply) => Ok(reply),
            Answer::Message(..) | Answer::Browsed(_) => Err(Failure::unexpected_answer()),
        }
    }

    /// The next reply or whole message for this call.
    async fn answer(&mut self, call: u64) -> Result<Answer, Failure> {
        loop {
            match self.next_item().await? {
                Item::Event(Event::Reply { number, reply }) if number == call => {
                    return Ok(Answer::Reply(reply));
                }
                Item::Message {
                    message,
                    envelope,
                    body,
                } => {
                    let body = self.complete_body(body, message.length as usize).await?;
                    let (stamp, descriptor) =
                        message.describe(*envelope, self.caller.engine().qmgr_name());
                    let received = Received::from_parts(stamp, descriptor, body);
                    return Ok(match message.purpose {
                        Purpose::Browse {
                            standing,
                            place,
                            length,
                            ..
                        } => Answer::Browsed(Browsed {
                            standing,
                            message: received,
                            stored: message.stored.0,
                            place,
                            length,
                        }),
                        purpose => Answer::Message(purpose, received),
                    });
                }
                // The reply to the connect is the only other event that comes.
                Item::Event(_) | Item::Part(_) => {}
            }
        }
    }

    async fn complete_body(&mut self, start: Bytes, length: usize) -> Result<Bytes, Failure> {
        // A browse without bodies has a length of 0, although its record holds the body.
        if length <= start.len() {
            return Ok(start.slice(..length));
        }
        let waiting = Arc::clone(&self.room_for_answers).acquire_many_owned(length as u32);
        let Ok(Ok(room)) = tokio::time::timeout(IDLE_TIMEOUT, waiting).await else {
            let text = "Too many long messages are being sent at once. Try again.";
            return Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, text));
        };
        let mut body = Vec::with_capacity(length);
        body.extend_from_slice(&start);
        while body.len() < length {
            let Item::Part(part) = self.next_item().await? else {
                return Err(Failure::unexpected_answer());
            };
            body.extend_from_slice(&part);
        }
        Ok(Bytes::from_owner(LongBody {
            bytes: body,
            _room: room,
        }))
    }

    async fn next_item(&mut self) -> Result<Item, Failure> {
        loop {
            self.collect_events();
            match self.connection.next_item() {
                Ok(Some(item)) => return Ok(item),
                Ok(None) => self.wait().await?,
                Err(unreadable) => {
                    self.connection.report_unreadable(&unreadable);
                    if unreadable.has_begun || !unreadable.error.is_damage() {
                        return Err(Failure::disconnected(unreadable.refusal()));
                    }
                }
            }
        }
    }

    /// Also disconnects, if the broker stops or the engine has closed the connection.
    fn collect_events(&mut self) {
        self.connection.collect_events();
        if self.ended.is_some() {
            return;
        }
        let why = match self.connection.closed() {
            Some(Closed(why)) => why.clone().unwrap_or_else(stopping_refusal),
            None if self.caller.engine().stopping().is_cancelled() => stopping_refusal(),
            None => return,
        };
        self.connection.disconnect(DisconnectReason::BrokerStops);
        self.ended = Some(Ended {
            why,
            deadline: Instant::now() + LAST_ANSWER_DEADLINE,
        });
    }

    /// Waits for events. After a disconnect it fails once no more can come.
    async fn wait(&mut self) -> Result<(), Failure> {
        let Some(Ended { why, deadline }) = &self.ended else {
            let stopping = self.caller.engine().stopping();
            stopping
                .run_until_cancelled(self.connection.changed())
                .await;
            return Ok(());
        };
        if !self.connection.is_paused() {
            // Every reply has arrived, so a call that has none had no effect.
            return Err(Failure::disconnected(why.clone()));
        }
        let changed = tokio::time::timeout_at(*deadline, self.connection.changed()).await;
        changed.map_err(|_| Failure::outcome_unknown(why))
    }
}
