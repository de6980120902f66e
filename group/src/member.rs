//! One member of a group: its parts, the tasks that keep it going, and how it stops.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use futures_util::future::{BoxFuture, select_all};
use keelmq_storage::Contents;
use keelmq_storage::disk::Disk;
use openraft::async_runtime::WatchReceiver;
use openraft::{RaftMetrics, ServerState};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::network::{Factory, Network};
use crate::peers::{Folder, Peers};
use crate::raft::{self, GroupId, LogId, MemberId, Raft, Types};
use crate::store::{LogStore, StateMachine, Store};
use crate::{Failure, Host, Settings};

/// A member of a group. Its methods must be used inside the runtime on which [`Member::run`] runs.
pub struct Member {
    pub(crate) settings: Arc<Settings>,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) peers: Peers,
    /// What the folder held at the start.
    pub(crate) contents: Contents,
    pub(crate) joined: OnceLock<Joined>,
    has_joined: watch::Sender<bool>,
}

/// The parts that a member has once it belongs to a group.
pub(crate) struct Joined {
    pub group: GroupId,
    pub id: MemberId,
    pub raft: Raft,
    pub store: Arc<Store>,
    pub network: Arc<Network>,
    /// Held while a snapshot is received.
    pub transfer: tokio::sync::Mutex<()>,
    /// Held during a handover, and while the member takes over.
    pub change_of_role: tokio::sync::Mutex<()>,
    /// While the member serves: what asks it to wind down, and what shows that it has.
    pub serving: Mutex<Option<(CancellationToken, CancellationToken)>>,
    /// What the leader had committed at its last few reviews, oldest first.
    pub commits: Mutex<VecDeque<(Instant, Option<LogId>)>>,
    /// The highest segment that the leader has sent a frame for.
    pub wanted_segment: AtomicU32,
    pub wake_spares: Notify,
    pub is_short: AtomicBool,
    lacks_room_for_copy: AtomicBool,
    pub is_replayed: AtomicBool,
    pub is_stopping: AtomicBool,
}

impl Joined {
    pub fn metrics<T>(&self, read: impl FnOnce(&RaftMetrics<Types>) -> T) -> T {
        read(&self.raft.metrics().borrow_watched())
    }

    pub fn is_leader(&self) -> bool {
        self.metrics(|metrics| metrics.state == ServerState::Leader)
    }

    /// Whether it may ask for votes. It grants them in any case.
    pub fn may_stand(&self) -> bool {
        self.is_replayed.load(SeqCst)
            && !self.is_stopping.load(SeqCst)
            && self.store.damage().is_none()
    }

    pub fn review_candidacy(&self) {
        self.raft.runtime_config().elect(self.may_stand());
    }

    pub fn note_room_for_copy(&self, has_room: bool) {
        self.lacks_room_for_copy.store(!has_room, SeqCst);
    }

    pub fn is_short(&self) -> bool {
        self.is_short.load(SeqCst) || self.lacks_room_for_copy.load(SeqCst)
    }
}

impl Member {
    /// Opens the folder's log if it is a member's. It must be called inside the runtime.
    pub async fn open(
        settings: Settings,
        disk: Arc<dyn Disk>,
        host: Arc<dyn Host>,
    ) -> Result<Self, Failure> {
        let member = Self {
            settings: Arc::new(settings),
            contents: Contents::of(&*disk)?,
            host,
            disk,
            peers: Peers::default(),
            joined: OnceLock::new(),
            has_joined: watch::Sender::new(false),
        };
        if member.contents == Contents::Member {
            member.start_raft().await?;
        }
        Ok(member)
    }

    /// This member's configuration.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The future is boxed so that openraft is compiled in this crate, and not again in each one that awaits it.
    fn start_raft(&self) -> BoxFuture<'_, Result<&Joined, Failure>> {
        Box::pin(self.open_store_and_raft())
    }

    async fn open_store_and_raft(&self) -> Result<&Joined, Failure> {
        let (disk, host) = (Arc::clone(&self.disk), Arc::clone(&self.host));
        let (store, writer) = self.host.blocking(|| Store::open(disk, host)).await?;
        let saved = store.lock().entries.saved.clone();
        self.check_names(&saved)?;
        tokio::spawn(writer.run());
        let network = Arc::new(Network::new(Arc::clone(&self.settings), Arc::clone(&store)));
        let config = raft::config(&self.settings)
            .validate()
            .map_err(|error| Failure::Other(error.to_string()))?;
        let raft = Raft::new(
            saved.member,
            Arc::new(config),
            Factory(Arc::clone(&network)),
            LogStore(Arc::clone(&store)),
            StateMachine(Arc::clone(&store)),
        );
        let joined = Joined {
            group: saved.group,
            id: saved.member,
            raft: raft
                .await
                .map_err(|error| Failure::Damaged(error.to_string()))?,
            store,
            network,
            transfer: Default::default(),
            change_of_role: Default::default(),
            serving: Mutex::default(),
            commits: Mutex::default(),
            wanted_segment: AtomicU32::new(0),
            wake_spares: Notify::new(),
            is_short: AtomicBool::new(false),
            lacks_room_for_copy: AtomicBool::new(false),
            is_replayed: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
        };
        let joined = self.joined.get_or_init(|| joined);
        self.has_joined.send_replace(true);
        Ok(joined)
    }

    fn check_names(&self, saved: &crate::store::Saved) -> Result<(), Failure> {
        let mut names = self.settings.names.clone();
        names.sort();
        if names != saved.names {
            return Err(Failure::Other(format!(
                "this folder belongs to a group whose members are {}. A member's address can change, but the names \
                 cannot. Correct `members`, or found a new group from a backup",
                saved.names.join(", ")
            )));
        }
        match saved.mark.membership.get_node(&saved.member) {
            Some(name) if *name != self.settings.name => Err(Failure::Other(format!(
                "this folder belongs to member {name}, not {}. Use --member {name}, or another --data folder",
                self.settings.name
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) async fn wait_until_joined(&self) -> &Joined {
        _ = self.has_joined.subscribe().wait_for(|has| *has).await;
        self.joined
            .get()
            .expect("it is set before that is announced")
    }

    /// Keeps the member going, and returns only if it cannot go on.
    ///
    /// `random` gives the ids of a new member and a new group. `prepare` is called if this member founds the group.
    /// It must leave a single broker's log in the folder, closed, and with a frame in its last segment.
    pub async fn run(
        &self,
        random: u128,
        prepare: impl FnOnce() -> Result<(), Failure> + Send + 'static,
    ) -> Failure {
        let watches = self
            .settings
            .others()
            .map(|name| Box::pin(self.peers.watch(&*self.host, &self.settings, name)));
        let running = async {
            let joined = match self.joined.get() {
                Some(joined) => joined,
                None => {
                    self.form(self.folder(), random, prepare).await?;
                    self.start_raft().await?
                }
            };
            self.maintain(joined).await
        };
        let Err(failure) = tokio::select! {
            biased;
            (never, ..) = select_all(watches) => match never {},
            failed = running => failed,
        };
        if let Some(joined) = self.joined.get() {
            joined.store.fail(failure.clone());
        }
        failure
    }

    fn maintain<'a>(&'a self, joined: &'a Joined) -> BoxFuture<'a, Result<Infallible, Failure>> {
        Box::pin(self.run_tasks(joined))
    }

    async fn run_tasks(&self, joined: &Joined) -> Result<Infallible, Failure> {
        let mut failure = joined.store.failure.subscribe();
        let raft_stops = async {
            let mut metrics = joined.raft.server_metrics();
            while metrics.changed().await.is_ok() {}
            let cause = joined.metrics(|metrics| metrics.running_state.clone().err());
            let cause = cause.map_or_else(String::new, |cause| format!(": {cause}"));
            Failure::Other(format!(
                "the member stopped, because Raft cannot go on{cause}"
            ))
        };
        tokio::select! {
            biased;
            Ok(failure) = failure.wait_for(Option::is_some) => Err(failure.clone().expect("it was awaited")),
            failure = raft_stops => Err(failure),
            failed = self.keep_spares(joined) => failed,
            failed = self.free_old_segments(joined) => failed,
            never = self.keep_membership(joined) => match never {},
            never = self.watch_own_health(joined) => match never {},
        }
    }

    pub(crate) fn folder(&self) -> Folder {
        match (self.joined.get(), self.contents) {
            (Some(joined), _) => Folder::Member(joined.group, joined.id),
            (None, Contents::SingleLog) => Folder::SingleLog,
            (None, _) => Folder::Empty,
        }
    }

    /// From now on the member stands in no election, and no leader hands over to it.
    pub fn begin_stop(&self) {
        if let Some(joined) = self.joined.get() {
            joined.is_stopping.store(true, SeqCst);
            joined.review_candidacy();
        }
    }

    /// Hands over if it leads. [`Member::run`] must still be running for the handover.
    pub async fn hand_over_to_stop(&self) {
        self.begin_stop();
        if let Some(joined) = self.joined.get().filter(|joined| joined.is_leader())
            && let Err(why) = self.hand_over(joined, None).await
        {
            tracing::warn!("This leader stops without a handover. {why}");
        }
    }

    /// Stops Raft, and returns once the log is closed.
    pub async fn close(&self) {
        if let Some(joined) = self.joined.get() {
            _ = joined.raft.shutdown().await;
            // If the disk has failed, `run` has said so.
            _ = joined.store.close().await;
        }
    }
}
