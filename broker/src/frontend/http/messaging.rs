//! IBM's messaging REST API.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use keelmq_protocol::limits::MAX_BODY;
use keelmq_protocol::{CorrelId, MessageId, Selector};
use serde::Deserialize;
use serde_json::{Value, json};

use super::failure::Failure;
use super::headers::{self, Version};
use super::requester::{Browsed, Requester};
use super::site::{Site, SiteState};
use crate::engine::{Bodies, Settlement};

const DEFAULT_LISTED: usize = 10;
const MAX_LISTED: usize = 10_000;
/// In IBM MQ an id of zeroes matches any.
const ANY_ID: MessageId = MessageId([0; 24]);

/// The API's version, the queue manager, and the queue or the rest of a topic's path.
type ObjectPath = Path<(Version, String, String)>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Selection {
    message_id: Option<String>,
    correlation_id: Option<String>,
    /// In the syntax of JMS.
    selector: Option<String>,
    /// In milliseconds.
    wait: Option<u64>,
    /// In milliseconds.
    pub lease: Option<u64>,
    limit: Option<usize>,
}

impl Selection {
    pub async fn open(&self, requester: &mut Requester, queue: &str) -> Result<(), Failure> {
        match &self.selector {
            Some(selector) => requester.open_selection(queue, selector).await,
            None => requester.open_queue(queue).await,
        }
    }

    pub fn selector(&self) -> Result<Selector, Failure> {
        let message_id = self
            .message_id
            .as_deref()
            .map(headers::parse_message_id)
            .transpose()?;
        let correl_id = self.correlation_id.as_deref().map(headers::parse_correl_id);
        if let Some(id) = &correl_id {
            id.check()?;
        }
        Ok(Selector {
            message_id: message_id.filter(|id| *id != ANY_ID),
            correl_id: correl_id.filter(|id| *id != CorrelId::Id(ANY_ID)),
        })
    }

    pub fn wait(&self) -> Duration {
        Duration::from_millis(self.wait.unwrap_or(0))
    }
}

pub async fn put(
    site: SiteState,
    Path((version, qmgr, queue)): ObjectPath,
    mut requester: Requester,
    given: HeaderMap,
    body: Body,
) -> Result<Response, Failure> {
    requester.check_qmgr(&qmgr)?;
    requester.open_queue(&queue).await?;
    store(&site, requester, version, &given, body).await
}

pub async fn publish(
    site: SiteState,
    Path((version, qmgr, rest)): ObjectPath,
    mut requester: Requester,
    given: HeaderMap,
    body: Body,
) -> Result<Response, Failure> {
    let topic = rest
        .strip_suffix("/message")
        .ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, "The path must end with /message."))?;
    requester.check_qmgr(&qmgr)?;
    requester.open_topic(topic).await?;
    store(&site, requester, version, &given, body).await
}

/// Puts the request's body on the queue or topic that is open.
async fn store(
    site: &Site,
    mut requester: Requester,
    version: Version,
    given: &HeaderMap,
    body: Body,
) -> Result<Response, Failure> {
    let (body, _permit) = site.read_body(body, MAX_BODY).await?;
    let (options, descriptor) = headers::parse_put(given)?;
    let id = requester.put(options, descriptor, body).await?;
    let id_header = [(headers::MESSAGE_ID, version.message_id(id))];
    Ok((StatusCode::CREATED, id_header).into_response())
}

pub async fn browse(
    Path((version, qmgr, queue)): ObjectPath,
    Query(selection): Query<Selection>,
    mut requester: Requester,
) -> Result<Response, Failure> {
    requester.check_qmgr(&qmgr)?;
    selection.open(&mut requester, &queue).await?;
    let mut response = StatusCode::NO_CONTENT.into_response();
    let show = |found: Browsed| response = headers::response_of(&found.message, version);
    requester
        .browse(selection.selector()?, Bodies::Whole, 1, show)
        .await?;
    Ok(response)
}

/// The message is gone before the answer leaves, as in IBM MQ.
pub async fn get(
    Path((version, qmgr, queue)): ObjectPath,
    Query(selection): Query<Selection>,
    mut requester: Requester,
) -> Result<Response, Failure> {
    if selection.lease.is_some() {
        return Err(Failure::bad_request(
            "A DELETE takes no lease. POST to /keelmq/v1/queues/QUEUE/leases.",
        ));
    }
    requester.check_qmgr(&qmgr)?;
    selection.open(&mut requester, &queue).await?;
    let Some(delivery) = requester
        .get(selection.selector()?, selection.wait())
        .await?
    else {
        return Ok(StatusCode::NO_CONTENT.into_response());
    };
    requester
        .settle(delivery.number, Settlement::Acknowledge { unit: None })
        .await?;
    Ok(headers::response_of(&delivery.message, version))
}

pub async fn list(
    Path((version, qmgr, queue)): ObjectPath,
    Query(selection): Query<Selection>,
    mut requester: Requester,
) -> Result<Json<Value>, Failure> {
    requester.check_qmgr(&qmgr)?;
    selection.open(&mut requester, &queue).await?;
    let limit = selection.limit.unwrap_or(DEFAULT_LISTED).min(MAX_LISTED);
    let mut entries = Vec::new();
    let add = |Browsed { message, .. }| {
        let mut entry = json!({ "messageId": version.message_id(message.id()), "format": "MQSTR" });
        if let Some(id) = message.correl_id() {
            entry["correlationId"] = version.correl_id(id).into();
        }
        entries.push(entry);
    };
    requester
        .browse(selection.selector()?, Bodies::None, limit, add)
        .await?;
    Ok(Json(json!({ "messages": entries })))
}
