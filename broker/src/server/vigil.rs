//! Keeps the network thread awake around a quick sync.
//!
//! Waking an idle core costs a good part of such a sync, and a client that waits for each put would pay that
//! twice: for its answer, and for its next request. An idle broker, or one on a slow disk, never spins.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// From the start of a write. It covers a quick sync and the client's next request.
pub const LENGTH: Duration = Duration::from_micros(500);

pub struct Vigil {
    origin: Instant,
    /// In microseconds from the origin.
    until: AtomicU64,
    begun: Notify,
}

impl Vigil {
    pub fn new() -> Self {
        Self { origin: Instant::now(), until: AtomicU64::new(0), begun: Notify::new() }
    }

    pub fn begin(&self) {
        self.until.store((self.origin.elapsed() + LENGTH).as_micros() as u64, Ordering::Relaxed);
        self.begun.notify_one();
    }

    /// While a task is ready, the runtime polls its sockets and does not sleep. Other threads and tasks go first.
    pub async fn keep(&self) {
        loop {
            self.begun.notified().await;
            while self.origin.elapsed() < Duration::from_micros(self.until.load(Ordering::Relaxed)) {
                std::thread::yield_now();
                tokio::task::yield_now().await;
            }
        }
    }
}
