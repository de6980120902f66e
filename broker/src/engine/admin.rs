//! What an administrator does: define, alter, delete, clear and control objects. It may use every part.

mod checks;
mod inspector;
mod notes;
pub(super) mod security;
mod status;

use std::time::Duration;

pub use inspector::{
    ConnectionSnapshot, HandleSnapshot, Inspector, PreparedSnapshot, SubscriptionSnapshot,
    TopicSnapshot,
};
use keelmq_protocol::{Reason, Refusal};
pub use status::collect_status;

use super::api::{ConnectionId, DisconnectReason, Event, Resolution};
use super::channels::{self, Stop};
use super::messaging::{retained, subscriptions};
use super::metrics::Interval;
use super::store::Write;
use super::{Engine, Peer, clients};
use crate::ids::ChannelId;
use crate::journal::Record;
use crate::objects::{
    Attributes, BASE_TOPIC, Kind, Namespace, Object, RETAINED_QUEUE, Rights, RuleChange,
};

/// What DEFINE does with a name that is taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    Refuse,
    Replace,
}

/// An object's name, and the attributes that a command gives it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Definition {
    pub kind: Kind,
    /// Empty for the queue manager.
    pub name: String,
    pub attributes: Attributes,
    /// Whether to break the handles that the change would leave wrong.
    pub force: bool,
}

/// Objects.
impl Engine {
    /// Everything that can be read without changing anything.
    pub fn inspector(&self) -> Inspector<'_> {
        Inspector::new(self)
    }

    /// Defines an object, and returns notes for the administrator.
    /// Attributes that are not given come from `like`, or else from the supplied default object.
    pub fn define(
        &mut self,
        definition: &Definition,
        like: Option<&str>,
        existing: Existing,
    ) -> Result<Vec<String>, Refusal> {
        let Definition { kind, name, .. } = definition;
        let catalog = self.store.catalog();
        let old = catalog
            .lookup(kind.namespace(), name)
            .map(|_| catalog.find_as(*kind, name))
            .transpose()?;
        if let Some(old) = old
            && existing == Existing::Refuse
        {
            return Err(Refusal::new(
                Reason::OBJECT_ALREADY_EXISTS,
                format!("{old} exists already. Change it with ALTER, or add REPLACE."),
            ));
        }
        let pattern = match like {
            Some(like) => Some(catalog.find_as(*kind, like)?),
            // The base topic has no parent to inherit from, so it keeps the values that are not given.
            None if name == BASE_TOPIC => old,
            None => kind
                .default_object()
                .and_then(|name| catalog.find_as(*kind, name).ok()),
        };
        let mut attributes = Attributes::for_define(
            *kind,
            old.map(|old| &old.attributes),
            pattern.map(|pattern| &pattern.attributes),
        );
        attributes.adopt(*kind, &definition.attributes);
        checks::check_size(&attributes)?;
        if let Some(old) = old {
            return self.change(old.with_attributes(attributes), definition);
        }

        let new = Object::new(self.store.new_id(), *kind, name.clone(), attributes);
        let mut notes = Vec::new();
        if let Some(subscription) = new.as_subscription()
            && !new.is_default_object()
        {
            let checked = subscriptions::check(&mut self.store, subscription, false)?;
            notes.extend(subscriptions::create(&mut self.store, checked));
        } else {
            checks::check_definition(self.store.catalog(), &new, None)?;
            self.store.check_space_for(&new, Write::Definition)?;
            self.store.define(&new);
        }
        self.note_definition(&new);
        notes.extend(notes::on_definition(
            self.inspector(),
            new.id,
            &definition.attributes,
        ));
        Ok(notes)
    }

    /// Returns notes for the administrator.
    pub fn alter(&mut self, definition: &Definition) -> Result<Vec<String>, Refusal> {
        let old = self
            .store
            .catalog()
            .find_as(definition.kind, &definition.name)?;
        let mut attributes = old.attributes.clone();
        attributes.adopt(definition.kind, &definition.attributes);
        checks::check_size(&attributes)?;
        self.change(old.with_attributes(attributes), definition)
    }

    fn change(&mut self, new: Object, definition: &Definition) -> Result<Vec<String>, Refusal> {
        let old = self.store.catalog().shared(new.id);
        checks::check_definition(self.store.catalog(), &new, Some(&old))?;
        let new = checks::check_changed_subscription(new, &old)?;
        self.store.check_space_for(&new, Write::Definition)?;
        let reroutes = checks::changes_route(&old, &new);
        if let Some(queue) = old.as_queue()
            && reroutes
            && (self.store.depth(queue.id) > 0 || self.channels.channel_on(queue.id).is_some())
        {
            let text = format!(
                "{old} holds messages or serves a channel, so its USAGE cannot change. Empty it, and stop its channel."
            );
            return Err(Refusal::new(Reason::OBJECT_IN_USE, text));
        }
        if let Some(channel) = old.as_channel() {
            if reroutes {
                self.channels.make_idle(&mut self.store, channel.id)?;
            }
            self.channels.unlist_sender(channel);
        }
        let ends_sharing = new.as_queue().is_some_and(|queue| {
            !queue.is_shared && self.clients.usage().reading_handles(queue.id) > 1
        });
        if reroutes || ends_sharing {
            self.break_handles(&old, definition.force)?;
        }
        self.store.define(&new);
        let (clients, mut services) = self.clients();
        clients.review_readers(&mut services, new.id);
        if checks::may_shorten_dedup_window(&definition.attributes) {
            self.dedup_review.begin(&mut self.store);
        }
        self.note_definition(&new);
        Ok(notes::on_definition(
            self.inspector(),
            new.id,
            &definition.attributes,
        ))
    }

    fn break_handles(&mut self, object: &Object, force: bool) -> Result<(), Refusal> {
        if let Some(holders) = self.clients.describe_holders(object).filter(|_| !force) {
            let text =
                format!("{holders}. This change would break them. Close them first, or add FORCE.");
            return Err(Refusal::new(Reason::OBJECT_IN_USE, text));
        }
        let why = Refusal::new(
            Reason::OBJECT_CHANGED,
            format!("An administrator changed {object} with FORCE. Open it again."),
        );
        let (clients, mut services) = self.clients();
        clients.break_handles_of(&mut services, object.id, &why);
        Ok(())
    }

    /// Tells the parts that a new or changed definition may concern.
    fn note_definition(&mut self, object: &Object) {
        self.triggers.note_definition(&mut self.store);
        self.channels.note_definition(&mut self.store, object.id);
        if object.kind == Kind::QueueManager {
            self.clients.end_old_sessions(&mut self.store);
        }
        self.review_rights_after(object.kind);
    }

    fn review_rights_after(&mut self, changed: Kind) {
        if matches!(
            changed,
            Kind::User | Kind::QueueManager | Kind::Topic | Kind::Authority
        ) {
            let (clients, mut services) = self.clients();
            clients.review_rights(&mut services);
        }
        self.settle();
    }

    pub fn delete(&mut self, kind: Kind, name: &str, purge: bool) -> Result<(), Refusal> {
        let catalog = self.store.catalog();
        let object = catalog.shared(catalog.find_as(kind, name)?.id);
        self.clients.check_idle(&self.store, &object)?;
        if [
            (Kind::Topic, BASE_TOPIC),
            (Kind::LocalQueue, RETAINED_QUEUE),
        ]
        .contains(&(kind, name))
        {
            return Err(Refusal::new(
                Reason::OBJECT_IN_USE,
                format!("Every topic needs {object}, so it can only be altered."),
            ));
        }
        if self.listeners.contains_key(&object.id) {
            return Err(Refusal::new(
                Reason::OBJECT_IN_USE,
                format!("{object} is running. Run STOP {object} first."),
            ));
        }
        if let Some(queue) = object.as_queue() {
            subscriptions::check_not_managed(catalog, queue)?;
            let depth = self.store.depth(queue.id);
            if depth > 0 && !purge {
                return Err(Refusal::new(
                    Reason::Q_NOT_EMPTY,
                    format!(
                        "{queue} holds {depth} messages. Drain it first, or add PURGE to discard them."
                    ),
                ));
            }
            if let Some(channel) = self
                .channels
                .channel_on(queue.id)
                .map(|channel| &catalog[channel])
            {
                return Err(Refusal::new(
                    Reason::OBJECT_IN_USE,
                    format!("{queue} serves {channel}. Run STOP {channel} first."),
                ));
            }
        }
        if let Some(channel) = object.as_channel() {
            if self.clients.usage().client_count(channel.id) > 0 {
                return Err(channels::is_running(channel));
            }
            self.channels.make_idle(&mut self.store, channel.id)?;
            self.channels.forget(&mut self.store, channel.id);
        }
        if kind == Kind::Subscription {
            clients::delete_subscription(&mut self.store, self.clients.usage(), object.id)?;
        } else {
            self.store.delete(object.id);
        }
        self.review_rights_after(kind);
        Ok(())
    }

    /// Returns how many messages it discarded.
    pub fn clear(&mut self, name: &str) -> Result<u64, Refusal> {
        let queue = self.store.catalog().find_queue(name)?;
        self.clients.check_idle(&self.store, queue.object)?;
        let depth = self.store.depth(queue.id);
        self.store.record(
            Record::Clear { queue: queue.id },
            queue.object.logged.is_some(),
        );
        self.settle();
        Ok(depth)
    }

    /// Returns the interval that it ends, and its length. None means that there is no such queue.
    pub fn reset_statistics(&mut self, name: &str) -> Option<(Interval, Duration)> {
        let queue = self.store.catalog().find_queue(name).ok()?.id;
        let interval = self.metrics.reset_interval(&self.store, queue);
        Some((interval, self.store.uptime().saturating_sub(interval.start)))
    }

    /// Returns how many publications it discarded.
    pub fn clear_retained(&mut self, topic: &str) -> usize {
        retained::remove_older(&mut self.store, topic, 0)
    }
}

/// Channels, connections and prepared units.
impl Engine {
    fn channel_named(&self, name: &str) -> Result<ChannelId, Refusal> {
        Ok(self.store.catalog().find_channel(name)?.id)
    }

    pub fn start_channel(&mut self, name: &str) -> Result<(), Refusal> {
        let channel = self.channel_named(name)?;
        self.channels.start(&mut self.store, channel)
    }

    pub fn stop_channel(&mut self, name: &str, stop: Stop) -> Result<(), Refusal> {
        let channel = self.channel_named(name)?;
        let why = self.channels.stop(&mut self.store, channel, stop);
        for client in self.clients.usage().clients_of(channel) {
            self.store.send(
                client,
                self.store.when_synced(Event::Close(Some(why.clone()))),
            );
        }
        Ok(())
    }

    pub fn reset_channel(&mut self, name: &str, next: u64) -> Result<(), Refusal> {
        self.channels.reset(&mut self.store, name, next)
    }

    /// Returns how many messages it settled.
    pub fn resolve_channel(&mut self, name: &str, resolution: Resolution) -> Result<u64, Refusal> {
        self.channels.resolve(&mut self.store, name, resolution)
    }

    pub fn resolve_prepared(&mut self, xid: &str, resolution: Resolution) -> Result<(), Refusal> {
        clients::resolve_for_operator(&mut self.store, xid, resolution)
    }

    /// Ends a connection for STOP CONN. Its client does not reconnect by itself.
    pub fn stop_connection(&mut self, name: &str) -> Result<(), Refusal> {
        let Some(id) = u64::from_str_radix(name, 16)
            .ok()
            .map(ConnectionId)
            .filter(|id| self.clients.get(*id).is_some())
        else {
            return Err(Refusal::new(
                Reason::UNKNOWN_OBJECT_NAME,
                "There is no such connection. DISPLAY CONN(*) lists them.",
            ));
        };
        let why = Refusal::new(
            Reason::CONNECTION_QUIESCING,
            "An administrator ended this connection with STOP CONN.",
        );
        let (clients, mut services) = self.clients();
        clients.fence(&mut services, id, why, DisconnectReason::BrokerStops);
        self.settle();
        Ok(())
    }
}

/// Rules and rights.
impl Engine {
    /// Any one of `needed` will do.
    pub fn authorise(
        &mut self,
        peer: &Peer,
        namespace: Namespace,
        name: &str,
        needed: Rights,
    ) -> Result<(), Refusal> {
        self.access
            .authorise(&mut self.store, peer, namespace, name, needed)
    }

    pub fn require_administrator(&mut self, peer: &Peer, action: &str) -> Result<(), Refusal> {
        self.access
            .require_administrator(&mut self.store.env, peer, action)
    }

    pub fn set_rule(&mut self, change: RuleChange) -> Result<(), Refusal> {
        security::set_rule(&mut self.store, change)
    }

    /// Returns notes for the administrator.
    pub fn set_authority(&mut self, given: &Attributes) -> Result<Vec<String>, Refusal> {
        let note = security::set_authority(&mut self.store, given)?;
        self.review_rights_after(Kind::Authority);
        Ok(note.into_iter().collect())
    }

    pub fn delete_authority(&mut self, given: &Attributes) -> Result<(), Refusal> {
        security::delete_authority(&mut self.store, given)?;
        self.review_rights_after(Kind::Authority);
        Ok(())
    }
}
