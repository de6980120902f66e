//! From a stored message to an AMQP message.

use bytes::Bytes;
use keelmq_amqp::encode;
use keelmq_amqp::message::{Wrapping, jms_type_of, starts_with_body, write_data_prefix};
use keelmq_amqp::types::messaging::{
    ApplicationProperties, Header, MessageAnnotations, MessageId as AmqpId, Priority, Properties,
};
use keelmq_amqp::types::primitives::{Binary, SimpleValue, Timestamp, Value};
use keelmq_protocol::{CorrelId, Descriptor, PropertyValue, Stamp, Tag};

use super::address::{Destination, TOPIC_PREFIX};
use super::inbound::{ID_PREFIX, correl_id};

/// The value of `x-opt-jms-reply-to` for a queue.
const JMS_QUEUE: i8 = 0;

/// What is sent around a stored body.
pub struct Outbound {
    pub before: Bytes,
    pub after: Bytes,
    /// The earliest time at which the broker or the receiver takes it for expired, in milliseconds since 1970.
    pub expires_at: Option<i64>,
}

impl Outbound {
    /// `start` is the start of the body, and `length` is that of all of it. `now` is in milliseconds since 1970.
    pub fn new(
        stamp: &Stamp,
        descriptor: &Descriptor,
        start: &[u8],
        length: u32,
        now: i64,
    ) -> Self {
        let stored_expiry = stamp
            .expires_at
            .filter(|time| *time != Stamp::EXPIRED)
            .map(|time| (time / 1000) as i64);
        let header = Header {
            durable: stamp.persistent,
            priority: Priority(stamp.priority),
            ttl: stored_expiry.and_then(|time| (time - now).max(1).try_into().ok()),
            first_acquirer: false,
            delivery_count: stamp.backout_count.saturating_add(stamp.retry_count),
        };
        let mut before = Vec::with_capacity(32 + descriptor.extension.as_bytes().len());
        encode(&header, &mut before);
        let header_length = before.len();

        let is_encoded = descriptor.extension.get(Tag::AMQP_BODY).is_some();
        let has_sections = is_encoded && starts_with_body(start);
        let stored = descriptor.extension.get(Tag::AMQP_SECTIONS);
        let wrapping = stored
            .and_then(|stored| Wrapping::from_stored(stored, length as usize, is_encoded))
            .filter(|wrapping| has_sections || length == 0 || !wrapping.prefix.is_empty());
        let mut senders_expiry = None;
        let correct = |properties: &mut Properties| {
            senders_expiry = properties
                .absolute_expiry_time
                .as_ref()
                .map(Timestamp::milliseconds)
                .filter(|time| *time != 0);
            correct_properties(properties, stamp, descriptor)
        };
        let mut after = Bytes::new();
        if let Some(wrapping) = wrapping
            && wrapping.write_head(&mut before, correct).is_some()
        {
            before.extend_from_slice(wrapping.prefix);
            after = Bytes::copy_from_slice(wrapping.footer);
        } else {
            before.truncate(header_length);
            let jms_type = jms_type_of(start).filter(|_| has_sections);
            write_native_annotations(descriptor, jms_type, &mut before);
            write_native_head(stamp, descriptor, stored_expiry, &mut before);
            if !has_sections {
                write_data_prefix(&mut before, length);
            }
        }
        let expires_at = stored_expiry.into_iter().chain(senders_expiry).min();
        Self {
            before: before.into(),
            after,
            expires_at,
        }
    }
}

/// Changes the sender's properties only where they would now mislead. Returns whether it did.
fn correct_properties(properties: &mut Properties, stamp: &Stamp, descriptor: &Descriptor) -> bool {
    let mut has_changed = false;
    // A native client can store any sections.
    if properties
        .user_id
        .as_ref()
        .is_some_and(|user| !user.is_empty() && user[..] != *stamp.user.as_bytes())
    {
        properties.user_id = user_id(stamp);
        has_changed = true;
    }
    // A channel has added the name of the queue manager on which the sender waits.
    if let Some(address) = descriptor
        .reply_to
        .as_ref()
        .filter(|address| address.qmgr.is_some())
        && let Some(given) = &properties.reply_to
        && Destination::parse(given, false) != Ok(Destination::Queue(address.clone()))
    {
        properties.reply_to = Some(address.to_string());
        has_changed = true;
    }
    // A dead letter that was replayed after its expiry has none, and JMS would discard it by the old time.
    if stamp.expires_at.is_none()
        && properties
            .absolute_expiry_time
            .take_if(|time| time.milliseconds() != 0)
            .is_some()
    {
        has_changed = true;
    }
    has_changed
}

fn user_id(stamp: &Stamp) -> Option<Binary> {
    (!stamp.user.is_empty()).then(|| stamp.user.as_bytes().to_vec().into())
}

/// Without these, Qpid JMS takes the reply-to of a publication for a topic, and a map or a stream for a Java object.
fn write_native_annotations(descriptor: &Descriptor, jms_type: Option<i8>, out: &mut Vec<u8>) {
    let mut annotations = MessageAnnotations::default();
    if descriptor.reply_to.is_some() {
        annotations
            .0
            .insert("x-opt-jms-reply-to".into(), Value::Byte(JMS_QUEUE));
    }
    if let Some(jms_type) = jms_type {
        annotations
            .0
            .insert("x-opt-jms-msg-type".into(), Value::Byte(jms_type));
    }
    if !annotations.0.is_empty() {
        encode(&annotations, out);
    }
}

fn write_native_head(
    stamp: &Stamp,
    descriptor: &Descriptor,
    expires_at: Option<i64>,
    out: &mut Vec<u8>,
) {
    let extension = &descriptor.extension;
    let created = extension
        .creation_time()
        .unwrap_or((stamp.put_time / 1000) as i64);
    let properties = Properties {
        message_id: Some(amqp_id(&extension.sender_id().unwrap_or(stamp.id.into()))),
        user_id: user_id(stamp),
        to: stamp
            .publication
            .as_ref()
            .map(|publication| format!("{TOPIC_PREFIX}{}", publication.topic)),
        subject: extension.subject().map(str::to_owned),
        reply_to: descriptor.reply_to.as_ref().map(ToString::to_string),
        correlation_id: descriptor.correl_id.as_ref().map(amqp_id),
        // A symbol holds only ASCII.
        content_type: descriptor
            .content_type
            .as_deref()
            .filter(|text| text.is_ascii())
            .map(Into::into),
        absolute_expiry_time: expires_at.map(Timestamp::from_milliseconds),
        creation_time: Some(Timestamp::from_milliseconds(created)),
        group_id: descriptor.key.clone(),
        group_sequence: extension.key_sequence(),
        ..Properties::default()
    };
    encode(&properties, out);
    if !descriptor.properties.is_empty() {
        let typed = descriptor.typed_properties();
        let values = typed
            .iter()
            .map(|(name, value)| (name.to_owned(), simple_value(value)));
        encode(&ApplicationProperties(values.collect()), out);
    }
}

fn simple_value(value: PropertyValue) -> SimpleValue {
    match value {
        PropertyValue::Null => SimpleValue::Null,
        PropertyValue::Boolean(value) => SimpleValue::Bool(value),
        PropertyValue::Byte(value) => SimpleValue::Byte(value),
        PropertyValue::Short(value) => SimpleValue::Short(value),
        PropertyValue::Integer(value) => SimpleValue::Int(value),
        PropertyValue::Long(value) => SimpleValue::Long(value),
        PropertyValue::Float(value) => SimpleValue::Float(value.into()),
        PropertyValue::Double(value) => SimpleValue::Double(value.into()),
        PropertyValue::String(text) => SimpleValue::String(text),
        PropertyValue::Bytes(bytes) => SimpleValue::Binary(bytes.into()),
    }
}

fn amqp_id(id: &CorrelId) -> AmqpId {
    match id {
        CorrelId::Id(id) => AmqpId::Binary(id.0.to_vec().into()),
        CorrelId::Text(text) => {
            // Only the exact spelling counts, so that no two texts give the same id.
            let spelled = spelled_id(text).filter(|spelled| correl_id(spelled.clone()) == *id);
            spelled.unwrap_or_else(|| AmqpId::String(text.clone()))
        }
    }
}

fn spelled_id(text: &str) -> Option<AmqpId> {
    Some(match text.strip_prefix(ID_PREFIX)?.split_once(':')? {
        ("STRING", text) => AmqpId::String(text.to_owned()),
        ("ULONG", digits) => AmqpId::Ulong(digits.parse().ok()?),
        ("BINARY", digits) => AmqpId::Binary(hex::decode(digits).ok()?.into()),
        ("UUID", digits) => {
            let bytes: [u8; 16] = hex::decode(digits.replace('-', "")).ok()?.try_into().ok()?;
            AmqpId::Uuid(bytes.into())
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_carries_the_very_id_that_its_request_had() {
        let ids = [
            AmqpId::String("order-7".into()),
            AmqpId::String("ab".repeat(24)),
            AmqpId::String("ID:AMQP_ULONG:7".into()),
            AmqpId::Ulong(7),
            AmqpId::Uuid([0xab; 16].into()),
            AmqpId::Binary(vec![0xab; 3].into()),
            AmqpId::Binary(vec![0xab; 24].into()),
        ];
        for id in ids {
            assert_eq!(amqp_id(&correl_id(id.clone())), id);
        }
    }
}
