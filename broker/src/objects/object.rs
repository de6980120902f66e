//! One defined object, and views of it that know its type.

use std::fmt;
use std::ops::Deref;

use keelmq_protocol::{Reason, Refusal};
use keelmq_storage::Extent;

use super::{
    Attribute, Attributes, ChannelConfig, Config, Kind, Policy, QmgrConfig, QueueConfig,
    SubscriptionConfig, TopicConfig, in_mqsc,
};
use crate::ids::{ChannelId, ObjectId, QueueId};

#[derive(Debug)]
pub struct Object {
    pub id: ObjectId,
    pub kind: Kind,
    pub name: String,
    /// As they are stored and displayed. The engine reads `policy` and `config`, which are parsed from these.
    pub attributes: Attributes,
    pub policy: Policy,
    pub config: Config,
    /// Its record. A temporary object has none.
    pub logged: Option<Extent>,
}

/// An object of a known type. It dereferences to that type's configuration.
#[derive(Debug)]
pub struct Def<'a, I, C> {
    pub id: I,
    pub name: &'a str,
    pub object: &'a Object,
    pub config: &'a C,
}

pub type QmgrDef<'a> = Def<'a, ObjectId, QmgrConfig>;
pub type QueueDef<'a> = Def<'a, QueueId, QueueConfig>;
pub type ChannelDef<'a> = Def<'a, ChannelId, ChannelConfig>;
pub type TopicDef<'a> = Def<'a, ObjectId, TopicConfig>;
pub type SubscriptionDef<'a> = Def<'a, ObjectId, SubscriptionConfig>;

impl<I: Copy, C> Clone for Def<'_, I, C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I: Copy, C> Copy for Def<'_, I, C> {}

impl<I, C> Deref for Def<'_, I, C> {
    type Target = C;

    fn deref(&self) -> &C {
        self.config
    }
}

impl<I, C> fmt::Display for Def<'_, I, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.object.fmt(f)
    }
}

impl Object {
    pub fn new(id: ObjectId, kind: Kind, name: String, attributes: Attributes) -> Self {
        Self {
            id,
            kind,
            name,
            policy: Policy::parse(kind, &attributes),
            config: Config::parse(kind, &attributes),
            attributes,
            logged: None,
        }
    }

    pub fn with_attributes(&self, attributes: Attributes) -> Self {
        Self::new(self.id, self.kind, self.name.clone(), attributes)
    }

    fn view<'a, I, C>(&'a self, id: I, config: &'a C) -> Option<Def<'a, I, C>> {
        Some(Def {
            id,
            name: &self.name,
            object: self,
            config,
        })
    }

    pub fn as_qmgr(&self) -> Option<QmgrDef<'_>> {
        let Config::Qmgr(config) = &self.config else {
            return None;
        };
        self.view(self.id, &**config)
    }

    /// Only a local queue gives one.
    pub fn as_queue(&self) -> Option<QueueDef<'_>> {
        let Config::Queue(config) = &self.config else {
            return None;
        };
        self.view(QueueId(self.id.0), &**config)
    }

    pub fn as_channel(&self) -> Option<ChannelDef<'_>> {
        let Config::Channel(config) = &self.config else {
            return None;
        };
        self.view(ChannelId(self.id.0), &**config)
    }

    pub fn as_topic(&self) -> Option<TopicDef<'_>> {
        let Config::Topic(config) = &self.config else {
            return None;
        };
        self.view(self.id, &**config)
    }

    pub fn as_subscription(&self) -> Option<SubscriptionDef<'_>> {
        let Config::Subscription(config) = &self.config else {
            return None;
        };
        self.view(self.id, &**config)
    }

    pub fn is_transmission_queue(&self) -> bool {
        self.as_queue().is_some_and(|queue| queue.transmits)
    }

    /// Whether it is the supplied object from which DEFINE copies. Such an object never runs, and may lack anything.
    pub fn is_default_object(&self) -> bool {
        self.kind.default_object() == Some(&self.name)
    }

    /// As it follows ALTER in MQSC.
    pub fn in_alter(&self) -> String {
        if self.kind.is_channel() {
            format!("{self} CHLTYPE({})", self.kind.keyword())
        } else {
            self.to_string()
        }
    }

    /// Refuses an object whose type or settings ask for something that keelmq does not have.
    pub fn check_built(&self) -> Result<(), Refusal> {
        let text = match (self.kind.unbuilt(), self.policy.blocked_by) {
            (Some(why), _) => format!("{} cannot run. {why}", self.in_alter()),
            (
                _,
                Some(Attribute {
                    name,
                    help,
                    default,
                    ..
                }),
            ) => format!(
                "{self} has {name}, which is not built. {help} To do without it, use ALTER {} {name}('{default:1}').",
                self.in_alter()
            ),
            _ => return Ok(()),
        };
        Err(Refusal::new(Reason::FUNCTION_NOT_SUPPORTED, text))
    }
}

/// Shows the object as MQSC names it: `QLOCAL(ORDERS)`, in quotes if its case matters.
impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::QueueManager => f.write_str("QMGR"),
            kind if kind.is_channel() => write!(f, "CHANNEL({})", in_mqsc(&self.name)),
            kind => write!(f, "{}({})", kind.keyword(), in_mqsc(&self.name)),
        }
    }
}
