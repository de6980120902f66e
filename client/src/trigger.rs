//! What a trigger monitor needs, besides a consumer on its initiation queue.

use keelmq_protocol::{Address, Launch, Request, Response};

use crate::{Delivery, Error, Queue};

impl Delivery {
    /// For a trigger monitor: asks which PROCESS to run for this trigger message. Hold the message
    /// until the worker ends. Then `ack` it, or `reject` it with the failure.
    ///
    /// None means that the worker is not needed any more. A message that the broker did not write gives
    /// [`crate::Reason::NOT_A_TRIGGER`].
    pub async fn launch(&self) -> Result<Option<Launch>, Error> {
        match self
            .client
            .shared()
            .request(Request::Launch {
                delivery: self.number(),
            })?
            .await
        {
            Ok((Response::Run { launch }, _)) => Ok(Some(*launch)),
            Ok((other, _)) => Err(Error::unexpected(&other)),
            Err(error) if error.reason() == crate::Reason::NO_MSG_AVAILABLE => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Queue {
    /// For a trigger monitor that has reconnected: tells the broker that a worker for `queue` is
    /// still running, so that the broker does not trigger another in its place.
    ///
    /// Call it on the initiation queue, once for each worker, before consuming. Settle the returned
    /// trigger message as described at [`Delivery::launch`].
    pub async fn adopt_worker(&self, queue: &str) -> Result<Delivery, Error> {
        Address {
            queue: queue.to_owned(),
            qmgr: None,
        }
        .check()?;
        let request = Request::Adopt {
            handle: self.handle.number,
            queue: queue.to_owned(),
        };
        let (response, body) = self.shared().request(request)?.await?;
        Delivery::from_response(self.client(), response, body)
    }
}
