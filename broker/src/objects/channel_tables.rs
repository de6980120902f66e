//! The attribute tables of channels and listeners, and of their status.

use keelmq_protocol::limits::MAX_BODY;

use super::Type::{Addresses, Choice, Name, Number, QueueName, Size, Text};
use super::tables::{DESCR, MANY, YES_NO, row};
use super::{Attribute, Role, Type};

#[rustfmt::skip]
mod shared {
    use super::*;

    pub const MAXMSGL: Attribute = row("MAXMSGL", Size(0, MAX_BODY as u64), "4194304", "The longest body, or 0 for the queue manager's. The ends use the lower. Past it, 2218.");
    pub const BATCHSZ: Attribute = row("BATCHSZ", Number(1, 9999), "50", "The most messages in one commit. The ends use the lower, and MAXUMSGS caps it.");
    pub const HBINT: Attribute = row("HBINT", Number(0, 999_999), "300", "Seconds between heartbeats. 0 and any value above 8 mean 8, and the ends use the higher. Two silent intervals end the connection.");
    pub const NPMSPEED: Attribute = row("NPMSPEED", Choice(&["FAST", "NORMAL"]), "FAST", "If both ends are FAST, non-persistent messages take no number, wait for no disk, and can be lost.");
    pub const USEDLQ: Attribute = row("USEDLQ", YES_NO, "YES", "NO keeps an undeliverable message at the head of the transmission queue, so that none overtakes it.");
    pub const SEQWRAP: Attribute = row("SEQWRAP", Number(100, MANY), "999999999", "Sequence numbers have 64 bits, and never wrap.").role(Role::NoEffect);
    pub const CONNAME: Attribute = row("CONNAME", Addresses, "", "Where the other end listens. Several addresses of one queue manager are tried in order.");
    pub const SHORTRTY: Attribute = row("SHORTRTY", Number(0, MANY), "10", "Tries to reconnect, SHORTTMR apart. The quicker tries before them are not counted.");
    pub const SHORTTMR: Attribute = row("SHORTTMR", Number(0, MANY), "60", "Seconds. The wait between tries starts near zero and grows to this.");
    pub const LONGRTY: Attribute = row("LONGRTY", Number(0, MANY), "999999999", "Tries after the short ones. Then the channel stops.");
    pub const LONGTMR: Attribute = row("LONGTMR", Number(0, MANY), "1200", "Seconds between the long tries.");
    pub const MRRTY: Attribute = row("MRRTY", Number(0, MANY), "10", "A message waits MRRTY times MRTMR for a full or inhibited queue, before the dead-letter decision.");
    pub const MRTMR: Attribute = row("MRTMR", Number(0, MANY), "1000", "Milliseconds for each of the MRRTY tries.");
}
use shared::*;

/// SDR and SVR.
#[rustfmt::skip]
pub const SENDING: &[Attribute] = &[
    DESCR, CONNAME, MAXMSGL, BATCHSZ, HBINT, NPMSPEED, USEDLQ, SEQWRAP, SHORTRTY, SHORTTMR, LONGRTY, LONGTMR,
    row("XMITQ", QueueName, "", "The transmission queue that it empties."),
    row("CONVERT", YES_NO, "NO", "A body is never converted.").role(Role::NoEffect),
    row("BATCHINT", Number(0, MANY), "0", "Milliseconds for which a batch stays open for more messages."),
    row("BATCHLIM", Number(0, 999_999), "5000", "A batch ends with the message that takes it to so many KB. 0 is no limit."),
    row("DISCINT", Number(0, 999_999), "6000", "Seconds of idleness after which it hangs up, until a message comes. 0 is never. It never hangs up on a requester."),
];

#[rustfmt::skip]
pub const RCVR: &[Attribute] = &[DESCR, MAXMSGL, BATCHSZ, HBINT, NPMSPEED, USEDLQ, SEQWRAP, MRRTY, MRTMR];

#[rustfmt::skip]
pub const RQSTR: &[Attribute] = &[
    DESCR, CONNAME, MAXMSGL, BATCHSZ, HBINT, NPMSPEED, USEDLQ, SEQWRAP, MRRTY, MRTMR, SHORTRTY, SHORTTMR, LONGRTY, LONGTMR,
];

#[rustfmt::skip]
pub const SVRCONN: &[Attribute] = &[
    DESCR,
    row("MAXMSGL", Size(0, MAX_BODY as u64), "4194304", "The longest body that its clients put or get, or 0 for the queue manager's. Past it, 2010."),
    row("SHARECNV", Number(0, MANY), "10", "The clones of one client share its connection without limit.").role(Role::NoEffect),
    row("MAXINSTC", Number(0, MANY), "999999999", "The most clients at once from one address."),
    row("MAXINST", Number(0, MANY), "999999999", "The most clients at once. Past it, 2537."),
    row("HBINT", Number(0, 999_999), "300", "The most seconds between heartbeats that a client is granted. 0 leaves it to the client."),
];

#[rustfmt::skip]
pub const LISTENER: &[Attribute] = &[
    DESCR,
    row("PORT", Number(0, 65535), "1414", "The port. 0 takes a free one, which DISPLAY LSSTATUS shows."),
    row("IPADDR", Text(255), "", "The address or host name. Blank is every IPv4 address of the machine."),
    row("BACKLOG", Number(0, MANY), "0", "Up to 4,096 calls always wait to be accepted.").role(Role::NoEffect),
    row("CONTROL", Choice(&["MANUAL", "QMGR", "STARTONLY"]), "MANUAL", "QMGR and STARTONLY start it with the broker."),
];

const COUNT: Type = Number(0, u64::MAX);

const fn shown(name: &'static str, values: Type, help: &'static str) -> Attribute {
    Attribute::shown(name, values, help)
}

#[rustfmt::skip]
pub const CHSTATUS: &[Attribute] = &[
    shown("STATUS", Choice(&["INACTIVE", "BINDING", "RUNNING", "PAUSED", "RETRYING", "STOPPING", "STOPPED"]), "See [Channels](../guides/channels.md#states)."),
    shown("SUBSTATE", Text(16), "What it waits for: NETCONNECT a connection, MQGET a message to send, RECEIVE the other end, MQPUT a queue that takes a message. Otherwise it is blank."),
    shown("STOPREQ", YES_NO, "Whether it has been told to stop, and has not yet."),
    shown("LSTMSGDA", Text(10), "The day of its last batch since the broker started, in UTC."),
    shown("LSTMSGTI", Text(8), "The time of that."),
    shown("MONCHL", Text(8), "Always HIGH, since every channel is measured."),
    shown("CONNAME", Text(264), "The other end's address."),
    shown("RQMNAME", Name, "The other end's queue manager."),
    shown("XMITQ", QueueName, "A sender's transmission queue."),
    shown("XQMSGSA", COUNT, "The messages on that queue."),
    shown("LSTSEQNO", COUNT, "The number of the last message that is known to be delivered."),
    shown("CURSEQNO", COUNT, "The number of the last message sent or received."),
    shown("CURMSGS", COUNT, "The messages between those two."),
    shown("INDOUBT", YES_NO, "Whether a sender has messages that its receiver has not confirmed."),
    shown("MSGS", COUNT, "Messages confirmed since the broker started."),
    shown("BYTES", COUNT, "The bytes of their bodies."),
    shown("BATCHES", COUNT, "Their batches."),
    shown("XBATCHSZ", COUNT, "The real size of recent batches."),
    shown("NETTIME", COUNT, "Transit time of recent batches, in microseconds: from a batch's end, through the syncs at both ends, to its confirmation."),
    shown("DEADMSGS", COUNT, "Messages that this end made dead letters."),
    shown("DROPPED", COUNT, "Fast non-persistent messages that this end dropped, or lost track of at a break."),
    shown("BATCHSZ", COUNT, "As agreed with the other end."),
    shown("MAXMSGL", COUNT, "As agreed with the other end."),
    shown("HBINT", COUNT, "As agreed with the other end."),
    shown("NPMSPEED", Choice(&["FAST", "NORMAL"]), "As agreed with the other end."),
    shown("SHORTRTS", COUNT, "Short tries that are left."),
    shown("LONGRTS", COUNT, "Long tries that are left."),
    shown("CURINST", COUNT, "The clients of an SVRCONN."),
    shown("LASTRC", COUNT, "The reason code of the last error, or 0. It stays after the channel recovers."),
    shown("LASTERR", Text(2000), "That error's cause and remedy."),
];

#[rustfmt::skip]
pub const LSSTATUS: &[Attribute] = &[
    shown("STATUS", Choice(&["RUNNING", "STOPPED"]), "Whether it listens."),
    shown("IPADDR", Text(255), "The address that it listens on."),
    shown("PID", COUNT, "The broker's process, while it listens."),
    shown("PORT", COUNT, "The port that it listens on."),
];
