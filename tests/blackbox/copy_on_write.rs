//! File systems on which overwriting a block can need a new one, on a loop device.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use keelmq_client::Reason;
use keelmq_harness::{BrokerProcess, number_of, numbered_body};
use rustix::process::Signal;

use crate::support::*;

#[track_caller]
fn must(command: &mut Command) -> String {
    let ran = run(command, "");
    assert_eq!(ran.status, 0, "{command:?}: {}", ran.err);
    ran.out
}

/// A file system of its own for a data folder. The broker's output stays outside it.
struct LoopDisk {
    root: PathBuf,
    _image: tempfile::NamedTempFile,
}

impl LoopDisk {
    fn mount(file_system: &str, root: PathBuf) -> Self {
        let image = tempfile::NamedTempFile::new().unwrap();
        // The smallest XFS has 300 MB.
        image.as_file().set_len(320 << 20).unwrap();
        must(
            Command::new(format!("mkfs.{file_system}"))
                .arg("-q")
                .arg(image.path()),
        );
        must(
            Command::new("mount")
                .args(["-o", "loop"])
                .args([image.path(), &root]),
        );
        Self {
            root,
            _image: image,
        }
    }

    /// Another program takes every free block.
    fn fill(&self) {
        let mut filler = std::fs::File::options()
            .create(true)
            .append(true)
            .open(self.root.join("filler"))
            .unwrap();
        for step in [1 << 20, 4096] {
            while filler
                .write_all(&vec![1; step])
                .and_then(|()| filler.sync_data())
                .is_ok()
            {}
        }
    }
}

impl Drop for LoopDisk {
    fn drop(&mut self) {
        _ = Command::new("umount")
            .arg("--lazy")
            .arg(&self.root)
            .status();
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Copied {
    Never,
    WhileStopped,
    /// The broker then serves the copy.
    AndSwapped,
    WhileRunning,
}

async fn survives_a_full_disk(file_system: &str, copied: Copied) {
    const LENGTH: usize = 20_000;
    let parent = std::env::temp_dir();
    let mut broker =
        BrokerProcess::start(BINARY.as_ref(), &parent, &["--segment-size", "4MB"]).unwrap();
    broker.kill().unwrap();
    let disk = LoopDisk::mount(file_system, broker.data());
    broker.start_again().unwrap();
    broker
        .mqsc("DEFINE QLOCAL(Q) MAXDEPTH(99999)")
        .await
        .unwrap();
    put_all(
        &open(&broker, "Q").await,
        (0..500).map(|number| numbered_body(number, LENGTH)),
    )
    .await;

    let (log, other) = (broker.data().join("log"), disk.root.join("copy"));
    match copied {
        Copied::Never => {}
        Copied::WhileRunning => {
            let born = |name| {
                std::fs::metadata(log.join(name))
                    .and_then(|file| file.created())
                    .ok()
            };
            let spares: Vec<_> = ["0000000004.seg", "0000000005.seg"]
                .map(|name| (name, born(name)))
                .into();
            if file_system == "btrfs" {
                must(
                    Command::new("btrfs")
                        .args(["subvolume", "snapshot"])
                        .args([&disk.root, &other]),
                );
            } else {
                // The broker deletes each spare that has been copied, and `cp` fails on a file that vanishes.
                broker.signal(Signal::STOP).unwrap();
                must(Command::new("cp").arg("-a").args([&log, &other]));
                broker.signal(Signal::CONT).unwrap();
            }
            eventually("the spares are allocated afresh", async || {
                spares
                    .iter()
                    .all(|(name, before)| born(name).is_some_and(|now| Some(now) != *before))
            })
            .await;
        }
        Copied::WhileStopped | Copied::AndSwapped => {
            assert!(broker.terminate().unwrap().success());
            if file_system == "btrfs" && copied == Copied::WhileStopped {
                must(
                    Command::new("btrfs")
                        .args(["subvolume", "snapshot"])
                        .args([&disk.root, &other]),
                );
            } else {
                must(Command::new("cp").arg("-a").args([&log, &other]));
            }
            if copied == Copied::AndSwapped {
                std::fs::rename(&log, disk.root.join("original"))
                    .and(std::fs::rename(&other, &log))
                    .unwrap();
            }
            broker.start_again().unwrap();
        }
    }
    disk.fill();

    let (queue, mut stored) = (open(&broker, "Q").await, 500);
    let refused = loop {
        match queue.put(numbered_body(stored, LENGTH)).await {
            Ok(_) => stored += 1,
            refused => break refused,
        }
    };
    assert_refused(
        refused,
        Reason::Q_SPACE_NOT_AVAILABLE,
        &["disk is full", "Other files take"],
    );
    disk.fill();
    broker.kill_and_restart().unwrap();
    let queue = open(&broker, "Q").await;
    for number in 0..stored {
        let delivery = take(&queue).await;
        assert_eq!(number_of(delivery.body()).unwrap(), number, "{copied:?}");
        delivery.ack().await.unwrap();
    }
    std::fs::remove_file(disk.root.join("filler")).unwrap();
    eventually("puts resume", async || queue.put("again").await.is_ok()).await;
}

const CASES: [Copied; 4] = [
    Copied::Never,
    Copied::WhileStopped,
    Copied::AndSwapped,
    Copied::WhileRunning,
];

#[tokio::test]
#[ignore = "needs root, a loop device and xfsprogs: .ci/run runs it"]
async fn a_full_xfs_drains_and_restarts_also_after_a_copy() {
    for copied in CASES {
        survives_a_full_disk("xfs", copied).await;
    }
}

#[tokio::test]
#[ignore = "needs root, a loop device and btrfs-progs: .ci/run runs it"]
async fn a_full_btrfs_drains_and_restarts_also_after_a_snapshot() {
    for copied in CASES {
        survives_a_full_disk("btrfs", copied).await;
    }
}
