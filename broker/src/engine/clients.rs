//! Clients' connections, with their handles, units of work and sessions.

mod connections;
mod handles;
mod long_puts;
mod operations;
mod prepared;
mod puts;
mod sessions;
mod subscriptions;
mod units;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use keelmq_protocol::{Quoted, Reason, Refusal, SessionId};
use long_puts::{LongPut, Stream};
pub use prepared::resolve_for_operator;
use sessions::{Attachment, SessionCall, Sessions};
pub use subscriptions::delete_subscription;
use units::OpenUnits;
pub use usage::Usage;

use super::access::{Access, Peer};
use super::api::{Call, ConnectionId, Reply};
use super::dispatch::Dispatcher;
use super::routing::Route;
use super::store::{Durable, SelectionId, Store};
use crate::ids::{ChannelId, Id};
use crate::objects::{Object, Rights};
use crate::selector::Expression;

/// The parts below the clients.
pub struct Services<'a> {
    pub store: &'a mut Store,
    pub access: &'a mut Access,
    pub dispatcher: &'a mut Dispatcher,
}

/// The outcome of an operation. None means that its reply comes later, or has gone already.
pub type Answer = Result<Option<Durable<Reply>>, Refusal>;

pub fn send_answer(store: &mut Store, call: Call, answer: Answer) {
    match answer {
        Ok(Some(reply)) => store.reply(call, reply),
        Ok(None) => {}
        // A refusal can rest on anybody's record: a put that filled the queue, or a unit that took the id.
        Err(refusal) => store.refuse(call, store.when_synced(refusal)),
    }
}

#[derive(Debug)]
pub struct Clients {
    connections: HashMap<ConnectionId, Connection>,
    sessions: Sessions,
    usage: Usage,
    /// Connections whose next operation waits for the index by message id.
    awaiting_index: BTreeSet<ConnectionId>,
    abandoned_units: units::AbandonedUnits,
}

#[derive(Debug)]
pub struct Connection {
    id: ConnectionId,
    peer: Peer,
    /// It begins the ids of the messages that the client puts.
    session_id: SessionId,
    /// None if the client will not come back.
    attachment: Option<Attachment>,
    /// Set once a newer connection has its session. It then holds nothing, and may do nothing.
    fenced: Option<Refusal>,
    /// Its SVRCONN, unless the supplied one is gone.
    channel: Option<ChannelId>,
    last_number: u64,
    /// A handle that a command broke keeps the reason until it is closed.
    handles: BTreeMap<u32, Result<Handle, Refusal>>,
    units: OpenUnits,
    long_put: Option<LongPut>,
    /// By the client's numbers for them. One that was refused keeps the reason until its last part.
    streams: BTreeMap<u32, Result<Stream, Refusal>>,
}

#[derive(Debug)]
struct Handle {
    route: Route,
    /// Whether it made the temporary queue, which then ends with it.
    owns_queue: bool,
    /// The epoch of the rights at its last check, and what it could do then.
    rights: Option<(u64, Rights)>,
    produces: bool,
    reads: bool,
    browses: bool,
    selector: Option<Arc<Expression>>,
    /// The index of that selector's matches, from the handle's first use of it.
    selection: Option<SelectionId>,
    /// The number of the last put that it stored.
    last_stored: u64,
}

/// What a handle has been used for.
#[derive(Debug, Clone, Copy)]
pub struct HandleUsage {
    pub produces: bool,
    pub reads: bool,
    pub browses: bool,
}

impl Clients {
    pub fn after_restart(store: &mut Store) -> Self {
        Self {
            connections: HashMap::default(),
            sessions: Sessions::after_restart(store),
            usage: Usage::default(),
            awaiting_index: BTreeSet::new(),
            abandoned_units: Default::default(),
        }
    }

    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    pub fn connections(&self) -> impl ExactSizeIterator<Item = &Connection> {
        self.connections.values()
    }

    /// None if it has ended.
    pub fn get(&self, connection: ConnectionId) -> Option<&Connection> {
        self.connections.get(&connection)
    }

    /// Says who has an object open, for a refusal. None if nobody has.
    pub fn describe_holders(&self, object: &Object) -> Option<String> {
        const NAMED: usize = 3;
        let count = self.usage.open_handles(object.id);
        let mut holders: Vec<ConnectionId> =
            self.usage.openers(object.id).map(|(id, _)| id).collect();
        holders.dedup();
        let describe = |id: &ConnectionId| {
            let peer = &self.connections[id].peer;
            let process = peer
                .process
                .map(|pid| format!(", PID {pid}"))
                .unwrap_or_default();
            format!("{} ({peer}{process}, CONN {id})", Quoted(&peer.application))
        };
        let mut names = holders
            .iter()
            .take(NAMED)
            .map(describe)
            .collect::<Vec<_>>()
            .join(" and ");
        if holders.len() > NAMED {
            names += &format!(" and {} more", holders.len() - NAMED);
        }
        let handles = if count == 1 { "handle" } else { "handles" };
        (count > 0).then(|| format!("{object} is open in {count} {handles}, of {names}"))
    }

    /// Refuses an object that is open, or a queue whose messages are not all settled.
    pub fn check_idle(&self, store: &Store, object: &Object) -> Result<(), Refusal> {
        match self.describe_holders(object) {
            Some(holders) => Err(Refusal::new(
                Reason::OBJECT_IN_USE,
                format!(
                    "{holders}. Stop the applications that use it first, or end their connections with STOP CONN."
                ),
            )),
            None => self.usage.check_idle(store, object),
        }
    }

    /// Ends the sessions whose clients have been away for too long, and sets the timer for the next.
    pub fn end_old_sessions(&mut self, store: &mut Store) {
        self.sessions.end_old(store);
    }

    fn connection(&mut self, id: ConnectionId) -> &mut Connection {
        self.connection_and_usage(id).0
    }

    fn connection_and_usage(&mut self, id: ConnectionId) -> (&mut Connection, &mut Usage) {
        (
            self.connections
                .get_mut(&id)
                .expect("the driver uses only connections that it has not ended"),
            &mut self.usage,
        )
    }
}

impl Connection {
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    pub fn channel(&self) -> Option<ChannelId> {
        self.channel
    }

    /// With their numbers.
    pub fn open_handles(&self) -> impl Iterator<Item = (u32, &Route, HandleUsage)> {
        self.handles.iter().filter_map(|(number, handle)| {
            let &Handle {
                ref route,
                produces,
                reads,
                browses,
                ..
            } = handle.as_ref().ok()?;
            Some((
                *number,
                route,
                HandleUsage {
                    produces,
                    reads,
                    browses,
                },
            ))
        })
    }

    /// An id from the moment at which its oldest open unit of work began.
    pub fn oldest_unit(&self) -> Option<Id> {
        self.units.oldest()
    }

    /// Whether it is sending a long body that is still wanted.
    pub fn expects_body(&self) -> bool {
        self.long_put.is_some() || self.streams.values().any(Result::is_ok)
    }

    fn session_call(&self, number: u64) -> SessionCall {
        SessionCall {
            attachment: self.attachment,
            number,
        }
    }
}
