//! One connection, shared by its clones.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use keelmq_protocol::limits::MAX_SCRIPT;
use keelmq_protocol::{
    Address, HeldLog, MessageId, Outcome, OutputFormat, PutTarget, Reason, Refusal, Request,
    Response, RouteStep,
};
use tokio::sync::OnceCell;

use crate::shared::Shared;
use crate::{Error, Message, Receipt};

/// A connection to a broker. Clone it freely: the clones share one socket, and do not wait for each other.
///
/// The connection closes when the last clone, queue, consumer, delivery and unit of work is dropped.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<Owner>);

pub(crate) struct Owner {
    pub shared: Arc<Shared>,
    /// The last number that was given to a handle or a unit of work.
    last_number: AtomicU64,
    pub reply_queue: OnceCell<String>,
}

fn closed() -> Refusal {
    Refusal::new(
        Reason::HCONN_ERROR,
        "This client was closed. Connect again.",
    )
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.with_state(|state| {
            state.notify_settled(1);
            state.notify(&Request::Goodbye {});
            state.ended.get_or_insert_with(closed);
        });
    }
}

/// What an MQSC script printed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "a command that fails is no `Err`: look at `outcome`"]
pub struct MqscOutput {
    /// The worst outcome among its commands.
    pub outcome: Outcome,
    /// Whole lines.
    pub text: String,
}

impl Client {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self(Arc::new(Owner {
            shared,
            last_number: AtomicU64::new(0),
            reply_queue: OnceCell::new(),
        }))
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    pub(crate) fn next_number(&self) -> u64 {
        self.0.last_number.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// The name of the queue manager.
    pub fn qmgr(&self) -> &str {
        &self.shared().qmgr
    }

    /// Puts one message without opening its queue first.
    pub async fn put(
        &self,
        queue: impl Into<Address>,
        message: impl Into<Message>,
    ) -> Result<MessageId, Error> {
        self.send(PutTarget::Address(queue.into()), None, message.into())
            .await?
            .await
    }

    /// Waits for room on the connection, and then sends.
    pub(crate) async fn send(
        &self,
        target: PutTarget,
        unit: Option<u64>,
        message: Message,
    ) -> Result<Receipt, Error> {
        let put = self.shared().prepare_put(message).await?;
        self.shared()
            .with_state(|state| put.send(state, target, unit))
    }

    /// Runs MQSC commands, and goes on after one that fails. Only an administrator may, unless authority records give
    /// the user the rights that each command needs.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), keelmq_client::Error> {
    /// # let broker = keelmq::ScratchBroker::with("");
    /// # let socket = broker.socket().display();
    /// let admin = keelmq_client::connect(format!("unix:{socket}")).await?;
    /// let output = admin.mqsc("DEFINE QLOCAL(ORDERS)\nDISPLAY QLOCAL(ORDERS) CURDEPTH").await?;
    /// assert_eq!(output.outcome, keelmq_client::Outcome::Done);
    /// assert!(output.text.contains("CURDEPTH(0)"));
    /// # Ok(()) }
    /// ```
    pub async fn mqsc(&self, script: &str) -> Result<MqscOutput, Error> {
        self.mqsc_with(script, OutputFormat::Text, 1).await
    }

    /// As [`Self::mqsc`], in a chosen format. Errors count the script's lines from `first_line`.
    pub async fn mqsc_with(
        &self,
        script: &str,
        format: OutputFormat,
        first_line: u32,
    ) -> Result<MqscOutput, Error> {
        if script.len() > MAX_SCRIPT as usize {
            let text = format!(
                "The script has {} bytes, and one call takes {MAX_SCRIPT}. Send it in several.",
                script.len()
            );
            return Err(Refusal::new(Reason::LIMIT_REACHED, text).into());
        }
        let request = Request::Command { format, first_line };
        let body = Bytes::copy_from_slice(script.as_bytes());
        match self
            .shared()
            .with_state(|state| state.request(request, body, None))?
            .await?
        {
            (Response::Output { outcome }, text) => Ok(MqscOutput {
                outcome,
                text: String::from_utf8_lossy(&text).into_owned(),
            }),
            (other, _) => Err(Error::unexpected(&other)),
        }
    }

    /// The broker's metrics and findings, as the JSON of `keelmq status --json`.
    pub async fn status(&self) -> Result<String, Error> {
        match self.shared().request(Request::Status {})?.await? {
            (Response::Output { .. }, json) => Ok(String::from_utf8_lossy(&json).into_owned()),
            (other, _) => Err(Error::unexpected(&other)),
        }
    }

    /// Lists the objects that a message for `queue` passes, on this broker and beyond, with their
    /// limits. It sends no message, and works even if a channel on the route is stopped.
    pub async fn route(&self, queue: impl Into<Address>) -> Result<Vec<RouteStep>, Error> {
        let address = queue.into();
        address.check()?;
        match self.shared().request(Request::Route { address })?.await? {
            (Response::Traced { steps }, _) => Ok(steps),
            (other, _) => Err(Error::unexpected(&other)),
        }
    }

    /// Stops the broker from freeing the files of its log, so that a backup can copy them. Only an
    /// administrator may. The hold ends with [`Self::release_log`], or with the connection.
    ///
    /// The result names the log's folder on the broker's host, and the part of the log that holds
    /// every confirmed message. `keelmq backup` copies that part with `keelmq_storage::back_up`.
    pub async fn hold_log(&self) -> Result<HeldLog, Error> {
        match self.shared().request(Request::HoldLog {})?.await? {
            (Response::LogHeld { log }, _) => Ok(log),
            (other, _) => Err(Error::unexpected(&other)),
        }
    }

    /// Ends the hold of [`Self::hold_log`]. An error means that the broker had to end the hold
    /// early, so discard any copy that was made under it.
    pub async fn release_log(&self) -> Result<(), Error> {
        self.shared().request(Request::ReleaseLog {})?.done().await
    }

    /// Closes the connection for every clone, once the broker has answered all that was sent.
    /// Open units of work roll back, and held messages return to their queues.
    pub async fn close(&self) -> Result<(), Error> {
        let mut goodbye = self.shared().with_state(|state| {
            state.notify_settled(1);
            let goodbye = state.request(Request::Goodbye {}, Bytes::new(), None);
            state.ended.get_or_insert_with(closed);
            goodbye
        })?;
        goodbye.done().await
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client")
            .field("qmgr", &self.qmgr())
            .finish_non_exhaustive()
    }
}
