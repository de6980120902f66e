//! Any broker through one and the same AMQP 1.0 client, fe2o3-amqp.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use fe2o3_amqp::connection::ConnectionHandle;
use fe2o3_amqp::link::SendError;
use fe2o3_amqp::link::delivery::{DeliveryFut, DeliveryInfo};
use fe2o3_amqp::link::receiver::CreditMode;
use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::types::messaging::{Data, Header, Message, Outcome};
use fe2o3_amqp::{Connection, Session};
use futures_util::FutureExt;
use tokio::net::TcpStream;

use super::{PREFETCH, Receiver, Sender, System};

/// A receiver accepts so many with one frame, or all that it has when no more have arrived.
const ACKNOWLEDGE_EVERY: usize = 64;

/// Where a system takes AMQP 1.0.
pub struct Endpoint {
    pub address: String,
    pub login: Option<(&'static str, &'static str)>,
    pub queue: String,
}

pub struct OverAmqp {
    inner: Box<dyn System>,
    endpoint: Endpoint,
}

impl OverAmqp {
    /// None if the system has no AMQP 1.0.
    pub fn of(inner: Box<dyn System>) -> Option<Box<dyn System>> {
        let endpoint = inner.amqp_endpoint()?;
        Some(Box::new(Self { inner, endpoint }))
    }

    async fn connect(&self) -> anyhow::Result<(ConnectionHandle<()>, SessionHandle<()>)> {
        let stream = TcpStream::connect(&self.endpoint.address).await?;
        stream.set_nodelay(true)?;
        let mut builder =
            Connection::builder().container_id(format!("benchmark-{}", fastrand::u64(..)));
        if let Some(login) = self.endpoint.login {
            builder = builder.sasl_profile(login);
        }
        let mut connection = builder.open_with_stream(stream).await?;
        let session = Session::begin(&mut connection).await?;
        Ok((connection, session))
    }
}

#[async_trait(?Send)]
impl System for OverAmqp {
    fn name(&self) -> &'static str {
        self.inner.name()
    }

    fn pid(&self) -> u32 {
        self.inner.pid()
    }

    fn cpu_time(&self) -> anyhow::Result<Duration> {
        self.inner.cpu_time()
    }

    fn kill(&mut self) -> anyhow::Result<()> {
        self.inner.kill()
    }

    async fn start_again(&mut self) -> anyhow::Result<()> {
        self.inner.start_again().await
    }

    async fn sender(&self) -> anyhow::Result<Box<dyn Sender>> {
        let (connection, mut session) = self.connect().await?;
        let link = fe2o3_amqp::Sender::attach(&mut session, "sender", &self.endpoint.queue).await?;
        Ok(Box::new(AmqpSender {
            link,
            in_flight: VecDeque::new(),
            _session: session,
            _connection: connection,
        }))
    }

    async fn receiver(&self) -> anyhow::Result<Box<dyn Receiver>> {
        let (connection, mut session) = self.connect().await?;
        let builder = fe2o3_amqp::Receiver::builder()
            .name("receiver")
            .source(&self.endpoint.queue);
        let link = builder
            .credit_mode(CreditMode::Auto(PREFETCH as u32))
            .attach(&mut session)
            .await?;
        Ok(Box::new(AmqpReceiver {
            link: Some(link),
            unaccepted: Vec::new(),
            _session: session,
            _connection: connection,
        }))
    }
}

struct AmqpSender {
    link: fe2o3_amqp::Sender,
    in_flight: VecDeque<DeliveryFut<Result<Outcome, SendError>>>,
    _session: SessionHandle<()>,
    _connection: ConnectionHandle<()>,
}

#[async_trait(?Send)]
impl Sender for AmqpSender {
    async fn send(&mut self, body: Bytes) -> anyhow::Result<()> {
        let message = Message::builder().header(Header::builder().durable(true).build());
        let outcome = self
            .link
            .send_batchable(message.data(Vec::from(body)).build())
            .await?;
        self.in_flight.push_back(outcome);
        Ok(())
    }

    async fn confirm(&mut self) -> anyhow::Result<()> {
        let outcome = self
            .in_flight
            .pop_front()
            .context("nothing is in flight")?
            .await?;
        ensure!(outcome.is_accepted(), "{outcome:?}");
        Ok(())
    }
}

struct AmqpReceiver {
    /// None once it has finished.
    link: Option<fe2o3_amqp::Receiver>,
    unaccepted: Vec<DeliveryInfo>,
    _session: SessionHandle<()>,
    _connection: ConnectionHandle<()>,
}

#[async_trait(?Send)]
impl Receiver for AmqpReceiver {
    async fn receive(&mut self) -> anyhow::Result<Bytes> {
        let link = self.link.as_mut().context("it has finished")?;
        let delivery = match tokio::task::unconstrained(link.recv::<Data>()).now_or_never() {
            Some(delivery) => delivery?,
            None => {
                link.accept_all(std::mem::take(&mut self.unaccepted))
                    .await?;
                link.recv().await?
            }
        };
        let (info, message) = delivery.into_parts();
        self.unaccepted.push(info);
        if self.unaccepted.len() == ACKNOWLEDGE_EVERY {
            link.accept_all(std::mem::take(&mut self.unaccepted))
                .await?;
        }
        Ok(message.body.0.into_vec().into())
    }

    async fn finish(&mut self) -> anyhow::Result<()> {
        let link = self.link.take().context("it has finished")?;
        link.accept_all(std::mem::take(&mut self.unaccepted))
            .await?;
        Ok(link.close().await?)
    }
}
