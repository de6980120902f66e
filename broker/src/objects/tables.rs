//! The attribute tables. A new attribute is one row here, and the code that obeys it.

use keelmq_protocol::limits::MAX_BODY;

use super::Type::{Choice, Flag, Megabytes, Name, Number, NumberOr, QueueName, Size, Text, Time};
use super::{Attribute, Calendar, Metric, Role, Segment, StatusField, Type};

pub(super) const MANY: u64 = 999_999_999;
pub(super) const WEEK: u64 = 7 * 24 * 3_600_000;
const SWITCH: Type = Choice(&["ENABLED", "DISABLED"]);
pub(super) const YES_NO: Type = Choice(&["YES", "NO"]);

pub(super) const fn row(
    name: &'static str,
    values: Type,
    default: &'static str,
    help: &'static str,
) -> Attribute {
    Attribute::new(name, values, default, help)
}

pub(super) const DESCR: Attribute = row("DESCR", Text(64), "", "A description, for people.");

#[rustfmt::skip]
pub const QMGR: &[Attribute] = &[
    DESCR,
    row("MAXMSGL", Size(32768, MAX_BODY as u64), "4194304", "The longest body that any queue takes. Past it, 2031."),
    row("MAXUMSGS", Number(1, MANY), "10000", "The most puts and gets in one unit of work. Past it, 2024."),
    row("MAXHANDS", Number(0, MANY), "256", "The most queues that one connection has open. Past it, 2017."),
    row("DEADQ", QueueName, "", "The local queue for messages that a channel cannot deliver."),
    row("DEFXMITQ", QueueName, "", "The transmission queue for any queue manager that has no other route."),
    row("MAXHOPS", Number(1, 32), "16", "A message that has crossed so many channels is not passed on. Past it, 9008."),
    row("MAXLOGSZ", Size(0, 1 << 50), "0", "While the log's segments and their summaries take more, puts are refused with 2056. 0 is no limit. The log's reserve comes on top."),
    row("SESSINT", Time(1000, WEEK), "30m", "How long the broker keeps the session of a client that has lost its connection. A restart begins the time again."),
    row("PERFMEV", SWITCH, "ENABLED", "Whether depth events go to SYSTEM.ADMIN.PERFM.EVENT."),
    row("CHLEV", Choice(&["ENABLED", "EXCEPTION", "DISABLED"]), "ENABLED", "Unless DISABLED, a channel that stops is reported on SYSTEM.ADMIN.CHANNEL.EVENT."),
    row("DEADEV", SWITCH, "ENABLED", "Whether dead letters and backouts are reported on SYSTEM.ADMIN.QMGR.EVENT."),
    Attribute::count("CURLOGSZ", StatusField::LogSize, "The bytes that the log's segments and their summaries take, without the reserve."),
    Attribute::count("CONNS", StatusField::Connections, "The clients that are connected."),
    Attribute::count("SESSIONS", StatusField::Sessions, "The sessions of clients that reconnect, with those that have no connection now."),
    row("VERSION", Text(32), "", "The version of keelmq.").role(Role::Status(StatusField::Version)),
    Attribute::status_text("QMID", StatusField::QmgrId, "Its name and the time at which it was made. A folder without that time gives its own id."),
    Attribute::constant("PLATFORM", Text(8), "UNIX", "Always UNIX."),
    Attribute::constant("CMDLEVEL", Number(0, MANY), "942", "The level of IBM's MQSC whose keywords keelmq knows, which is 942."),
    Attribute::constant("MAXPRTY", Number(0, 9), "9", "The highest priority, which is 9."),
    Attribute::constant("COMMANDQ", Text(48), super::COMMAND_QUEUE, "The queue that takes commands."),
    Attribute::constant("SYNCPT", Text(16), "AVAILABLE", "Always AVAILABLE."),
    Attribute::constant("STATUS", Text(16), "RUNNING", "RUNNING, since only a running queue manager answers."),
    Attribute::constant("CHINIT", Text(16), "RUNNING", "RUNNING, since the broker starts channels itself."),
    Attribute::constant("CMDSERV", Text(16), "RUNNING", "RUNNING, since the broker serves the command queue itself."),
    Attribute::constant("STANDBY", Text(16), "PERMIT", "PERMIT, since a standby needs no permission."),
    Attribute::status_text("STARTDA", StatusField::Started(Calendar::Date), "The day on which it started, or on which its leader took over."),
    Attribute::status_text("STARTTI", StatusField::Started(Calendar::Time), "The time of that."),
    Attribute::status_text("HOSTNAME", StatusField::HostName, "The name of its host."),
];

#[rustfmt::skip]
pub const DATES: &[Attribute] = &[
    Attribute::shown("CRDATE", Text(10), "The day on which it was defined, in UTC. It is blank if the first release defined it."),
    Attribute::shown("CRTIME", Text(8), "The time of that."),
    Attribute::shown("ALTDATE", Text(10), "The day of its last change."),
    Attribute::shown("ALTTIME", Text(8), "The time of that."),
];

pub(super) const CUSTOM: Attribute = row(
    "CUSTOM",
    Text(2999),
    "",
    "CAPEXPRY(n) in it comes before the attribute CAPEXPRY. Anything else in it has no effect.",
);

#[rustfmt::skip]
pub const QSTATS: &[Attribute] = &[
    Attribute::shown("RESETINT", Number(0, u64::MAX), "The seconds since the last reset, or since the broker started."),
    Attribute::shown("HIQDEPTH", Number(0, u64::MAX), "The greatest depth in that time."),
    Attribute::shown("MSGSIN", Number(0, u64::MAX), "The messages that came."),
    Attribute::shown("MSGSOUT", Number(0, u64::MAX), "The messages that left."),
];

#[rustfmt::skip]
mod queue {
    use super::*;

    pub const PUT: Attribute = row("PUT", SWITCH, "ENABLED", "DISABLED refuses puts with 2051.");
    pub const GET: Attribute = row("GET", SWITCH, "ENABLED", "DISABLED refuses gets and browses with 2016, and pauses running consumers.");
    pub const DEFPRTY: Attribute = row("DEFPRTY", Number(0, 9), "0", "The priority of a put that names none.");
    pub const DEFPSIST: Attribute = row("DEFPSIST", YES_NO, "NO", "The persistence of a put that asks for the queue's default. Other puts are persistent unless they say otherwise.");
    pub const MAXDEPTH: Attribute = row("MAXDEPTH", Number(0, MANY), "5000", "The most messages on the queue, uncommitted ones included. Past it, 2053.");
    pub const MAXMSGL: Attribute = row("MAXMSGL", Size(0, MAX_BODY as u64), "4194304", "The longest body. Past it, 2030. The queue manager's MAXMSGL applies too.");
    pub const MAXFSIZE: Attribute = row("MAXFSIZE", Megabytes(267_386_880), "DEFAULT", "The most megabytes of bodies on the queue. Past it, 2056. An empty queue takes one message. DEFAULT is no limit.");
    pub const MSGDLVSQ: Attribute = row("MSGDLVSQ", Choice(&["PRIORITY", "FIFO"]), "PRIORITY", "The order of delivery. FIFO queues each new message as if it had priority DEFPRTY.");
    pub const SHARE: Attribute = row("SHARE", Flag, "YES", "NOSHARE lets one handle get at a time. Others are refused with 2042.");
    pub const HARDENBO: Attribute = row("HARDENBO", Flag, "YES", "Backout counts always survive a restart.").role(Role::NoEffect);
    pub const DEDUPINT: Attribute = row("DEDUPINT", Time(1, WEEK), "1h", "For so long after a put with a deduplication id, another with that id stores nothing. For a remote queue, set it on the transmission queue.");
    pub const BOTHRESH: Attribute = row("BOTHRESH", Number(0, MANY), "0", "After so many backouts the broker moves a message to BOQNAME. With 0 it only slows one that keeps coming back. More than 65535 acts as that.");
    pub const BOQNAME: Attribute = row("BOQNAME", QueueName, "", "The local queue for messages that are rejected or have used up their attempts. Without it, they go to the DEADQ, or are parked.");
    pub const RETRYMIN: Attribute = row("RETRYMIN", Time(1, WEEK), "1s", "The first retry waits between this time and twice that. Each further one waits twice as long.");
    pub const RETRYMAX: Attribute = row("RETRYMAX", Time(1, WEEK), "5m", "The longest wait of a retry, unless the consumer names one.");
    pub const RETRYLIM: Attribute = row("RETRYLIM", Number(0, MANY), "0", "A message that fails again after so many retries moves to the backout queue. 0 is no limit.");
    pub const LEASE: Attribute = row("LEASE", Time(0, WEEK), "0", "A delivery that is not settled or extended in this time is backed out. 0 is no limit.");
    pub const MAXRATE: Attribute = row("MAXRATE", Number(0, 10_000_000), "0", "The most deliveries a second, over all consumers. A burst may add one, and 2% of the rate. 0 is no limit.");
    pub const MAXWAIT: Attribute = row("MAXWAIT", Time(0, WEEK), "0", "A client's put below SHEDPRTY is refused with 9015 while it would wait for longer than this. 0 is no limit.");
    pub const SHEDPRTY: Attribute = row("SHEDPRTY", Number(0, 10), "10", "MAXWAIT refuses only puts of a lower priority than this.");
    pub const KEYFAIL: Attribute = row("KEYFAIL", Choice(&["CONTINUE", "HOLD"]), "CONTINUE", "After a keyed message moves to the backout queue, HOLD makes its key wait until it is replayed or removed.");
    pub const EXCLUSIVE: Attribute = row("EXCLUSIVE", Flag, "NO", "Only the oldest consumer gets messages, and the others stand by. While there is one, gets are refused with 2042.");
    pub const TRIGGER: Attribute = row("TRIGGER", Flag, "NO", "Whether ready messages start workers.");
    pub const TRIGTYPE: Attribute = row("TRIGTYPE", Choice(&["FIRST", "EVERY", "DEPTH", "NONE"]), "FIRST", "One worker while nobody reads, one for each message, or one for each TRIGDPTH messages.");
    pub const TRIGDPTH: Attribute = row("TRIGDPTH", Number(1, MANY), "1", "The ready messages that call for one worker.");
    pub const TRIGMPRI: Attribute = row("TRIGMPRI", Number(0, 9), "0", "Messages of a lower priority do not count.");
    pub const TRIGMIN: Attribute = row("TRIGMIN", Number(0, 1000), "0", "With DEPTH, the fewest workers while any message is ready.");
    pub const TRIGMAX: Attribute = row("TRIGMAX", Number(1, 1000), "8", "With DEPTH, the most workers.");
    pub const TRIGHOLD: Attribute = row("TRIGHOLD", Time(1, WEEK), "1s", "No trigger is written for this long after a worker ends. It doubles, up to 64 times its length, while workers take nothing.");
    pub const TRIGREARM: Attribute = row("TRIGREARM", Flag, "YES", "Without it, DEPTH starts one worker and then sets NOTRIGGER.");
    pub const TRIGDATA: Attribute = row("TRIGDATA", Text(64), "", "The worker gets it as KEELMQ_TRIGDATA. On a transmission queue it names the channel to start.");
    pub const INITQ: Attribute = row("INITQ", QueueName, "", "The local queue that takes the trigger messages.");
    pub const PROCESS: Attribute = row("PROCESS", Name, "", "The PROCESS that says what to run.");
    pub const QDEPTHHI: Attribute = row("QDEPTHHI", Number(0, 100), "80", "The percentage of MAXDEPTH at which the queue is high.");
    pub const QDEPTHLO: Attribute = row("QDEPTHLO", Number(0, 100), "20", "The percentage at which it is low again, which re-arms its events.");
    pub const QDPHIEV: Attribute = row("QDPHIEV", SWITCH, "ENABLED", "Whether becoming high is an event.");
    pub const QDPLOEV: Attribute = row("QDPLOEV", SWITCH, "ENABLED", "Whether becoming low again is an event.");
    pub const QDPMAXEV: Attribute = row("QDPMAXEV", SWITCH, "ENABLED", "Whether the first put that finds it full is an event.");
    pub const CAPEXPRY: Attribute = row("CAPEXPRY", NumberOr(&["NOLIMIT"], 1, MANY), "NOLIMIT", "The longest life of a new message, in tenths of a second. The lowest on its route applies.");
    pub const STREAMQ: Attribute = row("STREAMQ", QueueName, "", "The local, alias or remote queue that gets a copy of each message that a client or a channel puts here.");
    pub const STRMQOS: Attribute = row("STRMQOS", Choice(&["BESTEF", "MUSTDUP"]), "BESTEF", "If STREAMQ cannot take the copy, MUSTDUP refuses the put, and BESTEF goes on without the copy.");
    pub const USAGE: Attribute = row("USAGE", Choice(&["NORMAL", "XMITQ"]), "NORMAL", "XMITQ holds messages for a channel. Only an empty queue can change.");
}
use queue::*;

#[rustfmt::skip]
pub const QLOCAL: &[Attribute] = &[
    DESCR, PUT, GET, DEFPRTY, DEFPSIST, MAXDEPTH, MAXMSGL, MAXFSIZE, MSGDLVSQ, SHARE, HARDENBO, USAGE, DEDUPINT,
    BOTHRESH, BOQNAME, RETRYMIN, RETRYMAX, RETRYLIM, LEASE, MAXRATE, MAXWAIT, SHEDPRTY, KEYFAIL, EXCLUSIVE,
    TRIGGER, TRIGTYPE, TRIGDPTH, TRIGMPRI, TRIGMIN, TRIGMAX, TRIGHOLD, TRIGREARM, TRIGDATA, INITQ, PROCESS,
    QDEPTHHI, QDEPTHLO, QDPHIEV, QDPLOEV, QDPMAXEV, CAPEXPRY, CUSTOM, STREAMQ, STRMQOS,
    row("DEFTYPE", Choice(&["PREDEFINED", "PERMDYN", "TEMPDYN"]), "PREDEFINED", "Whether DEFINE or a model made the queue.").role(Role::Fixed),
    Attribute::count("CURFSIZE", StatusField::QueueSize, "The megabytes of its bodies, rounded up."),
    Attribute::count("IPPROCS", StatusField::Readers, "Consumers and waiting gets."),
    Attribute::count("OPPROCS", StatusField::Producers, "Open handles that are producers, or have put."),
    Attribute::count("DELAYED", StatusField::Delayed, "Messages that wait out a delay or a backoff."),
    Attribute::count("BLOCKED", StatusField::Blocked, "Messages that wait for an earlier one with their key."),
    Attribute::count("PARKED", StatusField::Parked, "Messages that were rejected or have used up their attempts, and that neither BOQNAME nor the DEADQ takes."),
    Attribute::count("RETRIED", StatusField::Retried, "Retries since the broker started."),
    Attribute::count("BACKEDOUT", StatusField::BackedOut, "Messages moved to a backout or dead-letter queue since the broker started."),
    Attribute::count("SLOWED", StatusField::Slowed, "Backouts that were slowed, for want of a BOTHRESH, since the broker started."),
    Attribute::count("LAPSED", StatusField::Lapsed, "Leases that ran out since the broker started."),
    Attribute::count("SHED", StatusField::Shed, "Puts that MAXWAIT refused since the broker started."),
    Attribute::count("STRMMISS", StatusField::Unstreamed, "Puts that got no copy on the STREAMQ since the broker started."),
    Attribute::status_text("LPUTDATE", StatusField::LastPut(Calendar::Date), "The day on which the last message came, in UTC. It is blank if none has since the broker started."),
    Attribute::status_text("LPUTTIME", StatusField::LastPut(Calendar::Time), "The time of that."),
    Attribute::status_text("LGETDATE", StatusField::LastGet(Calendar::Date), "The day on which a client or a channel last got a message."),
    Attribute::status_text("LGETTIME", StatusField::LastGet(Calendar::Time), "The time of that."),
    Attribute::status_text("QTIME", StatusField::RecentWaits, "The mean wait on the queue, in microseconds: of about the last 8 messages, and of about the last 128."),
    Attribute::count("WORKERS", StatusField::Workers, "Trigger messages that a monitor holds."),
    Attribute::count("TRIGWAIT", StatusField::WaitingTriggers, "Trigger messages that wait for a monitor."),
    row("TRIGSTAT", Text(4096), "", "Why no further worker is starting.").role(Role::Status(StatusField::Triggering)),
    Attribute::count("EXPIRED", StatusField::Expired, "Messages discarded at their expiry since the broker started."),
    Attribute::count("DAMAGED", StatusField::Damaged, "Messages set aside since the broker started, because they could not be read from disk."),
];

#[rustfmt::skip]
pub const QALIAS: &[Attribute] = &[
    DESCR, PUT, GET, DEFPRTY, DEFPSIST, CAPEXPRY, CUSTOM,
    row("TARGET", QueueName, "", "The queue that this name stands for. It is a local or a remote queue, or a topic object.").synonym("TARGQ"),
    row("TARGTYPE", Choice(&["QUEUE", "TOPIC"]), "QUEUE", "With TOPIC, a client's put is a publication on that topic."),
];

#[rustfmt::skip]
pub const QMODEL: &[Attribute] = &[
    DESCR, PUT, GET, DEFPRTY, DEFPSIST, MAXDEPTH, MAXMSGL, MAXFSIZE, MSGDLVSQ, SHARE, HARDENBO, USAGE, DEDUPINT,
    BOTHRESH, BOQNAME, RETRYMIN, RETRYMAX, RETRYLIM, LEASE, MAXRATE, MAXWAIT, SHEDPRTY, KEYFAIL, EXCLUSIVE,
    TRIGGER, TRIGTYPE, TRIGDPTH, TRIGMPRI, TRIGMIN, TRIGMAX, TRIGHOLD, TRIGREARM, TRIGDATA, INITQ, PROCESS,
    QDEPTHHI, QDEPTHLO, QDPHIEV, QDPLOEV, QDPMAXEV, CAPEXPRY, CUSTOM, STREAMQ, STRMQOS,
    row("DEFTYPE", Choice(&["TEMPDYN", "PERMDYN"]), "TEMPDYN", "A TEMPDYN queue ends with the handle that made it, and takes no persistent message. A PERMDYN queue stays."),
];

#[rustfmt::skip]
pub const QREMOTE: &[Attribute] = &[
    DESCR, PUT, DEFPRTY, DEFPSIST, CAPEXPRY, CUSTOM,
    row("RNAME", Name, "", "The queue's name over there. Blank makes this an alias for the queue manager RQMNAME."),
    row("RQMNAME", Name, "", "The queue manager that has the queue."),
    row("XMITQ", QueueName, "", "The transmission queue. Blank takes the one named like RQMNAME, or else DEFXMITQ."),
];

#[rustfmt::skip]
pub const TRANSACTION: &[Attribute] = &[
    Attribute::shown("USERID", Text(256), "Who prepared it."),
    Attribute::shown("AGE", Time(0, u64::MAX), "The time since then."),
    Attribute::shown("PUTS", Number(0, MANY), "The messages that a commit would add."),
    Attribute::shown("GETS", Number(0, MANY), "The messages that a commit would remove."),
];

const fn metric(name: &'static str, metric: Metric, help: &'static str) -> Attribute {
    Attribute::count(name, StatusField::Metric(metric), help)
}

const fn percentile(
    name: &'static str,
    segment: Segment,
    rank: usize,
    help: &'static str,
) -> Attribute {
    metric(name, Metric::Percentile(segment, rank), help)
}

/// The metrics of a local queue. The queue manager has the same ones, for all its queues together.
#[rustfmt::skip]
pub const METRICS: &[Attribute] = &[
    metric("CURDEPTH", Metric::Depth, "The messages, with those that are held or uncommitted."),
    metric("CURBYTES", Metric::Bytes, "The bytes of their bodies."),
    metric("UNCOM", Metric::Uncommitted, "Puts and gets that wait for a commit."),
    metric("MSGAGE", Metric::Age, "The seconds since the oldest message came."),
    metric("RATEIN", Metric::RateIn, "Messages that come in a second."),
    metric("RATEOUT", Metric::RateOut, "Messages that leave in a second."),
    percentile("QTIME50", Segment::Wait, 0, "The wait on the queue, in microseconds: the median."),
    percentile("QTIME95", Segment::Wait, 1, "Its 95th percentile."),
    percentile("QTIME99", Segment::Wait, 2, "Its 99th percentile."),
    percentile("APPTIME50", Segment::Consumer, 0, "The consumer's own time, in microseconds: the median."),
    percentile("APPTIME95", Segment::Consumer, 1, "Its 95th percentile."),
    percentile("APPTIME99", Segment::Consumer, 2, "Its 99th percentile."),
];

#[rustfmt::skip]
pub const QMGR_METRICS: &[Attribute] = &[
    percentile("PROCTIME50", Segment::Processing, 0, "The broker's processing, in microseconds: the median."),
    percentile("PROCTIME95", Segment::Processing, 1, "Its 95th percentile."),
    percentile("PROCTIME99", Segment::Processing, 2, "Its 99th percentile."),
    percentile("SYNCTIME50", Segment::Sync, 0, "The log's sync, in microseconds: the median."),
    percentile("SYNCTIME95", Segment::Sync, 1, "Its 95th percentile."),
    percentile("SYNCTIME99", Segment::Sync, 2, "Its 99th percentile."),
    percentile("NETTIME50", Segment::Transit, 0, "A channel's transit, in microseconds: the median."),
    percentile("NETTIME95", Segment::Transit, 1, "Its 95th percentile."),
    percentile("NETTIME99", Segment::Transit, 2, "Its 99th percentile."),
];
