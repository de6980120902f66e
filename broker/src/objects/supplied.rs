//! The objects that every queue manager has. Each start supplies those that are missing.

use super::{Attributes, Kind};

/// The model from which clients make their temporary queues.
pub const DEFAULT_MODEL: &str = "SYSTEM.DEFAULT.MODEL.QUEUE";
/// The same for AMQP clients.
pub const JMS_MODEL: &str = "SYSTEM.JMS.TEMPQ.MODEL";
/// The channel of clients that name none.
pub const DEFAULT_CLIENT_CHANNEL: &str = "SYSTEM.AUTO.SVRCONN";
/// The channel of all that comes over HTTP.
pub const HTTP_CHANNEL: &str = "SYSTEM.HTTP.SVRCONN";
pub const BASE_TOPIC: &str = "SYSTEM.BASE.TOPIC";
pub const RETAINED_QUEUE: &str = "SYSTEM.RETAINED.PUB.QUEUE";
pub const COMMAND_QUEUE: &str = "SYSTEM.ADMIN.COMMAND.QUEUE";
/// A transmission queue that names it starts its channel by itself.
pub const CHANNEL_INITQ: &str = "SYSTEM.CHANNEL.INITQ";
pub const EVENT_QUEUES: [&str; 3] = [
    "SYSTEM.ADMIN.PERFM.EVENT",
    "SYSTEM.ADMIN.CHANNEL.EVENT",
    "SYSTEM.ADMIN.QMGR.EVENT",
];

/// Each row has a type, a name, and the settings that differ from that type's defaults.
#[rustfmt::skip]
const SUPPLIED: &[(Kind, &str, &str)] = &[
    (Kind::LocalQueue, "SYSTEM.DEAD.LETTER.QUEUE", "MAXMSGL=100MB"),
    (Kind::LocalQueue, "SYSTEM.DEFAULT.INITIATION.QUEUE", ""),
    (Kind::LocalQueue, CHANNEL_INITQ, ""),
    (Kind::LocalQueue, COMMAND_QUEUE, "MAXMSGL=1MB"),
    (Kind::LocalQueue, RETAINED_QUEUE, "MAXMSGL=100MB MAXDEPTH=1000000"),
    (Kind::LocalQueue, EVENT_QUEUES[0], "MAXDEPTH=3000"),
    (Kind::LocalQueue, EVENT_QUEUES[1], "MAXDEPTH=3000"),
    (Kind::LocalQueue, EVENT_QUEUES[2], "MAXDEPTH=3000"),
    (Kind::ModelQueue, "SYSTEM.DURABLE.MODEL.QUEUE", "DEFTYPE=PERMDYN MAXMSGL=100MB MAXDEPTH=999999999"),
    (Kind::ModelQueue, "SYSTEM.NDURABLE.MODEL.QUEUE", "MAXMSGL=100MB MAXDEPTH=1000000"),
    (Kind::ServerConnection, DEFAULT_CLIENT_CHANNEL, "MAXMSGL=100MB"),
    (Kind::ServerConnection, HTTP_CHANNEL, "MAXMSGL=100MB"),
    (Kind::LocalQueue, "SYSTEM.CHANNEL.SYNCQ", ""),
    (Kind::LocalQueue, "SYSTEM.CLUSTER.TRANSMIT.QUEUE", "USAGE=XMITQ"),
    (Kind::LocalQueue, "SYSTEM.ADMIN.ACCOUNTING.QUEUE", ""),
    (Kind::LocalQueue, "SYSTEM.ADMIN.COMMAND.EVENT", ""),
    (Kind::LocalQueue, "SYSTEM.ADMIN.CONFIG.EVENT", ""),
    (Kind::LocalQueue, "SYSTEM.ADMIN.STATISTICS.QUEUE", ""),
    (Kind::LocalQueue, "SYSTEM.BROKER.ADMIN.STREAM", ""),
    (Kind::LocalQueue, "SYSTEM.BROKER.DEFAULT.STREAM", ""),
    (Kind::ModelQueue, JMS_MODEL, ""),
    (Kind::ModelQueue, "SYSTEM.MQEXPLORER.REPLY.MODEL", ""),
    (Kind::ModelQueue, "SYSTEM.MQSC.REPLY.QUEUE", "DEFTYPE=PERMDYN"),
    (Kind::Listener, "SYSTEM.LISTENER.TCP.1", ""),
    (Kind::Namelist, "SYSTEM.QPUBSUB.QUEUE.NAMELIST", "NAMES=SYSTEM.BROKER.DEFAULT.STREAM,SYSTEM.BROKER.ADMIN.STREAM"),
    (Kind::Namelist, "SYSTEM.QPUBSUB.SUBPOINT.NAMELIST", ""),
    (Kind::Service, "SYSTEM.AMQP.SERVICE", ""),
    (Kind::AuthInfo, "SYSTEM.DEFAULT.AUTHINFO.IDPWLDAP", "AUTHTYPE=IDPWLDAP"),
    (Kind::AuthInfo, "SYSTEM.DEFAULT.AUTHINFO.CRLLDAP", "AUTHTYPE=CRLLDAP"),
    (Kind::AuthInfo, "SYSTEM.DEFAULT.AUTHINFO.OCSP", "AUTHTYPE=OCSP"),
    (Kind::Topic, BASE_TOPIC, "PUB=ENABLED SUB=ENABLED DURSUB=YES DEFPRTY=0 DEFPSIST=NO PMSGDLV=ALLDUR NPMSGDLV=ALLAVAIL USEDLQ=YES \
        DEDUPINT=1h MDURMDL=SYSTEM.DURABLE.MODEL.QUEUE MNDURMDL=SYSTEM.NDURABLE.MODEL.QUEUE"),
];

/// Only a new queue manager gets these, so that an administrator can remove them for good.
pub const SUPPLIED_RULES: [(&str, &str, &str); 4] = [
    (HTTP_CHANNEL, "BLOCKUSER", "USERLIST=nobody"),
    ("SYSTEM.*", "ADDRESSMAP", "ADDRESS=* USERSRC=NOACCESS"),
    (
        "SYSTEM.ADMIN.SVRCONN",
        "ADDRESSMAP",
        "ADDRESS=* USERSRC=CHANNEL CHCKCLNT=REQUIRED",
    ),
    ("*", "BLOCKUSER", "USERLIST=*MQADMIN"),
];

pub fn settings(kind: Kind, settings: &str) -> Attributes {
    let mut attributes = Attributes::defaults(kind);
    for (name, text) in settings
        .split_whitespace()
        .filter_map(|setting| setting.split_once('='))
    {
        let attribute = kind
            .attribute(name)
            .expect("every first start reads these tables");
        attributes.set(
            attribute.name,
            attribute
                .parse(text)
                .expect("every first start reads these tables"),
        );
    }
    attributes
}

/// Lists the supplied objects. The queue manager comes first, and then each type's default object.
pub fn supplied(qmgr: &str) -> impl Iterator<Item = (Kind, &str, Attributes)> {
    let patterns = Kind::ALL.into_iter().filter_map(|kind| {
        Some((
            kind,
            kind.default_object()?,
            if kind == Kind::AuthInfo {
                "AUTHTYPE=IDPWOS"
            } else {
                ""
            },
        ))
    });
    [(Kind::QueueManager, qmgr, "")]
        .into_iter()
        .chain(patterns)
        .chain(SUPPLIED.iter().copied())
        .map(|(kind, name, text)| (kind, name, settings(kind, text)))
}
