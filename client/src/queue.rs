//! An open queue, and what can be done with it.

use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{Address, MessageId, PutTarget, Request, Response, check_selector_length};

use crate::shared::Shared;
use crate::{Backoff, Client, Depths, Error, Message, Retry};

const PUT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(2));

/// An open queue. Clones share one handle, which closes when the last is dropped.
#[derive(Debug, Clone)]
pub struct Queue {
    pub(crate) handle: Arc<Handle>,
    pub(crate) address: Arc<Address>,
    pub(crate) is_topic: bool,
}

#[derive(Debug)]
pub(crate) struct Handle {
    pub client: Client,
    pub number: u32,
    opening: u64,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.client
            .shared()
            .with_state(|state| state.close_handle(self.number, self.opening));
    }
}

impl Queue {
    pub(crate) async fn open(
        client: &Client,
        address: Address,
        dynamic_name: Option<&str>,
        producer: bool,
    ) -> Result<Self, Error> {
        address.check()?;
        if let Some(name) = dynamic_name {
            // The broker replaces the `*`, so check the name with a valid character in its place.
            let queue = name.replacen('*', "0", 1);
            Address { queue, qmgr: None }.check()?;
        }
        let dynamic_name = dynamic_name.map(str::to_owned);
        Self::open_with(client, |handle| Request::Open {
            handle,
            address,
            dynamic_name,
            producer,
            last_stored: 0,
        })
        .await
    }

    pub(crate) async fn open_with(
        client: &Client,
        request: impl FnOnce(u32) -> Request,
    ) -> Result<Self, Error> {
        let number = client.next_number() as u32;
        let request = request(number);
        let is_topic = matches!(request, Request::OpenTopic { .. });
        let qmgr = if let Request::Open { address, .. } | Request::OpenSelected { address, .. } =
            &request
        {
            address.qmgr.clone()
        } else {
            None
        };
        let opened = client.shared().request(request)?;
        // The handle exists before the answer does, so that dropping this future closes it.
        let handle = Arc::new(Handle {
            client: client.clone(),
            number,
            opening: opened.number,
        });
        match opened.await? {
            (Response::Opened { name, .. }, _) => Ok(Self {
                handle,
                address: Arc::new(Address { queue: name, qmgr }),
                is_topic,
            }),
            (other, _) => Err(Error::unexpected(&other)),
        }
    }

    /// The name that was opened, or that of the queue made from a model.
    pub fn name(&self) -> &str {
        &self.address.queue
    }

    /// Opens the queue again, so that gets, consumers, workers, browsers and [`Self::depths`] see only the
    /// messages that match a JMS selector.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), keelmq_client::Error> {
    /// # use keelmq_client::Message;
    /// # let broker = keelmq::ScratchBroker::with("DEFINE QLOCAL(ORDERS)");
    /// # let orders = keelmq_client::connect(broker.address()).await?.queue("ORDERS").await?;
    /// orders.put(Message::new("small").typed_property("amount", 5)).await?;
    /// orders.put(Message::new("large").typed_property("amount", 500)).await?;
    /// let large = orders.select("amount > 100").await?;
    /// assert_eq!(large.get().await?.unwrap().body(), "large");
    /// # Ok(()) }
    /// ```
    pub async fn select(&self, selector: &str) -> Result<Self, Error> {
        check_selector_length(selector)?;
        Self::open_with(self.client(), |handle| Request::OpenSelected {
            handle,
            address: Address::clone(&self.address),
            selector: selector.to_owned(),
        })
        .await
    }

    /// The connection that it is open on.
    pub fn client(&self) -> &Client {
        &self.handle.client
    }

    pub(crate) fn shared(&self) -> &Shared {
        self.client().shared()
    }

    pub(crate) fn target(&self, after: Option<u64>) -> PutTarget {
        PutTarget::Handle {
            handle: self.handle.number,
            after,
        }
    }

    /// Puts a message. A persistent one is on the broker's disk when this returns.
    pub async fn put(&self, message: impl Into<Message>) -> Result<MessageId, Error> {
        self.client()
            .send(self.target(None), None, message.into())
            .await?
            .await
    }

    /// Puts a message, and tries again while it is refused for a temporary cause, such as a full
    /// queue or MAXWAIT.
    ///
    /// It backs off, and waits at least as long as the broker suggests. Once `patience` is over it
    /// returns the last refusal.
    pub async fn put_with_backoff(
        &self,
        message: impl Into<Message>,
        patience: Duration,
    ) -> Result<MessageId, Error> {
        let message = message.into();
        let started = tokio::time::Instant::now();
        let mut attempts = 0;
        loop {
            let error = match self.put(message.clone()).await {
                Err(error) if error.retry() == Retry::Later => error,
                result => return result,
            };
            let left = patience.saturating_sub(started.elapsed());
            if left.is_zero() {
                return Err(error);
            }
            let wait = error.retry_after().unwrap_or_default() + PUT_BACKOFF.wait(attempts);
            tokio::time::sleep(wait.min(left)).await;
            attempts = attempts.saturating_add(1);
        }
    }

    /// Counts the messages. For a remote queue they are those of its transmission queue.
    pub async fn depths(&self) -> Result<Depths, Error> {
        match self
            .shared()
            .request(Request::Count {
                handle: self.handle.number,
            })?
            .await?
        {
            (Response::Counted { depths }, _) => Ok(depths),
            (other, _) => Err(Error::unexpected(&other)),
        }
    }
}

impl Client {
    /// Opens a queue. Names are case-sensitive. Opening a model makes a new queue from it.
    pub async fn queue(&self, name: impl Into<Address>) -> Result<Queue, Error> {
        Queue::open(self, name.into(), None, false).await
    }

    /// Makes a queue with a unique name, which ends when the returned value and its clones are dropped.
    pub async fn temporary_queue(&self) -> Result<Queue, Error> {
        self.queue(DEFAULT_MODEL).await
    }

    /// Makes a queue from a model. A `*` at the end of `name` becomes a unique ending.
    pub async fn queue_from_model(&self, model: &str, name: &str) -> Result<Queue, Error> {
        Queue::open(self, model.into(), Some(name), false).await
    }
}

/// The supplied model of temporary queues.
pub(crate) const DEFAULT_MODEL: &str = "SYSTEM.DEFAULT.MODEL.QUEUE";
