//! The same client for programs without async. Do not call it from inside a tokio runtime.
//!
//! A thread of its own keeps the connection alive while the program works on a message.
//!
//! ```
//! # fn main() -> Result<(), keelmq_client::Error> {
//! # let broker = keelmq::ScratchBroker::with("DEFINE QLOCAL(ORDERS)");
//! # let address = broker.address();
//! let client = keelmq_client::blocking::connect(address)?;
//! let orders = client.queue("ORDERS")?;
//! orders.put("hello")?;
//! let message = orders.consume()?.receive()?;
//! assert_eq!(message.body(), "hello");
//! message.ack()
//! # }
//! ```

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{Address, MessageId, Reason, Refusal};
use tokio::runtime::Runtime;

use crate::{Browsed, Error, Get, Message, MqscOutput, Options, Received};

/// An async value, and the runtime on which its methods block. The aliases below name each use.
#[derive(Debug, Clone)]
pub struct Blocking<T> {
    inner: T,
    runtime: Arc<Runtime>,
}

/// See [`crate::Client`].
pub type Client = Blocking<crate::Client>;
/// See [`crate::Queue`].
pub type Queue = Blocking<crate::Queue>;
/// See [`crate::Producer`].
pub type Producer = Blocking<crate::Producer>;
/// See [`crate::Receipt`].
pub type Receipt = Blocking<crate::Receipt>;
/// See [`crate::Consumer`]. It is an iterator that ends after its first error.
pub type Consumer = Blocking<crate::Consumer>;
/// See [`crate::Delivery`].
pub type Delivery = Blocking<crate::Delivery>;
/// See [`crate::UnitOfWork`].
pub type UnitOfWork = Blocking<crate::UnitOfWork>;

/// See [`crate::connect`].
pub fn connect(servers: impl Display) -> Result<Client, Error> {
    connect_with(&Options::new(), servers)
}

/// See [`Options::connect`].
pub fn connect_with(options: &Options, servers: impl Display) -> Result<Client, Error> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("keelmq-client")
        .enable_all()
        .build();
    let no_thread = |error| {
        Refusal::new(
            Reason::HOST_NOT_AVAILABLE,
            format!("The client cannot start its thread: {error}."),
        )
    };
    let runtime = runtime.map_err(|error| Error::Disconnected(no_thread(error)))?;
    Ok(Blocking {
        inner: runtime.block_on(options.connect(servers))?,
        runtime: Arc::new(runtime),
    })
}

impl<T> Blocking<T> {
    fn wrap<U>(&self, inner: U) -> Blocking<U> {
        Blocking {
            inner,
            runtime: Arc::clone(&self.runtime),
        }
    }

    fn block_and_wrap<U>(
        &self,
        future: impl Future<Output = Result<U, Error>>,
    ) -> Result<Blocking<U>, Error> {
        self.runtime.block_on(future).map(|inner| self.wrap(inner))
    }
}

#[allow(missing_docs, reason = "each method is documented on the async type")]
impl Client {
    pub fn qmgr(&self) -> &str {
        self.inner.qmgr()
    }

    pub fn queue(&self, name: impl Into<Address>) -> Result<Queue, Error> {
        self.block_and_wrap(self.inner.queue(name))
    }

    /// A put on the result is a publication.
    pub fn topic(&self, topic: &str) -> Result<Queue, Error> {
        self.block_and_wrap(async { Ok(self.inner.topic(topic).await?.as_queue().clone()) })
    }

    /// `choose` completes the subscription, as in `|new| new.durable("audit")`.
    pub fn subscribe(
        &self,
        filter: &str,
        choose: impl FnOnce(crate::Subscribe) -> crate::Subscribe,
    ) -> Result<Queue, Error> {
        self.block_and_wrap(choose(self.inner.subscribe(filter)).into_future())
    }

    pub fn unsubscribe(&self, name: &str) -> Result<(), Error> {
        self.runtime.block_on(self.inner.unsubscribe(name))
    }

    pub fn temporary_queue(&self) -> Result<Queue, Error> {
        self.block_and_wrap(self.inner.temporary_queue())
    }

    pub fn queue_from_model(&self, model: &str, name: &str) -> Result<Queue, Error> {
        self.block_and_wrap(self.inner.queue_from_model(model, name))
    }

    pub fn put(
        &self,
        queue: impl Into<Address>,
        message: impl Into<Message>,
    ) -> Result<MessageId, Error> {
        self.runtime.block_on(self.inner.put(queue, message))
    }

    pub fn begin(&self) -> UnitOfWork {
        self.wrap(self.inner.begin())
    }

    pub fn mqsc(&self, script: &str) -> Result<MqscOutput, Error> {
        self.runtime.block_on(self.inner.mqsc(script))
    }

    pub fn commit_prepared(&self, xid: &str) -> Result<(), Error> {
        self.runtime.block_on(self.inner.commit_prepared(xid))
    }

    pub fn rollback_prepared(&self, xid: &str) -> Result<(), Error> {
        self.runtime.block_on(self.inner.rollback_prepared(xid))
    }

    pub fn recover(&self) -> Result<Vec<String>, Error> {
        self.runtime.block_on(self.inner.recover())
    }

    pub fn close(&self) -> Result<(), Error> {
        self.runtime.block_on(self.inner.close())
    }
}

#[allow(missing_docs, reason = "each method is documented on the async type")]
impl Queue {
    pub fn name(&self) -> &str {
        self.inner.name()
    }

    /// See [`crate::Queue::select`].
    pub fn select(&self, selector: &str) -> Result<Self, Error> {
        self.block_and_wrap(self.inner.select(selector))
    }

    pub fn put(&self, message: impl Into<Message>) -> Result<MessageId, Error> {
        self.runtime.block_on(self.inner.put(message))
    }

    pub fn put_with_backoff(
        &self,
        message: impl Into<Message>,
        patience: Duration,
    ) -> Result<MessageId, Error> {
        self.runtime
            .block_on(self.inner.put_with_backoff(message, patience))
    }

    pub fn producer(&self) -> Result<Producer, Error> {
        self.block_and_wrap(self.inner.producer())
    }

    /// Takes the next message, and waits up to `wait` for one.
    pub fn get(&self, wait: Duration) -> Result<Option<Delivery>, Error> {
        self.get_with(|get| get.wait(wait))
    }

    /// Takes a message by a get that `choose` completes, such as `|get| get.correl_id("order-17")`.
    pub fn get_with(&self, choose: impl FnOnce(Get) -> Get) -> Result<Option<Delivery>, Error> {
        Ok(self
            .runtime
            .block_on(choose(self.inner.get()).into_future())?
            .map(|delivery| self.wrap(delivery)))
    }

    pub fn consume(&self) -> Result<Consumer, Error> {
        self.block_and_wrap(self.inner.consume())
    }

    pub fn consume_with_prefetch(&self, prefetch: u32) -> Result<Consumer, Error> {
        self.block_and_wrap(self.inner.consume_with_prefetch(prefetch))
    }

    pub fn browse(&self) -> impl Iterator<Item = Result<Browsed, Error>> + use<> {
        let Blocking {
            inner: mut browser,
            runtime,
        } = self.wrap(self.inner.browse());
        std::iter::from_fn(move || runtime.block_on(browser.next_message()).transpose())
    }

    pub fn request(
        &self,
        message: impl Into<Message>,
        timeout: Duration,
    ) -> Result<Received, Error> {
        self.runtime.block_on(self.inner.request(message, timeout))
    }
}

#[allow(missing_docs, reason = "each method is documented on the async type")]
impl Producer {
    pub fn send(&mut self, message: impl Into<Message>) -> Result<Receipt, Error> {
        self.runtime
            .block_on(self.inner.send(message))
            .map(|receipt| self.wrap(receipt))
    }

    pub fn resume(&mut self) {
        self.inner.resume();
    }
}

impl Receipt {
    /// Returns once the message is stored.
    pub fn wait(self) -> Result<MessageId, Error> {
        self.runtime.block_on(self.inner)
    }
}

impl Consumer {
    /// Waits for the next message.
    pub fn receive(&mut self) -> Result<Delivery, Error> {
        self.runtime
            .block_on(self.inner.receive())
            .map(|delivery| self.wrap(delivery))
    }
}

impl Iterator for Consumer {
    type Item = Result<Delivery, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = std::future::poll_fn(|context| {
            futures_core::Stream::poll_next(std::pin::Pin::new(&mut self.inner), context)
        });
        Some(
            self.runtime
                .block_on(next)?
                .map(|delivery| self.wrap(delivery)),
        )
    }
}

#[allow(missing_docs, reason = "each method is documented on the async type")]
impl Delivery {
    pub fn ack(self) -> Result<(), Error> {
        self.runtime.block_on(self.inner.ack())
    }

    pub fn backout(self) -> Result<(), Error> {
        self.runtime.block_on(self.inner.backout())
    }

    pub fn retry(self, error: impl Display) -> Result<(), Error> {
        self.runtime.block_on(self.inner.retry(error))
    }

    pub fn retry_after(self, delay: Duration, error: impl Display) -> Result<(), Error> {
        self.runtime.block_on(self.inner.retry_after(delay, error))
    }

    pub fn reject(self, reason: impl Display) -> Result<(), Error> {
        self.runtime.block_on(self.inner.reject(reason))
    }

    pub fn extend_lease(&self, length: Duration) -> Result<(), Error> {
        self.runtime.block_on(self.inner.extend_lease(length))
    }

    pub fn release(self) -> Result<(), Error> {
        self.runtime.block_on(self.inner.release())
    }

    pub fn reply(&self, answer: impl Into<Message>) -> Result<MessageId, Error> {
        self.runtime.block_on(self.inner.reply(answer))
    }
}

impl std::ops::Deref for Delivery {
    type Target = Received;

    fn deref(&self) -> &Received {
        &self.inner
    }
}

#[allow(missing_docs, reason = "each method is documented on the async type")]
impl UnitOfWork {
    pub fn put(&mut self, queue: &Queue, message: impl Into<Message>) -> Result<MessageId, Error> {
        self.runtime.block_on(self.inner.put(&queue.inner, message))
    }

    pub fn reply(
        &mut self,
        request: &Received,
        answer: impl Into<Message>,
    ) -> Result<MessageId, Error> {
        self.runtime.block_on(self.inner.reply(request, answer))
    }

    pub fn get(&mut self, queue: &Queue, wait: Duration) -> Result<Option<Received>, Error> {
        self.runtime
            .block_on(self.inner.get(queue.inner.get().wait(wait)))
    }

    pub fn ack(&mut self, delivery: Delivery) -> Result<(), Error> {
        self.runtime.block_on(self.inner.ack(delivery.inner))
    }

    pub fn commit(self) -> Result<(), Error> {
        self.runtime.block_on(self.inner.commit())
    }

    pub fn prepare(self, xid: &str) -> Result<(), Error> {
        self.runtime.block_on(self.inner.prepare(xid))
    }

    pub fn rollback(self) -> Result<(), Error> {
        self.runtime.block_on(self.inner.rollback())
    }
}
