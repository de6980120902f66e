//! Each object's attributes as typed fields. They are parsed once, when the object is defined.

mod channel;
mod expiry_cap;
mod fields;
mod queue;
mod security;
mod topic;

use std::time::Duration;

pub use channel::{ChannelConfig, ListenerConfig};
pub use expiry_cap::is_only_expiry_cap;
use fields::Fields;
pub use queue::{AliasConfig, QueueConfig, RemoteConfig, StreamConfig, TriggerConfig, TriggerType};
pub use security::{
    AuthInfoConfig, AuthorityConfig, PasswordCheck, RuleConfig, RuleMatch, UserConfig, UserSource,
};
pub use topic::{DeliveryRule, SubscriptionConfig, TopicConfig};

use super::{Attribute, Attributes, Kind, Namespace, Role};

#[derive(Debug)]
pub enum Config {
    Qmgr(Box<QmgrConfig>),
    Queue(Box<QueueConfig>),
    Model {
        makes_temporary_queues: bool,
    },
    Alias(AliasConfig),
    Remote(RemoteConfig),
    Channel(Box<ChannelConfig>),
    Listener(ListenerConfig),
    Process(Box<ProcessConfig>),
    Topic(Box<TopicConfig>),
    Subscription(Box<SubscriptionConfig>),
    AuthInfo(AuthInfoConfig),
    User(UserConfig),
    Rule(Box<RuleConfig>),
    Authority(AuthorityConfig),
    /// A type that is only stored and displayed.
    Inert,
}

impl Config {
    pub(super) fn parse(kind: Kind, attributes: &Attributes) -> Self {
        let fields = Fields(attributes);
        match kind {
            Kind::QueueManager => Self::Qmgr(QmgrConfig::parse(fields).into()),
            Kind::LocalQueue => Self::Queue(QueueConfig::parse(fields).into()),
            Kind::ModelQueue => Self::Model {
                makes_temporary_queues: fields.is("DEFTYPE", "TEMPDYN"),
            },
            Kind::AliasQueue => Self::Alias(AliasConfig::parse(fields)),
            Kind::RemoteQueue => Self::Remote(RemoteConfig::parse(fields)),
            Kind::Listener => Self::Listener(ListenerConfig::parse(fields)),
            Kind::Process => Self::Process(ProcessConfig::parse(fields).into()),
            Kind::Topic => Self::Topic(TopicConfig::parse(fields).into()),
            Kind::Subscription => Self::Subscription(SubscriptionConfig::parse(fields).into()),
            Kind::AuthInfo => Self::AuthInfo(AuthInfoConfig::parse(fields)),
            Kind::User => Self::User(UserConfig::parse(fields)),
            Kind::Rule => Self::Rule(RuleConfig::parse(fields).into()),
            Kind::Authority => Self::Authority(AuthorityConfig::parse(fields)),
            _ if kind.namespace() == Namespace::Channel => {
                Self::Channel(ChannelConfig::parse(fields).into())
            }
            _ => Self::Inert,
        }
    }
}

/// The settings that objects of many types have. A type without PUT or GET counts as allowing it.
#[derive(Debug, Clone, Copy)]
pub struct Policy {
    pub allows_put: bool,
    pub allows_get: bool,
    pub default_priority: u8,
    pub default_persistent: bool,
    /// A queue's CAPEXPRY. A topic's can be inherited, and is in `TopicConfig`.
    pub expiry_cap: Option<Duration>,
    /// A temporary queue, or a subscription that is not durable. Such an object is never logged.
    pub is_temporary: bool,
    /// A setting that is not built, and without which the object must not work.
    pub blocked_by: Option<&'static Attribute>,
}

impl Policy {
    pub(super) fn parse(kind: Kind, attributes: &Attributes) -> Self {
        let fields = Fields(attributes);
        Self {
            allows_put: !fields.is("PUT", "DISABLED"),
            allows_get: !fields.is("GET", "DISABLED"),
            default_priority: fields.number("DEFPRTY") as u8,
            default_persistent: fields.is("DEFPSIST", "YES"),
            expiry_cap: expiry_cap::parse(attributes)
                .flatten()
                .filter(|_| kind.namespace() == Namespace::Queue),
            is_temporary: (kind == Kind::LocalQueue && fields.is("DEFTYPE", "TEMPDYN"))
                || fields.is("DURABLE", "NO"),
            blocked_by: attributes.changed(kind, Role::Blocking).next(),
        }
    }
}

#[derive(Debug)]
pub struct QmgrConfig {
    pub max_length: u64,
    pub max_uncommitted: u64,
    pub max_handles: u64,
    pub max_hops: u64,
    pub max_log_size: Option<u64>,
    pub dead_letter_queue: Option<String>,
    pub default_transmission_queue: Option<String>,
    pub session_lifetime: Duration,
    pub has_depth_events: bool,
    pub has_channel_events: bool,
    pub has_dead_letter_events: bool,
    pub has_channel_rules: bool,
    pub enforces_rights: bool,
    pub auth_info: Option<String>,
    pub key_folder: String,
    pub certificate_label: String,
    pub max_connections: u64,
    pub max_connections_per_address: u64,
}

impl QmgrConfig {
    fn parse(fields: Fields) -> Self {
        Self {
            max_length: fields.number("MAXMSGL"),
            max_uncommitted: fields.number("MAXUMSGS"),
            max_handles: fields.number("MAXHANDS"),
            max_hops: fields.number("MAXHOPS"),
            max_log_size: fields.limit("MAXLOGSZ"),
            dead_letter_queue: fields.name("DEADQ"),
            default_transmission_queue: fields.name("DEFXMITQ"),
            session_lifetime: fields.millis("SESSINT"),
            has_depth_events: !fields.is("PERFMEV", "DISABLED"),
            has_channel_events: !fields.is("CHLEV", "DISABLED"),
            has_dead_letter_events: !fields.is("DEADEV", "DISABLED"),
            has_channel_rules: fields.is("CHLAUTH", "ENABLED"),
            enforces_rights: fields.is("AUTHRECS", "ENFORCED"),
            auth_info: fields.name("CONNAUTH"),
            key_folder: fields.string("SSLKEYR"),
            certificate_label: fields.string("CERTLABL"),
            max_connections: fields.number("MAXCONNS"),
            max_connections_per_address: fields.number("MAXCONNIP"),
        }
    }
}

#[derive(Debug)]
pub struct ProcessConfig {
    pub program: String,
    pub arguments: String,
    pub user_data: String,
}

impl ProcessConfig {
    fn parse(fields: Fields) -> Self {
        Self {
            program: fields.string("APPLICID"),
            arguments: fields.string("ENVRDATA"),
            user_data: fields.string("USERDATA"),
        }
    }
}
