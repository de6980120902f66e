//! The log's upkeep, a step at a time: frees empty segments, compacts, and keeps spares ready.

use std::collections::BTreeSet;

use keelmq_storage::{Error, Extent, Keeper, Pinned, Reader};

use crate::engine::{Engine, Subject};
use crate::journal::Entry;

/// One step of compaction holds the lock for at most so many records, and copies about so many bytes.
const STEP_RECORDS: usize = 1024;
const STEP_BYTES: u32 = 256 << 10;

/// What upkeep needs of the broker around it. Other work may happen before and after each call.
pub trait Host {
    fn with_engine<T>(&mut self, work: impl FnOnce(&mut Engine) -> T) -> T;
    /// Returns once everything logged so far is durable. False means that the log is closing.
    fn wait_for_sync(&mut self) -> bool;
}

pub struct Upkeep {
    reader: Reader,
    keeper: Keeper,
    disk_full: bool,
    /// The segments that cannot be emptied, because part of them is unreadable.
    stuck: BTreeSet<u32>,
}

impl Upkeep {
    pub fn new(keeper: Keeper, reader: Reader) -> Self {
        Self { reader, keeper, disk_full: false, stuck: BTreeSet::new() }
    }

    /// Returns whether more may be left to do.
    pub fn step(&mut self, host: &mut impl Host) -> Result<bool, Error> {
        // Freeing comes first, so that the reserve is refilled by recycling where it can be.
        if let Some(retired) = host.with_engine(Engine::retire_empty_segments) {
            if !host.wait_for_sync() {
                return Ok(false);
            }
            self.keeper.free(retired)?;
        }
        self.check_space(host)?;
        let compacted = self.hollow_if_due(host)? || self.compact_if_due(host);
        match self.keeper.tend() {
            Err(error) if error.is_disk_full() || matches!(error, Error::Damaged { .. }) => {
                tracing::warn!("{error}");
                Ok(compacted)
            }
            tended => Ok(tended? || compacted),
        }
    }

    fn check_space(&mut self, host: &mut impl Host) -> Result<(), Error> {
        let full = !self.keeper.fill_reserve()?;
        host.with_engine(|engine| engine.set_disk_full(full));
        match (std::mem::replace(&mut self.disk_full, full), full) {
            (false, true) => tracing::error!(
                "The disk is full. Puts are refused with 2056 until queues are drained or space is freed."
            ),
            (true, false) => tracing::info!("The disk has room again, and puts are accepted."),
            _ => {}
        }
        Ok(())
    }

    fn hollow_if_due(&mut self, host: &mut impl Host) -> Result<bool, Error> {
        let Some(segment) = host.with_engine(|engine| engine.segment_to_hollow(&self.stuck)) else {
            return Ok(false);
        };
        match host.wait_for_sync().then(|| self.keeper.prepare_hollow(segment)) {
            None | Some(Ok(false)) => return Ok(false),
            Some(Ok(true)) => self.keeper.release(host.with_engine(|engine| engine.hollow_out(segment)))?,
            Some(Err(error @ Error::Damaged { .. })) => {
                tracing::error!("{error}");
                self.stuck.insert(segment);
            }
            Some(Err(error)) => return Err(error),
        }
        Ok(true)
    }

    fn compact_if_due(&mut self, host: &mut impl Host) -> bool {
        let due = host.with_engine(|engine| engine.segment_to_compact(&self.stuck));
        let Some(segment) = due else { return false };
        if let Err(error) = self.compact(host, segment) {
            tracing::error!("A file of the log stays until its messages are gone, because {error:#}");
            self.stuck.insert(segment);
        }
        true
    }

    fn compact(&mut self, host: &mut impl Host, segment: u32) -> anyhow::Result<()> {
        let mut subjects = Vec::new();
        for (extent, fields) in self.keeper.summary(segment)?.records() {
            subjects.extend(Subject::of(&Entry::decode(fields)?.record).map(|subject| (subject, extent)));
        }
        let (mut left, mut outcome) = (&subjects[..], Ok(()));
        while !left.is_empty() {
            let live = host.with_engine(|engine| pin_next(engine, &mut left));
            let mut copies = Vec::new();
            for (pinned, read) in live.iter().zip(self.reader.read(&live)) {
                match read {
                    Ok(read) => {
                        copies.push((pinned.extent(), Entry::decode(&read.fields)?.record, read.body))
                    }
                    Err(error) => outcome = Err(error.into()),
                }
            }
            if !copies.is_empty() {
                host.with_engine(|engine| {
                    copies
                        .into_iter()
                        .for_each(|(extent, record, body)| engine.copy_forward(extent, record, body))
                });
                if !host.wait_for_sync() {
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
