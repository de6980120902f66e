//! `keelmq group demo`: three members as child processes, on loopback.

use std::io::Write;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use keelmq_client::Options;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::signal::unix::SignalKind;
use tokio_util::sync::CancellationToken;

use super::child::stop_on_signals;
use super::group::write_key;
use crate::server::SOCKET;
use crate::status::GroupReport;

const NAMES: [&str; 3] = ["mq-0", "mq-1", "mq-2"];
const POLL: Duration = Duration::from_millis(100);
/// A member that was stopped or killed is started again after this long.
const RESTART_AFTER: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// A folder to keep the members' data in [default: a temporary one]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// The first member's port for clients, which the others' follow. 0 takes free ones
    #[arg(long, default_value_t = 1414, value_parser = clap::value_parser!(u16).range(..=65533))]
    port: u16,
}

struct Member {
    name: &'static str,
    address: String,
    command: Command,
    log: PathBuf,
    state: State,
}

enum State {
    Running(Child),
    EndedAt(tokio::time::Instant),
}

fn say(text: impl std::fmt::Display) {
    // The members must be stopped properly even if nobody reads this any more.
    _ = writeln!(std::io::stdout(), "{text}");
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let stop = CancellationToken::new();
    tokio::spawn(stop_on_signals(
        [
            SignalKind::terminate(),
            SignalKind::interrupt(),
            SignalKind::hangup(),
        ],
        stop.clone(),
    )?);
    let temporary = tempfile::Builder::new().prefix("keelmq-demo-").tempdir()?;
    let folder = &std::path::absolute(args.data.as_deref().unwrap_or(temporary.path()))?;
    let mut members = start_members(folder, args.port)?;
    let watched = stop.run_until_cancelled(watch(&mut members, folder)).await;
    for member in &mut members {
        if let State::Running(child) = &mut member.state {
            if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
                _ = kill_process(pid, Signal::TERM);
            }
            child.wait().await?;
        }
    }
    watched.transpose()?;
    Ok(ExitCode::SUCCESS)
}

fn start_members(folder: &Path, first_port: u16) -> anyhow::Result<Vec<Member>> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let key = folder.join("group.pem");
    if !key.exists() {
        write_key(&key)?;
    }
    // All six ports are held together, so that no two are the same.
    let client_ports = [0, 1, 2].map(|index| {
        if first_port == 0 {
            0
        } else {
            first_port + index
        }
    });
    let mut held = Vec::new();
    for port in client_ports.into_iter().chain([0; 3]) {
        let listener = TcpListener::bind(("127.0.0.1", port));
        held.push(listener.with_context(|| {
            format!("cannot listen on port {port} (choose others with --port)")
        })?);
    }
    let addresses = held
        .iter()
        .map(|listener| Ok(listener.local_addr()?.to_string()));
    let addresses: Vec<String> = addresses.collect::<std::io::Result<_>>()?;
    drop(held);

    let (for_clients, for_members) = addresses.split_at(NAMES.len());
    let list: Vec<String> = NAMES
        .iter()
        .zip(for_members)
        .map(|(name, address)| format!("{name}={address}"))
        .collect();
    let mut members = Vec::new();
    for (name, address) in NAMES.into_iter().zip(for_clients) {
        let log = folder.join(format!("{name}.log"));
        let output = std::fs::File::options()
            .create(true)
            .append(true)
            .open(&log)?;
        let mut command = Command::new(std::env::current_exe()?);
        // Settings that are meant for another broker must not reach the members.
        let is_setting = |name: &str| name.starts_with("KEELMQ_") && name != "KEELMQ_LOG";
        command
            .env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| !is_setting(&name.to_string_lossy())))
            .args([
                "serve",
                "--member",
                name,
                "--listen",
                address,
                "--members",
                &list.join(","),
            ])
            .arg("--group-key")
            .arg(&key)
            .arg("--data")
            .arg(folder.join(name))
            .stdout(Stdio::null())
            .stderr(output)
            .kill_on_drop(true);
        let state = State::Running(command.spawn()?);
        members.push(Member {
            name,
            address: address.clone(),
            command,
            log,
            state,
        });
    }
    Ok(members)
}

/// Reports each change of the leader, and starts members again. It returns only with an error.
async fn watch(members: &mut [Member], folder: &Path) -> anyhow::Result<()> {
    let addresses: Vec<&str> = members
        .iter()
        .map(|member| member.address.as_str())
        .collect();
    let servers = addresses.join(",");
    let mut leader = None;
    let mut has_formed = false;
    loop {
        tokio::time::sleep(POLL).await;
        for member in members.iter_mut() {
            member.review(has_formed)?;
        }
        let Ok(json) = Options::new().group_status(&servers).await else {
            continue;
        };
        let now = serde_json::from_str::<GroupReport>(&json)?.status.leader;
        if now.is_some() && !std::mem::replace(&mut has_formed, true) {
            introduce(members, &servers, folder);
        }
        if now != leader {
            say(now.as_ref().map_or("No member leads.".to_owned(), |name| {
                format!("{name} leads.")
            }));
            leader = now;
        }
    }
}

fn introduce(members: &[Member], servers: &str, folder: &Path) {
    say(format_args!("The group is ready on {servers}"));
    say(format_args!(
        "Its data and logs are in {}. Ctrl-C stops it.\n",
        folder.display()
    ));
    for member in members {
        if let State::Running(child) = &member.state {
            say(format_args!(
                "  {} is process {}, at {}",
                member.name,
                child.id().unwrap_or(0),
                member.address
            ));
        }
    }
    // Only a socket makes its caller an administrator.
    let sockets = NAMES.map(|name| format!("unix:{}", folder.join(name).join(SOCKET).display()));
    let sockets = shell_words::quote(&sockets.join(",")).into_owned();
    say(format_args!(
        "\nTry this in another terminal. Then kill the leader's process, and try it again.\n\n  \
         export KEELMQ_SERVER={sockets}\n  \
         echo 'DEFINE QLOCAL(ORDERS)' | keelmq mqsc\n  \
         echo 'order 17' | keelmq put ORDERS\n  \
         keelmq group status\n"
    ));
}

impl Member {
    fn review(&mut self, has_formed: bool) -> anyhow::Result<()> {
        let name = self.name;
        match &mut self.state {
            State::Running(child) => {
                if child.try_wait()?.is_none() {
                    return Ok(());
                }
                if !has_formed {
                    let log = std::fs::read_to_string(&self.log)?;
                    bail!(
                        "{name} did not start: {}",
                        log.lines().next_back().unwrap_or_default()
                    );
                }
                say(format_args!(
                    "{name} has ended. It is started again in {RESTART_AFTER:?}."
                ));
                self.state = State::EndedAt(tokio::time::Instant::now());
            }
            State::EndedAt(time) if time.elapsed() >= RESTART_AFTER => {
                let child = self.command.spawn()?;
                say(format_args!(
                    "{name} is back, as process {}.",
                    child.id().unwrap_or(0)
                ));
                self.state = State::Running(child);
            }
            State::EndedAt(_) => {}
        }
        Ok(())
    }
}
