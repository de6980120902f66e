//! A simulated client. It puts near and far, gets from its own broker, and tells the model what it hears.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};
use keelmq_protocol::{
    Continuity, Decoder, Descriptor, Piece, PutOptions, PutTarget, Reason, Request, Response, Resumption,
    Selector, SessionId, Ticket,
};
use keelmq_storage::SegmentSize;
use tokio_util::codec::Decoder as _;

use super::Reached;
use super::model::{Model, Number};
use crate::engine::{Call, ConnectionId, Engine, Peer};

const MAX_HELD: usize = 4;
const MAX_UNANSWERED: usize = 8;

/// What one request, or one unit of work, puts and removes.
#[derive(Debug, Default)]
struct Work {
    puts: Vec<Number>,
    gets: Vec<Number>,
    operations: u32,
    phase: Option<Phase>,
}

/// A request's part in a two-phase commit, with the XA id.
#[derive(Debug)]
enum Phase {
    Prepare(String, Box<Work>),
    Commit(String),
    /// Of a unit that a dead client may have left.
    Sweep(String),
}

/// By handle.
const QUEUES: [&str; 6] = ["Q", "W", "BO", "FIRST", "SECOND", "I"];
const SECOND_COPIES: u32 = 4;
const INITQ: u32 = 5;
const TOPIC: u32 = 6;
const WORK_QUEUE: u32 = 1;

pub struct Client {
    side: usize,
    pub connection: ConnectionId,
    ticket: Ticket,
    last_number: u64,
    last_delivery: u64,
    pub is_open: bool,
    /// With the pieces to send again.
    unanswered: BTreeMap<u64, (Work, Vec<Piece<Request>>)>,
    /// One get at a time, so that deliveries show the queue's order.
    getting: Option<(u64, u32)>,
    /// The delivery, its message and its handle.
    held: Vec<(u64, Number, u32)>,
    /// These two are a coordinator's log, and outlive the client.
    prepared: Vec<(String, Work)>,
    orphans: Vec<String>,
    triggers: Vec<u64>,
    unit: Option<(u64, Work)>,
}

fn connect(
    engine: &mut Engine,
    random: &mut fastrand::Rng,
    continuity: Continuity,
) -> (ConnectionId, Ticket) {
    let ticket = Ticket { session: SessionId(random.u128(..).to_le_bytes()), secret: [1; 16] };
    let (connection, ticket) = engine.connect(Peer::default(), ticket, None, &continuity).unwrap();
    engine.welcome(Call { connection, number: 0 }, Response::Heartbeat {});
    (connection, ticket)
}

impl Client {
    pub fn connect(side: usize, engine: &mut Engine, random: &mut fastrand::Rng) -> Self {
        let (connection, ticket) = connect(engine, random, Continuity::Begin);
        Self {
            side,
            connection,
            ticket,
            last_number: 0,
            last_delivery: 0,
            is_open: false,
            unanswered: BTreeMap::new(),
            getting: None,
            held: Vec::new(),
            prepared: Vec::new(),
            orphans: Vec::new(),
            triggers: Vec::new(),
            unit: None,
        }
    }

    /// Takes its session to a new connection. What it held is lost, and it finds out the rest by asking again.
    pub fn resume(&mut self, engine: &mut Engine, random: &mut fastrand::Rng) {
        let Self { ticket, last_number: sent_through, last_delivery, .. } = *self;
        let resumption = Resumption { qmgr: engine.qmgr().name.clone(), ticket, sent_through, last_delivery };
        (self.connection, self.ticket) = connect(engine, random, Continuity::Resume(resumption));
        assert!(self.ticket == ticket || sent_through == 0, "a session is lost");
        self.triggers.clear();
        (self.is_open, self.getting, self.held, self.unit) = (false, None, Vec::new(), None);
    }

    /// The first requests on a connection, once it is welcomed.
    pub fn open(&mut self) -> Vec<Piece<Request>> {
        self.is_open = true;
        let opens = (0..).zip(QUEUES).map(|(handle, name)| Request::Open {
            handle,
            address: name.into(),
            dynamic_name: None,
            producer: false,
            last_stored: 0,
        });
        let again = self.unanswered.values().flat_map(|(_, pieces)| pieces.clone());
        let topic = Request::OpenTopic { handle: TOPIC, topic: "t/x".into(), last_stored: 0 };
        opens
            .chain([topic])
            .map(|frame| Piece::Whole { number: 0, frame, body: Bytes::new() })
            .chain(again)
            .collect()
    }

    fn await_answer(&mut self, work: Work, pieces: Vec<Piece<Request>>) -> Vec<Piece<Request>> {
        self.unanswered.insert(self.last_number, (work, pieces.clone()));
        pieces
    }

    pub fn has_work(&self) -> bool {
        !self.unanswered.is_empty() || !self.prepared.is_empty() || !self.orphans.is_empty()
    }

    pub fn die(&mut self, successor: Self, model: &mut Model) {
        let dead = std::mem::replace(self, successor);
        (self.prepared, self.orphans) = (dead.prepared, dead.orphans);
        for (work, _) in dead.unanswered.into_values() {
            model.got_no_answer(work.puts, &work.gets);
            self.orphans.extend(
                work.phase.map(|(Phase::Prepare(xid, _) | Phase::Commit(xid) | Phase::Sweep(xid))| xid),
            );
        }
    }

    pub fn next_request(
        &mut self,
        random: &mut fastrand::Rng,
        model: &mut Model,
        is_stormy: bool,
    ) -> Vec<Piece<Request>> {
        if !self.is_open {
            return Vec::new();
        }
        self.last_number += 1;
        let number = self.last_number;
        let whole = |frame| vec![Piece::Whole { number, frame, body: Bytes::new() }];
        match random.u8(..21) {
            19 => whole(Request::Settled { below: self.unanswered.keys().next().copied().unwrap_or(number) }),
            _ if self.unanswered.len() >= MAX_UNANSWERED => Vec::new(),
            0..6 if is_stormy && (self.side == 0 || random.u8(..3) == 0) => self.put(random, model),
            6..12 if self.getting.is_none() && self.held.len() < MAX_HELD => {
                let handle = [0, 0, 0, 1, 1, 1, 2, 3, SECOND_COPIES, INITQ][random.usize(..10)];
                self.getting = Some((number, handle));
                whole(Request::Get {
                    handle,
                    selector: Selector::default(),
                    wait_ms: Some(random.u64(..300).saturating_sub(200)),
                })
            }
            12..18 if !self.held.is_empty() => {
                // The oldest is kept for long, so that compaction meets it.
                let (delivery, message, handle) =
                    self.held.remove(if is_stormy && random.u8(..8) > 0 { self.held.len() - 1 } else { 0 });
                match &mut self.unit {
                    _ if random.u8(..8) == 0 => {
                        whole(Request::Return { delivery, counted: random.bool(), error: None })
                    }
                    _ if handle == WORK_QUEUE && random.u8(..4) == 0 => {
                        whole(Request::Retry { delivery, delay_ms: None, error: None })
                    }
                    _ if handle == WORK_QUEUE && random.u8(..8) == 0 => {
                        whole(Request::Reject { delivery, error: "bad".into() })
                    }
                    Some((unit, work)) if random.bool() => {
                        work.gets.push(message);
                        work.operations += 1;
                        whole(Request::Ack { delivery, unit: Some(*unit) })
                    }
                    _ => {
                        model.sent_commit(&[], &[message]);
                        self.await_answer(
                            Work { gets: vec![message], ..Work::default() },
                            whole(Request::Ack { delivery, unit: None }),
                        )
                    }
                }
            }
            20 if !self.triggers.is_empty() && random.bool() => {
                whole(Request::Ack { delivery: self.triggers.remove(0), unit: None })
            }
            20 if !self.orphans.is_empty() => {
                let xid = self.orphans.remove(0);
                self.await_answer(
                    Work { phase: Some(Phase::Sweep(xid.clone())), ..Work::default() },
                    whole(Request::Resolve { xid, commit: false }),
                )
            }
            20 if !self.prepared.is_empty() && random.u8(..4) == 0 => {
                let (xid, work) = self.prepared.remove(0);
                model.sent_commit(&work.puts, &work.gets);
                self.await_answer(
                    Work { phase: Some(Phase::Commit(xid.clone())), ..work },
                    whole(Request::Resolve { xid, commit: true }),
                )
            }
            18 => match self.unit.take() {
                Some((unit, _)) if random.u8(..4) == 0 => whole(Request::Rollback { unit }),
                Some((unit, work)) => {
                    let operations = work.operations;
                    if random.bool() {
                        let xid = format!("{:x}", random.u64(..));
                        let phase = Some(Phase::Prepare(xid.clone(), work.into()));
                        return self.await_answer(
                            Work { phase, ..Work::default() },
                            whole(Request::Prepare { unit, operations, xid }),
                        );
                    }
                    model.sent_commit(&work.puts, &work.gets);
                    self.await_answer(work, whole(Request::Commit { unit, operations }))
                }
                None => Vec::new(),
            },
            _ => Vec::new(),
        }
    }

    fn put(&mut self, random: &mut fastrand::Rng, model: &mut Model) -> Vec<Piece<Request>> {
        let (number, destination, in_unit) =
            (self.last_number, random.usize(self.side..2), random.u8(..3) == 0);
        let length = [100, 100, 3000, 30_000, 60_000, 150_000][random.usize(..6)];
        let key = (random.u8(..3) == 0).then(|| random.u8(..3));
        let (puts, body, target) = if key.is_none() && random.u8(..5) == 0 {
            let (copies, body) = model.publish(self.side, length, in_unit);
            (copies.to_vec(), body, PutTarget::Handle { handle: TOPIC, after: None })
        } else {
            let (message, body) = model.put(self.side, destination, length, in_unit, key);
            (
                vec![message],
                body,
                PutTarget::Address(
                    format!("{}@{}", QUEUES[usize::from(key.is_some())], ["A", "B"][destination]).into(),
                ),
            )
        };
        let unit = if in_unit {
            let (unit, work) = self.unit.get_or_insert_with(|| (number, Work::default()));
            work.puts.extend(&puts);
            work.operations += 1;
            Some(*unit)
        } else {
            None
        };
        let descriptor = Descriptor { key: key.map(|key| key.to_string()), ..Default::default() };
        // The id never repeats. It makes the put a step of two records.
        let options = PutOptions {
            dedup_id: random.bool().then(|| puts[0].to_string()),
            delay_ms: key.map(|_| random.u64(..200)),
            ..Default::default()
        };
        let frame = Request::Put { target, unit, options, descriptor: descriptor.into() };
        let piece = SegmentSize::MIN.max_body() as usize;
        let pieces = if body.len() <= piece {
            vec![Piece::Whole { number, frame, body: body.into() }]
        } else {
            let parts = body.chunks(piece).map(|part| Piece::Part(Bytes::copy_from_slice(part)));
            [Piece::Start { number, frame, length: body.len() as u32 }].into_iter().chain(parts).collect()
        };
        if in_unit { pieces } else { self.await_answer(Work { puts, ..Work::default() }, pieces) }
    }

    pub fn hear(&mut self, bytes: Bytes, model: &mut Model, reached: &mut Reached) {
        let decoded = Decoder::<Response>::new(u32::MAX, usize::MAX).decode(&mut BytesMut::from(bytes));
        let Ok(Some(Piece::Whole { number, frame, body })) = decoded else {
            panic!("an answer is not one frame: {decoded:?}")
        };
        let got = self.getting.take_if(|(get, _)| *get == number);
        match (frame, self.unanswered.remove(&number).map(|(work, _)| work)) {
            (Response::Delivery { delivery, .. }, _) if got.is_some_and(|(_, handle)| handle == INITQ) => {
                (self.last_delivery, reached.triggers) = (delivery, reached.triggers + 1);
                self.triggers.push(delivery);
            }
            (Response::Delivery { delivery, .. }, _) => {
                let (_, handle) = got.expect("only a get has deliveries");
                reached.copies += u64::from(handle == SECOND_COPIES);
                let message = model.delivered(self.side, &body, handle == SECOND_COPIES);
                let in_unit = self.unit.iter().flat_map(|(_, work)| &work.gets);
                assert!(
                    model.is_keyed(message)
                        || self
                            .held
                            .iter()
                            .map(|(_, held, _)| held)
                            .chain(in_unit)
                            .all(|other| *other != message),
                    "message {message} is doubled"
                );
                reached.crossed += u64::from(self.side == 1);
                self.last_delivery = delivery;
                reached.backed_out += u64::from(handle == 2);
                self.held.push((delivery, message, handle));
            }
            (Response::Done {}, Some(Work { phase: Some(Phase::Prepare(xid, work)), .. })) => {
                reached.prepared += 1;
                self.prepared.push((xid, *work));
            }
            (Response::Refused { refusal }, Some(Work { phase: Some(Phase::Sweep(_)), .. })) => {
                assert_eq!(refusal.reason, Reason::UNKNOWN_XID)
            }
            (Response::Done {}, Some(work)) => model.took_effect(&work.puts, &work.gets),
            (Response::Refused { refusal }, work) => {
                let expected = [
                    Reason::Q_FULL,
                    Reason::Q_SPACE_NOT_AVAILABLE,
                    Reason::BACKED_OUT,
                    Reason::LEASE_LOST,
                    Reason::PUBLICATION_FAILURE,
                    Reason::NO_MSG_AVAILABLE,
                ];
                assert!(expected.contains(&refusal.reason), "{refusal}");
                reached.lapsed += u64::from(refusal.text.contains("lease"));
                reached.full_disk_refusals += u64::from(refusal.reason == Reason::Q_SPACE_NOT_AVAILABLE);
                work.into_iter().for_each(|work| model.was_refused(&work.puts, &work.gets));
            }
            (Response::Duplicate { .. }, _) => panic!("an id was used up by a put that did not take effect"),
            _ => {}
        }
    }
}
