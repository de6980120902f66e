//! Reads the records of messages that are on their way out, away from the engine's lock.

use bytes::Bytes;
use keelmq_storage::{Error, Reader};

use crate::compactor::Host;
use crate::engine::Logged;
use crate::journal::{Entry, Envelope, Mark, Record};

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("{0}")]
    Storage(#[from] Error),
    #[error("its body was damaged on disk before compaction moved it")]
    Damaged,
    #[error("it was removed, and its space reused, while it waited for a slow reader")]
    Gone,
    #[error("the broker is stopping")]
    Stopping,
}

impl FetchError {
    /// Whether the message itself is bad. It may be sound if its file could not be opened.
    pub fn is_damage(&self) -> bool {
        !matches!(
            self,
            Self::Gone | Self::Stopping | Self::Storage(Error::Io { action: "open", .. })
        )
    }
}

/// A message's record, or a chunk's, which has no envelope.
pub struct Fetched {
    pub envelope: Option<Box<Envelope>>,
    pub body: Bytes,
}

impl Fetched {
    /// The envelope and body of a record that was logged as a message.
    pub fn into_message(self) -> (Box<Envelope>, Bytes) {
        let envelope = self.envelope.expect("it was logged as a message");
        (envelope, self.body)
    }
}

pub fn decode(record: keelmq_storage::Record) -> Result<Fetched, FetchError> {
    let entry = Entry::decode(&record.fields).map_err(|_| FetchError::Damaged)?;
    if matches!(entry.mark, Mark::Damaged) {
        return Err(FetchError::Damaged);
    }
    let envelope = match entry.record {
        Record::Message { envelope, .. } => Some(Box::new(envelope)),
        _ => None,
    };
    Ok(Fetched {
        envelope,
        body: record.body,
    })
}

/// Blocks for the disk. The results keep the order.
pub fn read(
    host: &mut impl Host,
    reader: &Reader,
    wanted: &[Logged],
) -> Vec<Result<Fetched, FetchError>> {
    let pins: Vec<_> = wanted.iter().map(|record| record.pinned.clone()).collect();
    let results = wanted
        .iter()
        .zip(reader.read(&pins))
        .map(|(record, mut read)| {
            // A file can be reused while a slow reader waits. The record is then read from where compaction moved it.
            while matches!(read, Err(Error::Recycled { .. })) {
                let moved = host
                    .with_engine(|engine| engine.locate(record.subject))
                    .ok_or(FetchError::Gone)?;
                if !host.wait_for(moved.extent().end()) {
                    return Err(FetchError::Stopping);
                }
                read = reader.read(&[moved]).remove(0);
            }
            decode(read?)
        });
    results.collect()
}
