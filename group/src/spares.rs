//! Keeps a follower's files in shape: spares, summaries and freed segments. A leader's compactor does this itself.
//!
//! Invariant: a follower takes a frame only for a segment that has a file, so a full disk cannot fail its writes.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use keelmq_storage::{Error, SegmentManager, Urgency};
use tokio::time::Instant;

use crate::member::Joined;
use crate::{Failure, Member};

/// How long a deleted folder, a snapshot or freed space can go unnoticed.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// A follower with fewer spares than these reports a short disk. The leader then has these left for the gets and the
/// compaction that free space again. As in a single broker, the reserve grows with the log.
const SPARES: u32 = 5;
const SEGMENTS_PER_SPARE: u32 = 8;
/// So many further spares may stay, since reusing a file is cheaper than making one.
const SURPLUS_SPARES: u32 = 2;

#[derive(Clone, Copy)]
struct Plan {
    /// The segment that the leader is filling.
    needed: u32,
    wanted_through: u32,
    is_review_due: bool,
}

struct Outcome {
    last_spare: u32,
    has_more: bool,
    /// None if this step did not find out.
    is_short: Option<bool>,
}

/// Does one small piece of work.
fn step(manager: &mut SegmentManager, plan: Plan) -> Result<Outcome, Error> {
    if plan.is_review_due {
        manager.review_files()?;
    }
    let keep_through = plan.wanted_through + SURPLUS_SPARES;
    let mut is_short = None;
    let mut has_more = manager.recycle_next(keep_through, Urgency::High)?
        || manager.remove_spare_beyond(keep_through, Urgency::High)?;
    let last_spare = manager.inventory().last_spare;
    if last_spare >= plan.wanted_through {
        is_short = Some(false);
    } else if !has_more {
        has_more = manager.add_spare()?
            || manager.recycle_next(keep_through, Urgency::Short)?
            || (last_spare < plan.needed && manager.add_spare_from_ballast()?);
        is_short = (!has_more).then_some(true);
    }
    Ok(Outcome {
        has_more: has_more || manager.prepare_next_if_possible()?,
        last_spare: manager.inventory().last_spare,
        is_short,
    })
}

impl Member {
    pub(crate) async fn keep_spares(&self, joined: &Joined) -> Result<Infallible, Failure> {
        let store = &joined.store;
        let mut reviewed = Instant::now();
        loop {
            let mut manager = Arc::clone(&store.manager).lock_owned().await;
            let open = store.durable.borrow().position.segment();
            let live = open.saturating_sub(store.retention.released_before());
            // A frame that Raft is about to refuse can name any segment, so the wanted segment is capped.
            let needed = joined
                .wanted_segment
                .load(SeqCst)
                .clamp(open, open + SPARES);
            let plan = Plan {
                needed,
                wanted_through: needed + SPARES + live / SEGMENTS_PER_SPARE,
                is_review_due: reviewed.elapsed() >= REVIEW_INTERVAL,
            };
            if plan.is_review_due {
                reviewed = Instant::now();
            }
            let job = move || (manager.as_mut().map(|manager| step(manager, plan)), manager);
            let (outcome, manager) = self.host.blocking(job).await;
            let outcome = outcome.transpose()?;
            if let Some(outcome) = &outcome {
                store.last_spare.send_replace(outcome.last_spare);
                if let Some(is_short) = outcome.is_short {
                    joined.note_shortage(is_short);
                }
            }
            drop(manager);
            if !outcome.is_some_and(|outcome| outcome.has_more) {
                _ = tokio::time::timeout(REVIEW_INTERVAL, joined.wake_spares.notified()).await;
            }
        }
    }
}

impl Joined {
    fn note_shortage(&self, is_short: bool) {
        match (self.is_short.swap(is_short, SeqCst), is_short) {
            (false, true) => tracing::warn!(
                "This member's disk is nearly full. Free some space, or drain the queues."
            ),
            (true, false) => tracing::info!("This member's disk has room again."),
            _ => {}
        }
    }

    /// Returns once the segment has a file. The error says why it has none.
    pub async fn wait_for_file(&self, segment: u32, patience: Duration) -> Result<(), String> {
        if segment <= self.store.durable.borrow().position.segment() {
            return Ok(());
        }
        self.wanted_segment.store(segment, SeqCst);
        self.wake_spares.notify_one();
        let mut last_spare = self.store.last_spare.subscribe();
        let waited =
            tokio::time::timeout(patience, last_spare.wait_for(|last| *last >= segment)).await;
        waited
            .map(drop)
            .map_err(|_| "its disk has no room for more frames".to_owned())
    }
}
