//! What the benchmark asks of a broker. Each one syncs before it answers.

mod amqp;
mod beanstalkd;
mod keelmq;
mod keelmq_group;
mod nats;
mod rabbitmq;
mod redis;
mod server;

use std::path::Path;
use std::time::Duration;

pub use amqp::OverAmqp;
use async_trait::async_trait;
use bytes::Bytes;
use clap::ValueEnum;
pub use keelmq::{Keelmq, KeelmqSender, QUEUE};
pub use keelmq_group::KeelmqGroup;

/// The puts that a pipelining producer has in flight.
pub const WINDOW: usize = 256;
/// The messages that a consumer fetches ahead.
pub const PREFETCH: usize = 1024;

/// A broker with one queue.
#[async_trait(?Send)]
pub trait System {
    fn name(&self) -> &'static str;
    fn pid(&self) -> u32;
    fn cpu_time(&self) -> anyhow::Result<Duration> {
        server::cpu_time(self.pid())
    }
    async fn sender(&self) -> anyhow::Result<Box<dyn Sender>>;
    async fn receiver(&self) -> anyhow::Result<Box<dyn Receiver>>;
    fn kill(&mut self) -> anyhow::Result<()>;
    /// Returns once it takes connections.
    async fn start_again(&mut self) -> anyhow::Result<()>;

    fn amqp_endpoint(&self) -> Option<amqp::Endpoint> {
        None
    }

    /// A connection that consumes queue number `from`, and may put to those below `queues`.
    /// None if the system has no transaction that spans a get and a put.
    async fn transactor(
        &self,
        _from: usize,
        _queues: usize,
    ) -> anyhow::Result<Option<Box<dyn Transactor>>> {
        Ok(None)
    }
}

#[async_trait(?Send)]
pub trait Sender {
    /// Sends a put, and does not wait for its answer.
    async fn send(&mut self, body: Bytes) -> anyhow::Result<()>;
    /// Waits until the oldest put in flight is stored.
    async fn confirm(&mut self) -> anyhow::Result<()>;
}

#[async_trait(?Send)]
pub trait Receiver {
    /// The next body. Its acknowledgement is pipelined.
    async fn receive(&mut self) -> anyhow::Result<Bytes>;
    /// Waits until every acknowledgement is confirmed, as far as the system confirms them.
    async fn finish(&mut self) -> anyhow::Result<()>;
}

#[async_trait(?Send)]
pub trait Transactor {
    async fn receive(&mut self) -> anyhow::Result<Bytes>;
    /// Commits the removal of what was received, if anything was, together with a put to a numbered queue.
    async fn commit(&mut self, put: Option<(usize, Bytes)>) -> anyhow::Result<()>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Peer {
    Rabbitmq,
    Redis,
    Nats,
    Beanstalkd,
}

impl Peer {
    pub fn program(self) -> &'static str {
        match self {
            Self::Rabbitmq => "rabbitmq-server",
            Self::Redis => "redis-server",
            Self::Nats => "nats-server",
            Self::Beanstalkd => "beanstalkd",
        }
    }

    pub async fn start(self, scratch: &Path) -> anyhow::Result<Box<dyn System>> {
        let server = server::Server::prepare(self.program(), scratch)?;
        Ok(match self {
            Self::Rabbitmq => Box::new(rabbitmq::RabbitMq::start(vec![server]).await?),
            Self::Redis => Box::new(redis::Redis::start(server).await?),
            Self::Nats => Box::new(nats::Nats::start(vec![server]).await?),
            Self::Beanstalkd => Box::new(beanstalkd::Beanstalkd::start(server).await?),
        })
    }

    /// Three nodes, with a queue that has a replica on each. None for a peer that has no such queue.
    pub async fn start_cluster(self, scratch: &Path) -> anyhow::Result<Option<Box<dyn System>>> {
        let servers = || {
            (0..3)
                .map(|_| server::Server::prepare(self.program(), scratch))
                .collect::<anyhow::Result<Vec<_>>>()
        };
        Ok(match self {
            Self::Rabbitmq => Some(Box::new(rabbitmq::RabbitMq::start(servers()?).await?)),
            Self::Nats => Some(Box::new(nats::Nats::start(servers()?).await?)),
            Self::Redis | Self::Beanstalkd => None,
        })
    }
}
