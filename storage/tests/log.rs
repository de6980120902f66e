//! The log on a disk that loses power, flips bits and fails syncs.

use std::sync::Arc;

use bytes::Bytes;
use keelmq_storage::disk::{Disk, FakeDisk, Folder};
use keelmq_storage::{Error, Extent, Inspector, Log, NewLog, SegmentSize, Severity, Urgency};

const NEW: NewLog = NewLog {
    segment_size: SegmentSize::MIN,
    identity: [7; 16],
    secret: 99,
};
const FIRST: &str = "0000000001.seg";

/// Opens a log whose records' fields are numbers.
fn open(disk: &FakeDisk) -> Result<(Log, Vec<(u32, Extent)>), Error> {
    let mut found = Vec::new();
    let log = keelmq_storage::open(Arc::new(disk.clone()), NEW, |extent, fields| {
        found.push((u32::from_le_bytes(fields.try_into().unwrap()), extent));
        Ok(())
    })?;
    Ok((log, found))
}

fn numbers(found: &[(u32, Extent)]) -> Vec<u32> {
    found.iter().map(|(number, _)| *number).collect()
}

fn body(number: u32, length: usize) -> Bytes {
    vec![number as u8 | 1; length].into()
}

fn append(log: &mut Log, number: u32, length: usize) -> Extent {
    log.tail.append(
        |fields| fields.extend(number.to_le_bytes()),
        body(number, length),
    )
}

fn commit(log: &mut Log, number: u32, length: usize) -> Result<Extent, Error> {
    let extent = append(log, number, length);
    while let Some(frame) = log.tail.take_frame() {
        log.writer.write(frame)?;
    }
    Ok(extent)
}

fn read(log: &Log, extent: Extent) -> Result<Bytes, Error> {
    log.reader
        .read(&[log.tail.pin(extent)])
        .remove(0)
        .map(|record| record.body)
}

/// Three frames of one record each, then a crash.
fn three_frames() -> (FakeDisk, [Extent; 3]) {
    let disk = FakeDisk::default();
    let (mut log, _) = open(&disk).unwrap();
    let extents = [1, 2, 3].map(|number| commit(&mut log, number, 5000).unwrap());
    (disk, extents)
}

fn several_segments() -> FakeDisk {
    let disk = FakeDisk::default();
    let (mut log, _) = open(&disk).unwrap();
    log.manager.review_files().unwrap();
    for number in 0..50 {
        commit(&mut log, number, 60_000).unwrap();
    }
    while log.manager.prepare_next().unwrap() {}
    disk
}

fn contents(disk: &FakeDisk) -> Vec<(String, Bytes)> {
    disk.list()
        .unwrap()
        .into_iter()
        .map(|name| (name.clone(), disk.map(&name).unwrap()))
        .collect()
}

/// Commits records while it frees old segments. Notes the last record confirmed and the last freed.
fn churn(disk: &FakeDisk, confirmed: &mut u32, freed: &mut u32) -> Result<(), Error> {
    let (mut log, _) = open(disk)?;
    let mut segments = Vec::new();
    for number in (1..=96).step_by(4) {
        segments.extend(
            (number..number + 3).map(|number| append(&mut log, number, 50_000).start().segment()),
        );
        segments.push(commit(&mut log, number + 3, 50_000)?.start().segment());
        *confirmed = number + 3;
        log.manager.prepare_next()?;
        let oldest = log.tail.oldest_segment();
        if oldest + 1 < log.tail.end().segment() {
            *freed = segments.partition_point(|segment| *segment <= oldest) as u32;
            log.manager.free(vec![log.tail.retire_oldest()])?;
            log.manager.recycle_next(u32::MAX, Urgency::High)?;
        }
        if number == 41 {
            // The spares must be replaced, and the first one's number goes to the one that is not shared.
            log.manager.add_spare()?;
            disk.take_snapshot();
            log.manager.add_spare()?;
            log.tail.seal(
                log.manager
                    .review_files()?
                    .expect("the open segment is shared"),
            );
        }
    }
    log.writer.close()
}

#[test]
fn a_power_cut_at_any_step_keeps_every_confirmed_record_even_if_recovery_is_cut_too() {
    let whole = FakeDisk::default();
    churn(&whole, &mut 0, &mut 0).unwrap();
    for step in 0..whole.steps() {
        let disk = FakeDisk::default();
        let mut confirmed = 0;
        let mut freed = 0;
        disk.die_after(Some(step));
        churn(&disk, &mut confirmed, &mut freed).unwrap_err();

        let interrupted = disk.after_power_cut(step);
        interrupted.die_after(Some(step % 17));
        drop(open(&interrupted));
        let (log, found) = open(&interrupted.after_power_cut(step + 1))
            .unwrap_or_else(|e| panic!("step {step}: {e}"));

        let numbers = numbers(&found);
        assert!(
            numbers.windows(2).all(|pair| pair[0] + 1 == pair[1]),
            "step {step}: {numbers:?}"
        );
        assert!(
            (freed + 1..=confirmed).all(|number| numbers.contains(&number)),
            "step {step}: {numbers:?}"
        );
        for (number, extent) in found {
            assert_eq!(
                read(&log, extent).unwrap(),
                body(number, 50_000),
                "step {step}"
            );
        }
    }
}

#[test]
fn a_torn_last_frame_is_cut_reported_and_kept() {
    for damage_before_end in [1, 5002, 5000 + 18 + 20] {
        let (disk, extents) = three_frames();
        disk.flip_bit(
            FIRST,
            extents[2].end().offset() as usize - damage_before_end,
        );
        let (mut log, found) = open(&disk).unwrap();
        assert_eq!(numbers(&found), [1, 2]);
        let torn = log.torn_tail.take().unwrap();
        assert_eq!(torn.offset, extents[2].start().offset() - 48);
        assert!(disk.map(&torn.kept_in.unwrap()).unwrap().len() > 5000);

        commit(&mut log, 4, 10).unwrap();
        let (log, found) = open(&disk).unwrap();
        assert_eq!((numbers(&found), log.torn_tail), (vec![1, 2, 4], None));
    }
}

#[test]
fn damage_to_a_synced_header_or_fields_stops_recovery_and_changes_nothing() {
    for before_body in 1..=48 + 18 {
        let (disk, extents) = three_frames();
        disk.flip_bit(
            FIRST,
            extents[1].end().offset() as usize - 5000 - before_body,
        );
        let before = contents(&disk);
        let expected = extents[1].start().offset() - if before_body > 18 { 48 } else { 0 };
        assert!(
            matches!(open(&disk), Err(Error::Damaged { file, offset, .. }) if file == FIRST && offset == expected)
        );
        assert!(contents(&disk) == before);
    }
}

#[test]
fn after_a_restart_the_last_frame_counts_as_synced() {
    let (disk, extents) = three_frames();
    open(&disk).unwrap();
    disk.flip_bit(FIRST, extents[2].start().offset() as usize + 15);
    assert!(matches!(open(&disk), Err(Error::Damaged { .. })));
}

#[test]
fn a_damaged_body_fails_only_its_own_read() {
    let (disk, extents) = three_frames();
    disk.flip_bit(FIRST, extents[1].end().offset() as usize - 1);
    let (log, found) = open(&disk).unwrap();
    assert_eq!(numbers(&found), [1, 2, 3]);
    let results = log.reader.read(&extents.map(|extent| log.tail.pin(extent)));
    assert!(matches!(
        results[..],
        [Ok(_), Err(Error::Damaged { .. }), Ok(_)]
    ));
}

#[test]
fn a_failed_sync_is_never_retried_and_what_recovery_replays_becomes_durable() {
    let (disk, _) = three_frames();
    let (mut log, _) = open(&disk).unwrap();
    disk.fail_next_sync();
    assert!(matches!(commit(&mut log, 4, 100), Err(Error::Io { .. })));
    assert!(matches!(commit(&mut log, 5, 100), Err(Error::Closed)));

    // Record 4 is readable, but only from the page cache.
    assert_eq!(numbers(&open(&disk.synced_only()).unwrap().1), [1, 2, 3]);
    assert_eq!(numbers(&open(&disk).unwrap().1), [1, 2, 3, 4]);
    assert_eq!(numbers(&open(&disk.synced_only()).unwrap().1), [1, 2, 3, 4]);
}

#[test]
fn a_lost_or_damaged_summary_is_built_again() {
    let disk = several_segments();
    let intact = contents(&disk)
        .into_iter()
        .filter(|(name, _)| name.ends_with(".sum"))
        .collect::<Vec<_>>();
    disk.remove(&intact[0].0).unwrap();
    disk.open(&intact[1].0)
        .unwrap()
        .write_at(b"rot", 40)
        .unwrap();
    let (mut log, found) = open(&disk).unwrap();
    assert_eq!(numbers(&found), Vec::from_iter(0..50));
    log.manager.review_files().unwrap();
    while log.manager.prepare_next().unwrap() {}
    assert!(
        intact
            .iter()
            .all(|(name, bytes)| disk.map(name).unwrap() == bytes)
    );
}

#[test]
fn missing_short_or_stale_files_stop_recovery() {
    for name in [FIRST, "manifest"] {
        let disk = several_segments();
        disk.remove(name).unwrap();
        assert!(matches!(open(&disk), Err(Error::Missing { file }) if file == name));
    }
    let disk = several_segments();
    disk.create(FIRST, 8192).unwrap();
    assert!(matches!(
        open(&disk),
        Err(Error::Damaged { offset: 8192, .. })
    ));

    let disk = several_segments();
    disk.open("manifest")
        .unwrap()
        .write_at(&three_frames().0.map("manifest").unwrap(), 0)
        .unwrap();
    assert!(matches!(open(&disk), Err(Error::Damaged { file, .. }) if file == "0000000002.seg"));
}

#[test]
fn an_empty_or_short_manifest_is_reported_as_damage_with_a_remedy() {
    for length in [0, 10, 4096, 8191] {
        let (disk, _) = three_frames();
        disk.open("manifest").unwrap().resize(length).unwrap();
        let before = contents(&disk);
        let error = open(&disk).err().unwrap();
        assert!(
            matches!(&error, Error::Damaged { file, .. } if file == "manifest"),
            "{error}"
        );
        assert!(error.to_string().contains("Restore a backup"), "{error}");
        assert!(contents(&disk) == before);
    }
}

#[test]
fn either_slot_of_the_manifest_is_enough() {
    for offsets in [&[45][..], &[4096 + 45], &[45, 4096 + 45]] {
        let disk = several_segments();
        for offset in offsets {
            disk.flip_bit("manifest", *offset);
        }
        assert_eq!(
            open(&disk).ok().map(|(_, found)| found.len()),
            (offsets.len() == 1).then_some(50)
        );
    }
}

#[test]
fn a_pinned_record_outlives_its_segment_until_space_is_short() {
    let (mut log, found) = open(&several_segments()).unwrap();
    let pinned = [log.tail.pin(found[0].1)];
    log.manager.free(vec![log.tail.retire_oldest()]).unwrap();
    assert!(!log.manager.recycle_next(u32::MAX, Urgency::High).unwrap());
    for number in 50..150 {
        commit(&mut log, number, 60_000).unwrap();
    }
    assert_eq!(
        log.reader.read(&pinned).remove(0).unwrap().body,
        body(0, 60_000)
    );

    let before = log.manager.inventory();
    assert!(log.manager.recycle_next(u32::MAX, Urgency::Short).unwrap());
    let after = log.manager.inventory();
    assert_eq!(
        (
            after.last_spare - before.last_spare,
            before.extra_bytes - after.extra_bytes
        ),
        (1, 1 << 20)
    );
    assert!(matches!(
        log.reader.read(&pinned)[..],
        [Err(Error::Recycled { segment: 1 })]
    ));
}

#[test]
fn a_summary_only_segment_of_the_first_release_keeps_its_records_until_it_is_freed() {
    let disk = several_segments();
    disk.rename("0000000002.sum", "0000000002.hol")
        .and(disk.remove("0000000002.seg"))
        .unwrap();
    disk.sync_directory()
        .and(disk.open("0000000002.hol").unwrap().sync())
        .unwrap();
    let damaged = disk.synced_only();
    damaged.flip_bit("0000000002.hol", 40);
    assert!(matches!(open(&damaged), Err(Error::Damaged { file, .. }) if file == "0000000002.hol"));

    let (mut log, found) = open(&disk).unwrap();
    assert_eq!(numbers(&found), Vec::from_iter(0..50));
    log.manager
        .free(vec![log.tail.retire_oldest(), log.tail.retire_oldest()])
        .unwrap();
    assert!(disk.open("0000000002.hol").is_err() && log.tail.summary_only_segments().is_empty());
}

#[test]
fn the_inventory_counts_every_byte_of_the_folder() {
    let (disk, extents) = three_frames();
    disk.flip_bit(FIRST, extents[2].end().offset() as usize - 1);
    let (mut log, _) = open(&disk).unwrap();
    for number in 0..50 {
        commit(&mut log, number, 60_000).unwrap();
    }
    assert!(log.manager.add_spare().unwrap());
    while log.manager.prepare_next().unwrap() {}
    let inventory = log.manager.inventory();
    let manifest = 8192;
    assert_eq!(
        (u64::from(inventory.last_spare) << 20)
            + inventory.extra_bytes
            + inventory.idle_bytes
            + manifest,
        disk.used() as u64
    );
    disk.remove(&inventory.torn_files[0]).unwrap();
    log.manager.review_files().unwrap();
    assert!(log.manager.inventory().torn_files.is_empty());
}

#[test]
fn after_a_snapshot_the_ballast_lets_a_full_disk_be_written_and_opened() {
    for restarts_first in [false, true] {
        let (disk, _) = three_frames();
        let (mut log, _) = open(&disk).unwrap();
        assert!(log.manager.add_spare().unwrap());
        disk.take_snapshot();
        assert_eq!(log.manager.review_files().unwrap(), Some(1));
        assert_eq!(
            log.manager.inventory().last_spare,
            1,
            "a shared spare is no reserve"
        );
        disk.set_capacity(Some(disk.used()));
        if restarts_first {
            log = open(&disk).unwrap().0;
        }
        for number in 4..16 {
            commit(&mut log, number, 60_000).unwrap();
        }
        assert!(
            !log.manager.add_spare().unwrap(),
            "the ballast's space is not for spares"
        );
        assert_eq!(numbers(&open(&disk).unwrap().1), Vec::from_iter(1..16));
    }
}

#[test]
fn random_damage_never_gives_a_wrong_body_or_a_silent_gap() {
    let sound = several_segments();
    let mut random = fastrand::Rng::with_seed(8);
    let (_, records) = open(&sound).unwrap();
    for _ in 0..150 {
        let disk = sound.synced_only();
        for _ in 0..random.usize(1..4) {
            // Headers and fields are few of the bytes, and most of the risk.
            let near = records[random.usize(..records.len())].1.start();
            let file = disk.open(&format!("{:010}.seg", near.segment())).unwrap();
            let junk: Vec<u8> = (0..1 << random.u8(..13))
                .map(|_| {
                    if near.offset().is_multiple_of(3) {
                        0
                    } else {
                        random.u8(..)
                    }
                })
                .collect();
            file.write_at(&junk, (near.offset() + random.u32(..100) - 50).into())
                .unwrap();
            _ = disk.remove(&format!("{:010}.sum", random.u32(1..8)));
        }
        let inspector = Inspector::open(Arc::new(disk.clone())).unwrap();
        let mut known = 0;
        let mut is_reported = false;
        for findings in inspector
            .segments()
            .map(|segment| inspector.inspect(segment))
        {
            is_reported |= findings
                .problems
                .iter()
                .any(|problem| problem.severity == Severity::RecordsLost);
            for (extent, fields) in findings.summary.records() {
                let number = u32::from_le_bytes(fields.try_into().unwrap());
                assert!(
                    findings
                        .body(extent)
                        .is_none_or(|found| found == body(number, 60_000))
                );
                known += 1;
            }
        }
        assert!(
            known == 50 || is_reported,
            "the inspector lost a record in silence"
        );
        if let Ok((log, found)) = open(&disk) {
            assert_eq!(numbers(&found), Vec::from_iter(0..50));
            assert!(found.iter().all(|(number, extent)| {
                read(&log, *extent)
                    .ok()
                    .is_none_or(|found| found == body(*number, 60_000))
            }));
        }
    }
}

#[test]
fn a_real_folder_has_one_owner_and_keeps_its_records() {
    let path = tempfile::tempdir().unwrap();
    let lock = || Folder::lock(&path.path().join("log"));
    let mut log = keelmq_storage::open(Arc::new(lock().unwrap()), NEW, |_, _| {
        Err("the log is new".into())
    })
    .unwrap();
    assert!(matches!(lock(), Err(Error::Locked { .. })));
    let extents: Vec<Extent> = (0..40)
        .map(|number| commit(&mut log, number, 60_000).unwrap())
        .collect();
    assert_eq!(
        log.reader.cached(&log.tail.pin(extents[39])).unwrap().body,
        body(39, 60_000)
    );
    assert_eq!(log.reader.cached(&log.tail.pin(extents[0])), None);
    drop(log);

    let mut found = Vec::new();
    let replay = |extent, _: &[u8]| {
        found.push(extent);
        Ok(())
    };
    let log = keelmq_storage::open(Arc::new(lock().unwrap()), NEW, replay).unwrap();
    assert_eq!(found, extents);
    assert_eq!(read(&log, extents[0]).unwrap(), body(0, 60_000));
}

#[test]
fn discarding_a_file_spares_a_hard_link_to_it() {
    use keelmq_storage::disk::{Disk, Folder};
    let folder = tempfile::tempdir().unwrap();
    let disk = Folder::lock(folder.path()).unwrap();
    for name in ["alone", "shared"] {
        disk.create(name, 3 << 20).unwrap();
    }
    std::fs::hard_link(folder.path().join("shared"), folder.path().join("copy")).unwrap();
    disk.discard("alone", Urgency::Low)
        .and(disk.discard("shared", Urgency::High))
        .unwrap();
    assert_eq!(
        (
            disk.list().unwrap(),
            disk.open("copy").unwrap().length().unwrap()
        ),
        (vec!["copy".to_owned()], 3 << 20)
    );
}

/// A lock on the directory alone is what the first release takes. One on the file alone is all that NFS shows.
#[test]
fn either_lock_keeps_a_second_owner_out() {
    let folder = tempfile::tempdir().unwrap();
    let owner = Folder::lock(folder.path()).unwrap();
    let others =
        [folder.path(), &folder.path().join("lock")].map(|path| std::fs::File::open(path).unwrap());
    assert!(others.iter().all(|other| other.try_lock().is_err()));
    drop(owner);
    for other in others {
        other.try_lock().unwrap();
        assert!(matches!(
            Folder::lock(folder.path()),
            Err(Error::Locked { .. })
        ));
        assert!(matches!(
            Folder::lock_for_reading(folder.path()),
            Err(Error::Locked { .. })
        ));
    }
}
