//! Reads records back. What comes from disk is checked against both its checksums, every time.

use std::sync::Arc;

use bytes::Bytes;

use crate::files::{OrFail, damaged};
use crate::format::{BLOCK, RawRecord};
use crate::position::RECORD_HEADER;
use crate::shared::Files;
use crate::{Error, Extent, Segment};

/// Two records at most this far apart share one read. It covers the padding between frames.
const MAX_GAP: u32 = 2 * BLOCK;

/// A record that stays readable while this value lives, unless a read gives [`Error::Recycled`].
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
        Self {
            fields: head.slice(RECORD_HEADER as usize..),
            body: bytes,
        }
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
        self.files
            .cache
            .get(record.extent)
            .map(|bytes| Record::from_bytes(record.extent, bytes))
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
                Ok(span) => {
                    results.extend(run.iter().map(|record| self.verify(record, &run[0], &span)))
                }
                // One bad sector must not fail its neighbours.
                Err(_) => results.extend(run.iter().map(|record| {
                    self.verify(
                        record,
                        record,
                        &self.read_span(std::slice::from_ref(record))?,
                    )
                })),
            }
        }
        if let Some(retention) = &self.files.retention {
            for (record, result) in records.iter().zip(&results) {
                if let Err(error) = result {
                    retention.note_failed_read(record.segment.number(), error);
                }
            }
        }
        results
    }

    /// A record's body as it lies on disk, whatever its checksums say.
    pub fn read_unchecked_body(&self, record: &Pinned) -> Result<Bytes, Error> {
        Ok(Record::from_bytes(record.extent, self.read_span(std::slice::from_ref(record))?).body)
    }

    fn read_span(&self, run: &[Pinned]) -> Result<Bytes, Error> {
        let disk = &*self.files.disk;
        let segment = &run[0].segment;
        let start = run[0].extent.start().offset();
        let mut span = vec![0; (run[run.len() - 1].extent.end().offset() - start) as usize];
        let file = self.files.open_segments.lock().file(disk, segment)?;
        let read = file.read_at(&mut span, start.into());
        segment.check_not_recycled()?;
        read.or_fail_segment(disk, "read", segment.number())?;
        Ok(span.into())
    }

    fn verify(&self, record: &Pinned, first: &Pinned, span: &Bytes) -> Result<Record, Error> {
        let extent = record.extent;
        let start = extent.start();
        let from = (start.offset() - first.extent.start().offset()) as usize;
        let bytes = span.slice(from..from + extent.length() as usize);
        match RawRecord::decode(self.files.layout.salt(start.segment()), start, &bytes) {
            Some(raw) if raw.extent == extent && raw.body_is_intact() => {
                Ok(Record::from_bytes(extent, bytes))
            }
            _ => Err(damaged(
                &*self.files.disk,
                start,
                "a record fails its checksum",
            )),
        }
    }
}
