//! What `keelmq status` finds on a real broker.

use keelmq_harness::BrokerProcess;
use serde_json::Value;

use crate::pairs::*;
use crate::support::*;

pub fn status_json(broker: &BrokerProcess) -> Value {
    serde_json::from_str(&keelmq(broker, &["status", "--json"], "").out).unwrap()
}

fn findings(broker: &BrokerProcess) -> Vec<String> {
    let status = status_json(broker);
    let line = |found: &Value| {
        ["kind", "subject"]
            .map(|key| found[key].as_str().unwrap())
            .join(" ")
    };
    status["findings"]
        .as_array()
        .unwrap()
        .iter()
        // The machine's own disk may be low.
        .filter(|found| found["kind"] != "disk_low")
        .map(line)
        .collect()
}

#[tokio::test]
async fn each_fault_is_found_worst_first_and_its_next_step_ends_it() {
    let broker = broker(
        "DEF QL(FULL) MAXDEPTH(2)\nDEF QL(BAD)\nDEF QL(WORK) BOQNAME(BAD)\nDEF QL(WIDE) MAXMSGL(6MB)
         DEF QL(I)\nDEF PROCESS(P) APPLICID('true')\nDEF QL(TRIGGERED) TRIGGER PROCESS(P) INITQ(I)
         DEF QL(X) USAGE(XMITQ)\nDEF CHL(C) CHLTYPE(SDR) CONNAME('127.0.0.1(1)') XMITQ(X)\nSTOP CHL(C)",
    )
    .await;
    for name in ["FULL", "FULL", "WORK", "TRIGGERED", "Q@X"] {
        open(&broker, name).await.put("order").await.unwrap();
    }
    take(&open(&broker, "WORK").await)
        .await
        .reject("no sku")
        .await
        .unwrap();
    let expected = [
        "queue_full FULL",
        "channel_stopped C",
        "dead_letters BAD",
        "trigger_stalled TRIGGERED",
        "length_limit WIDE",
        "no_deadq QM1",
    ];
    eventually("all are found", async || {
        findings(&broker).len() == expected.len()
    })
    .await;
    assert_eq!(findings(&broker), expected);
    let shown = keelmq(&broker, &["status"], "").out;
    assert!(
        shown.contains("CRITICAL  FULL is full")
            && shown.contains("Next: ALTER QMGR MAXMSGL(6291456)"),
        "{shown}"
    );

    assert_eq!(keelmq(&broker, &["replay", "BAD"], "").status, 0);
    let remedy = "ALTER QMGR MAXMSGL(6291456) DEADQ(SYSTEM.DEAD.LETTER.QUEUE)\nALTER QL(FULL) MAXDEPTH(50)\nALTER QL(TRIGGERED) NOTRIGGER\nDELETE CHL(C)";
    broker.mqsc(remedy).await.unwrap();
    assert_eq!(findings(&broker), [""; 0]);
}

#[tokio::test]
async fn alter_warns_of_a_depth_that_the_disk_cannot_hold() {
    let broker = broker("DEFINE QLOCAL(Q) MAXDEPTH(20000)").await;
    let queue = open(&broker, "Q").await;
    queue.put(vec![0; 4_000_000]).await.unwrap();
    let warned = broker
        .mqsc("ALTER QLOCAL(Q) MAXDEPTH(999999999)")
        .await
        .unwrap();
    assert!(
        warned.contains("999,999,999 messages of 4 MB on Q need 4 PB"),
        "{warned}"
    );
}

#[tokio::test]
async fn each_segment_is_timed() {
    let pair = Pair::running("", "").await;
    let queue = open(&pair.b, "Q").await;
    pair.put("Q", &["one"]).await;
    let delivery = take(&queue).await;
    let uncommitted = command(&admin(&pair.b).await, "DISPLAY QSTATUS(Q) ALL").await;
    assert_eq!(uncommitted["objects"][0]["curbytes"], 3, "{uncommitted}");
    delivery.ack().await.unwrap();
    until_figure(&pair.a, "QMB", "curdepth", 0).await;

    let (near, far) = (status_json(&pair.a), status_json(&pair.b));
    for timed in [
        &near["latency"]["transit"],
        &far["latency"]["processing"],
        &far["latency"]["sync"],
        &far["latency"]["wait"],
        &far["latency"]["consumer"],
    ] {
        assert!(
            timed["count"].as_u64() > Some(0) && timed["p99"].as_f64() >= timed["p50"].as_f64(),
            "{near}\n{far}"
        );
    }
    let shown = pair
        .b
        .mqsc("DISPLAY QSTATUS(Q) ALL\nDISPLAY QMSTATUS ALL")
        .await
        .unwrap();
    for name in [
        "QTIME95(",
        "APPTIME99(",
        "SYNCTIME50(",
        "PROCTIME95(",
        "MSGAGE(",
        "RATEIN(",
        "UNCOM(",
    ] {
        assert!(shown.contains(name), "{name} is not in {shown}");
    }
}
