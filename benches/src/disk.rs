//! The disk's own rate: a write and an fdatasync, over and over, with no broker.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

const LENGTH: Duration = Duration::from_millis(700);
const FILE_BYTES: usize = 64 << 20;

/// Syncs a second.
#[derive(Debug, Clone, Copy)]
pub struct DiskRates {
    pub append_4k: f64,
    pub overwrite_4k: f64,
    pub overwrite_1m: f64,
}

pub fn measure(scratch: &Path) -> anyhow::Result<DiskRates> {
    let append_4k = rate(&tempfile::tempfile_in(scratch)?, 4 << 10)?;
    let written = tempfile::tempfile_in(scratch)?;
    (0..FILE_BYTES).step_by(4096).try_for_each(|offset| written.write_all_at(&[1; 4096], offset as u64))?;
    written.sync_all()?;
    Ok(DiskRates {
        append_4k,
        overwrite_4k: rate(&written, 4 << 10)?,
        overwrite_1m: rate(&written, 1 << 20)?,
    })
}

fn rate(file: &File, size: usize) -> std::io::Result<f64> {
    let (block, started, mut syncs) = (vec![7; size], Instant::now(), 0);
    while started.elapsed() < LENGTH {
        file.write_all_at(&block, (syncs * size % FILE_BYTES) as u64)?;
        file.sync_data()?;
        syncs += 1;
    }
    Ok(syncs as f64 / started.elapsed().as_secs_f64())
}
