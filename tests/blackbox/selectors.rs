//! Typed properties and selectors, through the client, the command line, channels and peers of the first release.

use keelmq_client::{Message, PropertyValue, Reason, Reports};
use keelmq_protocol::{ChannelFrame, Decoder, Outbound, Piece, Request, Response, Terms};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::codec::Decoder as _;

use crate::pairs::*;
use crate::support::*;

fn order(body: &str, amount: i32) -> Message {
    Message::new(body.to_owned()).typed_property("amount", amount)
}

#[tokio::test]
async fn a_match_behind_300_000_messages_arrives_after_a_restart() {
    let mut broker = broker("DEF QL(Q) MAXDEPTH(999999)").await;
    let queue = open(&broker, "Q").await;
    put_all(&queue, (0..300_000).map(|_| order("", 1))).await;
    queue.put(order("large", 500)).await.unwrap();
    broker.kill_and_restart().unwrap();
    let large = open(&broker, "Q")
        .await
        .select("amount > 100")
        .await
        .unwrap();
    assert_eq!(large.get().await.unwrap().unwrap().body(), "large");
}

#[tokio::test]
async fn the_command_line_keeps_types_and_selects_in_every_command() {
    let broker = broker("DEF QL(Q) BOQNAME(BACK)\nDEF QL(BACK)\nDEF QL(COPY)").await;
    let run = |line: &str, input: &str| {
        let ran = keelmq(&broker, &line.split('|').collect::<Vec<_>>(), input);
        assert_eq!(ran.status, 0, "{line}: {ran:?}");
        ran.out
    };
    for number in 1..=4 {
        run(
            &format!("put|Q|--body|{number}|--property|n:={number}|--property|t=1|--subject|S"),
            "",
        );
    }
    let typed = json!({ "body": "", "sender_id": "me", "key_sequence": 2, "properties": { "b": "00ff", "d": 1.0, "l": 5, "x": null }, "property_types": { "b": "bytes", "l": "long" } });
    run("put|COPY|--json", &typed.to_string());
    let copy: Value = serde_json::from_str(&run("get|COPY|--json", "")).unwrap();
    for (name, value) in typed.as_object().unwrap() {
        assert_eq!(&copy[name], value, "{name}");
    }

    assert_eq!(
        run("browse|Q|--selector|n > 2 AND JMSType = 'S'", ""),
        "3\n4\n"
    );
    assert_eq!(run("get|Q|--all|--selector|n = 2 OR t = 1", ""), "2\n");
    run(
        "work|Q|--until-empty|--selector|n >= 3|--|sh|-c|exit 65",
        "",
    );
    run("replay|BACK|--selector|n = 4", "");
    run("discard|BACK|--selector|n = 3", "");
    assert_eq!(run("browse|Q", "") + &run("browse|BACK", ""), "1\n4\n");

    run("subscribe|t|--durable|d|--all|--selector|n = 2", "");
    run("publish|t|--body|no|--property|n:=1", "");
    run("publish|t|--body|yes|--property|n:=2", "");
    assert_eq!(run("subscribe|--durable|d|--all", ""), "yes\n");
    let bad = keelmq(&broker, &["get", "Q", "--selector", "n ="], "");
    assert!(
        bad.status == 1 && bad.err.contains("character 4"),
        "{bad:?}"
    );
}

#[tokio::test]
async fn a_channel_carries_the_types_and_a_report_names_the_senders_id() {
    let pair = Pair::running("", "DEF QL(REPORTS)").await;
    let reports = Reports {
        arrival: true,
        ..Reports::default()
    };
    let message = order("x", 5)
        .subject("S")
        .sender_id("mine")
        .reply_to("REPORTS@QMB")
        .reports(reports);
    open(&pair.a, "Q@QMB").await.put(message).await.unwrap();
    let got = take(&open(&pair.b, "Q").await).await;
    assert_eq!(
        (got.typed_property("amount"), got.subject()),
        (Some(PropertyValue::Integer(5)), Some("S"))
    );
    let report = take(&open(&pair.b, "REPORTS").await).await;
    assert_eq!(report.correl_id(), Some(&"mine".into()));
}

#[tokio::test]
async fn a_client_of_the_first_release_gets_the_values_as_text() {
    let broker = broker("DEF QL(Q)").await;
    open(&broker, "Q").await.put(order("x", 5)).await.unwrap();
    let mut old = Raw::opened(broker.address(), "Q", 5000).await;
    old.send(
        9,
        Request::Get {
            handle: 1,
            selector: Default::default(),
            wait_ms: None,
        },
    )
    .await;
    let Some(Response::Delivery { descriptor, .. }) = old.receive().await else {
        panic!("no delivery came");
    };
    assert!(descriptor.extension.is_empty() && descriptor.properties["amount"] == "5");
}

#[tokio::test]
async fn a_channel_to_the_first_release_carries_plain_messages_and_dead_letters_the_others() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let broker = broker(&format!(
        "DEF QL(DEAD)\nALTER QMGR DEADQ(DEAD)\nDEF QL(OLD) USAGE(XMITQ)\nDEF CHL(C) CHLTYPE(SDR) XMITQ(OLD) CONNAME('{}')\nSTART CHL(C)",
        listener.local_addr().unwrap()
    ))
    .await;
    put_all(
        &open(&broker, "Q@OLD").await,
        [order("typed", 5), Message::new("plain")],
    )
    .await;

    // The first release answers a call with these two frames, and no version.
    let (mut socket, _) = listener.accept().await.unwrap();
    let mut out = Outbound::default();
    let terms = Terms {
        max_length: 1000,
        batch_size: 1,
        heartbeat: 0,
        fast: false,
    };
    out.push_start(
        0,
        &ChannelFrame::Terms {
            qmgr: "OLD".into(),
            terms,
        },
        0,
    );
    out.push_start(
        0,
        &ChannelFrame::Position {
            identity: [1; 16],
            number: 0,
            batch: 0,
            was_reset: false,
        },
        0,
    );
    socket.write_all_buf(&mut out).await.unwrap();
    let mut decoder = Decoder::new(u32::MAX, 1000);
    let mut input = bytes::BytesMut::new();
    let body = loop {
        match decoder.decode(&mut input).unwrap() {
            Some(Piece::Whole {
                frame: ChannelFrame::Message { .. },
                body,
                ..
            }) => break body,
            Some(_) => {}
            None => assert!(socket.read_buf(&mut input).await.unwrap() > 0),
        }
    };
    assert_eq!(body, "plain");
    let dead = take(&open(&broker, "DEAD").await).await;
    assert_eq!(
        dead.dead_letter().unwrap().cause.reason,
        Reason::FUNCTION_NOT_SUPPORTED
    );
    assert_eq!(dead.typed_property("amount"), Some(5.into()));
}
