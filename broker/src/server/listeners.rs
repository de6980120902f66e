//! Accepts connections, and finds out who is calling.

use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use keelmq_protocol::{Reason, Refusal};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio_util::task::TaskTracker;

use super::connection;
use super::greeting::Caller;
use super::shared::Shared;
use crate::engine::Peer;

const MAX_CONNECTIONS: usize = 10_000;
/// Lets every client of a restarted broker reconnect at once.
const BACKLOG: u32 = 4096;
/// How long a stopping broker waits for its connections.
const STOP_DEADLINE: Duration = Duration::from_secs(5);
/// Accepting fails when the process is out of files, and only time mends that.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

pub struct Listeners {
    tcp: std::net::TcpListener,
    unix: std::os::unix::net::UnixListener,
    socket: SocketFile,
}

/// Removes the socket's file, so that nobody takes a stopped broker for a running one.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.0);
    }
}

impl Listeners {
    /// The caller holds the folder's lock, so a socket file that exists is a dead broker's.
    pub fn bind(address: &str, socket: PathBuf) -> anyhow::Result<Self> {
        let tcp = std::net::TcpListener::bind(address).with_context(|| {
            format!("cannot listen on {address} (choose another address with --listen HOST:PORT)")
        })?;
        rustix::net::listen(&tcp, BACKLOG as i32)?;
        if !tcp.local_addr()?.ip().is_loopback() {
            tracing::warn!(
                "Clients are admitted from loopback only, although the broker listens on {address}."
            );
        }
        _ = std::fs::remove_file(&socket);
        let unix = std::os::unix::net::UnixListener::bind(&socket).with_context(|| {
            format!(
                "cannot make the socket {} (its path may have 107 bytes: choose the folder with --data)",
                socket.display()
            )
        })?;
        std::fs::set_permissions(&socket, PermissionsExt::from_mode(0o666))?;
        tcp.set_nonblocking(true)?;
        unix.set_nonblocking(true)?;
        Ok(Self { tcp, unix, socket: SocketFile(socket) })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.tcp.local_addr()
    }

    pub fn socket(&self) -> &Path {
        &self.socket.0
    }

    /// Returns once the broker is stopping and its connections have ended.
    pub async fn serve(self, shared: &Arc<Shared>) -> anyhow::Result<()> {
        let (tcp, unix) = (TcpListener::from_std(self.tcp)?, UnixListener::from_std(self.unix)?);
        let pump = Arc::clone(shared);
        tokio::spawn(async move { pump.pump().await });
        let connections = TaskTracker::new();
        loop {
            let (shared, crowded) = (Arc::clone(shared), connections.len() >= MAX_CONNECTIONS);
            let accepted = tokio::select! {
                () = shared.stop.cancelled() => break,
                tcp = tcp.accept() => tcp.map(|(stream, from)| connections.spawn(serve_tcp(shared, stream, from, crowded))),
                unix = unix.accept() => unix.map(|(stream, _)| connections.spawn(serve_unix(shared, stream, crowded))),
            };
            if let Err(error) = accepted {
                tracing::warn!("Cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
        drop((tcp, unix, self.socket));
        connections.close();
        // After a failure of the disk, no answer that the connections wait for will come.
        if !shared.is_log_closed() {
            _ = tokio::time::timeout(STOP_DEADLINE, connections.wait()).await;
        }
        Ok(())
    }
}

fn unless_crowded(crowded: bool, peer: Result<Peer, Refusal>) -> Result<Peer, Refusal> {
    let text = || {
        format!(
            "The broker has {MAX_CONNECTIONS} connections, which is its limit. Share one connection in each program."
        )
    };
    if crowded { Err(Refusal::new(Reason::MAX_CONNS_LIMIT_REACHED, text())) } else { peer }
}

async fn serve_tcp(shared: Arc<Shared>, stream: TcpStream, from: SocketAddr, crowded: bool) {
    // A connection that cannot take the option is already broken, and its first read says so.
    _ = stream.set_nodelay(true);
    let peer = match from.ip().to_canonical().is_loopback() {
        true => Ok(Peer { user: "".into(), administers: false }),
        false => Err(Refusal::new(
            Reason::NOT_AUTHORIZED,
            format!(
                "The broker admits clients from loopback only, and this one is at {}. Run it on the broker's host.",
                from.ip()
            ),
        )),
    };
    connection::serve(
        shared,
        stream,
        Caller { origin: from.to_string(), peer: unless_crowded(crowded, peer) },
    )
    .await;
}

async fn serve_unix(shared: Arc<Shared>, stream: UnixStream, crowded: bool) {
    let Ok(uid) = stream.peer_cred().map(|credentials| credentials.uid()) else { return };
    // The user database may be on the network.
    let name = tokio::task::spawn_blocking(move || uzers::get_user_by_uid(uid)).await.ok().flatten();
    let user = name.map_or_else(|| uid.to_string(), |user| user.name().to_string_lossy().into_owned());
    let origin = format!("user {user} on the socket");
    let peer =
        Peer { user: user.into(), administers: uid == 0 || uid == rustix::process::geteuid().as_raw() };
    connection::serve(shared, stream, Caller { origin, peer: unless_crowded(crowded, Ok(peer)) }).await;
}
