//! What a member says of itself to the others, and of the whole group to an operator.

use std::sync::atomic::Ordering::SeqCst;

use openraft::ServerState;
use serde::{Deserialize, Serialize};

use crate::Member;
use crate::formation::{Step, next_step};
use crate::member::Joined;
use crate::peers::{Contact, Folder, Leading, Report};

/// The group as one member sees it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupStatus {
    /// The member that answers.
    pub member: String,
    /// The member that admits clients, if one does.
    pub leader: Option<String>,
    /// Why the member that answers has not joined the group, if it has not.
    pub forming: Option<String>,
    /// In the order of the configuration.
    pub members: Vec<MemberStatus>,
}

impl GroupStatus {
    /// The member that answers.
    pub fn own(&self) -> Option<&MemberStatus> {
        self.members
            .iter()
            .find(|member| member.name == self.member)
    }
}

/// A member's part in the group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// It was elected, and has a majority.
    Leader,
    /// It has a vote.
    Follower,
    /// It has no vote until it has a copy of the log.
    Learner,
    /// It does not answer, or is no member of this group.
    Unreachable,
}

impl Role {
    /// As the status spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Leader => "leader",
            Self::Follower => "follower",
            Self::Learner => "learner",
            Self::Unreachable => "unreachable",
        }
    }
}

/// One member.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MemberStatus {
    /// Its name.
    pub name: String,
    /// Its role.
    pub role: Role,
    /// Whether it could take over at once.
    pub in_sync: bool,
    /// The bytes of log by which it is behind the member that has most.
    pub backlog: u64,
    /// Where it listens for clients, if it has ever answered.
    pub address: Option<String>,
    /// Whether its disk is nearly full.
    pub disk_short: bool,
    /// Whether a write to its disk has not ended for seconds.
    pub disk_stalled: bool,
    /// Seconds by which its clock is ahead of that of the member that answers.
    pub clock_skew: f64,
    /// What is wrong with its log.
    pub damage: Option<String>,
    /// Why it is unreachable.
    pub fault: Option<String>,
    /// Whether that is a wrong setting or a wrong folder, on it or on the member that answers.
    pub misconfigured: bool,
}

impl Member {
    /// None unless this member was elected and a majority still hears it.
    pub(crate) fn leading(&self, joined: &Joined) -> Option<Leading> {
        let (term, membership) = joined.metrics(|metrics| {
            let heard = crate::raft::instant_of(metrics.last_quorum_acked?);
            let is_heard = tokio::time::Instant::now() < heard + self.settings.election_timeout();
            let is_alone = metrics.membership_config.voter_ids().eq([joined.id]);
            (metrics.state == ServerState::Leader && (is_heard || is_alone))
                .then(|| (metrics.current_term, metrics.membership_config.clone()))
        })?;
        let serving = joined.serving.lock().clone();
        let nodes = membership.nodes().map(|(id, _)| *id);
        Some(Leading {
            term,
            is_serving: serving.is_some_and(|(winding_down, _)| !winding_down.is_cancelled()),
            voters: membership.voter_ids().collect(),
            up_to_date: nodes.filter(|id| joined.is_up_to_date(*id)).collect(),
        })
    }

    pub(crate) fn report(&self) -> Report {
        let mut report = Report {
            folder: self.folder(),
            is_voter: false,
            leading: None,
            segment: 0,
            log_length: 0,
            is_replayed: false,
            is_short: false,
            capacity: 0,
            is_stalled: false,
            is_stopping: false,
            damage: None,
            wall_time: self.host.wall_time(),
            client_address: self.settings.client_address.clone(),
        };
        if let Some(joined) = self.joined.get() {
            let store = &joined.store;
            let end = store.durable.borrow().position;
            let size = store
                .lock()
                .frames
                .as_ref()
                .map_or(0, |frames| frames.segment_size().bytes());
            let writing_since = store.lock().writing_since;
            report.is_voter = joined.raft.voter_ids().any(|id| id == joined.id);
            report.leading = self.leading(joined);
            report.segment = end.segment();
            report.log_length =
                u64::from(end.segment()) * u64::from(size) + u64::from(end.offset());
            report.is_replayed = joined.is_replayed.load(SeqCst);
            report.is_short = joined.is_short();
            report.capacity = (store.retention.capacity().checked_div(size.into())).unwrap_or(0);
            report.is_stalled =
                writing_since.is_some_and(|since| since.elapsed() > self.settings.stall_timeout());
            report.is_stopping = joined.is_stopping.load(SeqCst);
            report.damage = store.damage();
        }
        report
    }

    fn contact(&self, name: &str) -> Contact {
        if name == self.settings.name {
            return Contact {
                last_report: Some(self.report()),
                ..Contact::default()
            };
        }
        let mut contact = self.peers.contact(name);
        let fault = match (contact.report().map(|report| report.folder), self.folder()) {
            (Some(Folder::Member(theirs, _)), Folder::Member(own, _)) if theirs != own => {
                "it belongs to another group. Correct `members`, or replace the data of the member that is out of date"
            }
            (Some(Folder::SingleLog), Folder::Member(..)) => {
                "it holds a single broker's log, which joining would replace. Move its folder `log` away to let it join"
            }
            _ => return contact,
        };
        contact.last_report = None;
        contact.fault = Some(fault.to_owned());
        contact.is_misconfigured = true;
        contact
    }

    /// Why this member is outside the group that the others form, if it is.
    fn why_outside(&self) -> Option<String> {
        let reports = self.peers.reports();
        let Some(joined) = self.joined.get() else {
            return Some(match next_step(&self.settings, self.folder(), &reports) {
                Step::Wait(why) => why,
                Step::Found | Step::Join(_) => "The group is forming.".to_owned(),
            });
        };
        let groups: Vec<_> = reports.values().filter_map(Report::group).collect();
        let is_majority = |group| {
            groups.iter().filter(|other| *other == group).count() > self.settings.names.len() / 2
        };
        let is_left_out = (groups.iter()).any(|group| *group != joined.group && is_majority(group));
        is_left_out.then(|| {
            format!(
                "A majority of the members has formed another group. To join them, stop {}, move its folder `log` \
                 away and start it.",
                self.settings.name
            )
        })
    }

    /// It never waits. It may be called outside the runtime.
    pub fn status(&self) -> GroupStatus {
        let names = &self.settings.names;
        let contacts: Vec<Contact> = names.iter().map(|name| self.contact(name)).collect();
        let leaders = names
            .iter()
            .zip(&contacts)
            .filter_map(|(name, contact)| Some((name, contact.report()?.leading.as_ref()?)));
        let leader = leaders.max_by_key(|(_, leading)| leading.term);
        let reports = contacts
            .iter()
            .filter_map(|contact| contact.last_report.as_ref());
        let longest = reports.map(|report| report.log_length).max().unwrap_or(0);

        let describe = |(name, contact): (&String, &Contact)| {
            let report = contact.report();
            let id = report.and_then(|report| report.id_in(report.group()?));
            let role = match (report, leader) {
                (None, _) => Role::Unreachable,
                (_, Some((leader, _))) if leader == name => Role::Leader,
                (_, Some((_, leading))) if id.is_some_and(|id| leading.voters.contains(&id)) => {
                    Role::Follower
                }
                (Some(report), None) if report.is_voter => Role::Follower,
                _ => Role::Learner,
            };
            let is_up_to_date = leader.zip(id).is_some_and(|((_, leading), id)| {
                leading.is_serving && leading.up_to_date.contains(&id)
            });
            let is_fit = report.is_some_and(|report| report.is_replayed && report.damage.is_none());
            let last = contact.last_report.as_ref();
            MemberStatus {
                name: name.clone(),
                role,
                in_sync: role != Role::Learner && is_up_to_date && is_fit,
                backlog: match role {
                    Role::Leader => 0,
                    _ => longest - last.map_or(0, |report| report.log_length),
                },
                address: last.map(|report| report.client_address.clone()),
                disk_short: report.is_some_and(|report| report.is_short),
                disk_stalled: report.is_some_and(|report| report.is_stalled),
                clock_skew: report.map_or(0.0, |_| contact.skew as f64 / 1e6),
                damage: last.and_then(|report| report.damage.clone()),
                fault: contact.fault.clone(),
                misconfigured: contact.is_misconfigured,
            }
        };
        GroupStatus {
            member: self.settings.name.clone(),
            leader: leader
                .filter(|(_, leading)| leading.is_serving)
                .map(|(name, _)| name.clone()),
            forming: self.why_outside(),
            members: names.iter().zip(&contacts).map(describe).collect(),
        }
    }
}
