//! Reads the lines that `browse --json` and `export` write.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use keelmq_client::{Message, Received};
use keelmq_protocol::limits::MAX_BODY;
use keelmq_protocol::{
    Address, CorrelId, DeadLetter, Descriptor, Extension, Feedback, MessageId, Publication, Quoted,
    Reason, Refusal, Stamp, Tag,
};
use serde::de::IgnoredAny;

use crate::describe::ReportKind;
use crate::typed_json;

/// JSON can take six bytes for each one of a body.
pub const MAX_LINE: u64 = 7 * MAX_BODY as u64;

/// What the sender set.
#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct SenderFields {
    body: Option<String>,
    body_base64: Option<String>,
    priority: Option<u8>,
    persistent: Option<bool>,
    correl_id: Option<String>,
    correl_id_is_text: bool,
    key: Option<String>,
    reply_to: Option<String>,
    content_type: Option<String>,
    expires_at: Option<String>,
    expired: bool,
    due_at: Option<String>,
    report_options: Vec<ReportKind>,
    properties: serde_json::Map<String, serde_json::Value>,
    property_types: BTreeMap<String, String>,
    sender_id: Option<String>,
    subject: Option<String>,
    key_sequence: Option<u32>,
    amqp_body: bool,
    extension_base64: String,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

/// What a broker added.
#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct BrokerFields {
    msg_id: Option<String>,
    backout_count: u32,
    retry_count: u32,
    last_error: Option<String>,
    put_time: Option<String>,
    user: String,
    destination: Option<String>,
    dead_letter: Option<JsonDeadLetter>,
    report: Option<JsonReport>,
    topic: Option<String>,
    retained: bool,
}

#[derive(serde::Deserialize)]
struct JsonDeadLetter {
    reason: u16,
    queue: String,
    qmgr: Option<String>,
    time: String,
    by: String,
    by_qmgr: String,
    text: String,
}

#[derive(serde::Deserialize)]
struct JsonReport {
    feedback: u16,
}

/// The fields that only a broker sets.
const FROM_BROKER: &str = "msg_id backout_count retry_count last_error put_time user held standing destination dead_letter report topic retained";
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

impl SenderFields {
    fn parse(line: &[u8]) -> anyhow::Result<Self> {
        const ONE_A_LINE: &str = "it must be one object a line, and not an array or indented JSON. `jq -c` writes that, with '.[]' for an array";
        ensure!(line.trim_ascii_start().starts_with(b"{"), ONE_A_LINE);
        let fields: Self = match serde_json::from_slice(line) {
            Err(error) if error.is_eof() => bail!("it ends inside the object: {ONE_A_LINE}"),
            parsed => parsed?,
        };
        if let Some(unknown) = fields
            .others
            .keys()
            .find(|name| FROM_BROKER.split(' ').all(|known| known != *name))
        {
            bail!("unknown field {}", Quoted(unknown));
        }
        Ok(fields)
    }

    fn into_parts(self) -> anyhow::Result<(Descriptor, Bytes)> {
        let body = match (self.body, self.body_base64) {
            (Some(text), None) => text.into(),
            (None, Some(encoded)) => BASE64_STANDARD
                .decode(encoded)
                .context("body_base64 is not base64")?
                .into(),
            _ => bail!("it needs one of body and body_base64"),
        };
        let block = BASE64_STANDARD
            .decode(self.extension_base64)
            .context("extension_base64 is not base64")?;
        let mut extension =
            Extension::decode(&block).context("extension_base64 is not what `export` wrote")?;
        if let Some(id) = self.sender_id.filter(|_| extension.sender_id().is_none()) {
            extension.set_sender_id(&id.into());
        }
        if let Some(subject) = self.subject {
            extension.set_subject(&subject);
        }
        if let Some(sequence) = self.key_sequence {
            extension.set_key_sequence(sequence);
        }
        if self.amqp_body {
            extension.set(Tag::AMQP_BODY, &[]);
        }
        let mut descriptor = Descriptor {
            correl_id: self.correl_id.map(if self.correl_id_is_text {
                CorrelId::Text
            } else {
                CorrelId::from
            }),
            reply_to: self.reply_to.map(Address::from),
            content_type: self.content_type,
            key: self.key,
            reports: ReportKind::combine(&self.report_options),
            properties: BTreeMap::new(),
            extension,
        };
        descriptor.set_properties(
            typed_json::from_json(self.properties, &self.property_types)
                .map_err(anyhow::Error::msg)?,
        );
        Ok((descriptor, body))
    }
}

/// Makes a new message. Without `keeps_expiry` the line's expiry is ignored, so a message that has expired is no error.
pub fn parse(line: &[u8], keeps_expiry: bool) -> anyhow::Result<Message> {
    let fields = SenderFields::parse(line)?;
    ensure!(
        !(fields.expired && keeps_expiry),
        "it has expired. Give it a new life with --expiry"
    );
    let mut message = Message::default();
    if let Some(time) = fields.expires_at.as_ref().filter(|_| keeps_expiry) {
        let left = time_until(micros("expires_at", time)?)
            .with_context(|| format!("it expired at {time}. Give it a new life with --expiry"))?;
        message = message.expiry(left);
    }
    if let Some(time) = &fields.due_at
        && let Some(left) = time_until(micros("due_at", time)?)
    {
        message = message.delay(left);
    }
    if let Some(priority) = fields.priority {
        message = message.priority(priority);
    }
    if fields.persistent == Some(false) {
        message = message.non_persistent();
    }
    let (descriptor, body) = fields.into_parts()?;
    Ok(message.with_descriptor(descriptor).with_body(body))
}

/// Reads every field. `spare_id` is for a line without an id.
pub fn parse_whole(line: &[u8], spare_id: MessageId) -> anyhow::Result<Received> {
    let sender = SenderFields::parse(line)?;
    let broker: BrokerFields = serde_json::from_slice(line)?;
    let time =
        |name, time: &Option<String>| time.as_deref().map(|time| micros(name, time)).transpose();
    let dead_letter = |letter: JsonDeadLetter| {
        anyhow::Ok(Box::new(DeadLetter {
            cause: Refusal::new(Reason(letter.reason), letter.text),
            intended: Address {
                queue: letter.queue,
                qmgr: letter.qmgr,
            },
            time: micros("the time of dead_letter", &letter.time)?,
            by_qmgr: letter.by_qmgr,
            by: letter.by,
        }))
    };
    let now = jiff::Timestamp::now().as_microsecond().unsigned_abs();
    let stamp = Stamp {
        id: broker.msg_id.map_or(Ok(spare_id), |id| id.parse())?,
        persistent: sender.persistent != Some(false),
        priority: sender.priority.unwrap_or(0),
        backout_count: broker.backout_count,
        put_time: time("put_time", &broker.put_time)?.unwrap_or(now),
        expires_at: time("expires_at", &sender.expires_at)?
            .or(sender.expired.then_some(Stamp::EXPIRED)),
        user: broker.user.into(),
        destination: broker.destination.map(|address| Arc::new(address.into())),
        dead_letter: broker.dead_letter.map(dead_letter).transpose()?,
        retry_count: broker.retry_count,
        last_error: broker.last_error,
        due_at: time("due_at", &sender.due_at)?,
        feedback: broker.report.map(|report| Feedback(report.feedback)),
        publication: broker.topic.map(|topic| {
            Box::new(Publication {
                topic,
                retained: broker.retained,
            })
        }),
    };
    let (descriptor, body) = sender.into_parts()?;
    Ok(Received::from_parts(stamp, descriptor, body))
}

/// A time before 1970 becomes the first moment after it, since 0 is the mark of a dead letter that has expired.
fn micros(name: &str, time: &str) -> anyhow::Result<u64> {
    let time: jiff::Timestamp = time
        .parse()
        .with_context(|| format!("{name} is not a time"))?;
    Ok(time.as_microsecond().max(1).unsigned_abs())
}

/// None if the time has passed.
fn time_until(micros: u64) -> Option<Duration> {
    (SystemTime::UNIX_EPOCH + Duration::from_micros(micros))
        .duration_since(SystemTime::now())
        .ok()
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
