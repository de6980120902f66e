//! `put`, `get`, `browse` and `bench`, as scripts use them.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

fn objects(out: &str) -> Vec<Value> {
    out.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[tokio::test]
async fn put_prints_ids_in_order_and_get_returns_the_lines() {
    let broker = broker("DEFINE QLOCAL(Q)").await;
    let lines: String = (0..3000)
        .map(|number| format!("order {number}\n"))
        .collect();
    let put = keelmq(
        &broker,
        &["put", "Q"],
        format!("\u{feff}{}", lines.replace('\n', "\r\n\r\n")),
    );
    let browsed = objects(&keelmq(&broker, &["browse", "Q", "--json"], "").out);
    assert!(
        put.status == 0
            && put.out.lines().eq(browsed
                .iter()
                .map(|message| message["msg_id"].as_str().unwrap()))
    );
    assert_eq!(
        keelmq(&broker, &["browse", "Q", "--count", "2"], "").out,
        "order 0\norder 1\n"
    );

    let got = [
        &["get", "Q"][..],
        &["get", "Q", "--count", "1500"],
        &["get", "Q", "--all"],
    ]
    .map(|get| keelmq(&broker, get, "").out);
    assert_eq!(
        (got[0].as_str(), got[1].lines().count(), got.concat()),
        ("order 0\n", 1500, lines)
    );
    let empty = keelmq(&broker, &["get", "Q", "--wait", "10ms"], "");
    assert!(empty.status == 3 && empty.err.contains("NO_MSG_AVAILABLE (2033)"));
    assert_eq!(keelmq(&broker, &["get", "Q", "--all"], "").status, 0);
    assert_eq!(
        keelmq(&broker, &["get", "Q", "--wait", "soon"], "").status,
        2
    );
}

#[tokio::test]
async fn put_stops_at_the_first_refusal_and_a_transaction_stores_all_or_none() {
    let broker = broker("DEFINE QLOCAL(Q) MAXMSGL(3)").await;
    let none = keelmq(&broker, &["put", "Q", "--transaction"], "a\ntoo long\nb\n");
    assert!(
        none.status == 1 && none.out.is_empty() && none.err.contains("MSG_TOO_BIG_FOR_Q (2030)"),
        "{none:?}"
    );
    let some = keelmq(&broker, &["put", "Q"], "c\ntoo long\nd\n");
    assert!(
        some.status == 1
            && some.out.lines().count() == 1
            && some.err.contains("line 2: MSG_TOO_BIG_FOR_Q"),
        "{some:?}"
    );

    assert_eq!(
        keelmq(&broker, &["put", "Q", "--transaction"], "e\nf")
            .out
            .lines()
            .count(),
        2
    );
    assert_eq!(keelmq(&broker, &["browse", "Q"], "").out, "c\ne\nf\n");
}

#[tokio::test]
async fn put_answers_each_line_while_its_input_is_still_open() {
    let broker = broker("DEFINE QLOCAL(Q)").await;
    let mut put = Command::new(BINARY)
        .args(["put", "Q", "--server", broker.address()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut input, mut ids) = (
        put.stdin.take().unwrap(),
        BufReader::new(put.stdout.take().unwrap()).lines(),
    );
    for _ in 0..2 {
        input.write_all(b"line\npart of the next ").unwrap();
        assert_eq!(ids.next().unwrap().unwrap().len(), 48);
    }
    drop(input);
    assert!(put.wait().unwrap().success());
}

#[tokio::test]
async fn every_option_of_put_shows_in_json_and_get_matches_and_backs_out() {
    let broker = broker("DEFINE QLOCAL(Q)").await;
    keelmq(
        &broker,
        &["put", "Q", "--body", "first", "--priority", "9"],
        "",
    );
    let options = "put Q --file - --priority 5 --non-persistent --correl-id c7 --expiry 1h --property a=b=c --reply-to R --content-type x/y";
    let id = keelmq(
        &broker,
        &options.split(' ').collect::<Vec<_>>(),
        [0xff, b'\n', 0],
    )
    .out;
    assert_eq!(
        keelmq(&broker, &["get", "Q", "--all", "--backout"], "").status,
        0
    );

    let got = objects(
        &keelmq(
            &broker,
            &[
                "get",
                "Q",
                "--correl-id",
                "c7",
                "--msg-id",
                id.trim(),
                "--json",
            ],
            "",
        )
        .out,
    )
    .remove(0);
    let expected = json!({
        "msg_id": id.trim(), "body_base64": "/woA", "priority": 5, "persistent": false, "backout_count": 1, "retry_count": 0, "put_time": got["put_time"],
        "properties": {"a": "b=c"}, "correl_id": "c7", "reply_to": "R", "content_type": "x/y", "expires_at": got["expires_at"], "user": got["user"],
    });
    assert_eq!(got, expected);
    assert_eq!(keelmq(&broker, &["get", "Q", "--all"], "").out, "first\n");
}

#[tokio::test]
async fn get_acknowledges_only_what_it_could_write() {
    let broker = broker("DEFINE QLOCAL(Q)").await;
    let (folder, body) = (
        tempfile::tempdir().unwrap(),
        keelmq_harness::numbered_body(1, 300_000),
    );
    let file = folder.path().join("body");
    keelmq(&broker, &["put", "Q", "--file", "-"], &body);
    let failed = keelmq(&broker, &["get", "Q", "--out", "/dev/full"], "");
    assert!(
        failed.status == 1 && failed.err.contains("stay on the queue"),
        "{failed:?}"
    );
    assert_eq!(backout_counts(&open(&broker, "Q").await).await, [0]);
    for status in [0, 3] {
        assert_eq!(
            keelmq(&broker, &["get", "Q", "--out", file.to_str().unwrap()], "").status,
            status
        );
        assert!(std::fs::read(&file).unwrap() == body);
    }
}

#[tokio::test]
async fn bench_reports_and_cleans_up_and_never_eats_real_messages() {
    let broker = broker("DEFINE QLOCAL(REAL)").await;
    let result = objects(
        &keelmq(
            &broker,
            &[
                "bench",
                "--count",
                "1001",
                "--producers",
                "3",
                "--consumers",
                "2",
                "--json",
            ],
            "",
        )
        .out,
    )
    .remove(0);
    let figure = |name: &str| result[name].as_f64().unwrap();
    assert!(
        (figure("rate") - 1001.0 / figure("seconds")).abs() <= 1.0 && figure("mb_per_second") > 0.0,
        "{result}"
    );
    assert!(
        0.0 < figure("p50_us")
            && figure("p50_us") <= figure("p99_us")
            && figure("p99_us") <= figure("p999_us")
    );
    assert_eq!(
        command(&admin(&broker).await, "DISPLAY QLOCAL(KEELMQ.*)").await["reason"],
        2085
    );

    assert_eq!(
        keelmq(
            &broker,
            &[
                "bench",
                "REAL",
                "--count",
                "100",
                "--producers",
                "7",
                "--consumers",
                "0"
            ],
            ""
        )
        .status,
        0
    );
    let refused = keelmq(&broker, &["bench", "REAL"], "");
    assert!(
        refused.status == 1 && refused.err.contains("holds messages"),
        "{refused:?}"
    );
    assert_eq!(bodies(&open(&broker, "REAL").await).await.len(), 100);
}

#[test]
fn commands_find_the_local_broker_by_themselves() {
    struct Running(std::process::Child);
    impl Drop for Running {
        fn drop(&mut self) {
            _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }
    let state = tempfile::tempdir().unwrap();
    let keelmq = |arguments: &[&str]| {
        let mut command = Command::new(BINARY);
        command
            .args(arguments)
            .env("XDG_STATE_HOME", state.path())
            .env_remove("KEELMQ_SERVER");
        command
    };
    let serve = |name: &[&str]| {
        let arguments = [
            &["serve", "--listen", "127.0.0.1:0", "--segment-size", "1MB"],
            name,
        ]
        .concat();
        let mut running = Running(
            keelmq(&arguments)
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
        let ready = BufReader::new(running.0.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        (running, ready)
    };
    let (_first, ready) = serve(&[]);
    assert!(
        ready.starts_with("QM1 ready on 127.0.0.1:") && !ready.ends_with(":0"),
        "{ready}"
    );
    assert!(
        run(&mut keelmq(&["mqsc", "-e", "DIS QMGR"]), "")
            .out
            .contains("QMNAME(QM1)")
    );
    let _second = serve(&["--name", "../QM2"]);
    assert!(
        run(&mut keelmq(&["mqsc", "-e", "DIS QMGR"]), "")
            .err
            .contains("several brokers")
    );
    assert!(
        run(
            &mut keelmq(&["mqsc", "--qmgr", "../QM2", "-e", "DIS QMGR"]),
            ""
        )
        .out
        .contains("QMNAME(../QM2)")
    );
}

#[tokio::test]
async fn a_copy_through_json_keeps_all_that_the_sender_set() {
    let broker = broker("DEF QL(Q)\nDEF QL(COPY)\nDEF QL(NOW)\nDEF QL(R)").await;
    let put = "put Q --body x --priority 7 --non-persistent --correl-id c --key k --delay 1h --expiry 2h \
               --report expiry,exception --reply-to R --property a=b --content-type x/y";
    assert_eq!(keelmq(&broker, &Vec::from_iter(put.split(' ')), "").err, "");
    let browse = |queue| keelmq(&broker, &["browse", queue, "--json"], "").out;
    let lines = browse("Q");
    assert_eq!(keelmq(&broker, &["put", "COPY", "--json"], &lines).err, "");

    let mut original = objects(&lines).remove(0);
    let copy = objects(&browse("COPY")).remove(0);
    assert_eq!(copy["report_options"], json!(["expiry", "exception"]));
    let time =
        |value: &serde_json::Value| value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    for field in ["due_at", "expires_at"] {
        let shift = time(&copy[field]).duration_since(time(&original[field]));
        assert!(shift.unsigned_abs() < PATIENCE, "{original} {copy}");
    }
    for field in ["msg_id", "put_time", "due_at", "expires_at"] {
        original[field] = copy[field].clone();
    }
    assert_eq!(copy, original);

    let overriding = [
        "put", "NOW", "--json", "--delay", "0s", "--report", "delivery",
    ];
    assert_eq!(keelmq(&broker, &overriding, &lines).err, "");
    let got = objects(&keelmq(&broker, &["get", "NOW", "--json"], "").out).remove(0);
    assert_eq!(got["report_options"], json!(["delivery"]));

    let overdue = r#"{"body": "late", "due_at": "2020-01-01T00:00:00Z"}"#;
    keelmq(&broker, &["put", "NOW", "--json"], overdue);
    assert_eq!(keelmq(&broker, &["get", "NOW"], "").out, "late\n");
}
