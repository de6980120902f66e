//! The open units of work of one connection.

use std::collections::{BTreeMap, VecDeque};

use keelmq_protocol::{Reason, Refusal};
use keelmq_storage::Position;

use super::sessions::SessionCall;
use crate::engine::messaging::placement::InUnit;
use crate::engine::messaging::units;
use crate::engine::store::{Durable, Slot, Store, WORK_PER_HOLD};
use crate::ids::{Id, UnitId};
use crate::journal::Record;

/// The most open units of work of one connection.
const MAX_UNITS: usize = 4096;

#[derive(Debug)]
pub struct OpenUnit {
    pub id: UnitId,
    pub puts: u32,
    /// The client's puts and acknowledgements that were accepted.
    operations: u32,
    /// Whether the log knows of it.
    is_logged: bool,
    /// Its commit waits for this position, where the originals of its duplicate puts are durable.
    originals_at: Position,
    first_refusal: Option<Refusal>,
}

impl OpenUnit {
    pub fn count_operation(&mut self) {
        self.operations += 1;
    }

    pub fn enlist_put(&mut self, persistent: bool) -> InUnit {
        self.is_logged |= persistent;
        self.puts += 1;
        InUnit {
            unit: self.id,
            ordinal: self.puts - 1,
        }
    }

    pub fn note_duplicate(&mut self, original_at: Position) {
        self.originals_at = original_at;
    }
}

/// By the client's numbers for them.
#[derive(Debug, Default)]
pub struct OpenUnits(BTreeMap<u64, OpenUnit>);

impl OpenUnits {
    pub fn oldest(&self) -> Option<Id> {
        self.0.values().map(|unit| Id(unit.id.0)).min()
    }

    /// None until its first use.
    pub fn id_of(&self, number: u64) -> Option<UnitId> {
        self.0.get(&number).map(|unit| unit.id)
    }

    pub fn open(&mut self, store: &mut Store, number: u64) -> &mut OpenUnit {
        self.0.entry(number).or_insert_with(|| OpenUnit {
            id: store.new_id(),
            puts: 0,
            operations: 0,
            is_logged: false,
            originals_at: Position::default(),
            first_refusal: None,
        })
    }

    pub fn check_room(&self, store: &Store, number: u64) -> Result<(), Refusal> {
        let limit = store.qmgr().max_uncommitted;
        match self.0.get(&number).map(|unit| unit.operations) {
            Some(count) if u64::from(count) >= limit => {
                let text = format!(
                    "The unit of work holds {count} messages, and the queue manager has MAXUMSGS({limit}). Commit more often, or raise it with ALTER QMGR MAXUMSGS(n)."
                );
                Err(Refusal::new(Reason::SYNCPOINT_LIMIT_REACHED, text))
            }
            None if self.0.len() >= MAX_UNITS => {
                let text = format!(
                    "This connection has {MAX_UNITS} units of work open, which is the limit. Commit some first."
                );
                Err(Refusal::new(Reason::LIMIT_REACHED, text))
            }
            _ => Ok(()),
        }
    }

    /// Remembers why an operation of the unit was refused, so that the commit's refusal can name the cause.
    /// If no further unit can be opened, the commit still fails, because its count of operations does not match.
    pub fn note_refusal(&mut self, store: &mut Store, number: u64, why: &Refusal) {
        if self.0.contains_key(&number) || self.0.len() < MAX_UNITS {
            self.open(store, number)
                .first_refusal
                .get_or_insert_with(|| why.clone());
        }
    }

    /// Acknowledges a message in a unit. If the unit is full, the message goes back to its queue.
    pub fn take_message(
        &mut self,
        store: &mut Store,
        number: u64,
        slot: Slot,
    ) -> Result<(), Refusal> {
        let message = store.messages()[slot].id;
        let persistent = store.messages()[slot].is_persistent();
        if let Err(why) = self.check_room(store, number) {
            store.release(message);
            return Err(why);
        }
        let unit = self.open(store, number);
        unit.operations += 1;
        unit.is_logged |= persistent;
        store.record_behind(
            Record::Take {
                message,
                unit: unit.id,
            },
            persistent,
        );
        Ok(())
    }

    pub fn commit(
        &mut self,
        store: &mut Store,
        call: SessionCall,
        number: u64,
        operations: u32,
    ) -> Result<Durable<()>, Refusal> {
        let Some(unit) = self.take_whole(store, call, number, operations)? else {
            return Ok(Durable::at_once(()));
        };
        let committed = call.take_effect(store, |store| {
            units::commit(store, unit.id, unit.puts, unit.is_logged)
        });
        // A unit that logs nothing still rests on the definitions, and on the originals of its duplicates.
        Ok(committed
            .and_after(unit.originals_at)
            .and_after(store.catalog().changed_at()))
    }

    /// Takes the unit from its connection if all its operations were accepted, and otherwise rolls it back.
    /// None means that the unit is empty.
    pub fn take_whole(
        &mut self,
        store: &mut Store,
        call: SessionCall,
        number: u64,
        operations: u32,
    ) -> Result<Option<OpenUnit>, Refusal> {
        let unit = self.0.get(&number);
        if unit.is_none() && operations > 0 && call.may_be_resent() {
            return Err(Refusal::unit_lost());
        }
        let accepted = unit.map_or(0, |unit| unit.operations);
        let first_refusal = unit.and_then(|unit| unit.first_refusal.as_ref());
        if accepted == operations && first_refusal.is_none() {
            return Ok(self.0.remove(&number));
        }
        let mut text = format!(
            "The unit of work was rolled back, because {accepted} of its {operations} operations were accepted."
        );
        if let Some(refusal) = first_refusal {
            text += &format!(" The first refusal was {refusal}");
        }
        let cause = first_refusal.map(|refusal| refusal.reason);
        self.roll_back(store, number);
        Err(Refusal {
            cause,
            ..Refusal::new(Reason::BACKED_OUT, text)
        })
    }

    pub fn roll_back(&mut self, store: &mut Store, number: u64) {
        if let Some(unit) = self.0.remove(&number) {
            units::roll_back(store, unit.id, true, unit.is_logged);
        }
    }

    /// Rolls back units until they have taken a hold's worth of work, and leaves the rest to `abandoned`.
    pub fn roll_back_all(
        &mut self,
        store: &mut Store,
        counted: bool,
        abandoned: &mut AbandonedUnits,
    ) {
        let mut own = AbandonedUnits(
            std::mem::take(&mut self.0)
                .into_values()
                .map(|unit| (unit, counted))
                .collect(),
        );
        own.roll_back_some(store);
        abandoned.0.append(&mut own.0);
    }
}

/// Units whose connections have ended, each with whether its rollback counts against its messages.
#[derive(Debug, Default)]
pub struct AbandonedUnits(VecDeque<(OpenUnit, bool)>);

impl AbandonedUnits {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn roll_back_some(&mut self, store: &mut Store) {
        let limit = store.state().work + WORK_PER_HOLD;
        while let Some((unit, counted)) = self.0.pop_front_if(|_| store.state().work < limit) {
            units::roll_back(store, unit.id, counted, unit.is_logged);
        }
    }
}
