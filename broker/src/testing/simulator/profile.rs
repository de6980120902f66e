//! The kinds of run, and the definitions with which each begins.

use super::amqp_client;
use super::node::SEGMENT;

/// The subscriptions that one wide publication reaches.
const WIDE: usize = 100;

const ON_SENDER: &str = "DEFINE QLOCAL(Q) MAXDEPTH(60)\nDEFINE QLOCAL(B) USAGE(XMITQ) MAXDEPTH(60)
    DEFINE CHANNEL(C) CHLTYPE(SDR) CONNAME(B) XMITQ(B) BATCHSZ(4) SHORTTMR(1) SHORTRTY(999999) DISCINT(2)\nSTART CHANNEL(C)";
/// On both. Its keys hold, so that the model can tell exactly when a keyed message may come.
const WORK_QUEUES: &str = "DEFINE QLOCAL(BO) MAXDEPTH(2)
    DEFINE QLOCAL(W) BOTHRESH(2) BOQNAME(BO) RETRYLIM(1) RETRYMIN(50ms) LEASE(400ms) MAXRATE(20) KEYFAIL(HOLD)
    DEFINE QLOCAL(FIRST) MAXDEPTH(20) TRIGGER TRIGTYPE(DEPTH) TRIGDPTH(2) TRIGMAX(3) TRIGHOLD(50ms) INITQ(I) PROCESS(P)
    DEFINE QLOCAL(SECOND) MAXDEPTH(20)\nDEFINE QLOCAL(I)\nDEFINE PROCESS(P) APPLICID(A)
    DEFINE SUB(FIRST) TOPICSTR('t/+') DEST(FIRST)\nDEFINE SUB(SECOND) TOPICSTR('t/#') DEST(SECOND)
    ALTER TOPIC(SYSTEM.BASE.TOPIC) USEDLQ(NO)\nDEFINE QLOCAL(MIXED) DEDUPINT(168h)\nDEFINE QLOCAL(REPORTS)
    DEFINE QLOCAL(DLQ)\nDEFINE QLOCAL(OLD) RETRYLIM(0)\nDEFINE QLOCAL(WIDE)\nDEFINE QLOCAL(TINY)
    DEFINE QLOCAL(STREAMED) STREAMQ(SECOND) STRMQOS(MUSTDUP)";
const ON_RECEIVER: &str =
    "DEFINE QLOCAL(Q) MAXDEPTH(15)\nDEFINE CHANNEL(C) CHLTYPE(RCVR) MRRTY(1) MRTMR(100)";
/// A full queue still pauses the channel, since a dead letter would break the order that the model checks.
const WITH_DEAD_LETTERS: &str =
    "ALTER QMGR DEADQ(DLQ)\nALTER CHANNEL(C) CHLTYPE(RCVR) MRRTY(999999999)";

/// The kind of run that a seed makes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Profile {
    Plain,
    /// The receiver has a dead-letter queue.
    DeadLetters,
    /// A backlog that nobody settles fills a small disk.
    SmallDisk,
    /// The same backlog reaches MAXLOGSZ.
    SmallLog,
    /// No model: see [`super::odd`].
    OddDefinitions,
}

impl Profile {
    pub fn of(seed: u64) -> Self {
        [
            Self::Plain,
            Self::SmallDisk,
            Self::DeadLetters,
            Self::SmallLog,
            Self::OddDefinitions,
        ][seed as usize % 5]
    }

    pub fn has_backlog(self) -> bool {
        matches!(self, Self::SmallDisk | Self::SmallLog)
    }

    pub fn capacity(self) -> Option<usize> {
        (self == Self::SmallDisk).then_some(11 * SEGMENT as usize)
    }

    pub fn script(self, side: usize) -> String {
        if self == Self::OddDefinitions {
            let channel = [
                "SDR) CONNAME(B) XMITQ(B)\nSTART CHANNEL(N1)",
                "RCVR) MRRTY(0)",
            ][side];
            return format!(
                "DEFINE QLOCAL(N1)\nDEFINE QLOCAL(N2)\nDEFINE QLOCAL(B) USAGE(XMITQ)\nDEFINE CHANNEL(N1) CHLTYPE({channel}"
            );
        }
        let mut lines = vec![
            WORK_QUEUES.to_owned(),
            amqp_client::DEFINITION.to_owned(),
            [ON_SENDER, ON_RECEIVER][side].to_owned(),
        ];
        lines.extend(
            (0..WIDE).map(|number| format!("DEFINE SUB(WIDE{number}) TOPICSTR('wide') DEST(WIDE)")),
        );
        match self {
            Self::DeadLetters if side == 1 => lines.push(WITH_DEAD_LETTERS.to_owned()),
            Self::SmallLog => lines.push("ALTER QMGR MAXLOGSZ(5MB)".to_owned()),
            _ => {}
        }
        lines.join("\n")
    }
}
