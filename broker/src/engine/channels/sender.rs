//! The sending end: it numbers messages, sends them in batches without waiting, and settles doubt.
//!
//! Invariants: it binds only after the handshake has left nothing in doubt. A numbered message
//! leaves only after its `Bind` is synced. It dead-letters or stops only with nothing in flight.

mod handshake;
mod undeliverable;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use keelmq_protocol::{Refusal, StallReason, Terms};

use super::connection::{End, Ending, RECHECK, breach};
use super::run::Retries;
use crate::engine::api::{Purpose, Signal, Transfer};
use crate::engine::env::News;
use crate::engine::messaging::expiry;
use crate::engine::routing::Route;
use crate::engine::store::{Slot, Wanted};
use crate::ids::{Id, QueueId};
use crate::journal::{DesiredState, QueuePosition, Record};

/// The window: what may be sent and not yet confirmed. One message of any size always may.
const WINDOW_BYTES: u64 = 16 << 20;
const WINDOW_BATCHES: usize = 1024;
/// What a message costs of the window besides its body.
const MESSAGE_OVERHEAD: u64 = 1024;
/// After a halt the window starts this small and doubles, since the target may soon be full again.
const SMALLEST_WINDOW: u64 = 64 << 10;
/// A sender passes over at most this many undeliverable messages at once, and none while more than
/// `PASSED_OVER_BYTES` wait for the disk.
const PASSED_OVER_AT_ONCE: u32 = 256;
const PASSED_OVER_BYTES: usize = 128 << 10;
/// How long STOP waits for what is in flight.
const QUIESCE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    AwaitingPosition,
    /// It has sent `Reset` with this batch id.
    Resetting(u64),
    Sending,
    /// The receiver cannot place this message.
    Halted(Option<Id>),
}

#[derive(Debug)]
struct InFlight {
    message: Id,
    /// None for a fast message.
    number: Option<u64>,
    length: u32,
}

#[derive(Debug)]
struct Batch {
    id: u64,
    began: Duration,
    messages: u32,
    bytes: u64,
    is_logged: bool,
}

#[derive(Debug)]
pub struct Sender {
    queue: QueueId,
    phase: Phase,
    in_flight: VecDeque<InFlight>,
    window_used: u64,
    window: u64,
    open_batch: Option<Batch>,
    /// When each batch in flight ended.
    ended_batches: VecDeque<Duration>,
    last_active: Duration,
    stopping_since: Option<Duration>,
}

impl Sender {
    pub fn new(queue: QueueId, now: Duration) -> Self {
        Self {
            queue,
            phase: Phase::AwaitingPosition,
            in_flight: VecDeque::new(),
            window_used: 0,
            window: WINDOW_BYTES,
            open_batch: None,
            ended_batches: VecDeque::new(),
            last_active: now,
            stopping_since: None,
        }
    }

    pub fn queue(&self) -> QueueId {
        self.queue
    }

    pub fn is_settled(&self) -> bool {
        matches!(self.phase, Phase::Sending | Phase::Halted(_))
    }

    fn has_room(&self) -> bool {
        self.window_used < self.window && self.ended_batches.len() < WINDOW_BATCHES
    }

    pub fn receive(&mut self, end: &mut End, signal: Signal) -> Result<(), Ending> {
        match (signal, self.phase) {
            (
                Signal::Position {
                    number, was_reset, ..
                },
                Phase::AwaitingPosition,
            ) if handshake::needs_reset(end.link(), number, was_reset) => {
                self.phase = Phase::Resetting(handshake::send_reset(end));
            }
            (
                Signal::Position {
                    identity,
                    number,
                    batch,
                    ..
                },
                Phase::AwaitingPosition,
            ) => {
                handshake::settle_doubt(end, identity, number, batch)?;
                self.begin_sending(end);
            }
            (
                Signal::Position {
                    identity,
                    number,
                    batch,
                    ..
                },
                Phase::Resetting(asked),
            ) => {
                handshake::finish_reset(end, identity, number, batch, asked)?;
                self.begin_sending(end);
            }
            (Signal::Confirm { count, number }, Phase::Sending) => {
                self.receive_confirmation(end, count, number)?
            }
            (Signal::Halt(stall), Phase::Sending) => self.rewind(end, stall),
            (Signal::Stalled(stall), Phase::Halted(_)) => {
                if stall.is_none() {
                    self.phase = Phase::Sending;
                }
                end.receive_stall(stall);
            }
            // It is about a message that this end has since given up.
            (Signal::Stalled(_), Phase::Sending) => {}
            _ => return Err(breach("a frame out of turn")),
        }
        Ok(())
    }

    fn begin_sending(&mut self, end: &mut End) {
        self.phase = Phase::Sending;
        end.note_running();
    }

    /// Takes back all that is in flight, since the receiver has discarded it.
    fn rewind(&mut self, end: &mut End, stall: StallReason) {
        let refused = self.in_flight.front().map(|first| first.message);
        end.store.record(
            Record::Unbind {
                link: end.connection.link,
            },
            true,
        );
        for fast in self.in_flight.iter().filter(|sent| sent.number.is_none()) {
            end.store.release(fast.message);
        }
        *self = Self {
            phase: Phase::Halted(refused),
            window: SMALLEST_WINDOW,
            ..Self::new(self.queue, end.store.uptime())
        };
        end.receive_stall(Some(stall));
        end.send(Signal::Rewound);
    }

    fn receive_confirmation(
        &mut self,
        end: &mut End,
        count: u32,
        number: u64,
    ) -> Result<(), Ending> {
        let last_numbered = self
            .in_flight
            .iter()
            .take(count as usize)
            .filter_map(|sent| sent.number)
            .next_back();
        let was_sent = count as usize <= self.in_flight.len()
            && number == last_numbered.unwrap_or(end.link().number);
        let batch = end
            .link()
            .batch_of(number)
            .filter(|_| was_sent)
            .ok_or_else(|| breach("a confirmation of messages that were not sent"))?;
        if last_numbered.is_some() {
            end.store.record(
                Record::Confirm {
                    link: end.connection.link,
                    number,
                    batch,
                },
                true,
            );
        }
        let mut bytes = 0;
        for sent in self.in_flight.drain(..count as usize) {
            bytes += u64::from(sent.length);
            if sent.number.is_none() {
                end.store.record(
                    Record::Remove {
                        message: sent.message,
                    },
                    false,
                );
            }
        }
        let cost = bytes + u64::from(count) * MESSAGE_OVERHEAD;
        self.window_used -= cost;
        self.window = WINDOW_BYTES.min(self.window + cost);
        let now = end.store.uptime();
        self.last_active = now;
        end.run.retries = Retries::default();
        end.run
            .counters
            .count_batch(count, bytes, end.store.env.now().wall);
        if let Some(ended) = self.ended_batches.pop_front() {
            let took = now.saturating_sub(ended);
            end.run.counters.note_transit(now, took);
            end.store.env.publish(News::Transited(took));
        }
        Ok(())
    }

    /// Numbered messages stay bound until the next handshake. Fast ones may have arrived, so they go.
    pub fn abandon(self, end: &mut End) {
        for fast in self
            .in_flight
            .into_iter()
            .filter(|sent| sent.number.is_none())
        {
            end.store.record(
                Record::Remove {
                    message: fast.message,
                },
                false,
            );
            end.run.counters.dropped += 1;
        }
    }

    /// `unreadable` has the messages that the driver could not read.
    pub fn advance(&mut self, end: &mut End, unreadable: &mut BTreeSet<Id>) -> Result<(), Ending> {
        let desired = end.link().desired;
        if desired == DesiredState::Stopped
            || (end.connection.is_caller && desired == DesiredState::Inactive)
        {
            return self.quiesce(end);
        }
        self.stopping_since = None;
        if let Phase::Halted(refused) = self.phase {
            // The message may have expired, or an operator may have taken it away.
            let head = expiry::first_ready(end.store, self.queue, &Wanted::ANY)
                .map(|slot| end.store.messages()[slot].id);
            if head.is_some() && head == refused {
                end.wake_after(RECHECK);
                return Ok(());
            }
            self.phase = Phase::Sending;
            end.connection.their_stall = None;
            end.send(Signal::Stalled(None));
        }
        let stuck = self.send_what_fits(end, unreadable).err();
        if stuck.is_some() {
            end.wake_after(RECHECK);
        }
        end.set_stall(stuck.map(|refusal| StallReason {
            paused: false,
            refusal,
        }));
        match &self.open_batch {
            Some(batch) => self.end_batch_when_due(end, batch.began + end.channel().batch_interval),
            None => self.hang_up_when_idle(end)?,
        }
        Ok(())
    }

    fn quiesce(&mut self, end: &mut End) -> Result<(), Ending> {
        self.end_batch(end);
        let now = end.store.uptime();
        let deadline = *self.stopping_since.get_or_insert(now) + QUIESCE;
        if !self.in_flight.is_empty() && now < deadline {
            end.wake_at(deadline);
            return Ok(());
        }
        // A requester must know to keep calling.
        match end.store.check_not_stopped(end.channel()) {
            Err(stopped) if !end.connection.is_caller => Err(Ending::Fault(stopped)),
            _ => Err(Ending::Goodbye),
        }
    }

    fn end_batch_when_due(&mut self, end: &mut End, deadline: Duration) {
        if !self.has_room() && !self.ended_batches.is_empty() {
            // A confirmation will make room, and the batch can then grow to its full size.
            return;
        }
        if deadline > end.store.uptime() && self.has_room() {
            end.wake_at(deadline);
        } else {
            self.end_batch(end);
        }
    }

    fn hang_up_when_idle(&self, end: &mut End) -> Result<(), Ending> {
        let is_idle = end.connection.is_caller
            && self.in_flight.is_empty()
            && end.connection.our_stall.is_none();
        if let Some(limit) = end.channel().idle_limit.filter(|_| is_idle) {
            if end.store.uptime() >= self.last_active + limit {
                return Err(Ending::Goodbye);
            }
            end.wake_at(self.last_active + limit);
        }
        Ok(())
    }

    /// The error is why the head of the queue has no way out.
    fn send_what_fits(
        &mut self,
        end: &mut End,
        unreadable: &mut BTreeSet<Id>,
    ) -> Result<(), Refusal> {
        let terms = end.connection.agreed().expect("the handshake is over");
        let batch_bytes = end.channel().batch_bytes;
        Route::to(self.queue).check_gets_allowed(end.store.catalog())?;
        let mut passed_over = 0;
        while self.has_room() {
            if end.store.should_stop() {
                end.wake_after(Duration::ZERO);
                break;
            }
            let Some(slot) = expiry::first_ready(end.store, self.queue, &Wanted::ANY) else {
                break;
            };
            if !unreadable.contains(&end.store.messages()[slot].id)
                && undeliverable::can_carry(end, slot, terms)
            {
                let batch = self.send_message(end, slot, terms);
                if batch.messages >= terms.batch_size
                    || batch_bytes.is_some_and(|limit| batch.bytes >= limit)
                {
                    self.end_batch(end);
                }
                continue;
            }
            // A halt could still bring earlier messages back, and they must come first.
            self.end_batch(end);
            if !self.in_flight.is_empty() {
                break;
            }
            // These take none of the window, so they need a bound of their own.
            passed_over += 1;
            if passed_over > PASSED_OVER_AT_ONCE || end.store.unwritten_bytes() > PASSED_OVER_BYTES
            {
                end.wake_after(Duration::from_millis(1));
                end.store.flush();
                break;
            }
            undeliverable::pass_over(end, slot, terms, unreadable)?;
        }
        Ok(())
    }

    fn send_message(&mut self, end: &mut End, slot: Slot, terms: Terms) -> &Batch {
        end.store.note_sent(slot);
        let link = end.connection.link;
        let now = end.store.env.now();
        let length = end.store.state().body_length(slot);
        let entry = &end.store.messages()[slot];
        let message = entry.id;
        let is_fast = terms.fast && !entry.is_persistent();
        let place = if entry.place.is_in_front() {
            entry.place
        } else {
            QueuePosition::in_front(end.store.new_sequences(1))
        };
        let batch = self.open_batch.get_or_insert_with(|| Batch {
            id: end.store.env.random.u64(1..),
            began: now.uptime,
            messages: 0,
            bytes: 0,
            is_logged: false,
        });
        let number = (!is_fast).then(|| end.link().last_bound + 1);
        if let Some(number) = number {
            if !batch.is_logged {
                batch.is_logged = true;
                end.store.record(
                    Record::Batch {
                        link,
                        batch: batch.id,
                        first: number,
                    },
                    true,
                );
            }
            end.store.record(
                Record::Bind {
                    link,
                    message,
                    number,
                    place,
                },
                true,
            );
            end.wait_for_log();
        } else {
            end.store.hold_at(slot, place);
        }
        let transit = undeliverable::transit_of(end.store, slot);
        let transfer = Transfer {
            number,
            batch: batch.id,
            sent_at: now.wall,
            hops: transit.hops,
            may_drop_persistence: transit.may_drop_persistence,
        };
        let event = end
            .store
            .message_event(0, Purpose::Transfer(transfer), slot)
            .and_after(end.connection.after);
        end.connection.after = event.position();
        end.store.send(end.connection.id, event);
        batch.messages += 1;
        batch.bytes += u64::from(length);
        self.window_used += u64::from(length) + MESSAGE_OVERHEAD;
        self.in_flight.push_back(InFlight {
            message,
            number,
            length,
        });
        batch
    }

    fn end_batch(&mut self, end: &mut End) {
        if self.open_batch.take().is_some() {
            self.ended_batches.push_back(end.store.uptime());
            end.send(Signal::EndBatch);
        }
    }
}
