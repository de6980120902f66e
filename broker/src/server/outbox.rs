//! The events of one connection that wait to be sent. It fetches the bodies that they name.
//!
//! Invariant: events leave in order, and bodies are read only just ahead of the socket. So they take
//! little memory, however much credit the connection gave and however slowly it reads.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use keelmq_protocol::{Reason, Refusal};
use tokio::task::JoinHandle;

use super::shared_engine::SharedEngine;
use crate::engine::{Event, Logged, Outgoing, Purpose, Source};
use crate::fetch::{FetchError, Fetched};
use crate::journal::{Envelope, Id};

/// One trip to the disk fetches about this much.
const READ_AHEAD: u32 = 1 << 20;

/// The next thing for a front end to send.
pub enum Item {
    /// A reply or a signal.
    Event(Event),
    /// If `body` is shorter than the message's length, the rest follows as [`Item::Part`]s.
    Message {
        message: Box<Outgoing>,
        envelope: Box<Envelope>,
        body: Bytes,
    },
    Part(Bytes),
}

/// Names a message that is being sent, and the call that it answers.
#[derive(Clone, Copy)]
pub struct Sending {
    pub stored: Id,
    pub number: u64,
    pub purpose: Purpose,
}

impl Sending {
    fn of(message: &Outgoing) -> Self {
        Self {
            stored: message.stored,
            number: message.number,
            purpose: message.purpose,
        }
    }
}

/// A message that could not be fetched. The outbox has dropped it.
pub struct Unreadable {
    pub message: Sending,
    pub error: FetchError,
    /// Whether the start of the message has left already, so that its frame can never be finished.
    pub has_begun: bool,
}

impl Unreadable {
    /// What the other end is told, if this ends its connection.
    pub fn refusal(&self) -> Refusal {
        Refusal::new(
            Reason::CONNECTION_BROKEN,
            "The broker could not read a message from its disk. Its own log says why.",
        )
    }
}

/// The message at the head of the outbox.
enum Head {
    AwaitsRecord(Box<Outgoing>),
    /// A shared body is one chunk. It is fetched before the message begins, so that damage to it
    /// costs the reader one message and not its connection.
    AwaitsFirstChunk(Box<Outgoing>, Box<Envelope>),
    /// It has begun, and these chunks are left.
    Streaming(Sending, VecDeque<Source<Bytes>>),
}

type Next = Result<Option<Item>, Box<Unreadable>>;

#[derive(Default)]
pub struct Outbox {
    queue: VecDeque<Event>,
    /// Roughly the memory that `queue` takes.
    weight: usize,
    head: Option<Head>,
    /// Records from the disk, in the order in which they are needed.
    fetched: VecDeque<Result<Fetched, FetchError>>,
    reading: Option<JoinHandle<Vec<Result<Fetched, FetchError>>>>,
    discards_messages: bool,
}

impl Outbox {
    pub fn unsent_events(&self) -> usize {
        self.queue.len()
    }

    pub fn unsent_weight(&self) -> usize {
        self.weight
    }

    /// Whether nothing is left to send.
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.head.is_none()
    }

    /// Whether all that is left to send, if anything is, answers calls with these numbers.
    pub fn has_only_replies_to(&self, calls: &Range<u64>) -> bool {
        let is_such =
            |event: &Event| matches!(event, Event::Reply { number, .. } if calls.contains(number));
        self.head.is_none() && self.queue.iter().all(is_such)
    }

    /// Whether more parts of a body must follow before anything else is sent.
    pub fn is_inside_body(&self) -> bool {
        matches!(self.head, Some(Head::Streaming(..)))
    }

    pub(super) fn push(&mut self, event: Event) {
        self.weight += event.weight();
        self.queue.push_back(event);
    }

    /// Takes the replies with the chosen numbers out of their turn.
    pub(super) fn take_replies(&mut self, is_chosen: impl Fn(u64) -> bool) -> VecDeque<Event> {
        let is_taken =
            |event: &Event| matches!(event, Event::Reply { number, .. } if is_chosen(*number));
        let mut taken = VecDeque::new();
        if self.queue.iter().any(is_taken) {
            (taken, self.queue) = std::mem::take(&mut self.queue)
                .into_iter()
                .partition(is_taken);
            self.weight -= taken.iter().map(Event::weight).sum::<usize>();
        }
        taken
    }

    pub(super) fn discard_messages(&mut self) {
        self.discards_messages = true;
        if !self.is_inside_body() {
            self.head = None;
            self.reading = None;
        }
    }

    /// Waits for the read from the disk. It never returns if there is none, and is safe to cancel.
    pub(super) async fn finish_read(&mut self) {
        let Some(reading) = &mut self.reading else {
            return std::future::pending().await;
        };
        match reading.await {
            Ok(records) => self.fetched.extend(records),
            Err(_) => self.fetched.push_back(Err(FetchError::Stopping)),
        }
        self.reading = None;
    }

    /// `None` means that it is empty, or waits for the disk.
    pub(super) fn next_item(&mut self, engine: &Arc<SharedEngine>) -> Next {
        if self.reading.is_some() {
            return Ok(None);
        }
        match self.head.take() {
            Some(Head::AwaitsRecord(message)) => match self.begin(message, engine)? {
                None if self.reading.is_none() => self.next_event(engine),
                item => Ok(item),
            },
            Some(Head::AwaitsFirstChunk(message, envelope)) => {
                self.begin_chunked(message, envelope, engine)
            }
            Some(Head::Streaming(message, chunks)) => self.next_chunk(message, chunks, engine),
            None => self.next_event(engine),
        }
    }

    fn next_event(&mut self, engine: &Arc<SharedEngine>) -> Next {
        while let Some(event) = self.queue.pop_front() {
            self.weight -= event.weight();
            match event {
                Event::Message(_) if self.discards_messages => {}
                Event::Message(message) => {
                    let item = self.begin(message, engine)?;
                    if item.is_some() || self.reading.is_some() {
                        return Ok(item);
                    }
                }
                event => return Ok(Some(Item::Event(event))),
            }
        }
        Ok(None)
    }

    /// `None` means that it waits for the disk, or that a selector leaves the message out.
    fn begin(&mut self, message: Box<Outgoing>, engine: &Arc<SharedEngine>) -> Next {
        let (envelope, body) = match &message.content {
            Source::Memory(content) => (Box::new(content.envelope.clone()), content.body.clone()),
            Source::Log(logged) => {
                let fetched = self.fetch(logged, message.chunks.is_empty(), engine);
                match fetched.map_err(|error| unreadable(Sending::of(&message), error, false))? {
                    Some(record) => record.into_message(),
                    None => {
                        self.head = Some(Head::AwaitsRecord(message));
                        return Ok(None);
                    }
                }
            }
        };
        if !message.is_wanted(&envelope) {
            return Ok(None);
        }
        if !message.chunks.is_empty() {
            return self.begin_chunked(message, envelope, engine);
        }
        Ok(Some(Item::Message {
            message,
            envelope,
            body,
        }))
    }

    fn begin_chunked(
        &mut self,
        mut message: Box<Outgoing>,
        envelope: Box<Envelope>,
        engine: &Arc<SharedEngine>,
    ) -> Next {
        let sending = Sending::of(&message);
        let first = self.fetch_chunk(&message.chunks[0], engine);
        let Some(body) = first.map_err(|error| unreadable(sending, error, false))? else {
            self.head = Some(Head::AwaitsFirstChunk(message, envelope));
            return Ok(None);
        };
        if message.chunks.len() > 1 {
            self.head = Some(Head::Streaming(
                sending,
                message.chunks.drain(1..).collect(),
            ));
        }
        Ok(Some(Item::Message {
            message,
            envelope,
            body,
        }))
    }

    fn next_chunk(
        &mut self,
        message: Sending,
        mut chunks: VecDeque<Source<Bytes>>,
        engine: &Arc<SharedEngine>,
    ) -> Next {
        let fetched = self.fetch_chunk(&chunks[0], engine);
        let part = fetched.map_err(|error| unreadable(message, error, true))?;
        if part.is_some() {
            chunks.pop_front();
        }
        if !chunks.is_empty() {
            self.head = Some(Head::Streaming(message, chunks));
        }
        Ok(part.map(Item::Part))
    }

    fn fetch_chunk(
        &mut self,
        chunk: &Source<Bytes>,
        engine: &Arc<SharedEngine>,
    ) -> Result<Option<Bytes>, FetchError> {
        match chunk {
            Source::Memory(bytes) => Ok(Some(bytes.clone())),
            Source::Log(logged) => Ok(self.fetch(logged, false, engine)?.map(|record| record.body)),
        }
    }

    /// `None` means that a read has begun. With `read_ahead` it also covers the messages that follow.
    fn fetch(
        &mut self,
        logged: &Logged,
        read_ahead: bool,
        engine: &Arc<SharedEngine>,
    ) -> Result<Option<Fetched>, FetchError> {
        if let Some(found) = self
            .fetched
            .pop_front()
            .or_else(|| engine.read_cached(logged))
        {
            return found.map(Some);
        }
        let mut wanted = vec![logged.clone()];
        if read_ahead {
            self.add_following_records(&mut wanted);
        }
        let engine = Arc::clone(engine);
        self.reading = Some(tokio::task::spawn_blocking(move || engine.read(&wanted)));
        Ok(None)
    }

    /// It stops at a message with chunks, because `fetched` must stay in the order of use.
    fn add_following_records(&self, wanted: &mut Vec<Logged>) {
        let mut bytes = wanted[0].pinned.extent().length();
        for event in &self.queue {
            let Event::Message(message) = event else {
                continue;
            };
            if bytes >= READ_AHEAD || !message.chunks.is_empty() {
                break;
            }
            if let Source::Log(logged) = &message.content {
                bytes += logged.pinned.extent().length();
                wanted.push(logged.clone());
            }
        }
    }
}

fn unreadable(message: Sending, error: FetchError, has_begun: bool) -> Box<Unreadable> {
    Box::new(Unreadable {
        message,
        error,
        has_begun,
    })
}
