//! Owns the engine that serves now, with its writer and compactor threads, and can replace it.
//!
//! Invariant: a connection or a task keeps the [`SharedEngine`] that it began with. After a replacement
//! it can reach only the old engine, whose log is closed, so it never acts on the new one.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use keelmq_protocol::Refusal;
use keelmq_storage::Reader;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::audit::AuditLog;
use super::config::LOG;
use super::group::Group;
use super::roles::Term;
use super::shared_engine::{SharedEngine, stopping_refusal};
use super::startup::Recovered;
use super::threads::Thread;
use super::{compactor, writer};
use crate::compactor::Compactor;
use crate::engine::{Engine, PortSettings};

/// How long a broker that stops, or replaces its engine, waits for the connections to end.
pub const STOP_DEADLINE: Duration = Duration::from_secs(5);

/// How long a leader that hands over waits for them. Its group serves nobody meanwhile.
const HANDOVER_DEADLINE: Duration = Duration::from_millis(500);

pub struct EngineHandle {
    /// None while a group's member does not lead.
    current: watch::Sender<Option<Arc<SharedEngine>>>,
    /// None once the log is closed. A replacement holds this lock throughout.
    threads: Mutex<Option<LogThreads>>,
    launcher: Launcher,
    group: Option<Arc<Group>>,
}

impl EngineHandle {
    /// Cancelling `stop` ends the connections. A failure of the log cancels it.
    pub fn of_single_broker(
        recovered: Recovered,
        data: &Path,
        stop: CancellationToken,
    ) -> anyhow::Result<Self> {
        let handle = Self::new(data, stop, None);
        *handle.threads.lock() = Some(handle.launch_alone(recovered)?);
        Ok(handle)
    }

    /// It has an engine only between [`Self::begin_term`] and [`Self::end_term`].
    pub fn of_member(group: Arc<Group>, data: &Path, stop: CancellationToken) -> Self {
        Self::new(data, stop, Some(group))
    }

    fn new(data: &Path, stop: CancellationToken, group: Option<Arc<Group>>) -> Self {
        Self {
            current: watch::Sender::new(None),
            threads: Mutex::new(None),
            launcher: Launcher {
                audit: Arc::new(AuditLog::new(data)),
                log_folder: data.join(LOG),
                stop,
            },
            group,
        }
    }

    /// None for a single broker.
    pub fn group(&self) -> Option<&Arc<Group>> {
        self.group.as_ref()
    }

    /// The engine that admits callers. The refusal names a group's leader. It does not take the engine's lock.
    pub fn current(&self) -> Result<Arc<SharedEngine>, Refusal> {
        let engine = self.current.borrow().clone();
        match &self.group {
            Some(group) => engine
                .filter(|engine| engine.is_admitting())
                .ok_or_else(|| group.refusal()),
            None => engine.ok_or_else(stopping_refusal),
        }
    }

    /// The engine that runs, whether or not it admits callers.
    pub fn running(&self) -> Option<Arc<SharedEngine>> {
        self.current.borrow().clone()
    }

    pub fn port_settings(&self) -> PortSettings {
        match (self.running(), &self.group) {
            (Some(engine), _) => engine.port_settings(),
            (None, Some(group)) => group.port_settings.lock().clone(),
            (None, None) => unreachable!("a single broker always has an engine"),
        }
    }

    /// Fails, with the cause, if the broker is stuck or has lost its files. It never blocks.
    pub fn check_health(&self) -> Result<(), String> {
        self.running()
            .map_or(Ok(()), |engine| engine.check_health())?;
        self.group
            .as_ref()
            .map_or(Ok(()), |group| group.check_health())
    }

    /// Reports each engine that takes over from now on, and the end of each term.
    pub fn subscribe(&self) -> watch::Receiver<Option<Arc<SharedEngine>>> {
        self.current.subscribe()
    }

    /// Cancelled when the whole broker stops. A replacement does not cancel it.
    pub fn stop_token(&self) -> &CancellationToken {
        &self.launcher.stop
    }

    /// Runs `task` for the present engine. After each replacement it drops that task and starts another.
    pub fn spawn_for_each_engine<F: Future<Output = ()> + Send>(
        &self,
        task: impl Fn(Arc<SharedEngine>) -> F + Send + Sync + 'static,
    ) {
        let mut engines = self.subscribe();
        tokio::spawn(async move {
            loop {
                let running = engines.borrow_and_update().clone().map(&task);
                let running = async {
                    if let Some(running) = running {
                        running.await;
                    }
                    std::future::pending().await
                };
                tokio::select! {
                    biased;
                    () = running => {}
                    changed = engines.changed() => {
                        if changed.is_err() {
                            return;
                        }
                    }
                }
            }
        });
    }

    /// Closes the engine's connections and its log, and then serves with the engine that `open` gives.
    /// Callers are refused in between. An error stops the broker.
    ///
    /// It blocks while the connections send their last answers, so it must not run on the network thread.
    pub fn replace(&self, open: impl FnOnce() -> anyhow::Result<Recovered>) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.group.is_none(),
            "a group replaces its engine with `keelmq group switch`"
        );
        let mut threads = self.threads.lock();
        let old = threads.take().context("the broker has stopped")?;
        let stops_the_broker = self.launcher.stop.clone().drop_guard();
        old.engine.close_connections(STOP_DEADLINE);
        old.close()?;

        *threads = Some(self.launch_alone(open()?)?);
        stops_the_broker.disarm();
        Ok(())
    }

    fn launch_alone(&self, recovered: Recovered) -> anyhow::Result<LogThreads> {
        let Recovered {
            engine,
            writer,
            reader,
            compactor,
        } = recovered;
        let engine = SharedEngine::new(
            engine,
            reader,
            Arc::clone(&self.launcher.audit),
            self.stop_token().child_token(),
            None,
        );
        let threads = self
            .launcher
            .launch(engine, compactor, move |engine| writer::run(engine, writer))?;
        self.current.send_replace(Some(Arc::clone(&threads.engine)));
        Ok(threads)
    }

    /// Runs a leader's engine. It admits callers after [`SharedEngine::begin_admitting`].
    pub fn begin_term(
        &self,
        engine: Engine,
        reader: Reader,
        compactor: Compactor,
        term: Term,
    ) -> anyhow::Result<()> {
        let stopping = term.leadership.winding_down().child_token();
        let engine = SharedEngine::new(
            engine,
            reader,
            Arc::clone(&self.launcher.audit),
            stopping,
            Some(term),
        );
        let threads = self.launcher.launch(engine, compactor, writer::replicate)?;
        self.current.send_replace(Some(Arc::clone(&threads.engine)));
        *self.threads.lock() = Some(threads);
        Ok(())
    }

    /// Closes the connections, commits what is left if that is still possible, and ends the engine.
    pub fn end_term(&self) -> anyhow::Result<()> {
        let Some(threads) = self.threads.lock().take() else {
            return Ok(());
        };
        let engine = Arc::clone(&threads.engine);
        engine.close_connections(HANDOVER_DEADLINE);
        let closed = threads.close();
        engine.end_term();
        self.current.send_replace(None);
        closed
    }

    /// Writes what is left and closes the log. The error is why one of its threads had failed.
    pub fn close(&self) -> anyhow::Result<()> {
        self.threads.lock().take().map_or(Ok(()), LogThreads::close)
    }
}

/// What every engine of one broker is started with.
struct Launcher {
    audit: Arc<AuditLog>,
    log_folder: PathBuf,
    stop: CancellationToken,
}

impl Launcher {
    fn launch(
        &self,
        engine: SharedEngine,
        compactor: Compactor,
        write: impl FnOnce(&SharedEngine) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<LogThreads> {
        let engine = Arc::new(engine);
        let writer = self.spawn("writer", &engine, write)?;
        let folder = self.log_folder.clone();
        let compactor = self.spawn("compactor", &engine, move |engine| {
            compactor::run(engine, compactor, &folder)
        });
        Ok(LogThreads {
            compactor: compactor.inspect_err(|_| engine.close_log())?,
            writer,
            engine,
        })
    }

    /// A thread that fails closes the log, so that nobody waits for a sync that will not come.
    fn spawn(
        &self,
        name: &str,
        engine: &Arc<SharedEngine>,
        work: impl FnOnce(&SharedEngine) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<Thread> {
        let engine = Arc::clone(engine);
        Thread::spawn(name, self.stop.clone(), move || {
            work(&engine).inspect_err(|_| engine.close_log())
        })
    }
}

struct LogThreads {
    engine: Arc<SharedEngine>,
    writer: Thread,
    compactor: Thread,
}

impl LogThreads {
    fn close(self) -> anyhow::Result<()> {
        self.engine.close_log();
        let compacted = self.compactor.join();
        self.writer.join().and(compacted)
    }
}
