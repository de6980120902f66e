//! The workloads that hold keelmq against the machine, or against itself at rest.

use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use keelmq_client::Message;
use keelmq_harness::{BrokerProcess, FlashSale, numbered_body};
use tokio::try_join;

use crate::contest::warm_up;
use crate::loads::{BANDWIDTH, LARGE, P50, P99, RATE, SMALL, latencies, paced, through};
use crate::report::Bound::{AtLeast, AtMost};
use crate::report::Report;
use crate::systems::{Keelmq, KeelmqSender, QUEUE, System, WINDOW};
use crate::traffic::{Traffic, end};
use crate::{Setup, limits};

const BACKLOG_BYTES: usize = 512 << 20;
const BYSTANDERS_PER_SECOND: u32 = 1000;

pub async fn non_persistent(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    const INTERVAL: Duration = Duration::from_micros(500);
    let keelmq = setup.keelmq().await?;
    let open = async || {
        keelmq_client::connect(keelmq.broker.socket())
            .await?
            .queue(QUEUE)
            .await
    };
    let (queue, mut consumer) = (open().await?, open().await?.consume().await?);
    for _ in 0..setup.rounds {
        let (traffic, mut due, mut waits) = (
            Traffic::lasting(SMALL, setup.length),
            Instant::now(),
            Vec::new(),
        );
        while let Some(body) = traffic.next_body() {
            due += INTERVAL;
            limits::spin_until(due);
            let (_, (delivery, wait)) =
                try_join!(queue.put(Message::new(body).non_persistent()), async {
                    consumer
                        .receive()
                        .await
                        .map(|delivery| (delivery, due.elapsed()))
                })?;
            waits.push(wait);
            traffic.note_arrival(delivery.body())?;
            delivery.ack().await?;
        }
        report.add(Keelmq::NAME, latencies(waits));
        report.add("round trip", [(P50, limits::unix_round_trip(INTERVAL)?)]);
    }
    report.hold(
        "round trips at p50",
        report.median(Keelmq::NAME, P50) / report.median("round trip", P50),
        AtMost(2.0),
    );
    Ok(())
}

/// The engine does one thing at a time, so this share bounds what more cores can give.
pub async fn lock_share(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    const SHARE: &str = "% of its CPU time under the lock";
    let keelmq = setup.keelmq().await?;
    warm_up(setup, &keelmq).await?;
    let admin = keelmq.broker.connect().await?;
    let busy_time = async || {
        let status: serde_json::Value = serde_json::from_str(&admin.status().await?)?;
        status["busy_time"]
            .as_f64()
            .context("the status has no busy time")
    };
    for _ in 0..setup.rounds {
        let before = busy_time().await?;
        let cpu = keelmq.cpu_time()?;
        let readings = through(&keelmq, Traffic::lasting(SMALL, setup.length)).await?;
        let cpu = (keelmq.cpu_time()? - cpu).as_secs_f64();
        report.add(Keelmq::NAME, readings);
        report.add(
            Keelmq::NAME,
            [(SHARE, 100.0 * (busy_time().await? - before) / cpu)],
        );
    }
    report.hold(
        SHARE,
        report.median(Keelmq::NAME, SHARE),
        AtMost(100.0 / 3.0),
    );
    Ok(())
}

/// Drains a backlog that is in neither the page cache nor the broker's own.
pub async fn cold(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    for round in 0..2 * setup.rounds {
        let (mut keelmq, traffic) = (
            setup.keelmq().await?,
            Traffic::of_count(LARGE, BACKLOG_BYTES / LARGE),
        );
        let mut sender = keelmq.sender().await?;
        traffic.produce(&mut *sender, WINDOW).await?;
        end(&mut *sender).await?;
        keelmq.broker.kill_and_restart()?;
        let mut files: Vec<PathBuf> = std::fs::read_dir(keelmq.broker.data().join("log"))?
            .map(|entry| Ok(entry?.path()))
            .collect::<std::io::Result<_>>()?;
        files.sort();
        // The spares at the end were never written, and read faster than any disk.
        files.retain(|file| file.metadata().is_ok_and(|file| file.len() >= 1 << 20));
        files.truncate(BACKLOG_BYTES / (16 << 20));
        // A read can warm the cache of a virtual machine's host, so each side has a backlog of its own.
        if round % 2 == 0 {
            report.add("disk", [(BANDWIDTH, limits::read_bandwidth(&files)?)]);
            continue;
        }
        limits::evict(&files)?;
        let started = Instant::now();
        traffic
            .consume(&mut *keelmq.receiver().await?, drop)
            .await?;
        report.add(
            Keelmq::NAME,
            [(
                BANDWIDTH,
                (BACKLOG_BYTES >> 20) as f64 / started.elapsed().as_secs_f64(),
            )],
        );
    }
    report.hold(
        "share of the disk's rate",
        report.median(Keelmq::NAME, BANDWIDTH) / report.median("disk", BANDWIDTH),
        AtLeast(0.5),
    );
    Ok(())
}

/// What small messages suffer while a very long one is put, and while the log is compacted.
pub async fn bystander(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    for _ in 0..setup.rounds {
        let keelmq = setup.keelmq().await?;
        let broker = &keelmq.broker;
        broker.mqsc("ALTER QMGR MAXMSGL(100MB)\nDEFINE QLOCAL(KEPT)\nDEFINE QLOCAL(GONE) MAXMSGL(100MB) MAXDEPTH(99999)").await?;
        // A new folder's spare files are still being zeroed, which would raise the latency at rest.
        warm_up(setup, &keelmq).await?;
        // The disk may still be discarding the last round's files.
        tokio::time::sleep(Duration::from_secs(2)).await;
        let at_rest = async {
            let started = Instant::now();
            tokio::time::sleep(setup.length * 8 / 10).await;
            Ok(started..Instant::now())
        };
        report.add("at rest", beside(&keelmq, setup.length, at_rest).await?);
        report.add(
            "a sync on a busy disk",
            [(P99, limits::crowded_sync(&setup.scratch)?)],
        );
        tokio::time::sleep(setup.length / 2).await;
        let largest = put_largest(broker.address().to_owned(), numbered_body(1, 100 << 20));
        report.add(
            "beside 100 MB",
            beside(&keelmq, 2 * setup.length, largest).await?,
        );
        scatter(broker).await?;
        report.add(
            "beside compaction",
            beside(&keelmq, 3 * setup.length, compact(broker)).await?,
        );
    }
    for busy in ["beside 100 MB", "beside compaction"] {
        let beyond = report.median(busy, P99) - report.median("a sync on a busy disk", P99);
        report.hold(
            format!("p99 {busy}, less the disk's own, as a ratio to that at rest"),
            beyond / report.median("at rest", P99),
            AtMost(2.0),
        );
    }
    Ok(())
}

/// The latencies of the small messages that were due in the time that `work` returns.
async fn beside(
    keelmq: &Keelmq,
    length: Duration,
    work: impl Future<Output = anyhow::Result<Range<Instant>>>,
) -> anyhow::Result<crate::loads::Readings> {
    let (waits, busy) = try_join!(paced(keelmq, SMALL, BYSTANDERS_PER_SECOND, length), async {
        tokio::time::sleep(length / 10).await;
        work.await
    })?;
    ensure!(
        waits.last().is_some_and(|(due, _)| *due >= busy.end),
        "the other work outlasted the round: raise --seconds"
    );
    let waits: Vec<Duration> = waits
        .into_iter()
        .filter(|(due, _)| busy.contains(due))
        .map(|(_, wait)| wait)
        .collect();
    ensure!(
        !waits.is_empty(),
        "no small message was due during the other work"
    );
    Ok(latencies(waits))
}

/// From a thread of its own, as another application would.
async fn put_largest(address: String, body: bytes::Bytes) -> anyhow::Result<Range<Instant>> {
    tokio::task::spawn_blocking(move || {
        let queue = keelmq_client::blocking::connect(address)?.queue("GONE")?;
        let started = Instant::now();
        queue.put(body)?;
        Ok(started..Instant::now())
    })
    .await?
}

/// Leaves a log in which every fifth message outlives the rest.
async fn scatter(broker: &BrokerProcess) -> anyhow::Result<()> {
    let client = broker.connect().await?;
    let (mut kept, mut gone) = (
        KeelmqSender::new(&client.queue("KEPT").await?).await?,
        KeelmqSender::new(&client.queue("GONE").await?).await?,
    );
    for _ in 0..BACKLOG_BYTES / (50 * LARGE) {
        Traffic::of_count(LARGE, 10)
            .produce(&mut kept, WINDOW)
            .await?;
        Traffic::of_count(LARGE, 40)
            .produce(&mut gone, WINDOW)
            .await?;
    }
    Ok(())
}

/// It lasts until the log has shrunk to three quarters of the backlog's size.
async fn compact(broker: &BrokerProcess) -> anyhow::Result<Range<Instant>> {
    let size = || -> std::io::Result<u64> {
        Ok(std::fs::read_dir(broker.data().join("log"))?
            .filter_map(|entry| entry.ok()?.metadata().ok())
            .map(|file| file.len())
            .sum())
    };
    broker.mqsc("CLEAR QLOCAL(GONE)").await?;
    let started = Instant::now();
    let shrinking = async {
        while size()? > BACKLOG_BYTES as u64 * 3 / 4 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(started..Instant::now())
    };
    tokio::time::timeout(Duration::from_secs(30), shrinking)
        .await
        .context("the log was not compacted")?
}

pub async fn sale(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    let sale = FlashSale {
        orders: setup.orders,
    }
    .run(&mut BrokerProcess::start(
        &setup.binary,
        &setup.scratch,
        &[],
    )?)
    .await?;
    let counts = [
        ("offered", sale.offered),
        ("accepted", sale.accepted),
        ("refused with 2053", sale.refused),
        ("in doubt at the kill", sale.in_doubt),
        ("drained", sale.drained),
    ];
    report.add("orders", counts.map(|(unit, count)| (unit, count as f64)));
    report.add(
        "put",
        [
            (P50, sale.put_p50.as_micros() as f64),
            (P99, sale.put_p99.as_micros() as f64),
        ],
    );
    report.add(
        "broker",
        [
            ("ms to restart", sale.restart.as_millis() as f64),
            (crate::loads::PEAK, sale.peak_mib),
        ],
    );
    report.add(
        "drain",
        [(RATE, sale.drained as f64 / sale.drain.as_secs_f64())],
    );
    // A broker that falls behind shows it as a growing wait, since the orders come on time regardless.
    report.hold(
        "seconds behind at p99",
        sale.put_p99.as_secs_f64(),
        AtMost(1.0),
    );
    Ok(())
}
