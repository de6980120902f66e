//! One consumer that takes and acknowledges one message at a time, over HTTP and with the native client.

use std::time::Instant;

use anyhow::Context;
use bytes::Bytes;

use crate::Setup;
use crate::contest::warm_up;
use crate::loads::{RATE, SMALL};
use crate::report::Bound::AtLeast;
use crate::report::Report;
use crate::systems::{Keelmq, QUEUE, System, WINDOW};
use crate::traffic::Traffic;

const MESSAGES_PER_SECOND_OF_ROUND: usize = 2000;

pub async fn measure(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    let keelmq = setup.keelmq().await?;
    warm_up(setup, &keelmq).await?;
    let log = keelmq.broker.log();
    let url = log
        .split_whitespace()
        .find(|word| word.starts_with("http://"));
    let url = url.context("the broker names no HTTP address")?;
    let http = reqwest::Client::builder().no_proxy().build()?;
    let post = async |path: String| {
        let request = http
            .post(format!("{url}keelmq/v1/{path}"))
            .header("ibm-mq-rest-csrf-token", "");
        request.send().await?.error_for_status()
    };
    let lease = async || {
        let taken = post(format!("queues/{QUEUE}/leases")).await?;
        let token = taken
            .headers()
            .get("keelmq-lease")
            .context("a message is missing")?;
        let token = token.to_str()?.to_owned();
        let body = taken.bytes().await?;
        post(format!("leases/{token}/ack")).await?;
        Ok(body)
    };
    let queue = keelmq_client::connect(keelmq.broker.address())
        .await?
        .queue(QUEUE)
        .await?;
    let get = async || {
        let mut delivery = queue.get().await?.context("a message is missing")?;
        let body = delivery.take_body();
        delivery.ack().await?;
        Ok(body)
    };
    for _ in 0..setup.rounds {
        report.add("HTTP", [(RATE, drain(setup, &keelmq, &lease).await?)]);
        report.add("native", [(RATE, drain(setup, &keelmq, &get).await?)]);
    }
    let share = report.median("HTTP", RATE) / report.median("native", RATE);
    report.hold("share of the native rate", share, AtLeast(0.25));
    Ok(())
}

/// Fills the queue, and returns the rate at which `take` empties it.
async fn drain(
    setup: &Setup,
    keelmq: &Keelmq,
    take: impl AsyncFn() -> anyhow::Result<Bytes>,
) -> anyhow::Result<f64> {
    let count = MESSAGES_PER_SECOND_OF_ROUND * setup.length.as_secs() as usize;
    let traffic = Traffic::of_count(SMALL, count);
    traffic
        .produce(&mut *keelmq.sender().await?, WINDOW)
        .await?;
    let started = Instant::now();
    for _ in 0..count {
        traffic.note_arrival(&take().await?)?;
    }
    Ok(count as f64 / started.elapsed().as_secs_f64())
}
