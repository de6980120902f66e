//! Links on which a client takes messages, and what its outcomes do to them.
//!
//! The link's credit goes to the engine as a ceiling. `engine/dispatch/window.rs` decides how much is sent.

use std::time::Duration;

use keelmq_amqp::types::definitions::SenderSettleMode;
use keelmq_amqp::types::messaging::{
    Accepted, DeliveryState, Modified, Outcome, Rejected, Released, Source,
};
use keelmq_amqp::types::performatives::Attach;
use keelmq_amqp::types::transaction::{TransactionId, TransactionalState};
use keelmq_amqp::{Error, LinkId, Sent};
use keelmq_protocol::{Reason, one_line};

use super::bridge::Context;
use super::calls::Awaited;
use super::errors::{describe, refused};
use super::inbound::integer;
use super::source::{Request, describe_subscription};
use crate::engine::{Cancel, Consume, Credit, DrainExtent, Flow, Operation, Reply, Settlement};

/// A client's clock may be ahead of the broker's by this many milliseconds.
const CLOCK_SKEW: i64 = 2000;

/// What is kept of a delivery until the client decides on it.
#[derive(Debug, Clone, Copy)]
pub struct Delivered {
    /// The engine's number for it.
    pub number: u64,
    /// In milliseconds since 1970.
    pub expires_at: Option<i64>,
}

impl Delivered {
    /// A browser's copy. The engine has no delivery 0.
    pub const COPY: Self = Self {
        number: 0,
        expires_at: None,
    };
}

pub struct Consumer {
    id: LinkId,
    /// The number of the call that began it, or 0 while its queue is being opened.
    number: u64,
    /// The source of the broker's attach, until that is sent.
    answer: Option<Box<Source>>,
    durable_name: Option<String>,
    /// The deliveries that have come from the engine.
    received: u64,
    /// Whether the client wants each message settled before it is sent. They then go one at a time, so that a
    /// lost connection loses as few as it can.
    is_presettled: bool,
    /// On such a link: the delivery that is being read, or being removed from its queue.
    unsent: Option<u64>,
    /// The number of the latest drain. An earlier one was for credit that has changed since.
    drain: Option<u64>,
}

impl Consumer {
    pub fn attach(context: &mut Context, id: LinkId, attach: &Attach, request: Request) -> Self {
        let handle = id.0;
        context.calls.call(
            Operation::Open {
                handle,
                target: request.target,
            },
            Awaited::Open(id),
        );
        Self {
            id,
            number: 0,
            answer: Some(Box::new(request.answer)),
            durable_name: request.durable_name,
            received: 0,
            is_presettled: attach.snd_settle_mode == SenderSettleMode::Settled,
            unsent: None,
            drain: None,
        }
    }

    pub fn handle_reply(&mut self, context: &mut Context, number: u64, reply: Reply) {
        let unnamed = self
            .answer
            .as_deref_mut()
            .filter(|answer| answer.address.is_none());
        match reply {
            Reply::Opened { name, .. } => {
                if let Some(answer) = unnamed {
                    answer.address = Some(name);
                }
                self.start(context);
            }
            Reply::Subscribed(subscribed) => {
                if let Some(answer) = unnamed {
                    describe_subscription(answer, &subscribed.filter, subscribed.selector);
                }
                self.start(context);
            }
            Reply::Done if number == self.number => {
                let source = self.answer.take();
                context
                    .endpoint
                    .attach(self.id, |answer| answer.source = source);
                self.ask(context);
            }
            Reply::Done if self.drain == Some(number) && self.unsent.is_none() => {
                context.endpoint.end_drain(self.id)
            }
            _ => {}
        }
    }

    fn start(&mut self, context: &mut Context) {
        let consume = Consume {
            handle: self.id.0,
            credit: Credit {
                messages: 0,
                bytes: u64::MAX,
            },
            flow: Flow::Window {
                acknowledges_on_receipt: context.settings.is_qpid_jms,
            },
            replaces: None,
        };
        self.number = context
            .calls
            .call(Operation::Consume(consume), Awaited::Consume(self.id));
    }

    /// Tells the engine the link's credit.
    pub fn ask(&mut self, context: &mut Context) {
        self.drain = None;
        if self.answer.is_some() || self.unsent.is_some() {
            return;
        }
        let credit = context.endpoint.credit(self.id);
        let credit = if self.is_presettled {
            credit.min(1)
        } else {
            credit
        };
        let consumer = self.number;
        context.calls.notify(Operation::SetLimit {
            consumer,
            deliveries: self.received + u64::from(credit),
        });
        if context.endpoint.is_draining(self.id) {
            // Qpid JMS drains its credit of 1,000 before each rollback, and then releases all that came.
            let extent = if context.settings.is_qpid_jms {
                DrainExtent::Window
            } else {
                DrainExtent::Credit
            };
            let drain = Operation::Drain { consumer, extent };
            self.drain = Some(context.calls.call(drain, Awaited::Drain(self.id)));
        }
    }

    pub fn begin_delivery(&mut self, context: &mut Context, delivered: Delivered) {
        self.received += 1;
        self.unsent = self.is_presettled.then_some(delivered.number);
        context
            .endpoint
            .begin_delivery(self.id, (!self.is_presettled).then_some(delivered));
    }

    pub fn finish_delivery(&mut self, context: &mut Context) {
        match self.unsent {
            None => context.endpoint.finish_delivery(self.id),
            Some(delivery) => {
                let settlement = Settlement::Acknowledge { unit: None };
                context.calls.call(
                    Operation::Settle {
                        delivery,
                        settlement,
                    },
                    Awaited::Removal(self.id),
                );
            }
        }
    }

    /// A message that could not be removed has gone back to its queue, and must not be sent.
    pub fn note_removed(&mut self, context: &mut Context, is_removed: bool) {
        if is_removed {
            context.endpoint.finish_delivery(self.id);
        } else {
            context.endpoint.abort_delivery(self.id);
        }
        self.unsent = None;
        self.ask(context);
    }

    /// For a message that could not be read.
    pub fn note_skipped(&mut self, context: &mut Context, has_begun: bool) {
        self.received += u64::from(!has_begun);
        self.unsent = None;
        self.ask(context);
    }

    /// Puts back the messages that the client holds and counts no backout, because it may only have prefetched them.
    /// Returns the name of the link's durable subscription, if it has one.
    pub fn end(self, context: &mut Context) -> Option<String> {
        context.calls.forget(self.number);
        context.calls.notify(Operation::Cancel(Cancel {
            reader: self.number,
            seen_through: 0,
        }));
        // A link that was refused has no say over the subscription.
        self.durable_name.filter(|_| self.answer.is_none())
    }
}

fn modified(outcome: &Modified, delivered: Delivered, now: i64) -> Settlement {
    let annotations = outcome
        .message_annotations
        .iter()
        .flat_map(|all| all.iter());
    let mut retry = annotations.filter(|(name, _)| name.as_str() == "x-opt-retry-after");
    let has_expired = delivered
        .expires_at
        .is_some_and(|time| time <= now + CLOCK_SKEW);
    if let Some((_, wait)) = retry.next() {
        let delay = integer(wait).map(|wait| Duration::from_millis(wait.max(0) as u64));
        Settlement::Retry { delay, error: None }
    } else if outcome.undeliverable_here == Some(true) && has_expired {
        // JMS gives this outcome to each expired message in its buffer. It goes back, and the broker then expires it.
        Settlement::Decline
    } else if outcome.undeliverable_here == Some(true) {
        Settlement::Reject {
            error: "An AMQP client found it undeliverable.".to_owned(),
        }
    } else if outcome.delivery_failed == Some(true) {
        Settlement::BackOut { error: None }
    } else {
        Settlement::Decline
    }
}

/// A transaction that accepts a message which has gone back to its queue must not commit, or its work is done twice.
pub fn note_withdrawn(context: &mut Context, state: Option<&DeliveryState>) {
    if let Some(DeliveryState::TransactionalState(state)) = state
        && matches!(state.outcome, Some(Outcome::Accepted(_)))
    {
        let text = "It was accepted after its link had ended, so it is back on its queue.";
        context
            .transactions
            .fail(&state.txn_id, &refused(Reason::UNKNOWN_DELIVERY, text));
    }
}

/// Carries out the client's decision on some deliveries. Only an acknowledgement waits for a transaction's commit.
pub fn settle(
    context: &mut Context,
    deliveries: Vec<(Sent, Delivered)>,
    state: Option<DeliveryState>,
    is_settled: bool,
) {
    let (transaction, outcome) = match state {
        Some(DeliveryState::TransactionalState(state)) => (Some(state.txn_id), state.outcome),
        Some(DeliveryState::Accepted(outcome)) => (None, Some(Outcome::Accepted(outcome))),
        Some(DeliveryState::Rejected(outcome)) => (None, Some(Outcome::Rejected(outcome))),
        Some(DeliveryState::Modified(outcome)) => (None, Some(Outcome::Modified(outcome))),
        _ => (None, None),
    };
    let unit = transaction
        .as_ref()
        .map(|id| context.transactions.find(id))
        .transpose();
    for (sent, delivered) in deliveries {
        if delivered.number == Delivered::COPY.number {
            if !is_settled {
                context
                    .endpoint
                    .settle_sent(sent, DeliveryState::Accepted(Accepted {}));
            }
            continue;
        }
        let settlement = match (&outcome, &unit) {
            (Some(Outcome::Accepted(_)), Ok(unit)) => Settlement::Acknowledge { unit: *unit },
            (Some(Outcome::Rejected(Rejected { error })), _) => Settlement::Reject {
                error: error
                    .as_ref()
                    .map_or("An AMQP client rejected it.".to_owned(), |error| {
                        one_line(&describe(error))
                    }),
            },
            (Some(Outcome::Modified(outcome)), _) => modified(outcome, delivered, context.now),
            _ => Settlement::Decline,
        };
        if let Settlement::Acknowledge { unit: Some(unit) } = settlement {
            context.transactions.count(unit);
        }
        let confirmed = (!is_settled).then(|| confirmation(&settlement, transaction.as_ref()));
        let operation = Operation::Settle {
            delivery: delivered.number,
            settlement,
        };
        match confirmed {
            Some(state) => {
                _ = context
                    .calls
                    .call(operation, Awaited::Settle(sent, Box::new(state)))
            }
            None => context.calls.notify(operation),
        }
    }
}

/// The state with which the broker confirms a client's outcome.
fn confirmation(settlement: &Settlement, transaction: Option<&TransactionId>) -> DeliveryState {
    match (settlement, transaction) {
        (Settlement::Acknowledge { .. }, Some(txn_id)) => {
            DeliveryState::TransactionalState(TransactionalState {
                txn_id: txn_id.clone(),
                outcome: Some(Outcome::Accepted(Accepted {})),
            })
        }
        (Settlement::Acknowledge { .. }, None) => DeliveryState::Accepted(Accepted {}),
        (Settlement::Reject { .. }, _) => DeliveryState::Rejected(Rejected { error: None }),
        _ => DeliveryState::Released(Released {}),
    }
}

/// Settles a delivery for a client that waits to hear whether its outcome took effect.
pub fn confirm(context: &mut Context, sent: Sent, state: DeliveryState, refusal: Option<Error>) {
    let state = match refusal {
        Some(error) => DeliveryState::Rejected(Rejected { error: Some(error) }),
        None => state,
    };
    context.endpoint.settle_sent(sent, state);
}
