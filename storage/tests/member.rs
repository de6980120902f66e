//! A member's log, with the power cut at every step of each change that spans several writes.

use std::sync::Arc;

use bytes::{BufMut, Bytes};
use keelmq_storage::disk::FakeDisk;
use keelmq_storage::{
    Contents, EncodedFrame, Error, MemberLog, NewLog, Opened, SegmentSize, Staging, leave_group,
};

/// Five frames with so many bytes fill a segment.
const LONG: usize = 200_000;
const NEW: NewLog = NewLog {
    segment_size: SegmentSize::MIN,
    identity: [7; 16],
    secret: 7,
};

/// The first byte of each record's fields names it.
fn single_log() -> FakeDisk {
    let disk = FakeDisk::default();
    let mut log = keelmq_storage::open(Arc::new(disk.clone()), NEW, |_, _| Ok(())).unwrap();
    log.tail.append(|fields| fields.put_u8(0), Bytes::new());
    log.writer.write(log.tail.take_frame().unwrap()).unwrap();
    disk
}

fn open(disk: &FakeDisk) -> Result<(MemberLog, Option<Opened>), Error> {
    MemberLog::open(Arc::new(disk.clone()))
}

/// The frames with which a leader would continue this log.
fn next_frames(disk: &FakeDisk, names: std::ops::Range<u8>, length: usize) -> Vec<EncodedFrame> {
    let (log, opened) = open(&disk.synced_only()).unwrap();
    let frames = opened.unwrap().frames;
    let mut tail = frames.tail(1, log.end());
    let encode = |(name, index): (u8, u64)| {
        for part in vec![name; length].chunks(SegmentSize::MIN.max_body() as usize) {
            tail.append(|fields| fields.put_u8(name), Bytes::copy_from_slice(part));
        }
        frames.encode(&tail.take_frame().unwrap(), index, 2)
    };
    names.zip(log.end().next_frame..).map(encode).collect()
}

fn append(disk: &FakeDisk, names: std::ops::Range<u8>, length: usize) -> Vec<EncodedFrame> {
    let frames = next_frames(disk, names, length);
    let (mut log, opened) = open(disk).unwrap();
    log.append(&frames).unwrap();
    let mut manager = opened.unwrap().manager;
    manager.review_files().unwrap();
    while manager.prepare_next().unwrap() {}
    frames
}

fn founded() -> FakeDisk {
    let disk = single_log();
    MemberLog::found(Arc::new(disk.clone()), |_| b"old".to_vec()).unwrap();
    disk
}

/// The saved state, and the names of the records, which a replay by summaries must agree with.
fn contents(disk: &FakeDisk) -> (String, Vec<u8>) {
    let (log, opened) = open(disk).unwrap();
    let mut names = Vec::new();
    if let Some(Opened { frames, .. }) = opened {
        for index in 1..log.end().next_frame {
            names.extend(
                frames
                    .read_one(index)
                    .unwrap()
                    .records()
                    .map(|(_, fields)| fields[0]),
            );
        }
        let mut replayed = Vec::new();
        let copy = disk.synced_only();
        leave_group(
            Arc::new(copy.clone()),
            (),
            |(), _, _| Ok(()),
            |(), _| Ok::<_, Error>(()),
        )
        .unwrap();
        keelmq_storage::open(Arc::new(copy), NEW, |_, fields| {
            replayed.push(fields[0]);
            Ok(())
        })
        .unwrap();
        assert_eq!(names, replayed);
        names.dedup();
    }
    (String::from_utf8(log.state().to_vec()).unwrap(), names)
}

/// Runs `change` on copies of the disk that die after each number of steps. `check` gets what a power cut then
/// leaves, and whether the change had returned.
fn cut_power_at_every_step(
    disk: &FakeDisk,
    change: impl Fn(&FakeDisk) -> Result<(), Error>,
    check: impl Fn(&FakeDisk, bool),
) {
    for steps in 0.. {
        let dying = disk.after_power_cut(u64::MAX - steps);
        dying.die_after(Some(steps));
        let is_done = change(&dying).is_ok();
        for seed in 0..2 {
            check(&dying.after_power_cut(2 * steps + seed), is_done);
        }
        if is_done {
            assert!(steps > 3, "the change has several steps");
            return;
        }
    }
}

#[test]
fn a_cut_across_segments_is_whole_or_absent_and_its_frames_never_come_back() {
    let disk = founded();
    let frames = append(&disk, 1..8, LONG);
    assert!(frames[2].start().segment() < frames[6].start().segment());
    let cut = |disk: &FakeDisk| open(disk)?.0.cut(b"new".to_vec(), &frames[2]).map(drop);
    cut_power_at_every_step(&disk, cut, |disk, is_done| match contents(disk) {
        (state, names) if state == "old" => assert!(!is_done && names.into_iter().eq(0..8)),
        (_, names) => {
            assert_eq!(names, [0, 1, 2, 3]);
            append(disk, 20..23, LONG);
            assert_eq!(contents(disk).1, [0, 1, 2, 3, 20, 21, 22]);
        }
    });
}

#[test]
fn frames_that_share_a_write_leave_no_gap_and_no_empty_last_segment() {
    let disk = founded();
    append(&disk, 1..5, LONG);
    let frames = next_frames(&disk, 5..30, 10_000);
    assert_eq!(frames[24].start().segment(), 2);
    cut_power_at_every_step(
        &disk,
        |disk| open(disk)?.0.append(&frames),
        |disk, is_done| {
            let names = contents(disk).1;
            let count = names.len() as u8;
            assert!(names.into_iter().eq(0..count) && count >= if is_done { 30 } else { 5 });
            let end = open(disk).unwrap().0.end().position;
            assert!(end.offset() > 4096, "the last segment is empty");
        },
    );
}

#[test]
fn an_install_replaces_the_whole_log_or_nothing_and_a_transfer_resumes() {
    let (leader, follower) = (founded(), founded());
    append(&leader, 1..13, LONG);
    append(&follower, 50..57, LONG);
    let (log, opened) = open(&leader).unwrap();
    let frames = opened.unwrap().frames;
    let outline = frames.outline(1, log.end().next_frame - 2).unwrap();
    let stage = |disk: &FakeDisk, most: usize| {
        let (staging, lacking) = Staging::begin(Arc::new(disk.clone()), outline)?;
        for segment in lacking.iter().take(most) {
            staging.add(
                *segment,
                frames.read_segment(&outline, *segment).unwrap().to_vec(),
            )?;
        }
        Ok::<_, Error>(lacking)
    };
    assert_eq!(stage(&follower, 1).unwrap(), [1, 2, 3]);
    assert_eq!(stage(&follower.synced_only(), 0).unwrap(), [2, 3]);

    let mut damaged = frames.read_segment(&outline, 2).unwrap().to_vec();
    damaged[100_000] ^= 1;
    let (staging, _) = Staging::begin(Arc::new(follower.clone()), outline).unwrap();
    assert!(staging.add(2, damaged).unwrap_err().is_damage());

    let install = |disk: &FakeDisk| {
        stage(disk, usize::MAX)?;
        open(disk)?.0.install(b"new".to_vec(), outline).map(drop)
    };
    cut_power_at_every_step(&follower, install, |disk, is_done| match contents(disk) {
        (state, names) if state == "old" => {
            assert!(!is_done && names.into_iter().skip(1).eq(50..57))
        }
        (_, names) => assert!(names.into_iter().eq(0..12)),
    });
}

#[test]
fn a_folder_is_a_single_brokers_or_a_members_and_never_both() {
    let opens_alone = |disk: &FakeDisk| {
        keelmq_storage::open(Arc::new(disk.synced_only()), NEW, |_, _| Ok(())).is_ok()
    };
    let found = |disk: &FakeDisk| MemberLog::found(Arc::new(disk.clone()), |_| b"old".to_vec());
    cut_power_at_every_step(&single_log(), found, |disk, is_done| {
        match Contents::of(disk).unwrap() {
            Contents::Member => {
                assert!(!opens_alone(disk) && contents(disk) == ("old".to_owned(), vec![0]))
            }
            other => assert!(other == Contents::SingleLog && opens_alone(disk) && !is_done),
        }
    });

    let force = |disk: &FakeDisk| {
        leave_group(
            Arc::new(disk.clone()),
            (),
            |(), _, _| Ok(()),
            |(), mut log| {
                log.tail.append(|fields| fields.put_u8(9), Bytes::new());
                log.writer.write(log.tail.take_frame().unwrap()).map(drop)
            },
        )
    };
    cut_power_at_every_step(&founded(), force, |disk, is_done| {
        if Contents::of(disk).unwrap() == Contents::Member {
            assert!(!is_done && !opens_alone(disk));
            // What the forcing has written must never reach the old group.
            assert!(open(disk).is_err() || contents(disk).1 == [0]);
            force(disk).unwrap();
        }
        assert!(opens_alone(disk));
    });
}
