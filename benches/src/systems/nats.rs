//! NATS JetStream with `sync_interval: always`: a work queue on file storage, and a pull consumer.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use async_nats::jetstream::consumer::{PullConsumer, pull};
use async_nats::jetstream::context::PublishAckFuture;
use async_nats::jetstream::message::Acker;
use async_nats::jetstream::{self, stream};
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;

use super::server::{Server, cpu_time, free_port};
use super::{PREFETCH, Receiver, Sender, System};

const STREAM: &str = "bench";
const CONSUMER: &str = "workers";
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Nats {
    /// Clients use this node, which has the stream's leader.
    server: Server,
    other_nodes: Vec<Server>,
}

impl Nats {
    /// Several servers make one cluster.
    pub async fn start(mut servers: Vec<Server>) -> anyhow::Result<Self> {
        let ports = servers
            .iter()
            .map(|_| free_port())
            .collect::<Result<Vec<_>, _>>()?;
        let routes: Vec<_> = ports
            .iter()
            .map(|port| format!("nats://127.0.0.1:{port}"))
            .collect();
        for (index, server) in servers.iter_mut().enumerate() {
            let (port, folder) = (server.port, server.folder());
            let mut settings = format!(
                "server_name: n{index}\nlisten: 127.0.0.1:{port}\njetstream {{ store_dir: {folder:?}, sync_interval: always }}\n"
            );
            if routes.len() > 1 {
                settings += &format!(
                    "cluster {{ name: bench, listen: 127.0.0.1:{}, routes: {routes:?} }}\n",
                    ports[index]
                );
            }
            std::fs::write(folder.join("nats.conf"), settings)?;
            server.command.arg("--config").arg(folder.join("nats.conf"));
            server.start(connect).await?;
        }
        let queue = stream::Config {
            name: STREAM.into(),
            retention: stream::RetentionPolicy::WorkQueue,
            storage: stream::StorageType::File,
            num_replicas: servers.len(),
            ..Default::default()
        };
        let workers = pull::Config {
            durable_name: Some(CONSUMER.into()),
            max_ack_pending: PREFETCH as i64,
            ack_wait: PATIENCE,
            ..Default::default()
        };
        // A new cluster refuses streams, or does not answer, until it has elected a leader of its own.
        let mut context = connect(servers[0].port).await?;
        context.set_timeout(Duration::from_secs(2));
        let started = std::time::Instant::now();
        let stream = loop {
            match context.create_stream(queue.clone()).await {
                Err(_) if started.elapsed() < PATIENCE => {
                    tokio::time::sleep(Duration::from_millis(100)).await
                }
                made => break made?,
            }
        };
        stream.create_consumer(workers).await?;
        let leader = stream
            .get_info()
            .await?
            .cluster
            .and_then(|cluster| cluster.leader);
        let index = (0..servers.len()).position(|index| leader == Some(format!("n{index}")));
        Ok(Self {
            server: servers.remove(index.unwrap_or(0)),
            other_nodes: servers,
        })
    }
}

async fn connect(port: u16) -> anyhow::Result<jetstream::Context> {
    let options = async_nats::ConnectOptions::new().request_timeout(Some(PATIENCE));
    let mut context = jetstream::new(options.connect(format!("127.0.0.1:{port}")).await?);
    context.set_timeout(PATIENCE);
    Ok(context)
}

#[async_trait(?Send)]
impl System for Nats {
    fn name(&self) -> &'static str {
        "NATS"
    }

    fn pid(&self) -> u32 {
        self.server.pid()
    }

    fn cpu_time(&self) -> anyhow::Result<Duration> {
        self.other_nodes
            .iter()
            .chain([&self.server])
            .map(|node| cpu_time(node.pid()))
            .sum()
    }

    fn kill(&mut self) -> anyhow::Result<()> {
        self.server.kill()
    }

    async fn start_again(&mut self) -> anyhow::Result<()> {
        self.server.start(connect).await
    }

    async fn sender(&self) -> anyhow::Result<Box<dyn Sender>> {
        Ok(Box::new(Publisher {
            context: connect(self.server.port).await?,
            in_flight: VecDeque::new(),
        }))
    }

    async fn receiver(&self) -> anyhow::Result<Box<dyn Receiver>> {
        let consumer: PullConsumer = connect(self.server.port)
            .await?
            .get_consumer_from_stream(CONSUMER, STREAM)
            .await?;
        let messages = consumer
            .stream()
            .max_messages_per_batch(PREFETCH)
            .messages()
            .await?;
        Ok(Box::new(Puller {
            messages,
            last: None,
        }))
    }
}

struct Publisher {
    context: jetstream::Context,
    in_flight: VecDeque<PublishAckFuture>,
}

#[async_trait(?Send)]
impl Sender for Publisher {
    async fn send(&mut self, body: Bytes) -> anyhow::Result<()> {
        self.in_flight
            .push_back(self.context.publish(STREAM, body).await?);
        Ok(())
    }

    async fn confirm(&mut self) -> anyhow::Result<()> {
        ensure!(
            !self
                .in_flight
                .pop_front()
                .context("no put is in flight")?
                .await?
                .duplicate,
            "a put was dropped"
        );
        Ok(())
    }
}

struct Puller {
    messages: pull::Stream,
    last: Option<Acker>,
}

#[async_trait(?Send)]
impl Receiver for Puller {
    async fn receive(&mut self) -> anyhow::Result<Bytes> {
        if let Some(last) = self.last.take() {
            last.ack().await.map_err(|error| anyhow!(error))?;
        }
        let (message, acker) = self
            .messages
            .next()
            .await
            .context("the consumer ended")??
            .split();
        self.last = Some(acker);
        Ok(message.payload)
    }

    /// The server takes acknowledgements in order, so its answer to the last stands for all.
    async fn finish(&mut self) -> anyhow::Result<()> {
        self.last
            .take()
            .context("nothing was received")?
            .double_ack()
            .await
            .map_err(|error| anyhow!(error))
    }
}
