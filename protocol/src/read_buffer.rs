//! A socket's input. It starts small, since most connections are quiet, and grows with a busy one.

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt};

const SMALLEST: usize = 8 << 10;
const LARGEST: usize = 256 << 10;

/// The bytes that have been read and not yet decoded.
#[derive(Debug, Default)]
pub struct ReadBuffer {
    /// What a [`crate::Decoder`] takes from.
    pub bytes: BytesMut,
    read_size: usize,
}

impl ReadBuffer {
    /// Reads once, and returns how many bytes came. Zero is the end of the stream. It is safe to cancel.
    ///
    /// It makes room only when it is polled. `select!` builds the future of a disabled branch too, and room that is
    /// made while input is still undecoded doubles the buffer.
    pub async fn read_from(
        &mut self,
        source: &mut (impl AsyncRead + Unpin),
    ) -> std::io::Result<usize> {
        if self.bytes.capacity() - self.bytes.len() < SMALLEST / 4 {
            self.bytes.reserve(self.read_size.max(SMALLEST));
        }
        let count = source.read_buf(&mut self.bytes).await?;
        // A read that filled the buffer suggests that more was waiting, so the next buffer is larger.
        if self.bytes.len() == self.bytes.capacity() {
            self.read_size = (2 * self.read_size).clamp(SMALLEST, LARGEST);
        }
        Ok(count)
    }
}

#[tokio::test]
async fn a_sender_that_is_always_ahead_does_not_grow_the_buffer() {
    const FRAME: usize = 100_000;
    let (mut input, mut source) = (ReadBuffer::default(), tokio::io::repeat(0));
    for _ in 0..200 {
        while input.bytes.len() < FRAME {
            input.read_from(&mut source).await.unwrap();
        }
        drop(input.bytes.split_to(FRAME));
        drop(input.read_from(&mut source));
        assert!(
            input.bytes.capacity() <= 4 * LARGEST,
            "{}",
            input.bytes.capacity()
        );
    }
}
