//! The store as openraft's state machine. Applying an entry only moves the mark, and replay follows behind it.
//!
//! A snapshot is the log's own files up to the mark, so building one copies nothing.

use std::io;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use keelmq_storage::Outline;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias;
use openraft::{EntryPayload, RaftSnapshotBuilder};

use super::writer::Write;
use super::{Mark, Store};
use crate::raft::{LogId, SnapshotMeta, StoredMembership, Types};

/// While it lives, the segments from `first` on are freed only if the disk is short.
pub struct Hold {
    pub first: u32,
}

pub enum Files {
    /// They are this member's own segments.
    Own(Arc<Hold>),
    /// They were received, and wait under their staged names.
    Staged(Outline),
}

pub struct SnapshotData {
    pub files: Files,
    /// The index of the first frame that it lacks.
    pub next_frame: u64,
}

type Snapshot = alias::SnapshotOf<Types, SnapshotData>;

#[derive(Clone)]
pub struct StateMachine(pub Arc<Store>);

impl StateMachine {
    fn describe(&self) -> Snapshot {
        let state = &mut *self.0.lock();
        // A segment is released only by a record that is applied, so the mark covers that record.
        let hold = Arc::new(Hold {
            first: self.0.retention.released_before(),
        });
        state.holds.push(Arc::downgrade(&hold));
        let mark = &state.entries.saved.mark;
        Snapshot {
            meta: mark.meta(),
            snapshot: SnapshotData {
                files: Files::Own(hold),
                next_frame: mark.next_frame,
            },
        }
    }
}

impl RaftSnapshotBuilder<Types> for StateMachine {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        Ok(self.describe())
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let mark = self.0.lock().entries.saved.mark.clone();
        Ok((mark.id, mark.membership))
    }

    /// The others can commit an entry before this member has synced it. Deliveries read this member's own bytes, so
    /// the mark waits for them.
    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let store = &self.0;
        let mut durable = store.durable.subscribe();
        while let Some((entry, responder)) = entries.try_next().await? {
            let next_frame = store.lock().entries.next_frame_after(entry.log_id.index);
            let synced = durable.wait_for(|end| end.next_frame >= next_frame).await;
            synced.map(drop).map_err(io::Error::other)?;
            {
                let mark = &mut store.lock().entries.saved.mark;
                mark.id = Some(entry.log_id);
                mark.next_frame = next_frame;
                if let EntryPayload::Membership(membership) = entry.payload {
                    mark.membership = StoredMembership::new(mark.id, membership);
                }
            }
            store.applied.send_replace(next_frame);
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMeta,
        data: SnapshotData,
    ) -> io::Result<()> {
        let store = &self.0;
        let mark = Mark {
            id: meta.last_log_id,
            membership: meta.last_membership.clone(),
            next_frame: data.next_frame,
        };
        let installed = {
            let state = &mut *store.lock();
            match data.files {
                // A log that holds the snapshot's last entry keeps the entries after it, which may be acknowledged.
                Files::Staged(outline) if !mark.id.is_some_and(|id| state.entries.holds(&id)) => {
                    state.entries.replace_with(mark.clone());
                    state.recent.truncate(0);
                    state.frames = None;
                    state.generation += 1;
                    state.installs += 1;
                    let bytes = store.encode_state(state)?;
                    let install = move |done| Write::Install {
                        state: bytes,
                        outline,
                        done,
                    };
                    Some(store.queue(state, install))
                }
                _ => None,
            }
        };
        match installed {
            Some(installed) => installed.await?,
            None => {
                // The frames must be durable before replay may read them.
                store.save(|_| {}).await?;
                store.save(|state| state.entries.saved.mark = mark).await?;
            }
        }
        store.applied.send_replace(data.next_frame);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let snapshot = self.describe();
        Ok(snapshot.meta.last_log_id.is_some().then_some(snapshot))
    }
}
