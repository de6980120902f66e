//! How `get` and `browse` print a message.

use std::io::Write;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use keelmq_client::{DeadLetter, Received};
use keelmq_protocol::one_line;
use serde_json::{Map, Value, json};

fn time(time: SystemTime) -> Value {
    json!(jiff::Timestamp::try_from(time).unwrap_or(jiff::Timestamp::MAX).to_string())
}

fn time_of_death(letter: &DeadLetter) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(letter.time)
}

fn dead_letter_json(letter: &DeadLetter) -> Value {
    json!({
        "reason": letter.cause.reason.0, "reason_name": letter.cause.reason.name(), "queue": letter.intended.queue, "qmgr": letter.intended.qmgr,
        "time": time(time_of_death(letter)), "by": letter.by, "by_qmgr": letter.by_qmgr, "text": letter.cause.text,
    })
}

/// One line on why a message is a dead letter.
pub fn explain(message: &Received, letter: &DeadLetter) -> String {
    let time = jiff::Timestamp::try_from(time_of_death(letter)).unwrap_or(jiff::Timestamp::MAX);
    let DeadLetter { cause, intended, by_qmgr, by, .. } = letter;
    one_line(&format!(
        "Dead letter {} was meant for {intended}. {by} on {by_qmgr} gave it up at {time:.0}, because of {cause}",
        message.id()
    ))
}

/// A field that the message lacks is left out.
pub fn to_json(message: &Received) -> Value {
    let mut object = json!({ "msg_id": message.id().to_string() });
    match std::str::from_utf8(message.body()) {
        Ok(text) => object["body"] = json!(text),
        Err(_) => object["body_base64"] = json!(BASE64_STANDARD.encode(message.body())),
    }
    object.as_object_mut().into_iter().for_each(|object| object.extend(descriptor(message)));
    object
}

/// All but the body.
pub fn descriptor(message: &Received) -> Map<String, Value> {
    let fields = [
        ("msg_id", json!(message.id().to_string())),
        ("priority", json!(message.priority())),
        ("persistent", json!(message.is_persistent())),
        ("backout_count", json!(message.backout_count())),
        ("retry_count", json!(message.retry_count())),
        ("put_time", time(message.put_time())),
        ("properties", json!(message.properties())),
        ("correl_id", json!(message.correl_id().map(ToString::to_string))),
        ("key", json!(message.key())),
        ("topic", json!(message.topic())),
        ("retained", json!(message.topic().map(|_| message.is_retained()))),
        ("reply_to", json!(message.reply_to().map(ToString::to_string))),
        ("content_type", json!(message.content_type())),
        ("expires_at", json!(message.expires_at().map(time))),
        ("due_at", json!(message.due_at().map(time))),
        ("last_error", json!(message.last_error())),
        (
            "report",
            json!(
                message.feedback().map(|feedback| json!({ "feedback": feedback.0, "name": feedback.name() }))
            ),
        ),
        ("user", json!(message.user())),
        ("destination", json!(message.destination().map(ToString::to_string))),
        ("dead_letter", json!(message.dead_letter().map(dead_letter_json))),
    ];
    fields
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

/// Prints a body and a newline. A terminal gets control characters escaped, so that it shows and never obeys them.
pub fn body(out: &mut impl Write, body: &[u8], is_terminal: bool) -> std::io::Result<()> {
    if !is_terminal {
        return out.write_all(body).and_then(|()| writeln!(out));
    }
    for character in String::from_utf8_lossy(body).chars() {
        match character.is_control() && !"\n\t".contains(character) {
            true => write!(out, "{}", character.escape_debug())?,
            false => write!(out, "{character}")?,
        }
    }
    writeln!(out)
}
