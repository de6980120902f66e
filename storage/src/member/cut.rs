//! Removes the end of a log, where a deposed leader's frames were never committed.
//!
//! A removed frame keeps valid checksums, and would pass for part of the log. So its bytes are overwritten.

use crate::disk::Disk;
use crate::files::{OrFail, damaged, remove_if_there, segment_name, summary_name};
use crate::format::BLOCK;
use crate::inspect::first_frame;
use crate::manifest::Manifest;
use crate::pool::write_zeroes;
use crate::recovery::open_segment;
use crate::scan::{Scan, scan};
use crate::{Error, Position, ballast};

/// Makes `end` the end of the log. It can be cut short at any step, and repeated.
pub fn finish(disk: &dyn Disk, end: Position) -> Result<(), Error> {
    let mut manifest = Manifest::read(disk)?;
    let layout = manifest.layout();
    let segment = end.segment();
    let Some(first) = first_frame(disk, &layout, segment) else {
        let start = Position::new(segment, BLOCK);
        return Err(damaged(disk, start, "a frame's header is not intact"));
    };
    for later in segment + 1..=manifest.span().last {
        remove_if_there(disk, &segment_name(later))?;
    }
    for summarised in segment..manifest.span().last {
        remove_if_there(disk, &summary_name(summarised))?;
    }
    disk.sync_directory().or_fail(disk, "sync", "")?;
    manifest.update(disk, |span| {
        span.last = segment;
        span.last_index = first.index;
    })?;
    let file = open_segment(disk, &layout, segment)?;
    let size = layout.segment_size.bytes();
    ballast::retry_if_full(disk, || write_zeroes(&*file, end.offset(), size))
        .or_fail_segment(disk, "write", segment)
}

/// Where the frames end, if that is before the last segment. A crash just after a roll leaves such a log.
pub fn end_before_empty_segment(disk: &dyn Disk) -> Result<Option<Position>, Error> {
    let manifest = Manifest::read(disk)?;
    let layout = manifest.layout();
    let span = manifest.span();
    let scan_of = |segment, first_index| -> Result<Scan, Error> {
        let mut bytes = vec![0; layout.segment_size.bytes() as usize];
        open_segment(disk, &layout, segment)?
            .read_at(&mut bytes, 0)
            .or_fail_segment(disk, "read", segment)?;
        scan(disk, &layout, segment, &bytes, first_index)
    };
    if span.first == span.last || scan_of(span.last, Some(span.last_index))?.frames > 0 {
        return Ok(None);
    }
    Ok(Some(scan_of(span.last - 1, None)?.end))
}
