//! Replays, moves or discards the messages that an operator has chosen.
//!
//! Invariant: an operation acts on the stored message that it names, and never on another copy with the same id.

use std::collections::BTreeMap;

use keelmq_protocol::limits::MAX_REDRIVE;
use keelmq_protocol::{Address, MessageId, MessageRef, Reason, Redrive, Refusal};

use super::placement::{self, Candidate, Placement};
use super::{expiry, relocation, storing};
use crate::engine::access::{Access, Peer};
use crate::engine::api::{Chosen, Shown};
use crate::engine::env::Level;
use crate::engine::routing::{self, Route};
use crate::engine::store::{MessageStatus, Slot, Store, Write};
use crate::ids::{Id, QueueId};
use crate::journal::{Counts, Header};
use crate::objects::{COMMAND_QUEUE, Rights};

/// One operation's action on the messages of one queue.
pub struct Redriving<'a> {
    pub peer: &'a Peer,
    pub queue: QueueId,
    pub action: &'a Redrive,
    pub dry_run: bool,
}

/// Whether no client or channel has the message.
fn is_free(status: MessageStatus) -> bool {
    status.is_queued() || status == MessageStatus::Damaged
}

fn is_as_shown(store: &Store, slot: Slot, shown: Shown) -> bool {
    let messages = store.messages();
    let has_failed = messages.is_set_aside(slot) || messages[slot].status == MessageStatus::Damaged;
    messages[slot].place.sequence() < shown.before && (has_failed || !shown.had_failed)
}

impl Redriving<'_> {
    /// Returns the refusal of each message, or None for one that was done.
    pub fn run(
        &self,
        store: &mut Store,
        access: &mut Access,
        chosen: &Chosen,
    ) -> Result<Vec<Option<Refusal>>, Refusal> {
        let count = match chosen {
            Chosen::ById(ids) => ids.len(),
            Chosen::Listed(listed) | Chosen::Shown(listed, _) => listed.len(),
        };
        if count > MAX_REDRIVE {
            return Err(Refusal::new(
                Reason::LIMIT_REACHED,
                format!("One request takes {MAX_REDRIVE} messages. Send several."),
            ));
        }
        let messages: Vec<Result<MessageRef, Refusal>> = match chosen {
            Chosen::ById(ids) => (0..count)
                .map(|index| self.find_by_id(store, ids, index))
                .collect(),
            Chosen::Listed(listed) | Chosen::Shown(listed, _) => {
                listed.iter().copied().map(Ok).collect()
            }
        };
        let mut refusals = Vec::new();
        let mut done = BTreeMap::<Option<Address>, Vec<MessageId>>::new();
        for message in messages {
            let result = message.and_then(|message| {
                let slot = self.find_listed(store, message)?;
                if matches!(chosen, Chosen::Shown(_, shown) if !is_as_shown(store, slot, *shown)) {
                    return Err(self.has_left(store, message.id));
                }
                let destination = self.act_on(store, access, slot)?;
                done.entry(destination).or_default().push(message.id);
                Ok(())
            });
            let is_last = matches!((chosen, &result), (Chosen::Shown(..), Err(why)) if !Shown::concerns_one(why));
            refusals.push(result.err());
            if is_last {
                break;
            }
        }
        if !self.dry_run {
            for (destination, ids) in done {
                self.audit(store, destination.as_ref(), &ids);
            }
        }
        Ok(refusals)
    }

    /// It names only the first and the last id, so that a long run does not push all else out of the audit log.
    fn audit(&self, store: &mut Store, destination: Option<&Address>, ids: &[MessageId]) {
        let which = match ids {
            [] => return,
            [only] => format!("1 message, {only},"),
            [first, .., last] => format!("{} messages, first {first} and last {last},", ids.len()),
        };
        let queue = store.queue(self.queue);
        let what = match destination {
            Some(address) if matches!(self.action, Redrive::Forward(_)) => {
                format!("moved {which} from {queue} to {address}")
            }
            Some(address) => format!("replayed {which} from {queue} to {address}"),
            None => format!("discarded {which} from {queue}"),
        };
        store
            .env
            .log(Level::Change, format!("By {}: {what}.", self.peer));
    }

    /// The copies of a publication share an id. Naming it once for each of them takes them in order.
    fn find_by_id(
        &self,
        store: &Store,
        ids: &[MessageId],
        index: usize,
    ) -> Result<MessageRef, Refusal> {
        let id = ids[index];
        let messages = store.messages();
        let mut copies: Vec<Slot> = messages
            .with_message_id(store.state().queue_key(self.queue), id)
            .collect();
        copies.retain(|slot| is_free(messages[*slot].status));
        copies.sort_by_key(|slot| messages[*slot].place);
        let times_named = |ids: &[MessageId]| ids.iter().filter(|other| **other == id).count();
        let meant_for = |slot: Slot| match messages.headers.get(&slot) {
            Some(Header::Dead(header)) => Some(&header.intended),
            Some(Header::Transit(transit)) => Some(&*transit.destination),
            _ => None,
        };
        if times_named(ids) < copies.len()
            && copies
                .iter()
                .any(|slot| meant_for(*slot) != meant_for(copies[0]))
        {
            let text = format!(
                "{} has {} messages with the id {id}, which were meant for different queues. Choose one from the queue's listing, as `keelmq replay` and `keelmq discard` do with --meant-for. If this comes from one of those commands, upgrade it.",
                store.queue(self.queue),
                copies.len()
            );
            return Err(Refusal::new(Reason::AMBIGUOUS_MESSAGE_ID, text));
        }
        let slot = copies
            .get(times_named(&ids[..index]))
            .ok_or_else(|| self.has_left(store, id))?;
        Ok(MessageRef {
            stored: messages[*slot].id.0,
            id,
        })
    }

    /// A restart can give the number of a non-persistent message to another, so the id must match too.
    fn find_listed(&self, store: &Store, message: MessageRef) -> Result<Slot, Refusal> {
        let is_there = |slot: &Slot| {
            let entry = &store.messages()[*slot];
            store.messages().message_id(*slot) == message.id
                && store.queue_of(*slot) == self.queue
                && is_free(entry.status)
        };
        store
            .messages()
            .find(Id(message.stored))
            .filter(is_there)
            .ok_or_else(|| self.has_left(store, message.id))
    }

    fn has_left(&self, store: &Store, id: MessageId) -> Refusal {
        Refusal::new(
            Reason::NO_MSG_AVAILABLE,
            format!(
                "Message {id} has left {}, or somebody holds it.",
                store.queue(self.queue)
            ),
        )
    }

    /// Where the message is to go. None discards it.
    fn destination(&self, store: &Store, slot: Slot) -> Result<Option<Address>, Refusal> {
        let messages = store.messages();
        let id = messages.message_id(slot);
        match (self.action, messages.headers.get(&slot)) {
            (Redrive::Discard, _) => Ok(None),
            _ if messages[slot].status == MessageStatus::Damaged => Err(Refusal::new(
                Reason::MESSAGE_DAMAGED,
                format!(
                    "Message {id} is damaged on disk. Remove it with `keelmq discard --damaged`."
                ),
            )),
            (Redrive::Replay | Redrive::MoveTo(_), _) if messages.is_marked_expired(slot) => {
                Err(Refusal::new(
                    Reason::MESSAGE_EXPIRED,
                    format!(
                        "Message {id} has expired. Discard it, or send it on with `keelmq replay --include-expired`."
                    ),
                ))
            }
            (
                Redrive::MoveTo(address)
                | Redrive::MoveToEvenIfExpired(address)
                | Redrive::Forward(address),
                _,
            ) => Ok(Some(address.clone())),
            (_, Some(Header::Dead(header))) => Ok(Some(header.intended.clone())),
            (_, None) if messages.failure(slot).is_some() => {
                Ok(Some(store.queue(self.queue).name.into()))
            }
            _ => Err(Refusal::new(
                Reason::NOT_A_DEAD_LETTER,
                format!("Message {id} is not a dead letter. Name the queue to move it to."),
            )),
        }
    }

    /// Returns the message's new place, and the counts that it has there.
    fn place(
        &self,
        store: &Store,
        slot: Slot,
        route: &Route,
        message: Candidate,
    ) -> Result<(Placement, Counts), Refusal> {
        if !matches!(self.action, Redrive::Forward(_)) {
            let placement = placement::check_destination(store.catalog(), route, message)?;
            return Ok((placement, Counts::default()));
        }
        let messages = store.messages();
        let header = messages.headers.get(&slot);
        let placement = relocation::place(
            store,
            route,
            message,
            header,
            messages.is_marked_expired(slot),
        )?;
        let mut counts = messages.counts(slot);
        counts.history.failure = None;
        // A dead letter's counts are its history. Any other message gets all its attempts again.
        if messages.dead_letter_header(slot).is_none() {
            counts = Counts::delayed_until(counts.history.due);
        }
        Ok((placement, counts))
    }

    /// Returns where the message went.
    fn act_on(
        &self,
        store: &mut Store,
        access: &mut Access,
        slot: Slot,
    ) -> Result<Option<Address>, Refusal> {
        // Its timer may not have run yet. Moved as it is, it would be discarded on arrival.
        if store.is_expired(slot) && store.messages().is_set_aside(slot) {
            expiry::expire(store, slot);
        }
        let Some(address) = self.destination(store, slot)? else {
            if !self.dry_run {
                store.remove_message(slot);
            }
            return Ok(None);
        };
        let route = routing::resolve(store.catalog(), &address)?;
        access.authorise_route(store, self.peer, &route, Rights::PUT)?;
        if store.catalog()[route.last()].name == COMMAND_QUEUE {
            // It would run with the authority of whoever first put it.
            access.require_administrator(
                &mut store.env,
                self.peer,
                "move a message to the command queue",
            )?;
        }
        let message = Candidate::new(
            store.state().body_length(slot).into(),
            store.messages()[slot].is_persistent(),
        );
        let (placement, counts) = self.place(store, slot, &route, message)?;
        let target = placement.target.queue();
        // A message in transit may allow a temporary queue to drop its persistence. A move cannot, since the log has it.
        if message.persistent && !placement.persistent {
            let text = format!(
                "{} is temporary, and cannot keep a persistent message. Name a permanent queue.",
                store.queue(target)
            );
            return Err(Refusal::new(Reason::PERSISTENT_NOT_ALLOWED, text));
        }
        // The messages that wait for its key could fill its queue, and none of them can leave before it.
        let has_its_place = (target == self.queue && placement.header.is_none())
            || store
                .state()
                .turn_of(slot)
                .is_some_and(|(held_on, ..)| held_on == target);
        if !has_its_place {
            placement::check_room(store, target, 0, message.length)?;
        }
        // A dead letter only shrinks, so a full disk does not keep it from being replayed and drained.
        if placement.header.is_some() && store.messages().dead_letter_header(slot).is_none() {
            store.check_space_for_messages(Write::NewData, message.persistent, 0)?;
        }
        if !self.dry_run {
            storing::move_message(store, slot, placement, counts);
        }
        Ok(Some(address))
    }
}
