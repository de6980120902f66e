//! The configuration of local, alias and remote queues.

use std::time::Duration;

use super::fields::Fields;

#[derive(Debug)]
pub struct QueueConfig {
    pub max_depth: u64,
    pub max_length: u64,
    pub max_bytes: Option<u64>,
    pub is_fifo: bool,
    pub is_shared: bool,
    pub is_exclusive: bool,
    /// Whether it is a transmission queue.
    pub transmits: bool,
    pub dedup_window: Duration,
    pub backout_threshold: Option<u64>,
    pub backout_queue: Option<String>,
    pub shortest_retry: Duration,
    pub longest_retry: Duration,
    pub retry_limit: Option<u64>,
    /// Whether a keyed message that has used up its attempts still blocks its key.
    pub failure_holds_key: bool,
    pub lease: Option<Duration>,
    /// Deliveries a second.
    pub max_rate: Option<u64>,
    pub max_wait: Option<Duration>,
    /// MAXWAIT refuses only puts below this priority.
    pub shed_below: u8,
    pub trigger: TriggerConfig,
    pub high_depth: u64,
    pub low_depth: u64,
    pub has_high_event: bool,
    pub has_low_event: bool,
    pub has_full_event: bool,
    pub stream: Option<StreamConfig>,
}

#[derive(Debug)]
pub struct StreamConfig {
    pub queue: String,
    /// Whether a put fails if its copy cannot be made.
    pub is_required: bool,
}

impl QueueConfig {
    pub(super) fn parse(fields: Fields) -> Self {
        let max_depth = fields.number("MAXDEPTH");
        Self {
            max_depth,
            max_length: fields.number("MAXMSGL"),
            max_bytes: fields.limit("MAXFSIZE").map(|megabytes| megabytes << 20),
            is_fifo: fields.is("MSGDLVSQ", "FIFO"),
            is_shared: fields.flag("SHARE"),
            is_exclusive: fields.flag("EXCLUSIVE"),
            transmits: fields.is("USAGE", "XMITQ") && !fields.is("DEFTYPE", "TEMPDYN"),
            dedup_window: fields.millis("DEDUPINT"),
            backout_threshold: fields.limit("BOTHRESH"),
            backout_queue: fields.name("BOQNAME"),
            shortest_retry: fields.millis("RETRYMIN"),
            longest_retry: fields.millis("RETRYMAX"),
            retry_limit: fields.limit("RETRYLIM"),
            failure_holds_key: fields.is("KEYFAIL", "HOLD"),
            lease: fields.limit("LEASE").map(Duration::from_millis),
            max_rate: fields.limit("MAXRATE"),
            max_wait: fields.limit("MAXWAIT").map(Duration::from_millis),
            shed_below: fields.number("SHEDPRTY") as u8,
            trigger: TriggerConfig::parse(fields),
            high_depth: (max_depth * fields.number("QDEPTHHI")).div_ceil(100).max(1),
            low_depth: max_depth * fields.number("QDEPTHLO") / 100,
            has_high_event: fields.is("QDPHIEV", "ENABLED"),
            has_low_event: fields.is("QDPLOEV", "ENABLED"),
            has_full_event: fields.is("QDPMAXEV", "ENABLED"),
            stream: fields.name("STREAMQ").map(|queue| StreamConfig {
                queue,
                is_required: fields.is("STRMQOS", "MUSTDUP"),
            }),
        }
    }

    /// Whether a delivery spends an attempt, a lease or a token, so that none may wait in a client's buffer.
    pub fn is_paced(&self) -> bool {
        self.backout_threshold.is_some() || self.lease.is_some() || self.max_rate.is_some()
    }

    /// A message's count stops at the top of its type, so a higher threshold is reached there.
    pub fn is_past_threshold(&self, backouts: u16) -> bool {
        self.backout_threshold
            .is_some_and(|threshold| u64::from(backouts) >= threshold.min(u16::MAX.into()))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TriggerType {
    First,
    Every,
    Depth,
}

#[derive(Debug)]
pub struct TriggerConfig {
    /// None while triggering is off.
    pub kind: Option<TriggerType>,
    pub depth: u64,
    pub min_priority: u8,
    pub min_workers: u64,
    pub max_workers: u64,
    pub hold_off: Duration,
    pub rearms: bool,
    pub data: String,
    pub initiation_queue: String,
    pub process: String,
}

impl TriggerConfig {
    fn parse(fields: Fields) -> Self {
        let kinds = [
            ("FIRST", TriggerType::First),
            ("EVERY", TriggerType::Every),
            ("DEPTH", TriggerType::Depth),
        ];
        Self {
            kind: fields
                .choice("TRIGTYPE", &kinds)
                .filter(|_| fields.flag("TRIGGER")),
            depth: fields.number("TRIGDPTH"),
            min_priority: fields.number("TRIGMPRI") as u8,
            min_workers: fields.number("TRIGMIN"),
            max_workers: fields.number("TRIGMAX"),
            hold_off: fields.millis("TRIGHOLD"),
            rearms: fields.flag("TRIGREARM"),
            data: fields.string("TRIGDATA"),
            initiation_queue: fields.string("INITQ"),
            process: fields.string("PROCESS"),
        }
    }

    pub fn is_on(&self) -> bool {
        self.kind.is_some()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct AliasConfig {
    pub target: String,
    pub is_for_topic: bool,
}

impl AliasConfig {
    pub(super) fn parse(fields: Fields) -> Self {
        Self {
            target: fields.string("TARGET"),
            is_for_topic: fields.is("TARGTYPE", "TOPIC"),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct RemoteConfig {
    /// None makes the object an alias for a queue manager.
    pub queue: Option<String>,
    pub qmgr: String,
    pub transmission_queue: Option<String>,
}

impl RemoteConfig {
    pub(super) fn parse(fields: Fields) -> Self {
        Self {
            queue: fields.name("RNAME"),
            qmgr: fields.string("RQMNAME"),
            transmission_queue: fields.name("XMITQ"),
        }
    }
}
