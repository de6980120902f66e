//! What a member's files and its Raft code tell each other: which old segments may go, and whether one is damaged.
//!
//! A segment is first *released*, when the leader finds it empty. It stays in the log for members that are behind,
//! until the Raft code allows it to be *freed*.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::Error;

/// Shared by all the parts of one member's log.
#[derive(Debug, Default)]
pub struct Retention {
    released_before: AtomicU32,
    free_before: AtomicU32,
    is_short: AtomicBool,
    capacity: AtomicU64,
    damage: Mutex<Option<String>>,
}

impl Retention {
    /// The oldest segment that may hold a live record.
    pub fn released_before(&self) -> u32 {
        self.released_before.load(SeqCst)
    }

    /// Notes that a committed record has released all the segments before this one.
    pub fn release_before(&self, segment: u32) {
        self.released_before.fetch_max(segment, SeqCst);
    }

    /// Lets the segment manager free the released segments before this one.
    pub fn allow_freeing(&self, before: u32) {
        self.free_before
            .fetch_max(before.min(self.released_before()), SeqCst);
    }

    /// The oldest segment that may not be freed.
    pub fn free_before(&self) -> u32 {
        self.free_before.load(SeqCst)
    }

    /// Whether the segment manager has been short of space since this was last asked.
    pub fn take_shortage(&self) -> bool {
        self.is_short.swap(false, SeqCst)
    }

    /// The bytes that the log could take on this disk: its segments, its spares and the free space. Unlike the free
    /// space alone, this does not depend on the member's role.
    pub fn capacity(&self) -> u64 {
        self.capacity.load(SeqCst)
    }

    pub(crate) fn note_capacity(&self, bytes: u64) {
        self.capacity.store(bytes, SeqCst);
    }

    /// Notes that the log cannot be trusted. The first cause is kept.
    pub fn note_damage(&self, cause: impl FnOnce() -> String) {
        self.damage.lock().get_or_insert_with(cause);
    }

    /// The first damage that was met.
    pub fn damage(&self) -> Option<String> {
        self.damage.lock().clone()
    }

    pub(crate) fn note_shortage(&self) {
        self.is_short.store(true, SeqCst);
    }

    /// A freed segment's file may hold other bytes by now, which is no damage.
    pub(crate) fn note_failed_read(&self, segment: u32, error: &Error) {
        if (error.is_damage() || error.is_not_found()) && segment >= self.free_before() {
            self.note_damage(|| error.cause());
        }
    }

    /// For a log whose segments have all been replaced.
    pub(super) fn reset(&self) {
        self.free_before.store(0, SeqCst);
        self.released_before.store(0, SeqCst);
    }
}
