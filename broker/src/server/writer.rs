//! The writer thread. It has no timer: the next frame gathers while this one syncs.

use std::time::{Duration, Instant};

use anyhow::Context;
use keelmq_storage::Writer;

use super::busy_poll;
use super::shared_engine::SharedEngine;

/// A client that waits for each put sends the next within this time. While frames come so quickly, the
/// writer stays awake between them, because waking an idle core costs a good part of a sync.
const STAY_AWAKE: Duration = Duration::from_micros(300);

/// After so long without a frame, a closing frame marks the last one as synced. Damage to that frame can then no
/// longer pass for a torn write, which a start would cut.
const CLOSE_AFTER: Duration = Duration::from_millis(50);

const STOPPED: &str = "the broker stopped, because it can confirm nothing more. What it confirmed is safe. \
                       Check the disk, and start it again";

pub fn run(engine: &SharedEngine, mut writer: Writer) -> anyhow::Result<()> {
    let mut idle_since = Instant::now();
    let mut frames_come_quickly = false;
    let mut last_sync_took = Duration::MAX;
    loop {
        while frames_come_quickly && !engine.is_write_wanted() && idle_since.elapsed() < STAY_AWAKE
        {
            std::thread::yield_now();
        }
        if !engine.wait_for_frame(CLOSE_AFTER) {
            let closed = engine
                .health
                .watch_write(engine.uptime(), || writer.close());
            closed.context(STOPPED)?;
        }
        let Some(frame) = engine.next_frame() else {
            return writer.close().context(STOPPED);
        };
        frames_come_quickly = idle_since.elapsed() < STAY_AWAKE;
        let began = engine.uptime();
        if frames_come_quickly && last_sync_took < busy_poll::LENGTH {
            engine.busy_poll.begin(began);
        }
        let written = engine.health.watch_write(began, || writer.write(frame));
        let synced_to = written.context(STOPPED)?;
        last_sync_took = engine.uptime() - began;
        engine.report_sync(synced_to, last_sync_took);
        idle_since = Instant::now();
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
