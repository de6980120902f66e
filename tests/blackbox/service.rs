//! The broker as a service: its configuration, systemd's notices, its health and its standby.

use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;

use keelmq_client::Reason;
use keelmq_harness::{BrokerProcess, Signal};
use keelmq_storage::disk::FakeDisk;

use crate::faulty_disk;
use crate::http::Site;
use crate::support::*;

/// systemd's end of NOTIFY_SOCKET.
struct Supervisor {
    socket: UnixDatagram,
    folder: tempfile::TempDir,
}

impl Supervisor {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = UnixDatagram::bind(folder.path().join("notify")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { socket, folder }
    }

    /// A command line that runs the binary as systemd would.
    fn launcher(&self) -> Vec<std::ffi::OsString> {
        let script = r#"export NOTIFY_SOCKET="$0" WATCHDOG_USEC=200000 WATCHDOG_PID=$$; exec "$@""#;
        vec![
            "sh".into(),
            "-c".into(),
            script.into(),
            self.folder.path().join("notify").into(),
            BINARY.into(),
        ]
    }

    fn next(&self) -> String {
        let mut notice = [0; 4096];
        let length = self.socket.recv(&mut notice).unwrap();
        String::from_utf8_lossy(&notice[..length]).into_owned()
    }

    fn until(&self, part: &str) -> String {
        let started = std::time::Instant::now();
        let notices =
            std::iter::repeat_with(|| self.next()).take_while(|_| started.elapsed() < PATIENCE);
        { notices }
            .find(|notice| notice.contains(part))
            .expect(part)
    }
}

#[test]
fn an_abstract_socket_hears_of_readiness() {
    use std::os::linux::net::SocketAddrExt;
    let name = format!("keelmq-test-{}", std::process::id());
    let address = std::os::unix::net::SocketAddr::from_abstract_name(&name).unwrap();
    let systemd = Supervisor {
        socket: UnixDatagram::bind_addr(&address).unwrap(),
        ..Supervisor::new()
    };
    systemd.socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let launcher = ["env", &format!("NOTIFY_SOCKET=@{name}"), BINARY].map(Into::into);
    let _broker =
        BrokerProcess::start_through(launcher.into(), systemd.folder.path(), &[]).unwrap();
    systemd.until("READY=1");
}

#[tokio::test]
async fn systemd_hears_of_readiness_and_the_watchdog_starves_while_the_log_is_gone() {
    let systemd = Supervisor::new();
    let arguments = ["--segment-size", "1MB", "--log-format", "json"];
    let mut broker =
        BrokerProcess::start_through(systemd.launcher(), &std::env::temp_dir(), &arguments)
            .unwrap();
    assert_eq!(
        systemd.next(),
        format!("READY=1\nSTATUS=QM1 ready on {}\n", broker.address())
    );
    broker.signal(Signal::HUP).unwrap();
    systemd.until("WATCHDOG=1");

    let (log, away) = (broker.data().join("log"), broker.data().join("away"));
    std::fs::rename(&log, &away).unwrap();
    systemd.until("is gone");
    std::fs::rename(&away, &log).unwrap();
    assert!(
        systemd.next().contains("ready on"),
        "the watchdog was fed meanwhile"
    );
    systemd.until("WATCHDOG=1");

    broker.signal(Signal::TERM).unwrap();
    systemd.until("STOPPING=1");
    assert!(broker.terminate().unwrap().success());
    let lines: Vec<serde_json::Value> = broker
        .log()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(
        lines.iter().any(|line| line["level"] == "ERROR"
            && line["message"].as_str().unwrap().contains("is gone"))
    );
}

#[tokio::test]
async fn a_vanished_data_folder_fails_the_health_check_and_refuses_puts() {
    let site = Site::start("").await;
    let orders = open(&site.broker, "ORDERS").await;
    site.call("GET", "/healthz", &["-H", "Host: any.name"])
        .expect(200, "ok");
    std::fs::remove_dir_all(site.broker.data()).unwrap();
    eventually("it is unhealthy", async || {
        site.call("GET", "/healthz", &[]).body.contains("is gone")
    })
    .await;
    site.call("GET", "/readyz", &[]).expect(503, "is gone");
    site.call("GET", "/metrics", &[])
        .expect(200, "keelmq_accepting_puts{qmgr=\"QM1\"} 0");
    assert_refused(
        orders.put("nowhere to keep it").await,
        Reason::Q_SPACE_NOT_AVAILABLE,
        &["is gone"],
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stuck_write_fails_the_health_check() {
    let disk = FakeDisk::default();
    let running = faulty_disk::start(&disk, "DEFINE QLOCAL(Q)").await;
    let (orders, stall) = (
        running.client.queue("Q").await.unwrap(),
        faulty_disk::Stall::of(&disk),
    );
    let put = tokio::spawn(async move { orders.put("stuck").await });
    eventually("it is unhealthy", async || {
        running
            .broker
            .check_health()
            .is_err_and(|why| why.contains("A write"))
    })
    .await;
    drop(stall);
    put.await.unwrap().unwrap();
    eventually("it is healthy", async || {
        running.broker.check_health().is_ok()
    })
    .await;
}

#[tokio::test]
async fn a_standby_takes_over_and_a_client_with_both_addresses_follows() {
    let (mut active, systemd) = (broker("DEFINE QLOCAL(Q)").await, Supervisor::new());
    let (socket, launcher) = (
        systemd.folder.path().join("standby.sock"),
        systemd.launcher(),
    );
    let mut standby = Command::new(&launcher[0]);
    standby.args(&launcher[1..]).args([
        "serve",
        "--standby",
        "--listen",
        "127.0.0.1:0",
        "--socket",
    ]);
    let _standby = Running::spawn(standby.arg(&socket).arg("--data").arg(active.data()));
    systemd.until("READY=1\nSTATUS=Standing by");

    let client = keelmq_client::connect(format!("{},unix:{}", active.socket(), socket.display()))
        .await
        .unwrap();
    let queue = client.queue("Q").await.unwrap();
    queue.put("before").await.unwrap();
    active.kill().unwrap();
    systemd.until("ready on");
    queue.put("after").await.unwrap();
    assert_eq!(bodies(&queue).await, ["before", "after"]);
}

#[tokio::test]
async fn every_key_of_the_supplied_configuration_works_and_an_unknown_one_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("QM1.toml");
    let lines = include_str!("../../deploy/QM1.toml").lines().map(|line| {
        line.strip_prefix('#')
            .filter(|key| !key.starts_with(' '))
            .unwrap_or(line)
    });
    let text = format!("\u{feff}{}", lines.collect::<Vec<_>>().join("\r\n"))
        .replace(":9443", ":0")
        .replace("16MB", "1mb");
    std::fs::write(folder.path().join("QM1.mqsc"), "DEFINE QLOCAL(FROM.FILE)").unwrap();
    std::fs::write(folder.path().join("admin-password"), PASSWORD).unwrap();
    // The keys of a group are read first. Without the other members it could not serve, so they are then left out.
    let arguments = ["--config", file.to_str().unwrap()];
    std::fs::write(&file, &text).unwrap();
    let error = start_with(&arguments).err().unwrap().to_string();
    assert!(error.contains("group.pem cannot be read"), "{error}");
    let is_for_group = |line: &str| {
        ["member", "group-", "failover-"]
            .iter()
            .any(|key| line.starts_with(key))
    };
    let text: String = text
        .split_inclusive('\n')
        .filter(|line| !is_for_group(line))
        .collect();
    std::fs::write(&file, &text).unwrap();
    let broker = BrokerProcess::start(Path::new(BINARY), folder.path(), &arguments).unwrap();
    assert_eq!(figure(&broker, "FROM.FILE", "curdepth").await, 0);
    assert!(broker.log().contains("The console is at"));

    std::fs::write(&file, text.replace("standby =", "stand-by =")).unwrap();
    let error = start_with(&arguments).err().unwrap().to_string();
    assert!(
        error.contains("unknown field `stand-by`") && error.contains("line"),
        "{error}"
    );
}

#[tokio::test]
async fn the_environment_gives_the_settings_a_folder_of_scripts_and_a_first_user() {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        ("10-queues.mqsc", "DEFINE QLOCAL(Q) MAXDEPTH(1)"),
        ("20-more.MQSC", "ALTER QLOCAL(Q) MAXDEPTH(2)"),
        (
            "30-rules.mqsc",
            "SET CHLAUTH(*) TYPE(BLOCKUSER) USERLIST('bob') ACTION(ADD)",
        ),
        (".hidden.mqsc", "not MQSC"),
        ("password", "first secret\r\n"),
    ];
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let path = folder.path().display();
    let launcher = [
        "env",
        "KEELMQ_NAME=QM7",
        "KEELMQ_HTTP=127.0.0.1:0",
        "KEELMQ_HTTP_CLEAR_PASSWORDS=1",
        "KEELMQ_GROUP_KEY=",
        "KEELMQ_STANDBY=",
        &format!("KEELMQ_MQSC={path}"),
        &format!("KEELMQ_ADMIN_PASSWORD_FILE={path}/password"),
        BINARY,
    ];
    let mut broker =
        BrokerProcess::start_through(launcher.map(Into::into).into(), folder.path(), &[]).unwrap();
    for password in ["first secret", "second secret"] {
        let options = keelmq_client::Options::new().login("admin", password);
        let client = options.connect(broker.address()).await.unwrap();
        assert_eq!(client.qmgr(), "QM7");
        assert_eq!(
            command(&client, "DISPLAY QLOCAL(Q)").await["objects"][0]["maxdepth"],
            2
        );
        std::fs::write(folder.path().join("password"), "second secret").unwrap();
        broker.kill_and_restart().unwrap();
    }
    assert!(!broker.log().contains("argon2"));
    // The rules still bar everybody else whom they name.
    for (user, group) in [("bob", "shop"), ("carol", "mqm")] {
        output(&broker, &["user", "add", user, "--group", group], "secret");
        let options = keelmq_client::Options::new().login(user, "secret");
        let refusal = options.connect(broker.address()).await.err().unwrap();
        assert!(refusal.to_string().contains("2035"), "{refusal}");
    }

    let log = broker.log();
    let url = log
        .split_whitespace()
        .rfind(|word| word.starts_with("http://"))
        .unwrap();
    let health = [
        "health",
        "--http",
        url.trim_start_matches("http://").trim_end_matches('/'),
    ];
    assert_eq!(output(&broker, &health, ""), "The broker is healthy.\n");
    broker.kill().unwrap();
    assert_fails(keelmq(&broker, &health, ""), &["no broker answers"]);
}
