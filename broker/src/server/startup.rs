//! What happens before the broker serves: the folder's lock, and recovery.

use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use keelmq_protocol::{Quoted, check_name};
use keelmq_storage::disk::{Disk, Folder};
use keelmq_storage::{Error, Log, NewLog, Reader, SegmentSize, Tail, Writer};

use super::config::{Config, DEFAULT_NAME, LOG, REPAIRED_LOG, SOCKET, UNFINISHED_BACKUP};
use super::replay::replay_segment;
use crate::compactor::Compactor;
use crate::engine::{Engine, Promotion, Replica};

/// An empty file in the data folder, which says that there must be a log beside it.
const USED_MARK: &str = "has-log";
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// An engine that is ready to serve, and the parts of its log that it does not own.
pub struct Recovered {
    pub engine: Engine,
    pub writer: Writer,
    pub reader: Reader,
    pub compactor: Compactor,
}

pub fn lock_disk(config: &Config) -> anyhow::Result<Arc<dyn Disk>> {
    if let Some(name) = &config.name {
        check_name(name)
            .map_err(|why| anyhow!("{} cannot name a queue manager: {why}", Quoted(name)))?;
    }
    check_no_unfinished_command(&config.data)?;
    // A member may start on an emptied folder. It makes this check only if it is to found a group.
    if config.disk.is_none() && config.group.is_none() {
        check_not_vanished(&config.data)?;
    }
    // Other users may reach the socket, and nothing else.
    let made = std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o711)
        .create(&config.data);
    made.with_context(|| format!("cannot make the data folder {}", config.data.display()))?;
    Ok(match &config.disk {
        Some(disk) => Arc::clone(disk),
        None => Arc::new(lock_folder(&config.data.join(LOG))?),
    })
}

/// Refuses a folder in which a repair or a backup was cut short. A new, empty log there would look like a
/// loss of all its messages.
fn check_no_unfinished_command(data: &Path) -> anyhow::Result<()> {
    if data.join(LOG).exists() {
        return Ok(());
    }
    let remedies = [
        (REPAIRED_LOG, format!("Rename that to {LOG}")),
        (UNFINISHED_BACKUP, "Take the backup again".to_owned()),
    ];
    for (partial, remedy) in remedies {
        ensure!(
            !data.join(partial).exists(),
            "{} has {partial} and no {LOG}, because a command was cut short. {remedy}",
            data.display()
        );
    }
    Ok(())
}

/// It is empty for a folder that cannot be read.
fn names_in(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .collect()
}

/// Refuses a folder that a broker has used, and whose log is gone.
fn check_not_vanished(data: &Path) -> anyhow::Result<()> {
    // A broker makes these signs only after the manifest. They are read first, so a sign without a manifest means loss.
    let mut signs = names_in(data);
    let log = data.join(LOG);
    signs.retain(|name| {
        name == USED_MARK
            || name.starts_with("audit.log")
            || name.starts_with("log.damaged-")
            || (name == SOCKET && !log.exists())
    });
    let in_log = names_in(&log);
    ensure!(
        !in_log.iter().any(|name| name == "raft") || in_log.iter().any(|name| name == "manifest"),
        "{} belongs to a member of a group, which has no copy of the log yet. Start it with the group's `members` and `group-key`",
        data.display()
    );
    // Recovery explains a log that has lost only some of its files.
    let is_unreadable =
        std::fs::read_dir(&log).is_err_and(|error| error.kind() != std::io::ErrorKind::NotFound);
    if is_unreadable
        || in_log
            .iter()
            .any(|name| name == "manifest" || name.ends_with(".seg"))
    {
        return Ok(());
    }
    let leftovers = in_log.iter().filter(|name| {
        !["lock", "manifest.new", "raft.draft", "lost+found"].contains(&name.as_str())
    });
    signs.extend(leftovers.map(|name| format!("{LOG}/{name}")));
    signs.sort();
    signs.truncate(5);
    ensure!(
        signs.is_empty(),
        "{} has been used by a broker (it has {}), but its log is gone. Starting would look like a loss of every message. Mount the log's disk or restore a backup. To begin again with an empty queue manager, delete those files or name another --data folder",
        data.display(),
        signs.join(", ")
    );
    Ok(())
}

/// The mark is a precaution, so a disk that is too full for it does not stop the start.
fn mark_as_used(data: &Path) {
    let path = data.join(USED_MARK);
    if !path.exists()
        && let Err(error) =
            std::fs::File::create(&path).and_then(|_| std::fs::File::open(data)?.sync_all())
    {
        tracing::warn!("Cannot make {}: {error}", path.display());
    }
}

/// A broker that was just killed holds its lock until the kernel has finished with it.
pub fn lock_folder(path: &Path) -> Result<Folder, Error> {
    let started = Instant::now();
    loop {
        match Folder::lock(path) {
            Err(Error::Locked { .. }) if started.elapsed() < LOCK_TIMEOUT => {
                std::thread::sleep(LOCK_TIMEOUT / 100)
            }
            locked => return locked,
        }
    }
}

pub fn new_log(segment_size: SegmentSize) -> anyhow::Result<NewLog> {
    let mut new = NewLog {
        segment_size,
        identity: [0; 16],
        secret: getrandom::u32()?,
    };
    getrandom::fill(&mut new.identity)?;
    Ok(new)
}

pub fn recover(disk: Arc<dyn Disk>, config: &Config) -> anyhow::Result<Recovered> {
    let started = Instant::now();
    let data = config.data.display();
    let new = new_log(config.segment_size.unwrap_or(SegmentSize::DEFAULT))?;
    let mut replica = Replica::default();
    let log = keelmq_storage::open_by_segment(disk, new, |segment| {
        replay_segment(&mut replica, segment)
    })?;
    warn_of_torn_tail(&log);
    check_matches_config(config, replica.qmgr_name(), log.tail.segment_size())?;

    let is_new = replica.qmgr_name().is_none();
    let mut engine = promote(replica, log.tail, log.identity, config, false)?;
    let mut compactor = Compactor::start(Box::new(log.manager), log.reader.clone(), &mut engine)?;
    if is_new {
        compactor.prepare_all()?;
        tracing::warn!(
            "{data} holds no queue manager, so {} is made as a new, empty one. \
             If you expected messages here, stop the broker, and check --data and that its disk is mounted.",
            engine.qmgr().name
        );
    } else {
        let count = engine.inspector().message_count();
        tracing::info!(
            "Recovered {count} messages from {data} in {:.0?}.",
            started.elapsed()
        );
    }
    if config.disk.is_none() {
        mark_as_used(&config.data);
    }
    Ok(Recovered {
        engine,
        writer: log.writer,
        reader: log.reader,
        compactor,
    })
}

pub fn promote(
    replica: Replica,
    tail: Tail,
    identity: [u8; 16],
    config: &Config,
    is_replicated: bool,
) -> anyhow::Result<Engine> {
    let folder = std::path::absolute(config.data.join(LOG))?;
    let promotion = Promotion {
        new_qmgr_name: config.name.as_deref().unwrap_or(DEFAULT_NAME),
        identity,
        seed: getrandom::u64()?,
        wall: super::clock::wall_time(),
        log_folder: folder.display().to_string(),
        is_replicated,
    };
    let promoted = replica.promote(tail, promotion);
    promoted.map_err(|why| anyhow!("the log in {} is incomplete: {why}", config.data.display()))
}

/// Leaves a single broker's log in the folder, as a group's founder needs it. It makes one if there is none.
pub fn prepare_to_found(disk: Arc<dyn Disk>, config: &Config) -> anyhow::Result<()> {
    if config.disk.is_none() {
        check_not_vanished(&config.data)?;
    }
    let mut recovered = recover(disk, config)?;
    recovered.engine.log_checkpoint();
    Ok(write_all(&mut recovered.engine, &mut recovered.writer)?)
}

/// Writes all that an engine has logged, and closes the log.
pub fn write_all(engine: &mut Engine, writer: &mut Writer) -> Result<(), Error> {
    while let Some(frame) = engine.take_frame() {
        writer.write(frame)?;
    }
    writer.close()
}

fn warn_of_torn_tail(log: &Log) {
    if let Some(torn) = &log.torn_tail {
        let copy = torn
            .kept_in
            .as_deref()
            .unwrap_or("no file, because the disk is full");
        tracing::warn!(
            "The last write to {}, at byte {}, was not whole, and is cut. Its bytes are in {copy}.",
            torn.file,
            torn.offset
        );
    }
}

/// Compares the name and the segment size in the log with those that were asked for.
fn check_matches_config(
    config: &Config,
    name: Option<&str>,
    size: SegmentSize,
) -> anyhow::Result<()> {
    if let (Some(found), Some(wanted)) = (name, config.name.as_deref())
        && found != wanted
    {
        bail!(
            "{} belongs to queue manager {found}, not {wanted}. Use --name {found}, or another --data folder",
            config.data.display()
        );
    }
    if config.segment_size.is_some_and(|asked| asked != size) {
        tracing::warn!(
            "--segment-size has no effect: this folder's log was made with segments of {} bytes.",
            size.bytes()
        );
    }
    Ok(())
}
