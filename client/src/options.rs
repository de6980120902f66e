//! The settings of a connection, and the events that it reports.

use keelmq_protocol::{Login, Refusal};
use keelmq_tls::Tls;
use std::sync::Arc;
use std::time::Duration;

/// The settings of a connection.
#[derive(Debug, Clone)]
#[must_use]
pub struct Options {
    pub(crate) application: String,
    pub(crate) channel: Option<String>,
    pub(crate) heartbeat: Duration,
    pub(crate) timeout: Duration,
    pub(crate) reconnect_for: Duration,
    pub(crate) tls: Option<Tls>,
    pub(crate) login: Option<Login>,
    pub(crate) allows_clear_password: bool,
    observer: Option<Observer>,
}

#[derive(Clone)]
struct Observer(Arc<dyn Fn(Event) + Send + Sync>);

impl std::fmt::Debug for Observer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Observer")
    }
}

impl Default for Options {
    fn default() -> Self {
        let program = std::env::current_exe()
            .ok()
            .and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
        Self {
            application: program.unwrap_or_default(),
            channel: None,
            heartbeat: Duration::from_secs(10),
            timeout: Duration::from_secs(10),
            reconnect_for: Duration::from_secs(300),
            tls: None,
            login: None,
            allows_clear_password: false,
            observer: None,
        }
    }
}

impl Options {
    /// The defaults: the program's own name, 10 s for the heartbeat and the timeout, and 5 minutes to reconnect.
    pub fn new() -> Self {
        Self::default()
    }

    /// The name that operators see. The broker gets its first 128 bytes.
    pub fn application(mut self, name: impl Into<String>) -> Self {
        self.application = name.into();
        self
    }

    /// The SVRCONN channel, whose MAXMSGL and MAXINST then apply. The default is one with no limits.
    pub fn channel(mut self, name: impl Into<String>) -> Self {
        self.channel = Some(name.into());
        self
    }

    /// The interval between heartbeats. Either end closes the connection after two intervals of silence. The broker
    /// grants 100 ms to 300 s.
    ///
    /// A task on the caller's runtime sends the heartbeats, so do not block all of its threads for long.
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        self.heartbeat = interval;
        self
    }

    /// Secures each connection over TCP, and checks that the broker's certificate has its host's name.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    /// A user of `keelmq user add`. The password is sent only over TLS, loopback or the Unix socket.
    pub fn login(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.login = Some(Login {
            user: user.into(),
            password: password.into(),
        });
        self
    }

    /// Lets the password cross a network without TLS, where anybody on the way can read it.
    pub fn allow_clear_password(mut self) -> Self {
        self.allows_clear_password = true;
        self
    }

    /// How long to wait for each server.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long to try for a new connection after one is lost. Calls wait meanwhile.
    ///
    /// Keep it below the queue manager's SESSINT, after which the outcomes of unanswered calls are unknown.
    pub fn reconnect_for(mut self, patience: Duration) -> Self {
        self.reconnect_for = patience;
        self
    }

    /// A lost connection ends the client at once.
    pub fn no_reconnect(self) -> Self {
        self.reconnect_for(Duration::ZERO)
    }

    /// Calls `observer` when the connection is lost or restored, as for a log line. It must not block.
    pub fn on_event(mut self, observer: impl Fn(Event) + Send + Sync + 'static) -> Self {
        self.observer = Some(Observer(Arc::new(observer)));
        self
    }

    pub(crate) fn report(&self, event: Event) {
        if let Some(Observer(observer)) = &self.observer {
            observer(event);
        }
    }
}

/// A change of the connection, for [`crate::Options::on_event`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The connection was lost, and the client is trying to make another.
    Lost(Refusal),
    /// It has one again, to this server.
    Restored(String),
}
