//! Opening a queue: from a name to the queue behind it, by way of an alias or a model.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::limits::MAX_NAME;
use keelmq_protocol::{Address, Quoted, Reason, Refusal, check_name};

use super::readers::Want;
use super::state::Object;
use super::{Call, ConnectionId, Engine, in_mqsc};
use crate::journal::{Id, Record};
use crate::objects::{Attributes, DEFAULT_MODEL, Kind, Namespace, Value};

const DEFAULT_DYNAMIC_NAME: &str = "AMQ.*";
/// The hexadecimal digits that replace the `*` of a dynamic name.
const UNIQUE_ENDING: usize = 16;

/// The objects that a name leads through.
#[derive(Debug, Clone, Copy)]
pub(super) struct Path {
    pub alias: Option<Id>,
    pub queue: Id,
}

impl Path {
    /// The first gives the defaults, and any may inhibit.
    pub fn objects(self) -> impl Iterator<Item = Id> {
        self.alias.into_iter().chain([self.queue])
    }

    pub fn first(self) -> Id {
        self.alias.unwrap_or(self.queue)
    }
}

#[derive(Debug)]
pub(super) struct Handle {
    pub path: Path,
    /// Whether it made the temporary queue, which then ends with it.
    owns_queue: bool,
    pub produces: bool,
    pub reads: bool,
    /// The number of the last put that it stored.
    pub last_stored: u64,
    pub readers: BTreeSet<u64>,
}

/// Who uses an object. None of it survives a restart.
#[derive(Debug, Default)]
pub(super) struct Activity {
    pub openers: BTreeSet<(ConnectionId, u32)>,
    pub producing_handles: u64,
    pub reading_handles: u64,
    pub readers: u64,
    /// Readers that can take a message now, by what they want and then by their turn.
    pub waiting: BTreeMap<(Want, u64), Call>,
    pub expired: u64,
}

impl Engine {
    /// Returns the name by which others reach the queue.
    pub(super) fn open(
        &mut self,
        connection: ConnectionId,
        handle: u32,
        address: &Address,
        dynamic_name: Option<&str>,
        producer: bool,
    ) -> Result<String, Refusal> {
        let (handles, limit) =
            (&self.connections[&connection].handles, self.state.catalog.qmgr().rules.max_handles);
        if handles.contains_key(&handle) {
            return Err(Refusal::new(
                Reason::HOBJ_ERROR,
                format!("Handle {handle} is open already. Choose another number."),
            ));
        }
        if handles.len() as u64 >= limit {
            let text = format!(
                "This connection has {} queues open, and the queue manager has MAXHANDS({limit}). \
                 Close some, or raise it with ALTER QMGR MAXHANDS(n).",
                handles.len()
            );
            return Err(Refusal::new(Reason::HANDLE_NOT_AVAILABLE, text));
        }
        let named = self.look_up(connection, address)?;
        let from_model = named.kind == Kind::ModelQueue;
        let path = match dynamic_name {
            _ if from_model => {
                self.make_from_model(connection, named.id, dynamic_name.unwrap_or(DEFAULT_DYNAMIC_NAME))?
            }
            Some(_) => {
                let text = format!("{named} is not a model, so no queue can be made from it. Name a QMODEL.");
                return Err(Refusal::new(Reason::OBJECT_TYPE_ERROR, text));
            }
            None => self.path_from(named)?,
        };
        let owns_queue = from_model && self.state.catalog[path.queue].rules.temporary;
        let opened = Handle {
            path,
            owns_queue,
            produces: producer,
            reads: false,
            last_stored: 0,
            readers: BTreeSet::new(),
        };
        self.connection(connection).handles.insert(handle, Ok(opened));
        path.objects().for_each(|object| _ = self.activity_of(object).openers.insert((connection, handle)));
        self.activity_of(path.queue).producing_handles += u64::from(producer);
        self.depends_on = self.state.catalog.changed_at;
        Ok(self.state.catalog[path.first()].name.clone())
    }

    pub(super) fn close(&mut self, connection: ConnectionId, handle: u32) -> Result<(), Refusal> {
        let closed = Refusal::new(Reason::HOBJ_ERROR, format!("Handle {handle} was closed."));
        let owned = self.break_handle(connection, handle, &closed).filter(|handle| handle.owns_queue);
        self.connection(connection).handles.remove(&handle).map(drop).ok_or_else(|| not_open(handle))?;
        if let Some(Handle { path, .. }) = owned {
            let text = format!(
                "{} was temporary, and the client that made it has closed it.",
                self.state.catalog[path.queue]
            );
            self.break_handles_of(path.queue, &Refusal::new(Reason::Q_DELETED, text));
            self.remove_object(path.queue);
        }
        Ok(())
    }

    pub(super) fn break_handles_of(&mut self, object: Id, why: &Refusal) {
        for (connection, handle) in self.activity_of(object).openers.clone() {
            // The owner of a temporary queue keeps it, or nothing would end the queue.
            let owns = self.handle_of(connection, handle).is_ok_and(|handle| handle.owns_queue);
            if !owns {
                self.break_handle(connection, handle, why);
            }
        }
    }

    /// Ends a handle's readers, and makes every later use of it fail with `why`.
    fn break_handle(&mut self, connection: ConnectionId, handle: u32, why: &Refusal) -> Option<Handle> {
        for number in self.handle_of(connection, handle).ok()?.readers.clone() {
            self.fail_reader(Call { connection, number }, why.clone());
        }
        let broken = self.connection(connection).handles.insert(handle, Err(why.clone()))?.ok()?;
        broken
            .path
            .objects()
            .for_each(|object| _ = self.activity_of(object).openers.remove(&(connection, handle)));
        let activity = self.activity_of(broken.path.queue);
        activity.producing_handles -= u64::from(broken.produces);
        activity.reading_handles -= u64::from(broken.reads);
        Some(broken)
    }

    pub(super) fn remove_object(&mut self, object: Id) {
        self.activity.remove(&object);
        self.record(Record::Delete { object }, self.state.catalog[object].logged.is_some());
    }

    pub(super) fn handle_of(
        &mut self,
        connection: ConnectionId,
        handle: u32,
    ) -> Result<&mut Handle, Refusal> {
        let entry = self.connection(connection).handles.get_mut(&handle).ok_or_else(|| not_open(handle))?;
        entry.as_mut().map_err(|broken| broken.clone())
    }

    pub(super) fn activity_of(&mut self, object: Id) -> &mut Activity {
        self.activity.entry(object).or_default()
    }

    /// Finds the object that a client names, if the client may use it.
    pub(super) fn look_up(&self, connection: ConnectionId, address: &Address) -> Result<&Object, Refusal> {
        let (name, qmgr) = (&address.queue, &self.state.catalog.qmgr().name);
        if let Some(other) = address.qmgr.as_ref().filter(|named| *named != qmgr) {
            let text = format!("This is queue manager {qmgr}, and it has no route to {}.", Quoted(other));
            return Err(Refusal::new(Reason::UNKNOWN_REMOTE_Q_MGR, text));
        }
        if name != DEFAULT_MODEL {
            self.check_not_reserved(connection, name)?;
        }
        self.find(Namespace::Queue, name)
    }

    fn check_not_reserved(&self, connection: ConnectionId, name: &str) -> Result<(), Refusal> {
        if name.starts_with("SYSTEM.") && !self.connections[&connection].peer.administers {
            let text = format!(
                "Queue {} is the queue manager's own, and only an administrator may use it. \
                 Connect through the Unix socket as root or as the broker's user.",
                Quoted(name)
            );
            return Err(Refusal::new(Reason::NOT_AUTHORIZED, text));
        }
        Ok(())
    }

    /// Finds an object, or says why the name leads nowhere.
    pub fn find(&self, namespace: Namespace, name: &str) -> Result<&Object, Refusal> {
        let catalog = &self.state.catalog;
        catalog.find(namespace, name).ok_or_else(|| {
            let twin = catalog.starting_with(namespace, "").find(|object| object.name.eq_ignore_ascii_case(name));
            let remedy = match (check_name(name), twin) {
                (Err(why), _) => format!("That cannot be a name: {why}."),
                (_, Some(twin)) => format!(
                    "There is a {twin}, which differs only in case. MQSC folds a name to capitals unless it is in quotes."
                ),
                _ => format!("Check the name, or make it with DEFINE QLOCAL({}).", in_mqsc(name)),
            };
            let text = format!("{} has no {} {}. {remedy}", catalog.qmgr().name, namespace.noun(), Quoted(name));
            Refusal::new(Reason::UNKNOWN_OBJECT_NAME, text)
        })
    }

    pub(super) fn path_from(&self, named: &Object) -> Result<Path, Refusal> {
        match named.kind {
            Kind::LocalQueue => Ok(Path { alias: None, queue: named.id }),
            Kind::AliasQueue => {
                let name = named.attributes.text("TARGET");
                let remedy = format!("ALTER {named} TARGET(name)");
                match self.state.catalog.find(Namespace::Queue, name) {
                    Some(target) if target.kind == Kind::LocalQueue => {
                        Ok(Path { alias: Some(named.id), queue: target.id })
                    }
                    Some(target) => {
                        let text = format!(
                            "{named} points to {target}, which holds no messages. Name a local queue with {remedy}."
                        );
                        Err(Refusal::new(Reason::ALIAS_BASE_Q_TYPE_ERROR, text))
                    }
                    None => {
                        let text = format!(
                            "{named} has TARGET({}), and there is no such queue. Define it, or use {remedy}.",
                            Quoted(name)
                        );
                        Err(Refusal::new(Reason::UNKNOWN_ALIAS_BASE_Q, text))
                    }
                }
            }
            _ => {
                let text = format!("{named} holds no messages. Open it to make a queue from it.");
                Err(Refusal::new(Reason::OBJECT_TYPE_ERROR, text))
            }
        }
    }

    fn make_from_model(
        &mut self,
        connection: ConnectionId,
        model: Id,
        pattern: &str,
    ) -> Result<Path, Refusal> {
        self.check_not_reserved(connection, pattern)?;
        let id = self.state.take_ids(1);
        // The session keeps a late reply from finding a queue of the same name after a restart.
        let unique = u128::from_le_bytes(self.connections[&connection].session.0) as u64 ^ id.0;
        let name = pattern
            .strip_suffix('*')
            .map_or_else(|| pattern.to_owned(), |stem| format!("{stem}{unique:0UNIQUE_ENDING$X}"));
        if let Err(why) = check_name(&name) {
            let stem = MAX_NAME - UNIQUE_ENDING;
            let text = format!(
                "{} cannot name the new queue: {why}. Up to {stem} characters may come before a *.",
                Quoted(pattern)
            );
            return Err(Refusal::new(Reason::OBJECT_NAME_ERROR, text));
        }
        if let Some(taken) = self.state.catalog.find(Namespace::Queue, &name) {
            let text =
                format!("{taken} exists already. Open it, or end the new name with * to get a unique one.");
            return Err(Refusal::new(Reason::OBJECT_ALREADY_EXISTS, text));
        }
        self.check_room_for_object()?;
        let model = &self.state.catalog[model].attributes;
        let mut attributes = Attributes::defaults(Kind::LocalQueue);
        attributes.adopt(Kind::LocalQueue, model);
        attributes.set("DEFTYPE", Value::Text(model.text("DEFTYPE").to_owned()));
        self.store_object(Object::new(id, Kind::LocalQueue, name, attributes, None));
        Ok(Path { alias: None, queue: id })
    }
}

fn not_open(handle: u32) -> Refusal {
    Refusal::new(Reason::HOBJ_ERROR, format!("Handle {handle} is not open. Open the queue first."))
}
