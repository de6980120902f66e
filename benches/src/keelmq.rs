//! keelmq, through its client crate, over TCP on loopback.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures_util::FutureExt;
use keelmq_client::Queue;
use keelmq_harness::{BrokerProcess, Memory, Relay};

use crate::system::{System, Task, Until, WINDOW};

const QUEUE: &str = "BENCH";

pub struct Keelmq {
    /// It has the queue.
    broker: BrokerProcess,
    /// Another broker that producers use, and the delay between the two.
    sender: Option<(BrokerProcess, Option<Relay>)>,
}

impl Keelmq {
    pub async fn start(binary: &Path, scratch: &Path) -> anyhow::Result<Self> {
        let broker = BrokerProcess::start(binary, scratch, &[])?;
        broker.mqsc(&format!("DEFINE QLOCAL({QUEUE}) MAXDEPTH(999999999)")).await?;
        Ok(Self { broker, sender: None })
    }

    /// Two brokers, joined by a channel with the default BATCHSZ(50).
    pub async fn start_pair(
        binary: &Path,
        scratch: &Path,
        round_trip: Option<Duration>,
    ) -> anyhow::Result<Self> {
        let Self { broker, .. } = Self::start(binary, scratch).await?;
        broker.mqsc("DEFINE CHANNEL(BENCH) CHLTYPE(RCVR)").await?;
        let relay =
            round_trip.map(|round_trip| Relay::start(broker.address(), round_trip / 2)).transpose()?;
        let address = relay.as_ref().map_or(broker.address(), Relay::address);
        let sender = BrokerProcess::start(binary, scratch, &["--name", "QM0"])?;
        let script = format!(
            "DEFINE QLOCAL(QM1) USAGE(XMITQ) MAXDEPTH(999999999); DEFINE QREMOTE({QUEUE}) RNAME({QUEUE}) RQMNAME(QM1)
             DEFINE CHANNEL(BENCH) CHLTYPE(SDR) CONNAME('{address}') XMITQ(QM1); START CHANNEL(BENCH)"
        );
        sender.mqsc(&script).await?;
        Ok(Self { broker, sender: Some((sender, relay)) })
    }

    async fn open(&self) -> anyhow::Result<Queue> {
        Ok(self.broker.connect().await?.queue(QUEUE).await?)
    }
}

pub async fn produce(queue: Queue, body: Bytes, window: usize, until: Until) -> anyhow::Result<u64> {
    let mut producer = queue.producer().await?;
    let (mut in_flight, mut sent) = (VecDeque::new(), 0);
    loop {
        while in_flight.len() < window && until.allows(sent) {
            in_flight.push_back(producer.send(body.clone()).await?);
            sent += 1;
        }
        let Some(oldest) = in_flight.pop_front() else { break };
        oldest.await?;
    }
    queue.client().close().await?;
    Ok(sent)
}

pub async fn consume(queue: Queue) -> anyhow::Result<u64> {
    let mut consumer = queue.consume_with_prefetch(4 * WINDOW as u32).await?;
    let (mut confirmations, mut count) = (VecDeque::new(), 0);
    loop {
        let delivery = consumer.receive().await?;
        let is_last = delivery.body().is_empty();
        confirmations.push_back(delivery.ack_pipelined());
        while confirmations.len() > if is_last { 0 } else { 4 * WINDOW } {
            confirmations.pop_front().expect("there is one").await?;
        }
        if is_last {
            queue.client().close().await?;
            return Ok(count);
        }
        count += 1;
    }
}

impl System for Keelmq {
    async fn producer(
        &self,
        body: Bytes,
        window: usize,
    ) -> anyhow::Result<impl FnOnce(Until) -> Task + use<>> {
        let broker = self.sender.as_ref().map_or(&self.broker, |(sender, _)| sender);
        let queue = broker.connect().await?.queue(QUEUE).await?;
        Ok(move |until| produce(queue, body, window, until).boxed())
    }

    async fn consumer(&self) -> anyhow::Result<Task> {
        Ok(consume(self.open().await?).boxed())
    }

    async fn get_one(&self) -> anyhow::Result<Bytes> {
        Ok(self.open().await?.get().await?.context("the queue is empty")?.body().clone())
    }

    async fn empty(&mut self) -> anyhow::Result<()> {
        self.broker.mqsc(&format!("CLEAR QLOCAL({QUEUE})")).await.map(drop)
    }

    fn kill(&mut self) -> anyhow::Result<()> {
        self.broker.kill()
    }

    async fn start_again(&mut self) -> anyhow::Result<()> {
        self.broker.start_again()
    }

    fn memory(&self) -> anyhow::Result<Memory> {
        self.broker.memory()
    }
}
