//! What the subcommands share: messages on standard error, the runtime and parsers for flags.

use std::io::Write;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use keelmq_client::{Client, Queue};

/// The exit status of a command that found no message.
pub const NO_MESSAGE: u8 = 3;

pub fn print_error(error: &anyhow::Error) {
    print_notice(format_args!("{error:#}"));
}

pub fn print_notice(text: impl std::fmt::Display) {
    // With standard error closed too, the exit status is all that is left.
    _ = writeln!(std::io::stderr(), "keelmq: {text}");
}

/// The connection gets a thread of its own, so that heartbeats go on while the terminal or a pipe blocks.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
}

/// Ends a client's session. It does not wait for a broker that has gone.
pub async fn close(client: &Client) {
    _ = tokio::time::timeout(std::time::Duration::from_secs(2), client.close()).await;
}

/// A closed pipe means that the reader, such as `head`, has seen enough. That is no failure.
pub fn unless_pipe_closed(result: anyhow::Result<()>) -> anyhow::Result<()> {
    let is_closed = |error: &anyhow::Error| {
        let error = error.downcast_ref::<std::io::Error>();
        error.is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
    };
    result.or_else(|error| {
        if is_closed(&error) {
            Ok(())
        } else {
            Err(error)
        }
    })
}

/// Makes a progress bar, which shows only on a terminal.
pub fn progress_bar(total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (
            ProgressBar::new(total),
            "{wide_bar} {human_pos}/{human_len} {eta}",
        ),
        None => (ProgressBar::no_length(), "{human_pos} messages, {per_sec}"),
    };
    let style = ProgressStyle::with_template(template).expect("both templates are valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    crate::objects::parse_size(text).ok_or("write bytes, or a size such as 40KB or 4MB")
}

pub fn parse_duration(text: &str) -> Result<std::time::Duration, String> {
    humantime::parse_duration(text)
        .map_err(|error| format!("write a time with its unit, such as 500ms, 30s or 2h ({error})"))
}

/// The `--selector` of the commands that read a queue.
#[derive(clap::Args)]
pub struct SelectorArg {
    /// Only messages that match this JMS selector, such as "region = 'eu' AND amount > 100"
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    pub selector: Option<String>,
}

impl SelectorArg {
    pub async fn open(&self, client: &Client, name: &str) -> Result<Queue, keelmq_client::Error> {
        let queue = client.queue(name).await?;
        match &self.selector {
            Some(selector) => queue.select(selector).await,
            None => Ok(queue),
        }
    }
}
