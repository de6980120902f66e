//! Joins one connection's links to the engine: frames become operations, and replies and messages become frames.
//!
//! It uses no socket and no clock. A link's handle in the engine has the link's own number.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use foldhash::HashMap;
use keelmq_amqp::frame::{self, Layer, MAX_FRAME};
use keelmq_amqp::types::definitions::Role;
use keelmq_amqp::{Endpoint, Error, Event as PeerEvent, LinkId};
use keelmq_protocol::{MessageId, SessionId};

use super::address::Destination;
use super::browsers::Browser;
use super::calls::{Awaited, Calls};
use super::consumers::{self, Consumer, Delivered};
use super::errors::error_of;
use super::outbound::Outbound;
use super::producers::Producer;
use super::source::Request;
use super::transactions::Transactions;
use crate::engine::{Event, Operation, Outgoing, Purpose, Reply};
use crate::frontend::socket_loop::MAX_BATCH;
use crate::journal::Envelope;
use crate::server::outbox::Item;

/// What is fixed once a client is connected.
#[derive(Debug, Clone)]
pub struct Settings {
    pub qmgr: Arc<str>,
    pub user: Arc<str>,
    pub client_id: Arc<str>,
    pub session: SessionId,
    pub max_frame: u32,
    /// The longest body that one operation takes.
    pub piece_length: usize,
    /// Qpid JMS gets its own handling of acknowledgements, drains and failed commits.
    pub is_qpid_jms: bool,
}

/// What every link works with.
pub struct Context {
    pub settings: Settings,
    pub endpoint: Endpoint<Delivered>,
    pub calls: Calls,
    pub transactions: Transactions,
    /// The bytes of the messages that have only partly arrived.
    pub buffered: usize,
    /// In milliseconds since 1970.
    pub now: i64,
}

impl Context {
    pub fn temporary_topic(&self, link: LinkId) -> String {
        Destination::temporary_topic(MessageId::new(self.settings.session, link.0.into()))
    }
}

enum Link {
    Producer(Producer),
    Consumer(Consumer),
    Browser(Browser),
}

/// A message whose body is still being read from the disk.
struct Streaming {
    /// None if nobody wants the message any more.
    link: Option<LinkId>,
    left: usize,
    after: Bytes,
}

/// Why no more frames are read now.
#[derive(Debug, PartialEq, Eq)]
pub enum Pause {
    NeedsInput,
    /// The engine must first take the operations so far.
    BatchIsFull,
    PeerCloses,
}

pub struct Bridge {
    pub context: Context,
    links: HashMap<LinkId, Link>,
    streaming: Option<Streaming>,
    events: Vec<PeerEvent<Delivered>>,
}

impl Bridge {
    pub fn new(settings: Settings) -> Self {
        Self {
            context: Context {
                endpoint: Endpoint::new(settings.max_frame),
                settings,
                calls: Calls::default(),
                transactions: Transactions::default(),
                buffered: 0,
                now: 0,
            },
            links: HashMap::default(),
            streaming: None,
            events: Vec::new(),
        }
    }

    /// Turns frames into one batch of operations. After an error the connection must be closed with it.
    pub fn read(&mut self, input: &mut BytesMut) -> Result<Pause, Error> {
        for _ in 0..MAX_BATCH {
            let Some(frame) = frame::read(input, Layer::Amqp, MAX_FRAME)? else {
                return Ok(Pause::NeedsInput);
            };
            let mut events = std::mem::take(&mut self.events);
            self.context.endpoint.receive(frame, &mut events)?;
            for event in events.drain(..) {
                if matches!(event, PeerEvent::Close) {
                    return Ok(Pause::PeerCloses);
                }
                self.handle_peer(event)?;
            }
            self.events = events;
            // A part of a long body ends its batch, so that backpressure acts before the next.
            if matches!(
                self.context.calls.batch.back(),
                Some((_, Operation::PutStreamed { .. }))
            ) {
                break;
            }
        }
        Ok(Pause::BatchIsFull)
    }

    fn handle_peer(&mut self, event: PeerEvent<Delivered>) -> Result<(), Error> {
        let context = &mut self.context;
        match event {
            PeerEvent::Attach(id, attach) => {
                let link = match attach.role {
                    Role::Sender => Producer::attach(context, id, &attach).map(Link::Producer),
                    Role::Receiver => Request::parse(
                        &attach,
                        &context.settings.client_id,
                        context.temporary_topic(id),
                    )
                    .map(|request| {
                        if request.browses {
                            Link::Browser(Browser::attach(context, id, &attach, request))
                        } else {
                            Link::Consumer(Consumer::attach(context, id, &attach, request))
                        }
                    }),
                };
                match link {
                    Ok(link) => _ = self.links.insert(id, link),
                    Err(why) => context.endpoint.detach(id, Some(error_of(&why))),
                }
            }
            PeerEvent::Credit(id) => match self.links.get_mut(&id) {
                Some(Link::Consumer(consumer)) => consumer.ask(context),
                Some(Link::Browser(browser)) => browser.ask(context),
                _ => {}
            },
            PeerEvent::Transfer {
                link,
                delivery,
                payload,
                is_last,
            } => match self.links.get_mut(&link) {
                Some(Link::Producer(producer)) => {
                    let received = producer.receive(context, delivery, payload, is_last);
                    self.end_link_if_failed(link, received);
                    Producer::check_buffered(&self.context)?;
                }
                _ => Producer::refuse_after_end(context, link, &delivery, is_last),
            },
            PeerEvent::Abort(id) => {
                if let Some(Link::Producer(producer)) = self.links.get_mut(&id) {
                    producer.abort(context);
                }
            }
            PeerEvent::Outcome {
                deliveries,
                state,
                names_withdrawn,
                is_settled,
            } => {
                if names_withdrawn {
                    consumers::note_withdrawn(context, state.as_ref());
                }
                consumers::settle(context, deliveries, state, is_settled);
            }
            PeerEvent::Detach { link, is_closed } => {
                let last = self.release(link).filter(|_| is_closed);
                let last = last.map_or(Operation::Barrier, |name| Operation::Unsubscribe { name });
                self.context.calls.call(last, Awaited::Detach(link));
            }
            PeerEvent::Close => {}
        }
        Ok(())
    }

    /// Frees all that a link holds in the engine. Returns the name of its durable subscription, if it has one.
    fn release(&mut self, id: LinkId) -> Option<String> {
        let context = &mut self.context;
        let mut durable_name = None;
        match self.links.remove(&id)? {
            Link::Producer(producer) => producer.end(context),
            Link::Consumer(consumer) => durable_name = consumer.end(context),
            Link::Browser(_) => {}
        }
        context.calls.notify(Operation::Close { handle: id.0 });
        durable_name
    }

    fn end_link_if_failed(&mut self, id: LinkId, result: Result<(), Error>) {
        if let Err(error) = result {
            self.release(id);
            self.context.endpoint.detach(id, Some(error));
        }
    }

    /// Takes the next thing that the engine has for this connection.
    pub fn handle_item(&mut self, item: Item) {
        match item {
            Item::Event(Event::Reply { number, reply }) => {
                if let Some(awaited) = self.context.calls.take(number) {
                    self.handle_reply(number, awaited, reply);
                }
            }
            Item::Event(_) => {}
            Item::Message {
                message,
                envelope,
                body,
            } => self.begin_message(&message, *envelope, body),
            Item::Part(part) => self.continue_message(part),
        }
    }

    fn handle_reply(&mut self, number: u64, awaited: Awaited, reply: Reply) {
        let context = &mut self.context;
        let reply = match reply {
            Reply::Refused(why) => Err(error_of(&why)),
            reply => Ok(reply),
        };
        let id = match awaited {
            Awaited::Settle(sent, state) => {
                return consumers::confirm(context, sent, *state, reply.err());
            }
            Awaited::Detach(id) => return context.endpoint.detach(id, reply.err()),
            Awaited::Put(id, delivery) => {
                let answered = Producer::answer(context, id, &delivery, reply.err());
                if let Some(Link::Producer(producer)) = self.links.get_mut(&id) {
                    producer.note_answered(context);
                    self.end_link_if_failed(id, answered);
                }
                return;
            }
            Awaited::Open(id)
            | Awaited::Consume(id)
            | Awaited::Page(id)
            | Awaited::Drain(id)
            | Awaited::Removal(id) => id,
        };
        let result = match (self.links.get_mut(&id), awaited) {
            (None, _) => Ok(()),
            (Some(Link::Consumer(consumer)), Awaited::Removal(_)) => {
                consumer.note_removed(context, reply.is_ok());
                Ok(())
            }
            (Some(Link::Producer(producer)), _) => {
                reply.map(|reply| producer.note_opened(context, reply))
            }
            (Some(Link::Consumer(consumer)), _) => {
                reply.map(|reply| consumer.handle_reply(context, number, reply))
            }
            (Some(Link::Browser(browser)), _) => {
                reply.map(|reply| browser.handle_reply(context, &reply))
            }
        };
        self.end_link_if_failed(id, result);
    }

    fn begin_message(&mut self, message: &Outgoing, envelope: Envelope, body: Bytes) {
        let context = &mut self.context;
        let mut streaming = Streaming {
            link: None,
            left: message.length as usize,
            after: Bytes::new(),
        };
        if let Some(id) = context.calls.link_of(message.number) {
            let (stamp, descriptor) = message.describe(envelope, &context.settings.qmgr);
            let outbound = Outbound::new(&stamp, &descriptor, &body, message.length, context.now);
            let has_begun = match (self.links.get_mut(&id), message.purpose) {
                (Some(Link::Consumer(consumer)), Purpose::Delivery { delivery, .. }) => {
                    consumer.begin_delivery(
                        context,
                        Delivered {
                            number: delivery,
                            expires_at: outbound.expires_at,
                        },
                    );
                    true
                }
                (Some(Link::Browser(browser)), Purpose::Browse { standing, .. }) => {
                    browser.begin_delivery(context, standing)
                }
                _ => false,
            };
            if has_begun {
                context.endpoint.send(id, outbound.before);
                streaming.link = Some(id);
                streaming.after = outbound.after;
            }
        }
        self.streaming = Some(streaming);
        self.continue_message(body);
    }

    fn continue_message(&mut self, part: Bytes) {
        let Some(streaming) = &mut self.streaming else {
            return;
        };
        streaming.left = streaming.left.saturating_sub(part.len());
        let context = &mut self.context;
        if let Some(id) = streaming.link {
            context.endpoint.send(id, part);
        }
        if let Some(Streaming {
            link: Some(id),
            after,
            ..
        }) = self.streaming.take_if(|streaming| streaming.left == 0)
        {
            context.endpoint.send(id, after);
            match self.links.get_mut(&id) {
                Some(Link::Consumer(consumer)) => consumer.finish_delivery(context),
                _ => context.endpoint.finish_delivery(id),
            }
        }
    }

    /// For a connection that is closing. The engine has taken back what was on its way.
    pub fn stop_sending(&mut self) {
        self.context.endpoint.abandon_blocked();
        if let Some(id) = self
            .streaming
            .as_mut()
            .and_then(|streaming| streaming.link.take())
        {
            self.context.endpoint.abort_delivery(id);
        }
    }

    /// Skips a message of call `number` that could not be read from the disk. The engine has taken it back.
    pub fn skip_message(&mut self, number: u64) {
        let context = &mut self.context;
        let has_begun = self.streaming.take().is_some();
        let Some(id) = context.calls.link_of(number) else {
            return;
        };
        if has_begun {
            context.endpoint.abort_delivery(id);
        }
        if let Some(Link::Consumer(consumer)) = self.links.get_mut(&id) {
            consumer.note_skipped(context, has_begun);
        }
    }
}
