//! Deduplication ids, which make a put idempotent across restarts of the application.
//!
//! Invariant: an id is used up exactly when its put takes effect, so a refused or rolled-back put can be sent again.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{MessageId, Quoted, Reason, Refusal};

use crate::engine::catalog::Catalog;
use crate::engine::routing::{self, Destination, Route};
use crate::engine::store::{Store, WORK_PER_HOLD};
use crate::engine::timers::Timer;
use crate::ids::UnitId;
use crate::journal::{DedupEntry, DedupScope, Record};
use crate::objects::{Namespace, Object};

/// The most ids that one queue manager remembers.
const MAX_ENTRIES: usize = 2_000_000;

/// Aliases of one queue share its ids, and they outlive its messages and its definition.
pub fn key(catalog: &Catalog, route: &Route, id: &str) -> Arc<str> {
    match &route.destination {
        Destination::Local(queue) => DedupEntry::key_for_queue(&catalog[*queue].name, id),
        Destination::Remote { to, .. } => DedupEntry::key_for_queue(to, id),
        Destination::Topic { string, .. } => DedupEntry::key_for_topic(string, id),
    }
}

pub fn window(catalog: &Catalog, route: &Route) -> Duration {
    match &route.destination {
        Destination::Local(queue) | Destination::Remote { xmitq: queue, .. } => {
            catalog.queue(*queue).dedup_window
        }
        Destination::Topic { string, .. } => {
            catalog.lineage(string).get(|topic| topic.dedup_window)
        }
    }
}

/// The message that used this key. `unit` is the asker's unit of work, if that has begun.
pub fn original_of(
    store: &Store,
    key: &str,
    unit: Option<UnitId>,
    persistent: bool,
) -> Result<Option<MessageId>, Refusal> {
    let id = Quoted(DedupEntry::split_key(key).1);
    match store.state().dedup.find(key) {
        Some((entry, _)) if entry.unit.is_none() && entry.until <= store.steady_time() => Ok(None),
        Some((entry, _)) if entry.unit.is_some() && entry.unit != unit => {
            let text = format!(
                "A unit of work that is still open has used the deduplication id {id}. Try again once it has ended."
            );
            Err(Refusal::new(Reason::OBJECT_IN_USE, text))
        }
        // Confirming the put would promise what a restart loses, and storing it would double the message.
        Some((entry, None)) if persistent => {
            let text = format!(
                "Message {} has used the deduplication id {id}, and is not persistent, so this persistent put is not stored. Send it as non-persistent too, or with another id.",
                entry.message_id
            );
            Err(Refusal::new(Reason::INCONSISTENT_PERSISTENCE, text))
        }
        Some((entry, _)) => Ok(Some(entry.message_id)),
        None if store.state().dedup.all.len() >= MAX_ENTRIES => {
            let text = format!(
                "The queue manager remembers {MAX_ENTRIES} deduplication ids, which is its limit. Try again later, and shorten DEDUPINT on the busiest queues."
            );
            Err(Refusal::new(Reason::Q_SPACE_NOT_AVAILABLE, text))
        }
        None => Ok(None),
    }
}

/// It must share an atomic group with the put.
pub fn use_up(
    store: &mut Store,
    key: Arc<str>,
    window: Duration,
    message_id: MessageId,
    unit: Option<UnitId>,
    persistent: bool,
) {
    let until = store.steady_time_after(window);
    let id = store.new_id();
    store.record(
        Record::Dedup {
            id,
            entry: DedupEntry {
                key,
                message_id,
                until,
                unit,
            },
        },
        persistent,
    );
}

/// Applies a new DEDUPINT to the ids that are remembered already, so that an operator can free their space.
#[derive(Debug, Default)]
pub struct DedupReview {
    /// The last key that it has looked at.
    cursor: Arc<str>,
}

impl DedupReview {
    pub fn begin(&mut self, store: &mut Store) {
        self.cursor = Arc::default();
        store
            .env
            .set_timer_after(Timer::DedupReview, Duration::ZERO);
    }

    pub fn advance(&mut self, store: &mut Store) {
        let keys: Vec<Arc<str>> = store
            .state()
            .dedup
            .keys_after(&self.cursor)
            .take(WORK_PER_HOLD)
            .cloned()
            .collect();
        let Some(last) = keys.last() else { return };
        self.cursor = Arc::clone(last);
        let remote_window = OnceCell::new();
        for key in keys {
            let catalog = store.catalog();
            let current = match DedupEntry::split_key(&key).0 {
                DedupScope::Topic(topic) => routing::resolve_topic(catalog, &topic)
                    .ok()
                    .map(|route| window(catalog, &route)),
                // The progress of an import has a lifetime of its own.
                DedupScope::Import(_) => None,
                DedupScope::RemoteQueue(_) => {
                    *remote_window.get_or_init(|| longest_remote_window(catalog))
                }
                DedupScope::Queue(name) => catalog
                    .lookup(Namespace::Queue, name)
                    .and_then(Object::as_queue)
                    .map(|queue| queue.dedup_window),
            };
            if let Some(current) = current {
                store.shorten_dedup_entry(&key, store.steady_time_after(current));
            }
        }
        store
            .env
            .set_timer_after(Timer::DedupReview, Duration::ZERO);
    }
}

/// The key of a remote put does not say which transmission queue it used, so only the longest window is safe.
fn longest_remote_window(catalog: &Catalog) -> Option<Duration> {
    catalog
        .starting_with(Namespace::Queue, "")
        .filter_map(Object::as_queue)
        .filter(|queue| queue.transmits)
        .map(|queue| queue.dedup_window)
        .max()
}
