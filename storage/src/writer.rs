//! Group commit: one frame is one write and one sync, or three of each if it is long.
//!
//! Invariant: a position is returned only after its bytes are durable, and a frame is written only
//! after the one before it is. So any intact frame shows all earlier ones as synced.
//!
//! A failed write closes the log until restart: the kernel may have dropped the pages, so a second
//! try could succeed with the data gone.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::Builder;

use bytes::Bytes;

use crate::cache::Arenas;
use crate::disk::File;
use crate::files::{OrFail, damaged};
use crate::format::{BLOCK, FRAME_HEADER, FrameHeader, aligned};
use crate::shared::Files;
use crate::summary::SummaryBuilder;
use crate::{EncodedFrame, Error, Frame, Position, ballast};

/// The most unwritten summaries that stay in memory. The segment manager builds any others again from their segments.
const SUMMARIES_IN_MEMORY: usize = 4;

/// Writes the frames of one [`crate::Tail`], in order.
pub struct Writer {
    files: Arc<Files>,
    file: Box<dyn File>,
    /// Where the next frame goes, unless it starts a new segment.
    next: Position,
    next_index: u64,
    summary: SummaryBuilder,
    arenas: Arenas,
    failed: bool,
}

impl Writer {
    pub(crate) fn new(
        files: Arc<Files>,
        file: Box<dyn File>,
        next: Position,
        next_index: u64,
        summary: SummaryBuilder,
    ) -> Self {
        let arenas = Arenas::new(files.layout.segment_size);
        Self {
            files,
            file,
            next,
            next_index,
            summary,
            arenas,
            failed: false,
        }
    }

    /// Makes a frame durable, and returns the position up to which the log is now synced.
    pub fn write(&mut self, frame: Frame) -> Result<Position, Error> {
        self.unless_failed(|writer| {
            if frame.start.segment() != writer.next.segment() {
                writer.roll()?;
            }
            writer.write_frame(&frame)?;
            Ok(frame.start.plus(frame.length))
        })
    }

    /// Writes a closing frame, which shows the last frame as synced: damage to that frame is then
    /// reported, and not taken for a torn write. The next frame overwrites it.
    pub fn close(&mut self) -> Result<(), Error> {
        self.unless_failed(Self::write_closing_frame)
    }

    fn unless_failed<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.failed {
            return Err(Error::Closed);
        }
        let result = work(self);
        self.failed = result.is_err();
        result
    }

    /// Where the next frame goes, unless it starts a new segment, and that frame's index.
    pub(crate) fn next(&self) -> (Position, u64) {
        (self.next, self.next_index)
    }

    /// Makes frames durable with one write. They lie in one segment, and fit into the largest frame together.
    ///
    /// A power cut can keep a later one of them and lose an earlier one. So a caller that gives more than one must
    /// have recorded a cut before the first.
    pub(crate) fn write_encoded(&mut self, frames: &[EncodedFrame]) -> Result<(), Error> {
        self.unless_failed(|writer| {
            let Some(start) = frames.first().map(EncodedFrame::start) else {
                return Ok(());
            };
            if start == Position::new(writer.next.segment() + 1, BLOCK) {
                writer.roll()?;
            }
            let length = frames.iter().map(EncodedFrame::padded_length).sum();
            let buffer = writer.arenas.with_room_for(length, &writer.files.cache);
            let mut next = (writer.next, writer.next_index);
            for frame in frames {
                if (frame.start(), frame.index()) != next {
                    let what = "the leader's next frame does not belong here";
                    return Err(damaged(&*writer.files.disk, next.0, what));
                }
                buffer.extend_from_slice(frame.bytes());
                buffer.resize(buffer.len().next_multiple_of(BLOCK as usize), 0);
                for (extent, fields) in frame.records() {
                    writer.summary.add(extent, fields);
                }
                next = (frame.next_start(), next.1 + 1);
            }
            let blocks = buffer.split().freeze();
            writer.write_blocks(&blocks)?;
            writer.advance(blocks, frames.len() as u64);
            Ok(())
        })
    }

    fn write_frame(&mut self, frame: &Frame) -> Result<(), Error> {
        assert_eq!(
            frame.start, self.next,
            "frames are written in the order that they were taken"
        );
        let salt = self.files.layout.salt(frame.start.segment());
        let padded = frame.length.next_multiple_of(BLOCK) as usize;
        let buffer = self.arenas.with_room_for(padded, &self.files.cache);
        let mut encoding = frame.begin_encoding(salt, self.next_index, 0, buffer);
        let mut note = |extent, fields: &[u8]| self.summary.add(extent, fields);
        let write = |blocks: &[u8], offset: u32| {
            write_at(
                &self.files,
                &*self.file,
                &blocks[offset as usize..],
                self.next.plus(offset),
            )
        };
        let head = self.files.layout.segment_size.max_frame() / 8;
        let blocks = if frame.length < 4 * head {
            encoding.finish(buffer, note);
            buffer.resize(padded, 0);
            write(buffer, 0)?;
            buffer.split()
        } else {
            // The disk would be idle while a long frame is copied, so its head is written while a thread copies the rest.
            encoding.advance_to(head, buffer, &mut note);
            let mut blocks = buffer.split_to(head as usize);
            std::thread::scope(|scope| {
                // If no thread can be started, the rest is copied below.
                _ = Builder::new().spawn_scoped(scope, || encoding.finish(buffer, &mut note));
                write(&blocks, BLOCK)
            })?;
            encoding.finish(buffer, note);
            buffer.resize(padded - blocks.len(), 0);
            blocks.unsplit(buffer.split());
            write(&blocks, head)?;
            // The header goes last, so that a process which is killed meanwhile leaves no torn frame.
            write(&blocks[..BLOCK as usize], 0)?;
            blocks
        };
        self.advance(blocks.freeze(), 1);
        Ok(())
    }

    /// `blocks` come from the newest arena, and hold `count` frames that are now durable.
    fn advance(&mut self, blocks: Bytes, count: u64) {
        let length = blocks.len() as u32;
        self.arenas.publish(self.next, blocks, &self.files.cache);
        let typical = self.files.typical_frame.load(Ordering::Relaxed);
        self.files
            .typical_frame
            .store(typical - typical / 8 + length / 8, Ordering::Relaxed);
        self.next = self.next.plus(length);
        self.next_index += count;
    }

    fn write_closing_frame(&mut self) -> Result<(), Error> {
        let mut block = aligned(BLOCK as usize);
        let header = FrameHeader {
            start: self.next,
            length: FRAME_HEADER,
            index: self.next_index,
            term: 0,
            synced: self.next.to_bits(),
        };
        header.encode(self.files.layout.salt(self.next.segment()), &mut block);
        block.resize(BLOCK as usize, 0);
        self.write_blocks(&block)
    }

    fn write_blocks(&self, blocks: &[u8]) -> Result<(), Error> {
        write_at(&self.files, &*self.file, blocks, self.next)
    }

    /// Seals this segment. The manifest names the next one before any frame goes into it.
    fn roll(&mut self) -> Result<(), Error> {
        self.write_closing_frame()?;
        let Files {
            disk,
            layout,
            pool,
            manifest,
            unsummarised,
            ..
        } = &*self.files;
        let sealed = self.next.segment();
        self.file = pool.lock().take(&**disk, layout, sealed + 1)?;
        manifest.lock().update(&**disk, |span| {
            span.last = sealed + 1;
            span.last_index = self.next_index;
        })?;
        self.next = Position::new(sealed + 1, BLOCK);

        let summary = std::mem::take(&mut self.summary).finish(sealed);
        let mut unsummarised = unsummarised.lock();
        let in_memory = (unsummarised.len() < SUMMARIES_IN_MEMORY).then_some(summary);
        unsummarised.push_back((sealed, in_memory));
        Ok(())
    }
}

fn write_at(files: &Files, file: &dyn File, blocks: &[u8], at: Position) -> Result<(), Error> {
    let disk = &*files.disk;
    ballast::write_durably(disk, file, blocks, at.offset()).or_fail_segment(
        disk,
        "write",
        at.segment(),
    )
}
