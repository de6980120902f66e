//! The log of a group member: the same segments as a single broker's, and a control file beside them.
//!
//! Invariant: a cut or an install is recorded in the control file before it changes a segment, and the record is
//! cleared only afterwards. Opening the log finishes whatever is recorded, so each step can be repeated.

mod control;
mod cut;
mod encoded;
mod frames;
mod retention;
mod staging;

use std::sync::Arc;

use control::{Control, Intent};
pub use encoded::EncodedFrame;
pub use frames::Frames;
pub use retention::Retention;
pub use staging::{Outline, Staging};

use crate::disk::Disk;
use crate::files::{OrFail, numbers_in, segment_name};
use crate::manifest::{self, Manifest, Owner};
use crate::recovery::{Purpose, recover};
use crate::{Error, Extent, Log, Position, SegmentManager, TornTail, Writer};

/// Recording a cut and clearing it takes four syncs, so fewer frames than this are written one by one.
const SMALLEST_BATCH: usize = 8;

/// What a log folder holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    /// No file of a log, or only the start of a new one.
    Nothing,
    /// The log of a single broker.
    SingleLog,
    /// A member's control file, and its log if it has been sent one.
    Member,
}

impl Contents {
    /// Looks at a folder, and changes nothing.
    pub fn of(disk: &dyn Disk) -> Result<Self, Error> {
        let names = disk.list().or_fail(disk, "list", "")?;
        let has = |name: &str| names.iter().any(|other| other == name);
        if has(manifest::NAME) {
            return Ok(match Manifest::read(disk)?.owner() {
                Owner::SingleBroker => Self::SingleLog,
                Owner::GroupMember => Self::Member,
            });
        }
        if has(control::NAME) {
            Ok(Self::Member)
        } else if has(manifest::DRAFT) || numbers_in(&names, segment_name).is_empty() {
            Ok(Self::Nothing)
        } else {
            Err(Error::Missing {
                file: disk.path_of(manifest::NAME),
            })
        }
    }
}

/// Where a log's durable frames end.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LogEnd {
    /// Where the next frame goes, unless it starts a new segment.
    pub position: Position,
    /// The index of the next frame.
    pub next_frame: u64,
}

/// The parts of a log that has just been opened. Those from an earlier opening must not be used to change it.
#[allow(missing_docs, reason = "each part's type says what it is")]
pub struct Opened {
    pub frames: Frames,
    pub manager: SegmentManager,
    pub torn_tail: Option<TornTail>,
}

/// Writes a member's frames and its control file, each write after the one before it is durable.
pub struct MemberLog {
    disk: Arc<dyn Disk>,
    control: Control,
    retention: Arc<Retention>,
    /// None until the member has been sent a snapshot.
    writer: Option<(Writer, usize)>,
}

impl MemberLog {
    /// The most bytes of state that the control file holds.
    pub const MAX_STATE: usize = control::MAX_STATE;

    /// Gives a folder with no log its control file.
    pub fn join(disk: &dyn Disk, state: Vec<u8>) -> Result<(), Error> {
        Control::create(disk, state)
    }

    /// Makes a single broker's log a member's. `state` gets the index of the next frame.
    ///
    /// The manifest changes last. Until then the log is a single broker's, and the control file means nothing.
    pub fn found(disk: Arc<dyn Disk>, state: impl FnOnce(u64) -> Vec<u8>) -> Result<(), Error> {
        let purpose = Purpose::Replicate(Arc::default());
        let log = recover(Arc::clone(&disk), Manifest::read(&*disk)?, purpose)?;
        // Damage that a single broker passes over would keep the others from ever getting a copy.
        let next_frame = log.writer.next().1;
        let frames = Frames::new(log.reader, log.tail.summary_only_segments().clone());
        let outline = frames.outline(log.tail.oldest_segment(), next_frame - 1)?;
        for segment in outline.segments() {
            frames.read_segment(&outline, segment)?;
        }
        Control::create(&*disk, state(next_frame))?;
        Manifest::read(&*disk)?.set_owner(&*disk, Owner::GroupMember)
    }

    /// Opens a folder whose contents are [`Contents::Member`].
    pub fn open(disk: Arc<dyn Disk>) -> Result<(Self, Option<Opened>), Error> {
        let mut log = Self {
            control: Control::open(&*disk)?,
            disk,
            retention: Arc::default(),
            writer: None,
        };
        let opened = log.reopen()?;
        Ok((log, opened))
    }

    fn reopen(&mut self) -> Result<Option<Opened>, Error> {
        self.writer = None;
        let disk = &*self.disk;
        finish_intent(disk, &mut self.control)?;
        if disk
            .open(manifest::NAME)
            .is_err_and(|cause| cause.kind() == std::io::ErrorKind::NotFound)
        {
            return Ok(None);
        }
        // The next leader may still add to the segment before an empty one.
        if let Some(end) = cut::end_before_empty_segment(disk)? {
            self.control.save(disk, None, Intent::Cut(end))?;
            finish_intent(disk, &mut self.control)?;
        }
        let purpose = Purpose::Replicate(Arc::clone(&self.retention));
        let log = recover(Arc::clone(&self.disk), Manifest::read(disk)?, purpose)?;
        let max_batch = log.tail.segment_size().max_frame() as usize;
        self.retention.release_before(log.tail.oldest_segment());
        self.writer = Some((log.writer, max_batch));
        Ok(Some(Opened {
            frames: Frames::new(log.reader, log.tail.summary_only_segments().clone()),
            manager: log.manager,
            torn_tail: log.torn_tail,
        }))
    }

    /// The caller's own state, as it was last saved.
    pub fn state(&self) -> &[u8] {
        self.control.state()
    }

    /// The log's retention state. The same value is kept when the log is opened again.
    pub fn retention(&self) -> &Arc<Retention> {
        &self.retention
    }

    /// Where the frames end.
    pub fn end(&self) -> LogEnd {
        let next = self.writer.as_ref().map(|(writer, _)| writer.next());
        let (position, next_frame) = next.unwrap_or_default();
        LogEnd {
            position,
            next_frame,
        }
    }

    /// Returns once `state` is durable.
    pub fn save(&mut self, state: Vec<u8>) -> Result<(), Error> {
        self.control.save(&*self.disk, Some(state), Intent::None)
    }

    /// Returns once the frames are durable. Many frames share a sync, so that a member which is behind catches up.
    pub fn append(&mut self, mut frames: &[EncodedFrame]) -> Result<(), Error> {
        let disk = &*self.disk;
        let (writer, max_batch) = self.writer.as_mut().ok_or(Error::Closed)?;
        while !frames.is_empty() {
            let end = writer.next().0;
            let mut length = 0;
            let fits = |frame: &&EncodedFrame| {
                length += frame.padded_length();
                length <= *max_batch && frame.start().segment() == end.segment()
            };
            let mut count = frames.iter().take_while(fits).count();
            if count >= SMALLEST_BATCH {
                self.control.save(disk, None, Intent::Cut(end))?;
                writer.write_encoded(&frames[..count])?;
                self.control.save(disk, None, Intent::None)?;
            } else {
                count = 1;
                writer.write_encoded(&frames[..1])?;
            }
            frames = &frames[count..];
        }
        Ok(())
    }

    /// Writes a closing frame, as [`Writer::close`] does.
    pub fn close(&mut self) -> Result<(), Error> {
        let writer = self.writer.as_mut();
        writer.map_or(Ok(()), |(writer, _)| writer.close())
    }

    /// Removes the frames after `last`, and saves `state`, as one atomic change.
    pub fn cut(&mut self, state: Vec<u8>, last: &EncodedFrame) -> Result<Option<Opened>, Error> {
        let intent = Intent::Cut(last.next_start());
        self.control.save(&*self.disk, Some(state), intent)?;
        self.reopen()
    }

    /// Replaces the log with the staged files, and saves `state`, as one atomic change.
    pub fn install(&mut self, state: Vec<u8>, outline: Outline) -> Result<Option<Opened>, Error> {
        let disk = &*self.disk;
        disk.sync_directory().or_fail(disk, "sync", "")?;
        self.control
            .save(disk, Some(state), Intent::Install(outline))?;
        self.retention.reset();
        self.reopen()
    }
}

fn finish_intent(disk: &dyn Disk, control: &mut Control) -> Result<(), Error> {
    match control.intent() {
        Intent::None => return Ok(()),
        Intent::Cut(end) => cut::finish(disk, end)?,
        Intent::Install(outline) => staging::finish_install(disk, outline)?,
    }
    control.save(disk, None, Intent::None)
}

/// Makes a member's log a single broker's, with every frame that it has. `finish` gets the open log, and what it
/// writes is durable before the folder can be started.
///
/// The control file goes first, so a crash in between leaves a folder that only a repeat of this accepts.
pub fn leave_group<S, E: From<Error>>(
    disk: Arc<dyn Disk>,
    mut state: S,
    replay: impl Fn(&mut S, Extent, &[u8]) -> Result<(), String>,
    finish: impl FnOnce(S, Log) -> Result<(), E>,
) -> Result<(), E> {
    match Control::open(&*disk) {
        Ok(mut control) => finish_intent(&*disk, &mut control)?,
        Err(error) if error.is_damage() => {}
        Err(error) => return Err(error.into()),
    }
    // The log is opened first, so that a folder which cannot be used stays a member's.
    let purpose = Purpose::Replay(&mut |segment| {
        segment.replay(|extent, fields| replay(&mut state, extent, fields))
    });
    let log = recover(Arc::clone(&disk), Manifest::read(&*disk)?, purpose)?;
    Control::remove(&*disk)?;
    staging::remove_staged(&*disk, |_| true)?;
    finish(state, log)?;
    Ok(Manifest::read(&*disk)?.set_owner(&*disk, Owner::SingleBroker)?)
}
