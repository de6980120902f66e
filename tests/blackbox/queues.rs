//! Queues, their limits, and the messages on them.

use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use keelmq_client::{CorrelId, Error, Message, Persistence, Reason, Retry};
use keelmq_harness::numbered_body;

use crate::support::*;

#[tokio::test]
async fn a_message_keeps_its_whole_descriptor_across_a_kill() {
    let mut broker = broker("DEFINE QLOCAL(Q)").await;
    let before = SystemTime::now() - Duration::from_millis(1);
    let message = Message::new("body")
        .priority(7)
        .correl_id("order-17")
        .reply_to("ANSWERS")
        .content_type("text/plain");
    let id = admin(&broker)
        .await
        .put(
            "Q",
            message
                .property("région", "eu")
                .expiry(Duration::from_secs(3600)),
        )
        .await
        .unwrap();
    broker.kill_and_restart().unwrap();

    let got = take(&open(&broker, "Q").await).await;
    assert_eq!(
        (
            got.id(),
            got.priority(),
            got.is_persistent(),
            got.backout_count()
        ),
        (id, 7, true, 0)
    );
    assert_eq!(
        (got.correl_id(), got.reply_to()),
        (Some(&CorrelId::from("order-17")), Some(&"ANSWERS".into()))
    );
    assert_eq!(
        (got.content_type(), got.property("région"), &got.body()[..]),
        (Some("text/plain"), Some("eu"), &b"body"[..])
    );
    assert!(got.user().is_some() && (before..=SystemTime::now()).contains(&got.put_time()));
    assert_eq!(
        got.expires_at(),
        Some(got.put_time() + Duration::from_secs(3600))
    );
}

#[tokio::test]
async fn each_limit_refuses_with_its_reason_its_value_and_the_remedy() {
    let broker = broker(
        "ALTER QMGR MAXMSGL(32KB) MAXHANDS(3)\nDEF QL(SMALL) MAXDEPTH(1) MAXMSGL(10)\nDEF QL(BIG)",
    )
    .await;
    let client = broker.connect().await.unwrap();
    let (small, big) = (
        client.queue("SMALL").await.unwrap(),
        client.queue("BIG").await.unwrap(),
    );
    assert_refused(
        small.put(vec![0; 11]).await,
        Reason::MSG_TOO_BIG_FOR_Q,
        &["11 bytes", "MAXMSGL(10)", "ALTER QLOCAL(SMALL) MAXMSGL(11)"],
    );
    assert_refused(
        big.put(vec![0; 32769]).await,
        Reason::MSG_TOO_BIG_FOR_Q_MGR,
        &["MAXMSGL(32768)", "ALTER QMGR"],
    );
    assert_refused(
        big.put(Message::new("x").priority(10)).await,
        Reason::PRIORITY_ERROR,
        &["10"],
    );
    assert_refused(
        big.put(Message::new("x").property("p", "v".repeat(70_000)))
            .await,
        Reason::MD_ERROR,
        &["32768"],
    );
    big.put(vec![0; 32768]).await.unwrap();
    small.put(vec![0; 10]).await.unwrap();
    assert_eq!(small.put("").await.unwrap_err().retry(), Retry::Later);
    assert_refused(
        small.put("").await,
        Reason::Q_FULL,
        &["QLOCAL(SMALL)", "MAXDEPTH(1)"],
    );
    // The same connection can still make room.
    take(&small).await.ack().await.unwrap();
    small.put("").await.unwrap();

    let _third = client.queue("BIG").await.unwrap();
    assert_refused(
        client.queue("BIG").await,
        Reason::HANDLE_NOT_AVAILABLE,
        &["MAXHANDS(3)"],
    );
    assert_refused(
        client.put("big", "x").await,
        Reason::UNKNOWN_OBJECT_NAME,
        &["'big'", "QLOCAL(BIG)", "case"],
    );
    assert_eq!(
        client.put("NONE", "x").await.unwrap_err().retry(),
        Retry::Never
    );
}

#[tokio::test]
async fn an_ordered_producer_leaves_no_gap_after_a_refusal() {
    let broker = broker("DEFINE QLOCAL(Q) MAXMSGL(3)").await;
    let queue = open(&broker, "Q").await;
    let mut producer = queue.producer().await.unwrap();
    let mut outcomes = Vec::new();
    for body in ["1", "too long", "3", "4"] {
        outcomes.push(producer.send(body).await.unwrap());
    }
    let reasons: Vec<_> = futures_util::future::join_all(outcomes)
        .await
        .iter()
        .map(|put| put.as_ref().err().map(|e| e.reason().0))
        .collect();
    assert_eq!(reasons, [None, Some(2030), Some(9003), Some(9003)]);
    producer.resume();
    producer.send("5").await.unwrap().await.unwrap();
    assert_eq!(bodies(&queue).await, ["1", "5"]);
}

#[tokio::test]
async fn a_client_makes_queues_from_models_and_dropping_a_temporary_one_ends_it() {
    let broker = broker("DEFINE QMODEL(KEPT) DEFTYPE(PERMDYN) MAXDEPTH(7)").await;
    let client = broker.connect().await.unwrap();
    let temporary = client.temporary_queue().await.unwrap();
    let others = open(&broker, temporary.name()).await;
    others.put("reply").await.unwrap();
    assert!(!take(&temporary).await.is_persistent());
    assert_refused(
        others
            .put(Message::new("x").persistence(Persistence::Persistent))
            .await,
        Reason::PERSISTENT_NOT_ALLOWED,
        &[],
    );
    let waiting = tokio::spawn(others.get().correl_id("never").wait(PATIENCE).into_future());
    // The get is sent during this round trip.
    others.depths().await.unwrap();
    drop(temporary);
    assert_refused(waiting.await.unwrap(), Reason::Q_DELETED, &["temporary"]);

    let kept = client.queue_from_model("KEPT", "APP.*").await.unwrap();
    assert_eq!(figure(&broker, kept.name(), "maxdepth").await, 7);
}

#[tokio::test]
async fn a_get_and_a_browse_carry_their_selectors() {
    let broker = broker("DEFINE QLOCAL(Q)").await;
    let queue = open(&broker, "Q").await;
    for (body, id) in [("1", "a"), ("2", "b"), ("3", "b")] {
        queue.put(Message::new(body).correl_id(id)).await.unwrap();
    }
    let last = queue.put("4").await.unwrap();
    let by_both = queue.get().message_id(last).correl_id("a");
    assert!(by_both.await.unwrap().is_none());
    let by_id = queue.get().message_id(last).await.unwrap().unwrap();
    assert_eq!(by_id.body(), "4");
    let second = queue.get().correl_id("b").await.unwrap().unwrap();
    assert_eq!(second.body(), "2");
    let hopeless = queue
        .get()
        .correl_id("none")
        .wait(Duration::from_millis(20));
    assert!(hopeless.await.unwrap().is_none());

    let browser = queue.browse().correl_id("b");
    let held: Vec<bool> = browser
        .map_ok(|message| message.is_held())
        .try_collect()
        .await
        .unwrap();
    assert_eq!(held, [true, false]);
}

#[tokio::test]
async fn a_body_of_100_mb_survives_a_kill_and_never_sits_in_the_brokers_memory() {
    let mut broker = broker("ALTER QMGR MAXMSGL(100MB)\nDEFINE QLOCAL(Q) MAXMSGL(100MB)").await;
    let body: bytes::Bytes = numbered_body(1, 1_048_573).repeat(101).into();
    let queue = open(&broker, "Q").await;
    assert_refused(
        queue.put(body.slice(..(100 << 20) + 1)).await,
        Reason::MSG_TOO_BIG_FOR_Q_MGR,
        &[],
    );
    queue.put(body.slice(..100 << 20)).await.unwrap();
    assert!(broker.memory().unwrap().peak < 100.0);
    broker.kill_and_restart().unwrap();
    assert!(take(&open(&broker, "Q").await).await.body() == &body[..100 << 20]);
    assert!(broker.memory().unwrap().peak < 100.0);
}

#[tokio::test]
async fn non_persistent_messages_beyond_their_memory_go_to_disk_and_still_end_at_restart() {
    let mut broker = broker("DEFINE QLOCAL(Q)").await;
    let (queue, base) = (open(&broker, "Q").await, numbered_body(1, 60_000));
    let body = |number: usize| base.slice(number..).to_vec();
    put_all(
        &queue,
        (0..1400).map(|number| Message::new(body(number)).non_persistent()),
    )
    .await;
    let segments = std::fs::read_dir(broker.data().join("log"))
        .unwrap()
        .count();
    assert!(segments > 15, "{segments}");
    let browsed: Vec<_> = queue.browse().try_collect().await.unwrap();
    assert!(
        browsed.len() == 1400
            && browsed
                .iter()
                .enumerate()
                .all(|(number, message)| message.body() == &body(number))
    );
    broker.kill_and_restart().unwrap();
    assert_eq!(figure(&broker, "Q", "curdepth").await, 0);
}

#[tokio::test]
async fn concurrent_requests_get_their_own_replies_and_a_late_one_is_discarded() {
    let broker = broker("DEFINE QLOCAL(ECHO)").await;
    let (asking, serving) = (open(&broker, "ECHO").await, open(&broker, "ECHO").await);
    assert!(matches!(
        asking
            .request("nobody home", Duration::from_millis(10))
            .await,
        Err(Error::NoReply(_))
    ));
    let mut service = serving.consume().await.unwrap();
    tokio::spawn(async move {
        while let Ok(request) = service.receive().await {
            let mut unit = serving.client().begin();
            unit.reply(&request, request.body().clone()).await.unwrap();
            unit.ack(request);
            _ = unit.commit().await;
        }
    });
    let replies = futures_util::future::try_join_all(
        (0..50).map(|n| asking.request(n.to_string(), PATIENCE)),
    )
    .await
    .unwrap();
    assert!(
        replies
            .iter()
            .enumerate()
            .all(|(n, reply)| reply.body() == &n.to_string())
    );
    until_figure(&broker, "REPLY.*", "curdepth", 0).await;
}

#[tokio::test]
async fn a_second_request_with_the_same_id_is_refused_and_the_first_gets_its_reply() {
    let broker = broker("DEFINE QLOCAL(ECHO)").await;
    let (asking, serving) = (open(&broker, "ECHO").await, open(&broker, "ECHO").await);
    let ask = || asking.request(Message::new("price?").sender_id("item-7"), PATIENCE);
    let second = async {
        let question = take(&serving).await;
        assert_refused(ask().await, Reason::OBJECT_IN_USE, &["item-7"]);
        question.reply("42").await.unwrap();
        question.ack().await.unwrap();
    };
    let (first, ()) = tokio::join!(ask(), second);
    assert_eq!(first.unwrap().body(), "42");
    assert_eq!(figure(&broker, "ECHO", "curdepth").await, 0);
}

#[tokio::test]
async fn a_client_on_tcp_neither_administers_nor_uses_system_queues() {
    let broker = broker("").await;
    let client = broker.connect().await.unwrap();
    assert_refused(
        client.mqsc("DEFINE QLOCAL(Q)").await,
        Reason::NOT_AUTHORIZED,
        &["Unix socket"],
    );
    assert_refused(
        client.put("SYSTEM.DEFAULT.LOCAL.QUEUE", "x").await,
        Reason::NOT_AUTHORIZED,
        &[],
    );
    assert_refused(
        client
            .queue_from_model("SYSTEM.DEFAULT.MODEL.QUEUE", "SYSTEM.MINE")
            .await,
        Reason::NOT_AUTHORIZED,
        &[],
    );
}
