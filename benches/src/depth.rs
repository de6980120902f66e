//! What size costs: a very deep queue, a very long message, and very many queues and connections.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use keelmq_client::{MessageId, Queue};
use keelmq_harness::{BrokerProcess, numbered_body};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::JoinSet;

use crate::loads::{PEAK, RESTART};
use crate::report::Bound::AtMost;
use crate::report::{Report, percentile};
use crate::systems::{Keelmq, KeelmqSender};
use crate::traffic::Traffic;

const DEPTH: usize = 2_000_000;
const SAMPLES: usize = 500;
const BODY: usize = 100;
const CONNECTIONS: usize = 5000;

pub async fn measure(binary: &Path, scratch: &Path, report: &mut Report) -> anyhow::Result<()> {
    let mut broker = BrokerProcess::start(binary, scratch, &[])?;
    broker.mqsc("DEFINE QLOCAL(Q) MAXDEPTH(999999999)").await?;
    let queue = open(&broker).await?;
    // Concurrent puts are stored in the order of their ids. Plain gets take the first half.
    let mut ids = put_samples(&queue, 2 * SAMPLES).await?;
    ids.sort();
    let shallow = costs(&queue, &ids[SAMPLES..]).await?;

    // The messages to get by id lie all through the backlog, and are read from disk.
    let (mut ids, mut restarts, mut peak_mib) = (Vec::new(), [0.0; 2], 0.0_f64);
    for restart in &mut restarts {
        for _ in 0..SAMPLES / 2 {
            Traffic::of_count(BODY, DEPTH / SAMPLES)
                .produce(&mut KeelmqSender::new(&open(&broker).await?).await?, 1024)
                .await?;
            ids.extend(put_samples(&open(&broker).await?, 1).await?);
        }
        peak_mib = peak_mib.max(broker.memory()?.peak);
        *restart = time_restart(&mut broker)?;
    }
    let deep = costs(&open(&broker).await?, &ids).await?;
    for ((call, shallow), deep) in ["put", "get", "get by id"]
        .into_iter()
        .zip(shallow)
        .zip(deep)
    {
        report.add(call, [("µs when shallow", shallow), ("µs when deep", deep)]);
        report.hold(
            format!("{call}, as a ratio to its shallow cost"),
            deep / shallow,
            AtMost(2.0),
        );
    }
    let ([half, whole], peak_mib) = (restarts, peak_mib.max(broker.memory()?.peak));
    report.add(
        "restart",
        [
            ("ms at half the depth", half),
            ("ms at the whole depth", whole),
        ],
    );
    // Twice the depth in twice the time, with a tenth for noise.
    report.hold(
        "restart, as a ratio to that at half the depth",
        whole / half,
        AtMost(2.2),
    );
    let of_w5 = report.figures.iter().find(|figure| {
        (&*figure.workload, figure.subject, figure.unit) == ("W5", Keelmq::NAME, RESTART)
    });
    if let Some(of_w5) = of_w5.map(|figure| figure.median) {
        report.hold(
            "restart, as a ratio to that of W5",
            whole / of_w5,
            AtMost(7.0),
        );
    }
    report.hold(PEAK, peak_mib, AtMost(256.0));

    let mut broker = BrokerProcess::start(binary, scratch, &[])?;
    broker
        .mqsc("ALTER QMGR MAXMSGL(100MB)\nDEFINE QLOCAL(Q) MAXMSGL(100MB)")
        .await?;
    let largest = numbered_body(1, 100 << 20);
    open(&broker).await?.put(largest.clone()).await?;
    report.add(
        "restart",
        [("ms with a message of 100 MB", time_restart(&mut broker)?)],
    );
    ensure!(
        open(&broker)
            .await?
            .get()
            .await?
            .is_some_and(|got| *got.body() == largest),
        "the long message changed"
    );

    let broker = BrokerProcess::start(binary, scratch, &[])?;
    report.add(
        "5,000 connections",
        [
            ("ms for all", crowd(&broker).await?.as_millis() as f64),
            (PEAK, broker.memory()?.peak),
        ],
    );
    Ok(())
}

async fn open(broker: &BrokerProcess) -> anyhow::Result<Queue> {
    Ok(broker.connect().await?.queue("Q").await?)
}

fn time_restart(broker: &mut BrokerProcess) -> anyhow::Result<f64> {
    broker.kill()?;
    let started = Instant::now();
    broker
        .start_again()
        .map(|()| started.elapsed().as_millis() as f64)
}

async fn put_samples(queue: &Queue, count: usize) -> anyhow::Result<Vec<MessageId>> {
    Ok(
        futures_util::future::try_join_all((0..count).map(|_| queue.put(numbered_body(1, BODY))))
            .await?,
    )
}

async fn costs(queue: &Queue, ids: &[MessageId]) -> anyhow::Result<[f64; 3]> {
    let mut times = [const { Vec::new() }; 3];
    for id in ids {
        let started = Instant::now();
        queue.put(numbered_body(1, BODY)).await?;
        times[0].push(started.elapsed());
        for (times, get) in times[1..]
            .iter_mut()
            .zip([queue.get(), queue.get().message_id(*id)])
        {
            let started = Instant::now();
            get.await?.context("a message is missing")?.ack().await?;
            times.push(started.elapsed());
        }
    }
    Ok(times.map(|mut times| percentile(&mut times, 50)))
}

/// Every connection is open at once, and uses two queues of its own.
async fn crowd(broker: &BrokerProcess) -> anyhow::Result<Duration> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files.maximum,
            ..files
        },
    )?;
    broker
        .mqsc(
            &(0..2 * CONNECTIONS)
                .map(|number| format!("DEFINE QLOCAL(Q{number})\n"))
                .collect::<String>(),
        )
        .await?;
    let mut clients = Vec::new();
    for _ in 0..CONNECTIONS {
        clients.push(broker.connect().await?);
    }
    let started = Instant::now();
    let tasks = clients
        .iter()
        .cloned()
        .enumerate()
        .map(|(number, client)| async move {
            for name in [number, number + CONNECTIONS].map(|number| format!("Q{number}")) {
                let queue = client.queue(&name).await?;
                queue.put(name.clone()).await?;
                let got = queue.get().await?.context("a message is missing")?;
                ensure!(got.body() == &name, "{name} gave another queue's message");
                got.ack().await?;
            }
            Ok(())
        });
    JoinSet::from_iter(tasks)
        .join_all()
        .await
        .into_iter()
        .collect::<anyhow::Result<()>>()?;
    Ok(started.elapsed())
}
