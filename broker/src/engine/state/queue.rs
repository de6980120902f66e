//! The messages of one local queue, indexed so that no get or browse scans it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included};
use std::sync::Arc;

use keelmq_protocol::{CorrelId, Selector};
use keelmq_storage::Position;

use super::order::Order;
use super::{Messages, Slot, Status};
use crate::journal::{Id, Place};

/// Messages in the order of delivery.
#[derive(Debug, Default)]
struct Line {
    order: Order,
    by_correl_id: BTreeMap<(Arc<CorrelId>, Place), Slot>,
}

impl Line {
    fn insert(&mut self, slot: Slot, messages: &Messages) {
        self.order.insert(slot, |slot| messages[slot].place);
        if let Some(correl_id) = messages.correl_ids.get(&slot) {
            self.by_correl_id.insert((Arc::clone(correl_id), messages[slot].place), slot);
        }
    }

    fn remove(&mut self, slot: Slot, messages: &Messages) {
        self.order.remove(slot, |slot| messages[slot].place);
        if let Some(correl_id) = messages.correl_ids.get(&slot) {
            self.by_correl_id.remove(&(Arc::clone(correl_id), messages[slot].place));
        }
    }

    fn after(
        &self,
        place: Place,
        correl_id: Option<&CorrelId>,
        count: usize,
        messages: &Messages,
    ) -> Vec<Slot> {
        let Some(correl_id) = correl_id.cloned().map(Arc::new) else {
            return self.order.after(place, |slot| messages[slot].place).take(count).collect();
        };
        let range = (Excluded((Arc::clone(&correl_id), place)), Included((correl_id, Place(u64::MAX))));
        self.by_correl_id.range(range).map(|(_, slot)| *slot).take(count).collect()
    }
}

/// Invariant: each message is in the one collection that its status names, and its status and place
/// change only while it is in none.
#[derive(Debug)]
pub struct Queue {
    pub id: Id,
    ready: Line,
    /// Held, taken and bound messages, which a browse still shows.
    held: Line,
    /// Pending and damaged messages, which nobody sees.
    hidden: BTreeSet<Slot>,
    pub depth: u64,
    /// Of its messages' bodies.
    pub bytes: u64,
    pub uncommitted: u64,
    pub damaged: u64,
    /// The end of the last record that made an older message deliverable, or defined the queue.
    pub released_at: Position,
    /// The end of the last record that changed the queue in any way.
    pub changed_at: Position,
}

impl Queue {
    pub fn new(id: Id) -> Self {
        Self {
            id,
            ready: Line::default(),
            held: Line::default(),
            hidden: BTreeSet::new(),
            depth: 0,
            bytes: 0,
            uncommitted: 0,
            damaged: 0,
            released_at: Position::default(),
            changed_at: Position::default(),
        }
    }

    pub fn link(&mut self, slot: Slot, messages: &Messages) {
        let status = messages[slot].status;
        match status {
            Status::Ready => self.ready.insert(slot, messages),
            Status::Held | Status::Taken | Status::Bound => self.held.insert(slot, messages),
            Status::Pending | Status::Damaged => _ = self.hidden.insert(slot),
        }
        self.depth += 1;
        self.uncommitted += u64::from(matches!(status, Status::Pending | Status::Taken));
        self.damaged += u64::from(status == Status::Damaged);
    }

    pub fn unlink(&mut self, slot: Slot, messages: &Messages) {
        let status = messages[slot].status;
        match status {
            Status::Ready => self.ready.remove(slot, messages),
            Status::Held | Status::Taken | Status::Bound => self.held.remove(slot, messages),
            Status::Pending | Status::Damaged => _ = self.hidden.remove(&slot),
        }
        self.depth -= 1;
        self.uncommitted -= u64::from(matches!(status, Status::Pending | Status::Taken));
        self.damaged -= u64::from(status == Status::Damaged);
    }

    /// Some message, whatever its status.
    pub fn any(&self) -> Option<Slot> {
        self.ready.order.first().or(self.held.order.first()).or(self.hidden.first().copied())
    }

    /// Every message, whatever its status.
    pub fn slots(&self, messages: &Messages) -> Vec<Slot> {
        let of = |line: &Line| line.after(Place(0), None, usize::MAX, messages);
        [of(&self.ready), of(&self.held), self.hidden.iter().copied().collect()].concat()
    }

    pub fn has_held(&self) -> bool {
        self.held.order.first().is_some()
    }

    /// The message that a get with this selector takes. `key` is this queue's.
    pub fn first_ready(&self, key: u32, selector: &Selector, messages: &Messages) -> Option<Slot> {
        match selector {
            Selector { message_id: None, correl_id: None } => self.ready.order.first(),
            Selector { message_id: None, correl_id } => {
                self.ready.after(Place(0), correl_id.as_ref(), 1, messages).pop()
            }
            _ => by_message_id(key, selector, messages)
                .filter(|slot| messages[*slot].status == Status::Ready)
                .min_by_key(|slot| messages[*slot].place),
        }
    }

    /// The next `count` messages that a browse shows.
    pub fn visible_after(
        &self,
        key: u32,
        place: Place,
        selector: &Selector,
        count: usize,
        messages: &Messages,
    ) -> Vec<Slot> {
        let mut found: Vec<Slot> = if selector.message_id.is_some() {
            by_message_id(key, selector, messages)
                .filter(|slot| messages[*slot].place > place && !self.hidden.contains(slot))
                .collect()
        } else {
            let of = |line: &Line| line.after(place, selector.correl_id.as_ref(), count, messages);
            [of(&self.ready), of(&self.held)].concat()
        };
        found.sort_by_key(|slot| messages[*slot].place);
        found.truncate(count);
        found
    }
}

fn by_message_id(key: u32, selector: &Selector, messages: &Messages) -> impl Iterator<Item = Slot> {
    let candidates = selector.message_id.into_iter().flat_map(|id| messages.with_message_id(id));
    candidates.filter(move |slot| {
        let correl_id = messages.correl_ids.get(slot).map(Arc::as_ref);
        messages[*slot].queue == key
            && selector.correl_id.as_ref().is_none_or(|wanted| Some(wanted) == correl_id)
    })
}
