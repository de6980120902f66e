//! Settling deliveries, alone or in a unit of work.

use bytes::Bytes;
use keelmq_protocol::{Reason, Refusal};

use super::state::Status;
use super::{Call, ConnectionId, Engine};
use crate::journal::{Id, Record};

/// The most open units of work of one connection.
const MAX_UNITS: usize = 4096;

/// A delivery that is not yet settled.
#[derive(Debug, Clone, Copy)]
pub(super) struct Held {
    pub message: Id,
    /// The number of the get or consumer.
    pub reader: u64,
}

#[derive(Debug)]
pub(super) struct OpenUnit {
    id: Id,
    puts: u32,
    /// The puts and acknowledgements of the client that were accepted.
    operations: u32,
    /// Whether the log knows of it.
    durable: bool,
    first_refusal: Option<Refusal>,
}

impl Engine {
    pub(super) fn acknowledge(
        &mut self,
        call: Call,
        delivery: u64,
        unit: Option<u64>,
    ) -> Result<(), Refusal> {
        let settled = self.settle(call, delivery, unit);
        settled.inspect_err(|refusal| self.spoil_unit(call.connection, unit, refusal))
    }

    fn settle(&mut self, call: Call, delivery: u64, unit: Option<u64>) -> Result<(), Refusal> {
        let connection = call.connection;
        let message = self.take_held(connection, delivery)?;
        let Some(slot) = self.state.messages.find(message) else {
            let text = format!("The message of delivery {delivery} is gone, because its queue was deleted.");
            return Err(Refusal::new(Reason::UNKNOWN_DELIVERY, text));
        };
        let persistent = self.state.messages[slot].is_persistent();
        let Some(unit) = unit else {
            self.conclude(call, |engine| engine.record(Record::Remove { message }, persistent));
            return Ok(());
        };
        self.check_room_in_unit(connection, unit).inspect_err(|_| self.release(message, false))?;
        let open = self.open_unit(connection, unit);
        open.operations += 1;
        open.durable |= persistent;
        let take = Record::Take { message, unit: open.id };
        if persistent {
            self.log_behind(take, Bytes::new())
        } else {
            self.apply_unlogged(take, Bytes::new())
        }
        Ok(())
    }

    pub(super) fn give_back(
        &mut self,
        connection: ConnectionId,
        delivery: u64,
        counted: bool,
    ) -> Result<(), Refusal> {
        let message = self.take_held(connection, delivery)?;
        self.release(message, counted);
        Ok(())
    }

    fn take_held(&mut self, connection: ConnectionId, delivery: u64) -> Result<Id, Refusal> {
        let connection = self.connection(connection);
        connection.held.remove(&delivery).map(|held| held.message).ok_or_else(|| {
            if (1..=connection.lost_through).contains(&delivery) {
                let text = "The connection was lost after this delivery, so its message went back to the queue. It will be delivered again, perhaps to another client.";
                return Refusal::new(Reason::LEASE_LOST, text);
            }
            let text =
                format!("This connection does not hold delivery {delivery}. Settle each delivery once.");
            Refusal::new(Reason::UNKNOWN_DELIVERY, text)
        })
    }

    /// Returns a held message to its old place.
    pub(super) fn release(&mut self, message: Id, counted: bool) {
        match self.state.messages.find(message) {
            Some(slot) if counted => {
                self.record(Record::BackOut { message }, self.state.messages[slot].is_persistent())
            }
            Some(slot) => self.state.set_status(slot, Status::Ready),
            None => {}
        }
    }

    pub(super) fn commit(&mut self, call: Call, unit: u64, operations: u32) -> Result<(), Refusal> {
        let connection = call.connection;
        let open = self.connections[&connection].units.get(&unit);
        let accepted = open.map_or(0, |open| open.operations);
        if open.is_none() && operations > 0 && self.resent(call).is_some() {
            return Err(Refusal::unit_lost());
        }
        let cause = open.and_then(|open| open.first_refusal.as_ref());
        if accepted != operations || cause.is_some() {
            let first_reason = cause.map(|cause| cause.reason);
            let cause = cause.map(|cause| format!(" The first refusal was {cause}")).unwrap_or_default();
            let text = format!(
                "The unit of work was rolled back, because {accepted} of its {operations} operations were accepted.{cause}"
            );
            self.roll_back(connection, unit, true);
            return Err(Refusal { cause: first_reason, ..Refusal::new(Reason::BACKED_OUT, text) });
        }
        if let Some(OpenUnit { id, puts, durable, .. }) = self.connection(connection).units.remove(&unit) {
            let first_sequence = self.state.take_ids(puts.into()).0;
            self.conclude(call, |engine| {
                engine.record(Record::Commit { unit: id, first_sequence, puts }, durable)
            });
        }
        Ok(())
    }

    pub(super) fn roll_back(&mut self, connection: ConnectionId, unit: u64, counted: bool) {
        if let Some(open) = self.connection(connection).units.remove(&unit) {
            self.record(Record::Rollback { unit: open.id, counted }, open.durable);
        }
    }

    pub(super) fn check_room_in_unit(&self, connection: ConnectionId, unit: u64) -> Result<(), Refusal> {
        let (units, limit) =
            (&self.connections[&connection].units, self.state.catalog.qmgr().rules.max_uncommitted);
        match units.get(&unit).map(|open| open.operations) {
            Some(count) if u64::from(count) >= limit => {
                let text = format!(
                    "The unit of work holds {count} messages, and the queue manager has MAXUMSGS({limit}). \
                     Commit more often, or raise it with ALTER QMGR MAXUMSGS(n)."
                );
                Err(Refusal::new(Reason::SYNCPOINT_LIMIT_REACHED, text))
            }
            None if units.len() >= MAX_UNITS => {
                let text = format!(
                    "This connection has {MAX_UNITS} units of work open, which is the limit. Commit some first."
                );
                Err(Refusal::new(Reason::LIMIT_REACHED, text))
            }
            _ => Ok(()),
        }
    }

    /// Returns the unit's id, and the put's place among its puts.
    pub(super) fn enlist_put(&mut self, connection: ConnectionId, unit: u64, persistent: bool) -> (Id, u32) {
        let open = self.open_unit(connection, unit);
        open.puts += 1;
        open.durable |= persistent;
        (open.id, open.puts - 1)
    }

    pub(super) fn count_operation(&mut self, connection: ConnectionId, unit: Option<u64>) {
        unit.into_iter().for_each(|unit| self.open_unit(connection, unit).operations += 1);
    }

    /// None until its first use.
    pub(super) fn unit_id(&self, connection: ConnectionId, unit: Option<u64>) -> Option<Id> {
        self.connections[&connection].units.get(&unit?).map(|open| open.id)
    }

    /// Keeps the cause for the commit's refusal. With no room for the unit, the commit's count tells.
    pub(super) fn spoil_unit(&mut self, connection: ConnectionId, unit: Option<u64>, why: &Refusal) {
        let units = &self.connections[&connection].units;
        if let Some(unit) = unit.filter(|unit| units.contains_key(unit) || units.len() < MAX_UNITS) {
            self.open_unit(connection, unit).first_refusal.get_or_insert_with(|| why.clone());
        }
    }

    fn open_unit(&mut self, connection: ConnectionId, unit: u64) -> &mut OpenUnit {
        let units = &mut self.connections.get_mut(&connection).expect("the connection is open").units;
        units.entry(unit).or_insert_with(|| OpenUnit {
            id: self.state.take_ids(1),
            puts: 0,
            operations: 0,
            durable: false,
            first_refusal: None,
        })
    }
}
