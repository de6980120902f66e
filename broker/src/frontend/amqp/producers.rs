//! Links on which a client sends: to one destination, to the one that each message names, or to the coordinator.
//!
//! Invariant: a message is answered with `accepted` only once the engine has confirmed its put.

use bytes::{Bytes, BytesMut};
use keelmq_amqp::message::Reader;
use keelmq_amqp::types::definitions::AmqpError;
use keelmq_amqp::types::messaging::{
    Accepted, DeliveryState, Outcome, Rejected, Target, TargetArchetype,
};
use keelmq_amqp::types::performatives::Attach;
use keelmq_amqp::types::transaction::{
    Coordinator, Declared, TransactionError, TransactionalState, TxnCapability,
};
use keelmq_amqp::{Error, Incoming, LinkId};
use keelmq_protocol::{PutTarget, Reason, Refusal};

use super::address::{self, Destination};
use super::bridge::Context;
use super::calls::Awaited;
use super::errors::{error_of, refused};
use super::inbound::{Inbound, add_wrapping};
use super::transactions::Step;
use crate::engine::{OpenTarget, Operation, Put, Reply};
use crate::objects::JMS_MODEL;

/// The messages that a link may have on their way, or waiting for the disk.
const CREDIT: u32 = 2000;
/// The engine syncs a long body part by part, and other messages may wait for one part.
const MAX_PART: usize = 256 << 10;
/// The most that the unfinished messages of one connection may hold in memory.
const MAX_BUFFERED: usize = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Its handle is open on its destination.
    Bound,
    Anonymous,
    Coordinator,
}

/// A message that has partly arrived.
enum Arriving {
    /// It may yet be short enough for one operation.
    Collecting(BytesMut),
    /// Its body goes to the engine part by part.
    Streaming(Box<(Reader, Put)>),
    /// The rest of it is dropped. Without an error it has expired, and is accepted all the same.
    Dropped(Option<Box<Error>>),
}

impl Arriving {
    fn buffered(&self) -> usize {
        match self {
            Self::Collecting(bytes) => bytes.len(),
            Self::Streaming(stream) => stream.0.buffered(),
            Self::Dropped(_) => 0,
        }
    }
}

pub struct Producer {
    id: LinkId,
    kind: Kind,
    /// The target of the broker's attach, until that is sent.
    answer: Option<Target>,
    arriving: Option<Arriving>,
    /// The messages whose operations have no reply yet.
    unanswered: u32,
}

fn open_target(destination: Destination, producer: bool) -> OpenTarget {
    match destination {
        Destination::Queue(address) => OpenTarget::Queue {
            address,
            dynamic_name: None,
            producer,
            last_stored: 0,
        },
        Destination::Topic(topic) => OpenTarget::Topic {
            topic,
            last_stored: 0,
        },
    }
}

impl Producer {
    pub fn attach(context: &mut Context, id: LinkId, attach: &Attach) -> Result<Self, Refusal> {
        let mut producer = Self {
            id,
            kind: Kind::Anonymous,
            answer: None,
            arriving: None,
            unanswered: 0,
        };
        let target = match attach.target.as_deref() {
            Some(TargetArchetype::Target(target)) => target,
            None => &Target::default(),
            Some(TargetArchetype::Coordinator(_)) => {
                producer.kind = Kind::Coordinator;
                let capabilities = [
                    TxnCapability::LocalTransactions,
                    TxnCapability::MultiTxnsPerSsn,
                    TxnCapability::MultiSsnsPerTxn,
                ];
                let capabilities = Some(capabilities.into_iter().collect());
                producer.accept(
                    context,
                    TargetArchetype::Coordinator(Coordinator { capabilities }),
                );
                return Ok(producer);
            }
        };
        let is_topic = address::is_topic(&target.capabilities);
        let mut answer = Target {
            address: target.address.clone(),
            dynamic: target.dynamic,
            capabilities: address::known(&target.capabilities),
            ..Target::default()
        };
        if target.dynamic {
            answer.address = is_topic.then(|| context.temporary_topic(id));
        }
        let target = match answer.address.as_deref() {
            None if target.dynamic => open_target(Destination::Queue(JMS_MODEL.into()), false),
            None | Some("") => {
                producer.accept(context, TargetArchetype::Target(answer));
                return Ok(producer);
            }
            Some(address) => open_target(Destination::parse(address, is_topic)?, true),
        };
        producer.kind = Kind::Bound;
        producer.answer = Some(answer);
        context.calls.call(
            Operation::Open {
                handle: id.0,
                target,
            },
            Awaited::Open(id),
        );
        Ok(producer)
    }

    fn accept(&self, context: &mut Context, target: TargetArchetype) {
        context
            .endpoint
            .attach(self.id, |answer| answer.target = Some(Box::new(target)));
        self.add_credit(context);
    }

    pub fn note_opened(&mut self, context: &mut Context, reply: Reply) {
        if let (Some(mut answer), Reply::Opened { name, .. }) = (self.answer.take(), reply) {
            answer.address.get_or_insert(name);
            self.accept(context, TargetArchetype::Target(answer));
        }
    }

    fn add_credit(&self, context: &mut Context) {
        if context.endpoint.credit(self.id) + self.unanswered <= CREDIT / 2 {
            context
                .endpoint
                .set_credit(self.id, CREDIT - self.unanswered);
        }
    }

    pub fn note_answered(&mut self, context: &mut Context) {
        self.unanswered -= 1;
        self.add_credit(context);
    }

    /// Takes one frame of a message. The error ends the link.
    pub fn receive(
        &mut self,
        context: &mut Context,
        delivery: Incoming,
        payload: BytesMut,
        is_last: bool,
    ) -> Result<(), Error> {
        let mut arriving = self.take_arriving(context);
        match &mut arriving {
            // After a reconnect, Proton settles its earlier deliveries by sending them again without their bytes.
            Arriving::Collecting(bytes)
                if bytes.is_empty() && payload.is_empty() && is_last && delivery.is_settled =>
            {
                self.add_credit(context);
                return Ok(());
            }
            Arriving::Collecting(bytes) if bytes.is_empty() && is_last => *bytes = payload,
            Arriving::Collecting(bytes) => bytes.extend_from_slice(&payload),
            Arriving::Streaming(stream) => stream.0.push(&payload),
            Arriving::Dropped(_) => {}
        }
        let piece_length = context.settings.piece_length;
        // The sections before the body must be whole before its first part can leave.
        if arriving.buffered() > piece_length.max(MAX_PART / 2)
            || (is_last && arriving.buffered() > piece_length)
        {
            arriving = self.begin_stream(context, &delivery, arriving);
        }
        if let Arriving::Streaming(stream) = &mut arriving {
            let (reader, put) = &mut **stream;
            while let Some(part) = reader.take_part(piece_length.min(MAX_PART)) {
                context.calls.notify(self.part(put, part, false));
            }
        }
        if !is_last {
            context.buffered += arriving.buffered();
            context
                .transactions
                .set_arriving(self.id, delivery.transaction.as_ref());
            self.arriving = Some(arriving);
            return Ok(());
        }
        let outcome = match self.finish(context, &delivery, arriving) {
            Ok(None) => return Ok(()),
            Ok(Some(outcome)) => Ok(outcome),
            Err(error) => Err(error),
        };
        self.add_credit(context);
        settle_at_once(context, self.id, &delivery, outcome)
    }

    fn take_arriving(&mut self, context: &mut Context) -> Arriving {
        let arriving = self
            .arriving
            .take()
            .unwrap_or(Arriving::Collecting(BytesMut::new()));
        context.buffered -= arriving.buffered();
        context.transactions.set_arriving(self.id, None);
        arriving
    }

    fn begin_stream(
        &self,
        context: &mut Context,
        delivery: &Incoming,
        arriving: Arriving,
    ) -> Arriving {
        let Arriving::Collecting(bytes) = arriving else {
            return arriving;
        };
        match self.begin_put(context, delivery, bytes) {
            Ok(Some(stream)) => Arriving::Streaming(Box::new(stream)),
            Ok(None) => Arriving::Dropped(None),
            Err(error) => Arriving::Dropped(Some(Box::new(error))),
        }
    }

    fn part(&self, put: &Put, part: Bytes, is_last: bool) -> Operation {
        Operation::PutStreamed {
            stream: self.id.0,
            put: put.clone(),
            part,
            is_last,
        }
    }

    /// Reads the sections before the body, and makes the put. None means that the message has expired already.
    fn begin_put(
        &self,
        context: &mut Context,
        delivery: &Incoming,
        bytes: BytesMut,
    ) -> Result<Option<(Reader, Put)>, Error> {
        if self.kind == Kind::Coordinator {
            return Err(refused(
                Reason::LIMIT_REACHED,
                "The message is too long for a declare or a discharge.",
            ));
        }
        let unit = delivery
            .transaction
            .as_ref()
            .map(|id| context.transactions.find(id))
            .transpose()?;
        let (reader, head) = Reader::begin(bytes)?;
        let inbound = Inbound::new(head, &context.settings.user, context.now)
            .map_err(|why| error_of(&why))?;
        if inbound.has_expired {
            return Ok(None);
        }
        let target = self
            .target_of(context, &inbound)
            .map_err(|why| error_of(&why))?;
        Ok(Some((
            reader,
            Put {
                import: None,
                target,
                unit,
                options: inbound.options,
                descriptor: inbound.descriptor,
            },
        )))
    }

    /// An anonymous producer opens its handle for each publication, and [`Self::end_put`] closes it.
    fn target_of(&self, context: &mut Context, inbound: &Inbound) -> Result<PutTarget, Refusal> {
        let handle = self.id.0;
        if self.kind == Kind::Anonymous {
            let Some(to) = &inbound.to else {
                let text =
                    "Neither the sender nor the message has an address. Set the message's `to`.";
                return Err(Refusal::new(Reason::OBJECT_NAME_ERROR, text));
            };
            match Destination::parse(to, inbound.is_to_topic)? {
                Destination::Queue(address) => return Ok(PutTarget::Address(address)),
                topic => context.calls.notify(Operation::Open {
                    handle,
                    target: open_target(topic, true),
                }),
            }
        }
        Ok(PutTarget::Handle {
            handle,
            after: None,
        })
    }

    fn end_put(&self, context: &mut Context, target: &PutTarget) {
        if let (Kind::Anonymous, &PutTarget::Handle { handle, .. }) = (self.kind, target) {
            context.calls.notify(Operation::Close { handle });
        }
    }

    /// None means that the outcome comes with the engine's reply.
    fn finish(
        &mut self,
        context: &mut Context,
        delivery: &Incoming,
        arriving: Arriving,
    ) -> Result<Option<Outcome>, Error> {
        let (begun, is_streamed) = match arriving {
            Arriving::Collecting(bytes) if self.kind == Kind::Coordinator => {
                return self.coordinate(context, delivery, &bytes);
            }
            Arriving::Collecting(bytes) => (self.begin_put(context, delivery, bytes)?, false),
            Arriving::Streaming(stream) => (Some(*stream), true),
            Arriving::Dropped(None) => (None, false),
            Arriving::Dropped(Some(error)) => return Err(*error),
        };
        let Some((reader, mut put)) = begun else {
            return Ok(Some(Outcome::Accepted(Accepted {})));
        };
        let target = put.target.clone();
        // The transaction may have ended, or may only have been named, while the message arrived.
        let unit = delivery
            .transaction
            .as_ref()
            .map(|id| context.transactions.find(id))
            .transpose();
        let (unit, mut rest) = unit
            .and_then(|unit| Ok((unit, reader.finish()?)))
            .inspect_err(|_| {
                context
                    .calls
                    .notify(Operation::AbortStream { stream: self.id.0 });
                self.end_put(context, &target);
            })?;
        put.unit = unit;
        add_wrapping(&mut put.descriptor, &rest);
        let operation = if is_streamed {
            let longest = context.settings.piece_length.min(MAX_PART);
            while rest.body.len() > longest {
                context
                    .calls
                    .notify(self.part(&put, rest.body.split_to(longest), false));
            }
            self.part(&put, rest.body, true)
        } else {
            Operation::Put {
                put,
                body: rest.body,
            }
        };
        if let Some(unit) = unit {
            context.transactions.count(unit);
        }
        self.unanswered += 1;
        context
            .calls
            .call(operation, Awaited::Put(self.id, delivery.clone()));
        self.end_put(context, &target);
        Ok(None)
    }

    fn coordinate(
        &mut self,
        context: &mut Context,
        delivery: &Incoming,
        message: &[u8],
    ) -> Result<Option<Outcome>, Error> {
        match context
            .transactions
            .handle(self.id, message, &mut context.calls)?
        {
            Step::Declared(txn_id) => Ok(Some(Outcome::Declared(Declared { txn_id }))),
            Step::Discharge(operation) => {
                self.unanswered += 1;
                context
                    .calls
                    .call(operation, Awaited::Put(self.id, delivery.clone()));
                Ok(None)
            }
        }
    }

    /// Passes on the engine's reply. The error ends the link.
    pub fn answer(
        context: &mut Context,
        id: LinkId,
        delivery: &Incoming,
        refusal: Option<Error>,
    ) -> Result<(), Error> {
        settle(
            context,
            id,
            delivery,
            refusal.map_or(Ok(Outcome::Accepted(Accepted {})), Err),
        )
    }

    /// For a message that was on its way when the broker ended its link.
    pub fn refuse_after_end(context: &mut Context, id: LinkId, delivery: &Incoming, is_last: bool) {
        if is_last {
            let error = refused(
                Reason::HOBJ_ERROR,
                "The broker had ended the link on which it was sent.",
            );
            _ = settle_at_once(context, id, delivery, Err(error));
        }
    }

    /// The error ends the connection.
    pub fn check_buffered(context: &Context) -> Result<(), Error> {
        if context.buffered > MAX_BUFFERED {
            let text = format!(
                "This connection's unfinished messages hold more than {MAX_BUFFERED} bytes. Send fewer long ones at once."
            );
            return Err(refused(Reason::LIMIT_REACHED, text));
        }
        Ok(())
    }

    /// Drops the message that has partly arrived.
    pub fn abort(&mut self, context: &mut Context) {
        if let Arriving::Streaming(stream) = self.take_arriving(context) {
            context
                .calls
                .notify(Operation::AbortStream { stream: self.id.0 });
            self.end_put(context, &stream.1.target);
        }
        self.add_credit(context);
    }

    pub fn end(mut self, context: &mut Context) {
        if let Arriving::Streaming(_) = self.take_arriving(context) {
            context
                .calls
                .notify(Operation::AbortStream { stream: self.id.0 });
        }
        context.transactions.end_all_of(self.id, &mut context.calls);
    }
}

/// Settles a message that the engine never sees. If it is refused, its transaction is marked as failed here.
fn settle_at_once(
    context: &mut Context,
    id: LinkId,
    delivery: &Incoming,
    outcome: Result<Outcome, Error>,
) -> Result<(), Error> {
    if let (Some(transaction), Err(error)) = (&delivery.transaction, &outcome) {
        context.transactions.fail(transaction, error);
    }
    settle(context, id, delivery, outcome)
}

/// A client that wants no outcome can learn of a refusal only from the end of its link, so that is the error.
fn settle(
    context: &mut Context,
    id: LinkId,
    delivery: &Incoming,
    outcome: Result<Outcome, Error>,
) -> Result<(), Error> {
    let outcome = match outcome {
        Ok(outcome) => outcome,
        Err(error) if delivery.is_settled => return Err(error),
        Err(mut error) => {
            // Qpid JMS reports a commit that fails with this condition as in doubt, and with any other as rolled back.
            if context.settings.is_qpid_jms && error.condition == TransactionError::Rollback.into()
            {
                error.condition = AmqpError::PreconditionFailed.into();
            }
            Outcome::Rejected(Rejected { error: Some(error) })
        }
    };
    let state = match &delivery.transaction {
        Some(txn_id) => DeliveryState::TransactionalState(TransactionalState {
            txn_id: txn_id.clone(),
            outcome: Some(outcome),
        }),
        None => outcome.into(),
    };
    context.endpoint.settle(id, delivery, state);
    Ok(())
}
