//! Describes a stored message for the front end that is to send it.

use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::Stamp;
use keelmq_storage::Extent;

use super::{Chunk, Durable, Slot, Store};
use crate::engine::api::{Bodies, Event, Logged, Outgoing, Purpose, Source};
use crate::engine::env::News;
use crate::journal::{Id, Subject};

impl Store {
    /// The message waits for its own records, and for the record that made it deliverable.
    pub fn message_event(&self, number: u64, purpose: Purpose, slot: Slot) -> Durable<Event> {
        let mut after = self.state.queue_of(slot).released_at;
        let outgoing = self.describe_outgoing(number, purpose, slot, |extent| {
            after = after.max(extent.end())
        });
        Durable::after(after, Event::Message(Box::new(outgoing)))
    }

    /// For the command server, which syncs the whole log before it reads a command.
    pub fn outgoing_after_sync(&self, purpose: Purpose, slot: Slot) -> Outgoing {
        self.describe_outgoing(0, purpose, slot, |_| {})
    }

    pub(super) fn describe_outgoing(
        &self,
        number: u64,
        purpose: Purpose,
        slot: Slot,
        mut needs: impl FnMut(Extent),
    ) -> Outgoing {
        let messages = &self.state.messages;
        let entry = &messages[slot];
        let mut pin = |subject, extent| {
            needs(extent);
            Logged {
                subject,
                pinned: self.tail.pin(extent),
            }
        };
        let content = match entry.location.extent() {
            Some(extent) => Source::Log(pin(Subject::Message(entry.id), extent)),
            None => Source::Memory(Arc::clone(&messages.contents[&slot])),
        };
        let bodies = match purpose {
            Purpose::Browse { bodies, .. } => bodies,
            _ => Bodies::Whole,
        };
        let mut length = match bodies {
            Bodies::None => 0,
            Bodies::Start | Bodies::Whole => self.state.body_length(slot),
        };
        let mut chunks = Vec::new();
        if bodies != Bodies::None
            && let Some(&body) = messages.bodies.get(&slot)
        {
            for (index, chunk) in &self.state.bodies[&body].chunks {
                chunks.push(match chunk {
                    Chunk::Logged(extent) => {
                        Source::Log(pin(Subject::Chunk(body, *index), *extent))
                    }
                    Chunk::Memory(bytes) => Source::Memory(bytes.clone()),
                });
                if bodies == Bodies::Start {
                    length = match chunk {
                        Chunk::Logged(extent) => extent.body_length(),
                        Chunk::Memory(bytes) => bytes.len() as u32,
                    };
                    break;
                }
            }
        }
        let mut counts = messages.counts(slot);
        counts.history.due = counts.history.due.map(|due| self.to_wall_time(due));
        Outgoing {
            number,
            purpose,
            stored: entry.id,
            content,
            chunks,
            length,
            message_id: messages.message_id(slot),
            persistent: entry.is_persistent(),
            priority: entry.priority,
            counts,
            expires_at: messages.expiry_times.get(&slot).map(|time| match *time {
                Stamp::EXPIRED => Stamp::EXPIRED,
                time => self.to_wall_time(time),
            }),
            selector: None,
            header: messages.headers.get(&slot).cloned(),
        }
    }

    /// An id from the moment at which the message reached its queue. A channel's place in front is newer than that.
    pub fn arrival_of(&self, slot: Slot) -> Id {
        let entry = &self.state.messages[slot];
        if entry.place.is_in_front() {
            entry.id
        } else {
            Id(entry.place.sequence())
        }
    }

    /// Tells the metrics that the message's wait on its queue is over.
    pub fn note_sent(&mut self, slot: Slot) {
        self.note_sent_at(slot, self.uptime());
    }

    /// The same, for a wait that ended at an earlier uptime.
    pub fn note_sent_at(&mut self, slot: Slot, uptime: Duration) {
        self.env.publish(News::Sent {
            queue: self.queue_of(slot),
            arrival: self.arrival_of(slot),
            ago: self.uptime().saturating_sub(uptime),
        });
    }
}
