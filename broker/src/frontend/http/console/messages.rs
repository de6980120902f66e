//! Lists and searches a queue's messages, and reads one whole.
//!
//! Each request searches briefly and returns a cursor, so the page can show progress and stop at any time.

use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use keelmq_client::Received;
use keelmq_protocol::Selector;
use keelmq_protocol::limits::MAX_BROWSE;
use serde::Deserialize;
use serde_json::{Value, json};

use super::dead_letters::Group;
use super::open_existing;
use crate::describe;
use crate::engine::{Bodies, Browse};
use crate::frontend::http::failure::Failure;
use crate::frontend::http::headers;
use crate::frontend::http::requester::{Browsed, HANDLE, Requester};

const MAX_FOUND: usize = 50;
const SEARCH_TIME: Duration = Duration::from_millis(300);
/// The start of a body that a row shows, as text and as hexadecimal.
const PREVIEW_CHARACTERS: usize = 160;
const PREVIEW_BYTES: usize = 24;

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Field {
    /// The text occurs in the body.
    #[default]
    Text,
    Id,
    CorrelId,
    Key,
    Selector,
    /// The name of a [`Group`].
    Group,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Search {
    #[serde(default)]
    by: Field,
    /// If it is empty, every message matches.
    #[serde(default)]
    value: String,
    #[serde(default)]
    after: u64,
    limit: Option<usize>,
}

impl Search {
    fn is_by(&self, field: Field) -> bool {
        self.by == field && !self.value.is_empty()
    }

    /// What the engine can look up by itself.
    fn ids(&self) -> Result<Selector, Failure> {
        let value = self.value.trim();
        let ids = Selector {
            message_id: headers::parse_message_id(value)
                .ok()
                .filter(|_| self.is_by(Field::Id)),
            correl_id: self
                .is_by(Field::CorrelId)
                .then(|| headers::parse_correl_id(value)),
        };
        if let Some(id) = &ids.correl_id {
            id.check()?;
        }
        Ok(ids)
    }

    fn matches(&self, browsed: &Browsed) -> bool {
        let message = &browsed.message;
        match self.by {
            _ if self.value.is_empty() => true,
            Field::Text => memchr::memmem::find(message.body(), self.value.as_bytes()).is_some(),
            // The list shows a short form, whose parts a dot or an ellipsis joins.
            Field::Id => {
                let id = message.id().to_string();
                let wanted = self
                    .value
                    .trim()
                    .trim_start_matches("ID:")
                    .to_ascii_lowercase();
                wanted.split(['…', '.']).all(|part| id.contains(part))
            }
            Field::Key => message.key() == Some(&self.value),
            Field::Group => {
                Group::of_browsed(browsed).is_some_and(|group| group.is_called(self.value.trim()))
            }
            Field::CorrelId | Field::Selector => true,
        }
    }
}

/// `next` is the cursor from which to go on, as text because JavaScript's numbers are too short for it.
pub async fn search(
    Path(queue): Path<String>,
    Query(search): Query<Search>,
    mut requester: Requester,
) -> Result<Json<Value>, Failure> {
    let selector = search.is_by(Field::Selector).then_some(&*search.value);
    open_existing(&mut requester, &queue, selector).await?;
    let limit = search.limit.unwrap_or(MAX_FOUND).clamp(1, MAX_FOUND);
    let mut page = Browse {
        handle: HANDLE,
        selector: search.ids()?,
        after: search.after,
        count: if search.value.is_empty() {
            limit as u32
        } else {
            MAX_BROWSE
        },
        bodies: if search.is_by(Field::Text) {
            Bodies::Whole
        } else {
            Bodies::Start
        },
    };
    let started = Instant::now();
    let mut found = Vec::new();
    let mut scanned = 0;
    let next = loop {
        let mut seen = 0;
        // The place of the last message that fits, once a match after it does not.
        let (mut last_place, mut cut_at) = (page.after, None);
        let examine = |browsed: Browsed| {
            seen += 1;
            if !search.matches(&browsed) {
                return;
            }
            if found.len() == limit {
                cut_at = Some(last_place);
            } else {
                last_place = browsed.place;
                found.push(row_of(&browsed));
            }
        };
        let next = requester.browse_page(page.clone(), examine).await?;
        // Only the messages that a selector picks come this far.
        scanned += if search.is_by(Field::Selector) {
            page.count
        } else {
            seen
        };
        match cut_at.or(next) {
            Some(after) if found.len() < limit && started.elapsed() < SEARCH_TIME => {
                page.after = after
            }
            next => break next,
        }
    };
    let next = next.map(|cursor| cursor.to_string());
    Ok(Json(
        json!({ "messages": found, "scanned": scanned, "next": next }),
    ))
}

fn row_of(browsed: &Browsed) -> Value {
    let mut descriptor = Value::Object(describe::descriptor(&browsed.message));
    describe::add_standing(&mut descriptor, browsed.standing);
    let (preview, is_binary) = preview_of(&browsed.message);
    json!({
        "descriptor": descriptor,
        "stored": browsed.stored.to_string(),
        "length": browsed.length,
        "preview": preview,
        "is_binary": is_binary,
    })
}

/// The start of a body, and whether it is in hexadecimal.
fn preview_of(message: &Received) -> (String, bool) {
    let body = message.body();
    let start = &body[..body.len().min(4 * PREVIEW_CHARACTERS)];
    let text: String = String::from_utf8_lossy(start)
        .chars()
        .take(PREVIEW_CHARACTERS)
        .collect();
    let is_unprintable = |character: char| {
        character == char::REPLACEMENT_CHARACTER
            || (character.is_control() && !character.is_whitespace())
    };
    if text.contains(is_unprintable) {
        (hex::encode(&start[..start.len().min(PREVIEW_BYTES)]), true)
    } else {
        (text, false)
    }
}

/// Names one stored message, as a row of a search does.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Named {
    id: String,
    stored: u64,
}

pub async fn body(
    Path(queue): Path<String>,
    Query(Named { id, stored }): Query<Named>,
    mut requester: Requester,
) -> Result<impl IntoResponse, Failure> {
    open_existing(&mut requester, &queue, None).await?;
    let selector = Selector {
        message_id: Some(headers::parse_message_id(&id)?),
        correl_id: None,
    };
    let mut body = None;
    let keep = |browsed: Browsed| {
        if browsed.stored == stored {
            body = Some(browsed.message.body().clone());
        }
    };
    requester
        .browse(selector, Bodies::Whole, usize::MAX, keep)
        .await?;
    let body = body
        .ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, "That message has left the queue."))?;
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], body))
}
