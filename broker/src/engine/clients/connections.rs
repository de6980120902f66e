//! How a client's connection begins, and what becomes of all that it holds when it ends.

use std::collections::BTreeMap;

use keelmq_protocol::limits::MAX_BODY;
use keelmq_protocol::{Continuity, Quoted, Reason, Refusal, Ticket};

use super::{Clients, Connection, Services};
use crate::engine::access::Peer;
use crate::engine::api::{Connected, ConnectionId, DisconnectReason, Event, Reply};
use crate::engine::store::{Durable, Store};
use crate::ids::ChannelId;
use crate::objects::{ChannelDef, DEFAULT_CLIENT_CHANNEL, Kind};

impl Clients {
    /// `ticket` must be random, and is used unless a session is resumed. The reply goes under `number`.
    pub fn connect(
        &mut self,
        services: &mut Services,
        peer: Peer,
        ticket: Ticket,
        channel: Option<&str>,
        continuity: &Continuity,
        number: u64,
    ) -> Result<(ConnectionId, Connected), Refusal> {
        let mut resumed = None;
        let mut last_delivery = 0;
        if let Continuity::Resume(resumption) = continuity {
            resumed = self
                .sessions
                .find(services.store, &peer, resumption)?
                .map(|session| (session, resumption));
            last_delivery = resumption.last_delivery.min(u64::MAX / 2);
        }
        // The old connection goes first, or it would count against MAXINST.
        if let Some(old) = resumed.and_then(|(session, _)| self.sessions.connection_of(session)) {
            let why = Refusal::new(
                Reason::HCONN_ERROR,
                "A newer connection has taken this one's session.",
            );
            self.fence(services, old, why, DisconnectReason::ClientLeft);
        }
        let store = &mut *services.store;
        let channel = self.admit_to_channel(store, &peer, channel)?;
        let id = store.env.new_connection_id();
        let (attachment, ticket) = match (resumed, continuity) {
            (Some((session, resumption)), _) => (
                Some(self.sessions.resume(id, session, resumption.sent_through)),
                resumption.ticket,
            ),
            (None, Continuity::None) => (None, ticket),
            (None, _) => (Some(self.sessions.begin(store, id, &peer, ticket)), ticket),
        };
        let connection = Connection {
            id,
            peer,
            session_id: ticket.session,
            attachment,
            fenced: None,
            channel,
            last_number: 0,
            handles: BTreeMap::new(),
            units: Default::default(),
            long_put: None,
            streams: BTreeMap::new(),
        };
        self.connections.insert(id, connection);
        if let Some(channel) = channel {
            self.usage.add_client(channel, id);
        }
        services.dispatcher.connect(id, channel, last_delivery);

        let channel = channel.map(|channel| store.catalog().channel(channel));
        let connected = Connected {
            ticket,
            max_length: channel.map_or(MAX_BODY, |channel| {
                store.catalog().max_length_of(channel) as u32
            }),
            max_heartbeat: channel.and_then(|channel| channel.heartbeat),
        };
        // A client may count on its session once it has the ticket.
        let after = if attachment.is_some() {
            store.log_end()
        } else {
            store.synced_to()
        };
        store.send(
            id,
            Durable::after(
                after,
                Event::Reply {
                    number,
                    reply: Reply::Connected(Box::new(connected)),
                },
            ),
        );
        store.send(id, Durable::after(after, Event::Resume));
        Ok((id, connected))
    }

    fn admit_to_channel(
        &self,
        store: &Store,
        peer: &Peer,
        named: Option<&str>,
    ) -> Result<Option<ChannelId>, Refusal> {
        let found = store
            .catalog()
            .lookup_channel(named.unwrap_or(DEFAULT_CLIENT_CHANNEL));
        let Some(channel) = found.filter(|channel| channel.object.kind == Kind::ServerConnection)
        else {
            let Some(name) = named else { return Ok(None) };
            let text = format!(
                "{} has no client channel {}. Make it with DEFINE CHANNEL and CHLTYPE(SVRCONN).",
                store.qmgr().name,
                Quoted(name)
            );
            return Err(Refusal::new(Reason::UNKNOWN_CHANNEL_NAME, text));
        };
        // No setting of the default channel may lock out the administrator who could change it.
        if peer.administers && peer.address.is_none() && named.is_none() {
            return Ok(None);
        }
        channel.object.check_built()?;
        store.check_not_stopped(channel)?;
        self.check_instances(channel, peer)?;
        Ok(Some(channel.id))
    }

    fn check_instances(&self, channel: ChannelDef, peer: &Peer) -> Result<(), Refusal> {
        let clients = self.usage.client_count(channel.id);
        let from_same_address = || {
            self.usage
                .clients_of(channel.id)
                .filter(|client| self.connections[client].peer.address == peer.address)
                .count() as u64
        };
        let per_address = channel.max_clients_per_address;
        let text = if clients >= per_address && from_same_address() >= per_address {
            format!(
                "{channel} has MAXINSTC({per_address}), and so many clients from this address. Try again later, or raise it."
            )
        } else if clients >= channel.max_clients {
            format!(
                "{channel} has {clients} clients, and MAXINST({}). Try again later, or raise it with ALTER {} MAXINST(n).",
                channel.max_clients,
                channel.object.in_alter()
            )
        } else {
            return Ok(());
        };
        Err(Refusal::new(Reason::CHANNEL_NOT_AVAILABLE, text))
    }

    pub fn disconnect(
        &mut self,
        services: &mut Services,
        id: ConnectionId,
        reason: DisconnectReason,
    ) {
        self.release_all(services, id, reason);
        self.connections.remove(&id);
        services.dispatcher.disconnect(id);
    }

    /// Takes away all that a connection holds and tells its task to close it. Every later call is refused.
    pub fn fence(
        &mut self,
        services: &mut Services,
        id: ConnectionId,
        why: Refusal,
        reason: DisconnectReason,
    ) {
        self.release_all(services, id, reason);
        self.connection(id).fenced = Some(why.clone());
        services
            .store
            .send(id, Durable::at_once(Event::Close(Some(why))));
    }

    pub fn has_abandoned_units(&self) -> bool {
        !self.abandoned_units.is_empty()
    }

    pub fn continue_rollbacks(&mut self, store: &mut Store) {
        self.abandoned_units.roll_back_some(store);
    }

    /// Rolls back what is open, returns what is held, and closes the handles.
    fn release_all(&mut self, services: &mut Services, id: ConnectionId, reason: DisconnectReason) {
        let Services {
            store, dispatcher, ..
        } = services;
        let blames_messages = reason != DisconnectReason::BrokerStops;
        if let Some(attachment) = self.connection(id).attachment.take() {
            self.sessions.detach(store, attachment, reason);
        }
        self.stop_awaiting_index(store, id);
        store.release_space(id);
        dispatcher.remove_readers(store, id);
        let (connection, usage) = self.connection_and_usage(id);
        if let Some(long) = connection.long_put.take() {
            store.drop_body_if_unused(long.body);
        }
        while let Some((&stream, _)) = connection.streams.first_key_value() {
            connection.abort_stream(store, stream);
        }
        if let Some(channel) = connection.channel.take() {
            usage.remove_client(channel, id);
        }
        let mut units = std::mem::take(&mut connection.units);
        units.roll_back_all(store, blames_messages, &mut self.abandoned_units);
        let read = self
            .connection(id)
            .handles
            .values()
            .flatten()
            .filter(|handle| handle.reads);
        dispatcher.return_all(
            store,
            id,
            read.filter_map(|handle| handle.route.queue()).collect(),
            reason,
        );
        while let Some((&handle, _)) = self.connection(id).handles.first_key_value() {
            _ = self.close(services, id, handle);
        }
    }
}
