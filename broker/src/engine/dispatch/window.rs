//! Flow control for a consumer whose credit says nothing of its handlers, as in AMQP.
//!
//! A JMS client gives credit for 1,000 messages, however slow it is. Sending them all would hide priorities and
//! starve other consumers, so the broker sends about as many as the consumer has lately settled in 100 ms.
//!
//! Invariant: a consumer that settles only at the end of a batch is never left waiting for good, except on a queue
//! with LEASE or MAXRATE. There a message must not lie in a buffer, and only a drain brings one more.

use std::time::Duration;

use keelmq_protocol::limits::MAX_CREDIT;

use super::groups::Groups;
use super::{Consumer, Dispatcher, Reader, ReaderKind};
use crate::engine::api::{Call, DrainExtent, Reply, Settlement};
use crate::engine::store::{Durable, Store};
use crate::engine::timers::Timer;

/// A consumer is sent about as many messages as it settles in this time.
const PERIOD: Duration = Duration::from_millis(100);
/// A window that has had no settlement for this long doubles. Each further wait is one period longer.
const PATIENCE: Duration = Duration::from_millis(300);

#[derive(Debug, Default)]
pub(super) struct Window {
    acknowledges_on_receipt: bool,
    /// Its silence means that its handler is busy, and never that it waits for the rest of a batch.
    never_batches: bool,
    delivered: u64,
    /// The settlements in the period from `period_start`, and in the last earlier one that had any.
    settled_now: u32,
    settled_before: u32,
    period_start: Duration,
    /// The size that silence or a drain has raised it to. A settlement ends that.
    widened_to: u32,
    /// How many of those deliveries are taken to have a handler that waits.
    awaited: u32,
    widenings: u32,
    widened_at: Duration,
    /// Since when the consumer has held a message and settled none.
    silent_since: Duration,
    /// The longest such time before one of the settlements that are counted.
    silence_now: Duration,
    silence_before: Duration,
    /// The numbers of the drains that have no answer yet.
    drains: Vec<u64>,
    pub groups: Groups,
}

impl Window {
    pub fn new(acknowledges_on_receipt: bool) -> Self {
        Self {
            acknowledges_on_receipt,
            ..Self::default()
        }
    }

    fn size(&self) -> u32 {
        let recent = self.settled_now.max(self.settled_before);
        // Doubling the count of a period that has just begun lets a quick consumer reach its speed in few round trips.
        recent
            .max(2 * self.settled_now.saturating_sub(1))
            .max(self.widened_to)
            .clamp(1, MAX_CREDIT)
    }

    fn note_settled(&mut self, now: Duration) {
        if now >= self.period_start + PERIOD {
            self.settled_before = std::mem::take(&mut self.settled_now);
            self.silence_before = std::mem::take(&mut self.silence_now);
            self.period_start = now;
        }
        self.settled_now = MAX_CREDIT.min(self.settled_now + 1);
        self.silence_now = self.silence_now.max(now.saturating_sub(self.silent_since));
        self.silent_since = now;
        self.widenings = 0;
        if self.drains.is_empty() {
            self.widened_to = 0;
            self.awaited = 0;
        }
    }

    /// Lets the consumer have at least one more than it holds.
    fn widen(&mut self, unsettled: u32, now: Duration) {
        self.widened_to = self.widened_to.max(2 * unsettled);
        self.awaited = unsettled + 1;
        self.widenings += 1;
        self.widened_at = now;
    }

    /// A consumer that is known to be slow gets twice its usual time.
    fn widens_at(&self) -> Duration {
        let usual = self.silence_now.max(self.silence_before);
        let first = self.silent_since + PATIENCE.max(2 * usual);
        if self.widenings == 0 {
            first
        } else {
            self.widened_at + PATIENCE + PERIOD * self.widenings
        }
    }
}

impl Dispatcher {
    pub(super) fn window(&mut self, call: Call) -> Option<&mut Window> {
        self.consumer(call)?.window.as_deref_mut()
    }

    /// Turns the window into the consumer's demand.
    pub(super) fn apply_window(&mut self, store: &mut Store, call: Call) {
        let Some(Reader {
            kind:
                ReaderKind::Consumer(Consumer {
                    pull: Some(pull),
                    window: Some(window),
                    ..
                }),
            handle,
            ..
        }) = self.reader(call)
        else {
            return;
        };
        let queue = store.queue(handle.queue);
        pull.waiting = window.awaited.max(1);
        if queue.lease.is_some() || queue.max_rate.is_some() {
            pull.wanted = pull.waiting;
            return;
        }
        pull.wanted = window.size().max(pull.waiting);
        if !pull.has_free_handler() && !window.never_batches {
            store
                .env
                .timers
                .set_unless_earlier(Timer::Window(call), window.widens_at());
        }
    }

    pub(super) fn note_delivery_in_window(&mut self, store: &mut Store, call: Call) {
        if let Some(Consumer {
            pull: Some(pull),
            window: Some(window),
            ..
        }) = self.consumer(call)
        {
            window.delivered += 1;
            if pull.untaken == 1 {
                window.silent_since = store.uptime();
            }
            // This delivery takes the last handler that waits, so the timer must run from here.
            if pull.untaken == pull.waiting {
                self.apply_window(store, call);
            }
        }
    }

    pub(super) fn note_settled_in_window(
        &mut self,
        store: &mut Store,
        call: Call,
        settlement: &Settlement,
    ) {
        if let Some(window) = self.window(call) {
            let is_in_unit = matches!(settlement, Settlement::Acknowledge { unit: Some(_) });
            window.never_batches |= window.acknowledges_on_receipt && is_in_unit;
            window.note_settled(store.uptime());
            self.review_window(store, call);
        }
    }

    /// Call this at each sign of life, since a lease that runs out withdraws the demand.
    pub fn review_window(&mut self, store: &mut Store, call: Call) {
        self.apply_window(store, call);
        self.review_turn(store, call);
        self.serve_key_holder(store, call);
    }

    pub fn widen_window(&mut self, store: &mut Store, call: Call) {
        let now = store.uptime();
        let Some(Reader {
            kind:
                ReaderKind::Consumer(Consumer {
                    pull: Some(pull),
                    window: Some(window),
                    ..
                }),
            handle,
            ..
        }) = self
            .recipients
            .get_mut(&call.connection)
            .and_then(|recipient| recipient.readers.get_mut(&call.number))
        else {
            return;
        };
        let queue = store.queue(handle.queue);
        if queue.lease.is_some() || queue.max_rate.is_some() {
            return;
        }
        if now >= window.widens_at() && !pull.has_free_handler() && !window.never_batches {
            window.widen(pull.untaken, now);
        }
        self.review_window(store, call);
    }

    /// A limit for a consumer that has just ended is no error.
    pub fn set_limit(&mut self, store: &mut Store, call: Call, deliveries: u64) {
        if let Some(Consumer {
            message_credit,
            window: Some(window),
            ..
        }) = self.consumer(call)
        {
            let credit = deliveries.saturating_sub(window.delivered);
            *message_credit = credit.try_into().unwrap_or(u32::MAX);
            self.review_window(store, call);
        }
    }

    /// Answers `number` once the consumer has been sent what is ready for it.
    pub fn drain(&mut self, store: &mut Store, call: Call, number: u64, extent: DrainExtent) {
        let Some(Reader {
            kind:
                ReaderKind::Consumer(Consumer {
                    pull: Some(pull),
                    window: Some(window),
                    ..
                }),
            handle,
            ..
        }) = self.reader(call)
        else {
            return store.reply(Call { number, ..call }, Durable::at_once(Reply::Done));
        };
        window.widen(pull.untaken, store.uptime());
        if extent == DrainExtent::Credit {
            window.widened_to = MAX_CREDIT;
        }
        window.drains.push(number);
        let queue = handle.queue;
        self.queue(queue).unanswered.insert(call);
        self.review_window(store, call);
        self.dispatch(store);
        self.answer_those_with_nothing(store, queue);
    }

    pub(super) fn end_drain(&mut self, store: &mut Store, call: Call) {
        let Some(Reader {
            kind:
                ReaderKind::Consumer(Consumer {
                    message_credit,
                    pull: Some(pull),
                    window: Some(window),
                    ..
                }),
            after,
            ..
        }) = self.reader(call)
        else {
            return;
        };
        *message_credit = 0;
        window.widened_to = window.widened_to.min(2 * pull.untaken);
        for number in window.drains.drain(..) {
            store.reply(Call { number, ..call }, Durable::after(*after, Reply::Done));
        }
        self.review_window(store, call);
    }

    /// For a reader that has just been removed.
    pub(super) fn end_window(&mut self, store: &mut Store, call: Call, reader: &mut Reader) {
        let ReaderKind::Consumer(Consumer {
            window: Some(window),
            ..
        }) = &mut reader.kind
        else {
            return;
        };
        store.env.timers.cancel(Timer::Window(call));
        for number in window.drains.drain(..) {
            store.reply(
                Call { number, ..call },
                Durable::after(reader.after, Reply::Done),
            );
        }
        window
            .groups
            .forget(call, &mut self.queue(reader.handle.queue).key_holders);
    }
}
