//! A message that this client holds, and the ways to settle it.

use std::pin::Pin;
use std::task::{Context, Poll};

use keelmq_protocol::{MessageId, Request};

use crate::link::Pending;
use crate::{Client, Error, Message, Received};

/// A message that no other client gets until this one settles it. It dereferences to [`Received`].
///
/// Dropping it is a backout: the message returns to its old place, and its backout count rises.
#[derive(Debug)]
#[must_use = "a delivery that is dropped returns to its queue"]
pub struct Delivery {
    pub(crate) client: Client,
    /// None once it is settled.
    number: Option<u64>,
    message: Received,
}

impl Delivery {
    pub(crate) fn new(client: Client, number: u64, message: Received) -> Self {
        Self { client, number: Some(number), message }
    }

    pub(crate) fn settle(mut self, request: impl FnOnce(u64) -> Request) -> Confirmation {
        let number = self.number.take().expect("settling consumes the delivery");
        Confirmation(self.client.link().ask(request(number)))
    }

    /// Takes the body out, so that it can be freed while the message is still held.
    pub fn take_body(&mut self) -> bytes::Bytes {
        std::mem::take(&mut self.message.body)
    }

    /// Removes the message from its queue. It cannot come back once this returns.
    pub async fn ack(self) -> Result<(), Error> {
        self.ack_pipelined().await
    }

    /// Sends the acknowledgement at once. A crash can bring the message back until the result is ready.
    pub fn ack_pipelined(self) -> Confirmation {
        self.settle(|delivery| Request::Ack { delivery, unit: None })
    }

    /// Returns the message to its old place, and adds 1 to its backout count.
    pub async fn backout(self) -> Result<(), Error> {
        self.settle(|delivery| Request::Return { delivery, counted: true }).await
    }

    /// Returns a message that was not worked on. Its backout count stays.
    pub async fn release(self) -> Result<(), Error> {
        self.settle(|delivery| Request::Return { delivery, counted: false }).await
    }

    /// Puts an answer on the message's reply-to queue. It does not acknowledge the message.
    ///
    /// To do both or neither, use [`crate::UnitOfWork::reply`].
    pub async fn reply(&self, answer: impl Into<Message>) -> Result<MessageId, Error> {
        let (address, answer) = self.message.address_reply(answer.into())?;
        self.client.put(address, answer).await
    }
}

impl std::ops::Deref for Delivery {
    type Target = Received;

    fn deref(&self) -> &Received {
        &self.message
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if let Some(delivery) = self.number {
            self.client.link().tell(&Request::Return { delivery, counted: true });
        }
    }
}

/// The broker's answer to an acknowledgement that is already sent. It may be dropped unawaited.
#[derive(Debug)]
pub struct Confirmation(pub(crate) Result<Pending, Error>);

impl Future for Confirmation {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match &mut self.0 {
            Ok(pending) => pending.poll_done(context),
            Err(error) => Poll::Ready(Err(error.clone())),
        }
    }
}
