//! The frames written last, kept as the read cache.
//!
//! The writer must copy records into aligned memory anyway, so the cache costs no further copy. It
//! grows only while somebody reads: a backlog that is only filling keeps one small arena.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;

use crate::format::{BLOCK, align, aligned};
use crate::{Extent, Position, SegmentSize};

/// Each arena is as long as the largest frame, so the cache holds up to 32 MiB.
const MAX_ARENAS: usize = 8;

#[derive(Default)]
pub(crate) struct Cache {
    frames: Mutex<VecDeque<(Position, Bytes)>>,
    was_read: AtomicBool,
}

impl Cache {
    /// All the bytes of a record.
    pub fn get(&self, extent: Extent) -> Option<Bytes> {
        self.was_read.store(true, Ordering::Relaxed);
        let frames = self.frames.lock();
        let after = frames.partition_point(|(start, _)| *start <= extent.start());
        let (start, blocks) = frames.get(after.checked_sub(1)?)?;
        let from = usize::try_from(extent.start().to_bits() - start.to_bits()).ok()?;
        let to = from + extent.length() as usize;
        (to <= blocks.len()).then(|| blocks.slice(from..to))
    }
}

struct Arena {
    /// The part that no frame has taken.
    free: BytesMut,
    frames: usize,
}

/// The writer's memory, oldest first. The cache's frames are slices of it.
pub(crate) struct Arenas {
    size: usize,
    arenas: VecDeque<Arena>,
    /// The arenas that were filled since the cache was last read.
    unread: usize,
}

impl Arenas {
    pub fn new(segment_size: SegmentSize) -> Self {
        Self {
            size: segment_size.max_frame() as usize,
            arenas: VecDeque::new(),
            unread: MAX_ARENAS,
        }
    }

    /// An empty, aligned buffer that takes `length` bytes without moving.
    pub fn with_room_for(&mut self, length: usize, cache: &Cache) -> &mut BytesMut {
        if self
            .arenas
            .back()
            .is_none_or(|arena| arena.free.capacity() < length)
        {
            self.unread = if cache.was_read.swap(false, Ordering::Relaxed) {
                0
            } else {
                self.unread.saturating_add(1)
            };
            // A reader that pauses for a frame or two must not be sent to the disk, where it would slow the writer.
            let (keep, size) = if self.unread < MAX_ARENAS {
                (MAX_ARENAS, self.size)
            } else {
                (
                    1,
                    (length.max(self.size / 8).next_power_of_two()).min(self.size),
                )
            };
            let mut evicted = None;
            while self.arenas.len() >= keep {
                let oldest = self.arenas.pop_front().expect("there is at least one");
                cache.frames.lock().drain(..oldest.frames);
                evicted = Some(oldest.free);
            }
            // A delivery on its way to a slow client may still hold a slice of the old arena.
            let free = evicted
                .and_then(|free| reclaimed(free, size))
                .unwrap_or_else(|| aligned(size));
            self.arenas.push_back(Arena { free, frames: 0 });
        }
        &mut self.arenas.back_mut().expect("one was just added").free
    }

    /// Adds a frame that was split from the newest arena.
    pub fn publish(&mut self, start: Position, blocks: Bytes, cache: &Cache) {
        self.arenas
            .back_mut()
            .expect("the frame came from an arena")
            .frames += 1;
        cache.frames.lock().push_back((start, blocks));
    }
}

fn reclaimed(mut free: BytesMut, size: usize) -> Option<BytesMut> {
    free.try_reclaim(size + BLOCK as usize).then(|| {
        align(&mut free);
        free
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_frames_for_a_reader_that_pauses_and_none_for_one_that_has_left() {
        let size = SegmentSize::MIN.max_frame() as usize;
        let (cache, mut arenas) = (Cache::default(), Arenas::new(SegmentSize::MIN));
        let mut write_frames = |count| {
            for _ in 0..count {
                let buffer = arenas.with_room_for(size, &cache);
                buffer.resize(size, 0);
                let blocks = buffer.split().freeze();
                arenas.publish(Position::default(), blocks, &cache);
            }
            cache.frames.lock().len()
        };
        assert_eq!(write_frames(3), 1);
        cache.was_read.store(true, Ordering::Relaxed);
        assert_eq!(write_frames(3), 4);
        assert_eq!(write_frames(MAX_ARENAS), 1);
    }
}
