//! What size costs: a very deep queue, a very long message, and very many queues and connections.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use keelmq_client::{MessageId, Queue};
use keelmq_harness::{BrokerProcess, numbered_body};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::JoinSet;

use crate::keelmq::produce;
use crate::system::Until;

const DEPTH: u64 = 2_000_000;
const SAMPLES: usize = 500;
const BODY: usize = 100;
const CONNECTIONS: usize = 5000;

pub struct Depth {
    /// The median times of a put, a get with its acknowledgement, and the same by id.
    pub shallow: [Duration; 3],
    pub deep: [Duration; 3],
    pub peak_mib: f64,
    /// At half the depth, and at all of it.
    pub restarts: [Duration; 2],
    pub restart_with_largest: Duration,
    pub crowd: Duration,
    pub crowd_mib: f64,
}

pub async fn measure(binary: &Path, scratch: &Path) -> anyhow::Result<Depth> {
    let mut broker = BrokerProcess::start(binary, scratch, &[])?;
    broker.mqsc("DEFINE QLOCAL(Q) MAXDEPTH(999999999)").await?;
    let queue = open(&broker).await?;
    // Concurrent puts are stored in the order of their ids. Plain gets take the first half.
    let mut ids = put_samples(&queue, 2 * SAMPLES).await?;
    ids.sort();
    let shallow = costs(&queue, &ids[SAMPLES..]).await?;

    // The messages to get by id lie all through the backlog, and are read from disk.
    let (mut ids, mut restarts, mut peak_mib) = (Vec::new(), [Duration::ZERO; 2], 0.0_f64);
    for restart in &mut restarts {
        for _ in 0..SAMPLES / 2 {
            produce(open(&broker).await?, numbered_body(1, BODY), 1024, Until::Count(DEPTH / SAMPLES as u64))
                .await?;
            ids.extend(put_samples(&open(&broker).await?, 1).await?);
        }
        peak_mib = peak_mib.max(broker.memory()?.peak);
        *restart = time_restart(&mut broker)?;
    }
    let deep = costs(&open(&broker).await?, &ids).await?;
    peak_mib = peak_mib.max(broker.memory()?.peak);

    let mut broker = BrokerProcess::start(binary, scratch, &[])?;
    broker.mqsc("ALTER QMGR MAXMSGL(100MB)\nDEFINE QLOCAL(Q) MAXMSGL(100MB)").await?;
    let largest = numbered_body(1, 100 << 20);
    open(&broker).await?.put(largest.clone()).await?;
    let restart_with_largest = time_restart(&mut broker)?;
    ensure!(
        open(&broker).await?.get().await?.is_some_and(|got| *got.body() == largest),
        "the long message changed"
    );

    let broker = BrokerProcess::start(binary, scratch, &[])?;
    let crowd = crowd(&broker).await?;
    Ok(Depth {
        shallow,
        deep,
        peak_mib,
        restarts,
        restart_with_largest,
        crowd,
        crowd_mib: broker.memory()?.peak,
    })
}

async fn open(broker: &BrokerProcess) -> anyhow::Result<Queue> {
    Ok(broker.connect().await?.queue("Q").await?)
}

fn time_restart(broker: &mut BrokerProcess) -> anyhow::Result<Duration> {
    broker.kill()?;
    let started = Instant::now();
    broker.start_again().map(|()| started.elapsed())
}

async fn put_samples(queue: &Queue, count: usize) -> anyhow::Result<Vec<MessageId>> {
    Ok(futures_util::future::try_join_all((0..count).map(|_| queue.put(numbered_body(1, BODY)))).await?)
}

async fn costs(queue: &Queue, ids: &[MessageId]) -> anyhow::Result<[Duration; 3]> {
    let mut times = [const { Vec::new() }; 3];
    for id in ids {
        let started = Instant::now();
        queue.put(numbered_body(1, BODY)).await?;
        times[0].push(started.elapsed());
        for (times, get) in times[1..].iter_mut().zip([queue.get(), queue.get().message_id(*id)]) {
            let started = Instant::now();
            get.await?.context("a message is missing")?.ack().await?;
            times.push(started.elapsed());
        }
    }
    Ok(times.map(|mut times| *times.select_nth_unstable(ids.len() / 2).1))
}

/// Every connection is open at once, and uses two queues of its own.
async fn crowd(broker: &BrokerProcess) -> anyhow::Result<Duration> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    broker
        .mqsc(&(0..2 * CONNECTIONS).map(|number| format!("DEFINE QLOCAL(Q{number})\n")).collect::<String>())
        .await?;
    let mut clients = Vec::new();
    for _ in 0..CONNECTIONS {
        clients.push(broker.connect().await?);
    }
    let started = Instant::now();
    let tasks = clients.iter().cloned().enumerate().map(|(number, client)| async move {
        for name in [number, number + CONNECTIONS].map(|number| format!("Q{number}")) {
            let queue = client.queue(&name).await?;
            queue.put(name.clone()).await?;
            let got = queue.get().await?.context("a message is missing")?;
            ensure!(got.body() == &name, "{name} gave another queue's message");
            got.ack().await?;
        }
        Ok(())
    });
    JoinSet::from_iter(tasks).join_all().await.into_iter().collect::<anyhow::Result<()>>()?;
    Ok(started.elapsed())
}
