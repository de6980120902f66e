//! `keelmq serve`: the broker as a service, which answers to signals and reports to systemd.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::group_settings::group_config;
use super::locate::{DEFAULT_ADDRESS, Target, folder_name, state_folder};
use super::logging::Logging;
use super::password::read_password;
use super::settings::Settings;
use super::systemd::{self, READY, STOPPING, WATCHDOG};
use crate::frontend::http;
use crate::server::{DEFAULT_NAME, hash_password};
use crate::{Broker, Config};

/// Health is checked this often, or more if the watchdog needs it.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(
    after_help = "SIGTERM and Ctrl-C stop it cleanly, and SIGHUP reads its certificates again. KEELMQ_LOG=debug logs each connection."
)]
pub struct Args {
    /// A TOML file with any of these flags as keys. A flag or a variable overrides its key, but --mqsc and --http-host add to theirs
    #[arg(long, env = "KEELMQ_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    let mut settings = args.settings;
    if let Some(path) = &args.config {
        settings = settings.over_file(path)?;
    }
    settings.name = settings.name.or_else(|| target.qmgr.clone());
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let logging = Logging::start(settings.log_format.unwrap_or_default())?;
    // Each connection and each segment that is being read takes a file.
    let files = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files.maximum,
            ..files
        },
    ) {
        tracing::warn!("Cannot raise the limit on open files: {error}");
    }
    // The caller would print the error straight to standard error, which may be blocked.
    let error = runtime
        .block_on(serve(settings, &logging))
        .err()
        .map(|error| format!("{error:#}"));
    logging.finish(error.as_deref());
    Ok(if error.is_some() {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn notify_systemd(states: &[&str]) {
    if let Err(error) = systemd::notify(states) {
        tracing::warn!("Cannot notify systemd: {error}");
    }
}

async fn serve(settings: Settings, logging: &Logging) -> anyhow::Result<()> {
    let stop = CancellationToken::new();
    let mut hangup = signal(SignalKind::hangup())?;
    // A signal during recovery is kept, and stops the broker as soon as that is done.
    tokio::spawn(super::child::stop_on_signals(
        [SignalKind::terminate(), SignalKind::interrupt()],
        stop.clone(),
    )?);
    let mut checks =
        tokio::time::interval(systemd::watchdog_limit().map_or(CHECK_INTERVAL, |limit| {
            (limit / 4).clamp(Duration::from_millis(1), CHECK_INTERVAL)
        }));
    let mut starting = std::pin::pin!(start(&settings, &stop));
    let broker = loop {
        tokio::select! {
            started = &mut starting => break started?,
            _ = checks.tick(), if settings.is_standby() => notify_systemd(&[WATCHDOG]),
        }
    };
    let Some(broker) = broker else { return Ok(()) };
    start_http(&broker, &settings)?;
    tracing::info!(
        "Administer it with: keelmq mqsc --server unix:{}",
        broker.socket().display()
    );
    let ready = format!("{} ready on {}", broker.name(), broker.address());
    logging.announce(&ready);
    notify_systemd(&[READY, &systemd::status(&ready)]);

    let failed = broker.stop_token();
    let mut last = Ok(());
    loop {
        tokio::select! {
            () = stop.cancelled() => break,
            () = failed.cancelled() => break,
            _ = hangup.recv() => broker.reload(),
            _ = checks.tick() => {
                let health = broker.check_health();
                if health != last {
                    if let (Err(why), Ok(())) = (&health, &last) {
                        tracing::error!("The broker is not healthy. {why}");
                    }
                    notify_systemd(&[&systemd::status(health.as_ref().err().unwrap_or(&ready))]);
                }
                if health.is_ok() {
                    notify_systemd(&[WATCHDOG]);
                }
                last = health;
            }
        }
    }
    notify_systemd(&[STOPPING]);
    broker.stop()?;
    tracing::info!("Stopped cleanly.");
    Ok(())
}

/// Returns None if a standby was stopped before it could take over.
async fn start(settings: &Settings, stop: &CancellationToken) -> anyhow::Result<Option<Broker>> {
    let data = match &settings.data {
        Some(data) => data.clone(),
        None => state_folder()?.join(folder_name(
            settings.name.as_deref().unwrap_or(DEFAULT_NAME),
        )),
    };
    let read = |file| read_password(Some(file), "").context("cannot use `admin-password-file`");
    let password = settings
        .admin_password_file
        .as_deref()
        .map(read)
        .transpose()?;
    let config = Config {
        name: settings.name.clone(),
        listen: settings
            .listen
            .as_deref()
            .unwrap_or(DEFAULT_ADDRESS)
            .to_owned(),
        socket: settings.socket.clone(),
        scripts: settings.mqsc.clone(),
        admin_password_hash: password
            .map(|password| hash_password(&password))
            .transpose()?,
        segment_size: settings.segment_size,
        group: group_config(settings)?,
        ..Config::new(&data)
    };
    let mut is_first_try = true;
    while !stop.is_cancelled() {
        // Each try waits a second for the lock.
        let config = config.clone();
        match tokio::task::spawn_blocking(move || Broker::start(config)).await? {
            Err(error)
                if settings.is_standby()
                    && matches!(
                        error.downcast_ref(),
                        Some(keelmq_storage::Error::Locked { .. })
                    ) => {}
            started => return started.map(Some),
        }
        if std::mem::take(&mut is_first_try) {
            let text = format!("Standing by, while another broker has {}.", data.display());
            tracing::info!("{text}");
            notify_systemd(&[READY, &systemd::status(&text)]);
        }
    }
    Ok(None)
}

fn start_http(broker: &Broker, settings: &Settings) -> anyhow::Result<()> {
    let Some(address) = &settings.http else {
        if settings.allows_clear_passwords() || !settings.http_host.is_empty() {
            tracing::warn!("--http-host and --http-clear-passwords have no effect without --http.");
        }
        return Ok(());
    };
    let listener = std::net::TcpListener::bind(address).with_context(|| {
        format!("cannot listen on {address} (choose another address with --http HOST:PORT)")
    })?;
    tracing::info!("The console is at http://{}/", listener.local_addr()?);
    broker.serve_http(
        listener,
        http::Settings {
            hosts: settings.http_host.clone(),
            allows_clear_passwords: settings.allows_clear_passwords(),
        },
    )
}
