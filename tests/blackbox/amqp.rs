//! AMQP through the fe2o3 client and raw sockets. `tests/clients` has the clients of other languages.

use std::time::Duration;

use fe2o3_amqp::connection::ConnectionHandle;
use fe2o3_amqp::sasl_profile::SaslProfile;
use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::types::messaging::{
    Body, DistributionMode, Message as AmqpMessage, Outcome, Properties, Source, Target,
    TerminusDurability,
};
use fe2o3_amqp::types::primitives::{Binary, Uuid, Value};
use fe2o3_amqp::{Connection, Receiver, Sender, Session};
use keelmq_client::{Message, Tls};
use keelmq_harness::{Authority, BrokerProcess};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use crate::support::*;

/// One session. Each error is the client's whole description of it.
pub struct Amqp {
    session: SessionHandle<()>,
    connection: ConnectionHandle<()>,
}

fn text_of(error: impl std::fmt::Debug) -> String {
    format!("{error:?}")
}

impl Amqp {
    async fn over(
        stream: impl AsyncRead + AsyncWrite + std::fmt::Debug + Send + Unpin + 'static,
        profile: SaslProfile,
        host: &str,
    ) -> Result<Self, String> {
        let builder = Connection::builder()
            .container_id("tests")
            .hostname(host)
            .sasl_profile(profile);
        let mut connection = builder.open_with_stream(stream).await.map_err(text_of)?;
        match Session::begin(&mut connection).await {
            Ok(session) => Ok(Self {
                session,
                connection,
            }),
            Err(_) => Err(text_of(connection.on_close().await)),
        }
    }

    pub async fn connect(broker: &BrokerProcess, profile: SaslProfile) -> Result<Self, String> {
        Self::over(
            TcpStream::connect(broker.address()).await.unwrap(),
            profile,
            "localhost",
        )
        .await
    }

    async fn anonymous(broker: &BrokerProcess) -> Self {
        Self::connect(broker, SaslProfile::Anonymous).await.unwrap()
    }

    async fn sender(&mut self, target: Target) -> Result<Sender, String> {
        let builder = Sender::builder().name("sender").target(target);
        builder.attach(&mut self.session).await.map_err(text_of)
    }

    async fn receiver(&mut self, source: impl Into<Source>) -> Result<Receiver, String> {
        let builder = Receiver::builder().name("receiver").source(source);
        builder.attach(&mut self.session).await.map_err(text_of)
    }

    /// Does one thing that needs a right, such as `send Q`, and closes the connection.
    pub async fn attempt(mut self, operation: &str) -> Result<(), String> {
        let (verb, address) = operation.split_once(' ').unwrap();
        let source = Source::builder().address(address);
        let message = AmqpMessage::builder()
            .properties(Properties::builder().to(address).build())
            .value("x")
            .build();
        let target = match verb {
            "send" => Ok(Target::from(address)),
            "relay" => Ok(Target::builder().build()),
            "temporary" => Ok(Target::builder().dynamic(true).build()),
            "browse" => Err(source.distribution_mode(DistributionMode::Copy)),
            "durable" => Err(source.durable(TerminusDurability::UnsettledState)),
            _ => Err(source),
        };
        match target {
            Ok(target) => {
                let mut sender = self.sender(target).await?;
                let outcome = sender.send(message).await.map_err(text_of)?;
                outcome.accepted_or_else(text_of)?;
                sender.close().await.map_err(text_of)?;
            }
            Err(source) => self
                .receiver(source.build())
                .await?
                .close()
                .await
                .map_err(text_of)?,
        }
        self.session.end().await.map_err(text_of)?;
        self.connection.close().await.map_err(text_of)
    }
}

#[tokio::test]
async fn request_and_reply_work_in_both_directions_with_the_rust_client() {
    let broker = broker("DEF QL(SERVICE)").await;
    let service = open(&broker, "SERVICE").await;
    let mut amqp = Amqp::anonymous(&broker).await;
    let mut sender = amqp.sender(Target::builder().build()).await.unwrap();
    let mut replies = amqp
        .receiver(Source::builder().dynamic(true).build())
        .await
        .unwrap();
    let reply_to = replies.source().clone().unwrap().address.unwrap();
    let id = Uuid::from([7; 16]);
    let properties = Properties::builder()
        .to("SERVICE")
        .message_id(id.clone())
        .reply_to(reply_to)
        .build();
    let question = AmqpMessage::builder()
        .properties(properties)
        .value("question")
        .build();
    assert!(sender.send(question).await.unwrap().is_accepted());
    let asked = take(&service).await;
    assert_eq!(asked.body(), "question");
    asked.reply("answer").await.unwrap();
    asked.ack().await.unwrap();
    let answer = replies.recv::<Body<Value>>().await.unwrap().into_message();
    assert_eq!(answer.properties.unwrap().correlation_id, Some(id.into()));

    let mut other = Amqp::anonymous(&broker).await;
    let mut requests = other.receiver("SERVICE").await.unwrap();
    for question in [
        Message::new("plain"),
        Message::new("own id").sender_id("q-17"),
    ] {
        let serving = async {
            let asked = requests.recv::<Body<Value>>().await.unwrap();
            requests.accept(&asked).await.unwrap();
            let asked = asked.into_message().properties.unwrap();
            let properties = Properties {
                to: asked.reply_to,
                correlation_id: asked.message_id,
                ..Properties::default()
            };
            sender
                .send(
                    AmqpMessage::builder()
                        .properties(properties)
                        .value("yes")
                        .build(),
                )
                .await
                .unwrap();
        };
        let (answer, ()) =
            tokio::join!(service.request(question, Duration::from_secs(20)), serving);
        assert_eq!(answer.unwrap().body(), "yes");
    }
}

#[tokio::test]
async fn a_long_body_passes_in_little_memory_and_survives_a_kill() {
    let mut broker = broker("ALTER QMGR MAXMSGL(100MB)\nDEF QL(Q) MAXMSGL(100MB)").await;
    let body: Vec<u8> = (0..251).cycle().take(90 << 20).collect();
    let mut amqp = Amqp::anonymous(&broker).await;
    let mut sender = amqp.sender("Q".into()).await.unwrap();
    let message = AmqpMessage::builder()
        .data(Binary::from(body.clone()))
        .build();
    assert!(matches!(
        sender.send(message).await.unwrap(),
        Outcome::Accepted(_)
    ));
    assert!(
        broker.memory().unwrap().peak < 70.0,
        "{:?}",
        broker.memory()
    );
    broker.kill_and_restart().unwrap();

    let mut amqp = Amqp::anonymous(&broker).await;
    let got = amqp
        .receiver("Q")
        .await
        .unwrap()
        .recv::<Body<Value>>()
        .await
        .unwrap();
    assert!(got.into_body().try_into_data().unwrap().eq([body]));
    assert!(
        broker.memory().unwrap().peak < 70.0,
        "{:?}",
        broker.memory()
    );
}

#[tokio::test]
async fn a_certificate_a_password_and_the_socket_each_give_their_user() {
    let rules = "DEF QL(Q)\nDEF CHL(C) CHLTYPE(SVRCONN)\nSET CHLAUTH(C) TYPE(SSLPEERMAP) SSLPEER('CN=billing') MCAUSER('billing')
        DEF CHL(SHUT) CHLTYPE(SVRCONN)\nSET CHLAUTH(SHUT) TYPE(ADDRESSMAP) ADDRESS('*') USERSRC(NOACCESS)";
    let broker = broker(rules).await;
    add_user(&broker, "ann", "shop");
    let authority = Authority::generate();
    authority.equip(&broker.data(), "QM1", "127.0.0.1");
    broker.mqsc("REFRESH SECURITY").await.unwrap();
    let identity = authority.issue("billing", "billing");
    let tls = Tls::from_files(Some(&authority.file()), Some((&identity, &identity))).unwrap();
    let tcp = async || TcpStream::connect(broker.address()).await.unwrap();
    let secured = keelmq_tls::connect(&tls, "127.0.0.1", tcp().await)
        .await
        .unwrap();
    // The client wants a stream that it can print.
    let (near, mut far) = tokio::io::duplex(4096);
    tokio::spawn(
        async move { tokio::io::copy_bidirectional(&mut far, &mut Box::pin(secured)).await },
    );
    let socket = UnixStream::connect(broker.data().join("keelmq.sock"))
        .await
        .unwrap();
    for amqp in [
        Amqp::over(near, SaslProfile::Anonymous, "channel:C").await,
        Amqp::connect(&broker, ("ann", PASSWORD).into()).await,
        Amqp::over(socket, SaslProfile::Anonymous, "localhost").await,
    ] {
        amqp.unwrap().attempt("send Q").await.unwrap();
    }
    let stored = browse_all(&open(&broker, "Q").await).await;
    assert_eq!(
        [stored[0].user(), stored[1].user()],
        [Some("billing"), Some("ann")]
    );
    assert!(stored[2].user().is_some());

    assert!(
        Amqp::connect(&broker, ("ann", "wrong").into())
            .await
            .err()
            .unwrap()
            .contains("Auth")
    );
    let refusal = Amqp::over(tcp().await, SaslProfile::Anonymous, "channel:SHUT")
        .await
        .err()
        .unwrap();
    assert!(
        audit_line(&broker, &refusal).await.contains("SHUT"),
        "{refusal}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_sees_a_connection_and_a_stop_tells_it_why_it_ends() {
    let mut broker = broker("DEF QL(Q)").await;
    let mut amqp = Amqp::anonymous(&broker).await;
    let _links = (
        amqp.receiver("Q").await.unwrap(),
        amqp.sender("Q".into()).await.unwrap(),
    );
    assert_eq!(
        [
            figure(&broker, "Q", "ipprocs").await,
            figure(&broker, "Q", "opprocs").await
        ],
        [1, 1]
    );
    assert!(
        broker
            .mqsc("DISPLAY CONN(*) ALL")
            .await
            .unwrap()
            .contains("APPLTAG(AMQP tests)")
    );
    broker.terminate().unwrap();
    let ending = text_of(amqp.connection.on_close().await);
    assert!(
        ending.contains("ConnectionForced") && ending.contains("Q_MGR_STOPPING"),
        "{ending}"
    );
}

fn frame(body: &[u8]) -> Vec<u8> {
    [
        &(body.len() as u32 + 8).to_be_bytes()[..],
        &[2, 0, 0, 0],
        body,
    ]
    .concat()
}

#[tokio::test]
async fn bad_input_closes_its_connection_with_the_cause_and_harms_no_other() {
    const HEADER: &[u8] = b"AMQP\0\x01\0\0";
    let broker = broker("DEF QL(Q)").await;
    let bystander = Amqp::anonymous(&broker).await;
    let opened = [HEADER, &frame(b"\0\x53\x10\xc0\x04\x01\xa1\x01c")].concat();
    let mut nested = vec![0x40];
    for _ in 0..700 {
        nested = [
            &[0xd0][..],
            &(nested.len() as u32 + 4).to_be_bytes(),
            &[0, 0, 0, 1],
            &nested,
        ]
        .concat();
    }
    let nested = frame(&[b"\0\x53\x10", &nested[..]].concat());
    let cases: [(&[u8], &[u8], &str); 8] = [
        (b"AMQP\0\0\x09\x01", b"", "AMQP\x03\x01"),
        (HEADER, &nested, "nested more than 32"),
        (
            HEADER,
            b"\x7f\xff\xff\xff\x02\0\0\0",
            "the limit here is 8192",
        ),
        (&opened, &nested, "nested more than 32"),
        (
            &opened,
            b"\x7f\xff\xff\xff\x02\0\0\0",
            "the limit here is 131072",
        ),
        (&opened, b"\0\0\0\x08\x09\0\0\0", "header is not valid"),
        (
            &opened,
            &frame(b"\0\x53\x11\xf0\0\0\0\x05\x0f\xff\xff\xff\x50"),
            "more than 16384 values",
        ),
        (&opened, &frame(b"\0\x53\x17\x45"), "outside any session"),
    ];
    for (start, bad, says) in cases {
        let mut socket = TcpStream::connect(broker.address()).await.unwrap();
        socket.write_all(&[start, bad].concat()).await.unwrap();
        let mut answer = Vec::new();
        socket.read_to_end(&mut answer).await.unwrap();
        let answer = String::from_utf8_lossy(&answer);
        assert!(answer.contains(says), "{says}: {answer:?}");
    }
    until_logged(&broker, "0-9-1").await;
    bystander.attempt("send Q").await.unwrap();
}
