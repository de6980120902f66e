//! Publishing and subscribing.

use std::pin::Pin;

use keelmq_protocol::limits::MAX_LABEL;
use keelmq_protocol::{MessageId, Reason, Refusal, Request, check_selector_length, check_topic};

use crate::{Client, Error, Message, Producer, Queue};

/// An open topic string. Each subscription that matches it gets a copy of each publication.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), keelmq_client::Error> {
/// # let broker = keelmq::ScratchBroker::with("");
/// # let client = keelmq_client::connect(broker.address()).await?;
/// let prices = client.subscribe("prices/+").durable("audit").await?;
/// client.topic("prices/apples").await?.publish("42").await?;
/// let price = prices.consume().await?.receive().await?;
/// assert_eq!(price.topic(), Some("prices/apples"));
/// price.ack().await
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Topic(Queue);

impl Topic {
    /// Publishes a message. When this returns, every subscriber that must get it has it on the
    /// broker's disk. After a refusal, none has it.
    pub async fn publish(&self, message: impl Into<Message>) -> Result<MessageId, Error> {
        self.0.put(message).await
    }

    /// Opens a handle for pipelined publications that keep their order.
    pub async fn producer(&self) -> Result<Producer, Error> {
        self.0.producer().await
    }

    /// The topic as something to put to, as in [`crate::UnitOfWork::put`]. Nothing can be got from it.
    pub fn as_queue(&self) -> &Queue {
        &self.0
    }
}

/// A subscription that is not yet made. Await it for the [`Queue`] that gets its copies.
#[derive(Debug, Clone)]
#[must_use = "a subscription does nothing until it is awaited"]
pub struct Subscribe {
    client: Client,
    filter: String,
    durable: Option<String>,
    new_only: bool,
    selector: Option<String>,
}

impl Subscribe {
    /// It outlives the client and the broker, until [`Client::unsubscribe`]. One that exists is resumed.
    pub fn durable(mut self, name: impl Into<String>) -> Self {
        self.durable = Some(name.into());
        self
    }

    /// It gets only the publications that match this JMS selector.
    pub fn selector(mut self, selector: impl Into<String>) -> Self {
        self.selector = Some(selector.into());
        self
    }

    /// Skips the publications that were retained before the subscription began.
    pub fn new_only(mut self) -> Self {
        self.new_only = true;
        self
    }
}

impl IntoFuture for Subscribe {
    type Output = Result<Queue, Error>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self {
            client,
            filter,
            durable,
            new_only,
            selector,
        } = self;
        Box::pin(async move {
            if let Some(name) = &durable {
                check_name(name)?;
            }
            if !filter.is_empty() {
                check_topic(&filter)?;
            }
            check_selector_length(selector.as_deref().unwrap_or_default())?;
            Queue::open_with(&client, |handle| match selector {
                Some(selector) => Request::SubscribeSelected {
                    handle,
                    filter,
                    durable,
                    new_only,
                    selector,
                },
                None => Request::Subscribe {
                    handle,
                    filter,
                    durable,
                    new_only,
                },
            })
            .await
        })
    }
}

impl Client {
    /// Opens a topic string. It needs no definition. Its levels have `/` between them.
    pub async fn topic(&self, topic: &str) -> Result<Topic, Error> {
        check_topic(topic)?;
        Queue::open_with(self, |handle| Request::OpenTopic {
            handle,
            topic: topic.to_owned(),
            last_stored: 0,
        })
        .await
        .map(Topic)
    }

    /// Subscribes to a filter, in which a level `+` stands for one level and `#` for any number.
    ///
    /// Unless it is durable, it ends when its queue is dropped, and misses what is published during a reconnect.
    pub fn subscribe(&self, filter: impl Into<String>) -> Subscribe {
        Subscribe {
            client: self.clone(),
            filter: filter.into(),
            durable: None,
            new_only: false,
            selector: None,
        }
    }

    /// Ends a durable subscription that nobody has open, and discards the copies that wait for it.
    pub async fn unsubscribe(&self, name: &str) -> Result<(), Error> {
        check_name(name)?;
        self.shared()
            .request(Request::Unsubscribe {
                name: name.to_owned(),
            })?
            .done()
            .await
    }
}

fn check_name(name: &str) -> Result<(), Refusal> {
    if name.len() > MAX_LABEL {
        return Err(Refusal::new(
            Reason::OBJECT_NAME_ERROR,
            format!("A subscription's name has up to {MAX_LABEL} bytes."),
        ));
    }
    Ok(())
}
