//! Messages that the broker pushes, against credit.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use keelmq_protocol::limits::MAX_CREDIT;
use keelmq_protocol::{Request, Response};

use crate::link::{Subscription, runtime_gone};
use crate::waiter::Answer;
use crate::{Delivery, Error, Queue, Received};

const PREFETCH_BYTES: u64 = 16 << 20;

/// A [`Stream`] of deliveries. Consumers of one queue take turns.
///
/// It goes on after a reconnect, and ends after its first error. Dropping it returns the messages that it had fetched and
/// not yet yielded, with their backout counts unchanged.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), keelmq_client::Error> {
/// use futures_util::{StreamExt, TryStreamExt};
/// # let broker = keelmq::ScratchBroker::with("DEFINE QLOCAL(ORDERS)");
/// # let orders = keelmq_client::connect(broker.address()).await?.queue("ORDERS").await?;
/// # for _ in 0..20 { orders.put("order").await?; }
///
/// orders.consume().await?.take(20).try_for_each_concurrent(8, async |order| order.ack().await).await?;
/// # assert!(orders.get().await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Consumer {
    queue: Queue,
    /// Credit bounds what this holds.
    subscription: Subscription,
    prefetch: u32,
    /// What the application has taken since credit was last given.
    taken: (u32, u64),
    seen_through: u64,
    failure: Option<Error>,
}

impl Consumer {
    pub(crate) async fn start(queue: Queue, prefetch: u32) -> Result<Self, Error> {
        let prefetch = prefetch.clamp(1, MAX_CREDIT);
        let subscription = subscribe(&queue, prefetch)?;
        let mut consumer =
            Self { queue, subscription, prefetch, taken: (0, 0), seen_through: 0, failure: None };
        match std::future::poll_fn(|context| consumer.poll_answer(context)).await? {
            (Response::Done {}, _) => Ok(consumer),
            (other, _) => Err(Error::unexpected(&other)),
        }
    }

    /// Waits for the next message. After an error, every call returns that error.
    pub async fn receive(&mut self) -> Result<Delivery, Error> {
        std::future::poll_fn(|context| self.poll_receive(context)).await
    }

    fn poll_receive(&mut self, context: &mut Context<'_>) -> Poll<Result<Delivery, Error>> {
        if let Some(failure) = &self.failure {
            return Poll::Ready(Err(failure.clone()));
        }
        let (messages, bytes) = self.taken;
        if messages >= self.prefetch.div_ceil(2) || bytes >= PREFETCH_BYTES / 2 {
            self.queue.link().tell(&Request::Credit { consumer: self.subscription.number, messages, bytes });
            self.taken = (0, 0);
        }
        let failure = loop {
            match ready!(self.poll_answer(context)) {
                Ok((Response::Delivery { delivery, stamp, descriptor }, body)) => {
                    self.taken = (self.taken.0 + 1, self.taken.1 + body.len() as u64);
                    self.seen_through = delivery;
                    return Poll::Ready(Ok(Delivery::new(
                        self.queue.client().clone(),
                        delivery,
                        Received { stamp, descriptor, body },
                    )));
                }
                Ok((Response::Done {}, _)) => {}
                Ok((other, _)) => break Error::unexpected(&other),
                Err(error) => break error,
            }
        };
        Poll::Ready(Err(self.failure.insert(failure).clone()))
    }

    fn poll_answer(&mut self, context: &mut Context<'_>) -> Poll<Answer> {
        loop {
            let answer = ready!(self.subscription.answers.poll_recv(context));
            // The broker has given what is left in the buffer to other consumers.
            if !self.subscription.is_cut_off(self.queue.link())? {
                return Poll::Ready(answer.unwrap_or_else(|| Err(Error::Disconnected(runtime_gone()))));
            }
            (self.subscription, self.taken) = (subscribe(&self.queue, self.prefetch)?, (0, 0));
        }
    }
}

fn subscribe(queue: &Queue, prefetch: u32) -> Result<Subscription, Error> {
    queue.link().subscribe(Request::Consume {
        handle: queue.handle.number,
        messages: prefetch,
        bytes: PREFETCH_BYTES,
    })
}

impl Stream for Consumer {
    type Item = Result<Delivery, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.failure.is_some() { Poll::Ready(None) } else { self.poll_receive(context).map(Some) }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.queue.link().cancel(self.subscription.number, self.seen_through);
    }
}
