//! Units of work.

use futures_util::FutureExt;
use keelmq_client::Reason;
use keelmq_protocol::{Outbound, PutTarget, Request, Response};
use tokio::io::AsyncWriteExt;

use crate::support::*;

#[tokio::test]
async fn a_rollback_a_drop_and_a_close_each_roll_the_unit_back() {
    let broker = broker("DEFINE QLOCAL(Q)").await;
    let watcher = open(&broker, "Q").await;
    put_all(&watcher, ["poison", "next"]).await;
    for (count, ending) in (1..).zip(["rollback", "drop", "close"]) {
        let queue = open(&broker, "Q").await;
        let mut unit = queue.client().begin();
        assert_eq!(
            unit.get(queue.get()).await.unwrap().unwrap().body(),
            "poison"
        );
        unit.put(&queue, "never seen").await.unwrap();
        match ending {
            "rollback" => unit.rollback().await.unwrap(),
            "drop" => drop(unit),
            _ => queue.client().close().await.unwrap(),
        }
        eventually("the unit rolled back", async || {
            backout_counts(&watcher).await == [count, 0]
        })
        .await;
    }
}

#[tokio::test]
async fn one_refused_operation_backs_the_whole_unit_out() {
    let broker = broker("ALTER QMGR MAXUMSGS(2)\nDEFINE QLOCAL(Q) MAXMSGL(5)").await;
    let queue = open(&broker, "Q").await;
    let mut unit = queue.client().begin();
    for body in ["fits", "does not fit", "fits"] {
        drop(unit.put_pipelined(&queue, body).await.unwrap());
    }
    let backed_out = unit.commit().await;
    assert!(!backed_out.as_ref().unwrap_err().is_retryable());
    assert_refused(backed_out, Reason::BACKED_OUT, &["2 of its 3", "2030"]);

    queue.put("old").await.unwrap();
    let mut unit = queue.client().begin();
    unit.put(&queue, "1").await.unwrap();
    unit.put(&queue, "2").await.unwrap();
    assert_refused(
        unit.put(&queue, "3").await,
        Reason::SYNCPOINT_LIMIT_REACHED,
        &["MAXUMSGS(2)"],
    );
    assert_refused(
        unit.get(queue.get()).await,
        Reason::SYNCPOINT_LIMIT_REACHED,
        &[],
    );
    assert_refused(unit.commit().await, Reason::BACKED_OUT, &["2024"]);

    let mut unit = queue.client().begin();
    unit.put(&queue, "1").await.unwrap();
    assert_refused(
        unit.put(&open(&broker, "Q").await, "2").await,
        Reason::HCONN_ERROR,
        &[],
    );
    assert_refused(unit.commit().await, Reason::BACKED_OUT, &[]);
    assert_eq!(
        (bodies(&queue).await, backout_counts(&queue).await),
        (vec!["old".to_owned()], vec![0])
    );
}

#[tokio::test]
async fn a_get_that_is_cancelled_inside_a_unit_never_removes_a_message_unseen() {
    let broker = broker("DEFINE QLOCAL(Q)").await;
    let queue = open(&broker, "Q").await;
    queue.put("order").await.unwrap();
    let mut unit = queue.client().begin();
    let mut get = Box::pin(unit.get(queue.get()));
    // The first poll asks for the message, and the second makes it join the unit.
    for _ in 0..2 {
        assert!((&mut get).now_or_never().is_none());
        bodies(&queue).await;
    }
    drop(get);
    assert_refused(unit.commit().await, Reason::BACKED_OUT, &["cancelled"]);
    assert_eq!(take(&queue).await.body(), "order");
}

#[tokio::test]
async fn calls_that_come_in_one_write_with_their_commit_are_all_answered() {
    let broker = broker("DEFINE QLOCAL(Q)").await;
    let mut raw = Raw::opened(broker.address(), "Q", 10_000).await;
    let put = |unit| Request::Put {
        target: PutTarget::Handle {
            handle: 1,
            after: None,
        },
        unit: Some(unit),
        options: Default::default(),
        descriptor: Default::default(),
    };
    let commit = |unit, operations| Request::Commit { unit, operations };
    let mut numbers = 2..;
    // A commit that waits for the disk, one that is refused, and one that repeats a number and so ends the connection.
    for (unit, operations) in [(1, 2), (2, 3), (3, 2)] {
        let mut batch = Outbound::default();
        for number in numbers.by_ref().take(2) {
            batch.push_start(number, &put(unit), 0);
        }
        let number = if unit == 3 {
            9
        } else {
            numbers.next().unwrap()
        };
        batch.push_start(number, &commit(unit, operations), 0);
        raw.socket.write_all_buf(&mut batch).await.unwrap();
        for _ in 0..2 {
            assert_eq!(raw.receive().await, Some(Response::Done {}));
        }
        let is_committed = raw.receive().await.unwrap() == Response::Done {};
        assert_eq!(is_committed, unit == 1);
    }
    assert_eq!(raw.receive().await, None);
    until_figure(&broker, "Q", "curdepth", 2).await;
}
