//! The compactor thread. It steps whenever there is work, and reports what is wrong with the log.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use keelmq_storage::Error;

use super::shared_engine::SharedEngine;
use crate::compactor::Compactor;

/// How long a deleted folder, a snapshot or freed space can go unnoticed, besides one step of the compactor.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);

/// While space is plentiful, each step is followed by a pause as long as itself, up to this. A connection that waits
/// for room ends the pause.
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

const STOPPED: &str =
    "the broker stopped, because it cannot maintain its log. Check the disk, and start it again";

pub fn run(engine: &SharedEngine, compactor: Compactor, folder: &Path) -> anyhow::Result<()> {
    let mut thread = CompactorThread {
        engine,
        compactor,
        folder,
        manifest: manifest_identity(folder),
        reviewed: Instant::now(),
        fault: None,
    };
    let mut patience = Duration::ZERO;
    while engine.wait_for_compactor_work(patience) {
        let began = Instant::now();
        let has_more = thread.step_unless_folder_is_gone().context(STOPPED)?;
        thread.report_problems();
        patience = match (has_more, thread.compactor.may_pause()) {
            (false, _) => REVIEW_INTERVAL,
            (true, false) => Duration::ZERO,
            (true, true) => began.elapsed().min(LONGEST_PAUSE),
        };
    }
    Ok(())
}

/// The device and inode of the log's manifest.
fn manifest_identity(folder: &Path) -> Option<(u64, u64)> {
    let file = std::fs::metadata(folder.join("manifest")).ok()?;
    Some((file.dev(), file.ino()))
}

struct CompactorThread<'a> {
    engine: &'a SharedEngine,
    compactor: Compactor,
    folder: &'a Path,
    /// As it was at the start. `None` if the log is not in that folder, as on a test's disk.
    manifest: Option<(u64, u64)>,
    reviewed: Instant,
    /// The fault that the engine was last told of.
    fault: Option<String>,
}

impl CompactorThread<'_> {
    /// Writes to deleted files still succeed, but a restart loses them, so the folder must be watched.
    fn is_folder_gone(&self) -> bool {
        self.manifest.is_some() && manifest_identity(self.folder) != self.manifest
    }

    /// Returns whether more work waits.
    fn step_unless_folder_is_gone(&mut self) -> Result<bool, Error> {
        if self.is_folder_gone() {
            return Ok(false);
        }
        match self.step() {
            Err(error) if error.is_not_found() => {
                // The folder may be in the middle of a deletion that has not reached the manifest yet.
                std::thread::sleep(REVIEW_INTERVAL);
                if self.is_folder_gone() {
                    Ok(false)
                } else {
                    Err(error)
                }
            }
            stepped => stepped,
        }
    }

    fn step(&mut self) -> Result<bool, Error> {
        if self.reviewed.elapsed() >= REVIEW_INTERVAL {
            self.reviewed = Instant::now();
            self.compactor.review_files(&mut self.engine)?;
        }
        self.compactor.step(&mut self.engine)
    }

    /// A fault makes the engine refuse puts. A stall is the engine's own finding, so it is only reported.
    fn report_problems(&mut self) {
        let is_folder_gone = self.is_folder_gone();
        let fault = if is_folder_gone {
            Some(format!(
                "{} is gone, or was replaced. Put it back, or restore a backup and restart.",
                self.folder.display()
            ))
        } else {
            self.compactor.fault().map(str::to_owned)
        };
        // Other members' disks make the engine refuse puts, and say nothing of this one's health.
        let shortage = self.engine.term().and_then(|term| {
            if is_folder_gone {
                let cause = format!("{} is gone, or was replaced", self.folder.display());
                term.member.note_damage(&cause);
            }
            let is_short = self.engine.with_engine(|engine| engine.is_disk_full());
            term.member.exchange_shortage(is_short)
        });
        let refusal = fault.clone().or(shortage);
        let stall = self.engine.with_engine(|engine| {
            if refusal != self.fault {
                engine.set_log_fault(refusal.clone());
            }
            engine.log_stall()
        });
        self.fault = refusal;
        let problem = fault.as_deref().or(stall.as_deref());
        if self.engine.health.set_log_problem(problem)
            && let Some(problem) = problem
        {
            tracing::error!("{problem}");
        }
    }
}
