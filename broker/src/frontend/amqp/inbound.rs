//! From an AMQP message to a put.

use keelmq_amqp::message::{Head, Rest};
use keelmq_amqp::types::messaging::annotations::OwnedKey;
use keelmq_amqp::types::messaging::{MessageAnnotations, MessageId as AmqpId};
use keelmq_amqp::types::primitives::{Uuid, Value};
use keelmq_protocol::limits::MAX_PRIORITY;
use keelmq_protocol::{
    CorrelId, Descriptor, MessageId, Persistence, PropertyValue, PutOptions, Quoted, Reason,
    Refusal, Tag,
};

use super::address::Destination;

/// The property that makes a send idempotent.
const DEDUP_ID: &str = "keelmq_dedup_id";
/// Qpid JMS spells an id that is not a string with one of these, and escapes a string that looks like one.
pub const ID_PREFIX: &str = "ID:AMQP_";
/// The values of `x-opt-jms-dest` and `x-opt-jms-reply-to` for a topic and a temporary topic.
const JMS_TOPICS: [i64; 2] = [1, 3];

/// A message whose body may still be arriving.
#[derive(Debug)]
pub struct Inbound {
    /// Where an anonymous producer sends it.
    pub to: Option<String>,
    pub is_to_topic: bool,
    pub options: PutOptions,
    pub descriptor: Box<Descriptor>,
    pub has_expired: bool,
}

fn annotation<'a>(annotations: &'a MessageAnnotations, name: &str) -> Option<&'a Value> {
    let is_named =
        |key: &OwnedKey| matches!(key, OwnedKey::Symbol(symbol) if symbol.as_str() == name);
    annotations
        .0
        .iter()
        .find_map(|(key, value)| is_named(key).then_some(value))
}

/// Clients differ in which type they give a whole number.
pub fn integer(value: &Value) -> Option<i64> {
    match property_value(value.clone()) {
        PropertyValue::Byte(number) => Some(number.into()),
        PropertyValue::Short(number) => Some(number.into()),
        PropertyValue::Integer(number) => Some(number.into()),
        PropertyValue::Long(number) => Some(number),
        // JavaScript has no other type for a time.
        PropertyValue::Double(number) => Some(number as i64),
        _ => None,
    }
}

/// The nearest of keelmq's types. An AMQP receiver gets the sections as they came, and so the exact type.
fn property_value(value: Value) -> PropertyValue {
    match value {
        Value::Null => PropertyValue::Null,
        Value::Bool(value) => value.into(),
        Value::Byte(value) => value.into(),
        Value::Short(value) => value.into(),
        Value::Int(value) => value.into(),
        Value::Long(value) => value.into(),
        Value::Ubyte(value) => i16::from(value).into(),
        Value::Ushort(value) => i32::from(value).into(),
        Value::Uint(value) => i64::from(value).into(),
        Value::Ulong(value) => {
            i64::try_from(value).map_or_else(|_| value.to_string().into(), Into::into)
        }
        Value::Float(value) => value.0.into(),
        Value::Double(value) => value.0.into(),
        Value::Timestamp(time) => time.milliseconds().into(),
        Value::String(text) => text.into(),
        Value::Symbol(symbol) => symbol.into_inner().into(),
        Value::Char(character) => character.to_string().into(),
        Value::Uuid(uuid) => spell_uuid(&uuid).into(),
        Value::Binary(bytes) => bytes.into_vec().into(),
        Value::Decimal32(number) => number.into_inner().to_vec().into(),
        Value::Decimal64(number) => number.into_inner().to_vec().into(),
        Value::Decimal128(number) => number.into_inner().to_vec().into(),
        // AMQP allows none of these in a property.
        Value::Described(_) | Value::List(_) | Value::Map(_) | Value::Array(_) => {
            PropertyValue::Null
        }
    }
}

fn spell_uuid(uuid: &Uuid) -> String {
    let digits = hex::encode(uuid.as_inner());
    [0..8, 8..12, 12..16, 16..20, 20..32]
        .map(|group| &digits[group])
        .join("-")
}

/// `outbound.rs` turns the result back into the same id.
pub fn correl_id(id: AmqpId) -> CorrelId {
    CorrelId::Text(match id {
        AmqpId::Binary(bytes) => match bytes[..].try_into() {
            Ok(bytes) => return CorrelId::Id(MessageId(bytes)),
            Err(_) => format!("{ID_PREFIX}BINARY:{}", hex::encode_upper(bytes)),
        },
        AmqpId::Ulong(number) => format!("{ID_PREFIX}ULONG:{number}"),
        AmqpId::Uuid(uuid) => format!("{ID_PREFIX}UUID:{}", spell_uuid(&uuid)),
        AmqpId::String(text) if text.starts_with(ID_PREFIX) => format!("{ID_PREFIX}STRING:{text}"),
        AmqpId::String(text) => text,
    })
}

/// Most libraries leave `durable` false unless told, and their users' orders must still survive a restart. JMS is
/// persistent by default, so there a message that is not durable is a choice.
fn persistence_of(head: &Head) -> Persistence {
    let is_chosen = annotation(&head.annotations, "x-opt-jms-msg-type").is_some()
        || annotation(&head.annotations, "x-opt-non-persistent")
            .is_some_and(|value| *value != Value::Bool(false));
    if is_chosen && !head.header.durable {
        Persistence::NonPersistent
    } else {
        Persistence::Default
    }
}

impl Inbound {
    /// `user` is the sender, and `now` is in milliseconds since 1970.
    pub fn new(head: Head, user: &str, now: i64) -> Result<Self, Refusal> {
        let number = |name| annotation(&head.annotations, name).and_then(integer);
        let names_topic = |name| number(name).is_some_and(|kind| JMS_TOPICS.contains(&kind));
        let persistence = persistence_of(&head);
        let properties = head.properties;
        if let Some(claimed) = properties
            .user_id
            .filter(|claimed| !claimed.is_empty() && claimed[..] != *user.as_bytes())
        {
            let text = format!(
                "The message has the user-id {}, and its sender is {}. Leave it out, or log in as that user.",
                Quoted(&String::from_utf8_lossy(&claimed)),
                Quoted(user)
            );
            return Err(Refusal::new(Reason::NOT_AUTHORIZED, text));
        }
        // Some libraries write 0 for a time that is not set.
        let expires_at = properties
            .absolute_expiry_time
            .map(|time| time.milliseconds())
            .filter(|time| *time != 0);
        let ttl = head.header.ttl.filter(|ttl| *ttl > 0).map(i64::from);
        let lifetime = ttl.or(expires_at.map(|time| time.saturating_sub(now)));
        let options = PutOptions {
            persistence,
            priority: Some(head.header.priority.0.min(MAX_PRIORITY)),
            expiry_ms: lifetime.and_then(|left| left.try_into().ok()),
            delay_ms: number("x-opt-delivery-time")
                .and_then(|time| time.saturating_sub(now).try_into().ok()),
            dedup_id: head
                .application_properties
                .get(DEDUP_ID)
                .map(|id| property_value(id.clone()).to_string()),
            retain: false,
        };
        let reply_to = properties
            .reply_to
            .map(|address| Destination::parse(&address, names_topic("x-opt-jms-reply-to")));
        let content_type = properties
            .content_type
            .map(|symbol| symbol.into_inner())
            .filter(|text| !text.is_empty());
        let mut descriptor = Box::new(Descriptor {
            correl_id: properties.correlation_id.map(correl_id),
            reply_to: match reply_to {
                Some(Ok(Destination::Queue(address))) => Some(address),
                _ => None,
            },
            content_type: content_type
                .or(head.has_text.then(|| "text/plain;charset=utf-8".to_owned())),
            key: properties.group_id.filter(|key| !key.is_empty()),
            ..Descriptor::default()
        });
        let values = head.application_properties.into_inner().into_iter();
        descriptor.set_properties(values.map(|(name, value)| (name, property_value(value))));
        let extension = &mut descriptor.extension;
        if let Some(id) = properties.message_id {
            extension.set_sender_id(&correl_id(id));
        }
        if let Some(subject) = properties.subject {
            extension.set_subject(&subject);
        }
        if let Some(sequence) = properties
            .group_sequence
            .filter(|sequence| *sequence != 0 || descriptor.key.is_some())
        {
            extension.set_key_sequence(sequence);
        }
        if let Some(time) = properties
            .creation_time
            .filter(|time| time.milliseconds() != 0)
        {
            extension.set_creation_time(time.milliseconds());
        }
        Ok(Self {
            to: properties.to,
            is_to_topic: names_topic("x-opt-jms-dest"),
            options,
            descriptor,
            has_expired: lifetime.is_some_and(|left| left <= 0),
        })
    }
}

/// Adds what is known only once the whole message has arrived.
pub fn add_wrapping(descriptor: &mut Descriptor, rest: &Rest) {
    descriptor.extension.set(Tag::AMQP_SECTIONS, &rest.wrapping);
    if rest.is_encoded {
        descriptor.extension.set(Tag::AMQP_BODY, &[]);
    }
}
