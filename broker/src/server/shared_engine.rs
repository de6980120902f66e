//! One engine behind its lock, and the ways in which the threads and tasks that use it wake each other.
//!
//! Invariant: events move from the engine to the mailboxes under the lock, so they keep their order.
//! Nothing under the lock touches a socket or the disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use keelmq_protocol::{Reason, Refusal};
use keelmq_storage::{Frame, Position, Reader};
use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::audit::{AuditLog, RecordKind};
use super::clock::Clock;
use super::group::refusal_for;
use super::health::Health;
use super::mailbox::Mailbox;
use super::roles::Term;
use crate::compactor::Host;
use crate::engine::{ConnectionId, Dial, Engine, Lender, Level, Logged, Notice, PortSettings};
use crate::fetch::{self, FetchError, Fetched};
use crate::scanner;
use crate::status::Segment;

/// The timer task wakes at least this often, which shows the health check that the broker runs.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// How often a command or a new connection asks whether the log has room again.
const ROOM_POLL: Duration = Duration::from_millis(2);

/// What the lock guards.
struct Locked {
    engine: Engine,
    clock: Clock,
    mailboxes: HashMap<ConnectionId, Arc<Mailbox>>,
    /// When the timer task wakes by itself.
    next_tick: Duration,
    /// The connections that the engine wants made to other brokers.
    dials: Vec<(Dial, Arc<Mailbox>)>,
    compactor_has_work: bool,
    is_log_closed: bool,
    /// How long the lock has been held for operations, timers and syncs.
    held: Duration,
}

impl Locked {
    fn mailbox(&mut self, connection: ConnectionId) -> Arc<Mailbox> {
        Arc::clone(self.mailboxes.entry(connection).or_default())
    }

    /// Takes each mailbox's lock once for a run of events to the same connection.
    fn deliver_events(&mut self) {
        let mut events = self.engine.events().peekable();
        while let Some(&(connection, _)) = events.peek() {
            let run = std::iter::from_fn(|| events.next_if(|(other, _)| *other == connection))
                .map(|(_, event)| event);
            match self.mailboxes.get(&connection) {
                Some(mailbox) => mailbox.deliver(run),
                None => run.for_each(drop),
            }
        }
    }

    fn writer_is_idle(&mut self) -> bool {
        !self.engine.needs_write() && !self.is_log_closed
    }
}

pub struct SharedEngine {
    locked: Mutex<Locked>,
    started: Instant,
    wake_timers: Notify,
    wake_dialer: Notify,
    wake_command_queue: Notify,
    wake_scanner: Notify,
    wake_writer: Condvar,
    wake_compactor: Condvar,
    synced: Condvar,
    all_disconnected: Condvar,
    stopping: CancellationToken,
    /// None for a single broker.
    term: Option<Term>,
    /// Cancelled once a leader's scripts have run.
    admitting: CancellationToken,
    audit: Arc<AuditLog>,
    reader: Reader,
    qmgr_name: Arc<str>,
    piece_length: usize,
    pub(super) health: Health,
}

impl SharedEngine {
    pub(super) fn new(
        engine: Engine,
        reader: Reader,
        audit: Arc<AuditLog>,
        stopping: CancellationToken,
        term: Option<Term>,
    ) -> Self {
        let started = Instant::now();
        Self {
            qmgr_name: engine.qmgr().name.into(),
            piece_length: engine.piece_length(),
            locked: Mutex::new(Locked {
                engine,
                clock: Clock::new(started),
                mailboxes: HashMap::default(),
                next_tick: Duration::ZERO,
                dials: Vec::new(),
                compactor_has_work: false,
                is_log_closed: false,
                held: Duration::ZERO,
            }),
            started,
            wake_timers: Notify::new(),
            wake_dialer: Notify::new(),
            wake_command_queue: Notify::new(),
            wake_scanner: Notify::new(),
            wake_writer: Condvar::new(),
            wake_compactor: Condvar::new(),
            synced: Condvar::new(),
            all_disconnected: Condvar::new(),
            stopping,
            term,
            admitting: CancellationToken::new(),
            audit,
            reader,
            health: Health::default(),
        }
    }

    pub fn qmgr_name(&self) -> &Arc<str> {
        &self.qmgr_name
    }

    /// The longest body that one operation may carry.
    pub fn piece_length(&self) -> usize {
        self.piece_length
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    /// The engine does one thing at a time. So it is at its limit when this grows as fast as the uptime.
    pub fn busy_time(&self) -> Duration {
        self.locked.lock().held
    }

    pub fn check_health(&self) -> Result<(), String> {
        self.health.check(self.uptime())
    }

    /// Cancelled when the connections are to end, because the broker stops or replaces this engine.
    pub fn stopping(&self) -> &CancellationToken {
        &self.stopping
    }

    pub fn port_settings(&self) -> PortSettings {
        self.locked.lock().engine.port_settings()
    }

    /// Uses the engine, then passes on whatever it has for the connections, threads and tasks.
    pub fn with_engine<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        self.with_lock(|locked| work(&mut locked.engine))
    }

    /// Uses the engine once the log has room for `bytes`, or it is known that it cannot get that much.
    pub async fn with_room<T>(&self, bytes: u64, work: impl FnOnce(&mut Engine) -> T) -> T {
        self.with_lock_and_room(bytes, |locked| work(&mut locked.engine))
            .await
    }

    async fn with_lock_and_room<T>(&self, bytes: u64, work: impl FnOnce(&mut Locked) -> T) -> T {
        let mut work = Some(work);
        loop {
            let done = self.with_lock(|locked| {
                let may_go_on = locked.engine.ask_for_room(bytes) || locked.is_log_closed;
                work.take_if(|_| may_go_on).map(|work| work(locked))
            });
            match done {
                Some(result) => return result,
                None => tokio::time::sleep(ROOM_POLL).await,
            }
        }
    }

    fn with_lock<T>(&self, work: impl FnOnce(&mut Locked) -> T) -> T {
        let mut guard = self.locked.lock();
        if let Some(term) = &self.term {
            // After a pause of the process, this ends the connections before they send what this hold gives them.
            _ = term.leadership.check_lease();
        }
        let locked = &mut *guard;
        let now = locked.clock.now();
        locked.engine.set_time(now);
        let result = work(locked);
        locked.engine.follow_up();
        self.wake_background_work(locked);
        locked.deliver_events();
        let needs_write = locked.engine.needs_write();
        let notices = locked.engine.take_notices();
        locked.held += self.uptime().saturating_sub(now.uptime);
        drop(guard);

        if needs_write {
            self.wake_writer.notify_one();
        }
        for notice in notices {
            self.log_notice(notice);
        }
        result
    }

    fn wake_background_work(&self, locked: &mut Locked) {
        if locked.engine.take_command_signal() {
            self.wake_command_queue.notify_one();
        }
        if locked.engine.may_have_scan() {
            self.wake_scanner.notify_one();
        }
        if locked.engine.take_compactor_signal() {
            locked.compactor_has_work = true;
            self.wake_compactor.notify_one();
        }
        for dial in locked.engine.dials() {
            let mailbox = Arc::clone(locked.mailboxes.entry(dial.connection).or_default());
            locked.dials.push((dial, mailbox));
            self.wake_dialer.notify_one();
        }
        if let Some(tick) = locked.engine.next_tick()
            && tick < locked.next_tick
        {
            locked.next_tick = tick;
            self.wake_timers.notify_one();
        }
    }

    fn log_notice(&self, Notice { level, text }: Notice) {
        if matches!(level, Level::Info | Level::Change) {
            tracing::info!("{text}");
        } else {
            tracing::warn!("{text}");
        }
        match level {
            Level::Change => self.audit.write(RecordKind::Change, &text),
            Level::Refusal => self.audit.write(RecordKind::Refusal, &text),
            _ => {}
        }
    }
}

/// For the leader of a group.
impl SharedEngine {
    pub fn term(&self) -> Option<&Term> {
        self.term.as_ref()
    }

    pub fn begin_admitting(&self) {
        self.admitting.cancel();
    }

    pub(super) fn is_admitting(&self) -> bool {
        self.admitting.is_cancelled() && !self.stopping.is_cancelled()
    }

    /// Returns once [`Self::begin_admitting`] has been called.
    pub async fn admitting(&self) {
        self.admitting.cancelled().await;
    }

    pub(super) fn end_term(&self) {
        if let Some(term) = &self.term {
            term.leadership.end();
        }
    }

    /// Returns once nothing more can be committed. For a single broker it never does.
    pub async fn deposed(&self) {
        match &self.term {
            Some(term) => term.leadership.lost().cancelled().await,
            None => std::future::pending().await,
        }
    }

    /// A leader that has been replaced without knowing it could tell a client that a committed unit was rolled back,
    /// or a channel that it has too few messages. So each new connection waits for a majority's confirmation.
    async fn confirm_leadership(&self) -> Result<(), Refusal> {
        match &self.term {
            Some(term) => term
                .leadership
                .confirm()
                .await
                .map_err(|_| refusal_for(&term.member.status())),
            None => Ok(()),
        }
    }
}

/// For connections.
impl SharedEngine {
    /// Gives the connection that `connect` makes, if any, a mailbox before its first event leaves the engine.
    pub(super) async fn open_mailbox(
        &self,
        writes_log: bool,
        connect: impl FnOnce(&mut Engine) -> Result<Option<ConnectionId>, Refusal>,
    ) -> Result<Option<(ConnectionId, Arc<Mailbox>)>, Refusal> {
        self.confirm_leadership().await?;
        let work = |locked: &mut Locked| {
            if self.stopping.is_cancelled() {
                let group = self.term.as_ref().map(|term| term.member.status());
                return Err(group.as_ref().map_or_else(stopping_refusal, refusal_for));
            }
            let connection = connect(&mut locked.engine)?;
            Ok(connection.map(|id| (id, locked.mailbox(id))))
        };
        if writes_log {
            self.with_lock_and_room(0, work).await
        } else {
            self.with_lock(work)
        }
    }

    pub(super) fn close_mailbox(&self, connection: ConnectionId) {
        let mut locked = self.locked.lock();
        locked.mailboxes.remove(&connection);
        if locked.mailboxes.is_empty() {
            self.all_disconnected.notify_all();
        }
    }

    /// Tells every connection to end, and blocks until they have, for at most `patience`.
    pub(super) fn close_connections(&self, patience: Duration) {
        self.stopping.cancel();
        self.all_disconnected.wait_while_for(
            &mut self.locked.lock(),
            |locked| !locked.mailboxes.is_empty(),
            patience,
        );
    }

    /// Waits until the engine wants connections made to other brokers.
    pub(super) async fn next_dials(&self) -> Vec<(Dial, Arc<Mailbox>)> {
        self.wake_dialer.notified().await;
        let dials = std::mem::take(&mut self.locked.lock().dials);
        while self.confirm_leadership().await.is_err() {
            tokio::time::sleep(LONGEST_SLEEP).await;
        }
        dials
    }

    /// Returns at once if the command queue has changed since the last call.
    pub async fn command_queue_changed(&self) {
        self.wake_command_queue.notified().await;
    }

    /// Finds a record in the cache, without blocking.
    pub fn read_cached(&self, record: &Logged) -> Option<Result<Fetched, FetchError>> {
        self.reader.cached(&record.pinned).map(fetch::decode)
    }

    /// Blocks for the disk. The results keep the order.
    pub fn read(&self, records: &[Logged]) -> Vec<Result<Fetched, FetchError>> {
        let results = fetch::read(&mut &*self, &self.reader, records);
        if let Some(term) = &self.term
            && results.iter().any(Result::is_err)
            && term.member.must_hand_over()
        {
            // Another member can deliver the message, so no client need hear of the damage.
            term.leadership.end();
        }
        results
    }
}

/// The tasks that every engine needs.
impl SharedEngine {
    /// Runs the engine's timers, and delivers the events that a sync has released. The writer thus wakes
    /// one task for each sync, and not one for each connection.
    pub async fn run_timers(&self) {
        let mut sleep = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        loop {
            let next_tick = self.tick();
            if next_tick <= self.uptime() {
                // More work is due now, and a sleep would last at least a millisecond.
                tokio::task::yield_now().await;
                continue;
            }
            let deadline = (self.started + next_tick).into();
            if sleep.deadline() != deadline {
                sleep.as_mut().reset(deadline);
            }
            tokio::select! {
                biased;
                () = self.wake_timers.notified() => {}
                () = &mut sleep => {}
            }
        }
    }

    /// Returns when the next tick is due.
    fn tick(&self) -> Duration {
        self.with_lock(|locked| {
            locked.engine.tick();
            // This can make more work due at once. The task must know that, or it would go on without yielding.
            locked.engine.follow_up();
            let now = locked.engine.now().uptime;
            self.health.note_tick(now);
            if locked.next_tick <= now {
                let wanted = locked.engine.next_tick().unwrap_or(Duration::MAX);
                locked.next_tick = wanted.min(now + LONGEST_SLEEP);
            }
            locked.next_tick
        })
    }

    /// Scans backlogs for selectors, on one thread of the blocking pool at a time.
    pub async fn run_scans(self: Arc<Self>) {
        loop {
            self.wake_scanner.notified().await;
            let engine = Arc::clone(&self);
            let step = move || scanner::step(&mut &*engine, &engine.reader);
            if let Ok(Err(error)) = tokio::task::spawn_blocking(step).await
                && !self.stopping.is_cancelled()
            {
                tracing::error!("Cannot read messages for a selector, and will try again: {error}");
                tokio::time::sleep(LONGEST_SLEEP).await;
            }
        }
    }
}

/// For the writer and compactor threads, and for others that may block.
impl SharedEngine {
    pub(super) fn report_sync(&self, position: Position, took: Duration) {
        let mut locked = self.locked.lock();
        let began = self.uptime();
        let began_segment = position.segment() != locked.engine.synced_to().segment();
        locked.engine.synced(position);
        locked.engine.note_time(Segment::Sync, took);
        if began_segment || locked.engine.oldest_segment_is_empty() {
            locked.compactor_has_work = true;
            self.wake_compactor.notify_one();
        }
        locked.held += self.uptime() - began;
        drop(locked);
        self.wake_timers.notify_one();
        self.synced.notify_all();
    }

    /// As [`Self::next_frame`], but it also gives `None` once `patience` is over.
    pub(super) fn next_frame_within(&self, patience: Duration) -> Option<Frame> {
        let mut locked = self.locked.lock();
        let waited = self
            .wake_writer
            .wait_while_for(&mut locked, Locked::writer_is_idle, patience);
        if waited.timed_out() {
            return None;
        }
        locked.engine.take_frame()
    }

    /// Blocks until a frame is worth a sync. `None` ends the writer.
    pub(super) fn next_frame(&self) -> Option<Frame> {
        let mut locked = self.locked.lock();
        self.wake_writer
            .wait_while(&mut locked, Locked::writer_is_idle);
        locked.engine.take_frame()
    }

    /// Blocks until everything logged so far is durable. False means that the log is closed.
    pub fn wait_for_sync(&self) -> bool {
        self.wait_until_synced(self.with_engine(Engine::flush))
    }

    fn wait_until_synced(&self, position: Position) -> bool {
        self.with_engine(|engine| engine.flush_to(position));
        let mut locked = self.locked.lock();
        self.synced.wait_while(&mut locked, |locked| {
            locked.engine.synced_to() < position && !locked.is_log_closed
        });
        !locked.is_log_closed
    }

    /// Blocks until the compactor may have work, for at most `patience`. False means that the log is closed.
    pub(super) fn wait_for_compactor_work(&self, patience: Duration) -> bool {
        let mut locked = self.locked.lock();
        self.wake_compactor.wait_while_for(
            &mut locked,
            |locked| !locked.compactor_has_work && !locked.is_log_closed,
            patience,
        );
        locked.compactor_has_work = false;
        !locked.is_log_closed
    }

    /// Makes the writer finish, and the compactor give up.
    pub(super) fn close_log(&self) {
        self.locked.lock().is_log_closed = true;
        self.wake_writer.notify_all();
        self.wake_compactor.notify_all();
        self.synced.notify_all();
    }

    pub(super) fn is_log_closed(&self) -> bool {
        self.locked.lock().is_log_closed
    }
}

impl Lender for &SharedEngine {
    fn with_engine<T>(&mut self, work: impl FnOnce(&mut Engine) -> T) -> T {
        SharedEngine::with_engine(self, work)
    }
}

impl Host for &SharedEngine {
    fn wait_for(&mut self, position: Position) -> bool {
        self.wait_until_synced(position)
    }
}

/// What a client is told when its engine stops.
pub fn stopping_refusal() -> Refusal {
    Refusal::new(
        Reason::Q_MGR_STOPPING,
        "The broker is stopping. Connect again once it has started.",
    )
}
