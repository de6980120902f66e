//! Reads a log that may be damaged, and changes nothing.
//!
//! Recovery stops at the first fault. This goes on past each one, and finds every record that still
//! passes its checksum. Since that is seeded with the offset, no stray bytes can pass for a record.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;

use crate::disk::Disk;
use crate::files::{segment_name, summary_name, summary_only_name};
use crate::format::{BLOCK, FRAME_HEADER, FrameHeader, Layout, RawRecord};
use crate::manifest::{self, Manifest, Span};
use crate::scan::{Ending, scan};
use crate::summary::SummaryBuilder;
use crate::{Error, Extent, Position, SegmentSize, Summary};

/// Something wrong in one file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problem {
    /// The file, the offset and what is wrong there, for an operator.
    pub text: String,
    /// How much is lost.
    pub severity: Severity,
}

impl Problem {
    fn new(text: impl Into<String>, severity: Severity) -> Self {
        Self {
            text: text.into(),
            severity,
        }
    }
}

/// How much a [`Problem`] loses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Severity {
    /// The next start fixes it, and nothing confirmed is lost.
    Harmless,
    /// Every record is still known, although some may be unreadable.
    RecordsKnown,
    /// Records may be gone without a trace.
    RecordsLost,
}

/// What one segment holds.
pub struct Findings {
    /// Every record that is known of.
    pub summary: Summary,
    /// What is wrong with it, besides its bodies.
    pub problems: Vec<Problem>,
    bytes: Bytes,
    salt: u32,
}

impl Findings {
    /// False for a segment of which the first release kept only the summary.
    pub fn has_bodies(&self) -> bool {
        !self.bytes.is_empty()
    }

    /// The body of a record, if all of the record is intact.
    pub fn body(&self, extent: Extent) -> Option<Bytes> {
        let record = RawRecord::decode(
            self.salt,
            extent.start(),
            self.bytes.get(extent.start().offset() as usize..)?,
        )?;
        (record.extent == extent && record.body_is_intact())
            .then(|| self.bytes.slice_ref(record.body))
    }
}

/// A log that is open for reading only.
pub struct Inspector {
    disk: Arc<dyn Disk>,
    layout: Layout,
    span: Span,
    /// The last segment. It is beyond `span.last` if the manifest is older than the log.
    last: u32,
}

impl Inspector {
    /// Opens the log on `disk`. This needs one intact slot of the manifest.
    pub fn open(disk: Arc<dyn Disk>) -> Result<Self, Error> {
        if disk
            .open(manifest::NAME)
            .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        {
            return Err(Error::Missing {
                file: disk.path_of(manifest::NAME),
            });
        }
        let manifest = Manifest::read(&*disk)?;
        let layout = manifest.layout();
        let span = manifest.span();
        let has_frames = |number: &u32| first_frame(&*disk, &layout, *number).is_some();
        let last = (span.last + 1..)
            .take_while(has_frames)
            .last()
            .unwrap_or(span.last);
        Ok(Self {
            disk,
            layout,
            span,
            last,
        })
    }

    /// The size of its segments.
    pub fn segment_size(&self) -> SegmentSize {
        self.layout.segment_size
    }

    /// The numbers of its segments.
    pub fn segments(&self) -> RangeInclusive<u32> {
        self.span.first..=self.last
    }

    /// Reads all of one segment.
    pub fn inspect(&self, number: u32) -> Findings {
        let disk = &*self.disk;
        if disk.open(&summary_only_name(number)).is_ok() {
            return self.inspect_summary_only(number);
        }
        let stored = Summary::read(disk, &self.layout, number, &summary_name(number))
            .filter(|_| number < self.last);
        let (bytes, mut problems) = self.read(number);
        if number > self.span.last {
            let text = "holds frames, although the manifest ends before it";
            problems.push(Problem::new(text, Severity::RecordsKnown));
        }
        let found = self.find_records(number, &bytes, &mut problems);

        let path = disk.path_of(&segment_name(number));
        for problem in &mut problems {
            problem.text = format!("{path} {}", problem.text);
            // A summary names every record, so with one nothing is lost without a trace.
            if problem.severity == Severity::RecordsLost && stored.is_some() {
                problem.severity = Severity::RecordsKnown;
            }
        }
        Findings {
            summary: stored.unwrap_or(found),
            problems,
            bytes,
            salt: self.layout.salt(number),
        }
    }

    fn inspect_summary_only(&self, number: u32) -> Findings {
        let name = summary_only_name(number);
        let mut problems = Vec::new();
        let stored = Summary::read(&*self.disk, &self.layout, number, &name);
        if stored.is_none() {
            let text = format!("{} fails its checksum", self.disk.path_of(&name));
            problems.push(Problem::new(text, Severity::RecordsLost));
        }
        Findings {
            summary: stored.unwrap_or_else(|| SummaryBuilder::default().finish(number)),
            problems,
            bytes: Bytes::new(),
            salt: self.layout.salt(number),
        }
    }

    /// Walks the frames as recovery does, and searches byte by byte if that finds damage.
    fn find_records(&self, number: u32, bytes: &[u8], problems: &mut Vec<Problem>) -> Summary {
        let is_last = number == self.last;
        let first_index = (number == self.span.last).then_some(self.span.last_index);
        match scan(&*self.disk, &self.layout, number, bytes, first_index) {
            Ok(scan) if scan.ending == Ending::Closed || is_last => {
                if matches!(scan.ending, Ending::Torn { .. }) {
                    let at = scan.end.offset();
                    let text =
                        format!("ends with a torn write at byte {at}, which the next start cuts");
                    problems.push(Problem::new(text, Severity::Harmless));
                }
                scan.records.finish(number)
            }
            _ => {
                let (records, gaps) = search(self.layout.salt(number), number, bytes, is_last);
                problems.extend(gaps);
                records.finish(number)
            }
        }
    }

    /// Reads a segment's file, and lists its problems. Bytes that are missing or unreadable are
    /// returned as zeroes.
    fn read(&self, number: u32) -> (Bytes, Vec<Problem>) {
        let size = self.layout.segment_size.bytes() as usize;
        let mut bytes = vec![0; size];
        let mut problems = Vec::new();
        let file = match self.disk.open(&segment_name(number)) {
            Ok(file) => file,
            Err(error) => {
                let text = format!("cannot be opened: {error}");
                problems.push(Problem::new(text, Severity::RecordsLost));
                return (bytes.into(), problems);
            }
        };
        let length = file.length().unwrap_or(0) as usize;
        if length != size {
            let severity = if length < size {
                Severity::RecordsLost
            } else {
                Severity::RecordsKnown
            };
            let text = format!("has {length} bytes, and should have {size}");
            problems.push(Problem::new(text, severity));
        }
        let present = &mut bytes[..length.min(size)];
        if file.read_at(present, 0).is_err() {
            let blocks = (0..)
                .step_by(BLOCK as usize)
                .zip(present.chunks_mut(BLOCK as usize));
            let unreadable = blocks
                .filter_map(|(offset, block)| file.read_at(block, offset).err())
                .count();
            let text = format!("has {unreadable} blocks that the disk cannot read");
            problems.push(Problem::new(text, Severity::RecordsLost));
        }
        if bytes[..64] != self.layout.segment_header(number)[..64] {
            let severity = if first_frame(&*self.disk, &self.layout, number).is_some() {
                Severity::RecordsKnown
            } else {
                Severity::RecordsLost
            };
            let text = "has a damaged header, or is another log's";
            problems.push(Problem::new(text, severity));
        }
        (bytes.into(), problems)
    }
}

pub(crate) fn first_frame(disk: &dyn Disk, layout: &Layout, number: u32) -> Option<FrameHeader> {
    let mut header = [0; FRAME_HEADER as usize];
    disk.open(&segment_name(number))
        .ok()?
        .read_at(&mut header, BLOCK.into())
        .ok()?;
    FrameHeader::decode(layout.salt(number), Position::new(number, BLOCK), &header)
}

/// Tries every offset that no intact record or header covers. Returns the records, and the gaps between.
fn search(salt: u32, segment: u32, bytes: &[u8], is_last: bool) -> (SummaryBuilder, Vec<Problem>) {
    let mut records = SummaryBuilder::default();
    let mut gaps = Vec::new();
    let mut offset = BLOCK;
    // Where the last intact header or record ends.
    let mut understood = BLOCK;
    // Where the frame of the last intact header ends.
    let mut frame_end = BLOCK;
    while (offset as usize) < bytes.len() {
        let at = Position::new(segment, offset);
        let rest = &bytes[offset as usize..];
        let header = offset
            .is_multiple_of(BLOCK)
            .then(|| FrameHeader::decode(salt, at, rest))
            .flatten();
        let record = if header.is_none() {
            RawRecord::decode(salt, at, rest)
        } else {
            None
        };
        if header.is_none() && record.is_none() {
            offset += 1;
            continue;
        }
        // What follows a frame up to the next block is padding, whatever it holds.
        let is_known_padding = understood == frame_end;
        let padded = understood.next_multiple_of(BLOCK).min(offset);
        let is_padding = is_known_padding
            || (understood > frame_end
                && bytes[understood as usize..padded as usize]
                    .iter()
                    .all(|byte| *byte == 0));
        let gap_start = if is_padding { padded } else { understood };
        if gap_start != offset {
            gaps.push(describe_gap(gap_start, offset));
        }
        if let Some(header) = header {
            if header.is_closing() {
                return (records, gaps);
            }
            frame_end = offset + header.length;
            offset += FRAME_HEADER;
        } else if let Some(record) = record {
            records.add(record.extent, record.fields);
            offset = record.extent.end().offset();
        }
        understood = offset;
    }
    if !is_last || understood < frame_end || gaps.is_empty() {
        let text = format!("holds nothing intact after byte {understood}");
        gaps.push(Problem::new(text, Severity::RecordsLost));
    }
    (records, gaps)
}

/// A gap that covers exactly a frame's header hides no record.
fn describe_gap(start: u32, end: u32) -> Problem {
    if start.is_multiple_of(BLOCK) && end - start == FRAME_HEADER {
        let text = format!("has a damaged frame header at byte {start}");
        Problem::new(text, Severity::RecordsKnown)
    } else {
        let text = format!("is damaged from byte {start} to byte {end}");
        Problem::new(text, Severity::RecordsLost)
    }
}
