//! How long one client's heavy operation delays another client.
//!
//! A bystander counts the messages of an idle queue, again and again. That needs the engine's lock and a thread of the
//! broker, and no disk, so its longest round trip shows the longest time for which either was kept from it.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;
use keelmq_client::{Client, Message, MessageId, Options, Queue};
use keelmq_harness::BrokerProcess;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};

use crate::Setup;
use crate::report::Bound::AtMost;
use crate::report::Report;

const TARGET_MS: f64 = 25.0;
const PAUSE_BETWEEN_ROUND_TRIPS: Duration = Duration::from_millis(2);
const BODY: &[u8] = &[b'x'; 100];
const PUTS_IN_FLIGHT: usize = 1024;
const PARKED_PER_QUEUE: usize = 4;
const DEFINE_DEEP: &str = "DEFINE QLOCAL(DEEP) MAXDEPTH(999999999)";

/// The full sizes, divided by `--scale-down`.
struct Sizes {
    messages: usize,
    queues: usize,
    subscribers: usize,
    publications: usize,
    /// At full size this is the default MAXUMSGS.
    unit: usize,
    /// The deliveries that a client holds when it disconnects.
    held: usize,
}

impl Sizes {
    fn divided_by(divisor: usize) -> Self {
        Self {
            messages: 2_000_000 / divisor,
            queues: 10_000 / divisor,
            subscribers: 1000 / divisor,
            publications: 1000 / divisor,
            unit: 10_000 / divisor,
            held: 200_000 / divisor,
        }
    }
}

pub async fn measure(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    let keelmq = setup.keelmq().await?;
    let broker = &keelmq.broker;
    broker
        .mqsc(&format!("DEFINE QLOCAL(IDLE)\n{DEFINE_DEEP}"))
        .await?;
    let mut run = Run {
        broker,
        sizes: Sizes::divided_by(setup.scale_down),
        length: setup.length,
        bystander: Bystander::start(broker.address().to_owned()),
        report,
    };
    run.watch_with_aftermath("at rest", async { Ok(()) })
        .await?;

    // The operations that follow these three run with all the objects and messages in place.
    run.define_objects().await?;
    let started = Instant::now();
    let last_id = run
        .watch("filling", fill(broker, run.sizes.messages, None))
        .await?;
    let time_to_fill = started.elapsed();
    run.get_by_id(last_id).await?;
    run.select().await?;

    run.inspect().await?;
    run.park().await?;
    run.publish().await?;
    run.commit().await?;
    run.disconnect().await?;
    run.empty_the_deep_queue().await?;
    run.expire(time_to_fill).await
}

struct Run<'a> {
    broker: &'a BrokerProcess,
    sizes: Sizes,
    /// Of a round of the other workloads.
    length: Duration,
    bystander: Bystander,
    report: &'a mut Report,
}

impl Run<'_> {
    /// Reports the bystander's longest delay while `operation` runs.
    async fn watch<T>(
        &mut self,
        name: &'static str,
        operation: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        self.bystander.take_longest_delay().await?;
        let result = operation.await.context(name)?;
        let delay = self.bystander.take_longest_delay().await?;
        self.report.hold(
            format!("longest delay in ms, {name}"),
            delay.as_secs_f64() * 1e3,
            AtMost(TARGET_MS),
        );
        Ok(result)
    }

    /// For an operation that the broker answers first, and finishes in the background.
    async fn watch_with_aftermath<T>(
        &mut self,
        name: &'static str,
        operation: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<()> {
        let aftermath = 2 * self.length;
        self.watch(name, async {
            operation.await?;
            tokio::time::sleep(aftermath).await;
            Ok(())
        })
        .await
    }

    async fn define_objects(&mut self) -> anyhow::Result<()> {
        let mut script = String::new();
        for number in 0..self.sizes.queues {
            script += &format!("DEFINE QLOCAL(Q{number}) BOQNAME(MISSING)\n");
        }
        for number in 0..self.sizes.subscribers {
            script += &format!("DEFINE SUB(S{number}) TOPICSTR('prices') DESTCLAS(MANAGED)\n");
        }
        self.watch("a long script", self.broker.mqsc(&script))
            .await?;
        Ok(())
    }

    async fn get_by_id(&mut self, id: MessageId) -> anyhow::Result<()> {
        let deep = open_deep(self.broker).await?;
        self.watch("the first get by id", async {
            let got = deep.get().message_id(id).await?;
            Ok(got.context("the message is missing")?.release().await?)
        })
        .await?;
        Ok(deep.client().close().await?)
    }

    async fn select(&mut self) -> anyhow::Result<()> {
        let deep = open_deep(self.broker).await?;
        deep.put(Message::new(BODY).typed_property("amount", 500))
            .await?;
        self.watch("a selector that matches only the last message", async {
            let got = deep.select("amount > 100").await?.get().await?;
            Ok(got.context("the message is missing")?.ack().await?)
        })
        .await?;
        Ok(deep.client().close().await?)
    }

    async fn inspect(&mut self) -> anyhow::Result<()> {
        for command in [
            "DISPLAY QLOCAL(*) ALL",
            "DISPLAY QSTATUS(*) ALL",
            "DUMP QMGR",
        ] {
            self.watch(command, self.broker.mqsc(command)).await?;
        }
        let admin = keelmq_client::connect(self.broker.socket()).await?;
        self.watch("status", async { Ok(admin.status().await?) })
            .await?;
        self.watch("/metrics", scrape_metrics(self.broker)).await
    }

    async fn park(&mut self) -> anyhow::Result<()> {
        let client = self.broker.connect().await?;
        let names: Vec<String> = (0..self.sizes.queues)
            .map(|number| format!("Q{number}"))
            .collect();
        self.watch_with_aftermath("parked messages with a missing BOQNAME", async {
            // A connection may have 256 queues open.
            for group in names.chunks(100) {
                try_join_all(group.iter().map(|name| park_on(&client, name))).await?;
            }
            Ok(())
        })
        .await?;

        let broker = self.broker;
        let parked = (names.len() * PARKED_PER_QUEUE) as u64;
        self.watch("defining that backout queue", async {
            broker
                .mqsc("DEFINE QLOCAL(MISSING) MAXDEPTH(999999999)")
                .await?;
            until_ready(&client.queue("MISSING").await?, parked).await
        })
        .await
    }

    async fn publish(&mut self) -> anyhow::Result<()> {
        let topic = self.broker.connect().await?.topic("prices").await?;
        let publications = (0..self.sizes.publications).map(|_| topic.publish(BODY));
        self.watch("publishing to all subscribers", async {
            Ok(try_join_all(publications).await?)
        })
        .await?;
        Ok(())
    }

    async fn commit(&mut self) -> anyhow::Result<()> {
        let deep = open_deep(self.broker).await?;
        let count = self.sizes.unit;
        self.watch("a unit of MAXUMSGS puts", async {
            let mut unit = deep.client().begin();
            for _ in 0..count {
                // The commit reports a refusal of any step.
                drop(unit.put_pipelined(&deep, BODY).await?);
            }
            Ok(unit.commit().await?)
        })
        .await?;
        self.watch("a unit of MAXUMSGS gets", async {
            let mut consumer = deep.consume().await?;
            let mut unit = deep.client().begin();
            for _ in 0..count {
                drop(unit.ack(consumer.receive().await?));
            }
            Ok(unit.commit().await?)
        })
        .await?;
        Ok(deep.client().close().await?)
    }

    async fn disconnect(&mut self) -> anyhow::Result<()> {
        let deep = open_deep(self.broker).await?;
        let mut consumer = deep.consume_with_prefetch(1024).await?;
        let mut held = Vec::new();
        for _ in 0..self.sizes.held {
            held.push(consumer.receive().await?);
        }
        self.watch_with_aftermath("a disconnect that holds many", async {
            Ok(deep.client().close().await?)
        })
        .await
    }

    async fn empty_the_deep_queue(&mut self) -> anyhow::Result<()> {
        self.watch_with_aftermath("CLEAR", self.broker.mqsc("CLEAR QLOCAL(DEEP)"))
            .await?;
        self.watch(
            "filling with an index by id",
            fill(self.broker, self.sizes.messages, None),
        )
        .await?;
        self.watch_with_aftermath(
            "DELETE PURGE",
            self.broker.mqsc("DELETE QLOCAL(DEEP) PURGE"),
        )
        .await?;
        self.broker.mqsc(DEFINE_DEEP).await?;
        Ok(())
    }

    /// All messages expire at one moment, which comes after the last put.
    async fn expire(&mut self, time_to_fill: Duration) -> anyhow::Result<()> {
        let deadline = Instant::now() + 2 * time_to_fill + self.length;
        let filling = fill(self.broker, self.sizes.messages, Some(deadline));
        self.watch("filling with an expiry", filling).await?;
        let deep = open_deep(self.broker).await?;
        self.watch("mass expiry", async {
            tokio::time::sleep_until(deadline.into()).await;
            // This get has the expired backlog in front of it.
            if let Some(not_yet_expired) = deep.get().await? {
                not_yet_expired.ack().await?;
            }
            until_ready(&deep, 0).await
        })
        .await
    }
}

async fn open_deep(broker: &BrokerProcess) -> anyhow::Result<Queue> {
    Ok(broker.connect().await?.queue("DEEP").await?)
}

/// Returns the id of the last message.
async fn fill(
    broker: &BrokerProcess,
    count: usize,
    expires_at: Option<Instant>,
) -> anyhow::Result<MessageId> {
    let deep = open_deep(broker).await?;
    let mut producer = deep.producer().await?;
    let mut in_flight = std::collections::VecDeque::new();
    for _ in 0..count {
        let mut message = Message::new(BODY);
        if let Some(deadline) = expires_at {
            let left = deadline.saturating_duration_since(Instant::now());
            message = message.expiry(left.max(Duration::from_millis(1)));
        }
        if in_flight.len() == PUTS_IN_FLIGHT {
            in_flight.pop_front().expect("it is full").await?;
        }
        in_flight.push_back(producer.send(message).await?);
    }
    let last_id = try_join_all(in_flight)
        .await?
        .pop()
        .context("nothing was put")?;
    // DELETE refuses a queue that is open.
    deep.client().close().await?;
    Ok(last_id)
}

async fn park_on(client: &Client, name: &str) -> anyhow::Result<()> {
    let queue = client.queue(name).await?;
    for _ in 0..PARKED_PER_QUEUE {
        queue.put(BODY).await?;
        let got = queue.get().await?.context("the message is missing")?;
        got.reject("poison").await?;
    }
    Ok(())
}

async fn until_ready(queue: &Queue, count: u64) -> anyhow::Result<()> {
    while queue.depths().await?.ready != count {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

async fn scrape_metrics(broker: &BrokerProcess) -> anyhow::Result<()> {
    let log = broker.log();
    let (_, rest) = log
        .split_once("The console is at http://")
        .context("the log names no HTTP port")?;
    let (address, _) = rest
        .split_once('/')
        .context("the console's address has no end")?;
    let mut socket = TcpStream::connect(address).await?;
    let request = format!("GET /metrics HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n");
    socket.write_all(request.as_bytes()).await?;
    let mut answer = String::new();
    socket.read_to_string(&mut answer).await?;
    ensure!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    Ok(())
}

/// It has a thread of its own, so that the work of making the load is not taken for a delay by the broker.
struct Bystander {
    questions: mpsc::Sender<oneshot::Sender<Duration>>,
}

impl Bystander {
    /// The thread ends when this is dropped.
    fn start(address: String) -> Self {
        let (questions, asked) = mpsc::channel(1);
        std::thread::spawn(move || {
            if let Err(error) = make_round_trips(&address, asked) {
                eprintln!("The bystander stopped: {error:#}");
            }
        });
        Self { questions }
    }

    /// The longest round trip since the last call, including one that is under way now.
    async fn take_longest_delay(&self) -> anyhow::Result<Duration> {
        let (question, answer) = oneshot::channel();
        self.questions
            .send(question)
            .await
            .context("the bystander has stopped")?;
        answer.await.context("the bystander has stopped")
    }
}

#[tokio::main(flavor = "current_thread")]
async fn make_round_trips(
    address: &str,
    mut asked: mpsc::Receiver<oneshot::Sender<Duration>>,
) -> anyhow::Result<()> {
    let client = Options::new().no_reconnect().connect(address).await?;
    let idle = client.queue("IDLE").await?;
    let mut longest = Duration::ZERO;
    loop {
        let started = Instant::now();
        let answer = idle.depths().await;
        longest = longest.max(started.elapsed());
        if asked.is_closed() {
            return Ok(());
        }
        answer?;
        if let Ok(question) = asked.try_recv() {
            _ = question.send(std::mem::take(&mut longest));
        }
        tokio::time::sleep(PAUSE_BETWEEN_ROUND_TRIPS).await;
    }
}
