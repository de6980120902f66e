//! The command queue, as the command server sees it.
//!
//! Invariant: a command leaves its queue before it runs. A crash can lose its reply, and never repeats it.

use bytes::Bytes;
use keelmq_protocol::{Descriptor, MessageId};

use super::access::{Access, Peer};
use super::api::{Outgoing, Purpose};
use super::messaging::expiry;
use super::messaging::reports::{self, Notification, OwnMessage};
use super::store::{MessageStatus, Store, Wanted};
use crate::journal::{Envelope, Id};
use crate::objects::COMMAND_QUEUE;

/// What the reply to a command needs to know of its message.
#[derive(Debug, Clone, Copy)]
pub struct TakenCommand {
    id: MessageId,
    persistent: bool,
}

/// Holds the next command, for the driver to read once the log is synced.
pub fn next(store: &mut Store) -> Option<Outgoing> {
    let queue = store
        .catalog()
        .find_queue(COMMAND_QUEUE)
        .ok()
        .filter(|queue| queue.object.policy.allows_get)?
        .id;
    let slot = expiry::first_ready(store, queue, &Wanted::ANY)?;
    store.set_status(slot, MessageStatus::Held);
    Some(store.outgoing_after_sync(
        Purpose::Delivery {
            delivery: 0,
            lease: None,
            offer: None,
        },
        slot,
    ))
}

/// Removes a held command from its queue. None means that it could not be read, or is gone.
pub fn take(store: &mut Store, message: Id, is_readable: bool) -> Option<TakenCommand> {
    let slot = store.messages().find(message)?;
    if !is_readable {
        store.set_status(slot, MessageStatus::Damaged);
        return None;
    }
    let entry = &store.messages()[slot];
    let taken = TakenCommand {
        id: store.messages().message_id(slot),
        persistent: entry.is_persistent(),
    };
    reports::remove_delivered(store, slot);
    Some(taken)
}

pub fn answer(
    store: &mut Store,
    access: &mut Access,
    peer: &Peer,
    command: &Envelope,
    taken: TakenCommand,
    answer: Descriptor,
    body: Bytes,
) {
    let Some(to) = command.reply_to.clone() else {
        return;
    };
    let envelope = Envelope::new(
        0,
        command.user.clone(),
        Descriptor {
            correl_id: Some(command.id_for_replies(taken.id)),
            ..answer
        },
    );
    let allowed = access.authorise_address(store, peer, &to);
    let reply = Notification {
        to,
        persistent: taken.persistent,
        message: OwnMessage {
            envelope,
            body,
            priority: 0,
        },
    };
    match allowed {
        Ok(()) => reports::send(store, reply),
        Err(why) => reports::dead_letter(store, reply, &why),
    }
    store.flush();
}
