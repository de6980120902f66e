//! Receives a copy of another member's log, segment by segment, and puts it in place of this one.
//!
//! Invariant: a file has its staged name only once it is verified and durable. A sealed segment never changes, so a
//! transfer that is begun again skips those. The last segment may have grown, and has a name of its own.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::{Buf, BufMut};

use crate::disk::Disk;
use crate::files::{
    OrFail, allocate, damaged, numbers_in, remove_if_there, segment_name, summary_name,
    summary_only_name,
};
use crate::format::{Layout, RawRecord};
use crate::manifest::{Manifest, Owner, Span};
use crate::scan::{Ending, Scan, scan};
use crate::{Error, Position, SegmentSize, Summary};

/// These follow the name that a file will have.
const STAGED: &str = ".new";
const STAGED_LAST: &str = ".last";
/// The file that is being written.
const PARTIAL: &str = "segment.part";

/// The extent of a copy of a log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Outline {
    pub(super) layout: Layout,
    pub(super) first: u32,
    /// Where the frame after the last one would go.
    pub(super) end: Position,
    /// The index of the first frame of the last segment.
    pub(super) last_index: u64,
}

impl Outline {
    pub(super) const LENGTH: usize = 44;

    /// The numbers of its segments.
    pub fn segments(&self) -> RangeInclusive<u32> {
        self.first..=self.end.segment()
    }

    /// The size of each.
    pub fn segment_size(&self) -> SegmentSize {
        self.layout.segment_size
    }

    /// Its form on disk and between members. It holds the log's secret.
    pub fn to_bytes(self) -> Vec<u8> {
        let mut bytes = self.layout.identity.to_vec();
        bytes.put_u32_le(self.layout.secret);
        bytes.put_u32_le(self.layout.segment_size.bytes());
        bytes.put_u32_le(self.first);
        bytes.put_u64_le(self.end.to_bits());
        bytes.put_u64_le(self.last_index);
        bytes
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        if bytes.len() != Self::LENGTH {
            return None;
        }
        let outline = Self {
            layout: Layout {
                identity: bytes.get_u128_le().to_le_bytes(),
                secret: bytes.get_u32_le(),
                segment_size: SegmentSize::new(bytes.get_u32_le().into())?,
            },
            first: bytes.get_u32_le(),
            end: Position::from_bits(bytes.get_u64_le()),
            last_index: bytes.get_u64_le(),
        };
        (!outline.segments().is_empty()).then_some(outline)
    }

    /// The staged name of a segment's file or summary.
    fn staged(&self, segment: u32, name: &str) -> String {
        let is_last = segment == self.end.segment();
        format!("{name}{}", if is_last { STAGED_LAST } else { STAGED })
    }
}

/// One transfer. Only one may run at a time.
#[derive(Clone)]
pub struct Staging {
    disk: Arc<dyn Disk>,
    outline: Outline,
}

impl Staging {
    /// Deletes the files of a transfer that the member no longer needs.
    pub fn discard(disk: &dyn Disk) -> Result<(), Error> {
        remove_staged(disk, |_| true)
    }

    /// Deletes the staged files that this copy does not need, and lists the segments that it still lacks.
    pub fn begin(disk: Arc<dyn Disk>, outline: Outline) -> Result<(Self, Vec<u32>), Error> {
        let sealed = outline.first..outline.end.segment();
        remove_staged(&*disk, |name| {
            let number = name.get(..10).and_then(|digits| digits.parse().ok());
            !name.ends_with(STAGED) || number.is_none_or(|number| !sealed.contains(&number))
        })?;
        let is_staged = |segment: u32| {
            [segment_name(segment), summary_only_name(segment)]
                .iter()
                .any(|name| disk.open(&outline.staged(segment, name)).is_ok())
        };
        let lacking = outline
            .segments()
            .filter(|segment| !is_staged(*segment))
            .collect();
        Ok((Self { disk, outline }, lacking))
    }

    /// Verifies what [`crate::Frames::read_segment`] gave another member, and makes it durable.
    pub fn add(&self, segment: u32, mut bytes: Vec<u8>) -> Result<(), Error> {
        let disk = &*self.disk;
        let layout = &self.outline.layout;
        let used = bytes.len();
        let name = if bytes.starts_with(&layout.segment_header(segment)) {
            bytes.resize(layout.segment_size.bytes() as usize, 0);
            let records = verify(disk, &self.outline, segment, &bytes)?.records;
            if segment < self.outline.end.segment() {
                let name = self.outline.staged(segment, &summary_name(segment));
                records.finish(segment).store_as(disk, layout, &name)?;
            }
            segment_name(segment)
        } else if Summary::from_file(bytes.clone().into(), layout, segment).is_some() {
            summary_only_name(segment)
        } else {
            let what = "the copy's header is wrong";
            return Err(damaged(disk, Position::new(segment, 0), what));
        };
        let file = allocate(disk, PARTIAL, bytes.len() as u64, layout.segment_size)?;
        file.write_at(&bytes[..used.min(bytes.len())], 0)
            .and_then(|()| file.sync())
            .or_fail(disk, "write", PARTIAL)?;
        disk.rename(PARTIAL, &self.outline.staged(segment, &name))
            .and_then(|()| disk.sync_directory())
            .or_fail(disk, "rename", PARTIAL)
    }
}

/// Checks every frame and body of a whole segment, and that it ends where the outline says.
pub(super) fn verify(
    disk: &dyn Disk,
    outline: &Outline,
    segment: u32,
    bytes: &[u8],
) -> Result<Scan, Error> {
    let is_last = segment == outline.end.segment();
    let first_index = is_last.then_some(outline.last_index);
    let scan = scan(disk, &outline.layout, segment, bytes, first_index)?;
    let is_whole = if is_last {
        scan.end == outline.end
    } else {
        scan.ending == Ending::Closed
    };
    if !is_whole {
        return Err(damaged(disk, scan.end, "the frames end too early"));
    }
    let salt = outline.layout.salt(segment);
    for (extent, _) in scan.records.records(segment) {
        let start = extent.start();
        let record = RawRecord::decode(salt, start, &bytes[start.offset() as usize..]);
        if !record.is_some_and(|record| record.body_is_intact()) {
            return Err(damaged(disk, start, "a record fails its checksum"));
        }
    }
    Ok(scan)
}

/// Puts the staged files in place of the log. It can be cut short at any step, and repeated.
pub(super) fn finish_install(disk: &dyn Disk, outline: Outline) -> Result<(), Error> {
    let sync = || disk.sync_directory().or_fail(disk, "sync", "");
    let names = disk.list().or_fail(disk, "list", "")?;
    // An old summary must be gone for good before its segment is replaced.
    for segment in outline.segments() {
        if disk
            .open(&outline.staged(segment, &segment_name(segment)))
            .is_ok()
        {
            remove_if_there(disk, &summary_name(segment))?;
        }
    }
    let kinds: [fn(u32) -> String; 3] = [summary_name, summary_only_name, segment_name];
    for name_of in kinds {
        for segment in numbers_in(&names, name_of) {
            if !outline.segments().contains(&segment) {
                remove_if_there(disk, &name_of(segment))?;
            }
        }
    }
    sync()?;
    for segment in outline.segments() {
        for name in kinds.map(|name_of| name_of(segment)) {
            let staged = outline.staged(segment, &name);
            if disk.open(&staged).is_ok() {
                disk.rename(&staged, &name)
                    .or_fail(disk, "rename", &staged)?;
            }
        }
    }
    let span = Span {
        first: outline.first,
        last: outline.end.segment(),
        last_index: outline.last_index,
    };
    Manifest::draft(disk, outline.layout, span, Owner::GroupMember)?;
    Manifest::publish_draft(disk)
}

/// Removes the staged files that `is_unwanted` picks.
pub(super) fn remove_staged(
    disk: &dyn Disk,
    is_unwanted: impl Fn(&str) -> bool,
) -> Result<(), Error> {
    for name in disk.list().or_fail(disk, "list", "")? {
        let is_numbered = name.starts_with(|first: char| first.is_ascii_digit());
        let is_staged = is_numbered && (name.ends_with(STAGED) || name.ends_with(STAGED_LAST));
        if (is_staged || name == PARTIAL) && is_unwanted(&name) {
            remove_if_there(disk, &name)?;
        }
    }
    Ok(())
}
