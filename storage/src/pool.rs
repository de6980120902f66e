//! Spare segment files, ready for the writer.
//!
//! Invariant: the spares bear the numbers that follow the last segment, without a gap, and each
//! one's name and header are durable. So a roll has only the manifest left to write.

use std::collections::VecDeque;

use crate::Error;
use crate::disk::{Disk, File};
use crate::files::{OrFail, segment_name};
use crate::format::{BLOCK, Layout, aligned};

/// So many spares let gets, commits and compaction go on after the disk is full.
pub(crate) const RESERVE: usize = 5;
/// A freed segment is deleted once there are so many.
pub(crate) const MAX_SPARES: usize = 8;
/// Only the spares that the writer needs soonest are worth zeroing.
const ZEROED_AHEAD: usize = 2;
/// A frame may wait at the disk for one such write.
const ZERO_STEP: u32 = 256 << 10;
/// The longest write of zeroes, for a start, when no frame waits.
const MAX_ZEROES: u32 = 1 << 20;

struct Spare {
    number: u32,
    file: Box<dyn File>,
    /// Blocks below this were written before, and so sync in half the time of allocated ones.
    written: u32,
}

pub(crate) struct Pool {
    spares: VecDeque<Spare>,
    next_number: u32,
}

impl Pool {
    pub fn new(next_number: u32) -> Self {
        Self { spares: VecDeque::new(), next_number }
    }

    pub fn len(&self) -> usize {
        self.spares.len()
    }

    /// The file for the next segment. It is made now if the writer has outrun the keeper.
    pub fn take(&mut self, disk: &dyn Disk, layout: &Layout, number: u32) -> Result<Box<dyn File>, Error> {
        if self.spares.is_empty() {
            self.add_new(disk, layout)?;
        }
        let spare = self.spares.pop_front().expect("one was just added");
        assert_eq!(spare.number, number, "spares follow the last segment");
        Ok(spare.file)
    }

    pub fn add_new(&mut self, disk: &dyn Disk, layout: &Layout) -> Result<(), Error> {
        let name = segment_name(self.next_number);
        let created = disk.create(&name, layout.segment_size.bytes().into());
        if created.is_err() {
            // What a failed allocation took is of no use. The file may also not exist.
            _ = disk.remove(&name);
        }
        let file = created.or_fail(disk, "allocate", &name)?;
        file.sync().or_fail(disk, "sync", &name)?;
        self.add(disk, layout, file, BLOCK)
    }

    /// Deletes the last spare, to make room for something smaller. Returns false if there is none.
    pub fn give_up_one(&mut self, disk: &dyn Disk) -> Result<bool, Error> {
        let Some(number) = self.spares.pop_back().map(|spare| spare.number) else { return Ok(false) };
        self.next_number = number;
        disk.remove(&segment_name(number))
            .and_then(|()| disk.sync_directory())
            .or_fail_segment(disk, "remove", number)?;
        Ok(true)
    }

    /// Gives the file of segment `old` the next number.
    pub fn add_used(
        &mut self,
        disk: &dyn Disk,
        layout: &Layout,
        old: u32,
        all_written: bool,
    ) -> Result<(), Error> {
        let name = segment_name(self.next_number);
        if old != self.next_number {
            disk.rename(&segment_name(old), &name).or_fail_segment(disk, "rename", old)?;
        }
        let file = disk.open(&name).or_fail(disk, "open", &name)?;
        file.sync().or_fail(disk, "sync", &name)?;
        self.add(disk, layout, file, if all_written { layout.segment_size.bytes() } else { BLOCK })
    }

    fn add(
        &mut self,
        disk: &dyn Disk,
        layout: &Layout,
        file: Box<dyn File>,
        written: u32,
    ) -> Result<(), Error> {
        let number = self.next_number;
        file.write_durably(&layout.segment_header(number), 0).or_fail_segment(disk, "write", number)?;
        disk.sync_directory().or_fail_segment(disk, "sync the folder of", number)?;
        self.spares.push_back(Spare { number, file, written });
        self.next_number += 1;
        Ok(())
    }

    /// Writes zeroes over a little more of the next spares. Returns false if none needs it.
    pub fn zero_more(&mut self, disk: &dyn Disk, layout: &Layout) -> Result<bool, Error> {
        let size = layout.segment_size.bytes();
        let Some(spare) = self.spares.iter_mut().take(ZEROED_AHEAD).find(|spare| spare.written < size) else {
            return Ok(false);
        };
        let end = size.min(spare.written + ZERO_STEP);
        write_zeroes(&*spare.file, spare.written, end).or_fail_segment(disk, "write", spare.number)?;
        spare.written = end;
        Ok(true)
    }
}

pub(crate) fn write_zeroes(file: &dyn File, start: u32, end: u32) -> std::io::Result<()> {
    let step = end.saturating_sub(start).clamp(BLOCK, MAX_ZEROES);
    let mut zeroes = aligned(step as usize);
    zeroes.resize(step as usize, 0);
    (start..end)
        .step_by(step as usize)
        .try_for_each(|offset| file.write_durably(&zeroes[..step.min(end - offset) as usize], offset.into()))
}
