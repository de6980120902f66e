//! The types of object, and the tables that each one has.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{
    Attribute, DEFAULT_MODEL, access_tables as access, channel_tables as channels,
    stored_tables as stored, tables, topic_tables as topics,
};

/// Objects of one namespace cannot share a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Namespace {
    QueueManager,
    Queue,
    Channel,
    Listener,
    Process,
    Topic,
    Subscription,
    ClientChannel,
    Namelist,
    Service,
    AuthInfo,
    User,
    Rule,
    Authority,
    CommInfo,
}

impl Namespace {
    /// Its noun, its OBJTYPE if rights can be given on it, and runmqsc's message ids for created, changed, deleted
    /// and displayed.
    fn row(self) -> (&'static str, Option<&'static str>, [&'static str; 4]) {
        const CHANNEL: [&str; 4] = ["AMQ8014I", "AMQ8016I", "AMQ8015I", "AMQ8414I"];
        match self {
            Self::QueueManager => (
                "queue manager",
                Some("QMGR"),
                ["", "AMQ8005I", "", "AMQ8408I"],
            ),
            Self::Queue => (
                "queue",
                Some("QUEUE"),
                ["AMQ8006I", "AMQ8008I", "AMQ8007I", "AMQ8409I"],
            ),
            Self::Channel => ("channel", Some("CHANNEL"), CHANNEL),
            Self::ClientChannel => ("channel", Some("CLNTCONN"), CHANNEL),
            Self::Listener => (
                "listener",
                Some("LISTENER"),
                ["AMQ8626I", "AMQ8623I", "AMQ8628I", "AMQ8630I"],
            ),
            Self::Process => (
                "process",
                Some("PROCESS"),
                ["AMQ8010I", "AMQ8012I", "AMQ8011I", "AMQ8407I"],
            ),
            Self::Topic => (
                "topic",
                Some("TOPIC"),
                ["AMQ8690I", "AMQ8691I", "AMQ8692I", "AMQ8633I"],
            ),
            Self::Subscription => (
                "subscription",
                None,
                ["AMQ8094I", "AMQ8098I", "AMQ8095I", "AMQ8096I"],
            ),
            Self::Namelist => (
                "namelist",
                Some("NAMELIST"),
                ["AMQ8552I", "AMQ8551I", "AMQ8553I", "AMQ8550I"],
            ),
            Self::Service => (
                "service",
                Some("SERVICE"),
                ["AMQ8625I", "AMQ8624I", "AMQ8622I", "AMQ8629I"],
            ),
            Self::AuthInfo => (
                "authentication information",
                Some("AUTHINFO"),
                ["AMQ8563I", "AMQ8567I", "AMQ8564I", "AMQ8566I"],
            ),
            Self::CommInfo => (
                "communication information",
                Some("COMMINFO"),
                ["AMQ8858I", "AMQ8859I", "AMQ8860I", "AMQ8861I"],
            ),
            Self::User => ("user", None, [""; 4]),
            Self::Rule => ("channel rule", None, ["", "AMQ8877I", "", "AMQ8878I"]),
            Self::Authority => (
                "authority record",
                None,
                ["", "AMQ8862I", "AMQ8863I", "AMQ8864I"],
            ),
        }
    }

    pub fn noun(self) -> &'static str {
        self.row().0
    }

    pub fn object_type(self) -> Option<&'static str> {
        self.row().1
    }

    pub fn message_ids(self) -> [&'static str; 4] {
        self.row().2
    }

    pub fn kinds(self) -> Vec<Kind> {
        Kind::ALL
            .iter()
            .copied()
            .filter(|kind| kind.namespace() == self)
            .collect()
    }
}

/// Each row: a keyword, a namespace, the supplied object from which DEFINE copies what it is not given, and tables.
macro_rules! kinds {
    ($($kind:ident $keyword:literal $namespace:ident $pattern:expr, $($table:expr),+;)*) => {
        /// A type of object. The log stores its position in this list, so a new one goes last.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Kind { $($kind),* }

        static ATTRIBUTES: LazyLock<Vec<Vec<Attribute>>> = LazyLock::new(|| vec![$([$($table),+].concat()),*]);

        impl Kind {
            pub const ALL: [Self; [$($keyword),*].len()] = [$(Self::$kind),*];

            fn row(self) -> (&'static str, Namespace, &'static str) {
                match self { $(Self::$kind => ($keyword, Namespace::$namespace, $pattern)),* }
            }
        }
    };
}

kinds! {
    QueueManager "QMGR" QueueManager "", tables::QMGR, tables::METRICS, tables::QMGR_METRICS, access::OF_QMGR, stored::QMGR, tables::DATES;
    LocalQueue "QLOCAL" Queue "SYSTEM.DEFAULT.LOCAL.QUEUE", tables::QLOCAL, tables::METRICS, stored::QUEUE, stored::ANY_QUEUE, tables::DATES;
    AliasQueue "QALIAS" Queue "SYSTEM.DEFAULT.ALIAS.QUEUE", tables::QALIAS, stored::ANY_QUEUE, tables::DATES;
    ModelQueue "QMODEL" Queue DEFAULT_MODEL, tables::QMODEL, stored::QUEUE, stored::ANY_QUEUE, tables::DATES;
    RemoteQueue "QREMOTE" Queue "SYSTEM.DEFAULT.REMOTE.QUEUE", tables::QREMOTE, stored::ANY_QUEUE, tables::DATES;
    Sender "SDR" Channel "SYSTEM.DEF.SENDER", channels::SENDING, access::OF_CHANNELS, stored::CHANNEL, stored::TRANSPORT, tables::DATES;
    Server "SVR" Channel "SYSTEM.DEF.SERVER", channels::SENDING, access::OF_CHANNELS, stored::CHANNEL, stored::TRANSPORT, tables::DATES;
    Receiver "RCVR" Channel "SYSTEM.DEF.RECEIVER", channels::RCVR, access::OF_CHANNELS, stored::CHANNEL, stored::TRANSPORT, tables::DATES;
    Requester "RQSTR" Channel "SYSTEM.DEF.REQUESTER", channels::RQSTR, access::OF_CHANNELS, stored::CHANNEL, stored::TRANSPORT, tables::DATES;
    ServerConnection "SVRCONN" Channel "SYSTEM.DEF.SVRCONN", channels::SVRCONN, access::OF_CHANNELS, stored::CHANNEL, stored::SVRCONN, stored::TRANSPORT, tables::DATES;
    Listener "LISTENER" Listener "SYSTEM.DEFAULT.LISTENER.TCP", channels::LISTENER, stored::TRANSPORT, stored::LISTENER, tables::DATES;
    Process "PROCESS" Process "SYSTEM.DEFAULT.PROCESS", topics::PROCESS, stored::PROCESS, tables::DATES;
    Topic "TOPIC" Topic "SYSTEM.DEFAULT.TOPIC", topics::TOPIC, stored::TOPIC, tables::DATES;
    Subscription "SUB" Subscription "SYSTEM.DEFAULT.SUB", topics::SUBSCRIPTION, stored::SUBSCRIPTION, tables::DATES;
    ClientConnection "CLNTCONN" ClientChannel "SYSTEM.DEF.CLNTCONN", stored::OTHER_CHANNEL, stored::CHANNEL, tables::DATES;
    ClusterSender "CLUSSDR" Channel "SYSTEM.DEF.CLUSSDR", stored::OTHER_CHANNEL, stored::CHANNEL, tables::DATES;
    ClusterReceiver "CLUSRCVR" Channel "SYSTEM.DEF.CLUSRCVR", stored::OTHER_CHANNEL, stored::CHANNEL, tables::DATES;
    Amqp "AMQP" Channel "SYSTEM.DEF.AMQP", stored::OTHER_CHANNEL, stored::CHANNEL, tables::DATES;
    Mqtt "MQTT" Channel "SYSTEM.DEF.MQTT", stored::OTHER_CHANNEL, stored::CHANNEL, tables::DATES;
    Namelist "NAMELIST" Namelist "SYSTEM.DEFAULT.NAMELIST", stored::NAMELIST, tables::DATES;
    Service "SERVICE" Service "SYSTEM.DEFAULT.SERVICE", stored::SERVICE, tables::DATES;
    AuthInfo "AUTHINFO" AuthInfo "SYSTEM.DEFAULT.AUTHINFO.IDPWOS", access::AUTHINFO, stored::AUTHINFO, tables::DATES;
    User "USER" User "", access::USER, tables::DATES;
    Rule "CHLAUTH" Rule "", access::CHLAUTH, stored::CHLAUTH;
    Authority "AUTHREC" Authority "", access::AUTHREC;
    CommInfo "COMMINFO" CommInfo "SYSTEM.DEFAULT.COMMINFO.MULTICAST", stored::COMMINFO, tables::DATES;
}

impl Kind {
    /// For a channel, its CHLTYPE.
    pub fn keyword(self) -> &'static str {
        self.row().0
    }

    pub fn namespace(self) -> Namespace {
        self.row().1
    }

    pub fn attributes(self) -> &'static [Attribute] {
        &ATTRIBUTES[self as usize]
    }

    pub fn default_object(self) -> Option<&'static str> {
        Some(self.row().2).filter(|name| !name.is_empty())
    }

    pub fn is_channel(self) -> bool {
        matches!(
            self.namespace(),
            Namespace::Channel | Namespace::ClientChannel
        )
    }

    /// Whether it is a channel that empties a transmission queue.
    pub fn sends(self) -> bool {
        matches!(self, Self::Sender | Self::Server)
    }

    /// Whether it is a channel that takes messages from another broker.
    pub fn receives(self) -> bool {
        matches!(self, Self::Receiver | Self::Requester)
    }

    /// Why no object of this type ever runs.
    pub fn unbuilt(self) -> Option<&'static str> {
        match self {
            Self::ClusterSender | Self::ClusterReceiver => {
                Some("There are no clusters. Join queue managers with SDR and RCVR channels.")
            }
            Self::Amqp => Some("AMQP clients use any listener, and a SVRCONN channel."),
            Self::Mqtt => Some("keelmq does not speak MQTT."),
            Self::CommInfo => Some("There is no multicast."),
            Self::Service => Some("The broker starts no program. Run a service under systemd."),
            _ => None,
        }
    }

    /// Finds an attribute by its name in capitals.
    pub fn attribute(self, name: &str) -> Option<&'static Attribute> {
        self.attributes()
            .iter()
            .find(|attribute| attribute.name == name || attribute.synonym == Some(name))
    }
}
