//! What becomes of a message that a consumer could not handle: another try, the backout queue, or parking.
//!
//! Invariant: no limit ever discards a message, and the broker never moves one to a queue that it has
//! been backed out of. One that can go nowhere is parked where it is.

use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::limits::MAX_ERROR;
use keelmq_protocol::{Address, Backoff, Reason, Refusal, one_line};

use super::placement::{Candidate, Placement};
use super::{dead_letters, storing};
use crate::engine::env::{Counter, Level, News};
use crate::engine::store::{MessageStatus, Slot, Store, Write};
use crate::engine::timers::Timer;
use crate::ids::{Id, QueueId};
use crate::journal::{Backout, Counts, DeadLetterHeader, Failure, Header, Record};
use crate::objects::{Object, QueueDef};

/// A message waits before each further delivery once it has been declined this often, or has been backed out this
/// often on a queue with BOTHRESH(0).
const SLOWED_FROM: u16 = 10;
const FIRST_SLOWING: Duration = Duration::from_millis(100);
/// The most backout queues that a message passes through.
const MAX_TRAIL: usize = 8;

/// The message's counts with a new error. On a full disk, the error is cut to the length of the last one.
fn counts_with_error(store: &Store, slot: Slot, error: Option<&str>) -> Counts {
    let mut counts = store.messages().counts(slot);
    let Some(error) = error else { return counts };
    let line = one_line(error);
    let may_grow =
        store.messages()[slot].location.extent().is_none() || store.has_space(Write::NewData, 0);
    let room = if may_grow {
        MAX_ERROR
    } else {
        counts.history.last_error.as_ref().map_or(0, String::len)
    };
    counts.history.last_error =
        (room > 0).then(|| line[..line.floor_char_boundary(room)].to_owned());
    counts
}

/// For a message that comes back from a rollback, a lost consumer or a lease that ran out.
pub fn back_out(store: &mut Store, slot: Slot, error: Option<&str>) {
    let mut counts = counts_with_error(store, slot, error);
    counts.backouts = counts.backouts.saturating_add(1);
    if !apply_backout_limits(store, slot, counts.clone()) {
        requeue(store, slot, counts);
    }
}

/// For a message that comes back through no known fault of its own.
pub fn return_uncounted(store: &mut Store, slot: Slot, why: &str) {
    requeue(store, slot, counts_with_error(store, slot, Some(why)));
}

/// For a message that a client gives back without saying why. No backout is counted, because a client also gives
/// back what it has only fetched ahead. A message that keeps coming back waits, so that it blocks no others.
pub fn decline(store: &mut Store, slot: Slot) {
    let Some(attempt) = store.count_decline(slot).checked_sub(SLOWED_FROM) else {
        return store.set_status(slot, MessageStatus::Ready);
    };
    let mut counts = store.messages().counts(slot);
    slow_down(store, slot, &mut counts, attempt);
    let queue = store.queue_of(slot);
    if store.env.may_warn_about(queue) {
        let text = format!(
            "Message {} on {} has been released {} times, so it now waits before each delivery. A release is no backout: use a transacted session, so that BOTHRESH applies.",
            store.messages().message_id(slot),
            store.queue(queue),
            attempt + SLOWED_FROM
        );
        store.env.log(Level::Warning, text);
    }
    requeue(store, slot, counts);
}

fn slow_down(store: &mut Store, slot: Slot, counts: &mut Counts, attempt: u16) {
    let queue = store.queue_of(slot);
    let backoff = Backoff::new(FIRST_SLOWING, store.queue(queue).longest_retry);
    let wait = backoff.wait_drawn(attempt.into(), &mut store.env.random);
    counts.history.due = Some(store.steady_time_after(wait));
    store.env.count(queue, Counter::Slowed);
}

/// Moves or slows a message that has come back too often. Returns whether it did, and has then recorded `counts`.
pub fn apply_backout_limits(store: &mut Store, slot: Slot, mut counts: Counts) -> bool {
    let queue = store.queue(store.queue_of(slot));
    let backouts = backouts_here(store, slot, counts.backouts);
    if queue.is_past_threshold(backouts) {
        move_to_backout(store, slot, counts, Reason::BACKOUT_THRESHOLD_REACHED);
        return true;
    }
    if queue.backout_threshold.is_some() || backouts < SLOWED_FROM {
        return false;
    }
    let queue = queue.id;
    slow_down(store, slot, &mut counts, backouts - SLOWED_FROM);
    if store.env.may_warn_about(queue) {
        let id = store.messages().message_id(slot);
        let queue = store.queue(queue);
        let text = format!(
            "Message {id} on {queue} has been backed out {backouts} times, so it now waits before each delivery. Give such messages a way out with ALTER {queue} BOTHRESH(3) BOQNAME(name)."
        );
        store.env.log(Level::Warning, text);
    }
    requeue(store, slot, counts);
    true
}

/// A crash or a lower BOTHRESH can leave a ready message past the threshold.
pub fn is_overdue(store: &Store, slot: Slot) -> bool {
    let backouts = store.messages()[slot].backout_count;
    backouts > 0
        && store
            .queue(store.queue_of(slot))
            .is_past_threshold(backouts_here(store, slot, backouts))
}

fn earlier_backout(store: &Store, slot: Slot) -> Option<&Backout> {
    store.messages().dead_letter_header(slot)?.backout.as_ref()
}

/// The backouts since the message came to its present queue.
fn backouts_here(store: &Store, slot: Slot, backouts: u16) -> u16 {
    backouts.saturating_sub(earlier_backout(store, slot).map_or(0, |earlier| earlier.backouts))
}

/// A `delay` of None takes the queue's backoff.
pub fn retry(store: &mut Store, slot: Slot, delay: Option<Duration>, error: Option<&str>) {
    let mut counts = counts_with_error(store, slot, error);
    let retries_here = store.messages().retries_here(slot);
    let queue = store.queue(store.queue_of(slot));
    if queue
        .retry_limit
        .is_some_and(|limit| u64::from(retries_here) >= limit)
    {
        return move_to_backout(store, slot, counts, Reason::RETRY_LIMIT_REACHED);
    }
    let backoff = Backoff::new(queue.shortest_retry, queue.longest_retry);
    store.env.count(queue.id, Counter::Retried);
    let wait = delay.unwrap_or_else(|| backoff.wait_drawn(retries_here, &mut store.env.random));
    counts.history.retries = counts.history.retries.saturating_add(1);
    counts.history.due = (!wait.is_zero()).then(|| store.steady_time_after(wait));
    requeue(store, slot, counts);
}

pub fn reject(store: &mut Store, slot: Slot, error: &str) {
    // A monitor rejects a trigger message whose worker it could not run.
    if let Some(&Header::Trigger(queue)) = store.messages().headers.get(&slot) {
        store.env.publish(News::WorkerFailed {
            queue,
            error: one_line(error).into(),
        });
        return store.remove_message(slot);
    }
    move_to_backout(
        store,
        slot,
        counts_with_error(store, slot, Some(error)),
        Reason::REJECTED,
    );
}

fn requeue(store: &mut Store, slot: Slot, counts: Counts) {
    let entry = &store.messages()[slot];
    store.record(
        Record::Requeue {
            message: entry.id,
            counts,
        },
        entry.is_persistent(),
    );
}

/// Parks the message if no backout queue takes it.
fn move_to_backout(store: &mut Store, slot: Slot, mut counts: Counts, reason: Reason) {
    let queue = store.queue_of(slot);
    let failure = Failure {
        reason: reason.0,
        holds_key: store.queue(queue).failure_holds_key,
    };
    counts.history.due = None;
    let Err(why) = try_to_move(store, slot, counts.clone(), failure) else {
        return;
    };
    if store.env.may_warn_about(queue) {
        let text = format!(
            "Message {} is parked on {}, because of {reason}. {why}",
            store.messages().message_id(slot),
            store.queue(queue)
        );
        store.env.log(Level::Warning, text);
    }
    counts.history.failure = Some(failure);
    requeue(store, slot, counts);
}

/// The message's record of backouts, with its present queue added to the trail.
fn backout_from(store: &Store, slot: Slot) -> Backout {
    let mut backout = earlier_backout(store, slot).cloned().unwrap_or_default();
    backout.trail.push(store.queue_of(slot));
    backout
}

fn candidate(store: &Store, slot: Slot) -> Candidate {
    Candidate::new(
        store.state().body_length(slot).into(),
        store.messages()[slot].is_persistent(),
    )
}

/// The error says why neither the backout queue nor the dead-letter queue takes the message.
fn try_to_move(
    store: &mut Store,
    slot: Slot,
    mut counts: Counts,
    failure: Failure,
) -> Result<(), String> {
    let messages = store.messages();
    let queue = store.queue(store.queue_of(slot));
    let mut backout = backout_from(store, slot);
    let placement = find_backout_queue(store, queue, candidate(store, slot), &backout.trail)?;

    let header = messages.headers.get(&slot);
    let intended = match header {
        Some(Header::Dead(earlier)) => earlier.intended.clone(),
        Some(Header::Transit(transit)) => Address::clone(&transit.destination),
        _ => Address {
            queue: queue.name.to_owned(),
            qmgr: Some(store.qmgr().name.to_owned()),
        },
    };
    if !matches!(header, Some(Header::Dead(_)))
        && failure.holds_key
        && messages.keys.contains_key(&slot)
    {
        backout.held_turn = Some((queue.id, messages[slot].place.sequence()));
    }
    backout.backouts = counts.backouts;
    backout.retries = counts.history.retries;
    counts.history.failure = None;
    let why = describe_failure(queue, Reason(failure.reason), &counts);
    let header = DeadLetterHeader {
        backout: Some(backout),
        ..dead_letters::header(store, queue.object, &why, &intended)
    };
    store.env.count(queue.id, Counter::BackedOut);
    storing::move_message(
        store,
        slot,
        placement.with_header(Header::Dead(Arc::new(header))),
        counts,
    );
    Ok(())
}

fn describe_failure(queue: QueueDef, reason: Reason, counts: &Counts) -> Refusal {
    let mut text = match reason {
        Reason::REJECTED => format!("A consumer of {queue} rejected it."),
        Reason::RETRY_LIMIT_REACHED => format!(
            "It still failed after the RETRYLIM({}) retries of {queue}.",
            queue.retry_limit.unwrap_or(0)
        ),
        _ => format!(
            "It reached the BOTHRESH({}) of {queue}.",
            queue.backout_threshold.unwrap_or(0)
        ),
    };
    text += &format!(
        " Backouts: {}. Retries: {}.",
        counts.backouts, counts.history.retries
    );
    if let Some(error) = &counts.history.last_error {
        text += &format!(" The last error was: {error}");
    }
    Refusal::new(reason, text)
}

/// The queue's BOQNAME, or else the DEADQ. `trail` has the queues on which the message has failed.
fn find_backout_queue(
    store: &Store,
    queue: QueueDef,
    message: Candidate,
    trail: &[QueueId],
) -> Result<Placement, String> {
    let try_queue = |owner: &Object, attribute: &str, name: &Option<String>| {
        let name = name
            .as_ref()
            .ok_or_else(|| format!("{owner} has no {attribute}."))?;
        // The move may use more of a full disk than a put, since it lets the message be drained.
        let placement = dead_letters::check_dead_letter_queue(
            store,
            attribute,
            name,
            message,
            Write::Definition,
        )
        .map_err(|refusal| refusal.text)?;
        let to = placement.target.queue();
        if trail.contains(&to) || trail.len() > MAX_TRAIL {
            return Err(format!(
                "It has failed on {} already, or on too many queues.",
                store.queue(to)
            ));
        }
        Ok(placement)
    };
    let qmgr = store.qmgr();
    try_queue(queue.object, "BOQNAME", &queue.backout_queue).or_else(|first| {
        try_queue(qmgr.object, "DEADQ", &qmgr.dead_letter_queue).map_err(|second| {
            format!("{first} {second} It moves by itself once either can take it. Or use `keelmq replay` or `keelmq discard`.")
        })
    })
}

/// Why the queue's oldest parked message cannot leave, with the remedy.
pub fn why_parked(store: &Store, queue: QueueDef) -> Option<String> {
    let key = store.state().queue_key(queue.id);
    let (_, oldest) = store
        .state()
        .parked
        .range((key, Id(0))..(key + 1, Id(0)))
        .next()?;
    let slot = store.messages().find(*oldest)?;
    find_backout_queue(
        store,
        queue,
        candidate(store, slot),
        &backout_from(store, slot).trail,
    )
    .err()
}

/// Goes round the parked messages, oldest first, and moves those that a backout queue now takes.
#[derive(Debug, Default)]
pub struct Unparker {
    /// The key of a queue, and the next of its messages.
    cursor: (u32, u64),
    /// The messages that have stayed in this round.
    stayed: u32,
    next_round: Duration,
}

impl Unparker {
    const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
    /// The pause after a round grows by this much for each message that stayed.
    const PAUSE_PER_MESSAGE: Duration = Duration::from_micros(50);
    const MESSAGES_PER_HOLD: u32 = 256;

    pub fn schedule(&self, store: &mut Store) {
        if !store.state().parked.is_empty() && !store.env.timers.is_set(Timer::Unpark) {
            store.env.timers.set(Timer::Unpark, self.next_round);
        }
    }

    /// A message that stays holds up none behind it.
    pub fn advance(&mut self, store: &mut Store) {
        for _ in 0..Self::MESSAGES_PER_HOLD {
            let (key, first) = self.cursor;
            let Some(&(key, message)) = store.state().parked.range((key, Id(first))..).next()
            else {
                let pause = Self::SHORTEST_PAUSE.max(Self::PAUSE_PER_MESSAGE * self.stayed);
                *self = Self {
                    next_round: store.uptime() + pause,
                    ..Self::default()
                };
                return;
            };
            if store.must_wait() {
                return;
            }
            let may_others_move = store
                .messages()
                .find(message)
                .is_some_and(|slot| self.unpark(store, slot));
            self.cursor = if may_others_move {
                (key, message.0 + 1)
            } else {
                (key + 1, 0)
            };
        }
    }

    /// Returns whether other messages of its queue are worth a try.
    fn unpark(&mut self, store: &mut Store, slot: Slot) -> bool {
        let failure = store.messages().failure(slot).expect("it is parked");
        if try_to_move(store, slot, store.messages().counts(slot), failure).is_ok() {
            return true;
        }
        self.stayed += 1;
        // If even an empty, non-persistent message could not leave, none of this queue's can.
        let queue = store.queue(store.queue_of(slot));
        find_backout_queue(store, queue, Candidate::new(0, false), &[queue.id]).is_ok()
    }
}
