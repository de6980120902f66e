//! The latest frames, kept in memory for replay and for the other members.
//!
//! Invariant: a frame stays here at least until it is durable, because it can be read from nowhere else.

use std::collections::VecDeque;
use std::ops::Range;

use keelmq_storage::EncodedFrame;

/// Durable frames are kept while all together take no more than this on disk.
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Recent {
    frames: VecDeque<EncodedFrame>,
    bytes: usize,
}

impl Recent {
    pub fn push(&mut self, frame: EncodedFrame, durable_before: u64) {
        self.bytes += frame.padded_length();
        self.frames.push_back(frame);
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self
                .frames
                .pop_front_if(|oldest| oldest.index() < durable_before)
        {
            self.bytes -= oldest.padded_length();
        }
    }

    pub fn truncate(&mut self, next_frame: u64) {
        while let Some(last) = self.frames.pop_back_if(|last| last.index() >= next_frame) {
            self.bytes -= last.padded_length();
        }
    }

    pub fn first_index(&self) -> Option<u64> {
        self.frames.front().map(EncodedFrame::index)
    }

    /// The first of these frames, and more until they take `budget` bytes. None if the first is not here.
    pub fn get(&self, indexes: Range<u64>, budget: usize) -> Option<Vec<EncodedFrame>> {
        let skipped = indexes.start.checked_sub(self.first_index()?)? as usize;
        let mut length = 0;
        let wanted = |frame: &&EncodedFrame| {
            let has_room = length < budget;
            length += frame.padded_length();
            has_room && frame.index() < indexes.end
        };
        let from = self.frames.range(skipped.min(self.frames.len())..);
        Some(from.take_while(wanted).cloned().collect())
    }
}
