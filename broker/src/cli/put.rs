//! `keelmq put` and `keelmq publish`.

use std::collections::VecDeque;
use std::io::{BufWriter, Write};
use std::process::ExitCode;

use anyhow::Context;
use futures_util::FutureExt;
use keelmq_client::{MessageId, Queue, Receipt};
use tokio::sync::mpsc;

use super::common::print_notice;
use super::locate::Target;
use super::put_input::{self, Args, Numbered};

/// The most puts that wait for their answers.
const WINDOW: usize = 1024;

type Input = mpsc::Receiver<anyhow::Result<Vec<Numbered>>>;

#[derive(clap::Args)]
pub struct QueueArgs {
    /// The queue. Names are case-sensitive
    queue: String,
    #[command(flatten)]
    messages: Args,
}

#[derive(clap::Args)]
pub struct TopicArgs {
    /// The topic string, with / between its levels
    topic: String,
    /// Keep the publication for later subscribers, in place of the topic's last
    #[arg(long)]
    retain: bool,
    #[command(flatten)]
    messages: Args,
}

pub async fn run(args: QueueArgs, target: &Target) -> anyhow::Result<ExitCode> {
    put(
        target.connect("put").await?.queue(&args.queue).await?,
        args.messages,
    )
    .await
}

pub async fn publish(
    TopicArgs {
        topic,
        retain,
        mut messages,
    }: TopicArgs,
    target: &Target,
) -> anyhow::Result<ExitCode> {
    messages.retain = retain;
    let topic = target.connect("publish").await?.topic(&topic).await?;
    put(topic.as_queue().clone(), messages).await
}

async fn put(queue: Queue, args: Args) -> anyhow::Result<ExitCode> {
    let (sender, input) = mpsc::channel(1);
    let transaction = args.transaction;
    std::thread::spawn(move || {
        let result = put_input::read(&args, |group| sender.blocking_send(Ok(group)).is_ok());
        if let Err(error) = result {
            _ = sender.blocking_send(Err(error));
        }
    });
    let mut out = BufWriter::new(std::io::stdout());
    let result = if transaction {
        put_all_or_none(&queue, input, &mut out).await
    } else {
        put_each(&queue, input, &mut out).await
    };
    let flushed = out.flush();
    // Wait for the close, so that the queue is no longer open when this program ends and a script's
    // next command can delete it.
    _ = queue.client().close().await;
    result
        .and(flushed.context("cannot print the ids"))
        .map(|()| ExitCode::SUCCESS)
}

async fn put_each(queue: &Queue, mut input: Input, out: &mut impl Write) -> anyhow::Result<()> {
    let mut producer = queue.producer().await?;
    let mut receipts = VecDeque::<(Option<u64>, Receipt)>::new();
    let mut unsent = Vec::new().into_iter();
    // Set once no more will be sent. What is in flight is still waited for.
    let mut ended: Option<anyhow::Result<()>> = None;
    loop {
        while ended.is_none() && receipts.len() < WINDOW {
            let Some((line, message)) = unsent.next() else {
                break;
            };
            match producer.send(message).await {
                Ok(receipt) => receipts.push_back((line, receipt)),
                Err(error) => ended = Some(Err(at_line(line, error))),
            }
        }
        let wants_input = ended.is_none() && unsent.len() == 0;
        let Some((_, oldest)) = receipts.front_mut() else {
            out.flush()?;
            match ended {
                Some(result) => return result,
                None => accept_input(input.recv().await, &mut unsent, &mut ended),
            }
            continue;
        };
        let stored = match oldest.now_or_never() {
            Some(stored) => stored,
            None => {
                out.flush()?;
                tokio::select! {
                    stored = &mut receipts[0].1 => stored,
                    group = input.recv(), if wants_input => {
                        accept_input(group, &mut unsent, &mut ended);
                        continue;
                    }
                }
            }
        };
        let (line, receipt) = &receipts[0];
        let last_sent = receipts.back().and_then(|(line, _)| *line);
        let id = stored.map_err(|error| at_lines(*line, last_sent, error))?;
        report_duplicate(id, receipt.id(), *line);
        writeln!(out, "{id}")?;
        receipts.pop_front();
    }
}

fn accept_input(
    group: Option<anyhow::Result<Vec<Numbered>>>,
    unsent: &mut std::vec::IntoIter<Numbered>,
    ended: &mut Option<anyhow::Result<()>>,
) {
    match group {
        Some(Ok(group)) => *unsent = group.into_iter(),
        Some(Err(error)) => *ended = Some(Err(error)),
        None => *ended = Some(Ok(())),
    }
}

async fn put_all_or_none(
    queue: &Queue,
    mut input: Input,
    out: &mut impl Write,
) -> anyhow::Result<()> {
    let mut unit = queue.client().begin();
    let mut ids = Vec::new();
    let mut receipts = Vec::new();
    while let Some(group) = input.recv().await {
        for (line, message) in group? {
            receipts.push((
                line,
                unit.put_pipelined(queue, message)
                    .await
                    .map_err(|error| at_line(line, error))?,
            ));
        }
        for (line, receipt) in receipts.drain(..) {
            let sent = receipt.id();
            let stored = receipt
                .await
                .map_err(|error| at_line(line, error))
                .context("no message was stored")?;
            report_duplicate(stored, sent, line);
            ids.push(stored);
        }
    }
    unit.commit().await?;
    Ok(ids.iter().try_for_each(|id| writeln!(out, "{id}"))?)
}

/// A duplicate's put returns the original's id, and not the id that it was sent with.
fn report_duplicate(stored: MessageId, sent: MessageId, line: Option<u64>) {
    if stored != sent {
        let what = line.map_or_else(|| "This".to_owned(), |line| format!("Line {line}"));
        print_notice(format_args!(
            "{what} is a duplicate of message {stored}, and was not stored again."
        ));
    }
}

/// A refusal concerns the oldest put alone. An unknown outcome concerns all that were sent after it too.
fn at_lines(
    oldest: Option<u64>,
    last_sent: Option<u64>,
    error: keelmq_client::Error,
) -> anyhow::Error {
    match (oldest, last_sent, &error) {
        (Some(first), Some(last), keelmq_client::Error::OutcomeUnknown(_)) if first < last => {
            anyhow::Error::from(error)
                .context(format!("any of lines {first} to {last} may be stored"))
        }
        _ => at_line(oldest, error),
    }
}

fn at_line(line: Option<u64>, error: keelmq_client::Error) -> anyhow::Error {
    let error = anyhow::Error::from(error);
    match line {
        Some(line) => error.context(format!("line {line}")),
        None => error,
    }
}

#[test]
fn an_unknown_outcome_names_every_line_that_was_sent() {
    use keelmq_client::Error;
    let why = keelmq_protocol::Refusal::new(keelmq_protocol::Reason::CONNECTION_BROKEN, "");
    let place = |error| at_lines(Some(7), Some(900), error).to_string();
    assert_eq!(
        place(Error::OutcomeUnknown(why.clone())),
        "any of lines 7 to 900 may be stored"
    );
    assert_eq!(place(Error::Refused(why)), "line 7");
}
