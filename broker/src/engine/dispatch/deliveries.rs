//! The deliveries that a connection holds, and how each ends: by its client, by its lease, or with its connection.

use std::collections::BTreeSet;
use std::time::Duration;

use keelmq_protocol::{Reason, Refusal};

use super::{Dispatcher, Held, Return};
use crate::engine::api::{
    Call, ConnectionId, Credit, DisconnectReason, Event, Purpose, Settlement,
};
use crate::engine::env::{Counter, News};
use crate::engine::messaging::redelivery;
use crate::engine::messaging::suspicion::{self, Suspicion};
use crate::engine::store::{Durable, MessageStatus, Slot, Store, WORK_PER_HOLD};
use crate::engine::timers::Timer;
use crate::ids::{Id, QueueId};

/// The most lapsed deliveries that a connection remembers, to explain a late acknowledgement.
const MAX_LAPSED: usize = 1 << 16;

impl Dispatcher {
    pub(super) fn remove_held(
        &mut self,
        store: &mut Store,
        connection: ConnectionId,
        delivery: u64,
    ) -> Option<Held> {
        let held = self
            .recipients
            .get_mut(&connection)?
            .held
            .remove(&delivery)?;
        if held.lease.is_some() {
            store.env.timers.cancel(Timer::Lease {
                connection,
                delivery,
            });
        }
        if let Some(offer) = held.offer {
            self.end_offer(
                store,
                Call {
                    connection,
                    number: held.reader,
                },
                delivery,
                offer,
            );
        }
        Some(held)
    }

    fn not_held(&self, connection: ConnectionId, delivery: u64) -> Refusal {
        let recipient = &self.recipients[&connection];
        let cause = if recipient.lapsed.contains(&delivery) {
            "The lease of this delivery ran out"
        } else if (1..=recipient.lost_through).contains(&delivery) {
            "The connection was lost after this delivery"
        } else {
            return Refusal::new(
                Reason::UNKNOWN_DELIVERY,
                format!(
                    "This connection does not hold delivery {delivery}. Settle each delivery once."
                ),
            );
        };
        let text = format!(
            "{cause}, so its message went back to the queue, and another client may have it. Treat the work as not done, or make it idempotent."
        );
        Refusal::new(Reason::LEASE_LOST, text)
    }

    fn held(&self, connection: ConnectionId, delivery: u64) -> Result<&Held, Refusal> {
        self.recipients[&connection]
            .held
            .get(&delivery)
            .ok_or_else(|| self.not_held(connection, delivery))
    }

    /// The message of a delivery that stays held.
    pub fn held_message(&self, connection: ConnectionId, delivery: u64) -> Result<Id, Refusal> {
        Ok(self.held(connection, delivery)?.message)
    }

    /// The get or consumer that a delivery went to, and whether the message came ahead of its key's order.
    pub fn origin_of(&self, connection: ConnectionId, delivery: u64) -> Option<(Call, bool)> {
        let held = self.recipients[&connection].held.get(&delivery)?;
        Some((
            Call {
                connection,
                number: held.reader,
            },
            held.is_early,
        ))
    }

    /// Ends a delivery whose message the broker has taken away.
    pub fn drop_delivery(&mut self, store: &mut Store, connection: ConnectionId, delivery: u64) {
        self.remove_held(store, connection, delivery);
    }

    /// Ends a delivery that its client settles. The caller then decides what becomes of the message.
    pub fn end_delivery(
        &mut self,
        store: &mut Store,
        connection: ConnectionId,
        delivery: u64,
        settlement: &Settlement,
    ) -> Result<Slot, Refusal> {
        let held = self
            .remove_held(store, connection, delivery)
            .ok_or_else(|| self.not_held(connection, delivery))?;
        let Some(slot) = store.messages().find(held.message) else {
            return Err(Refusal::new(
                Reason::UNKNOWN_DELIVERY,
                format!(
                    "The message of delivery {delivery} is gone, because its queue was deleted."
                ),
            ));
        };
        let queue = store.queue_of(slot);
        let now = store.uptime();
        let mut began = held.since;
        let reader = Call {
            connection,
            number: held.reader,
        };
        if let Some(offer) = held.offer.filter(|offer| offer.is_reported) {
            match offer.taken_at {
                Some(taken_at) => began = taken_at,
                None if matches!(settlement, Settlement::Release) => {
                    self.refund_token(store, queue);
                    return Ok(slot);
                }
                None => store.note_sent_at(slot, began),
            }
        } else if !held.was_asked_for
            && let Some(reader) = self.reader(reader)
        {
            // A consumer with credit is taken to start on a message once it has settled the one before.
            began = began.max(reader.last_settled);
            reader.last_settled = now;
        }
        if held.offer.is_some_and(|offer| !offer.is_reported) {
            store.note_sent_at(slot, began);
            self.note_settled_in_window(store, reader, settlement);
        }
        store.env.publish(News::Handled {
            queue,
            took: now.saturating_sub(began),
        });
        self.note_settled(store, queue, now.saturating_sub(began), settlement);
        Ok(slot)
    }

    /// Starts the lease again, for `length` or for as long as it was. A delivery without one keeps none.
    pub fn extend_lease(
        &mut self,
        store: &mut Store,
        connection: ConnectionId,
        delivery: u64,
        length: Option<Duration>,
    ) -> Result<(), Refusal> {
        if let Some(lease) = self.held(connection, delivery)?.lease {
            store.env.set_timer_after(
                Timer::Lease {
                    connection,
                    delivery,
                },
                length.unwrap_or(lease),
            );
        }
        Ok(())
    }

    pub fn end_lease(&mut self, store: &mut Store, connection: ConnectionId, delivery: u64) {
        let Some(held) = self.remove_held(store, connection, delivery) else {
            return;
        };
        let lapsed = &mut self.recipient(connection).lapsed;
        lapsed.insert(delivery);
        if lapsed.len() > MAX_LAPSED {
            lapsed.pop_first();
        }
        let is_untaken = held.offer.is_some_and(|offer| offer.taken_at.is_none());
        if is_untaken {
            self.withdraw_demand(
                store,
                Call {
                    connection,
                    number: held.reader,
                },
            );
        }
        let Some(slot) = store.messages().find(held.message) else {
            return;
        };
        store.env.count(store.queue_of(slot), Counter::Lapsed);
        // A frozen client may never have given the message to a handler. So an offer that was not taken counts a
        // backout only if a handler waited for it and it was delivered alone.
        let was_alone = Suspicion::of(store, slot).isolation().is_some()
            || held.offer.is_some_and(|offer| !offer.is_reported);
        if is_untaken && !(held.was_asked_for && was_alone) {
            suspicion::raise(store, slot, held.was_asked_for);
        } else {
            redelivery::back_out(store, slot, Some("Its lease ran out."));
        }
    }

    /// Returns all that a connection holds. `queues` are those that it has read.
    pub fn return_all(
        &mut self,
        store: &mut Store,
        connection: ConnectionId,
        queues: BTreeSet<QueueId>,
        reason: DisconnectReason,
    ) {
        let held = std::mem::take(&mut self.recipient(connection).held);
        let mut returning = Return {
            connection,
            held,
            queues,
            holdings: std::mem::take(&mut self.recipient(connection).holdings),
            reason,
            blamed_readers: std::mem::take(&mut self.recipient(connection).ended_in_unit),
            is_awaited: false,
        };
        if !returning.advance(store) {
            self.returns.push_back(returning);
        }
    }

    pub fn has_returns(&self) -> bool {
        !self.returns.is_empty()
    }

    pub fn continue_returns(&mut self, store: &mut Store) {
        let ended = self
            .returns
            .pop_front_if(|returning| returning.advance(store));
        if let Some(ended) = ended.filter(|ended| ended.is_awaited) {
            store.send_last(ended.connection, Event::Resume);
        }
    }

    /// Sends [`Event::Resume`] behind all other events, once all that the connection held is back on its queues.
    pub fn resume_after_return(&mut self, store: &mut Store, connection: ConnectionId) {
        match self
            .returns
            .iter_mut()
            .rfind(|returning| returning.connection == connection)
        {
            Some(returning) => returning.is_awaited = true,
            None => store.send_last(connection, Event::Resume),
        }
    }

    /// Takes a message that the front end could not read out of circulation, and keeps it. Returns its description.
    ///
    /// `failed` is the call that it was for. A consumer just goes on with the next message.
    pub fn set_aside(
        &mut self,
        store: &mut Store,
        message: Id,
        failed: Call,
        purpose: Purpose,
    ) -> Option<String> {
        let held = match purpose {
            Purpose::Delivery { delivery, .. } => {
                self.remove_held(store, failed.connection, delivery)
            }
            _ => None,
        };
        let was_delivery = held.is_some();
        let mut name = None;
        let mut length = 0;
        if let Some(slot) = store.messages().find(message) {
            name = Some(format!(
                "message {} on {}",
                store.messages().message_id(slot),
                store.queue(store.queue_of(slot))
            ));
            length = store.state().body_length(slot);
            if was_delivery || store.messages()[slot].status.is_queued() {
                store.set_status(slot, MessageStatus::Damaged);
            }
        }
        if held.is_some_and(|held| held.offer.is_some()) {
            self.dispatch(store);
        } else if was_delivery && self.reader(failed).is_some() {
            self.add_credit(
                store,
                failed,
                Credit {
                    messages: 1,
                    bytes: length.into(),
                },
            );
        } else if was_delivery {
            let name = name.as_deref().unwrap_or("a message");
            let text = format!(
                "The broker could not read {name} from its disk, and set it aside. Get again for the next one."
            );
            store.refuse(
                failed,
                Durable::at_once(Refusal::new(Reason::MESSAGE_DAMAGED, text)),
            );
        }
        name
    }
}

impl Return {
    /// Returns one budget's worth of messages, and whether that was all.
    fn advance(&mut self, store: &mut Store) -> bool {
        for _ in 0..WORK_PER_HOLD {
            let Some((delivery, held)) = self.held.pop_first() else {
                break;
            };
            if held.lease.is_some() {
                store.env.timers.cancel(Timer::Lease {
                    connection: self.connection,
                    delivery,
                });
            }
            let may_blame = self.reason != DisconnectReason::BrokerStops && !store.is_out_of_room();
            match store.messages().find(held.message) {
                Some(slot) if may_blame => self.judge(store, slot, held),
                _ => store.release(held.message),
            }
        }
        self.held.is_empty()
    }

    /// Returns one message, and counts a backout only if a handler had it.
    fn judge(&mut self, store: &mut Store, slot: Slot, held: Held) {
        let counts = match held.offer {
            // A consumer with credit is taken to work on its oldest delivery, and to have the rest in a buffer.
            None => held.was_asked_for || self.blamed_readers.insert(held.reader),
            // A client that says goodbye has reported all that it took.
            Some(offer) if self.reason == DisconnectReason::Goodbye => offer.taken_at.is_some(),
            Some(offer) => {
                let had_handler = if offer.is_reported {
                    held.was_asked_for || offer.taken_at.is_some()
                } else {
                    self.blamed_readers.insert(held.reader)
                };
                let is_only_suspect = self.holdings[&offer.queue].count == 1
                    || Suspicion::of(store, slot) == Suspicion::HIGHEST;
                if store.queue(offer.queue).backout_threshold.is_some()
                    && !(had_handler && is_only_suspect)
                {
                    return suspicion::raise(store, slot, had_handler);
                }
                had_handler
            }
        };
        if counts {
            suspicion::blame(store, slot);
        } else {
            store.release(held.message);
        }
    }
}
