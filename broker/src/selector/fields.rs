//! The headers and properties that a selector can name, with the values that a JMS application sees.

use std::borrow::Cow;
use std::cell::Cell;

use keelmq_protocol::{CorrelId, MessageId, Properties, PropertyType, PropertyValue};

use super::evaluate::Value;
use super::number::Number;
use crate::journal::Envelope;

/// Qpid JMS spells a binary id with this prefix and capital hexadecimal digits.
const BINARY_ID: &str = "ID:AMQP_BINARY:";
/// It adds this prefix to a message id that lacks the `ID:` which JMS demands.
const BARE_ID: &str = "ID:AMQP_NO_PREFIX:";
/// These headers change, or depend on the reader.
const NOT_SELECTABLE: [&str; 6] = [
    "JMSXDeliveryCount",
    "JMSRedelivered",
    "JMSDestination",
    "JMSReplyTo",
    "JMSExpiration",
    "JMSDeliveryTime",
];

#[derive(Debug)]
pub(super) enum Field {
    DeliveryMode,
    Priority,
    MessageId,
    Timestamp,
    CorrelationId,
    Type,
    GroupId,
    GroupSequence,
    UserId,
    Property(String),
}

impl Field {
    /// None for a header that no selector may use.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "JMSDeliveryMode" => Self::DeliveryMode,
            "JMSPriority" => Self::Priority,
            "JMSMessageID" => Self::MessageId,
            "JMSTimestamp" => Self::Timestamp,
            "JMSCorrelationID" => Self::CorrelationId,
            "JMSType" => Self::Type,
            "JMSXGroupID" => Self::GroupId,
            "JMSXGroupSeq" => Self::GroupSequence,
            "JMSXUserID" => Self::UserId,
            _ if NOT_SELECTABLE.contains(&name) => return None,
            _ => Self::Property(name.to_owned()),
        })
    }
}

fn spell(id: MessageId) -> String {
    format!("{BINARY_ID}{}", id.to_string().to_ascii_uppercase())
}

/// The correlation id whose `JMSCorrelationID` is this text.
pub(super) fn correl_id_of_text(text: &str) -> CorrelId {
    let id = text.strip_prefix(BINARY_ID).and_then(|id| id.parse().ok());
    match id {
        Some(id) if spell(id) == text => CorrelId::Id(id),
        _ => CorrelId::Text(text.to_owned()),
    }
}

/// A message that is being tested.
pub struct Subject<'a> {
    envelope: &'a Envelope,
    properties: Properties<'a>,
    id: MessageId,
    priority: u8,
    persistent: bool,
    pub(super) searched: Cell<usize>,
}

impl<'a> Subject<'a> {
    pub fn new(envelope: &'a Envelope, id: MessageId, priority: u8, persistent: bool) -> Self {
        Self {
            envelope,
            properties: Properties::new(&envelope.properties, &envelope.extension),
            id,
            priority,
            persistent,
            searched: Cell::new(0),
        }
    }

    /// The characters that patterns have searched in it so far. A search for plain text counts for less.
    pub fn search_cost(&self) -> usize {
        self.searched.get()
    }

    /// It compares as the index of a queue does.
    pub(super) fn has_correl_id(&self, wanted: &CorrelId) -> bool {
        let id = self.envelope.correl_id.clone();
        id.is_some_and(|id| id.for_matching() == *wanted)
    }

    /// None is null.
    pub(super) fn value_of(&self, field: &Field) -> Option<Value<'a>> {
        let envelope = self.envelope;
        let text = |text: &'a str| Value::Text(Cow::Borrowed(text));
        let integer = |number: i32| Value::Number(Number::Int(number));
        Some(match field {
            Field::DeliveryMode if self.persistent => text("PERSISTENT"),
            Field::DeliveryMode => text("NON_PERSISTENT"),
            Field::Priority => integer(self.priority.into()),
            Field::MessageId => Value::Text(self.jms_message_id().into()),
            Field::Timestamp => {
                let put_time = (envelope.put_time / 1000) as i64;
                let time = envelope.extension.creation_time().unwrap_or(put_time);
                Value::Number(Number::Long(time))
            }
            Field::CorrelationId => match envelope.correl_id.as_ref()? {
                CorrelId::Id(id) => Value::Text(spell(*id).into()),
                CorrelId::Text(id) => text(id),
            },
            Field::Type => text(envelope.extension.subject()?),
            Field::GroupId => text(envelope.key.as_ref()?),
            Field::GroupSequence => integer(envelope.extension.key_sequence()? as i32),
            Field::UserId if envelope.user.is_empty() => return None,
            Field::UserId => text(&envelope.user),
            Field::Property(name) => self.property(name)?,
        })
    }

    fn jms_message_id(&self) -> String {
        match self.envelope.id_for_replies(self.id) {
            CorrelId::Id(id) => spell(id),
            CorrelId::Text(id) if id.starts_with("ID:") => id,
            CorrelId::Text(id) => format!("{BARE_ID}{id}"),
        }
    }

    fn property(&self, name: &str) -> Option<Value<'a>> {
        /// No number is written with more characters, and parsing a longer text would only take time.
        const LONGEST_NUMBER: usize = 32;
        let (text, kind) = self.properties.get_text(name)?;
        let value = match kind {
            PropertyType::Bytes => return Some(Value::Bytes),
            PropertyType::String => None,
            _ if text.len() > LONGEST_NUMBER => None,
            kind => kind.parse(text),
        };
        Some(match value {
            Some(PropertyValue::Null) => return None,
            Some(PropertyValue::Boolean(value)) => Value::Boolean(value),
            Some(PropertyValue::Byte(value)) => Value::Number(Number::Int(value.into())),
            Some(PropertyValue::Short(value)) => Value::Number(Number::Int(value.into())),
            Some(PropertyValue::Integer(value)) => Value::Number(Number::Int(value)),
            Some(PropertyValue::Long(value)) => Value::Number(Number::Long(value)),
            Some(PropertyValue::Float(value)) => Value::Number(Number::Float(value)),
            Some(PropertyValue::Double(value)) => Value::Number(Number::Double(value)),
            _ => Value::Text(text.into()),
        })
    }
}
