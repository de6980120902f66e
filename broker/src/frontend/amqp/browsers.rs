//! Links on which a client looks at a queue. Each shows the messages once, in order, and then has no more.

use keelmq_amqp::LinkId;
use keelmq_amqp::types::definitions::SenderSettleMode;
use keelmq_amqp::types::messaging::Source;
use keelmq_amqp::types::performatives::Attach;
use keelmq_protocol::MessageStanding;

use super::bridge::Context;
use super::calls::Awaited;
use super::consumers::Delivered;
use super::source::Request;
use crate::engine::{Bodies, Browse, Operation, Reply};

pub struct Browser {
    id: LinkId,
    /// The source of the broker's attach, until that is sent.
    answer: Option<Box<Source>>,
    /// Where the next page starts. None at the end of the queue.
    cursor: Option<u64>,
    awaits_page: bool,
    /// Whether the client asked for unsettled deliveries. Their outcomes are ignored, since they are only copies.
    is_unsettled: bool,
}

impl Browser {
    pub fn attach(context: &mut Context, id: LinkId, attach: &Attach, request: Request) -> Self {
        context.calls.notify(Operation::Open {
            handle: id.0,
            target: request.target,
        });
        let mut browser = Self {
            id,
            answer: Some(Box::new(request.answer)),
            cursor: Some(0),
            awaits_page: false,
            is_unsettled: attach.snd_settle_mode == SenderSettleMode::Unsettled,
        };
        // A page behind the last message is empty, and shows whether the queue exists and may be browsed.
        browser.ask_for_page(context, u64::MAX, 1);
        browser
    }

    fn ask_for_page(&mut self, context: &mut Context, after: u64, count: u32) {
        let page = Browse {
            handle: self.id.0,
            selector: Default::default(),
            after,
            count,
            bodies: Bodies::Whole,
        };
        context
            .calls
            .call(Operation::Browse(page), Awaited::Page(self.id));
        self.awaits_page = true;
    }

    pub fn handle_reply(&mut self, context: &mut Context, reply: &Reply) {
        self.awaits_page = false;
        if let Some(source) = self.answer.take() {
            context
                .endpoint
                .attach(self.id, |answer| answer.source = Some(source));
        } else if let Reply::BrowseEnd { next } = reply {
            self.cursor = *next;
        }
        self.ask(context);
    }

    /// Asks for as many messages as the link has credit for.
    pub fn ask(&mut self, context: &mut Context) {
        match (self.cursor, context.endpoint.credit(self.id)) {
            _ if self.awaits_page => {}
            (Some(after), credit @ 1..) => self.ask_for_page(context, after, credit),
            _ => context.endpoint.end_drain(self.id),
        }
    }

    /// Returns false for a message whose delay is not over, which JMS hides from a browser.
    pub fn begin_delivery(&self, context: &mut Context, standing: MessageStanding) -> bool {
        let is_shown = standing != MessageStanding::Delayed;
        if is_shown {
            context
                .endpoint
                .begin_delivery(self.id, self.is_unsettled.then_some(Delivered::COPY));
        }
        is_shown
    }
}
