//! A member's service as leader, from its takeover until it is deposed or hands over.
//!
//! Invariant: a frame is proposed only after the one before it is committed and durable here, and only in the term
//! in which the service began. A service that has ended never resumes.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use keelmq_storage::{Frame, Frames, Position};
use openraft::ReadPolicy;
use openraft::async_runtime::WatchReceiver;
use openraft::impls::ProgressResponder;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::Member;
use crate::member::Joined;
use crate::raft::{Payload, Raft, instant_of, log_id};

/// The member no longer leads. A frame that it had proposed may or may not be committed.
#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("this member no longer leads its group")]
pub struct Deposed;

/// The leader's lease. No other member can be elected before it ends.
struct Lease {
    raft: Raft,
    length: Duration,
    /// The last known end of the lease. Raft is asked for a newer one only once this has passed.
    known_end: Mutex<Instant>,
    lost: CancellationToken,
}

impl Lease {
    /// Returns its end, or ends the service.
    fn renew(&self) -> Result<Instant, Deposed> {
        let now = Instant::now();
        let mut end = self.known_end.lock();
        if now >= *end {
            let heard = self.raft.metrics().borrow_watched().last_quorum_acked;
            *end = heard.map_or(*end, |heard| instant_of(heard) + self.length);
        }
        if now >= *end && !self.lost.is_cancelled() {
            tracing::warn!(
                "No majority has answered this leader for {:?}, so it stops serving.",
                self.length
            );
            self.lost.cancel();
        }
        if self.lost.is_cancelled() {
            Err(Deposed)
        } else {
            Ok(*end)
        }
    }
}

/// The right to propose frames. Dropping it ends the service.
pub struct Leadership {
    lease: Arc<Lease>,
    frames: Frames,
    term: u64,
    next_frame: AtomicU64,
    patience: Duration,
    /// Heartbeats keep the lease alive even while no majority can store a frame.
    commit_timeout: Duration,
    winding_down: CancellationToken,
    _ends_service: DropGuard,
}

impl Leadership {
    pub(crate) fn begin(
        member: &Member,
        joined: &Joined,
        frames: Frames,
        term: u64,
        next_frame: u64,
    ) -> Self {
        let lost = CancellationToken::new();
        let winding_down = lost.child_token();
        let lease = Arc::new(Lease {
            raft: joined.raft.clone(),
            length: member.settings.lease(),
            known_end: Mutex::new(Instant::now()),
            lost: lost.clone(),
        });
        tokio::spawn(watch_lease(Arc::downgrade(&lease)));
        *joined.serving.lock() = Some((winding_down.clone(), lost.clone()));
        Self {
            lease,
            frames,
            term,
            next_frame: AtomicU64::new(next_frame),
            patience: member.settings.failover_timeout,
            commit_timeout: 2 * member.settings.stall_timeout(),
            winding_down,
            _ends_service: lost.drop_guard(),
        }
    }

    /// Cancelled once nothing more can be committed. Connections must then end without another word.
    pub fn lost(&self) -> &CancellationToken {
        &self.lease.lost
    }

    /// Cancelled when the member is to hand over, and with [`Self::lost`]. The caller should finish what is under
    /// way, and then call [`Self::end`].
    pub fn winding_down(&self) -> &CancellationToken {
        &self.winding_down
    }

    /// Ends the service.
    pub fn end(&self) {
        self.lease.lost.cancel();
    }

    /// Fails once another member could have been elected. It is quick, and catches a process that was paused.
    pub fn check_lease(&self) -> Result<(), Deposed> {
        self.lease.renew().map(drop)
    }

    /// Returns once a majority has synced the frame, and this member has. The caller must await each call before the
    /// next. The result is the position up to which the log is now committed.
    pub async fn propose(&self, frame: Frame) -> Result<Position, Deposed> {
        let index = self.next_frame.fetch_add(1, SeqCst);
        let encoded = self.frames.encode(&frame, index, self.term);
        drop(frame);
        let committing = async {
            let (responder, answer) = ProgressResponder::complete_only();
            let write = self.lease.raft.write(Payload(encoded.bytes().clone()));
            let leader = log_id(self.term, 0).leader_id;
            write.with_leader(leader).responder(responder).await.ok()?;
            answer.await.ok()?.ok()
        };
        let committing = async {
            let timed = tokio::time::timeout(self.commit_timeout, committing).await;
            timed.unwrap_or_else(|_| {
                tracing::warn!(
                    "No majority has stored a write for {:?}, so this leader stops serving.",
                    self.commit_timeout
                );
                None
            })
        };
        match self.lost().run_until_cancelled(committing).await.flatten() {
            Some(_) => Ok(encoded.end()),
            None => {
                self.end();
                Err(Deposed)
            }
        }
    }

    /// Returns once a majority has confirmed that this member led when it was called. A new connection needs that,
    /// because its first answers rest on the state alone and on no new record.
    pub async fn confirm(&self) -> Result<(), Deposed> {
        let confirming = confirm_with(&self.lease.raft, self.patience);
        self.lost()
            .run_until_cancelled(confirming)
            .await
            .ok_or(Deposed)??;
        // A later term of this same member would confirm as well, but it ends this service first.
        self.check_lease()
    }
}

async fn confirm_with(raft: &Raft, patience: Duration) -> Result<(), Deposed> {
    let confirming = raft.get_read_linearizer(ReadPolicy::ReadIndex);
    match tokio::time::timeout(patience, confirming).await {
        Ok(Ok(_)) => Ok(()),
        _ => Err(Deposed),
    }
}

async fn watch_lease(lease: Weak<Lease>) {
    while let Some(Ok(end)) = lease.upgrade().map(|lease| lease.renew()) {
        tokio::time::sleep_until(end).await;
    }
}

impl Member {
    pub(crate) async fn confirm_leadership(&self, joined: &Joined) -> Result<(), Deposed> {
        confirm_with(&joined.raft, self.settings.election_timeout()).await
    }
}
