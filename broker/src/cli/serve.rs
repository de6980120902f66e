//! `keelmq serve`.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use keelmq_storage::SegmentSize;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use super::locate::{DEFAULT_ADDRESS, Target, folder_name, state_folder};
use crate::server::DEFAULT_NAME;
use crate::{Broker, Config};

#[derive(clap::Args)]
#[command(
    after_help = "SIGTERM and Ctrl-C stop it cleanly, and SIGHUP reads its certificates again. KEELMQ_LOG=debug logs each connection."
)]
pub struct Args {
    /// The queue manager's name [default: the data folder's, or QM1]
    #[arg(long)]
    name: Option<String>,
    /// The folder for the log and the socket [default: ~/.local/state/keelmq/NAME]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// The TCP address. Port 0 takes a free one
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADDRESS)]
    listen: String,
    /// MQSC to run at every start. An object that exists is no error
    #[arg(long, value_name = "FILE")]
    mqsc: Vec<PathBuf>,
    /// The size of the log's files, for a new data folder [default: 16MB]
    #[arg(long, value_name = "SIZE", value_parser = segment_size)]
    segment_size: Option<SegmentSize>,
}

fn segment_size(text: &str) -> Result<SegmentSize, &'static str> {
    SegmentSize::new(super::parse_size(text)?).ok_or("write a whole number of megabytes, from 1MB to 256MB")
}

pub fn run(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .with_env_var("KEELMQ_LOG")
        .from_env_lossy();
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
    logs.with_ansi(std::io::stderr().is_terminal()).log_internal_errors(false).init();

    // Each connection and each segment that is being read takes a file.
    let files = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }) {
        tracing::warn!("Cannot raise the limit on open files: {error}");
    }
    let name = args.name.or_else(|| target.qmgr.clone());
    let data = match args.data {
        Some(data) => data,
        None => state_folder()?.join(folder_name(name.as_deref().unwrap_or(DEFAULT_NAME))),
    };
    let config = Config {
        name,
        listen: args.listen,
        scripts: args.mqsc,
        segment_size: args.segment_size,
        ..Config::new(data)
    };

    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        // A signal during recovery is kept, and stops the broker as soon as that is done.
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut hangup = signal(SignalKind::hangup())?;
        let broker = Broker::start(config)?;
        tracing::info!("Administer it with: keelmq mqsc --server unix:{}", broker.socket().display());
        // The broker serves whether or not anybody reads its output.
        _ = writeln!(std::io::stdout(), "{} ready on {}", broker.name(), broker.address());
        let failed = broker.stop_token();
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            () = failed.cancelled() => {}
            () = async { while hangup.recv().await.is_some() { broker.reload() } } => {}
        }
        broker.stop()?;
        tracing::info!("Stopped cleanly.");
        Ok(ExitCode::SUCCESS)
    })
}
