//! The one account of the log's disk space: what may be written now, and when to compact.
//!
//! The log is a ring. Compaction copies the oldest segment to the end and frees it, so it needs room to copy into.
//! Only spare segments that are already allocated count as room. `docs/internals/storage.md` explains the thresholds.
//!
//! Invariant: compaction never lowers [`Account::room`], and every other write is admitted against it. So either
//! the room is above the floor, or there is garbage that compaction can reach.

use keelmq_storage::Tail;

use super::state::{State, packed};

/// What a message can still add to the log without asking: its removal, its counts, and its part in a unit of work.
const PER_MESSAGE: u64 = 64;
const PER_REPORT_REQUEST: u64 = 512;
/// What a copy adds while its message is in a unit of work or bound to a channel, and what a rollback takes.
const PER_UNSETTLED: u64 = 40;

/// What a write is for. Each kind may go further into the reserve than the one before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Write {
    /// Messages, error texts, and the subscriptions and queues that applications make.
    NewData,
    /// What an administrator defines, and the header of a message that moves to a backout queue.
    Definition,
    /// What draining the queues may need: sessions, prepared units, and small changes of a definition.
    Bookkeeping,
    /// A report, which its sender was promised. The disk may have filled before the whole reserve was allocated.
    Report,
}

/// The log's space at one moment, in bytes.
#[derive(Debug, Clone, Copy)]
pub struct Account {
    segment: u64,
    live: u64,
    /// The spare segments beyond the open one.
    spare: u64,
    /// What is left of the open segment.
    open_rest: u64,
    /// What the segments' live records may need beyond their present files, once they are copied.
    debt: u64,
    /// What the next start writes to roll back the open units of work.
    rollbacks: u64,
    /// The sealed segments and the filled part of the open one.
    filled: u64,
    messages: u64,
    report_requests: u64,
}

impl Account {
    pub fn of(state: &State, tail: &Tail, last_spare: u32) -> Self {
        let segment = u64::from(tail.segment_size().bytes());
        let position = tail.next_position();
        let sealed =
            position.segment() - tail.oldest_segment() - tail.summary_only_segments().len() as u32;
        let open_filled = segment.min(position.offset().into());
        let unsettled = (state.messages.units.len() + state.messages.bindings.len()) as u64;
        let rollbacks = state.units.len() as u64 * PER_UNSETTLED;
        Self {
            segment,
            live: state.usage.live(),
            spare: u64::from(last_spare.saturating_sub(position.segment())) * segment,
            open_rest: segment - open_filled,
            debt: state.usage.overfill()
                + state.growth.total()
                + unsettled * PER_UNSETTLED
                + rollbacks,
            rollbacks,
            filled: u64::from(sealed) * segment + open_filled,
            // A message that is only in memory never adds to the log.
            messages: (state.messages.len() - state.messages.contents.len()) as u64,
            report_requests: state.report_requests,
        }
    }

    /// So many eighths of a segment.
    fn eighths(&self, count: u64) -> u64 {
        self.segment / 8 * count
    }

    /// The bytes that can be appended before a file would have to be allocated.
    pub fn allocated(&self) -> u64 {
        (self.spare + self.open_rest).saturating_sub(self.rollbacks)
    }

    /// What stays allocated, at least, while compaction goes once through the whole log.
    pub fn room(&self) -> u64 {
        (self.spare + self.open_rest).saturating_sub(self.debt)
    }

    pub fn filled(&self) -> u64 {
        self.filled
    }

    pub fn open_rest(&self) -> u64 {
        self.open_rest
    }

    pub fn spare(&self) -> u64 {
        self.spare
    }

    /// The spares that new data must leave.
    ///
    /// The part that grows with the live data keeps compaction on a full disk from copying much to free little.
    pub fn reserve(&self) -> u64 {
        let promised = self.messages * PER_MESSAGE + self.report_requests * PER_REPORT_REQUEST;
        self.eighths(28) + self.live / 16 + promised + self.debt
    }

    /// What new data may take now. The open segment does not count, since garbage there cannot be compacted yet.
    pub fn headroom(&self) -> u64 {
        self.spare.saturating_sub(self.reserve())
    }

    /// What lasting records of this kind may take now. All but new data may count on compaction for `garbage`.
    pub fn headroom_for(&self, write: Write, garbage: u64) -> u64 {
        let kept = match write {
            Write::NewData => return self.headroom(),
            Write::Report => {
                let above_floor = self.room().saturating_sub(self.floor());
                return above_floor.max(self.headroom_for(Write::Bookkeeping, garbage));
            }
            Write::Definition => self.eighths(26) + self.live / 16 + self.messages * PER_MESSAGE,
            Write::Bookkeeping => {
                self.eighths(24) + self.live / 32 + self.messages * PER_MESSAGE / 2
            }
        };
        let in_the_end = (self.spare + self.open_rest + garbage).saturating_sub(self.debt + kept);
        in_the_end.min(self.room().saturating_sub(self.eighths(11)))
    }

    fn floor(&self) -> u64 {
        self.eighths(16)
    }

    /// Below the floor, requests wait for compaction.
    pub fn is_below_floor(&self) -> bool {
        self.room() < self.floor()
    }

    /// Compaction needs all that is left: one segment, and a margin.
    pub fn is_only_for_compaction(&self) -> bool {
        self.room() < self.eighths(12)
    }

    /// A log that came to a full disk without its reserve may have too little to compact.
    pub fn can_copy(&self) -> bool {
        self.allocated() >= self.eighths(3)
    }

    /// Not even one more request is sure to fit.
    pub fn is_exhausted(&self) -> bool {
        self.allocated() < self.eighths(1)
    }

    /// What compaction is sure to free: in the sealed segments, and later in the open one.
    pub fn garbage(&self, state: &State, tail: &Tail) -> Garbage {
        let open_live = state.usage.of(tail.next_position().segment());
        let open_filled = self.segment - self.open_rest;
        let sealed_overfill =
            state.usage.overfill() - packed(open_live).saturating_sub(self.segment);
        Garbage {
            sealed: (self.filled - open_filled + sealed_overfill)
                .saturating_sub(packed(self.live - open_live)),
            open: open_filled.saturating_sub(packed(open_live)),
        }
    }

    /// Whether a log that is short of space gains enough by copying all its live data.
    pub fn is_worth_compacting(&self, garbage: Garbage) -> bool {
        garbage.sealed > self.eighths(4).max(self.live / 32)
    }

    /// The garbage that a log with space to spare leaves alone. `oldest_live` is of its oldest segment.
    pub fn tolerated_garbage(&self, oldest_live: u64) -> u64 {
        // A few definitions or stragglers are cheap to move, and would keep all that follows them.
        let share = if oldest_live < self.segment / 64 {
            0
        } else {
            self.live / 8 * 5
        };
        2 * self.segment + share
    }

    /// With more garbage than this, other writes are held to compaction's pace.
    pub fn most_garbage(&self) -> u64 {
        self.live + 8 * self.segment
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Garbage {
    pub sealed: u64,
    pub open: u64,
}

#[test]
fn a_report_fits_above_the_floor_of_a_disk_that_filled_before_its_reserve_was_whole() {
    const SEGMENT: u64 = 1 << 20;
    let with_room = |open_rest| Account {
        segment: SEGMENT,
        live: SEGMENT,
        spare: 2 * SEGMENT,
        open_rest,
        debt: 0,
        rollbacks: 0,
        filled: 2 * SEGMENT - open_rest,
        messages: 100,
        report_requests: 1,
    };
    assert_eq!(with_room(4096).headroom_for(Write::Bookkeeping, 0), 0);
    assert_eq!(with_room(4096).headroom_for(Write::Report, 0), 4096);
    assert_eq!(with_room(0).headroom_for(Write::Report, 0), 0);
}
