//! Client channel tables that name several queue managers.

use std::collections::BTreeSet;
use std::process::Command;

use keelmq_client::{Endpoint, Options, Reason};
use keelmq_harness::BrokerProcess;
use serde_json::{Value, json};

use crate::pairs::named;
use crate::support::*;

fn entry(channel: &str, qmgr: &str, broker: &BrokerProcess, weight: u32) -> Value {
    let port: u16 = broker
        .address()
        .rsplit(':')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    json!({
        "name": channel,
        "type": "clientConnection",
        "clientConnection": {"queueManager": qmgr, "connection": [{"host": "127.0.0.1", "port": port}]},
        "connectionManagement": {"clientWeight": weight, "affinity": "none", "sharingConversations": 10},
        "transmissionSecurity": {"requirePartnerCertificate": true},
    })
}

#[tokio::test]
async fn names_groups_and_weights_choose_among_the_entries() {
    let a = named("QMA", "DEF QL(Q)\nDEF CHL(TO.A) CHLTYPE(SVRCONN)").await;
    let b = named("QMB", "DEF QL(Q)\nDEF CHL(TO.B) CHLTYPE(SVRCONN)").await;
    let entries = [
        entry("TO.A", "SHOP", &a, 1),
        entry("TO.B", "SHOP", &b, 1),
        entry("MISSING", "", &a, 0),
        entry("TO.B", " ", &b, 0),
        entry("TO.B", "QMA", &b, 0),
        entry("TO.A", "QMA", &a, 0),
    ];
    let table = write_file(&a, "AMQCLCHL.TAB", json!({"channel": entries}).to_string());
    let reach = async |qmgr| {
        let client = Options::new()
            .connect_to(&Endpoint::from_ccdt(table.as_ref(), qmgr)?)
            .await?;
        Ok::<_, keelmq_client::Error>(client.qmgr().to_owned())
    };
    for (asked, expected) in [
        (None, "QMB"),
        (Some(""), "QMB"),
        (Some("*"), "QMB"),
        (Some("QMA"), "QMA"),
        (Some("*QMA"), "QMB"),
    ] {
        assert_eq!(reach(asked).await.unwrap(), expected, "{asked:?}");
    }
    assert_refused(
        reach(Some("SHOP")).await,
        Reason::Q_MGR_NAME_ERROR,
        &["not SHOP"],
    );
    let mut reached = BTreeSet::new();
    eventually("both queue managers get clients", async || {
        reached.insert(reach(Some("*SHOP")).await.unwrap());
        reached.len() == 2
    })
    .await;

    let folder = table.strip_suffix("/AMQCLCHL.TAB").unwrap();
    for (name, value) in [
        ("MQCHLLIB", format!("file://{folder}")),
        ("MQCCDTURL", format!("file:{table}")),
    ] {
        assert_eq!(
            run(
                Command::new(BINARY).args(["put", "Q"]).env(name, value),
                "x"
            )
            .err,
            ""
        );
    }
    output(&a, &["put", "Q", "--ccdt", &table], "--server comes first");
    assert_eq!(
        [
            figure(&a, "Q", "curdepth").await,
            figure(&b, "Q", "curdepth").await
        ],
        [1, 2]
    );
}
