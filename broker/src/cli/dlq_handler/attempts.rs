//! How far each dead letter has come through the rules.
//!
//! A message keeps its stored number when it moves. So one that is retried, fails again and comes back goes on where
//! it was, and a poison message does not circle for ever.

use std::collections::HashMap;
use std::time::Duration;

use keelmq_client::{Listed, MessageId, Reason};
use tokio::time::Instant;

/// The most messages that are remembered after they have left the queue, in case they come back.
const MAX_DEPARTED: usize = 100_000;

type Key = (u64, MessageId);

struct Standing {
    /// With another reason, the message begins at the first rule again.
    reason: Option<Reason>,
    /// The first rule that has attempts left.
    rule: usize,
    attempts: u32,
    /// None if no rule does anything more.
    due: Option<Instant>,
    /// The last pass that found it on the queue.
    pass: u64,
}

pub struct Attempts {
    interval: Duration,
    messages: HashMap<Key, Standing>,
    pass: u64,
}

fn key(listed: &Listed) -> Key {
    (listed.message.stored, listed.message.id)
}

impl Attempts {
    pub fn new(interval: Duration) -> Self {
        Self {
            interval,
            messages: HashMap::new(),
            pass: 0,
        }
    }

    pub fn begin_pass(&mut self) {
        self.pass += 1;
    }

    /// Forgets the older half of the messages that have left, once there are too many.
    pub fn end_pass(&mut self) {
        let passes = self.messages.values().map(|standing| standing.pass);
        let mut departed: Vec<u64> = passes.filter(|pass| *pass < self.pass).collect();
        if departed.len() > MAX_DEPARTED {
            let middle = departed.len() / 2;
            let newest_forgotten = *departed.select_nth_unstable(middle).1;
            self.messages
                .retain(|_, standing| standing.pass > newest_forgotten);
        }
    }

    fn of(&mut self, listed: &Listed) -> &mut Standing {
        let reason = listed.dead_letter.as_ref().map(|(reason, _)| *reason);
        let standing = self
            .messages
            .entry(key(listed))
            .or_insert_with(|| Standing {
                reason,
                rule: 0,
                attempts: 0,
                due: Some(Instant::now()),
                pass: 0,
            });
        if std::mem::replace(&mut standing.reason, reason) != reason {
            (standing.rule, standing.attempts) = (0, 0);
            standing.due.get_or_insert_with(Instant::now);
        }
        standing.pass = self.pass;
        standing
    }

    /// The first rule to consider, if the message's time has come.
    pub fn due_from(&mut self, listed: &Listed) -> Option<usize> {
        let standing = self.of(listed);
        (standing.due? <= Instant::now()).then_some(standing.rule)
    }

    pub fn ignore(&mut self, listed: &Listed) {
        self.of(listed).due = None;
    }

    /// Counts an attempt, and returns whether it was the rule's last.
    pub fn count(&mut self, listed: &Listed, rule: usize, limit: u32, has_left: bool) -> bool {
        let interval = self.interval;
        let standing = self.of(listed);
        standing.attempts = if standing.rule == rule {
            standing.attempts + 1
        } else {
            1
        };
        let is_last = standing.attempts >= limit;
        if is_last {
            (standing.rule, standing.attempts) = (rule + 1, 0);
        } else {
            standing.rule = rule;
        }
        let wait = if is_last { Duration::ZERO } else { interval };
        standing.due = Some(Instant::now() + wait);
        standing.pass -= u64::from(has_left);
        is_last
    }

    /// The time of the earliest next attempt among the messages that are on the queue.
    pub fn next_due(&self) -> Option<Instant> {
        let present = self
            .messages
            .values()
            .filter(|standing| standing.pass == self.pass);
        present.filter_map(|standing| standing.due).min()
    }
}
