//! Discards messages whose time is over, so that none is ever delivered.
//!
//! A dead letter or a parked message stays, marked as expired, because an operator has yet to see it.

use keelmq_protocol::Feedback;

use super::reports;
use crate::engine::env::Counter;
use crate::engine::store::{Slot, Store, Wanted};
use crate::ids::QueueId;
use crate::journal::Record;

/// The first ready message that has not expired. It discards the expired ones on its way.
///
/// None also comes when that used up the budget. The queue is then deferred.
pub fn first_ready(store: &mut Store, queue: QueueId, wanted: &Wanted) -> Option<Slot> {
    loop {
        let slot = store.first_ready(queue, wanted)?;
        if !store.is_expired(slot) {
            return Some(slot);
        }
        if !store.may_write_for_reader(queue) {
            return None;
        }
        expire(store, slot);
    }
}

/// Discards up to `count` messages, whether or not anybody reads their queues.
pub fn expire_due(store: &mut Store, count: usize) {
    for _ in 0..count {
        if !store.has_expired_messages() || store.must_wait() {
            return;
        }
        if let Some(slot) = store.next_expired() {
            expire(store, slot);
        }
    }
}

pub(super) fn expire(store: &mut Store, slot: Slot) {
    store.env.count(store.queue_of(slot), Counter::Expired);
    let report = reports::report(store, slot, Feedback::EXPIRED);
    if !store.messages().is_set_aside(slot) {
        return reports::remove_with_report(store, slot, report);
    }
    let entry = &store.messages()[slot];
    let (message, persistent) = (entry.id, entry.is_persistent());
    store.atomically_if(report.is_some(), |store| {
        store.record(Record::Expire { message }, persistent);
        if let Some(report) = report {
            reports::send(store, report);
        }
    });
}
