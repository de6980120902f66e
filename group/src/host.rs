//! What a member needs of the machine that it runs on.

use std::io;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};

/// A connection to another member, which has proved that it holds the group's key.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + Sync> Stream for S {}

/// The network, the threads for disk work and the wall clock.
pub trait Host: Send + Sync {
    /// Connects to the member of this name.
    fn dial<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>>;

    /// Runs a job that may block, and returns when it has ended.
    fn run(&self, job: Box<dyn FnOnce() + Send>) -> BoxFuture<'_, ()>;

    /// Microseconds since 1970.
    fn wall_time(&self) -> u64;
}

impl dyn Host {
    /// [`Host::run`] for a job with a result.
    pub(crate) async fn blocking<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.run(Box::new(move || _ = sender.send(job()))).await;
        match receiver.await {
            Ok(result) => result,
            // The runtime is shutting down, and will drop this task.
            Err(_) => std::future::pending().await,
        }
    }
}
