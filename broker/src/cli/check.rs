//! `keelmq check`: verifies the data folder of a stopped broker, and can rebuild its log.
//!
//! Invariant: a repair writes a new log beside the old, and never changes or deletes the old one's files.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use keelmq_storage::disk::Folder;
use keelmq_storage::{Contents, Inspector, Log, Severity};

use crate::engine::Repair;
use crate::journal::Record;
use crate::journal::{Entry, Mark};
use crate::server::{LOG, REPAIRED_LOG, new_log};

/// The new log is written out whenever this many bytes wait, which bounds the repair's memory.
const WRITE_EVERY: usize = 4 << 20;

const MEMBER_REMEDY: &str = "Move its folder `log` away and start the member, and the leader sends it a new copy. If no other member has one, run `keelmq group force` first";

#[derive(clap::Args)]
#[command(after_help = "Exit status 1 means that the folder is damaged and was not repaired.")]
pub struct Args {
    /// The data folder. Its broker must be stopped
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Save all that can be saved in a new log, and keep the old one beside it
    #[arg(long)]
    repair: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let log = args.data.join(LOG);
    let mut out = std::io::stdout().lock();
    ensure!(
        log.is_dir(),
        "{} is not a broker's data folder: it has no {LOG}",
        args.data.display()
    );
    let disk = Arc::new(Folder::lock_for_reading(&log)?);
    let is_member = Contents::of(&*disk).is_ok_and(|contents| contents == Contents::Member);
    ensure!(
        !(is_member && args.repair),
        "{} belongs to a member of a group, whose log must stay the same as the others'. {MEMBER_REMEDY}",
        args.data.display()
    );
    let inspector = Inspector::open(disk)?;
    let mut repair = Repair::default();
    let mut severities = Vec::new();
    let mut damaged_bodies = 0;
    for number in inspector.segments() {
        let findings = inspector.inspect(number);
        for problem in &findings.problems {
            writeln!(out, "{}.", problem.text)?;
            severities.push(problem.severity);
        }
        for (extent, fields) in findings.summary.records() {
            let is_intact = findings.body(extent).is_some();
            damaged_bodies += usize::from(!is_intact && findings.has_bodies());
            let replayed = repair.replay(extent, fields, is_intact);
            if let Err(why) = replayed {
                let offset = extent.start().offset();
                bail!(
                    "the record at byte {offset} of segment {number} is intact, and makes no sense to this keelmq: {why}"
                );
            }
        }
    }
    if severities.contains(&Severity::RecordsLost) {
        repair.note_gap();
        writeln!(
            out,
            "What the unreadable bytes said is unknown. A put there is lost, a get there is undone, and a definition there is as it was before."
        )?;
    }
    let losses = repair.take_stock();
    for line in &losses {
        writeln!(out, "{line}")?;
    }

    let count = repair.message_count();
    let is_whole =
        losses.is_empty() && (severities.iter()).all(|severity| *severity == Severity::Harmless);
    if is_whole && damaged_bodies > 0 {
        writeln!(
            out,
            "Damaged records that no message needs any more: {damaged_bodies}. Check the disk. A single broker passes over them, and a group cannot copy them."
        )?;
    }
    if is_whole && (damaged_bodies == 0 || !(is_member || args.repair)) {
        writeln!(out, "The log is sound. Messages: {count}.")?;
    } else if is_member {
        writeln!(
            out,
            "The log is damaged. Nothing was changed. {MEMBER_REMEDY}."
        )?;
        return Ok(ExitCode::FAILURE);
    } else if args.repair {
        let kept = rebuild(&args.data, &inspector, &repair)?;
        writeln!(
            out,
            "Repaired. Messages saved: {count}. The old log is in {}.",
            kept.display()
        )?;
        writeln!(out, "A channel may stop with 9009, and say what to check.")?;
    } else {
        writeln!(
            out,
            "The log is damaged. Nothing was changed. Restore a backup, or add --repair. Messages that it can save: {count}."
        )?;
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes a new log and puts it in the old one's place. Returns where the old log is now.
fn rebuild(data: &Path, inspector: &Inspector, repair: &Repair) -> anyhow::Result<PathBuf> {
    let log = data.join(LOG);
    let new = data.join(REPAIRED_LOG);
    if new.exists() {
        std::fs::remove_dir_all(&new).with_context(|| {
            format!(
                "cannot remove {}, which an unfinished repair left",
                new.display()
            )
        })?;
    }
    write_new_log(&new, inspector, repair)?;

    let kept = (1..)
        .map(|number| data.join(format!("{LOG}.damaged-{number}")))
        .find(|path| !path.exists())
        .expect("the numbers have no end");
    let sync = || std::fs::File::open(data)?.sync_all();
    let swapped = std::fs::rename(&log, &kept)
        .and_then(|()| sync())
        .and_then(|()| std::fs::rename(&new, &log))
        .and_then(|()| sync());
    swapped.with_context(|| {
        format!(
            "cannot put {} in the place of {}",
            new.display(),
            log.display()
        )
    })?;
    Ok(kept)
}

fn write_new_log(folder: &Path, inspector: &Inspector, repair: &Repair) -> anyhow::Result<()> {
    let disk = Arc::new(Folder::lock(folder)?);
    let mut log = keelmq_storage::open(disk, new_log(inspector.segment_size())?, |_, _| Ok(()))?;
    for record in repair.first_records() {
        append(&mut log, record, Bytes::new())?;
    }
    for number in inspector.segments() {
        let findings = inspector.inspect(number);
        for (extent, fields) in findings.summary.records() {
            let Some(record) = repair.copy(extent, fields) else {
                continue;
            };
            let body = match findings.body(extent) {
                Some(body) => body,
                None if extent.body_length() == 0 => Bytes::new(),
                None => bail!(
                    "the disk gave other bytes at the second reading. Copy the folder to a sound disk, and repair it there"
                ),
            };
            append(&mut log, record, body)?;
        }
    }
    flush(&mut log)?;
    Ok(log.writer.close()?)
}

fn append(log: &mut Log, record: Record, body: Bytes) -> anyhow::Result<()> {
    let entry = Entry {
        record,
        mark: Mark::Plain,
    };
    log.tail.append(|fields| entry.encode(fields), body);
    if log.tail.waiting() >= WRITE_EVERY {
        flush(log)?;
    }
    Ok(())
}

fn flush(log: &mut Log) -> anyhow::Result<()> {
    while let Some(frame) = log.tail.take_frame() {
        log.writer.write(frame)?;
    }
    Ok(())
}
