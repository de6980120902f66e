//! What a receiver does with one message now: store it, dead-letter it, drop it, or halt and wait.

use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{
    Address, Backoff, Descriptor, MessageId, Reason, Refusal, StallReason, Stamp,
};

use crate::engine::access::Access;
use crate::engine::api::Transfer;
use crate::engine::channels::connection::End;
use crate::engine::env::News;
use crate::engine::messaging::placement::{self, Candidate, Placement};
use crate::engine::messaging::streaming;
use crate::engine::routing::{self, Route};
use crate::engine::store::{Store, Write};
use crate::ids::{ObjectId, QueueId};
use crate::objects::Rights;

/// The waits before a body that filled the disk is asked for again.
const DISK_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(120));

/// A message without its body. Its deadlines are in this broker's steady time, and its hops include this channel.
#[derive(Debug)]
pub struct Arrival {
    pub transfer: Transfer,
    pub destination: Arc<Address>,
    pub stamp: Stamp,
    pub descriptor: Descriptor,
    pub length: u32,
}

pub enum Disposition {
    Store(Placement),
    DeadLetter(Placement, Refusal),
    Drop(Refusal),
    Halt(StallReason),
}

/// Why a message cannot be placed, and the queue that refused it, if its address led to one.
struct NotPlaced {
    why: Refusal,
    queue: Option<QueueId>,
}

impl From<Refusal> for NotPlaced {
    fn from(why: Refusal) -> Self {
        Self { why, queue: None }
    }
}

/// The last object that was denied. Trying it again logs nothing new while the rights stay as they are.
#[derive(Debug)]
struct Denial {
    object: ObjectId,
    epoch: u64,
    refusal: Refusal,
}

/// A long body that filled the disk by itself.
#[derive(Debug, Clone, Copy)]
struct TooLargeForDisk {
    message: MessageId,
    earlier_tries: u32,
    next_try: Duration,
}

#[derive(Debug, Default)]
pub struct Placer {
    denial: Option<Denial>,
    /// The message that is using up MRRTY, and since when.
    retrying: Option<(MessageId, Duration)>,
    too_large: Option<TooLargeForDisk>,
}

impl Placer {
    pub fn note_taken(&mut self) {
        self.retrying = None;
        self.too_large = None;
    }

    /// Dropping the body's chunks makes room, which the same body would fill again at once. So it must wait.
    pub fn note_body_filled_disk(&mut self, store: &Store, message: MessageId) {
        let earlier_tries = self.too_large.map_or(0, |last| last.earlier_tries + 1);
        self.too_large = Some(TooLargeForDisk {
            message,
            earlier_tries,
            next_try: store.uptime() + DISK_BACKOFF.wait_without_jitter(earlier_tries),
        });
    }

    pub fn decide(&mut self, end: &mut End, access: &mut Access, arrival: &Arrival) -> Disposition {
        if let Err(refusal) = self.check_disk(end.store, arrival) {
            return Disposition::Halt(StallReason {
                paused: true,
                refusal,
            });
        }
        let NotPlaced { why, queue } = match self.place(end, access, arrival) {
            Ok(placement) => return Disposition::Store(placement),
            Err(not_placed) => not_placed,
        };
        let text = format!(
            "{} cannot place a message for {}. {}",
            end.store.qmgr().name,
            arrival.destination,
            why.text
        );
        let why = Refusal::new(why.reason, text);
        if let Some(queue) = queue
            && matches!(
                why.reason,
                Reason::Q_FULL | Reason::Q_SPACE_NOT_AVAILABLE | Reason::PUT_INHIBITED
            )
        {
            if why.reason == Reason::Q_FULL {
                end.store.env.publish(News::QueueFull(queue));
            }
            if self.has_tries_left(end, queue, arrival.stamp.id) {
                return Disposition::Halt(StallReason {
                    paused: true,
                    refusal: why,
                });
            }
        }
        match end.place_dead_letter(
            &why,
            &arrival.destination,
            arrival.length,
            arrival.stamp.persistent,
        ) {
            Ok(placement) => Disposition::DeadLetter(placement, why),
            Err(_) if arrival.transfer.number.is_none() => Disposition::Drop(why),
            Err(both) => {
                let text = format!(
                    "{} Message {} waits at the head of the sender's transmission queue.",
                    both.text, arrival.stamp.id
                );
                Disposition::Halt(StallReason {
                    paused: false,
                    refusal: Refusal::new(both.reason, text),
                })
            }
        }
    }

    fn check_disk(&self, store: &Store, arrival: &Arrival) -> Result<(), Refusal> {
        let Arrival { stamp, length, .. } = arrival;
        store.check_space_for_messages(
            Write::NewData,
            stamp.persistent,
            u64::from(*length).min(store.piece_length() as u64),
        )?;
        if self
            .too_large
            .is_some_and(|last| last.message == stamp.id && store.uptime() < last.next_try)
        {
            let text = format!(
                "{} has no room on its disk for message {}, of {length} bytes. Free some space there.",
                store.qmgr().name,
                stamp.id
            );
            return Err(Refusal::new(Reason::Q_SPACE_NOT_AVAILABLE, text));
        }
        Ok(())
    }

    /// Once a queue has used up MRRTY, later messages for it do not wait until it takes one again.
    fn has_tries_left(&mut self, end: &mut End, queue: QueueId, message: MessageId) -> bool {
        let now = end.store.uptime();
        let channel = end.channel();
        let patience = channel
            .message_wait
            .saturating_mul(channel.message_tries as u32);
        let since = self
            .retrying
            .filter(|(id, _)| *id == message)
            .map_or(now, |(_, since)| since);
        self.retrying = Some((message, since));
        if now >= since + patience {
            end.run.exhausted.insert(queue);
        }
        !end.run.exhausted.contains(&queue)
    }

    fn place(
        &mut self,
        end: &mut End,
        access: &mut Access,
        arrival: &Arrival,
    ) -> Result<Placement, NotPlaced> {
        let Transfer {
            hops,
            may_drop_persistence,
            ..
        } = arrival.transfer;
        let route = routing::resolve(end.store.catalog(), &arrival.destination)?;
        self.authorise(end, access, &route)?;
        if route.remote_address().is_some() {
            placement::check_hops(end.store, hops)?;
        }
        let message = Candidate {
            length: arrival.length.into(),
            persistent: arrival.stamp.persistent,
            may_drop_persistence,
            hops,
        };
        let placement = placement::check_queue(end.store, &route, message)
            .and_then(|placement| streaming::add_copy(end.store, placement, message.length, hops))
            .map_err(|why| NotPlaced {
                why,
                queue: route.queue(),
            })?;
        let limit = end.connection.ours.max_length;
        if arrival.length > limit {
            let text = format!(
                "The body has {} bytes, and {} now carries {limit}. Raise its MAXMSGL.",
                arrival.length,
                end.channel()
            );
            return Err(Refusal::new(Reason::MSG_TOO_BIG_FOR_CHANNEL, text).into());
        }
        Ok(placement)
    }

    fn authorise(
        &mut self,
        end: &mut End,
        access: &mut Access,
        route: &Route,
    ) -> Result<(), Refusal> {
        let peer = &end.connection.peer;
        if access
            .rights_on_route(end.store.catalog(), peer, route)
            .contains(Rights::PUT)
        {
            return Ok(());
        }
        if let Some(denial) = &self.denial
            && denial.object == route.named
            && denial.epoch == access.epoch()
        {
            return Err(denial.refusal.clone());
        }
        access
            .authorise_route(end.store, peer, route, Rights::PUT)
            .inspect_err(|refusal| {
                self.denial = Some(Denial {
                    object: route.named,
                    epoch: access.epoch(),
                    refusal: refusal.clone(),
                });
            })
    }
}
