//! The task that takes a member's writes to its disk, one after another.
//!
//! Invariant: nobody hears that a write is done before it and all earlier ones are durable. After a failed write
//! nothing more is written, and the member stops.

use std::sync::Arc;
use std::time::Duration;

use keelmq_storage::{EncodedFrame, Error, MemberLog, Opened, Outline};
use openraft::storage::IOFlushed;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::{Store, split};
use crate::raft::Types;

/// After so long without a frame, a closing frame shows the last one as synced, as in a single broker.
const CLOSE_AFTER: Duration = Duration::from_millis(50);

pub enum Write {
    Frames(Vec<EncodedFrame>),
    /// Tells openraft that the entries before it are durable.
    Flushed(IOFlushed<Types>),
    State(Vec<u8>, Option<oneshot::Sender<()>>),
    Cut {
        state: Vec<u8>,
        last_frame: u64,
        done: oneshot::Sender<()>,
    },
    Install {
        state: Vec<u8>,
        outline: Outline,
        done: oneshot::Sender<()>,
    },
    /// Writes a closing frame, and ends the task.
    Close(oneshot::Sender<()>),
}

pub struct Writer {
    store: Arc<Store>,
    /// None while a write has it.
    log: Option<MemberLog>,
    queue: mpsc::UnboundedReceiver<Write>,
    /// A write that was taken from the queue, and could not join the frames before it.
    next: Option<Write>,
    is_closed: bool,
}

impl Writer {
    pub fn new(store: Arc<Store>, log: MemberLog, queue: mpsc::UnboundedReceiver<Write>) -> Self {
        Self {
            store,
            log: Some(log),
            queue,
            next: None,
            is_closed: true,
        }
    }

    pub async fn run(mut self) {
        if let Err(error) = self.write_all().await {
            self.store.fail(error.into());
        }
    }

    async fn write_all(&mut self) -> Result<(), Error> {
        while let Some(write) = self.next_write().await? {
            match write {
                Write::Frames(frames) => self.append(frames).await?,
                Write::Flushed(callback) => callback.io_completed(Ok(())),
                Write::State(state, done) => {
                    self.with_log(|log| log.save(state)).await?;
                    if let Some(done) = done {
                        _ = done.send(());
                    }
                }
                Write::Cut {
                    state,
                    last_frame,
                    done,
                } => {
                    let frames = self.store.lock().frames.clone().ok_or(Error::Closed)?;
                    self.reopen(move |log| log.cut(state, &frames.read_one(last_frame)?))
                        .await?;
                    _ = done.send(());
                }
                Write::Install {
                    state,
                    outline,
                    done,
                } => {
                    self.reopen(move |log| log.install(state, outline)).await?;
                    _ = done.send(());
                }
                Write::Close(done) => {
                    self.with_log(MemberLog::close).await?;
                    _ = done.send(());
                    break;
                }
            }
        }
        Ok(())
    }

    async fn next_write(&mut self) -> Result<Option<Write>, Error> {
        if let Some(write) = self.next.take() {
            return Ok(Some(write));
        }
        if !self.is_closed {
            if let Ok(write) = tokio::time::timeout(CLOSE_AFTER, self.queue.recv()).await {
                return Ok(write);
            }
            self.with_log(MemberLog::close).await?;
            self.is_closed = true;
        }
        Ok(self.queue.recv().await)
    }

    /// Writes these frames together with all that wait directly behind them.
    async fn append(&mut self, mut frames: Vec<EncodedFrame>) -> Result<(), Error> {
        let mut callbacks = Vec::new();
        while self.next.is_none()
            && let Ok(write) = self.queue.try_recv()
        {
            match write {
                Write::Frames(more) => frames.extend(more),
                Write::Flushed(callback) => callbacks.push(callback),
                other => self.next = Some(other),
            }
        }
        self.with_log(move |log| log.append(&frames)).await?;
        self.is_closed = false;
        for callback in callbacks {
            callback.io_completed(Ok(()));
        }
        Ok(())
    }

    async fn reopen(
        &mut self,
        change: impl FnOnce(&mut MemberLog) -> Result<Option<Opened>, Error> + Send + 'static,
    ) -> Result<(), Error> {
        let store = Arc::clone(&self.store);
        let mut manager = store.manager.lock().await;
        store.last_spare.send_replace(0);
        let (frames, new_manager) = split(self.with_log(change).await?);
        *manager = new_manager;
        let state = &mut *store.lock();
        state.frames = frames;
        state.generation += 1;
        Ok(())
    }

    async fn with_log<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut MemberLog) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let mut log = self.log.take().ok_or(Error::Closed)?;
        self.store.lock().writing_since = Some(Instant::now());
        let job = move || work(&mut log).map(|result| (log, result));
        let (log, result) = self.store.host.blocking(job).await?;
        self.store.lock().writing_since = None;
        self.store.durable.send_replace(log.end());
        self.log = Some(log);
        Ok(result)
    }
}

impl Store {
    /// Returns once all that was queued is durable, and the log is closed.
    pub async fn close(&self) -> std::io::Result<()> {
        self.save(|_| {}).await?;
        let closed = self.queue(&mut self.lock(), Write::Close);
        closed.await
    }
}
