//! A stream of deliveries from one queue. `feed.rs` has its buffer, and `window.rs` that buffer's size.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Buf;
use futures_core::Stream;
use keelmq_protocol::limits::MAX_CREDIT;
use tokio::time::Instant;

use crate::feed::Feed;
use crate::{Delivery, Error, Queue};

const DEFAULT_PREFETCH: u32 = 1024;

/// A [`Stream`] of deliveries. Consumers of one queue take turns.
///
/// It starts with one message, and then fetches ahead as many as you will reach in about 100 ms. What you do not
/// reach in time goes back to the queue, and it never yields a message that has expired.
///
/// It goes on after a reconnect, and ends after its first error. Dropping it returns the messages that it
/// had fetched and not yet yielded, with their backout counts unchanged.
///
/// A stream cannot see that a wait was given up, so use [`Consumer::receive`] in a `select!` or under a timeout.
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
    /// The id of its feed.
    id: u64,
    /// When it yielded its last message, unless the application has asked for the next.
    busy_since: Option<Instant>,
    failure: Option<Error>,
}

impl Consumer {
    async fn start(queue: Queue, prefetch: u32) -> Result<Self, Error> {
        let id = queue.client().next_number();
        let feed = Feed::new(queue.handle.number, prefetch.clamp(1, MAX_CREDIT) - 1);
        queue.shared().with_state(|state| state.add_feed(id, feed));
        let consumer = Self {
            queue,
            id,
            busy_since: None,
            failure: None,
        };
        std::future::poll_fn(|context| {
            let mut state = consumer.queue.shared().state.lock();
            state.check_not_ended()?;
            state.with_feed(id, |feed| feed.poll_started(context.waker()))
        })
        .await?;
        Ok(consumer)
    }

    /// Waits for the next message. After an error, every call returns that error.
    pub async fn receive(&mut self) -> Result<Delivery, Error> {
        let mut wait = Wait {
            consumer: self,
            is_over: false,
        };
        let next = std::future::poll_fn(|context| wait.consumer.poll_receive(context)).await;
        wait.is_over = true;
        next
    }

    /// The time between one message and the request for the next counts as the handler's time.
    fn poll_receive(&mut self, context: &mut Context<'_>) -> Poll<Result<Delivery, Error>> {
        let now = Instant::now();
        let took = self.busy_since.take().map(|since| now - since);
        let next = ready!(self.poll_at(context, now, 1, took));
        self.busy_since = Some(now);
        Poll::Ready(next)
    }

    /// For a pool, which has `handlers` waiting, and times them itself.
    pub(crate) fn poll_for(
        &mut self,
        context: &mut Context<'_>,
        handlers: u32,
    ) -> Poll<Result<Delivery, Error>> {
        self.poll_at(context, Instant::now(), handlers, None)
    }

    fn poll_at(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        handlers: u32,
        took: Option<Duration>,
    ) -> Poll<Result<Delivery, Error>> {
        if let Some(failure) = &self.failure {
            return Poll::Ready(Err(failure.clone()));
        }
        let shared = self.queue.shared();
        let mut state = shared.state.lock();
        if let Some(took) = took {
            state.with_feed(self.id, |feed| feed.note_handled(took));
        }
        let next = state.poll_feed(self.id, context.waker(), handlers, now);
        let has_output = state.feeds.has_news() || state.outbound.has_remaining();
        drop(state);
        if has_output {
            shared.has_output.notify_one();
        }
        let next = ready!(next).inspect_err(|error| self.failure = Some(error.clone()))?;
        Poll::Ready(Ok(Delivery::new(
            self.queue.client(),
            next.delivery,
            next.lease,
            next.message,
        )))
    }

    fn change_feed(&self, change: impl FnOnce(&mut Feed)) {
        self.queue
            .shared()
            .with_state(|state| state.with_feed(self.id, change));
    }

    /// `took` is a handler's time, divided by the size of its pool.
    pub(crate) fn note_handled(&self, took: Duration) {
        self.change_feed(|feed| feed.note_handled(took));
    }

    /// Returns what it has fetched and fetches no more, but keeps its place among the queue's consumers.
    pub(crate) fn pause(&self) {
        self.change_feed(|feed| feed.stop_waiting(false));
    }
}

/// Tells the broker of a wait that is given up.
struct Wait<'a> {
    consumer: &'a mut Consumer,
    is_over: bool,
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if !self.is_over {
            self.consumer.change_feed(|feed| feed.stop_waiting(true));
        }
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.failure.is_some() {
            Poll::Ready(None)
        } else {
            self.poll_receive(context).map(Some)
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.queue
            .shared()
            .with_state(|state| state.remove_feed(self.id));
    }
}

impl Queue {
    /// Starts a consumer. It fetches ahead as far as its handler's speed calls for, up to 1,024 messages and 16 MiB.
    pub async fn consume(&self) -> Result<Consumer, Error> {
        self.consume_with_prefetch(DEFAULT_PREFETCH).await
    }

    /// As [`Self::consume`], with another limit on the messages that it holds ready, from 1 to 65,536.
    ///
    /// With 1, a message is fetched only when it is asked for.
    pub async fn consume_with_prefetch(&self, prefetch: u32) -> Result<Consumer, Error> {
        Consumer::start(self.clone(), prefetch).await
    }
}
