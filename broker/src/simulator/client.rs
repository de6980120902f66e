//! A simulated client. It puts near and far, gets from its own broker, and tells the model what it hears.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};
use keelmq_protocol::{Decoder, Piece, PutTarget, Reason, Request, Response, Selector, SessionId};
use keelmq_storage::SegmentSize;
use tokio_util::codec::Decoder as _;

use super::Reached;
use super::model::{Model, Number};
use crate::engine::{ConnectionId, Engine, Peer};

const MAX_HELD: usize = 4;
const MAX_UNANSWERED: usize = 8;

/// What one request, or one unit of work, puts and removes.
#[derive(Debug, Default)]
struct Work {
    puts: Vec<Number>,
    gets: Vec<Number>,
}

pub struct Client {
    side: usize,
    pub connection: ConnectionId,
    last_number: u64,
    unanswered: BTreeMap<u64, Work>,
    /// One get at a time, so that deliveries show the queue's order.
    getting: Option<u64>,
    held: Vec<(u64, Number)>,
    unit: Option<(u64, Work)>,
}

impl Client {
    pub fn connect(side: usize, engine: &mut Engine, random: &mut fastrand::Rng) -> Self {
        let connection = engine
            .connect(
                Peer { user: "".into(), administers: false },
                SessionId(random.u128(..).to_le_bytes()),
                None,
            )
            .unwrap();
        Self {
            side,
            connection,
            last_number: 0,
            unanswered: BTreeMap::new(),
            getting: None,
            held: Vec::new(),
            unit: None,
        }
    }

    pub fn has_work(&self) -> bool {
        !self.unanswered.is_empty()
    }

    pub fn lose_connection(&mut self, model: &mut Model) {
        std::mem::take(&mut self.unanswered)
            .into_values()
            .for_each(|work| model.got_no_answer(work.puts, &work.gets));
    }

    pub fn next_request(
        &mut self,
        random: &mut fastrand::Rng,
        model: &mut Model,
        is_stormy: bool,
    ) -> Vec<Piece<Request>> {
        self.last_number += 1;
        let number = self.last_number;
        let whole = |frame| vec![Piece::Whole { number, frame, body: Bytes::new() }];
        match random.u8(..20) {
            _ if number == 1 => {
                whole(Request::Open { handle: 1, address: "Q".into(), dynamic_name: None, producer: false })
            }
            _ if self.unanswered.len() >= MAX_UNANSWERED => Vec::new(),
            0..6 if is_stormy && (self.side == 0 || random.u8(..3) == 0) => self.put(random, model),
            6..12 if self.getting.is_none() && self.held.len() < MAX_HELD => {
                self.getting = Some(number);
                whole(Request::Get {
                    handle: 1,
                    selector: Selector::default(),
                    wait_ms: Some(random.u64(..300)),
                })
            }
            12..18 if !self.held.is_empty() => {
                // The oldest is kept for long, so that compaction meets it.
                let (delivery, message) =
                    self.held.remove(if is_stormy && random.u8(..8) > 0 { self.held.len() - 1 } else { 0 });
                match &mut self.unit {
                    _ if random.u8(..8) == 0 => whole(Request::Return { delivery, counted: random.bool() }),
                    Some((unit, work)) if random.bool() => {
                        work.gets.push(message);
                        whole(Request::Ack { delivery, unit: Some(*unit) })
                    }
                    _ => {
                        model.sent_commit(&[], &[message]);
                        self.unanswered.insert(number, Work { puts: Vec::new(), gets: vec![message] });
                        whole(Request::Ack { delivery, unit: None })
                    }
                }
            }
            18 => match self.unit.take() {
                Some((unit, _)) if random.u8(..4) == 0 => whole(Request::Rollback { unit }),
                Some((unit, work)) => {
                    let operations = (work.puts.len() + work.gets.len()) as u32;
                    model.sent_commit(&work.puts, &work.gets);
                    self.unanswered.insert(number, work);
                    whole(Request::Commit { unit, operations })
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
        let (message, body) = model.put(self.side, destination, length, in_unit);
        let unit = if in_unit {
            let (unit, work) = self.unit.get_or_insert_with(|| (number, Work::default()));
            work.puts.push(message);
            Some(*unit)
        } else {
            self.unanswered.insert(number, Work { puts: vec![message], gets: Vec::new() });
            None
        };
        let target = PutTarget::Address(["Q@A", "Q@B"][destination].into());
        let frame =
            Request::Put { target, unit, options: Default::default(), descriptor: Default::default() };
        let piece = SegmentSize::MIN.max_body() as usize;
        if body.len() <= piece {
            return vec![Piece::Whole { number, frame, body: body.into() }];
        }
        let parts = body.chunks(piece).map(|part| Piece::Part(Bytes::copy_from_slice(part)));
        [Piece::Start { number, frame, length: body.len() as u32 }].into_iter().chain(parts).collect()
    }

    pub fn hear(&mut self, bytes: Bytes, model: &mut Model, reached: &mut Reached) {
        let decoded = Decoder::<Response>::new(u32::MAX, usize::MAX).decode(&mut BytesMut::from(bytes));
        let Ok(Some(Piece::Whole { number, frame, body })) = decoded else {
            panic!("an answer is not one frame: {decoded:?}")
        };
        self.getting.take_if(|get| *get == number);
        match (frame, self.unanswered.remove(&number)) {
            (Response::Delivery { delivery, .. }, _) => {
                let message = model.delivered(self.side, &body);
                let in_unit = self.unit.iter().flat_map(|(_, work)| &work.gets);
                assert!(
                    self.held.iter().map(|(_, held)| held).chain(in_unit).all(|other| *other != message),
                    "message {message} is doubled"
                );
                reached.crossed += u64::from(self.side == 1);
                self.held.push((delivery, message));
            }
            (Response::Done {}, Some(work)) => model.took_effect(&work.puts, &work.gets),
            (Response::Refused { refusal }, work) => {
                let expected = [
                    Reason::Q_FULL,
                    Reason::Q_SPACE_NOT_AVAILABLE,
                    Reason::BACKED_OUT,
                    Reason::NO_MSG_AVAILABLE,
                ];
                assert!(expected.contains(&refusal.reason), "{refusal}");
                reached.full_disk_refusals += u64::from(refusal.reason == Reason::Q_SPACE_NOT_AVAILABLE);
                work.into_iter().for_each(|work| model.was_refused(&work.puts, &work.gets));
            }
            _ => {}
        }
    }
}
