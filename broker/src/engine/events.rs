//! Events for operators: a JSON message on an event queue, and a line in the log.
//!
//! Invariant: an event causes no other event. Event queues raise no depth events, and an event that its queue
//! refuses is never dead-lettered.

use std::time::Duration;

use foldhash::HashMap;
use keelmq_protocol::{MessageId, Reason, Refusal};
use keelmq_storage::disk::Space;
use serde_json::{Value, json};

use super::env::{Level, LineLimiter};
use super::messaging::expiry;
use super::messaging::placement::{self, Candidate, Placement};
use super::messaging::reports::{self, OwnMessage};
use super::routing::Route;
use super::store::{Store, Wanted, Write};
use crate::ids::{ChannelId, ObjectId, QueueId};
use crate::journal::DeadLetterHeader;
use crate::objects::{EVENT_QUEUES, QmgrConfig};

/// The time between the events of one kind, after a burst.
const INTERVAL: Duration = Duration::from_millis(50);
/// The disk is low below a tenth of its size, but never with this much free.
const AMPLE_DISK: u64 = 20 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum EventKind {
    DepthHigh,
    DepthLow,
    QueueFull,
    ChannelStopped,
    DeadLettered,
    BackedOut,
    DiskLow,
}

impl EventKind {
    /// Its name, and IBM's reason code if there is one.
    fn name_and_reason(self) -> (&'static str, Option<u16>) {
        match self {
            Self::DepthHigh => ("queue_depth_high", Some(2224)),
            Self::DepthLow => ("queue_depth_low", Some(2225)),
            Self::QueueFull => ("queue_full", Some(Reason::Q_FULL.0)),
            Self::ChannelStopped => ("channel_stopped", Some(2283)),
            Self::DeadLettered => ("dead_lettered", None),
            Self::BackedOut => ("backed_out", None),
            Self::DiskLow => ("disk_low", None),
        }
    }

    /// None if the queue manager has such events turned off.
    fn queue(self, qmgr: &QmgrConfig) -> Option<&'static str> {
        let [performance, channel, general] = EVENT_QUEUES;
        match self {
            Self::DepthHigh | Self::DepthLow | Self::QueueFull => {
                qmgr.has_depth_events.then_some(performance)
            }
            Self::ChannelStopped => qmgr.has_channel_events.then_some(channel),
            Self::DeadLettered | Self::BackedOut => qmgr.has_dead_letter_events.then_some(general),
            Self::DiskLow => Some(general),
        }
    }
}

#[derive(Debug, Default)]
pub struct Events {
    /// The events that wait to be stored, each with its queue. They wait so that none lands in the middle of its cause.
    raised: Vec<(&'static str, Value)>,
    limiters: [LineLimiter; EventKind::DiskLow as usize + 1],
    disk_is_low: bool,
    /// Only for the queues that have raised a depth event since they were last low.
    alarms: HashMap<ObjectId, DepthAlarms>,
}

#[derive(Debug, Default)]
struct DepthAlarms {
    high: bool,
    full: bool,
}

impl Events {
    fn raise(
        &mut self,
        store: &mut Store,
        kind: EventKind,
        describe: impl FnOnce(&Store) -> (String, Value),
    ) {
        let now = store.env.now();
        let Some(missed) = self.limiters[kind as usize].admit(now.uptime, INTERVAL) else {
            return;
        };
        let (mut text, details) = describe(store);
        if let Some(queue) = kind.queue(&store.qmgr()) {
            let (name, reason) = kind.name_and_reason();
            let time = jiff::Timestamp::from_microsecond(now.wall as i64)
                .unwrap_or_default()
                .to_string();
            let mut body = json!({ "event": name, "reason": reason, "qmgr": store.qmgr().name, "time": time, "text": text, "missed": missed });
            for (key, value) in details.as_object().into_iter().flatten() {
                body[key] = value.clone();
            }
            self.raised.push((queue, body));
        }
        if missed > 0 {
            text += &format!(" {missed} more such events were left out.");
        }
        store.env.log(
            if kind == EventKind::DepthLow {
                Level::Info
            } else {
                Level::Warning
            },
            text,
        );
    }

    pub fn store_raised(&mut self, store: &mut Store) {
        for (queue, body) in self.raised.drain(..) {
            let body = body.to_string();
            if let Ok(queue) = store.catalog().find_queue(queue)
                && let Ok(placement) = make_room(store, queue.id, body.len() as u64)
            {
                reports::store_own(store, placement, OwnMessage::json(body));
            }
        }
    }

    pub fn forget(&mut self, object: ObjectId) {
        self.alarms.remove(&object);
    }

    pub fn review_depth(&mut self, store: &mut Store, id: QueueId) {
        let queue = store.queue(id);
        let depth = store.depth(id);
        if depth >= queue.high_depth {
            let alarms = self.alarms.entry(id.into()).or_default();
            let is_new = !alarms.high;
            alarms.high = true;
            if is_new && queue.has_high_event {
                self.raise_for_queue(
                    store,
                    EventKind::DepthHigh,
                    id,
                    "is filling. Add consumers, or raise MAXDEPTH",
                );
            }
        } else if depth <= queue.low_depth
            && self.alarms.remove(&id.into()).is_some()
            && queue.has_low_event
        {
            self.raise_for_queue(store, EventKind::DepthLow, id, "is low again");
        }
    }

    pub fn note_full(&mut self, store: &mut Store, queue: QueueId) {
        if store.catalog().get(queue).is_none() {
            return;
        }
        self.review_depth(store, queue);
        let alarms = self.alarms.entry(queue.into()).or_default();
        let is_new = !alarms.full;
        alarms.full = true;
        if is_new && store.queue(queue).has_full_event {
            self.raise_for_queue(
                store,
                EventKind::QueueFull,
                queue,
                "is full, and refuses puts. Add consumers, or raise MAXDEPTH",
            );
        }
    }

    fn raise_for_queue(
        &mut self,
        store: &mut Store,
        kind: EventKind,
        id: QueueId,
        condition: &str,
    ) {
        if EVENT_QUEUES.contains(&store.queue(id).name) {
            return;
        }
        self.raise(store, kind, |store| {
            let queue = store.queue(id);
            let depth = store.depth(id);
            let text = format!(
                "{queue} {condition}. It holds {depth} of {}.",
                queue.max_depth
            );
            (
                text,
                json!({ "queue": queue.name, "depth": depth, "max_depth": queue.max_depth }),
            )
        });
    }

    pub fn note_dead_letter(
        &mut self,
        store: &mut Store,
        queue: QueueId,
        id: MessageId,
        header: &DeadLetterHeader,
    ) {
        if store.catalog().get(queue).is_none() {
            return;
        }
        let kind = if header.backout.is_some() {
            EventKind::BackedOut
        } else {
            EventKind::DeadLettered
        };
        self.raise(store, kind, |store| {
            let queue = store.queue(queue);
            let DeadLetterHeader { reason, intended, text, by, .. } = header;
            let text = format!("Message {id} for {intended} is now on {queue}, because of {}: {text}", Reason(*reason));
            (text, json!({ "reason": reason, "msg_id": id.to_string(), "queue": queue.name, "meant_for": intended.to_string(), "by": by }))
        });
    }

    pub fn note_channel_stopped(&mut self, store: &mut Store, channel: ChannelId, why: &str) {
        if store.catalog().get(channel).is_none() {
            return;
        }
        self.raise(store, EventKind::ChannelStopped, |store| {
            let channel = store.catalog().channel(channel);
            (
                format!("{channel} has stopped. {why}"),
                json!({ "channel": channel.name }),
            )
        });
    }

    pub fn review_disk(&mut self, store: &mut Store) {
        let Some(Space { mut free, total }) = store.disk_space() else {
            return;
        };
        let mut low = AMPLE_DISK.min(total / 10);
        let mut remedy = "free some space";
        if let Some(limit) = store.qmgr().max_log_size
            && free >= low
            && !store.refuses_puts()
        {
            free = limit.saturating_sub(store.log_size());
            low = limit / 10;
            remedy = "raise MAXLOGSZ";
        }
        if free >= low && !store.refuses_puts() {
            self.disk_is_low &= free <= low + low / 2;
        } else if !self.disk_is_low {
            self.disk_is_low = true;
            let text = format!(
                "The log has room for only {} MiB more. Drain some queues, or {remedy}.",
                free >> 20
            );
            self.raise(store, EventKind::DiskLow, |_| {
                (text, json!({ "free_bytes": free }))
            });
        }
    }
}

/// A full event queue gives up its oldest event, since the newest matter most.
fn make_room(store: &mut Store, queue: QueueId, length: u64) -> Result<Placement, Refusal> {
    let place = |store: &Store| {
        placement::check_queue(store, &Route::to(queue), Candidate::new(length, false))
    };
    if place(store).is_err_and(|why| why.reason == Reason::Q_FULL)
        && let Some(oldest) = expiry::first_ready(store, queue, &Wanted::ANY)
        && !store.messages()[oldest].is_persistent()
    {
        store.remove_message(oldest);
    }
    store.check_space_for_messages(Write::NewData, false, length)?;
    place(store)
}
