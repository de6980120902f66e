//! A view of the whole engine that only reads, and the typed snapshots that DISPLAY and `status` are made from.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::Refusal;

use crate::engine::access::{self, Caller, Peer};
use crate::engine::api::ConnectionId;
use crate::engine::catalog::Catalog;
use crate::engine::channels::ChannelSnapshot;
use crate::engine::clients::HandleUsage;
use crate::engine::env::Counter;
use crate::engine::messaging::{retained, subscriptions};
use crate::engine::store::MessageStatus;
use crate::engine::triggers::Explanation;
use crate::engine::{Engine, routing};
use crate::ids::{Id, ObjectId, QueueId};
use crate::objects::{
    ChannelDef, Config, Kind, Metric, Namespace, Object, QueueDef, Rights, StatusField,
    SubscriptionDef, Value,
};

#[derive(Clone, Copy)]
pub struct Inspector<'a> {
    pub(super) engine: &'a Engine,
}

#[derive(Debug)]
pub struct ConnectionSnapshot {
    pub id: ConnectionId,
    pub peer: Peer,
    pub channel: String,
    pub has_open_unit: bool,
    pub handles: Vec<HandleSnapshot>,
}

#[derive(Debug)]
pub struct HandleSnapshot {
    /// The queue's name or the topic's string, as the client gave it.
    pub opened: String,
    /// The local queue that this leads to. A topic has none.
    pub queue: Option<String>,
    pub topic: String,
    pub subscription: String,
    pub usage: HandleUsage,
    pub is_exclusive: bool,
    pub is_waiting: bool,
}

#[derive(Debug)]
pub struct PreparedSnapshot {
    pub xid: String,
    pub user: Arc<str>,
    pub age: Duration,
    pub puts: u64,
    pub gets: u64,
}

#[derive(Debug)]
pub struct SubscriptionSnapshot {
    pub copies: u64,
    pub skipped: u64,
    pub is_active: bool,
    pub depth: u64,
}

#[derive(Debug)]
pub struct TopicSnapshot {
    pub string: String,
    /// The topic objects at and above it, nearest first.
    pub lineage: Vec<Arc<Object>>,
    pub has_retained: bool,
    pub subscriptions: u64,
}

/// Definitions.
impl<'a> Inspector<'a> {
    pub(super) fn new(engine: &'a Engine) -> Self {
        Self { engine }
    }

    pub fn catalog(self) -> &'a Catalog {
        self.engine.store.catalog()
    }

    pub fn rights_on(self, peer: &Peer, object: &Object) -> Rights {
        self.engine
            .access
            .rights_on(self.catalog(), peer, object.kind.namespace(), &object.name)
    }

    pub fn security_warnings(self) -> Vec<String> {
        access::security_warnings(self.catalog())
    }

    /// For MATCH(RUNCHECK): the rule that decides, and the outcome in words.
    pub fn check_admission(self, caller: &'a Caller) -> (Option<&'a Object>, String) {
        self.engine.access.check_admission(self.catalog(), caller)
    }

    /// The listener's id, and the host and port that it is to listen on.
    pub fn listener_address(self, name: &str) -> Result<(ObjectId, String, u16), Refusal> {
        let object = self.catalog().find_as(Kind::Listener, name)?;
        object.check_built()?;
        let Config::Listener(listener) = &object.config else {
            unreachable!("it was found as a listener")
        };
        Ok((object.id, listener.host.clone(), listener.port))
    }

    /// The listeners that start with the broker.
    pub fn automatic_listeners(self) -> Vec<String> {
        let is_automatic = |object: &&Object| {
            !object.is_default_object()
                && object.check_built().is_ok()
                && matches!(&object.config, Config::Listener(listener) if listener.starts_with_broker)
        };
        self.catalog()
            .starting_with(Namespace::Listener, "")
            .filter(is_automatic)
            .map(|listener| listener.name.clone())
            .collect()
    }
}

/// Queues and the queue manager.
impl Inspector<'_> {
    pub fn message_count(self) -> usize {
        self.engine.store.messages().len()
    }

    /// The messages on a local queue. Other objects have none.
    pub fn depth(self, object: &Object) -> u64 {
        object
            .as_queue()
            .map_or(0, |queue| self.engine.store.depth(queue.id))
    }

    pub fn has_messages(self, queue: &str) -> bool {
        self.catalog()
            .find_queue(queue)
            .is_ok_and(|queue| self.depth(queue.object) > 0)
    }

    /// Whether deleting the subscription would discard messages.
    pub fn subscription_has_messages(self, name: &str) -> bool {
        let subscription = self
            .catalog()
            .lookup(Namespace::Subscription, name)
            .and_then(Object::as_subscription);
        subscription
            .and_then(|subscription| subscriptions::managed_queue(self.catalog(), subscription))
            .is_some_and(|queue| self.depth(queue.object) > 0)
    }

    #[cfg(test)]
    pub fn live_bytes(self) -> u64 {
        let state = self.engine.store.state();
        state.usage.live() + state.growth.total()
    }

    #[cfg(test)]
    pub fn ready_messages(self, queue: QueueId) -> u64 {
        self.engine.store.state().queue(queue).depths().ready
    }

    #[cfg(test)]
    pub fn is_held_off(self, queue: QueueId) -> bool {
        self.engine.triggers.is_held_off(&self.engine.store, queue)
    }

    /// What the engine counts or measures for an attribute of a local queue, or of the queue manager.
    pub fn status_field(self, object: &Object, field: StatusField) -> Value {
        let Engine {
            store,
            clients,
            metrics,
            ..
        } = self.engine;
        Value::Number(match (field, object.as_queue()) {
            (StatusField::Version, _) => return Value::Text(env!("CARGO_PKG_VERSION").to_owned()),
            (StatusField::QmgrId, _) => return Value::Text(self.qmgr_id()),
            (StatusField::Started(part), _) => return Value::Text(part.show(metrics.started_at)),
            (StatusField::LastPut(part), Some(queue)) => {
                return Value::Text(part.show(metrics.activity(queue.id).last_put));
            }
            (StatusField::LastGet(part), Some(queue)) => {
                return Value::Text(part.show(metrics.activity(queue.id).last_get));
            }
            (StatusField::RecentWaits, Some(queue)) => {
                let waits = metrics.activity(queue.id).recent_waits;
                let show = |waits: [f64; 2]| {
                    waits
                        .map(|wait| (wait as u64).min(999_999_999).to_string())
                        .join(", ")
                };
                return Value::Text(waits.map_or_else(|| " , ".to_owned(), show));
            }
            (StatusField::Triggering, Some(queue)) => {
                return Value::Text(self.explain_trigger(queue).text);
            }
            (StatusField::Metric(metric), Some(queue)) => {
                self.queue_metric(queue.id, metric).round() as u64
            }
            (StatusField::Metric(metric), None) => self.qmgr_metric(metric).round() as u64,
            (StatusField::LogSize, _) => store.log_size(),
            (StatusField::Connections, _) => clients.connections().len() as u64,
            (StatusField::Sessions, _) => store.state().sessions.keys().len() as u64,
            (StatusField::Names, _) => object.attributes.list("NAMES").count() as u64,
            (field, Some(queue)) => self.queue_count(queue.id, field),
            (_, None) => 0,
        })
    }

    fn qmgr_id(self) -> String {
        let qmgr = self.catalog().qmgr();
        match ["CRDATE", "CRTIME"].map(|name| qmgr.object.attributes.text(name)) {
            ["", _] => format!(
                "{}_{}",
                qmgr.name,
                hex::encode(&self.engine.store.identity()[..8])
            ),
            [date, time] => format!("{}_{date}_{time}", qmgr.name),
        }
    }

    fn queue_count(self, queue: QueueId, field: StatusField) -> u64 {
        let Engine {
            store,
            metrics,
            triggers,
            ..
        } = self.engine;
        let contents = store.state().queue(queue);
        let counter = |counter| metrics.counter(queue.into(), counter);
        match field {
            StatusField::QueueSize => contents.bytes.div_ceil(1 << 20),
            StatusField::Damaged => contents.count(MessageStatus::Damaged),
            StatusField::Delayed => contents.count(MessageStatus::Delayed),
            StatusField::Blocked => contents.count(MessageStatus::Blocked),
            StatusField::Parked => contents.count(MessageStatus::Parked),
            StatusField::Retried => counter(Counter::Retried),
            StatusField::BackedOut => counter(Counter::BackedOut),
            StatusField::Slowed => counter(Counter::Slowed),
            StatusField::Lapsed => counter(Counter::Lapsed),
            StatusField::Shed => counter(Counter::Shed),
            StatusField::Unstreamed => counter(Counter::Unstreamed),
            StatusField::Expired => counter(Counter::Expired),
            StatusField::Readers => self.engine.dispatcher.reader_count(queue),
            StatusField::Producers => self.engine.clients.usage().producing_handles(queue),
            StatusField::Workers => triggers.running_workers(store, queue),
            StatusField::WaitingTriggers => triggers.waiting_messages(store, queue),
            other => unreachable!("{other:?} is no count of a queue"),
        }
    }

    fn queue_metric(self, queue: QueueId, metric: Metric) -> f64 {
        let Engine { store, metrics, .. } = self.engine;
        let contents = store.state().queue(queue);
        match metric {
            Metric::Depth => contents.depth as f64,
            Metric::Bytes => contents.bytes as f64,
            Metric::Uncommitted => contents.uncommitted() as f64,
            Metric::Age => metrics.oldest_age(store, queue).as_secs() as f64,
            Metric::RateIn => metrics.rates(store, queue).arriving,
            Metric::RateOut => metrics.rates(store, queue).leaving,
            Metric::Percentile(segment, rank) => {
                percentile_micros(metrics.queue_latency(queue, segment), rank)
            }
        }
    }

    fn qmgr_metric(self, metric: Metric) -> f64 {
        let of_queues = self
            .engine
            .store
            .state()
            .all_queues()
            .map(|queue| self.queue_metric(queue.id, metric));
        match metric {
            Metric::Percentile(segment, rank) => {
                percentile_micros(self.engine.metrics.latency(segment), rank)
            }
            Metric::Age => of_queues.fold(0.0, f64::max),
            _ => of_queues.sum(),
        }
    }

    pub(super) fn explain_trigger(self, queue: QueueDef) -> Explanation {
        let engine = self.engine;
        engine
            .triggers
            .explain(&engine.store, queue, engine.readers_of(queue.id), |initq| {
                engine.dispatcher.reader_count(initq) > 0
            })
    }
}

fn percentile_micros(latency: Option<crate::status::Latency>, rank: usize) -> f64 {
    latency.map_or(0.0, |latency| {
        [latency.p50, latency.p95, latency.p99][rank] * 1e6
    })
}

/// Channels, listeners, connections and prepared units.
impl Inspector<'_> {
    pub fn channel_snapshots(self, channel: ChannelDef) -> Vec<ChannelSnapshot> {
        let engine = self.engine;
        engine.channels.snapshots(
            &engine.store,
            channel,
            engine.clients.usage().client_count(channel.id),
        )
    }

    /// Whether deleting the channel would forget what it has delivered.
    pub fn channel_has_carried(self, name: &str) -> bool {
        let snapshots = self
            .catalog()
            .lookup_channel(name)
            .map(|channel| self.channel_snapshots(channel));
        snapshots
            .into_iter()
            .flatten()
            .any(|snapshot| snapshot.last_number + snapshot.unconfirmed > 0)
    }

    /// None unless it runs.
    pub fn listening_at(self, listener: &Object) -> Option<SocketAddr> {
        self.engine.listeners.get(&listener.id).copied()
    }

    /// Oldest first.
    pub fn connection_ids(self) -> Vec<ConnectionId> {
        let mut ids: Vec<ConnectionId> = self
            .engine
            .clients
            .connections()
            .map(|connection| connection.id())
            .collect();
        ids.sort_unstable();
        ids
    }

    /// The connections that have an object open, oldest first.
    pub fn connections_using(self, object: ObjectId) -> Vec<ConnectionId> {
        let openers = self.engine.clients.usage().openers(object);
        let mut ids: Vec<ConnectionId> = openers.map(|(id, _)| id).collect();
        ids.dedup();
        ids
    }

    /// None if it has ended.
    pub fn connection_snapshot(self, id: ConnectionId) -> Option<ConnectionSnapshot> {
        let catalog = self.catalog();
        let connection = self.engine.clients.get(id)?;
        let handles = connection.open_handles().map(|(number, route, usage)| {
            let queue = route.queue().map(|queue| catalog.queue(queue));
            let subscription = catalog[route.first()].as_subscription();
            let topic = route.topic().map(ToString::to_string);
            HandleSnapshot {
                opened: topic
                    .clone()
                    .unwrap_or_else(|| catalog[route.named].name.clone()),
                queue: queue.map(|queue| queue.name.to_owned()),
                topic: topic
                    .or(subscription.map(|subscription| subscription.filter.clone()))
                    .unwrap_or_default(),
                subscription: subscription
                    .map(|subscription| subscription.name.to_owned())
                    .unwrap_or_default(),
                usage,
                is_exclusive: queue.is_some_and(|queue| !queue.is_shared),
                is_waiting: !self
                    .engine
                    .dispatcher
                    .readers_of_handle(id, number)
                    .is_empty(),
            }
        });
        Some(ConnectionSnapshot {
            id,
            peer: connection.peer().clone(),
            channel: connection
                .channel()
                .map(|channel| catalog[channel].name.clone())
                .unwrap_or_default(),
            has_open_unit: connection.oldest_unit().is_some(),
            handles: handles.collect(),
        })
    }

    /// The prepared unit whose XA id comes next after `after`.
    pub fn next_prepared(self, after: &str) -> Option<PreparedSnapshot> {
        let store = &self.engine.store;
        let (xid, unit) = store
            .state()
            .xids
            .range::<str, _>((Excluded(after), Unbounded))
            .next()?;
        let (prepared, _) = &store.state().prepared[unit];
        let slots = store.state().messages_of_unit(*unit);
        let puts = slots
            .iter()
            .filter(|slot| store.messages()[**slot].status == MessageStatus::Pending)
            .count();
        Some(PreparedSnapshot {
            xid: xid.clone(),
            user: Arc::clone(&prepared.user),
            age: Duration::from_micros(store.steady_time().saturating_sub(prepared.time)),
            puts: puts as u64,
            gets: (slots.len() - puts) as u64,
        })
    }
}

/// Topics and subscriptions.
impl Inspector<'_> {
    pub fn subscription_snapshot(self, subscription: SubscriptionDef) -> SubscriptionSnapshot {
        let Engine {
            store,
            metrics,
            clients,
            ..
        } = self.engine;
        let queue = routing::resolve(store.catalog(), &subscription.destination)
            .ok()
            .and_then(|route| route.queue());
        SubscriptionSnapshot {
            copies: metrics.counter(subscription.id, Counter::Copies),
            skipped: metrics.counter(subscription.id, Counter::Skipped),
            is_active: clients.usage().open_handles(subscription.id) > 0,
            depth: queue.map_or(0, |queue| store.depth(queue)),
        }
    }

    /// The next `count` strings, in order, of the topics that are defined or have a retained publication.
    pub fn topics_after(self, after: &str, count: usize) -> Vec<String> {
        let state = self.engine.store.state();
        let defined = state
            .catalog
            .topics()
            .range::<str, _>((Excluded(after), Unbounded))
            .map(|(topic, _)| topic.as_str());
        let retained = state
            .retained
            .range((Excluded((after.into(), Id(u64::MAX))), Unbounded))
            .map(|((topic, _), _)| &**topic);
        // One topic may have several uncommitted publications, so the last string of a short list ends the page.
        let retained: Vec<&str> = retained.take(count).collect();
        let last = retained.get(count - 1).copied();
        let both: BTreeSet<&str> = defined
            .take(count)
            .chain(retained)
            .filter(|topic| last.is_none_or(|last| *topic <= last))
            .collect();
        both.into_iter().take(count).map(str::to_owned).collect()
    }

    pub fn topic_snapshot(self, topic: &str) -> TopicSnapshot {
        let catalog = self.catalog();
        let lineage = catalog.lineage(topic);
        TopicSnapshot {
            string: topic.to_owned(),
            lineage: lineage
                .topics()
                .iter()
                .map(|topic| catalog.shared(topic.id))
                .collect(),
            has_retained: retained::has_retained(&self.engine.store, topic),
            subscriptions: catalog
                .subscriptions_to(topic)
                .filter(|subscription| !lineage.hides_from(&subscription.filter))
                .count() as u64,
        }
    }
}
