//! The keeper thread. It runs the log's upkeep whenever a segment is sealed or emptied.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Context;
use keelmq_storage::Keeper;

use super::shared::Shared;
use crate::engine::Engine;
use crate::upkeep::{Host, Upkeep};

const STOPPED: &str =
    "the broker stopped, because it cannot maintain its log. Check the disk, and start it again";

impl Host for &Shared {
    fn with_engine<T>(&mut self, work: impl FnOnce(&mut Engine) -> T) -> T {
        Shared::with_engine(self, work)
    }

    fn wait_for_sync(&mut self) -> bool {
        Shared::wait_for_sync(self)
    }
}

pub fn run(mut shared: &Shared, keeper: Keeper, folder: &Path) -> anyhow::Result<()> {
    let (mut upkeep, mut busy) = (Upkeep::new(keeper, shared.reader.clone()), true);
    let identity = || std::fs::metadata(folder.join("manifest")).map(|file| (file.dev(), file.ino())).ok();
    let original = identity();
    while shared.keeper_may_go_on(busy) {
        // Writes to files that have lost their names succeed, and survive nothing.
        let fault = (original.is_some() && identity() != original).then(|| {
            format!(
                "{} is gone, or was replaced. Put it back, or restore a backup and restart.",
                folder.display()
            )
        });
        if shared.vitals.note_log_fault(&fault) {
            fault.iter().for_each(|fault| tracing::error!("{fault}"));
            Shared::with_engine(shared, |engine| engine.set_log_fault(fault.clone()));
        }
        if fault.is_some() {
            busy = false;
            continue;
        }
        busy = upkeep.step(&mut shared).context(STOPPED)?;
        if let Ok(disk) = rustix::fs::statvfs(folder) {
            Shared::with_engine(shared, |engine| {
                engine.set_disk_space(disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize)
            });
        }
    }
    Ok(())
}
