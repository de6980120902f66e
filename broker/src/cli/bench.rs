//! `keelmq bench`: producers and consumers on one queue of a running broker.

use std::collections::VecDeque;
use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressStyle};
use keelmq_client::{Client, Confirmation, Message, Outcome, Queue, Receipt};
use keelmq_protocol::limits::MAX_BODY;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::common::parse_size;
use super::locate::Target;

#[derive(clap::Args)]
#[command(
    after_help = "Latency runs from a put's sending to its confirmation. The rate counts messages that are confirmed\n\
                        and, if there are consumers, also got and acknowledged."
)]
pub struct Args {
    /// An empty queue to use [default: one that it defines and deletes, which takes an administrator]
    queue: Option<String>,
    /// How many messages
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = clap::value_parser!(u64).range(1..))]
    count: u64,
    /// The size of each body
    #[arg(long, default_value = "1KB", value_parser = parse_size)]
    size: u64,
    /// Connections that put
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=4000))]
    producers: u16,
    /// Connections that consume and acknowledge. With 0 the messages stay on a named queue
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(0..=4000))]
    consumers: u16,
    /// Puts that each producer has in flight
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    in_flight: u16,
    /// Use non-persistent messages
    #[arg(long)]
    non_persistent: bool,
    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
}

/// Runs on one thread, to leave the other cores to the broker.
pub fn run(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    ensure!(
        args.size <= MAX_BODY.into(),
        "no queue takes a body of more than {MAX_BODY} bytes"
    );
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            let admin = target.connect("bench").await?;
            let name = match &args.queue {
                Some(name) => name.clone(),
                None => format!("KEELMQ.BENCH.{:08X}", getrandom::u32()?),
            };
            if args.queue.is_none() {
                let define =
                    format!("DEFINE QLOCAL({name}) MAXDEPTH(999999999) MAXMSGL({MAX_BODY})");
                command(&admin, &define)
                    .await
                    .context("cannot define a queue to measure with, so name an empty one")?;
            }
            let stop = CancellationToken::new();
            tokio::spawn(super::child::stop_on_signal(stop.clone())?);
            let mut clients = Vec::new();
            let measured = tokio::select! {
                measured = measure(&args, &name, target, &mut clients) => measured,
                () = stop.cancelled() => Err(anyhow::anyhow!("interrupted")),
            };
            futures_util::future::join_all(clients.iter().map(Client::close)).await;
            let cleaned = if args.queue.is_none() {
                command(&admin, &format!("DELETE QLOCAL({name}) PURGE")).await
            } else {
                Ok(())
            };
            report(&args, measured?)?;
            cleaned.map(|()| ExitCode::SUCCESS)
        })
}

async fn command(admin: &Client, command: &str) -> anyhow::Result<()> {
    let output = admin.mqsc(command).await?;
    ensure!(
        output.outcome == Outcome::Done,
        "{}",
        output.text.trim_end()
    );
    Ok(())
}

async fn measure(
    args: &Args,
    name: &str,
    target: &Target,
    clients: &mut Vec<Client>,
) -> anyhow::Result<(Duration, Histogram<u64>)> {
    let mut queues = Vec::new();
    for _ in 0..args.producers + args.consumers {
        let client = target.connect("bench").await?;
        clients.push(client.clone());
        queues.push(client.queue(name).await?);
    }
    if args.consumers > 0 && queues[0].browse().next_message().await?.is_some() {
        bail!("{name} holds messages, and the benchmark would consume them. Name an empty queue");
    }
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} {eta}")?;
    let progress = ProgressBar::new(args.count)
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear);
    let message = Message::new(Bytes::from(vec![b'k'; args.size as usize]));
    let message = if args.non_persistent {
        message.non_persistent()
    } else {
        message
    };
    let (producers, consumers) = queues.split_at(args.producers.into());
    let share = |index: u64| (args.count + index) / u64::from(args.producers);
    let put_progress = if consumers.is_empty() {
        progress.clone()
    } else {
        ProgressBar::hidden()
    };
    let all_got = CancellationToken::new();

    let started = Instant::now();
    let puts = (0..).zip(producers).map(|(index, queue)| {
        produce(
            queue,
            &message,
            share(index),
            args.in_flight.into(),
            &put_progress,
        )
    });
    let gets = consumers
        .iter()
        .map(|queue| consume(queue, args.count, &progress, &all_got));
    let (latencies, _) = tokio::try_join!(try_join_all(puts), try_join_all(gets))?;
    Ok((started.elapsed(), latencies.into_iter().sum()))
}

/// Returns the latencies, in microseconds.
async fn produce(
    queue: &Queue,
    message: &Message,
    count: u64,
    window: usize,
    progress: &ProgressBar,
) -> anyhow::Result<Histogram<u64>> {
    let mut producer = queue.producer().await?;
    let mut latencies = Histogram::new(3)?;
    let mut in_flight = VecDeque::<(Instant, Receipt)>::new();
    let mut sent = 0;
    loop {
        while sent < count && in_flight.len() < window {
            in_flight.push_back((Instant::now(), producer.send(message.clone()).await?));
            sent += 1;
        }
        let Some((sent_at, receipt)) = in_flight.pop_front() else {
            return Ok(latencies);
        };
        receipt.await?;
        latencies.record(sent_at.elapsed().as_micros() as u64)?;
        progress.inc(1);
    }
}

async fn consume(
    queue: &Queue,
    total: u64,
    progress: &ProgressBar,
    all_got: &CancellationToken,
) -> anyhow::Result<()> {
    const WINDOW: usize = 1024;
    let mut consumer = queue.consume_with_prefetch(WINDOW as u32).await?;
    let mut acks = VecDeque::<Confirmation>::new();
    while let Some(delivery) = all_got.run_until_cancelled(consumer.receive()).await {
        acks.push_back(delivery?.ack_pipelined());
        progress.inc(1);
        if progress.position() == total {
            all_got.cancel();
        }
        if acks.len() > WINDOW {
            acks.pop_front().expect("there are many").await?;
        }
    }
    Ok(try_join_all(acks).await.map(drop)?)
}

fn report(args: &Args, (elapsed, latencies): (Duration, Histogram<u64>)) -> std::io::Result<()> {
    let rate = args.count as f64 / elapsed.as_secs_f64();
    let megabytes = rate * args.size as f64 / 1e6;
    let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|quantile| latencies.value_at_quantile(quantile));
    let mut out = std::io::stdout();
    if args.json {
        let result = json!({
            "messages": args.count, "size": args.size, "persistent": !args.non_persistent,
            "producers": args.producers, "consumers": args.consumers, "in_flight": args.in_flight,
            "seconds": elapsed.as_secs_f64(), "rate": rate.round(), "mb_per_second": (megabytes * 10.0).round() / 10.0,
            "p50_us": p50, "p99_us": p99, "p999_us": p999,
        });
        return writeln!(out, "{result}");
    }
    let kind = if args.non_persistent {
        "non-persistent"
    } else {
        "persistent"
    };
    let [p50, p99, p999] = [p50, p99, p999].map(Duration::from_micros);
    writeln!(
        out,
        "{} {kind} messages of {} bytes in {elapsed:.2?}",
        args.count, args.size
    )?;
    writeln!(out, "rate     {rate:.0} messages/s, {megabytes:.1} MB/s")?;
    writeln!(
        out,
        "latency  p50 {p50:.1?}, p99 {p99:.1?}, p99.9 {p999:.1?}"
    )
}
