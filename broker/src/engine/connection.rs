//! What one client holds, and what becomes of it when the client goes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelmq_protocol::{Refusal, SessionId};

use super::handles::Handle;
use super::put::LongPut;
use super::readers::Reader;
use super::units::{Held, OpenUnit};
use super::{Call, Engine};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(u64);

/// Who is at the other end.
#[derive(Debug, Clone)]
pub struct Peer {
    /// Empty if nothing identifies the client.
    pub user: Arc<str>,
    pub administers: bool,
}

/// Why a connection ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    /// The client closed, died or broke the protocol. A message in its hands may be the cause.
    ClientLeft,
    /// No message is to blame, so no backout count rises.
    BrokerStops,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub peer: Peer,
    pub session: SessionId,
    pub last_number: u64,
    /// A handle that a command broke keeps the reason until it is closed.
    pub handles: BTreeMap<u32, Result<Handle, Refusal>>,
    /// Consumers and waiting gets, by the number of the request that began them.
    pub readers: BTreeMap<u64, Reader>,
    pub held: BTreeMap<u64, Held>,
    pub last_delivery: u64,
    pub units: BTreeMap<u64, OpenUnit>,
    pub long_put: Option<LongPut>,
    pub logged_a_body: bool,
}

impl Engine {
    /// `session` must be random: message ids are made from it.
    pub fn connect(&mut self, peer: Peer, session: SessionId) -> ConnectionId {
        self.last_connection += 1;
        let connection = Connection {
            peer,
            session,
            last_number: 0,
            handles: BTreeMap::new(),
            readers: BTreeMap::new(),
            held: BTreeMap::new(),
            last_delivery: 0,
            units: BTreeMap::new(),
            long_put: None,
            logged_a_body: false,
        };
        self.connections.insert(ConnectionId(self.last_connection), connection);
        ConnectionId(self.last_connection)
    }

    /// Rolls back what is open, and returns what is held.
    ///
    /// A consumer works on its oldest delivery, and has the rest in a buffer. So only the oldest is
    /// counted as backed out, and messages that nobody saw are not taken for poison.
    pub fn disconnect(&mut self, id: ConnectionId, parting: Parting) {
        let blame = parting == Parting::ClientLeft;
        self.abandon_long_put(id);
        while let Some((&number, _)) = self.connection(id).readers.first_key_value() {
            self.remove_reader(Call { connection: id, number });
        }
        while let Some((&unit, _)) = self.connection(id).units.first_key_value() {
            self.roll_back(id, unit, blame);
        }
        let mut blamed_readers = BTreeSet::new();
        for held in std::mem::take(&mut self.connection(id).held).into_values() {
            self.release(held.message, blame && blamed_readers.insert(held.reader));
        }
        while let Some((&handle, _)) = self.connection(id).handles.first_key_value() {
            self.close(id, handle).expect("the handle is open");
        }
        self.connections.remove(&id);
        self.dispatch();
    }

    pub(super) fn connection(&mut self, id: ConnectionId) -> &mut Connection {
        self.connections.get_mut(&id).expect("the driver uses only connections that it has not ended")
    }
}
