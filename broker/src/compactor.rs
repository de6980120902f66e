//! Keeps the log's files in shape, a step at a time: frees empty segments, compacts, and keeps spares ready.
//!
//! Invariant: no step is long, so the engine's count of the spares is never far behind.

use std::collections::VecDeque;
use std::ops::DerefMut;

use bytes::Bytes;
use keelmq_storage::{Error, Extent, Pinned, Position, Reader, SegmentManager, Urgency};

use crate::engine::{Copied, Engine, Lender};
use crate::journal::{Entry, Mark, Record, Subject};

/// One step of compaction holds the lock for at most so many records, and copies about so many bytes.
const STEP_RECORDS: usize = 1024;
const STEP_BYTES: u32 = 256 << 10;
/// One step makes, recycles or deletes at most so many files of each kind.
const STEP_FILES: usize = 4;
/// A record that the disk cannot read is tried in so many steps before it counts as damaged.
const READ_TRIES: u32 = 8;

/// What the compactor needs of the broker around it.
pub trait Host: Lender {
    /// Returns once the log is durable up to `position`. False means that the log is closing.
    fn wait_for(&mut self, position: Position) -> bool;

    /// The same for everything that is logged so far.
    fn wait_for_sync(&mut self) -> bool {
        let position = self.with_engine(Engine::flush);
        self.wait_for(position)
    }
}

/// The compaction of one segment.
struct Pass {
    segment: u32,
    /// The records that may still be live, and are not yet copied.
    left: VecDeque<(Subject, Extent, Bytes)>,
    /// The offset up to which the segment is done.
    done_to: u32,
    /// The steps that a read has failed, since the last one in which all succeeded.
    failed_reads: u32,
}

pub struct Compactor {
    reader: Reader,
    /// In a group, the leader's compactor borrows the manager for one term.
    manager: Box<dyn DerefMut<Target = SegmentManager> + Send>,
    pass: Option<Pass>,
    is_disk_full: bool,
    /// As the engine last gave it.
    urgency: Urgency,
    /// A segment whose records cannot be listed, and why.
    stuck: Option<(u32, String)>,
}

impl Compactor {
    /// Allocates the reserve, as far as the disk allows, and tells the engine what it has.
    pub fn start(
        manager: impl DerefMut<Target = SegmentManager> + Send + 'static,
        reader: Reader,
        engine: &mut Engine,
    ) -> Result<Self, Error> {
        let mut compactor = Self {
            reader,
            manager: Box::new(manager),
            pass: None,
            is_disk_full: false,
            urgency: Urgency::High,
            stuck: None,
        };
        let shared = compactor.manager.review_files()?;
        while compactor.adjust_spares(engine)? {}
        if let Some(segment) = shared {
            engine.seal_segment(segment);
        }
        Ok(compactor)
    }

    /// Zeroes the next spares now, so that this does not slow a new broker's first load.
    pub fn prepare_all(&mut self) -> Result<(), Error> {
        while self.manager.prepare_next()? {}
        Ok(())
    }

    /// Whether the next step can wait a little, so that the disk is free for clients.
    pub fn may_pause(&self) -> bool {
        self.urgency == Urgency::Low
    }

    /// Why the log cannot be compacted, if it cannot.
    pub fn fault(&self) -> Option<&str> {
        self.stuck.as_ref().map(|(_, why)| why.as_str())
    }

    /// Looks for what others have done to the files, such as a snapshot. A few times a second is enough.
    pub fn review_files(&mut self, host: &mut impl Host) -> Result<(), Error> {
        let shared = self.manager.review_files()?;
        self.adjust_spares(host)?;
        if let Some(segment) = shared {
            host.with_engine(|engine| engine.seal_segment(segment));
        }
        Ok(())
    }

    /// Returns whether more is left to do.
    pub fn step(&mut self, host: &mut impl Host) -> Result<bool, Error> {
        // Freeing comes first, so that the reserve is refilled by recycling where it can be.
        if let Some(retired) = host.with_engine(Engine::retire_empty_segments) {
            if !host.wait_for_sync() {
                return Ok(false);
            }
            self.manager.free(retired)?;
        }
        let has_more_files = self.adjust_spares(host)?;
        let has_compacted = self.compact(host);
        let has_prepared = self.manager.prepare_next_if_possible()?;
        Ok(has_more_files || has_compacted || has_prepared)
    }

    /// Recycles, allocates and deletes a few files. Returns whether more are left.
    fn adjust_spares(&mut self, host: &mut impl Lender) -> Result<bool, Error> {
        let plan = host.with_engine(Engine::plan_spares);
        let (manager, keep_through, urgency) = (&mut self.manager, plan.keep_through, plan.urgency);
        self.urgency = urgency;

        let mut has_more = if urgency == Urgency::Short {
            repeat(|| manager.recycle_next(keep_through, urgency))?
                | repeat(|| manager.remove_spare_beyond(keep_through, urgency))?
        } else {
            // A deletion can be slow, and clients may be waiting for compaction's next step.
            manager.recycle_next(keep_through, urgency)?
                || manager.remove_spare_beyond(keep_through, urgency)?
        };

        let mut is_full = false;
        if !has_more {
            has_more = repeat(|| {
                if manager.inventory().last_spare >= plan.wanted_through {
                    return Ok(false);
                }
                // On a full disk, the reserve may take a file that a slow reader has pinned.
                is_full =
                    !manager.add_spare()? && !manager.recycle_next(keep_through, Urgency::Short)?;
                Ok(!is_full)
            })?;
            self.is_disk_full = is_full;
        }
        if is_full && plan.needs_ballast && manager.inventory().last_spare < plan.wanted_through {
            manager.add_spare_from_ballast()?;
        }
        let files = manager.inventory();
        host.with_engine(|engine| engine.set_files(files, self.is_disk_full));
        Ok(has_more)
    }

    /// Copies a few live records of the oldest segment. Returns whether it made progress.
    fn compact(&mut self, host: &mut impl Host) -> bool {
        let (oldest, due, may_compact) = host.with_engine(|engine| {
            (
                engine.oldest_segment(),
                engine.segment_to_compact(),
                engine.may_compact(),
            )
        });
        self.pass.take_if(|pass| pass.segment != oldest);
        self.stuck.take_if(|(segment, _)| *segment != oldest);
        if let Some(segment) = due.filter(|_| self.pass.is_none() && self.stuck.is_none()) {
            // The writer may not have sealed it yet.
            if !host.wait_for_sync() {
                return false;
            }
            match self.begin_pass(segment) {
                Ok(pass) => self.pass = Some(pass),
                Err(error @ Error::Io { action: "open", .. }) if !error.is_not_found() => {
                    tracing::warn!("{error}")
                }
                Err(error) => {
                    let why = format!(
                        "The log cannot be compacted, so it takes no more messages until the ones in its oldest file are gone. Drain the queues, or stop the broker and run `keelmq check --data DIR --repair`. The cause: {error}"
                    );
                    self.stuck = Some((segment, why));
                }
            }
        }
        match self.pass.take().filter(|_| may_compact) {
            Some(mut pass) => {
                let got_on = self.copy_next(host, &mut pass);
                self.pass = Some(pass);
                got_on
            }
            None => false,
        }
    }

    fn begin_pass(&mut self, segment: u32) -> Result<Pass, Error> {
        let summary = self.manager.summary(segment)?;
        let mut left = VecDeque::new();
        for (extent, fields) in summary.records() {
            if let Some(subject) = Entry::decode(fields)
                .ok()
                .and_then(|entry| Subject::of(&entry.record))
            {
                left.push_back((subject, extent, summary.share(fields)));
            }
        }
        Ok(Pass {
            segment,
            left,
            done_to: 0,
            failed_reads: 0,
        })
    }

    fn copy_next(&mut self, host: &mut impl Host, pass: &mut Pass) -> bool {
        if pass.left.is_empty() {
            return host.with_engine(|engine| engine.oldest_segment_is_empty());
        }
        let (examined, live) = host.with_engine(|engine| pin_next(engine, &pass.left));
        let pins: Vec<Pinned> = live.iter().map(|(pinned, _)| pinned.clone()).collect();
        let mut copies = Vec::new();
        let reads = self.reader.read(&pins);
        if !reads.is_empty() && reads.iter().all(Result::is_ok) {
            pass.failed_reads = 0;
        }
        for ((pinned, fields), read) in live.iter().zip(reads) {
            let Entry { record, mark } =
                Entry::decode(fields).expect("it decoded when the pass began");
            let (body, is_damaged) = match read {
                Ok(read) => (read.body, mark == Mark::Damaged),
                // The record has no body, so the summary holds all of it.
                Err(_) if pinned.extent().body_length() == 0 => (Bytes::new(), false),
                // Another member has the body whole. A damaged copy would replace it there too.
                Err(_) if self.manager.is_replicated() => return false,
                Err(error) => match self.read_damaged_body(pass, pinned, &record, &error) {
                    Some(body) => (body, true),
                    None => return false,
                },
            };
            copies.push(Copied {
                extent: pinned.extent(),
                record,
                body,
                is_damaged,
            });
        }
        let has_copies = !copies.is_empty();
        let done_to = match pass.left.get(examined) {
            Some((_, next, _)) => next.start().offset(),
            None => self.manager.segment_size().bytes(),
        };
        if !host.with_engine(|engine| engine.copy_forward(copies, (done_to - pass.done_to).into()))
        {
            return false;
        }
        pass.left.drain(..examined);
        pass.done_to = done_to;
        !has_copies || host.wait_for_sync()
    }

    /// What to keep of a body that failed to be read. None means that it is worth another try.
    fn read_damaged_body(
        &mut self,
        pass: &mut Pass,
        pinned: &Pinned,
        record: &Record,
        error: &Error,
    ) -> Option<Bytes> {
        let body = match self.reader.read_unchecked_body(pinned) {
            Err(error @ Error::Io { action: "open", .. }) if !error.is_not_found() => return None,
            // A failed checksum is read once more, in case the fault was not on the disk itself.
            read if pass.failed_reads < if read.is_ok() { 1 } else { READ_TRIES } => {
                pass.failed_reads += 1;
                return None;
            }
            Ok(body) if matches!(error, Error::Damaged { .. }) => body,
            Ok(_) => return None,
            Err(_) => {
                self.manager.mark_unreadable(pass.segment);
                vec![0; pinned.extent().body_length() as usize].into()
            }
        };
        let what = match record {
            Record::Message { state, .. } => format!("Message {}", state.message_id),
            _ => "A long or shared body".to_owned(),
        };
        tracing::error!(
            "{what} is damaged, and is never delivered. Remove it with `keelmq discard`. The cause: {error}"
        );
        Some(body)
    }
}

/// Calls `step` until it returns false, but only a few times. Returns whether it may have more to do.
fn repeat(mut step: impl FnMut() -> Result<bool, Error>) -> Result<bool, Error> {
    for _ in 0..STEP_FILES {
        if !step()? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Looks at one step's worth of records. Returns how many, and the pins and fields of those that are still live.
fn pin_next(
    engine: &Engine,
    left: &VecDeque<(Subject, Extent, Bytes)>,
) -> (usize, Vec<(Pinned, Bytes)>) {
    let mut live = Vec::new();
    let mut examined = 0;
    let mut bytes = 0;
    for (subject, extent, fields) in left.iter().take(STEP_RECORDS) {
        examined += 1;
        if let Some(pinned) = engine.pin_if_live(*subject, *extent) {
            live.push((pinned, fields.clone()));
            bytes += extent.length();
        }
        if bytes >= STEP_BYTES {
            break;
        }
    }
    (examined, live)
}
