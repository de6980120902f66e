//! A member's Raft state, as its control file holds it, and the numbering of entries that follows from it.
//!
//! Blank and membership entries are *control entries*, and are kept here. Every other entry is a frame in the
//! segments. A frame has the term of the control entry before it, and its Raft index follows by counting from there.

use openraft::{EntryPayload, LogIdOptionExt};
use serde::{Deserialize, Serialize};

use crate::raft::{
    Entry, GroupId, LogId, MemberId, Membership, SnapshotMeta, StoredMembership, Vote, log_id,
    term_of,
};

/// An entry, and the index of the first frame after it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Anchor {
    pub id: LogId,
    pub next_frame: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ControlEntry {
    pub anchor: Anchor,
    /// None in a blank entry.
    pub membership: Option<Membership>,
}

/// The last entry that is both committed and durable here.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Mark {
    pub id: Option<LogId>,
    pub membership: StoredMembership,
    pub next_frame: u64,
}

impl Mark {
    pub fn meta(&self) -> SnapshotMeta {
        SnapshotMeta {
            last_log_id: self.id,
            last_membership: self.membership.clone(),
        }
    }
}

/// Its encoding is part of the storage format.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Saved {
    pub feature_level: u32,
    pub group: GroupId,
    pub member: MemberId,
    /// The names of the group's members, sorted.
    pub names: Vec<String>,
    pub vote: Option<Vote>,
    pub purged: Option<Anchor>,
    pub controls: Vec<ControlEntry>,
    pub mark: Mark,
    /// Why this member must never lead again.
    pub damage: Option<String>,
}

/// What lies at an index.
pub enum Found {
    Control(Entry),
    /// The first of a run of frames, whose indexes in the segments are `frames`.
    Frames {
        first: LogId,
        frames: std::ops::Range<u64>,
    },
}

/// The whole Raft log, including what is still on its way to the disk.
#[derive(Debug)]
pub struct Entries {
    pub saved: Saved,
    /// The index that the next frame will have.
    pub next_frame: u64,
}

impl Entries {
    fn anchors(&self) -> impl DoubleEndedIterator<Item = Anchor> {
        let controls = self.saved.controls.iter().map(|control| control.anchor);
        self.saved.purged.into_iter().chain(controls)
    }

    pub fn purged(&self) -> Option<LogId> {
        self.saved.purged.map(|anchor| anchor.id)
    }

    pub fn last(&self) -> Option<LogId> {
        let Anchor { id, next_frame } = self.anchors().next_back()?;
        Some(log_id(
            term_of(&id),
            id.index + self.next_frame - next_frame,
        ))
    }

    /// The first entry at or after `index`.
    pub fn find(&self, index: u64) -> Option<Found> {
        let index = index.max(self.purged().next_index());
        let controls = &self.saved.controls;
        let next =
            controls.get(controls.partition_point(|control| control.anchor.id.index < index));
        let end = next.map_or(self.next_frame, |control| control.anchor.next_frame);
        if let Some(before) = self.anchors().rfind(|anchor| anchor.id.index < index) {
            let frames = before
                .next_frame
                .saturating_add(index - before.id.index - 1)..end;
            if !frames.is_empty() {
                let first = log_id(term_of(&before.id), index);
                return Some(Found::Frames { first, frames });
            }
        }
        let control = next?;
        let membership = control.membership.clone();
        Some(Found::Control(Entry {
            log_id: control.anchor.id,
            payload: membership.map_or(EntryPayload::Blank, EntryPayload::Membership),
        }))
    }

    pub fn holds(&self, id: &LogId) -> bool {
        match self.find(id.index) {
            Some(Found::Control(entry)) => entry.log_id == *id,
            Some(Found::Frames { first, .. }) => first == *id,
            None => false,
        }
    }

    /// The index of the first frame after the entry at `index`.
    pub fn next_frame_after(&self, index: u64) -> u64 {
        match self.anchors().rfind(|anchor| anchor.id.index <= index) {
            Some(anchor) => self
                .next_frame
                .min(anchor.next_frame + index - anchor.id.index),
            None => self.anchors().next().map_or(0, |anchor| anchor.next_frame),
        }
    }

    /// The entry that is this frame. None if it is purged.
    pub fn id_of_frame(&self, frame: u64) -> Option<LogId> {
        let anchor = self.anchors().rfind(|anchor| anchor.next_frame <= frame)?;
        let index = anchor.id.index + 1 + frame - anchor.next_frame;
        Some(log_id(term_of(&anchor.id), index))
    }

    pub fn push_control(&mut self, id: LogId, membership: Option<Membership>) {
        let next_frame = self.next_frame;
        let anchor = Anchor { id, next_frame };
        self.saved
            .controls
            .push(ControlEntry { anchor, membership });
    }

    pub fn truncate_after(&mut self, last: Option<LogId>) {
        self.next_frame = match last {
            Some(last) => self.next_frame_after(last.index),
            None => self.anchors().next().map_or(0, |anchor| anchor.next_frame),
        };
        let keep = last.next_index();
        self.saved
            .controls
            .retain(|control| control.anchor.id.index < keep);
    }

    pub fn purge(&mut self, id: LogId) {
        if self.purged() < Some(id) {
            let next_frame = self.next_frame_after(id.index);
            self.saved.purged = Some(Anchor { id, next_frame });
            self.saved
                .controls
                .retain(|control| control.anchor.id.index > id.index);
        }
    }

    /// Makes the log one that ends at `mark`, and holds no entry.
    pub fn replace_with(&mut self, mark: Mark) {
        let next_frame = mark.next_frame;
        self.saved.purged = mark.id.map(|id| Anchor { id, next_frame });
        self.saved.controls.clear();
        self.saved.mark = mark;
        self.next_frame = next_frame;
    }

    /// Checks the saved state against the frames that a start has found, and moves the mark as far as they prove.
    ///
    /// A leader proposes a frame only once the one before it is committed. So every frame but the last is committed.
    pub fn recover(&mut self) -> Result<(), &'static str> {
        let anchors = self.anchors().map(|anchor| anchor.next_frame);
        if anchors
            .chain([self.saved.mark.next_frame])
            .any(|next| next > self.next_frame)
        {
            return Err("frames are missing that it had acknowledged");
        }
        let committed = self.next_frame.checked_sub(2);
        let Some(id) = committed.and_then(|frame| self.id_of_frame(frame)) else {
            return Ok(());
        };
        let mark = &mut self.saved.mark;
        if mark.id < Some(id) {
            for control in &self.saved.controls {
                if let Some(membership) = &control.membership
                    && control.anchor.id <= id
                {
                    mark.membership =
                        StoredMembership::new(Some(control.anchor.id), membership.clone());
                }
            }
            mark.id = Some(id);
            mark.next_frame = self.next_frame - 1;
        }
        Ok(())
    }
}
