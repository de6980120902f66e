//! What the tests share.

use std::fmt::Debug;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use keelmq_client::{Client, Delivery, Error, OutputFormat, Queue, Reason};
use keelmq_harness::BrokerProcess;
use keelmq_protocol::{Decoder, MAGIC, Outbound, Piece, Request, Response};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_util::codec::Decoder as _;

pub const BINARY: &str = env!("CARGO_BIN_EXE_keelmq");
/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Small segments make a short test roll, compact and recycle them.
pub fn start_with(arguments: &[&str]) -> anyhow::Result<BrokerProcess> {
    BrokerProcess::start(
        Path::new(BINARY),
        &std::env::temp_dir(),
        &[&["--segment-size", "1MB"], arguments].concat(),
    )
}

pub async fn broker(mqsc: &str) -> BrokerProcess {
    let broker = start_with(&[]).unwrap();
    broker.mqsc(mqsc).await.unwrap();
    broker
}

/// Opens a queue on a connection of its own.
pub async fn open(broker: &BrokerProcess, name: &str) -> Queue {
    broker.connect().await.unwrap().queue(name).await.unwrap()
}

pub async fn put_all(
    queue: &Queue,
    bodies: impl IntoIterator<Item = impl Into<keelmq_client::Message>>,
) {
    let (mut producer, mut receipts) = (queue.producer().await.unwrap(), Vec::new());
    for body in bodies {
        receipts.push(producer.send(body).await.unwrap());
    }
    // Joining them all would poll every one again each time that the runtime makes the task yield.
    for receipt in receipts {
        receipt.await.unwrap();
    }
}

pub async fn take(queue: &Queue) -> Delivery {
    queue
        .get()
        .wait(PATIENCE)
        .await
        .unwrap()
        .expect("a message comes")
}

pub fn text(body: &Bytes) -> String {
    String::from_utf8(body.to_vec()).unwrap()
}

pub async fn bodies(queue: &Queue) -> Vec<String> {
    queue
        .browse()
        .map_ok(|message| text(message.body()))
        .try_collect()
        .await
        .unwrap()
}

pub async fn backout_counts(queue: &Queue) -> Vec<u32> {
    queue
        .browse()
        .map_ok(|message| message.backout_count())
        .try_collect()
        .await
        .unwrap()
}

/// Checks the reason, and that the text has each of `says`.
#[track_caller]
pub fn assert_refused(result: Result<impl Debug, Error>, reason: Reason, says: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.reason(), reason, "{error}");
    assert!(
        says.iter().all(|part| error.to_string().contains(part)),
        "{error}"
    );
}

pub async fn admin(broker: &BrokerProcess) -> Client {
    keelmq_client::Options::new()
        .no_reconnect()
        .connect(broker.socket())
        .await
        .unwrap()
}

/// The answer to one command.
pub async fn command(admin: &Client, command: &str) -> serde_json::Value {
    serde_json::from_str(
        &admin
            .mqsc_with(command, OutputFormat::Json, 1)
            .await
            .unwrap()
            .text,
    )
    .unwrap()
}

/// A numeric attribute of a local queue.
pub async fn figure(broker: &BrokerProcess, queue: &str, attribute: &str) -> u64 {
    let answer = command(
        &admin(broker).await,
        &format!("DISPLAY QLOCAL({queue}) ALL"),
    )
    .await;
    answer["objects"][0][attribute]
        .as_u64()
        .unwrap_or_else(|| panic!("{answer}"))
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(
            started.elapsed() < PATIENCE,
            "it never came true that {what}"
        );
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// The broker writes its log on a thread of its own, so a line may come after the reply.
pub async fn until_logged(broker: &BrokerProcess, text: &str) {
    eventually(&format!("the log has {text}"), async || {
        broker.log().contains(text)
    })
    .await;
}

pub async fn until_figure(broker: &BrokerProcess, queue: &str, attribute: &str, value: u64) {
    eventually(&format!("{queue} has {attribute} {value}"), async || {
        figure(broker, queue, attribute).await == value
    })
    .await;
}

/// How a run of the binary ended.
#[derive(Debug)]
pub struct Run {
    pub status: i32,
    pub out: String,
    pub err: String,
}

pub fn run(command: &mut Command, input: impl AsRef<[u8]>) -> Run {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut stdin, input) = (child.stdin.take().unwrap(), input.as_ref().to_vec());
    // A command that stops early leaves its input unread.
    std::thread::spawn(move || stdin.write_all(&input));
    let output = child.wait_with_output().unwrap();
    let [out, err] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Run {
        status: output.status.code().unwrap(),
        out,
        err,
    }
}

/// A program that is killed when this is dropped.
pub struct Running(std::process::Child);

impl Running {
    pub fn spawn(command: &mut Command) -> Self {
        Self(
            command
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }

    /// Sends SIGTERM, and waits until the program has exited with status 0.
    pub async fn terminate(mut self) {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        eventually("SIGTERM ends it", async || {
            self.0
                .try_wait()
                .unwrap()
                .is_some_and(|status| status.success())
        })
        .await;
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill().and(self.0.wait());
    }
}

pub fn keelmq(broker: &BrokerProcess, arguments: &[&str], input: impl AsRef<[u8]>) -> Run {
    run(
        Command::new(BINARY)
            .args(arguments)
            .env("KEELMQ_SERVER", broker.socket()),
        input,
    )
}

/// What a command that must succeed prints.
#[track_caller]
pub fn output(broker: &BrokerProcess, arguments: &[&str], input: impl AsRef<[u8]>) -> String {
    let ran = keelmq(broker, arguments, input);
    assert_eq!(ran.status, 0, "{ran:?}");
    ran.out
}

/// Checks that a command fails, and that its error has each of `says`.
#[track_caller]
pub fn assert_fails(ran: Run, says: &[&str]) {
    assert!(
        ran.status == 1 && says.iter().all(|part| ran.err.contains(part)),
        "{ran:?}"
    );
}

/// A queue's messages, with all their fields.
#[track_caller]
pub fn exported(broker: &BrokerProcess, queue: &str) -> Vec<serde_json::Value> {
    let lines = output(broker, &["export", queue], "");
    lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Writes a file beside the broker's data folder, and returns its path.
pub fn write_file(broker: &BrokerProcess, name: &str, content: impl AsRef<[u8]>) -> String {
    let path = broker.data().with_file_name(name);
    std::fs::write(&path, content).unwrap();
    path.to_str().unwrap().to_owned()
}

/// A client that sends whatever a test says.
pub struct Raw {
    pub socket: TcpStream,
    input: BytesMut,
    decoder: Decoder<Response>,
}

impl Raw {
    pub async fn connect(address: &str) -> Self {
        Self {
            socket: TcpStream::connect(address).await.unwrap(),
            input: BytesMut::new(),
            decoder: Decoder::new(u32::MAX, usize::MAX),
        }
    }

    pub fn hello(version: u16, heartbeat_ms: u32) -> Request {
        Request::Hello {
            magic: MAGIC,
            min_version: version,
            max_version: version,
            heartbeat_ms,
            application: "raw\nclient".into(),
            channel: None,
            continuity: keelmq_protocol::Continuity::None,
            login: None,
        }
    }

    /// Says hello, and opens the queue as handle 1 by request 1.
    pub async fn opened(address: &str, queue: &str, heartbeat_ms: u32) -> Self {
        let mut raw = Self::connect(address).await;
        raw.send(0, Self::hello(1, heartbeat_ms)).await;
        raw.send(
            1,
            Request::Open {
                handle: 1,
                address: queue.into(),
                dynamic_name: None,
                producer: false,
                last_stored: 0,
            },
        )
        .await;
        assert!(matches!(
            raw.receive().await,
            Some(Response::Welcome { .. })
        ));
        assert!(matches!(raw.receive().await, Some(Response::Opened { .. })));
        raw
    }

    pub async fn send(&mut self, number: u64, request: Request) {
        self.send_start(number, request, 0).await;
    }

    /// Sends a frame that claims a body of `length` bytes, without the body.
    pub async fn send_start(&mut self, number: u64, request: Request, length: usize) {
        let mut outbound = Outbound::default();
        outbound.push_start(number, &request, length);
        self.socket.write_all_buf(&mut outbound).await.unwrap();
    }

    /// The next frame that is not a heartbeat, or None at the end.
    pub async fn receive(&mut self) -> Option<Response> {
        self.receive_with_body().await.map(|(response, _)| response)
    }

    pub async fn receive_with_body(&mut self) -> Option<(Response, Bytes)> {
        loop {
            match self.decoder.decode(&mut self.input).unwrap() {
                Some(Piece::Whole {
                    frame: Response::Heartbeat {},
                    ..
                }) => {}
                Some(Piece::Whole { frame, body, .. }) => return Some((frame, body)),
                _ if tokio::time::timeout(PATIENCE, self.socket.read_buf(&mut self.input))
                    .await
                    .unwrap()
                    .ok()?
                    == 0 =>
                {
                    return None;
                }
                _ => {}
            }
        }
    }

    pub async fn expect_refusal(&mut self, reason: Reason, says: &str) {
        match self.receive().await {
            Some(Response::Refused { refusal }) => {
                assert_refused(Err::<(), _>(refusal.into()), reason, &[says])
            }
            other => panic!("{other:?} came in place of {reason}"),
        }
    }
}

/// Makes compaction carry forward all that the first segment holds.
pub async fn churn_until_first_segment_is_gone(broker: &BrokerProcess, queue: &str) {
    let queue = open(broker, queue).await;
    eventually("the first segment is gone", async || {
        queue.put(vec![0; 60_000]).await.unwrap();
        take(&queue).await.ack().await.unwrap();
        !broker.data().join("log/0000000001.seg").exists()
    })
    .await;
}

pub async fn browse_all(queue: &Queue) -> Vec<keelmq_client::Browsed> {
    queue.browse().try_collect().await.unwrap()
}

pub const PASSWORD: &str = "open sesame";

pub fn add_user(broker: &BrokerProcess, name: &str, group: &str) {
    assert_eq!(
        keelmq(broker, &["user", "add", name, "--group", group], PASSWORD).err,
        ""
    );
}

pub async fn open_as_admin(broker: &BrokerProcess, name: &str) -> Queue {
    admin(broker).await.queue(name).await.unwrap()
}

/// The audit log, once it has a whole record with this text.
pub async fn audit_log_with(broker: &BrokerProcess, text: &str) -> String {
    let mut log = String::new();
    eventually(&format!("the audit log has {text}"), async || {
        log = std::fs::read_to_string(broker.data().join("audit.log")).unwrap_or_default();
        log.contains(text) && log.ends_with('\n')
    })
    .await;
    log
}

/// The one line of the audit log that a refusal refers to.
pub async fn audit_line(broker: &BrokerProcess, told: &str) -> String {
    let reference = &told
        .split_once("as refusal ")
        .unwrap_or_else(|| panic!("{told}"))
        .1[..8];
    let log = audit_log_with(broker, reference).await;
    let [line] = log
        .lines()
        .filter(|line| line.contains(reference))
        .collect::<Vec<_>>()[..]
    else {
        panic!("{log}")
    };
    serde_json::from_str::<serde_json::Value>(line).unwrap()["text"]
        .as_str()
        .unwrap()
        .to_owned()
}
