//! The state that the writer, the readers and the segment manager of one open log share.

use crate::cache::Cache;
use crate::disk::Disk;
use crate::format::Layout;
use crate::manifest::Manifest;
use crate::pool::Pool;
use crate::scan::summarise;
use crate::segment::OpenSegments;
use crate::{Error, Retention, Summary};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

pub(crate) struct Files {
    pub disk: Arc<dyn Disk>,
    pub layout: Layout,
    pub manifest: Mutex<Manifest>,
    pub pool: Mutex<Pool>,
    /// Sealed segments with no summary on disk, and each one's summary if it is still in memory.
    pub unsummarised: Mutex<VecDeque<(u32, Option<Summary>)>>,
    pub cache: Cache,
    pub open_segments: Mutex<OpenSegments>,
    /// A moving average of the frames' lengths.
    pub typical_frame: AtomicU32,
    /// None for a single broker.
    pub retention: Option<Arc<Retention>>,
}

impl Files {
    /// Builds a sealed segment's summary from the segment itself.
    pub fn summarise(&self, segment: u32) -> Result<Summary, Error> {
        summarise(&*self.disk, &self.layout, segment).inspect_err(|error| {
            if let Some(retention) = &self.retention {
                retention.note_failed_read(segment, error);
            }
        })
    }
}
