//! Handles: opening and closing a queue or a topic, and making a queue from a model.

use std::collections::BTreeSet;

use keelmq_protocol::limits::MAX_NAME;
use keelmq_protocol::{Address, Quoted, Reason, Refusal, Selector, check_name};

use super::usage::Usage;
use super::{Clients, Connection, Handle, Services};
use crate::engine::api::{ConnectionId, Reply, Subscribed};
use crate::engine::dispatch::ReadHandle;
use crate::engine::routing::{self, Route};
use crate::engine::store::{Durable, Store, Wanted, Write};
use crate::ids::{ChannelId, ObjectId, QueueId};
use crate::objects::{Config, Kind, Namespace, Object, Rights};

const DEFAULT_DYNAMIC_NAME: &str = "AMQ.*";
/// The hexadecimal digits that replace the `*` of a dynamic name.
const UNIQUE_ENDING: usize = 16;
/// The most refused opens that a connection remembers beyond MAXHANDS.
const MAX_KEPT_REFUSALS: u64 = 1024;

fn not_open(handle: u32) -> Refusal {
    Refusal::new(
        Reason::HOBJ_ERROR,
        format!("Handle {handle} is not open. Open the queue first."),
    )
}

impl Handle {
    pub(super) fn new(route: Route, owns_queue: bool) -> Self {
        Self {
            route,
            owns_queue,
            rights: None,
            produces: false,
            reads: false,
            browses: false,
            selector: None,
            selection: None,
            last_stored: 0,
        }
    }

    /// Which messages its readers take.
    pub(super) fn wanted(&mut self, store: &mut Store, queue: QueueId) -> Result<Wanted, Refusal> {
        let Some(selector) = &self.selector else {
            return Ok(Wanted::ANY);
        };
        if let Some(id) = selector.only_correl_id() {
            return Ok(Wanted::Ids(Selector {
                message_id: None,
                correl_id: Some(id),
            }));
        }
        let selection = match self.selection {
            Some(selection) => selection,
            None => store.acquire_selection(queue, selector)?,
        };
        self.selection = Some(selection);
        Ok(Wanted::Selection(selection))
    }
}

/// A handle that is about to be added, and the name that its client is told.
pub(super) struct Opened {
    pub handle: Handle,
    pub name: String,
}

impl Opened {
    pub fn with_last_stored(mut self, number: u64) -> Self {
        self.handle.last_stored = number;
        self
    }
}

impl Connection {
    pub(super) fn handle(&mut self, number: u32) -> Result<&mut Handle, Refusal> {
        let entry = self
            .handles
            .get_mut(&number)
            .ok_or_else(|| not_open(number))?;
        entry.as_mut().map_err(|broken| broken.clone())
    }

    /// It costs one comparison while no right has changed.
    pub(super) fn authorised_handle(
        &mut self,
        services: &mut Services,
        number: u32,
        needed: Rights,
    ) -> Result<&mut Handle, Refusal> {
        let entry = self
            .handles
            .get_mut(&number)
            .ok_or_else(|| not_open(number))?;
        let handle = entry.as_mut().map_err(|broken| broken.clone())?;
        let Services { store, access, .. } = services;
        if !handle
            .rights
            .is_some_and(|(epoch, rights)| epoch == access.epoch() && rights.intersects(needed))
        {
            handle.rights = Some((
                access.epoch(),
                access.rights_on_route(store.catalog(), &self.peer, &handle.route),
            ));
            access.authorise_route(store, &self.peer, &handle.route, needed)?;
        }
        Ok(handle)
    }

    /// The queue of a handle whose messages may be got or looked at now.
    pub(super) fn readable_queue(
        &mut self,
        services: &mut Services,
        number: u32,
        needed: Rights,
    ) -> Result<QueueId, Refusal> {
        let handle = self.authorised_handle(services, number, needed)?;
        handle.browses |= needed == Rights::BROWSE;
        handle.route.readable_queue(services.store.catalog())
    }

    pub(super) fn check_new_handle(&self, store: &Store, number: u32) -> Result<(), Refusal> {
        if self.handles.contains_key(&number) {
            return Err(Refusal::new(
                Reason::HOBJ_ERROR,
                format!("Handle {number} is open already. Choose another number."),
            ));
        }
        let limit = store.qmgr().max_handles;
        if self.handles.len() as u64 >= limit {
            let text = format!(
                "This connection has {} queues open, and the queue manager has MAXHANDS({limit}). Close some, or raise it with ALTER QMGR MAXHANDS(n).",
                self.handles.len()
            );
            return Err(Refusal::new(Reason::HANDLE_NOT_AVAILABLE, text));
        }
        Ok(())
    }

    pub(super) fn add_handle(
        &mut self,
        store: &Store,
        usage: &mut Usage,
        number: u32,
        opened: Opened,
    ) -> Reply {
        let Opened { handle, name } = opened;
        let owns_queue = handle.owns_queue;
        let reply = match store.catalog()[handle.route.first()].as_subscription() {
            Some(subscription) => Reply::Subscribed(Box::new(Subscribed {
                queue: name,
                is_durable: !owns_queue,
                filter: subscription.filter.clone(),
                selector: subscription.selector_text.clone(),
            })),
            None => Reply::Opened { name, owns_queue },
        };
        usage.add_handle(self.id, number, &handle);
        self.handles.insert(number, Ok(handle));
        reply
    }

    /// For an open that gets no reply: each use of its handle then gives the cause.
    pub(super) fn keep_refusal(&mut self, store: &Store, number: u32, why: &Refusal) {
        if (self.handles.len() as u64) < store.qmgr().max_handles + MAX_KEPT_REFUSALS {
            self.handles
                .entry(number)
                .or_insert_with(|| Err(why.clone()));
        }
    }

    pub(super) fn open_queue(
        &self,
        services: &mut Services,
        address: &Address,
        dynamic_name: Option<&str>,
        producer: bool,
    ) -> Result<Opened, Refusal> {
        let catalog = services.store.catalog();
        let model = catalog
            .lookup(Namespace::Queue, &address.queue)
            .filter(|named| {
                named.kind == Kind::ModelQueue && routing::is_here(catalog, address.qmgr.as_deref())
            });
        let mut opened = match (model, dynamic_name) {
            (Some(model), _) => {
                let model = catalog.shared(model.id);
                self.make_from_model(
                    services,
                    &model,
                    dynamic_name.unwrap_or(DEFAULT_DYNAMIC_NAME),
                )?
            }
            (None, Some(_)) => {
                let text = format!(
                    "{} is not a model, so no queue can be made from it. Name a QMODEL.",
                    catalog.find(Namespace::Queue, &address.queue)?
                );
                return Err(Refusal::new(Reason::OBJECT_TYPE_ERROR, text));
            }
            (None, None) => Opened {
                handle: Handle::new(routing::resolve(catalog, address)?, false),
                name: address.queue.clone(),
            },
        };
        let needed = if producer {
            Rights::PUT
        } else {
            Rights::PUT | Rights::GET | Rights::BROWSE | Rights::INQ
        };
        services.access.authorise_route(
            services.store,
            &self.peer,
            &opened.handle.route,
            needed,
        )?;
        opened.handle.produces = producer;
        Ok(opened)
    }

    pub(super) fn open_topic(
        &self,
        services: &mut Services,
        topic: String,
    ) -> Result<Opened, Refusal> {
        let route = routing::resolve_topic(services.store.catalog(), &topic)?;
        services
            .access
            .authorise_route(services.store, &self.peer, &route, Rights::PUT)?;
        Ok(Opened {
            handle: Handle::new(route, false),
            name: topic,
        })
    }

    fn make_from_model(
        &self,
        services: &mut Services,
        model: &Object,
        pattern: &str,
    ) -> Result<Opened, Refusal> {
        let Services { store, access, .. } = services;
        access.authorise(
            store,
            &self.peer,
            Namespace::Queue,
            &model.name,
            Rights::PUT | Rights::GET,
        )?;
        if pattern.starts_with("SYSTEM.") {
            access.require_administrator(
                &mut store.env,
                &self.peer,
                "make a queue whose name starts with SYSTEM.",
            )?;
        }
        let id: ObjectId = store.new_id();
        // The session keeps a late reply from finding a queue of the same name after a restart.
        let unique = u128::from_le_bytes(self.session_id.0) as u64 ^ id.0;
        let name = match pattern.strip_suffix('*') {
            Some(stem) => format!("{stem}{unique:0UNIQUE_ENDING$X}"),
            None => pattern.to_owned(),
        };
        if let Err(why) = check_name(&name) {
            let text = format!(
                "{} cannot name the new queue: {why}. Up to {} characters may come before a *.",
                Quoted(pattern),
                MAX_NAME - UNIQUE_ENDING
            );
            return Err(Refusal::new(Reason::OBJECT_NAME_ERROR, text));
        }
        if let Some(taken) = store.catalog().lookup(Namespace::Queue, &name) {
            let text = format!(
                "{taken} exists already. Open it, or end the new name with * to get a unique one."
            );
            return Err(Refusal::new(Reason::OBJECT_ALREADY_EXISTS, text));
        }
        let is_temporary = matches!(
            model.config,
            Config::Model {
                makes_temporary_queues: true
            }
        );
        let object = Object::queue_from_model(id, name.clone(), model, is_temporary);
        store.check_space_for(&object, Write::NewData)?;
        store.define(&object);
        access.note_maker(id, self.peer.user.clone());
        let queue = object.as_queue().expect("a model makes a local queue");
        Ok(Opened {
            handle: Handle::new(Route::to(queue.id), is_temporary),
            name,
        })
    }
}

impl Clients {
    /// Checks a handle for a new get or consumer.
    pub fn read_handle(
        &mut self,
        services: &mut Services,
        connection: ConnectionId,
        number: u32,
    ) -> Result<ReadHandle, Refusal> {
        let (client, usage) = self.connection_and_usage(connection);
        let handle = client.authorised_handle(services, number, Rights::GET)?;
        let queue = services
            .store
            .queue(handle.route.readable_queue(services.store.catalog())?);
        services.dispatcher.check_room_for_reader(connection)?;
        if !handle.reads && !queue.is_shared && usage.reading_handles(queue.id) > 0 {
            let text = format!(
                "{queue} has NOSHARE, and another handle gets from it. Wait until that one closes, or use ALTER {queue} SHARE."
            );
            return Err(Refusal::new(Reason::OBJECT_IN_USE, text));
        }
        let queue = queue.id;
        let wanted = handle.wanted(services.store, queue)?;
        if !handle.reads {
            usage.note_reading(handle);
        }
        Ok(ReadHandle {
            number,
            queue,
            wanted,
            route: handle.route.clone(),
        })
    }

    pub(super) fn close(
        &mut self,
        services: &mut Services,
        connection: ConnectionId,
        number: u32,
    ) -> Result<Durable<()>, Refusal> {
        let closed = Refusal::new(Reason::HOBJ_ERROR, format!("Handle {number} was closed."));
        let handle = self.break_handle(services, connection, number, &closed);
        self.connection(connection)
            .handles
            .remove(&number)
            .map(drop)
            .ok_or_else(|| not_open(number))?;
        if let Some(Handle {
            route,
            owns_queue: true,
            ..
        }) = handle
            && !self.is_still_shared(services.store, route.first())
        {
            let text = format!(
                "{} was temporary, and the client that made it has closed it.",
                services.store.catalog()[route.last()]
            );
            self.break_handles_of(
                services,
                route.last(),
                &Refusal::new(Reason::Q_DELETED, text),
            );
            // With the queue goes the subscription that it served, if any.
            for object in route.objects() {
                services.store.delete(object);
            }
        }
        // Only temporary objects end here, and the log knows nothing of those.
        Ok(Durable::at_once(()))
    }

    /// A shared subscription that is not durable ends with the last of its handles.
    fn is_still_shared(&self, store: &Store, object: ObjectId) -> bool {
        store.catalog()[object].kind == Kind::Subscription && self.usage.open_handles(object) > 0
    }

    pub fn break_handles_of(&mut self, services: &mut Services, object: ObjectId, why: &Refusal) {
        for (connection, number) in self.usage.openers(object).collect::<Vec<_>>() {
            // The owner of a temporary queue keeps it, or nothing would end the queue.
            if !self
                .connection(connection)
                .handle(number)
                .is_ok_and(|handle| handle.owns_queue)
            {
                self.break_handle(services, connection, number, why);
            }
        }
    }

    /// Ends a handle's readers, and makes every later use of it fail with `why`.
    fn break_handle(
        &mut self,
        services: &mut Services,
        connection: ConnectionId,
        number: u32,
        why: &Refusal,
    ) -> Option<Handle> {
        let (client, usage) = self.connection_and_usage(connection);
        let entry = client
            .handles
            .get_mut(&number)
            .filter(|entry| entry.is_ok())?;
        let handle = std::mem::replace(entry, Err(why.clone())).ok()?;
        for reader in services.dispatcher.readers_of_handle(connection, number) {
            services
                .dispatcher
                .fail_reader(services.store, reader, why.clone());
        }
        usage.remove_handle(connection, number, &handle);
        if let Some(queue) = handle.route.queue() {
            services.store.touch(queue);
            if let Some(selection) = handle.selection {
                services.store.release_selection(queue, selection);
            }
        }
        Some(handle)
    }

    /// Applies a changed definition to the readers whose handles lead through it.
    pub fn review_readers(&mut self, services: &mut Services, object: ObjectId) {
        let Services {
            store, dispatcher, ..
        } = services;
        let mut queues = BTreeSet::new();
        for (connection, number) in self.usage.openers(object) {
            for reader in dispatcher.readers_of_handle(connection, number) {
                dispatcher.review_reader(store, reader);
            }
            queues.extend(
                self.connections[&connection].handles[&number]
                    .iter()
                    .filter_map(|handle| handle.route.queue()),
            );
        }
        for queue in queues {
            dispatcher.serve_all_readers(store, queue);
        }
    }

    /// Ends the consumers and waiting gets whose right has gone.
    pub fn review_rights(&mut self, services: &mut Services) {
        services.access.note_change_of_rights();
        let mut reading = Vec::new();
        for client in self
            .connections
            .values()
            .filter(|client| !client.peer.administers)
        {
            let handles = client
                .handles
                .iter()
                .filter(|(_, handle)| handle.as_ref().is_ok_and(|handle| handle.reads));
            reading.extend(handles.map(|(number, _)| (client.id, *number)));
        }
        // The order of a hash map must not decide the order of events.
        reading.sort_unstable();
        for (connection, number) in reading {
            for reader in services.dispatcher.readers_of_handle(connection, number) {
                if let Err(why) =
                    self.connection(connection)
                        .authorised_handle(services, number, Rights::GET)
                {
                    services.dispatcher.fail_reader(services.store, reader, why);
                }
            }
        }
    }

    /// The channels of the clients that read a queue now.
    pub fn channels_reading(&self, queue: QueueId) -> BTreeSet<ChannelId> {
        let channel_if_reading = |(connection, number)| {
            let client = &self.connections[&connection];
            client.channel.filter(|_| {
                client.handles[&number]
                    .as_ref()
                    .is_ok_and(|handle| handle.reads)
            })
        };
        self.usage
            .openers(queue)
            .filter_map(channel_if_reading)
            .collect()
    }
}
