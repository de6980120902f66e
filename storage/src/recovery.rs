//! Opens a log: reads and checks everything first, and only then writes.
//!
//! Invariant: whatever was replayed is durable before [`open`] returns, although it may have been
//! read from the page cache alone. Every step can be cut short and repeated.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::BytesMut;
use parking_lot::Mutex;

use crate::disk::{Disk, File};
use crate::files::{
    OrFail, TORN, damaged, numbers_in, segment_name, summary_name, summary_only_name, unreadable,
};
use crate::format::{BLOCK, FrameHeader, Layout, aligned};
use crate::manifest::{self, Manifest, Owner, Span};
use crate::pool::{Pool, write_zeroes};
use crate::scan::{Ending, Scan, scan, summarise};
use crate::shared::Files;
use crate::{
    Error, Extent, Position, Reader, Retention, SegmentManager, SegmentSize, Summary, Tail, Writer,
    ballast,
};

/// What a log needs if it does not exist yet.
#[derive(Debug, Clone, Copy)]
pub struct NewLog {
    /// The size of its segments.
    pub segment_size: SegmentSize,
    /// Random bytes that tell its files from another log's.
    pub identity: [u8; 16],
    /// A random number from which the checksums' seeds come.
    pub secret: u32,
}

/// A last frame that was not whole, and was cut.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TornTail {
    /// The segment's path.
    pub file: String,
    /// Where the frame began.
    pub offset: u32,
    /// The path of a copy of its bytes, unless the disk had no room for one.
    pub kept_in: Option<String>,
}

/// An open log.
#[allow(missing_docs, reason = "each part's type says what it is")]
pub struct Log {
    pub tail: Tail,
    pub writer: Writer,
    pub reader: Reader,
    pub manager: SegmentManager,
    pub identity: [u8; 16],
    pub torn_tail: Option<TornTail>,
}

/// Opens the log on `disk`, or makes one, and gives `replay` the fields of every record in order.
pub fn open(
    disk: Arc<dyn Disk>,
    new: NewLog,
    mut replay: impl FnMut(Extent, &[u8]) -> Result<(), String>,
) -> Result<Log, Error> {
    open_by_segment(disk, new, |segment| segment.replay(&mut replay))
}

/// As [`open`], with all the records of a segment at once. The error names the record that cannot be replayed, and why.
pub fn open_by_segment(
    disk: Arc<dyn Disk>,
    new: NewLog,
    mut replay: impl FnMut(&Summary) -> Result<(), (Extent, String)>,
) -> Result<Log, Error> {
    let names = disk.list().or_fail(&*disk, "list", "")?;
    if !names.iter().any(|name| name == manifest::NAME) {
        create(&*disk, &names, new)?;
    }
    let manifest = Manifest::read(&*disk)?;
    if manifest.owner() == Owner::GroupMember {
        return Err(Error::BelongsToGroup {
            folder: disk.path_of(""),
        });
    }
    recover(disk, manifest, Purpose::Replay(&mut replay))
}

/// Takes the records of one segment.
pub(crate) type Replay<'a> = &'a mut dyn FnMut(&Summary) -> Result<(), (Extent, String)>;

pub(crate) enum Purpose<'a> {
    /// A single broker replays every record now.
    Replay(Replay<'a>),
    /// A group member replays later, and only what is committed.
    Replicate(Arc<Retention>),
}

pub(crate) fn recover(
    disk: Arc<dyn Disk>,
    mut manifest: Manifest,
    purpose: Purpose,
) -> Result<Log, Error> {
    let names = disk.list().or_fail(&*disk, "list", "")?;
    let layout = manifest.layout();
    let span = manifest.span();

    // The last segment is read first, so that its buffer is freed before the replay grows the
    // caller's state.
    let file = open_segment(&*disk, &layout, span.last)?;
    let (scan, end_bytes) = scan_last(&*disk, &layout, &*file, span)?;

    let (sealed, retention) = match purpose {
        Purpose::Replay(replay) => {
            let mut replay = |segment: &Summary| {
                replay(segment).map_err(|(extent, why)| unreadable(&*disk, extent, why))
            };
            let sealed = replay_sealed(&*disk, &layout, span, &names, &mut replay)?;
            replay(&scan.records.clone().finish(span.last))?;
            (sealed, None)
        }
        Purpose::Replicate(retention) => {
            let sealed = list_sealed(&*disk, &layout, span, &names)?;
            (sealed, Some(retention))
        }
    };
    let spares = find_spares(&*disk, &layout, span, &sealed.summary_only, &names)?;

    disk.sync_directory().or_fail(&*disk, "sync", "")?;
    manifest.replace_if_copied_on_write(&*disk)?;
    manifest.update(&*disk, |_| {})?;
    let torn_tail = repair_tail(&*disk, &layout, &*file, &end_bytes, &scan)?;

    let pool = gather_spares(&*disk, &layout, span, &spares)?;
    remove_stale_summaries(&*disk, span, &names)?;
    let files = Arc::new(Files {
        disk,
        layout,
        manifest: Mutex::new(manifest),
        pool: Mutex::new(pool),
        unsummarised: Mutex::new(sealed.unsummarised),
        cache: Default::default(),
        open_segments: Default::default(),
        typical_frame: Default::default(),
        retention,
    });
    let mut writer = Writer::new(
        Arc::clone(&files),
        file,
        scan.end,
        span.last_index + scan.frames,
        scan.records,
    );
    writer.close()?;
    let names = files.disk.list().or_fail(&*files.disk, "list", "")?;
    Ok(Log {
        tail: Tail::new(
            layout.segment_size,
            span.first,
            sealed.summary_only,
            scan.end,
        ),
        writer,
        reader: Reader {
            files: Arc::clone(&files),
        },
        manager: SegmentManager::new(files, sealed.summary_lengths, names.into_iter()),
        identity: layout.identity,
        torn_tail,
    })
}

/// What the replay found out about the sealed segments.
#[derive(Default)]
struct SealedSegments {
    summary_only: BTreeSet<u32>,
    /// The length of each intact summary file.
    summary_lengths: BTreeMap<u32, u64>,
    /// The segments whose summary file is missing or damaged, and must be written again.
    unsummarised: VecDeque<(u32, Option<Summary>)>,
}

/// Replays every segment but the last, from its summary where that is intact.
fn replay_sealed(
    disk: &dyn Disk,
    layout: &Layout,
    span: Span,
    names: &[String],
    mut replay: impl FnMut(&Summary) -> Result<(), Error>,
) -> Result<SealedSegments, Error> {
    let summary_only = numbers_in(names, summary_only_name);
    let mut sealed = SealedSegments::default();
    for number in span.first..span.last {
        let stored = if summary_only.binary_search(&number).is_ok() {
            sealed.summary_only.insert(number);
            Some(Summary::load_only_copy(disk, layout, number)?)
        } else {
            open_segment(disk, layout, number)?;
            Summary::load(disk, layout, number, &summary_name(number))
        };
        let summary = match stored {
            Some(summary) => {
                sealed.summary_lengths.insert(number, summary.file_length());
                summary
            }
            None => {
                sealed.unsummarised.push_back((number, None));
                summarise(disk, layout, number)?
            }
        };
        replay(&summary)?;
    }
    Ok(sealed)
}

/// Checks that every segment but the last is there, without reading its records.
fn list_sealed(
    disk: &dyn Disk,
    layout: &Layout,
    span: Span,
    names: &[String],
) -> Result<SealedSegments, Error> {
    let summary_only = numbers_in(names, summary_only_name);
    let mut sealed = SealedSegments::default();
    for number in span.first..span.last {
        let name = if summary_only.binary_search(&number).is_ok() {
            sealed.summary_only.insert(number);
            summary_only_name(number)
        } else {
            open_segment(disk, layout, number)?;
            summary_name(number)
        };
        match disk.open(&name).and_then(|file| file.length()) {
            Ok(length) => _ = sealed.summary_lengths.insert(number, length),
            Err(_) => sealed.unsummarised.push_back((number, None)),
        }
    }
    Ok(sealed)
}

/// Removes the summaries of segments that are not sealed segments of the log, as a crash can leave.
fn remove_stale_summaries(disk: &dyn Disk, span: Span, names: &[String]) -> Result<(), Error> {
    for name_of in [summary_name, summary_only_name] {
        for number in numbers_in(names, name_of) {
            if !(span.first..span.last).contains(&number) {
                let name = name_of(number);
                disk.remove(&name).or_fail(disk, "remove", &name)?;
            }
        }
    }
    Ok(())
}

/// Makes a new log. The draft manifest is written first and renamed last, so a folder that has
/// segments but neither a draft nor a manifest has lost its manifest.
fn create(disk: &dyn Disk, names: &[String], new: NewLog) -> Result<(), Error> {
    if !numbers_in(names, segment_name).is_empty()
        && !names.iter().any(|name| name == manifest::DRAFT)
    {
        return Err(Error::Missing {
            file: disk.path_of(manifest::NAME),
        });
    }
    let layout = Layout {
        identity: new.identity,
        secret: new.secret,
        segment_size: new.segment_size,
    };
    Manifest::draft(
        disk,
        layout,
        Span {
            first: 1,
            last: 1,
            last_index: 1,
        },
        Owner::SingleBroker,
    )?;
    let first = Pool::new(1).take(disk, &layout, 1)?;
    write_zeroes(&*first, BLOCK, layout.segment_size.bytes()).or_fail_segment(disk, "write", 1)?;
    disk.rename(manifest::DRAFT, manifest::NAME)
        .or_fail(disk, "rename", manifest::DRAFT)
}

pub(crate) fn open_segment(
    disk: &dyn Disk,
    layout: &Layout,
    number: u32,
) -> Result<Box<dyn File>, Error> {
    let file = match disk.open(&segment_name(number)) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
            return Err(Error::Missing {
                file: disk.path_of(&segment_name(number)),
            });
        }
        opened => opened.or_fail_segment(disk, "open", number)?,
    };
    let length = file.length().or_fail_segment(disk, "read", number)?;
    if length != u64::from(layout.segment_size.bytes()) {
        let end = u32::try_from(length).unwrap_or(u32::MAX);
        return Err(damaged(
            disk,
            Position::new(number, end),
            "the file has the wrong length",
        ));
    }
    let mut header = [0; 64];
    file.read_at(&mut header, 0)
        .or_fail_segment(disk, "read", number)?;
    if !layout.segment_header(number).starts_with(&header) {
        return Err(damaged(
            disk,
            Position::new(number, 0),
            "the header is damaged, or is another log's",
        ));
    }
    Ok(file)
}

/// Scans the last segment. Also returns the bytes that `repair_tail` needs: the last whole frame,
/// and then the torn one.
fn scan_last(
    disk: &dyn Disk,
    layout: &Layout,
    file: &dyn File,
    span: Span,
) -> Result<(Scan, BytesMut), Error> {
    let mut bytes = vec![0; layout.segment_size.bytes() as usize];
    file.read_at(&mut bytes, 0)
        .or_fail_segment(disk, "read", span.last)?;
    let scan = scan(disk, layout, span.last, &bytes, Some(span.last_index))?;
    let end = scan.end.offset();
    let torn = if let Ending::Torn { length } = scan.ending {
        length
    } else {
        0
    };
    let needed = &bytes
        [scan.last_frame.as_ref().map_or(end, |frame| frame.start) as usize..(end + torn) as usize];
    let mut end_bytes = aligned(needed.len());
    end_bytes.extend_from_slice(needed);
    Ok((scan, end_bytes))
}

/// The segment files that the log does not need, each with whether it can serve as a spare.
fn find_spares(
    disk: &dyn Disk,
    layout: &Layout,
    span: Span,
    summary_only: &BTreeSet<u32>,
    names: &[String],
) -> Result<Vec<(u32, bool)>, Error> {
    let outside = numbers_in(names, segment_name)
        .into_iter()
        .filter(|number| {
            !(span.first..=span.last).contains(number) || summary_only.contains(number)
        });
    let examine = |number| {
        let file = disk
            .open(&segment_name(number))
            .or_fail_segment(disk, "open", number)?;
        let whole = file.length().or_fail_segment(disk, "read", number)?
            == u64::from(layout.segment_size.bytes());
        if whole && number > span.last {
            let start = Position::new(number, BLOCK);
            let mut block = [0; BLOCK as usize];
            file.read_at(&mut block, BLOCK.into())
                .or_fail_segment(disk, "read", number)?;
            if FrameHeader::decode(layout.salt(number), start, &block).is_some() {
                return Err(damaged(
                    disk,
                    start,
                    "it holds frames, so the manifest is older than the log",
                ));
            }
        }
        Ok((number, whole && file.owns_its_blocks()))
    };
    outside.map(examine).collect()
}

/// Renumbers the usable spares to follow the log, and deletes the others. Those numbered above the
/// log go first: each keeps or lowers its number, so no rename overwrites another spare.
fn gather_spares(
    disk: &dyn Disk,
    layout: &Layout,
    span: Span,
    spares: &[(u32, bool)],
) -> Result<Pool, Error> {
    let mut pool = Pool::new(span.last + 1);
    let (behind, ahead) =
        spares.split_at(spares.partition_point(|(number, _)| *number < span.last));
    for &(number, is_usable) in ahead.iter().chain(behind) {
        if is_usable {
            let written = if number < span.last {
                layout.segment_size.bytes()
            } else {
                BLOCK
            };
            pool.add_used(disk, layout, number, written)?;
        } else {
            disk.remove(&segment_name(number))
                .or_fail_segment(disk, "remove", number)?;
        }
    }
    Ok(pool)
}

/// Makes the last frame durable, and clears all that a cut frame could have reached: its intact
/// records could otherwise pass for those of the frame that takes its place.
fn repair_tail(
    disk: &dyn Disk,
    layout: &Layout,
    file: &dyn File,
    end_bytes: &[u8],
    scan: &Scan,
) -> Result<Option<TornTail>, Error> {
    let segment = scan.end.segment();
    let end = scan.end.offset();
    let (blocks, torn) =
        end_bytes.split_at(scan.last_frame.as_ref().map_or(0, ExactSizeIterator::len));
    let torn_tail = match scan.ending {
        Ending::Torn { .. } => Some(save_torn_frame(disk, scan.end, torn)?),
        Ending::Closed | Ending::Clean => None,
    };
    if let Some(frame) = scan
        .last_frame
        .clone()
        .filter(|_| scan.ending != Ending::Closed)
    {
        ballast::write_durably(disk, file, blocks, frame.start)
            .or_fail_segment(disk, "write", segment)?;
    }
    // The first block is left for the closing frame, which may be written only after this.
    let reach = layout
        .segment_size
        .bytes()
        .min(end + layout.segment_size.max_frame());
    ballast::retry_if_full(disk, || write_zeroes(file, end + BLOCK, reach))
        .or_fail_segment(disk, "write", segment)?;
    Ok(torn_tail)
}

fn save_torn_frame(disk: &dyn Disk, at: Position, bytes: &[u8]) -> Result<TornTail, Error> {
    let name = format!("{:010}-{}{TORN}", at.segment(), at.offset());
    // A repeated recovery finds the frame partly zeroed, and must not replace the first copy.
    let kept = disk.open(&name).map(drop).or_else(|_| {
        let file = disk.create(&name, bytes.len() as u64)?;
        file.write_at(bytes, 0)?;
        file.sync()?;
        disk.sync_directory()
    });
    let kept_in = match kept.or_fail(disk, "write", &name) {
        Ok(()) => Some(disk.path_of(&name)),
        Err(error) if error.is_disk_full() => None,
        Err(error) => return Err(error),
    };
    Ok(TornTail {
        file: disk.path_of(&segment_name(at.segment())),
        offset: at.offset(),
        kept_in,
    })
}
