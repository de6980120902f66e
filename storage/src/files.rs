//! The names of the log's files, and helpers that allocate files and name them in errors.

use std::io;

use crate::disk::{Disk, File};
use crate::{Error, Extent, Position, SegmentSize};

pub(crate) fn segment_name(number: u32) -> String {
    format!("{number:010}.seg")
}

pub(crate) fn summary_name(number: u32) -> String {
    format!("{number:010}.sum")
}

/// The file of a summary-only segment, whose bodies were dropped. Only the first release made
/// these.
pub(crate) fn summary_only_name(number: u32) -> String {
    format!("{number:010}.hol")
}

/// Ends the name of a file that holds a frame which recovery cut.
pub(crate) const TORN: &str = ".torn";
/// Ends the name of a segment that was freed although the disk could not read all of it.
pub(crate) const UNREADABLE: &str = ".unreadable";

/// Whether `length` more bytes leave some room for the file system itself, and for the broker's small files.
pub(crate) fn has_room(disk: &dyn Disk, length: u64, segment_size: SegmentSize) -> bool {
    let margin = u64::from(segment_size.bytes() / 8);
    !disk
        .space()
        .is_ok_and(|space| space.total > 0 && space.free < length + margin)
}

/// Makes a file whose blocks are allocated, or leaves none.
pub(crate) fn allocate(
    disk: &dyn Disk,
    name: &str,
    length: u64,
    segment_size: SegmentSize,
) -> Result<Box<dyn File>, Error> {
    // A failing allocation takes every free block for a moment, which could fail other writes. So
    // check for room first.
    if !has_room(disk, length, segment_size) {
        return Err(io::Error::from(io::ErrorKind::StorageFull)).or_fail(disk, "allocate", name);
    }
    let created = disk.create(name, length);
    if created.is_err() {
        _ = disk.remove(name);
    }
    created.or_fail(disk, "allocate", name)
}

/// Returns whether the file was there.
pub(crate) fn remove_if_there(disk: &dyn Disk, name: &str) -> Result<bool, Error> {
    match disk.remove(name) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
        removed => removed.map(|()| true).or_fail(disk, "remove", name),
    }
}

/// The numbers of the files that `name_of` could have named, in order.
pub(crate) fn numbers_in(names: &[String], name_of: fn(u32) -> String) -> Vec<u32> {
    let number_of = |name: &String| {
        name.get(..10)?
            .parse()
            .ok()
            .filter(|number| name_of(*number) == *name)
    };
    let mut numbers: Vec<u32> = names.iter().filter_map(number_of).collect();
    numbers.sort_unstable();
    numbers
}

pub(crate) fn damaged(disk: &dyn Disk, at: Position, what: &'static str) -> Error {
    Error::Damaged {
        file: disk.path_of(&segment_name(at.segment())),
        offset: at.offset(),
        what,
    }
}

pub(crate) fn unreadable(disk: &dyn Disk, record: Extent, why: String) -> Error {
    Error::Unreadable {
        file: disk.path_of(&segment_name(record.start().segment())),
        offset: record.start().offset(),
        why,
    }
}

/// Adds the action and the file's path to an I/O error.
pub(crate) trait OrFail<T> {
    fn or_fail(self, disk: &dyn Disk, action: &'static str, name: &str) -> Result<T, Error>;
    fn or_fail_segment(
        self,
        disk: &dyn Disk,
        action: &'static str,
        number: u32,
    ) -> Result<T, Error>;
}

impl<T> OrFail<T> for io::Result<T> {
    fn or_fail(self, disk: &dyn Disk, action: &'static str, name: &str) -> Result<T, Error> {
        self.map_err(|cause| Error::Io {
            action,
            file: disk.path_of(name),
            cause,
        })
    }

    fn or_fail_segment(
        self,
        disk: &dyn Disk,
        action: &'static str,
        number: u32,
    ) -> Result<T, Error> {
        self.map_err(|cause| Error::Io {
            action,
            file: disk.path_of(&segment_name(number)),
            cause,
        })
    }
}
