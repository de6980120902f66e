//! Channels on a good day: their types, their terms, and the commands that run them.

use std::time::Duration;

use keelmq_client::{Message, Options, Reason};
use keelmq_harness::numbered_body;

use crate::pairs::*;
use crate::support::*;

#[tokio::test]
async fn a_message_crosses_whole_in_batches_of_the_agreed_size() {
    let pair = Pair::new(
        "ALTER CHL(C) CHLTYPE(SDR) BATCHSZ(20) HBINT(7) MAXMSGL(1MB)",
        "ALTER CHL(C) CHLTYPE(RCVR) BATCHSZ(10) HBINT(9) NPMSPEED(NORMAL)",
    )
    .await;
    let long = numbered_body(1, 1 << 20);
    let message = Message::new(long.clone())
        .priority(9)
        .correl_id("c")
        .reply_to("BACK")
        .property("k", "v")
        .expiry(PATIENCE * 10);
    let id = admin(&pair.a).await.put("Q", message).await.unwrap();
    put_all(
        &open(&pair.a, "Q").await,
        (1..100).map(|number| number.to_string()),
    )
    .await;
    let waiting = open(&pair.a, "QMB")
        .await
        .browse()
        .next_message()
        .await
        .unwrap()
        .unwrap();
    assert_eq!(waiting.destination(), Some(&"Q@QMB".into()));
    pair.a.mqsc("START CHANNEL(C)").await.unwrap();

    let got = take(&open(&pair.b, "Q").await).await;
    assert!(
        got.body() == &long
            && got.destination().is_none()
            && got.expires_at() >= waiting.expires_at()
    );
    assert_eq!(
        (got.id(), got.priority(), got.put_time(), got.user()),
        (id, 9, waiting.put_time(), waiting.user())
    );
    assert_eq!(
        (got.correl_id(), got.property("k"), got.reply_to()),
        (waiting.correl_id(), Some("v"), Some(&"BACK@QMA".into()))
    );
    for (end, partner) in [(&pair.a, "QMB"), (&pair.b, "QMA")] {
        let status = until(end, "lstseqno", 100).await;
        let figures = [
            "batchsz", "maxmsgl", "hbint", "msgs", "batches", "xbatchsz", "curmsgs",
        ]
        .map(|name| status[name].as_u64().unwrap());
        assert_eq!(figures, [10, 1 << 20, 8, 100, 10, 10, 0], "{status}");
        assert!(
            status["status"] == "RUNNING"
                && status["rqmname"] == partner
                && status["npmspeed"] == "NORMAL",
            "{status}"
        );
    }
    assert!(status(&pair.a).await["nettime"].as_u64() > Some(0));
}

#[tokio::test]
async fn batchint_keeps_a_batch_open_and_batchlim_ends_it() {
    let pair = Pair::running("ALTER CHL(C) CHLTYPE(SDR) BATCHINT(999999) BATCHLIM(1)", "").await;
    pair.put("Q", &["1", "2"]).await;
    until(&pair.b, "curmsgs", 2).await;
    assert!(
        bodies(&open(&pair.b, "Q").await).await.is_empty()
            && status(&pair.a).await["indoubt"] == "YES"
    );
    pair.put("Q", &[&"k".repeat(1024)]).await;
    assert_eq!(
        (
            pair.arrived().await.len(),
            status(&pair.a).await["batches"].as_u64()
        ),
        (3, Some(1))
    );

    pair.a
        .mqsc("ALTER CHL(C) CHLTYPE(SDR) BATCHINT(30)")
        .await
        .unwrap();
    pair.put("Q", &["4"]).await;
    assert_eq!(pair.arrived().await.len(), 4);
}

#[tokio::test]
async fn fast_messages_take_no_number_and_normal_ones_do() {
    for (speed, last_number) in [("FAST", 1), ("NORMAL", 3)] {
        let pair = Pair::running(&format!("ALTER CHL(C) CHLTYPE(SDR) NPMSPEED({speed})"), "").await;
        put_all(
            &open(&pair.a, "Q").await,
            [
                Message::new("1").non_persistent(),
                Message::new("2").non_persistent(),
                "3".into(),
            ],
        )
        .await;
        assert_eq!(pair.arrived().await, ["1", "2", "3"]);
        assert_eq!(status(&pair.b).await["lstseqno"], last_number);
    }
}

#[tokio::test]
async fn a_channel_stays_started_or_stopped_across_a_restart_and_an_idle_one_wakes() {
    let mut pair = Pair::running("ALTER CHL(C) CHLTYPE(SDR) DISCINT(1)", "").await;
    until_status(&pair.a, "INACTIVE").await;
    pair.put("Q", &["wakes it"]).await;
    assert_eq!(pair.arrived().await, ["wakes it"]);
    pair.a.kill_and_restart().unwrap();
    pair.put("Q", &["after a restart"]).await;
    assert_eq!(pair.arrived().await.len(), 2);

    pair.a.mqsc("STOP CHANNEL(C)").await.unwrap();
    pair.put("Q", &["waits"]).await;
    pair.a.kill_and_restart().unwrap();
    assert!(status(&pair.a).await["status"] == "STOPPED" && status(&pair.a).await["xqmsgsa"] == 1);
    assert!(
        pair.a
            .mqsc("PING CHANNEL(C)")
            .await
            .unwrap()
            .contains("CHANNEL(C) CHLTYPE(RCVR) on QMB answered")
    );

    pair.b.mqsc("STOP CHANNEL(C)").await.unwrap();
    pair.a.mqsc("START CHANNEL(C)").await.unwrap();
    assert_error(
        &until_status(&pair.a, "RETRYING").await,
        2537,
        &["START CHANNEL(C) there"],
    );
    pair.b.mqsc("START CHANNEL(C)").await.unwrap();
    assert_eq!(pair.arrived().await.len(), 3);
    assert_eq!(
        command(&admin(&pair.a).await, "DELETE CHANNEL(C)").await["reason"],
        2042
    );
    pair.a
        .mqsc("STOP CHANNEL(C) MODE(FORCE)\nDELETE CHANNEL(C)\nDELETE QLOCAL(QMB)")
        .await
        .unwrap();
    pair.a.kill_and_restart().unwrap();
}

#[tokio::test]
async fn a_channel_says_why_it_retries_tries_each_address_and_stops_when_its_tries_are_spent() {
    let pair = Pair::new("", "DELETE CHANNEL(C)").await;
    let dead = keelmq_harness::Relay::start("", Duration::ZERO).unwrap();
    pair.a
        .mqsc(&format!(
            "ALTER CHL(C) CHLTYPE(SDR) CONNAME('{}') SHORTRTY(1) LONGRTY(1) LONGTMR(0)\nSTART CHL(C)",
            dead.address()
        ))
        .await
        .unwrap();
    assert_eq!(until_status(&pair.a, "STOPPED").await["shortrts"], 0);

    // The first address refuses, since the relay listens on 127.0.0.1 alone. The second answers and hangs up.
    let port = pair.relay.address().rsplit(':').next().unwrap();
    pair.a.mqsc(&format!("ALTER CHL(C) CHLTYPE(SDR) CONNAME('127.0.0.2({port}), {}, 127.0.0.1({port})') SHORTRTY(9999)\nSTART CHL(C)", dead.address())).await.unwrap();
    assert_error(
        &until(&pair.a, "lastrc", 2540).await,
        2540,
        &["QMB has no channel 'C'"],
    );
    assert_eq!(
        command(&admin(&pair.a).await, "PING CHANNEL(C)").await["reason"],
        2540
    );
    assert_eq!(
        command(&admin(&pair.a).await, "DIS CHS(*) WHERE(CHLTYPE EQ SDR)").await["objects"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    pair.b
        .mqsc("DEFINE CHANNEL(C) CHLTYPE(RCVR)")
        .await
        .unwrap();
    until_status(&pair.a, "RUNNING").await;
    pair.a.mqsc("STOP CHL(C)").await.unwrap();
    until_status(&pair.a, "STOPPED").await;
    let findings = keelmq(&pair.a, &["status"], "").out;
    assert!(
        findings.contains("administrator") && !findings.contains("has no channel"),
        "{findings}"
    );
    assert_eq!(
        command(
            &admin(&pair.a).await,
            "DEFINE CHANNEL(X) CHLTYPE(SDR) XMITQ(QMB)"
        )
        .await["reason"],
        9013
    );
}

#[tokio::test]
async fn a_requester_fetches_from_a_server_and_is_called_back_by_a_sender() {
    for kind in ["SVR", "SDR"] {
        let b = named("QMB", "DEF QL(Q)").await;
        let conname = if kind == "SDR" { b.address() } else { " " };
        let a = named(
            "QMA",
            &format!("DEF QL(QMB) USAGE(XMITQ)\nDEF CHL(C) CHLTYPE({kind}) XMITQ(QMB) CONNAME('{conname}')"),
        )
        .await;
        a.connect()
            .await
            .unwrap()
            .put("Q@QMB", "fetched")
            .await
            .unwrap();
        b.mqsc(&format!(
            "DEF CHL(C) CHLTYPE(RQSTR) CONNAME('{}')\nSTART CHL(C)",
            a.address()
        ))
        .await
        .unwrap();
        assert_eq!(take(&open(&b, "Q").await).await.body(), "fetched");
        assert_eq!(until(&a, "lstseqno", 1).await["status"], "RUNNING");
        assert!(
            keelmq(&a, &["route", "Q@QMB"], "")
                .out
                .contains("QMB  QLOCAL(Q)")
        );
    }
}

#[tokio::test]
async fn one_receiver_keeps_a_sequence_for_each_sender() {
    let pair = Pair::running("", "").await;
    let other = named(
        "QMC",
        &format!("{}START CHL(C)", sender("C", "QMB", pair.b.address())),
    )
    .await;
    pair.put("Q", &["a1", "a2"]).await;
    other
        .connect()
        .await
        .unwrap()
        .put("Q@QMB", "c1")
        .await
        .unwrap();
    until_figure(&pair.b, "Q", "curdepth", 3).await;
    let rows = command(
        &admin(&pair.b).await,
        "DISPLAY CHSTATUS(*) RQMNAME LSTSEQNO WHERE(LSTSEQNO GT 0)",
    )
    .await["objects"]
        .take();
    assert_eq!(
        [0, 1].map(|row| (
            rows[row]["rqmname"].as_str(),
            rows[row]["lstseqno"].as_u64()
        )),
        [(Some("QMA"), Some(2)), (Some("QMC"), Some(1))]
    );
}

#[tokio::test]
async fn a_listener_starts_by_command_or_with_the_broker() {
    let mut broker = broker(
        "DEF LISTENER(L) TRPTYPE(TCP) IPADDR(127.0.0.1) PORT(0) CONTROL(QMGR)\nSTART LISTENER(L)",
    )
    .await;
    let status = async |broker: &_| {
        command(&admin(broker).await, "DISPLAY LSSTATUS(L)").await["objects"][0].take()
    };
    for _ in 0..2 {
        let port = status(&broker).await["port"].take();
        keelmq_client::Options::new()
            .no_reconnect()
            .connect(format!("127.0.0.1:{port}"))
            .await
            .unwrap();
        assert_eq!(
            command(&admin(&broker).await, "DELETE LISTENER(L)").await["reason"],
            2042
        );
        broker.mqsc("STOP LISTENER(L)").await.unwrap();
        assert_eq!(status(&broker).await["status"], "STOPPED");
        broker.kill_and_restart().unwrap();
    }
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let own_port = broker.address().rsplit(':').next().unwrap();
    broker.mqsc(&format!("DEF LSTR(OWN) IPADDR(127.0.0.1) PORT({own_port})\nSTART LSTR(OWN)\nDEF LSTR(M) LIKE(OWN) PORT({})", taken.local_addr().unwrap().port())).await.unwrap();
    assert_eq!(
        command(&admin(&broker).await, "START LISTENER(M)").await["reason"],
        9012
    );
}

#[tokio::test]
async fn a_client_channel_has_its_own_limits_and_the_supplied_one_has_none() {
    let broker = broker("DEF QL(Q)\nDEF CHL(APP) CHLTYPE(SVRCONN) MAXMSGL(10) MAXINST(1)").await;
    let through = async |channel: &str| {
        Options::new()
            .no_reconnect()
            .channel(channel)
            .connect(broker.address())
            .await
    };
    assert_refused(
        through("NONE").await,
        Reason::UNKNOWN_CHANNEL_NAME,
        &["'NONE'"],
    );
    let queue = through("APP").await.unwrap().queue("Q").await.unwrap();
    assert_refused(
        through("APP").await,
        Reason::CHANNEL_NOT_AVAILABLE,
        &["MAXINST(1)"],
    );
    assert_refused(
        queue.put(vec![0; 11]).await,
        Reason::DATA_LENGTH_ERROR,
        &["ALTER CHANNEL(APP) CHLTYPE(SVRCONN) MAXMSGL(11)"],
    );
    open(&broker, "Q").await.put(vec![0; 11]).await.unwrap();
    assert_refused(queue.get().await, Reason::DATA_LENGTH_ERROR, &[]);
    assert_refused(
        queue.browse().next_message().await,
        Reason::DATA_LENGTH_ERROR,
        &[],
    );
    broker
        .mqsc("ALTER CHL(APP) CHLTYPE(SVRCONN) MAXMSGL(0)")
        .await
        .unwrap();
    take(&queue).await.ack().await.unwrap();

    let mut consumer = queue.consume().await.unwrap();
    assert_eq!(status_of(&admin(&broker).await, "APP").await["curinst"], 1);
    broker
        .mqsc("STOP CHL(APP)\nSTOP CHL(SYSTEM.AUTO.SVRCONN)")
        .await
        .unwrap();
    assert_refused(
        consumer.receive().await,
        Reason::CHANNEL_NOT_AVAILABLE,
        &["stopped"],
    );
    assert!(broker.connect().await.is_err());
    broker.mqsc("START CHL(SYSTEM.AUTO.SVRCONN)").await.unwrap();
    broker.connect().await.unwrap();
}

#[tokio::test]
async fn a_sender_ends_when_its_queue_goes_with_a_subscription() {
    let pair = Pair::new(
        "DEF QMODEL(M) DEFTYPE(PERMDYN) USAGE(XMITQ)\nDEF TOPIC(T) TOPICSTR('t') MDURMDL(M)\nDEF SUB(S) TOPICSTR('t') DESTCLAS(MANAGED)",
        "",
    )
    .await;
    let shown = command(&admin(&pair.a).await, "DISPLAY SUB(S) DEST").await;
    let queue = shown["objects"][0]["dest"].as_str().unwrap();
    let script = format!("ALTER CHL(C) CHLTYPE(SDR) XMITQ({queue})\nSTART CHL(C)");
    pair.a.mqsc(&script).await.unwrap();
    until_status(&pair.a, "RUNNING").await;
    pair.a.mqsc("DELETE SUB(S)\nSTART CHL(C)").await.unwrap();
    until_status(&pair.a, "RETRYING").await;
}
