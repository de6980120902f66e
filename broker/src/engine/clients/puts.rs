//! A client's put: where it goes, and whether it is persistent.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use keelmq_protocol::encoding::encoded_length;
use keelmq_protocol::{
    Descriptor, Import, MessageId, Persistence, Publication, PutTarget, Reason, Refusal, Stamp,
};

use super::usage::Usage;
use super::{Answer, Connection, Services};
use crate::engine::access::Access;
use crate::engine::api::{Put, Reply};
use crate::engine::catalog::Catalog;
use crate::engine::env::News;
use crate::engine::messaging::placement::{self, Body, Candidate, NewMessage, Placement};
use crate::engine::messaging::{dedup, imports, publish, relocation, storing, streaming};
use crate::engine::routing::{self, Route};
use crate::engine::store::{Durable, OWN_FIELDS, Store, Write};
use crate::journal::{Counts, Envelope, Origin};
use crate::objects::{Kind, Rights};
use crate::selector::Subject;

/// A put that passed every check.
pub(super) struct Admitted {
    route: Route,
    pub persistent: bool,
    priority: u8,
    dedup_key: Option<Arc<str>>,
    plan: Plan,
}

enum Plan {
    Queue(Placement),
    Publication(Vec<publish::Copy>),
}

pub(super) enum Admission {
    New(Admitted),
    /// Its message was stored before, and this is the reply.
    Stored(Reply),
}

/// Whether a put is checked for the first time, or again for a part of its body.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    First,
    Part { persistent: bool },
}

impl Connection {
    pub(super) fn put(
        &mut self,
        services: &mut Services,
        usage: &mut Usage,
        number: u64,
        put: Put,
        body: Bytes,
    ) -> Answer {
        Ok(Some(
            match self.admit(services, number, &put, body.len() as u64, Stage::First)? {
                Admission::New(admitted) => self.store(
                    services.store,
                    usage,
                    number,
                    put,
                    admitted,
                    Body::Inline(body),
                ),
                Admission::Stored(reply) => {
                    self.confirm_earlier(services.store, usage, number, &put, reply)
                }
            },
        ))
    }

    /// Answers a put whose message was stored before, once that is durable. Its unit's commit waits for the same.
    pub(super) fn confirm_earlier(
        &mut self,
        store: &mut Store,
        usage: &mut Usage,
        number: u64,
        put: &Put,
        reply: Reply,
    ) -> Durable<Reply> {
        self.note_accepted(store, usage, number, put);
        if let Some(unit) = put.unit {
            self.units.open(store, unit).note_duplicate(store.log_end());
        }
        store.when_synced(reply)
    }

    fn note_accepted(&mut self, store: &mut Store, usage: &mut Usage, number: u64, put: &Put) {
        if let Some(unit) = put.unit {
            self.units.open(store, unit).count_operation();
        }
        if let PutTarget::Handle { handle, .. } = put.target
            && let Ok(handle) = self.handle(handle)
        {
            handle.last_stored = handle.last_stored.max(number);
            usage.note_producing(handle);
        }
    }

    pub(super) fn admit(
        &mut self,
        services: &mut Services,
        number: u64,
        put: &Put,
        length: u64,
        stage: Stage,
    ) -> Result<Admission, Refusal> {
        if matches!(stage, Stage::First) && self.session_call(number).was_done(services.store)? {
            return Ok(Admission::Stored(Reply::Done));
        }
        let admission = self.check_put(services, number, put, length, stage);
        if let (Err(refusal), Some(unit)) = (&admission, put.unit) {
            self.units.note_refusal(services.store, unit, refusal);
        }
        admission
    }

    pub(super) fn check_put(
        &mut self,
        services: &mut Services,
        number: u64,
        put: &Put,
        length: u64,
        stage: Stage,
    ) -> Result<Admission, Refusal> {
        let route = self.route_of(services, number, &put.target)?;
        let Services {
            store,
            access,
            dispatcher,
        } = services;
        put.options.check()?;
        put.descriptor.check()?;
        if let Some(reply_to) = &put.descriptor.reply_to
            && put.descriptor.reports.any()
        {
            access.authorise_address(store, &self.peer, reply_to)?;
        }
        placement::check_client_channel(store.catalog(), self.channel, length)?;
        if let Some(import) = &put.import
            && let Some(mark) = self.check_import(store, access, &route, import)?
        {
            return Ok(Admission::Stored(Reply::Duplicate(mark)));
        }
        if let Some(unit) = put.unit {
            self.units.check_room(store, unit)?;
        }
        let persistent = match stage {
            Stage::First => is_persistent(store.catalog(), &route, put.options.persistence),
            Stage::Part { persistent } => persistent,
        };
        // A duplicate is one even if the queue has filled since.
        let dedup_key = put
            .options
            .dedup_id
            .as_ref()
            .map(|id| dedup::key(store.catalog(), &route, id));
        if let Some(key) = &dedup_key
            && let Some(original) = dedup::original_of(
                store,
                key,
                put.unit.and_then(|unit| self.units.id_of(unit)),
                persistent,
            )?
        {
            return Ok(Admission::Stored(Reply::Duplicate(original)));
        }
        if !persistent {
            self.session_call(number).check_not_erased()?;
        }
        let priority = put
            .options
            .priority
            .unwrap_or_else(|| defaults_of(store.catalog(), &route).priority);
        let message_id = MessageId::new(self.session_id, number);
        let plan = match route.topic() {
            Some(topic) => {
                check_delay(
                    put.options.delay_ms.map(Duration::from_millis),
                    placement::expiry_cap(store.catalog(), &route),
                )?;
                let envelope = self.envelope(store, &route, put.descriptor.as_ref().clone());
                let publication = publish::Publication {
                    route: &route,
                    topic,
                    length,
                    persistent,
                    retain: put.options.retain,
                    field_bytes: self.field_bytes(topic, put),
                    subject: Subject::new(&envelope, message_id, priority, persistent),
                    publisher: self.peer.client_id.as_deref(),
                };
                Plan::Publication(publish::plan(store, &publication)?)
            }
            None => Plan::Queue(place_on_queue(store, &route, put, length, persistent)?),
        };
        if let (Stage::First, Some(queue), None | Some(0)) =
            (stage, route.queue(), put.options.delay_ms)
        {
            dispatcher.check_wait(store, queue, priority)?;
        }
        Ok(Admission::New(Admitted {
            route,
            persistent,
            priority,
            dedup_key,
            plan,
        }))
    }

    /// Checks an imported message. If it was imported before, this returns the mark of how far its file has come.
    fn check_import(
        &self,
        store: &mut Store,
        access: &mut Access,
        route: &Route,
        import: &Import,
    ) -> Result<Option<MessageId>, Refusal> {
        import.check()?;
        if route.topic().is_some() {
            let text = "A message cannot be imported to a topic. Name a queue.";
            return Err(Refusal::new(Reason::OPTION_NOT_VALID_FOR_TYPE, text));
        }
        if import.stamp.is_some() {
            access
                .authorise_route(store, &self.peer, route, Rights::SETALL)
                .map_err(|why| {
                    let text = format!(
                        "Keeping a message's id, put time and user needs the right SETALL. {}",
                        why.text
                    );
                    Refusal::new(why.reason, text)
                })?;
        }
        let Some(progress) = &import.progress else {
            return Ok(None);
        };
        imports::passed_mark(
            store,
            &imports::progress_key(store.catalog(), route, progress, import.stamp.is_some()),
            progress,
        )
    }

    fn route_of(
        &mut self,
        services: &mut Services,
        number: u64,
        target: &PutTarget,
    ) -> Result<Route, Refusal> {
        match target {
            PutTarget::Address(address) => {
                let route = routing::resolve(services.store.catalog(), address)?;
                services
                    .access
                    .authorise_route(services.store, &self.peer, &route, Rights::PUT)?;
                Ok(route)
            }
            PutTarget::Handle { handle, after } => {
                let call = self.session_call(number);
                let handle = self.authorised_handle(services, *handle, Rights::PUT)?;
                if let Some(after) = after.filter(|after| *after > handle.last_stored) {
                    call.check_not_erased()?;
                    let text = format!(
                        "This put follows request {after}, which was not stored. To go on, resume the producer and send again from that one."
                    );
                    return Err(Refusal::new(Reason::PREDECESSOR_REFUSED, text));
                }
                Ok(handle.route.clone())
            }
        }
    }

    fn envelope(&self, store: &Store, route: &Route, descriptor: Descriptor) -> Envelope {
        Envelope {
            publication: route.topic().map(|topic| {
                Box::new(Publication {
                    topic: topic.to_string(),
                    retained: false,
                })
            }),
            origin: if self.peer.administers {
                Origin::Administrator
            } else {
                Origin::Client
            },
            ..Envelope::new(
                store.env.now().wall,
                Arc::clone(&self.peer.user),
                descriptor,
            )
        }
    }

    /// What the record of each copy of a publication takes, without its header.
    fn field_bytes(&self, topic: &str, put: &Put) -> u64 {
        let texts = topic.len() + self.peer.user.len() + put.descriptor.extension.as_bytes().len();
        OWN_FIELDS + texts as u64 + encoded_length(&put.descriptor)
    }

    /// The most that the copies of a publication may take in the log. It is 0 for a put on a queue.
    pub(super) fn bytes_of_copies(&self, store: &Store, put: &Put) -> u64 {
        if !store.catalog().has_subscriptions() {
            return 0;
        }
        let route = match &put.target {
            PutTarget::Address(address) => routing::resolve(store.catalog(), address).ok(),
            PutTarget::Handle { handle, .. } => self
                .handles
                .get(handle)
                .and_then(|handle| Some(handle.as_ref().ok()?.route.clone())),
        };
        let Some(topic) = route.as_ref().and_then(Route::topic) else {
            return 0;
        };
        let bytes = publish::bytes_of_copies(store, topic, self.field_bytes(topic, put));
        let stays_in_memory = put.options.persistence == Persistence::NonPersistent
            && store.fits_in_memory(bytes + store.piece_length() as u64);
        if stays_in_memory { 0 } else { bytes }
    }

    pub(super) fn store(
        &mut self,
        store: &mut Store,
        usage: &mut Usage,
        number: u64,
        put: Put,
        admitted: Admitted,
        body: Body,
    ) -> Durable<Reply> {
        let Admitted {
            route,
            persistent,
            priority,
            dedup_key,
            plan,
        } = admitted;
        self.note_accepted(store, usage, number, &put);
        let from_now = |ms| store.steady_time_after(Duration::from_millis(ms));
        let expiry_cap = route
            .topic()
            .and_then(|_| placement::expiry_cap(store.catalog(), &route));
        let expiry = put
            .options
            .expiry_ms
            .map(Duration::from_millis)
            .into_iter()
            .chain(expiry_cap)
            .min();
        let mut new = NewMessage {
            message_id: MessageId::new(self.session_id, number),
            priority,
            expires_at: expiry.map(|expiry| store.steady_time_after(expiry)),
            counts: Counts::delayed_until(put.options.delay_ms.filter(|ms| *ms > 0).map(from_now)),
            is_restored: false,
            envelope: self.envelope(store, &route, *put.descriptor),
            body,
        };
        let Import { stamp, progress } = put.import.map(|import| *import).unwrap_or_default();
        if let Some(stamp) = stamp {
            imports::restore(store, &mut new, stamp);
        }
        let call = self.session_call(number);
        let mut unit = put.unit.map(|unit| self.units.open(store, unit));
        let mut enlist = |persistent| unit.as_mut().map(|unit| unit.enlist_put(persistent));
        let effect = |store: &mut Store| {
            store.atomically_if(
                dedup_key.is_some() || progress.is_some() || matches!(plan, Plan::Publication(_)),
                |store| {
                    if let Some(key) = dedup_key {
                        let unit = enlist(persistent).map(|in_unit| in_unit.unit);
                        let window = dedup::window(store.catalog(), &route);
                        dedup::use_up(store, key, window, new.message_id, unit, persistent);
                    }
                    if let Some(progress) = &progress {
                        let key = imports::progress_key(
                            store.catalog(),
                            &route,
                            progress,
                            new.is_restored,
                        );
                        dedup::use_up(
                            store,
                            key,
                            imports::PROGRESS_LIFETIME,
                            imports::mark_of(progress),
                            None,
                            true,
                        );
                    }
                    match plan {
                        Plan::Publication(copies) => {
                            publish::store_copies(store, copies, new, persistent, enlist)
                        }
                        Plan::Queue(placement) => {
                            storing::store_message(store, placement, new, enlist(persistent))
                        }
                    }
                },
            );
        };
        let stored = if put.unit.is_some() {
            // Inside a unit of work only the commit's reply promises durability, so this one need not wait.
            effect(store);
            Durable::at_once(())
        } else if persistent {
            // A publication that reaches nobody logs nothing, and must still not be confirmed before earlier puts.
            call.take_effect(store, effect).and_after(store.log_end())
        } else {
            call.take_effect(store, effect)
        };
        // Any definition may have decided where the message went, even one that was just deleted.
        stored.and_after(store.catalog().changed_at()).done()
    }
}

fn place_on_queue(
    store: &mut Store,
    route: &Route,
    put: &Put,
    length: u64,
    persistent: bool,
) -> Result<Placement, Refusal> {
    if put.options.retain {
        return Err(Refusal::new(
            Reason::OPTION_NOT_VALID_FOR_TYPE,
            "Only a publication can be retained, and this is a put on a queue.",
        ));
    }
    let message = Candidate {
        may_drop_persistence: put.options.persistence == Persistence::Default,
        ..Candidate::new(length, persistent)
    };
    let stamp = put.import.as_ref().and_then(|import| import.stamp.as_ref());
    let placement = match stamp {
        None => placement::check_queue(store, route, message),
        Some(stamp) => place_restored(store, route, message, stamp),
    };
    let placement = placement.inspect_err(|refusal| {
        if let (Reason::Q_FULL, Some(queue)) = (refusal.reason, route.queue()) {
            store.env.publish(News::QueueFull(queue));
        }
    })?;
    let due_in = stamp.and_then(|stamp| stamp.due_at).map(|time| {
        Duration::from_micros(
            store
                .to_steady_time(time)
                .saturating_sub(store.steady_time()),
        )
    });
    check_delay(
        due_in.or(put.options.delay_ms.map(Duration::from_millis)),
        placement.expiry_cap,
    )?;
    if put.import.is_some() {
        placement::check_not_for_commands(&store.catalog()[route.last()])?;
    }
    let placement = streaming::add_copy(store, placement, length, 0)?;
    // A long body is admitted part by part.
    let body_bytes = length.min(store.piece_length() as u64);
    // An import's progress is logged even if its message is not.
    let is_logged = persistent || put.import.is_some();
    store.check_space_for_messages(Write::NewData, is_logged, body_bytes + OWN_FIELDS)?;
    Ok(placement)
}

fn place_restored(
    store: &Store,
    route: &Route,
    message: Candidate,
    stamp: &Stamp,
) -> Result<Placement, Refusal> {
    let header = imports::header_of(stamp);
    let has_expired = stamp.expires_at == Some(Stamp::EXPIRED);
    let placement = relocation::place(store, route, message, header.as_ref(), has_expired)?;
    placement::check_room(store, placement.target.queue(), 0, message.length)?;
    Ok(placement)
}

/// Refuses a message that CAPEXPRY would discard before anybody could get it.
fn check_delay(delay: Option<Duration>, expiry_cap: Option<Duration>) -> Result<(), Refusal> {
    match (expiry_cap, delay) {
        (Some(cap), Some(delay)) if delay >= cap => Err(Refusal::new(
            Reason::EXPIRY_ERROR,
            format!(
                "CAPEXPRY ends the message after {cap:?}, and its delay is {delay:?}. Shorten the delay, or raise CAPEXPRY."
            ),
        )),
        _ => Ok(()),
    }
}

/// DEFPSIST and DEFPRTY.
struct Defaults {
    persistent: bool,
    priority: u8,
}

/// They come from the first object on the route.
fn defaults_of(catalog: &Catalog, route: &Route) -> Defaults {
    let first = &catalog[route.first()];
    match route.topic() {
        Some(topic) if first.kind == Kind::Topic => {
            let lineage = catalog.lineage(topic);
            Defaults {
                persistent: lineage.get(|topic| topic.default_persistent),
                priority: lineage.get(|topic| topic.default_priority),
            }
        }
        _ => Defaults {
            persistent: first.policy.default_persistent,
            priority: first.policy.default_priority,
        },
    }
}

fn is_persistent(catalog: &Catalog, route: &Route, persistence: Persistence) -> bool {
    match persistence {
        Persistence::Default => !catalog[route.last()].policy.is_temporary,
        Persistence::Persistent => true,
        Persistence::NonPersistent => false,
        Persistence::AsQueue => defaults_of(catalog, route).persistent,
    }
}
