//! Which broker a command talks to, and where a broker keeps its data by default.

use std::io::IsTerminal;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, bail, ensure};
use keelmq_client::{Client, Endpoint, Event, Options, Tls};
use parking_lot::Mutex;

use super::common::{close, print_notice};
use super::password::read_password;
use crate::server::SOCKET;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:1414";
/// Where brokers under systemd have their sockets.
const SYSTEM_SOCKETS: &str = "/run/keelmq";

#[derive(clap::Args)]
#[command(next_help_heading = "Connecting to a broker, as a client")]
pub struct Target {
    /// The broker: HOST:PORT, unix:PATH, or several with commas [default: the local broker]
    #[arg(long, global = true, env = "KEELMQ_SERVER", value_name = "ADDRESS")]
    server: Option<String>,
    /// The queue manager to use, if several run on this machine
    #[arg(long, global = true, value_name = "NAME")]
    pub qmgr: Option<String>,
    /// The SVRCONN channel to connect through
    #[arg(long, global = true, value_name = "NAME")]
    channel: Option<String>,
    /// Take the channel and the servers from this IBM MQ client channel definition table, in JSON
    #[arg(long, global = true, value_name = "FILE")]
    ccdt: Option<PathBuf>,
    /// Log in as this user
    #[arg(long, global = true, env = "KEELMQ_LOGIN", value_name = "NAME")]
    user: Option<String>,
    /// The file whose first line is the password [default: a prompt]
    #[arg(long, global = true, env = "KEELMQ_PASSWORD_FILE", value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Let the password cross a network without TLS
    #[arg(long, global = true)]
    allow_clear_password: bool,
    /// Use TLS, and trust the system's authorities
    #[arg(long, global = true)]
    tls: bool,
    /// Use TLS, and trust the authorities in this PEM file
    #[arg(long, global = true, env = "KEELMQ_CA", value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Use TLS, and show this certificate
    #[arg(long, global = true, env = "KEELMQ_CERT", value_name = "FILE")]
    cert: Option<PathBuf>,
    /// The private key of --cert [default: the certificate's file]
    #[arg(long, global = true, env = "KEELMQ_KEY_FILE", value_name = "FILE")]
    key_file: Option<PathBuf>,
    #[arg(skip)]
    password: OnceLock<String>,
    /// The clients that have sessions.
    #[arg(skip)]
    clients: Mutex<Vec<Client>>,
    /// Fail as soon as the connection is lost [default: try again for 5 minutes]
    #[arg(long, global = true)]
    pub no_reconnect: bool,
}

/// The folder that holds each queue manager's data folder.
pub fn state_folder() -> anyhow::Result<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    let state = state.or_else(|| std::env::home_dir().map(|home| home.join(".local/state")));
    Ok(state
        .context("there is no home folder to keep data in: name a folder with --data")?
        .join("keelmq"))
}

/// The name of a queue manager's data folder. The manager's name may hold `/` or start with `.`, so
/// those are replaced.
pub fn folder_name(qmgr: &str) -> String {
    let name = qmgr.replace('/', "&");
    name.strip_prefix('.')
        .map_or_else(|| name.clone(), |rest| format!("!{rest}"))
}

impl Target {
    pub async fn connect(&self, command: &str) -> anyhow::Result<Client> {
        self.connect_to(command, None, !self.no_reconnect).await
    }

    /// Connects without automatic reconnection, for one call that must not be repeated.
    pub async fn connect_without_reconnect(&self, command: &str) -> anyhow::Result<Client> {
        self.connect_to(command, None, false).await
    }

    /// Connects to `server` without automatic reconnection, for a command that reconnects by
    /// itself.
    pub async fn connect_once(&self, command: &str, server: &str) -> anyhow::Result<Client> {
        self.connect_to(command, Some(server), false).await
    }

    /// Ends the sessions of this command, which the broker would otherwise keep for SESSINT.
    pub async fn close_all(&self) {
        let clients = std::mem::take(&mut *self.clients.lock());
        futures_util::future::join_all(clients.iter().map(close)).await;
    }

    /// The password file, if no login needs it.
    pub fn unused_password_file(&self) -> Option<&Path> {
        self.password_file
            .as_deref()
            .filter(|_| self.user.is_none())
    }

    fn options(&self, command: &str) -> anyhow::Result<Options> {
        let mut options = Options::new().application(format!("keelmq {command}"));
        if let Some(channel) = &self.channel {
            options = options.channel(channel);
        }
        if self.tls || self.ca.is_some() || self.cert.is_some() {
            let identity = self
                .cert
                .as_deref()
                .map(|cert| (cert, self.key_file.as_deref().unwrap_or(cert)));
            options = options.tls(Tls::from_files(self.ca.as_deref(), identity)?);
        }
        if let Some(user) = &self.user {
            if self.password.get().is_none() {
                ensure!(
                    self.password_file.is_some() || std::io::stdin().is_terminal(),
                    "--user needs --password-file"
                );
                _ = self
                    .password
                    .set(read_password(self.password_file.as_deref(), "Password: ")?);
            }
            options = options.login(user, self.password.get().expect("it was just read"));
        }
        Ok(if self.allow_clear_password {
            options.allow_clear_password()
        } else {
            options
        })
    }

    /// For the calls that any member of a group answers, without a connection to its queue manager.
    pub fn options_and_servers(&self, command: &str) -> anyhow::Result<(Options, String)> {
        Ok((self.options(command)?, self.address()?))
    }

    fn endpoint(&self) -> anyhow::Result<Option<Endpoint>> {
        let endpoint = match &self.ccdt {
            _ if self
                .server
                .as_ref()
                .is_some_and(|server| !server.is_empty()) =>
            {
                None
            }
            Some(table) => Some(Endpoint::from_ccdt(table, self.qmgr.as_deref())?),
            None => Endpoint::from_environment(self.qmgr.as_deref())?,
        };
        Ok(endpoint.map(|endpoint| match &self.channel {
            Some(channel) => endpoint.with_channel(channel),
            None => endpoint,
        }))
    }

    async fn connect_to(
        &self,
        command: &str,
        server: Option<&str>,
        reconnects: bool,
    ) -> anyhow::Result<Client> {
        let options = if reconnects {
            self.options(command)?.on_event(report)
        } else {
            self.options(command)?.no_reconnect()
        };
        let client = match (self.endpoint()?, server) {
            (Some(endpoint), _) => options.connect_to(&endpoint).await?,
            (_, Some(server)) => options.connect(server).await?,
            _ => options.connect(self.address()?).await?,
        };
        if reconnects {
            self.clients.lock().push(client.clone());
        }
        if let Some(wanted) = self.qmgr.as_ref().filter(|wanted| {
            *wanted != client.qmgr() && !wanted.trim().is_empty() && !wanted.starts_with('*')
        }) {
            bail!(
                "Q_MGR_NAME_ERROR (2058): The broker that answered is {}, not {wanted}. Name its address with --server.",
                client.qmgr()
            );
        }
        Ok(client)
    }

    pub fn address(&self) -> anyhow::Result<String> {
        if let Some(endpoint) = self.endpoint()? {
            return Ok(endpoint.all_servers());
        }
        if let Some(server) = self.server.as_ref().filter(|server| !server.is_empty()) {
            return Ok(server.clone());
        }
        let own = entries(state_folder().ok()).map(|folder| {
            (
                folder.file_name().map(ToOwned::to_owned),
                folder.join(SOCKET),
            )
        });
        let system = entries(Some(SYSTEM_SOCKETS.into()))
            .map(|socket| (socket.file_stem().map(ToOwned::to_owned), socket));
        let wanted = self.qmgr.as_deref().map(folder_name);
        let is_wanted = |name: &std::ffi::OsString| {
            wanted.as_ref().is_none_or(|wanted| name == wanted.as_str())
        };
        // A killed broker leaves its socket's file behind.
        let is_live = |socket: &Path| UnixStream::connect(socket).is_ok();
        let named = own
            .chain(system)
            .filter_map(|(name, socket)| Some((name?, socket)));
        let mut running: Vec<_> = named
            .filter(|(name, socket)| is_wanted(name) && is_live(socket))
            .collect();
        running.sort();
        match &running[..] {
            [] => Ok(DEFAULT_ADDRESS.to_owned()),
            [(_, socket)] => Ok(format!("unix:{}", socket.display())),
            several => {
                let names: Vec<_> = several
                    .iter()
                    .map(|(name, _)| name.to_string_lossy())
                    .collect();
                bail!(
                    "several brokers run here: {}. Choose one with --qmgr NAME or --server",
                    names.join(", ")
                )
            }
        }
    }
}

fn entries(folder: Option<PathBuf>) -> impl Iterator<Item = PathBuf> {
    folder
        .and_then(|folder| std::fs::read_dir(folder).ok())
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

fn report(event: Event) {
    match event {
        Event::Lost(why) => print_notice(format_args!("{why} Reconnecting.")),
        Event::Restored(server) => print_notice(format_args!("Reconnected to {server}.")),
        _ => {}
    }
}
