//! The sessions and links of one open connection: frames in, and events and frames out.
//!
//! The peer begins every session and attaches every link. A session's answer is immediate, and uses the peer's
//! channel. A link's answer comes when the broker has decided, so links get handles of their own.

mod receiving;
mod sending;

use std::collections::BTreeMap;

use bytes::{Buf, BytesMut};
use foldhash::HashMap;
use keelmq_protocol::Outbound;
pub use receiving::Incoming;
use receiving::Receiver;
use sending::Sender;
pub use sending::Sent;
use serde::Serialize;
use slab::Slab;

use crate::frame::{self, Frame, Layer, MAX_FRAME};
use crate::types::definitions::{AmqpError, Handle, Role, SessionError};
use crate::types::messaging::{DeliveryState, Source, Target, TargetArchetype};
use crate::types::performatives::{Attach, Begin, Detach, End, Flow, Performative};
use crate::{Error, decode, error};

/// The most sessions of one connection.
pub const MAX_SESSIONS: u16 = 4096;
/// The most links of one connection.
const MAX_LINKS: usize = 16_384;
/// The longest attach frame, which the broker keeps in part until it has answered.
const MAX_ATTACH: usize = 32 << 10;
/// Each session's window for frames. Link credit and the socket do the limiting.
const WINDOW: u32 = i32::MAX as u32;
/// No peer may ask for smaller frames.
const MIN_FRAME: u32 = 512;

/// Names a link. It is not used again within its connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u32);

/// What the peer has done. `T` is what the broker keeps with each delivery that it sends.
#[derive(Debug)]
pub enum Event<T> {
    /// It wants a link. Answer with [`Endpoint::attach`] or [`Endpoint::detach`].
    Attach(LinkId, Box<Attach>),
    /// It has changed the credit of a link on which it receives, or has asked for a drain.
    Credit(LinkId),
    /// It has sent a message, or a part of one.
    Transfer {
        /// The link. The broker may have detached it already.
        link: LinkId,
        /// What the delivery's frames have said so far.
        delivery: Incoming,
        /// The next bytes.
        payload: BytesMut,
        /// Whether the message ends here.
        is_last: bool,
    },
    /// It has given up the message that it was sending.
    Abort(LinkId),
    /// It has decided on deliveries.
    Outcome {
        /// The deliveries, each with the value that the broker has kept for it.
        deliveries: Vec<(Sent, T)>,
        /// The outcome, or None if the peer settled them without one.
        state: Option<DeliveryState>,
        /// Whether it may also name a delivery that went back to its queue when its link ended.
        names_withdrawn: bool,
        /// False means that the peer waits for [`Endpoint::settle_sent`].
        is_settled: bool,
    },
    /// It has detached a link, or has ended the link's session. Answer with [`Endpoint::detach`].
    Detach {
        /// The link.
        link: LinkId,
        /// Whether it wants the link gone for good.
        is_closed: bool,
    },
    /// It closes the connection.
    Close,
}

#[derive(Debug)]
struct Session<T> {
    /// Distinguishes this session from a later one on the same channel.
    serial: u64,
    next_incoming_id: u32,
    next_outgoing_id: u32,
    /// The frames that the peer will still take.
    remote_window: u32,
    next_delivery_id: u32,
    by_remote_handle: HashMap<u32, LinkId>,
    /// The session's links, indexed by the handles that this end chose.
    links: Slab<LinkId>,
    /// What this end has sent, and the peer has not decided on.
    unsettled: BTreeMap<u32, (LinkId, T)>,
    /// What `next_delivery_id` was when a link last ended with unsettled deliveries.
    withdrawn_before: Option<u32>,
}

#[derive(Debug)]
struct Link<T> {
    channel: u16,
    handle: u32,
    /// This end's attach, until it is sent.
    answer: Option<Box<Attach>>,
    detached: Detached,
    end: LinkEnd<T>,
}

/// Which end has detached a link. Once both have, it is gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Detached {
    Neither,
    Here,
    Peer { is_closed: bool },
}

#[derive(Debug)]
enum LinkEnd<T> {
    Sender(Sender<T>),
    Receiver(Receiver),
}

/// Frames that wait for the socket.
#[derive(Debug, Default)]
struct Output {
    bytes: Outbound,
    /// A run of accepted deliveries, which one frame settles. It is written before any other.
    accepted: Option<receiving::AcceptedRun>,
}

impl Output {
    fn write(&mut self, channel: u16, performative: &impl Serialize, payload: usize) {
        self.write_accepted();
        frame::write(&mut self.bytes, Layer::Amqp, channel, performative, payload);
    }
}

/// The broker's end of a connection, after both ends have sent their open frames.
///
/// A method that names a link which has gone does nothing, since a peer can end a session at any time.
#[derive(Debug)]
pub struct Endpoint<T> {
    sessions: HashMap<u16, Session<T>>,
    links: HashMap<LinkId, Link<T>>,
    last_link: u32,
    last_session: u64,
    max_frame: usize,
    /// The links that have a frame ready, and no room for it in their session's window.
    blocked: Vec<LinkId>,
    output: Output,
}

fn illegal(what: &str) -> Error {
    error(AmqpError::IllegalState, format!("The client sent {what}."))
}

impl<T> Session<T> {
    fn link(&self, handle: &Handle) -> Result<LinkId, Error> {
        let link = self.by_remote_handle.get(&handle.0).copied();
        link.ok_or_else(|| {
            error(
                SessionError::UnattachedHandle,
                format!("Handle {} is not attached.", handle.0),
            )
        })
    }

    fn flow(&self) -> Flow {
        Flow {
            next_incoming_id: Some(self.next_incoming_id),
            incoming_window: WINDOW,
            next_outgoing_id: self.next_outgoing_id,
            outgoing_window: WINDOW,
            handle: None,
            delivery_count: None,
            link_credit: None,
            available: None,
            drain: false,
            echo: false,
            properties: None,
        }
    }
}

impl<T> Endpoint<T> {
    /// `max_frame` is from the peer's open frame.
    pub fn new(max_frame: u32) -> Self {
        Self {
            sessions: HashMap::default(),
            links: HashMap::default(),
            last_link: 0,
            last_session: 0,
            max_frame: max_frame.clamp(MIN_FRAME, MAX_FRAME) as usize,
            blocked: Vec::new(),
            output: Output::default(),
        }
    }

    /// The bytes that wait for [`Self::swap_output`].
    pub fn unsent(&self) -> usize {
        self.output.bytes.remaining()
    }

    /// Moves the waiting frames into `empty`, and keeps that buffer's memory for the next ones.
    pub fn swap_output(&mut self, empty: &mut Outbound) {
        self.output.write_accepted();
        std::mem::swap(&mut self.output.bytes, empty);
    }

    /// Takes one frame. After an error the connection must be closed with it.
    pub fn receive(&mut self, frame: Frame, events: &mut Vec<Event<T>>) -> Result<(), Error> {
        let Frame { channel, mut body } = frame;
        if body.is_empty() {
            return Ok(());
        }
        let (performative, length) = decode(&body)?;
        body.advance(length);
        match performative {
            Performative::Open(_) => return Err(illegal("a second open")),
            Performative::Close(_) => events.push(Event::Close),
            Performative::Begin(begin) => self.begin_session(channel, &begin)?,
            _ if !self.sessions.contains_key(&channel) => {
                return Err(illegal("a frame outside any session"));
            }
            Performative::End(_) => self.end_session(channel, events),
            Performative::Attach(_) if length > MAX_ATTACH => {
                let text =
                    format!("An attach frame has {length} bytes, and may have {MAX_ATTACH}.");
                return Err(error(AmqpError::ResourceLimitExceeded, text));
            }
            Performative::Attach(attach) => events.push(self.add_link(channel, attach)?),
            Performative::Detach(detach) => events.extend(self.note_detach(channel, &detach)?),
            Performative::Flow(flow) => events.extend(self.note_flow(channel, &flow)?),
            Performative::Transfer(transfer) => {
                events.push(self.note_transfer(channel, transfer, body)?)
            }
            Performative::Disposition(disposition) => {
                events.extend(self.note_disposition(channel, disposition))
            }
        }
        Ok(())
    }

    fn session(&mut self, channel: u16) -> &mut Session<T> {
        self.sessions
            .get_mut(&channel)
            .expect("a link ends with its session")
    }

    fn begin_session(&mut self, channel: u16, begin: &Begin) -> Result<(), Error> {
        if begin.remote_channel.is_some() || self.sessions.contains_key(&channel) {
            return Err(illegal("a begin on a channel that is in use"));
        }
        if channel >= MAX_SESSIONS {
            let text = format!(
                "A connection may have {MAX_SESSIONS} sessions. Close some, or open another connection."
            );
            return Err(error(AmqpError::ResourceLimitExceeded, text));
        }
        self.last_session += 1;
        let session = Session {
            serial: self.last_session,
            next_incoming_id: begin.next_outgoing_id,
            next_outgoing_id: 0,
            remote_window: begin.incoming_window,
            next_delivery_id: 0,
            by_remote_handle: HashMap::default(),
            links: Slab::new(),
            unsettled: BTreeMap::new(),
            withdrawn_before: None,
        };
        self.sessions.insert(channel, session);
        let answer = Begin {
            remote_channel: Some(channel),
            next_outgoing_id: 0,
            incoming_window: WINDOW,
            outgoing_window: WINDOW,
            handle_max: Handle(MAX_LINKS as u32 - 1),
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        };
        self.output.write(channel, &answer, 0);
        Ok(())
    }

    fn end_session(&mut self, channel: u16, events: &mut Vec<Event<T>>) {
        let session = self.sessions.remove(&channel).expect("it was checked");
        for (_, link) in session.links {
            self.blocked.retain(|blocked| *blocked != link);
            if self
                .links
                .remove(&link)
                .is_some_and(|link| link.detached == Detached::Neither)
            {
                events.push(Event::Detach {
                    link,
                    is_closed: false,
                });
            }
        }
        self.output.write(channel, &End { error: None }, 0);
    }

    fn add_link(&mut self, channel: u16, attach: Attach) -> Result<Event<T>, Error> {
        if self.links.len() == MAX_LINKS || self.last_link == u32::MAX {
            let text = format!(
                "A connection may have {MAX_LINKS} links. Close some, or open another connection."
            );
            return Err(error(AmqpError::ResourceLimitExceeded, text));
        }
        self.last_link += 1;
        let id = LinkId(self.last_link);
        let session = self.session(channel);
        if session
            .by_remote_handle
            .insert(attach.handle.0, id)
            .is_some()
        {
            return Err(error(
                SessionError::HandleInUse,
                format!("Handle {} is attached already.", attach.handle.0),
            ));
        }
        let handle = session.links.insert(id) as u32;
        let (role, end) = match attach.role {
            Role::Sender => (Role::Receiver, LinkEnd::Receiver(Receiver::new(&attach))),
            Role::Receiver => (Role::Sender, LinkEnd::Sender(Sender::default())),
        };
        // The peer's own terminus is returned as it came. The broker's stays null unless it accepts the link.
        let sends = role == Role::Sender;
        let answer = Attach {
            name: attach.name.clone(),
            handle: Handle(handle),
            role,
            snd_settle_mode: attach.snd_settle_mode.clone(),
            rcv_settle_mode: if sends {
                attach.rcv_settle_mode.clone()
            } else {
                Default::default()
            },
            source: attach.source.as_deref().filter(|_| !sends).map(|source| {
                Box::new(Source {
                    address: source.address.clone(),
                    ..Source::default()
                })
            }),
            target: attach
                .target
                .as_deref()
                .filter(|_| sends)
                .and_then(plain_target),
            unsettled: None,
            incomplete_unsettled: false,
            initial_delivery_count: sends.then_some(0),
            max_message_size: None,
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        };
        let link = Link {
            channel,
            handle,
            answer: Some(Box::new(answer)),
            detached: Detached::Neither,
            end,
        };
        self.links.insert(id, link);
        Ok(Event::Attach(id, Box::new(attach)))
    }

    /// Accepts a link. `complete` sets the broker's terminus in the answer.
    pub fn attach(&mut self, id: LinkId, complete: impl FnOnce(&mut Attach)) {
        if let Some(link) = self.links.get_mut(&id)
            && let Some(mut answer) = link.answer.take()
        {
            complete(&mut answer);
            self.output.write(link.channel, &answer, 0);
        }
    }

    /// Refuses a link, ends it, or answers the peer's detach.
    pub fn detach(&mut self, id: LinkId, error: Option<Error>) {
        self.attach(id, |_| {});
        let Some(link) = self
            .links
            .get_mut(&id)
            .filter(|link| link.detached != Detached::Here)
        else {
            return;
        };
        let before = std::mem::replace(&mut link.detached, Detached::Here);
        let detach = Detach {
            handle: Handle(link.handle),
            closed: before != Detached::Peer { is_closed: false },
            error,
        };
        self.output.write(link.channel, &detach, 0);
        self.forget_deliveries(id);
        if before != Detached::Neither {
            self.remove_link(id);
        }
    }

    fn note_detach(&mut self, channel: u16, detach: &Detach) -> Result<Option<Event<T>>, Error> {
        let session = self.session(channel);
        let id = session.link(&detach.handle)?;
        session.by_remote_handle.remove(&detach.handle.0);
        let link = self.links.get_mut(&id).expect("its handle was in use");
        if link.detached == Detached::Here {
            self.remove_link(id);
            return Ok(None);
        }
        let is_closed = detach.closed;
        link.detached = Detached::Peer { is_closed };
        self.forget_deliveries(id);
        Ok(Some(Event::Detach {
            link: id,
            is_closed,
        }))
    }

    fn remove_link(&mut self, id: LinkId) {
        if let Some(link) = self.links.remove(&id) {
            self.session(link.channel)
                .links
                .remove(link.handle as usize);
        }
    }

    fn note_flow(&mut self, channel: u16, flow: &Flow) -> Result<Option<Event<T>>, Error> {
        let session = self.session(channel);
        let in_flight = session
            .next_outgoing_id
            .wrapping_sub(flow.next_incoming_id.unwrap_or(0));
        session.remote_window = flow.incoming_window.saturating_sub(in_flight);
        let link = flow
            .handle
            .as_ref()
            .map(|handle| session.link(handle))
            .transpose()?;
        for blocked in std::mem::take(&mut self.blocked) {
            self.write_transfers(blocked);
        }
        let Some(id) = link else {
            if flow.echo {
                let answer = self.session(channel).flow();
                self.output.write(channel, &answer, 0);
            }
            return Ok(None);
        };
        let mut event = None;
        match &mut self.links.get_mut(&id).expect("its handle is in use").end {
            LinkEnd::Sender(sender) => {
                sender.note_flow(flow);
                event = Some(Event::Credit(id));
            }
            LinkEnd::Receiver(receiver) => receiver.note_flow(flow),
        }
        // The answer to a drain serves as the echo.
        if flow.echo && !flow.drain {
            self.write_link_flow(id);
        }
        Ok(event)
    }

    fn write_link_flow(&mut self, id: LinkId) {
        let Some(link) = self
            .links
            .get(&id)
            .filter(|link| link.answer.is_none() && link.detached == Detached::Neither)
        else {
            return;
        };
        let (delivery_count, credit, drain) = match &link.end {
            LinkEnd::Sender(sender) => (sender.delivery_count, sender.credit, sender.is_draining),
            LinkEnd::Receiver(receiver) => (receiver.delivery_count, receiver.credit, false),
        };
        let flow = Flow {
            handle: Some(Handle(link.handle)),
            delivery_count: Some(delivery_count),
            link_credit: Some(credit),
            drain,
            ..self.sessions[&link.channel].flow()
        };
        self.output.write(link.channel, &flow, 0);
    }

    /// The messages that may still be sent on a link, by whichever end sends.
    pub fn credit(&self, id: LinkId) -> u32 {
        match self.links.get(&id).map(|link| &link.end) {
            Some(LinkEnd::Sender(sender)) => sender.free_credit(),
            Some(LinkEnd::Receiver(receiver)) => receiver.credit,
            None => 0,
        }
    }
}

/// Only the address of a peer's terminus is returned, because not every value that decodes can be encoded again.
fn plain_target(target: &TargetArchetype) -> Option<Box<TargetArchetype>> {
    let TargetArchetype::Target(target) = target else {
        return None;
    };
    let address = target.address.clone();
    Some(Box::new(TargetArchetype::Target(Target {
        address,
        ..Target::default()
    })))
}
