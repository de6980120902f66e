//! Consumers that state their demand, and say when a handler takes each message.
//!
//! Invariants: a message lies in a client's buffer only where that costs it nothing. One that spends MAXRATE, or is
//! under suspicion, goes only to a handler that waits. On a queue with BOTHRESH, a lost connection counts against a
//! message only if a handler had it and the connection held no other offer from that queue.

use std::collections::VecDeque;
use std::time::Duration;

use keelmq_protocol::limits::MAX_CREDIT;

use super::{Consumer, Dispatcher, Held, Reader, ReaderKind};
use crate::engine::api::{Call, ConnectionId, Demand, OfferTerms, Reply};
use crate::engine::messaging::suspicion::Suspicion;
use crate::engine::store::{Durable, MessageStatus, Slot, Store};
use crate::engine::timers::Timer;
use crate::ids::QueueId;

/// What a consumer has asked for. Each message that a handler takes uses up one of `waiting` and of `wanted`.
#[derive(Debug, Default)]
pub(super) struct Pull {
    pub waiting: u32,
    /// For the waiting handlers and the buffer together.
    pub wanted: u32,
    /// The offers that no handler is known to have taken.
    pub untaken: u32,
    /// Those among them that went to a waiting handler.
    asked_for: VecDeque<u64>,
}

impl Pull {
    pub fn wants_more(&self) -> bool {
        self.untaken < self.wanted
    }

    pub fn has_free_handler(&self) -> bool {
        self.untaken < self.waiting
    }
}

/// What is kept of a delivery that was an offer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Offer {
    pub queue: QueueId,
    pub taken_at: Option<Duration>,
    length: u32,
    is_suspect: bool,
    /// Whether its consumer says when a handler takes it.
    pub is_reported: bool,
}

/// The offers that one connection holds from one queue. Its consumers share a process, and so die together.
#[derive(Debug, Default)]
pub(super) struct Holding {
    pub count: u32,
    suspects: u32,
    /// The highest since it last held no suspect.
    suspicion: Suspicion,
    last_offer: Duration,
}

impl Dispatcher {
    pub(super) fn consumer(&mut self, call: Call) -> Option<&mut Consumer> {
        match &mut self.reader(call)?.kind {
            ReaderKind::Consumer(consumer) => Some(consumer),
            ReaderKind::Get { .. } => None,
        }
    }

    fn pull(&mut self, call: Call) -> Option<&mut Pull> {
        self.consumer(call)?.pull.as_mut()
    }

    /// The number of the queue's handlers, or its recent peak if that is higher. The peak covers handlers that wait
    /// for an acknowledgement to be synced, which are neither busy nor waiting for a message.
    pub fn handlers(&self, store: &Store, queue: QueueId) -> u64 {
        let peak = self
            .queues
            .get(&queue)
            .map_or(0, |readers| readers.recent_handlers.get(store.uptime()));
        self.handlers_now(store, queue).max(peak)
    }

    /// The handlers that work on a message of the queue, or wait for one.
    fn handlers_now(&self, store: &Store, queue: QueueId) -> u64 {
        let Some(readers) = self.queues.get(&queue) else {
            return 0;
        };
        let held = store.state().queue(queue).count(MessageStatus::Held);
        let mut waiting = readers.count - readers.consumers.len() as u64;
        let mut buffered = 0;
        for call in readers.consumers.values() {
            match &self.recipients[&call.connection].readers[&call.number].kind {
                ReaderKind::Consumer(Consumer {
                    pull: Some(pull), ..
                }) => {
                    waiting += u64::from(pull.waiting);
                    buffered += u64::from(pull.untaken);
                }
                ReaderKind::Consumer(consumer) if consumer.is_paced => {
                    waiting += u64::from(consumer.message_credit);
                }
                // It does not say how much of what it holds lies in its buffer.
                _ => return readers.count,
            }
        }
        (held.saturating_sub(buffered) + waiting).max(readers.count)
    }

    /// A demand for a consumer that has just ended is no error.
    pub fn set_demand(&mut self, store: &mut Store, call: Call, demand: Demand) {
        let Some(pull) = self.pull(call) else { return };
        pull.waiting = demand.waiting.min(MAX_CREDIT);
        pull.wanted = demand.waiting.saturating_add(demand.ahead).min(MAX_CREDIT);
        let kept = pull.asked_for.len().min(pull.waiting as usize);
        // Their handlers have stopped waiting, so these now go to the buffer.
        for delivery in pull.asked_for.split_off(kept) {
            if let Some(held) = self.recipient(call.connection).held.get_mut(&delivery) {
                held.was_asked_for = false;
            }
        }
        self.review_turn(store, call);
        if let Some(queue) = self.reader(call).map(|reader| reader.handle.queue)
            && self
                .queue(queue)
                .recent_handlers
                .wants_sample(store.uptime())
        {
            let handlers = self.handlers_now(store, queue);
            self.queue(queue)
                .recent_handlers
                .sample(store.uptime(), handlers);
        }
    }

    pub(super) fn review_turn(&mut self, store: &Store, call: Call) {
        match self.consumer(call) {
            Some(consumer) if consumer.has_credit() => self.wake(store, call),
            Some(_) => self.give_up_turn(call),
            None => {}
        }
    }

    /// A handler took this offer `ago`. That ends the message's wait, and starts its lease.
    pub fn note_taken(
        &mut self,
        store: &mut Store,
        connection: ConnectionId,
        delivery: u64,
        ago: Duration,
    ) {
        let Some(held) = self.recipient(connection).held.get_mut(&delivery) else {
            return;
        };
        let Some(offer) = held.offer.as_mut().filter(|offer| offer.taken_at.is_none()) else {
            return;
        };
        let taken_at = store.uptime().saturating_sub(ago).max(held.since);
        offer.taken_at = Some(taken_at);
        let length = offer.length;
        if let Some(lease) = held.lease {
            store.env.timers.set(
                Timer::Lease {
                    connection,
                    delivery,
                },
                taken_at.saturating_add(lease),
            );
        }
        if let Some(slot) = store.messages().find(held.message) {
            store.note_sent_at(slot, taken_at);
        }
        let call = Call {
            connection,
            number: held.reader,
        };
        if let Some(consumer) = self.leave_buffer(call, delivery, length)
            && let Some(pull) = &mut consumer.pull
        {
            pull.waiting = pull.waiting.saturating_sub(1);
            pull.wanted = pull.wanted.saturating_sub(1);
        }
    }

    fn leave_buffer(&mut self, call: Call, delivery: u64, length: u32) -> Option<&mut Consumer> {
        let consumer = self.consumer(call)?;
        let pull = consumer.pull.as_mut()?;
        pull.untaken -= 1;
        if let Ok(index) = pull.asked_for.binary_search(&delivery) {
            pull.asked_for.remove(index);
        }
        consumer.byte_credit = consumer.byte_credit.saturating_add(length.into());
        Some(consumer)
    }

    /// Whether the reader may have this message now. If not, it has lost its turn until that may have changed.
    pub(super) fn may_offer(
        &mut self,
        store: &mut Store,
        call: Call,
        queue: QueueId,
        slot: Slot,
    ) -> bool {
        let Some(pull) = self.pull(call) else {
            return true;
        };
        let has_free_handler = pull.has_free_handler();
        let holding = self.recipients[&call.connection].holdings.get(&queue);
        let suspicion = Suspicion::of(store, slot)
            .max(holding.map(|holding| holding.suspicion).unwrap_or_default());
        let definition = store.queue(queue);
        if !has_free_handler && (suspicion.is_raised() || definition.max_rate.is_some()) {
            self.give_up_turn(call);
            self.ask_for_handler(store, call);
            return false;
        }
        if let Some(isolation) = suspicion.isolation()
            && let Some(holding) = holding
            && definition.backout_threshold.is_some()
            && store.uptime() < holding.last_offer + isolation
        {
            store
                .env
                .timers
                .set_unless_earlier(Timer::Isolation(queue), holding.last_offer + isolation);
            self.give_up_turn(call);
            self.queue(queue).passed_over.insert(call);
            store.charge(1);
            return false;
        }
        true
    }

    /// Has the consumer report each wait, which it otherwise does only when it does not fetch ahead.
    fn ask_for_handler(&mut self, store: &mut Store, call: Call) {
        if let Some(Reader {
            kind: ReaderKind::Consumer(consumer),
            after,
            ..
        }) = self.reader(call)
            && !consumer.was_told_paced
            && consumer.window.is_none()
        {
            consumer.was_told_paced = true;
            store.reply(call, Durable::after(*after, Reply::Pace { paced: true }));
        }
    }

    /// For a consumer that leaves its offers untaken, as a frozen one does. It gets no more until it asks again.
    pub(super) fn withdraw_demand(&mut self, store: &mut Store, call: Call) {
        if let Some(consumer) = self.consumer(call)
            && let Some(pull) = &mut consumer.pull
        {
            if pull.wanted > 0 {
                consumer.was_told_paced = false;
            }
            pull.waiting = 0;
            pull.wanted = 0;
            self.give_up_turn(call);
            self.ask_for_handler(store, call);
        }
    }

    /// Gives their turns back to the consumers that were passed over to keep a suspect alone.
    pub fn recall_passed_over(&mut self, store: &mut Store, queue: QueueId) {
        let Some(readers) = self
            .queues
            .get_mut(&queue)
            .filter(|readers| !readers.passed_over.is_empty())
        else {
            return;
        };
        store.charge(readers.passed_over.len());
        for call in std::mem::take(&mut readers.passed_over) {
            self.wake(store, call);
        }
    }

    /// Makes `held` an offer, if its reader states its demand.
    pub(super) fn begin_offer(
        &mut self,
        store: &mut Store,
        call: Call,
        delivery: u64,
        slot: Slot,
        held: &mut Held,
    ) -> Option<OfferTerms> {
        let recipient = self.recipient(call.connection);
        let reader = recipient.readers.get_mut(&call.number)?;
        let ReaderKind::Consumer(consumer) = &mut reader.kind else {
            return None;
        };
        let pull = consumer.pull.as_mut()?;
        let queue = reader.handle.queue;
        held.was_asked_for = pull.has_free_handler();
        if held.was_asked_for {
            pull.asked_for.push_back(delivery);
        }
        pull.untaken += 1;

        let suspicion = Suspicion::of(store, slot);
        let holding = recipient.holdings.entry(queue).or_default();
        holding.count += 1;
        holding.suspects += u32::from(suspicion.is_raised());
        holding.suspicion = holding.suspicion.max(suspicion);
        holding.last_offer = store.uptime();
        held.offer = Some(Offer {
            queue,
            taken_at: None,
            length: store.state().body_length(slot),
            is_suspect: suspicion.is_raised(),
            is_reported: consumer.window.is_none(),
        });

        let paced = holding.suspects > 0 || store.queue(queue).max_rate.is_some();
        consumer.was_told_paced = paced;
        if suspicion.is_raised() {
            self.recall_passed_over(store, queue);
        }
        let expires_at = store.messages().pending_expiry(slot);
        let expires_in =
            expires_at.map(|time| Duration::from_micros(time.saturating_sub(store.steady_time())));
        Some(OfferTerms {
            uptime: store.uptime(),
            expires_in,
            paced,
        })
    }

    /// For an offer that has just ceased to be held.
    pub(super) fn end_offer(&mut self, store: &mut Store, call: Call, delivery: u64, offer: Offer) {
        if offer.taken_at.is_none() && self.leave_buffer(call, delivery, offer.length).is_some() {
            self.review_turn(store, call);
        }
        let holdings = &mut self.recipient(call.connection).holdings;
        let holding = holdings
            .get_mut(&offer.queue)
            .expect("each offer is counted");
        holding.count -= 1;
        holding.suspects -= u32::from(offer.is_suspect);
        if holding.suspects == 0 {
            holding.suspicion = Suspicion::default();
        }
        let is_empty = holding.count == 0;
        if is_empty {
            holdings.remove(&offer.queue);
        }
        if is_empty || offer.is_suspect {
            self.recall_passed_over(store, offer.queue);
        }
    }
}
