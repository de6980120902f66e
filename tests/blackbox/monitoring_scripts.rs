//! What monitoring scripts for IBM MQ ask: who has a queue open, since when, and how busy it is.

use keelmq_client::Options;
use serde_json::{Value, json};

use crate::pairs::{Pair, status};
use crate::support::*;

fn column(answer: &Value, name: &str) -> Value {
    answer["objects"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row[name].clone())
        .collect()
}

#[tokio::test]
async fn each_handle_has_a_row_with_its_resolved_name_and_a_refusal_names_the_holder() {
    let broker = broker("DEF QL(A)\nDEF QL(B)\nDEF QA(ALIAS) TARGET(A)").await;
    let client = Options::new()
        .application("shop")
        .connect(broker.socket())
        .await
        .unwrap();
    let (alias, other) = (
        client.queue("ALIAS").await.unwrap(),
        client.queue("B").await.unwrap(),
    );
    alias.put("x").await.unwrap();
    let _consumer = other.consume().await.unwrap();
    let admin = admin(&broker).await;
    for text in [
        "DISPLAY CONN(*) TYPE(HANDLE) WHERE(OBJNAME EQ A) ALL",
        "DISPLAY CONN(*) TYPE(ALL) WHERE(OBJNAME EQ A) ALL",
        "DISPLAY QSTATUS(A) TYPE(HANDLE)",
        "DISPLAY QSTATUS(*) TYPE(HANDLE) OPENTYPE(OUTPUT)",
    ] {
        let answer = command(&admin, text).await;
        let found = ["appltag", "objname", "openname", "pid", "output", "input"]
            .map(|name| column(&answer, name));
        assert_eq!(
            json!(found),
            json!([
                ["shop"],
                ["A"],
                ["ALIAS"],
                [std::process::id()],
                ["YES"],
                ["NO"]
            ]),
            "{text}"
        );
    }
    let handles = command(&admin, "DISPLAY CONN(*) TYPE(HANDLE)").await;
    assert_eq!(column(&handles, "hstate"), json!(["INACTIVE", "ACTIVE"]));
    let refusal = command(&admin, "DELETE QLOCAL(B)").await["message"].to_string();
    assert!(
        refusal.contains("1 handle, of 'shop'")
            && refusal.contains(handles["objects"][1]["conn"].as_str().unwrap()),
        "{refusal}"
    );
}

#[tokio::test]
async fn times_and_statistics_are_true_and_a_definition_keeps_its_creation_time() {
    let start = jiff::Timestamp::now()
        .strftime("%Y-%m-%d %H.%M.%S")
        .to_string();
    let mut broker = broker("DEF QL(Q)").await;
    let show = async |broker: &_, text: &str| {
        command(&admin(broker).await, text).await["objects"][0].take()
    };
    let is_recent = |row: &Value, date: &str, time: &str| {
        let shown = format!(
            "{} {}",
            row[date].as_str().unwrap(),
            row[time].as_str().unwrap()
        );
        (start.clone()
            ..=jiff::Timestamp::now()
                .strftime("%Y-%m-%d %H.%M.%S")
                .to_string())
            .contains(&shown)
    };
    let idle = show(&broker, "DISPLAY QSTATUS(Q) MONITOR").await;
    assert_eq!(
        [&idle["lputdate"], &idle["lgettime"], &idle["qtime"]],
        ["", "", " , "]
    );
    output(&broker, &["put", "Q"], "1\n2\n3");
    output(&broker, &["get", "Q"], "");
    let busy = show(&broker, "DISPLAY QSTATUS(Q) MONITOR").await;
    assert!(
        is_recent(&busy, "lputdate", "lputtime")
            && is_recent(&busy, "lgetdate", "lgettime")
            && busy["qtime"] != " , ",
        "{busy}"
    );
    for expected in [[3, 3, 1], [2, 0, 0]] {
        let statistics = show(&broker, "RESET QSTATS(Q*)").await;
        assert_eq!(
            ["hiqdepth", "msgsin", "msgsout"].map(|name| statistics[name].clone()),
            expected
        );
    }
    assert!(is_recent(
        &show(&broker, "DISPLAY QMSTATUS").await,
        "startda",
        "startti"
    ));

    let (defined, qmgr) = (
        show(&broker, "DISPLAY QLOCAL(Q)").await,
        show(&broker, "DISPLAY QMGR").await,
    );
    assert!(
        is_recent(&defined, "crdate", "crtime")
            && qmgr["qmid"].as_str().unwrap().starts_with("QM1_20")
    );
    assert_eq!(qmgr["sessions"], 0, "a command has left its session behind");
    broker.kill_and_restart().unwrap();
    eventually("the change has a later time", async || {
        output(&broker, &["mqsc", "-e", "DEFINE QLOCAL(Q) REPLACE"], "");
        show(&broker, "DISPLAY QLOCAL(Q)").await["alttime"] != defined["alttime"]
    })
    .await;
    assert_eq!(
        show(&broker, "DISPLAY QLOCAL(Q)").await["crtime"],
        defined["crtime"]
    );
    for arguments in [
        &["dump"][..],
        &["status"],
        &["user", "list"],
        &["route", "Q"],
        &["get", "MISSING"],
    ] {
        keelmq(&broker, arguments, "");
    }
    let later = show(&broker, "DISPLAY QMGR").await;
    assert_eq!(
        [&later["qmid"], &later["sessions"]],
        [&qmgr["qmid"], &json!(0)]
    );
}

#[tokio::test]
async fn a_channel_shows_what_it_waits_for_and_its_last_message() {
    let pair = Pair::running("", "").await;
    assert_eq!(status(&pair.a).await["lstmsgti"], "");
    pair.put("Q", &["x"]).await;
    pair.arrived().await;
    let [sender, receiver] = [status(&pair.a).await, status(&pair.b).await];
    assert_eq!(
        [&sender["substate"], &receiver["substate"]],
        ["MQGET", "RECEIVE"]
    );
    assert!(sender["lstmsgti"] != "" && receiver["lstmsgda"] != "");
}

#[tokio::test]
async fn a_keyword_of_ibms_works_or_says_that_it_is_not_built() {
    let broker = broker("DEF QL(Q)").await;
    let script = "DISPLAY QLOCAL(Q) MAXDEPTH CRDATE ALTTIME MONQ CLUSINFO\nDISPLAY CHSTATUS(*) MONITOR BUFSSENT\nDISPLAY QMGR PLATFORM CMDLEVEL";
    let out = output(&broker, &["mqsc", "--quiet"], script);
    for expected in [
        "PLATFORM(UNIX)",
        "CLUSINFO is not built",
        "BUFSSENT is not built",
        "3 MQSC commands read.",
    ] {
        assert!(out.contains(expected) && !out.contains("DISPLAY"), "{out}");
    }
    let admin = admin(&broker).await;
    for text in [
        "MOVE QLOCAL(Q) TOQLOCAL(R)",
        "STOP CHANNEL(C) CONNAME('h')",
        "ALTER QMGR ACTCHL(5)",
        "DISPLAY QUEUE(*) CLUSTER(C)",
        "DISPLAY CHSTATUS(*) WHERE(BUFSSENT GT 0)",
        "DISPLAY USAGE",
        "RESET QMGR TYPE(STATISTICS)",
    ] {
        assert_eq!(command(&admin, text).await["reason"], 2298, "{text}");
    }
}

#[tokio::test]
async fn ibms_other_forms_work_or_say_that_they_are_not_built() {
    let broker = broker("DEF QL(Q)").await;
    let admin = admin(&broker).await;
    let idle = command(&admin, "DISPLAY QSTATUS(Q*) WHERE(UNCOM EQ NO)").await;
    assert_eq!(column(&idle, "queue"), json!(["Q"]));
    for text in [
        "DISPLAY SUB SUBID(414D51)",
        "DISPLAY QUEUE(*) TYPE(QCLUSTER)",
        "START LISTENER",
        "DEFINE QMODEL(M) DEFTYPE(SHAREDYN)",
    ] {
        assert_eq!(command(&admin, text).await["reason"], 2298, "{text}");
    }
}
