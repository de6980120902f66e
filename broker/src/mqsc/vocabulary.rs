//! The verbs and types of MQSC, and which go together.

use crate::objects::{
    Attribute, CHSTATUS, CONN, HANDLE, Kind, LSSTATUS, Namespace, SBSTATUS, TPSTATUS, TRANSACTION,
};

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
    Set,
    Refresh,
    Dump,
}

/// What follows a verb.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Object(Kind),
    AnyQueue,
    Channel,
    QueueStatus,
    QueueStatistics,
    ChannelStatus,
    ListenerStatus,
    SubscriptionStatus,
    TopicString,
    Security,
    QmgrStatus,
    Table(Table),
}

/// What DISPLAY can list besides objects. The names of its rows are any text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Table {
    Transactions,
    Topics,
    Rules,
    Authorities,
    Connections,
    Services,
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
    ("SET", "SET", Verb::Set),
    ("REFRESH", "REF", Verb::Refresh),
    ("DUMP", "DUMP", Verb::Dump),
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
    ("NAMELIST", "NL", Subject::Object(Kind::Namelist)),
    ("SERVICE", "SERVICE", Subject::Object(Kind::Service)),
    ("SVSTATUS", "SVSTATUS", Subject::Table(Table::Services)),
    ("AUTHINFO", "AUTHINFO", Subject::Object(Kind::AuthInfo)),
    ("COMMINFO", "COMMINFO", Subject::Object(Kind::CommInfo)),
    ("QSTATS", "QSTATS", Subject::QueueStatistics),
    ("USER", "USER", Subject::Object(Kind::User)),
    ("CHLAUTH", "CHLAUTH", Subject::Table(Table::Rules)),
    ("AUTHREC", "AUTHREC", Subject::Table(Table::Authorities)),
    ("CONN", "CONN", Subject::Table(Table::Connections)),
    ("SECURITY", "SEC", Subject::Security),
    ("QMSTATUS", "QMSTATUS", Subject::QmgrStatus),
    ("TRANSACTION", "TRN", Subject::Table(Table::Transactions)),
];

pub const UNAVAILABLE_VERBS: &str = "SUSPEND RESUME PURGE MOVE ARCHIVE BACKUP RECOVER RVERIFY";
pub const UNAVAILABLE_SUBJECTS: &str = "PUBSUB CLUSQMGR CLUSTER QCLUSTER TCLUSTER POLICY ENTAUTH AUTHSERV APSTATUS LOG CMDSERV CHINIT \
    ARCHIVE BUFFPOOL CFSTATUS CFSTRUCT GROUP INDOUBT MAXSMSGS PSID SMDS SMDSCONN STGCLASS SYSTEM THREAD TPIPE TRACE USAGE";
/// IBM MQ also has these pairs of a verb and a type that keelmq knows.
pub const UNAVAILABLE_PAIRS: &[(Verb, Subject)] = &[
    (Verb::Alter, Subject::Security),
    (Verb::Delete, Subject::AnyQueue),
    (Verb::Display, Subject::Security),
    (Verb::Reset, Subject::Object(Kind::QueueManager)),
    (Verb::Start, Subject::Object(Kind::QueueManager)),
    (Verb::Stop, Subject::Object(Kind::QueueManager)),
];
/// The options that take a value.
pub const OPTIONS_WITH_VALUES: &[&str] = &[
    "LIKE", "WHERE", "TYPE", "CHLTYPE", "MODE", "STATUS", "SEQNUM", "ACTION", "CLTRTYPE", "SCOPE",
    "IGNSTATE", "MATCH", "CHLTABLE", "OBJECT", "NAME", "AUTHREC", "INCLINT", "OPENTYPE", "CLRTYPE",
];

pub fn look_up<T: Copy>(table: &[(&str, &str, T)], word: &str) -> Option<T> {
    table
        .iter()
        .find(|(keyword, synonym, _)| word == *keyword || word == *synonym)
        .map(|row| row.2)
}

pub fn is_listed(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

impl Verb {
    pub fn takes(self, subject: Subject) -> bool {
        match (self, subject) {
            (_, Subject::TopicString) => self == Self::Clear,
            (_, Subject::QueueStatistics) => self == Self::Reset,
            (Self::Refresh, _) => matches!(
                subject,
                Subject::Security | Subject::Object(Kind::QueueManager)
            ),
            (_, Subject::Security) => false,
            (Self::Set, _) => matches!(subject, Subject::Table(Table::Rules | Table::Authorities)),
            (Self::Dump, _) => subject == Subject::Object(Kind::QueueManager),
            (Self::Delete, Subject::Table(Table::Authorities))
            | (Self::Stop, Subject::Table(Table::Connections)) => true,
            (Self::Display, _) | (Self::Alter, Subject::Object(_)) => true,
            (Self::Clear, _) => subject == Subject::Object(Kind::LocalQueue),
            (_, Subject::Channel) | (Self::Resolve, Subject::Table(Table::Transactions)) => true,
            (Self::Define | Self::Delete, Subject::Object(kind)) => kind != Kind::QueueManager,
            (Self::Start | Self::Stop, Subject::Object(Kind::Listener | Kind::Service))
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
            (Self::Delete, Subject::Object(Kind::LocalQueue)) => {
                &["PURGE", "NOPURGE", "IGNSTATE", "AUTHREC"]
            }
            (Self::Delete, Subject::Channel) => &["IGNSTATE", "CHLTABLE", "CHLTYPE"],
            (Self::Delete, _) => &["IGNSTATE", "AUTHREC"],
            (Self::Set, Subject::Table(Table::Rules)) => &["ACTION"],
            (Self::Refresh, _) => &["TYPE", "OBJECT", "NAME", "INCLINT"],
            (Self::Display, Subject::Table(Table::Rules | Table::Authorities)) => {
                &["ALL", "WHERE", "MATCH"]
            }
            (Self::Stop, Subject::Channel) => &["MODE", "STATUS", "IGNSTATE"],
            (Self::Start | Self::Stop, _) => &["IGNSTATE"],
            (Self::Clear, Subject::TopicString) => &["CLTRTYPE", "CLRTYPE", "SCOPE"],
            (Self::Reset, Subject::Channel) => &["SEQNUM"],
            (Self::Resolve, _) => &["ACTION"],
            (Self::Display, Subject::Object(Kind::QueueManager) | Subject::QmgrStatus) => {
                &["ALL", "QMNAME"]
            }
            (Self::Display, Subject::Channel) => &["ALL", "WHERE", "TYPE", "CHLTYPE"],
            (Self::Display, Subject::ChannelStatus) => {
                &["ALL", "WHERE", "CHLTYPE", "CURRENT", "SAVED", "MONITOR"]
            }
            (Self::Display, Subject::QueueStatus) => {
                &["ALL", "WHERE", "TYPE", "MONITOR", "OPENTYPE"]
            }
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
            Self::Channel => Kind::ALL
                .into_iter()
                .filter(|kind| kind.is_channel())
                .collect(),
            Self::ChannelStatus => Namespace::Channel.kinds(),
            Self::QmgrStatus => vec![Kind::QueueManager],
            Self::QueueStatus | Self::QueueStatistics => vec![Kind::LocalQueue],
            Self::ListenerStatus => vec![Kind::Listener],
            Self::SubscriptionStatus => vec![Kind::Subscription],
            Self::Table(_) | Self::TopicString | Self::Security => Vec::new(),
        }
    }

    pub fn attributes(self) -> Vec<&'static Attribute> {
        match self {
            Self::ChannelStatus => CHSTATUS.iter().collect(),
            Self::ListenerStatus => LSSTATUS.iter().collect(),
            Self::SubscriptionStatus => SBSTATUS.iter().collect(),
            Self::Table(Table::Rules) => Kind::Rule.attributes().iter().collect(),
            Self::Table(Table::Authorities) => Kind::Authority.attributes().iter().collect(),
            Self::Table(Table::Connections) => CONN.iter().chain(HANDLE).collect(),
            Self::Table(Table::Topics) => TPSTATUS.iter().collect(),
            Self::Table(Table::Transactions) => TRANSACTION.iter().collect(),
            _ => self
                .kinds()
                .into_iter()
                .flat_map(Kind::attributes)
                .collect(),
        }
    }
}
