//! Which reader gets which message, and when.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use keelmq_protocol::Selector;

use super::{Dispatcher, Held, MatchKey, ReaderKind};
use crate::engine::api::{Call, Purpose};
use crate::engine::messaging::{expiry, placement, redelivery};
use crate::engine::store::{MessageStatus, SelectionId, Slot, Store, Wanted};
use crate::engine::timers::Timer;
use crate::ids::{Id, QueueId};
use crate::journal::Header;

impl MatchKey {
    pub(super) fn of(wanted: &Wanted) -> Self {
        match wanted {
            Wanted::Ids(Selector {
                message_id: Some(id),
                ..
            }) => Self::Message(*id),
            Wanted::Ids(Selector {
                correl_id: Some(id),
                ..
            }) => Self::Correlated(Arc::new(id.clone())),
            Wanted::Ids(_) => Self::Any,
            Wanted::Selection(id) => Self::Selected(*id),
        }
    }
}

impl Dispatcher {
    /// Offers every message that has become ready. That can expire or back out others, and so make more ready.
    pub fn dispatch(&mut self, store: &mut Store) {
        while !store.state().became_ready.is_empty()
            || !store.state().became_next_in_key.is_empty()
            || !self.to_feed.is_empty()
        {
            let mut ready = std::mem::take(&mut self.spare_ready);
            store.swap_ready(&mut ready);
            for &message in &ready {
                self.offer_to_selective_readers(store, message);
            }
            for message in ready.drain(..) {
                self.offer_to_any_reader(store, message);
            }
            self.spare_ready = ready;
            for message in store.take_next_in_key() {
                self.offer_to_key_holder(store, message);
            }
            while let Some((queue, key)) = self.to_feed.pop() {
                if store.catalog().get(queue).is_some() {
                    self.feed(store, queue, &key);
                }
            }
        }
    }

    /// Serves the queues that ran out of budget or of room in an earlier hold.
    pub fn serve_deferred_queues(&mut self, store: &mut Store) {
        let (earlier, later): (Vec<QueueId>, _) = store
            .take_deferred()
            .into_iter()
            .partition(|queue| Some(*queue) <= self.last_deferred);
        for queue in later.into_iter().chain(earlier) {
            if store.is_over_budget() {
                store.defer(queue);
            } else {
                self.last_deferred = Some(queue);
                self.fed_transmission_queues.insert(queue);
                self.serve_all_readers(store, queue);
            }
        }
    }

    /// For when something besides the messages has changed, such as the rate.
    pub fn serve_all_readers(&mut self, store: &mut Store, queue: QueueId) {
        if store.catalog().get(queue).is_none() {
            return;
        }
        let mut key = MatchKey::Any;
        while let Some(((next, _), _)) = self
            .queue(queue)
            .waiting
            .range((Excluded((key, u64::MAX)), Unbounded))
            .next()
        {
            key = next.clone();
            self.feed(store, queue, &key);
        }
        self.serve_key_holders(store, queue);
        self.feed(store, queue, &MatchKey::Any);
        self.dispatch(store);
        self.answer_those_with_nothing(store, queue);
    }

    /// For when a scan has tested more messages.
    pub fn serve_selection(&mut self, store: &mut Store, queue: QueueId, selection: SelectionId) {
        if store.catalog().get(queue).is_some() {
            self.serve_key_holders(store, queue);
            self.feed(store, queue, &MatchKey::Selected(selection));
            self.answer_those_with_nothing(store, queue);
        }
    }

    /// Ends the gets and the drains that waited only to be sure that no message is ready for them.
    pub(super) fn answer_those_with_nothing(&mut self, store: &mut Store, queue: QueueId) {
        if store.is_deferred(queue) {
            return;
        }
        for call in std::mem::take(&mut self.queue(queue).unanswered) {
            let reader = self
                .reader(call)
                .expect("a reader that ends leaves the set");
            if reader.turn.is_some() && store.awaits_scan(queue, &reader.handle.wanted) {
                self.queue(queue).unanswered.insert(call);
            } else if matches!(reader.kind, ReaderKind::Get { .. }) {
                self.refuse_for_no_message(store, call);
            } else {
                self.end_drain(store, call);
            }
        }
    }

    /// The message that a reader may have now. If only the rate forbids it, the queue is served again later.
    pub(super) fn next_for_reader(
        &mut self,
        store: &mut Store,
        queue: QueueId,
        wanted: &Wanted,
    ) -> Option<Slot> {
        if self
            .returns
            .iter()
            .any(|returning| returning.queues.contains(&queue))
            || store.state().may_be_blocked_by_cleared(queue)
        {
            store.defer(queue);
            return None;
        }
        loop {
            let slot = expiry::first_ready(store, queue, wanted)?;
            if !self.has_token(store, queue) {
                return None;
            }
            if !redelivery::is_overdue(store, slot) {
                return Some(slot);
            }
            if !store.may_write_for_reader(queue) {
                return None;
            }
            redelivery::apply_backout_limits(store, slot, store.messages().counts(slot));
        }
    }

    fn offer_to_selective_readers(&mut self, store: &mut Store, message: Id) {
        let messages = store.messages();
        let Some(slot) = messages.find(message) else {
            return;
        };
        let queue = store.queue_of(slot);
        let last = self
            .queues
            .get(&queue)
            .and_then(|readers| readers.waiting.last_key_value());
        if last.is_none_or(|((key, _), _)| *key == MatchKey::Any) {
            return;
        }
        let mut keys = vec![MatchKey::Message(messages.message_id(slot))];
        keys.extend(
            messages
                .correl_ids
                .get(&slot)
                .cloned()
                .map(MatchKey::Correlated),
        );
        keys.extend(
            messages
                .selections_of(slot)
                .iter()
                .copied()
                .map(MatchKey::Selected),
        );
        // Of the selectors that match, the one whose reader has waited longest comes first.
        let selections_start = keys.partition_point(|key| !matches!(key, MatchKey::Selected(_)));
        keys[selections_start..]
            .sort_by_cached_key(|key| self.next_waiting(queue, key, 0).map(|(ticket, _)| ticket));
        // An older match may have become ready at the same moment, so each reader takes its first one. Later ones are
        // offered in their own turn, or one selector would get all the messages of a commit.
        let is_ready = |store: &Store| {
            let messages = store.messages();
            messages
                .find(message)
                .is_some_and(|slot| messages[slot].status == MessageStatus::Ready)
        };
        for key in keys {
            self.feed_while(store, queue, &key, is_ready);
        }
    }

    /// The first reader that waits under this key with a ticket from `ticket` on.
    fn next_waiting(&self, queue: QueueId, key: &MatchKey, ticket: u64) -> Option<(u64, Call)> {
        let waiting = &self.queues.get(&queue)?.waiting;
        let ((found, ticket), call) = waiting.range((key.clone(), ticket)..).next()?;
        (found == key).then_some((*ticket, *call))
    }

    fn offer_to_any_reader(&mut self, store: &mut Store, message: Id) {
        let messages = store.messages();
        if let Some(slot) = messages.find(message)
            && messages[slot].status == MessageStatus::Ready
        {
            let queue = store.queue_of(slot);
            if matches!(messages.headers.get(&slot), Some(Header::Transit(_))) {
                self.fed_transmission_queues.insert(queue);
            }
            self.feed(store, queue, &MatchKey::Any);
        }
    }

    /// Delivers to the readers that wait under one key, until they or the messages run out.
    pub(super) fn feed(&mut self, store: &mut Store, queue: QueueId, key: &MatchKey) {
        self.feed_while(store, queue, key, |_| true);
    }

    fn feed_while(
        &mut self,
        store: &mut Store,
        queue: QueueId,
        key: &MatchKey,
        goes_on: impl Fn(&Store) -> bool,
    ) {
        let mut from = 0;
        while goes_on(store)
            && let Some((ticket, reader)) = self.next_waiting(queue, key, from)
        {
            if store.is_over_budget() {
                return store.defer(queue);
            }
            let wanted = match key {
                MatchKey::Any => Wanted::ANY,
                _ => self.reader(reader).expect("it waits").handle.wanted.clone(),
            };
            match self.next_for_reader(store, queue, &wanted) {
                Some(slot) if self.may_offer(store, reader, queue, slot) => {
                    self.deliver(store, reader, slot)
                }
                Some(_) => {}
                // Gets for one message id can differ in their correlation ids. Under other keys all want the same.
                None if matches!(key, MatchKey::Message(_)) => from = ticket + 1,
                None => return,
            }
        }
    }

    /// Gives a consumer its turn if it can take a message, and has the next dispatch feed it.
    pub(super) fn wake(&mut self, store: &Store, call: Call) {
        self.take_turn(store, call);
        if let Some(reader) = self.reader(call)
            && let Some((key, _)) = &reader.turn
        {
            let waiting = (reader.handle.queue, key.clone());
            self.to_feed.push(waiting);
        }
    }

    pub(super) fn deliver(&mut self, store: &mut Store, call: Call, slot: Slot) {
        let length = store.state().body_length(slot);
        let recipient = self.recipient(call.connection);
        if let Err(too_long) =
            placement::check_client_channel(store.catalog(), recipient.channel, length.into())
        {
            return self.fail_reader(store, call, too_long);
        }
        let is_early = store.messages()[slot].status == MessageStatus::Blocked;
        store.set_status(slot, MessageStatus::Held);
        recipient.last_delivery += 1;
        let delivery = recipient.last_delivery;
        let reader = &recipient.readers[&call.number];
        let queue = reader.handle.queue;
        let lease = store.queue(queue).lease;
        let mut held = Held {
            message: store.messages()[slot].id,
            reader: call.number,
            was_asked_for: matches!(&reader.kind, ReaderKind::Consumer(consumer) if consumer.is_paced),
            is_early,
            since: store.uptime(),
            lease,
            offer: None,
        };
        let offer = self.begin_offer(store, call, delivery, slot, &mut held);
        if offer.is_none() {
            store.note_sent(slot);
        }
        if let Some(mut lease) = lease {
            // A client gives back what has lain in its buffer for half a lease, so every handler has a whole one.
            if offer.is_some() && !held.was_asked_for {
                lease = lease.saturating_add(lease / 2);
            }
            store.env.set_timer_after(
                Timer::Lease {
                    connection: call.connection,
                    delivery,
                },
                lease,
            );
        }
        let recipient = self.recipient(call.connection);
        recipient.held.insert(delivery, held);

        let reader = recipient
            .readers
            .get_mut(&call.number)
            .expect("only a reader is delivered to");
        let event = store
            .message_event(
                call.number,
                Purpose::Delivery {
                    delivery,
                    lease,
                    offer,
                },
                slot,
            )
            .and_after(reader.after);
        reader.after = event.position();
        store.send(call.connection, event);
        if let ReaderKind::Consumer(consumer) = &mut reader.kind {
            consumer.message_credit = consumer.message_credit.saturating_sub(1);
            consumer.byte_credit -= i64::from(length);
            self.note_delivery_in_window(store, call);
            let has_credit = self.consumer(call).is_some_and(|it| it.has_credit());
            // A consumer that waits alone would get the same place again.
            if !has_credit || self.queue(queue).waiting.len() > 1 {
                self.give_up_turn(call);
            }
            self.take_turn(store, call);
        } else {
            self.remove_reader(store, call);
        }
        self.note_delivery(store, queue);
    }

    /// Puts a reader that can take a message behind the others that wait.
    pub(super) fn take_turn(&mut self, store: &Store, call: Call) {
        let recipient = self
            .recipients
            .get_mut(&call.connection)
            .expect("the connection is open");
        let Some(reader) = recipient
            .readers
            .get_mut(&call.number)
            .filter(|reader| reader.turn.is_none())
        else {
            return;
        };
        let readers = self.queues.entry(reader.handle.queue).or_default();
        if let ReaderKind::Consumer(consumer) = &reader.kind {
            let queue = store.queue(reader.handle.queue);
            let stands_by = queue.is_exclusive
                && readers
                    .consumers
                    .first_key_value()
                    .is_some_and(|(_, first)| *first != call);
            if !consumer.has_credit()
                || consumer.is_inhibited
                || stands_by
                || (queue.is_paced() && !consumer.is_paced)
            {
                return;
            }
        }
        let key = MatchKey::of(&reader.handle.wanted);
        self.last_ticket += 1;
        reader.turn = Some((key.clone(), self.last_ticket));
        readers.waiting.insert((key, self.last_ticket), call);
    }

    pub(super) fn give_up_turn(&mut self, call: Call) {
        if let Some(reader) = self.reader(call)
            && let Some(turn) = reader.turn.take()
        {
            let queue = reader.handle.queue;
            self.queue(queue).waiting.remove(&turn);
        }
    }
}
