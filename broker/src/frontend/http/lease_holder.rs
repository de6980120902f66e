//! The tasks that hold leased messages between requests.
//!
//! Invariant: a lease is a delivery that a task holds. However that task ends, the message is not lost.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{Reason, Refusal};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::failure::Failure;
use super::requester::Requester;
use crate::engine::{Operation, Settlement};
use crate::server::limits::ConnectionPermit;

/// What a later request asks of a lease.
pub enum LeaseCommand {
    Settle(Settlement),
    /// `None` repeats the last length.
    Extend(Option<Duration>),
}

type Request = (LeaseCommand, oneshot::Sender<Result<(), Failure>>);

pub struct Lease {
    pub requester: Requester,
    pub delivery: u64,
    pub length: Duration,
    /// A lease outlives its request, so it counts as a connection of its own. That bounds their number.
    pub permit: ConnectionPermit,
}

/// The running leases, by token.
#[derive(Default)]
pub struct Leases(Arc<Mutex<HashMap<String, mpsc::Sender<Request>>>>);

impl Leases {
    /// Returns the lease's token, and the task that holds it, for the caller to spawn.
    pub fn add(&self, mut lease: Lease) -> (String, impl Future<Output = ()> + use<>) {
        let token = random_token();
        let (sender, requests) = mpsc::channel(1);
        self.0.lock().insert(token.clone(), sender);
        let leases = Arc::clone(&self.0);
        let key = token.clone();
        let holding = async move {
            lease.hold(requests).await;
            leases.lock().remove(&key);
            drop(lease.permit);
        };
        (token, holding)
    }

    pub fn find(&self, token: &str) -> Result<Holder, Refusal> {
        let requests = self.0.lock().get(token).cloned();
        requests.map(Holder).ok_or_else(lease_lost)
    }
}

/// Reaches the task that holds one lease.
pub struct Holder(mpsc::Sender<Request>);

impl Holder {
    pub async fn send(&self, command: LeaseCommand) -> Result<(), Failure> {
        let (sender, result) = oneshot::channel();
        self.0
            .send((command, sender))
            .await
            .map_err(|_| lease_lost())?;
        result.await.map_err(|_| lease_lost())?
    }
}

impl Lease {
    async fn hold(&mut self, mut requests: mpsc::Receiver<Request>) {
        let mut is_held = self.renew().await.is_ok();
        while is_held {
            let request = tokio::select! {
                request = tokio::time::timeout(self.length, requests.recv()) => request,
                () = self.requester.closed() => return,
            };
            match request {
                Ok(Some((LeaseCommand::Extend(length), sender))) => {
                    self.length = length.unwrap_or(self.length);
                    let renewed = self.renew().await;
                    is_held = renewed.is_ok();
                    _ = sender.send(renewed);
                }
                Ok(Some((LeaseCommand::Settle(settlement), sender))) => {
                    _ = sender.send(self.requester.settle(self.delivery, settlement).await);
                    return;
                }
                Ok(None) | Err(_) => {
                    let error = Some("Its lease ran out.".to_owned());
                    _ = self
                        .requester
                        .settle(self.delivery, Settlement::BackOut { error })
                        .await;
                    return;
                }
            }
        }
    }

    /// This task times the lease. The engine gets twice the length, so that the queue's LEASE does not end it sooner.
    async fn renew(&mut self) -> Result<(), Failure> {
        let extend = Operation::ExtendLease {
            delivery: self.delivery,
            length: Some(2 * self.length),
        };
        self.requester.call(extend).await?;
        Ok(())
    }
}

pub fn random_token() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system's random source worked at start");
    format!("{:032x}", u128::from_le_bytes(bytes))
}

fn lease_lost() -> Refusal {
    Refusal::new(
        Reason::LEASE_LOST,
        "This lease was settled already, or has ended. Unless it was acknowledged, its message comes again.",
    )
}
