//! The store as openraft's log.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use futures_util::Stream;
use keelmq_storage::EncodedFrame;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogState, RaftLogReader};

use super::saved::Found;
use super::writer::Write;
use super::{State, Store};
use crate::Failure;
use crate::raft::{Entry, LogId, Payload, Types, Vote, log_id, term_of};
use crate::wire::APPEND_BYTES;

/// openraft asks for a damaged entry again at once.
const PAUSE_AFTER_DAMAGE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct LogStore(pub Arc<Store>);

impl LogStore {
    /// The entries in a range, with empty payloads in place of frames. It reads no file, and holds one at a time.
    fn outlines(&self, mut indexes: Range<u64>) -> impl Iterator<Item = Entry> + use<> {
        let store = Arc::clone(&self.0);
        std::iter::from_fn(move || {
            let entry = match store.lock().entries.find(indexes.start)? {
                Found::Control(entry) => entry,
                Found::Frames { first, .. } => Entry {
                    log_id: first,
                    payload: EntryPayload::Normal(Payload::default()),
                },
            };
            indexes.start = entry.log_id.index + 1;
            (indexes.start <= indexes.end).then_some(entry)
        })
    }

    async fn read(&self, mut indexes: Range<u64>, mut budget: usize) -> io::Result<Vec<Entry>> {
        let store = &self.0;
        let mut entries = Vec::new();
        while !indexes.is_empty() && budget > 0 {
            let (found, generation) = {
                let state = store.lock();
                (state.entries.find(indexes.start), state.generation)
            };
            match found {
                Some(Found::Control(entry)) if entry.log_id.index < indexes.end => {
                    entries.push(entry)
                }
                Some(Found::Frames { first, frames }) if first.index < indexes.end => {
                    let end = frames
                        .end
                        .min(frames.start.saturating_add(indexes.end - first.index));
                    let read = store.read_frames(frames.start..end, budget).await;
                    let read = match read {
                        // The damage is noted, and the leader hands over. openraft sends a heartbeat meanwhile.
                        Err(Failure::Damaged(_)) => {
                            tokio::time::sleep(PAUSE_AFTER_DAMAGE).await;
                            break;
                        }
                        read => read.map_err(|failure| store.fail(failure))?,
                    };
                    let Some(frames) = read.filter(|_| store.lock().generation == generation)
                    else {
                        // The log was cut, so the range is read again as it is now.
                        continue;
                    };
                    for (frame, index) in frames.iter().zip(first.index..) {
                        budget = budget.saturating_sub(frame.padded_length());
                        entries.push(Entry {
                            log_id: log_id(term_of(&first), index),
                            payload: EntryPayload::Normal(Payload(frame.bytes().clone())),
                        });
                    }
                }
                _ => break,
            }
            indexes.start = entries
                .last()
                .map_or(indexes.start, |last| last.log_id.index + 1);
        }
        Ok(entries)
    }

    fn push_frame(
        &self,
        state: &mut State,
        id: LogId,
        payload: Payload,
    ) -> io::Result<EncodedFrame> {
        let next_frame = state.entries.next_frame;
        let frame = EncodedFrame::parse(payload.0)
            .filter(|frame| (frame.index(), frame.term()) == (next_frame, term_of(&id)))
            .filter(|_| state.entries.id_of_frame(next_frame) == Some(id))
            .ok_or_else(|| io::Error::other(format!("entry {id} is not frame {next_frame}")))?;
        state.entries.next_frame += 1;
        state
            .recent
            .push(frame.clone(), self.0.durable.borrow().next_frame);
        Ok(frame)
    }
}

fn to_range(bounds: impl RangeBounds<u64>) -> Range<u64> {
    let start = match bounds.start_bound() {
        Bound::Included(start) => *start,
        Bound::Excluded(start) => start + 1,
        Bound::Unbounded => 0,
    };
    let end = match bounds.end_bound() {
        Bound::Included(end) => end + 1,
        Bound::Excluded(end) => *end,
        Bound::Unbounded => u64::MAX,
    };
    start..end
}

impl RaftLogReader<Types> for LogStore {
    /// openraft uses this for ids and memberships. It sends only what [`Self::limited_get_log_entries`] gives.
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        Ok(self.outlines(to_range(range)).collect())
    }

    async fn entries_stream<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> impl Stream<Item = io::Result<Entry>> + Send {
        futures_util::stream::iter(self.outlines(to_range(range)).map(Ok))
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, APPEND_BYTES).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.0.lock().entries.saved.vote)
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let entries = &self.0.lock().entries;
        Ok(LogState {
            last_purged_log_id: entries.purged(),
            last_log_id: entries.last(),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    /// A deposed leader may vote for its successor at once. So its service ends here, before the vote counts.
    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let change = |state: &mut State| {
            if state
                .service
                .as_ref()
                .is_some_and(|(term, _)| *term != vote.leader_id.term)
            {
                state.end_service();
            }
            state.entries.saved.vote = Some(*vote);
        };
        self.0.save(change).await
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let state = &mut *self.0.lock();
        let mut writes = Vec::new();
        for Entry { log_id, payload } in entries {
            let membership = match payload {
                EntryPayload::Normal(payload) => {
                    let frame = self.push_frame(state, log_id, payload)?;
                    match writes.last_mut() {
                        Some(Write::Frames(frames)) => frames.push(frame),
                        _ => writes.push(Write::Frames(vec![frame])),
                    }
                    continue;
                }
                EntryPayload::Blank => None,
                EntryPayload::Membership(membership) => Some(membership),
            };
            state.entries.push_control(log_id, membership);
            writes.pop_if(|write| matches!(write, Write::State(..)));
            writes.push(Write::State(self.0.encode_state(state)?, None));
        }
        writes.push(Write::Flushed(callback));
        for write in writes {
            // A writer that has ended has reported why.
            _ = self.0.writes.send(write);
        }
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let done = {
            let state = &mut *self.0.lock();
            let before = state.entries.next_frame;
            state.entries.truncate_after(last);
            let next_frame = state.entries.next_frame;
            let bytes = self.0.encode_state(state)?;
            state.recent.truncate(next_frame);
            state.generation += 1;
            self.0.queue(state, move |done| {
                if next_frame == before {
                    return Write::State(bytes, Some(done));
                }
                Write::Cut {
                    state: bytes,
                    last_frame: next_frame - 1,
                    done,
                }
            })
        };
        done.await
    }

    /// It deletes no file. The segments hold the state as well as the entries.
    async fn purge(&mut self, id: LogId) -> io::Result<()> {
        self.0.save(|state| state.entries.purge(id)).await
    }
}
