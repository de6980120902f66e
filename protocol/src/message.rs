//! What travels with a body: its id, what the sender said, and what the broker added.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_CORREL_TEXT, MAX_DESCRIPTOR, MAX_LABEL, MAX_PRIORITY};
use crate::{Extension, Feedback, Publication, Quoted, Reason, Refusal, Reports, check_name};

/// The random identity that the broker gives a client.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SessionId(pub [u8; 16]);

/// A message's identity: its sender's session, then the number of the request that put it.
///
/// It is written and parsed as 48 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MessageId(#[serde(with = "crate::encoding::id_bytes")] pub [u8; 24]);

impl MessageId {
    /// The id of the message that request `number` of `session` puts.
    pub fn new(session: SessionId, number: u64) -> Self {
        let mut bytes = [0; 24];
        bytes[..16].copy_from_slice(&session.0);
        bytes[16..].copy_from_slice(&number.to_be_bytes());
        Self(bytes)
    }

    /// The number that [`Self::new`] was given.
    pub fn number(self) -> u64 {
        u64::from_be_bytes(*self.0.last_chunk().expect("an id has 24 bytes"))
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A text that is not a message id.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("a message id is 48 hexadecimal digits")]
pub struct InvalidId;

impl FromStr for MessageId {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let mut bytes = [0; 24];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| InvalidId)?;
        Ok(Self(bytes))
    }
}

/// What ties a message to another, or to something in the application.
///
/// A text of 48 hexadecimal digits converts to [`CorrelId::Id`], so a printed id matches the id.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum CorrelId {
    /// The id of another message, as a reply carries its request's.
    Id(MessageId),
    /// A text of the application's, such as an order number.
    Text(String),
}

impl CorrelId {
    /// The form in which a get compares it. JMS writes 24 bytes as `ID:` and 48 digits, and that text matches them.
    pub fn for_matching(self) -> Self {
        match &self {
            Self::Id(_) => self,
            Self::Text(text) => text
                .strip_prefix("ID:")
                .unwrap_or(text)
                .parse()
                .map_or(self, Self::Id),
        }
    }

    /// Refuses a text that is too long.
    pub fn check(&self) -> Result<(), Refusal> {
        match self {
            Self::Text(text) if text.len() > MAX_CORREL_TEXT => Err(Refusal::new(
                Reason::MD_ERROR,
                format!(
                    "A correlation id or a sender's id has {} bytes, and may have {MAX_CORREL_TEXT}. \
                     Put longer text in a property.",
                    text.len()
                ),
            )),
            _ => Ok(()),
        }
    }
}

impl From<MessageId> for CorrelId {
    fn from(id: MessageId) -> Self {
        Self::Id(id)
    }
}

impl From<String> for CorrelId {
    fn from(text: String) -> Self {
        text.parse().map_or(Self::Text(text), Self::Id)
    }
}

impl From<&str> for CorrelId {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl fmt::Display for CorrelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

/// A queue, and the queue manager that has it. As text it is `QUEUE` or `QUEUE@QMGR`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Address {
    /// The queue's name.
    pub queue: String,
    /// The queue manager's name. None means the one that the client is connected to.
    pub qmgr: Option<String>,
}

impl Address {
    /// Refuses a part that cannot be a name.
    pub fn check(&self) -> Result<(), Refusal> {
        for name in std::iter::once(&self.queue).chain(&self.qmgr) {
            if let Err(why) = check_name(name) {
                let text = format!("{} is not a name: {why}.", Quoted(name));
                return Err(Refusal::new(Reason::OBJECT_NAME_ERROR, text));
            }
        }
        Ok(())
    }
}

impl From<&str> for Address {
    fn from(text: &str) -> Self {
        match text.split_once('@') {
            Some((queue, qmgr)) => Self {
                queue: queue.to_owned(),
                qmgr: Some(qmgr.to_owned()),
            },
            None => Self {
                queue: text.to_owned(),
                qmgr: None,
            },
        }
    }
}

impl From<String> for Address {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&String> for Address {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<&Address> for Address {
    fn from(address: &Address) -> Self {
        address.clone()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.qmgr {
            Some(qmgr) => write!(f, "{}@{qmgr}", self.queue),
            None => f.write_str(&self.queue),
        }
    }
}

/// What the sender says about a message, for its receiver.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Descriptor {
    /// What a get can match, besides the message's id.
    pub correl_id: Option<CorrelId>,
    /// Where the answer goes.
    pub reply_to: Option<Address>,
    /// The body's media type.
    pub content_type: Option<String>,
    /// The application's own names and values, as text. [`Self::typed_properties`] adds their types.
    pub properties: BTreeMap<String, String>,
    /// Messages with one key are delivered one at a time, in order.
    pub key: Option<String>,
    /// The reports that the sender asks for.
    pub reports: Reports,
    /// Whoever encodes the descriptor appends this block.
    #[serde(skip)]
    pub extension: Extension,
}

impl Descriptor {
    /// Refuses a descriptor that is too large or holds a bad value.
    pub fn check(&self) -> Result<(), Refusal> {
        for id in self.correl_id.iter().chain(&self.extension.sender_id()) {
            id.check()?;
        }
        if let Some(address) = &self.reply_to {
            address.check()?;
        }
        check_label("key", self.key.as_deref())?;
        if self.reports.any() && self.reply_to.is_none() {
            return Err(Refusal::new(
                Reason::MISSING_REPLY_TO_Q,
                "The message asks for reports. Name a reply-to queue for them.",
            ));
        }
        let size = self.size();
        if size > MAX_DESCRIPTOR {
            let text = format!(
                "The properties and headers take {size} bytes, and may take {MAX_DESCRIPTOR}. \
                 Move the large values into the body."
            );
            return Err(Refusal::new(Reason::MD_ERROR, text));
        }
        Ok(())
    }

    /// An upper bound on the encoded size of the properties, the content type and the extension block.
    pub fn size(&self) -> usize {
        const LENGTH_PREFIX: usize = 3;
        let properties = self
            .properties
            .iter()
            .flat_map(|(name, value)| [name, value]);
        properties
            .chain(&self.content_type)
            .map(|text| LENGTH_PREFIX + text.len())
            .sum::<usize>()
            + self.extension.as_bytes().len()
    }
}

/// Whether a message survives a restart of the broker.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Persistence {
    /// Persistent, unless the queue is temporary.
    #[default]
    Default,
    /// Persistent. A temporary queue refuses it.
    Persistent,
    /// Never waits for the disk, and is gone after a restart.
    NonPersistent,
    /// As the queue's DEFPSIST says.
    AsQueue,
}

/// How the sender wants a message treated.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PutOptions {
    /// Whether it survives a restart.
    pub persistence: Persistence,
    /// From 0 to 9, highest first. None takes the queue's DEFPRTY.
    pub priority: Option<u8>,
    /// Milliseconds from the put until the message is discarded.
    pub expiry_ms: Option<u64>,
    /// Within the queue's DEDUPINT, a second put with this id stores nothing.
    pub dedup_id: Option<String>,
    /// Milliseconds from the put until the message may be delivered.
    pub delay_ms: Option<u64>,
    /// Whether a publication is kept for later subscribers.
    pub retain: bool,
}

impl PutOptions {
    /// Refuses a value out of range.
    pub fn check(&self) -> Result<(), Refusal> {
        if let Some(priority) = self.priority.filter(|priority| *priority > MAX_PRIORITY) {
            let text = format!("The priority is {priority}. Use one from 0 to {MAX_PRIORITY}.");
            return Err(Refusal::new(Reason::PRIORITY_ERROR, text));
        }
        if self.expiry_ms == Some(0) {
            let text =
                "The expiry is 0, so nobody could get the message. Use 1 ms or more, or none.";
            return Err(Refusal::new(Reason::EXPIRY_ERROR, text));
        }
        if self
            .expiry_ms
            .is_some_and(|expiry| Some(expiry) <= self.delay_ms)
        {
            return Err(Refusal::new(
                Reason::EXPIRY_ERROR,
                "The message would expire before its delay ends. Both count from the put.",
            ));
        }
        check_label("deduplication id", self.dedup_id.as_deref())
    }
}

/// Checks a key or a deduplication id. An empty one is refused: it nearly always comes from a
/// variable that was never set, and would tie unrelated messages together.
fn check_label(what: &str, label: Option<&str>) -> Result<(), Refusal> {
    match label
        .map(str::len)
        .filter(|length| !(1..=MAX_LABEL).contains(length))
    {
        Some(length) => Err(Refusal::new(
            Reason::MD_ERROR,
            format!("The {what} has {length} bytes. Give one of 1 to {MAX_LABEL}, or none."),
        )),
        None => Ok(()),
    }
}

/// What the broker says about a message. Times are microseconds since 1970, UTC.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// The message's identity.
    pub id: MessageId,
    /// Whether it survives a restart.
    pub persistent: bool,
    /// From 0 to 9.
    pub priority: u8,
    /// How often a get of it was rolled back.
    pub backout_count: u32,
    /// When it was put.
    pub put_time: u64,
    /// When it expires, or [`Stamp::EXPIRED`].
    pub expires_at: Option<u64>,
    /// Who put it. Empty for a client that was not identified.
    #[serde(deserialize_with = "crate::encoding::shared_text")]
    pub user: Arc<str>,
    /// Where it is going, while it is on a transmission queue.
    pub destination: Option<Arc<Address>>,
    /// Why it is on a dead-letter queue.
    pub dead_letter: Option<Box<DeadLetter>>,
    /// How often a consumer asked for a later try.
    pub retry_count: u32,
    /// The last error text that a consumer gave for it.
    pub last_error: Option<String>,
    /// The end of its delay, while it has one.
    pub due_at: Option<u64>,
    /// What it reports, if it is a report.
    pub feedback: Option<Feedback>,
    /// Its topic, if it was published.
    pub publication: Option<Box<Publication>>,
}

impl Stamp {
    /// The expiry time of a dead letter or a parked message that has expired, and is kept for an operator.
    pub const EXPIRED: u64 = 0;

    /// The stamp of a new persistent message of priority 0.
    pub fn new(id: MessageId, put_time: u64) -> Self {
        Self {
            id,
            persistent: true,
            priority: 0,
            backout_count: 0,
            put_time,
            expires_at: None,
            user: Arc::default(),
            destination: None,
            dead_letter: None,
            retry_count: 0,
            last_error: None,
            due_at: None,
            feedback: None,
            publication: None,
        }
    }
}

/// What a broker adds to a message that it could not deliver.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetter {
    /// The reason, and its explanation at the time.
    pub cause: Refusal,
    /// The queue and the queue manager that it was meant for.
    pub intended: Address,
    /// When it became a dead letter, in microseconds since 1970.
    pub time: u64,
    /// The queue manager that made it one.
    pub by_qmgr: String,
    /// The part of that queue manager, such as `CHANNEL(TO.QM2)`.
    pub by: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_printed_id_correlates_with_the_id_in_either_case() {
        let id = MessageId::new(SessionId([0xab; 16]), 7);
        assert_eq!(
            id.to_string(),
            format!("{}0000000000000007", "ab".repeat(16))
        );
        assert_eq!(
            CorrelId::from(id.to_string().to_uppercase()),
            CorrelId::Id(id)
        );
        assert_eq!(CorrelId::from("order-7"), CorrelId::Text("order-7".into()));
    }

    #[test]
    fn many_tiny_properties_count_towards_the_limit() {
        let properties = (0..5000).map(|n| (n.to_string(), String::new())).collect();
        let descriptor = Descriptor {
            properties,
            ..Descriptor::default()
        };
        assert_eq!(descriptor.check().unwrap_err().reason, Reason::MD_ERROR);
    }
}
