//! The objects that every queue manager has. Each start supplies those that are missing.

use super::{Attributes, Kind};

/// The model from which clients make their temporary queues.
pub const DEFAULT_MODEL: &str = "SYSTEM.DEFAULT.MODEL.QUEUE";
/// The channel of clients that name none.
pub const DEFAULT_CLIENT_CHANNEL: &str = "SYSTEM.AUTO.SVRCONN";
pub const BASE_TOPIC: &str = "SYSTEM.BASE.TOPIC";
pub const RETAINED_QUEUE: &str = "SYSTEM.RETAINED.PUB.QUEUE";
pub const COMMAND_QUEUE: &str = "SYSTEM.ADMIN.COMMAND.QUEUE";
/// A transmission queue that names it starts its channel by itself.
pub const CHANNEL_INITQ: &str = "SYSTEM.CHANNEL.INITQ";
pub const EVENT_QUEUES: [&str; 3] =
    ["SYSTEM.ADMIN.PERFM.EVENT", "SYSTEM.ADMIN.CHANNEL.EVENT", "SYSTEM.ADMIN.QMGR.EVENT"];

/// Each with what differs from its table's defaults.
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
    (Kind::Topic, BASE_TOPIC, "PUB=ENABLED SUB=ENABLED DURSUB=YES DEFPRTY=0 DEFPSIST=NO PMSGDLV=ALLDUR NPMSGDLV=ALLAVAIL USEDLQ=YES \
        DEDUPINT=1h MDURMDL=SYSTEM.DURABLE.MODEL.QUEUE MNDURMDL=SYSTEM.NDURABLE.MODEL.QUEUE"),
];

/// The queue manager comes first, and then the pattern of each type.
pub fn supplied(qmgr: &str) -> impl Iterator<Item = (Kind, &str, Attributes)> {
    let patterns = Kind::ALL.into_iter().filter_map(|kind| Some((kind, kind.default_object()?, "")));
    [(Kind::QueueManager, qmgr, "")].into_iter().chain(patterns).chain(SUPPLIED.iter().copied()).map(
        |(kind, name, settings)| {
            let mut attributes = Attributes::defaults(kind);
            for (name, text) in settings.split_whitespace().filter_map(|setting| setting.split_once('=')) {
                let attribute = kind.attribute(name).expect("every start reads this table");
                attributes.set(attribute.name, attribute.parse(text).expect("every start reads this table"));
            }
            (kind, name, attributes)
        },
    )
}
