//! `keelmq dlq-handler`.

use std::process::Command;

use serde_json::json;

use crate::support::*;

fn dead_letter(body: &str, queue: &str, reason: u16, persistent: bool) -> String {
    let header = json!({"reason": reason, "queue": queue, "time": "2025-01-01T00:00:00Z", "by": "QMGR", "by_qmgr": "QM1", "text": ""});
    format!(
        "{}\n",
        json!({"body": body, "persistent": persistent, "reply_to": "REPLIES", "dead_letter": header})
    )
}

#[tokio::test]
async fn rules_apply_from_the_top_and_a_failing_one_gives_way_to_the_next() {
    let queues = "DEF QL(DLQ)\nALTER QMGR DEADQ(DLQ)\nDEF QL(ORDERS.A)\nDEF QL(ORDERS.FULL) MAXDEPTH(0)\nDEF QL(PARKED)\nDEF QL(REPLIES)";
    let broker = broker(queues).await;
    let letters = [
        dead_letter("retried", "ORDERS.A", 2053, true),
        dead_letter("parked", "ORDERS.FULL", 2053, true),
        dead_letter("dropped", "X", 2085, false),
        dead_letter("dropped too", "X", 2085, false),
        dead_letter("returned", "X", 2030, true),
        dead_letter("ignored", "KEEP", 2085, true),
        "{\"body\":\"no dead letter\"}".to_owned(),
    ];
    output(&broker, &["import", "DLQ"], letters.concat());
    let rules = "INPUTQ(' ') RETRYINT(0) WAIT(NO)
* Retry orders
destq(orders.*) reason(MQRC_Q_FULL) +
  ACTION (RETRY) RETRY(5)
PERSIST(MQPER_NOT_PERSISTENT) ACTION(DISCARD)
REASON(2030) REPLYQ(?*) ACTION(FWD) FWDQ(&REPLYQ) FWDQM(&REPLYQM) HEADER(NO)
DESTQ(KEEP) DESTQM(QM1) ACTION(IGNORE)
ACTION(FWD) FWDQ(PARKED)";
    let ran = keelmq(
        &broker,
        &[
            "dlq-handler",
            "--rules",
            &write_file(&broker, "rules", rules),
        ],
        "",
    );
    assert!(
        ran.status == 0
            && ran.out.lines().count() == 5
            && ran.err.contains("Attempt 5 of 5 failed"),
        "{ran:?}"
    );
    let holds = |queue| {
        let summary = |message: &serde_json::Value| {
            format!("{} {}", message["body"], message["dead_letter"]["reason"])
        };
        exported(&broker, queue)
            .iter()
            .map(summary)
            .collect::<Vec<_>>()
            .join(", ")
    };
    assert_eq!(
        ["ORDERS.A", "PARKED", "REPLIES", "DLQ"].map(holds),
        [
            r#""retried" null"#,
            r#""parked" 2053"#,
            r#""returned" null"#,
            r#""ignored" 2085, "no dead letter" null"#
        ]
    );
    assert_eq!(
        audit_log_with(&broker, "to PARKED")
            .await
            .matches("discarded 1 message")
            .count(),
        2
    );
}

#[tokio::test]
async fn a_message_that_keeps_coming_back_is_retried_five_times_and_then_forwarded() {
    let broker = broker("DEF QL(DLQ)\nDEF QL(W) BOQNAME(DLQ)\nDEF QL(PARKED)").await;
    let rules = write_file(
        &broker,
        "rules",
        "INPUTQ(DLQ) RETRYINT(0)\nACTION(RETRY) RETRY(5)\nACTION(FWD) FWDQ(PARKED)",
    );
    let handler = Running::spawn(Command::new(BINARY).args([
        "dlq-handler",
        "--rules",
        &rules,
        "--server",
        &broker.socket(),
    ]));
    let work = open(&broker, "W").await;
    work.put("poison").await.unwrap();
    for _ in 0..6 {
        take(&work).await.reject("no").await.unwrap();
    }
    until_figure(&broker, "PARKED", "curdepth", 1).await;

    handler.terminate().await;
}

#[test]
fn a_check_needs_no_broker_and_names_each_faulty_line() {
    let check = |rules| {
        run(
            Command::new(BINARY).args(["dlq-handler", "--check", "--rules", "/dev/stdin"]),
            rules,
        )
    };
    assert!(
        check("APPLNAME('shop*') ACTION(IGNORE)")
            .out
            .contains("imported from IBM MQ have APPLNAME")
    );
    assert_fails(check("WAIT(NO)"), &["has no rule"]);
    assert_fails(
        check(
            "DESTQ(A)\nACTON(RETRY)\nACTION(FWD)\nWAIT(NO)\nREASON(20*) ACTION(RETRY)\nACTION(RETRY) PUTAUT(CTX)",
        ),
        &[
            "line 1, column 1: A rule needs an ACTION",
            "word is ACTION",
            "needs a FWDQ",
            "control data",
            "line 5",
            "not built",
        ],
    );
}

#[tokio::test]
async fn messages_that_share_an_id_are_each_judged_by_their_own_fields() {
    let broker = broker("DEF QL(DLQ)").await;
    let id = format!(r#"{{"msg_id":"{}","#, "07".repeat(24));
    let letters = [("dropped", false), ("kept", true), ("dropped too", false)]
        .map(|(body, persistent)| dead_letter(body, "X", 2053, persistent).replacen('{', &id, 1));
    output(&broker, &["import", "DLQ"], letters.concat());
    let rules = write_file(
        &broker,
        "rules",
        "WAIT(NO)\nPERSIST(MQPER_NOT_PERSISTENT) ACTION(DISCARD)",
    );
    output(&broker, &["dlq-handler", "DLQ", "--rules", &rules], "");
    let left = output(&broker, &["browse", "DLQ"], "");
    assert_eq!(left.lines().skip(1).collect::<Vec<_>>(), ["kept"]);
}
