//! Links on which the broker sends messages.
//!
//! Invariant: a message's last frame leaves only after [`Endpoint::finish_delivery`], so the peer cannot use a
//! message before that.

use std::collections::VecDeque;

use bytes::Bytes;

use super::{Detached, Endpoint, Event, LinkEnd, LinkId};
use crate::types::definitions::{Handle, Role};
use crate::types::messaging::DeliveryState;
use crate::types::performatives::{Disposition, Flow, Transfer};

/// The most that a frame's header and its transfer take.
const TRANSFER_OVERHEAD: usize = 64;

/// A delivery that the broker has sent.
#[derive(Debug, Clone, Copy)]
pub struct Sent {
    channel: u16,
    session: u64,
    id: u32,
}

#[derive(Debug)]
pub(super) struct Sender<T> {
    pub delivery_count: u32,
    pub credit: u32,
    pub is_draining: bool,
    current: Option<Outgoing<T>>,
    /// The bytes of that delivery that are in no frame yet.
    pending: VecDeque<Bytes>,
    pending_length: usize,
}

#[derive(Debug)]
struct Outgoing<T> {
    /// None for a delivery that is settled from the start, and after the first frame.
    token: Option<T>,
    has_begun: bool,
    ending: Ending,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Ending {
    NotYet,
    Finished,
    Aborted,
}

impl<T> Default for Sender<T> {
    fn default() -> Self {
        Self {
            delivery_count: 0,
            credit: 0,
            is_draining: false,
            current: None,
            pending: VecDeque::new(),
            pending_length: 0,
        }
    }
}

impl<T> Sender<T> {
    pub fn note_flow(&mut self, flow: &Flow) {
        if let Some(credit) = flow.link_credit {
            let in_flight = self
                .delivery_count
                .wrapping_sub(flow.delivery_count.unwrap_or(0));
            self.credit = credit.saturating_sub(in_flight);
        }
        self.is_draining = flow.drain;
    }

    /// A delivery that waits for its session's window has not used its credit yet.
    pub fn free_credit(&self) -> u32 {
        let is_waiting = self
            .current
            .as_ref()
            .is_some_and(|current| !current.has_begun);
        self.credit.saturating_sub(is_waiting.into())
    }

    fn drop_pending(&mut self) {
        self.pending.clear();
        self.pending_length = 0;
    }
}

impl<T> Endpoint<T> {
    fn sender(&mut self, id: LinkId) -> Option<&mut Sender<T>> {
        let link = self.links.get_mut(&id)?;
        match &mut link.end {
            LinkEnd::Sender(sender) if link.detached == Detached::Neither => Some(sender),
            _ => None,
        }
    }

    /// Whether a frame waits for room in its session's window. No delivery may begin until the peer makes room.
    pub fn is_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// Whether the peer waits for [`Self::end_drain`].
    pub fn is_draining(&mut self, id: LinkId) -> bool {
        self.sender(id).is_some_and(|sender| sender.is_draining)
    }

    /// Uses up a link's credit, and tells the peer so.
    pub fn end_drain(&mut self, id: LinkId) {
        if let Some(sender) = self.sender(id).filter(|sender| sender.is_draining) {
            sender.delivery_count = sender
                .delivery_count
                .wrapping_add(std::mem::take(&mut sender.credit));
            self.write_link_flow(id);
            self.sender(id).expect("it was just used").is_draining = false;
        }
    }

    /// Starts a message. With a token its outcome comes back as an event. Without one it is sent settled.
    pub fn begin_delivery(&mut self, id: LinkId, token: Option<T>) {
        if let Some(sender) = self.sender(id) {
            sender.current = Some(Outgoing {
                token,
                has_begun: false,
                ending: Ending::NotYet,
            });
        }
    }

    /// Adds bytes to the message, and writes the frames that are full.
    pub fn send(&mut self, id: LinkId, bytes: Bytes) {
        if let Some(sender) = self
            .sender(id)
            .filter(|sender| sender.current.is_some() && !bytes.is_empty())
        {
            sender.pending_length += bytes.len();
            sender.pending.push_back(bytes);
            self.write_transfers(id);
        }
    }

    /// Writes the rest of the message.
    pub fn finish_delivery(&mut self, id: LinkId) {
        if let Some(current) = self.sender(id).and_then(|sender| sender.current.as_mut()) {
            current.ending = Ending::Finished;
            self.write_transfers(id);
        }
    }

    /// Gives the message up. The peer discards what it has of it.
    pub fn abort_delivery(&mut self, id: LinkId) {
        let Some(sender) = self.sender(id) else {
            return;
        };
        sender.drop_pending();
        sender.current.take_if(|current| !current.has_begun);
        if let Some(current) = &mut sender.current {
            current.ending = Ending::Aborted;
            self.write_transfers(id);
        }
    }

    /// Gives up the messages that wait for a window, because the connection ends.
    pub fn abandon_blocked(&mut self) {
        for id in self.blocked.clone() {
            self.forget_deliveries(id);
        }
    }

    pub(super) fn forget_deliveries(&mut self, id: LinkId) {
        let link = self.links.get_mut(&id).expect("it is not removed yet");
        if let LinkEnd::Sender(sender) = &mut link.end {
            sender.current = None;
            sender.drop_pending();
            self.blocked.retain(|blocked| *blocked != id);
            let channel = link.channel;
            let session = self.session(channel);
            if session
                .unsettled
                .extract_if(.., |_, (link, _)| *link == id)
                .count()
                > 0
            {
                session.withdrawn_before = Some(session.next_delivery_id);
            }
        }
    }

    pub(super) fn write_transfers(&mut self, id: LinkId) {
        let link = self
            .links
            .get_mut(&id)
            .expect("a link that ends is not blocked");
        let LinkEnd::Sender(sender) = &mut link.end else {
            return;
        };
        let session = self
            .sessions
            .get_mut(&link.channel)
            .expect("a link ends with its session");
        let room = self.max_frame - TRANSFER_OVERHEAD;
        while let Some(current) = &mut sender.current
            && (sender.pending_length > room || current.ending != Ending::NotYet)
        {
            if session.remote_window == 0 {
                if !self.blocked.contains(&id) {
                    self.blocked.push(id);
                }
                return;
            }
            let mut length = sender.pending_length.min(room);
            sender.pending_length -= length;
            let mut transfer = Transfer {
                handle: Handle(link.handle),
                delivery_id: None,
                delivery_tag: None,
                message_format: None,
                settled: None,
                more: sender.pending_length > 0,
                rcv_settle_mode: None,
                state: None,
                resume: false,
                aborted: current.ending == Ending::Aborted,
                batchable: false,
            };
            if !std::mem::replace(&mut current.has_begun, true) {
                let delivery = session.next_delivery_id;
                session.next_delivery_id = delivery.wrapping_add(1);
                sender.delivery_count = sender.delivery_count.wrapping_add(1);
                sender.credit = sender.credit.saturating_sub(1);
                transfer.delivery_id = Some(delivery);
                transfer.delivery_tag = Some(delivery.to_be_bytes().to_vec().into());
                transfer.message_format = Some(0);
                transfer.settled = Some(current.token.is_none());
                session
                    .unsettled
                    .extend(current.token.take().map(|token| (delivery, (id, token))));
            }
            session.remote_window -= 1;
            session.next_outgoing_id = session.next_outgoing_id.wrapping_add(1);
            self.output.write(link.channel, &transfer, length);
            while length > 0 {
                let first = sender.pending.front_mut().expect("the bytes were counted");
                let part = first.split_to(length.min(first.len()));
                length -= part.len();
                self.output.bytes.push_part(part);
                sender.pending.pop_front_if(|first| first.is_empty());
            }
            if !transfer.more {
                sender.current = None;
            } else if session.remote_window == 0 {
                // The rhea client reopens its window only after a frame that is not a part of a message.
                self.output.write(link.channel, &session.flow(), 0);
            }
        }
    }

    pub(super) fn note_disposition(
        &mut self,
        channel: u16,
        disposition: Disposition,
    ) -> Option<Event<T>> {
        let Disposition {
            role,
            first,
            last,
            settled,
            state,
            ..
        } = disposition;
        let is_outcome = match &state {
            None | Some(DeliveryState::Received(_)) => false,
            Some(DeliveryState::TransactionalState(state)) => state.outcome.is_some(),
            Some(_) => true,
        };
        if role == Role::Sender || !(settled || is_outcome) {
            return None;
        }
        let last = last.unwrap_or(first);
        // Delivery ids wrap round.
        let ranges = if first <= last {
            [Some(first..=last), None]
        } else {
            [Some(first..=u32::MAX), Some(0..=last)]
        };
        let session = self.session(channel);
        let serial = session.serial;
        let mut deliveries = Vec::new();
        for range in ranges.into_iter().flatten() {
            for (id, (_, token)) in session.unsettled.extract_if(range, |_, _| true) {
                deliveries.push((
                    Sent {
                        channel,
                        session: serial,
                        id,
                    },
                    token,
                ));
            }
        }
        let names_unknown = deliveries.len() as u64 <= last.wrapping_sub(first).into();
        let is_early = |end: u32| end.wrapping_sub(first).cast_signed() > 0;
        Some(Event::Outcome {
            names_withdrawn: names_unknown && session.withdrawn_before.is_some_and(is_early),
            deliveries,
            state: state.filter(|_| is_outcome),
            is_settled: settled,
        })
    }

    /// Confirms the peer's outcome, or gives another.
    pub fn settle_sent(&mut self, sent: Sent, state: DeliveryState) {
        if self
            .sessions
            .get(&sent.channel)
            .is_some_and(|session| session.serial == sent.session)
        {
            let disposition = Disposition {
                role: Role::Sender,
                first: sent.id,
                last: None,
                settled: true,
                state: Some(state),
                batchable: false,
            };
            self.output.write(sent.channel, &disposition, 0);
        }
    }
}
