//! A message as it arrives.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use keelmq_protocol::{
    Address, CorrelId, DeadLetter, Descriptor, Feedback, Import, MessageId, Persistence,
    Properties, PropertyValue, Reason, Refusal, Reports, Stamp, Tag,
};

use crate::Message;

/// A message from the broker. A clone shares the body.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Received {
    pub(crate) stamp: Box<Stamp>,
    pub(crate) descriptor: Box<Descriptor>,
    pub(crate) body: Bytes,
}

impl Received {
    /// Joins the parts of a delivery, for a program that gets them without a [`crate::Client`].
    pub fn from_parts(stamp: Stamp, descriptor: Descriptor, body: Bytes) -> Self {
        Self {
            stamp: Box::new(stamp),
            descriptor: Box::new(descriptor),
            body,
        }
    }

    /// What the sender said about it, as the protocol carries it.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// A new message with the same body and all that its sender set, and with what is left of its expiry and delay.
    pub fn to_message(&self) -> Message {
        let left = |time: SystemTime| time.duration_since(SystemTime::now()).unwrap_or_default();
        let mut message = Message::new(self.body.clone()).priority(self.priority());
        message.descriptor.clone_from(&self.descriptor);
        if !self.is_persistent() {
            message = message.persistence(Persistence::NonPersistent);
        }
        let expiry = self.expires_at().filter(|_| !self.is_expired()).map(left);
        if let Some(expiry) = expiry {
            message = message.expiry(expiry.max(Duration::from_millis(1)));
        }
        match self.due_at().map(left) {
            Some(delay)
                if expiry.is_none_or(|expiry| delay + Duration::from_millis(1) < expiry) =>
            {
                message.delay(delay)
            }
            _ => message,
        }
    }

    /// The same message, with all that the broker added: its id, put time, user, counts and dead-letter header.
    /// A put of it needs the right SETALL.
    pub fn to_message_with_identity(&self) -> Message {
        let mut message = self.to_message();
        message.options.expiry_ms = None;
        message.options.delay_ms = None;
        message.import = Some(Box::new(Import {
            stamp: Some(Stamp::clone(&self.stamp)),
            progress: None,
        }));
        message
    }

    /// The id that its put returned.
    pub fn id(&self) -> MessageId {
        self.stamp.id
    }

    /// The body, byte for byte.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// Whether it survives a restart of the broker.
    pub fn is_persistent(&self) -> bool {
        self.stamp.persistent
    }

    /// From 0 to 9.
    pub fn priority(&self) -> u8 {
        self.stamp.priority
    }

    /// How often it was got before, and rolled back. It stops at 65,535.
    pub fn backout_count(&self) -> u32 {
        self.stamp.backout_count
    }

    /// How often a consumer asked for a later try.
    pub fn retry_count(&self) -> u32 {
        self.stamp.retry_count
    }

    /// The last error text that a consumer gave for it.
    pub fn last_error(&self) -> Option<&str> {
        self.stamp.last_error.as_deref()
    }

    /// When its delay or backoff ends, in a browse.
    pub fn due_at(&self) -> Option<SystemTime> {
        self.stamp
            .due_at
            .map(|micros| SystemTime::UNIX_EPOCH + Duration::from_micros(micros))
    }

    /// The topic string that it was published on.
    pub fn topic(&self) -> Option<&str> {
        self.stamp
            .publication
            .as_ref()
            .map(|publication| publication.topic.as_str())
    }

    /// Whether it was published, and retained, before its subscription began.
    pub fn is_retained(&self) -> bool {
        self.stamp
            .publication
            .as_ref()
            .is_some_and(|publication| publication.retained)
    }

    /// Its ordering key.
    pub fn key(&self) -> Option<&str> {
        self.descriptor.key.as_deref()
    }

    /// The reports that its sender asked for.
    pub fn reports(&self) -> Reports {
        self.descriptor.reports
    }

    /// What it reports, if the broker made it as a report.
    pub fn feedback(&self) -> Option<Feedback> {
        self.stamp.feedback
    }

    /// When it was put, by the broker's clock.
    pub fn put_time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.stamp.put_time)
    }

    /// Whether it is a dead letter or a parked message that has expired. The broker keeps those for an operator.
    pub fn is_expired(&self) -> bool {
        self.stamp.expires_at == Some(Stamp::EXPIRED)
    }

    /// When it expires, by the broker's clock. It is the epoch for one that [has expired](Self::is_expired).
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.stamp
            .expires_at
            .map(|micros| SystemTime::UNIX_EPOCH + Duration::from_micros(micros))
    }

    /// Who put it, if the broker could identify the client.
    pub fn user(&self) -> Option<&str> {
        Some(&*self.stamp.user).filter(|user| !user.is_empty())
    }

    /// The correlation id.
    pub fn correl_id(&self) -> Option<&CorrelId> {
        self.descriptor.correl_id.as_ref()
    }

    /// Where the sender wants the answer.
    pub fn reply_to(&self) -> Option<&Address> {
        self.descriptor.reply_to.as_ref()
    }

    /// The body's media type.
    pub fn content_type(&self) -> Option<&str> {
        self.descriptor.content_type.as_deref()
    }

    /// One property, as text.
    pub fn property(&self, name: &str) -> Option<&str> {
        self.descriptor.properties.get(name).map(String::as_str)
    }

    /// All properties, as text.
    pub fn properties(&self) -> &BTreeMap<String, String> {
        &self.descriptor.properties
    }

    /// One property, with its type.
    pub fn typed_property(&self, name: &str) -> Option<PropertyValue> {
        self.typed_properties().get(name)
    }

    /// All properties, with their types.
    pub fn typed_properties(&self) -> Properties<'_> {
        self.descriptor.typed_properties()
    }

    /// The id that its sender gave it, such as a `JMSMessageID`.
    pub fn sender_id(&self) -> Option<CorrelId> {
        self.descriptor.extension.sender_id()
    }

    /// What kind of message it is, such as a `JMSType`.
    pub fn subject(&self) -> Option<&str> {
        self.descriptor.extension.subject()
    }

    /// Its sender's number for it within its key.
    pub fn key_sequence(&self) -> Option<u32> {
        self.descriptor.extension.key_sequence()
    }

    /// Whether the body is in AMQP's encoding. It is for a body that was neither one text nor one run of
    /// bytes, such as that of a JMS `MapMessage`.
    pub fn has_amqp_body(&self) -> bool {
        self.descriptor.extension.get(Tag::AMQP_BODY).is_some()
    }

    /// Why it is a dead letter, if it is one.
    pub fn dead_letter(&self) -> Option<&DeadLetter> {
        self.stamp.dead_letter.as_deref()
    }

    /// Where it is going, if it is on a transmission queue.
    pub fn destination(&self) -> Option<&Address> {
        self.stamp.destination.as_deref()
    }

    /// The address of the answer, and the answer with the correlation id that the sender waits for.
    pub(crate) fn address_reply(&self, mut reply: Message) -> Result<(Address, Message), Refusal> {
        let text = || {
            format!(
                "Message {} names no reply-to queue, so it cannot be answered.",
                self.id()
            )
        };
        let address = self
            .reply_to()
            .ok_or_else(|| Refusal::new(Reason::MISSING_REPLY_TO_Q, text()))?;
        let id = self.sender_id().unwrap_or(self.id().into());
        reply.descriptor.correl_id.get_or_insert(id);
        Ok((address.clone(), reply))
    }
}
