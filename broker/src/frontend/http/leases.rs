//! A get whose message stays on its queue until a second request settles it.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use keelmq_protocol::limits::{MAX_ERROR, MAX_SCRIPT};
use serde::Deserialize;

use super::failure::Failure;
use super::headers::{self, Version};
use super::lease_holder::{Lease, LeaseCommand};
use super::messaging::Selection;
use super::requester::Requester;
use super::site::SiteState;
use crate::engine::Settlement;
use crate::server::acceptor::RemotePeer;

/// For a queue without a LEASE.
const DEFAULT_LEASE: Duration = Duration::from_secs(30);
const LONGEST_LEASE: Duration = Duration::from_secs(12 * 3600);

fn lease_length(millis: Option<u64>) -> Result<Option<Duration>, Failure> {
    match millis.map(Duration::from_millis) {
        Some(length) if length.is_zero() || length > LONGEST_LEASE => Err(Failure::bad_request(
            "A lease lasts from 1 ms to 12 hours, and is given in milliseconds.",
        )),
        length => Ok(length),
    }
}

pub async fn take(
    site: SiteState,
    Path(queue): Path<String>,
    Query(selection): Query<Selection>,
    Extension(peer): Extension<Arc<RemotePeer>>,
    mut requester: Requester,
) -> Result<Response, Failure> {
    let asked = lease_length(selection.lease)?;
    selection.open(&mut requester, &queue).await?;
    let Some(delivery) = requester
        .get(selection.selector()?, selection.wait())
        .await?
    else {
        return Ok(StatusCode::NO_CONTENT.into_response());
    };
    let limits = site.acceptor.limits();
    let permit = limits.count_connection(
        &requester.caller().engine().port_settings(),
        peer.caller.address,
        false,
    )?;
    let length = asked.or(delivery.lease).unwrap_or(DEFAULT_LEASE);
    let (token, holding) = site.leases.add(Lease {
        requester,
        delivery: delivery.number,
        length,
        permit,
    });
    site.acceptor.spawn(holding);
    let terms = [
        ("keelmq-lease", token),
        ("keelmq-lease-ms", length.as_millis().to_string()),
    ];
    Ok((terms, headers::response_of(&delivery.message, Version::V3)).into_response())
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Ack,
    Retry,
    Reject,
    Extend,
}

/// In milliseconds.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Times {
    delay: Option<u64>,
    lease: Option<u64>,
}

/// The token is the right to settle. This makes no connection to the engine, so it works at the limit on
/// connections, and frees one. The body is the error that a retry or a reject keeps.
pub async fn settle(
    site: SiteState,
    Path((token, verb)): Path<(String, Verb)>,
    Query(times): Query<Times>,
    body: Body,
) -> Result<StatusCode, Failure> {
    // A group's follower has no leases, and names the leader.
    site.port
        .handle()
        .current()
        .map_err(Failure::disconnected)?;
    // A caller without a token must not take up the room for bodies.
    let holder = site.leases.find(&token)?;
    let (body, _) = site.read_body(body, MAX_SCRIPT).await?;
    let mut error = String::from_utf8_lossy(&body).into_owned();
    error.truncate(error.floor_char_boundary(MAX_ERROR));
    let command = match verb {
        Verb::Ack => LeaseCommand::Settle(Settlement::Acknowledge { unit: None }),
        Verb::Retry => LeaseCommand::Settle(Settlement::Retry {
            delay: times.delay.map(Duration::from_millis),
            error: Some(error),
        }),
        Verb::Reject => LeaseCommand::Settle(Settlement::Reject { error }),
        Verb::Extend => LeaseCommand::Extend(lease_length(times.lease)?),
    };
    holder.send(command).await?;
    Ok(StatusCode::NO_CONTENT)
}
