//! Replays the committed frames into a replica, and hands that replica over when this member is elected.
//!
//! Invariant: a replica is handed over only after an entry of this member's own term is applied, and after it has
//! replayed every frame. No frame of an earlier leader can then still be committed behind its back.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use keelmq_storage::{Error, Extent, Frames, Reader, SegmentManager, Tail};
use openraft::LogIdOptionExt;
use openraft::async_runtime::WatchReceiver;
use tokio::sync::{OwnedMappedMutexGuard, OwnedMutexGuard};

use crate::member::Joined;
use crate::raft::term_of;
use crate::wire::APPEND_BYTES;
use crate::{Failure, Leadership, Member};

/// A follower replays at most this often, so that many small frames share one switch of threads.
const REPLAY_INTERVAL: Duration = Duration::from_millis(20);

/// The caller's state, which follows from the log's records alone.
pub trait Replica: Send + 'static {
    /// Takes the next record. The error says why it cannot belong to this log.
    fn apply(&mut self, extent: Extent, fields: &[u8]) -> Result<(), String>;

    /// Called after each run of records. Returns the oldest segment that they have not released.
    fn settle(&mut self) -> u32;
}

/// All that a member needs to serve.
pub struct Elected<R> {
    /// It has replayed the whole log.
    pub replica: R,
    /// Its frames go to [`Leadership::propose`].
    pub tail: Tail,
    /// Reads committed records.
    pub reader: Reader,
    /// The member can follow again only once this is dropped.
    pub manager: OwnedMappedMutexGuard<Option<SegmentManager>, SegmentManager>,
    /// The log's identity.
    pub identity: [u8; 16],
    /// The member can hand over only once this is dropped.
    pub leadership: Leadership,
}

/// A replica, and how far it has got.
struct Replay<R> {
    replica: R,
    next_frame: u64,
    /// The count of installs when it began.
    installs: u64,
}

impl Member {
    /// Follows the log, with replicas that `new` makes, until this member may serve. If the member fails, it never
    /// returns, and [`Member::run`] gives the cause.
    pub async fn follow<R: Replica>(&self, new: impl Fn() -> R) -> Elected<R> {
        let joined = self.wait_until_joined().await;
        loop {
            joined.is_replayed.store(false, SeqCst);
            joined.review_candidacy();
            match self.follow_with(joined, new()).await {
                Ok(Some(elected)) => return elected,
                Ok(None) => {}
                Err(failure) => {
                    joined.store.fail(failure);
                    std::future::pending().await
                }
            }
        }
    }

    /// None means that the log was replaced, and needs a new replica.
    async fn follow_with<R: Replica>(
        &self,
        joined: &Joined,
        replica: R,
    ) -> Result<Option<Elected<R>>, Failure> {
        let store = &joined.store;
        let mut applied = store.applied.subscribe();
        let mut roles = joined.raft.server_metrics();
        while store.lock().frames.is_none() {
            _ = tokio::time::timeout(self.settings.heartbeat(), applied.changed()).await;
        }
        let Some(mut replay) = replay_sealed(joined, replica).await? else {
            return Ok(None);
        };
        loop {
            let Some(caught_up) = replay_frames(joined, replay).await? else {
                return Ok(None);
            };
            replay = caught_up;
            if !joined.is_replayed.swap(true, SeqCst) {
                joined.review_candidacy();
                if joined.raft.voter_ids().eq([joined.id]) {
                    // A founder has nobody to wait for.
                    _ = joined.raft.trigger().elect(false).await;
                }
            }
            if self.may_serve(joined) {
                let _only_change = joined.change_of_role.lock().await;
                if let Some(term) = self.confirm_term(joined).await {
                    let manager = Arc::clone(&store.manager).lock_owned().await;
                    let Some(caught_up) = replay_frames(joined, replay).await? else {
                        return Ok(None);
                    };
                    match self.take_over(joined, caught_up, manager, term) {
                        Ok(elected) => return Ok(Some(elected)),
                        Err(kept) => replay = kept,
                    }
                }
            }
            tokio::select! {
                biased;
                Ok(()) = roles.changed() => {}
                _ = applied.changed() => tokio::time::sleep(REPLAY_INTERVAL).await,
                () = tokio::time::sleep(self.settings.heartbeat()), if joined.is_leader() => {}
            }
        }
    }

    fn may_serve(&self, joined: &Joined) -> bool {
        joined.is_leader()
            && self.is_formed(joined)
            && !joined.is_stopping.load(SeqCst)
            && !self.must_hand_over()
    }

    /// Commits a blank entry. That proves a majority, and applies all that an earlier service had proposed.
    async fn confirm_term(&self, joined: &Joined) -> Option<u64> {
        // A leader that is isolated, or whose followers have no room, would otherwise add an entry at each try.
        self.confirm_leadership(joined).await.ok()?;
        let has_committed_all = |metrics: &openraft::RaftMetrics<_>| {
            metrics.local_committed.index() >= metrics.last_log_index
        };
        let wait = joined.raft.wait(Some(self.settings.election_timeout()));
        wait.metrics(has_committed_all, "a commit").await.ok()?;
        let writing = joined.raft.write_blank();
        let written = tokio::time::timeout(self.settings.stall_timeout(), writing).await;
        Some(term_of(&written.ok()?.ok()?.log_id))
    }

    /// Begins this member's service as leader. If the term has passed meanwhile, the error gives the replay back.
    fn take_over<R>(
        &self,
        joined: &Joined,
        replay: Replay<R>,
        manager: OwnedMutexGuard<Option<SegmentManager>>,
        term: u64,
    ) -> Result<Elected<R>, Replay<R>> {
        let store = &joined.store;
        let mut state = store.lock();
        let is_own_term = state
            .entries
            .saved
            .vote
            .is_some_and(|vote| vote.leader_id.term == term);
        let frames = state
            .frames
            .clone()
            .filter(|_| is_own_term && replay.next_frame == state.entries.next_frame);
        let (Some(frames), Ok(manager)) =
            (frames, OwnedMutexGuard::try_map(manager, Option::as_mut))
        else {
            return Err(replay);
        };
        // The compactor may delete spares, so what a follower knew of them is void.
        store.last_spare.send_replace(0);
        let end = *store.durable.borrow();
        let leadership = Leadership::begin(self, joined, frames.clone(), term, end.next_frame);
        state.service = Some((term, leadership.lost().clone()));
        tracing::info!("This member leads the group, in term {term}.");
        Ok(Elected {
            replica: replay.replica,
            tail: frames.tail(store.retention.released_before(), end),
            reader: frames.reader(),
            manager,
            identity: frames.identity(),
            leadership,
        })
    }
}

fn apply_all<'a>(
    replica: &mut impl Replica,
    frames: &Frames,
    records: impl IntoIterator<Item = (Extent, &'a [u8])>,
) -> Result<u32, Error> {
    for (extent, fields) in records {
        replica
            .apply(extent, fields)
            .map_err(|why| frames.unreadable(extent, why))?;
    }
    Ok(replica.settle())
}

/// Replays the segments before the one that holds the mark, from their summaries.
async fn replay_sealed<R: Replica>(
    joined: &Joined,
    mut replica: R,
) -> Result<Option<Replay<R>>, Failure> {
    let store = &joined.store;
    let (installs, last_applied) = {
        let state = store.lock();
        (state.installs, state.entries.saved.mark.next_frame - 1)
    };
    let find_mark = move |frames: &Frames| {
        let segment = frames.segment_of(last_applied)?;
        Ok((segment, frames.first_index(segment)?))
    };
    let Some((open, next_frame)) = store.read(find_mark).await? else {
        return Ok(None);
    };
    for segment in store.retention.released_before()..open {
        let replay = move |frames: &Frames| {
            let released_before =
                apply_all(&mut replica, frames, frames.summary(segment)?.records())?;
            Ok((replica, released_before))
        };
        let Some((replayed, released_before)) = store.read(replay).await? else {
            return Ok(None);
        };
        replica = replayed;
        store.retention.release_before(released_before);
    }
    Ok(Some(Replay {
        replica,
        next_frame,
        installs,
    }))
}

/// Replays the frames that were applied when it was called.
async fn replay_frames<R: Replica>(
    joined: &Joined,
    mut replay: Replay<R>,
) -> Result<Option<Replay<R>>, Failure> {
    let store = &joined.store;
    let end = store.lock().entries.saved.mark.next_frame;
    let current_frames = |installs| {
        let state = store.lock();
        state.frames.clone().filter(|_| state.installs == installs)
    };
    loop {
        let Some(frames) = current_frames(replay.installs) else {
            return Ok(None);
        };
        if replay.next_frame >= end {
            return Ok(Some(replay));
        }
        let Some(read) = store
            .read_frames(replay.next_frame..end, APPEND_BYTES)
            .await?
        else {
            continue;
        };
        replay.next_frame += read.len() as u64;
        let job = move || {
            let records = read.iter().flat_map(|frame| frame.records());
            apply_all(&mut replay.replica, &frames, records).map(|released| (replay, released))
        };
        let released_before;
        (replay, released_before) = store.host.blocking(job).await?;
        if current_frames(replay.installs).is_some() {
            store.retention.release_before(released_before);
        }
    }
}
