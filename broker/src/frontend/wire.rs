//! A connection's socket, and the bytes that have been read from it.

use std::time::Duration;

use bytes::Buf;
use keelmq_protocol::{DecodeError, Decoder, Frame, Outbound, Piece, ReadBuffer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_util::codec::Decoder as _;

/// How long a closing connection gets for its last answers, and then for the peer's own close.
pub const LINGER: Duration = Duration::from_secs(2);

pub trait Socket: AsyncRead + AsyncWrite + Send {}

impl<S: AsyncRead + AsyncWrite + Send> Socket for S {}

pub struct Wire<S> {
    pub reading: ReadHalf<S>,
    pub writing: WriteHalf<S>,
    pub input: ReadBuffer,
}

impl<S: Socket> Wire<S> {
    pub fn new(socket: S) -> Self {
        let (reading, writing) = tokio::io::split(socket);
        Self {
            reading,
            writing,
            input: ReadBuffer::default(),
        }
    }

    /// Adds to the input. Zero is the end of the stream.
    pub async fn read_more(&mut self) -> std::io::Result<usize> {
        self.input.read_from(&mut self.reading).await
    }

    /// Reads one frame of at most `limit` bytes. None is the end of the stream.
    pub async fn next_frame<F: Frame>(
        &mut self,
        limit: u32,
    ) -> Result<Option<Piece<F>>, DecodeError> {
        let mut decoder = Decoder::new(limit, limit as usize);
        loop {
            if let Some(piece) = decoder.decode(&mut self.input.bytes)? {
                return Ok(Some(piece));
            }
            if self.read_more().await? == 0 {
                return decoder.decode_eof(&mut self.input.bytes);
            }
        }
    }

    pub async fn close_with(self, number: u64, frame: &(impl Frame + Sync)) {
        let mut last = Outbound::default();
        last.push_start(number, frame, 0);
        self.close(last).await;
    }

    /// Sends the last frames. Closing with input unread would reset the connection, and the peer
    /// might then lose them, so the input is drained for a moment.
    pub async fn close(mut self, mut last: Outbound) {
        let closing = async {
            while last.has_remaining() {
                self.writing.write_buf(&mut last).await?;
            }
            self.writing.shutdown().await?;
            while self.reading.read(&mut [0; 1024]).await? > 0 {}
            std::io::Result::Ok(())
        };
        _ = tokio::time::timeout(LINGER, closing).await;
    }
}
