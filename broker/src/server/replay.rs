//! Replays a segment at a start on two threads. Decoding its records takes about as long as applying them.

use std::sync::mpsc::sync_channel;

use keelmq_storage::{Extent, Summary};

use crate::engine::Replica;
use crate::journal::Entry;

/// The records that pass between the threads at once, and the batches that may wait. Together they fit a core's cache.
const BATCH: usize = 256;
const WAITING: usize = 4;

pub fn replay_segment(replica: &mut Replica, segment: &Summary) -> Result<(), (Extent, String)> {
    std::thread::scope(|scope| {
        let (sender, batches) = sync_channel(WAITING);
        scope.spawn(move || {
            let mut records = segment
                .records()
                .map(|(extent, fields)| (extent, Entry::decode(fields)));
            loop {
                let mut batch = Vec::with_capacity(BATCH);
                batch.extend(records.by_ref().take(BATCH));
                if batch.is_empty() || sender.send(batch).is_err() {
                    return;
                }
            }
        });
        for (extent, decoded) in batches.into_iter().flatten() {
            let entry = decoded.map_err(|error| (extent, error.to_string()))?;
            replica
                .apply_decoded(extent, entry)
                .map_err(|why| (extent, why))?;
        }
        Ok(())
    })
}
