//! The standard error and standard output of `keelmq serve`.
//!
//! Invariant: only their own threads write to them, so a reader that stalls holds up no client and no signal.

use std::io::{IsTerminal, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tracing::{Level, Metadata};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::MakeWriter;

use super::settings::LogFormat;
use crate::server::LineQueue;

/// The most bytes that wait for the reader of standard error.
const MAX_WAITING: usize = 1 << 20;
/// Errors have further room, so that routine lines cannot push them out.
const MAX_WAITING_FOR_ERROR: usize = 2 * MAX_WAITING;
/// The longest that one flush waits for a stalled reader.
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Logging {
    format: LogFormat,
    stderr: Arc<LineQueue>,
    stdout: Arc<LineQueue>,
}

impl Logging {
    /// Takes over the events of `tracing`, and the messages of panics.
    pub fn start(format: LogFormat) -> anyhow::Result<Self> {
        let describe_dropped = move |count| dropped_line(format, count);
        let stderr = LineQueue::start("stderr", std::io::stderr(), describe_dropped)
            .context("cannot start the thread for standard error")?;
        let stdout = LineQueue::start("stdout", std::io::stdout(), describe_dropped)
            .context("cannot start the thread for standard output")?;
        let logging = Self {
            format,
            stderr: stderr.into(),
            stdout: stdout.into(),
        };

        let filter = EnvFilter::builder()
            .with_default_directive(LevelFilter::INFO.into())
            .with_env_var("KEELMQ_LOG")
            .from_env_lossy();
        // openraft reports every election step and every failed call. The member says in its own words what matters.
        let names_raft =
            std::env::var("KEELMQ_LOG").is_ok_and(|wanted| wanted.contains("openraft"));
        let filter = match "openraft=off".parse() {
            Ok(quiet) if !names_raft => filter.add_directive(quiet),
            _ => filter,
        };
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(logging.clone())
            .with_target(false)
            .log_internal_errors(false);
        match format {
            LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
            LogFormat::Json => logs.json().flatten_event(true).init(),
        }

        // The default hook would wait for a stalled reader, and the broker would hang instead of aborting.
        let for_panics = logging.clone();
        std::panic::set_hook(Box::new(move |panic| {
            let thread = std::thread::current();
            let mut text = format!(
                "thread {} {panic}",
                thread.name().unwrap_or("without a name")
            );
            let backtrace = std::backtrace::Backtrace::capture();
            if backtrace.status() == std::backtrace::BacktraceStatus::Captured {
                text += &format!("\n{backtrace}");
            }
            for_panics.finish(Some(&text));
        }));
        Ok(logging)
    }

    /// Prints a line on standard output. Whoever waits for it can expect the log so far to be written.
    pub fn announce(&self, text: &str) {
        self.stderr.flush(FLUSH_DEADLINE);
        self.stdout
            .push(format!("{text}\n").into_bytes(), MAX_WAITING);
    }

    /// Writes what still waits, and then the error that ends the broker, within a deadline.
    pub fn finish(&self, error: Option<&str>) {
        self.stdout.flush(FLUSH_DEADLINE);
        if self.stderr.flush(FLUSH_DEADLINE) > 0 {
            // Drop the backlog, so that a slow reader gets the count of dropped lines and the error
            // in the time that is left.
            self.stderr.drop_waiting();
        }
        if let Some(error) = error {
            let line = match self.format {
                LogFormat::Text => format!("keelmq: {error}\n"),
                LogFormat::Json => json_line(Level::ERROR, error),
            };
            self.stderr.push(line.into_bytes(), usize::MAX);
        }
        self.stderr.flush(FLUSH_DEADLINE);
    }
}

/// This line cannot go through `tracing`, which would put it at the end of the queue or filter it out.
fn dropped_line(format: LogFormat, count: u64) -> String {
    let text = format!(
        "{count} log lines were dropped here, because standard error was not read in time."
    );
    match format {
        LogFormat::Text => format!("{:.6}  WARN {text}\n", jiff::Timestamp::now()),
        LogFormat::Json => json_line(Level::WARN, &text),
    }
}

fn json_line(level: Level, message: &str) -> String {
    let timestamp = format!("{:.6}", jiff::Timestamp::now());
    format!(
        "{}\n",
        serde_json::json!({ "timestamp": timestamp, "level": level.as_str(), "message": message })
    )
}

/// Takes one event, which `tracing` hands over in one write.
pub struct EventWriter<'a> {
    queue: &'a LineQueue,
    limit: usize,
}

impl<'a> MakeWriter<'a> for Logging {
    type Writer = EventWriter<'a>;

    fn make_writer(&'a self) -> EventWriter<'a> {
        EventWriter {
            queue: &self.stderr,
            limit: MAX_WAITING,
        }
    }

    fn make_writer_for(&'a self, event: &Metadata<'_>) -> EventWriter<'a> {
        let limit = if *event.level() == Level::ERROR {
            MAX_WAITING_FOR_ERROR
        } else {
            MAX_WAITING
        };
        EventWriter {
            queue: &self.stderr,
            limit,
        }
    }
}

impl Write for EventWriter<'_> {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.queue.push(line.to_vec(), self.limit);
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
