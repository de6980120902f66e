//! `keelmq get`.
//!
//! Invariant: a message is acknowledged only after its output is flushed, and synced if it is a file.

use std::fs::File;
use std::io::{BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::future::{join_all, try_join_all};
use keelmq_client::{Confirmation, Delivery, Get, MessageId, Queue, Reason};

use super::common::{NO_MESSAGE, SelectorArg, parse_duration, print_error};
use super::locate::Target;
use super::print;

/// Gets are pipelined in batches of at most this many messages, and about `BATCH_BYTES`.
const MAX_BATCH: u64 = 256;
const BATCH_BYTES: u64 = 8 << 20;
/// A batch is no larger than the output takes in this time, so that a slow reader keeps no messages from others.
const BATCH_TIME: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(
    after_help = "It takes one message, and does not wait, unless told. Exit status 3 means that there was no message. With --all that is 0."
)]
pub struct Args {
    /// The queue. Names are case-sensitive
    queue: String,
    #[command(flatten)]
    take: TakeArgs,
}

#[derive(clap::Args)]
pub struct TakeArgs {
    /// Take up to N messages
    #[arg(long, value_name = "N", conflicts_with = "all", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Go on until the queue has been empty for --wait
    #[arg(long)]
    pub all: bool,
    /// How long to wait for each message, such as 5s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub wait: Option<Duration>,
    /// Only the message with this id
    #[arg(long, value_name = "ID")]
    msg_id: Option<MessageId>,
    /// Only messages with this correlation id
    #[arg(long, value_name = "ID")]
    correl_id: Option<String>,
    #[command(flatten)]
    pub selector: SelectorArg,
    /// Roll back afterwards, so that the messages stay and their backout counts rise
    #[arg(long)]
    backout: bool,
    /// Write to this file. One message's body is written byte for byte, with no newline
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print each message as one line of JSON, with its descriptor
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    let client = target.connect("get").await?;
    let queue = args.take.selector.open(&client, &args.queue).await?;
    take_and_close(&queue, &args.take, 1).await
}

/// `default_count` is how many to take without `--count` or `--all`.
pub async fn take_and_close(
    queue: &Queue,
    args: &TakeArgs,
    default_count: u64,
) -> anyhow::Result<ExitCode> {
    let wanted = if args.all {
        u64::MAX
    } else {
        args.count.unwrap_or(default_count)
    };
    let result = take(queue, args, wanted).await;
    _ = queue.client().close().await;
    if result? > 0 || args.all {
        return Ok(ExitCode::SUCCESS);
    }
    let matching =
        if args.msg_id.is_some() || args.correl_id.is_some() || args.selector.selector.is_some() {
            " that matches"
        } else {
            ""
        };
    print_error(&anyhow::anyhow!(
        "{}: {} has no message{matching}.",
        Reason::NO_MSG_AVAILABLE,
        queue.name()
    ));
    Ok(NO_MESSAGE.into())
}

/// Returns how many it took.
async fn take(queue: &Queue, args: &TakeArgs, wanted: u64) -> anyhow::Result<u64> {
    let mut get = queue.get();
    if let Some(id) = args.msg_id {
        get = get.message_id(id);
    }
    if let Some(id) = &args.correl_id {
        get = get.correl_id(id.as_str());
    }
    let mut taken = 0;
    let mut batch_size = 1;
    let mut out = None;
    let mut to_back_out = Vec::new();
    while taken < wanted {
        let mut batch = next_batch(
            &get,
            args.wait.unwrap_or_default(),
            batch_size.min(wanted - taken),
        )
        .await?;
        let Some(longest) = batch
            .iter()
            .map(|message| message.body().len() as u64)
            .max()
        else {
            break;
        };
        // A reconnect has returned these messages to the queue, so later gets may deliver them
        // again. Printing them now would print them twice.
        batch.retain(|message| !message.is_lost());
        if batch.is_empty() {
            continue;
        }
        let started = Instant::now();
        if let Err(error) = write(&mut out, &batch, args, wanted == 1) {
            join_all(batch.into_iter().map(Delivery::release)).await;
            return Err(error.context(format!("{taken} messages were written and taken. Those that were not written stay on the queue")));
        }
        taken += batch.len() as u64;
        let in_time = (batch.len() as f64 * BATCH_TIME.div_duration_f64(started.elapsed())) as u64;
        batch_size = (BATCH_BYTES / longest.max(1))
            .min(in_time)
            .clamp(1, MAX_BATCH)
            .min(4 * batch_size);
        // A file's sync takes as long for one message as for many, so it is not timed.
        if let Err(error) = sync(out.as_ref()) {
            join_all(batch.into_iter().map(Delivery::release)).await;
            return Err(anyhow::Error::from(error)
                .context("the messages that were not written stay on the queue"));
        }
        if args.backout {
            // They stay held until the end, or the next get would take them again.
            for message in &mut batch {
                message.take_body();
            }
            to_back_out.append(&mut batch);
        }
        try_join_all(
            batch
                .into_iter()
                .map(|message| remove_printed(queue, message.id(), message.ack_pipelined())),
        )
        .await?;
    }
    try_join_all(to_back_out.into_iter().map(Delivery::backout)).await?;
    Ok(taken)
}

/// A lost connection returns a printed message to its queue. Taking it again by its id avoids a second print.
async fn remove_printed(
    queue: &Queue,
    id: MessageId,
    mut removed: Confirmation,
) -> anyhow::Result<()> {
    loop {
        match removed.await {
            Err(error) if error.reason() == Reason::LEASE_LOST => {
                match queue.get().message_id(id).outwait_rate_cap().await? {
                    Some(again) => removed = again.ack_pipelined(),
                    None => {
                        return Err(error).context(format!(
                            "message {id} was printed, and another client may get it too"
                        ));
                    }
                }
            }
            result => return Ok(result?),
        }
    }
}

/// Waits for one message, and then adds those that are there already, up to `size` in all.
async fn next_batch(get: &Get, wait: Duration, size: u64) -> anyhow::Result<Vec<Delivery>> {
    let Some(first) = get.clone().wait(wait).outwait_rate_cap().await? else {
        return Ok(Vec::new());
    };
    // A lease must not run out while its message waits in a batch.
    let size = if first.lease().is_some() { 1 } else { size };
    // A refusal here comes again at the next batch's first get, after these are written.
    let more = join_all((1..size).map(|_| get.clone().into_future())).await;
    Ok([first]
        .into_iter()
        .chain(more.into_iter().flatten().flatten())
        .collect())
}

/// The file is made at the first message, so that an empty queue leaves an older file alone.
fn write(
    out: &mut Option<BufWriter<File>>,
    batch: &[Delivery],
    args: &TakeArgs,
    is_single: bool,
) -> anyhow::Result<()> {
    let out = match (out, &args.out) {
        (Some(out), _) => out,
        (out, Some(path)) => out.insert(BufWriter::new(
            create_durably(path).with_context(|| format!("cannot write {}", path.display()))?,
        )),
        (out, None) => out.insert(BufWriter::new(
            std::io::stdout().as_fd().try_clone_to_owned()?.into(),
        )),
    };
    let is_terminal = out.get_ref().is_terminal();
    for message in batch {
        match args.out {
            _ if args.json => writeln!(out, "{}", crate::describe::to_json(message))?,
            Some(_) if is_single => out.write_all(message.body())?,
            _ => print::body(out, message.body(), is_terminal)?,
        }
    }
    Ok(out.flush()?)
}

fn sync(out: Option<&BufWriter<File>>) -> std::io::Result<()> {
    match out.map(BufWriter::get_ref) {
        Some(file) if file.metadata()?.is_file() => file.sync_data(),
        _ => Ok(()),
    }
}

/// A new file survives a power cut only once its folder is synced.
fn create_durably(path: &Path) -> std::io::Result<File> {
    let file = File::create(path)?;
    if file.metadata()?.is_file() {
        path.canonicalize()?
            .parent()
            .map_or(Ok(()), |folder| File::open(folder)?.sync_all())?;
    }
    Ok(file)
}
