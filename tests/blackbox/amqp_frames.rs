//! AMQP frames in orders that a client library produces only in a race.

use bytes::{Buf, BytesMut};
use keelmq_amqp::frame::{self, Layer, MAX_FRAME};
use keelmq_amqp::types::performatives::Performative;
use keelmq_amqp::types::primitives::Value;
use keelmq_amqp::{Described, Descriptor, decode, encode};
use keelmq_harness::BrokerProcess;
use keelmq_protocol::Outbound;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

const OPEN_WINDOW: u32 = 1000;
/// A data section with two bytes.
const MESSAGE: &[u8] = b"\0\x53\x75\xa0\x02hi";
const RECEIVER: u32 = 0;
const SENDER: u32 = 1;
const COORDINATOR: u32 = 2;

/// A described list: its descriptor's code, and then its fields.
macro_rules! list {
    ($code:literal $(, $field:expr)*) => {
        described($code, Value::List(vec![$(Value::from($field)),*]))
    };
}

fn described(code: u64, value: Value) -> Value {
    let descriptor = Descriptor::Code(code);
    Value::Described(Box::new(Described { descriptor, value }))
}

fn first_transaction() -> Value {
    Value::Binary(1u64.to_be_bytes().to_vec().into())
}

struct Peer {
    socket: TcpStream,
    input: BytesMut,
    next_delivery: u32,
}

impl Peer {
    /// It receives from A, sends to OUT, and has a coordinator.
    async fn connect(broker: &BrokerProcess, window: u32, is_presettled: bool) -> Self {
        let mut socket = TcpStream::connect(broker.address()).await.unwrap();
        socket.write_all(b"AMQP\0\x01\0\0").await.unwrap();
        socket.read_exact(&mut [0; 8]).await.unwrap();
        let mut peer = Self {
            socket,
            input: BytesMut::new(),
            next_delivery: 0,
        };
        let null = || Value::Null;
        let mode = u8::from(is_presettled);
        for performative in [
            list!(0x10, "client"),
            list!(0x11, null(), 0u32, window, OPEN_WINDOW),
            list!(0x12, "in", RECEIVER, true, mode, null(), list!(0x28, "A")),
            list!(
                0x12,
                "out",
                SENDER,
                false,
                null(),
                null(),
                null(),
                list!(0x29, "OUT")
            ),
            list!(
                0x12,
                "coordinator",
                COORDINATOR,
                false,
                null(),
                null(),
                null(),
                list!(0x30)
            ),
        ] {
            peer.send(performative, b"").await;
        }
        peer.until("Flow").await;
        peer.until("Flow").await;
        peer.send(
            list!(0x13, 0u32, window, 0u32, OPEN_WINDOW, RECEIVER, 0u32, 1u32),
            b"",
        )
        .await;
        peer
    }

    async fn send(&mut self, performative: Value, payload: &[u8]) {
        let mut out = Outbound::default();
        frame::write(&mut out, Layer::Amqp, 0, &performative, payload.len());
        out.push_bytes(payload);
        self.socket.write_all_buf(&mut out).await.unwrap();
    }

    async fn transfer(&mut self, handle: u32, payload: &[u8], state: Value, more: bool) {
        let tag = Value::Binary(Default::default());
        let transfer = list!(
            0x14,
            handle,
            self.next_delivery,
            tag,
            0u32,
            false,
            more,
            Value::Null,
            state
        );
        self.next_delivery += 1;
        self.send(transfer, payload).await;
    }

    /// Returns the outcome.
    async fn coordinate(&mut self, request: Value) -> String {
        let mut message = Vec::new();
        encode(&described(0x77, request), &mut message);
        self.transfer(COORDINATOR, &message, Value::Null, false)
            .await;
        self.until(&format!("first: {}", self.next_delivery - 1))
            .await
    }

    async fn commit(&mut self) -> String {
        self.coordinate(list!(0x32, first_transaction())).await
    }

    /// Reads up to the frame whose description has this text, and returns that description.
    async fn until(&mut self, text: &str) -> String {
        loop {
            while let Some(frame) = frame::read(&mut self.input, Layer::Amqp, MAX_FRAME).unwrap() {
                let (performative, _) = decode::<Performative>(frame.body.chunk()).unwrap();
                let description = format!("{performative:?}");
                if description.contains(text) {
                    return description;
                }
                assert!(!description.starts_with("Close"), "{description}");
            }
            assert!(self.socket.read_buf(&mut self.input).await.unwrap() > 0);
        }
    }
}

async fn broker_with_orders() -> BrokerProcess {
    let broker = broker("DEF QL(IN)\nDEF QL(OUT)\nDEF QA(A) TARGET(IN)").await;
    put_all(&open(&broker, "IN").await, ["first", "second"]).await;
    broker
}

#[tokio::test]
async fn a_transaction_that_accepts_after_the_broker_ended_the_link_does_not_commit() {
    let broker = broker_with_orders().await;
    let mut peer = Peer::connect(&broker, OPEN_WINDOW, false).await;
    peer.until("Transfer").await;
    peer.coordinate(list!(0x31)).await;
    broker.mqsc("ALTER QA(A) TARGET(OUT) FORCE").await.unwrap();
    peer.until("Detach").await;

    let accepted = list!(0x34, first_transaction(), list!(0x24));
    peer.send(list!(0x15, true, 0u32, 0u32, true, accepted), b"")
        .await;
    peer.transfer(SENDER, MESSAGE, list!(0x34, first_transaction()), false)
        .await;
    let outcome = peer.commit().await;
    assert!(outcome.contains("after its link had ended"), "{outcome}");
    until_figure(&broker, "OUT", "curdepth", 0).await;
    assert_eq!(
        bodies(&open(&broker, "IN").await).await,
        ["first", "second"]
    );
}

#[tokio::test]
async fn a_transaction_with_half_a_message_does_not_commit() {
    let broker = broker_with_orders().await;
    let mut peer = Peer::connect(&broker, OPEN_WINDOW, false).await;
    peer.coordinate(list!(0x31)).await;
    peer.transfer(SENDER, MESSAGE, list!(0x34, first_transaction()), false)
        .await;
    peer.transfer(
        SENDER,
        &MESSAGE[..5],
        list!(0x34, first_transaction()),
        true,
    )
    .await;
    let outcome = peer.commit().await;
    assert!(outcome.contains("only partly arrived"), "{outcome}");
    until_figure(&broker, "OUT", "curdepth", 0).await;
}

#[tokio::test]
async fn a_closed_window_holds_back_no_outcome_and_lets_no_link_exceed_its_credit() {
    let broker = broker_with_orders().await;
    let mut peer = Peer::connect(&broker, 0, true).await;
    until_figure(&broker, "IN", "curdepth", 1).await;
    peer.transfer(SENDER, MESSAGE, Value::Null, false).await;
    peer.until("Accepted").await;

    peer.send(list!(0x13, 0u32, OPEN_WINDOW, 1u32, OPEN_WINDOW), b"")
        .await;
    peer.until("Transfer").await;
    assert_eq!(
        text(take(&open(&broker, "IN").await).await.body()),
        "second"
    );
}

#[tokio::test]
async fn deduplication_ids_that_differ_only_in_the_last_bit_of_a_large_number_are_two_ids() {
    let broker = broker_with_orders().await;
    let mut peer = Peer::connect(&broker, OPEN_WINDOW, false).await;
    for id in [u64::MAX, u64::MAX - 1, u64::MAX] {
        let properties = [(Value::from("keelmq_dedup_id"), Value::from(id))];
        let mut message = Vec::new();
        encode(
            &described(0x74, Value::Map(properties.into_iter().collect())),
            &mut message,
        );
        peer.transfer(SENDER, &message, Value::Null, false).await;
        peer.until("Accepted").await;
    }
    assert_eq!(figure(&broker, "OUT", "curdepth").await, 2);
}
