//! The log's background work: spares, summaries, and freeing the oldest segment.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::files::{Files, OrFail, segment_name, summary_name};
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
                stored => stored.map(|()| true),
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
            .or_else(|| Summary::load(&**disk, layout, segment))
            .map_or_else(|| summarise(&**disk, layout, segment), Ok)
    }

    /// Takes the oldest segments out of the log, and recycles or deletes their files.
    pub fn free(&mut self, oldest: Vec<Arc<Segment>>) -> Result<(), Error> {
        let Files { disk, layout, manifest, pool, unsummarised, .. } = &*self.files;
        manifest.lock().update(&**disk, |span| {
            for segment in &oldest {
                assert!(
                    segment.number() == span.first && span.first < span.last,
                    "sealed segments go oldest first"
                );
                span.first += 1;
            }
        })?;
        for segment in oldest {
            let number = segment.number();
            unsummarised.lock().retain(|(other, _)| *other != number);
            match disk.remove(&summary_name(number)) {
                Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {}
                removed => removed.or_fail(&**disk, "remove", &summary_name(number))?,
            }
            match Arc::try_unwrap(segment) {
                // Its reader keeps the open file, whose blocks the file system frees after it.
                Err(pinned) => _ = pinned.file(&**disk)?,
                Ok(_) => {
                    let mut pool = pool.lock();
                    if pool.len() < MAX_SPARES {
                        pool.add_used(&**disk, layout, number, true)?;
                        continue;
                    }
                }
            }
            disk.remove(&segment_name(number)).or_fail_segment(&**disk, "remove", number)?;
        }
        Ok(())
    }
}
