//! Triggers: one message on the initiation queue for each worker that a queue wants.
//!
//! Invariant: they follow from the queue's state, and none survives a restart. Only a message with the
//! broker's own header is a trigger, and what it starts is read from the PROCESS at the launch.

mod demand;
mod explanation;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use demand::Readers;
pub use explanation::Explanation;
use keelmq_protocol::{Backoff, Launch, Reason, Refusal};

use super::messaging::placement::{self, Placement};
use super::messaging::reports::{self, OwnMessage};
use super::store::{MessageStatus, Slot, Store, WORK_PER_HOLD};
use super::timers::Timer;
use crate::ids::{Id, ObjectId, QueueId};
use crate::journal::{Header, Record};
use crate::objects::{Namespace, QueueDef, TriggerType};

/// How soon a queue looks again at what kept it from triggering.
const RECHECK: Duration = Duration::from_secs(1);
/// While workers take nothing, the hold-off doubles up to this many times its setting.
const LONGEST_HOLD_OFF: u32 = 64;
/// The most trigger messages that one review writes, and the most workers that monitors may declare for one queue.
const MAX_AT_ONCE: u64 = 1000;
/// After a definition, this many stalled queues are reviewed at once. The others are reviewed by their timers.
const REVIEWED_AFTER_DEFINITION: usize = 64;

#[derive(Debug, Default)]
pub struct Triggers {
    queues: BTreeMap<QueueId, Triggering>,
    /// Queues that cannot trigger now, and that a new definition may fix.
    stalled: BTreeSet<QueueId>,
}

#[derive(Debug, Default)]
struct Triggering {
    /// The trigger messages that exist, each with how many messages had left the queue at its launch.
    outstanding: BTreeMap<Id, u64>,
    held_off_until: Duration,
    /// Rounds of workers that have taken nothing.
    idle_rounds: u32,
    last_failure: Option<String>,
}

/// Why a queue gets no further trigger message now.
enum NoTrigger {
    Off,
    /// It has all that its state calls for.
    Satisfied(String),
    HeldOff(Duration),
    Stalled(String),
}

/// What a review leaves to the facade.
#[derive(Debug, PartialEq, Eq)]
pub enum Review {
    Done,
    StartChannel,
}

impl Triggers {
    fn outstanding<'a>(
        &'a self,
        store: &'a Store,
        queue: QueueId,
    ) -> impl Iterator<Item = Slot> + use<'a> {
        let messages = self
            .queues
            .get(&queue)
            .into_iter()
            .flat_map(|triggering| triggering.outstanding.keys());
        messages.filter_map(|message| store.messages().find(*message))
    }

    /// How many trigger messages are missing, and the initiation queue for them.
    fn missing(
        &self,
        store: &Store,
        queue: QueueDef,
        readers: Readers,
    ) -> Result<(u64, Placement), NoTrigger> {
        if !queue.trigger.is_on() {
            return Err(NoTrigger::Off);
        }
        let triggering = self.queues.get(&queue.id);
        let have = triggering.map_or(0, |triggering| triggering.outstanding.len() as u64);
        let (wanted, why_enough) = demand::wanted_workers(store, queue, readers, have);
        if wanted <= have {
            return Err(NoTrigger::Satisfied(why_enough));
        }
        let initq =
            demand::check_definitions(store, queue).map_err(|why| NoTrigger::Stalled(why.text))?;
        match triggering.map(|triggering| triggering.held_off_until) {
            Some(until) if until > store.uptime() => Err(NoTrigger::HeldOff(until)),
            _ => Ok((wanted - have, initq)),
        }
    }

    /// Whether [`Self::review`] has anything to do for the queue.
    pub fn concerns(&self, store: &Store, queue: QueueId) -> bool {
        store.queue(queue).trigger.is_on() || self.queues.contains_key(&queue)
    }

    /// Writes or withdraws trigger messages, as the queue's state now calls for.
    pub fn review(&mut self, store: &mut Store, id: QueueId, readers: Readers) -> Review {
        let queue = store.queue(id);
        let is_needed = queue.trigger.is_on() && demand::ready_messages(store, queue) > 0;
        if demand::starts_channel(queue) {
            return if is_needed {
                Review::StartChannel
            } else {
                Review::Done
            };
        }
        self.stalled.remove(&id);
        let recheck_at = store.uptime() + RECHECK;
        let next_review = match self.missing(store, queue, readers) {
            Ok((count, initq)) => {
                let mut written = 0;
                while written < count.min(MAX_AT_ONCE)
                    && placement::check_room(store, initq.target.queue(), 0, 0).is_ok()
                {
                    self.write(store, id, initq.clone());
                    written += 1;
                }
                (written < count).then_some(recheck_at)
            }
            Err(NoTrigger::HeldOff(until)) => Some(until),
            Err(NoTrigger::Stalled(_)) => {
                self.stalled.insert(id);
                Some(recheck_at)
            }
            Err(NoTrigger::Off | NoTrigger::Satisfied(_)) => {
                let has_more =
                    !is_needed && self.withdraw_waiting(store, id, WORK_PER_HOLD) == WORK_PER_HOLD;
                has_more.then(|| store.uptime())
            }
        };
        if let Some(time) = next_review {
            store
                .env
                .timers
                .set_unless_earlier(Timer::Trigger(id), time);
        }
        Review::Done
    }

    /// The definition may be the PROCESS or the INITQ that a queue lacked.
    pub fn note_definition(&self, store: &mut Store) {
        for &queue in self.stalled.iter().take(REVIEWED_AFTER_DEFINITION) {
            store.touch(queue);
        }
    }

    fn write(&mut self, store: &mut Store, id: QueueId, initq: Placement) -> Id {
        let queue = store.queue(id);
        let body = serde_json::json!({ "queue": queue.name, "process": queue.trigger.process, "trigdata": queue.trigger.data });
        let message = reports::store_own(
            store,
            initq.with_header(Header::Trigger(id)),
            OwnMessage::json(body.to_string()),
        );
        self.note_outstanding(store, id, message);
        message
    }

    fn note_outstanding(&mut self, store: &Store, queue: QueueId, message: Id) {
        self.queues
            .entry(queue)
            .or_default()
            .outstanding
            .insert(message, store.state().queue(queue).departed);
    }

    /// Withdraws up to `most` trigger messages that no monitor has, and returns their number.
    fn withdraw_waiting(&mut self, store: &mut Store, queue: QueueId, most: usize) -> usize {
        let entries = self
            .outstanding(store, queue)
            .map(|slot| &store.messages()[slot]);
        let waiting: Vec<Id> = entries
            .filter(|entry| entry.status.is_queued())
            .map(|entry| entry.id)
            .take(most)
            .collect();
        for &message in &waiting {
            self.withdraw(store, queue, message);
        }
        waiting.len()
    }

    fn withdraw(&mut self, store: &mut Store, queue: QueueId, message: Id) {
        if let Some(triggering) = self.queues.get_mut(&queue) {
            triggering.outstanding.remove(&message);
        }
        store.record(Record::Remove { message }, false);
    }

    pub fn forget(&mut self, store: &mut Store, object: ObjectId) {
        let queue = QueueId(object.0);
        self.withdraw_waiting(store, queue, usize::MAX);
        self.queues.remove(&queue);
        self.stalled.remove(&queue);
    }

    /// However a trigger message went, its worker is taken to have ended.
    pub fn note_worker_end(&mut self, store: &mut Store, queue: QueueId, message: Id) {
        let Some(triggering) = self.queues.get_mut(&queue) else {
            return;
        };
        let Some(departed) = triggering.outstanding.remove(&message) else {
            return;
        };
        let trigger = &store.queue(queue).config.trigger;
        let took_nothing = store.state().queue(queue).departed == departed;
        // Workers that fail together are one round.
        let is_new_round = store.uptime() >= triggering.held_off_until;
        triggering.idle_rounds = if took_nothing {
            triggering.idle_rounds.saturating_add(is_new_round.into())
        } else {
            0
        };
        if is_new_round && (took_nothing || trigger.kind == Some(TriggerType::Depth)) {
            let backoff = Backoff::new(trigger.hold_off, trigger.hold_off * LONGEST_HOLD_OFF);
            triggering.held_off_until =
                store.uptime() + backoff.wait_without_jitter(triggering.idle_rounds);
        }
        if took_nothing {
            self.withdraw_waiting(store, queue, usize::MAX);
        }
        store.touch(queue);
    }

    pub fn note_worker_failure(&mut self, queue: QueueId, error: String) {
        if let Some(triggering) = self.queues.get_mut(&queue) {
            triggering.last_failure = Some(error);
        }
    }

    /// What to run for a held trigger message. None means that it is not needed any more, and is gone.
    pub fn launch(
        &mut self,
        store: &mut Store,
        queue: QueueId,
        message: Id,
        readers: Readers,
    ) -> Option<Launch> {
        let Some(launch) = self.describe_launch(store, queue, readers) else {
            self.withdraw(store, queue, message);
            store.touch(queue);
            return None;
        };
        self.note_outstanding(store, queue, message);
        // Triggering goes off only now, since a restart forgets a trigger that only waits.
        let queue = store.queue(queue);
        if queue.trigger.kind == Some(TriggerType::Depth) && !queue.trigger.rearms {
            store.define(&queue.object.with_trigger_off());
        }
        Some(launch)
    }

    fn describe_launch(&self, store: &Store, queue: QueueId, readers: Readers) -> Option<Launch> {
        let queue = store
            .catalog()
            .get(queue)?
            .as_queue()
            .filter(|queue| queue.trigger.is_on())?;
        let running = self
            .outstanding(store, queue.id)
            .filter(|slot| store.messages()[*slot].status == MessageStatus::Held)
            .count() as u64;
        let (wanted, _) = demand::wanted_workers(store, queue, readers, running.saturating_sub(1));
        let process = demand::process_of(store, queue)
            .ok()
            .filter(|_| running <= wanted)?;
        Some(Launch {
            queue: queue.name.to_owned(),
            process: queue.trigger.process.clone(),
            applicid: process.program.clone(),
            envrdata: process.arguments.clone(),
            userdata: process.user_data.clone(),
            trigdata: queue.trigger.data.clone(),
        })
    }

    /// Finds or writes a trigger message for a worker that a monitor has kept running while it reconnected.
    pub fn adopt(
        &mut self,
        store: &mut Store,
        initq: QueueId,
        queue: &str,
    ) -> Result<Slot, Refusal> {
        let object = store.catalog().find(Namespace::Queue, queue)?;
        let Some(queue) = object
            .as_queue()
            .filter(|queue| queue.trigger.initiation_queue == store.queue(initq).name)
        else {
            return Err(Refusal::new(
                Reason::NOT_A_TRIGGER,
                format!("{object} has another INITQ."),
            ));
        };
        let is_waiting = |slot: &Slot| {
            store.messages()[*slot].status == MessageStatus::Ready && store.queue_of(*slot) == initq
        };
        if let Some(slot) = self.outstanding(store, queue.id).find(is_waiting) {
            return Ok(slot);
        }
        if self.outstanding(store, queue.id).count() as u64 >= MAX_AT_ONCE {
            return Err(Refusal::new(
                Reason::LIMIT_REACHED,
                format!("{queue} has {MAX_AT_ONCE} workers."),
            ));
        }
        let placement = demand::check_initq(store, initq)?;
        let message = self.write(store, queue.id, placement);
        Ok(store.messages().find(message).expect("it was just stored"))
    }
}

/// The queue that a trigger message is for.
pub fn queue_of_trigger(store: &Store, message: Id) -> Result<QueueId, Refusal> {
    match store
        .messages()
        .find(message)
        .and_then(|slot| store.messages().headers.get(&slot))
    {
        Some(&Header::Trigger(queue)) => Ok(queue),
        _ => Err(Refusal::new(
            Reason::NOT_A_TRIGGER,
            "The broker did not write this message, so it starts nothing.",
        )),
    }
}
