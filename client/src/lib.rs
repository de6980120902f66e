//! The client of the keelmq queue manager.
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> Result<(), keelmq_client::Error> {
//! # let broker = keelmq::ScratchBroker::with("DEFINE QLOCAL(ORDERS)");
//! # let address = broker.address();
//! let client = keelmq_client::connect(address).await?; // Such as "localhost".
//! let orders = client.queue("ORDERS").await?;
//! orders.put("hello").await?; // On disk when this returns.
//! let mut worker = orders.consume().await?;
//! let message = worker.receive().await?;
//! assert_eq!(message.body(), "hello");
//! message.ack().await // The removal is durable when this returns.
//! # }
//! ```
//!
//! The shortest call is the safe one: it returns once the broker has synced. Pipelining has its own names.
//!
//! | To | Use |
//! |---|---|
//! | put many, fast and in order | [`Queue::producer`] |
//! | take one, perhaps by id | [`Queue::get`] |
//! | have messages pushed, as a `Stream` | [`Queue::consume`] |
//! | run a handler for each, with retries and leases | [`Queue::workers`] |
//! | have each handler reply and acknowledge in one step | [`Workers::run_in_units`] |
//! | take only the messages that match a JMS selector | [`Queue::select`] |
//! | look without taking | [`Queue::browse`] |
//! | put and get on several queues, all or nothing | [`Client::begin`] |
//! | commit together with a database | [`UnitOfWork::prepare`] |
//! | send to whoever subscribes | [`Client::topic`], [`Client::subscribe`] |
//! | ask and wait for the answer | [`Queue::request`], [`Delivery::reply`] |
//! | reach a queue on another broker | a QREMOTE's name, or `"QUEUE@QMGR"` |
//! | find what limits a route, or replay dead letters | [`Client::route`], [`Queue::list`], [`Queue::redrive_listed`] |
//! | cross a network | [`Options::tls`], [`Options::login`], [`Endpoint`] |
//! | administer | [`Client::mqsc`] |
//! | write a trigger monitor or a backup tool | [`Delivery::launch`], [`Client::hold_log`] |
//! | do without async | [`blocking`] |
//! | know whether to try again | [`Error::retry`] |
//!
//! # A lost connection
//! The client reconnects by itself, and calls wait meanwhile. A put, an acknowledgement or a commit takes
//! effect once, and returns its true outcome. Consumers go on. Messages that were held return to their
//! queues, so a late `ack` gets [`Reason::LEASE_LOST`]. An open unit of work fails with [`Reason::BACKED_OUT`].
//!
//! # Cancellation
//! Any future may be dropped, as in `select!`. A dropped get or receive loses no message. A dropped
//! put, acknowledgement or commit happens whole or not at all. A dropped [`Delivery`] or
//! [`UnitOfWork`] rolls back.
#![warn(missing_docs)]

pub mod blocking;
mod browser;
mod channel_table;
#[cfg(feature = "claim-check")]
pub mod claim_check;
mod client;
mod connect;
mod consumer;
mod delivery;
mod dial;
mod driver;
mod endpoint;
mod error;
mod feed;
mod feeds;
mod get;

mod group;
mod listing;
mod message;
mod options;
mod prepared;
mod producer;
mod put;
mod queue;
mod received;
mod reconnect;
mod request;
mod servers;
mod shared;

mod topic;
mod trigger;
mod unit;
mod waiter;
mod window;
mod workers;

pub use browser::{Browsed, Browser};
pub use client::{Client, MqscOutput};
pub use connect::connect;
pub use consumer::Consumer;
pub use delivery::{Confirmation, Delivery, Verdict};
pub use endpoint::Endpoint;
pub use error::{Error, Retry};
pub use get::Get;
pub use keelmq_protocol::{
    Address, Backoff, CorrelId, DeadLetter, Depths, Descriptor, Feedback, HeldLog, Launch, Listed,
    MessageId, MessageRef, MessageStanding, Outcome, OutputFormat, Persistence, Progress,
    Properties, PropertyType, PropertyValue, Reason, Redrive, Refusal, Reports, RouteStep,
};
pub use keelmq_tls::Tls;
pub use listing::Listing;
pub use message::Message;
pub use options::{Event, Options};
pub use producer::Producer;
pub use put::Receipt;
pub use queue::Queue;
pub use received::Received;

pub use topic::{Subscribe, Topic};
pub use unit::UnitOfWork;
pub use workers::{HandlerUnit, Tally, Workers};
