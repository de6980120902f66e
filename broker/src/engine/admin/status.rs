//! Gathers the status of the whole queue manager, a page of objects in each hold of the lock.

use std::collections::BTreeSet;

use keelmq_protocol::Refusal;

use super::Inspector;
use crate::engine::messaging::{publish, redelivery};
use crate::engine::store::MessageStatus;
use crate::engine::{Engine, Lender, Peer, routing};
use crate::ids::ChannelId;
use crate::objects::{ChannelDef, Namespace, Object, QueueDef, Rights};
use crate::status::{
    BlockingSubscription, ChannelStatus, Disk, LengthLimit, Point, QueueStatus, Segment, Segments,
    Status, UnitOwner, UnitStatus, Usage,
};

const MAX_LISTED_UNITS: usize = 20;
const OBJECTS_PER_HOLD: usize = 64;
const DEFAULT_MAXMSGL: u64 = 4 << 20;

/// The whole status but for its findings, which need no lock.
pub fn collect_status(lender: &mut impl Lender, peer: &Peer) -> Result<Status, Refusal> {
    lender.with_engine(|engine| {
        engine
            .access
            .authorise_qmgr(&mut engine.store, peer, Rights::INQ)
    })?;
    let mut status = lender.inspect(|inspector| inspector.qmgr_status());

    // The inbound channel with the lowest MAXMSGL, and that limit.
    let mut narrowest: Option<(u64, ChannelId)> = None;
    lender.for_each_object(
        Namespace::Channel,
        "",
        OBJECTS_PER_HOLD,
        |inspector, object| {
            let Some(channel) = object
                .as_channel()
                .filter(|_| object.kind.unbuilt().is_none() && !object.is_default_object())
            else {
                return;
            };
            status.channels.extend(inspector.channel_status(channel));
            let limit = inspector.catalog().max_length_of(channel);
            if !object.kind.sends() && narrowest.is_none_or(|(lowest, _)| limit < lowest) {
                narrowest = Some((limit, channel.id));
            }
        },
    );

    let mut dead_letter_queues = BTreeSet::new();
    lender.inspect(|inspector| {
        dead_letter_queues
            .extend(inspector.local_queue_behind(&inspector.catalog().qmgr().dead_letter_queue))
    });
    lender.for_each_object(
        Namespace::Queue,
        "",
        OBJECTS_PER_HOLD,
        |inspector, object| {
            let Some(queue) = object.as_queue() else {
                return;
            };
            dead_letter_queues.extend(inspector.local_queue_behind(&queue.backout_queue));
            let mut queue_status = inspector.queue_status(queue);
            if !queue.name.starts_with("SYSTEM.") {
                let entrance = narrowest
                    .and_then(|(_, channel)| inspector.catalog().get(channel)?.as_channel());
                queue_status.narrower = inspector.narrower_than(queue, entrance);
            }
            status.queues.push(queue_status);
        },
    );
    for queue in status
        .queues
        .iter_mut()
        .filter(|queue| dead_letter_queues.contains(&queue.name))
    {
        queue.usage = Usage::DeadLetters;
        queue.narrower = None;
    }
    lender.for_each_object(
        Namespace::Subscription,
        "",
        OBJECTS_PER_HOLD,
        |inspector, object| {
            status
                .blocking_subscriptions
                .extend(inspector.blocking_subscription(object));
        },
    );
    Ok(status)
}

impl Inspector<'_> {
    /// Without its queues and channels.
    fn qmgr_status(self) -> Status {
        let Engine {
            store,
            metrics,
            clients,
            ..
        } = self.engine;
        Status {
            qmgr: store.qmgr().name.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            uptime: store.uptime().as_secs_f64(),
            connections: clients.connections().len() as u64,
            log_bytes: store.log_size(),
            disk: self.disk(),
            log_fault: store.check_takes_puts().err().map(|why| why.text),
            torn_files: store.torn_files().to_vec(),
            has_deadq: store.qmgr().dead_letter_queue.is_some(),
            latency: Segments {
                processing: metrics.latency(Segment::Processing),
                sync: metrics.latency(Segment::Sync),
                wait: metrics.latency(Segment::Wait),
                transit: metrics.latency(Segment::Transit),
                consumer: metrics.latency(Segment::Consumer),
            },
            queues: Vec::new(),
            channels: Vec::new(),
            blocking_subscriptions: Vec::new(),
            units: self.oldest_units(),
            security_warnings: self.security_warnings(),
            // The server adds what the engine cannot know.
            ..Status::default()
        }
    }

    /// The last hour of a local queue, oldest first. It is empty if there is no such queue.
    pub fn queue_history(self, name: &str) -> Vec<Point> {
        let Engine { store, metrics, .. } = self.engine;
        let queue = self.catalog().find_queue(name);
        queue.map_or_else(|_| Vec::new(), |queue| metrics.history(store, queue.id))
    }

    pub(super) fn segment_bytes(self) -> u64 {
        self.engine.store.segment_bytes()
    }

    pub(super) fn disk(self) -> Option<Disk> {
        self.engine.store.disk_space().map(|space| Disk {
            free: space.free,
            total: space.total,
        })
    }

    pub(super) fn queue_status(self, queue: QueueDef) -> QueueStatus {
        let Engine {
            store,
            metrics,
            clients,
            dispatcher,
            channels,
            ..
        } = self.engine;
        let contents = store.state().queue(queue.id);
        let rates = metrics.rates(store, queue.id);
        let trigger = queue.trigger.is_on().then(|| self.explain_trigger(queue));
        QueueStatus {
            name: queue.name.to_owned(),
            usage: if queue.transmits {
                Usage::Transmission
            } else {
                Usage::Normal
            },
            depth: contents.depth,
            max_depth: queue.max_depth,
            ready: contents.count(MessageStatus::Ready),
            delayed: contents.count(MessageStatus::Delayed),
            often_retried: contents.often_retried,
            dead_letters: contents.dead_letters,
            refuses_puts: !queue.object.policy.allows_put,
            refuses_gets: !queue.object.policy.allows_get,
            lacks_channel: queue.transmits && channels.senders_of(queue.name).next().is_none(),
            uncommitted: contents.uncommitted(),
            stuck: contents.count(MessageStatus::Parked) + contents.count(MessageStatus::Damaged),
            damaged: contents.count(MessageStatus::Damaged),
            expired: contents.count(MessageStatus::Expired),
            why_parked: redelivery::why_parked(store, queue),
            bytes: contents.bytes,
            max_bytes: queue.max_bytes.unwrap_or(0),
            mean_size: metrics.mean_size(queue.id),
            oldest_age: metrics.oldest_age(store, queue.id).as_secs_f64(),
            arrived: contents.departed + contents.depth,
            departed: contents.departed,
            rate_in: rates.arriving,
            arrivals_ended: !rates.keeps_arriving,
            rate_out: rates.leaving,
            max_rate: queue.max_rate.unwrap_or(0),
            consumers: dispatcher
                .handlers(store, queue.id)
                .max(clients.usage().reading_handles(queue.id))
                .max(dispatcher.is_polled(store, queue.id).into()),
            producers: clients.usage().producing_handles(queue.id),
            wait: metrics.queue_latency(queue.id, Segment::Wait),
            consumer_time: metrics.queue_latency(queue.id, Segment::Consumer),
            narrower: None,
            trigger_fault: trigger
                .filter(|trigger| trigger.is_fault)
                .map(|trigger| trigger.text),
        }
    }

    fn blocking_subscription(self, object: &Object) -> Option<BlockingSubscription> {
        let subscription = object
            .as_subscription()
            .filter(|_| !object.is_default_object())?;
        let (filter, why) = publish::obstacle(&self.engine.store, subscription)?;
        Some(BlockingSubscription {
            cause: why.text,
            name: subscription.name.to_owned(),
            filter,
        })
    }

    fn channel_status(self, channel: ChannelDef) -> impl Iterator<Item = ChannelStatus> {
        self.channel_snapshots(channel)
            .into_iter()
            .map(move |snapshot| ChannelStatus {
                name: channel.name.to_owned(),
                r#type: channel.object.kind.keyword().to_owned(),
                status: snapshot.state.keyword().to_owned(),
                partner: snapshot.partner,
                waiting: snapshot.backlog,
                messages: snapshot.messages,
                bytes: snapshot.bytes,
                clients: snapshot.clients,
                transit: snapshot.transit,
                last_error: snapshot
                    .last_error
                    .map(|error| error.text)
                    .unwrap_or_default(),
            })
    }

    /// The lowest MAXMSGL on the way to or from a queue, if it is below the queue's own.
    /// `entrance` is the inbound channel with the lowest MAXMSGL. It counts only if the queue's is above the default.
    fn narrower_than(self, queue: QueueDef, entrance: Option<ChannelDef>) -> Option<LengthLimit> {
        let catalog = self.catalog();
        let queue_limit = queue.max_length;
        let senders = self
            .engine
            .channels
            .senders_of(queue.name)
            .map(|channel| catalog.channel(channel));
        let channels = senders.chain(entrance.filter(|_| queue_limit > DEFAULT_MAXMSGL));
        let limits = channels.map(|channel| (catalog.max_length_of(channel), channel.object));
        let (limit, object): (u64, &Object) = limits
            .chain([(catalog.qmgr().max_length, catalog.qmgr().object)])
            .min_by_key(|(limit, _)| *limit)?;
        (limit < queue_limit).then(|| LengthLimit {
            object: object.in_alter(),
            limit,
            queue_limit,
        })
    }

    /// Any message that is stored or moved from now on gets this sequence, or a higher one.
    pub fn next_sequence(self) -> u64 {
        self.engine.store.state().next_id()
    }

    /// The local queue that a name, such as a BOQNAME or a DEADQ, leads to.
    pub fn local_queue_behind(self, name: &Option<String>) -> Option<String> {
        let route = routing::resolve(self.catalog(), &name.as_ref()?.into()).ok()?;
        Some(self.catalog()[route.queue()?].name.clone())
    }

    fn oldest_units(self) -> Vec<UnitStatus> {
        let Engine {
            store,
            metrics,
            clients,
            ..
        } = self.engine;
        let mut open: Vec<_> = clients
            .connections()
            .filter_map(|client| Some((client.oldest_unit()?, client)))
            .collect();
        open.sort_by_key(|(unit, _)| *unit);
        let open = open
            .into_iter()
            .take(MAX_LISTED_UNITS)
            .map(|(unit, client)| UnitStatus {
                age: metrics.age(store, unit).as_secs_f64(),
                user: client.peer().to_string(),
                owner: UnitOwner::Connection(client.id().to_string()),
            });
        let prepared = store
            .state()
            .prepared
            .values()
            .take(MAX_LISTED_UNITS)
            .map(|(unit, _)| UnitStatus {
                age: store.steady_time().saturating_sub(unit.time) as f64 / 1e6,
                user: Peer::named(&unit.user, false).to_string(),
                owner: UnitOwner::Xid(unit.xid.clone()),
            });
        let mut units: Vec<_> = open.chain(prepared).collect();
        units.sort_by(|first, second| second.age.total_cmp(&first.age));
        units.truncate(MAX_LISTED_UNITS);
        units
    }
}
