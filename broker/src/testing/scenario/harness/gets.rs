//! Gets, consumers, the ways to settle a delivery, and browsing.

use std::time::Duration;

use bytes::Bytes;
use keelmq_protocol::limits::{MAX_BROWSE, MAX_REDRIVE};
use keelmq_protocol::{
    DeadLetter, Depths, Listed, MessageId, MessageStanding, Reason, Redrive, Refusal, Request,
    Response, Selector, Stamp,
};

use crate::engine::{Consume, Credit, Flow, Operation};
use crate::testing::scenario::{Client, Scenario};

/// A message that a client has got.
#[derive(Debug)]
pub struct Held {
    holder: Client,
    pub delivery: u64,
    pub lease: Option<Duration>,
    /// Only an offer states it.
    pub expires_in: Option<Duration>,
    pub stamp: Stamp,
    pub body: String,
}

/// A message that stays on its queue.
#[derive(Debug)]
pub struct Browsed {
    pub standing: MessageStanding,
    pub stamp: Stamp,
    pub body: String,
}

impl Browsed {
    #[track_caller]
    pub fn dead_letter(&self) -> &DeadLetter {
        self.stamp
            .dead_letter
            .as_ref()
            .expect("it is a dead letter")
    }
}

/// A get that may wait, or a consumer.
#[derive(Debug, Clone, Copy)]
pub struct Reader {
    client: Client,
    pub number: u64,
}

impl Reader {
    #[track_caller]
    fn held(self, (response, body): (Response, Bytes)) -> Held {
        let expires_in = match &response {
            Response::Offer { expires_in_us, .. } => expires_in_us.map(Duration::from_micros),
            _ => None,
        };
        match response {
            Response::Delivery {
                delivery,
                lease_ms,
                stamp,
                ..
            }
            | Response::Offer {
                delivery,
                lease_ms,
                stamp,
                ..
            } => Held {
                expires_in,
                holder: self.client,
                delivery,
                lease: lease_ms.map(Duration::from_millis),
                stamp: *stamp,
                body: String::from_utf8_lossy(&body).into_owned(),
            },
            other => panic!("{other:?} came in place of a delivery"),
        }
    }
}

impl Scenario {
    /// Starts a get. Without `wait` it waits for ever.
    #[track_caller]
    pub fn send_get(&mut self, queue: &str, selector: Selector, wait: Option<Duration>) -> Reader {
        let request = Request::Get {
            handle: self.handle(queue),
            selector,
            wait_ms: wait.map(|wait| wait.as_millis() as u64),
        };
        Reader {
            client: self.client,
            number: self.send(request, ""),
        }
    }

    /// Starts a get of any message, which waits for ever.
    #[track_caller]
    pub fn start_waiting(&mut self, queue: &str) -> Reader {
        self.send_get(queue, Selector::default(), None)
    }

    /// Starts a consumer that fetches ahead, with credit for so many messages and bytes.
    pub fn consume_bytes(
        &mut self,
        queue: &str,
        messages: u32,
        bytes: u64,
    ) -> Result<Reader, Refusal> {
        let request = Request::Consume {
            handle: self.handle(queue),
            messages,
            bytes,
            paced: false,
            replaces: None,
        };
        let number = self.send(request, "");
        assert_eq!(self.response(number)?, Response::Done {});
        Ok(Reader {
            client: self.client,
            number,
        })
    }

    pub fn consume(&mut self, queue: &str, messages: u32) -> Result<Reader, Refusal> {
        self.consume_bytes(queue, messages, u64::MAX)
    }

    /// Starts a consumer as the AMQP front end does, with credit for 1,000 messages.
    pub fn consume_by_window(&mut self, queue: &str) -> Reader {
        let consume = Consume {
            handle: self.handle(queue),
            credit: Credit {
                messages: 1000,
                bytes: u64::MAX,
            },
            flow: Flow::Window {
                acknowledges_on_receipt: true,
            },
            replaces: None,
        };
        let number = self.submit(Operation::Consume(consume));
        assert_eq!(self.response(number), Ok(Response::Done {}));
        Reader {
            client: self.client,
            number,
        }
    }

    /// Starts a consumer that states its demand, and wants nothing yet.
    pub fn pull(&mut self, queue: &str) -> Reader {
        let request = Request::Pull {
            handle: self.handle(queue),
            bytes: u64::MAX,
            replaces: None,
        };
        let number = self.send(request, "");
        assert!(matches!(
            self.response(number),
            Ok(Response::Pulling { .. })
        ));
        Reader {
            client: self.client,
            number,
        }
    }

    pub fn demand(&mut self, consumer: Reader, waiting: u32, ahead: u32) {
        let request = Request::Demand {
            consumer: consumer.number,
            waiting,
            ahead,
        };
        self.by(consumer.client).call(request).unwrap();
    }

    /// The offers that have come since the last call.
    pub fn offers(&mut self, consumer: Reader) -> Vec<Held> {
        std::iter::from_fn(|| self.answer(consumer.number))
            .map(Result::unwrap)
            .filter(|(response, _)| !matches!(response, Response::Pace { .. }))
            .map(|offer| consumer.held(offer))
            .collect()
    }

    /// Reports that a handler takes the offer now.
    pub fn hand_over(&mut self, offer: &Held) {
        let deliveries = vec![(offer.delivery, 0)];
        self.by(offer.holder)
            .call(Request::Taken { deliveries })
            .unwrap();
    }

    /// The reader's next delivery, if it has come.
    #[track_caller]
    pub fn delivered(&mut self, reader: Reader) -> Option<Held> {
        let answer = self.answer(reader.number)?;
        Some(reader.held(answer.unwrap()))
    }

    /// Lets time pass until the moment of the reader's next delivery.
    #[track_caller]
    pub fn wait_for_delivery(&mut self, reader: Reader) -> Held {
        let answer = self.wait_for_answer(reader.number);
        reader.held(answer.unwrap())
    }

    /// Gets the next message, at the first moment at which there is one.
    #[track_caller]
    pub fn receive(&mut self, queue: &str) -> Held {
        let reader = self.start_waiting(queue);
        self.wait_for_delivery(reader)
    }

    /// A get that does not wait.
    #[track_caller]
    pub fn try_get(&mut self, queue: &str, selector: Selector) -> Result<Option<Held>, Refusal> {
        let reader = self.send_get(queue, selector, Some(Duration::ZERO));
        match self.answer(reader.number).expect("the get is answered") {
            Ok(answer) => Ok(Some(reader.held(answer))),
            Err(refusal) if refusal.reason == Reason::NO_MSG_AVAILABLE => Ok(None),
            Err(refusal) => Err(refusal),
        }
    }

    #[track_caller]
    pub fn get(&mut self, queue: &str) -> Option<Held> {
        self.try_get(queue, Selector::default()).unwrap()
    }

    /// Gets the next message, and acknowledges it in a unit of work.
    #[track_caller]
    pub fn get_in_unit(&mut self, queue: &str, unit: u64) -> Result<Held, Refusal> {
        let held = self.get(queue).expect("a message is ready");
        self.call(Request::Ack {
            delivery: held.delivery,
            unit: Some(unit),
        })?;
        Ok(held)
    }

    /// Gets and acknowledges the next message, and returns its body.
    #[track_caller]
    pub fn take(&mut self, queue: &str) -> Option<String> {
        let held = self.get(queue)?;
        self.ack(&held).unwrap();
        Some(held.body)
    }

    pub fn drain(&mut self, queue: &str) -> Vec<String> {
        std::iter::from_fn(|| self.take(queue)).collect()
    }

    pub fn ack(&mut self, held: &Held) -> Result<Response, Refusal> {
        self.by(held.holder).call(Request::Ack {
            delivery: held.delivery,
            unit: None,
        })
    }

    pub fn back_out(&mut self, held: &Held) -> Result<Response, Refusal> {
        self.by(held.holder).call(Request::Return {
            delivery: held.delivery,
            counted: true,
            error: None,
        })
    }

    /// Without `delay`, the queue's backoff decides.
    pub fn retry(
        &mut self,
        held: &Held,
        delay: Option<Duration>,
        error: &str,
    ) -> Result<Response, Refusal> {
        self.by(held.holder).call(Request::Retry {
            delivery: held.delivery,
            delay_ms: delay.map(|delay| delay.as_millis() as u64),
            error: Some(error.to_owned()),
        })
    }

    pub fn reject(&mut self, held: &Held, error: &str) -> Result<Response, Refusal> {
        self.by(held.holder).call(Request::Reject {
            delivery: held.delivery,
            error: error.to_owned(),
        })
    }

    pub fn extend_lease(&mut self, held: &Held, length: Duration) -> Result<Response, Refusal> {
        self.by(held.holder).call(Request::Extend {
            delivery: held.delivery,
            lease_ms: Some(length.as_millis() as u64),
        })
    }

    #[track_caller]
    pub fn reject_next(&mut self, queue: &str) {
        let held = self.get(queue).expect("a message is ready");
        self.reject(&held, "bad").unwrap();
    }

    #[track_caller]
    pub fn back_out_next(&mut self, queue: &str) {
        let held = self.get(queue).expect("a message is ready");
        self.back_out(&held).unwrap();
    }

    pub fn try_browse(&mut self, queue: &str, selector: Selector) -> Result<Vec<Browsed>, Refusal> {
        let mut messages = Vec::new();
        let mut cursor = Some(0);
        while let Some(after) = cursor {
            let request = Request::Browse {
                handle: self.handle(queue),
                selector: selector.clone(),
                after,
                count: MAX_BROWSE,
                bodies: true,
            };
            let number = self.send(request, "");
            cursor = loop {
                match self.answer(number).expect("the browse is answered")? {
                    (
                        Response::Browsed {
                            standing, stamp, ..
                        },
                        body,
                    ) => messages.push(Browsed {
                        standing,
                        stamp: *stamp,
                        body: String::from_utf8_lossy(&body).into_owned(),
                    }),
                    (Response::BrowseEnd { next }, _) => break next,
                    other => panic!("a browse is answered by {other:?}"),
                }
            };
        }
        Ok(messages)
    }

    #[track_caller]
    pub fn browse(&mut self, queue: &str) -> Vec<Browsed> {
        self.try_browse(queue, Selector::default()).unwrap()
    }

    /// Browses a queue that must have exactly one message.
    #[track_caller]
    pub fn only_message(&mut self, queue: &str) -> Browsed {
        let mut messages = self.browse(queue);
        assert_eq!(messages.len(), 1, "{messages:?}");
        messages.remove(0)
    }

    #[track_caller]
    pub fn bodies(&mut self, queue: &str) -> Vec<String> {
        let messages = self.browse(queue).into_iter();
        messages.map(|message| message.body).collect()
    }

    pub fn backout_counts(&mut self, queue: &str) -> Vec<u32> {
        let messages = self.browse(queue).into_iter();
        messages
            .map(|message| message.stamp.backout_count)
            .collect()
    }

    pub fn depths(&mut self, queue: &str) -> Depths {
        let handle = self.handle(queue);
        match self.call(Request::Count { handle }) {
            Ok(Response::Counted { depths }) => depths,
            other => panic!("a count is answered by {other:?}"),
        }
    }

    pub fn list(&mut self, queue: &str, message_id: Option<MessageId>) -> Vec<Listed> {
        let mut listed = Vec::new();
        let mut cursor = Some(0);
        while let Some(after) = cursor {
            let request = Request::List {
                handle: self.handle(queue),
                message_id,
                after,
            };
            match self.call(request) {
                Ok(Response::Listed { messages, next }) => {
                    listed.extend(messages);
                    cursor = next;
                }
                other => panic!("a listing is answered by {other:?}"),
            }
        }
        listed
    }

    /// Replays or discards all the queue's dead letters and parked messages, as the command line does.
    #[track_caller]
    pub fn redrive_all(&mut self, queue: &str, action: Redrive) {
        let mut failed = self.list(queue, None);
        failed.retain(|listed| {
            listed.dead_letter.is_some() || listed.standing == MessageStanding::Parked
        });
        for group in failed.chunks(MAX_REDRIVE) {
            let request = Request::RedriveListed {
                handle: self.handle(queue),
                messages: group.iter().map(|listed| listed.message).collect(),
                action: action.clone(),
                dry_run: false,
            };
            let refusals = vec![None; group.len()];
            assert_eq!(self.call(request), Ok(Response::Redriven { refusals }));
        }
    }
}
