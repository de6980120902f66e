//! A message as JSON, for the command line and for HTTP.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use keelmq_client::{CorrelId, DeadLetter, MessageStanding, Received, Reports};
use keelmq_protocol::Tag;
use serde_json::{Map, Value, json};

/// A report that a sender can ask for, as JSON and the command line name it.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReportKind {
    Arrival,
    Delivery,
    Expiry,
    Exception,
}

impl ReportKind {
    pub fn combine(kinds: &[Self]) -> Reports {
        Reports {
            arrival: kinds.contains(&Self::Arrival),
            delivery: kinds.contains(&Self::Delivery),
            expiry: kinds.contains(&Self::Expiry),
            exception: kinds.contains(&Self::Exception),
        }
    }

    fn list(reports: Reports) -> Vec<Self> {
        let all = [
            (Self::Arrival, reports.arrival),
            (Self::Delivery, reports.delivery),
            (Self::Expiry, reports.expiry),
            (Self::Exception, reports.exception),
        ];
        all.into_iter()
            .filter_map(|(kind, is_wanted)| is_wanted.then_some(kind))
            .collect()
    }
}

fn time(time: SystemTime) -> Value {
    json!(
        jiff::Timestamp::try_from(time)
            .unwrap_or(jiff::Timestamp::MAX)
            .to_string()
    )
}

pub fn dead_letter_time(letter: &DeadLetter) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(letter.time)
}

fn dead_letter_json(letter: &DeadLetter) -> Value {
    json!({
        "reason": letter.cause.reason.0, "reason_name": letter.cause.reason.name(), "queue": letter.intended.queue, "qmgr": letter.intended.qmgr,
        "time": time(dead_letter_time(letter)), "by": letter.by, "by_qmgr": letter.by_qmgr, "text": letter.cause.text,
    })
}

/// A field that the message lacks is left out.
pub fn to_json(message: &Received) -> Value {
    let mut object = json!({ "msg_id": message.id().to_string() });
    match std::str::from_utf8(message.body()) {
        Ok(text) => object["body"] = json!(text),
        Err(_) => object["body_base64"] = json!(BASE64_STANDARD.encode(message.body())),
    }
    for (name, value) in descriptor(message) {
        object[name] = value;
    }
    object
}

/// Every field of the message's JSON but its body.
pub fn descriptor(message: &Received) -> Map<String, Value> {
    let reports = message.reports();
    let expires_at = message.expires_at().filter(|_| !message.is_expired());
    let (properties, types) = crate::typed_json::to_json(&message.typed_properties());
    let fields = [
        ("msg_id", json!(message.id().to_string())),
        ("priority", json!(message.priority())),
        ("persistent", json!(message.is_persistent())),
        ("backout_count", json!(message.backout_count())),
        ("retry_count", json!(message.retry_count())),
        ("put_time", time(message.put_time())),
        ("properties", json!(properties)),
        (
            "property_types",
            json!((!types.is_empty()).then_some(types)),
        ),
        (
            "sender_id",
            json!(message.sender_id().map(|id| id.to_string())),
        ),
        ("subject", json!(message.subject())),
        ("key_sequence", json!(message.key_sequence())),
        ("amqp_body", json!(message.has_amqp_body().then_some(true))),
        (
            "correl_id",
            json!(message.correl_id().map(ToString::to_string)),
        ),
        ("key", json!(message.key())),
        ("topic", json!(message.topic())),
        (
            "retained",
            json!(message.topic().map(|_| message.is_retained())),
        ),
        (
            "reply_to",
            json!(message.reply_to().map(ToString::to_string)),
        ),
        ("content_type", json!(message.content_type())),
        ("expires_at", json!(expires_at.map(time))),
        ("expired", json!(message.is_expired().then_some(true))),
        ("due_at", json!(message.due_at().map(time))),
        (
            "report_options",
            json!(reports.any().then(|| ReportKind::list(reports))),
        ),
        ("last_error", json!(message.last_error())),
        (
            "report",
            json!(
                message
                    .feedback()
                    .map(|feedback| json!({ "feedback": feedback.0, "name": feedback.name() }))
            ),
        ),
        ("user", json!(message.user())),
        (
            "destination",
            json!(message.destination().map(ToString::to_string)),
        ),
        (
            "dead_letter",
            json!(message.dead_letter().map(dead_letter_json)),
        ),
    ];
    fields
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

/// Adds `held` and `standing`, which only a browsed message has.
pub fn add_standing(object: &mut Value, standing: MessageStanding) {
    object["held"] = (standing == MessageStanding::Held).into();
    object["standing"] = format!("{standing:?}").to_ascii_lowercase().into();
}

/// Adds what an import needs beyond the other fields: AMQP's own sections, and text ids that look like binary ones.
pub fn add_remainder(object: &mut Value, message: &Received) {
    let reads_back = |id: &CorrelId| CorrelId::from(id.to_string()) == *id;
    if message.correl_id().is_some_and(|id| !reads_back(id)) {
        object["correl_id_is_text"] = true.into();
    }
    let mut extension = message.descriptor().extension.clone();
    for tag in [
        Tag::PROPERTY_TYPES,
        Tag::SUBJECT,
        Tag::KEY_SEQUENCE,
        Tag::AMQP_BODY,
    ] {
        extension.remove(tag);
    }
    if message.sender_id().is_some_and(|id| reads_back(&id)) {
        extension.remove(Tag::SENDER_ID);
    }
    if !extension.is_empty() {
        object["extension_base64"] = BASE64_STANDARD.encode(extension.as_bytes()).into();
    }
}
