//! What the requests of one HTTP port share, and the bound on their bodies.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use bytes::Bytes;
use futures_util::TryStreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::console::{Plans, Repeats};
use super::failure::Failure;
use super::lease_holder::Leases;
use crate::frontend::admin::commands::Commands;
use crate::server::acceptor::{Acceptor, RemotePeer};
use crate::server::port::SessionPort;

/// The longest wait for the head of a request, for each part of its body, for the caller to read, and between requests.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// The most bytes of request bodies that are in memory at once. Long bodies in answers may take as much again.
const MAX_BODIES: usize = 256 << 20;

pub struct Settings {
    /// The names by which it may be called without TLS, besides localhost and any address.
    pub hosts: Vec<String>,
    pub allows_clear_passwords: bool,
}

pub struct Site {
    pub(super) settings: Settings,
    pub(super) port: Arc<SessionPort>,
    pub(super) acceptor: Acceptor,
    pub(super) commands: Arc<Commands>,
    pub(super) leases: Leases,
    pub(super) plans: Plans,
    pub(super) repeats: Repeats,
    pub(super) room_for_answers: Arc<Semaphore>,
    room_for_bodies: Semaphore,
}

pub type SiteState = axum::extract::State<Arc<Site>>;

impl Site {
    pub fn new(
        settings: Settings,
        port: Arc<SessionPort>,
        acceptor: Acceptor,
        commands: Arc<Commands>,
    ) -> Self {
        Self {
            settings,
            port,
            acceptor,
            commands,
            leases: Leases::default(),
            plans: Plans::default(),
            repeats: Repeats::default(),
            room_for_answers: Arc::new(Semaphore::new(MAX_BODIES)),
            room_for_bodies: Semaphore::new(MAX_BODIES),
        }
    }

    pub(super) fn takes_passwords_from(&self, peer: &RemotePeer) -> bool {
        let is_local = peer
            .caller
            .address
            .is_some_and(|address| address.is_loopback());
        is_local || peer.caller.secured.is_some() || self.settings.allows_clear_passwords
    }

    /// The body counts against the bound on all bodies until the permit is dropped.
    pub(super) async fn read_body(
        &self,
        body: Body,
        limit: u32,
    ) -> Result<(Bytes, SemaphorePermit<'_>), Failure> {
        let declared = body.size_hint().lower();
        let mut parts = body.into_data_stream();
        let mut whole = Vec::new();
        let mut permit = self.reserve(0)?;
        while declared.max(whole.len() as u64) <= limit.into() {
            let part = tokio::time::timeout(IDLE_TIMEOUT, parts.try_next())
                .await
                .map_err(|_| {
                    Failure::new(StatusCode::REQUEST_TIMEOUT, "The body stopped arriving.")
                })?
                .map_err(|error| Failure::bad_request(error.to_string()))?;
            let Some(part) = part else {
                return Ok((whole.into(), permit));
            };
            permit.merge(self.reserve(part.len())?);
            whole.extend_from_slice(&part);
        }
        Err(Failure::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("The body may have {limit} bytes."),
        ))
    }

    fn reserve(&self, bytes: usize) -> Result<SemaphorePermit<'_>, Failure> {
        let text = "Too many long requests are arriving at once. Try again.";
        let permit = self.room_for_bodies.try_acquire_many(bytes as u32);
        permit.map_err(|_| Failure::new(StatusCode::SERVICE_UNAVAILABLE, text))
    }
}
