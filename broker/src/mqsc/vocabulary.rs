//! The verbs and types of MQSC, and which go together.

use crate::objects::{Attribute, CHSTATUS, Kind, LSSTATUS, Namespace, SBSTATUS, TPSTATUS, TRANSACTION};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Define,
    Alter,
    Delete,
    Clear,
    Display,
    Start,
    Stop,
    Ping,
    Reset,
    Resolve,
}

/// What follows a verb.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Object(Kind),
    AnyQueue,
    Channel,
    QueueStatus,
    ChannelStatus,
    ListenerStatus,
    SubscriptionStatus,
    TopicString,
    Table(Table),
}

/// What DISPLAY can list besides objects. The names of its rows are any text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Table {
    Transactions,
    Topics,
}

/// Each row: the keyword, its synonym or the keyword again, and its meaning.
pub const VERBS: &[(&str, &str, Verb)] = &[
    ("DEFINE", "DEF", Verb::Define),
    ("ALTER", "ALT", Verb::Alter),
    ("DELETE", "DELETE", Verb::Delete),
    ("CLEAR", "CLEAR", Verb::Clear),
    ("DISPLAY", "DIS", Verb::Display),
    ("START", "STA", Verb::Start),
    ("STOP", "STOP", Verb::Stop),
    ("PING", "PING", Verb::Ping),
    ("RESET", "RESET", Verb::Reset),
    ("RESOLVE", "RESOLVE", Verb::Resolve),
];

pub const SUBJECTS: &[(&str, &str, Subject)] = &[
    ("QMGR", "QMGR", Subject::Object(Kind::QueueManager)),
    ("QLOCAL", "QL", Subject::Object(Kind::LocalQueue)),
    ("QALIAS", "QA", Subject::Object(Kind::AliasQueue)),
    ("QMODEL", "QM", Subject::Object(Kind::ModelQueue)),
    ("QREMOTE", "QR", Subject::Object(Kind::RemoteQueue)),
    ("QUEUE", "Q", Subject::AnyQueue),
    ("QSTATUS", "QS", Subject::QueueStatus),
    ("CHANNEL", "CHL", Subject::Channel),
    ("CHSTATUS", "CHS", Subject::ChannelStatus),
    ("LISTENER", "LSTR", Subject::Object(Kind::Listener)),
    ("LSSTATUS", "LSSTATUS", Subject::ListenerStatus),
    ("PROCESS", "PRO", Subject::Object(Kind::Process)),
    ("TOPIC", "TOPIC", Subject::Object(Kind::Topic)),
    ("TOPICSTR", "TOPICSTR", Subject::TopicString),
    ("TPSTATUS", "TPS", Subject::Table(Table::Topics)),
    ("SUB", "SUB", Subject::Object(Kind::Subscription)),
    ("SBSTATUS", "SBSTATUS", Subject::SubscriptionStatus),
    ("TRANSACTION", "TRN", Subject::Table(Table::Transactions)),
];

pub const UNAVAILABLE_VERBS: &str = "SET REFRESH SUSPEND RESUME PURGE";
pub const UNAVAILABLE_SUBJECTS: &str = "NAMELIST NL PUBSUB SERVICE SVSTATUS \
                                        AUTHINFO CHLAUTH AUTHREC CONN QMSTATUS CLUSQMGR";
pub const UNAVAILABLE_CHANNEL_TYPES: &str = "CLNTCONN CLUSSDR CLUSRCVR MQTT AMQP";
/// The options that take a value.
pub const OPTIONS_WITH_VALUES: &[&str] =
    &["LIKE", "WHERE", "TYPE", "CHLTYPE", "MODE", "STATUS", "SEQNUM", "ACTION", "CLTRTYPE", "SCOPE"];

pub fn look_up<T: Copy>(table: &[(&str, &str, T)], word: &str) -> Option<T> {
    table.iter().find(|(keyword, synonym, _)| word == *keyword || word == *synonym).map(|row| row.2)
}

pub fn is_listed(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

impl Verb {
    pub fn takes(self, subject: Subject) -> bool {
        match (self, subject) {
            (_, Subject::TopicString) => self == Self::Clear,
            (Self::Display, _) | (Self::Alter, Subject::Object(_)) => true,
            (Self::Clear, _) => subject == Subject::Object(Kind::LocalQueue),
            (_, Subject::Channel) | (Self::Resolve, Subject::Table(Table::Transactions)) => true,
            (Self::Define | Self::Delete, Subject::Object(kind)) => kind != Kind::QueueManager,
            (Self::Start | Self::Stop, Subject::Object(Kind::Listener))
            | (Self::Ping, Subject::Object(Kind::QueueManager)) => true,
            _ => false,
        }
    }

    /// The keywords that belong to the command and not to the object.
    pub fn options(self, subject: Subject) -> &'static [&'static str] {
        match (self, subject) {
            (Self::Define, Subject::Channel) => &["CHLTYPE", "LIKE", "REPLACE", "NOREPLACE"],
            (Self::Define, _) => &["LIKE", "REPLACE", "NOREPLACE", "FORCE"],
            (Self::Alter, Subject::Channel) => &["CHLTYPE"],
            (Self::Alter, _) => &["FORCE"],
            (Self::Delete, Subject::Object(Kind::LocalQueue)) => &["PURGE", "NOPURGE"],
            (Self::Stop, Subject::Channel) => &["MODE", "STATUS"],
            (Self::Clear, Subject::TopicString) => &["CLTRTYPE", "SCOPE"],
            (Self::Reset, _) => &["SEQNUM"],
            (Self::Resolve, _) => &["ACTION"],
            (Self::Display, Subject::Object(Kind::QueueManager)) => &["ALL", "QMNAME"],
            (Self::Display, Subject::Channel) => &["ALL", "WHERE", "TYPE", "CHLTYPE"],
            (Self::Display, Subject::ChannelStatus) => &["ALL", "WHERE", "CHLTYPE", "CURRENT", "SAVED"],
            (Self::Display, _) => &["ALL", "WHERE", "TYPE"],
            _ => &[],
        }
    }
}

impl Subject {
    pub fn kinds(self) -> Vec<Kind> {
        match self {
            Self::Object(kind) => vec![kind],
            Self::AnyQueue => Namespace::Queue.kinds(),
            Self::Channel | Self::ChannelStatus => Namespace::Channel.kinds(),
            Self::QueueStatus => vec![Kind::LocalQueue],
            Self::ListenerStatus => vec![Kind::Listener],
            Self::SubscriptionStatus => vec![Kind::Subscription],
            Self::Table(_) | Self::TopicString => Vec::new(),
        }
    }

    pub fn attributes(self) -> Vec<&'static Attribute> {
        match self {
            Self::ChannelStatus => CHSTATUS.iter().collect(),
            Self::ListenerStatus => LSSTATUS.iter().collect(),
            Self::SubscriptionStatus => SBSTATUS.iter().collect(),
            Self::Table(Table::Topics) => TPSTATUS.iter().collect(),
            Self::Table(Table::Transactions) => TRANSACTION.iter().collect(),
            _ => self.kinds().into_iter().flat_map(Kind::attributes).collect(),
        }
    }
}
