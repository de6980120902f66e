//! Local transactions. Each is one unit of work, whose number is its id.
//!
//! Invariant: a transaction commits only if all its sends and acknowledgements were accepted. Clients send the commit
//! without waiting for those, so the engine is told how many there were.

use std::collections::BTreeMap;

use keelmq_amqp::message::value_of;
use keelmq_amqp::types::definitions::AmqpError;
use keelmq_amqp::types::transaction::{Declare, Discharge, TransactionError, TransactionId};
use keelmq_amqp::{Descriptor, Error, LinkId, decode, error};
use keelmq_protocol::Reason;

use super::calls::Calls;
use super::errors::{describe, refused};
use crate::engine::Operation;

/// The most open transactions of one connection.
const MAX_OPEN: usize = 4096;

#[derive(Debug)]
struct Transaction {
    coordinator: LinkId,
    operations: u32,
    /// Why a message that was part of it never reached the engine.
    failure: Option<String>,
}

#[derive(Debug, Default)]
pub struct Transactions {
    open: BTreeMap<u64, Transaction>,
    last_unit: u64,
    /// For each link whose message has only partly arrived, that message's transaction.
    arriving: BTreeMap<LinkId, u64>,
}

/// What a message to the coordinator leads to.
pub enum Step {
    Declared(TransactionId),
    Discharge(Operation),
}

fn unknown() -> Error {
    error(
        TransactionError::UnknownId,
        "This connection has no such transaction. It was never declared, or it has ended.",
    )
}

fn unit_of(id: &TransactionId) -> Result<u64, Error> {
    id[..]
        .try_into()
        .map(u64::from_be_bytes)
        .map_err(|_| unknown())
}

impl Transactions {
    /// The unit of work of a transaction that is open.
    pub fn find(&self, id: &TransactionId) -> Result<u64, Error> {
        unit_of(id).and_then(|unit| {
            self.open
                .contains_key(&unit)
                .then_some(unit)
                .ok_or_else(unknown)
        })
    }

    /// Counts one operation that goes to the engine.
    pub fn count(&mut self, unit: u64) {
        if let Some(transaction) = self.open.get_mut(&unit) {
            transaction.operations = transaction.operations.saturating_add(1);
        }
    }

    /// Notes the transaction of the message that is arriving on a link. None clears the note.
    pub fn set_arriving(&mut self, link: LinkId, id: Option<&TransactionId>) {
        match id.and_then(|id| unit_of(id).ok()) {
            Some(unit) => self.arriving.insert(link, unit),
            None => self.arriving.remove(&link),
        };
    }

    /// Makes the commit fail, because of a message that the front end has refused.
    pub fn fail(&mut self, id: &TransactionId, why: &Error) {
        if let Some(transaction) = unit_of(id).ok().and_then(|unit| self.open.get_mut(&unit)) {
            transaction.failure.get_or_insert_with(|| describe(why));
        }
    }

    pub fn handle(
        &mut self,
        coordinator: LinkId,
        message: &[u8],
        calls: &mut Calls,
    ) -> Result<Step, Error> {
        let (descriptor, value) = value_of(message)?;
        let is = |code, name: &str| match &descriptor {
            Descriptor::Code(given) => *given == code,
            Descriptor::Name(given) => given.as_str() == name,
        };
        if is(0x31, "amqp:declare:list") {
            self.declare(coordinator, &decode(value)?.0)
                .map(Step::Declared)
        } else if is(0x32, "amqp:discharge:list") {
            self.discharge(&decode(value)?.0, calls)
                .map(Step::Discharge)
        } else {
            Err(error(
                AmqpError::DecodeError,
                "A coordinator takes only declare and discharge.",
            ))
        }
    }

    fn declare(&mut self, coordinator: LinkId, declare: &Declare) -> Result<TransactionId, Error> {
        if declare.global_id.is_some() {
            return Err(refused(
                Reason::FUNCTION_NOT_SUPPORTED,
                "Distributed transactions are not built for AMQP. Use a local one.",
            ));
        }
        if self.open.len() == MAX_OPEN {
            let text = format!(
                "This connection has {MAX_OPEN} transactions open, which is the limit. Commit some first."
            );
            return Err(refused(Reason::LIMIT_REACHED, text));
        }
        self.last_unit += 1;
        self.open.insert(
            self.last_unit,
            Transaction {
                coordinator,
                operations: 0,
                failure: None,
            },
        );
        Ok(self.last_unit.to_be_bytes().to_vec().into())
    }

    fn discharge(&mut self, discharge: &Discharge, calls: &mut Calls) -> Result<Operation, Error> {
        let unit = unit_of(&discharge.txn_id)?;
        let Transaction {
            operations,
            failure,
            ..
        } = self.open.remove(&unit).ok_or_else(unknown)?;
        let is_unfinished = self.arriving.values().any(|other| *other == unit);
        let unfinished = || is_unfinished.then(|| "It had only partly arrived.".to_owned());
        match failure.or_else(unfinished) {
            _ if discharge.fail == Some(true) => Ok(Operation::Rollback { unit }),
            None => Ok(Operation::Commit { unit, operations }),
            Some(failure) => {
                calls.notify(Operation::Rollback { unit });
                let text = format!(
                    "The transaction was rolled back, because one of its messages was refused. {failure}"
                );
                Err(refused(Reason::BACKED_OUT, text))
            }
        }
    }

    /// Rolls back the transactions of a coordinator's link that has ended.
    pub fn end_all_of(&mut self, coordinator: LinkId, calls: &mut Calls) {
        for (unit, _) in self
            .open
            .extract_if(.., |_, transaction| transaction.coordinator == coordinator)
        {
            calls.notify(Operation::Rollback { unit });
        }
    }
}
