//! The options of `keelmq put`, and the messages that they and its input describe.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use keelmq_client::{Message, PropertyValue};
use keelmq_protocol::decode_text;
use keelmq_protocol::limits::MAX_BODY;

use super::common::parse_duration;
use super::put_dedup::LineIds;
use super::put_json;
use crate::describe::ReportKind;
use crate::typed_json;

/// Lines travel from the reading thread in groups of about this many bytes.
const GROUP: usize = 64 << 10;

/// A message, and its line of the input if it came from one.
pub type Numbered = (Option<u64>, Message);

#[derive(clap::Args)]
#[command(
    after_help = "With no --body or --file, each line of standard input that is not blank is a message.\n\
                        It stops at the first refusal, and nothing after the refused message is stored."
)]
pub struct Args {
    /// The text of one message
    #[arg(
        long,
        value_name = "TEXT",
        conflicts_with = "file",
        allow_hyphen_values = true
    )]
    body: Option<std::ffi::OsString>,
    /// A file that is one message, or - for all of standard input
    #[arg(long)]
    file: Option<PathBuf>,
    /// Read one message a line, as `browse --json` writes them. Each gets a new id
    #[arg(long, conflicts_with = "body")]
    json: bool,
    /// From 0 to 9, highest first [default: the queue's DEFPRTY]
    #[arg(long, value_name = "N")]
    priority: Option<u8>,
    /// Do not wait for the disk. The messages do not survive a restart of the broker
    #[arg(long)]
    non_persistent: bool,
    /// What a get can match: a message id, or any text
    #[arg(long, value_name = "ID")]
    correl_id: Option<String>,
    /// Messages with one key are delivered one at a time, in order
    #[arg(long)]
    key: Option<String>,
    /// Nobody gets the messages until this long after the put, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    delay: Option<Duration>,
    /// The reports to send to --reply-to, with commas between
    #[arg(long, value_name = "KINDS", value_delimiter = ',', ignore_case = true)]
    report: Vec<ReportKind>,
    /// Store nothing if a put with this id was stored within the queue's DEDUPINT. Each line of the input gets an id made of this one and its content
    #[arg(long, value_name = "ID")]
    dedup_id: Option<String>,
    /// Discard the messages after this long, such as 30s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    expiry: Option<Duration>,
    /// A property: NAME=TEXT, or NAME:=JSON for a number, true, false or null. May be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = property)]
    property: Vec<(String, PropertyValue)>,
    /// What kind of message it is. JMS shows it as JMSType
    #[arg(long, value_name = "TEXT")]
    subject: Option<String>,
    /// Your own id for the message. JMS shows it as JMSMessageID, and replies carry it
    #[arg(long, value_name = "ID")]
    sender_id: Option<String>,
    /// The message's number within its key. JMS shows it as JMSXGroupSeq
    #[arg(long, value_name = "N")]
    key_sequence: Option<u32>,
    /// The queue for the answers
    #[arg(long, value_name = "QUEUE")]
    reply_to: Option<String>,
    /// The media type of the bodies
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// Store all of the messages or none
    #[arg(long)]
    pub transaction: bool,
    #[arg(skip)]
    pub retain: bool,
}

fn property(text: &str) -> Result<(String, PropertyValue), &'static str> {
    let (name, value) = text
        .split_once('=')
        .filter(|(name, _)| !matches!(*name, "" | ":"))
        .ok_or("write NAME=TEXT or NAME:=JSON")?;
    let Some(name) = name.strip_suffix(':') else {
        return Ok((name.to_owned(), value.into()));
    };
    let json = serde_json::from_str(value)
        .map_err(|_| "what follows := is not JSON. For text, write NAME=TEXT")?;
    Ok((name.to_owned(), typed_json::value_of(&json)?))
}

impl Args {
    /// Applies the flags to a message.
    fn apply(&self, mut message: Message) -> Message {
        message = message.typed_properties(self.property.iter().cloned());
        if let Some(subject) = &self.subject {
            message = message.subject(subject);
        }
        if let Some(id) = &self.sender_id {
            message = message.sender_id(id.as_str());
        }
        if let Some(sequence) = self.key_sequence {
            message = message.key_sequence(sequence);
        }
        if let Some(priority) = self.priority {
            message = message.priority(priority);
        }
        if let Some(expiry) = self.expiry {
            message = message.expiry(expiry);
        }
        if let Some(id) = &self.correl_id {
            message = message.correl_id(id.as_str());
        }
        if let Some(queue) = &self.reply_to {
            message = message.reply_to(queue);
        }
        if let Some(content_type) = &self.content_type {
            message = message.content_type(content_type);
        }
        if let Some(key) = &self.key {
            message = message.key(key);
        }
        if let Some(delay) = self.delay {
            message = message.delay(delay);
        }
        if let Some(id) = &self.dedup_id {
            message = message.dedup_id(id);
        }
        if self.retain {
            message = message.retained();
        }
        if self.non_persistent {
            message = message.non_persistent();
        }
        if !self.report.is_empty() {
            message = message.reports(ReportKind::combine(&self.report));
        }
        message
    }
}

fn too_long(what: impl std::fmt::Display) -> String {
    format!(
        "MSG_TOO_BIG_FOR_Q_MGR (2031): {what} is longer than the {MAX_BODY} bytes that a body may have. Split it, or send its location."
    )
}

/// Gives messages to `send` until it returns false.
pub fn read(args: &Args, mut send: impl FnMut(Vec<Numbered>) -> bool) -> anyhow::Result<()> {
    let path = args.file.as_ref().filter(|path| path.as_os_str() != "-");
    let name = path.map_or_else(
        || "standard input".to_owned(),
        |path| path.display().to_string(),
    );
    let input: Box<dyn Read> = match path {
        Some(path) => {
            Box::new(std::fs::File::open(path).with_context(|| format!("cannot read {name}"))?)
        }
        None => Box::new(std::io::stdin()),
    };
    let mut body = Vec::new();
    match &args.body {
        Some(text) => body.extend_from_slice(text.as_encoded_bytes()),
        None if args.file.is_none() || args.json => {
            return read_lines(
                args,
                BufReader::with_capacity(GROUP, decode_lines(input)?),
                send,
            );
        }
        None => {
            _ = input
                .take(u64::from(MAX_BODY) + 1)
                .read_to_end(&mut body)
                .with_context(|| format!("cannot read {name}"))?
        }
    }
    ensure!(body.len() <= MAX_BODY as usize, too_long(name));
    send(vec![(None, args.apply(Message::new(body)))]);
    Ok(())
}

/// The decoder waits for three bytes, which would hold up a first line of one character from a slow pipe.
fn decode_lines(input: Box<dyn Read>) -> std::io::Result<Box<dyn Read>> {
    let mut input = BufReader::with_capacity(GROUP, input);
    Ok(match input.fill_buf()? {
        [_, b'\n'] | [b'\n'] => Box::new(input),
        _ => Box::new(decode_text(input)),
    })
}

fn read_lines(
    args: &Args,
    mut lines: BufReader<impl Read>,
    mut send: impl FnMut(Vec<Numbered>) -> bool,
) -> anyhow::Result<()> {
    let mut group = Vec::new();
    // An empty id stays empty, so that the broker refuses it.
    let prefix = args.dedup_id.as_deref().filter(|id| !id.is_empty());
    let mut ids = prefix.map(LineIds::new);
    for number in 1.. {
        let has_more = read_line(args, &mut lines, number, ids.as_mut(), &mut group);
        // The next read may block, and what is gathered must not wait for it.
        let must_send = has_more.is_err() || !lines.buffer().contains(&b'\n');
        if (must_send && !send(std::mem::take(&mut group))) || !has_more? {
            break;
        }
    }
    Ok(())
}

/// Returns false at the end of the input.
fn read_line(
    args: &Args,
    lines: &mut impl BufRead,
    number: u64,
    ids: Option<&mut LineIds>,
    group: &mut Vec<Numbered>,
) -> anyhow::Result<bool> {
    let limit = if args.json {
        put_json::MAX_LINE
    } else {
        MAX_BODY.into()
    };
    let mut line = Vec::new();
    let length = lines
        .take(limit + 2)
        .read_until(b'\n', &mut line)
        .with_context(|| format!("cannot read line {number}"))?;
    for ending in [b'\n', b'\r'] {
        line.pop_if(|last| *last == ending);
    }
    ensure!(
        line.len() as u64 <= limit,
        too_long(format_args!("Line {number}"))
    );
    if !line.trim_ascii().is_empty() {
        let id = ids.map(|ids| {
            if args.json {
                ids.next(&put_json::stable_content(&line))
            } else {
                ids.next(&line)
            }
        });
        let message = if args.json {
            put_json::parse(&line, args.expiry.is_none())
                .with_context(|| format!("line {number} is not a message"))?
        } else {
            Message::new(line)
        };
        let mut message = args.apply(message);
        if let Some(id) = id {
            message = message.dedup_id(id);
        }
        group.push((Some(number), message));
    }
    Ok(length > 0)
}
