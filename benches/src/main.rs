//! Measures keelmq beside Redis and the disk itself. `docs/performance.md` gives the method.

mod depth;
mod disk;
mod keelmq;
mod redis;
mod report;
mod system;
mod topics;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::ensure;
use clap::{Parser, ValueEnum};
use keelmq_harness::{BrokerProcess, FlashSale};

use crate::keelmq::Keelmq;
use crate::redis::Redis;
use crate::report::{Comparison, Report};
use crate::system::{Load, System};

const ROUND_TRIP: Duration = Duration::from_millis(20);

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// One producer, one 1 KiB put at a time
    W1,
    /// 64 connections, each one 1 KiB put at a time
    W2,
    /// 256 puts of 1 KiB in flight, and one acknowledging consumer
    W3,
    /// W3 with 40 KiB
    W4,
    /// 300,000 of 1 KiB queued: memory, and the time from a kill to the first get
    W5,
    /// W3 through a channel between two brokers, and again with 20 ms of round-trip delay
    W7,
    /// 2,000,000 small messages, 10,000 queues and 5,000 connections, on keelmq alone
    Depth,
    /// 100 subscribers, and 100,000 subscriptions that do not match, on keelmq alone
    Topics,
    /// The flash sale, on keelmq alone
    Sale,
}

/// Exits 1 if keelmq misses a target.
#[derive(Parser)]
struct Args {
    /// The workloads to run [default: all]
    workloads: Vec<Workload>,
    /// A folder on the disk to measure. Its data is deleted afterwards
    #[arg(long, default_value = "/var/tmp")]
    scratch: PathBuf,
    /// The length of each run
    #[arg(long, default_value_t = 2)]
    seconds: u64,
    /// The median of so many runs is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// The orders of the flash sale
    #[arg(long, default_value_t = 30_000, value_parser = clap::value_parser!(u64).range(100..))]
    orders: u64,
    /// The binary to measure [default: a release build of this source]
    #[arg(long)]
    keelmq: Option<PathBuf>,
    /// Report a missed target, and still exit 0
    #[arg(long)]
    no_targets: bool,
}

/// One thread makes the load, so that it takes the same share of the machine from each system.
#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<ExitCode> {
    let args = Args::parse();
    let binary = args.keelmq.clone().map_or_else(build_keelmq, Ok)?;
    let wanted = |workload| args.workloads.is_empty() || args.workloads.contains(&workload);
    let mut report = Report::new(disk::measure(&args.scratch)?);

    let loads = [
        (Workload::W1, Load::Puts { connections: 1 }),
        (Workload::W2, Load::Puts { connections: 64 }),
        (Workload::W3, Load::Through { size: 1 << 10 }),
        (Workload::W4, Load::Through { size: 40 << 10 }),
    ];
    for (workload, load) in loads.into_iter().filter(|(workload, _)| wanted(*workload)) {
        let mut runs = Vec::new();
        for _ in 0..args.runs {
            let keelmq = new_then_warm(Keelmq::start(&binary, &args.scratch).await?, load, &args).await?;
            let redis = new_then_warm(Redis::start(&args.scratch).await?, load, &args).await?;
            runs.push(Comparison { keelmq, redis });
        }
        report.rates(workload, &runs);
    }
    if wanted(Workload::W5) {
        let keelmq = system::backlog(Keelmq::start(&binary, &args.scratch).await?).await?;
        report.backlog(keelmq, system::backlog(Redis::start(&args.scratch).await?).await?);
    }
    if wanted(Workload::W7) {
        let (load, mut runs) = (Load::Through { size: 1 << 10 }, Vec::new());
        for _ in 0..args.runs {
            let alone = new_then_warm(Keelmq::start(&binary, &args.scratch).await?, load, &args).await?;
            let near =
                new_then_warm(Keelmq::start_pair(&binary, &args.scratch, None).await?, load, &args).await?;
            let far = new_then_warm(
                Keelmq::start_pair(&binary, &args.scratch, Some(ROUND_TRIP)).await?,
                load,
                &args,
            )
            .await?;
            runs.push([alone, near, far]);
        }
        report.channel(&runs);
    }
    if wanted(Workload::Depth) {
        report.depth(&depth::measure(&binary, &args.scratch).await?);
    }
    if wanted(Workload::Topics) {
        report.topics(&topics::measure(&binary, &args.scratch).await?);
    }
    if wanted(Workload::Sale) {
        let mut broker = BrokerProcess::start(&binary, &args.scratch, &[])?;
        report.sale(&FlashSale { orders: args.orders }.run(&mut broker).await?);
    }
    Ok(if report.finish() || args.no_targets { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The rate on a new folder, and again after enough traffic to wrap keelmq's log several times.
async fn new_then_warm(mut system: impl System, load: Load, args: &Args) -> anyhow::Result<[f64; 2]> {
    let length = Duration::from_secs(args.seconds);
    let new = load.run(&system, length).await?;
    system.empty().await?;
    system::warm_up(&system).await?;
    Ok([new, load.run(&system, length).await?])
}

fn build_keelmq() -> anyhow::Result<PathBuf> {
    ensure!(!cfg!(debug_assertions), "run the benchmark with --release");
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let built = Command::new(env!("CARGO"))
        .args(["build", "--release", "--package", "keelmq"])
        .current_dir(workspace)
        .status()?;
    ensure!(built.success(), "keelmq did not build");
    Ok(std::env::current_exe()?.with_file_name("keelmq"))
}
