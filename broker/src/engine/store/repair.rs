//! Makes a sound state out of the records that a damaged log still has, and lists what is lost.
//!
//! Where it must choose, it keeps a message: an operator can discard a double, and cannot undo a loss.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::MessageId;
use keelmq_storage::{Extent, Position};

use super::state::{Chunk, MessageStatus, Slot, State, Stored};
use crate::ids::{LinkId, ObjectId, QueueId};
use crate::journal::{Entry, Groups, Header, Id, Mark, Record, Standing, Subject};
use crate::objects::Object;

/// New ids start this far beyond the last one seen, so that no lost record can have used them.
pub const ID_GAP: u64 = 1 << 40;

#[derive(Default)]
pub struct Repair {
    state: State,
    groups: Groups<(Extent, bool)>,
    unreadable: BTreeSet<Position>,
    has_skipped_ids: bool,
    /// Whether records may be gone without a trace.
    has_gaps: bool,
    lost: BTreeSet<Id>,
    saved_bodies: BTreeSet<Id>,
    /// Whether each message that has a deduplication id is saved.
    deduplicated: BTreeMap<MessageId, Option<bool>>,
    /// For each queue whose definition is gone, the queue that takes its messages.
    recovery_queues: BTreeMap<QueueId, Object>,
}

impl Repair {
    /// Records may be missing from here on.
    pub fn note_gap(&mut self) {
        self.has_gaps = true;
    }

    /// `is_intact` is false for a record that is known only from a summary, or whose body is damaged.
    pub fn replay(&mut self, extent: Extent, fields: &[u8], is_intact: bool) -> Result<(), String> {
        let entry = Entry::decode(fields).map_err(|error| error.to_string())?;
        let is_intact = is_intact && entry.mark != Mark::Damaged;
        let mut groups = std::mem::take(&mut self.groups);
        let applied = groups.admit((extent, is_intact), entry, |(extent, is_intact), entry| {
            self.apply(extent, entry.record, is_intact)
        });
        self.groups = groups;
        applied
    }

    fn apply(&mut self, extent: Extent, record: Record, is_intact: bool) -> Result<(), String> {
        match &record {
            Record::Message { state, .. } if !state.persistent => return Ok(()),
            Record::Message { .. } | Record::Chunk { .. } if !is_intact => {
                _ = self.unreadable.insert(extent.start())
            }
            Record::Remove { message }
            | Record::Expire { message }
            | Record::Requeue { message, .. }
            | Record::Take { message, .. }
            | Record::Move { message, .. }
            | Record::Bind { message, .. } => {
                self.infer_commit(*message)?;
            }
            _ => {}
        }
        self.state.apply(record, Stored::Log(extent))?;
        self.state.remove_cleared(usize::MAX);
        self.state.became_ready.clear();
        Ok(())
    }

    /// A put that somebody got was committed, although the record of that is gone.
    fn infer_commit(&mut self, message: Id) -> Result<(), String> {
        let pending = self
            .state
            .messages
            .find(message)
            .filter(|slot| self.state.messages[*slot].status == MessageStatus::Pending);
        let Some(unit) = pending.map(|slot| self.state.messages.units[&slot]) else {
            return Ok(());
        };
        let first_sequence = self.fresh_ids(u32::MAX.into()).0;
        self.state.apply(
            Record::Commit {
                unit,
                first_sequence,
                puts: 0,
            },
            Stored::Memory(Default::default()),
        )
    }

    fn fresh_ids(&mut self, count: u64) -> Id {
        if !std::mem::replace(&mut self.has_skipped_ids, true) {
            self.state.take_ids(ID_GAP);
        }
        self.state.take_ids(count)
    }

    pub fn message_count(&self) -> usize {
        self.state.messages.len() - self.lost.len()
    }

    /// Ends the replay. Returns a line for each message that is lost or in doubt, and for each lost queue.
    pub fn take_stock(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        let slots: Vec<Slot> = self
            .state
            .queues
            .iter()
            .flat_map(|(_, queue)| queue.slots(&self.state.messages))
            .collect();
        self.deduplicated = self
            .state
            .dedup
            .all
            .values()
            .map(|(entry, _)| (entry.message_id, None))
            .collect();
        for slot in slots {
            let is_readable = self.is_readable(slot);
            self.deduplicated
                .entry(self.state.messages.message_id(slot))
                .and_modify(|is_saved| *is_saved = Some(is_readable));
            self.saved_bodies.extend(
                self.state
                    .messages
                    .bodies
                    .get(&slot)
                    .filter(|_| is_readable),
            );
            let entry = &self.state.messages[slot];
            let queue = self.state.queue_of(slot).id;
            let place = self
                .state
                .catalog
                .get(queue)
                .map_or_else(|| format!("queue number {}", queue.0), ToString::to_string);
            if !is_readable {
                lines.push(format!(
                    "Lost: message {} on {place}, whose body is damaged.",
                    self.state.messages.message_id(slot)
                ));
                self.lost.insert(entry.id);
            } else if entry.status == MessageStatus::Pending
                && self.has_gaps
                && !self
                    .state
                    .prepared
                    .contains_key(&self.state.messages.units[&slot])
            {
                lines.push(format!(
                    "Rolled back: message {} on {place}, whose commit, if it had one, is lost.",
                    self.state.messages.message_id(slot)
                ));
            } else if !self.has_its_queue(slot) && !self.recovery_queues.contains_key(&queue) {
                let name = format!("RECOVERED.{}", queue.0);
                lines.push(format!(
                    "Moved: the messages of {place}, whose definition is lost, to QLOCAL({name})."
                ));
                let recovery_queue = Object::recovery_queue(self.fresh_ids(1).into(), name);
                self.recovery_queues.insert(queue, recovery_queue);
            }
        }
        lines
    }

    fn is_readable(&self, slot: Slot) -> bool {
        let entry = &self.state.messages[slot];
        let is_intact = |extent: Extent| !self.unreadable.contains(&extent.start());
        let has_all_chunks = self.state.chunked_body(slot).is_none_or(|body| {
            let intact = body
                .chunks
                .values()
                .filter(|chunk| matches!(chunk, Chunk::Logged(extent) if is_intact(*extent)));
            intact.map(Chunk::length).sum::<u32>() == body.length
        });
        entry.location.extent().is_some_and(is_intact) && has_all_chunks
    }

    /// An object whose `Delete` is lost has given its name to a newer one.
    fn named(&self, id: ObjectId) -> Option<&Object> {
        let object = self.state.catalog.get(id)?;
        self.state
            .catalog
            .lookup(object.kind.namespace(), &object.name)
            .filter(|found| found.id == id)
    }

    fn has_its_queue(&self, slot: Slot) -> bool {
        let is_routed = matches!(
            self.state.messages.headers.get(&slot),
            Some(Header::Transit(_))
        );
        self.named(self.state.queue_of(slot).id.into())
            .is_some_and(|queue| is_routed || !queue.is_transmission_queue())
    }

    fn is_sound_link(&self, link: LinkId) -> bool {
        let links = &self.state.links;
        links.logged(link).is_some()
            && self.named(links[link].channel.into()).is_some()
            && links.own(links[link].channel).is_some()
    }

    /// Its deduplication id must not swallow the put that replaces it.
    fn may_be_lost(&self, id: MessageId) -> bool {
        !self.deduplicated[&id].unwrap_or(!self.has_gaps)
    }

    /// The records with which a new log begins.
    pub fn first_records(&self) -> Vec<Record> {
        [self.state.checkpoint()]
            .into_iter()
            .chain(
                self.recovery_queues
                    .values()
                    .map(|queue| Record::define(queue, &queue.attributes)),
            )
            .collect()
    }

    /// What a new log needs in place of this record, if anything.
    pub fn copy(&self, extent: Extent, fields: &[u8]) -> Option<Record> {
        let record = Entry::decode(fields).ok()?.record;
        Subject::of(&record).filter(|subject| self.state.extent_of(*subject) == Some(extent))?;
        match self.state.updated_record(record) {
            Record::Define { object, .. } if self.named(object).is_none() => None,
            // The session's request marks may be lost, so its client must learn that the outcomes are unknown.
            Record::Session { .. } => None,
            Record::Dedup { entry, .. } if self.may_be_lost(entry.message_id) => None,
            Record::Link { link, .. } if !self.is_sound_link(link) => None,
            Record::Link { link, mut state } => {
                // A sender that may have forgotten what it sent must stop, and ask its operator.
                state.receiver = state
                    .receiver
                    .map(|known| if self.has_gaps { [0; 16] } else { known });
                Some(Record::Link { link, state })
            }
            Record::Chunk { body, .. } if !self.saved_bodies.contains(&body) => None,
            Record::Message { state, .. } if self.lost.contains(&state.id) => None,
            Record::Message {
                mut state,
                envelope,
            } => {
                let lacks_queue = !self.has_its_queue(self.state.messages.find(state.id)?);
                if lacks_queue {
                    state.queue = self.recovery_queues.get(&state.queue)?.as_queue()?.id;
                }
                if matches!(state.standing, Standing::Bound { link, .. } if lacks_queue || !self.is_sound_link(link))
                {
                    state.standing = Standing::Queued;
                }
                Some(Record::Message { state, envelope })
            }
            other => Some(other),
        }
    }
}
