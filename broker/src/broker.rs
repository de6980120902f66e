//! The running broker: it joins the server to the front ends, starts them and stops them.
//!
//! Three threads do the work. The network thread, with helpers on a larger machine, runs one task for
//! each connection. The writer syncs the log. The compactor compacts it and prepares its files.
//! A member of a group has two more: one for Raft, and one that replays the log and starts an engine for each term.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use anyhow::Context;
use keelmq_storage::disk::Disk;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::frontend::admin::commands::Commands;
use crate::frontend::admin::{command_queue, scripts};
use crate::frontend::channel::connection::run_dials;
use crate::frontend::channel::dialer::Dialer;
use crate::frontend::channel::routes::Routes;
use crate::frontend::handshake::Handshake;
use crate::frontend::http;
use crate::server::acceptor::Acceptor;
use crate::server::config::{Config, SOCKET};
use crate::server::group::Group;
use crate::server::handle::EngineHandle;
use crate::server::limits::Limits;
use crate::server::listeners::{ListenerObjects, OwnListeners, ServeTcp};
use crate::server::port::SessionPort;
use crate::server::shared_engine::SharedEngine;
use crate::server::threads::Thread;
use crate::server::tls::KeyStore;
use crate::server::{roles, startup, status};

/// A broker on its own threads. Dropping it stops it cleanly.
pub struct Broker {
    name: String,
    address: SocketAddr,
    socket: PathBuf,
    stop: CancellationToken,
    reload: Arc<Notify>,
    /// The network thread owns the parts, so a broker that has stopped holds no file or lock.
    parts: Weak<Parts>,
    network: tokio::runtime::Handle,
    thread: Option<Thread>,
}

impl Broker {
    /// Recovers the log, runs the scripts, and returns once clients can connect. A member of a group returns once it
    /// listens, whatever its role.
    pub fn start(config: Config) -> anyhow::Result<Self> {
        let commands = scripts::read(&config.scripts, config.admin_password_hash.as_deref())?;
        let disk = startup::lock_disk(&config)?;
        let socket = match &config.socket {
            Some(socket) => socket.clone(),
            None => config.data.join(SOCKET),
        };
        let listeners = OwnListeners::bind(&config.listen, socket.clone(), &*disk)?;
        let address = listeners.address()?;
        let runtime = build_runtime().context("cannot start the network threads")?;
        let stop = CancellationToken::new();
        let handle = match &config.group {
            Some(group) => {
                let group = Group::start(&config, group, Arc::clone(&disk), address, stop.clone())?;
                EngineHandle::of_member(Arc::new(group), &config.data, stop.clone())
            }
            None => {
                let recovered = startup::recover(Arc::clone(&disk), &config)?;
                EngineHandle::of_single_broker(recovered, &config.data, stop.clone())?
            }
        };
        let engine = handle.running();
        let name = handle.port_settings().qmgr.to_string();
        let parts = Arc::new(Parts::new(handle, config, disk, address.port()));
        let mut broker = Self {
            name,
            address,
            socket,
            stop: stop.clone(),
            reload: Arc::clone(&parts.reload),
            parts: Arc::downgrade(&parts),
            network: runtime.handle().clone(),
            thread: None,
        };

        let (ready, is_ready) = std::sync::mpsc::channel();
        broker.thread = Some(Thread::spawn("network", stop, move || {
            let roles = parts.spawn_roles()?;
            let served = runtime.block_on(parts.serve(listeners, commands.into(), ready));
            parts.close(roles).and(served)
        })?);
        if is_ready.recv().is_err() || engine.is_some_and(|engine| !engine.wait_for_sync()) {
            broker.stop()?;
            anyhow::bail!("the broker stopped before it was ready");
        }
        Ok(broker)
    }

    /// The queue manager's name. A member of a group that is given none may answer with its own.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where it listens for TCP, with the real port.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The path of its Unix socket.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Makes the broker read its certificates and its users' groups again, as REFRESH SECURITY does.
    pub fn reload(&self) {
        self.reload.notify_one();
    }

    /// Fails, with the cause, if it is stuck or has lost its files. It never blocks.
    pub fn check_health(&self) -> Result<(), String> {
        match self.parts.upgrade() {
            Some(parts) => parts.handle.check_health(),
            None => Err("The broker has stopped.".to_owned()),
        }
    }

    /// Closes every connection and the log, and goes on with a new engine that it recovers from the log.
    ///
    /// Clients see a restart. The broker's own addresses stay open, and the scripts do not run again.
    /// After an error the broker has stopped.
    pub fn restart_engine(&self) -> anyhow::Result<()> {
        let parts = self.parts.upgrade().context("the broker has stopped")?;
        let recover = || startup::recover(Arc::clone(&parts.disk), &parts.config);
        parts.handle.replace(recover)
    }

    /// Serves HTTP on a further port, on the broker's own threads.
    pub(crate) fn serve_http(
        &self,
        listener: std::net::TcpListener,
        settings: http::Settings,
    ) -> anyhow::Result<()> {
        let parts = self.parts.upgrade().context("the broker has stopped")?;
        let _inside_runtime = self.network.enter();
        listener.set_nonblocking(true)?;
        let site = http::Site::new(
            settings,
            Arc::clone(&parts.port),
            parts.acceptor.clone(),
            Arc::clone(&parts.commands),
        );
        let keys = Arc::clone(&parts.keys);
        tokio::spawn(http::serve(site, keys, listener.try_into()?));
        Ok(())
    }

    /// Cancelling this stops the broker. The broker cancels it when its disk fails.
    pub fn stop_token(&self) -> CancellationToken {
        self.stop.clone()
    }

    /// Answers what is in flight, syncs, and closes the log. If the broker had already failed, it returns that error.
    pub fn stop(mut self) -> anyhow::Result<()> {
        self.stop_and_wait()
    }

    fn stop_and_wait(&mut self) -> anyhow::Result<()> {
        self.stop.cancel();
        self.thread.take().map_or(Ok(()), Thread::join)
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if let Err(error) = self.stop_and_wait() {
            tracing::error!("{error:#}");
        }
    }
}

/// The long-lived parts of a broker. Only this file sees them all: each is given the few that it uses.
struct Parts {
    config: Config,
    disk: Arc<dyn Disk>,
    handle: Arc<EngineHandle>,
    port: Arc<SessionPort>,
    acceptor: Acceptor,
    keys: Arc<KeyStore>,
    routes: Arc<Routes>,
    commands: Arc<Commands>,
    listener_objects: Arc<ListenerObjects>,
    handshake: Arc<Handshake>,
    reload: Arc<Notify>,
}

impl Parts {
    fn new(handle: EngineHandle, config: Config, disk: Arc<dyn Disk>, own_port: u16) -> Self {
        let handle = Arc::new(handle);
        let limits = Arc::new(Limits::new());
        let keys = Arc::new(KeyStore::new(&config.data));
        let port = Arc::new(SessionPort::new(Arc::clone(&handle), Arc::clone(&keys)));
        let acceptor = Acceptor::new(Arc::clone(&handle), Arc::clone(&limits));
        let routes = Arc::new(Routes::new(Dialer::new(limits, Arc::clone(&keys))));
        let listener_objects = Arc::new(ListenerObjects::new(acceptor.clone(), own_port));
        let commands = Arc::new(Commands {
            keys: Arc::clone(&keys),
            listeners: Arc::clone(&listener_objects),
            routes: Arc::clone(&routes),
        });
        let handshake = Arc::new(Handshake {
            port: Arc::clone(&port),
            keys: Arc::clone(&keys),
            commands: Arc::clone(&commands),
            routes: Arc::clone(&routes),
            client_ids: Default::default(),
        });
        listener_objects.set_handler(serve_through(Arc::downgrade(&handshake)));
        Self {
            config,
            disk,
            handle,
            port,
            acceptor,
            keys,
            routes,
            commands,
            listener_objects,
            handshake,
            reload: Arc::default(),
        }
    }

    /// A group's member follows and leads on a thread of its own.
    fn spawn_roles(self: &Arc<Self>) -> anyhow::Result<Option<Thread>> {
        let Some(group) = self.handle.group().cloned() else {
            return Ok(None);
        };
        let parts = Arc::clone(self);
        let run = move || roles::run(&parts.handle, &group, &parts.config);
        Thread::spawn("roles", self.handle.stop_token().clone(), run).map(Some)
    }

    /// Closes the log. If the broker had already failed, it returns that error.
    fn close(&self, roles: Option<Thread>) -> anyhow::Result<()> {
        self.handle.stop_token().cancel();
        let served = roles.map_or_else(|| self.handle.close(), Thread::join);
        self.handle
            .group()
            .map_or(Ok(()), |group| group.close())
            .and(served)
    }

    /// Returns once the broker is stopping and its connections have ended.
    async fn serve(
        self: &Arc<Self>,
        listeners: OwnListeners,
        commands: Arc<[scripts::ScriptCommand]>,
        ready: std::sync::mpsc::Sender<()>,
    ) -> anyhow::Result<()> {
        self.spawn_engine_tasks();
        if self.handle.group().is_none() {
            self.prepare(&*self.handle.current()?, &commands).await?;
        }
        self.spawn_administration_tasks(commands);
        _ = ready.send(());

        let (tcp, unix, socket_file) = listeners.into_async()?;
        let for_tcp = Arc::clone(&self.handshake);
        let for_unix = Arc::clone(&self.handshake);
        let serve_tcp = move |stream, peer| Arc::clone(&for_tcp).serve(stream, peer);
        let serve_unix = move |stream, peer| Arc::clone(&for_unix).serve(stream, peer);
        tokio::join!(
            self.acceptor.accept_tcp(tcp, serve_tcp),
            self.acceptor.accept_unix(unix, serve_unix),
        );
        drop(socket_file);
        if let Some(group) = self.handle.group() {
            group.member.begin_stop();
        }
        self.acceptor.wait_for_connections().await;
        Ok(())
    }

    /// Runs the scripts, starts the listeners and checks the setup. The engine then admits callers.
    async fn prepare(
        &self,
        engine: &SharedEngine,
        commands: &[scripts::ScriptCommand],
    ) -> anyhow::Result<()> {
        scripts::run(&self.commands, engine, commands).await?;
        self.listener_objects.start_automatic(engine).await;
        self.acceptor.limits().warn_of_low_file_limit(engine);
        status::check_at_start(&self.keys, engine).await;
        engine.begin_admitting();
        Ok(())
    }

    /// The tasks without which an engine makes no progress.
    fn spawn_engine_tasks(&self) {
        self.handle
            .spawn_for_each_engine(|engine| async move { engine.run_timers().await });
        self.handle
            .spawn_for_each_engine(|engine| engine.run_scans());
        let routes = Arc::clone(&self.routes);
        let acceptor = self.acceptor.clone();
        self.handle.spawn_for_each_engine(move |engine| {
            run_dials(engine, Arc::clone(&routes), acceptor.clone())
        });
    }

    /// The tasks that must not act before a single broker's scripts have run. A group runs them at each takeover.
    fn spawn_administration_tasks(self: &Arc<Self>, script: Arc<[scripts::ScriptCommand]>) {
        let commands = Arc::clone(&self.commands);
        self.handle.spawn_for_each_engine(move |engine| {
            let commands = Arc::clone(&commands);
            async move {
                engine.admitting().await;
                command_queue::run(commands, engine).await;
            }
        });

        let parts = Arc::clone(self);
        tokio::spawn(async move {
            loop {
                parts.reload.notified().await;
                parts.reload_security().await;
            }
        });

        let parts = Arc::clone(self);
        let mut engines = self.handle.subscribe();
        let script = match self.handle.group() {
            Some(_) => {
                engines.mark_changed();
                script
            }
            None => Arc::default(),
        };
        tokio::spawn(async move {
            while engines.changed().await.is_ok() {
                let engine = engines.borrow_and_update().clone();
                parts.listener_objects.stop_all().await;
                if let Some(engine) = engine
                    && let Some(Err(error)) = engine
                        .stopping()
                        .run_until_cancelled(parts.prepare(&engine, &script))
                        .await
                {
                    tracing::error!("{error:#}");
                }
            }
        });
    }

    async fn reload_security(&self) {
        match self.handle.running() {
            Some(engine) => self.commands.reload(&engine).await,
            None => match self.keys.refresh(&self.handle.port_settings()).await {
                Ok(note) => tracing::info!(
                    "The certificates are read again. {}",
                    note.unwrap_or_default()
                ),
                Err(why) => tracing::error!("{why}"),
            },
        }
    }
}

/// The reference is weak because the handshake leads to MQSC, which owns the LISTENER objects.
fn serve_through(handshake: Weak<Handshake>) -> ServeTcp {
    Arc::new(move |stream, peer| {
        let handshake = handshake.upgrade();
        Box::pin(async move {
            if let Some(handshake) = handshake {
                handshake.serve(stream, peer).await;
            }
        })
    })
}

/// Half the cores serve connections. The rest are for the log, the kernel and local clients.
fn build_runtime() -> std::io::Result<tokio::runtime::Runtime> {
    const MAX_WORKERS: usize = 8;
    const MAX_DISK_READS: usize = 16;
    let workers = std::thread::available_parallelism()
        .map_or(1, |cores| cores.get() / 2)
        .min(MAX_WORKERS);
    let mut builder = match workers {
        0 | 1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    builder
        .worker_threads(workers.max(1))
        .max_blocking_threads(MAX_DISK_READS)
        .enable_all()
        .build()
}
