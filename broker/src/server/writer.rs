//! The writer thread. It has no timer: the next frame gathers while this one syncs.

use std::time::Duration;

use anyhow::Context;
use keelmq_storage::Writer;

use super::shared_engine::SharedEngine;

/// After so long without a frame, a closing frame marks the last one as synced. Damage to that frame can then no
/// longer pass for a torn write, which a start would cut.
const CLOSE_AFTER: Duration = Duration::from_millis(50);

const STOPPED: &str = "the broker stopped, because it can confirm nothing more. What it confirmed is safe. \
                       Check the disk, and start it again";

pub fn run(engine: &SharedEngine, mut writer: Writer) -> anyhow::Result<()> {
    loop {
        let frame = match engine.next_frame_within(CLOSE_AFTER) {
            Some(frame) => frame,
            None => {
                let closed = engine
                    .health
                    .watch_write(engine.uptime(), || writer.close());
                closed.context(STOPPED)?;
                let Some(frame) = engine.next_frame() else {
                    return Ok(());
                };
                frame
            }
        };
        let began = engine.uptime();
        let written = engine.health.watch_write(began, || writer.write(frame));
        engine.report_sync(written.context(STOPPED)?, engine.uptime() - began);
    }
}

/// The writer of a group's leader. A frame counts as synced once a majority has synced it.
pub fn replicate(engine: &SharedEngine) -> anyhow::Result<()> {
    let term = engine.term().context("only a leader replicates")?;
    while let Some(frame) = engine.next_frame() {
        let began = engine.uptime();
        let proposing = term.leadership.propose(frame);
        let committed = engine
            .health
            .watch_write(began, || term.runtime.block_on(proposing));
        let Ok(position) = committed else {
            // Nobody may wait for a sync that will not come.
            engine.close_log();
            break;
        };
        engine.report_sync(position, engine.uptime() - began);
    }
    Ok(())
}
