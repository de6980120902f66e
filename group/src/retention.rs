//! Decides when a member frees the segments that the leader has released, and purges their entries first.
//!
//! Invariant: a segment is freed only after openraft has purged its entries, and after a mark is saved that covers
//! the record which released it.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;

use openraft::LogIdOptionExt;

use crate::member::Joined;
use crate::{Failure, Member};

/// The most that a member keeps of released segments, for members that are behind.
const MAX_KEPT_BYTES: u64 = 1 << 30;
/// It keeps no more than its live segments take either, since a snapshot is then cheaper, but always this many.
const ALWAYS_WORTH_KEEPING: u32 = 4;
/// Elections add control entries even to an idle group. Beyond this many, the older half is purged.
const MAX_CONTROL_ENTRIES: usize = 128;

impl Member {
    pub(crate) async fn free_old_segments(&self, joined: &Joined) -> Result<Infallible, Failure> {
        let store = &joined.store;
        let mut freed_before = (0, 0);
        loop {
            tokio::time::sleep(self.settings.heartbeat() / 4).await;
            if let Some(index) = oldest_controls(joined) {
                self.purge(joined, index).await;
            }
            let installs = store.lock().installs;
            let segment = self.oldest_wanted(joined);
            if (installs, segment) <= freed_before {
                continue;
            }
            let find_first_frame = move |frames: &keelmq_storage::Frames| {
                if segment <= frames.oldest_segment() {
                    return Ok(None);
                }
                frames.first_index_from(segment).map(Some)
            };
            match store.read(find_first_frame).await {
                Ok(Some(Some(first_frame))) => {
                    let last_freed = store.lock().entries.id_of_frame(first_frame - 1);
                    if let Some(id) = last_freed
                        && !self.purge(joined, id.index).await
                    {
                        continue;
                    }
                    let is_saved = store.save(|_| {}).await.is_ok();
                    // An install replaces the segments, and with them all that was found out here.
                    let state = store.lock();
                    if is_saved && state.installs == installs {
                        store.retention.allow_freeing(segment);
                        joined.wake_spares.notify_one();
                    }
                }
                Ok(Some(None)) => {}
                Ok(None) => continue,
                Err(failure) => return Err(failure),
            }
            freed_before = (installs, segment);
        }
    }

    /// The oldest segment that this member, another member or a snapshot may still need.
    fn oldest_wanted(&self, joined: &Joined) -> u32 {
        let store = &joined.store;
        let released_before = store.retention.released_before();
        let mut state = store.lock();
        let Some(size) = state
            .frames
            .as_ref()
            .map(|frames| frames.segment_size().bytes())
        else {
            return 0;
        };
        if store.retention.take_shortage() {
            return released_before;
        }
        let held = state.oldest_held().unwrap_or(u32::MAX);
        let live = store
            .durable
            .borrow()
            .position
            .segment()
            .saturating_sub(released_before);
        let most_kept = (MAX_KEPT_BYTES / u64::from(size)) as u32;
        let worth_keeping = most_kept.min(live.max(ALWAYS_WORTH_KEEPING));
        let needed_by = |name: &String| {
            let contact = self.peers.contact(name);
            let segment = contact
                .last_report
                .as_ref()
                .map_or(0, |report| report.segment);
            // A member that answers is catching up, as it does after a snapshot, and is given time to finish.
            // One that is short of disk cannot.
            let allowance = if contact.report().is_some_and(|report| !report.is_short) {
                most_kept
            } else {
                worth_keeping
            };
            segment.max(released_before.saturating_sub(allowance))
        };
        let needed = self.settings.others().map(needed_by).min();
        released_before.min(held).min(needed.unwrap_or(u32::MAX))
    }

    /// Returns whether the entries up to `index` are purged.
    async fn purge(&self, joined: &Joined, index: u64) -> bool {
        let raft = &joined.raft;
        let wait = raft.wait(Some(self.settings.election_timeout()));
        let purging = async {
            // openraft purges only what a snapshot covers.
            raft.trigger().snapshot().await.ok()?;
            wait.metrics(
                |metrics| metrics.snapshot.next_index() > index,
                "a snapshot",
            )
            .await
            .ok()?;
            raft.trigger().purge_log(index).await.ok()?;
            joined.network.purge_before.fetch_max(index + 1, Relaxed);
            wait.metrics(|metrics| metrics.purged.next_index() > index, "a purge")
                .await
                .ok()
        };
        purging.await.is_some()
    }
}

/// The index through which to purge, if there are too many control entries.
fn oldest_controls(joined: &Joined) -> Option<u64> {
    let saved = &joined.store.lock().entries.saved;
    saved.controls.get(MAX_CONTROL_ENTRIES)?;
    let id = saved.controls[saved.controls.len() - MAX_CONTROL_ENTRIES / 2]
        .anchor
        .id;
    let index = id.index.min(saved.mark.id?.index);
    (index >= saved.controls[0].anchor.id.index).then_some(index)
}
