//! Gathers frames for one vectored write.
//!
//! Fields and short bodies are copied into one buffer. A long body is sent from where it lies.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::frame::{Frame, HEADER};

/// Below this, a copy costs less than another slice in the write.
const COPY_BELOW: usize = 4096;

/// Bytes that wait for a socket. Write it through its [`Buf`] implementation.
#[derive(Debug, Default)]
pub struct Outbound {
    closed: VecDeque<Bytes>,
    closed_length: usize,
    open: BytesMut,
}

impl Outbound {
    /// Adds a frame and its body.
    ///
    /// # Panics
    /// If the fields take over 64 KiB or the frame over 4 GiB. Callers check what they are given.
    pub fn push(&mut self, number: u64, frame: &impl Frame, body: Bytes) {
        self.push_start(number, frame, body.len());
        self.push_part(body);
    }

    /// Adds a frame whose body of `length` bytes the caller adds next, with [`Self::push_part`].
    pub fn push_start(&mut self, number: u64, frame: &impl Frame, length: usize) {
        let start = self.open.len();
        self.open.put_bytes(0, HEADER);
        frame.encode_fields(&mut self.open);
        let fields = self.open.len() - start - HEADER;
        let mut header = &mut self.open[start..start + HEADER];
        header.put_u32_le(u32::try_from(HEADER + fields + length).expect("the body was checked"));
        header.put_u16_le(frame.kind());
        header.put_u16_le(u16::try_from(fields).expect("the fields were checked"));
        header.put_u64_le(number);
    }

    /// Adds bytes of another protocol.
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.open.extend_from_slice(bytes);
    }

    /// Adds the next part of a body.
    pub fn push_part(&mut self, part: Bytes) {
        if part.len() < COPY_BELOW {
            self.open.extend_from_slice(&part);
            return;
        }
        if !self.open.is_empty() {
            self.closed_length += self.open.len();
            self.closed.push_back(self.open.split().freeze());
        }
        self.closed_length += part.len();
        self.closed.push_back(part);
    }
}

impl Buf for Outbound {
    fn remaining(&self) -> usize {
        self.closed_length + self.open.len()
    }

    fn chunk(&self) -> &[u8] {
        self.closed.front().map_or(&self.open, |first| first)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let chunks = self
            .closed
            .iter()
            .map(|chunk| &chunk[..])
            .chain([&self.open[..]]);
        let mut filled = 0;
        for (slice, chunk) in slices
            .iter_mut()
            .zip(chunks.filter(|chunk| !chunk.is_empty()))
        {
            *slice = IoSlice::new(chunk);
            filled += 1;
        }
        filled
    }

    fn advance(&mut self, mut count: usize) {
        while let Some(first) = self.closed.front_mut() {
            let step = count.min(first.len());
            first.advance(step);
            self.closed_length -= step;
            count -= step;
            if !first.is_empty() {
                return;
            }
            self.closed.pop_front();
        }
        self.open.advance(count);
    }
}
