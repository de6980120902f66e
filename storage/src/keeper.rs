//! The log's background work: spares, summaries, and freeing the oldest segment.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::files::{Files, OrFail, hollow_name, segment_name, summary_name};
use crate::pool::{MAX_SPARES, RESERVE};
use crate::scan::summarise;
use crate::{Error, Segment, Summary};

/// With frames this long, zeroing a spare costs more of the disk than it saves the writer.
const LONG_FRAME: u32 = 64 << 10;

/// Does the file work that the writer should not wait for.
pub struct Keeper {
    files: Arc<Files>,
}

impl Keeper {
    pub(crate) fn new(files: Arc<Files>) -> Self {
        Self { files }
    }

    /// Allocates spares up to the reserve. False means that the disk has no room for them.
    pub fn fill_reserve(&mut self) -> Result<bool, Error> {
        let Files { disk, layout, pool, .. } = &*self.files;
        loop {
            let mut pool = pool.lock();
            if pool.len() >= RESERVE {
                return Ok(true);
            }
            match pool.add_new(&**disk, layout) {
                Err(error) if error.is_disk_full() => return Ok(false),
                added => added?,
            }
        }
    }

    /// Takes one small step: writes a summary, or zeroes part of a spare. False means that none is left.
    pub fn tend(&mut self) -> Result<bool, Error> {
        let Files { disk, layout, pool, unsummarised, typical_frame, .. } = &*self.files;
        let next = unsummarised.lock().pop_front();
        if let Some((segment, in_memory)) = next {
            let summary = in_memory.map_or_else(|| summarise(&**disk, layout, segment), Ok)?;
            return match summary.store(&**disk, layout) {
                // A restart then reads the segment itself.
                Err(error) if error.is_disk_full() => Ok(true),
                stored => stored.map(|_| true),
            };
        }
        Ok(typical_frame.load(Ordering::Relaxed) < LONG_FRAME && pool.lock().zero_more(&**disk, layout)?)
    }

    /// The records of a sealed segment.
    pub fn summary(&mut self, segment: u32) -> Result<Summary, Error> {
        let Files { disk, layout, unsummarised, .. } = &*self.files;
        let in_memory = unsummarised
            .lock()
            .iter()
            .find(|(number, _)| *number == segment)
            .and_then(|(_, summary)| summary.clone());
        in_memory
            .or_else(|| Summary::load(&**disk, layout, segment, &summary_name(segment)))
            .map_or_else(|| summarise(&**disk, layout, segment), Ok)
    }

    /// Makes a sealed segment's summary durable, so that it can stand for the segment. Nothing may live
    /// there, and the records that emptied it must be synced. False means that the disk has no room.
    ///
    /// Then give [`crate::Tail::hollow_out`]'s result to [`Self::release`].
    pub fn prepare_hollow(&mut self, segment: u32) -> Result<bool, Error> {
        // A summary that was mapped from its file must not see that file rewritten.
        let summary = self.summary(segment)?.into_owned();
        let Files { disk, layout, pool, unsummarised, .. } = &*self.files;
        unsummarised.lock().retain(|(other, _)| *other != segment);
        let (name, hollow) = (summary_name(segment), hollow_name(segment));
        let file = loop {
            match summary.store(&**disk, layout) {
                Err(error) if error.is_disk_full() && pool.lock().give_up_one(&**disk)? => {}
                Err(error) if error.is_disk_full() => return Ok(false),
                stored => break stored?,
            }
        };
        file.sync().or_fail(&**disk, "sync", &name)?;
        disk.rename(&name, &hollow).and_then(|()| disk.sync_directory()).or_fail(&**disk, "make", &hollow)?;
        Ok(true)
    }

    /// Takes the oldest segments out of the log, and releases their files.
    pub fn free(&mut self, oldest: Vec<Arc<Segment>>) -> Result<(), Error> {
        let files = Arc::clone(&self.files);
        let Files { disk, manifest, unsummarised, .. } = &*files;
        manifest.lock().update(&**disk, |span| {
            for segment in &oldest {
                assert!(
                    segment.number() == span.first && span.first < span.last,
                    "sealed segments go oldest first"
                );
                span.first += 1;
            }
        })?;
        let remove_if_there = |name: String| match disk.remove(&name) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(false),
            removed => removed.map(|()| true).or_fail(&**disk, "remove", &name),
        };
        for segment in oldest {
            let number = segment.number();
            unsummarised.lock().retain(|(other, _)| *other != number);
            remove_if_there(summary_name(number))?;
            if !remove_if_there(hollow_name(number))? {
                self.release(segment)?;
            }
        }
        Ok(())
    }

    /// Recycles or deletes the file of a segment that the log no longer needs.
    pub fn release(&mut self, segment: Arc<Segment>) -> Result<(), Error> {
        let Files { disk, layout, pool, .. } = &*self.files;
        let number = segment.number();
        let removed = match Arc::try_unwrap(segment) {
            // Its reader keeps the open file, whose blocks the file system frees after it.
            Err(pinned) => pinned.file(&**disk).map(|_| disk.remove(&segment_name(number)))?,
            Ok(_) if pool.lock().len() < MAX_SPARES => {
                return pool.lock().add_used(&**disk, layout, number, true);
            }
            Ok(_) => disk.discard(&segment_name(number)),
        };
        removed.or_fail_segment(&**disk, "remove", number)
    }
}
