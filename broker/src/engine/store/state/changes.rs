//! Adding, removing, requeuing and moving one message.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelmq_protocol::encoding::encoded_length;
use keelmq_protocol::{Extension, Stamp};
use keelmq_storage::Position;

use super::{BodyLocation, Entry, MessageStatus, Messages, Slot, State, Stored, UsageKind};
use crate::ids::{Id, QueueId};
use crate::journal::{Content, Counts, Envelope, Header, MessageState, QueuePosition, Standing};

/// The most that a message's record takes besides its body, its descriptor, its topic and its header.
pub const OWN_FIELDS: u64 = 200;
const REMEMBERED_DESTINATIONS: usize = 1024;

impl State {
    pub(super) fn insert(
        &mut self,
        state: MessageState,
        envelope: Envelope,
        stored: Stored,
        end: Position,
    ) {
        self.note_id(state.id.0.max(state.place.sequence()));
        let location = match stored {
            Stored::Log(extent) if state.persistent => BodyLocation::Persistent(extent),
            Stored::Log(extent) => BodyLocation::Spilled(extent),
            Stored::Memory(_) => BodyLocation::Memory,
        };
        self.usage
            .replace(UsageKind::Messages, None, location.extent());
        if let Some(slot) = self.messages.find(state.id) {
            // This is compaction's copy. It repeats the state that the message has here, so only its location changes.
            let old = std::mem::replace(&mut self.messages[slot].location, location);
            self.growth.forget(slot);
            self.usage.replace(UsageKind::Messages, old.extent(), None);
            return;
        }
        let status = match state.standing {
            Standing::Queued => MessageStatus::Ready,
            Standing::Bound { .. } => MessageStatus::Bound,
            Standing::PutIn(_) => MessageStatus::Pending,
            Standing::TakenIn(_) => MessageStatus::Taken,
        };
        let queue = self.ensure_queue(state.queue);
        let slot = self.messages.insert(&state, location, queue, status);
        self.messages
            .expiry_times
            .extend(state.expires_at.map(|time| (slot, time)));
        self.messages.set_counts(slot, state.counts);
        self.set_header(slot, state.header);
        self.index_envelope(slot, &envelope);
        self.test_new_message(slot, &envelope);
        if let Stored::Memory(body) = stored {
            let content = Content { envelope, body };
            self.usage.memory += content.cost();
            self.messages.contents.insert(slot, Arc::new(content));
        }
        if let Some((body, length)) = state.chunked {
            self.use_body(slot, body, length);
        }
        match state.standing {
            Standing::Queued => {}
            Standing::PutIn(unit) | Standing::TakenIn(unit) => self.enlist(slot, unit),
            Standing::Bound { link, number } => self.note_binding(slot, link, number),
        }
        self.change_turn(slot, None, self.turn_of(slot));
        self.link(slot);
        self.queues[queue as usize].bytes += u64::from(self.body_length(slot));
        if state.persistent {
            self.mark_changed(queue, end);
        }
    }

    /// Keeps in memory the parts of an envelope that the engine needs before the message is read.
    fn index_envelope(&mut self, slot: Slot, envelope: &Envelope) {
        let is_persistent = self.messages[slot].is_persistent();
        if let Some(correl_id) = &envelope.correl_id {
            self.messages
                .correl_ids
                .insert(slot, Arc::new(correl_id.clone().for_matching()));
        }
        if !envelope.extension.is_empty() {
            self.messages.extended.insert(slot);
        }
        if let Some(key) = &envelope.key {
            self.messages.keys.insert(slot, key.as_str().into());
        }
        if let Some(Header::Retained(topic)) = self.messages.headers.get(&slot) {
            if is_persistent {
                self.retained_bytes += OWN_FIELDS + envelope.logged_length();
            }
            self.retained.insert(
                (Arc::clone(topic), self.messages[slot].id),
                envelope.clone(),
            );
        }
        if envelope.reports.any() {
            let mut extension = Extension::default();
            if let Some(id) = envelope.extension.sender_id() {
                extension.set_sender_id(&id);
            }
            let request = Envelope {
                properties: BTreeMap::new(),
                content_type: None,
                extension,
                ..envelope.clone()
            };
            self.messages
                .report_requests
                .insert(slot, Box::new(request));
            self.report_requests += u64::from(is_persistent);
        }
    }

    fn set_header(&mut self, slot: Slot, header: Option<Header>) {
        if let Some(header) = header {
            let header = self.with_shared_destination(header);
            self.messages.headers.insert(slot, header);
        }
    }

    pub(super) fn remove(&mut self, slot: Slot, end: Position) {
        self.unlink(slot);
        self.change_turn(slot, self.turn_of(slot), None);
        self.note_departure(slot);
        self.release_body(slot);
        if self.messages.report_requests.contains_key(&slot) {
            self.report_requests -= u64::from(self.messages[slot].is_persistent());
        }
        let (entry, content) = self.messages.remove(slot);
        self.usage
            .replace(UsageKind::Messages, entry.location.extent(), None);
        self.growth.forget(slot);
        self.usage.memory -= content.map_or(0, |content| content.cost());
        self.mark_changed(entry.queue, end);
    }

    /// Counts a message off its queue, before it is removed or moved.
    fn note_departure(&mut self, slot: Slot) {
        self.work += 1;
        let Entry { id, queue: key, .. } = self.messages[slot];
        let length = self.body_length(slot);
        let queue = &mut self.queues[key as usize];
        queue.bytes -= u64::from(length);
        queue.departed += 1;
        self.touch_key(key);
        match self.messages.headers.get(&slot) {
            Some(Header::Retained(topic)) => {
                if let Some(envelope) = self.retained.remove(&(topic.clone(), id))
                    && self.messages[slot].is_persistent()
                {
                    self.retained_bytes -= OWN_FIELDS + envelope.logged_length();
                }
            }
            Some(Header::Trigger(queue)) => self.ended_triggers.push((*queue, id)),
            _ => {}
        }
    }

    pub(super) fn mark_expired(&mut self, slot: Slot, end: Position) {
        self.relink(slot, |messages| {
            messages.expiry_times.insert(slot, Stamp::EXPIRED);
        });
        self.mark_released(self.messages[slot].queue, end);
    }

    pub(super) fn back_out(&mut self, slot: Slot, counted: bool, end: Position) {
        self.requeue(slot, end, |messages| {
            messages[slot].backout_count =
                messages[slot].backout_count.saturating_add(counted.into());
        });
    }

    pub(super) fn requeue(
        &mut self,
        slot: Slot,
        end: Position,
        change: impl FnOnce(&mut Messages),
    ) {
        self.relink(slot, |messages| {
            messages[slot].status = MessageStatus::Ready;
            change(messages);
        });
        self.mark_released(self.messages[slot].queue, end);
    }

    /// Requeues a message with other counts, or with another header or queue.
    pub(super) fn change_fields(
        &mut self,
        slot: Slot,
        end: Position,
        change: impl FnOnce(&mut Messages),
    ) {
        let before = self.changeable_length(slot);
        self.requeue(slot, end, change);
        if self.messages[slot].location != BodyLocation::Memory {
            self.growth
                .note_change(slot, before, self.changeable_length(slot));
        }
    }

    fn changeable_length(&self, slot: Slot) -> u32 {
        let fields = (
            self.queue_of(slot).id,
            self.messages.counts(slot),
            self.messages.headers.get(&slot),
        );
        encoded_length(&fields) as u32
    }

    pub(super) fn move_message(
        &mut self,
        message: Id,
        queue: QueueId,
        place: QueuePosition,
        header: Option<Header>,
        counts: Counts,
        end: Position,
    ) {
        self.note_id(place.sequence());
        let Some(slot) = self.messages.find(message) else {
            return;
        };
        let key = self.ensure_queue(queue);
        self.mark_changed(self.messages[slot].queue, end);
        self.note_departure(slot);
        self.queues[key as usize].bytes += u64::from(self.body_length(slot));
        let header = header.map(|header| self.with_shared_destination(header));
        self.change_fields(slot, end, |messages| {
            messages.change_queue(slot, key);
            messages[slot].place = place;
            messages.set_counts(slot, counts);
            messages.headers.remove(&slot);
            messages.headers.extend(header.map(|header| (slot, header)));
            // An operator has asked for it to be delivered after all.
            if messages.is_marked_expired(slot) && !messages.is_set_aside(slot) {
                messages.expiry_times.remove(&slot);
            }
        });
        self.note_new_place(slot);
    }

    /// Lets the messages for one remote queue share its name in memory.
    fn with_shared_destination(&mut self, mut header: Header) -> Header {
        if let Header::Transit(transit) = &mut header {
            if let Some(known) = self.destinations.get(&transit.destination) {
                transit.destination = Arc::clone(known);
            } else {
                if self.destinations.len() == REMEMBERED_DESTINATIONS {
                    self.destinations.clear();
                }
                self.destinations.insert(Arc::clone(&transit.destination));
            }
        }
        header
    }
}
