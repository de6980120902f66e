//! What the benchmark asks of a broker, and the loads that it builds from that.

use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use keelmq_harness::{Memory, numbered_body};

/// The puts that a pipelining producer has in flight.
pub const WINDOW: usize = 256;
const BACKLOG: u64 = 300_000;
const WARM_UP_BYTES: u64 = 200 << 20;

/// When a producer stops sending.
#[derive(Debug, Clone, Copy)]
pub enum Until {
    Time(Instant),
    Count(u64),
}

impl Until {
    pub fn allows(self, sent: u64) -> bool {
        match self {
            Self::Time(end) => Instant::now() < end,
            Self::Count(count) => sent < count,
        }
    }
}

/// A broker with one queue, which syncs before it answers.
pub trait System {
    /// Connects, and returns a producer that keeps `window` puts in flight and counts those confirmed.
    async fn producer(
        &self,
        body: Bytes,
        window: usize,
    ) -> anyhow::Result<impl FnOnce(Until) -> Task + use<Self>>;
    /// Connects, and returns a consumer that acknowledges, and counts until it meets an empty body.
    async fn consumer(&self) -> anyhow::Result<Task>;
    async fn get_one(&self) -> anyhow::Result<Bytes>;
    async fn empty(&mut self) -> anyhow::Result<()>;
    fn kill(&mut self) -> anyhow::Result<()>;
    async fn start_again(&mut self) -> anyhow::Result<()>;
    fn memory(&self) -> anyhow::Result<Memory>;
}

/// Work that yields a count of messages.
pub type Task = futures_util::future::BoxFuture<'static, anyhow::Result<u64>>;

#[derive(Debug, Clone, Copy)]
pub enum Load {
    /// Each connection waits for one 1 KiB put at a time.
    Puts { connections: usize },
    /// One pipelining producer and one consumer. The clock stops at the last acknowledgement.
    Through { size: usize },
}

impl Load {
    /// Returns messages a second.
    pub async fn run(self, system: &impl System, length: Duration) -> anyhow::Result<f64> {
        let (count, elapsed) = match self {
            Self::Puts { connections } => {
                let mut producers = Vec::new();
                for _ in 0..connections {
                    producers.push(system.producer(numbered_body(1, 1 << 10), 1).await?);
                }
                let started = Instant::now();
                let tasks = tokio::task::JoinSet::from_iter(
                    producers.into_iter().map(|producer| producer(Until::Time(started + length))),
                );
                (tasks.join_all().await.into_iter().sum::<anyhow::Result<u64>>()?, started.elapsed())
            }
            Self::Through { size } => through(system, size, |started| Until::Time(started + length)).await?,
        };
        Ok(count as f64 / elapsed.as_secs_f64())
    }
}

async fn through(
    system: &impl System,
    size: usize,
    until: impl FnOnce(Instant) -> Until,
) -> anyhow::Result<(u64, Duration)> {
    let producer = system.producer(numbered_body(1, size), WINDOW).await?;
    let ender = system.producer(Bytes::new(), 1).await?;
    let consumer = tokio::spawn(system.consumer().await?);
    let started = Instant::now();
    let put = tokio::spawn(producer(until(started))).await??;
    ender(Until::Count(1)).await?;
    let got = consumer.await??;
    ensure!(put == got, "{put} messages went in, and {got} came out");
    Ok((got, started.elapsed()))
}

pub async fn warm_up(system: &impl System) -> anyhow::Result<()> {
    through(system, 40 << 10, |_| Until::Count(WARM_UP_BYTES / (40 << 10))).await.map(drop)
}

#[derive(Debug, Clone, Copy)]
pub struct Backlog {
    pub filled: Memory,
    pub restarted: Memory,
    pub first_get: Duration,
}

pub async fn backlog(mut system: impl System) -> anyhow::Result<Backlog> {
    let body = numbered_body(1, 1 << 10);
    system.producer(body.clone(), WINDOW).await?(Until::Count(BACKLOG)).await?;
    let filled = system.memory()?;
    system.kill()?;
    let started = Instant::now();
    system.start_again().await?;
    ensure!(system.get_one().await? == body, "the first message changed");
    Ok(Backlog { first_get: started.elapsed(), filled, restarted: system.memory()? })
}
