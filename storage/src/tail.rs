//! The end of the log that is still in memory.
//!
//! A record gets its final position when it is appended, with no I/O and no copy of its body, so the
//! caller may hold a lock. The records that arrive during one sync form the next frame.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use crate::format::{BLOCK, FRAME_HEADER, FrameHeader, encode_record};
use crate::position::RECORD_HEADER;
use crate::{Extent, Pinned, Position, Segment, SegmentSize};

/// The records of one group commit, on their way from the [`Tail`] to the [`crate::Writer`].
#[derive(Debug)]
pub struct Frame {
    pub(crate) start: Position,
    pub(crate) length: u32,
    /// The fields of all records, one after another.
    pub(crate) fields: BytesMut,
    /// The length of each record's fields, and its body.
    pub(crate) records: Vec<(u16, Bytes)>,
}

impl Frame {
    fn empty(start: Position) -> Self {
        Self {
            start,
            length: FRAME_HEADER,
            fields: BytesMut::new(),
            records: Vec::new(),
        }
    }

    pub(crate) fn next_start(&self) -> Position {
        self.start.plus(self.length.next_multiple_of(BLOCK))
    }

    /// Writes its header into an empty buffer. The result adds the records.
    pub(crate) fn begin_encoding(
        &self,
        salt: u32,
        index: u64,
        term: u64,
        buffer: &mut BytesMut,
    ) -> Encoding<'_> {
        let header = FrameHeader {
            start: self.start,
            length: self.length,
            index,
            term,
            synced: self.start.to_bits(),
        };
        header.encode(salt, buffer);
        Encoding {
            header,
            salt,
            length: FRAME_HEADER,
            fields: &self.fields,
            records: self.records.iter(),
        }
    }
}

/// A frame that is being turned into bytes.
pub(crate) struct Encoding<'a> {
    pub header: FrameHeader,
    salt: u32,
    /// The bytes that are encoded so far.
    length: u32,
    /// Those of the records that are left.
    fields: &'a [u8],
    records: std::slice::Iter<'a, (u16, Bytes)>,
}

impl Encoding<'_> {
    /// Adds records until the frame has at least `length` bytes, and tells `note` where each went.
    pub fn advance_to(
        &mut self,
        length: u32,
        buffer: &mut BytesMut,
        mut note: impl FnMut(Extent, &[u8]),
    ) {
        while self.length < length
            && let Some((fields_length, body)) = self.records.next()
        {
            let (fields, rest) = self.fields.split_at(usize::from(*fields_length));
            self.fields = rest;
            let extent = Extent {
                start: self.header.start.plus(self.length),
                fields_length: *fields_length,
                body_length: body.len() as u32,
            };
            encode_record(self.salt, extent.start.offset(), fields, body, buffer);
            self.length += extent.length();
            note(extent, fields);
        }
    }

    /// Adds the records that are left, if any.
    pub fn finish(&mut self, buffer: &mut BytesMut, note: impl FnMut(Extent, &[u8])) {
        self.advance_to(u32::MAX, buffer, note);
        assert_eq!(
            self.length, self.header.length,
            "the tail and the writer agree on positions"
        );
    }
}

/// Assigns positions, and knows which segments exist.
#[derive(Debug)]
pub struct Tail {
    segment_size: SegmentSize,
    /// From the oldest to the one that `open` lies in.
    segments: VecDeque<Arc<Segment>>,
    /// The segments of which the first release kept only the summary.
    summary_only: BTreeSet<u32>,
    /// A segment that takes no further record.
    sealed_early: Option<u32>,
    full: VecDeque<Frame>,
    open: Frame,
    /// The open frame's fields. One buffer serves frame after frame.
    fields: BytesMut,
    end: Position,
    waiting: usize,
}

impl Tail {
    pub(crate) fn new(
        segment_size: SegmentSize,
        first_segment: u32,
        summary_only: BTreeSet<u32>,
        end: Position,
    ) -> Self {
        Self {
            segment_size,
            segments: (first_segment..=end.segment()).map(Segment::new).collect(),
            summary_only,
            sealed_early: None,
            full: VecDeque::new(),
            open: Frame::empty(end),
            fields: BytesMut::new(),
            end,
            waiting: 0,
        }
    }

    /// Adds a record whose fields `encode` appends to the buffer that it is given.
    ///
    /// # Panics
    /// If the fields take 64 KiB or more, or the body more than [`SegmentSize::max_body`].
    pub fn append(&mut self, encode: impl FnOnce(&mut BytesMut), body: Bytes) -> Extent {
        assert!(
            body.len() <= self.segment_size.max_body() as usize,
            "a long body is logged in parts"
        );
        let earlier_fields = self.fields.len();
        encode(&mut self.fields);
        let fields_length =
            u16::try_from(self.fields.len() - earlier_fields).expect("fields are short");
        let length = RECORD_HEADER + u32::from(fields_length) + body.len() as u32;

        if !self.fits(length) && !self.open.records.is_empty() {
            let frame = self.close(earlier_fields);
            self.full.push_back(frame);
        }
        if !self.fits(length) {
            let next = self.open.start.segment() + 1;
            self.segments.push_back(Segment::new(next));
            self.open.start = Position::new(next, BLOCK);
        }
        let extent = Extent {
            start: self.open.start.plus(self.open.length),
            fields_length,
            body_length: body.len() as u32,
        };
        self.open.records.push((fields_length, body));
        self.open.length += length;
        self.waiting += length as usize;
        self.end = extent.end();
        extent
    }

    /// The last block of a segment is kept for its closing frame.
    fn fits(&self, record: u32) -> bool {
        let length = self.open.length + record;
        self.sealed_early != Some(self.open.start.segment())
            && length <= self.segment_size.max_frame()
            && self.open.start.offset() + length + BLOCK <= self.segment_size.bytes()
    }

    fn close(&mut self, fields_length: usize) -> Frame {
        let mut next = Frame::empty(self.open.next_start());
        next.records.reserve(self.open.records.len());
        self.open.fields = self.fields.split_to(fields_length);
        std::mem::replace(&mut self.open, next)
    }

    /// Takes the oldest records that wait, as one frame. Frames must be written in this order.
    pub fn take_frame(&mut self) -> Option<Frame> {
        let frame = match self.full.pop_front() {
            Some(frame) => frame,
            None if self.open.records.is_empty() => return None,
            None => self.close(self.fields.len()),
        };
        self.waiting -= (frame.length - FRAME_HEADER) as usize;
        Some(frame)
    }

    /// Lets no more records into the open frame, and returns [`Self::end`], which is then a frame's end.
    pub fn close_frame(&mut self) -> Position {
        if !self.open.records.is_empty() {
            let frame = self.close(self.fields.len());
            self.full.push_back(frame);
        }
        self.end
    }

    /// Everything appended so far is durable once the log is synced to here.
    pub fn end(&self) -> Position {
        self.end
    }

    /// The bytes of the records that no frame has taken yet.
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// The size of this log's segments.
    pub fn segment_size(&self) -> SegmentSize {
        self.segment_size
    }

    /// The number of the oldest segment.
    pub fn oldest_segment(&self) -> u32 {
        self.segments[0].number()
    }

    /// Keeps a record readable for a while after its segment is freed.
    ///
    /// # Panics
    /// If the segment is already retired.
    pub fn pin(&self, extent: Extent) -> Pinned {
        let index = extent.start().segment() - self.oldest_segment();
        Pinned {
            segment: Arc::clone(&self.segments[index as usize]),
            extent,
        }
    }

    /// The segments of which the first release kept only the summary. They hold no live message.
    pub fn summary_only_segments(&self) -> &BTreeSet<u32> {
        &self.summary_only
    }

    /// Where the next record would go, if it needs no new frame.
    pub fn next_position(&self) -> Position {
        self.open.start.plus(self.open.length)
    }

    /// Sends the next record to a new segment, if `segment` is still the open one.
    pub fn seal(&mut self, segment: u32) {
        self.sealed_early = Some(segment);
    }

    /// Forgets the oldest segment. Give it to [`crate::SegmentManager::free`] once every record that emptied
    /// it is synced.
    ///
    /// # Panics
    /// If it is the only one.
    pub fn retire_oldest(&mut self) -> Arc<Segment> {
        assert!(self.segments.len() > 1, "the open segment is never freed");
        self.summary_only.remove(&self.oldest_segment());
        self.segments.pop_front().expect("there are two")
    }
}
