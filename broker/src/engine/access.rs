//! Who gets in, and what they may do.
//!
//! Invariant: a refusal tells its client only a reference. The audit log has the cause under that
//! reference, with the command that would let the client in. The exception is a caller on this host
//! that lacks only credentials: it is told how to get access, which reveals no definition.

mod admission;
mod owner;
mod rights;
mod rules;
mod warnings;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub use admission::{Caller, PasswordPolicy, password_policy};
use foldhash::HashMap;
use keelmq_protocol::{Quoted, Reason, Refusal, Secured};
pub use owner::{Owner, TRUSTED_GROUPS};
pub use warnings::security_warnings;

use super::catalog::Catalog;
use super::env::{Env, Level, LineLimiter};
use crate::ids::ObjectId;
use crate::objects::{ChannelDef, Config, Namespace};

/// The user that rights are given to for a client that nothing identifies.
const ANONYMOUS: &str = "anonymous";
/// Its members, and a user of this name, may do anything.
const ADMINISTRATORS: &str = "mqm";
/// `*MQADMIN` in a rule does not stand for the members of this group who log in with their password.
const REMOTE_ADMINISTRATORS: &str = "mqmremote";
/// The most users whose operating system groups are remembered. At this limit, all are forgotten.
const MAX_KNOWN_USERS: usize = 100_000;
/// The time between logged refusals, after a burst.
const REFUSAL_INTERVAL: Duration = Duration::from_millis(20);

/// Who is at the other end of a connection that was admitted.
#[derive(Debug, Clone, Default)]
pub struct Peer {
    /// Empty if nothing identifies the client.
    pub user: Arc<str>,
    pub administers: bool,
    /// A channel without an MCAUSER may use what any client may before rights are enforced.
    pub is_unnamed_channel: bool,
    pub application: Arc<str>,
    /// The container id of an AMQP client, which JMS calls the client id.
    pub client_id: Option<Arc<str>>,
    /// None on the socket.
    pub address: Option<IpAddr>,
    /// The user of this host who runs the program. It is only for the logs.
    pub local_user: Option<Arc<str>>,
    /// Its process id, on the socket.
    pub process: Option<u32>,
    pub secured: Option<Arc<Secured>>,
}

impl Peer {
    pub fn named(user: &str, administers: bool) -> Self {
        Self {
            user: user.into(),
            administers,
            ..Self::default()
        }
    }

    fn principal(&self) -> &str {
        if self.user.is_empty() {
            ANONYMOUS
        } else {
            &self.user
        }
    }
}

impl std::fmt::Display for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "user {}", Quoted(self.principal()))?;
        if let Some(address) = self.address {
            write!(f, " at {address}")?;
        }
        if let Some(local_user) = self.local_user.as_ref().filter(|_| self.user.is_empty()) {
            write!(f, ", run by {}", Quoted(local_user))?;
        }
        Ok(())
    }
}

#[derive(Debug, Default)]
pub struct Access {
    os_groups: BTreeMap<String, Vec<String>>,
    /// The user who made each queue from a model, and so may use it.
    makers: HashMap<ObjectId, Arc<str>>,
    epoch: u64,
    refusals: LineLimiter,
}

impl Access {
    /// It rises with each change that can alter what somebody may do.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn note_change_of_rights(&mut self) {
        self.epoch += 1;
    }

    pub fn note_maker(&mut self, queue: ObjectId, user: Arc<str>) {
        self.makers.insert(queue, user);
    }

    pub fn forget(&mut self, object: ObjectId) {
        self.makers.remove(&object);
    }

    /// Stores a user's operating system groups, and returns whether they have changed.
    /// The driver looks them up, since the user database may be on the network.
    pub fn set_os_groups(&mut self, user: &str, groups: Vec<String>) -> bool {
        if self.os_groups.len() >= MAX_KNOWN_USERS {
            self.os_groups.clear();
        }
        let has_changed = self.os_groups.get(user).map_or(&[][..], Vec::as_slice) != groups;
        if has_changed {
            self.os_groups.insert(user.to_owned(), groups);
        }
        has_changed
    }

    pub fn users_with_os_groups(&self) -> Vec<String> {
        self.os_groups.keys().cloned().collect()
    }

    fn groups_of<'a>(
        &'a self,
        catalog: &'a Catalog,
        user: &str,
    ) -> impl Iterator<Item = &'a str> + use<'a> {
        let defined = match catalog
            .lookup(Namespace::User, user)
            .map(|user| &user.config)
        {
            Some(Config::User(user)) => &user.groups[..],
            _ => &[],
        };
        defined
            .iter()
            .chain(self.os_groups.get(user).into_iter().flatten())
            .map(String::as_str)
    }

    fn is_administrator(&self, catalog: &Catalog, user: &str) -> bool {
        user == ADMINISTRATORS
            || self
                .groups_of(catalog, user)
                .any(|group| group == ADMINISTRATORS)
    }

    /// The identity of the other end of a channel, when this end makes the call.
    pub fn peer_of_called(&self, catalog: &Catalog, channel: ChannelDef) -> Peer {
        Peer {
            is_unnamed_channel: channel.user.is_empty(),
            ..Peer::named(&channel.user, self.is_administrator(catalog, &channel.user))
        }
    }

    /// Logs the cause, within a rate that keeps a flood of refusals from filling the disk.
    pub fn deny(&mut self, env: &mut Env, cause: impl std::fmt::Display) -> Refusal {
        let Some(missed) = self.refusals.admit(env.now().uptime, REFUSAL_INTERVAL) else {
            return Refusal::new(
                Reason::NOT_AUTHORIZED,
                "The broker has refused so much that it did not log this one.",
            );
        };
        let reference = format!("{:08x}", env.random.u32(..));
        let mut line = format!("Refusal {reference}: {cause}");
        if missed > 0 {
            line += &format!(" Before it, {missed} refusals were left out.");
        }
        env.log(Level::Refusal, line);
        Refusal::new(
            Reason::NOT_AUTHORIZED,
            format!("The broker's audit log has the cause and the remedy, as refusal {reference}."),
        )
    }

    pub fn require_administrator(
        &mut self,
        env: &mut Env,
        peer: &Peer,
        action: &str,
    ) -> Result<(), Refusal> {
        if peer.administers {
            return Ok(());
        }
        let cause = format!(
            "{peer} may not {action}. Administrators are root and the broker's user on the socket, and the members of the group mqm."
        );
        let refusal = self.deny(env, cause);
        let text = format!(
            "Only an administrator may {action}, as through the broker's Unix socket. {}",
            refusal.text
        );
        Err(Refusal::new(refusal.reason, text))
    }
}
