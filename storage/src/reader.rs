//! Reads records back. What comes from disk is checked against both its checksums, every time.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use crate::disk::{Disk, File};
use crate::files::{Files, OrFail, damaged, segment_name};
use crate::format::{BLOCK, RECORD_HEADER, RawRecord};
use crate::{Error, Extent};

/// Two records at most this far apart share one read. It covers the padding between frames.
const MAX_GAP: u32 = 2 * BLOCK;

/// One segment of the log. Its file is recycled only if nothing else holds this value.
pub struct Segment {
    number: u32,
    file: OnceLock<Box<dyn File>>,
}

impl Segment {
    pub(crate) fn new(number: u32) -> Arc<Self> {
        Arc::new(Self { number, file: OnceLock::new() })
    }

    /// Its place in the log, from 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    pub(crate) fn file(&self, disk: &dyn Disk) -> Result<&dyn File, Error> {
        if let Some(file) = self.file.get() {
            return Ok(&**file);
        }
        match disk.open(&segment_name(self.number)) {
            Ok(file) => Ok(&**self.file.get_or_init(|| file)),
            // The keeper opens a pinned segment before it removes the name.
            Err(cause) => {
                self.file.get().map(|file| &**file).ok_or(cause).or_fail_segment(disk, "open", self.number)
            }
        }
    }
}

impl std::fmt::Debug for Segment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Segment({})", self.number)
    }
}

/// A record that stays readable while this value lives.
#[derive(Debug, Clone)]
pub struct Pinned {
    pub(crate) segment: Arc<Segment>,
    pub(crate) extent: Extent,
}

impl Pinned {
    /// Where the record lies.
    pub fn extent(&self) -> Extent {
        self.extent
    }
}

/// A record as it was appended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    /// Its fields.
    pub fields: Bytes,
    /// Its body.
    pub body: Bytes,
}

impl Record {
    fn from_bytes(extent: Extent, mut bytes: Bytes) -> Self {
        let head = bytes.split_to(RECORD_HEADER as usize + usize::from(extent.fields_length));
        Self { fields: head.slice(RECORD_HEADER as usize..), body: bytes }
    }
}

/// Reads records that are synced. Clones share one cache.
#[derive(Clone)]
pub struct Reader {
    pub(crate) files: Arc<Files>,
}

impl Reader {
    /// The record, if it is still in memory. This never waits for the disk.
    pub fn cached(&self, record: &Pinned) -> Option<Record> {
        self.files.cache.get(record.extent).map(|bytes| Record::from_bytes(record.extent, bytes))
    }

    /// Reads from disk, with one system call for each run of neighbours. The results keep the order.
    pub fn read(&self, records: &[Pinned]) -> Vec<Result<Record, Error>> {
        let are_neighbours = |first: &Pinned, second: &Pinned| {
            let end = first.extent.end();
            (end..=end.plus(MAX_GAP)).contains(&second.extent.start())
        };
        let mut results = Vec::with_capacity(records.len());
        for run in records.chunk_by(are_neighbours) {
            match self.read_span(run) {
                Ok(span) => results.extend(run.iter().map(|record| self.verify(record, &run[0], &span))),
                // One bad sector must not fail its neighbours.
                Err(_) => results.extend(run.iter().map(|record| {
                    self.verify(record, record, &self.read_span(std::slice::from_ref(record))?)
                })),
            }
        }
        results
    }

    fn read_span(&self, run: &[Pinned]) -> Result<Bytes, Error> {
        let disk = &*self.files.disk;
        let (segment, start) = (&run[0].segment, run[0].extent.start().offset());
        let mut span = vec![0; (run[run.len() - 1].extent.end().offset() - start) as usize];
        segment.file(disk)?.read_at(&mut span, start.into()).or_fail_segment(disk, "read", segment.number)?;
        Ok(span.into())
    }

    fn verify(&self, record: &Pinned, first: &Pinned, span: &Bytes) -> Result<Record, Error> {
        let (extent, start) = (record.extent, record.extent.start());
        let from = (start.offset() - first.extent.start().offset()) as usize;
        let bytes = span.slice(from..from + extent.length() as usize);
        match RawRecord::decode(self.files.layout.salt(start.segment()), start, &bytes) {
            Some(raw) if raw.extent == extent && raw.body_is_intact() => {
                Ok(Record::from_bytes(extent, bytes))
            }
            _ => Err(damaged(&*self.files.disk, start, "a record fails its checksum")),
        }
    }
}
