//! What a team brings from IBM MQ: its scripts, and the ways in which its clients find a server.

use std::process::Command;

use keelmq_client::{Options, Reason};

use crate::support::*;

const SCRIPT: &str = "ALTER QLOCAL(SYSTEM.DEFAULT.LOCAL.QUEUE) MAXDEPTH(77)
DEFINE QLOCAL('it''s'.X) REPLACE
DEFINE QLOCAL(A) DESCR('it''s, so') MONQ(HIGH) NOSHARE LEASE(1500ms) REPLACE
DEFINE CHANNEL(S) CHLTYPE(SVRCONN) SCYEXIT('exit(entry)')
DEFINE CHANNEL(S) CHLTYPE(CLNTCONN) CONNAME('host(1414)')
DEFINE NAMELIST(N) NAMES(A,'b')
DEFINE TOPIC(SYSTEM.BASE.TOPIC) TOPICSTR('') USEDLQ(NO) REPLACE
DEFINE TOPIC(T) TOPICSTR('a/b')
DEFINE SUB(U) TOPICOBJ(T) TOPICSTR('#') DEST(A)
SET CHLAUTH(S) TYPE(SSLPEERMAP) SSLPEER('CN=x,O=y') MCAUSER('app')
SET AUTHREC PROFILE('A.**') OBJTYPE(QUEUE) GROUP('app') AUTHADD(PUT,GET)
SET AUTHREC OBJTYPE(QMGR) PRINCIPAL('anonymous') AUTHADD(CONNECT)
";

#[test]
fn a_check_needs_no_broker_and_sorts_its_findings() {
    let Run { status, out, .. } = run(Command::new(BINARY).args(["mqsc", "--check"]), SCRIPT);
    let summary: Vec<&str> = out.split("\n\n").skip(1).collect();
    let expected = [
        ["Errors: 1", "line 2"],
        ["Not built", "line 4: SCYEXIT"],
        ["Stored, with no effect", "line 3: MONQ"],
    ];
    assert!(status == 10 && summary.len() == 3, "{out}");
    assert!(
        summary
            .iter()
            .zip(expected)
            .all(|(part, says)| says.iter().all(|text| part.contains(text))),
        "{out}"
    );
}

#[tokio::test]
async fn a_dump_rebuilds_an_equal_queue_manager_and_an_exit_stops_its_channel() {
    let [first, second] = [broker("").await, broker("").await];
    keelmq(&first, &["mqsc"], SCRIPT);
    assert_refused(
        Options::new().channel("S").connect(first.address()).await,
        Reason::FUNCTION_NOT_SUPPORTED,
        &["SCYEXIT"],
    );
    let dump = keelmq(&first, &["dump"], "").out;
    second.mqsc(&dump).await.unwrap();
    let everything = "DIS Q(*) ALL\nDIS CHL(*) ALL\nDIS NAMELIST(*) ALL\nDIS TOPIC(*) ALL\nDIS SUB(*) ALL\nDIS CHLAUTH(*) ALL\nDIS AUTHREC";
    let without_times = |broker| {
        let shown = output(broker, &["mqsc", "--json"], everything);
        let is_kept = |field: &&str| {
            !["\"cr", "\"alt"]
                .iter()
                .any(|start| field.starts_with(start))
        };
        shown.split(',').filter(is_kept).collect::<String>()
    };
    assert_eq!(without_times(&first), without_times(&second));
    assert!(dump.contains("MAXDEPTH(77)") && dump == keelmq(&second, &["dump"], "").out);
}

#[tokio::test]
async fn a_table_or_mqserver_names_the_channel_and_the_server() {
    let broker = broker("DEF QL(Q)\nDEF CHL(S) CHLTYPE(SVRCONN) MCAUSER('via_s')").await;
    let (port, table) = (
        broker.address().rsplit(':').next().unwrap(),
        broker.data().join("ccdt.json"),
    );
    let connection =
        format!(r#"{{"queueManager":"QM1","connection":[{{"host":"127.0.0.1","port":{port}}}]}}"#);
    std::fs::write(&table, format!("\u{feff}{{\"channel\":[\r\n{{\"name\":\"S\",\"type\":\"clientConnection\",\"clientConnection\":{connection}}}]}}")).unwrap();
    for (name, value) in [
        ("MQSERVER", format!("S/TCP/127.0.0.1({port})")),
        ("MQCCDTURL", format!("file://{}", table.display())),
    ] {
        assert_eq!(
            run(
                Command::new(BINARY).args(["put", "Q"]).env(name, value),
                "x"
            )
            .err,
            ""
        );
        assert!(
            keelmq(&broker, &["get", "Q", "--json"], "")
                .out
                .contains("via_s")
        );
    }
}

#[tokio::test]
async fn a_whole_dump_of_ibms_loads_at_every_start_and_only_a_strict_check_fails_it() {
    let dump = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/dump.mqsc");
    let mut broker = start_with(&["--mqsc", dump]).unwrap();
    broker.kill_and_restart().unwrap();
    output(&broker, &["mqsc", dump], "");
    output(&broker, &["put", "SHOP.ORDERS"], "order");
    let started = keelmq(
        &broker,
        &["mqsc"],
        "START LISTENER(SYSTEM.DEFAULT.LISTENER.LU62)",
    );
    assert!(
        started.out.contains("TCP is the only transport"),
        "{started:?}"
    );

    let report = output(&broker, &["mqsc", "--check", "--quiet", dump], "");
    assert!(
        report.contains("  lines 11, 19, 20, 21, 22: DISTL\n"),
        "{report}"
    );
    assert_eq!(
        keelmq(&broker, &["mqsc", "--check", "--strict", dump], "").status,
        10
    );
    output(
        &broker,
        &["mqsc", "--check", "--strict"],
        "DEFINE QLOCAL(A) MONQ(HIGH)",
    );
    let insert = keelmq(
        &broker,
        &["mqsc", "--check"],
        "DEFINE CHANNEL('C.+QMNAME+') CHLTYPE(RCVR)",
    );
    assert!(insert.out.contains("+QMNAME+ is an insert"), "{insert:?}");
}
