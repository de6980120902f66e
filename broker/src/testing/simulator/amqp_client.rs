//! An AMQP application with a model of its own. It sends to one queue, and reads it through two selectors.

use std::collections::BTreeMap;

use bytes::BytesMut;
use keelmq_amqp::message::{Reader, write_data_prefix};
use keelmq_amqp::types::definitions::Role;
use keelmq_amqp::types::messaging::{
    Accepted, ApplicationProperties, DeliveryState, MessageId, Outcome, Properties, Released,
    Source, Target, TargetArchetype,
};
use keelmq_amqp::types::performatives::Performative;
use keelmq_amqp::types::primitives::{SimpleValue, Value};
use keelmq_amqp::types::transaction::{
    Coordinator, Declare, Discharge, TransactionId, TransactionalState,
};
use keelmq_amqp::{Described, Descriptor, encode};
use serde::Serialize;

use super::Reached;
use super::amqp_peer::AmqpPeer;
use crate::engine::Engine;

pub const DEFINITION: &str = "DEFINE QLOCAL(AMQP) MAXDEPTH(40) RETRYMAX(1s)";
/// By handle. Each takes the messages whose numbers leave its handle as the remainder.
const SELECTORS: [&str; 2] = ["half = 0", "half <> 0 AND JMSMessageID LIKE 'ID:%'"];
const SENDER: u32 = 2;
const COORDINATOR: u32 = 3;

/// What is known of a send, or of a removal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Known {
    No,
    Maybe,
    Yes,
}

#[derive(Debug)]
struct Message {
    length: u32,
    /// The messages of one group are sent outside transactions, so their numbers are their order.
    group: Option<usize>,
    is_stored: Known,
    is_removed: Known,
}

/// What one outcome from the broker confirms.
#[derive(Debug, Default)]
struct Work {
    sent: Vec<usize>,
    received: Vec<usize>,
    /// A message that came again, because the broker had refused its acknowledgement. The commit must then fail.
    returned: Option<usize>,
}

#[derive(Default)]
struct Receiver {
    delivery_count: u32,
    /// The id and the bytes of a delivery that has partly arrived.
    arriving: Option<(u32, BytesMut)>,
}

/// All that ends with a connection.
#[derive(Default)]
struct Session {
    /// The client's handles, by the broker's.
    handles: BTreeMap<u32, u32>,
    receivers: [Receiver; 2],
    held: Vec<(u32, usize)>,
    transaction: Option<(TransactionId, Work)>,
    is_declaring: bool,
    /// By the ids of the client's deliveries, and of the broker's.
    sending: BTreeMap<u32, Work>,
    accepting: BTreeMap<u32, Work>,
}

pub struct AmqpClient {
    pub peer: AmqpPeer,
    session: Session,
    messages: Vec<Message>,
}

fn value_section(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![0, 0x53, 0x77];
    encode(value, &mut bytes);
    bytes
}

fn in_transaction(id: &TransactionId, outcome: Option<Outcome>) -> DeliveryState {
    DeliveryState::TransactionalState(TransactionalState {
        txn_id: id.clone(),
        outcome,
    })
}

fn open(engine: &mut Engine, random: &mut fastrand::Rng) -> AmqpPeer {
    let mut peer = AmqpPeer::connect(engine, random);
    for (handle, selector) in (0..).zip(SELECTORS) {
        let filter = Described {
            descriptor: Descriptor::Code(0x468C_0000_0004),
            value: Value::from(selector),
        };
        let source = Source::builder()
            .address("AMQP")
            .add_to_filter("selector", Some(filter));
        peer.attach(handle, Some(source.build()), None);
    }
    peer.attach(
        SENDER,
        None,
        Some(TargetArchetype::Target(Target::from("AMQP"))),
    );
    peer.attach(
        COORDINATOR,
        None,
        Some(TargetArchetype::Coordinator(Coordinator {
            capabilities: None,
        })),
    );
    peer
}

impl AmqpClient {
    pub fn connect(engine: &mut Engine, random: &mut fastrand::Rng) -> Self {
        Self {
            peer: open(engine, random),
            session: Session::default(),
            messages: Vec::new(),
        }
    }

    pub fn reconnect(&mut self, engine: &mut Engine, random: &mut fastrand::Rng) {
        self.peer = open(engine, random);
        self.session = Session::default();
    }

    fn bare_message(&self, number: usize) -> Vec<u8> {
        let Message { length, group, .. } = self.messages[number];
        let properties = Properties {
            message_id: Some(MessageId::Ulong(number as u64)),
            group_id: group.map(|group| group.to_string()),
            ..Properties::default()
        };
        let mut bytes = Vec::new();
        encode(&properties, &mut bytes);
        let half = ("half".to_owned(), SimpleValue::Ubyte(number as u8 % 2));
        encode(
            &ApplicationProperties([half].into_iter().collect()),
            &mut bytes,
        );
        write_data_prefix(&mut bytes, length);
        bytes.extend((0..length).map(|index| (index % 251) as u8 ^ number as u8));
        bytes
    }

    pub fn act(&mut self, random: &mut fastrand::Rng, is_stormy: bool) {
        if self.session.handles.len() <= COORDINATOR as usize || self.session.sending.len() > 8 {
            return;
        }
        match random.u8(..12) {
            0..3 if is_stormy => self.send(random),
            3 | 4 => {
                let handle = random.usize(..2);
                let count = self.session.receivers[handle].delivery_count;
                self.peer
                    .flow(handle as u32, count, random.u32(..6), random.u8(..3) == 0);
            }
            5..10 if !self.session.held.is_empty() => self.settle(random),
            10 => self.declare_or_discharge(random),
            _ => {}
        }
    }

    fn send(&mut self, random: &mut fastrand::Rng) {
        let number = self.messages.len();
        let transaction = self.session.transaction.as_mut().filter(|_| random.bool());
        self.messages.push(Message {
            length: [0, 100, 100, 100, 3000, 70_000, 300_000][random.usize(..7)],
            group: (transaction.is_none() && random.bool()).then(|| random.usize(..2)),
            is_stored: if transaction.is_some() {
                Known::No
            } else {
                Known::Maybe
            },
            is_removed: Known::No,
        });
        let mut work = Work::default();
        let state = transaction.map(|(id, work)| {
            work.sent.push(number);
            in_transaction(id, None)
        });
        work.sent.extend(state.is_none().then_some(number));
        let delivery = self
            .peer
            .transfer(SENDER, &self.bare_message(number), state);
        self.session.sending.insert(delivery, work);
    }

    fn settle(&mut self, random: &mut fastrand::Rng) {
        let (delivery, number) = self
            .session
            .held
            .remove(random.usize(..self.session.held.len()));
        match &mut self.session.transaction {
            _ if random.u8(..6) == 0 => {
                self.peer
                    .decide(delivery, DeliveryState::Released(Released {}), true)
            }
            Some((id, work)) if random.u8(..4) > 0 => {
                work.received.push(number);
                self.peer.decide(
                    delivery,
                    in_transaction(id, Some(Outcome::Accepted(Accepted {}))),
                    true,
                );
            }
            _ => {
                self.messages[number].is_removed = Known::Maybe;
                self.session.accepting.insert(
                    delivery,
                    Work {
                        received: vec![number],
                        ..Work::default()
                    },
                );
                self.peer
                    .decide(delivery, DeliveryState::Accepted(Accepted {}), false);
            }
        }
    }

    fn declare_or_discharge(&mut self, random: &mut fastrand::Rng) {
        let Some((txn_id, mut work)) = self.session.transaction.take() else {
            if !std::mem::replace(&mut self.session.is_declaring, true) {
                self.peer.transfer(
                    COORDINATOR,
                    &value_section(&Declare { global_id: None }),
                    None,
                );
            }
            return;
        };
        let fail = random.u8(..4) == 0;
        if fail {
            work = Work::default();
        }
        self.note(&work, Known::Maybe);
        let delivery = self.peer.transfer(
            COORDINATOR,
            &value_section(&Discharge {
                txn_id,
                fail: Some(fail),
            }),
            None,
        );
        self.session.sending.insert(delivery, work);
    }

    fn note(&mut self, work: &Work, known: Known) {
        for &number in &work.sent {
            self.messages[number].is_stored = known;
        }
        for &number in &work.received {
            // A refusal can arrive after the message has come again, and has been accepted again.
            if known != Known::No {
                self.messages[number].is_removed = known;
            }
        }
    }

    /// Takes the frames that the bridge has written.
    pub fn listen(&mut self, reached: &mut Reached) {
        for (performative, payload) in self.peer.frames() {
            let session = &mut self.session;
            match performative {
                Performative::Attach(attach) => {
                    _ = session
                        .handles
                        .insert(attach.handle.0, attach.name.parse().unwrap())
                }
                Performative::Flow(flow) if flow.drain => {
                    let handle = session.handles[&flow.handle.unwrap().0];
                    session.receivers[handle as usize].delivery_count =
                        flow.delivery_count.unwrap();
                    reached.drains += 1;
                }
                Performative::Transfer(transfer) => {
                    let handle = session.handles[&transfer.handle.0] as usize;
                    let receiver = &mut session.receivers[handle];
                    receiver.delivery_count += u32::from(receiver.arriving.is_none());
                    let first = || (transfer.delivery_id.unwrap(), BytesMut::new());
                    receiver
                        .arriving
                        .get_or_insert_with(first)
                        .1
                        .extend_from_slice(&payload);
                    if let Some((delivery, bytes)) = receiver.arriving.take_if(|_| !transfer.more) {
                        self.check_delivery(handle, delivery, bytes, reached);
                    }
                }
                Performative::Disposition(disposition) => {
                    for delivery in
                        disposition.first..=disposition.last.unwrap_or(disposition.first)
                    {
                        let is_of_receiver = disposition.role == Role::Sender;
                        self.note_outcome(
                            delivery,
                            is_of_receiver,
                            disposition.state.clone().unwrap(),
                        );
                    }
                }
                Performative::Begin(_) | Performative::Flow(_) => {}
                other => panic!("the broker has sent {other:?}"),
            }
        }
    }

    fn note_outcome(&mut self, delivery: u32, is_of_receiver: bool, state: DeliveryState) {
        let session = &mut self.session;
        let awaited = if is_of_receiver {
            &mut session.accepting
        } else {
            &mut session.sending
        };
        let work = awaited.remove(&delivery).unwrap_or_default();
        match state {
            DeliveryState::Declared(declared) => {
                session.is_declaring = false;
                session.transaction = Some((declared.txn_id, Work::default()));
            }
            DeliveryState::Accepted(_) => {
                assert_eq!(work.returned, None, "a commit has doubled this message");
                self.note(&work, Known::Yes);
                for &number in &work.received {
                    let group = self.messages[number].group;
                    let is_left = |earlier: &Message| {
                        earlier.group == group
                            && earlier.is_stored == Known::Yes
                            && earlier.is_removed == Known::No
                    };
                    assert!(
                        group.is_none() || !self.messages[..number].iter().any(is_left),
                        "message {number} overtook its group"
                    );
                }
            }
            _ => self.note(&work, Known::No),
        }
    }

    fn check_delivery(
        &mut self,
        handle: usize,
        delivery: u32,
        bytes: BytesMut,
        reached: &mut Reached,
    ) {
        let (_, head) = Reader::begin(bytes.clone()).unwrap();
        let Some(MessageId::Ulong(number)) = head.properties.message_id else {
            panic!("a message has lost its id");
        };
        let number = number as usize;
        assert!(
            head.header.durable && bytes.ends_with(&self.bare_message(number)),
            "message {number} was changed"
        );
        assert_eq!(
            number % 2,
            handle,
            "message {number} does not match the selector"
        );
        let message = &mut self.messages[number];
        assert_ne!(
            message.is_stored,
            Known::No,
            "message {number} was refused or rolled back"
        );
        assert_ne!(message.is_removed, Known::Yes, "message {number} came back");
        if let Some((_, work)) = &mut self.session.transaction
            && work.received.contains(&number)
        {
            work.returned = Some(number);
        }
        assert!(
            self.session.held.iter().all(|(_, held)| *held != number),
            "message {number} is doubled"
        );
        message.is_stored = Known::Yes;
        reached.selected += 1;
        reached.streamed += u64::from(message.length > 200_000);
        self.session.held.push((delivery, number));
    }

    /// Once the queue is empty.
    pub fn check_at_end(&self) {
        for (number, message) in self.messages.iter().enumerate() {
            assert!(
                message.is_stored != Known::Yes || message.is_removed != Known::No,
                "message {number} is lost: {message:?}"
            );
        }
    }
}
