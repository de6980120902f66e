//! How a change reaches the log and the state: alone, or in an atomic group of records.
//!
//! Invariant: a group is whole or absent after a crash, and nothing leaves while only part of one is synced.

use std::collections::VecDeque;

use bytes::Bytes;
use keelmq_storage::{Frame, Position};

use super::{Durable, Slot, Store, Stored, Write};
use crate::journal::{Entry, Mark, Record, RequestMark};

/// Records that nobody waits for are written once they take this much.
const WRITE_BEHIND: usize = 256 << 10;
/// A connection that puts is paused while this much waits for the disk.
const MAX_WAITING: usize = 8 << 20;
/// Beyond this, non-persistent messages go to the log too.
const MAX_MEMORY: usize = 64 << 20;

#[derive(Debug, Default)]
pub(super) struct Appender {
    /// The request mark for the next record that stands alone or ends a group.
    request: Option<RequestMark>,
    is_in_group: bool,
    /// Where each group that is not yet synced starts and ends.
    unsynced_groups: VecDeque<(Position, Position)>,

    /// Whether the log has been given a body since this was last asked.
    has_logged_a_body: bool,
}

impl Store {
    pub fn log_end(&self) -> Position {
        self.tail.end()
    }

    /// Applies a record. If it is `durable`, it is logged too, and a write is asked for.
    pub fn record(&mut self, record: Record, durable: bool) {
        self.record_behind(record, durable);
        if durable {
            self.gate.want(self.tail.end());
        }
    }

    /// As [`Self::record`], for a record that matters only once a later one is synced.
    pub fn record_behind(&mut self, record: Record, durable: bool) {
        if durable {
            self.log_behind(record, Bytes::new());
        } else {
            self.apply_unlogged(record, Bytes::new());
        }
    }

    /// Applies a record that has a body, and logs it unless memory will do.
    pub fn record_with_body(&mut self, record: Record, body: Bytes, persistent: bool) {
        let length = body.len() as u64;
        // A put that was admitted for memory may overfill it a little, but must not take the disk's reserve.
        if persistent || (!self.fits_in_memory(length) && self.has_space(Write::NewData, length)) {
            self.appender.has_logged_a_body = true;
            self.log_behind(record, body);
        } else {
            // A slice would keep its whole read buffer alive, outside any bound.
            self.apply_unlogged(record, Bytes::copy_from_slice(&body));
        }
    }

    pub fn remove_message(&mut self, slot: Slot) {
        let entry = &self.state.messages[slot];
        self.record(Record::Remove { message: entry.id }, entry.is_persistent());
    }

    pub fn fits_in_memory(&self, bytes: u64) -> bool {
        self.state.usage.memory as u64 + bytes <= MAX_MEMORY as u64
    }

    fn log_behind(&mut self, record: Record, body: Bytes) {
        let mark = if self.appender.is_in_group {
            Mark::InGroup
        } else {
            self.appender
                .request
                .take()
                .map_or(Mark::Plain, Mark::Request)
        };
        self.append(Entry { record, mark }, body);
    }

    pub(super) fn append(&mut self, entry: Entry, body: Bytes) {
        let extent = self.tail.append(|fields| entry.encode(fields), body);
        self.state
            .apply(entry.record, Stored::Log(extent))
            .expect("the engine's own records apply");
    }

    fn apply_unlogged(&mut self, record: Record, body: Bytes) {
        self.state
            .apply(record, Stored::Memory(body))
            .expect("the engine's own records apply");
    }

    /// Makes one atomic group of all that `work` logs.
    pub fn atomically<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.atomically_if(true, work)
    }

    /// A group costs one more record, so it is made only if `work` may log `several`.
    pub fn atomically_if<T>(&mut self, several: bool, work: impl FnOnce(&mut Self) -> T) -> T {
        if !several || self.appender.is_in_group {
            return work(self);
        }
        let start = self.tail.end();
        self.appender.is_in_group = true;
        let result = work(self);
        self.appender.is_in_group = false;
        if self.tail.end() > start {
            self.record(Record::EndGroup, true);
            self.appender
                .unsynced_groups
                .push_back((start, self.tail.end()));
        }
        result
    }

    /// Runs the one record or group by which a request takes effect, and logs the request's mark with it.
    /// The result waits for all that it logs.
    pub fn take_effect(
        &mut self,
        request: Option<RequestMark>,
        effect: impl FnOnce(&mut Self),
    ) -> Durable<()> {
        self.appender.request = request;
        let before = self.tail.end();
        effect(self);
        self.appender.request = None;
        if let Some(request) = request {
            self.state.sessions.note_request(request);
        }
        self.if_logged_since(before, ())
    }
}

/// What the writer thread and the connections' tasks need.
impl Store {
    /// Whether [`Self::take_frame`] has a frame that is worth a sync.
    pub fn needs_write(&self) -> bool {
        self.has_long_backlog() || (self.tail.waiting() > 0 && self.gate.is_waiting())
    }

    pub fn has_long_backlog(&self) -> bool {
        self.tail.waiting() >= WRITE_BEHIND
    }

    /// The bytes that wait for the writer.
    pub fn unwritten_bytes(&self) -> usize {
        self.tail.waiting()
    }

    /// Whether the batch of operations that has just ended logged a body, and the writer is too far behind.
    pub fn take_is_behind(&mut self, is_in_long_body: bool) -> bool {
        // A long body goes one part to a sync, so that others' messages never wait behind more.
        let limit = if is_in_long_body {
            0
        } else {
            MAX_WAITING.min(self.tail.segment_size().bytes() as usize / 2)
        };
        std::mem::take(&mut self.appender.has_logged_a_body) && self.tail.waiting() > limit
    }

    pub fn take_frame(&mut self) -> Option<Frame> {
        self.tail.take_frame()
    }

    /// Asks for everything so far to be written, and returns the position that shows it.
    pub fn flush(&mut self) -> Position {
        self.gate.want(self.tail.end());
        self.tail.end()
    }

    pub fn flush_to(&mut self, position: Position) {
        self.gate.want(position);
    }

    pub fn synced_to(&self) -> Position {
        self.gate.synced()
    }

    /// Releases the events that waited for the log to reach `position`.
    pub fn synced(&mut self, position: Position) {
        let groups = &mut self.appender.unsynced_groups;
        while groups.pop_front_if(|(_, end)| *end <= position).is_some() {}
        let whole = groups
            .front()
            .map_or(position, |(start, _)| position.min(*start));
        self.gate.open_to(whole.max(self.gate.synced()));
    }
}
