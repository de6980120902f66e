//! Each member asks every other for a report, several times a second.
//!
//! Formation, replacement, retention, handover and the status all rest on these reports. Safety does not: a report
//! that is late or missing can only delay those.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::network::connect;
use crate::raft::{GroupId, MemberId};
use crate::wire::{Link, Request, Response, within};
use crate::{Host, Settings};

/// What a member's folder holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Folder {
    Empty,
    SingleLog,
    Member(GroupId, MemberId),
}

/// What only a leader reports.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Leading {
    pub term: u64,
    /// Whether it has a majority, and admits clients.
    pub is_serving: bool,
    pub voters: Vec<MemberId>,
    /// The members that have all that was committed a moment ago.
    pub up_to_date: Vec<MemberId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub folder: Folder,
    pub is_voter: bool,
    pub leading: Option<Leading>,
    /// The segment of its last durable frame.
    pub segment: u32,
    /// Where that frame ends, in bytes from the start of segment 0.
    pub log_length: u64,
    /// Whether it has replayed its log, and could serve at once.
    pub is_replayed: bool,
    pub is_short: bool,
    /// How many segments its disk could hold.
    pub capacity: u64,
    pub is_stalled: bool,
    pub is_stopping: bool,
    pub damage: Option<String>,
    pub wall_time: u64,
    pub client_address: String,
}

impl Report {
    pub fn group(&self) -> Option<GroupId> {
        match self.folder {
            Folder::Member(group, _) => Some(group),
            Folder::Empty | Folder::SingleLog => None,
        }
    }

    pub fn id_in(&self, group: GroupId) -> Option<MemberId> {
        match self.folder {
            Folder::Member(own, id) if own == group => Some(id),
            _ => None,
        }
    }
}

/// What is known of another member.
#[derive(Debug, Clone, Default)]
pub struct Contact {
    /// Its latest report, however old.
    pub last_report: Option<Report>,
    /// Why the latest call failed. None if it was answered, or is the first.
    pub fault: Option<String>,
    /// Whether the fault is in the settings or the folder of one of the two, so that waiting does not help.
    pub is_misconfigured: bool,
    /// Microseconds by which its clock is certainly ahead of this member's.
    pub skew: i64,
}

impl Contact {
    /// Its report, unless it has stopped answering.
    pub fn report(&self) -> Option<&Report> {
        self.last_report.as_ref().filter(|_| self.fault.is_none())
    }
}

#[derive(Default)]
pub struct Peers(Mutex<BTreeMap<String, Contact>>);

impl Peers {
    pub fn contact(&self, name: &str) -> Contact {
        self.0.lock().get(name).cloned().unwrap_or_default()
    }

    /// The members that answer, by name.
    pub fn reports(&self) -> BTreeMap<String, Report> {
        let contacts = self.0.lock();
        let answering = contacts
            .iter()
            .filter_map(|(name, contact)| Some((name.clone(), contact.report()?.clone())));
        answering.collect()
    }

    pub async fn watch(&self, host: &dyn Host, settings: &Settings, name: &str) -> Infallible {
        let mut link = None;
        loop {
            let asked = ask(host, settings, name, &mut link).await;
            self.note(name, asked);
            tokio::time::sleep(settings.heartbeat() / 2).await;
        }
    }

    /// Asks once, now. The last report may be from before the member was restarted.
    pub async fn refresh(&self, host: &dyn Host, settings: &Settings, name: &str) {
        self.note(name, ask(host, settings, name, &mut None).await);
    }

    fn note(&self, name: &str, asked: io::Result<(Report, i64)>) {
        let mut contacts = self.0.lock();
        let contact = contacts.entry(name.to_owned()).or_default();
        match asked {
            Ok((report, skew)) => {
                if contact.report().is_none() {
                    tracing::info!("Member {name} answers.");
                }
                *contact = Contact {
                    last_report: Some(report),
                    fault: None,
                    is_misconfigured: false,
                    skew,
                };
            }
            Err(error) => {
                // Only a refusal has this kind. The system's own errors never do.
                contact.is_misconfigured = error.kind() == io::ErrorKind::Other;
                if contact.fault.replace(error.to_string()).is_none() {
                    tracing::warn!("Member {name} cannot be reached: {error}.");
                }
            }
        }
    }
}

/// Returns the report, and the skew of the member's clock.
async fn ask(
    host: &dyn Host,
    settings: &Settings,
    name: &str,
    idle: &mut Option<Link>,
) -> io::Result<(Report, i64)> {
    let mut link = match idle.take() {
        Some(link) => link,
        None => connect(host, settings, name, None).await?,
    };
    let (sent_at, started) = (host.wall_time() as i64, Instant::now());
    let report = match within(settings.election_timeout(), link.call(&Request::Report)).await? {
        Response::Report(report) => report,
        other => return Err(other.into_error()),
    };
    *idle = Some(link);
    // The member read its clock at some moment of the call, so only a time outside the call is skew.
    let took = started.elapsed();
    let theirs = report.wall_time as i64;
    let skew = theirs - theirs.clamp(sent_at, sent_at + took.as_micros() as i64);
    Ok((report, skew))
}
