//! `keelmq work`: runs a program for each message, and settles the message by its exit status.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Seek, Write};
use std::process::{ExitCode, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use keelmq_client::{Received, Tally, Verdict};
use keelmq_protocol::limits::MAX_ERROR;
use keelmq_protocol::one_line;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::ChildStderr;
use tokio_util::sync::CancellationToken;

use super::child::{self, Reaper, Running};
use super::common::{SelectorArg, parse_duration, print_notice};
use super::locate::Target;

/// From `sysexits.h`.
const DATA_ERROR: i32 = 65;
const TEMPORARY_FAILURE: i32 = 75;
/// How long to wait for a program's standard error to close after it exits. A child of that program
/// may keep the pipe open.
const STDERR_DEADLINE: Duration = Duration::from_millis(250);
/// A message that lacks one of these must not inherit it from an outer worker.
const OPTIONAL_FIELDS: &str = "PROPERTY_TYPES SENDER_ID SUBJECT KEY_SEQUENCE AMQP_BODY CORREL_ID KEY TOPIC RETAINED REPLY_TO CONTENT_TYPE EXPIRES_AT EXPIRED DUE_AT LAST_ERROR REPORT REPORT_OPTIONS USER DESTINATION DEAD_LETTER";

#[derive(clap::Args)]
#[command(
    after_help = "The program gets the body on standard input, and the descriptor in KEELMQ_* variables.\n\
                        Its exit status 0 acknowledges, 75 retries later, 65 rejects, and any other backs out."
)]
pub struct Args {
    /// The queue. Names are case-sensitive
    queue: String,
    /// Run up to N programs at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=4096))]
    workers: u16,
    #[command(flatten)]
    selector: SelectorArg,
    /// End after N deliveries
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// End once no message is ready, held or waiting for a retry
    #[arg(long)]
    until_empty: bool,
    /// Kill a program that runs for longer, and retry its message after the backoff
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// The program and its arguments. No shell is involved
    #[arg(last = true, required = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

struct Job {
    args: Args,
    /// Why the program cannot be started. No message is to blame for that.
    start_error: OnceLock<anyhow::Error>,
    stop: CancellationToken,
    reaper: Reaper,
}

pub async fn run(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    which::which(&args.program[0]).with_context(|| {
        format!(
            "cannot run {}. Check its path, and that it is executable",
            args.program[0].display()
        )
    })?;
    let client = target.connect("work").await?;
    let queue = args.selector.open(&client, &args.queue).await?;
    let mut pool = queue.workers().concurrency(args.workers.into());
    if let Some(count) = args.count {
        pool = pool.count(count);
    }
    if let Some(timeout) = args.timeout {
        pool = pool.timeout(timeout);
    }
    if args.until_empty {
        pool = pool.until_empty();
    }
    let job = Arc::new(Job {
        args,
        start_error: OnceLock::new(),
        stop: CancellationToken::new(),
        reaper: Reaper::start()?,
    });
    let forced = child::stop_on_signal(job.stop.clone())?;
    let shared = Arc::clone(&job);
    let stopping = async {
        job.stop.cancelled().await;
        print_notice(
            "Taking no more messages, and waiting for the running programs, and for the broker to confirm their results. A second signal ends it at once.",
        );
    };
    let Tally {
        acked,
        retried,
        rejected,
        backed_out,
        lost,
        ..
    } = tokio::select! {
        tally = pool.run_until(stopping, move |message| handle(Arc::clone(&shared), message)) => tally?,
        () = forced => anyhow::bail!("a second signal ended the running programs, and their messages are backed out"),
    };
    _ = queue.client().close().await;
    print_notice(format_args!(
        "Acknowledged {acked}, retried {retried}, rejected {rejected}, backed out {backed_out}, lost {lost}."
    ));
    job.start_error
        .get()
        .map_or(Ok(ExitCode::SUCCESS), |start_error| {
            Err(anyhow::anyhow!("{start_error:#}"))
        })
}

/// Each field of `--json` but the body, and each property whose name can be a variable's.
fn environment(queue: &str, message: &Received) -> Vec<(String, String)> {
    let text = |value: serde_json::Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let fields = crate::describe::descriptor(message)
        .into_iter()
        .map(|(name, value)| (name.to_ascii_uppercase(), text(value)));
    let is_plain = |name: &str| {
        name.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let properties = message
        .properties()
        .iter()
        .filter(|(name, _)| is_plain(name))
        .map(|(name, value)| (format!("PROPERTY_{name}"), value.clone()));
    let all = fields
        .chain(properties)
        .chain([("QUEUE".to_owned(), queue.to_owned())]);
    // The kernel takes no NUL, and no variable over 128 KiB.
    all.filter(|(_, value)| value.len() < 120 << 10)
        .map(|(name, value)| (format!("KEELMQ_{name}"), value.replace('\0', "\u{fffd}")))
        .collect()
}

fn start(job: &Job, message: &Received) -> std::io::Result<Running> {
    // The body goes in a memfd and not a pipe, so that the program cannot read a partial body if
    // this process dies.
    let mut input = File::from(rustix::fs::memfd_create(
        "body",
        rustix::fs::MemfdFlags::CLOEXEC,
    )?);
    input.write_all(message.body())?;
    input.rewind()?;
    let mut command = tokio::process::Command::new(&job.args.program[0]);
    for (name, _) in std::env::vars_os() {
        if name
            .to_str()
            .and_then(|name| name.strip_prefix("KEELMQ_"))
            .is_some_and(|name| {
                name.starts_with("PROPERTY_")
                    || OPTIONAL_FIELDS.split(' ').any(|field| field == name)
            })
        {
            command.env_remove(name);
        }
    }
    job.reaper.spawn(
        command
            .args(&job.args.program[1..])
            .envs(environment(&job.args.queue, message))
            .stdin(input)
            .stderr(Stdio::piped()),
    )
}

async fn handle(job: Arc<Job>, message: Received) -> Verdict {
    let program = &job.args.program[0];
    let mut running = match start(&job, &message) {
        Ok(running) => running,
        Err(error) => {
            _ = job.start_error.set(
                anyhow::Error::from(error).context(format!("cannot run {}", program.display())),
            );
            job.stop.cancel();
            return Verdict::Release;
        }
    };
    let forwarding = tokio::spawn(forward_stderr(
        running.child.stderr.take().expect("it is piped"),
    ));
    let status = running.wait().await;
    let last_line = tokio::time::timeout(STDERR_DEADLINE, forwarding)
        .await
        .ok()
        .and_then(Result::ok)
        .unwrap_or_default();
    let status = match status {
        Ok(status) if status.success() => return Verdict::Ack,
        Ok(status) => status,
        Err(error) => return Verdict::Backout(error.to_string()),
    };
    let error = format!("{} ended with {status}. {last_line}", program.display())
        .trim_end()
        .to_owned();
    let (action, verdict): (_, fn(String) -> Verdict) = match status.code() {
        Some(TEMPORARY_FAILURE) => ("Retrying", Verdict::Retry),
        Some(DATA_ERROR) => ("Rejecting", Verdict::Reject),
        _ => ("Backing out", Verdict::Backout),
    };
    print_notice(format_args!(
        "{action} message {}, because the program ended with {status}.",
        message.id()
    ));
    verdict(error)
}

/// Copies a program's standard error to ours, and returns its last line.
async fn forward_stderr(mut errors: ChildStderr) -> String {
    let mut tail = Vec::new();
    let mut buffer = vec![0; 64 << 10];
    let mut ours = tokio::io::stderr();
    while let Ok(read @ 1..) = errors.read(&mut buffer).await {
        _ = ours
            .write_all(&buffer[..read])
            .await
            .and(ours.flush().await);
        tail.extend_from_slice(&buffer[..read]);
        tail.drain(..tail.len().saturating_sub(MAX_ERROR / 2));
    }
    one_line(
        String::from_utf8_lossy(&tail)
            .trim_end()
            .lines()
            .next_back()
            .unwrap_or_default(),
    )
}
