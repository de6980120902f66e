//! Measures keelmq beside its peers, the disk and the loopback. `docs/reference/performance.md` gives the method.

mod alone;
mod chart;
mod contest;
mod depth;
mod failover;
mod leases;
mod limits;
mod loads;
mod report;
mod stalls;
mod systems;
mod topics;
mod traffic;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Parser, ValueEnum};

use crate::contest::Contest;
use crate::loads::Load;
use crate::report::Report;
use crate::systems::{Keelmq, Peer};

/// A workload that takes longer has hung.
const PATIENCE: Duration = Duration::from_secs(1200);

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Workload {
    /// One producer, one 1 KiB put at a time
    W1,
    /// 64 connections, each one 1 KiB put at a time
    W2,
    /// 256 puts of 1 KiB in flight, and one acknowledging consumer. It includes W8, which has BOTHRESH(3) and a BOQNAME
    W3,
    /// W3 with 40 KiB
    W4,
    /// Request and reply of 2 KiB in transactions, by 32 requesters
    W6,
    /// Put to delivery, at 800 puts of 40 KiB a second
    Latency,
    /// 300,000 of 1 KiB queued: memory, and the time from a kill to the first get
    W5,
    /// W3 through a channel between two brokers, and again with 20 ms of round-trip delay
    W7,
    /// Lease and acknowledge over HTTP, beside one native get at a time
    Http,
    /// The share of W3's CPU time that is under the engine's lock
    Lock,
    /// W3 through one AMQP 1.0 client, beside RabbitMQ
    Amqp,
    /// W3 over TLS
    Tls,
    /// Non-persistent put to delivery, through the Unix socket
    Local,
    /// Draining a backlog that is in no cache
    Cold,
    /// Small messages beside one of 100 MB, and beside compaction
    Bystander,
    /// 2,000,000 small messages, 10,000 queues and 5,000 connections
    Depth,
    /// 100 subscribers, and 100,000 subscriptions that do not match
    Topics,
    /// The longest delay that each heavy operation causes another client
    Stalls,
    /// The flash sale
    Sale,
    /// W1 to W4 on three members, beside three nodes of RabbitMQ and of NATS
    Group,
    /// The time until clients resume after a group's leader is killed or falls silent
    Failover,
}

/// Exits 1 if keelmq misses a target.
#[derive(Parser)]
struct Args {
    /// The workloads to run [default: all]
    #[arg(ignore_case = true)]
    workloads: Vec<Workload>,
    /// The peers to start [default: those that are installed]
    #[arg(long, value_delimiter = ',', num_args = 0..)]
    peers: Option<Vec<Peer>>,
    /// A folder on the disk to measure. Its data is deleted afterwards
    #[arg(long, default_value = "/var/tmp")]
    scratch: PathBuf,
    /// The length of each round
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u64).range(1..=60))]
    seconds: u64,
    /// The median of so many rounds is reported
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The orders of the flash sale, two thirds of which fill its queue
    #[arg(long, default_value_t = 30_000, value_parser = clap::value_parser!(u64).range(100..))]
    orders: u64,
    /// Divide the messages, queues and subscribers of `stalls` and `failover` by this
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    scale_down: u16,
    /// Measure new folders
    #[arg(long)]
    no_warm_up: bool,
    /// The binary to measure [default: a release build of this source]
    #[arg(long)]
    keelmq: Option<PathBuf>,
    /// Another keelmq binary, which takes turns with the first as a peer does
    #[arg(long)]
    baseline: Option<PathBuf>,
    /// The folder for results.json and speed.svg
    #[arg(long, default_value = "target/benchmark")]
    out: PathBuf,
    /// Report a missed target, and still exit 0
    #[arg(long)]
    no_targets: bool,
}

struct Setup {
    binary: PathBuf,
    baseline: Option<PathBuf>,
    scratch: PathBuf,
    peers: Vec<Peer>,
    length: Duration,
    rounds: usize,
    orders: u64,
    scale_down: usize,
    warm_up: bool,
}

impl Setup {
    async fn keelmq(&self) -> anyhow::Result<Keelmq> {
        Keelmq::start(&self.binary, &self.scratch).await
    }
}

/// One thread makes the load, so that it takes the same share of the machine from each system.
#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<ExitCode> {
    let args = Args::parse();
    let setup = Setup {
        binary: args.keelmq.map_or_else(build_keelmq, Ok)?,
        baseline: args.baseline,
        scratch: std::path::absolute(args.scratch)?,
        peers: args.peers.unwrap_or_else(installed_peers),
        length: Duration::from_secs(args.seconds),
        rounds: args.rounds.into(),
        orders: args.orders,
        scale_down: args.scale_down.into(),
        warm_up: !args.no_warm_up,
    };
    std::fs::create_dir_all(&args.out)?;
    let (mut report, mut contest, tasks) = (Report::default(), None, tokio::task::LocalSet::new());
    for &workload in Workload::value_variants()
        .iter()
        .filter(|workload| args.workloads.is_empty() || args.workloads.contains(workload))
    {
        report.workload = format!("{workload:?}");
        let work = tokio::time::timeout(
            PATIENCE,
            tasks.run_until(run(workload, &setup, &mut contest, &mut report)),
        );
        tokio::select! {
            ended = work => ended?.with_context(|| format!("{workload:?} failed"))?,
            // Returning drops the servers, and so deletes their data.
            _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
        }
        report.print_workload();
        std::fs::write(
            args.out.join("results.json"),
            serde_json::to_string_pretty(&report)?,
        )?;
    }
    std::fs::write(args.out.join("speed.svg"), chart::draw(&report)?)?;
    println!(
        "Targets missed: {}. The results are in {}.",
        report.missed(),
        args.out.display()
    );
    Ok(if report.missed() == 0 || args.no_targets {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// The peers run from the first workload that needs them warm until the first that does not.
async fn run<'a>(
    workload: Workload,
    setup: &'a Setup,
    running: &mut Option<Contest<'a>>,
    report: &mut Report,
) -> anyhow::Result<()> {
    use Workload::*;
    let mut contest = running
        .take()
        .filter(|_| matches!(workload, W1 | W2 | W3 | W4 | W6 | Latency));
    let mut peers = async || match contest.take() {
        Some(contest) => Ok(contest),
        None => Contest::with_peers(setup).await,
    };
    match workload {
        W1 => running.insert(peers().await?).lone_puts(report).await,
        W2 => running.insert(peers().await?).many_producers(report).await,
        W3 => running.insert(peers().await?).small_bodies(report).await,
        W4 => running.insert(peers().await?).large_bodies(report).await,
        W6 => {
            running
                .insert(peers().await?)
                .race(report, Load::RequestReply, 5.0)
                .await
        }
        Latency => running.insert(peers().await?).latency(report).await,
        W5 => contest::backlog(setup, report).await,
        W7 => contest::channel(setup, report).await,
        Http => leases::measure(setup, report).await,
        Lock => alone::lock_share(setup, report).await,
        Amqp => contest::amqp(setup, report).await,
        Tls => contest::tls(setup, report).await,
        Local => alone::non_persistent(setup, report).await,
        Cold => alone::cold(setup, report).await,
        Bystander => alone::bystander(setup, report).await,
        Depth => depth::measure(&setup.binary, &setup.scratch, report).await,
        Topics => topics::measure(&setup.binary, &setup.scratch, report).await,
        Stalls => stalls::measure(setup, report).await,
        Sale => alone::sale(setup, report).await,
        Group => contest::groups(setup, report).await,
        Failover => failover::measure(setup, report).await,
    }
}

fn installed_peers() -> Vec<Peer> {
    let (installed, missing): (Vec<Peer>, _) = Peer::value_variants()
        .iter()
        .partition(|peer| which::which(peer.program()).is_ok());
    for peer in missing {
        println!(
            "{} is not on PATH, and is left out. docs/reference/performance.md says how to install it.",
            peer.program()
        );
    }
    installed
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
