//! Replays a segment at a start on two threads. Decoding its records takes about as long as applying them.

use std::sync::Arc;
use std::sync::mpsc::{channel, sync_channel};
use std::thread::Builder;

use keelmq_protocol::encoding::Malformed;
use keelmq_storage::{Extent, Summary};

use crate::engine::Replica;
use crate::journal::{Entry, Record};

/// The records that pass between the threads at once, and the batches that may wait. Together they fit a core's cache.
const BATCH: usize = 128;
const WAITING: usize = 4;

type Batch = Vec<(Extent, Result<Entry, Malformed>)>;

pub fn replay_segment(replica: &mut Replica, segment: &Summary) -> Result<(), (Extent, String)> {
    std::thread::scope(|scope| {
        let (send_full, full) = sync_channel(WAITING);
        let (send_empty, empty) = channel::<Batch>();
        let decode = move || {
            let mut records = segment.records();
            loop {
                let mut batch = empty.try_recv().unwrap_or_default();
                decode_into(&mut batch, records.by_ref().take(BATCH));
                if batch.is_empty() || send_full.send(batch).is_err() {
                    return;
                }
            }
        };
        if Builder::new().spawn_scoped(scope, decode).is_err() {
            return segment.replay(|extent, fields| replica.apply(extent, fields));
        }
        for mut batch in full {
            for (extent, decoded) in batch.drain(..) {
                let entry = decoded.map_err(|error| (extent, error.to_string()))?;
                replica
                    .apply_decoded(extent, entry)
                    .map_err(|why| (extent, why))?;
            }
            _ = send_empty.send(batch);
        }
        Ok(())
    })
}

/// Neighbours share their user's name. Memory that one thread allocates and another frees is slow for both.
fn decode_into<'a>(batch: &mut Batch, records: impl Iterator<Item = (Extent, &'a [u8])>) {
    batch.extend(records.map(|(extent, fields)| (extent, Entry::decode(fields))));
    let mut last_user = Arc::<str>::default();
    for (_, decoded) in batch {
        if let Ok(Entry {
            record: Record::Message { envelope, .. },
            ..
        }) = decoded
        {
            if envelope.user == last_user {
                envelope.user = Arc::clone(&last_user);
            } else {
                last_user = Arc::clone(&envelope.user);
            }
        }
    }
}
