//! Request and reply in one call.
//!
//! A client has one temporary reply queue, made at its first request. The driver consumes it, and
//! discards a reply that comes too late, so that such replies never fill the queue.

use std::time::Duration;

use keelmq_protocol::{CorrelId, Quoted, Reason, Refusal, Request, Response};
use tokio::sync::oneshot;

use crate::queue::DEFAULT_MODEL;
use crate::shared::{Shared, runtime_shut_down};
use crate::waiter::Waiter;
use crate::{Client, Error, Message, Queue, Received};

const REPLY_CREDIT_MESSAGES: u32 = 1024;
const REPLY_CREDIT_BYTES: u64 = 16 << 20;

impl Queue {
    /// Puts a request, and waits for the reply whose correlation id is the request's id.
    ///
    /// The reply travels through a temporary queue, so it is not persistent. `timeout` starts once
    /// the request is stored. Requests that wait at the same time cannot share a [`Message::sender_id`].
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), keelmq_client::Error> {
    /// # use std::time::Duration;
    /// # let broker = keelmq::ScratchBroker::with("DEFINE QLOCAL(PRICES)");
    /// # let prices = keelmq_client::connect(broker.address()).await?.queue("PRICES").await?;
    /// let mut service = prices.consume().await?;
    /// tokio::spawn(async move {
    ///     let question = service.receive().await?;
    ///     question.reply("42").await?;
    ///     question.ack().await
    /// });
    ///
    /// let answer = prices.request("item 7", Duration::from_secs(5)).await?;
    /// assert_eq!(answer.body(), "42");
    /// # Ok(()) }
    /// ```
    pub async fn request(
        &self,
        message: impl Into<Message>,
        timeout: Duration,
    ) -> Result<Received, Error> {
        let client = self.client();
        let shared = self.shared();
        let reply_queue = client
            .0
            .reply_queue
            .get_or_try_init(|| make_reply_queue(client))
            .await?;
        let message = message.into().reply_to(reply_queue);
        let sender_id = message.descriptor.extension.sender_id();
        let put = shared.prepare_put(message).await?;
        let (requester, reply) = oneshot::channel();
        let (stored, mut awaited) = shared.with_state(|state| {
            if let Some(why) = &state.replies_ended {
                return Err(why.clone().into());
            }
            if let Some(id) = sender_id.as_ref().filter(|id| state.requesters.contains_key(id)) {
                let text = format!(
                    "Another request with the sender's id {} still waits for its reply. Give each request an id of its own.",
                    Quoted(&id.to_string())
                );
                return Err(Refusal::new(Reason::OBJECT_IN_USE, text).into());
            }
            let stored = put.send(state, self.target(None), None)?;
            let id = sender_id.unwrap_or(stored.id().into());
            state.requesters.insert(id.clone(), requester);
            Ok::<_, Error>((stored, AwaitedReply { shared, id, reply }))
        })?;
        stored.await?;
        match tokio::time::timeout(timeout, &mut awaited.reply).await {
            Ok(reply) => reply.map_err(|_| {
                let state = shared.state.lock();
                Error::OutcomeUnknown(
                    state
                        .ended
                        .clone()
                        .or(state.replies_ended.clone())
                        .unwrap_or_else(runtime_shut_down),
                )
            }),
            Err(_) => Err(Error::NoReply(timeout)),
        }
    }
}

/// Makes the reply queue, starts its consumer and returns its name. It keeps a bare handle, because
/// a [`Queue`] stored in the client would keep that client alive for ever.
async fn make_reply_queue(client: &Client) -> Result<String, Error> {
    let shared = client.shared();
    let handle = client.next_number() as u32;
    let opened = shared.request(Request::Open {
        handle,
        address: DEFAULT_MODEL.into(),
        dynamic_name: Some("REPLY.*".into()),
        producer: false,
        last_stored: 0,
    })?;
    let mut close_guard = CloseOnDrop {
        shared,
        handle: Some((handle, opened.number)),
    };
    let name = match opened.await? {
        (Response::Opened { name, .. }, _) => name,
        (other, _) => return Err(Error::unexpected(&other)),
    };
    let consume = Request::Consume {
        handle,
        messages: REPLY_CREDIT_MESSAGES,
        bytes: REPLY_CREDIT_BYTES,
        paced: true,
        replaces: None,
    };
    shared.with_state(|state| state.send(Waiter::Replies(consume)))?;
    close_guard.handle = None;
    Ok(name)
}

struct CloseOnDrop<'a> {
    shared: &'a Shared,
    /// The handle, and the number of the request that opens it.
    handle: Option<(u32, u64)>,
}

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        if let Some((handle, opening)) = self.handle {
            self.shared
                .with_state(|state| state.close_handle(handle, opening));
        }
    }
}

/// Dropping it makes the driver discard the reply.
struct AwaitedReply<'a> {
    shared: &'a Shared,
    id: CorrelId,
    reply: oneshot::Receiver<Received>,
}

impl Drop for AwaitedReply<'_> {
    fn drop(&mut self) {
        self.reply.close();
        let requesters = &mut self.shared.state.lock().requesters;
        // Once the reply has come, a later request may be using the same id.
        if requesters
            .get(&self.id)
            .is_some_and(oneshot::Sender::is_closed)
        {
            requesters.remove(&self.id);
        }
    }
}
