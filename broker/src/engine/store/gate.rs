//! The gate, which holds each event until the records that it rests on are synced.
//!
//! Invariant: of two events, the earlier leaves first unless it waits for a later position.

use keelmq_protocol::Refusal;
use keelmq_storage::Position;

use super::Store;
use crate::engine::api::{Call, ConnectionId, Event, Reply};

/// While this much waits at the gate, as it may when the disk stalls, connections are paused.
const MAX_WAITING_WEIGHT: usize = 16 << 20;

/// A value that nobody may see before the log is synced to a position.
///
/// The gate takes nothing else, so no reply can be sent without naming what it waits for.
#[derive(Debug)]
#[must_use]
pub struct Durable<T> {
    after: Position,
    value: T,
}

impl<T> Durable<T> {
    pub fn after(position: Position, value: T) -> Self {
        Self {
            after: position,
            value,
        }
    }

    /// For a value that rests on no record.
    pub fn at_once(value: T) -> Self {
        Self::after(Position::default(), value)
    }

    pub fn and_after(self, position: Position) -> Self {
        Self::after(self.after.max(position), self.value)
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Durable<U> {
        Durable::after(self.after, change(self.value))
    }

    pub fn position(&self) -> Position {
        self.after
    }
}

impl Durable<()> {
    pub fn done(self) -> Durable<Reply> {
        self.map(|()| Reply::Done)
    }
}

#[derive(Debug)]
struct Waiting {
    after: Position,
    connection: ConnectionId,
    event: Event,
    /// It is kept, so that the writer's thread need not read each message's memory from another core.
    weight: usize,
}

#[derive(Debug)]
pub(super) struct Gate {
    synced: Position,
    wanted: Position,
    waiting: Vec<Waiting>,
    waiting_weight: usize,
    released: Vec<(ConnectionId, Event)>,
}

impl Gate {
    pub fn new(synced: Position) -> Self {
        Self {
            synced,
            wanted: synced,
            waiting: Vec::new(),
            waiting_weight: 0,
            released: Vec::new(),
        }
    }

    /// Asks for the log to be written up to `position`.
    pub fn want(&mut self, position: Position) {
        self.wanted = self.wanted.max(position);
    }

    pub fn is_waiting(&self) -> bool {
        self.wanted > self.synced
    }

    pub fn synced(&self) -> Position {
        self.synced
    }

    pub fn open_to(&mut self, synced: Position) {
        assert!(synced >= self.synced, "syncs are reported in order");
        self.synced = synced;
        for due in self.waiting.extract_if(.., |it| it.after <= synced) {
            self.waiting_weight -= due.weight;
            self.released.push((due.connection, due.event));
        }
    }
}

impl Store {
    /// For a value that may rest on anything that has been logged so far.
    pub fn when_synced<T>(&self, value: T) -> Durable<T> {
        Durable::after(self.tail.end(), value)
    }

    /// For a value that rests only on what was logged after `before`, if anything was.
    pub fn if_logged_since<T>(&self, before: Position, value: T) -> Durable<T> {
        if self.tail.end() > before {
            self.when_synced(value)
        } else {
            Durable::at_once(value)
        }
    }

    pub fn send(&mut self, connection: ConnectionId, event: Durable<Event>) {
        let Durable {
            after,
            value: event,
        } = event;
        let gate = &mut self.gate;
        if after <= gate.synced {
            gate.released.push((connection, event));
        } else {
            gate.want(after);
            let weight = event.weight();
            gate.waiting_weight += weight;
            gate.waiting.push(Waiting {
                after,
                connection,
                event,
                weight,
            });
        }
    }

    pub fn reply(&mut self, call: Call, reply: Durable<Reply>) {
        self.gate.want(reply.after);
        if call.number != 0 {
            self.send(
                call.connection,
                reply.map(|reply| Event::Reply {
                    number: call.number,
                    reply,
                }),
            );
        }
    }

    /// A refusal can reveal a definition, so it also waits until the catalog is synced.
    pub fn refuse(&mut self, call: Call, refusal: Durable<Refusal>) {
        self.reply(
            call,
            refusal
                .and_after(self.catalog().changed_at())
                .map(Reply::Refused),
        );
    }

    /// Sends an event behind all others. It asks for no write, so it needs no room in the log.
    pub fn send_last(&mut self, connection: ConnectionId, event: Event) {
        self.send(connection, Durable::after(self.gate.wanted, event));
    }

    pub fn is_gate_crowded(&self) -> bool {
        self.gate.waiting_weight > MAX_WAITING_WEIGHT
    }

    pub fn released_events(&mut self) -> impl Iterator<Item = (ConnectionId, Event)> {
        self.gate.released.drain(..)
    }
}
