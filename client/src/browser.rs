//! Reading a queue without changing it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use keelmq_protocol::limits::MAX_BROWSE;
use keelmq_protocol::{CorrelId, MessageId, MessageStanding, Request, Response, Selector};

use crate::shared::{ResponseStream, runtime_shut_down};
use crate::{Error, Queue, Received};

/// A copy of a message that is still on its queue. It dereferences to [`Received`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Browsed {
    message: Received,
    standing: MessageStanding,
}

impl Browsed {
    /// Whether a client had got it, and not yet settled it.
    pub fn is_held(&self) -> bool {
        self.standing == MessageStanding::Held
    }

    /// Whether a get could take it, and if not, why.
    pub fn standing(&self) -> MessageStanding {
        self.standing
    }
}

impl std::ops::Deref for Browsed {
    type Target = Received;

    fn deref(&self) -> &Received {
        &self.message
    }
}

/// A [`Stream`] of a queue's messages, which ends with the queue. Uncommitted puts are not among them.
#[derive(Debug)]
#[must_use = "a browser does nothing until it is read"]
pub struct Browser {
    queue: Queue,
    selector: Selector,
    bodies: bool,
    /// Where the next page starts. None at the end.
    cursor: Option<u64>,
    /// The page that is being read, with the cursor at which it started.
    page: Option<(u64, ResponseStream)>,
    /// The ids that this page has yielded. If a lost connection restarts the page, they are
    /// skipped.
    shown: Vec<MessageId>,
    to_skip: Vec<MessageId>,
}

impl Browser {
    pub(crate) fn new(queue: Queue) -> Self {
        Self {
            queue,
            selector: Selector::default(),
            bodies: true,
            cursor: Some(0),
            page: None,
            shown: Vec::new(),
            to_skip: Vec::new(),
        }
    }

    /// Goes in the order of arrival, whatever the priorities are. That is also the order within each key.
    pub fn oldest_first(mut self) -> Self {
        self.cursor = Some(keelmq_protocol::OLDEST_FIRST);
        self
    }

    /// Shows only the message with this id.
    pub fn message_id(mut self, id: MessageId) -> Self {
        self.selector.message_id = Some(id);
        self
    }

    /// Shows only messages with this correlation id.
    pub fn correl_id(mut self, id: impl Into<CorrelId>) -> Self {
        self.selector.correl_id = Some(id.into());
        self
    }

    /// Leaves every body empty, for a quick look at descriptors.
    pub fn without_bodies(mut self) -> Self {
        self.bodies = false;
        self
    }

    /// The next message, or None at the end of the queue.
    pub async fn next_message(&mut self) -> Result<Option<Browsed>, Error> {
        std::future::poll_fn(|context| self.poll_message(context)).await
    }

    fn poll_message(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Browsed>, Error>> {
        loop {
            let Some((start, page)) = &mut self.page else {
                let Some(after) = self.cursor.take() else {
                    return Poll::Ready(Ok(None));
                };
                if let Some(id) = &self.selector.correl_id {
                    id.check()?;
                }
                let request = Request::Browse {
                    handle: self.queue.handle.number,
                    selector: self.selector.clone(),
                    after,
                    count: MAX_BROWSE,
                    bodies: self.bodies,
                };
                self.page = Some((after, self.queue.shared().subscribe(request)?));
                continue;
            };
            let answer = ready!(page.answers.poll_recv(context));
            if answer.is_none() && page.was_disconnected(self.queue.shared())? {
                self.to_skip.append(&mut self.shown);
                self.cursor = Some(*start);
                self.page = None;
                continue;
            }
            if let Some(Ok((
                Response::Browsed {
                    standing,
                    stamp,
                    descriptor,
                },
                body,
            ))) = answer
            {
                self.shown.push(stamp.id);
                // Copies of a publication share an id, so each one that was shown is skipped once.
                if let Some(index) = self.to_skip.iter().position(|id| *id == stamp.id) {
                    self.to_skip.swap_remove(index);
                    continue;
                }
                return Poll::Ready(Ok(Some(Browsed {
                    message: Received {
                        stamp,
                        descriptor,
                        body,
                    },
                    standing,
                })));
            }
            self.page = None;
            match answer.ok_or_else(|| Error::Disconnected(runtime_shut_down()))?? {
                (Response::BrowseEnd { next }, _) => {
                    self.cursor = next;
                    self.shown.clear();
                    self.to_skip.clear();
                }
                (other, _) => return Poll::Ready(Err(Error::unexpected(&other))),
            }
        }
    }
}

impl Stream for Browser {
    type Item = Result<Browsed, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_message(context).map(Result::transpose)
    }
}

impl Queue {
    /// Reads the messages in their order of delivery, and leaves them on the queue.
    pub fn browse(&self) -> Browser {
        Browser::new(self.clone())
    }
}
