//! How long a client's puts stop when a group's leader is killed or falls silent, with and without a backlog.

use std::time::{Duration, Instant};

use bytes::Bytes;
use keelmq_client::Queue;
use keelmq_harness::{GroupProcess, Signal};

use crate::Setup;
use crate::loads::SMALL;
use crate::report::Bound::AtMost;
use crate::report::Report;
use crate::systems::{KeelmqGroup, KeelmqSender, QUEUE, Sender, WINDOW};

const BACKLOG: usize = 1_000_000;
const AFTER_KILL: &str = "s after SIGKILL";
const AFTER_SILENCE: &str = "s after SIGSTOP";
const AFTER_SWITCH: &str = "s at a switch";

pub async fn measure(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    let mut group = KeelmqGroup::start(&setup.binary, &setup.scratch)
        .await?
        .group;
    let queue = group.connect().await?.queue(QUEUE).await?;
    for (subject, backlog) in [("empty", 0), ("backlog", BACKLOG / setup.scale_down)] {
        fill(&queue, backlog).await?;
        let mut worst = [0.0_f64; 2];
        for _ in 0..setup.rounds {
            let killed = outage(&mut group, &queue, Signal::KILL).await?;
            let silent = outage(&mut group, &queue, Signal::STOP).await?;
            let switched = switch(&group, &queue).await?;
            report.add(
                subject,
                [
                    (AFTER_KILL, killed),
                    (AFTER_SILENCE, silent),
                    (AFTER_SWITCH, switched),
                ],
            );
            worst = [worst[0].max(killed), worst[1].max(silent)];
        }
        report.hold(
            format!("{subject}: most {AFTER_KILL}"),
            worst[0],
            AtMost(3.0),
        );
        report.hold(
            format!("{subject}: most {AFTER_SILENCE}"),
            worst[1],
            AtMost(6.0),
        );
    }
    Ok(())
}

async fn fill(queue: &Queue, count: usize) -> anyhow::Result<()> {
    let mut sender = KeelmqSender::new(queue).await?;
    let body = Bytes::from(vec![0; SMALL]);
    for sent in 0..count + WINDOW {
        if sent >= WINDOW {
            sender.confirm().await?;
        }
        if sent < count {
            sender.send(body.clone()).await?;
        }
    }
    Ok(())
}

/// The seconds from the signal to the next confirmed put.
async fn outage(group: &mut GroupProcess, queue: &Queue, signal: Signal) -> anyhow::Result<f64> {
    let leader = group.until_in_sync().await?;
    queue.put("before").await?;
    let started = Instant::now();
    group.members[leader].signal(signal)?;
    // A signal takes effect a moment after it is sent.
    tokio::time::sleep(Duration::from_millis(10)).await;
    queue.put("after").await?;
    let took = started.elapsed();
    group.members[leader].kill_and_restart()?;
    Ok(took.as_secs_f64())
}

/// The seconds that the slowest put takes during a switch.
async fn switch(group: &GroupProcess, queue: &Queue) -> anyhow::Result<f64> {
    group.until_in_sync().await?;
    let sockets = group.sockets();
    let switching = tokio::spawn(async move {
        keelmq_client::Options::new()
            .switch_leader(sockets, None)
            .await
    });
    let mut slowest = Duration::ZERO;
    while !switching.is_finished() {
        let started = Instant::now();
        queue.put("during").await?;
        slowest = slowest.max(started.elapsed());
    }
    switching.await??;
    Ok(slowest.as_secs_f64())
}
