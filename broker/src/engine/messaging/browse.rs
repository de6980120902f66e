//! Looking at a queue's messages, a page at a time. The cursor is a place on the queue, so the broker keeps nothing.

use std::sync::Arc;

use keelmq_protocol::limits::MAX_BROWSE;
use keelmq_protocol::{
    Listed, MessageId, MessageRef, MessageStanding, OLDEST_FIRST, Reason, Refusal, Selector,
};

use super::placement;
use crate::engine::api::{Bodies, Browse, Call, Event, Purpose, Reply};
use crate::engine::store::{Durable, MessageStatus, Slot, Store, Wanted, depths_of};
use crate::ids::{ChannelId, QueueId};
use crate::journal::QueuePosition;
use crate::selector::Expression;

/// A page ends with the message that takes its bodies past this, since the client buffers a page.
const PAGE_BYTES: u64 = 4 << 20;

fn standing_of(status: MessageStatus) -> MessageStanding {
    match status {
        MessageStatus::Ready => MessageStanding::Ready,
        MessageStatus::Delayed => MessageStanding::Delayed,
        MessageStatus::Blocked => MessageStanding::Blocked,
        MessageStatus::Parked | MessageStatus::Expired => MessageStanding::Parked,
        MessageStatus::Damaged => MessageStanding::Damaged,
        MessageStatus::Held
        | MessageStatus::Pending
        | MessageStatus::Taken
        | MessageStatus::Bound => MessageStanding::Held,
    }
}

/// False for a message that is about to be discarded.
fn is_shown(store: &Store, slot: Slot) -> bool {
    !store.is_expired(slot) || store.messages().is_set_aside(slot)
}

/// No place has the rank of [`OLDEST_FIRST`], so a cursor with that rank holds the last sequence instead.
fn is_by_arrival(cursor: u64) -> bool {
    QueuePosition(cursor).rank() == QueuePosition(OLDEST_FIRST).rank()
}

/// The cursor that goes on after this message, in the same order as `after`.
fn cursor_after(store: &Store, after: u64, slot: Slot) -> u64 {
    let place = store.messages()[slot].place;
    if is_by_arrival(after) {
        OLDEST_FIRST | place.sequence()
    } else {
        place.0
    }
}

fn page_after(
    store: &Store,
    queue: QueueId,
    after: u64,
    selector: &Selector,
    count: usize,
    with_damaged: bool,
) -> Vec<Slot> {
    let state = store.state();
    let visible_after = |place| {
        state.queue(queue).visible_after(
            state.queue_key(queue),
            place,
            selector,
            count,
            with_damaged,
            &state.messages,
        )
    };
    if !is_by_arrival(after) {
        return visible_after(QueuePosition(after));
    }
    let place_of = |slot: &Slot| state.messages[*slot].place;
    let last_sequence = QueuePosition(after).sequence();
    let mut merged = Vec::new();
    let mut rank = 0;
    while rank < QueuePosition::RANKS {
        let found = visible_after(QueuePosition::in_rank(rank, last_sequence));
        let ranks = found.iter().map(|slot| place_of(slot).rank());
        merged.extend(found.iter().filter(|slot| place_of(slot).rank() == rank));
        // The ranks that it passed over are empty.
        let is_last = found.len() < count;
        rank = match ranks.filter(|other| *other > rank).min() {
            Some(next) => next,
            None if is_last => break,
            None => rank + 1,
        };
    }
    merged.sort_unstable_by_key(|slot| place_of(slot).sequence());
    merged.truncate(count);
    merged
}

/// Counts the messages that a reader wants. While a selection has untested messages, one of them may match, so the
/// count of ready messages is then one higher.
pub fn count(store: &Store, queue: QueueId, wanted: &Wanted) -> Durable<Reply> {
    /// The most messages with one correlation id that are counted.
    const MAX_COUNTED: usize = 1024;
    let contents = store.state().queue(queue);
    let depths = match wanted {
        Wanted::Ids(ids) if *ids == Selector::default() => contents.depths(),
        Wanted::Ids(ids) => {
            let slots = page_after(store, queue, 0, ids, MAX_COUNTED, false);
            let statuses = || slots.iter().map(|slot| store.messages()[*slot].status);
            depths_of(|wanted| statuses().filter(|status| *status == wanted).count() as u64)
        }
        Wanted::Selection(id) => {
            let selection = &contents.selections[id];
            let mut depths = depths_of(|status| selection.count(status));
            depths.ready += u64::from(!selection.is_complete());
            depths
        }
    };
    Durable::after(contents.changed_at, Reply::Counted(depths))
}

/// Sends copies of one page of messages, and returns the reply that ends it. `channel` is the client's.
///
/// The front end applies `selector` as it reads the messages, so a page can come out empty.
pub fn browse(
    store: &mut Store,
    call: Call,
    queue: QueueId,
    channel: Option<ChannelId>,
    browse: &Browse,
    selector: Option<&Arc<Expression>>,
) -> Result<Durable<Reply>, Refusal> {
    let count = browse.count.clamp(1, MAX_BROWSE) as usize;
    let found = page_after(
        store,
        queue,
        browse.after,
        &browse.selector,
        count + 1,
        false,
    );
    let mut page = Vec::new();
    let mut bytes = 0;
    let mut longest = 0;
    for &slot in found.iter().take(count) {
        if bytes >= PAGE_BYTES {
            break;
        }
        let length = u64::from(store.state().body_length(slot));
        bytes += length;
        longest = longest.max(length);
        page.push(slot);
    }
    if browse.bodies == Bodies::Whole {
        placement::check_client_channel(store.catalog(), channel, longest)?;
    }
    let next = page
        .last()
        .filter(|_| page.len() < found.len())
        .map(|last| cursor_after(store, browse.after, *last));
    let mut position = store.state().queue(queue).changed_at;
    for slot in page {
        if is_shown(store, slot) {
            let purpose = Purpose::Browse {
                standing: standing_of(store.messages()[slot].status),
                bodies: browse.bodies,
                place: cursor_after(store, browse.after, slot),
                length: store.state().body_length(slot),
            };
            let event = store
                .message_event(call.number, purpose, slot)
                .and_after(position)
                .map(|mut event| {
                    if let Event::Message(message) = &mut event {
                        message.selector = selector.cloned();
                    }
                    event
                });
            position = event.position();
            store.send(call.connection, event);
        }
    }
    Ok(Durable::after(position, Reply::BrowseEnd { next }))
}

/// Names one page of messages. It reads nothing from disk, so it shows damaged ones too.
pub fn list(
    store: &Store,
    queue: QueueId,
    message_id: Option<MessageId>,
    after: u64,
) -> Durable<Reply> {
    const PAGE: usize = MAX_BROWSE as usize;
    let messages = store.messages();
    let page = page_after(
        store,
        queue,
        after,
        &Selector {
            message_id,
            correl_id: None,
        },
        PAGE,
        true,
    );
    let next = page
        .get(PAGE - 1)
        .map(|last| cursor_after(store, after, *last));
    let shown = page
        .into_iter()
        .filter(|slot| messages[*slot].status == MessageStatus::Damaged || is_shown(store, *slot));
    let listed = shown.map(|slot| Listed {
        message: MessageRef {
            stored: messages[slot].id.0,
            id: messages.message_id(slot),
        },
        standing: standing_of(messages[slot].status),
        dead_letter: messages
            .dead_letter_header(slot)
            .map(|header| (Reason(header.reason), header.intended.clone())),
        length: store.state().body_length(slot),
        expired: messages.is_marked_expired(slot) || store.is_expired(slot),
    });
    Durable::after(
        store.state().queue(queue).changed_at,
        Reply::Listed {
            messages: listed.collect(),
            next,
        },
    )
}
