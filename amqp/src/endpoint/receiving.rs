//! Links on which the broker receives messages.

use bytes::BytesMut;

use super::{Endpoint, Event, LinkEnd, LinkId, Output, illegal};
use crate::frame::{self, Layer};
use crate::types::definitions::{AmqpError, LinkError, Role};
use crate::types::messaging::{Accepted, DeliveryState};
use crate::types::performatives::{Attach, Disposition, Flow, Transfer};
use crate::types::transaction::TransactionId;
use crate::{Error, error};

/// A delivery from the peer.
#[derive(Debug, Clone)]
pub struct Incoming {
    id: u32,
    /// Whether the peer wants no outcome.
    pub is_settled: bool,
    /// The transaction that it is part of.
    pub transaction: Option<TransactionId>,
}

#[derive(Debug)]
pub(super) struct Receiver {
    pub delivery_count: u32,
    pub credit: u32,
    /// The delivery whose last frame has not come.
    current: Option<Incoming>,
}

#[derive(Debug)]
pub(super) struct AcceptedRun {
    channel: u16,
    first: u32,
    last: u32,
}

impl Receiver {
    pub fn new(attach: &Attach) -> Self {
        Self {
            delivery_count: attach.initial_delivery_count.unwrap_or(0),
            credit: 0,
            current: None,
        }
    }

    /// A sender may use up credit without sending.
    pub fn note_flow(&mut self, flow: &Flow) {
        let skipped = flow
            .delivery_count
            .map_or(0, |count| count.wrapping_sub(self.delivery_count));
        // Some senders count a delivery before they have written it, so only a drain is believed.
        if flow.drain && skipped <= self.credit {
            self.delivery_count = self.delivery_count.wrapping_add(skipped);
            self.credit -= skipped;
        }
    }

    fn begin_delivery(&mut self, transfer: &Transfer) -> Result<Incoming, Error> {
        if transfer.message_format.is_some_and(|format| format != 0) {
            return Err(error(
                AmqpError::NotImplemented,
                "Only the standard message format is supported.",
            ));
        }
        let no_credit = || {
            error(
                LinkError::TransferLimitExceeded,
                "The client sent a message without credit.",
            )
        };
        self.credit = self.credit.checked_sub(1).ok_or_else(no_credit)?;
        self.delivery_count = self.delivery_count.wrapping_add(1);
        Ok(Incoming {
            id: transfer
                .delivery_id
                .ok_or_else(|| illegal("a delivery without an id"))?,
            is_settled: false,
            transaction: None,
        })
    }
}

fn disposition(first: u32, last: u32, state: DeliveryState) -> Disposition {
    Disposition {
        role: Role::Receiver,
        first,
        last: Some(last),
        settled: true,
        state: Some(state),
        batchable: false,
    }
}

impl Output {
    pub(super) fn write_accepted(&mut self) {
        if let Some(AcceptedRun {
            channel,
            first,
            last,
        }) = self.accepted.take()
        {
            let run = disposition(first, last, DeliveryState::Accepted(Accepted {}));
            frame::write(&mut self.bytes, Layer::Amqp, channel, &run, 0);
        }
    }
}

impl<T> Endpoint<T> {
    pub(super) fn note_transfer(
        &mut self,
        channel: u16,
        transfer: Transfer,
        payload: BytesMut,
    ) -> Result<Event<T>, Error> {
        let session = self.session(channel);
        session.next_incoming_id = session.next_incoming_id.wrapping_add(1);
        let link = session.link(&transfer.handle)?;
        let LinkEnd::Receiver(receiver) =
            &mut self.links.get_mut(&link).expect("its handle is in use").end
        else {
            return Err(illegal("a message on a link on which it receives"));
        };
        let mut delivery = match receiver.current.take() {
            Some(current) if transfer.delivery_id.is_some_and(|id| id != current.id) => {
                return Err(illegal("a delivery inside another on the same link"));
            }
            Some(current) => current,
            None => receiver.begin_delivery(&transfer)?,
        };
        if transfer.aborted {
            return Ok(Event::Abort(link));
        }
        delivery.is_settled |= transfer.settled == Some(true);
        if let Some(DeliveryState::TransactionalState(state)) = transfer.state {
            delivery.transaction = Some(state.txn_id);
        }
        receiver.current = transfer.more.then(|| delivery.clone());
        Ok(Event::Transfer {
            link,
            delivery,
            payload,
            is_last: !transfer.more,
        })
    }

    /// Lets the peer send so many messages from now on.
    pub fn set_credit(&mut self, id: LinkId, credit: u32) {
        if let Some(LinkEnd::Receiver(receiver)) = self.links.get_mut(&id).map(|link| &mut link.end)
        {
            receiver.credit = credit;
            self.write_link_flow(id);
        }
    }

    /// Tells the peer what became of a delivery, unless it has settled that itself.
    pub fn settle(&mut self, id: LinkId, delivery: &Incoming, state: DeliveryState) {
        let Some(link) = self.links.get(&id).filter(|_| !delivery.is_settled) else {
            return;
        };
        let (channel, id) = (link.channel, delivery.id);
        match (&state, &mut self.output.accepted) {
            (DeliveryState::Accepted(_), Some(run))
                if run.channel == channel && run.last.checked_add(1) == Some(id) =>
            {
                run.last = id
            }
            (DeliveryState::Accepted(_), _) => {
                self.output.write_accepted();
                self.output.accepted = Some(AcceptedRun {
                    channel,
                    first: id,
                    last: id,
                });
            }
            _ => self.output.write(channel, &disposition(id, id, state), 0),
        }
    }
}
