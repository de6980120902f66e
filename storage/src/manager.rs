//! The log's files besides the open segment: spares, summaries, freed segments and the ballast.
//!
//! Invariant: [`Inventory`] counts a spare only while its blocks are allocated, so a caller that appends no
//! further than the last spare never meets a full disk in a write.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::ballast::{self, Ballast};
use crate::disk::Space;
use crate::files::{
    OrFail, TORN, UNREADABLE, has_room, remove_if_there, segment_name, summary_name,
    summary_only_name,
};
use crate::shared::Files;
use crate::{Error, Retention, Segment, SegmentSize, Summary};

/// Above this typical frame length, zeroing a spare costs more disk bandwidth than it saves the
/// writer.
const LONG_FRAME: u32 = 64 << 10;
/// The most freed segments that keep their files for slow readers.
const MAX_PINNED: usize = 8;
/// The most spares that one review checks for shared blocks.
const SPARES_PER_REVIEW: usize = 16;

/// What the log has on disk besides its segments.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Inventory {
    /// The highest segment number that has a file.
    pub last_spare: u32,
    /// The bytes of the summaries, and of freed segments that slow readers still use.
    pub extra_bytes: u64,
    /// The bytes of the ballast, and of the files that are kept for an operator.
    pub idle_bytes: u64,
    /// The paths of the frames that a start has cut, until an operator deletes them.
    pub torn_files: Vec<String>,
    /// None if the file system does not say.
    pub space: Option<Space>,
}

/// How soon the log needs the space that its manager frees.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// There is plenty, and nobody waits for more. The work may pause for others' syncs.
    Low,
    /// The work goes on without a pause.
    High,
    /// Space is so short that slow readers lose their files too.
    Short,
}

/// Does the file work that the writer should not wait for.
pub struct SegmentManager {
    files: Arc<Files>,
    /// Segments that have left the log and still have their files, oldest first.
    freed: VecDeque<Arc<Segment>>,
    /// In a group: the segments that the leader has given up, and that the log keeps for other members.
    released: BTreeMap<u32, Arc<Segment>>,
    unreadable: BTreeSet<u32>,
    summary_lengths: BTreeMap<u32, u64>,
    /// The lengths of the torn and the unreadable files, by name.
    kept_files: BTreeMap<String, u64>,
    ballast: Ballast,
    next_spare_to_search: usize,
}

impl SegmentManager {
    pub(crate) fn new(
        files: Arc<Files>,
        summary_lengths: BTreeMap<u32, u64>,
        names: impl Iterator<Item = String>,
    ) -> Self {
        let kept = names.filter(|name| name.ends_with(TORN) || name.ends_with(UNREADABLE));
        let kept_files = kept
            .filter_map(|name| Some((name.clone(), files.disk.open(&name).ok()?.length().ok()?)));
        Self {
            kept_files: kept_files.collect(),
            files,
            freed: VecDeque::new(),
            released: BTreeMap::new(),
            unreadable: BTreeSet::new(),
            summary_lengths,
            ballast: Ballast::Missing,
            next_spare_to_search: 0,
        }
    }

    /// The size of the log's segments.
    pub fn segment_size(&self) -> SegmentSize {
        self.files.layout.segment_size
    }

    /// Counts the files.
    pub fn inventory(&self) -> Inventory {
        let Files {
            disk,
            layout,
            pool,
            retention,
            ..
        } = &*self.files;
        let pinned = self.freed.len() as u64 * u64::from(layout.segment_size.bytes());
        let ballast = if self.ballast == Ballast::Held {
            ballast::length(layout.segment_size)
        } else {
            0
        };
        let torn = self.kept_files.keys().filter(|name| name.ends_with(TORN));
        let in_use = retention.as_deref().map_or(0, Retention::released_before);
        let summaries = self.summary_lengths.range(in_use..);
        Inventory {
            last_spare: pool.lock().last_number(),
            extra_bytes: pinned + summaries.map(|(_, length)| length).sum::<u64>(),
            idle_bytes: ballast + self.kept_files.values().sum::<u64>(),
            torn_files: torn.map(|name| disk.path_of(name)).collect(),
            space: disk.space().ok().filter(|space| space.total > 0),
        }
    }

    /// Allocates one more spare. False means that the disk has no room for it.
    ///
    /// The ballast is restored before a spare is added. Otherwise the spare could take the space
    /// that the ballast gave up for writes.
    pub fn add_spare(&mut self) -> Result<bool, Error> {
        self.renew_ballast()?;
        let is_added = self.ballast != Ballast::Missing && self.allocate_spare()?;
        if !is_added && let Some(retention) = &self.files.retention {
            retention.note_shortage();
        }
        Ok(is_added)
    }

    /// Turns the ballast into a spare, for a log that has no other way to go on. Returns whether it could.
    pub fn add_spare_from_ballast(&mut self) -> Result<bool, Error> {
        if ballast::delete(&*self.files.disk) {
            self.ballast = Ballast::Missing;
        }
        self.allocate_spare()
    }

    fn allocate_spare(&mut self) -> Result<bool, Error> {
        match self
            .files
            .pool
            .lock()
            .add_new(&*self.files.disk, &self.files.layout)
        {
            Err(error) if error.is_disk_full() => Ok(false),
            added => added.map(|()| true),
        }
    }

    fn renew_ballast(&mut self) -> Result<(), Error> {
        if self.ballast != Ballast::Unsupported {
            self.ballast = ballast::renew(&*self.files.disk, self.files.layout.segment_size)?;
        }
        Ok(())
    }

    /// Deletes the last spare if its number is above `keep_through`, and returns whether it did. The tail must
    /// stay at or below that number meanwhile.
    pub fn remove_spare_beyond(
        &mut self,
        keep_through: u32,
        urgency: Urgency,
    ) -> Result<bool, Error> {
        let disk = &*self.files.disk;
        let Some(number) = self.files.pool.lock().pop_beyond(keep_through) else {
            return Ok(false);
        };
        disk.discard(&segment_name(number), urgency)
            .or_fail_segment(disk, "remove", number)?;
        Ok(true)
    }

    /// Notices what others have done to the files. It forgets kept files that an operator has deleted, and
    /// gives up the ballast and the spares whose blocks a copy or a snapshot shares, to be allocated afresh.
    ///
    /// Returns the open segment if its blocks are shared too. The caller should then [`crate::Tail::seal`] it.
    pub fn review_files(&mut self) -> Result<Option<u32>, Error> {
        self.renew_ballast()?;
        self.measure_capacity();
        let Files {
            disk,
            layout,
            pool,
            manifest,
            ..
        } = &*self.files;
        self.kept_files.retain(|name, _| disk.open(name).is_ok());
        if self.ballast == Ballast::Unsupported {
            return Ok(None);
        }
        let mut searched = 0;
        loop {
            let mut pool = pool.lock();
            if searched >= pool.len().min(SPARES_PER_REVIEW) {
                break;
            }
            let index = self.next_spare_to_search % pool.len();
            if !pool.drop_if_shared(&**disk, layout, index)? {
                self.next_spare_to_search = index + 1;
                searched += 1;
            }
        }
        if has_room(&**disk, 0, layout.segment_size) {
            manifest.lock().unshare(&**disk)?;
        }
        let open = manifest.lock().span().last;
        let file = disk
            .open(&segment_name(open))
            .or_fail_segment(&**disk, "open", open)?;
        Ok((!file.owns_its_blocks()).then_some(open))
    }

    fn measure_capacity(&self) {
        let files = &*self.files;
        if let Some(retention) = &files.retention
            && let Ok(space) = files.disk.space()
        {
            let first = files.manifest.lock().span().first;
            let segments = files.pool.lock().last_number().saturating_sub(first) + 1;
            let held = u64::from(segments) * u64::from(self.segment_size().bytes());
            retention.note_capacity(space.free.saturating_add(held));
        }
    }

    /// Takes one small step: writes a summary, or zeroes part of a spare. False means that none is left.
    pub fn prepare_next(&mut self) -> Result<bool, Error> {
        if self.store_next_summary()? {
            return Ok(true);
        }
        let Files {
            disk,
            layout,
            pool,
            typical_frame,
            ..
        } = &*self.files;
        Ok(typical_frame.load(Ordering::Relaxed) < LONG_FRAME
            && pool.lock().zero_more(&**disk, layout)?)
    }

    /// As [`Self::prepare_next`], but it passes over the failures that cost only time. A summary is a cache, and
    /// zeroes only make writes faster.
    pub fn prepare_next_if_possible(&mut self) -> Result<bool, Error> {
        match self.prepare_next() {
            Err(
                error @ (Error::Damaged { .. }
                | Error::Io {
                    action: "allocate" | "open" | "read",
                    ..
                }),
            ) => {
                tracing::warn!("{error}");
                Ok(false)
            }
            Err(error) if error.is_disk_full() => Ok(false),
            prepared => prepared,
        }
    }

    /// A summary waits while the disk has no room for it. A start then reads the segment itself.
    fn store_next_summary(&mut self) -> Result<bool, Error> {
        let Files {
            disk,
            layout,
            unsummarised,
            ..
        } = &*self.files;
        let Some((segment, in_memory)) = unsummarised.lock().front().cloned() else {
            return Ok(false);
        };
        let longest = in_memory
            .as_ref()
            .map_or(layout.segment_size.bytes().into(), Summary::file_length);
        if self.ballast == Ballast::Missing || !has_room(&**disk, longest, layout.segment_size) {
            return Ok(false);
        }
        unsummarised.lock().pop_front();
        let summary = in_memory.map_or_else(|| self.files.summarise(segment), Ok)?;
        summary.store(&**disk, layout)?;
        self.summary_lengths.insert(segment, summary.file_length());
        Ok(true)
    }

    /// The records of a sealed segment.
    pub fn summary(&mut self, segment: u32) -> Result<Summary, Error> {
        let Files {
            disk,
            layout,
            unsummarised,
            ..
        } = &*self.files;
        let in_memory = unsummarised
            .lock()
            .iter()
            .find(|(number, _)| *number == segment)
            .and_then(|(_, summary)| summary.clone());
        in_memory
            .or_else(|| Summary::read(&**disk, layout, segment, &summary_name(segment)))
            .map_or_else(|| self.files.summarise(segment), Ok)
            .inspect_err(|error| {
                if let Some(retention) = &self.files.retention {
                    retention.note_failed_read(segment, error);
                }
            })
    }

    /// Keeps a segment's file for an operator once it is freed, because the disk could not read all of it.
    pub fn mark_unreadable(&mut self, segment: u32) {
        self.unreadable.insert(segment);
    }

    /// Takes the oldest segments out of the log. [`Self::recycle_next`] then deals with their files.
    ///
    /// In a group they are only released, and stay in the log until [`Retention::allow_freeing`].
    pub fn free(&mut self, oldest: Vec<Arc<Segment>>) -> Result<(), Error> {
        let Some(retention) = &self.files.retention else {
            return self.free_now(oldest);
        };
        for segment in oldest {
            retention.release_before(segment.number() + 1);
            self.released.insert(segment.number(), segment);
        }
        Ok(())
    }

    /// Whether other members hold this log too.
    pub fn is_replicated(&self) -> bool {
        self.files.retention.is_some()
    }

    fn free_released(&mut self) -> Result<(), Error> {
        let Some(retention) = &self.files.retention else {
            return Ok(());
        };
        let first = self.files.manifest.lock().span().first;
        let unwanted: Vec<_> = (first..retention.free_before())
            .map(|number| {
                let pinned = self.released.remove(&number);
                pinned.unwrap_or_else(|| Segment::new(number))
            })
            .collect();
        if unwanted.is_empty() {
            return Ok(());
        }
        self.free_now(unwanted)
    }

    fn free_now(&mut self, oldest: Vec<Arc<Segment>>) -> Result<(), Error> {
        let Files {
            disk,
            manifest,
            unsummarised,
            ..
        } = &*self.files;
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
            self.summary_lengths.remove(&number);
            remove_if_there(&**disk, &summary_name(number))?;
            if !remove_if_there(&**disk, &summary_only_name(number))? {
                self.freed.push_back(segment);
            }
        }
        Ok(())
    }

    /// Makes one freed segment a spare, or deletes it if there are spares up to `keep_through`. Returns false if
    /// there is none. A segment that a reader has pinned waits, unless space is short or too many wait.
    pub fn recycle_next(&mut self, keep_through: u32, urgency: Urgency) -> Result<bool, Error> {
        self.free_released()?;
        let Files {
            disk,
            layout,
            pool,
            open_segments,
            ..
        } = &*self.files;
        let unpinned = self
            .freed
            .iter()
            .position(|segment| Arc::strong_count(segment) == 1);
        let index =
            unpinned.or((urgency == Urgency::Short || self.freed.len() > MAX_PINNED).then_some(0));
        let Some(segment) = index.and_then(|index| self.freed.remove(index)) else {
            return Ok(false);
        };
        open_segments.lock().mark_recycled(&segment);

        let number = segment.number();
        let size = layout.segment_size.bytes();
        let name = segment_name(number);
        if self.unreadable.remove(&number) {
            let kept = format!("{number:010}{UNREADABLE}");
            disk.rename(&name, &kept)
                .or_fail_segment(&**disk, "rename", number)?;
            self.kept_files.insert(kept, size.into());
            return Ok(true);
        }
        let file = match disk.open(&name) {
            // Somebody deleted the file. That is harmless, since the segment was already freed.
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(true),
            opened => opened.or_fail_segment(&**disk, "open", number)?,
        };
        let is_reusable = file.length().is_ok_and(|length| length == u64::from(size))
            && (self.ballast == Ballast::Unsupported || file.owns_its_blocks());
        if is_reusable && pool.lock().last_number() < keep_through {
            pool.lock().add_used(&**disk, layout, number, size)?;
        } else {
            disk.discard(&name, urgency)
                .or_fail_segment(&**disk, "remove", number)?;
        }
        Ok(true)
    }
}
