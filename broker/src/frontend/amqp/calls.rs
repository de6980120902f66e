//! The operations on their way to the engine, and what each reply is for.

use std::collections::VecDeque;

use foldhash::HashMap;
use keelmq_amqp::types::messaging::DeliveryState;
use keelmq_amqp::{Incoming, LinkId, Sent};

use crate::engine::Operation;

/// What to do when an operation is answered.
#[derive(Debug)]
pub enum Awaited {
    /// The link's queue, topic or subscription is open.
    Open(LinkId),
    /// The link's consumer has started, or has ended. Its messages come under the same number.
    Consume(LinkId),
    /// A page of the link's browse has ended. Its messages come under the same number.
    Page(LinkId),
    Drain(LinkId),
    /// A message has been stored, or a transaction has been discharged.
    Put(LinkId, Incoming),
    /// The peer waits to hear that its outcome has taken effect.
    Settle(Sent, Box<DeliveryState>),
    /// The message that the link is to send settled has been removed.
    Removal(LinkId),
    /// All that the link did is durable, so its detach can be answered.
    Detach(LinkId),
}

#[derive(Debug, Default)]
pub struct Calls {
    /// Some stay here while the engine is not ready for them.
    pub batch: VecDeque<(u64, Operation)>,
    awaited: HashMap<u64, Awaited>,
    last_number: u64,
}

impl Calls {
    /// Returns the call's number.
    pub fn call(&mut self, operation: Operation, awaited: Awaited) -> u64 {
        self.last_number += 1;
        self.batch.push_back((self.last_number, operation));
        self.awaited.insert(self.last_number, awaited);
        self.last_number
    }

    /// For an operation whose reply is of no use.
    pub fn notify(&mut self, operation: Operation) {
        self.batch.push_back((0, operation));
    }

    /// The link that the messages under this number are for.
    pub fn link_of(&self, number: u64) -> Option<LinkId> {
        match self.awaited.get(&number)? {
            Awaited::Consume(link) | Awaited::Page(link) => Some(*link),
            _ => None,
        }
    }

    /// Whether the reply under this number does not depend on the messages before it.
    pub fn may_overtake(&self, number: u64) -> bool {
        matches!(
            self.awaited.get(&number),
            Some(Awaited::Open(_) | Awaited::Put(..) | Awaited::Settle(..))
        )
    }

    /// A consumer's number stays until [`Self::forget`].
    pub fn take(&mut self, number: u64) -> Option<Awaited> {
        let awaited = self.awaited.remove(&number)?;
        if let Awaited::Consume(link) = awaited {
            self.awaited.insert(number, Awaited::Consume(link));
        }
        Some(awaited)
    }

    pub fn forget(&mut self, number: u64) {
        self.awaited.remove(&number);
    }
}
