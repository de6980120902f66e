//! Finds the broker among several addresses: the first that admits the client, or the leader of a group.
//!
//! Invariant: on a first connection, a later address wins over an earlier one that is still being tried only if the
//! addresses are known to be one group's. Otherwise a slow broker would lose its clients to another queue manager.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use keelmq_protocol::{Backoff, Continuity, Quoted, Reason, Refusal};
use tokio::time::Instant;

use crate::Options;
use crate::dial::{Connection, Miss};

/// A server that has not answered in this time no longer keeps the next from being tried.
const STAGGER: Duration = Duration::from_millis(250);
/// The waits between tries while a group elects a leader. They stay short, since the members are there.
pub(crate) const ELECTION_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(20), Duration::from_millis(200));
/// Members can disagree for a moment on who leads. After this long, they are believed.
const SETTLING: Duration = Duration::from_secs(1);

pub(crate) struct Dialer {
    pub options: Options,
    pub servers: Vec<Server>,
}

pub(crate) struct Server {
    pub address: String,
    /// With its channel and its TLS settings.
    pub options: Options,
    /// The name that its queue manager must have.
    pub qmgr: Option<String>,
    /// Its entry in a channel table. Another entry may lead to another queue manager.
    pub entry: usize,
    /// Whether its refusal may be that of a queue manager which does not have the session.
    pub may_be_stranger: bool,
}

impl Server {
    pub fn list(servers: &str, options: &Options) -> impl Iterator<Item = Self> {
        servers.split(',').map(|address| Self {
            address: address.trim().to_owned(),
            options: options.clone(),
            qmgr: None,
            entry: 0,
            may_be_stranger: false,
        })
    }

    async fn dial(&self, continuity: &Continuity) -> Result<Connection, Miss> {
        let connection = match self.options.dial(&self.address, continuity).await {
            Err(Miss::Refused(why)) if self.may_be_stranger => return Err(Miss::Absent(why.text)),
            dialled => dialled?,
        };
        match &self.qmgr {
            Some(wanted) if *wanted != connection.qmgr => {
                let text = format!(
                    "The broker at {} is {}, not {wanted}.",
                    Quoted(&self.address),
                    connection.qmgr
                );
                connection.decline().await;
                Err(Miss::Refused(Refusal::new(Reason::Q_MGR_NAME_ERROR, text)))
            }
            _ => Ok(connection),
        }
    }
}

/// No server admitted the client.
pub(crate) struct NoBroker {
    pub why: Refusal,
    pub group: Option<GroupState>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GroupState {
    /// Every server is a follower, and names a leader that is not among them.
    LeaderElsewhere,
    Electing,
}

enum Try {
    NotBegun,
    Running,
    Admitted(Box<Connection>),
    Missed(Miss),
}

impl Dialer {
    /// From here only the entry that has admitted the client can refuse it for good.
    pub fn keep_to(&mut self, connection: &Connection) {
        let is_used = |server: &&Server| server.address == connection.server;
        let used: Vec<usize> = self
            .servers
            .iter()
            .filter(is_used)
            .map(|server| server.entry)
            .collect();
        for server in &mut self.servers {
            server.may_be_stranger = !used.contains(&server.entry);
        }
    }

    /// Makes a first connection. It waits for a group's election for up to the options' timeout.
    pub async fn dial_first(&self, continuity: &Continuity) -> Result<Connection, Refusal> {
        let started = Instant::now();
        let mut attempt = 0;
        loop {
            let missed = match self.dial_any(continuity).await {
                Ok(connection) => return Ok(connection),
                Err(missed) => missed,
            };
            let patience = match missed.group {
                Some(GroupState::Electing) => self.options.timeout,
                Some(GroupState::LeaderElsewhere) => self.options.timeout.min(SETTLING),
                None => Duration::ZERO,
            };
            if started.elapsed() >= patience {
                return Err(missed.why);
            }
            tokio::time::sleep(ELECTION_BACKOFF.wait(attempt)).await;
            attempt += 1;
        }
    }

    /// Tries each server, in order. While one is silent, the members of a group that have answered are asked again.
    pub async fn dial_any(&self, continuity: &Continuity) -> Result<Connection, NoBroker> {
        let servers: Vec<&str> = self
            .servers
            .iter()
            .map(|server| server.address.as_str())
            .collect();
        let mut tries: Vec<Try> = servers.iter().map(|_| Try::NotBegun).collect();
        let mut running = FuturesUnordered::new();
        let dial = |index: usize| {
            let dialling = self.servers[index].dial(continuity);
            async move { (index, dialling.await) }
        };
        // A resumed session names its queue manager, so no other can admit the client.
        let mut is_one_qmgr = matches!(continuity, Continuity::Resume(_));
        let mut may_repeat = false;
        loop {
            let next = tries
                .iter()
                .position(|state| matches!(state, Try::NotBegun));
            for (index, state) in tries.iter_mut().enumerate() {
                let is_repeated = may_repeat && matches!(state, Try::Missed(Miss::NotLeader(_)));
                if Some(index) == next || is_repeated {
                    *state = Try::Running;
                    running.push(dial(index));
                }
            }
            let (index, result) = match tokio::time::timeout(STAGGER, running.next()).await {
                Ok(Some(ended)) => ended,
                Ok(None) => return Err(no_broker(&servers, tries)),
                Err(_) => {
                    may_repeat = true;
                    continue;
                }
            };
            may_repeat = false;
            is_one_qmgr |= matches!(result, Err(Miss::NotLeader(_)));
            tries[index] = result.map_or_else(Try::Missed, |connection| {
                Try::Admitted(Box::new(connection))
            });
            if let Some(connection) = take_winner(&mut tries, is_one_qmgr) {
                return Ok(connection);
            }
        }
    }
}

fn take_winner(tries: &mut Vec<Try>, is_one_qmgr: bool) -> Option<Connection> {
    let first = tries
        .iter()
        .position(|state| matches!(state, Try::Admitted(_)))?;
    if !is_one_qmgr
        && tries[..first]
            .iter()
            .any(|state| matches!(state, Try::Running))
    {
        return None;
    }
    let mut admitted = tries.drain(..).filter_map(|state| match state {
        Try::Admitted(connection) => Some(*connection),
        _ => None,
    });
    let winner = admitted.next();
    for unwanted in admitted {
        tokio::spawn(unwanted.decline());
    }
    winner
}

fn no_broker(servers: &[&str], tries: Vec<Try>) -> NoBroker {
    let misses = tries.into_iter().filter_map(|state| match state {
        Try::Missed(miss) => Some(miss),
        _ => None,
    });
    explain(servers.iter().copied().zip(misses))
}

/// A broker's refusal is reported in preference to a network error.
pub(crate) fn explain<'a>(misses: impl IntoIterator<Item = (&'a str, Miss)>) -> NoBroker {
    let mut absent = Vec::new();
    let mut members = Vec::new();
    for (server, miss) in misses {
        match miss {
            Miss::Refused(why) => return NoBroker { why, group: None },
            Miss::Absent(cause) => absent.push(format!("{} ({cause})", Quoted(server))),
            Miss::NotLeader(refusal) => members.push(refusal),
        }
    }
    let is_settled =
        absent.is_empty() && members.iter().all(|member| member.retry_after_ms.is_none());
    let nobody = format!("No broker answers at {}.", absent.join(" or "));
    let (text, group) = match members.first() {
        None => (
            format!("{nobody} Check the address, and that `keelmq serve` is running."),
            None,
        ),
        Some(member) if is_settled => (
            format!(
                "{} Give the client every member's address, with commas between them.",
                member.text
            ),
            Some(GroupState::LeaderElsewhere),
        ),
        Some(member) if absent.is_empty() => (member.text.clone(), Some(GroupState::Electing)),
        Some(member) => (
            format!("{} {nobody}", member.text),
            Some(GroupState::Electing),
        ),
    };
    NoBroker {
        why: Refusal::new(Reason::HOST_NOT_AVAILABLE, text),
        group,
    }
}
