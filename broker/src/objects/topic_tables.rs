//! The attribute tables of topics, subscriptions and processes.

use keelmq_protocol::limits::{MAX_SELECTOR, MAX_TOPIC};

use super::Type::{Choice, Name, Number, NumberOr, QueueName, Text, Time};
use super::tables::{CUSTOM, DESCR, MANY, WEEK, YES_NO, row};
use super::{Attribute, Role, Type};

const SWITCH: Type = Choice(&["ASPARENT", "ENABLED", "DISABLED"]);
const INHERITED_YES_NO: Type = Choice(&["ASPARENT", "YES", "NO"]);
const DELIVERY: Type = Choice(&["ASPARENT", "ALL", "ALLDUR", "ALLAVAIL"]);

#[rustfmt::skip]
mod inherited {
    use super::*;

    pub const PUB: Attribute = row("PUB", SWITCH, "ASPARENT", "DISABLED refuses publications with 2051.");
    pub const SUB: Attribute = row("SUB", SWITCH, "ASPARENT", "DISABLED refuses new subscriptions with 2503.");
    pub const DURSUB: Attribute = row("DURSUB", INHERITED_YES_NO, "ASPARENT", "NO refuses new durable subscriptions with 2436.");
    pub const DEFPRTY: Attribute = row("DEFPRTY", NumberOr(&["ASPARENT"], 0, 9), "ASPARENT", "The priority of a publication that names none.");
    pub const DEFPSIST: Attribute = row("DEFPSIST", INHERITED_YES_NO, "ASPARENT", "The persistence of a publication that asks for the default.");
    pub const PMSGDLV: Attribute = row("PMSGDLV", DELIVERY, "ASPARENT", "Who must get a persistent publication: all subscribers, the durable ones, or those that can.");
    pub const NPMSGDLV: Attribute = row("NPMSGDLV", DELIVERY, "ASPARENT", "The same for a non-persistent one.");
    pub const USEDLQ: Attribute = row("USEDLQ", INHERITED_YES_NO, "ASPARENT", "Whether a copy that a subscriber's queue refuses goes to the DEADQ.");
    pub const MDURMDL: Attribute = row("MDURMDL", QueueName, "", "The model for the queues of managed durable subscriptions. Blank inherits.");
    pub const MNDURMDL: Attribute = row("MNDURMDL", QueueName, "", "The model for those that are not durable. Blank inherits.");
    pub const DEDUPINT: Attribute = row("DEDUPINT", Time(0, WEEK), "0", "How long a publication's deduplication id is remembered. 0 inherits.");
}
use inherited::*;

#[rustfmt::skip]
pub const TOPIC: &[Attribute] = &[
    DESCR,
    row("TOPICSTR", Text(MAX_TOPIC), "", "Its place in the topic tree, which cannot change."),
    PUB, SUB, DURSUB, DEFPRTY, DEFPSIST, PMSGDLV, NPMSGDLV, USEDLQ, MDURMDL, MNDURMDL, DEDUPINT, CUSTOM,
    row("CAPEXPRY", NumberOr(&["ASPARENT", "NOLIMIT"], 1, MANY), "ASPARENT", "The longest life of a publication, in tenths of a second."),
    row("WILDCARD", Choice(&["PASSTHRU", "BLOCK"]), "PASSTHRU", "BLOCK hides this topic, and all below it, from filters that reach it through a wildcard."),
];

#[rustfmt::skip]
pub const TPSTATUS: &[Attribute] = &[
    Attribute::shown("ADMIN", Name, "The nearest topic object."),
    Attribute::shown("RETAINED", YES_NO, "Whether a publication is kept for it."),
    Attribute::shown("SUBCOUNT", Number(0, u64::MAX), "The subscriptions that a publication would reach."),
    PUB.role(Role::Fixed), SUB.role(Role::Fixed), DURSUB.role(Role::Fixed), DEFPRTY.role(Role::Fixed), DEFPSIST.role(Role::Fixed),
    PMSGDLV.role(Role::Fixed), NPMSGDLV.role(Role::Fixed), USEDLQ.role(Role::Fixed), MDURMDL.role(Role::Fixed), MNDURMDL.role(Role::Fixed),
];

const DURABLE: Attribute =
    row("DURABLE", YES_NO, "YES", "NO ends with its client.").role(Role::Fixed);
const FILTER: Attribute = Attribute::shown("FILTER", Text(MAX_TOPIC), "The whole filter.");
const DEST: Attribute = row(
    "DEST",
    QueueName,
    "",
    "The queue that gets the copies. It may be an alias or a remote queue.",
);

#[rustfmt::skip]
pub const SUBSCRIPTION: &[Attribute] = &[
    row("TOPICSTR", Text(MAX_TOPIC), "", "The filter, or its end after TOPICOBJ. A level + stands for one level, and # for any number."),
    row("TOPICOBJ", Name, "", "The topic whose string begins the filter."),
    DEST,
    row("DESTQMGR", Name, "", "The queue manager that has DEST."),
    row("DESTCLAS", Choice(&["PROVIDED", "MANAGED"]), "PROVIDED", "MANAGED makes a queue, which is deleted with the subscription."),
    row("SUBUSER", Text(256), "", "Who made it, and may resume it."),
    row("SUBTYPE", Choice(&["ADMIN", "API"]), "ADMIN", "Whether DEFINE SUB or a client made it.").role(Role::Fixed),
    row("SELECTOR", Text(MAX_SELECTOR), "", "It gets only the publications that match this selector, which cannot change."),
    row("SHARED", YES_NO, "NO", "Whether several consumers may have it open. A JMS client asks for that.").role(Role::Fixed),
    row("NOLOCAL", Text(256), "", "It gets nothing from the AMQP client with this id. A JMS client asks for that.").role(Role::Fixed),
    DURABLE, FILTER,
];

#[rustfmt::skip]
pub const SBSTATUS: &[Attribute] = &[
    DURABLE, FILTER, DEST.role(Role::Fixed),
    Attribute::shown("NUMMSGS", Number(0, u64::MAX), "The copies made for it since the broker started."),
    Attribute::shown("SKIPPED", Number(0, u64::MAX), "The publications that went on without it since the broker started, because it could not take them."),
    Attribute::shown("CURDEPTH", Number(0, u64::MAX), "The messages on its queue."),
    Attribute::shown("ACTIVE", YES_NO, "Whether a client has it open."),
];

#[rustfmt::skip]
pub const PROCESS: &[Attribute] = &[
    DESCR,
    row("APPLICID", Text(256), "", "The program, and any arguments. It is split into words, and no shell sees it."),
    row("ENVRDATA", Text(128), "", "Further arguments, which follow the trigger's own. A last & is dropped."),
    row("USERDATA", Text(128), "", "The program gets it as KEELMQ_USERDATA."),
];
