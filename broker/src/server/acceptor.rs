//! Accepts connections on any port, checks them against the limits, and gives each a task.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::Refusal;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio_util::task::TaskTracker;

use super::descriptors::Reservation;
use super::handle::{EngineHandle, STOP_DEADLINE};
use super::limits::{ConnectionPermit, Limits};
use super::os_users;
use crate::engine::{Caller, Owner};

/// How long a peer has, from its connection to the end of its handshake.
pub const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
/// Accepting fails when the process is out of files, and trying again at once would fail too.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

/// Somebody who has connected, and is not yet authenticated.
pub struct RemotePeer {
    /// What is known of it so far.
    pub caller: Caller,
    /// Its address, or its user on the Unix socket, for log lines.
    pub origin: String,
    /// Set if it is over a limit. It then has a short time to be told so, in its own protocol.
    pub over_limit: Option<Refusal>,
}

impl RemotePeer {
    /// Whether it is root or the broker's own user, on this host.
    pub fn is_broker_owner(&self) -> bool {
        match (&self.caller.os_user, &self.caller.owner) {
            (Some((_, is_administrator)), _) => *is_administrator,
            (None, Owner::Trusted(name)) => os_users::names_root_or_broker(name),
            (None, _) => false,
        }
    }
}

#[derive(Clone)]
pub struct Acceptor {
    handle: Arc<EngineHandle>,
    limits: Arc<Limits>,
    tasks: TaskTracker,
}

impl Acceptor {
    pub fn new(handle: Arc<EngineHandle>, limits: Arc<Limits>) -> Self {
        Self {
            handle,
            limits,
            tasks: TaskTracker::new(),
        }
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Runs a task that a stopping broker waits for.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }

    /// Gives the connections of a stopping broker time to send their last answers.
    pub async fn wait_for_connections(&self) {
        self.tasks.close();
        // After a failure of the disk, no answer that the connections wait for will come.
        if self
            .handle
            .running()
            .is_none_or(|engine| !engine.is_log_closed() || engine.term().is_some())
        {
            _ = tokio::time::timeout(STOP_DEADLINE, self.tasks.wait()).await;
        }
    }

    /// Returns when the broker stops.
    pub async fn accept_tcp<F: Future<Output = ()> + Send + 'static>(
        &self,
        listener: TcpListener,
        serve: impl Fn(TcpStream, RemotePeer) -> F + Clone + Send + 'static,
    ) {
        while let Some((stream, from)) = self.next(|| listener.accept()).await {
            // A connection that cannot take the option is already broken, and its first read says so.
            _ = stream.set_nodelay(true);
            let address = Some(from.ip().to_canonical());
            let serve = serve.clone();
            let serve = move |over_limit: Option<Refusal>| async move {
                // A caller that is refused anyway is not worth a read of the user database.
                let owner = if from.ip().to_canonical().is_loopback() && over_limit.is_none() {
                    os_users::owner_of(&stream).await
                } else {
                    Owner::Remote
                };
                let peer = RemotePeer {
                    caller: Caller {
                        address,
                        owner,
                        ..Caller::default()
                    },
                    origin: from.to_string(),
                    over_limit,
                };
                serve(stream, peer).await;
            };
            self.spawn_within_limits(address, false, serve).await;
        }
    }

    /// Returns when the broker stops.
    pub async fn accept_unix<F: Future<Output = ()> + Send + 'static>(
        &self,
        listener: UnixListener,
        serve: impl Fn(UnixStream, RemotePeer) -> F + Clone + Send + 'static,
    ) {
        while let Some((stream, _)) = self.next(|| listener.accept()).await {
            let Ok(credentials) = stream.peer_cred() else {
                continue;
            };
            let uid = credentials.uid();
            let is_administrator = os_users::is_root_or_broker(uid);
            let serve = serve.clone();
            let serve = move |over_limit| async move {
                let (user, owner) = os_users::look_up(uid).await;
                let peer = RemotePeer {
                    origin: format!("user {user} on the socket"),
                    caller: Caller {
                        os_user: Some((user, is_administrator)),
                        process: credentials.pid().and_then(|pid| pid.try_into().ok()),
                        owner,
                        ..Caller::default()
                    },
                    over_limit,
                };
                serve(stream, peer).await;
            };
            self.spawn_within_limits(None, is_administrator, serve)
                .await;
        }
    }

    /// The next connection, or `None` once the broker stops.
    async fn next<T, F>(&self, accept: impl Fn() -> F) -> Option<T>
    where
        F: Future<Output = std::io::Result<T>>,
    {
        let stop = self.handle.stop_token();
        loop {
            match stop.run_until_cancelled(accept()).await? {
                Ok(accepted) => return Some(accepted),
                Err(error) => {
                    tracing::warn!("Cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Over a limit, `serve` gets the refusal and a short time to send it. The accept loop waits here while
    /// too many are being refused, so further callers stay in the kernel's backlog and take no descriptor.
    async fn spawn_within_limits<F: Future<Output = ()> + Send + 'static>(
        &self,
        address: Option<IpAddr>,
        is_administrator: bool,
        serve: impl FnOnce(Option<Refusal>) -> F,
    ) {
        match self.take_permits(address, is_administrator) {
            Ok(permits) => {
                // Boxed, because an async block would hold a second copy of so large a future.
                let serving = Box::pin(serve(None));
                self.spawn(async move {
                    serving.await;
                    drop(permits);
                });
            }
            Err(refusal) => {
                let reservation = self.limits.descriptors.reserve_for_refusal().await;
                let refusing = Box::pin(serve(Some(refusal)));
                let limits = Arc::clone(&self.limits);
                self.spawn(async move {
                    tokio::select! {
                        biased;
                        () = refusing => {}
                        () = limits.descriptors.refusal_deadline() => {}
                    }
                    drop(reservation);
                });
            }
        }
    }

    fn take_permits(
        &self,
        address: Option<IpAddr>,
        is_administrator: bool,
    ) -> Result<(ConnectionPermit, Reservation), Refusal> {
        let settings = self.handle.port_settings();
        let permit = self
            .limits
            .count_connection(&settings, address, is_administrator)?;
        let reservation = if is_administrator {
            self.limits.descriptors.reserve_for_administrator()?
        } else {
            self.limits.descriptors.reserve(1)?
        };
        Ok((permit, reservation))
    }
}
