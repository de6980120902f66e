//! Copies a log while its broker runs.
//!
//! The broker frees no segment meanwhile, and the bytes up to the given position are synced and
//! never change. The copy gets its manifest last, so an interrupted copy is never taken for a log.

use crate::disk::Disk;
use crate::files::{OrFail, segment_name, summary_name, summary_only_name};
use crate::format::{BLOCK, FrameHeader, Layout};
use crate::inspect::first_frame;
use crate::manifest::{Manifest, Owner, Span};
use crate::{Error, Position, Summary};

/// The part of a log that a backup takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Snapshot {
    /// The oldest segment.
    pub first: u32,
    /// The newest segment.
    pub last: u32,
    /// Where the synced frames end in that one.
    pub end: u32,
}

/// Copies to an empty disk, and calls `progress` after each segment.
pub fn back_up(
    from: &dyn Disk,
    to: &dyn Disk,
    Snapshot { first, last, end }: Snapshot,
    mut progress: impl FnMut(),
) -> Result<(), Error> {
    let manifest = Manifest::read(from)?;
    let layout = manifest.layout();
    let size = layout.segment_size.bytes();
    let write = |name: &str, bytes: &[u8], length: usize| {
        let file = to.create(name, length as u64).or_fail(to, "make", name)?;
        file.write_at(bytes, 0)
            .and_then(|()| file.sync())
            .or_fail(to, "write", name)
    };
    for number in first..=last {
        let length = if number == last {
            end.next_multiple_of(BLOCK).min(size)
        } else {
            size
        };
        let mut bytes = vec![0; length as usize];
        let read = from
            .open(&segment_name(number))
            .and_then(|file| file.read_at(&mut bytes, 0));
        match from.map(&summary_only_name(number)) {
            Ok(summary_only) => write(
                &summary_only_name(number),
                &summary_only,
                summary_only.len(),
            )?,
            Err(_) => {
                read.or_fail_segment(from, "read", number)?;
                if number == last {
                    check_reaches(from, &layout, Position::new(last, end), &bytes)?;
                }
                write(&segment_name(number), &bytes, size as usize)?;
                if let Some(summary) = Summary::read(from, &layout, number, &summary_name(number))
                    .filter(|_| number < last)
                {
                    summary.store(to, &layout)?;
                }
            }
        }
        progress();
    }
    let last_index =
        first_frame(from, &layout, last).map_or(manifest.span().last_index, |frame| frame.index);
    Manifest::draft(
        to,
        layout,
        Span {
            first,
            last,
            last_index,
        },
        Owner::SingleBroker,
    )?;
    Manifest::publish_draft(to)
}

/// The folder may be that of a group member which is not the leader, and which lacks the last frames.
fn check_reaches(
    disk: &dyn Disk,
    layout: &Layout,
    end: Position,
    bytes: &[u8],
) -> Result<(), Error> {
    let salt = layout.salt(end.segment());
    let mut next = Position::new(end.segment(), BLOCK);
    while next < end {
        let header = FrameHeader::decode(salt, next, &bytes[next.offset() as usize..]);
        match header.filter(|header| !header.is_closing()) {
            Some(header) => next = header.next_start(),
            None => {
                return Err(Error::Behind {
                    file: disk.path_of(&segment_name(end.segment())),
                });
            }
        }
    }
    Ok(())
}
