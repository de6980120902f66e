//! The keeper thread. It runs the log's upkeep whenever a segment is sealed or emptied.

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
    while shared.keeper_may_go_on(busy) {
        busy = upkeep.step(&mut shared).context(STOPPED)?;
        if let Ok(disk) = rustix::fs::statvfs(folder) {
            Shared::with_engine(shared, |engine| {
                engine.set_disk_space(disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize)
            });
        }
    }
    Ok(())
}
