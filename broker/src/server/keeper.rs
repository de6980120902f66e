//! The keeper thread: frees empty segments, compacts the oldest, and keeps spares ready.

use std::collections::BTreeSet;

use anyhow::Context;
use keelmq_protocol::encoding;
use keelmq_storage::{Error, Extent, Keeper, Pinned};

use super::shared::Shared;
use crate::engine::{Engine, Subject};
use crate::journal::Record;

/// One step of compaction holds the lock for at most so many records, and copies about so many bytes.
const STEP_RECORDS: usize = 1024;
const STEP_BYTES: u32 = 1 << 20;

pub fn run(shared: &Shared, keeper: Keeper) -> anyhow::Result<()> {
    let mut work = Work { shared, keeper, disk_full: false, stuck: BTreeSet::new() };
    let mut busy = true;
    while shared.keeper_may_go_on(busy) {
        busy = work.step().context(
            "the broker stopped, because it cannot maintain its log. Check the disk, and start it again",
        )?;
    }
    Ok(())
}

struct Work<'a> {
    shared: &'a Shared,
    keeper: Keeper,
    disk_full: bool,
    /// The segments that cannot be emptied, because part of them is unreadable.
    stuck: BTreeSet<u32>,
}

impl Work<'_> {
    /// Returns whether more may be left to do.
    fn step(&mut self) -> Result<bool, Error> {
        // Freeing comes first, so that the reserve is refilled by recycling where it can be.
        if let Some(retired) = self.shared.with_engine(Engine::retire_empty_segments) {
            if !self.shared.wait_for_sync() {
                return Ok(false);
            }
            self.keeper.free(retired)?;
        }
        self.check_space()?;
        let compacted = self.hollow_if_due()? || self.compact_if_due();
        match self.keeper.tend() {
            Err(error) if error.is_disk_full() || matches!(error, Error::Damaged { .. }) => {
                tracing::warn!("{error}");
                Ok(compacted)
            }
            tended => Ok(tended? || compacted),
        }
    }

    fn check_space(&mut self) -> Result<(), Error> {
        let full = !self.keeper.fill_reserve()?;
        self.shared.with_engine(|engine| engine.set_disk_full(full));
        match (std::mem::replace(&mut self.disk_full, full), full) {
            (false, true) => tracing::error!(
                "The disk is full. Puts are refused with 2056 until queues are drained or space is freed."
            ),
            (true, false) => tracing::info!("The disk has room again, and puts are accepted."),
            _ => {}
        }
        Ok(())
    }

    fn hollow_if_due(&mut self) -> Result<bool, Error> {
        let Some(segment) = self.shared.with_engine(|engine| engine.segment_to_hollow(&self.stuck)) else {
            return Ok(false);
        };
        match self.shared.wait_for_sync().then(|| self.keeper.prepare_hollow(segment)) {
            None | Some(Ok(false)) => return Ok(false),
            Some(Ok(true)) => {
                self.keeper.release(self.shared.with_engine(|engine| engine.hollow_out(segment)))?
            }
            Some(Err(error @ Error::Damaged { .. })) => {
                tracing::error!("{error}");
                self.stuck.insert(segment);
            }
            Some(Err(error)) => return Err(error),
        }
        Ok(true)
    }

    fn compact_if_due(&mut self) -> bool {
        let due = self.shared.with_engine(|engine| engine.segment_to_compact(&self.stuck));
        let Some(segment) = due else { return false };
        if let Err(error) = self.compact(segment) {
            tracing::error!("A file of the log stays until its messages are gone, because {error:#}");
            self.stuck.insert(segment);
        }
        true
    }

    fn compact(&mut self, segment: u32) -> anyhow::Result<()> {
        let mut subjects = Vec::new();
        for (extent, fields) in self.keeper.summary(segment)?.records() {
            subjects.extend(Subject::of(&encoding::decode(fields)?).map(|subject| (subject, extent)));
        }
        let (mut left, mut outcome) = (&subjects[..], Ok(()));
        while !left.is_empty() {
            let live = self.shared.with_engine(|engine| pin_next(engine, &mut left));
            let mut copies = Vec::new();
            for (pinned, read) in live.iter().zip(self.shared.reader.read(&live)) {
                match read {
                    Ok(read) => {
                        copies.push((pinned.extent(), encoding::decode::<Record>(&read.fields)?, read.body))
                    }
                    Err(error) => outcome = Err(error.into()),
                }
            }
            if !copies.is_empty() {
                self.shared.with_engine(|engine| {
                    copies
                        .into_iter()
                        .for_each(|(extent, record, body)| engine.copy_forward(extent, record, body))
                });
                if !self.shared.wait_for_sync() {
                    break;
                }
            }
        }
        outcome
    }
}

/// Takes one step's worth from the front of `left`, and pins what is still live.
fn pin_next(engine: &Engine, left: &mut &[(Subject, Extent)]) -> Vec<Pinned> {
    let (mut live, mut bytes) = (Vec::new(), 0);
    for _ in 0..STEP_RECORDS {
        let Some(&(subject, extent)) = left.split_off_first() else { break };
        if let Some(pinned) = engine.pin_if_live(subject, extent) {
            live.push(pinned);
            bytes += extent.length();
        }
        if bytes >= STEP_BYTES {
            break;
        }
    }
    live
}
