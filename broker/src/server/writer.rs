//! The writer thread. It has no timer: the next frame gathers while this one syncs.

use anyhow::Context;
use keelmq_storage::Writer;

use super::shared::Shared;

const STOPPED: &str = "the broker stopped, because it can confirm nothing more. What it confirmed is safe. \
                       Check the disk, and start it again";

pub fn run(shared: &Shared, mut writer: Writer) -> anyhow::Result<()> {
    let mut synced = None;
    while let Some(frame) = shared.next_frame(synced) {
        synced = Some(writer.write(frame).context(STOPPED)?);
    }
    writer.close().context(STOPPED)
}
