//! The receiving end: it places each message, and commits a batch with its last number in one record.
//!
//! Invariants: it takes only the number after its last. At a message that it cannot place, it commits
//! what came before, and discards all that follows until the sender has taken it back.

mod placing;

use std::sync::Arc;

use bytes::Bytes;
use keelmq_protocol::limits::MAX_PRIORITY;
use keelmq_protocol::{Feedback, Refusal, StallReason, check_topic};
use placing::{Arrival, Disposition, Placer};

use super::connection::{End, Ending, RECHECK, breach};
use crate::engine::access::Access;
use crate::engine::api::{ChannelInput, Incoming, Signal};
use crate::engine::messaging::placement::{Body, InUnit, NewMessage, Placement};
use crate::engine::messaging::reports::{self, Notification};
use crate::engine::messaging::{storing, units};
use crate::engine::store::{Store, Write};
use crate::ids::{Id, UnitId};
use crate::journal::{Counts, Envelope, LinkState, Origin, Record};

/// The highest BATCHSZ.
const MAX_BATCH: u32 = 9999;
const MAX_USER: usize = 256;

/// A message whose body is still arriving.
#[derive(Debug)]
struct LongArrival {
    arrival: Arrival,
    body: Id,
    received: u32,
    chunks: u32,
}

/// What has come since the last commit.
#[derive(Debug, Default)]
struct OpenBatch {
    count: u32,
    bytes: u64,
    numbered: Option<Numbered>,
}

/// The messages of a batch that have numbers. They are one unit of work.
#[derive(Debug, Clone, Copy)]
struct Numbered {
    unit: UnitId,
    puts: u32,
    last_number: u64,
    batch: u64,
}

#[derive(Debug, Default)]
pub struct Receiver {
    open: OpenBatch,
    long: Option<Box<LongArrival>>,
    /// The message that it halted at.
    halted_at: Option<Box<Arrival>>,
    is_discarding: bool,
    placer: Placer,
}

/// Tells the sender where the link stands.
pub fn send_position(end: &mut End) {
    let LinkState {
        number,
        batch,
        was_reset,
        ..
    } = *end.link();
    let identity = (u128::from_le_bytes(end.store.identity()) ^ u128::from(end.connection.link.0))
        .to_le_bytes();
    end.wait_for_log();
    end.send(Signal::Position {
        identity,
        number,
        batch,
        was_reset,
    });
}

impl Receiver {
    pub fn uncommitted(&self) -> u64 {
        self.open
            .numbered
            .map_or(0, |numbered| numbered.puts.into())
    }

    pub fn receive(
        &mut self,
        end: &mut End,
        access: &mut Access,
        input: ChannelInput,
    ) -> Result<(), Ending> {
        match input {
            ChannelInput::Signal(Signal::Rewound) => self.is_discarding = false,
            _ if self.is_discarding => {}
            ChannelInput::Signal(Signal::EndBatch) => self.commit_batch(end),
            ChannelInput::Signal(Signal::Stalled(stall)) => {
                self.forget_halt(end);
                end.receive_stall(stall);
            }
            ChannelInput::Signal(Signal::Reset { number, batch })
                if self.open.count == 0 && number < u64::MAX / 2 =>
            {
                if end.link().last_reset != batch {
                    end.change_link(|state| {
                        state.number = number;
                        state.batch = batch;
                        state.was_reset = false;
                        state.last_reset = batch;
                    });
                }
                send_position(end);
            }
            ChannelInput::Signal(_) => return Err(breach("a frame out of turn")),
            ChannelInput::Message { message, body } => {
                let arrival = self.check_arrival(end, message, body.len() as u32)?;
                self.take_message(end, access, arrival, Body::Inline(body));
            }
            ChannelInput::BeginMessage { message, length } => {
                let arrival = self.check_arrival(end, message, length)?;
                self.begin_long_message(end, access, arrival);
            }
            ChannelInput::Part(part) => self.take_part(end, access, part),
        }
        Ok(())
    }

    /// The sender is past whatever this end halted at.
    fn forget_halt(&mut self, end: &mut End) {
        self.halted_at = None;
        end.connection.our_stall = None;
    }

    fn check_arrival(&self, end: &End, message: Incoming, length: u32) -> Result<Arrival, Ending> {
        let Incoming {
            mut transfer,
            mut stamp,
            descriptor,
        } = message;
        let last = self
            .open
            .numbered
            .map_or(end.link().number, |numbered| numbered.last_number);
        let is_in_sequence = transfer
            .number
            .map_or(!stamp.persistent, |number| number == last + 1);
        if !is_in_sequence || self.open.count >= MAX_BATCH {
            return Err(breach("a message out of sequence"));
        }
        let is_sound = stamp.priority <= MAX_PRIORITY
            && stamp.user.len() <= MAX_USER
            && descriptor.check().is_ok()
            && stamp
                .publication
                .as_ref()
                .is_none_or(|publication| check_topic(&publication.topic).is_ok());
        let destination = stamp
            .destination
            .take()
            .filter(|address| is_sound && address.check().is_ok());
        let destination = destination.ok_or_else(|| breach("a message with a bad descriptor"))?;
        // The two clocks need not agree: what travels is the time that is left.
        let to_steady_time = |time: u64| {
            end.store
                .steady_time()
                .saturating_add(time.saturating_sub(transfer.sent_at))
        };
        stamp.expires_at = stamp.expires_at.map(to_steady_time);
        stamp.due_at = stamp.due_at.map(to_steady_time);
        transfer.hops = transfer.hops.saturating_add(1);
        Ok(Arrival {
            transfer,
            destination,
            stamp: *stamp,
            descriptor: *descriptor,
            length,
        })
    }

    fn begin_long_message(&mut self, end: &mut End, access: &mut Access, arrival: Arrival) {
        match self.placer.decide(end, access, &arrival) {
            Disposition::Halt(stall) => self.halt(end, arrival, stall),
            // Its body is of no use, and its parts are ignored.
            Disposition::Drop(_) => {
                self.take_message(end, access, arrival, Body::Inline(Bytes::new()))
            }
            Disposition::Store(_) | Disposition::DeadLetter(..) => {
                self.long = Some(Box::new(LongArrival {
                    arrival,
                    body: end.store.new_id(),
                    received: 0,
                    chunks: 0,
                }));
            }
        }
    }

    fn take_part(&mut self, end: &mut End, access: &mut Access, part: Bytes) {
        let Some(mut long) = self.long.take() else {
            return;
        };
        let persistent = long.arrival.stamp.persistent;
        if let Err(refusal) =
            end.store
                .check_space_for_messages(Write::NewData, persistent, part.len() as u64)
        {
            end.store.drop_body_if_unused(long.body);
            self.placer
                .note_body_filled_disk(end.store, long.arrival.stamp.id);
            return self.halt(
                end,
                long.arrival,
                StallReason {
                    paused: true,
                    refusal,
                },
            );
        }
        long.received += part.len() as u32;
        end.store.record_with_body(
            Record::Chunk {
                body: long.body,
                index: long.chunks,
            },
            part,
            persistent,
        );
        long.chunks += 1;
        if long.received < long.arrival.length {
            self.long = Some(long);
        } else {
            self.take_message(
                end,
                access,
                long.arrival,
                Body::Chunked {
                    id: long.body,
                    length: long.received,
                },
            );
            end.store.drop_body_if_unused(long.body);
        }
    }

    fn take_message(
        &mut self,
        end: &mut End,
        access: &mut Access,
        mut arrival: Arrival,
        body: Body,
    ) {
        let descriptor = &mut arrival.descriptor;
        if descriptor.reports.any()
            && let Some(reply_to) = &descriptor.reply_to
            && access
                .authorise_address(end.store, &end.connection.peer, reply_to)
                .is_err()
        {
            descriptor.reports = Default::default();
        }
        self.forget_halt(end);
        let length = arrival.length;
        match self.placer.decide(end, access, &arrival) {
            Disposition::Halt(stall) => return self.halt(end, arrival, stall),
            Disposition::Store(placement) => {
                end.run.exhausted.remove(&placement.target.queue());
                self.store(end.store, placement, arrival, body);
            }
            Disposition::DeadLetter(placement, why) => {
                end.run
                    .note_dead_letter(end.store, end.connection.channel, &why);
                self.store(end.store, placement, arrival, body);
            }
            Disposition::Drop(why) => drop_with_report(end, arrival, &why),
        }
        self.placer.note_taken();
        self.open.count += 1;
        self.open.bytes += u64::from(length);
    }

    fn store(&mut self, store: &mut Store, placement: Placement, arrival: Arrival, body: Body) {
        let Arrival {
            transfer,
            stamp,
            descriptor,
            ..
        } = arrival;
        let mut in_unit = None;
        if let Some(last_number) = transfer.number {
            let (unit, ordinal) = self.open.numbered.map_or_else(
                || (store.new_id(), 0),
                |numbered| (numbered.unit, numbered.puts),
            );
            self.open.numbered = Some(Numbered {
                unit,
                puts: ordinal + 1,
                last_number,
                batch: transfer.batch,
            });
            in_unit = Some(InUnit { unit, ordinal });
        }
        let envelope = Envelope {
            feedback: stamp.feedback,
            publication: stamp.publication,
            origin: Origin::Channel,
            ..Envelope::new(stamp.put_time, stamp.user, descriptor)
        };
        let due = stamp.due_at.filter(|due| *due > store.steady_time());
        let new = NewMessage {
            message_id: stamp.id,
            priority: stamp.priority,
            expires_at: stamp.expires_at,
            counts: Counts::delayed_until(due),
            is_restored: false,
            envelope,
            body,
        };
        storing::store_message(store, placement, new, in_unit);
    }

    fn commit_batch(&mut self, end: &mut End) {
        let OpenBatch {
            count,
            bytes,
            numbered,
        } = std::mem::take(&mut self.open);
        if let Some(Numbered {
            unit,
            puts,
            last_number,
            batch,
        }) = numbered
        {
            let first_sequence = end.store.new_sequences(puts.into());
            let receive = Record::Receive {
                link: end.connection.link,
                number: last_number,
                batch,
                unit,
                first_sequence,
                puts,
            };
            units::commit_by(end.store, unit, receive, true);
            end.wait_for_log();
        }
        if count > 0 {
            end.send(Signal::Confirm {
                count,
                number: end.link().number,
            });
            end.run
                .counters
                .count_batch(count, bytes, end.store.env.now().wall);
        }
    }

    fn halt(&mut self, end: &mut End, arrival: Arrival, stall: StallReason) {
        self.commit_batch(end);
        end.note_stall(None, Some(&stall));
        end.send(Signal::Halt(stall.clone()));
        end.connection.our_stall = Some(stall);
        self.halted_at = Some(Box::new(arrival));
        self.is_discarding = true;
    }

    /// Checks again whether the message that it halted at can be placed, and tells the sender once it can.
    pub fn advance(&mut self, end: &mut End, access: &mut Access) {
        let Some(arrival) = self.halted_at.take() else {
            return;
        };
        let Disposition::Halt(stall) = self.placer.decide(end, access, &arrival) else {
            return end.set_stall(None);
        };
        let wait = if stall.paused {
            end.channel().message_wait.clamp(RECHECK / 20, RECHECK)
        } else {
            RECHECK
        };
        end.wake_after(wait);
        end.set_stall(Some(stall));
        self.halted_at = Some(arrival);
    }

    pub fn abandon(self, store: &mut Store) {
        if let Some(long) = self.long {
            store.drop_body_if_unused(long.body);
        }
        if let Some(numbered) = self.open.numbered {
            units::roll_back(store, numbered.unit, false, true);
        }
    }
}

fn drop_with_report(end: &mut End, arrival: Arrival, why: &Refusal) {
    end.run.note_dropped(end.store, end.connection.channel, why);
    let Arrival {
        stamp, descriptor, ..
    } = arrival;
    let envelope = Envelope::new(0, Arc::clone(&stamp.user), descriptor);
    if let Some(report) = Notification::report(
        &envelope,
        stamp.id,
        Feedback(why.reason.0),
        false,
        stamp.priority,
    ) {
        reports::send(end.store, report);
    }
}
