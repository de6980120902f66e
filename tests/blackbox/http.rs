//! The HTTP routes, through curl and the examples.

use std::path::Path;
use std::process::Command;

use keelmq_client::Message;
use keelmq_harness::{Authority, BrokerProcess, memory_of};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

const MESSAGE: &str = "/ibmmq/rest/v3/messaging/qmgr/QM1/queue/ORDERS/message";
const LEASES: &str = "/keelmq/v1/queues/ORDERS/leases";
const MQSC: &str = "/ibmmq/rest/v2/admin/action/qmgr/QM1/mqsc";

pub struct Site {
    pub broker: BrokerProcess,
    pub url: String,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Answer {
    #[track_caller]
    fn header(&self, name: &str) -> &str {
        let found = self
            .head
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        found.unwrap_or_else(|| panic!("no {name} in {self:?}"))
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{self:?}"))
    }

    #[track_caller]
    pub fn expect(self, status: u16, says: &str) -> Self {
        assert!(
            self.status == status && self.body.contains(says),
            "{self:?}"
        );
        self
    }
}

pub fn curl(url: &str, options: &[&str]) -> Answer {
    let ran = run(
        Command::new("curl")
            .args(["-sSi", "--noproxy", "*", "-H", "Expect:", url])
            .args(options),
        "",
    );
    let (head, body) = ran
        .out
        .split_once("\r\n\r\n")
        .unwrap_or_else(|| panic!("{ran:?}"));
    Answer {
        status: head[9..12].parse().unwrap(),
        head: head.to_owned(),
        body: body.to_owned(),
    }
}

impl Site {
    pub async fn start(mqsc: &str) -> Self {
        let broker = start_with(&["--http", "127.0.0.1:0", "--http-host", "mq.example"]).unwrap();
        broker
            .mqsc(&format!("DEFINE QLOCAL(ORDERS)\n{mqsc}"))
            .await
            .unwrap();
        Self {
            url: url_of(&broker),
            broker,
        }
    }

    pub fn call(&self, method: &str, path: &str, options: &[&str]) -> Answer {
        curl(
            &format!("{}{path}", self.url),
            &[&["-X", method, "-H", "ibm-mq-rest-csrf-token: x"], options].concat(),
        )
    }

    fn settle(&self, taken: &Answer, verb: &str, error: &str) -> Answer {
        self.call(
            "POST",
            &format!("/keelmq/v1/leases/{}/{verb}", taken.header("keelmq-lease")),
            &["-d", error],
        )
    }
}

pub fn url_of(broker: &BrokerProcess) -> String {
    let log = broker.log();
    log.rsplit_once("The console is at ")
        .unwrap()
        .1
        .split_once("/\n")
        .unwrap()
        .0
        .to_owned()
}

#[tokio::test]
async fn ibms_calls_put_browse_list_get_and_publish_and_what_they_confirm_survives_a_kill() {
    let mut site = Site::start("DEFINE SUB(S) TOPICSTR('sales/#') DEST(ORDERS)").await;
    let headers = [
        "Content-Type: application/json",
        "ibm-mq-md-correlationId: cart-7",
        "ibm-mq-md-priority: 7",
        "ibm-mq-md-expiry: 600000",
        "ibm-mq-md-replyTo: REPLIES@QM2",
        r#"ibm-mq-usr: shop;"a;b, \"c\"";string,n;5;integer"#,
    ];
    let options: Vec<_> = headers
        .iter()
        .flat_map(|header| ["-H", header])
        .chain(["-d", "größe"])
        .collect();
    let id = site
        .call("POST", MESSAGE, &options)
        .expect(201, "")
        .header("ibm-mq-md-messageid")
        .to_owned();
    site.call(
        "POST",
        "/ibmmq/rest/v2/messaging/qmgr/QM1/topic/sales/eu/message",
        &["-d", "sold"],
    )
    .expect(201, "");
    site.broker.kill_and_restart().unwrap();
    site.url = url_of(&site.broker);

    let browsed = site.call("GET", MESSAGE, &[]).expect(200, "größe");
    let names = [
        "content-type",
        "ibm-mq-md-messageid",
        "ibm-mq-md-priority",
        "ibm-mq-md-replyto",
        "ibm-mq-usr",
    ];
    assert_eq!(
        names.map(|name| browsed.header(name)),
        [
            "application/json",
            &id,
            "7",
            "REPLIES@QM2",
            r#"n;5;integer,shop;"a;b, \"c\"";string"#
        ]
    );
    assert!(
        browsed
            .header("content-security-policy")
            .starts_with("sandbox")
    );
    let listed = site
        .call("GET", &format!("{MESSAGE}list?limit=1"), &[])
        .json();
    assert_eq!(
        listed,
        json!({"messages": [{"messageId": id, "format": "MQSTR", "correlationId": "cart-7"}]})
    );

    site.call("DELETE", &format!("{MESSAGE}?correlationId=other"), &[])
        .expect(204, "");
    site.call("DELETE", &format!("{MESSAGE}?messageId={id}"), &[])
        .expect(200, "größe");
    site.call("DELETE", &format!("{MESSAGE}?wait=100"), &[])
        .expect(200, "sold");
    site.call("GET", MESSAGE, &[]).expect(204, "");
}

#[tokio::test]
async fn a_refusal_has_its_status_and_names_its_cause() {
    let site = Site::start("ALTER QLOCAL(ORDERS) MAXDEPTH(1) MAXMSGL(5) GET(DISABLED)").await;
    site.call("POST", MESSAGE, &["-d", "too long"])
        .expect(413, "2030");
    site.call("POST", MESSAGE, &["-H", "Content-Length: 999999999"])
        .expect(413, "may have");
    site.call("POST", MESSAGE, &["-H", "ibm-mq-md-expiry: soon"])
        .expect(400, "milliseconds");
    site.call("POST", MESSAGE, &["-H", "ibm-mq-md-expirey: 5"])
        .expect(400, "no header");
    site.call("POST", MESSAGE, &["-d", "one"]).expect(201, "");
    site.call("POST", MESSAGE, &["-d", "two"])
        .expect(503, "2053");
    site.call("DELETE", MESSAGE, &[]).expect(405, "2016");
    site.call("DELETE", &format!("{MESSAGE}?wiat=5"), &[])
        .expect(400, "wiat");
    site.call("GET", &MESSAGE.replace("ORDERS", "NONE"), &[])
        .expect(404, "2085");
    site.call("GET", &MESSAGE.replace("QM1", "QM2"), &[])
        .expect(404, "2058");
}

#[tokio::test]
async fn a_leased_message_stays_until_it_is_acknowledged() {
    let mut site = Site::start("DEFINE QLOCAL(BAD)\nALTER QLOCAL(ORDERS) BOQNAME(BAD)").await;
    put_all(&open(&site.broker, "ORDERS").await, ["good", "malformed"]).await;
    site.call("POST", LEASES, &[]).expect(200, "good");
    site.broker.kill_and_restart().unwrap();
    site.url = url_of(&site.broker);

    let lapsed = site
        .call("POST", &format!("{LEASES}?lease=500"), &[])
        .expect(200, "good");
    let again = format!(
        "{LEASES}?wait=60000&messageId={}",
        lapsed.header("ibm-mq-md-messageid")
    );
    let second = site.call("POST", &again, &[]).expect(200, "good");
    assert_eq!(second.header("keelmq-backout-count"), "1");
    site.settle(&lapsed, "ack", "").expect(410, "LEASE_LOST");
    site.settle(&second, "extend?lease=90000", "")
        .expect(204, "");
    site.settle(&second, "retry?delay=1", "brownout")
        .expect(204, "");
    let third = site.call("POST", &again, &[]).expect(200, "good");
    assert_eq!(third.header("keelmq-retry-count"), "1");
    site.settle(&third, "ack", "").expect(204, "");

    site.settle(&site.call("POST", LEASES, &[]), "reject", "no sku")
        .expect(204, "");
    site.call("POST", LEASES, &[]).expect(204, "");
    assert_eq!(
        bodies(&open(&site.broker, "BAD").await).await,
        ["malformed"]
    );
}

#[tokio::test]
async fn a_waiting_get_whose_caller_has_left_takes_nothing() {
    let site = Site::start("").await;
    let url = format!("{}{MESSAGE}?wait=600000", site.url);
    let waiting = [
        "-s",
        "--noproxy",
        "*",
        "-X",
        "DELETE",
        "-H",
        "ibm-mq-rest-csrf-token: x",
        &url,
    ];
    let caller = Running::spawn(Command::new("curl").args(waiting));
    until_figure(&site.broker, "ORDERS", "ipprocs", 1).await;
    drop(caller);
    until_figure(&site.broker, "ORDERS", "ipprocs", 0).await;
    put_all(&open(&site.broker, "ORDERS").await, ["kept"]).await;
    site.call("DELETE", MESSAGE, &[]).expect(200, "kept");
}

#[tokio::test]
async fn other_sites_pages_get_nowhere_and_users_rights_and_tls_apply() {
    let (site, authority) = (Site::start("").await, Authority::generate());
    curl(&format!("{}{MESSAGE}", site.url), &["-d", "forged"]).expect(403, "csrf");
    assert!(
        !site
            .call("OPTIONS", MESSAGE, &["-H", "Origin: http://evil.example"])
            .head
            .contains("access-control")
    );
    site.call("GET", MESSAGE, &["-H", "Host: evil.example"])
        .expect(421, "evil.example");
    site.call("GET", MESSAGE, &["-H", "Host: MQ.example:9443"])
        .expect(204, "");

    add_user(&site.broker, "ann", "shop");
    let rights = "SET AUTHREC OBJTYPE(QMGR) GROUP('shop') AUTHADD(CONNECT)
        SET AUTHREC PROFILE(ORDERS) OBJTYPE(QUEUE) GROUP('shop') AUTHADD(PUT)";
    site.broker.mqsc(rights).await.unwrap();
    let ann = format!("ann:{PASSWORD}");
    site.call("POST", MESSAGE, &["-d", "x"]).expect(401, "2035");
    site.call("POST", MESSAGE, &["-d", "x", "-u", &ann])
        .expect(201, "");
    site.call("POST", MESSAGE, &["-d", "x", "-u", "ann:wrong"])
        .expect(401, "2035");
    for (method, path) in [
        ("DELETE", MESSAGE),
        ("POST", LEASES),
        ("GET", "/metrics"),
        ("GET", "/keelmq/v1/console/queues/ORDERS/messages"),
    ] {
        let told = site
            .call(method, path, &["-u", &ann])
            .expect(403, "2035")
            .body;
        assert!(audit_line(&site.broker, &told).await.contains("ann"));
    }

    authority.equip(&site.broker.data(), "QM1", "127.0.0.1");
    site.broker.mqsc("ALTER CHANNEL(SYSTEM.HTTP.SVRCONN) CHLTYPE(SVRCONN) SSLCIPH(ANY_TLS12_OR_HIGHER) SSLCAUTH(OPTIONAL)").await.unwrap();
    site.call("POST", MESSAGE, &["-d", "x", "-u", &ann])
        .expect(401, "2035");
    let site = Site {
        url: site.url.replace("http:", "https:"),
        ..site
    };
    site.call(
        "POST",
        MESSAGE,
        &[
            "-d",
            "x",
            "-u",
            &ann,
            "--cacert",
            authority.file().to_str().unwrap(),
        ],
    )
    .expect(201, "");
    assert_eq!(
        keelmq(&site.broker, &["user", "remove", "ann"], "").status,
        0
    );
    site.call("POST", MESSAGE, &["-d", "x", "-u", &ann, "-k"])
        .expect(401, "2035");
}

#[tokio::test]
async fn the_mqsc_route_takes_text_and_json_from_an_administrator() {
    let site = Site::start("").await;
    add_user(&site.broker, "boss", "mqm");
    let send = |call: Value| {
        site.call(
            "POST",
            MQSC,
            &["-u", &format!("boss:{PASSWORD}"), "-d", &call.to_string()],
        )
        .expect(200, "")
        .json()
    };
    let descr = "it's') MAXDEPTH(1";
    let defined = send(
        json!({"type": "runCommandJSON", "command": "define", "qualifier": "qlocal", "name": "a.b",
        "parameters": {"maxdepth": 7, "descr": descr, "replace": "yes", "put": "disabled"}}),
    );
    assert_eq!(defined["overallCompletionCode"], 0, "{defined}");
    let shown = send(
        json!({"type": "runCommandJSON", "command": "display", "qualifier": "qlocal", "name": "a.*",
        "responseParameters": ["maxdepth", "descr", "put"]}),
    );
    let shown = &shown["commandResponse"][0]["parameters"];
    assert_eq!(
        [&shown["maxdepth"], &shown["descr"], &shown["put"]],
        [&json!(7), &json!(descr), &json!("DISABLED")]
    );

    let text = |command: &str| json!({"type": "runCommand", "parameters": {"command": command}});
    assert!(
        send(text("DIS QL(ORDERS) CURDEPTH"))["commandResponse"][0]["text"][0]
            .as_str()
            .unwrap()
            .contains("CURDEPTH(0)")
    );
    let failed = send(text("DELETE QL(NONE)"));
    assert_eq!(
        [
            &failed["overallReasonCode"],
            &failed["commandResponse"][0]["reasonCode"]
        ],
        [3008, 2085],
        "{failed}"
    );
    let stranger = site.call(
        "POST",
        MQSC,
        &["-d", &text("DELETE QL(ORDERS)").to_string()],
    );
    assert!(stranger.body.contains("2035"), "{stranger:?}");
    assert_eq!(figure(&site.broker, "ORDERS", "curdepth").await, 0);
}

async fn metrics_after_some_work() -> String {
    let site = Site::start(
        "DEFINE QLOCAL(X) USAGE(XMITQ)\nDEFINE CHANNEL(C) CHLTYPE(SDR) CONNAME('127.0.0.1(1)') XMITQ(X)",
    )
    .await;
    let orders = open(&site.broker, "ORDERS").await;
    put_all(&orders, ["one", "two", "three"].map(Message::new)).await;
    take(&orders).await.ack().await.unwrap();
    site.call("GET", "/readyz", &[]).expect(200, "ok");
    site.call("GET", "/metrics", &[]).expect(200, "").body
}

#[tokio::test]
async fn the_metrics_have_the_figures_and_all_that_the_alerts_and_the_dashboard_use() {
    let metrics = metrics_after_some_work().await;
    for (name, value) in [
        ("depth", 2),
        ("bytes", 8),
        ("arrived_total", 3),
        ("departed_total", 1),
    ] {
        let line = format!(
            "keelmq_queue_{name}{{qmgr=\"QM1\",queue=\"ORDERS\",usage=\"normal\"}} {value}\n"
        );
        assert!(metrics.contains(&line), "{line}{metrics}");
    }
    let used = [
        include_str!("../../deploy/alerts.yml"),
        include_str!("../../deploy/grafana.json"),
    ]
    .concat();
    for name in used
        .split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|word| word.starts_with("keelmq_"))
        // Only a member has these, and the tests of groups check them.
        .filter(|name| !name.starts_with("keelmq_group_") && !name.starts_with("keelmq_member_"))
    {
        assert!(
            metrics.contains(&format!("\n{name}{{")),
            "{name} is no metric"
        );
    }
}

#[tokio::test]
#[ignore = "needs promtool, Python and Java: .ci/run runs it"]
async fn promtool_accepts_the_metrics_and_the_examples_run() {
    let checked = run(
        Command::new("promtool").args(["check", "metrics"]),
        metrics_after_some_work().await,
    );
    assert_eq!(checked.status, 0, "{checked:?}");

    let (site, folder) = (
        Site::start("").await,
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/http"),
    );
    for (program, example) in [
        ("bash", "orders.sh"),
        ("python3", "orders.py"),
        ("java", "Orders.java"),
    ] {
        let ran = run(
            Command::new(program)
                .arg(folder.join(example))
                .arg(&site.url)
                .env("no_proxy", "*"),
            "",
        );
        assert_eq!(
            (ran.status, &*ran.out),
            (0, "Handled order 17\n"),
            "{example}: {}",
            ran.err
        );
        assert_eq!(figure(&site.broker, "ORDERS", "curdepth").await, 0);
    }
}

#[tokio::test]
async fn headers_keep_any_letter_and_a_lease_is_settled_at_the_limit_on_connections() {
    let site = Site::start("").await;
    let put = [
        "-d",
        "order",
        "-H",
        "keelmq-key: müller",
        "-H",
        "ibm-mq-usr: a;1;string,b;é;string",
    ];
    site.call("POST", MESSAGE, &put).expect(201, "");
    let taken = site
        .call("POST", &format!("{LEASES}?messageId=ID:{:048}", 0), &[])
        .expect(200, "order");
    assert_eq!(
        [taken.header("keelmq-key"), taken.header("ibm-mq-usr")],
        ["müller", r#"a;"1";string,b;"é";string"#]
    );
    site.broker
        .mqsc("ALTER CHANNEL(SYSTEM.HTTP.SVRCONN) CHLTYPE(SVRCONN) MAXINST(1)")
        .await
        .unwrap();
    site.call("POST", LEASES, &[]).expect(503, "");
    site.settle(&taken, "ack", "").expect(204, "");
}

/// Sends the head of a request, and no body.
async fn begin_request(site: &Site, line: &str, headers: &str) -> TcpStream {
    let address = site.url.trim_start_matches("http://");
    let mut stream = TcpStream::connect(address).await.unwrap();
    let head = format!("{line} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{headers}\r\n");
    stream.write_all(head.as_bytes()).await.unwrap();
    stream
}

#[tokio::test]
async fn many_readers_of_a_long_message_take_turns_in_bounded_memory() {
    const LENGTH: usize = 90 << 20;
    let site =
        Site::start("ALTER QMGR MAXMSGL(104857600)\nALTER QLOCAL(ORDERS) MAXMSGL(104857600)").await;
    let orders = open(&site.broker, "ORDERS").await;
    orders.put(vec![7; LENGTH]).await.unwrap();
    let read = async |_| {
        let mut stream = begin_request(&site, &format!("GET {MESSAGE}"), "").await;
        tokio::io::copy(&mut stream, &mut tokio::io::sink())
            .await
            .unwrap()
    };
    let lengths = futures_util::future::join_all((0..6).map(read)).await;
    assert!(
        lengths.iter().all(|length| *length > LENGTH as u64),
        "{lengths:?}"
    );
    let peak = memory_of(site.broker.pid()).unwrap().peak;
    assert!(peak < 400.0, "six copies take 540 MiB, and it took {peak}");
}

#[tokio::test]
async fn a_settlement_with_an_unknown_token_is_refused_before_its_body_is_read() {
    let site = Site::start("").await;
    let headers = "ibm-mq-rest-csrf-token: x\r\nContent-Length: 1000\r\n";
    let mut stream = begin_request(&site, "POST /keelmq/v1/leases/x/ack", headers).await;
    let mut status = [0; 12];
    stream.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 410");
}
