//! What subscribers cost a publication: those that get it, and those that do not.

use std::path::Path;
use std::time::{Duration, Instant};

use keelmq_harness::{BrokerProcess, numbered_body};

use crate::keelmq::produce;
use crate::system::Until;

const SEGMENT: u64 = 16 << 20;
const UNRELATED: usize = 100_000;
const ROUNDS: usize = 7;

pub struct Topics {
    /// The log's growth for each publication of 40 KiB, with 1 durable subscriber and with 100.
    pub bytes: [f64; 2],
    /// The median time for 20,000 pipelined publications of 100 bytes, without and with the unrelated subscriptions.
    pub times: [Duration; 2],
}

pub async fn measure(binary: &Path, scratch: &Path) -> anyhow::Result<Topics> {
    let bytes = [bytes_written(binary, scratch, 1).await?, bytes_written(binary, scratch, 100).await?];
    let brokers = [with_subscribers(binary, scratch, 1).await?, with_subscribers(binary, scratch, 1).await?];
    brokers[1].mqsc("DEFINE QLOCAL(OTHER)").await?;
    for first in (0..UNRELATED).step_by(5000) {
        let filter = |number: usize| {
            [format!("sales/{number}"), format!("+/{number}/#"), format!("sales/eu/{number}/+")][number % 3]
                .clone()
        };
        let script: String = (first..first + 5000)
            .map(|number| format!("DEFINE SUB(U{number}) TOPICSTR('{}') DEST(OTHER)\n", filter(number)))
            .collect();
        brokers[1].mqsc(&script).await?;
    }
    let mut times = [const { Vec::new() }; 2];
    for _ in 0..ROUNDS {
        for (broker, times) in brokers.iter().zip(&mut times) {
            let started = Instant::now();
            publish(broker, 100, 256, 20_000).await?;
            times.push(started.elapsed());
        }
    }
    Ok(Topics { bytes, times: times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1) })
}

async fn with_subscribers(binary: &Path, scratch: &Path, count: usize) -> anyhow::Result<BrokerProcess> {
    let broker = BrokerProcess::start(binary, scratch, &[])?;
    broker
        .mqsc(
            &(0..count)
                .map(|number| format!("DEFINE SUB(S{number}) TOPICSTR('sales/eu/#') DESTCLAS(MANAGED)\n"))
                .collect::<String>(),
        )
        .await?;
    Ok(broker)
}

async fn publish(broker: &BrokerProcess, size: usize, in_flight: usize, count: u64) -> anyhow::Result<()> {
    let topic = broker.connect().await?.topic("sales/eu/results").await?;
    produce(topic.as_queue().clone(), numbered_body(1, size), in_flight, Until::Count(count)).await.map(drop)
}

async fn bytes_written(binary: &Path, scratch: &Path, subscribers: usize) -> anyhow::Result<f64> {
    const COUNT: u64 = 200;
    let broker = with_subscribers(binary, scratch, subscribers).await?;
    let admin = keelmq_client::connect(broker.socket()).await?;
    let end_of_log =
        async || admin.hold_log().await.map(|log| u64::from(log.last) * SEGMENT + u64::from(log.end));
    let before = end_of_log().await?;
    publish(&broker, 40 << 10, 1, COUNT).await?;
    Ok((end_of_log().await? - before) as f64 / COUNT as f64)
}
