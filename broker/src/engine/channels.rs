//! Channels between brokers, as state machines: input and time in, records and events out.
//!
//! A *link* is a channel's durable state with one partner. The driver only dials, reads and writes.
//! `docs/internals/channel-protocol.md` explains why no message is lost or doubled.
//!
//! Invariant: a link has at most one connection. A new one ends the old, whose input is then ignored.

mod calls;
mod connection;
mod control;
mod links;
mod receiver;
mod routes;
mod run;
mod sender;
mod status;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use calls::Dial;
use connection::{ChannelConnection, End, Ending, breach, terms_of};
pub use control::{Stop, check_complete, is_running};
use keelmq_protocol::{Reason, Refusal, Terms, check_name};
use receiver::Receiver;
pub use routes::{Onward, Trace, Tracer};
use run::LinkRun;
use sender::Sender;
pub use status::{ChannelSnapshot, ChannelState};

use super::access::{Access, Peer};
use super::api::{ChannelInput, ConnectionId, Event, Signal};
use super::env::Level;
use super::store::{Durable, Store};
use super::timers::Timer;
use crate::ids::{ChannelId, Id, LinkId, QueueId};

/// The longest time from dialling to the end of the handshake.
const HANDSHAKE: Duration = Duration::from_secs(20);
/// The longest wait for the first answer, if CONNAME has other addresses to try.
/// It is short, because a host whose broker hangs still accepts connections.
const FIRST_ANSWER: Duration = Duration::from_secs(4);

/// What may have work to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    Channel(ChannelId),
    Connection(ConnectionId),
}

#[derive(Debug, Default)]
pub struct Channels {
    open: BTreeMap<ConnectionId, Box<Open>>,
    runs: BTreeMap<LinkId, LinkRun>,
    /// The sending channels, by the name of their transmission queue and then by their own.
    by_xmitq: BTreeMap<String, BTreeMap<String, ChannelId>>,
    due: BTreeSet<Due>,
    dials: Vec<Dial>,
    /// Messages that the driver could not read for a channel.
    unreadable: BTreeSet<Id>,
}

/// A connection, and this end's part in it.
#[derive(Debug)]
struct Open {
    connection: ChannelConnection,
    role: Role,
}

#[derive(Debug)]
enum Role {
    Sender(Sender),
    Receiver(Receiver),
}

impl Open {
    /// Whether the handshake is over.
    fn is_settled(&self) -> bool {
        match &self.role {
            Role::Sender(sender) => sender.is_settled(),
            Role::Receiver(_) => self.connection.partner.is_some(),
        }
    }
}

impl Channels {
    /// Takes input from a connection's socket. A connection that has ended takes nothing.
    pub fn receive(
        &mut self,
        store: &mut Store,
        access: &mut Access,
        id: ConnectionId,
        input: ChannelInput,
    ) {
        self.with_connection(
            store,
            id,
            |channels, store, Open { connection, role }| match (input, role) {
                (ChannelInput::Signal(Signal::Goodbye), _) => Err(Ending::PartnerLeft),
                (ChannelInput::Signal(Signal::Refused(refusal)), _) => {
                    Err(Ending::Broken(refusal.sanitized()))
                }
                (ChannelInput::Signal(Signal::Terms { qmgr, terms }), role) => {
                    channels.receive_terms(store, connection, role, qmgr, terms)
                }
                (ChannelInput::Signal(Signal::Version(version)), _)
                    if connection.is_caller && connection.partner.is_none() =>
                {
                    connection.version = version;
                    Ok(())
                }
                _ if connection.partner.is_none() => Err(breach("a frame before its terms")),
                (ChannelInput::Signal(signal), Role::Sender(sender)) => {
                    sender.receive(&mut end_of(&mut channels.runs, store, connection), signal)
                }
                (_, Role::Sender(_)) => Err(breach("a message to a sender")),
                (input, Role::Receiver(receiver)) => receiver.receive(
                    &mut end_of(&mut channels.runs, store, connection),
                    access,
                    input,
                ),
            },
        );
        self.due.insert(Due::Connection(id));
    }

    fn receive_terms(
        &mut self,
        store: &mut Store,
        connection: &mut ChannelConnection,
        role: &Role,
        qmgr: String,
        terms: Terms,
    ) -> Result<(), Ending> {
        let is_first = connection.partner.is_none();
        if check_name(&qmgr).is_err() || (!is_first && connection.partner_name() != qmgr) {
            return Err(breach("a wrong name for its queue manager"));
        }
        connection.partner = Some((qmgr, terms));
        if is_first && matches!(role, Role::Receiver(_)) {
            // A receiver has one link for each queue manager that sends to it.
            connection.link =
                links::link_for_sender(store, connection.channel, connection.partner_name())
                    .map_err(Ending::Fault)?;
            self.take_over(store, connection);
            let mut end = end_of(&mut self.runs, store, connection);
            receiver::send_position(&mut end);
            end.note_running();
        }
        Ok(())
    }

    /// The driver could not make a connection, or has lost it.
    pub fn lose_connection(&mut self, store: &mut Store, id: ConnectionId, why: Refusal) {
        self.with_connection(store, id, |_, _, _| Err(Ending::Broken(why)));
    }

    /// Ends a connection from this end, and tells the other why.
    pub fn fail_connection(&mut self, store: &mut Store, id: ConnectionId, why: Refusal) {
        self.with_connection(store, id, |_, _, _| Err(Ending::Fault(why)));
    }

    pub fn note_unreadable(&mut self, message: Id) {
        self.unreadable.insert(message);
    }

    /// The agreed interval between heartbeats, once there is one.
    pub fn heartbeat_of(&self, id: ConnectionId) -> Option<Duration> {
        let seconds = self.open.get(&id)?.connection.agreed()?.heartbeat;
        (seconds > 0).then(|| Duration::from_secs(seconds.into()))
    }

    /// Sends a signal that is no part of the transfer, such as a question about a route.
    pub fn send_signal(&mut self, store: &mut Store, id: ConnectionId, signal: Signal) {
        if let Some(open) = self.open.get(&id) {
            open.connection.send(store, signal);
        }
    }

    pub fn channel_and_peer_of(&self, id: ConnectionId) -> Option<(ChannelId, &Peer)> {
        let connection = &self.open.get(&id)?.connection;
        Some((connection.channel, &connection.peer))
    }

    pub fn mark_due(&mut self, due: Due) {
        self.due.insert(due);
    }

    /// A message has become ready on a transmission queue.
    pub fn note_fed(&mut self, store: &Store, queue: QueueId) {
        if let Some(senders) = store
            .catalog()
            .get(queue)
            .and_then(|queue| self.by_xmitq.get(&queue.name))
        {
            self.due.extend(senders.values().copied().map(Due::Channel));
        }
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Lets one channel or connection do what it can. Returns false if none is due, or the log has no room.
    pub fn advance_next(&mut self, store: &mut Store, access: &mut Access) -> bool {
        if self.due.is_empty() || !store.ask_for_room(0) {
            return false;
        }
        match self.due.pop_first() {
            Some(Due::Channel(channel)) => self.advance_channel(store, access, channel),
            Some(Due::Connection(id)) => {
                self.with_connection(store, id, |channels, store, open| {
                    channels.advance_connection(store, access, open)
                })
            }
            None => {}
        }
        true
    }

    /// An error from `work` ends the connection.
    fn with_connection(
        &mut self,
        store: &mut Store,
        id: ConnectionId,
        work: impl FnOnce(&mut Self, &mut Store, &mut Open) -> Result<(), Ending>,
    ) {
        let Some(mut open) = self.open.remove(&id) else {
            return;
        };
        match work(self, store, &mut open) {
            Ok(()) => _ = self.open.insert(id, open),
            Err(ending) => self.end_connection(store, *open, ending),
        }
    }

    fn advance_connection(
        &mut self,
        store: &mut Store,
        access: &mut Access,
        open: &mut Open,
    ) -> Result<(), Ending> {
        let is_settled = open.is_settled();
        let mut end = end_of(&mut self.runs, store, &mut open.connection);
        if !is_settled {
            let has_choice = (end.channel().addresses.as_ref()).is_some_and(|all| all.len() > 1);
            let (start, limit) = match end.connection.reached_at {
                Some(time) if has_choice && end.connection.partner.is_none() => {
                    (time, FIRST_ANSWER)
                }
                _ => (end.connection.began, HANDSHAKE),
            };
            let deadline = start + limit;
            if end.store.uptime() >= deadline {
                let text = format!(
                    "The handshake with {} did not end within {limit:?}. Check the network and the other broker.",
                    end.connection.address
                );
                return Err(Ending::Fault(Refusal::new(
                    Reason::HOST_NOT_AVAILABLE,
                    text,
                )));
            }
            end.wake_at(deadline);
            return Ok(());
        }
        // The heartbeat stays as it was agreed, since the driver has begun to keep it.
        let terms = Terms {
            heartbeat: end.connection.ours.heartbeat,
            ..terms_of(end.store, end.channel())
        };
        if end.connection.ours != terms {
            end.connection.ours = terms;
            end.connection.send_terms(end.store);
        }
        match &mut open.role {
            Role::Sender(sender) => sender.advance(&mut end, &mut self.unreadable),
            Role::Receiver(receiver) => {
                receiver.advance(&mut end, access);
                Ok(())
            }
        }
    }

    /// Fences the link's old connection, which may be one that only this end thinks is alive.
    fn take_over(&mut self, store: &mut Store, new: &ChannelConnection) {
        if let Some(old) = self.run(new.link).connection.filter(|old| *old != new.id) {
            let text = format!(
                "A newer connection of the channel, with {}, has taken over. If this repeats, two brokers have one name.",
                new.address
            );
            self.fail_connection(store, old, Refusal::new(Reason::CONNECTION_BROKEN, text));
        }
        self.run(new.link).connection = Some(new.id);
    }

    fn end_connection(&mut self, store: &mut Store, open: Open, ending: Ending) {
        let Open {
            mut connection,
            role,
        } = open;
        let id = connection.id;
        let mut end = end_of(&mut self.runs, store, &mut connection);
        match role {
            Role::Sender(sender) => sender.abandon(&mut end),
            Role::Receiver(receiver) => receiver.abandon(end.store),
        }
        let fault = match ending {
            Ending::Goodbye => {
                end.send(Signal::Goodbye);
                None
            }
            Ending::PartnerLeft => None,
            Ending::Fault(why) => {
                end.send(Signal::Refused(why.clone()));
                Some(why)
            }
            Ending::Broken(why) if why.reason == Reason::CONNECTION_BROKEN => Some(Refusal::new(
                why.reason,
                format!("{} The other end was {}.", why.text, end.connection.address),
            )),
            Ending::Broken(why) => Some(why),
        };
        match &fault {
            Some(why) => end.note_error(why),
            None => {
                let text = format!("{} has hung up.", end.channel());
                end.store.env.log(Level::Info, text);
            }
        }
        store.send(id, Durable::after(connection.after, Event::Close(None)));
        store.env.timers.cancel(Timer::ChannelConnection(id));
        store.release_space(id);
        for link in [connection.link, links::own_link(store, connection.channel)] {
            self.run(link).connection.take_if(|current| *current == id);
        }
        self.plan_next_call(store, &connection, fault.as_ref());
        self.due.insert(Due::Channel(connection.channel));
    }

    fn run(&mut self, link: LinkId) -> &mut LinkRun {
        self.runs.entry(link).or_default()
    }

    fn connections_of(&self, channel: ChannelId) -> Vec<ConnectionId> {
        self.open
            .iter()
            .filter(|(_, open)| open.connection.channel == channel)
            .map(|(id, _)| *id)
            .collect()
    }

    /// The channels that empty a transmission queue, in the order of their names.
    pub fn senders_of(&self, xmitq: &str) -> impl Iterator<Item = ChannelId> + use<'_> {
        self.by_xmitq
            .get(xmitq)
            .into_iter()
            .flat_map(BTreeMap::values)
            .copied()
    }
}

fn end_of<'a>(
    runs: &'a mut BTreeMap<LinkId, LinkRun>,
    store: &'a mut Store,
    connection: &'a mut ChannelConnection,
) -> End<'a> {
    End {
        run: runs.entry(connection.link).or_default(),
        store,
        connection,
    }
}
