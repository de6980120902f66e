//! RabbitMQ with quorum queues, and publisher confirms or transactions.

use std::collections::VecDeque;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, Consumer, PublisherConfirm};
use tokio::net::TcpStream;

use super::amqp::Endpoint;
use super::server::{Server, cpu_time, free_port};
use super::{PREFETCH, Receiver, Sender, System, Transactor};

const QUEUE: &str = "bench";
const PERSISTENT: u8 = 2;
const ACKNOWLEDGE_EVERY: u64 = 64;

pub struct RabbitMq {
    /// Clients use this node. The queue is declared through it, so it has the queue's leader.
    server: Server,
    other_nodes: Vec<Server>,
    /// Erlang's name server. Left to itself, Erlang starts one that outlives the benchmark.
    _names: Server,
}

impl RabbitMq {
    /// Several servers make one cluster.
    pub async fn start(mut servers: Vec<Server>) -> anyhow::Result<Self> {
        let home = servers[0].folder();
        let mut names = Server::prepare("epmd", &home)?;
        names
            .command
            .args(["-address", "127.0.0.1", "-port", &names.port.to_string()]);
        names
            .start(async |port| Ok(TcpStream::connect(("127.0.0.1", port)).await?))
            .await?;
        for (index, server) in servers.iter_mut().enumerate() {
            let (port, folder) = (server.port, server.folder());
            let mut settings = format!(
                "listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1\n"
            );
            if index > 0 {
                settings += "cluster_formation.peer_discovery_backend = classic_config\n";
                for node in 0..=index {
                    settings += &format!(
                        "cluster_formation.classic_config.nodes.{node} = rabbit{node}@localhost\n"
                    );
                }
            }
            std::fs::write(folder.join("rabbitmq.conf"), settings)?;
            server.command.envs([
                // The nodes share Erlang's cookie through it.
                ("HOME", home.clone()),
                ("RABBITMQ_CONFIG_FILE", folder.join("rabbitmq.conf")),
                ("RABBITMQ_ENABLED_PLUGINS_FILE", folder.join("plugins")),
                ("RABBITMQ_LOG_BASE", folder.join("log")),
                ("RABBITMQ_MNESIA_BASE", folder.join("data")),
            ]);
            server.command.envs([
                ("ERL_EPMD_ADDRESS", "127.0.0.1"),
                ("ERL_EPMD_PORT", &names.port.to_string()),
                ("RABBITMQ_DIST_PORT", &free_port()?.to_string()),
                ("RABBITMQ_NODENAME", &format!("rabbit{index}@localhost")),
                // The start script then becomes the server, whose process is the one to measure.
                ("RUNNING_UNDER_SYSTEMD", "true"),
            ]);
            server.start(Link::open).await?;
        }
        Link::open(servers[0].port).await?.declare(QUEUE).await?;
        for server in &servers {
            ensure!(
                holds_replica(server)?,
                "a node of RabbitMQ has no replica of the queue"
            );
        }
        Ok(Self {
            server: servers.remove(0),
            other_nodes: servers,
            _names: names,
        })
    }
}

/// A quorum queue's replica is a folder whose name begins with its virtual host and its own name.
fn holds_replica(server: &Server) -> anyhow::Result<bool> {
    let mut folders = vec![server.folder().join("data")];
    while let Some(folder) = folders.pop() {
        for entry in std::fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with("2F_BEN") {
                return Ok(true);
            }
            if entry.file_type()?.is_dir() {
                folders.push(entry.path());
            }
        }
    }
    Ok(false)
}

#[async_trait(?Send)]
impl System for RabbitMq {
    fn name(&self) -> &'static str {
        "RabbitMQ"
    }

    fn pid(&self) -> u32 {
        self.server.pid()
    }

    fn cpu_time(&self) -> anyhow::Result<std::time::Duration> {
        self.other_nodes
            .iter()
            .chain([&self.server])
            .map(|node| cpu_time(node.pid()))
            .sum()
    }

    fn amqp_endpoint(&self) -> Option<Endpoint> {
        Some(Endpoint {
            address: format!("127.0.0.1:{}", self.server.port),
            login: Some(("guest", "guest")),
            queue: format!("/queues/{QUEUE}"),
        })
    }

    fn kill(&mut self) -> anyhow::Result<()> {
        self.server.kill()
    }

    async fn start_again(&mut self) -> anyhow::Result<()> {
        self.server.start(Link::open).await
    }

    async fn sender(&self) -> anyhow::Result<Box<dyn Sender>> {
        let link = Link::open(self.server.port).await?;
        link.channel.confirm_select(Default::default()).await?;
        Ok(Box::new(Publisher {
            link,
            in_flight: VecDeque::new(),
        }))
    }

    async fn receiver(&self) -> anyhow::Result<Box<dyn Receiver>> {
        Ok(Box::new(
            Link::open(self.server.port)
                .await?
                .consume(QUEUE, PREFETCH as u16)
                .await?,
        ))
    }

    async fn transactor(
        &self,
        from: usize,
        queues: usize,
    ) -> anyhow::Result<Option<Box<dyn Transactor>>> {
        let link = Link::open(self.server.port).await?;
        for number in 0..queues {
            link.declare(&format!("q{number}")).await?;
        }
        link.channel.tx_select().await?;
        Ok(Some(Box::new(link.consume(&format!("q{from}"), 32).await?)))
    }
}

struct Link {
    channel: Channel,
    _connection: Connection,
}

impl Link {
    async fn open(port: u16) -> anyhow::Result<Self> {
        let connection =
            Connection::connect(&format!("amqp://127.0.0.1:{port}/%2f"), Default::default())
                .await?;
        Ok(Self {
            channel: connection.create_channel().await?,
            _connection: connection,
        })
    }

    /// A classic queue confirms without a sync, so it does not compare.
    async fn declare(&self, queue: &str) -> anyhow::Result<()> {
        let mut arguments = FieldTable::default();
        arguments.insert(
            "x-queue-type".into(),
            AMQPValue::LongString("quorum".into()),
        );
        self.channel
            .queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments)
            .await?;
        Ok(())
    }

    async fn publish(&self, queue: &str, body: &[u8]) -> lapin::Result<PublisherConfirm> {
        let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
        self.channel
            .basic_publish(
                "".into(),
                queue.into(),
                Default::default(),
                body,
                properties,
            )
            .await
    }

    async fn consume(self, queue: &str, prefetch: u16) -> anyhow::Result<Subscriber> {
        self.channel.basic_qos(prefetch, Default::default()).await?;
        let consumer = self
            .channel
            .basic_consume(
                queue.into(),
                "".into(),
                Default::default(),
                Default::default(),
            )
            .await?;
        Ok(Subscriber {
            consumer,
            link: self,
            unacknowledged: None,
        })
    }
}

struct Publisher {
    link: Link,
    in_flight: VecDeque<PublisherConfirm>,
}

#[async_trait(?Send)]
impl Sender for Publisher {
    async fn send(&mut self, body: Bytes) -> anyhow::Result<()> {
        self.in_flight
            .push_back(self.link.publish(QUEUE, &body).await?);
        Ok(())
    }

    async fn confirm(&mut self) -> anyhow::Result<()> {
        ensure!(
            self.in_flight
                .pop_front()
                .context("no put is in flight")?
                .await?
                .is_ack(),
            "a put was refused"
        );
        Ok(())
    }
}

struct Subscriber {
    consumer: Consumer,
    link: Link,
    unacknowledged: Option<u64>,
}

impl Subscriber {
    async fn next(&mut self) -> anyhow::Result<Bytes> {
        let delivery = self.consumer.next().await.context("the consumer ended")??;
        self.unacknowledged = Some(delivery.delivery_tag);
        Ok(delivery.data.into())
    }

    async fn acknowledge(&mut self) -> lapin::Result<()> {
        let Some(tag) = self.unacknowledged.take() else {
            return Ok(());
        };
        self.link
            .channel
            .basic_ack(tag, BasicAckOptions { multiple: true })
            .await
    }
}

#[async_trait(?Send)]
impl Receiver for Subscriber {
    async fn receive(&mut self) -> anyhow::Result<Bytes> {
        if self
            .unacknowledged
            .is_some_and(|tag| tag % ACKNOWLEDGE_EVERY == 0)
        {
            self.acknowledge().await?;
        }
        self.next().await
    }

    /// AMQP does not confirm an acknowledgement. The close shows only that it has arrived.
    async fn finish(&mut self) -> anyhow::Result<()> {
        self.acknowledge().await?;
        Ok(self.link.channel.close(200, "done".into()).await?)
    }
}

#[async_trait(?Send)]
impl Transactor for Subscriber {
    async fn receive(&mut self) -> anyhow::Result<Bytes> {
        self.next().await
    }

    async fn commit(&mut self, put: Option<(usize, Bytes)>) -> anyhow::Result<()> {
        self.acknowledge().await?;
        if let Some((queue, body)) = put {
            self.link.publish(&format!("q{queue}"), &body).await?;
        }
        Ok(self.link.channel.tx_commit().await?)
    }
}
