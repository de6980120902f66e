//! The store: the state, the log's tail, the gate that holds events until their records are synced, and the disk's
//! account.
//!
//! Invariant: other parts read the state freely, and change it only through the methods here.

mod account;
mod appender;
mod clock;
mod compaction;
mod gate;
mod outgoing;
mod refusals;
mod repair;
mod selecting;
mod space;
mod state;

use std::collections::BTreeSet;
use std::time::Duration;

pub use account::Write;
use appender::Appender;
use clock::Clock;
pub use clock::SMALLEST_STEP;
pub use compaction::Copied;
pub use gate::Durable;
use gate::Gate;
use keelmq_protocol::encoding::encoded_length;
use keelmq_protocol::{Reason, Refusal};
use keelmq_storage::Tail;
pub use repair::{ID_GAP, Repair};
pub use selecting::{Scan, Wanted};
use space::Space;
pub use space::SparePlan;
pub use state::{
    Chunk, MessageStatus, Messages, OWN_FIELDS, SelectionId, Slot, State, Stored, depths_of,
};

use super::catalog::Catalog;
use super::env::{Env, News};
use crate::ids::{Id, ObjectId, QueueId, SessionKey};
use crate::journal::{DesiredState, QueuePosition, Record, Subject};
use crate::objects::{ChannelDef, Object, QmgrDef, QueueDef};

/// The messages that one hold of the lock may add, change or remove. That takes a few milliseconds.
pub const WORK_PER_HOLD: usize = 2048;
/// A change that adds at most this many bytes to a definition is allowed on a full disk.
const SMALL_CHANGE: u64 = 256;

/// What the store knows of its log besides the records.
pub struct LogIdentity {
    pub identity: [u8; 16],
    /// Where a backup finds the log's files.
    pub folder: String,
    /// Whether other members replay the log, and must be told which segments are empty.
    pub is_replicated: bool,
}

pub struct Store {
    /// Every part may use it, and reaches it through the store.
    pub env: Env,
    state: State,
    tail: Tail,
    appender: Appender,
    gate: Gate,
    space: Space,
    clock: Clock,
    log: LogIdentity,
    /// Queues whose readers wait for the next hold of the lock, or for room in the log.
    deferred: BTreeSet<QueueId>,
    scans: selecting::Scans,
}

impl Store {
    /// `last_put_time` is the wall time of the log's last put since its last step of the clock, or 0.
    pub fn new(
        env: Env,
        mut state: State,
        tail: Tail,
        log: LogIdentity,
        last_put_time: u64,
    ) -> Self {
        state
            .usage
            .set_segment_size(tail.segment_size().bytes().into());
        Self {
            env,
            clock: Clock::after_restart(last_put_time.max(state.clock.wall)),
            state,
            gate: Gate::new(tail.end()),
            tail,
            appender: Appender::default(),
            space: Space::default(),
            log,
            deferred: BTreeSet::new(),
            scans: Default::default(),
        }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn catalog(&self) -> &Catalog {
        &self.state.catalog
    }

    pub fn messages(&self) -> &Messages {
        &self.state.messages
    }

    pub fn qmgr(&self) -> QmgrDef<'_> {
        self.state.catalog.qmgr()
    }

    pub fn queue(&self, queue: QueueId) -> QueueDef<'_> {
        self.state.catalog.queue(queue)
    }

    /// The id of the queue that a message is on.
    pub fn queue_of(&self, slot: Slot) -> QueueId {
        self.state.queue_of(slot).id
    }

    pub fn depth(&self, queue: QueueId) -> u64 {
        self.state.queue(queue).depth
    }

    pub fn uptime(&self) -> Duration {
        self.env.now().uptime
    }

    pub fn identity(&self) -> [u8; 16] {
        self.log.identity
    }

    /// The longest body that one record takes.
    pub fn piece_length(&self) -> usize {
        self.tail.segment_size().max_body() as usize
    }

    pub fn is_expired(&self, slot: Slot) -> bool {
        self.state.is_expired(slot, self.steady_time())
    }

    pub fn new_id<T: From<Id>>(&mut self) -> T {
        self.state.take_ids(1).into()
    }

    /// Takes `count` places at the back of any queue, and returns the sequence of the first.
    pub fn new_sequences(&mut self, count: u64) -> u64 {
        self.state.take_ids(count).0
    }

    pub fn check_not_stopped(&self, channel: ChannelDef) -> Result<(), Refusal> {
        if self.state.links.desired_state(channel.id) == DesiredState::Stopped {
            return Err(self.stopped_by_administrator(channel));
        }
        Ok(())
    }

    pub fn stopped_by_administrator(&self, channel: ChannelDef) -> Refusal {
        let text = format!(
            "An administrator has stopped {channel} on {}. Run START {channel} there.",
            self.qmgr().name
        );
        Refusal::new(Reason::CHANNEL_NOT_AVAILABLE, text)
    }
}

/// Definitions.
impl Store {
    pub fn define(&mut self, object: &Object) {
        self.define_at(object, self.env.now().wall);
    }

    /// For an engine that has not been told the time yet.
    pub fn define_at(&mut self, object: &Object, wall: u64) {
        let is_new = self.state.catalog.get(object.id).is_none();
        let attributes = object.dated(wall, is_new);
        self.record(
            Record::define(object, &attributes),
            !object.policy.is_temporary,
        );
    }

    pub fn delete(&mut self, object: ObjectId) {
        self.env.publish(News::Deleted(object));
        self.record(
            Record::Delete { object },
            self.state.catalog[object].logged.is_some(),
        );
    }

    /// Whether the queue manager has room for a new object, or for a changed one.
    pub fn check_space_for(&self, new: &Object, write: Write) -> Result<(), Refusal> {
        let old = self.state.catalog.get(new.id);
        if old.is_none() {
            self.state.catalog.check_room_for_object()?;
        }
        if new.policy.is_temporary {
            return Ok(());
        }
        let length = |object: &Object| encoded_length(&Record::define(object, &object.attributes));
        match length(new).saturating_sub(old.map_or(0, length)) {
            // An administrator must be able to change a setting, and so end the shortage.
            0 => Ok(()),
            growth @ ..=SMALL_CHANGE if old.is_some() => {
                self.check_space(Write::Bookkeeping, growth)
            }
            growth => self.check_space(write, growth),
        }
    }
}

/// Changes that the log need not know, since a restart undoes or repeats them.
impl Store {
    pub fn set_status(&mut self, slot: Slot, status: MessageStatus) {
        self.state.set_status(slot, status);
    }

    /// Holds a message for a channel that sends it without a number.
    pub fn hold_at(&mut self, slot: Slot, place: QueuePosition) {
        self.state.set_place(slot, MessageStatus::Held, place);
    }

    /// Returns a held message to its old place, and counts no backout.
    pub fn release(&mut self, message: Id) {
        if let Some(slot) = self.state.messages.find(message) {
            self.state.set_status(slot, MessageStatus::Ready);
        }
    }

    pub fn keep_suspicion_in_memory(&mut self, slot: Slot, level: u8) {
        self.state.messages.unlogged_suspicions.insert(slot, level);
    }

    /// Returns how often a client has declined the message now.
    pub fn count_decline(&mut self, slot: Slot) -> u16 {
        let declines = &mut self.state.messages.declines;
        let count = declines
            .get(&slot)
            .map_or(1, |count| count.saturating_add(1));
        declines.insert(slot, count);
        count
    }

    /// Counts work that changes no message against this hold's budget.
    pub fn charge(&mut self, work: usize) {
        self.state.work += work;
    }

    /// Takes the queued messages that depend on a damaged record out of circulation.
    pub fn mark_damaged(&mut self, subject: Subject) {
        self.state.mark_damaged(subject);
    }

    /// Nothing on the queue is delivered before all that is logged so far is synced.
    pub fn hold_back(&mut self, queue: QueueId) {
        self.state.hold_back(queue, self.tail.end());
    }

    pub fn drop_body_if_unused(&mut self, body: Id) {
        self.state.drop_body_if_unused(body);
    }

    pub fn drop_unused_bodies(&mut self) {
        self.state.drop_unused_bodies();
    }

    pub fn forget_requests_below(&mut self, session: SessionKey, number: u64) {
        self.state.sessions.forget_below(session, number);
    }

    pub fn shorten_dedup_entry(&mut self, key: &str, until: u64) {
        self.state.dedup.lapse_no_later_than(key, until);
    }

    /// Forgets up to `count` deduplication ids whose time is over.
    pub fn forget_lapsed_dedup_entries(&mut self, count: usize) {
        for _ in 0..count {
            match self.state.dedup.lapsing.first() {
                Some(&(until, entry)) if until <= self.steady_time() => {
                    self.state.drop_dedup_entry(entry)
                }
                _ => return,
            }
        }
    }

    /// Ends up to `count` delays that are over.
    pub fn end_delays(&mut self, count: usize) {
        for _ in 0..count {
            let Some(&(due, message)) = self
                .state
                .delayed
                .first()
                .filter(|(due, _)| *due <= self.steady_time())
            else {
                return;
            };
            match self.state.messages.find(message) {
                Some(slot) => self.state.end_delay(slot),
                // Its queue was cleared.
                None => _ = self.state.delayed.remove(&(due, message)),
            }
        }
    }

    pub fn has_expired_messages(&self) -> bool {
        self.state
            .expiring
            .first()
            .is_some_and(|(time, _)| *time <= self.steady_time())
    }

    /// The queued message that expired first. It is None if that message's queue was cleared, even if others are due.
    pub fn next_expired(&mut self) -> Option<Slot> {
        let &(time, message) = self
            .state
            .expiring
            .first()
            .filter(|(time, _)| *time <= self.steady_time())?;
        let slot = self.state.messages.find(message);
        if slot.is_none() {
            self.state.expiring.remove(&(time, message));
        }
        slot
    }

    pub fn remove_cleared(&mut self, count: usize) {
        self.state.remove_cleared(count);
    }

    pub fn build_message_id_index(&mut self, count: usize) {
        self.state.messages.build_message_id_index(count);
    }
}

/// What the state has to tell the parts above it.
impl Store {
    /// Has the facade look at a queue's triggers, events and metrics again.
    pub fn touch(&mut self, queue: QueueId) {
        self.state.touch(queue);
    }

    pub fn next_touched(&mut self) -> Option<QueueId> {
        self.state.next_touched()
    }

    /// A trigger message that has gone, with the queue that it was for.
    pub fn next_ended_trigger(&mut self) -> Option<(QueueId, Id)> {
        self.state.ended_triggers.pop()
    }

    pub fn take_next_in_key(&mut self) -> Vec<Id> {
        std::mem::take(&mut self.state.became_next_in_key)
    }

    /// Exchanges the messages that have become ready for an empty list.
    pub fn swap_ready(&mut self, empty: &mut Vec<Id>) {
        std::mem::swap(&mut self.state.became_ready, empty);
    }
}

/// The budget of one hold of the lock. A loop whose length a backlog decides stops when the budget is spent, and a
/// later tick goes on with it.
impl Store {
    pub fn is_over_budget(&self) -> bool {
        self.state.work >= WORK_PER_HOLD
    }

    /// Whether a loop that writes should leave the rest to a later tick.
    pub fn should_stop(&self) -> bool {
        self.is_over_budget() || self.must_wait()
    }

    /// Has a later tick serve the queue's readers and its channel.
    pub fn defer(&mut self, queue: QueueId) {
        self.deferred.insert(queue);
    }

    pub fn is_deferred(&self, queue: QueueId) -> bool {
        self.deferred.contains(&queue)
    }

    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    pub fn take_deferred(&mut self) -> BTreeSet<QueueId> {
        std::mem::take(&mut self.deferred)
    }

    /// Whether a reader may expire or move a message that is in its way. If not, the queue is deferred.
    pub fn may_write_for_reader(&mut self, queue: QueueId) -> bool {
        let may_write = !self.is_over_budget() && !self.is_out_of_room();
        if !may_write {
            self.defer(queue);
        }
        may_write
    }
}
