//! A snapshot of a broker's metrics. `keelmq status`, the console and `/metrics` all show this.
//!
//! Invariant: its JSON only gains fields. Times are in seconds, and rates are per second.

pub mod advice;
pub mod humanize;

use keelmq_group::GroupStatus;
use serde::{Deserialize, Serialize};

pub use crate::objects::Segment;

/// A message that has been retried this many times is reported.
pub const OFTEN_RETRIED: u32 = 5;

/// The upper bounds of the histograms' buckets, in microseconds.
pub const BOUNDS: [u64; 14] = [
    100,
    300,
    1_000,
    3_000,
    10_000,
    30_000,
    100_000,
    300_000,
    1_000_000,
    3_000_000,
    10_000_000,
    60_000_000,
    600_000_000,
    3_600_000_000,
];

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    /// The percentiles cover the last minute or two in which anything was measured.
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
    /// The count, the sum and the buckets cover the time since the broker started.
    pub count: u64,
    pub sum: f64,
    /// How many took at most each of [`BOUNDS`].
    pub buckets: [u64; BOUNDS.len()],
}

/// The latency of each stage of a message's path. A stage is None until it has been measured.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Segments {
    pub processing: Option<Latency>,
    pub sync: Option<Latency>,
    pub wait: Option<Latency>,
    pub transit: Option<Latency>,
    pub consumer: Option<Latency>,
}

impl Segments {
    /// Every stage, with its JSON key and its display name.
    pub fn all(&self) -> [(&'static str, &'static str, &Option<Latency>); 5] {
        [
            ("processing", "Broker processing", &self.processing),
            ("sync", "Log sync", &self.sync),
            ("wait", "Wait on the queue", &self.wait),
            ("transit", "Channel transit", &self.transit),
            ("consumer", "Consumer's own time", &self.consumer),
        ]
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Status {
    pub qmgr: String,
    pub version: String,
    pub uptime: f64,
    /// The part of the uptime in which the engine was at work.
    #[serde(default)]
    pub busy_time: f64,
    pub connections: u64,
    pub log_bytes: u64,
    pub disk: Option<Disk>,
    /// Why the log takes no message now.
    pub log_fault: Option<String>,
    /// The files that keep the torn writes which recovery has cut from the log.
    #[serde(default)]
    pub torn_files: Vec<String>,
    pub has_deadq: bool,
    pub latency: Segments,
    pub queues: Vec<QueueStatus>,
    pub channels: Vec<ChannelStatus>,
    #[serde(default)]
    pub blocking_subscriptions: Vec<BlockingSubscription>,
    /// The oldest units of work that are open.
    pub units: Vec<UnitStatus>,
    pub security_warnings: Vec<String>,
    #[serde(default)]
    pub tls: TlsStatus,
    /// Why the kernel does not name the owner of a loopback connection.
    #[serde(default)]
    pub loopback_fault: Option<String>,
    /// None for a single broker.
    #[serde(default)]
    pub group: Option<GroupStatus>,
    pub findings: Vec<Finding>,
}

/// What `keelmq group status` shows. Any member can give it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GroupReport {
    #[serde(flatten)]
    pub status: GroupStatus,
    pub findings: Vec<Finding>,
}

impl GroupReport {
    pub fn of(status: GroupStatus) -> Self {
        Self {
            findings: advice::group::findings(&status),
            status,
        }
    }
}

/// It is empty for a broker that has no certificate.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TlsStatus {
    /// Why the files cannot be used as they are now, with the remedy.
    pub fault: Option<String>,
    /// The certificates in use. After a fault, they are those that were read earlier, if any.
    pub certificates: Vec<CertificateStatus>,
}

/// One file of certificates.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CertificateStatus {
    pub file: String,
    pub holds_authorities: bool,
    /// The subject of its certificate that expires first.
    pub subject: String,
    /// Negative once that certificate has expired.
    pub expires_in: f64,
    /// Why clients refuse it.
    pub fault: Option<String>,
    pub remedy: Option<String>,
}

/// The length in seconds of one [`Point`], and how many of them make a queue's history.
pub const POINT_SECONDS: u64 = 20;
pub const POINTS: u64 = 3600 / POINT_SECONDS;

/// A queue during one interval of its history.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Point {
    /// The greatest depth in the interval.
    pub depth: u64,
    pub rate_in: f32,
    pub rate_out: f32,
    /// The two times are means. They are None if no message was delivered or settled, respectively.
    pub wait: Option<f32>,
    pub consumer_time: Option<f32>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Disk {
    pub free: u64,
    pub total: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Usage {
    #[default]
    Normal,
    Transmission,
    /// The DEADQ, or some queue's BOQNAME.
    DeadLetters,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct QueueStatus {
    pub name: String,
    pub usage: Usage,
    pub depth: u64,
    pub max_depth: u64,
    pub ready: u64,
    pub delayed: u64,
    pub uncommitted: u64,
    /// The messages that are parked or damaged.
    pub stuck: u64,
    /// The messages that have been retried [`OFTEN_RETRIED`] times or more.
    #[serde(default)]
    pub often_retried: u64,
    #[serde(default)]
    pub damaged: u64,
    /// The messages that have a dead-letter header, whatever the queue's usage is now.
    #[serde(default)]
    pub dead_letters: u64,
    /// The dead letters that have expired.
    #[serde(default)]
    pub expired: u64,
    /// Why its oldest parked message cannot leave.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why_parked: Option<String>,
    pub bytes: u64,
    /// MAXFSIZE, or 0.
    pub max_bytes: u64,
    /// The mean size of the messages that it holds, or last held.
    pub mean_size: u64,
    pub oldest_age: f64,
    pub arrived: u64,
    pub departed: u64,
    pub rate_in: f64,
    /// Whether `rate_in` comes from a burst that is over.
    #[serde(default)]
    pub arrivals_ended: bool,
    pub rate_out: f64,
    /// MAXRATE, or 0.
    pub max_rate: u64,
    pub consumers: u64,
    pub producers: u64,
    pub wait: Option<Latency>,
    pub consumer_time: Option<Latency>,
    /// GET(DISABLED).
    pub refuses_gets: bool,
    /// PUT(DISABLED).
    #[serde(default)]
    pub refuses_puts: bool,
    /// A transmission queue that no channel names.
    pub lacks_channel: bool,
    /// A lower MAXMSGL on the way to or from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub narrower: Option<LengthLimit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trigger_fault: Option<String>,
}

/// A subscription that cannot take a copy, and so makes publications fail for every subscriber.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BlockingSubscription {
    pub name: String,
    /// Of the publications that fail. It is a topic object's string if only that topic's do.
    pub filter: String,
    pub cause: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LengthLimit {
    /// The object that has the limit, written as it follows ALTER in MQSC.
    pub object: String,
    pub limit: u64,
    pub queue_limit: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ChannelStatus {
    pub name: String,
    pub r#type: String,
    pub status: String,
    pub partner: String,
    /// The messages on its transmission queue.
    pub waiting: u64,
    pub messages: u64,
    pub bytes: u64,
    pub clients: u64,
    pub transit: Option<Latency>,
    pub last_error: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UnitStatus {
    pub age: f64,
    pub user: String,
    pub owner: UnitOwner,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnitOwner {
    Connection(String),
    Xid(String),
}

/// Worst first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Critical,
    Warning,
    Note,
}

impl Severity {
    pub fn name(self) -> &'static str {
        ["critical", "warning", "note"][self as usize]
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    /// For programs, such as `backlog_grows`.
    pub kind: String,
    /// The name of the object.
    pub subject: String,
    pub text: String,
    pub next_step: String,
}
