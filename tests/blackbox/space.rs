//! The settings that bound the disk.

use std::process::Command;

use keelmq_client::{Message, Reason};
use keelmq_harness::{BrokerProcess, number_of, numbered_body};

use crate::support::*;

#[tokio::test]
async fn maxfsize_bounds_a_queues_bytes_across_a_restart() {
    let mut broker = broker("DEFINE QLOCAL(Q) MAXFSIZE(1)").await;
    put_all(
        &open(&broker, "Q").await,
        [vec![0; 1_000_000], vec![0; 48_576]],
    )
    .await;
    broker.kill_and_restart().unwrap();
    let queue = open(&broker, "Q").await;
    assert_refused(
        queue.put("x").await,
        Reason::Q_SPACE_NOT_AVAILABLE,
        &["QLOCAL(Q)", "1048576 bytes", "MAXFSIZE(1)"],
    );
    take(&queue).await.ack().await.unwrap();
    queue.put(vec![0; 1_000_000]).await.unwrap();
    broker
        .mqsc("ALTER QLOCAL(Q) MAXFSIZE(DEFAULT)")
        .await
        .unwrap();
    queue.put("x").await.unwrap();
    assert_eq!(figure(&broker, "Q", "curfsize").await, 2);
}

#[tokio::test]
async fn maxlogsz_bounds_the_log_and_draining_lets_puts_resume() {
    let broker = broker("ALTER QMGR MAXLOGSZ(4MB)\nDEFINE QLOCAL(Q)").await;
    let (queue, mut stored) = (open(&broker, "Q").await, 0);
    let refused = loop {
        match queue.put(vec![0; 50_000]).await {
            Ok(_) => stored += 1,
            refused => break refused,
        }
    };
    assert_refused(
        refused,
        Reason::Q_SPACE_NOT_AVAILABLE,
        &["MAXLOGSZ(4194304)"],
    );
    assert!((60..90).contains(&stored), "{stored}");
    for _ in 0..stored {
        take(&queue).await.ack().await.unwrap();
    }
    eventually("puts resume", async || queue.put("again").await.is_ok()).await;
}

#[tokio::test]
async fn under_churn_the_disk_holds_twice_the_live_bytes_and_a_constant() {
    const LENGTH: u64 = 20_000;
    let broker = broker("DEFINE QLOCAL(OLD)\nDEFINE QLOCAL(BUSY)").await;
    let (old, busy) = (open(&broker, "OLD").await, open(&broker, "BUSY").await);
    let mut consumer = busy.consume().await.unwrap();
    for round in 1..=250 {
        // Some of every segment stays alive, so none can simply be freed.
        put_all(&old, vec![vec![1; LENGTH as usize]; 2]).await;
        put_all(&busy, vec![vec![2; LENGTH as usize]; 20]).await;
        for _ in 0..20 {
            consumer.receive().await.unwrap().ack_pipelined();
        }
        let files = std::fs::read_dir(broker.data().join("log")).unwrap();
        let used: u64 = files
            .filter_map(|file| Some(file.ok()?.metadata().ok()?.len()))
            .sum();
        assert!(
            used <= 2 * round * 2 * LENGTH + (28 << 20),
            "{used} bytes in round {round}"
        );
    }
}

#[tokio::test]
async fn a_backlog_far_larger_than_memory_restarts_and_drains() {
    const COUNT: usize = 8000;
    let mut broker = broker("DEFINE QLOCAL(Q) MAXDEPTH(99999)").await;
    let body = bytes::Bytes::from(vec![7; 50_000]);
    put_all(&open(&broker, "Q").await, vec![body.clone(); COUNT]).await;
    broker.kill_and_restart().unwrap();
    let mut consumer = open(&broker, "Q").await.consume().await.unwrap();
    for _ in 0..COUNT {
        consumer.receive().await.unwrap().ack_pipelined();
    }
    let after_draining = broker.memory().unwrap().peak;
    assert!(
        after_draining < 40.0,
        "400 MB of bodies took {after_draining} MiB"
    );

    put_all(
        &open(&broker, "Q").await,
        vec![Message::new(body).non_persistent(); COUNT],
    )
    .await;
    let with_light_backlog = broker.memory().unwrap().peak;
    assert!(
        with_light_backlog < 200.0,
        "400 MB of non-persistent bodies took {with_light_backlog} MiB"
    );
}

/// A mount namespace of the broker's own would end with it, and lose the data before the restart.
pub struct SmallDisk(pub std::path::PathBuf);

impl SmallDisk {
    pub fn mount(path: &std::path::Path, megabytes: u32) -> Self {
        let size = format!("size={megabytes}m");
        let arguments = ["-t", "tmpfs", "-o", &size, "tmpfs"];
        let mounted = run(Command::new("mount").args(arguments).arg(path), "");
        assert_eq!(mounted.status, 0, "{}", mounted.err);
        Self(path.to_owned())
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[tokio::test]
#[ignore = "needs root, to mount a small file system: .ci/run runs it"]
async fn on_a_really_full_file_system_all_but_puts_work_and_draining_frees_it() {
    let folder = tempfile::tempdir().unwrap();
    let disk = SmallDisk::mount(folder.path(), 24);
    let mut broker = BrokerProcess::start(
        BINARY.as_ref(),
        disk.0.as_path(),
        &["--segment-size", "1MB"],
    )
    .unwrap();
    broker
        .mqsc("DEFINE QLOCAL(Q) MAXDEPTH(99999)")
        .await
        .unwrap();
    let (queue, mut stored) = (open(&broker, "Q").await, 0);
    let refused = loop {
        match queue.put(numbered_body(stored, 10_000)).await {
            Ok(_) => stored += 1,
            refused => break refused,
        }
    };
    assert_refused(refused, Reason::Q_SPACE_NOT_AVAILABLE, &["disk is full"]);
    // Another program takes what little is left.
    _ = std::fs::write(disk.0.as_path().join("filler"), vec![0; 4 << 20]);
    broker.kill_and_restart().unwrap();
    broker.mqsc("DEFINE QLOCAL(MADE.WHILE.FULL)").await.unwrap();
    let queue = keelmq_client::connect(broker.address())
        .await
        .unwrap()
        .queue("Q")
        .await
        .unwrap();
    for number in 0..stored {
        let mut unit = queue.client().begin();
        assert_eq!(
            number_of(unit.get(queue.get()).await.unwrap().unwrap().body()).unwrap(),
            number
        );
        unit.commit().await.unwrap();
    }
    eventually("puts resume", async || queue.put("again").await.is_ok()).await;
}
