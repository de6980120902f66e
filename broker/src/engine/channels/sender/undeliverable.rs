//! What a sender does with a message that its channel cannot carry, or that cannot be read.

use std::collections::BTreeSet;

use keelmq_protocol::{Feedback, Reason, Refusal, Terms, VERSION};

use crate::engine::channels::connection::End;
use crate::engine::messaging::{reports, storing};
use crate::engine::store::{MessageStatus, Slot, Store};
use crate::journal::{Counts, Header, Id, QueuePosition, Record, Transit};

pub fn transit_of(store: &Store, slot: Slot) -> &Transit {
    match store.messages().headers.get(&slot) {
        Some(Header::Transit(transit)) => transit,
        _ => unreachable!("only routed messages are on a transmission queue"),
    }
}

pub fn can_carry(end: &End, slot: Slot, terms: Terms) -> bool {
    end.store.state().body_length(slot) <= terms.max_length
        && (end.connection.version > VERSION || !end.store.messages().extended.contains(slot))
}

/// Takes the message out of the channel's way. The error is why it stays.
pub fn pass_over(
    end: &mut End,
    slot: Slot,
    terms: Terms,
    unreadable: &mut BTreeSet<Id>,
) -> Result<(), Refusal> {
    let message = end.store.messages()[slot].id;
    let passed = if unreadable.contains(&message) {
        set_aside(end, slot)
    } else {
        turn_away(end, slot, terms)
    };
    if passed.is_ok() {
        unreadable.remove(&message);
    } else {
        keep_in_front(end.store, slot);
    }
    passed
}

/// A message that stays must not be overtaken by a later one of higher priority.
fn keep_in_front(store: &mut Store, slot: Slot) {
    if store.messages()[slot].place.is_in_front() {
        return;
    }
    let place = QueuePosition::in_front(store.new_sequences(1));
    let messages = store.messages();
    let record = Record::Move {
        message: messages[slot].id,
        queue: store.queue_of(slot),
        place,
        header: messages.headers.get(&slot).cloned(),
        counts: messages.counts(slot),
    };
    store.record(record, messages[slot].is_persistent());
}

fn why_not_carried(end: &End, slot: Slot, terms: Terms) -> Refusal {
    let id = end.store.messages().message_id(slot);
    let length = end.store.state().body_length(slot);
    let destination = &transit_of(end.store, slot).destination;
    let (there, theirs) = end
        .connection
        .partner
        .as_ref()
        .expect("the handshake is over");
    if length <= terms.max_length {
        let text = format!(
            "Message {id} has typed properties or other fields that {there} would lose, because it runs an older release. Upgrade {there}, and then replay the message."
        );
        return Refusal::new(Reason::FUNCTION_NOT_SUPPORTED, text);
    }
    let text = format!(
        "Message {id} has {length} bytes, and {} carries {}: its MAXMSGL or the queue manager's allows {} on {} and {} on {there}. \
         Raise them: `keelmq route {destination} --size {length}` prints the commands.",
        end.channel(),
        terms.max_length,
        end.connection.ours.max_length,
        end.store.qmgr().name,
        theirs.max_length,
    );
    Refusal::new(Reason::MSG_TOO_BIG_FOR_CHANNEL, text)
}

fn turn_away(end: &mut End, slot: Slot, terms: Terms) -> Result<(), Refusal> {
    let why = why_not_carried(end, slot, terms);
    let entry = &end.store.messages()[slot];
    let length = end.store.state().body_length(slot);
    let destination = &transit_of(end.store, slot).destination;
    match end.place_dead_letter(&why, destination, length, entry.is_persistent()) {
        Ok(placement) => {
            storing::move_message(end.store, slot, placement, Counts::default());
            end.run
                .note_dead_letter(end.store, end.connection.channel, &why);
        }
        Err(_) if terms.fast && !entry.is_persistent() => {
            let report = reports::report(end.store, slot, Feedback(why.reason.0));
            reports::remove_with_report(end.store, slot, report);
            end.run
                .note_dropped(end.store, end.connection.channel, &why);
        }
        Err(both) => return Err(both),
    }
    Ok(())
}

fn set_aside(end: &mut End, slot: Slot) -> Result<(), Refusal> {
    let channel = end.channel();
    if !channel.uses_dead_letter_queue {
        let text = format!(
            "Message {} cannot be read from disk, and {channel} has USEDLQ(NO), so none may overtake it. Remove it with `keelmq discard --msg-id`.",
            end.store.messages().message_id(slot)
        );
        return Err(Refusal::new(Reason::MESSAGE_DAMAGED, text));
    }
    end.store.set_status(slot, MessageStatus::Damaged);
    Ok(())
}
