//! A member's copy of the Raft log: what openraft sees of it in memory, and the queue of writes to its disk.
//!
//! Invariant: a change is made in memory and queued for the disk under one lock. The disk therefore takes changes
//! in the order in which they were made, and any saved state describes only frames that were written before it.

mod log;
mod recent;
mod saved;
mod state_machine;
#[cfg(test)]
mod tests;
mod writer;

use std::ops::Range;
use std::sync::{Arc, Weak};

use keelmq_storage::disk::Disk;
use keelmq_storage::{
    EncodedFrame, Error, Frames, LogEnd, MemberLog, Opened, Retention, SegmentManager,
};
pub use log::LogStore;
use parking_lot::{Mutex, MutexGuard};
use recent::Recent;
pub use saved::{Entries, Mark, Saved};
pub use state_machine::{Files, Hold, SnapshotData, StateMachine};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use writer::{Write, Writer};

use crate::wire::{self, FEATURE_LEVEL};
use crate::{Failure, Host};

/// What the lock guards.
pub struct State {
    pub entries: Entries,
    recent: Recent,
    /// None until the member has been sent a snapshot, and while it installs one.
    pub frames: Option<Frames>,
    /// Rises whenever frames are removed or replaced. A read from disk that spans a rise is repeated.
    generation: u64,
    /// Rises with each snapshot that replaces the log. A replica from before is then useless.
    pub installs: u64,
    /// The term in which this member serves, and what ends its service.
    pub service: Option<(u64, CancellationToken)>,
    /// The snapshots that are on their way to other members.
    holds: Vec<Weak<Hold>>,
    /// When the write that is under way began.
    pub writing_since: Option<Instant>,
}

impl State {
    /// The oldest segment that a snapshot still needs.
    pub fn oldest_held(&mut self) -> Option<u32> {
        self.holds.retain(|hold| hold.strong_count() > 0);
        let holds = self.holds.iter().filter_map(Weak::upgrade);
        holds.map(|hold| hold.first).min()
    }

    fn end_service(&mut self) {
        if let Some((_, lost)) = self.service.take() {
            lost.cancel();
        }
    }
}

pub struct Store {
    state: Mutex<State>,
    writes: mpsc::UnboundedSender<Write>,
    pub host: Arc<dyn Host>,
    pub retention: Arc<Retention>,
    /// A leader lends it to its compactor. A cut or an install waits for it, and replaces it.
    pub manager: Arc<tokio::sync::Mutex<Option<SegmentManager>>>,
    pub durable: watch::Sender<LogEnd>,
    /// The index of the first frame that is not yet applied. It is also sent when a snapshot is installed.
    pub applied: watch::Sender<u64>,
    /// The highest segment that is known to have a file.
    pub last_spare: watch::Sender<u32>,
    pub failure: watch::Sender<Option<Failure>>,
}

impl Store {
    /// Blocks for the disk. The store takes no write until the writer runs.
    pub fn open(disk: Arc<dyn Disk>, host: Arc<dyn Host>) -> Result<(Arc<Self>, Writer), Failure> {
        let (log, opened) = MemberLog::open(disk)?;
        let mut entries = Entries {
            saved: decode_saved(log.state())?,
            next_frame: log.end().next_frame,
        };
        entries
            .recover()
            .map_err(|why| Failure::Damaged(why.to_owned()))?;
        let (frames, manager) = split(opened);
        let (writes, queue) = mpsc::unbounded_channel();
        let store = Arc::new(Self {
            applied: watch::Sender::new(entries.saved.mark.next_frame),
            state: Mutex::new(State {
                entries,
                recent: Recent::default(),
                frames,
                generation: 0,
                installs: 0,
                service: None,
                holds: Vec::new(),
                writing_since: None,
            }),
            writes,
            host,
            retention: Arc::clone(log.retention()),
            manager: Arc::new(tokio::sync::Mutex::new(manager)),
            durable: watch::Sender::new(log.end()),
            last_spare: watch::Sender::new(0),
            failure: watch::Sender::new(None),
        });
        Ok((Arc::clone(&store), Writer::new(store, log, queue)))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Stops the member. The first cause is the one that is reported.
    pub fn fail(&self, failure: Failure) -> std::io::Error {
        self.lock().end_service();
        let error = std::io::Error::other(failure.clone());
        self.failure
            .send_modify(|first| _ = first.get_or_insert(failure));
        error
    }

    /// Queues a write. The caller holds the lock, and so fixes the order.
    fn queue<W: FnOnce(oneshot::Sender<()>) -> Write>(
        &self,
        _: &mut State,
        write: W,
    ) -> impl Future<Output = std::io::Result<()>> + use<W> {
        let (done, is_done) = oneshot::channel();
        _ = self.writes.send(write(done));
        async {
            is_done
                .await
                .map_err(|_| std::io::Error::other("the disk has failed"))
        }
    }

    /// Changes the Raft state, and returns once that and every earlier change is durable.
    pub async fn save(&self, change: impl FnOnce(&mut State)) -> std::io::Result<()> {
        let saved = {
            let state = &mut *self.lock();
            change(state);
            let bytes = self.encode_state(state)?;
            self.queue(state, |done| Write::State(bytes, Some(done)))
        };
        saved.await
    }

    fn encode_state(&self, state: &State) -> std::io::Result<Vec<u8>> {
        let bytes = wire::encode(&state.entries.saved);
        if bytes.len() > MemberLog::MAX_STATE {
            return Err(std::io::Error::other(
                "the control file is full, because thousands of elections in a row committed nothing",
            ));
        }
        Ok(bytes)
    }

    /// Why this member must not lead, if its log is damaged.
    pub fn damage(&self) -> Option<String> {
        let saved = self.lock().entries.saved.damage.clone();
        saved.or_else(|| self.retention.damage())
    }

    /// Records damage, so that it outlasts a restart.
    pub async fn note_damage(&self, cause: String) {
        if self.lock().entries.saved.damage.is_none() {
            tracing::error!(
                "This member's log is damaged, so it will not be elected again: {cause}. \
                 Once another member leads, stop this one, move its folder `log` away and start it."
            );
            // A failure of the disk is reported by the writer.
            _ = self
                .save(|state| state.entries.saved.damage = Some(cause))
                .await;
        }
    }

    /// Reads the log's files on a blocking thread. None means that frames were removed meanwhile.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Frames) -> Result<T, Error> + Send + 'static,
    ) -> Result<Option<T>, Failure> {
        let (frames, generation) = {
            let state = self.lock();
            (state.frames.clone(), state.generation)
        };
        let Some(frames) = frames else {
            return Ok(None);
        };
        let result = self.host.blocking(move || read(&frames)).await;
        if self.lock().generation != generation {
            return Ok(None);
        }
        if let Err(error) = &result
            && error.is_damage()
        {
            self.note_damage(error.cause()).await;
        }
        Ok(Some(result?))
    }

    /// The first of these frames, and more until they take `budget` bytes. None is as for [`Self::read`].
    pub async fn read_frames(
        &self,
        mut indexes: Range<u64>,
        budget: usize,
    ) -> Result<Option<Vec<EncodedFrame>>, Failure> {
        {
            let recent = &self.lock().recent;
            if let Some(frames) = recent.get(indexes.clone(), budget) {
                return Ok(Some(frames));
            }
            indexes.end = indexes.end.min(recent.first_index().unwrap_or(u64::MAX));
        }
        self.read(move |frames| frames.read(indexes, budget)).await
    }
}

fn decode_saved(bytes: &[u8]) -> Result<Saved, Failure> {
    match wire::decode::<u32>(bytes) {
        Ok(level) if level > FEATURE_LEVEL => Err(Failure::Other(format!(
            "this member's folder has feature level {level}, and this keelmq has {FEATURE_LEVEL}. Run a newer keelmq"
        ))),
        _ => wire::decode(bytes)
            .map_err(|error| Failure::Damaged(format!("its Raft state makes no sense: {error}"))),
    }
}

fn split(opened: Option<Opened>) -> (Option<Frames>, Option<SegmentManager>) {
    let Some(opened) = opened else {
        return (None, None);
    };
    if let Some(torn) = opened.torn_tail {
        tracing::warn!(
            "The last write to {}, at byte {}, was not whole, and is cut. The leader sends it again.",
            torn.file,
            torn.offset
        );
    }
    (Some(opened.frames), Some(opened.manager))
}
