//! `keelmq put`.

use std::collections::VecDeque;
use std::io::{BufRead, BufWriter, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::FutureExt;
use keelmq_client::{Message, Queue, Receipt};
use keelmq_protocol::limits::MAX_BODY;
use tokio::sync::mpsc;

use super::locate::Target;

/// The most puts that wait for their answers.
const WINDOW: usize = 1024;
/// Lines travel from the reading thread in groups of about this many bytes.
const GROUP: usize = 64 << 10;

#[derive(clap::Args)]
#[command(
    after_help = "With no --body or --file, each line of standard input that is not blank is a message.\n\
                        It stops at the first refusal, and nothing after the refused message is stored."
)]
pub struct Args {
    /// The queue. Names are case-sensitive
    queue: String,
    /// The text of one message
    #[arg(long, value_name = "TEXT", conflicts_with = "file", allow_hyphen_values = true)]
    body: Option<std::ffi::OsString>,
    /// A file that is one message, or - for all of standard input
    #[arg(long)]
    file: Option<PathBuf>,
    /// From 0 to 9, highest first [default: the queue's DEFPRTY]
    #[arg(long, value_name = "N")]
    priority: Option<u8>,
    /// Do not wait for the disk. The messages do not survive a restart of the broker
    #[arg(long)]
    non_persistent: bool,
    /// What a get can match: a message id, or any text
    #[arg(long, value_name = "ID")]
    correl_id: Option<String>,
    /// Discard the messages after this long, such as 30s
    #[arg(long, value_name = "DURATION", value_parser = super::parse_duration)]
    expiry: Option<Duration>,
    /// A property. May be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = property)]
    property: Vec<(String, String)>,
    /// The queue for the answers
    #[arg(long, value_name = "QUEUE")]
    reply_to: Option<String>,
    /// The media type of the bodies
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// Store all of the messages or none
    #[arg(long)]
    transaction: bool,
}

fn property(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("write NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

impl Args {
    /// All but the body.
    fn pattern(&self) -> Message {
        let mut message = self
            .property
            .iter()
            .fold(Message::default(), |message, (name, value)| message.property(name, value));
        message = self.priority.into_iter().fold(message, Message::priority);
        message = self.expiry.into_iter().fold(message, Message::expiry);
        message = self.correl_id.clone().into_iter().fold(message, Message::correl_id);
        message = self.reply_to.iter().fold(message, Message::reply_to);
        message = self.content_type.iter().fold(message, Message::content_type);
        if self.non_persistent { message.non_persistent() } else { message }
    }
}

type Input = mpsc::Receiver<anyhow::Result<Vec<Message>>>;

pub async fn run(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    let queue = target.connect("put").await?.queue(&args.queue).await?;
    let (sender, input) = mpsc::channel(1);
    let transaction = args.transaction;
    std::thread::spawn(move || {
        let result = read_input(&args, |group| sender.blocking_send(Ok(group)).is_ok());
        result.err().into_iter().for_each(|error| _ = sender.blocking_send(Err(error)));
    });
    let mut out = BufWriter::new(std::io::stdout());
    let result = if transaction {
        put_all_or_none(&queue, input, &mut out).await
    } else {
        put_each(&queue, input, &mut out).await
    };
    let flushed = out.flush();
    // The queue is no longer open when this program ends, so a script's next command can delete it.
    _ = queue.client().close().await;
    result.and(flushed.context("cannot print the ids")).map(|()| ExitCode::SUCCESS)
}

/// Gives messages to `send` until it returns false.
fn read_input(args: &Args, mut send: impl FnMut(Vec<Message>) -> bool) -> anyhow::Result<()> {
    let (pattern, limit) = (args.pattern(), u64::from(MAX_BODY) + 2);
    let too_long = |what: String| {
        format!(
            "MSG_TOO_BIG_FOR_Q_MGR (2031): {what} has more than {MAX_BODY} bytes, which no queue takes. Split it, or send its location."
        )
    };
    let mut body = Vec::new();
    if let Some(text) = &args.body {
        body.extend_from_slice(text.as_encoded_bytes());
    } else if let Some(path) = &args.file {
        let file: std::io::Result<Box<dyn Read>> = match path.as_os_str() == "-" {
            true => Ok(Box::new(std::io::stdin())),
            false => std::fs::File::open(path).map(|file| Box::new(file) as _),
        };
        file.and_then(|file| file.take(limit).read_to_end(&mut body))
            .with_context(|| format!("cannot read {}", path.display()))?;
        if body.len() > MAX_BODY as usize {
            bail!(too_long(path.display().to_string()));
        }
    } else {
        let (mut lines, mut group) = (std::io::BufReader::with_capacity(GROUP, std::io::stdin()), Vec::new());
        for number in 1u64.. {
            let mut line = Vec::new();
            let length = (&mut lines)
                .take(limit)
                .read_until(b'\n', &mut line)
                .context("cannot read standard input")?;
            if number == 1 && line.starts_with("\u{feff}".as_bytes()) {
                line.drain(..3);
            }
            for ending in [b'\n', b'\r'] {
                line.pop_if(|last| *last == ending);
            }
            if line.len() > MAX_BODY as usize {
                bail!(too_long(format!("Line {number}")));
            }
            if !line.trim_ascii().is_empty() {
                group.push(pattern.clone().with_body(line));
            }
            // The next read may block, and what is gathered must not wait for it.
            if !lines.buffer().contains(&b'\n') && (!send(std::mem::take(&mut group)) || length == 0) {
                break;
            }
        }
        return Ok(());
    }
    send(vec![pattern.with_body(body)]);
    Ok(())
}

async fn put_each(queue: &Queue, mut input: Input, out: &mut impl Write) -> anyhow::Result<()> {
    let mut producer = queue.producer().await?;
    let (mut receipts, mut unsent) = (VecDeque::<Receipt>::new(), Vec::new().into_iter());
    // Set once no more will be sent. What is in flight is still waited for.
    let mut ended: Option<anyhow::Result<()>> = None;
    loop {
        while ended.is_none() && receipts.len() < WINDOW {
            let Some(message) = unsent.next() else { break };
            match producer.send(message).await {
                Ok(receipt) => receipts.push_back(receipt),
                Err(error) => ended = Some(Err(error.into())),
            }
        }
        let wants_input = ended.is_none() && unsent.len() == 0;
        let Some(oldest) = receipts.front_mut() else {
            out.flush()?;
            match ended {
                Some(result) => return result,
                None => take(input.recv().await, &mut unsent, &mut ended),
            }
            continue;
        };
        let stored = match oldest.now_or_never() {
            Some(stored) => stored,
            None => {
                out.flush()?;
                tokio::select! {
                    stored = &mut receipts[0] => stored,
                    group = input.recv(), if wants_input => {
                        take(group, &mut unsent, &mut ended);
                        continue;
                    }
                }
            }
        };
        writeln!(out, "{}", stored?)?;
        receipts.pop_front();
    }
}

fn take(
    group: Option<anyhow::Result<Vec<Message>>>,
    unsent: &mut std::vec::IntoIter<Message>,
    ended: &mut Option<anyhow::Result<()>>,
) {
    match group {
        Some(Ok(group)) => *unsent = group.into_iter(),
        Some(Err(error)) => *ended = Some(Err(error)),
        None => *ended = Some(Ok(())),
    }
}

async fn put_all_or_none(queue: &Queue, mut input: Input, out: &mut impl Write) -> anyhow::Result<()> {
    let (mut unit, mut ids, mut receipts) = (queue.client().begin(), Vec::new(), Vec::new());
    while let Some(group) = input.recv().await {
        for message in group? {
            receipts.push(unit.put_pipelined(queue, message).await?);
        }
        for receipt in receipts.drain(..) {
            ids.push(receipt.await.context("no message was stored")?);
        }
    }
    unit.commit().await?;
    Ok(ids.iter().try_for_each(|id| writeln!(out, "{id}"))?)
}
