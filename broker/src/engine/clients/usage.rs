//! Which clients use each object. None of it survives a restart.

use std::collections::BTreeSet;

use foldhash::HashMap;
use keelmq_protocol::{Reason, Refusal};

use super::Handle;
use crate::engine::api::ConnectionId;
use crate::engine::store::Store;
use crate::ids::{ChannelId, ObjectId};
use crate::objects::Object;

#[derive(Debug, Default)]
struct ObjectUsage {
    /// The handles whose routes lead through it.
    openers: BTreeSet<(ConnectionId, u32)>,
    producing_handles: u64,
    reading_handles: u64,
}

#[derive(Debug, Default)]
pub struct Usage {
    by_object: HashMap<ObjectId, ObjectUsage>,
    by_channel: HashMap<ChannelId, BTreeSet<ConnectionId>>,
}

impl Usage {
    pub fn openers(
        &self,
        object: impl Into<ObjectId>,
    ) -> impl Iterator<Item = (ConnectionId, u32)> {
        self.by_object
            .get(&object.into())
            .into_iter()
            .flat_map(|usage| &usage.openers)
            .copied()
    }

    pub fn open_handles(&self, object: ObjectId) -> usize {
        self.by_object
            .get(&object)
            .map_or(0, |usage| usage.openers.len())
    }

    pub fn producing_handles(&self, queue: impl Into<ObjectId>) -> u64 {
        self.by_object
            .get(&queue.into())
            .map_or(0, |usage| usage.producing_handles)
    }

    pub fn reading_handles(&self, queue: impl Into<ObjectId>) -> u64 {
        self.by_object
            .get(&queue.into())
            .map_or(0, |usage| usage.reading_handles)
    }

    pub fn clients_of(&self, channel: ChannelId) -> impl Iterator<Item = ConnectionId> {
        self.by_channel.get(&channel).into_iter().flatten().copied()
    }

    pub fn client_count(&self, channel: ChannelId) -> u64 {
        self.by_channel
            .get(&channel)
            .map_or(0, |clients| clients.len() as u64)
    }

    /// Refuses an object that is open, or a queue whose messages are not all settled.
    pub fn check_idle(&self, store: &Store, object: &Object) -> Result<(), Refusal> {
        let handles = self.open_handles(object.id);
        let contents = object.as_queue().map(|queue| store.state().queue(queue.id));
        let text = if handles > 0 {
            format!(
                "{object} is open. Stop the applications that use it first. DISPLAY CONN(*) TYPE(HANDLE) names them."
            )
        } else if contents.is_some_and(|queue| queue.uncommitted() + queue.depths().held > 0) {
            format!(
                "{object} has messages that a client holds or has not committed, or that a channel has in doubt. Wait until they are settled."
            )
        } else {
            return Ok(());
        };
        Err(Refusal::new(Reason::OBJECT_IN_USE, text))
    }

    pub(super) fn add_client(&mut self, channel: ChannelId, connection: ConnectionId) {
        self.by_channel
            .entry(channel)
            .or_default()
            .insert(connection);
    }

    pub(super) fn remove_client(&mut self, channel: ChannelId, connection: ConnectionId) {
        if let Some(clients) = self.by_channel.get_mut(&channel)
            && clients.remove(&connection)
            && clients.is_empty()
        {
            self.by_channel.remove(&channel);
        }
    }

    fn of(&mut self, object: ObjectId) -> &mut ObjectUsage {
        self.by_object.entry(object).or_default()
    }

    pub(super) fn add_handle(&mut self, connection: ConnectionId, number: u32, handle: &Handle) {
        for object in handle.route.objects() {
            self.of(object).openers.insert((connection, number));
        }
        self.of(handle.route.last()).producing_handles += u64::from(handle.produces);
    }

    pub(super) fn remove_handle(&mut self, connection: ConnectionId, number: u32, handle: &Handle) {
        let usage = self.of(handle.route.last());
        usage.producing_handles -= u64::from(handle.produces);
        usage.reading_handles -= u64::from(handle.reads);
        for object in handle.route.objects() {
            let openers = &mut self.of(object).openers;
            openers.remove(&(connection, number));
            if openers.is_empty() {
                self.by_object.remove(&object);
            }
        }
    }

    pub(super) fn note_producing(&mut self, handle: &mut Handle) {
        if !handle.produces {
            handle.produces = true;
            self.of(handle.route.last()).producing_handles += 1;
        }
    }

    pub(super) fn note_reading(&mut self, handle: &mut Handle) {
        handle.reads = true;
        self.of(handle.route.last()).reading_handles += 1;
    }
}
