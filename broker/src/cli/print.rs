//! How `get` and `browse` print a message.

use std::io::Write;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use keelmq_client::Received;
use serde_json::{Value, json};

fn time(time: SystemTime) -> Value {
    json!(jiff::Timestamp::try_from(time).unwrap_or(jiff::Timestamp::MAX).to_string())
}

/// A field that the message lacks is left out.
pub fn to_json(message: &Received) -> Value {
    let mut object = json!({ "msg_id": message.id().to_string() });
    match std::str::from_utf8(message.body()) {
        Ok(text) => object["body"] = json!(text),
        Err(_) => object["body_base64"] = json!(BASE64_STANDARD.encode(message.body())),
    }
    let fields = [
        ("priority", json!(message.priority())),
        ("persistent", json!(message.is_persistent())),
        ("backout_count", json!(message.backout_count())),
        ("put_time", time(message.put_time())),
        ("properties", json!(message.properties())),
        ("correl_id", json!(message.correl_id().map(ToString::to_string))),
        ("reply_to", json!(message.reply_to().map(ToString::to_string))),
        ("content_type", json!(message.content_type())),
        ("expires_at", json!(message.expires_at().map(time))),
        ("user", json!(message.user())),
    ];
    fields.into_iter().filter(|(_, value)| !value.is_null()).for_each(|(name, value)| object[name] = value);
    object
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
