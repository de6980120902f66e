//! The settings that bound the disk.

use keelmq_client::Reason;

use crate::support::*;

#[tokio::test]
async fn maxfsize_bounds_a_queues_bytes_across_a_restart() {
    let mut broker = broker("DEFINE QLOCAL(Q) MAXFSIZE(1)").await;
    put_all(&open(&broker, "Q").await, [vec![0; 1_000_000], vec![0; 48_576]]).await;
    broker.kill_and_restart().unwrap();
    let queue = open(&broker, "Q").await;
    assert_refused(
        queue.put("x").await,
        Reason::Q_SPACE_NOT_AVAILABLE,
        &["QLOCAL(Q)", "1048576 bytes", "MAXFSIZE(1)"],
    );
    take(&queue).await.ack().await.unwrap();
    queue.put(vec![0; 1_000_000]).await.unwrap();
    broker.mqsc("ALTER QLOCAL(Q) MAXFSIZE(DEFAULT)").await.unwrap();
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
    assert_refused(refused, Reason::Q_SPACE_NOT_AVAILABLE, &["MAXLOGSZ(4194304)"]);
    assert!((60..90).contains(&stored), "{stored}");
    for _ in 0..stored {
        take(&queue).await.ack().await.unwrap();
    }
    eventually("puts resume", async || queue.put("again").await.is_ok()).await;
}
