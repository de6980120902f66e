//! How consumers and waiting gets begin, change and end.

use std::time::Duration;

use keelmq_protocol::limits::MAX_CREDIT;
use keelmq_protocol::{Reason, Refusal};

use super::window::Window;
use super::{Consumer, Dispatcher, ReadHandle, Reader, ReaderKind};
use crate::engine::api::{Call, Cancel, ConnectionId, Consume, Credit, Event, Flow, Reply};
use crate::engine::messaging::expiry;
use crate::engine::store::{Durable, Slot, Store, Wanted};
use crate::engine::timers::Timer;
use crate::ids::QueueId;

/// The most consumers and waiting gets of one connection.
const MAX_READERS: usize = 1 << 16;

impl Dispatcher {
    pub fn check_room_for_reader(&self, connection: ConnectionId) -> Result<(), Refusal> {
        if self.recipients[&connection].readers.len() >= MAX_READERS {
            let text = format!(
                "This connection has {MAX_READERS} consumers and waiting gets, which is the limit. End some, or open another connection."
            );
            return Err(Refusal::new(Reason::LIMIT_REACHED, text));
        }
        Ok(())
    }

    pub fn get(
        &mut self,
        store: &mut Store,
        call: Call,
        handle: ReadHandle,
        wait: Option<Duration>,
    ) -> Result<(), Refusal> {
        let queue = handle.queue;
        self.check_not_exclusive(store, queue)?;
        self.queue(queue).last_get = Some(store.uptime());
        let found = self
            .next_for_reader(store, queue, &handle.wanted)
            .or_else(|| {
                let Wanted::Ids(selector) = &handle.wanted else {
                    return None;
                };
                let state = store.state();
                state
                    .queue(queue)
                    .first_expired(state.queue_key(queue), selector, &state.messages)
            });
        // A deferred queue, or a scan, may yet have a message for a get that does not wait.
        let awaits_scan = store.awaits_scan(queue, &handle.wanted);
        let waits = found.is_none()
            && (wait != Some(Duration::ZERO) || store.is_deferred(queue) || awaits_scan);
        self.add_reader(
            store,
            call,
            handle,
            ReaderKind::Get {
                has_deadline: waits && wait.is_some(),
            },
        );
        if let Some(slot) = found {
            self.deliver(store, call, slot);
        } else if waits {
            if let Some(wait) = wait {
                store.env.set_timer_after(Timer::Get(call), wait);
            }
            if wait == Some(Duration::ZERO) && !awaits_scan {
                self.recipient(call.connection).deferred_get = Some(call.number);
            }
            self.take_turn(store, call);
        } else {
            self.refuse_for_no_message(store, call);
        }
        Ok(())
    }

    /// Delivers one ready message, whatever waits in front of it.
    pub fn get_this(&mut self, store: &mut Store, call: Call, handle: ReadHandle, slot: Slot) {
        self.add_reader(
            store,
            call,
            handle,
            ReaderKind::Get {
                has_deadline: false,
            },
        );
        self.deliver(store, call, slot);
    }

    pub fn consume(&mut self, store: &mut Store, call: Call, handle: ReadHandle, consume: Consume) {
        let queue = handle.queue;
        self.last_ticket += 1;
        let replaced = consume
            .replaces
            .and_then(|old| self.recipients[&call.connection].readers.get(&old.reader));
        let seniority = match replaced {
            Some(Reader {
                kind: ReaderKind::Consumer(old),
                handle,
                ..
            }) if handle.queue == queue => old.seniority,
            _ => self.last_ticket,
        };
        let consumer = Consumer {
            message_credit: 0,
            byte_credit: 0,
            is_inhibited: false,
            is_paced: consume.flow != Flow::Credit { paced: false },
            pull: matches!(consume.flow, Flow::Demand | Flow::Window { .. }).then(Default::default),
            window: match consume.flow {
                Flow::Window {
                    acknowledges_on_receipt,
                } => Some(Box::new(Window::new(acknowledges_on_receipt))),
                _ => None,
            },
            was_told_paced: consume.flow == Flow::Credit { paced: true },
            seniority,
        };
        self.add_reader(store, call, handle, ReaderKind::Consumer(consumer));
        self.queue(queue).consumers.insert(seniority, call);
        if let Some(old) = consume.replaces {
            self.cancel(store, call.connection, old);
        }
        let started = if consume.flow == Flow::Demand {
            Reply::Pulling {
                uptime: store.uptime(),
            }
        } else {
            Reply::Done
        };
        store.reply(call, Durable::after(store.catalog().changed_at(), started));
        self.send_pace(store, call);
        if store.queue(queue).is_exclusive && consume.replaces.is_none() {
            self.end_gets_of_exclusive_queue(store, queue);
        }
        self.apply_window(store, call);
        self.add_credit(store, call, consume.credit);
    }

    /// Tells a consumer when its queue begins or ceases to deliver only to handlers that wait.
    fn send_pace(&mut self, store: &mut Store, call: Call) {
        let Some(Reader {
            kind: ReaderKind::Consumer(consumer),
            handle,
            after,
            ..
        }) = self.reader(call)
        else {
            return;
        };
        let paced = store.queue(handle.queue).is_paced();
        if consumer.pull.is_none() && consumer.was_told_paced != paced {
            consumer.was_told_paced = paced;
            store.reply(call, Durable::after(*after, Reply::Pace { paced }));
        }
    }

    fn check_not_exclusive(&self, store: &Store, queue: QueueId) -> Result<(), Refusal> {
        let queue = store.queue(queue);
        if queue.is_exclusive
            && self
                .queues
                .get(&queue.id)
                .is_some_and(|readers| !readers.consumers.is_empty())
        {
            let text = format!(
                "{queue} is EXCLUSIVE, and has a consumer. Start a consumer that stands by, or use ALTER {queue} NOEXCLUSIVE."
            );
            return Err(Refusal::new(Reason::OBJECT_IN_USE, text));
        }
        Ok(())
    }

    fn end_gets_of_exclusive_queue(&mut self, store: &mut Store, queue: QueueId) {
        let waiting: Vec<Call> = self.queue(queue).waiting.values().copied().collect();
        for call in waiting {
            self.review_reader(store, call);
        }
    }

    /// Credit for a consumer that has just ended is no error.
    pub fn add_credit(&mut self, store: &mut Store, call: Call, credit: Credit) {
        if let Some(Reader {
            kind: ReaderKind::Consumer(consumer),
            ..
        }) = self.reader(call)
        {
            consumer.message_credit = consumer
                .message_credit
                .saturating_add(credit.messages)
                .min(MAX_CREDIT);
            consumer.byte_credit = consumer.byte_credit.saturating_add_unsigned(credit.bytes);
            self.wake(store, call);
        }
    }

    pub fn cancel(&mut self, store: &mut Store, connection: ConnectionId, cancel: Cancel) {
        self.remove_reader(
            store,
            Call {
                connection,
                number: cancel.reader,
            },
        );
        let later = self
            .recipient(connection)
            .held
            .range(cancel.seen_through.saturating_add(1)..);
        let unseen: Vec<u64> = later
            .filter(|(_, held)| held.reader == cancel.reader)
            .map(|(delivery, _)| *delivery)
            .collect();
        for delivery in unseen {
            if let Some(held) = self.remove_held(store, connection, delivery)
                && let Some(slot) = store.messages().find(held.message)
            {
                store.release(held.message);
                self.refund_token(store, store.queue_of(slot));
            }
        }
    }

    /// True means that the connection must submit nothing until it gets [`Event::Resume`].
    pub fn pause_behind_get(&mut self, connection: ConnectionId) -> bool {
        self.recipients
            .get_mut(&connection)
            .is_some_and(|recipient| {
                recipient.is_paused = recipient.deferred_get.is_some();
                recipient.is_paused
            })
    }

    /// Ends a get whose time is up. Returns false if its queue is deferred, and may yet have a message for it.
    pub fn time_out(&mut self, store: &mut Store, get: Call) -> bool {
        let recipient = self.recipients.get(&get.connection);
        match recipient.and_then(|recipient| recipient.readers.get(&get.number)) {
            Some(reader) if store.is_deferred(reader.handle.queue) => return false,
            Some(Reader { handle, .. }) if store.awaits_scan(handle.queue, &handle.wanted) => {
                let queue = handle.queue;
                self.queue(queue).unanswered.insert(get);
            }
            Some(_) => self.refuse_for_no_message(store, get),
            None => {}
        }
        true
    }

    pub(super) fn refuse_for_no_message(&mut self, store: &mut Store, get: Call) {
        let reader = self.remove_reader(store, get).expect("the get waits");
        let ReadHandle { queue, wanted, .. } = reader.handle;
        let capped = self
            .wait_for_token(store, queue)
            .filter(|_| expiry::first_ready(store, queue, &wanted).is_some());
        let what = match capped {
            Some(_) => "no message that its MAXRATE allows now",
            None if wanted == Wanted::ANY => "no message",
            None => "no message that matches",
        };
        let refusal = Refusal {
            retry_after_ms: capped.map(|wait| wait.as_millis() as u64 + 1),
            ..Refusal::new(
                Reason::NO_MSG_AVAILABLE,
                format!("{} has {what}.", store.queue(queue)),
            )
        };
        store.refuse(
            get,
            Durable::after(store.state().queue(queue).changed_at, refusal),
        );
    }

    pub fn fail_reader(&mut self, store: &mut Store, call: Call, why: Refusal) {
        if let Some(reader) = self.remove_reader(store, call) {
            store.refuse(call, Durable::after(reader.after, why));
        }
    }

    pub fn readers_of_handle(&self, connection: ConnectionId, handle: u32) -> Vec<Call> {
        let numbers = self.recipients[&connection]
            .by_handle
            .range((handle, 0)..=(handle, u64::MAX));
        numbers
            .map(|&(_, number)| Call { connection, number })
            .collect()
    }

    /// Applies changed definitions to a reader.
    pub fn review_reader(&mut self, store: &mut Store, call: Call) {
        let Some(reader) = self.reader(call) else {
            return;
        };
        reader.after = reader.after.max(store.catalog().changed_at());
        let allowed = reader.handle.route.check_gets_allowed(store.catalog());
        let queue = reader.handle.queue;
        if let ReaderKind::Consumer(consumer) = &mut reader.kind {
            consumer.is_inhibited = allowed.is_err();
            self.send_pace(store, call);
            self.apply_window(store, call);
            self.give_up_turn(call);
            self.take_turn(store, call);
        } else if let Err(why) = allowed.and_then(|()| self.check_not_exclusive(store, queue)) {
            self.fail_reader(store, call, why);
        }
    }

    fn add_reader(&mut self, store: &Store, call: Call, handle: ReadHandle, kind: ReaderKind) {
        self.queue(handle.queue).count += 1;
        let recipient = self.recipient(call.connection);
        recipient.by_handle.insert((handle.number, call.number));
        // A consumer's deliveries must follow its first reply, which waits for the definitions.
        let after = store.catalog().changed_at();
        recipient.readers.insert(
            call.number,
            Reader {
                handle,
                kind,
                turn: None,
                after,
                last_settled: Duration::ZERO,
            },
        );
    }

    pub fn remove_readers(&mut self, store: &mut Store, connection: ConnectionId) {
        self.note_open_units(store, connection);
        while let Some((&number, _)) = self.recipient(connection).readers.first_key_value() {
            self.remove_reader(store, Call { connection, number });
        }
    }

    pub(super) fn remove_reader(&mut self, store: &mut Store, call: Call) -> Option<Reader> {
        let recipient = self.recipient(call.connection);
        let mut reader = recipient.readers.remove(&call.number)?;
        recipient
            .by_handle
            .remove(&(reader.handle.number, call.number));
        if recipient
            .deferred_get
            .take_if(|get| *get == call.number)
            .is_some()
            && std::mem::take(&mut recipient.is_paused)
        {
            store.send(call.connection, Durable::at_once(Event::Resume));
        }
        let readers = self.queue(reader.handle.queue);
        readers.count -= 1;
        readers.passed_over.remove(&call);
        readers.unanswered.remove(&call);
        if matches!(reader.kind, ReaderKind::Consumer(_)) {
            readers.recent_handlers = Default::default();
        }
        if let Some(turn) = reader.turn.take() {
            readers.waiting.remove(&turn);
        }
        match &reader.kind {
            ReaderKind::Get {
                has_deadline: true, ..
            } => store.env.timers.cancel(Timer::Get(call)),
            ReaderKind::Consumer(consumer)
                if readers.consumers.get(&consumer.seniority) == Some(&call) =>
            {
                readers.consumers.remove(&consumer.seniority);
                // A standby is fed later, once all that this consumer held has come back.
                if let Some((_, &next)) = readers.consumers.first_key_value() {
                    self.wake(store, next);
                }
            }
            _ => {}
        }
        self.end_window(store, call, &mut reader);
        Some(reader)
    }
}
