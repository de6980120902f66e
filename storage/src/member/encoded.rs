//! A frame in the form in which it lies on every member's disk, and travels between them.

use bytes::{Buf, Bytes};

use crate::format::{BLOCK, FRAME_HEADER, FrameHeader, Layout, RawRecord};
use crate::position::RECORD_HEADER;
use crate::{Extent, Position};

/// A frame's header and records, without its padding.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EncodedFrame {
    pub(super) header: FrameHeader,
    pub(super) bytes: Bytes,
}

impl EncodedFrame {
    /// Reads the header. [`crate::Frames::is_intact`] tests the checksums.
    pub fn parse(bytes: Bytes) -> Option<Self> {
        let header = FrameHeader::decode_unchecked(&bytes)?;
        (header.length as usize == bytes.len() && !header.is_closing())
            .then_some(Self { header, bytes })
    }

    pub(super) fn is_intact(&self, layout: &Layout) -> bool {
        let start = self.start();
        let salt = layout.salt(start.segment());
        let room = layout.segment_size.bytes().saturating_sub(start.offset());
        if FrameHeader::decode(salt, start, &self.bytes).is_none()
            || self.header.length > layout.segment_size.max_frame()
            || self.header.length + BLOCK > room
        {
            return false;
        }
        let mut offset = FRAME_HEADER;
        while offset < self.header.length {
            match RawRecord::decode(salt, start.plus(offset), &self.bytes[offset as usize..]) {
                Some(record) if record.body_is_intact() => offset += record.extent.length(),
                _ => return false,
            }
        }
        true
    }

    /// Its bytes.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Its place among the log's frames, from 1.
    pub fn index(&self) -> u64 {
        self.header.index
    }

    /// The term of the leader that made it.
    pub fn term(&self) -> u64 {
        self.header.term
    }

    /// Its first byte.
    pub fn start(&self) -> Position {
        self.header.start
    }

    /// The end of its last record.
    pub fn end(&self) -> Position {
        self.start().plus(self.header.length)
    }

    pub(crate) fn next_start(&self) -> Position {
        self.header.next_start()
    }

    /// What it takes on disk.
    pub fn padded_length(&self) -> usize {
        self.bytes.len().next_multiple_of(BLOCK as usize)
    }

    /// The place and the fields of each record.
    pub fn records(&self) -> impl Iterator<Item = (Extent, &[u8])> {
        const CHECKSUMS: usize = 8;
        let mut offset = FRAME_HEADER;
        std::iter::from_fn(move || {
            let record = self.bytes.get(offset as usize..)?;
            let (header, rest) = record.split_at_checked(RECORD_HEADER as usize)?;
            let mut lengths = &header[CHECKSUMS..];
            let extent = Extent {
                start: self.start().plus(offset),
                body_length: lengths.get_u32_le(),
                fields_length: lengths.get_u16_le(),
            };
            let (fields, rest) = rest.split_at_checked(extent.fields_length.into())?;
            rest.get(..extent.body_length as usize)?;
            offset += extent.length();
            Some((extent, fields))
        })
    }
}
