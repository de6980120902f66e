//! Choosing messages of a queue, and replaying, moving or discarding them.

use keelmq_protocol::limits::MAX_REDRIVE;
use keelmq_protocol::{Listed, MessageId, MessageRef, Redrive, Refusal, Request, Response};

use crate::{Error, Queue};

/// A queue's messages by reference, in order. Unlike a browse it reads no message, and includes damaged ones.
#[derive(Debug)]
#[must_use = "a listing does nothing until it is read"]
pub struct Listing {
    queue: Queue,
    message_id: Option<MessageId>,
    /// Where the next page starts. None at the end.
    cursor: Option<u64>,
    page: std::vec::IntoIter<Listed>,
}

impl Listing {
    /// Goes in the order of arrival, whatever the priorities are. That is also the order within each key.
    pub fn oldest_first(mut self) -> Self {
        self.cursor = Some(keelmq_protocol::OLDEST_FIRST);
        self
    }

    /// Shows only the messages with this id.
    pub fn message_id(mut self, id: MessageId) -> Self {
        self.message_id = Some(id);
        self
    }

    /// The next message, or None at the end of the queue.
    pub async fn next_message(&mut self) -> Result<Option<Listed>, Error> {
        loop {
            if let Some(message) = self.page.next() {
                return Ok(Some(message));
            }
            let Some(after) = self.cursor else {
                return Ok(None);
            };
            let request = Request::List {
                handle: self.queue.handle.number,
                message_id: self.message_id,
                after,
            };
            match self.queue.shared().request(request)?.await? {
                (Response::Listed { messages, next }, _) => {
                    self.page = messages.into_iter();
                    self.cursor = next;
                }
                (other, _) => return Err(Error::unexpected(&other)),
            }
        }
    }
}

impl Queue {
    /// Lists the messages, to choose some for [`Self::redrive_listed`].
    pub fn list(&self) -> Listing {
        Listing {
            queue: self.clone(),
            message_id: None,
            cursor: Some(0),
            page: Vec::new().into_iter(),
        }
    }

    /// Replays, moves or discards messages from [`Self::list`], each one atomically. The result has
    /// an entry for each message: None if it was done, or else why the message stays.
    pub async fn redrive_listed(
        &self,
        messages: &[MessageRef],
        action: &Redrive,
    ) -> Result<Vec<Option<Refusal>>, Error> {
        self.redrive_in_groups(messages, action, |handle, messages, action| {
            Request::RedriveListed {
                handle,
                messages,
                action,
                dry_run: false,
            }
        })
        .await
    }

    /// Says what [`Self::redrive_listed`] would say for each message on its own, and changes nothing.
    pub async fn check_redrive_listed(
        &self,
        messages: &[MessageRef],
        action: &Redrive,
    ) -> Result<Vec<Option<Refusal>>, Error> {
        self.redrive_in_groups(messages, action, |handle, messages, action| {
            Request::RedriveListed {
                handle,
                messages,
                action,
                dry_run: true,
            }
        })
        .await
    }

    /// As [`Self::redrive_listed`], by message id. An id that dead letters for different queues share is refused
    /// with 9022, unless it is given once for each of them.
    pub async fn redrive(
        &self,
        ids: &[MessageId],
        action: &Redrive,
    ) -> Result<Vec<Option<Refusal>>, Error> {
        self.redrive_in_groups(ids, action, |handle, messages, action| Request::Redrive {
            handle,
            messages,
            action,
            dry_run: false,
        })
        .await
    }

    /// Says what [`Self::redrive`] would say for each message on its own, and changes nothing.
    pub async fn check_redrive(
        &self,
        ids: &[MessageId],
        action: &Redrive,
    ) -> Result<Vec<Option<Refusal>>, Error> {
        self.redrive_in_groups(ids, action, |handle, messages, action| Request::Redrive {
            handle,
            messages,
            action,
            dry_run: true,
        })
        .await
    }

    async fn redrive_in_groups<T: Clone>(
        &self,
        messages: &[T],
        action: &Redrive,
        request: impl Fn(u32, Vec<T>, Redrive) -> Request,
    ) -> Result<Vec<Option<Refusal>>, Error> {
        if let Some(address) = action.address() {
            address.check()?;
        }
        let mut all = Vec::new();
        for group in messages.chunks(MAX_REDRIVE) {
            match self
                .shared()
                .request(request(self.handle.number, group.to_vec(), action.clone()))?
                .await?
            {
                (Response::Redriven { refusals }, _) => all.extend(refusals),
                (other, _) => return Err(Error::unexpected(&other)),
            }
        }
        Ok(all)
    }
}
