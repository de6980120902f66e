//! Making and answering calls, and planning the next after one has ended.

use std::time::Duration;

use keelmq_protocol::{Intent, Quoted, Reason, Refusal, VERSION, VERSION_2, check_name};

use super::connection::{ChannelConnection, announce_stop, terms_of};
use super::receiver::Receiver;
use super::run::{NextCall, Retries};
use super::sender::Sender;
use super::{Channels, Due, Open, Role, links};
use crate::engine::access::{Access, Peer};
use crate::engine::api::{ConnectionId, Join, Signal};
use crate::engine::routing;
use crate::engine::store::Store;
use crate::engine::timers::Timer;
use crate::ids::{ChannelId, LinkId};
use crate::journal::DesiredState;
use crate::objects::{ChannelDef, Kind};

/// The retry counts start again after a connection that delivered a message, or lasted this long.
/// So two senders of one name, which keep ending each other's connections, back off.
const STEADY: Duration = Duration::from_secs(2);

/// A call for the driver to make. Its events wait in that connection's mailbox.
#[derive(Debug)]
pub struct Dial {
    pub connection: ConnectionId,
    pub partner: Partner,
    /// The channel's user, whose groups the driver looks up before it calls.
    pub user: String,
}

/// Where the other end of a channel is, and what it must prove.
#[derive(Debug)]
pub struct Partner {
    pub addresses: Vec<(String, u16)>,
    /// SSLCIPH and SSLPEER, if either asks for TLS.
    pub tls: Option<(String, String)>,
}

impl Partner {
    /// None if the channel has no CONNAME.
    pub(super) fn of(channel: ChannelDef) -> Option<Self> {
        let wants_tls = !channel.cipher.is_empty() || !channel.peer_name.is_empty();
        Some(Self {
            addresses: channel.addresses.clone()?,
            tls: wants_tls.then(|| (channel.cipher.clone(), channel.peer_name.clone())),
        })
    }
}

pub(super) fn join_signal(store: &Store, channel: ChannelDef, intent: Intent) -> Signal {
    Signal::Join(Join {
        channel: channel.name.to_owned(),
        qmgr: store.qmgr().name.to_owned(),
        intent,
        version: VERSION_2,
    })
}

/// The depth of a sending channel's transmission queue.
pub(super) fn backlog_of(store: &Store, channel: ChannelDef) -> u64 {
    routing::transmission_queue(store.catalog(), channel.object, &channel.transmission_queue)
        .map_or(0, |queue| store.depth(queue.id))
}

/// Finds the channel that another broker asks for. A supplied channel is a pattern, and answers nobody.
pub(super) fn called_channel<'a>(
    store: &'a Store,
    name: &str,
    intent: Intent,
) -> Result<ChannelDef<'a>, Refusal> {
    let here = store.qmgr().name;
    let wanted = if intent == Intent::Receive {
        "SVR"
    } else {
        "RCVR"
    };
    let Some(channel) = store
        .catalog()
        .lookup_channel(name)
        .filter(|_| !name.starts_with("SYSTEM."))
    else {
        let text = format!(
            "{here} has no channel {}. Make it there, with DEFINE CHANNEL and CHLTYPE({wanted}).",
            Quoted(name)
        );
        return Err(Refusal::new(Reason::UNKNOWN_CHANNEL_NAME, text));
    };
    channel.object.check_built()?;
    let kind = channel.object.kind;
    let pairs = match intent {
        Intent::Send => kind.receives(),
        Intent::Receive => kind.sends(),
        Intent::Probe => kind != Kind::ServerConnection,
    };
    if !pairs {
        let text = format!(
            "{channel} on {here} is an {}, which does not pair with the caller. Make it an {wanted}.",
            kind.keyword()
        );
        return Err(Refusal::new(Reason::UNKNOWN_CHANNEL_NAME, text));
    }
    Ok(channel)
}

impl Channels {
    /// The calls to make now.
    pub fn dials(&mut self) -> impl Iterator<Item = Dial> {
        self.dials.drain(..)
    }

    /// Notes which of its addresses a call reached. The driver has looked up the groups of the channel's user by now.
    pub fn reached(&mut self, store: &Store, access: &Access, id: ConnectionId, address: String) {
        if let Some(open) = self.open.get_mut(&id) {
            open.connection.address = address;
            open.connection.reached_at = Some(store.uptime());
            self.due.insert(Due::Connection(id));
            open.connection.peer = access.peer_of_called(
                store.catalog(),
                store.catalog().channel(open.connection.channel),
            );
        }
    }

    pub(super) fn advance_channel(&mut self, store: &mut Store, access: &Access, id: ChannelId) {
        let Some(link) = store.state().links.own(id) else {
            return;
        };
        if let Some(connection) = self.run(link).connection {
            self.due.insert(Due::Connection(connection));
            return;
        }
        let channel = store.catalog().channel(id);
        if channel.addresses.is_none() || store.state().links[link].desired != DesiredState::Started
        {
            return;
        }
        match self.run(link).retries.next {
            NextCall::At(time) if time > store.uptime() => store
                .env
                .timers
                .set_unless_earlier(Timer::Channel(id), time),
            NextCall::Now | NextCall::At(_) => self.call(store, access, id, link),
            NextCall::WhenFed if backlog_of(store, channel) > 0 => {
                self.call(store, access, id, link)
            }
            NextCall::WhenFed | NextCall::WhenCalled | NextCall::Never => {}
        }
    }

    fn call(&mut self, store: &mut Store, access: &Access, id: ChannelId, link: LinkId) {
        let role = match self.role_of(store, id) {
            Ok(role) => role,
            Err(why) => {
                self.run(link).note_error(store, id, &why);
                self.retry_later(store, id, link);
                self.due.insert(Due::Channel(id));
                return;
            }
        };
        let channel = store.catalog().channel(id);
        let Some(mut partner) = Partner::of(channel) else {
            return;
        };
        let first_address = self.run(link).retries.failed_handshakes % partner.addresses.len();
        partner.addresses.rotate_left(first_address);
        let user = channel.user.clone();
        let peer = access.peer_of_called(store.catalog(), channel);
        let address = channel.connection_name.clone();
        let connection = self.begin_connection(store, id, None, peer, address, role);
        self.dials.push(Dial {
            connection,
            partner,
            user,
        });
    }

    /// `answered` is the other end's call. Without one, this end calls.
    fn begin_connection(
        &mut self,
        store: &mut Store,
        channel: ChannelId,
        answered: Option<&Join>,
        peer: Peer,
        address: String,
        role: Role,
    ) -> ConnectionId {
        let is_caller = answered.is_none();
        let id = store.env.new_connection_id();
        let link = links::own_link(store, channel);
        let connection = ChannelConnection {
            id,
            channel,
            link,
            is_caller,
            address,
            peer,
            began: store.uptime(),
            reached_at: None,
            ours: terms_of(store, store.catalog().channel(channel)),
            version: answered.map_or(VERSION, |join| join.version),
            partner: None,
            after: store.log_end(),
            our_stall: None,
            their_stall: None,
        };
        let sends = matches!(role, Role::Sender(_));
        if is_caller || sends {
            self.take_over(store, &connection);
        }
        if is_caller {
            let intent = if sends { Intent::Send } else { Intent::Receive };
            connection.send(
                store,
                join_signal(store, store.catalog().channel(channel), intent),
            );
        } else if connection.version > VERSION {
            connection.send(store, Signal::Version(connection.version));
        }
        connection.send_terms(store);
        self.open.insert(id, Box::new(Open { connection, role }));
        self.due.insert(Due::Connection(id));
        id
    }

    fn role_of(&self, store: &Store, id: ChannelId) -> Result<Role, Refusal> {
        let channel = store.catalog().channel(id);
        channel.object.check_built()?;
        if channel.object.kind.receives() {
            return Ok(Role::Receiver(Receiver::default()));
        }
        let queue = routing::transmission_queue(
            store.catalog(),
            channel.object,
            &channel.transmission_queue,
        )?;
        let links = &store.state().links;
        let is_busy = |link| {
            links[link].in_doubt() > 0
                || self
                    .runs
                    .get(&link)
                    .is_some_and(|run| run.connection.is_some())
        };
        if let Some(other) = self
            .senders_of(queue.name)
            .find(|other| *other != id && links.own(*other).is_some_and(is_busy))
        {
            let other = &store.catalog()[other];
            let text = format!(
                "{other} is emptying {queue}, or has messages of it in doubt. Stop that one, or give this one another XMITQ."
            );
            return Err(Refusal::new(Reason::OBJECT_IN_USE, text));
        }
        Ok(Role::Sender(Sender::new(queue.id, store.uptime())))
    }

    pub(super) fn plan_next_call(
        &mut self,
        store: &mut Store,
        ended: &ChannelConnection,
        fault: Option<&Refusal>,
    ) {
        let link = links::own_link(store, ended.channel);
        let sends = store.catalog()[ended.channel].kind.sends();
        let calls_again = ended.is_caller || sends;
        let addresses = store
            .catalog()
            .channel(ended.channel)
            .addresses
            .as_ref()
            .map_or(1, Vec::len);
        let retries = &mut self.run(link).retries;
        if ended.partner.is_none() {
            retries.failed_handshakes += usize::from(ended.is_caller);
        } else if calls_again && store.uptime() >= ended.began + STEADY {
            *retries = Retries::default();
        }
        match fault.map(|why| why.reason) {
            Some(Reason::SEQUENCE_MISMATCH) if sends => {
                retries.next = NextCall::Never;
                announce_stop(
                    store,
                    ended.channel,
                    "Its ends disagree on what was delivered. DISPLAY CHSTATUS has the remedy.",
                );
            }
            // A group's follower answers and refuses. One try covers every address, so that the leader is found.
            Some(
                Reason::HOST_NOT_AVAILABLE | Reason::CONNECTION_BROKEN | Reason::Q_MGR_STOPPING,
            ) if ended.reached_at.is_some()
                && ended.partner.is_none()
                && !retries.failed_handshakes.is_multiple_of(addresses) =>
            {
                retries.next = NextCall::At(store.uptime())
            }
            Some(_) if calls_again => self.retry_later(store, ended.channel, link),
            Some(_) => {}
            None if sends => retries.next = NextCall::WhenFed,
            None => retries.next = NextCall::WhenCalled,
        }
    }

    fn retry_later(&mut self, store: &mut Store, id: ChannelId, link: LinkId) {
        let channel = store.catalog().channel(id);
        let retries = &mut self.run(link).retries;
        if let Some(wait) = retries.next_wait(&channel) {
            retries.next = NextCall::At(store.uptime() + wait);
        } else {
            retries.next = NextCall::Never;
            let why = format!(
                "It has used up SHORTRTY and LONGRTY. Fix the cause, and run START {channel}."
            );
            announce_stop(store, id, &why);
        }
    }

    /// Answers another broker's `Join`. None means that a sender will call its requester back.
    pub fn answer_call(
        &mut self,
        store: &mut Store,
        join: &Join,
        address: String,
        peer: Peer,
    ) -> Result<Option<ConnectionId>, Refusal> {
        if let Err(why) = check_name(&join.qmgr) {
            return Err(Refusal::new(
                Reason::PROTOCOL_ERROR,
                format!(
                    "{} is not a queue manager's name: {why}.",
                    Quoted(&join.qmgr)
                ),
            ));
        }
        let channel = called_channel(store, &join.channel, join.intent)?;
        store.check_not_stopped(channel)?;
        let id = channel.id;
        if channel.object.kind == Kind::Sender {
            self.mark_started(store, id);
            return Ok(None);
        }
        let link = links::own_link(store, id);
        let role = self
            .role_of(store, id)
            .inspect_err(|why| self.run(link).note_error(store, id, why))?;
        Ok(Some(self.begin_connection(
            store,
            id,
            Some(join),
            peer,
            address,
            role,
        )))
    }

    pub(super) fn mark_started(&mut self, store: &mut Store, channel: ChannelId) {
        let link = links::own_link(store, channel);
        links::change_link(store, link, |state| state.desired = DesiredState::Started);
        self.run(link).retries = Retries::default();
        self.due.insert(Due::Channel(channel));
    }
}
