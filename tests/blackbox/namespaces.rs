//! Two brokers on two hosts, as network namespaces, with partitions between them.

use std::process::Command;

use keelmq_harness::BrokerProcess;

use crate::pairs::*;
use crate::support::*;
use keelmq_harness::Authority;

fn must(command: &str, input: &str) {
    let words: Vec<&str> = command.split(' ').collect();
    let ran = run(Command::new(words[0]).args(&words[1..]), input);
    assert_eq!(ran.status, 0, "{command}: {}", ran.err);
}

pub struct Host(pub String);

impl Host {
    pub fn new(name: &str) -> Self {
        let host = Self(format!("keelmq-{}-{name}", std::process::id()));
        must(&format!("ip netns add {}", host.0), "");
        host
    }

    pub fn run(&self, command: &str, input: &str) {
        must(&format!("ip netns exec {} {command}", self.0), input);
    }

    /// What runs the binary on this host.
    pub fn launcher(&self) -> Vec<std::ffi::OsString> {
        ["ip", "netns", "exec", &self.0, BINARY]
            .map(Into::into)
            .into()
    }

    fn serve(&self, name: &str) -> BrokerProcess {
        let arguments = ["--name", name, "--listen", "127.0.0.1:1414"];
        BrokerProcess::start_through(self.launcher(), &std::env::temp_dir(), &arguments).unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        _ = Command::new("ip")
            .args(["netns", "delete", &self.0])
            .status();
    }
}

fn two_hosts(test: &str) -> [Host; 2] {
    let hosts = ["a", "b"].map(|name| Host::new(&format!("{test}-{name}")));
    hosts[0].run(
        &format!(
            "ip link add wire type veth peer name wire netns {}",
            hosts[1].0
        ),
        "",
    );
    for (host, number) in hosts.iter().zip(1..) {
        [
            "ip link set lo up",
            "ip link set wire up",
            &format!("ip address add 10.0.0.{number}/30 dev wire"),
        ]
        .iter()
        .for_each(|command| host.run(command, ""));
    }
    hosts
}

#[tokio::test]
#[ignore = "needs root, iproute2 and nftables: .ci/run runs it"]
async fn a_hundred_thousand_messages_cross_partitions_between_two_hosts() {
    let hosts = two_hosts("partitions");
    let (mut a, mut b) = (hosts[0].serve("QMA"), hosts[1].serve("QMB"));
    b.mqsc("DEF QL(Q) MAXDEPTH(999999)\nDEF CHL(C) CHLTYPE(RCVR) HBINT(1)\nDEF LISTENER(L) PORT(1414) CONTROL(QMGR)\nSTART LISTENER(L)\nSET CHLAUTH(C) TYPE(QMGRMAP) QMNAME(QMA) ADDRESS('10.0.0.1') USERSRC(CHANNEL)").await.unwrap();
    a.mqsc(&format!(
        "{}ALTER CHL(C) CHLTYPE(SDR) HBINT(1)\nSTART CHL(C)",
        sender("C", "QMB", "10.0.0.2(1414)")
    ))
    .await
    .unwrap();
    let stranger = run(
        Command::new("ip").args([
            "netns",
            "exec",
            &hosts[0].0,
            BINARY,
            "get",
            "Q",
            "--server",
            "10.0.0.2",
        ]),
        "",
    );
    assert!(
        stranger.err.contains("NOT_AUTHORIZED"),
        "a client from another host got {stranger:?}"
    );

    // Each round drops the packets into one host: the messages, or their confirmations.
    for round in 0..5 {
        let (queue, deaf) = (
            admin(&a).await.queue("Q@QMB").await.unwrap(),
            &hosts[round % 2],
        );
        let numbers = |from: usize| {
            (round * 20_000 + from..round * 20_000 + from + 10_000).map(|number| number.to_string())
        };
        until_status(&a, "RUNNING").await;
        put_all(&queue, numbers(0)).await;
        deaf.run(
            "nft -f -",
            "table inet cut { chain in { type filter hook input priority 0; iifname \"wire\" drop; }; }\n",
        );
        put_all(&queue, numbers(10_000)).await;
        assert_eq!(until_status(&a, "RETRYING").await["indoubt"], "YES");
        match round {
            2 => a.kill_and_restart().unwrap(),
            3 => b.kill_and_restart().unwrap(),
            _ => {}
        }
        deaf.run("nft delete table inet cut", "");
    }
    until_figure(&a, "QMB", "curdepth", 0).await;
    assert_numbered(&admin(&b).await.queue("Q").await.unwrap(), 100_000).await;
}

#[tokio::test]
#[ignore = "needs root and iproute2: .ci/run runs it"]
async fn two_hosts_talk_over_mutual_tls_and_refuse_anything_less() {
    let (hosts, ours, theirs) = (
        two_hosts("tls"),
        Authority::generate(),
        Authority::generate(),
    );
    let (a, b) = (hosts[0].serve("QMA"), hosts[1].serve("QMB"));
    ours.equip(&b.data(), "QMB", "10.0.0.2");
    b.mqsc("DEF QL(Q)\nDEF CHL(C) CHLTYPE(RCVR)\nDEF LISTENER(L)\nSTART LISTENER(L)")
        .await
        .unwrap();
    a.mqsc(&format!("{}START CHL(C)", sender("C", "QMB", "10.0.0.2")))
        .await
        .unwrap();
    put_all(&open_as_admin(&a, "Q@QMB").await, ["order"]).await;
    let is_logged = async |text: &str| eventually(text, async || b.log().contains(text)).await;
    is_logged("proves nothing").await;

    b.mqsc("ALTER CHL(C) CHLTYPE(RCVR) SSLCIPH(ANY_TLS13) SSLPEER('CN=QMA')")
        .await
        .unwrap();
    let call_as = async |authority: &Authority, name| {
        authority.equip(&a.data(), name, "10.0.0.1");
        std::fs::copy(ours.file(), a.data().join("tls/ca.crt")).unwrap();
        a.mqsc("REFRESH SECURITY TYPE(SSL)\nALTER CHL(C) CHLTYPE(SDR) SSLCIPH(ANY_TLS13) SSLPEER('CN=QMB')")
            .await
            .unwrap();
    };
    call_as(&theirs, "QMA").await;
    is_logged("UnknownIssuer").await;
    call_as(&ours, "QMX").await;
    is_logged("has SSLPEER").await;
    assert_eq!(figure(&b, "Q", "curdepth").await, 0);
    call_as(&ours, "QMA").await;
    until_figure(&b, "Q", "curdepth", 1).await;

    add_user(&b, "ann", "shop");
    let get = |more: &[&str]| {
        let login = [
            "get",
            "Q",
            "--server",
            "10.0.0.2",
            "--user",
            "ann",
            "--password-file",
            "-",
        ];
        run(
            Command::new("ip")
                .args(["netns", "exec", &hosts[0].0, BINARY])
                .args(login)
                .args(more),
            PASSWORD,
        )
    };
    assert!(get(&[]).err.contains("in clear"));
    assert_eq!(get(&["--ca", ours.file().to_str().unwrap()]).out, "order\n");
}
