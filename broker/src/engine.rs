//! The queue manager as a state machine: operations and time in, log records and events out.
//!
//! It does no I/O and reads no clock. Its driver writes each frame from [`Engine::take_frame`],
//! reports it with [`Engine::synced`], and sends what [`Engine::events`] gives.
//!
//! [`Engine`] is a facade over parts that own their state. A part calls only the parts below it, and tells those
//! above through [`env::News`], which the facade passes on. `docs/internals/architecture.md` has the diagram.
//!
//! Invariant: an event leaves only after every record that it depends on is synced.

mod access;
mod admin;
mod api;
mod catalog;
mod channels;
mod clients;
mod command_queue;
mod dispatch;
mod driver;
mod env;
mod events;
mod lender;
mod messaging;
mod metrics;
mod port_settings;
mod replay;
mod routing;
mod store;
mod timers;
mod triggers;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use access::Access;
pub use access::{Caller, Owner, PasswordPolicy, Peer, TRUSTED_GROUPS};
pub use admin::{
    ConnectionSnapshot, Definition, Existing, HandleSnapshot, Inspector, PreparedSnapshot,
    SubscriptionSnapshot, TopicSnapshot, collect_status,
};
pub use api::*;
pub use catalog::{Filters, literal_levels};
pub use channels::{ChannelSnapshot, ChannelState, Dial, Onward, Stop, Trace};
use channels::{Channels, Due};
use clients::{Answer, Clients, Services, send_answer};
use dispatch::Dispatcher;
use env::News;
pub use env::{Level, Notice, Now};
use events::Events;
use keelmq_protocol::{Reason, Refusal};
pub use lender::Lender;
use messaging::dedup::DedupReview;
use messaging::expiry;
use messaging::redelivery::Unparker;
pub use metrics::Interval;
use metrics::{Metrics, Timeline};
pub use port_settings::PortSettings;
pub use replay::{Promotion, Replica};
pub use store::{Copied, Repair, SMALLEST_STEP, Scan};
use store::{Durable, Store, WORK_PER_HOLD};
use timers::Timer;
use triggers::{Readers, Review, Triggers};

pub use crate::ids::ObjectId;
use crate::ids::QueueId;
use crate::objects::COMMAND_QUEUE;
use crate::status::Segment;

/// The most timers that one hold of the lock runs.
const TIMERS_PER_HOLD: usize = 512;
/// The most channels and channel connections that one hold advances.
const CHANNELS_PER_HOLD: usize = 512;
/// A timer that must wait for room in the log is tried again after this time.
const ROOM_POLL: Duration = Duration::from_millis(10);

pub struct Engine {
    store: Store,
    access: Access,
    metrics: Metrics,
    dispatcher: Dispatcher,
    clients: Clients,
    channels: Channels,
    triggers: Triggers,
    events: Events,
    unparker: Unparker,
    dedup_review: DedupReview,
    /// Where each running listener listens.
    listeners: BTreeMap<ObjectId, SocketAddr>,
    /// An empty list, which is exchanged for the list of news.
    spare_news: Vec<News>,
    command_queue_changed: bool,
}

impl Engine {
    fn new(mut store: Store, timeline: Timeline) -> Self {
        Self {
            access: Access::default(),
            metrics: Metrics::new(timeline),
            dispatcher: Dispatcher::default(),
            clients: Clients::after_restart(&mut store),
            channels: Channels::after_restart(&mut store),
            triggers: Triggers::default(),
            events: Events::default(),
            unparker: Unparker::default(),
            dedup_review: DedupReview::default(),
            listeners: BTreeMap::new(),
            spare_news: Vec::new(),
            command_queue_changed: true,
            store,
        }
    }

    /// The clients, and the parts that they may use.
    fn clients(&mut self) -> (&mut Clients, Services<'_>) {
        let services = Services {
            store: &mut self.store,
            access: &mut self.access,
            dispatcher: &mut self.dispatcher,
        };
        (&mut self.clients, services)
    }

    /// Begins a hold of the lock. Every call until the next takes place at this time, and shares one budget.
    pub fn set_time(&mut self, now: Now) {
        self.store.set_time(now);
        self.metrics.mark_time(&self.store);
    }

    /// Carries out one operation. The error is a breach of the protocol, which ends the connection.
    pub fn submit(&mut self, call: Call, operation: Operation) -> Result<(), Refusal> {
        if !matches!(operation, Operation::PutPart(_)) {
            self.clients.begin_call(call, operation.needs_number())?;
        }
        let answer = match operation {
            Operation::Launch { delivery } => self.launch(call.connection, delivery),
            Operation::Adopt { handle, queue } => self.adopt(call, handle, &queue),
            operation => {
                let (clients, mut services) = self.clients();
                clients.carry_out(&mut services, call, operation)
            }
        };
        send_answer(&mut self.store, call, answer);
        self.settle();
        Ok(())
    }

    fn launch(&mut self, connection: ConnectionId, delivery: u64) -> Answer {
        let message = self.dispatcher.held_message(connection, delivery)?;
        let queue = triggers::queue_of_trigger(&self.store, message)?;
        let readers = self.readers_of(queue);
        let Some(launch) = self
            .triggers
            .launch(&mut self.store, queue, message, readers)
        else {
            self.dispatcher
                .drop_delivery(&mut self.store, connection, delivery);
            return Err(Refusal::new(
                Reason::NO_MSG_AVAILABLE,
                "The queue needs no further worker now.",
            ));
        };
        Ok(Some(Durable::after(
            self.store.catalog().changed_at(),
            Reply::Launch(Box::new(launch)),
        )))
    }

    fn adopt(&mut self, call: Call, handle: u32, queue: &str) -> Answer {
        let (clients, mut services) = self.clients();
        let initq = clients.read_handle(&mut services, call.connection, handle)?;
        let slot = self.triggers.adopt(&mut self.store, initq.queue, queue)?;
        self.dispatcher.get_this(&mut self.store, call, initq, slot);
        Ok(None)
    }

    fn readers_of(&self, queue: QueueId) -> Readers {
        if self.clients.usage().reading_handles(queue) > 0 {
            Readers::Some
        } else {
            Readers::None
        }
    }

    /// Delivers what has become ready, and passes the news on to the parts that it is for.
    fn settle(&mut self) {
        self.dispatcher.dispatch(&mut self.store);
        let mut all_news = std::mem::take(&mut self.spare_news);
        self.store.env.swap_news(&mut all_news);
        let Self {
            store,
            metrics,
            events,
            ..
        } = self;
        for news in all_news.drain(..) {
            match news {
                News::Counted(object, counter) => metrics.count(object, counter),
                News::Sent {
                    queue,
                    arrival,
                    ago,
                } => metrics.note_sent(store, queue, arrival, ago),
                News::Handled { queue, took } => metrics.note_handled(store, queue, took),
                News::Transited(took) => metrics.note_time(store, Segment::Transit, took),
                News::QueueFull(queue) => events.note_full(store, queue),
                News::DeadLettered {
                    queue,
                    message_id,
                    header,
                } => events.note_dead_letter(store, queue, message_id, &header),
                News::ChannelStopped { channel, why } => {
                    events.note_channel_stopped(store, channel, &why)
                }
                News::WorkerFailed { queue, error } => {
                    self.triggers.note_worker_failure(queue, error.into())
                }
                News::Deleted(object) => {
                    metrics.forget(object);
                    events.forget(object);
                    self.access.forget(object);
                    self.dispatcher.forget(object);
                    self.triggers.forget(store, object);
                    self.channels.note_deleted_queue(store, QueueId(object.0));
                }
            }
        }
        self.spare_news = all_news;
    }

    /// Ends a hold of the lock. It does what follows from all its calls together: channels, triggers and events.
    pub fn follow_up(&mut self) {
        self.store.resume_waiting_connections();
        let mut channel_budget = CHANNELS_PER_HOLD;
        loop {
            self.run_channels(&mut channel_budget);
            while let Some((queue, message)) = self.store.next_ended_trigger() {
                self.triggers
                    .note_worker_end(&mut self.store, queue, message);
            }
            self.events.store_raised(&mut self.store);
            self.settle();
            if !self.review_touched_queues() {
                break;
            }
        }
        self.store.drop_unused_bodies();
        self.unparker.schedule(&mut self.store);
    }

    fn run_channels(&mut self, budget: &mut usize) {
        loop {
            self.settle();
            while let Some(queue) = self.dispatcher.next_fed_transmission_queue() {
                self.channels.note_fed(&self.store, queue);
            }
            if *budget == 0
                || !self
                    .channels
                    .advance_next(&mut self.store, &mut self.access)
            {
                return;
            }
            *budget -= 1;
        }
    }

    /// Returns whether any queue had changed.
    fn review_touched_queues(&mut self) -> bool {
        let mut has_reviewed = false;
        while let Some(queue) = self.store.next_touched() {
            has_reviewed = true;
            self.command_queue_changed |= self.store.queue(queue).name == COMMAND_QUEUE;
            self.store.review_selections(queue);
            self.metrics.note_flow(&self.store, queue);
            self.events.review_depth(&mut self.store, queue);
            if self.triggers.concerns(&self.store, queue) {
                let readers = self.readers_of(queue);
                if self.triggers.review(&mut self.store, queue, readers) == Review::StartChannel {
                    self.channels.trigger(&mut self.store, queue);
                }
            }
        }
        has_reviewed
    }

    /// Does the work that is due, within the budget of one hold.
    pub fn tick(&mut self) {
        // Each kind of work has a share of its own, so that none starves the others.
        self.store.remove_cleared(WORK_PER_HOLD / 2);
        self.clients.continue_index(&mut self.store);
        self.clients.continue_rollbacks(&mut self.store);
        self.dispatcher.continue_returns(&mut self.store);
        self.store.forget_lapsed_dedup_entries(WORK_PER_HOLD / 2);
        let has_room = self.store.ask_for_room(0);
        if has_room {
            // Readers come first, so that a backlog which expires all at once cannot starve those of other queues.
            self.dispatcher.serve_deferred_queues(&mut self.store);
            self.store.end_delays(WORK_PER_HOLD / 4);
            expiry::expire_due(&mut self.store, WORK_PER_HOLD / 4);
        }
        let now = self.store.uptime();
        let due: Vec<Timer> = std::iter::from_fn(|| self.store.env.timers.take_due(now))
            .take(TIMERS_PER_HOLD)
            .collect();
        for timer in due {
            // What has just become ready still reaches a get whose time is up.
            self.settle();
            if !self.run_timer(timer) {
                let wait = if self.store.must_wait() {
                    ROOM_POLL
                } else {
                    Duration::ZERO
                };
                self.store.env.set_timer_after(timer, wait);
            }
        }
        self.settle();
    }

    /// Returns false if the timer's work could not be done now, and must be tried again.
    fn run_timer(&mut self, timer: Timer) -> bool {
        let store = &mut self.store;
        match timer {
            Timer::Lease { .. } | Timer::OldestSession | Timer::Unpark if store.must_wait() => {
                return false;
            }
            Timer::Lease {
                connection,
                delivery,
            } => self.dispatcher.end_lease(store, connection, delivery),
            Timer::Rate(queue) => self.dispatcher.serve_all_readers(store, queue),
            Timer::Isolation(queue) => self.dispatcher.recall_passed_over(store, queue),
            Timer::IdleSelections(queue) => store.end_idle_selections(queue),
            Timer::Window(call) => self.dispatcher.widen_window(store, call),
            Timer::Get(call) => return self.dispatcher.time_out(store, call),
            Timer::Trigger(queue) => store.touch(queue),
            Timer::Channel(channel) => self.channels.mark_due(Due::Channel(channel)),
            Timer::ChannelConnection(connection) => {
                self.channels.mark_due(Due::Connection(connection))
            }
            Timer::OldestSession => self.clients.end_old_sessions(store),
            Timer::Unpark => self.unparker.advance(store),
            Timer::DedupReview => self.dedup_review.advance(store),
        }
        true
    }

    /// The uptime at which [`Self::tick`] next has work.
    pub fn next_tick(&self) -> Option<Duration> {
        let store = &self.store;
        let has_work_in_memory = self.clients.awaits_index()
            || self.clients.has_abandoned_units()
            || self.dispatcher.has_returns()
            || store.messages().next_cleared_queue().is_some();
        if has_work_in_memory {
            return Some(store.uptime());
        }
        let next_timer = store.env.timers.next_deadline();
        let has_writes = store.has_deferred() || self.channels.has_due();
        let next_write = if has_writes {
            Some(store.uptime())
        } else {
            store.next_steady_deadline()
        };
        // Writes that lack room need no tick. This is asked again after the hold in which the compactor makes room.
        next_timer
            .into_iter()
            .chain(next_write.filter(|_| !store.must_wait()))
            .min()
    }
}
