//! A sealed segment's records without their bodies, so that a restart need not read the backlog.
//!
//! A summary is a cache. It is never synced, and one that is lost or damaged is built again.

use bytes::{Buf, BufMut, Bytes};

use crate::disk::Disk;
use crate::files::{OrFail, allocate, summary_name, summary_only_name};
use crate::format::{Layout, VERSION, checksum};
use crate::{Error, Extent, Position};

const MAGIC: &[u8; 8] = b"KEELMQSM";
const HEADER: usize = 24;

#[derive(Debug, Default, Clone)]
pub(crate) struct SummaryBuilder(Vec<u8>);

impl SummaryBuilder {
    pub fn add(&mut self, extent: Extent, fields: &[u8]) {
        self.0.put_u32_le(extent.start().offset());
        self.0.put_u32_le(extent.body_length);
        self.0.put_u16_le(extent.fields_length);
        self.0.put_slice(fields);
    }

    pub fn records(&self, segment: u32) -> impl Iterator<Item = (Extent, &[u8])> {
        records(segment, &self.0)
    }

    pub fn finish(self, segment: u32) -> Summary {
        Summary {
            segment,
            entries: self.0.into(),
        }
    }
}

fn records(segment: u32, mut entries: &[u8]) -> impl Iterator<Item = (Extent, &[u8])> {
    std::iter::from_fn(move || {
        let start = Position::new(segment, entries.try_get_u32_le().ok()?);
        let body_length = entries.try_get_u32_le().ok()?;
        let fields_length = entries.try_get_u16_le().ok()?;
        Some((
            Extent {
                start,
                body_length,
                fields_length,
            },
            entries.split_off(..fields_length.into())?,
        ))
    })
}

/// The position and the fields of every record in one sealed segment.
#[derive(Debug, Clone)]
pub struct Summary {
    segment: u32,
    entries: Bytes,
}

impl Summary {
    /// The records, in order.
    pub fn records(&self) -> impl Iterator<Item = (Extent, &[u8])> {
        records(self.segment, &self.entries)
    }

    /// Gives `replay` each record in order, until it refuses one.
    pub fn replay(
        &self,
        mut replay: impl FnMut(Extent, &[u8]) -> Result<(), String>,
    ) -> Result<(), (Extent, String)> {
        self.records()
            .try_for_each(|(extent, fields)| replay(extent, fields).map_err(|why| (extent, why)))
    }

    /// Keeps the fields of one of its records without a copy.
    pub fn share(&self, fields: &[u8]) -> Bytes {
        self.entries.slice_ref(fields)
    }

    /// The length of its file.
    pub(crate) fn file_length(&self) -> u64 {
        (HEADER + self.entries.len()) as u64
    }

    fn header(&self, layout: &Layout) -> Vec<u8> {
        let salt = layout.salt(self.segment);
        let numbers = [VERSION, self.segment, salt, checksum(salt, &self.entries)];
        MAGIC
            .iter()
            .copied()
            .chain(numbers.into_iter().flat_map(u32::to_le_bytes))
            .collect()
    }

    /// None if the file is missing, unreadable, damaged or another segment's.
    pub(crate) fn load(disk: &dyn Disk, layout: &Layout, segment: u32, name: &str) -> Option<Self> {
        Self::from_file(disk.map(name).ok()?, layout, segment)
    }

    /// The file of a summary-only segment, which cannot be built again.
    pub(crate) fn load_only_copy(
        disk: &dyn Disk,
        layout: &Layout,
        segment: u32,
    ) -> Result<Self, Error> {
        let name = summary_only_name(segment);
        Self::load(disk, layout, segment, &name).ok_or_else(|| Error::Damaged {
            file: disk.path_of(&name),
            offset: 0,
            what: "it fails its checksum",
        })
    }

    /// As [`Self::load`], for a file that another process may be writing, and that so must not be mapped.
    pub(crate) fn read(disk: &dyn Disk, layout: &Layout, segment: u32, name: &str) -> Option<Self> {
        let file = disk.open(name).ok()?;
        let mut bytes = vec![0; file.length().ok()? as usize];
        file.read_at(&mut bytes, 0).ok()?;
        Self::from_file(bytes.into(), layout, segment)
    }

    pub(crate) fn from_file(bytes: Bytes, layout: &Layout, segment: u32) -> Option<Self> {
        bytes.get(..HEADER)?;
        let summary = Self {
            segment,
            entries: bytes.slice(HEADER..),
        };
        (summary.header(layout) == bytes[..HEADER]).then_some(summary)
    }

    pub(crate) fn store(&self, disk: &dyn Disk, layout: &Layout) -> Result<(), Error> {
        self.store_as(disk, layout, &summary_name(self.segment))
    }

    pub(crate) fn store_as(
        &self,
        disk: &dyn Disk,
        layout: &Layout,
        name: &str,
    ) -> Result<(), Error> {
        let file = allocate(disk, name, self.file_length(), layout.segment_size)?;
        file.write_at(&self.header(layout), 0)
            .or_fail(disk, "write", name)?;
        file.write_at(&self.entries, HEADER as u64)
            .or_fail(disk, "write", name)
    }
}
