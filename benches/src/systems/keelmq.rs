//! keelmq, through its client crate, over TCP on loopback.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use bytes::Bytes;
use keelmq_client::{
    Client, Confirmation, Consumer, Delivery, Options, Producer, Queue, Receipt, Tls,
};
use keelmq_harness::{Authority, BrokerProcess, Relay};

use super::amqp::Endpoint;
use super::{PREFETCH, Receiver, Sender, System, Transactor};

pub const QUEUE: &str = "BENCH";

pub struct Keelmq {
    name: &'static str,
    /// It has the queue.
    pub broker: BrokerProcess,
    options: Options,
    /// Another broker that producers use, and the delay between the two.
    upstream: Option<(BrokerProcess, Option<Relay>)>,
}

impl Keelmq {
    pub const NAME: &str = "keelmq";
    pub const BASELINE: &str = "baseline";
    /// With BOTHRESH(3) and a BOQNAME.
    pub const GUARDED: &str = "keelmq, W8";

    /// The HTTP port is open, as it is where metrics are scraped.
    pub async fn start(binary: &Path, scratch: &Path) -> anyhow::Result<Self> {
        let broker = BrokerProcess::start(binary, scratch, &["--http", "127.0.0.1:0"])?;
        broker
            .mqsc(&format!("DEFINE QLOCAL({QUEUE}) MAXDEPTH(999999999)"))
            .await?;
        Ok(Self {
            name: Self::NAME,
            broker,
            options: Options::new().no_reconnect(),
            upstream: None,
        })
    }

    /// Starts the binary that the measured one is compared with.
    pub async fn start_baseline(binary: &Path, scratch: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            name: Self::BASELINE,
            ..Self::start(binary, scratch).await?
        })
    }

    pub async fn with_backout_queue(self) -> anyhow::Result<Self> {
        let script =
            format!("DEFINE QLOCAL(BACKOUT); ALTER QLOCAL({QUEUE}) BOTHRESH(3) BOQNAME(BACKOUT)");
        self.broker.mqsc(&script).await?;
        Ok(Self {
            name: Self::GUARDED,
            ..self
        })
    }

    pub async fn with_tls(self) -> anyhow::Result<Self> {
        let authority = Authority::generate();
        authority.equip(&self.broker.data(), "QM1", "127.0.0.1");
        self.broker.mqsc("REFRESH SECURITY").await?;
        Ok(Self {
            name: "TLS",
            options: self
                .options
                .tls(Tls::from_files(Some(&authority.file()), None)?),
            ..self
        })
    }

    /// Puts a second broker in front, joined by a channel with the default BATCHSZ(50).
    pub async fn behind_channel(
        self,
        binary: &Path,
        scratch: &Path,
        round_trip: Option<Duration>,
    ) -> anyhow::Result<Self> {
        self.broker
            .mqsc("DEFINE CHANNEL(BENCH) CHLTYPE(RCVR)")
            .await?;
        let relay = round_trip
            .map(|round_trip| Relay::start(self.broker.address(), round_trip / 2))
            .transpose()?;
        let address = relay.as_ref().map_or(self.broker.address(), Relay::address);
        let upstream = BrokerProcess::start(binary, scratch, &["--name", "QM0"])?;
        let script = format!(
            "DEFINE QLOCAL(QM1) USAGE(XMITQ) MAXDEPTH(999999999); DEFINE QREMOTE({QUEUE}) RNAME({QUEUE}) RQMNAME(QM1)
             DEFINE CHANNEL(BENCH) CHLTYPE(SDR) CONNAME('{address}') XMITQ(QM1); START CHANNEL(BENCH)"
        );
        upstream.mqsc(&script).await?;
        Ok(Self {
            name: if relay.is_some() { "far" } else { "near" },
            upstream: Some((upstream, relay)),
            ..self
        })
    }

    async fn connect(&self, broker: &BrokerProcess) -> anyhow::Result<Client> {
        Ok(self.options.connect(broker.address()).await?)
    }
}

#[async_trait(?Send)]
impl System for Keelmq {
    fn name(&self) -> &'static str {
        self.name
    }

    fn pid(&self) -> u32 {
        self.broker.pid()
    }

    fn cpu_time(&self) -> anyhow::Result<Duration> {
        self.upstream
            .iter()
            .map(|(upstream, _)| upstream)
            .chain([&self.broker])
            .map(|broker| super::server::cpu_time(broker.pid()))
            .sum()
    }

    fn amqp_endpoint(&self) -> Option<Endpoint> {
        Some(Endpoint {
            address: self.broker.address().to_owned(),
            login: None,
            queue: QUEUE.to_owned(),
        })
    }

    fn kill(&mut self) -> anyhow::Result<()> {
        self.broker.kill()
    }

    async fn start_again(&mut self) -> anyhow::Result<()> {
        self.broker.start_again()
    }

    async fn sender(&self) -> anyhow::Result<Box<dyn Sender>> {
        let broker = self
            .upstream
            .as_ref()
            .map_or(&self.broker, |(upstream, _)| upstream);
        Ok(Box::new(
            KeelmqSender::new(&self.connect(broker).await?.queue(QUEUE).await?).await?,
        ))
    }

    async fn receiver(&self) -> anyhow::Result<Box<dyn Receiver>> {
        Ok(Box::new(
            KeelmqReceiver::new(&self.connect(&self.broker).await?.queue(QUEUE).await?).await?,
        ))
    }

    async fn transactor(
        &self,
        from: usize,
        queues: usize,
    ) -> anyhow::Result<Option<Box<dyn Transactor>>> {
        self.broker
            .mqsc(
                &(0..queues)
                    .map(|number| format!("DEFINE QLOCAL(Q{number}) REPLACE\n"))
                    .collect::<String>(),
            )
            .await?;
        let (client, mut opened) = (self.connect(&self.broker).await?, Vec::new());
        for number in 0..queues {
            opened.push(client.queue(&format!("Q{number}")).await?);
        }
        Ok(Some(Box::new(Units {
            consumer: opened[from].consume().await?,
            queues: opened,
            received: None,
        })))
    }
}

pub struct KeelmqSender {
    producer: Producer,
    in_flight: VecDeque<Receipt>,
}

impl KeelmqSender {
    pub async fn new(queue: &Queue) -> anyhow::Result<Self> {
        Ok(Self {
            producer: queue.producer().await?,
            in_flight: VecDeque::new(),
        })
    }
}

#[async_trait(?Send)]
impl Sender for KeelmqSender {
    async fn send(&mut self, body: Bytes) -> anyhow::Result<()> {
        self.in_flight.push_back(self.producer.send(body).await?);
        Ok(())
    }

    async fn confirm(&mut self) -> anyhow::Result<()> {
        self.in_flight
            .pop_front()
            .context("no put is in flight")?
            .await?;
        Ok(())
    }
}

pub struct KeelmqReceiver {
    consumer: Consumer,
    in_flight: VecDeque<Confirmation>,
}

impl KeelmqReceiver {
    pub async fn new(queue: &Queue) -> anyhow::Result<Self> {
        Ok(Self {
            consumer: queue.consume_with_prefetch(PREFETCH as u32).await?,
            in_flight: VecDeque::new(),
        })
    }

    async fn confirm_down_to(&mut self, left: usize) -> anyhow::Result<()> {
        while self.in_flight.len() > left {
            self.in_flight.pop_front().expect("there is one").await?;
        }
        Ok(())
    }
}

#[async_trait(?Send)]
impl Receiver for KeelmqReceiver {
    async fn receive(&mut self) -> anyhow::Result<Bytes> {
        self.confirm_down_to(PREFETCH).await?;
        let mut delivery = self.consumer.receive().await?;
        let body = delivery.take_body();
        self.in_flight.push_back(delivery.ack_pipelined());
        Ok(body)
    }

    async fn finish(&mut self) -> anyhow::Result<()> {
        self.confirm_down_to(0).await
    }
}

struct Units {
    consumer: Consumer,
    queues: Vec<Queue>,
    received: Option<Delivery>,
}

#[async_trait(?Send)]
impl Transactor for Units {
    async fn receive(&mut self) -> anyhow::Result<Bytes> {
        Ok(self
            .received
            .insert(self.consumer.receive().await?)
            .take_body())
    }

    /// The commit reports a refusal of any step, so their own answers are dropped.
    async fn commit(&mut self, put: Option<(usize, Bytes)>) -> anyhow::Result<()> {
        let mut unit = self.queues[0].client().begin();
        if let Some(delivery) = self.received.take() {
            drop(unit.ack(delivery));
        }
        if let Some((queue, body)) = put {
            drop(unit.put_pipelined(&self.queues[queue], body).await?);
        }
        Ok(unit.commit().await?)
    }
}
