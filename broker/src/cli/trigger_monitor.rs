//! `keelmq trigger-monitor`: starts a worker for each trigger message, and holds the message until the worker ends.
//!
//! Invariant: on each connection it declares the workers that it has before it takes a trigger, so a
//! restart of the broker does not start them again.

use std::collections::HashMap;
use std::process::{ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::Context;
use keelmq_client::{Backoff, Delivery, Error, Queue, Reason};
use keelmq_protocol::{Launch, Quoted};
use rustix::process::Signal;
use tokio::task::{Id, JoinSet};
use tokio_util::sync::CancellationToken;

use super::child::{self, Reaper, Running};
use super::common::{print_error, print_notice};
use super::locate::Target;

const RECONNECT: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
/// The time from a worker's SIGTERM to its SIGKILL.
const GRACE: Duration = Duration::from_secs(30);
/// The lease that a trigger message gets, so that a LEASE on the initiation queue does not take it
/// back while its worker runs.
const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);

#[derive(clap::Args)]
#[command(
    after_help = "It runs only what an administrator's PROCESS names. Its workers end when it does."
)]
pub struct Args {
    /// The initiation queue
    initq: String,
    /// The most workers at once, over all queues
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    max_workers: u16,
}

struct Worker {
    queue: String,
    name: String,
    /// None while there is no connection.
    trigger: Option<Delivery>,
}

struct Monitor<'a> {
    args: Args,
    target: &'a Target,
    reaper: Reaper,
    stop: CancellationToken,
    exits: JoinSet<std::io::Result<ExitStatus>>,
    workers: HashMap<Id, Worker>,
}

pub async fn run(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let stop = CancellationToken::new();
    let forced = child::stop_on_signal(stop.clone())?;
    let mut monitor = Monitor {
        args,
        target,
        reaper: Reaper::start()?,
        stop,
        exits: JoinSet::new(),
        workers: HashMap::new(),
    };
    tokio::select! {
        ended = monitor.serve() => ended.map(|()| ExitCode::SUCCESS),
        () = forced => anyhow::bail!("a second signal killed the workers"),
    }
}

impl Monitor<'_> {
    async fn serve(&mut self) -> anyhow::Result<()> {
        let stop = self.stop.clone();
        let server = self.target.address()?;
        let mut initq = self.open(&server).await?;
        _ = super::systemd::notify(&[super::systemd::READY]);
        let ended = stop.run_until_cancelled(async {
            loop {
                print_notice(format_args!("Watching {}.", self.args.initq));
                let Err(lost) = self.watch(&initq, &server).await;
                if !lost.reason().is_transient() && !matches!(lost, Error::OutcomeUnknown(_))
                    || self.target.no_reconnect
                {
                    return anyhow::Error::from(lost);
                }
                print_notice(format_args!("{lost} Reconnecting."));
                _ = initq.client().close().await;
                initq = self.reconnect(&server).await;
            }
        });
        let failure = ended.await;
        stop.cancel();
        while let Some(exit) = self.exits.join_next_with_id().await {
            _ = self.report_exit(exit?).await;
        }
        failure.map_or(Ok(()), Err)
    }

    async fn open(&self, server: &str) -> anyhow::Result<Queue> {
        Ok(self
            .target
            .connect_once("trigger-monitor", server)
            .await?
            .queue(&self.args.initq)
            .await?)
    }

    async fn reconnect(&self, server: &str) -> Queue {
        let mut attempts = 0_u32;
        loop {
            tokio::time::sleep(RECONNECT.wait(attempts)).await;
            attempts = attempts.saturating_add(1);
            match self.open(server).await {
                Ok(initq) => return initq,
                Err(error) if attempts.is_power_of_two() && attempts > 4 => print_error(&error),
                Err(_) => {}
            }
        }
    }

    async fn watch(
        &mut self,
        initq: &Queue,
        server: &str,
    ) -> Result<std::convert::Infallible, Error> {
        for worker in self.workers.values_mut() {
            worker.trigger = match initq.adopt_worker(&worker.queue).await {
                Ok(trigger) => trigger
                    .extend_lease(FOR_EVER)
                    .await
                    .map(|()| Some(trigger))?,
                Err(Error::Refused(_)) => None,
                Err(lost) => return Err(lost),
            };
        }
        let mut triggers = initq.consume_with_prefetch(1).await?;
        loop {
            tokio::select! {
                biased;
                Some(exit) = self.exits.join_next_with_id() => self.report_exit(exit.expect("waiting does not panic")).await?,
                trigger = triggers.receive(), if self.workers.len() < self.args.max_workers.into() => self.start(trigger?, initq, server).await?,
            }
        }
    }

    async fn start(&mut self, trigger: Delivery, initq: &Queue, server: &str) -> Result<(), Error> {
        let launch = match trigger.launch().await {
            Ok(Some(launch)) => launch,
            Ok(None) => return Ok(()),
            Err(Error::Refused(why)) if why.reason == Reason::NOT_A_TRIGGER => {
                print_notice(format_args!("Rejecting message {}: {why}", trigger.id()));
                return trigger.reject(why.text).await;
            }
            Err(error) => return Err(error),
        };
        trigger.extend_lease(FOR_EVER).await?;
        match self.spawn(&launch, initq.client().qmgr(), server) {
            Ok(running) => {
                let name = format!(
                    "PROCESS({}) for {}, pid {}",
                    launch.process,
                    launch.queue,
                    running.child.id().unwrap_or_default()
                );
                print_notice(format_args!("Started {name}."));
                let id = self
                    .exits
                    .spawn(wait_or_stop(running, self.stop.clone()))
                    .id();
                self.workers.insert(
                    id,
                    Worker {
                        queue: launch.queue,
                        name,
                        trigger: Some(trigger),
                    },
                );
                Ok(())
            }
            Err(error) => {
                let failure = format!(
                    "PROCESS({}) for {} did not start: {error:#}.",
                    launch.process, launch.queue
                );
                print_notice(&failure);
                trigger.reject(failure).await
            }
        }
    }

    fn spawn(&self, launch: &Launch, qmgr: &str, server: &str) -> anyhow::Result<Running> {
        let words = |text: &str| {
            shell_words::split(text.trim_end().trim_end_matches('&'))
                .with_context(|| format!("{} cannot be split into words", Quoted(text)))
        };
        let command_line = words(&launch.applicid)?;
        let extra_arguments = words(&launch.envrdata)?;
        let (program, arguments) = command_line.split_first().context("it has no APPLICID")?;
        let mut command = tokio::process::Command::new(program);
        command
            .args(arguments)
            .arg(mqtmc2(launch, qmgr))
            .args(extra_arguments)
            .stdin(Stdio::null())
            .env_remove("NOTIFY_SOCKET");
        let variables = [
            ("QUEUE", &*launch.queue),
            ("PROCESS", &launch.process),
            ("USERDATA", &launch.userdata),
            ("TRIGDATA", &launch.trigdata),
            ("SERVER", server),
        ];
        command.envs(variables.map(|(name, value)| (format!("KEELMQ_{name}"), value)));
        self.reaper
            .spawn(&mut command)
            .with_context(|| format!("cannot run {}", Quoted(program)))
    }

    async fn report_exit(
        &mut self,
        (id, exit): (Id, std::io::Result<ExitStatus>),
    ) -> Result<(), Error> {
        let Worker { name, trigger, .. } =
            self.workers.remove(&id).expect("each task has its worker");
        let ending = format!(
            "{name}, ended with {}.",
            exit.as_ref()
                .map_or_else(ToString::to_string, ToString::to_string)
        );
        print_notice(&ending);
        let settled = match trigger {
            Some(trigger) if exit.is_ok_and(|status| status.success()) => trigger.ack().await,
            Some(trigger) => trigger.reject(ending).await,
            None => Ok(()),
        };
        match settled {
            Err(Error::Refused(_)) => Ok(()),
            other => other,
        }
    }
}

async fn wait_or_stop(
    mut running: Running,
    stop: CancellationToken,
) -> std::io::Result<ExitStatus> {
    if let Some(exit) = stop.run_until_cancelled(running.wait_for_group()).await {
        return exit;
    }
    running.signal(Signal::TERM);
    tokio::time::timeout(GRACE, running.wait_for_group()).await?
}

/// IBM's trigger structure in its character form: 732 bytes, with each field padded with blanks.
fn mqtmc2(launch: &Launch, qmgr: &str) -> String {
    let Launch {
        queue,
        process,
        applicid,
        envrdata,
        userdata,
        trigdata,
    } = launch;
    let fields = [
        ("TMC", 4),
        ("   2", 4),
        (queue, 48),
        (process, 48),
        (trigdata, 64),
        ("", 4),
        (applicid, 256),
        (envrdata, 128),
        (userdata, 128),
        (qmgr, 48),
    ];
    let padded = fields.map(|(text, width): (&str, usize)| {
        let text = &text[..text.floor_char_boundary(width)];
        text.to_owned() + &" ".repeat(width - text.len())
    });
    padded.concat()
}
