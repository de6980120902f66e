//! A data folder and a conversation from the first release, which every later one must understand.
//!
//! Once released, a fixture is never written again: a new format adds a folder beside it.

use std::path::{Path, PathBuf};

use bytes::{Buf, Bytes};
use futures_util::TryStreamExt;
use keelmq_client::{Message, Reason};
use keelmq_harness::{BrokerProcess, numbered_body};
use keelmq_protocol::{Frame, Outbound, PutTarget, Request, Selector};
use tokio::io::AsyncWriteExt;

use crate::support::*;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../tests/fixtures")
        .join(name)
}

pub fn is_recording() -> bool {
    std::env::var_os("RECORD_FIXTURES").is_some()
}

/// Leaves out the segments after `last`, which are spares.
pub fn copy_log(from: &Path, to: &Path, last: u32) {
    _ = std::fs::remove_dir_all(to);
    std::fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        let is_segment = entry
            .path()
            .extension()
            .is_some_and(|extension| extension == "seg");
        if !is_segment || *entry.file_name().to_string_lossy() <= *format!("{last:010}.seg") {
            std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}

fn start_on(name: &str) -> BrokerProcess {
    let mut broker = start_with(&[]).unwrap();
    broker.kill().unwrap();
    copy_log(&fixture(name), &broker.data().join("log"), u32::MAX);
    broker.start_again().unwrap();
    broker
}

async fn record_folder() {
    let mut broker = broker(include_str!("../fixtures/format-1.mqsc")).await;
    let client = keelmq_client::connect(broker.address()).await.unwrap();
    let orders = client.queue("ORDERS").await.unwrap();
    let dressed = Message::new("dressed")
        .priority(7)
        .correl_id("c")
        .property("k", "v")
        .reply_to("R")
        .dedup_id("d");
    put_all(
        &orders,
        [
            Message::new("taken").priority(9),
            dressed,
            Message::new(numbered_body(1, 1_100_000)),
        ],
    )
    .await;
    take(&orders).await.ack().await.unwrap();
    take(&orders).await.backout().await.unwrap();
    client.put("FAR", "in transit").await.unwrap();
    let (mut committed, mut open) = (client.begin(), client.begin());
    open.put(&orders, "never committed").await.unwrap();
    committed.put(&orders, "committed").await.unwrap();
    committed.commit().await.unwrap();
    broker.kill().unwrap();
    copy_log(&broker.data().join("log"), &fixture("format-1"), 2);
}

#[tokio::test]
async fn the_first_formats_folder_opens_whole() {
    if is_recording() {
        record_folder().await;
    }
    let broker = start_on("format-1");
    let orders: Vec<_> = open(&broker, "ORDERS")
        .await
        .browse()
        .try_collect()
        .await
        .unwrap();
    let [dressed, long, committed] = &orders[..] else {
        panic!("{} messages", orders.len())
    };
    assert_eq!(
        (
            dressed.priority(),
            dressed.backout_count(),
            dressed.property("k")
        ),
        (7, 1, Some("v"))
    );
    assert!(
        dressed.body() == "dressed"
            && *long.body() == numbered_body(1, 1_100_000)
            && committed.body() == "committed"
    );
    assert_eq!(bodies(&open(&broker, "QM2").await).await, ["in transit"]);
    assert_refused(
        open(&broker, "SHUT").await.put("x").await,
        Reason::PUT_INHIBITED,
        &[],
    );
    assert!(
        broker
            .mqsc("DISPLAY CHANNEL(TO.QM2) XMITQ")
            .await
            .unwrap()
            .contains("XMITQ(QM2)")
    );
}

/// The first release wrote it under MAXLOGSZ(2MB). Five gets and a retry are known only from its hollow segments.
#[tokio::test]
async fn a_folder_with_hollow_segments_opens_whole_and_compaction_frees_them() {
    let mut broker = start_on("format-1-hollow");
    for _ in 0..2 {
        let old = browse_all(&open(&broker, "OLD").await).await;
        let expected: Vec<String> = (5..70)
            .map(|number| format!("{number:05}").repeat(2000))
            .collect();
        assert_eq!(
            Vec::from_iter(old.iter().map(|message| text(message.body()))),
            expected
        );
        assert_eq!(
            (old[0].retry_count(), old[0].last_error()),
            (1, Some("provider down"))
        );
        assert_eq!(bodies(&open(&broker, "Q").await).await, ["last"]);
        let log = broker.data().join("log");
        eventually("the hollow segments are gone", async || {
            !log.join("0000000004.hol").exists()
        })
        .await;
        broker.kill_and_restart().unwrap();
    }
}

/// `scenario/format.rs` wrote it. In 2005 a message got 120 years to live, and the clock was then set back by 20 years. Compaction has moved
/// a damaged body.
#[tokio::test]
async fn the_second_formats_folder_opens_whole() {
    let broker = start_on("format-2");
    let messages = browse_all(&open(&broker, "Q").await).await;
    let [sound] = &messages[..] else {
        panic!("{} messages", messages.len())
    };
    let expires = sound
        .expires_at()
        .unwrap()
        .duration_since(std::time::UNIX_EPOCH)
        .unwrap();
    assert_eq!(
        (
            text(sound.body()).as_str(),
            1970 + expires.as_secs() / 31_556_952
        ),
        ("sound", 2105)
    );
    assert_eq!(sound.typed_property("amount"), Some(120.into()));
    assert_eq!(figure(&broker, "Q", "damaged").await, 1);
    let parked = browse_all(&open(&broker, "PARKED").await).await;
    assert!(matches!(&parked[..], [only] if only.is_expired()));
}

fn requests() -> Vec<(Request, &'static str)> {
    let put = |unit| Request::Put {
        target: PutTarget::Handle {
            handle: 1,
            after: None,
        },
        unit,
        options: Default::default(),
        descriptor: Default::default(),
    };
    let get = || Request::Get {
        handle: 1,
        selector: Selector::default(),
        wait_ms: Some(0),
    };
    vec![
        (Raw::hello(1, 60_000), ""),
        (
            Request::Open {
                handle: 1,
                address: "Q".into(),
                dynamic_name: None,
                producer: false,
                last_stored: 0,
            },
            "",
        ),
        (put(None), "plain"),
        (get(), ""),
        (
            Request::Ack {
                delivery: 1,
                unit: Some(1),
            },
            "",
        ),
        (put(Some(1)), "in a unit"),
        (
            Request::Commit {
                unit: 1,
                operations: 2,
            },
            "",
        ),
        (get(), ""),
        (
            Request::Ack {
                delivery: 2,
                unit: None,
            },
            "",
        ),
        (get(), ""),
        (Request::Goodbye {}, ""),
    ]
}

/// Each line has a request's bytes, then the kind of its answer. `protocol/tests/golden` pins the answers' bytes.
#[tokio::test]
async fn the_first_protocols_conversation_gets_the_same_answers() {
    let (broker, path) = (broker("DEFINE QLOCAL(Q)").await, fixture("protocol-1.txt"));
    let encode = |(number, (request, body)): (u64, (Request, &'static str))| {
        let mut out = Outbound::default();
        out.push(number, &request, Bytes::from(body));
        hex::encode(out.copy_to_bytes(out.remaining())) + "\n"
    };
    let recorded = if is_recording() {
        (0..).zip(requests()).map(encode).collect()
    } else {
        std::fs::read_to_string(&path).unwrap()
    };
    let (mut raw, mut heard) = (Raw::connect(broker.address()).await, String::new());
    for request in recorded.lines().filter_map(|line| line.split(' ').next()) {
        raw.socket
            .write_all(&hex::decode(request).unwrap())
            .await
            .unwrap();
        heard += &format!("{request} {}\n", raw.receive().await.unwrap().kind());
    }
    if is_recording() {
        std::fs::write(path, heard).unwrap()
    } else {
        assert_eq!(heard, recorded)
    }
}
