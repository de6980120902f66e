//! A message's descriptor as HTTP headers, both ways. Those of IBM's API begin with `ibm-mq-`.

use std::time::SystemTime;

use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response};
use keelmq_client::Received;
use keelmq_protocol::{
    CorrelId, Descriptor, MessageId, Persistence, PropertyType, PropertyValue, PutOptions, Quoted,
    Tag,
};
use serde::Deserialize;

use super::failure::Failure;

const CONTENT_TYPE: &str = "content-type";
pub const MESSAGE_ID: &str = "ibm-mq-md-messageid";
const CORRELATION_ID: &str = "ibm-mq-md-correlationid";
const EXPIRY: &str = "ibm-mq-md-expiry";
const PERSISTENCE: &str = "ibm-mq-md-persistence";
const PRIORITY: &str = "ibm-mq-md-priority";
const REPLY_TO: &str = "ibm-mq-md-replyto";
const PROPERTY: &str = "ibm-mq-usr";
const KEY: &str = "keelmq-key";
const KEY_SEQUENCE: &str = "keelmq-key-sequence";
const SUBJECT: &str = "keelmq-subject";
const SENDER_ID: &str = "keelmq-sender-id";
const AMQP_BODY: &str = "keelmq-amqp-body";
const DEDUP_ID: &str = "keelmq-dedup-id";
const DELAY: &str = "keelmq-delay";
const BACKOUT_COUNT: &str = "keelmq-backout-count";
const RETRY_COUNT: &str = "keelmq-retry-count";

/// The versions of IBM's API. They differ only in how they write an id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Version {
    V1,
    V2,
    V3,
}

impl Version {
    pub fn message_id(self, id: MessageId) -> String {
        format!("{}{id}", if self == Self::V3 { "ID:" } else { "" })
    }

    pub fn correl_id(self, id: &CorrelId) -> String {
        if let CorrelId::Id(id) = id {
            self.message_id(*id)
        } else {
            id.to_string()
        }
    }
}

pub fn parse_message_id(text: &str) -> Result<MessageId, Failure> {
    text.trim_start_matches("ID:").parse().map_err(|_| {
        Failure::bad_request(format!(
            "{} is not a message id, which has 48 hexadecimal digits.",
            Quoted(text)
        ))
    })
}

pub fn parse_correl_id(text: &str) -> CorrelId {
    parse_message_id(text).map_or_else(|_| text.into(), CorrelId::Id)
}

/// Splits at each `separator` that is outside double quotes.
fn split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    text.split(move |character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        character == separator && !is_quoted
    })
    .map(str::trim)
}

/// Reads `name;value;type`. Without a type the value is text.
fn parse_property(text: &str) -> Option<(String, PropertyValue)> {
    let unquote = |part: &str| serde_json::from_str(part).unwrap_or_else(|_| part.to_owned());
    let mut parts = split(text, ';').map(unquote);
    let name = parts.next().filter(|name| !name.is_empty())?;
    let value = parts.next()?;
    let kind = match parts.next().filter(|kind| !kind.is_empty()) {
        Some(kind) => PropertyType::named(&kind)?,
        None => PropertyType::String,
    };
    Some((name, kind.parse(&value)?))
}

/// Reads the headers of a put.
pub fn parse_put(headers: &HeaderMap) -> Result<(PutOptions, Descriptor), Failure> {
    let mut options = PutOptions::default();
    let mut descriptor = Descriptor::default();
    for (name, value) in headers {
        let text = String::from_utf8_lossy(value.as_bytes());
        apply_header(name.as_str(), &text, &mut options, &mut descriptor)?;
    }
    Ok((options, descriptor))
}

fn apply_header(
    name: &str,
    text: &str,
    options: &mut PutOptions,
    descriptor: &mut Descriptor,
) -> Result<(), Failure> {
    let wrong = |wanted: &str| {
        let given = Quoted(text);
        Failure::bad_request(format!(
            "The header {name} has {given}, and takes {wanted}."
        ))
    };
    let millis = || text.parse::<u64>().map_err(|_| wrong("milliseconds"));
    match (name, text.to_ascii_lowercase().as_str()) {
        (_, "")
        | (EXPIRY, "unlimited")
        | (PERSISTENCE, "persistent")
        | (PRIORITY, "asdestination") => {}
        (CONTENT_TYPE, _) => descriptor.content_type = Some(text.to_owned()),
        (CORRELATION_ID, _) => descriptor.correl_id = Some(parse_correl_id(text)),
        (EXPIRY, _) => options.expiry_ms = Some(millis()?),
        (PERSISTENCE, "nonpersistent") => options.persistence = Persistence::NonPersistent,
        (PERSISTENCE, _) => return Err(wrong("persistent or nonPersistent")),
        (PRIORITY, _) => options.priority = Some(text.parse().map_err(|_| wrong("0 to 9"))?),
        (REPLY_TO, _) => descriptor.reply_to = Some(text.into()),
        (PROPERTY, _) => {
            let properties: Option<Vec<_>> = split(text, ',').map(parse_property).collect();
            let wanted = "name;value;type, with a value of the type boolean, byte, short, integer, long, float, double, string, bytes or null";
            descriptor.set_properties(properties.ok_or_else(|| wrong(wanted))?);
        }
        (KEY, _) => descriptor.key = Some(text.to_owned()),
        (KEY_SEQUENCE, _) => descriptor
            .extension
            .set_key_sequence(text.parse().map_err(|_| wrong("a number"))?),
        (SUBJECT, _) => descriptor.extension.set_subject(text),
        (SENDER_ID, _) => descriptor.extension.set_sender_id(&parse_correl_id(text)),
        (AMQP_BODY, "true") => descriptor.extension.set(Tag::AMQP_BODY, &[]),
        (AMQP_BODY, "false") => {}
        (AMQP_BODY, _) => return Err(wrong("true or false")),
        (DEDUP_ID, _) => options.dedup_id = Some(text.to_owned()),
        (DELAY, _) => options.delay_ms = Some(millis()?),
        _ if name.starts_with("ibm-mq-md-") || name.starts_with("keelmq-") => {
            return Err(Failure::bad_request(format!(
                "A put takes no header {name}."
            )));
        }
        _ => {}
    }
    Ok(())
}

/// The answer that carries a message: its body, and its descriptor as headers.
pub fn response_of(message: &Received, version: Version) -> Response {
    let persistence = if message.is_persistent() {
        "persistent"
    } else {
        "nonPersistent"
    };
    let fields = [
        (CONTENT_TYPE, Some(content_type_of(message).to_owned())),
        (MESSAGE_ID, Some(version.message_id(message.id()))),
        (
            CORRELATION_ID,
            message.correl_id().map(|id| version.correl_id(id)),
        ),
        (EXPIRY, Some(expiry_of(message))),
        (PERSISTENCE, Some(persistence.to_owned())),
        (PRIORITY, Some(message.priority().to_string())),
        (REPLY_TO, message.reply_to().map(ToString::to_string)),
        (KEY, message.key().map(str::to_owned)),
        (
            KEY_SEQUENCE,
            message.key_sequence().map(|sequence| sequence.to_string()),
        ),
        (SUBJECT, message.subject().map(str::to_owned)),
        (
            SENDER_ID,
            message.sender_id().map(|id| version.correl_id(&id)),
        ),
        (
            AMQP_BODY,
            message.has_amqp_body().then(|| "true".to_owned()),
        ),
        (BACKOUT_COUNT, Some(message.backout_count().to_string())),
        (RETRY_COUNT, Some(message.retry_count().to_string())),
        (PROPERTY, properties_of(message)),
    ];
    let mut headers = HeaderMap::new();
    for (name, text) in fields {
        if let Some(text) = text
            && let Ok(value) =
                HeaderValue::from_bytes(text.replace(char::is_control, " ").as_bytes())
        {
            headers.insert(name, value);
        }
    }
    (headers, message.body().clone()).into_response()
}

fn content_type_of(message: &Received) -> &str {
    match message.content_type() {
        Some(content_type) => content_type,
        None if std::str::from_utf8(message.body()).is_ok() => "text/plain;charset=utf-8",
        None => "application/octet-stream",
    }
}

/// The milliseconds that are left.
fn expiry_of(message: &Received) -> String {
    let Some(expires_at) = message.expires_at() else {
        return "unlimited".to_owned();
    };
    let left = expires_at
        .duration_since(SystemTime::now())
        .unwrap_or_default();
    left.as_millis().to_string()
}

fn properties_of(message: &Received) -> Option<String> {
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    let mut properties = Vec::new();
    for (name, value) in message.typed_properties().iter() {
        let needs_quotes = name.contains(|c: char| !c.is_alphanumeric() && !"._-".contains(c));
        let name = if needs_quotes {
            quoted(name)
        } else {
            name.to_owned()
        };
        let text = match &value {
            PropertyValue::String(text) => quoted(text),
            other => other.to_string(),
        };
        properties.push(format!("{name};{text};{}", value.kind().name()));
    }
    (!properties.is_empty()).then(|| properties.join(","))
}
