//! A message as it is sent.

use std::time::Duration;

use bytes::Bytes;
use keelmq_protocol::limits::{MAX_BODY, MAX_LABEL};
use keelmq_protocol::{
    Address, CorrelId, Descriptor, Import, Persistence, Progress, PropertyValue, PutOptions,
    Reason, Refusal, Reports, Tag,
};

/// A message to put. Text and bytes convert to one, so `queue.put("hello")` works.
///
/// ```
/// # use std::time::Duration;
/// let order = keelmq_client::Message::new(r#"{"order":17}"#)
///     .content_type("application/json")
///     .correl_id("order-17")
///     .property("region", "eu")
///     .typed_property("amount", 120)
///     .priority(7)
///     .expiry(Duration::from_secs(60));
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct Message {
    pub(crate) body: Bytes,
    pub(crate) options: PutOptions,
    pub(crate) descriptor: Box<Descriptor>,
    pub(crate) import: Option<Box<Import>>,
}

impl Message {
    /// A persistent message, with the queue's default priority and no expiry.
    pub fn new(body: impl Into<Bytes>) -> Self {
        Self {
            body: body.into(),
            ..Self::default()
        }
    }

    /// Replaces the body, so that one message can serve as a pattern for many.
    pub fn with_body(mut self, body: impl Into<Bytes>) -> Self {
        self.body = body.into();
        self
    }

    /// Replaces all that the sender says about the message with what a [`crate::Received::descriptor`] holds.
    pub fn with_descriptor(mut self, descriptor: Descriptor) -> Self {
        *self.descriptor = descriptor;
        self
    }

    /// From 0 to 9. The highest is delivered first.
    pub fn priority(mut self, priority: u8) -> Self {
        self.options.priority = Some(priority);
        self
    }

    /// The put does not wait for the disk, and the message does not survive a restart of the broker.
    pub fn non_persistent(self) -> Self {
        self.persistence(Persistence::NonPersistent)
    }

    /// Says whether the message survives a restart, or leaves that to the queue's DEFPSIST.
    pub fn persistence(mut self, persistence: Persistence) -> Self {
        self.options.persistence = persistence;
        self
    }

    /// The broker discards the message if nobody has got it this long after the put.
    pub fn expiry(mut self, after: Duration) -> Self {
        self.options.expiry_ms = Some(whole_millis(after));
        self
    }

    /// Makes the put idempotent. Within the queue's DEDUPINT, an hour by default, another put with this id
    /// stores nothing and returns the first message's id, even if that message is gone. Up to 256 bytes.
    pub fn dedup_id(mut self, id: impl Into<String>) -> Self {
        self.options.dedup_id = Some(id.into());
        self
    }

    /// What a get can match: a message id, or up to 128 bytes of text.
    pub fn correl_id(mut self, correl_id: impl Into<CorrelId>) -> Self {
        self.descriptor.correl_id = Some(correl_id.into());
        self
    }

    /// Messages with one key are delivered one at a time, in the order in which they were stored. Up to 256 bytes.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.descriptor.key = Some(key.into());
        self
    }

    /// Nobody gets the message until this long after the put.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.options.delay_ms = Some(whole_millis(delay));
        self
    }

    /// Keeps a publication for later subscribers, in place of the one that its topic had.
    pub fn retained(mut self) -> Self {
        self.options.retain = true;
        self
    }

    /// Asks for reports on the reply-to queue. Each has this message's id as its correlation id.
    pub fn reports(mut self, reports: Reports) -> Self {
        self.descriptor.reports = reports;
        self
    }

    /// The queue for the answer.
    pub fn reply_to(mut self, queue: impl Into<Address>) -> Self {
        self.descriptor.reply_to = Some(queue.into());
        self
    }

    /// The body's media type.
    pub fn content_type(mut self, content_type: impl Into<String>) -> Self {
        self.descriptor.content_type = Some(content_type.into());
        self
    }

    /// Sets one property, as text. Together they may take 32 KiB.
    pub fn property(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.typed_property(name, value.into())
    }

    /// Sets one property, with its type. A selector compares only numbers with numbers.
    pub fn typed_property(self, name: impl Into<String>, value: impl Into<PropertyValue>) -> Self {
        self.typed_properties([(name.into(), value.into())])
    }

    /// Sets many properties.
    pub fn typed_properties(
        mut self,
        properties: impl IntoIterator<Item = (String, PropertyValue)>,
    ) -> Self {
        self.descriptor.set_properties(properties);
        self
    }

    /// The application's own id for the message, up to 128 bytes. JMS shows it as `JMSMessageID`, and
    /// replies and reports carry it as their correlation id. The broker still gives the message an id too.
    pub fn sender_id(mut self, id: impl Into<CorrelId>) -> Self {
        self.descriptor.extension.set_sender_id(&id.into());
        self
    }

    /// What kind of message it is. JMS shows it as `JMSType`.
    pub fn subject(mut self, subject: &str) -> Self {
        self.descriptor.extension.set_subject(subject);
        self
    }

    /// The message's number within its key, for the receiver. It does not change the order of delivery.
    pub fn key_sequence(mut self, sequence: u32) -> Self {
        self.descriptor.extension.set_key_sequence(sequence);
        self
    }

    /// Says that the body is the encoded body sections of an AMQP message. See [`crate::Received::has_amqp_body`].
    pub fn amqp_body(mut self) -> Self {
        self.descriptor.extension.set(Tag::AMQP_BODY, &[]);
        self
    }

    /// Says where the message is in a file that is being imported. The broker remembers for a week how far the file
    /// has come on this queue. It stores nothing for a place up to there, and answers as for a duplicate, with an id
    /// whose last 8 bytes are the number of that place.
    pub fn progress(mut self, progress: Progress) -> Self {
        self.import.get_or_insert_default().progress = Some(progress);
        self
    }

    /// Refuses what no frame could carry. Every put does this first.
    pub fn check(&self) -> Result<(), Refusal> {
        if self.body.len() > MAX_BODY as usize {
            let text = format!(
                "The body has {} bytes, and no queue manager takes more than {MAX_BODY}. Split it, or send its location.",
                self.body.len()
            );
            return Err(Refusal::new(Reason::MSG_TOO_BIG_FOR_Q_MGR, text));
        }
        // The options are left for the broker to check, so that their refusal also stops a
        // producer's later puts. Only an id that may not fit in a frame is refused here.
        if self
            .options
            .dedup_id
            .as_ref()
            .is_some_and(|id| id.len() > MAX_LABEL)
        {
            self.options.check()?;
        }
        if let Some(import) = &self.import {
            import.check()?;
        }
        self.descriptor.check()
    }
}

/// Rounds up, so that a short time never becomes none.
pub(crate) fn whole_millis(time: Duration) -> u64 {
    time.as_nanos()
        .div_ceil(1_000_000)
        .try_into()
        .unwrap_or(u64::MAX)
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

impl From<&[u8]> for Message {
    fn from(bytes: &[u8]) -> Self {
        Self::new(Bytes::copy_from_slice(bytes))
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

impl From<Vec<u8>> for Message {
    fn from(bytes: Vec<u8>) -> Self {
        Self::new(bytes)
    }
}

impl From<Bytes> for Message {
    fn from(bytes: Bytes) -> Self {
        Self::new(bytes)
    }
}
