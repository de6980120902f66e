//! Reads a member's durable frames by their indexes, for replay and for members that are behind.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;

use super::staging::{self, Outline};
use super::{EncodedFrame, LogEnd};
use crate::disk::File;
use crate::files::{OrFail, damaged, summary_name, summary_only_name, unreadable};
use crate::format::{BLOCK, FRAME_HEADER, FrameHeader};
use crate::manifest::Span;
use crate::recovery::open_segment;
use crate::shared::Files;
use crate::{Error, Extent, Frame, Position, Reader, SegmentSize, Summary, Tail};

/// One for the replay, and a few for each other member.
const BOOKMARKS: usize = 16;

#[derive(Default)]
struct Places {
    /// The index of the first frame of each sealed segment that has been looked at.
    first_indexes: BTreeMap<u32, u64>,
    /// Where the latest reads ended, so that the next need not walk a segment from its start.
    bookmarks: VecDeque<(u64, Position)>,
}

/// Clones share what they have found out.
#[derive(Clone)]
pub struct Frames {
    reader: Reader,
    summary_only: Arc<BTreeSet<u32>>,
    places: Arc<Mutex<Places>>,
}

impl Frames {
    pub(super) fn new(reader: Reader, summary_only: BTreeSet<u32>) -> Self {
        Self {
            reader,
            summary_only: Arc::new(summary_only),
            places: Arc::default(),
        }
    }

    fn files(&self) -> &Files {
        &self.reader.files
    }

    fn span(&self) -> Span {
        self.files().manifest.lock().span()
    }

    /// Reads single records of this log.
    pub fn reader(&self) -> Reader {
        self.reader.clone()
    }

    /// What tells this log from any other. Every member has the same.
    pub fn identity(&self) -> [u8; 16] {
        self.files().layout.identity
    }

    /// The size of the log's segments.
    pub fn segment_size(&self) -> SegmentSize {
        self.files().layout.segment_size
    }

    /// The oldest segment that has a file. It may wait for a write to the manifest.
    pub fn oldest_segment(&self) -> u32 {
        self.span().first
    }

    /// A tail for a leader whose live records lie between segment `first` and `end`.
    pub fn tail(&self, first: u32, end: LogEnd) -> Tail {
        let summary_only = self.summary_only.range(first..).copied().collect();
        Tail::new(self.segment_size(), first, summary_only, end.position)
    }

    /// Gives a leader's frame its final bytes.
    pub fn encode(&self, frame: &Frame, index: u64, term: u64) -> EncodedFrame {
        let salt = self.files().layout.salt(frame.start.segment());
        let mut bytes = BytesMut::with_capacity(frame.length as usize);
        let mut encoding = frame.begin_encoding(salt, index, term, &mut bytes);
        encoding.finish(&mut bytes, |_, _| {});
        EncodedFrame {
            header: encoding.header,
            bytes: bytes.freeze(),
        }
    }

    /// Whether the frame is this log's, and passes every checksum.
    pub fn is_intact(&self, frame: &EncodedFrame) -> bool {
        frame.is_intact(&self.files().layout)
    }

    /// The error for an intact record that the caller cannot apply.
    pub fn unreadable(&self, record: Extent, why: String) -> Error {
        unreadable(&*self.files().disk, record, why)
    }

    /// The records of a sealed segment.
    pub fn summary(&self, segment: u32) -> Result<Summary, Error> {
        let Files { disk, layout, .. } = self.files();
        if self.summary_only.contains(&segment) {
            return Summary::load_only_copy(&**disk, layout, segment);
        }
        Summary::read(&**disk, layout, segment, &summary_name(segment))
            .map_or_else(|| self.files().summarise(segment), Ok)
    }

    /// The index of a segment's first frame.
    pub fn first_index(&self, segment: u32) -> Result<u64, Error> {
        let span = self.span();
        if segment == span.last {
            return Ok(span.last_index);
        }
        if let Some(&index) = self.places.lock().first_indexes.get(&segment) {
            return Ok(index);
        }
        let start = Position::new(segment, BLOCK);
        let index = self.header_at(&*self.open(segment)?, start)?.index;
        let first_indexes = &mut self.places.lock().first_indexes;
        *first_indexes = first_indexes.split_off(&span.first);
        first_indexes.insert(segment, index);
        Ok(index)
    }

    /// As [`Self::first_index`], of the first segment from this one on that has frames and not only a summary.
    pub fn first_index_from(&self, mut segment: u32) -> Result<u64, Error> {
        while self.summary_only.contains(&segment) {
            segment += 1;
        }
        self.first_index(segment)
    }

    /// The segment that holds a frame.
    pub fn segment_of(&self, index: u64) -> Result<u32, Error> {
        let span = self.span();
        let mut segment = span.last;
        while segment > span.first && self.first_index(segment)? > index {
            segment -= 1;
        }
        Ok(segment)
    }

    /// Reads the first of these frames, and those after it in the same segment until they take `budget` bytes.
    pub fn read(&self, indexes: Range<u64>, budget: usize) -> Result<Vec<EncodedFrame>, Error> {
        let disk = &*self.files().disk;
        let segment = self.segment_of(indexes.start)?;
        let file = self.open(segment)?;
        let first = (self.first_index(segment)?, Position::new(segment, BLOCK));
        let is_usable =
            |(index, at): &(u64, Position)| at.segment() == segment && *index <= indexes.start;
        let bookmarks = self.places.lock().bookmarks.clone();
        let (mut index, mut at) = bookmarks
            .into_iter()
            .filter(is_usable)
            .max()
            .unwrap_or(first);

        let mut frames = Vec::new();
        let mut length = 0;
        while index < indexes.end && length < budget {
            let header = self.header_at(&*file, at)?;
            if header.is_closing() && !frames.is_empty() {
                break;
            }
            if header.is_closing() || header.index != index {
                return Err(damaged(disk, at, "a frame is out of sequence"));
            }
            if index >= indexes.start {
                let frame = self.frame_at(&*file, header)?;
                length += frame.padded_length();
                frames.push(frame);
            }
            index += 1;
            at = header.next_start();
        }
        let bookmarks = &mut self.places.lock().bookmarks;
        bookmarks.push_front((index, at));
        bookmarks.truncate(BOOKMARKS);
        Ok(frames)
    }

    /// Reads one frame.
    pub fn read_one(&self, index: u64) -> Result<EncodedFrame, Error> {
        Ok(self.read(index..index + 1, 1)?.remove(0))
    }

    fn open(&self, segment: u32) -> Result<Box<dyn File>, Error> {
        open_segment(&*self.files().disk, &self.files().layout, segment)
    }

    fn header_at(&self, file: &dyn File, at: Position) -> Result<FrameHeader, Error> {
        let Files { disk, layout, .. } = self.files();
        let mut bytes = [0; FRAME_HEADER as usize];
        file.read_at(&mut bytes, at.offset().into())
            .or_fail_segment(&**disk, "read", at.segment())?;
        FrameHeader::decode(layout.salt(at.segment()), at, &bytes)
            .ok_or_else(|| damaged(&**disk, at, "a frame's header is not intact"))
    }

    fn frame_at(&self, file: &dyn File, header: FrameHeader) -> Result<EncodedFrame, Error> {
        let disk = &*self.files().disk;
        let mut bytes = vec![0; header.length as usize];
        file.read_at(&mut bytes, header.start.offset().into())
            .or_fail_segment(disk, "read", header.start.segment())?;
        EncodedFrame::parse(bytes.into())
            .filter(|frame| self.is_intact(frame))
            .ok_or_else(|| damaged(disk, header.start, "a record fails its checksum"))
    }

    /// Describes the log from segment `first` through frame `last`.
    pub fn outline(&self, first: u32, last: u64) -> Result<Outline, Error> {
        let end = self.read_one(last)?.next_start();
        Ok(Outline {
            layout: self.files().layout,
            first,
            end,
            last_index: self.first_index(end.segment())?,
        })
    }

    /// The bytes of one segment of an outline, once they have passed every checksum.
    pub fn read_segment(&self, outline: &Outline, segment: u32) -> Result<Bytes, Error> {
        let Files { disk, layout, .. } = self.files();
        if self.summary_only.contains(&segment) {
            Summary::load_only_copy(&**disk, layout, segment)?;
            let name = summary_only_name(segment);
            return disk.map(&name).or_fail(&**disk, "read", &name);
        }
        let size = layout.segment_size.bytes();
        let length = if segment == outline.end.segment() {
            outline.end.offset()
        } else {
            size
        };
        let mut bytes = vec![0; size as usize];
        self.open(segment)?
            .read_at(&mut bytes[..length as usize], 0)
            .or_fail_segment(&**disk, "read", segment)?;
        let end = staging::verify(&**disk, outline, segment, &bytes)?.end;
        bytes.truncate((end.offset() + BLOCK) as usize);
        Ok(bytes.into())
    }
}
