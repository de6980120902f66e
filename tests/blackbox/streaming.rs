//! STREAMQ and CAPEXPRY.

use std::time::Duration;

use keelmq_client::{Message, Reason};

use crate::pairs::{Pair, sender};
use crate::support::*;

#[tokio::test]
async fn each_put_has_its_copy_or_neither_exists_and_the_body_is_logged_once() {
    let mut broker =
        broker("DEF QL(AUDIT) MAXDEPTH(2)\nDEF QL(Q) STREAMQ(AUDIT) STRMQOS(MUSTDUP)").await;
    let queue = open(&broker, "Q").await;
    let mut unit = queue.client().begin();
    unit.put(&queue, "rolled back").await.unwrap();
    unit.rollback().await.unwrap();
    let id = queue
        .put(Message::new("a body to look for").expiry(Duration::from_secs(999)))
        .await
        .unwrap();
    let mut unit = queue.client().begin();
    unit.put(&queue, "committed").await.unwrap();
    unit.commit().await.unwrap();
    assert_refused(
        queue.put("third").await,
        Reason::Q_FULL,
        &["MUSTDUP", "AUDIT"],
    );
    broker.mqsc("ALTER QL(Q) STRMQOS(BESTEF)").await.unwrap();
    queue.put("without a copy").await.unwrap();
    assert_eq!(figure(&broker, "Q", "strmmiss").await, 1);

    broker.kill_and_restart().unwrap();
    assert_eq!(
        output(&broker, &["get", "Q", "--all"], ""),
        "a body to look for\ncommitted\nwithout a copy\n"
    );
    let audit = open(&broker, "AUDIT").await;
    assert_eq!(bodies(&audit).await, ["a body to look for", "committed"]);
    let copy = &browse_all(&audit).await[0];
    assert_eq!((copy.id(), copy.expires_at()), (id, None));
    let log = std::fs::read(broker.data().join("log/0000000001.seg")).unwrap();
    assert_eq!(
        log.windows(18)
            .filter(|bytes| bytes == b"a body to look for")
            .count(),
        1
    );
}

#[tokio::test]
async fn what_a_channel_delivers_is_streamed_too() {
    let pair = Pair::running("", "DEF QL(AUDIT)\nALTER QL(Q) STREAMQ(AUDIT)").await;
    pair.put("Q", &["one", "two"]).await;
    assert_eq!(
        pair.arrived().await,
        bodies(&open(&pair.b, "AUDIT").await).await
    );
}

#[tokio::test]
async fn the_lowest_cap_on_a_route_limits_the_expiry() {
    let broker = broker(
        "DEF QL(Q) CAPEXPRY(6000)\nDEF QA(A) TARGET(Q) CAPEXPRY(9000) CUSTOM('CAPEXPRY(3000)')
         DEF TOPIC(T) TOPICSTR('t') CAPEXPRY(2000)\nDEF SUB(S) TOPICSTR('t/u') DEST(Q)",
    )
    .await;
    for arguments in [
        &["put", "Q"][..],
        &["put", "A"],
        &["publish", "t/u"],
        &["put", "Q", "--expiry", "100s"],
    ] {
        output(&broker, arguments, "x");
    }
    let queue = open(&broker, "Q").await;
    let life = |message: &keelmq_client::Browsed| {
        message
            .expires_at()
            .unwrap()
            .duration_since(message.put_time())
            .unwrap()
            .as_secs()
    };
    assert_eq!(
        browse_all(&queue)
            .await
            .iter()
            .map(life)
            .collect::<Vec<_>>(),
        [600, 300, 200, 100]
    );
    assert_refused(
        queue
            .put(Message::new("x").delay(Duration::from_secs(700)))
            .await,
        Reason::EXPIRY_ERROR,
        &["CAPEXPRY"],
    );
}

#[tokio::test]
async fn queues_that_stream_to_each_other_stop_at_the_limit_of_hops() {
    let streams_to = |qmgr: &str| {
        format!(
            "ALTER QMGR MAXHOPS(4)\nDEF QR(OTHER) RNAME(L) RQMNAME({qmgr})\nDEF QL(L) STREAMQ(OTHER)\n"
        )
    };
    let pair = Pair::running(
        &(streams_to("QMB") + "DEF CHL(BACK) CHLTYPE(RCVR)"),
        &streams_to("QMA"),
    )
    .await;
    let back = sender("BACK", "QMA", pair.a.address()) + "START CHANNEL(BACK)";
    pair.b.mqsc(&back).await.unwrap();
    pair.put("L", &["once"]).await;
    until_figure(&pair.a, "L", "strmmiss", 1).await;
    assert_eq!(
        (
            figure(&pair.a, "L", "curdepth").await,
            figure(&pair.b, "L", "curdepth").await
        ),
        (3, 2)
    );
}
