//! A simulated client. It puts near and far, gets from its own broker, and tells the model what it hears.

mod answers;
mod puts;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use keelmq_protocol::{
    Continuity, CorrelId, Decoder, Descriptor, Import, MessageId, Persistence, Piece, Progress,
    PutOptions, PutTarget, Reason, Reports, Request, Response, Resumption, Selector, SessionId,
    Ticket,
};
use keelmq_storage::SegmentSize;
use tokio_util::codec::Decoder as _;

use super::model::{Model, Number, Promise};
use super::{Profile, Reached};
use crate::engine::{ConnectionId, Engine, Peer};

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
const QUEUES: [&str; 11] = [
    "Q", "W", "BO", "FIRST", "SECOND", "I", "MIXED", "REPORTS", "DLQ", "OLD", "STREAMED",
];
const WORK_QUEUE: u32 = 1;
const SECOND_COPIES: u32 = 4;
const INITQ: u32 = 5;
const MIXED: u32 = 6;
const REPORTS: u32 = 7;
const DEAD_LETTERS: u32 = 8;
/// The standing backlog, which is read only once the faults have ended.
const OLD: u32 = 9;
const STREAMED: u32 = 10;
const TOPIC: u32 = 11;
const WIDE_TOPIC: u32 = 12;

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
    /// A consumer that stands in for a get, and the offer that it got, or 0.
    pulling: Option<(u64, u64)>,
    /// The delivery, its message and its handle.
    held: Vec<(u64, Number, u32)>,
    /// These two are a coordinator's log, and outlive the client.
    prepared: Vec<(String, Work)>,
    orphans: Vec<String>,
    /// Deliveries that the model does not follow to their end: triggers and reports.
    triggers: Vec<u64>,
    profile: Profile,
    /// The messages that may be put again under their deduplication ids.
    deduplicated: Vec<Number>,
    /// The number of a commit whose only put is a duplicate.
    commit_of_duplicate: Option<u64>,
    /// Set when that commit is confirmed, since a power cut just then would show a confirmation that came early.
    pub invites_power_cut: bool,
    unit: Option<(u64, Work)>,
}

fn connect(
    engine: &mut Engine,
    random: &mut fastrand::Rng,
    continuity: Continuity,
) -> (ConnectionId, Ticket) {
    let ticket = Ticket {
        session: SessionId(random.u128(..).to_le_bytes()),
        secret: [1; 16],
    };
    let (connection, connected) = engine
        .connect(Peer::default(), ticket, None, &continuity, 0)
        .unwrap();
    (connection, connected.ticket)
}

impl Client {
    pub fn connect(
        side: usize,
        profile: Profile,
        engine: &mut Engine,
        random: &mut fastrand::Rng,
    ) -> Self {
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
            pulling: None,
            held: Vec::new(),
            prepared: Vec::new(),
            orphans: Vec::new(),
            triggers: Vec::new(),
            profile,
            deduplicated: Vec::new(),
            commit_of_duplicate: None,
            invites_power_cut: false,
            unit: None,
        }
    }

    /// Takes its session to a new connection. What it held is lost, and it finds out the rest by asking again.
    pub fn resume(&mut self, engine: &mut Engine, random: &mut fastrand::Rng) {
        let Self {
            ticket,
            last_number: sent_through,
            last_delivery,
            ..
        } = *self;
        let resumption = Resumption {
            qmgr: engine.qmgr().name.to_owned(),
            ticket,
            sent_through,
            last_delivery,
        };
        (self.connection, self.ticket) = connect(engine, random, Continuity::Resume(resumption));
        assert!(
            self.ticket == ticket || sent_through == 0,
            "a session is lost"
        );
        self.triggers.clear();
        self.pulling = None;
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
        let again = self
            .unanswered
            .values()
            .flat_map(|(_, pieces)| pieces.clone());
        let topics =
            [(TOPIC, "t/x"), (WIDE_TOPIC, "wide")].map(|(handle, topic)| Request::OpenTopic {
                handle,
                topic: topic.into(),
                last_stored: 0,
            });
        opens
            .chain(topics)
            .map(|frame| Piece::Whole {
                number: 0,
                frame,
                body: Bytes::new(),
            })
            .chain(again)
            .collect()
    }

    fn await_answer(&mut self, work: Work, pieces: Vec<Piece<Request>>) -> Vec<Piece<Request>> {
        self.unanswered
            .insert(self.last_number, (work, pieces.clone()));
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
                work.phase
                    .map(|(Phase::Prepare(xid, _) | Phase::Commit(xid) | Phase::Sweep(xid))| xid),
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
        let whole = |frame| {
            vec![Piece::Whole {
                number,
                frame,
                body: Bytes::new(),
            }]
        };
        match random.u8(..21) {
            19 => whole(Request::Settled {
                below: self.unanswered.keys().next().copied().unwrap_or(number),
            }),
            _ if self.unanswered.len() >= MAX_UNANSWERED => Vec::new(),
            0..4 if is_stormy && (self.side == 0 || random.u8(..3) == 0) => self.put(random, model),
            4..6 if is_stormy => self.put_other(random, model),
            6..12 if self.pulling.is_some() => {
                let (request, seen_through) = self.pulling.take().expect("it is there");
                self.getting = None;
                let deliveries = vec![(seen_through, random.u32(..100_000))];
                let mut pieces = pieces_of(0, Request::Taken { deliveries }, Vec::new());
                pieces.extend(whole(Request::Cancel {
                    request,
                    seen_through,
                }));
                pieces
            }
            6..12 if self.getting.is_none() && self.held.len() < MAX_HELD => {
                let handles = [
                    0,
                    0,
                    0,
                    1,
                    1,
                    1,
                    2,
                    3,
                    SECOND_COPIES,
                    STREAMED,
                    INITQ,
                    MIXED,
                    MIXED,
                    REPORTS,
                    DEAD_LETTERS,
                ];
                let handle = if !is_stormy && random.bool() {
                    OLD
                } else {
                    handles[random.usize(..handles.len())]
                };
                self.getting = Some((number, handle));
                if is_stormy && random.u8(..3) == 0 {
                    self.pulling = Some((number, 0));
                    let waiting = u32::from(random.u8(..4) > 0);
                    let demand = Request::Demand {
                        consumer: number,
                        waiting,
                        ahead: 1 - waiting,
                    };
                    let mut pieces = whole(Request::Pull {
                        handle,
                        bytes: 1,
                        replaces: None,
                    });
                    pieces.extend(pieces_of(0, demand, Vec::new()));
                    return pieces;
                }
                whole(Request::Get {
                    handle,
                    selector: Selector::default(),
                    wait_ms: Some(random.u64(..300).saturating_sub(200)),
                })
            }
            12..18 if !self.held.is_empty() => {
                // The oldest is kept for long, so that compaction meets it.
                let (delivery, message, handle) =
                    self.held.remove(if is_stormy && random.u8(..8) > 0 {
                        self.held.len() - 1
                    } else {
                        0
                    });
                match &mut self.unit {
                    _ if random.u8(..8) == 0 => whole(Request::Return {
                        delivery,
                        counted: random.bool(),
                        error: None,
                    }),
                    _ if handle == WORK_QUEUE && random.u8(..4) == 0 => whole(Request::Retry {
                        delivery,
                        delay_ms: None,
                        error: None,
                    }),
                    _ if handle == WORK_QUEUE && random.u8(..8) == 0 => whole(Request::Reject {
                        delivery,
                        error: "bad".into(),
                    }),
                    Some((unit, work)) if random.bool() => {
                        work.gets.push(message);
                        work.operations += 1;
                        whole(Request::Ack {
                            delivery,
                            unit: Some(*unit),
                        })
                    }
                    _ => {
                        model.sent_commit(&[], &[message]);
                        self.await_answer(
                            Work {
                                gets: vec![message],
                                ..Work::default()
                            },
                            whole(Request::Ack {
                                delivery,
                                unit: None,
                            }),
                        )
                    }
                }
            }
            17 | 20 if !self.triggers.is_empty() && random.bool() => whole(Request::Ack {
                delivery: self.triggers.remove(0),
                unit: None,
            }),
            20 if !self.orphans.is_empty() => {
                let xid = self.orphans.remove(0);
                self.await_answer(
                    Work {
                        phase: Some(Phase::Sweep(xid.clone())),
                        ..Work::default()
                    },
                    whole(Request::Resolve { xid, commit: false }),
                )
            }
            20 if !self.prepared.is_empty() && random.u8(..4) == 0 => {
                let (xid, work) = self.prepared.remove(0);
                model.sent_commit(&work.puts, &work.gets);
                self.await_answer(
                    Work {
                        phase: Some(Phase::Commit(xid.clone())),
                        ..work
                    },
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
                            Work {
                                phase,
                                ..Work::default()
                            },
                            whole(Request::Prepare {
                                unit,
                                operations,
                                xid,
                            }),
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
}

pub fn pieces_of(number: u64, frame: Request, body: Vec<u8>) -> Vec<Piece<Request>> {
    let piece = SegmentSize::MIN.max_body() as usize;
    if body.len() <= piece {
        return vec![Piece::Whole {
            number,
            frame,
            body: body.into(),
        }];
    }
    let parts = body
        .chunks(piece)
        .map(|part| Piece::Part(Bytes::copy_from_slice(part)));
    [Piece::Start {
        number,
        frame,
        length: body.len() as u32,
    }]
    .into_iter()
    .chain(parts)
    .collect()
}
