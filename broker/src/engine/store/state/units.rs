//! The messages and deduplication entries of open units of work.

use keelmq_storage::{Extent, Position};

use super::{MessageStatus, Slot, State, UsageKind};
use crate::ids::UnitId;
use crate::journal::Prepared;

impl State {
    /// The messages of a unit, oldest first.
    pub fn messages_of_unit(&self, unit: UnitId) -> Vec<Slot> {
        let members = self.units.get(&unit).into_iter().flatten();
        let mut slots: Vec<Slot> = members.filter_map(|id| self.messages.find(*id)).collect();
        slots.sort_by_key(|slot| self.messages[*slot].id);
        slots.dedup();
        slots
    }

    pub(super) fn enlist(&mut self, slot: Slot, unit: UnitId) {
        self.note_id(unit.0);
        self.messages.units.insert(slot, unit);
        self.units
            .entry(unit)
            .or_default()
            .push(self.messages[slot].id);
    }

    pub(super) fn prepare(&mut self, unit: UnitId, prepared: Prepared, logged: Option<Extent>) {
        self.note_id(unit.0);
        self.xids.insert(prepared.xid.clone(), unit);
        let replaced = self.prepared.insert(unit, (prepared, logged));
        self.usage
            .replace(UsageKind::Other, replaced.and_then(|(_, old)| old), logged);
    }

    pub(super) fn commit(&mut self, unit: UnitId, first_sequence: u64, puts: u32, end: Position) {
        self.note_id(first_sequence + u64::from(puts));
        self.end_unit(unit, true, |state, slot| {
            match state.messages[slot].status {
                MessageStatus::Pending => {
                    state.requeue(slot, end, |messages| {
                        messages[slot].place = messages[slot].place.committed_at(first_sequence);
                    });
                    state.note_committed(slot);
                }
                _ => state.remove(slot, end),
            }
        });
    }

    pub(super) fn roll_back(&mut self, unit: UnitId, counted: bool, end: Position) {
        self.end_unit(unit, false, |state, slot| {
            match state.messages[slot].status {
                MessageStatus::Pending => state.remove(slot, end),
                _ => state.back_out(slot, counted, end),
            }
        });
    }

    fn end_unit(
        &mut self,
        unit: UnitId,
        is_committed: bool,
        mut settle: impl FnMut(&mut Self, Slot),
    ) {
        if let Some((prepared, logged)) = self.prepared.remove(&unit) {
            self.xids.remove(&prepared.xid);
            self.usage.replace(UsageKind::Other, logged, None);
        }
        for member in self.units.remove(&unit).unwrap_or_default() {
            match self.messages.find(member) {
                Some(slot) if self.messages.units.get(&slot) == Some(&unit) => {
                    self.messages.units.remove(&slot);
                    settle(self, slot);
                }
                _ => self.settle_dedup_entry(member, is_committed),
            }
        }
    }
}
