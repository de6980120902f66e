//! A member's configuration, and the times that follow from it.

use std::time::Duration;

/// All members of a group have the same settings, apart from their own name and address.
#[derive(Debug, Clone)]
pub struct Settings {
    /// This member's name.
    pub name: String,
    /// Every member's name, in the order of the configuration.
    pub names: Vec<String>,
    /// How long the members wait for a silent leader before they elect another.
    pub failover_timeout: Duration,
    /// Where this member listens for clients, for the others to name when it leads.
    pub client_address: String,
}

impl Settings {
    /// The default of [`Self::failover_timeout`].
    pub const FAILOVER_TIMEOUT: Duration = Duration::from_secs(2);

    pub(crate) fn others(&self) -> impl Iterator<Item = &String> {
        self.names.iter().filter(|name| **name != self.name)
    }

    /// A follower grants no vote for this long after it has heard the leader, and then waits up to as long again.
    pub(crate) fn election_timeout(&self) -> Duration {
        self.failover_timeout / 2
    }

    pub(crate) fn heartbeat(&self) -> Duration {
        self.election_timeout() / 5
    }

    /// A leader serves for this long after a majority last heard it. No other can be elected meanwhile.
    pub(crate) fn lease(&self) -> Duration {
        self.election_timeout() * 9 / 10
    }

    /// A connection that owes an answer for this long is given up, and a disk that owes a write has stalled.
    pub(crate) fn stall_timeout(&self) -> Duration {
        Duration::from_secs(5).max(self.failover_timeout)
    }
}
