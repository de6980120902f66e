//! When a selection begins and ends, and whose backlog is scanned next. `state/selections.rs` has the index itself.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{MessageStanding, Reason, Refusal, Selector};
use keelmq_storage::Position;

use super::{SelectionId, Slot, Store};
use crate::engine::api::{Bodies, Outgoing, Purpose};
use crate::engine::timers::Timer;
use crate::ids::{Id, QueueId};
use crate::selector::Expression;

/// The most different selectors that readers may use on one queue.
const MAX_SELECTIONS: usize = 1024;
/// A selection outlives its last reader, because many applications start a new one for each message.
const IDLE_LIFETIME: Duration = Duration::from_secs(60);
/// The most selections without a reader that one queue keeps.
const MAX_IDLE: usize = 64;

/// Which of a queue's messages a reader takes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Wanted {
    Ids(Selector),
    Selection(SelectionId),
}

impl Wanted {
    pub const ANY: Self = Self::Ids(Selector {
        message_id: None,
        correl_id: None,
    });
}

/// Messages for the driver to read and test, away from the engine's lock.
#[derive(Debug)]
pub struct Scan {
    pub queue: QueueId,
    pub selection: SelectionId,
    pub expression: Arc<Expression>,
    pub messages: Vec<Outgoing>,
    /// Their records can be read once the log is synced to here.
    pub after: Position,
}

#[derive(Debug, Default)]
pub(super) struct Scans {
    /// The selections that may need a scan. They take turns, from the one after `last`.
    wanted: BTreeSet<(SelectionId, QueueId)>,
    last: SelectionId,
}

impl Store {
    /// The message that a reader takes next. It may have expired.
    pub fn first_ready(&self, queue: QueueId, wanted: &Wanted) -> Option<Slot> {
        let key = self.state.queue_key(queue);
        let contents = &self.state.queues[key as usize];
        match wanted {
            Wanted::Ids(ids) => contents.first_ready(key, ids, self.messages()),
            Wanted::Selection(id) => contents.selections.get(id)?.first_ready(self.messages()),
        }
    }

    /// Whether a scan may yet find the reader's next message.
    pub fn awaits_scan(&self, queue: QueueId, wanted: &Wanted) -> bool {
        let Wanted::Selection(id) = wanted else {
            return false;
        };
        self.state.selection(queue, *id).is_some_and(|selection| {
            !selection.is_complete() && selection.first_ready(self.messages()).is_none()
        })
    }

    /// Each call needs its [`Self::release_selection`].
    pub fn acquire_selection(
        &mut self,
        queue: QueueId,
        expression: &Arc<Expression>,
    ) -> Result<SelectionId, Refusal> {
        let selections = &self.state.queue(queue).selections;
        let existing = selections
            .iter()
            .find(|(_, selection)| selection.expression.text() == expression.text());
        let id = match existing {
            Some((id, _)) => *id,
            None if selections
                .values()
                .filter(|selection| selection.users > 0)
                .count()
                >= MAX_SELECTIONS =>
            {
                let text = format!(
                    "The readers of {} use {MAX_SELECTIONS} different selectors, which is the limit. Select by JMSCorrelationID alone, which has no limit, or use more queues.",
                    self.queue(queue)
                );
                return Err(Refusal::new(Reason::LIMIT_REACHED, text));
            }
            None => self.state.add_selection(queue, Arc::clone(expression)),
        };
        if let Some(selection) = self.state.selection_mut(queue, id) {
            selection.users += 1;
        }
        self.touch(queue);
        Ok(id)
    }

    pub fn release_selection(&mut self, queue: QueueId, id: SelectionId) {
        let now = self.uptime();
        if let Some(selection) = self.state.selection_mut(queue, id) {
            selection.users -= 1;
            selection.idle_since = now;
            self.end_idle_selections(queue);
        }
    }

    /// Ends the selections that nobody has used for too long, and sets the timer for the next.
    pub fn end_idle_selections(&mut self, queue: QueueId) {
        if self.catalog().get(queue).is_none() {
            return;
        }
        let selections = self.state.queue(queue).selections.iter();
        let mut idle: Vec<_> = selections
            .filter(|(_, selection)| selection.users == 0)
            .map(|(id, selection)| (selection.idle_since + IDLE_LIFETIME, *id))
            .collect();
        idle.sort_unstable();
        let surplus = idle.len().saturating_sub(MAX_IDLE);
        for (index, (end, id)) in idle.into_iter().enumerate() {
            if index >= surplus && end > self.uptime() {
                return self.env.timers.set(Timer::IdleSelections(queue), end);
            }
            self.state.remove_selection(queue, id);
        }
    }

    /// Call this whenever the queue has changed.
    pub fn review_selections(&mut self, queue: QueueId) {
        for (id, selection) in &self.state.queue(queue).selections {
            if selection.needs_scan(&self.state.messages) {
                self.scans.wanted.insert((*id, queue));
            }
        }
    }

    pub fn may_have_scan(&self) -> bool {
        !self.scans.wanted.is_empty()
    }

    /// The driver answers each with [`Self::end_scan`].
    pub fn begin_scan(&mut self) -> Option<Scan> {
        loop {
            let wanted = &mut self.scans.wanted;
            let later = wanted.range((self.scans.last, QueueId(u64::MAX))..).next();
            let (id, queue) = *later.or(wanted.first())?;
            wanted.remove(&(id, queue));
            self.scans.last = id;
            if let Some(selection) = self.state.selection(queue, id)
                && selection.needs_scan(&self.state.messages)
            {
                return Some(self.scan(queue, id, Arc::clone(&selection.expression)));
            }
        }
    }

    fn scan(
        &mut self,
        queue: QueueId,
        selection: SelectionId,
        expression: Arc<Expression>,
    ) -> Scan {
        let purpose = Purpose::Browse {
            standing: MessageStanding::Ready,
            bodies: Bodies::None,
            place: 0,
            length: 0,
        };
        let mut after = Position::default();
        let slots = self.state.begin_scan(queue, selection).into_iter();
        let messages = slots
            .map(|slot| {
                self.describe_outgoing(0, purpose, slot, |extent| after = after.max(extent.end()))
            })
            .collect();
        Scan {
            queue,
            selection,
            expression,
            messages,
            after,
        }
    }

    /// `matches` is None if the messages could not be read.
    pub fn end_scan(&mut self, scan: &Scan, matches: Option<Vec<Id>>) {
        self.state.end_scan(scan.queue, scan.selection, matches);
        self.touch(scan.queue);
    }
}
