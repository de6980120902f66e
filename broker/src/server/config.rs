//! How a broker is started, and the names in its data folder.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use keelmq_storage::SegmentSize;
use keelmq_storage::disk::Disk;

/// The name of the Unix socket in the data folder.
pub const SOCKET: &str = "keelmq.sock";

/// The log's folder in the data folder, and its names while a repair or a backup makes it.
pub const LOG: &str = "log";
pub const REPAIRED_LOG: &str = "log.repaired";
pub const UNFINISHED_BACKUP: &str = "log.unfinished";

/// The name of a new queue manager that is given none.
pub const DEFAULT_NAME: &str = "QM1";

/// How to run a broker.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The queue manager's name. None takes the data folder's, or QM1 for a new folder.
    pub name: Option<String>,
    /// The folder for the log and the socket.
    pub data: PathBuf,
    /// The TCP address.
    pub listen: String,
    /// The Unix socket, if it is not to be in the data folder.
    pub socket: Option<PathBuf>,
    /// MQSC files, or folders of them, to run before serving.
    pub scripts: Vec<PathBuf>,
    /// With this, the user `admin` is defined as an administrator before the scripts run.
    pub admin_password_hash: Option<String>,
    /// The size of the log's files. It can be chosen only for a new folder.
    pub segment_size: Option<SegmentSize>,
    /// A disk for the log, in place of the data folder's.
    pub disk: Option<Arc<dyn Disk>>,
    /// None for a single broker.
    pub group: Option<GroupConfig>,
}

/// How to run a broker as one member of a group.
#[derive(Clone)]
pub struct GroupConfig {
    /// This member's name.
    pub member: String,
    /// Every member, this one too.
    pub members: Vec<MemberAddress>,
    /// The file that `keelmq group key` has made.
    pub key: PathBuf,
    /// Where to listen for the other members, if not at this member's own address.
    pub listen: Option<String>,
    /// How long the members wait for a silent leader before they elect another.
    pub failover_timeout: Duration,
}

/// Where the other members reach one.
#[derive(Debug, Clone)]
pub struct MemberAddress {
    /// Its name.
    pub name: String,
    /// Its host's name or address.
    pub host: String,
    /// Its port for members.
    pub port: u16,
}

impl Config {
    /// A broker on a free port of loopback.
    pub fn new(data: impl Into<PathBuf>) -> Self {
        Self {
            name: None,
            data: data.into(),
            listen: "127.0.0.1:0".into(),
            socket: None,
            scripts: Vec::new(),
            admin_password_hash: None,
            segment_size: None,
            disk: None,
            group: None,
        }
    }
}
