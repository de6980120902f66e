//! `keelmq move`, `copy` and `export`, the round trip through `import`, and the table of `browse`.

use std::time::Duration;

use keelmq_client::{CorrelId, Descriptor, Message, PropertyValue, Reports};
use keelmq_harness::BrokerProcess;
use keelmq_protocol::Tag;

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

/// A holds a dead letter, a delayed message, a publication, and one with every field that a sender can set.
async fn with_every_kind_of_message() -> BrokerProcess {
    let broker = broker(
        "DEF QL(A)\nDEF QL(B)\nDEF QL(R)\nDEF QL(W) BOQNAME(A)\nDEF SUB(S) TOPICSTR('t') DEST(A)",
    )
    .await;
    let (queue, work) = (open_as_admin(&broker, "A").await, open(&broker, "W").await);
    let reports = Reports {
        exception: true,
        ..Reports::default()
    };
    work.put(Message::new("failed").reply_to("R").reports(reports))
        .await
        .unwrap();
    take(&work).await.reject("no stock").await.unwrap();
    queue
        .put(Message::new("later").delay(HOUR).expiry(2 * HOUR))
        .await
        .unwrap();
    output(&broker, &["publish", "t"], "news");
    let mut descriptor = Descriptor {
        correl_id: Some(CorrelId::Text("ab".repeat(24))),
        ..Descriptor::default()
    };
    descriptor.extension.set(Tag(99), b"from a later release");
    descriptor.extension.set_creation_time(5);
    let full = Message::new(vec![0xff; 300_000])
        .with_descriptor(descriptor)
        .non_persistent()
        .key("k")
        .key_sequence(3);
    let full = full
        .subject("s")
        .sender_id("i")
        .content_type("a/b")
        .typed_property("n", PropertyValue::Short(7));
    queue.put(full).await.unwrap();
    broker
}

#[tokio::test]
async fn a_move_a_copy_and_an_import_keep_every_field_and_send_no_report_again() {
    let broker = with_every_kind_of_message().await;
    let before = browse_all(&open(&broker, "A").await).await;
    assert_eq!(before.len(), 4);
    let on = async |queue| browse_all(&open(&broker, queue).await).await;

    output(&broker, &["move", "A", "B"], "");
    assert_eq!((on("A").await, on("B").await), (vec![], before.clone()));
    output(&broker, &["copy", "B", "A"], "");
    assert_eq!(
        (on("A").await, on("B").await),
        (before.clone(), before.clone())
    );
    assert_eq!(on("R").await.len(), 1);

    let mut other = crate::support::broker("DEF QL(A)").await;
    output(
        &other,
        &["import", "A"],
        output(&broker, &["export", "A"], ""),
    );
    assert_eq!(browse_all(&open(&other, "A").await).await, before);
    other.kill_and_restart().unwrap();
    assert_eq!(browse_all(&open(&other, "A").await).await, before[..3]);
}

#[tokio::test]
async fn filters_choose_the_messages_and_a_full_target_keeps_the_rest_in_order() {
    let broker = with_every_kind_of_message().await;
    let count = |filter: &[&str]| {
        output(&broker, &[&["export", "A"], filter].concat(), "")
            .lines()
            .count()
    };
    let filters: [&[&str]; 4] = [
        &["--reason", "REJECTED"],
        &["--meant-for", "W"],
        &["--selector", "n = 7"],
        &["--count", "1"],
    ];
    assert_eq!(filters.map(count), [1; 4]);
    output(&broker, &["move", "A", "B", "--dry-run"], "");
    output(&broker, &["copy", "A", "B", "--dry-run"], "");
    output(&broker, &["move", "A", "B", "--selector", "n = 7"], "");
    assert_eq!(figure(&broker, "B", "curdepth").await, 1);

    broker.mqsc("ALTER QL(B) MAXDEPTH(2)").await.unwrap();
    assert_fails(
        keelmq(&broker, &["move", "A", "B"], ""),
        &["Moved 1 of 3", "Q_FULL"],
    );
    assert_eq!(bodies(&open(&broker, "A").await).await, ["later", "news"]);
    audit_log_with(&broker, "moved 1 message").await;

    output(&broker, &["copy", "A", "A", "--new-identity"], "");
    let twice = exported(&broker, "A");
    assert!(
        twice.len() == 4
            && twice[0]["body"] == twice[2]["body"]
            && twice[0]["msg_id"] != twice[2]["msg_id"]
    );

    let table = output(&broker, &["browse", "B", "--headers"], "");
    assert!(
        table.starts_with("MSG ID")
            && table.contains(" 300000 ")
            && table.contains("reason=9017 meant_for=W"),
        "{table}"
    );
}

#[tokio::test]
async fn a_message_in_transit_never_forgets_its_destination() {
    let broker = broker("DEF QL(FAR) USAGE(XMITQ)\nDEF QL(DETOUR) USAGE(XMITQ)\nDEF QL(A)").await;
    output(&broker, &["put", "Q@FAR"], "order");
    output(&broker, &["move", "FAR", "DETOUR"], "");
    assert_eq!(exported(&broker, "DETOUR")[0]["destination"], "Q@FAR");
    output(&broker, &["move", "DETOUR", "A"], "");
    assert_fails(
        keelmq(&broker, &["move", "A", "Q@FAR"], ""),
        &["cannot cross a channel"],
    );
    output(&broker, &["replay", "A"], "");
    assert_eq!(exported(&broker, "FAR")[0]["destination"], "Q@FAR");
}

#[tokio::test]
async fn a_keys_order_survives_although_its_priorities_differ() {
    let broker = broker("DEF QL(A)\nDEF QL(COPIED)\nDEF QL(MOVED)").await;
    // There are several pages, and every priority is in each.
    let line = |number: u64| {
        format!(
            r#"{{"body":"{number}","key":"k","priority":{}}}"#,
            number * 7 % 10
        )
    };
    let lines: Vec<String> = (0..700).map(line).collect();
    output(&broker, &["put", "A", "--json"], lines.join("\n"));
    output(&broker, &["copy", "A", "COPIED"], "");
    output(&broker, &["move", "A", "MOVED"], "");
    let expected: String = (0..700).map(|number| format!("{number}\n")).collect();
    for name in ["COPIED", "MOVED"] {
        assert_eq!(output(&broker, &["get", name, "--all"], ""), expected);
    }
}

#[tokio::test]
async fn a_filtered_copy_to_its_own_source_does_not_copy_its_copies() {
    let broker = broker("DEF QL(A)").await;
    let line = |number: u64| format!(r#"{{"body":"x","properties":{{"n":{number}}}}}"#);
    let lines: Vec<String> = (0..3000).map(line).collect();
    output(&broker, &["put", "A", "--json"], lines.join("\n"));
    output(&broker, &["copy", "A", "A", "--selector", "n < 10"], "");
    assert_eq!(figure(&broker, "A", "curdepth").await, 3010);
}

#[tokio::test]
async fn a_copy_to_its_own_source_copies_nothing_twice_when_messages_leave_meanwhile() {
    let broker = broker("DEF QL(A)").await;
    let lines: Vec<String> = (0..601).map(|number| number.to_string()).collect();
    output(&broker, &["put", "A"], lines.join("\n"));
    let last = exported(&broker, "A")[600]["msg_id"]
        .as_str()
        .unwrap()
        .to_owned();
    std::thread::scope(|scope| {
        let copying = scope.spawn(|| output(&broker, &["copy", "A", "A", "--rate", "300"], ""));
        while exported(&broker, "A").len() == 601 && !copying.is_finished() {}
        output(&broker, &["discard", "A", "--msg-id", &last], "");
    });
    let bodies = bodies(&open(&broker, "A").await).await;
    assert_eq!(bodies.iter().filter(|body| *body == "0").count(), 2);
}
