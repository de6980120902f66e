//! Stores or moves a message, in one atomic group with all that follows from its arrival.

use std::sync::Arc;

use super::placement::{self, Body, InUnit, NewMessage, Placement};
use super::{dead_letters, reports, retained, streaming};
use crate::engine::store::{Slot, Store};
use crate::journal::{Counts, Header, Id, Record};

pub fn store_message(
    store: &mut Store,
    mut placement: Placement,
    mut new: NewMessage,
    in_unit: Option<InUnit>,
) {
    match placement.stream.take().map(|stream| *stream) {
        None => store_one(store, placement, new, in_unit),
        Some(Err(why)) => {
            streaming::note_missed_copy(store, placement.target.queue(), &why);
            store_one(store, placement, new, in_unit);
        }
        // The two are on different queues, so they can have the same place in their unit of work.
        Some(Ok(copy)) => store.atomically_if(true, |store| {
            share_body(store, &mut new, placement.persistent);
            store_one(store, copy, streaming::copy_of(&new), in_unit);
            store_one(store, placement, new, in_unit);
        }),
    }
}

/// Gives the body a record of its own, so that several messages can have it.
pub(super) fn share_body(store: &mut Store, message: &mut NewMessage, persistent: bool) {
    if let Body::Inline(bytes) = &message.body {
        let id = store.new_id();
        let length = bytes.len() as u32;
        store.record_with_body(
            Record::Chunk { body: id, index: 0 },
            bytes.clone(),
            persistent,
        );
        message.body = Body::Chunked { id, length };
    }
}

fn store_one(store: &mut Store, placement: Placement, new: NewMessage, in_unit: Option<InUnit>) {
    let has_consequences = in_unit.is_none()
        && !new.is_restored
        && (new.envelope.reports.any()
            || matches!(
                placement.header,
                Some(Header::Dead(_) | Header::Retained(_))
            ));
    store.atomically_if(has_consequences, |store| {
        let message = placement::insert(store, placement, new, in_unit);
        if has_consequences {
            note_arrival(store, message);
        }
    });
}

/// One record moves it, under the same id: to the back of its new queue, unless its key waits for it there.
pub fn move_message(store: &mut Store, slot: Slot, placement: Placement, counts: Counts) {
    let Placement { target, header, .. } = placement;
    let queue = target.queue();
    let sequence = match store.state().turn_of(slot) {
        Some((held_on, _, sequence)) if held_on == queue && header.is_none() => sequence,
        _ => store.new_sequences(1),
    };
    let messages = store.messages();
    let entry = &messages[slot];
    let message = entry.id;
    let persistent = entry.is_persistent();
    assert!(
        placement.persistent || !persistent,
        "a logged move to a temporary queue could not be replayed"
    );
    // A dead letter was reported when it became one.
    let is_news =
        !matches!(&header, Some(Header::Dead(_))) || header.as_ref() != messages.headers.get(&slot);
    let place = placement::place_on(
        store,
        queue,
        entry.priority,
        sequence,
        messages.keys.contains_key(&slot) && header.is_some(),
    );
    store.atomically_if(messages.report_requests.contains_key(&slot), |store| {
        store.record(
            Record::Move {
                message,
                queue,
                place,
                header,
                counts,
            },
            persistent,
        );
        if is_news {
            note_arrival(store, message);
        }
    });
}

fn note_arrival(store: &mut Store, message: Id) {
    if let Some(slot) = store.messages().find(message)
        && let Some(report) = reports::arrival_report(store, slot)
    {
        reports::send(store, report);
    }
    act_on_header(store, message);
}

/// Does what a message's header calls for once the message is on its queue for good.
pub(super) fn act_on_header(store: &mut Store, message: Id) {
    let Some(slot) = store.messages().find(message) else {
        return;
    };
    if let Some(Header::Retained(topic)) = store.messages().headers.get(&slot) {
        retained::remove_older(store, &Arc::clone(topic), 1);
    } else {
        dead_letters::announce(store, slot);
    }
}
