//! The bytes of a segment: its header, its frames and their records. Numbers are little-endian.
//!
//! Invariant: every checksum in a frame is seeded with the segment's salt and the offset. So neither
//! a recycled file's old bytes nor a body that holds a copy of a segment passes for a record.

use bytes::{Buf, BufMut, BytesMut};

use crate::position::RECORD_HEADER;
use crate::{Extent, Position};

pub(crate) const VERSION: u32 = 1;
/// Frames start on a multiple of this, so that a torn write cannot damage a synced frame.
pub(crate) const BLOCK: u32 = 4096;
pub(crate) const FRAME_HEADER: u32 = 48;
pub(crate) const MAX_FRAME: u32 = 4 << 20;

const SEGMENT_MAGIC: &[u8; 8] = b"KEELMQSG";

/// The size of every segment of one log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SegmentSize(u32);

impl SegmentSize {
    /// 16 MiB.
    pub const DEFAULT: Self = Self(16 << 20);
    /// 1 MiB.
    pub const MIN: Self = Self(1 << 20);
    /// 256 MiB.
    pub const MAX: Self = Self(256 << 20);

    /// Takes a whole number of mebibytes, from [`Self::MIN`] to [`Self::MAX`].
    pub fn new(bytes: u64) -> Option<Self> {
        let bytes = u32::try_from(bytes).ok()?;
        ((Self::MIN.0..=Self::MAX.0).contains(&bytes) && bytes % Self::MIN.0 == 0)
            .then_some(Self(bytes))
    }

    /// The size in bytes.
    pub fn bytes(self) -> u32 {
        self.0
    }

    /// The longest body of one record.
    pub fn max_body(self) -> u32 {
        self.max_frame() / 4
    }

    pub(crate) fn max_frame(self) -> u32 {
        MAX_FRAME.min(self.0 / 4)
    }
}

/// What never changes in one log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Layout {
    pub identity: [u8; 16],
    /// Seeds the checksums. Clients never see it, since they could otherwise forge a frame inside a
    /// body.
    pub secret: u32,
    pub segment_size: SegmentSize,
}

impl Layout {
    /// A CRC is one-to-one on four bytes, so no two segments share a salt.
    pub fn salt(&self, segment: u32) -> u32 {
        checksum(self.secret, &segment.to_le_bytes())
    }

    pub fn segment_header(&self, segment: u32) -> BytesMut {
        let mut header = aligned(BLOCK as usize);
        header.put_slice(SEGMENT_MAGIC);
        header.put_u32_le(VERSION);
        header.put_slice(&self.identity);
        header.put_u32_le(segment);
        header.put_u32_le(self.salt(segment));
        header.put_u32_le(checksum(0, &header));
        header.resize(BLOCK as usize, 0);
        header
    }
}

pub(crate) fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    hasher.update(bytes);
    hasher.finalize()
}

/// An empty buffer that starts on a block boundary, as a direct write needs.
pub(crate) fn aligned(capacity: usize) -> BytesMut {
    let mut buffer = BytesMut::with_capacity(capacity + BLOCK as usize);
    align(&mut buffer);
    buffer
}

/// Moves the start of an empty buffer up to a block boundary.
pub(crate) fn align(buffer: &mut BytesMut) {
    let padding = buffer.as_ptr().addr().wrapping_neg() % BLOCK as usize;
    buffer.put_bytes(0, padding);
    buffer.advance(padding);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FrameHeader {
    pub start: Position,
    /// Of the header and the records, without the padding. A closing frame has no records.
    pub length: u32,
    pub index: u64,
    /// The Raft term of the leader that made it. A single broker writes 0.
    pub term: u64,
    /// The highest position known to be synced when this frame was written.
    pub synced: u64,
}

impl FrameHeader {
    pub fn is_closing(&self) -> bool {
        self.length == FRAME_HEADER
    }

    pub fn encode(&self, salt: u32, out: &mut BytesMut) {
        let start = out.len();
        out.put_u64_le(self.start.to_bits());
        out.put_u64_le(self.index);
        out.put_u64_le(self.term);
        out.put_u64_le(self.synced);
        out.put_u32_le(self.length);
        out.put_bytes(0, 8);
        out.put_u32_le(checksum(salt ^ self.start.offset(), &out[start..]));
    }

    /// Reads the header that belongs at `start`, from a block.
    pub fn decode(salt: u32, start: Position, block: &[u8]) -> Option<Self> {
        let (fields, mut sum) = block
            .get(..FRAME_HEADER as usize)?
            .split_at(FRAME_HEADER as usize - 4);
        let intact = checksum(salt ^ start.offset(), fields) == sum.get_u32_le();
        Self::decode_unchecked(block).filter(|header| intact && header.start == start)
    }

    /// Reads a header without testing its checksum.
    pub fn decode_unchecked(block: &[u8]) -> Option<Self> {
        let mut fields = block.get(..FRAME_HEADER as usize)?;
        let header = Self {
            start: Position::from_bits(fields.get_u64_le()),
            index: fields.get_u64_le(),
            term: fields.get_u64_le(),
            synced: fields.get_u64_le(),
            length: fields.get_u32_le(),
        };
        (FRAME_HEADER..=MAX_FRAME)
            .contains(&header.length)
            .then_some(header)
    }

    /// Where the next frame of the same segment starts.
    pub fn next_start(&self) -> Position {
        self.start.plus(self.length.next_multiple_of(BLOCK))
    }

    /// Whether a block that fails [`Self::decode`] was once this frame, and not older bytes.
    pub fn is_remnant(start: Position, index: u64, mut block: &[u8]) -> bool {
        let found_start = block.get_u64_le();
        let found_index = block.get_u64_le();
        found_start == start.to_bits() || found_index == index
    }
}

/// Appends a record: the fields' checksum, the body's, both lengths, the fields and the body.
pub(crate) fn encode_record(
    salt: u32,
    offset: u32,
    fields: &[u8],
    body: &[u8],
    out: &mut BytesMut,
) {
    let seed = salt ^ offset;
    let start = out.len();
    out.put_u32_le(0);
    out.put_u32_le(checksum(seed, body));
    out.put_u32_le(body.len() as u32);
    out.put_u16_le(fields.len() as u16);
    out.put_slice(fields);
    let sum = checksum(seed, &out[start + 4..]);
    out[start..start + 4].copy_from_slice(&sum.to_le_bytes());
    out.put_slice(body);
}

/// A record whose lengths and fields passed their checksum.
pub(crate) struct RawRecord<'a> {
    pub extent: Extent,
    pub fields: &'a [u8],
    pub body: &'a [u8],
    seed: u32,
    body_checksum: u32,
}

impl<'a> RawRecord<'a> {
    /// Reads the record that belongs at `start`, from the front of `bytes`.
    pub fn decode(salt: u32, start: Position, bytes: &'a [u8]) -> Option<Self> {
        let seed = salt ^ start.offset();
        let (mut header, rest) = bytes.split_at_checked(RECORD_HEADER as usize)?;
        let sum = header.get_u32_le();
        let body_checksum = header.get_u32_le();
        let extent = Extent {
            start,
            body_length: header.get_u32_le(),
            fields_length: header.get_u16_le(),
        };
        let (fields, rest) = rest.split_at_checked(extent.fields_length.into())?;
        let body = rest.get(..extent.body_length as usize)?;
        let covered = &bytes[4..RECORD_HEADER as usize + fields.len()];
        (checksum(seed, covered) == sum).then_some(Self {
            extent,
            fields,
            body,
            seed,
            body_checksum,
        })
    }

    pub fn body_is_intact(&self) -> bool {
        checksum(self.seed, self.body) == self.body_checksum
    }
}
