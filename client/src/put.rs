//! Sending one put: flow control before it, and the receipt after it.

use crate::shared::{MAX_IN_FLIGHT, Pending, Shared, State};
use crate::{Error, Message};
use keelmq_protocol::{MessageId, PutTarget, Reason, Refusal, Request, Response};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use tokio::sync::OwnedSemaphorePermit;

/// What a put costs besides its body and descriptor.
const PUT_OVERHEAD: usize = 512;

/// A message that passed its checks, and has room on the connection.
pub(crate) struct PreparedPut(Message, OwnedSemaphorePermit);

impl PreparedPut {
    pub fn send(
        self,
        state: &mut State,
        target: PutTarget,
        unit: Option<u64>,
    ) -> Result<Receipt, Error> {
        let Self(
            Message {
                body,
                options,
                descriptor,
                import,
            },
            room,
        ) = self;
        if let PutTarget::Address(address) = &target {
            address.check()?;
        }
        let kept_id = import
            .as_ref()
            .and_then(|import| Some(import.stamp.as_ref()?.id));
        let request = match (import, unit) {
            (None, _) => Request::Put {
                target,
                unit,
                options,
                descriptor,
            },
            (Some(import), None) => Request::Import {
                target,
                options,
                import,
                descriptor,
            },
            (Some(_), Some(_)) => {
                let text = "An imported message cannot be put in a unit of work.";
                return Err(Refusal::new(Reason::OPTION_NOT_VALID_FOR_TYPE, text).into());
            }
        };
        let pending = state.request(request, body, Some(room))?;
        let id = kept_id.unwrap_or_else(|| MessageId::new(state.ticket.session, pending.number));
        Ok(Receipt { id, pending })
    }
}

impl Shared {
    /// Checks a message, and waits until the connection has room for it.
    pub async fn prepare_put(&self, message: Message) -> Result<PreparedPut, Error> {
        message.check()?;
        let cost =
            (message.body.len() + message.descriptor.size() + PUT_OVERHEAD).min(MAX_IN_FLIGHT);
        let room = Arc::clone(&self.room)
            .acquire_many_owned(cost as u32)
            .await
            .expect("the semaphore is never closed");
        Ok(PreparedPut(message, room))
    }
}

/// A put that is on its way. Awaiting it gives the message's id, once it is stored.
///
/// For a duplicate it gives the id of the first message, which then differs from [`Receipt::id`].
#[derive(Debug)]
#[must_use = "the put may still be refused: await the receipt"]
pub struct Receipt {
    id: MessageId,
    pending: Pending,
}

impl Receipt {
    pub(crate) fn request_number(&self) -> u64 {
        self.pending.number
    }

    /// The id that the message has if it is stored. After [`Error::OutcomeUnknown`], browse for it.
    pub fn id(&self) -> MessageId {
        self.id
    }
}

impl Future for Receipt {
    type Output = Result<MessageId, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.pending)
            .poll(context)
            .map(|answer| match answer? {
                (Response::Done {}, _) => Ok(self.id),
                (Response::Duplicate { original }, _) => Ok(original),
                (other, _) => Err(Error::unexpected(&other)),
            })
    }
}
