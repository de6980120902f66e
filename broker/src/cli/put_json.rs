//! Reads the lines that `browse --json` writes, for `put --json`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use keelmq_client::{Message, Persistence};
use keelmq_protocol::Quoted;
use serde::de::IgnoredAny;

use crate::describe::ReportKind;
use crate::typed_json;

/// One line of `browse --json`.
#[derive(serde::Deserialize)]
struct JsonMessage {
    body: Option<String>,
    body_base64: Option<String>,
    priority: Option<u8>,
    persistent: Option<bool>,
    correl_id: Option<String>,
    key: Option<String>,
    reply_to: Option<String>,
    content_type: Option<String>,
    expires_at: Option<String>,
    #[serde(default)]
    expired: bool,
    due_at: Option<String>,
    #[serde(default)]
    report_options: Vec<ReportKind>,
    #[serde(default)]
    properties: serde_json::Map<String, serde_json::Value>,
    #[serde(default)]
    property_types: BTreeMap<String, String>,
    sender_id: Option<String>,
    subject: Option<String>,
    key_sequence: Option<u32>,
    #[serde(default)]
    amqp_body: bool,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

/// The fields that only a broker sets.
const IGNORED: &str = "msg_id backout_count retry_count last_error put_time user held standing destination dead_letter report topic retained";
/// The fields that can change while a message stays on its queue.
const CHANGING: [&str; 8] = [
    "expires_at",
    "expired",
    "backout_count",
    "retry_count",
    "last_error",
    "due_at",
    "held",
    "standing",
];

/// Without `keeps_expiry` the line's expiry is ignored, so a message that has expired is no error.
pub fn parse(line: &[u8], keeps_expiry: bool) -> anyhow::Result<Message> {
    let parsed: JsonMessage = serde_json::from_slice(line)?;
    if let Some(unknown) = parsed
        .others
        .keys()
        .find(|name| IGNORED.split(' ').all(|known| known != *name))
    {
        bail!("unknown field {}", Quoted(unknown));
    }
    let mut message = match (parsed.body, parsed.body_base64) {
        (Some(text), None) => Message::new(text),
        (None, Some(encoded)) => Message::new(
            BASE64_STANDARD
                .decode(encoded)
                .context("body_base64 is not base64")?,
        ),
        _ => bail!("it needs one of body and body_base64"),
    };
    if parsed.expired && keeps_expiry {
        bail!("it has expired. Give it a new life with --expiry");
    }
    if let Some(time) = parsed.expires_at.filter(|_| keeps_expiry) {
        let left = time_until(&time)
            .context("expires_at is not a time")?
            .with_context(|| format!("it expired at {time}. Give it a new life with --expiry"))?;
        message = message.expiry(left);
    }
    if let Some(time) = parsed.due_at
        && let Some(left) = time_until(&time).context("due_at is not a time")?
    {
        message = message.delay(left);
    }
    message = message.reports(ReportKind::combine(&parsed.report_options));
    let properties = typed_json::from_json(parsed.properties, &parsed.property_types);
    message = message.typed_properties(properties.map_err(anyhow::Error::msg)?);
    if let Some(id) = parsed.sender_id {
        message = message.sender_id(id);
    }
    if let Some(subject) = parsed.subject {
        message = message.subject(&subject);
    }
    if let Some(sequence) = parsed.key_sequence {
        message = message.key_sequence(sequence);
    }
    if parsed.amqp_body {
        message = message.amqp_body();
    }
    if let Some(priority) = parsed.priority {
        message = message.priority(priority);
    }
    if let Some(id) = parsed.correl_id {
        message = message.correl_id(id);
    }
    if let Some(key) = parsed.key {
        message = message.key(key);
    }
    if let Some(queue) = parsed.reply_to {
        message = message.reply_to(queue);
    }
    if let Some(content_type) = parsed.content_type {
        message = message.content_type(content_type);
    }
    Ok(message.persistence(if parsed.persistent == Some(false) {
        Persistence::NonPersistent
    } else {
        Persistence::Default
    }))
}

/// None if the time has passed.
fn time_until(time: &str) -> anyhow::Result<Option<Duration>> {
    let time = SystemTime::from(time.parse::<jiff::Timestamp>()?);
    Ok(time.duration_since(SystemTime::now()).ok())
}

/// The part of a line that is the same each time that its message is browsed.
pub fn stable_content(line: &[u8]) -> Cow<'_, [u8]> {
    match serde_json::from_slice::<BTreeMap<String, serde_json::Value>>(line) {
        Ok(mut fields) if fields.contains_key("msg_id") => {
            fields.retain(|name, _| !CHANGING.contains(&name.as_str()));
            serde_json::to_vec(&fields)
                .expect("it was read from JSON")
                .into()
        }
        _ => line.into(),
    }
}
