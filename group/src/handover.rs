//! Moves the leadership to another member on purpose: by command, at a stop, or because the leader is unwell.

use std::convert::Infallible;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use openraft::LogIdOptionExt;
use tokio::time::Instant;

use crate::member::Joined;
use crate::network::connect;
use crate::peers::Report;
use crate::raft::{MemberId, instant_of};
use crate::wire::{Request, Response, within};
use crate::{Member, Role};

/// How long the connections have for their last answers, before the service is ended without them.
const WIND_DOWN: Duration = Duration::from_secs(2);
/// A member is up to date if it has all that the leader had committed this long ago.
const LAG_ALLOWED: Duration = Duration::from_secs(1);
/// A leader that is short of disk makes way only for a member whose disk holds this many segments more. A leader needs
/// more room than a follower, so members with equal disks would otherwise pass the leadership round without end.
const MORE_SEGMENTS: u64 = 3;
/// How often a handover looks whether what it waits for has happened.
const POLL: Duration = Duration::from_millis(10);

/// Why a member that answers and is up to date should still not lead.
fn unfitness(report: &Report) -> Option<&'static str> {
    [
        (report.damage.is_some(), "its log is damaged"),
        (report.is_stalled, "its disk has stalled"),
        (report.is_stopping, "it is stopping"),
        (!report.is_replayed, "it is still replaying its log"),
    ]
    .into_iter()
    .find_map(|(applies, why)| applies.then_some(why))
}

impl Member {
    /// Makes another member the leader, or the named one, and returns its name once it serves. It works on any member.
    pub async fn switch(&self, to: Option<&str>) -> Result<String, String> {
        let settings = &self.settings;
        if let Some(name) = to.filter(|name| !settings.names.iter().any(|listed| listed == name)) {
            return Err(format!(
                "The group has no member {name:?}. Its members are {}.",
                settings.names.join(", ")
            ));
        }
        let no_leader = || "The group has no leader. `keelmq group status` shows why.".to_owned();
        let joined = self.joined.get().ok_or_else(no_leader)?;
        let status = self.status();
        let leader = status
            .members
            .iter()
            .find(|member| member.role == Role::Leader);
        let leader = &leader.ok_or_else(no_leader)?.name;
        let successor = if *leader == settings.name {
            self.hand_over(joined, to).await?
        } else {
            let asked = self.ask_to_hand_over(joined, leader, to).await;
            asked.map_err(|error| error.to_string())?
        };
        let deadline = Instant::now() + settings.stall_timeout();
        while self.status().leader.as_ref() != Some(&successor) {
            if Instant::now() > deadline {
                return Err(format!(
                    "{successor} was elected, and does not serve yet. `keelmq group status` shows why."
                ));
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(successor)
    }

    async fn ask_to_hand_over(
        &self,
        joined: &Joined,
        leader: &str,
        to: Option<&str>,
    ) -> std::io::Result<String> {
        let id = self
            .peers
            .contact(leader)
            .report()
            .and_then(|report| report.id_in(joined.group));
        let mut link = connect(
            &*self.host,
            &self.settings,
            leader,
            id.map(|id| (joined.group, id)),
        )
        .await?;
        let request = Request::Switch(to.map(str::to_owned));
        match within(3 * self.settings.stall_timeout(), link.call(&request)).await? {
            Response::Switched(name) => Ok(name),
            other => Err(other.into_error()),
        }
    }

    /// The member to hand over to: the named one, or else the one that is furthest ahead among those with room.
    fn successor(
        &self,
        joined: &Joined,
        to: Option<&str>,
    ) -> Result<(String, MemberId, Report), String> {
        let leading = self
            .leading(joined)
            .ok_or("This member no longer leads. Try again.")?;
        let examine = |name: &String| {
            let contact = self.peers.contact(name);
            let report = contact.report().ok_or("it does not answer")?;
            let id = report
                .id_in(joined.group)
                .filter(|id| leading.voters.contains(id));
            let id = id.ok_or("it has no vote yet")?;
            if !leading.up_to_date.contains(&id) {
                return Err("it is behind");
            }
            unfitness(report).map_or_else(|| Ok((name.clone(), id, report.clone())), Err)
        };
        let mut fit = Vec::new();
        let mut reasons = Vec::new();
        for name in self
            .settings
            .others()
            .filter(|name| to.is_none_or(|to| to == *name))
        {
            match examine(name) {
                Ok(candidate) => fit.push(candidate),
                Err(why) => reasons.push(format!("{name} cannot take over, because {why}.")),
            }
        }
        let is_short = joined.is_short();
        let rank = |(_, id, report): &(String, MemberId, Report)| {
            let room = is_short.then_some(report.capacity);
            (!report.is_short, room, joined.matched(*id))
        };
        fit.into_iter()
            .max_by_key(rank)
            .ok_or_else(|| reasons.join(" "))
    }

    /// The group serves nobody for seconds if the successor does not take over. So it is asked first, and a member
    /// that is about to be fit is given a moment.
    async fn confirm_successor(
        &self,
        joined: &Joined,
        to: Option<&str>,
    ) -> Result<(String, MemberId), String> {
        let began = Instant::now();
        let deadline = began + self.settings.election_timeout();
        _ = joined.raft.trigger().heartbeat().await;
        loop {
            // A member that has just restarted takes over only once it has heard from this leader.
            if let Ok((name, id, _)) = self.successor(joined, to)
                && joined.has_answered_since(id, began)
            {
                self.peers.refresh(&*self.host, &self.settings, &name).await;
                if let Ok((name, id, _)) = self.successor(joined, Some(&name)) {
                    return Ok((name, id));
                }
            }
            let is_hopeless = self
                .peers
                .reports()
                .values()
                .all(|report| report.is_stopping);
            if is_hopeless || Instant::now() > deadline {
                return self.successor(joined, to).map(|(name, id, _)| (name, id));
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Returns the name of the member that was elected.
    pub(crate) async fn hand_over(
        &self,
        joined: &Joined,
        to: Option<&str>,
    ) -> Result<String, String> {
        if to == Some(&self.settings.name) && joined.is_leader() {
            return Ok(self.settings.name.clone());
        }
        let _only_change = joined.change_of_role.lock().await;
        let (name, id) = self.confirm_successor(joined, to).await?;
        tracing::info!("Handing over to {name}.");
        let serving = joined.serving.lock().take();
        if let Some((winding_down, lost)) = serving {
            winding_down.cancel();
            _ = tokio::time::timeout(WIND_DOWN, lost.cancelled()).await;
            lost.cancel();
        }
        let raft = &joined.raft;
        let has_all = |metrics: &openraft::RaftMetrics<_>| {
            let matched = metrics.replication.as_ref().and_then(|all| all.get(&id));
            matched.is_none_or(|matched| matched.index() >= metrics.last_log_index)
        };
        // If the successor stays behind, it loses the election, and the others hold one of their own.
        _ = raft
            .wait(Some(self.settings.election_timeout()))
            .metrics(has_all, "the successor")
            .await;
        _ = raft.trigger().transfer_leader(id).await;
        let elected = raft.wait(Some(self.settings.failover_timeout));
        match elected.current_leader(id, "the handover").await {
            Ok(_) => Ok(name),
            Err(_) => Err(format!(
                "{name} did not take over in time. The members elect a leader by themselves."
            )),
        }
    }

    /// Whether a leader that meets damage can leave the damaged message to another member.
    pub fn must_hand_over(&self) -> bool {
        let joined = self.joined.get();
        joined.is_some_and(|joined| {
            joined.store.damage().is_some() && self.successor(joined, None).is_ok()
        })
    }

    /// Tells the member that its log's files are gone or unreadable, so that it makes way for one with a sound copy.
    pub fn note_damage(&self, cause: &str) {
        if let Some(joined) = self.joined.get() {
            joined.store.retention.note_damage(|| cause.to_owned());
        }
    }

    /// Notes what the leader has committed, and hands over when another member would do better.
    pub(crate) async fn watch_own_health(&self, joined: &Joined) -> Infallible {
        loop {
            tokio::time::sleep(self.settings.heartbeat() / 4).await;
            joined.note_commit();
            joined.review_candidacy();
            let own = self.report();
            // A stalled disk would hold up the record of the damage.
            if let Some(cause) = own.damage.clone().filter(|_| !own.is_stalled) {
                joined.store.note_damage(cause).await;
            }
            if own.leading.is_none() || joined.is_stopping.load(SeqCst) {
                continue;
            }
            let Ok((name, _, other)) = self.successor(joined, None) else {
                continue;
            };
            let why = match &own {
                Report {
                    damage: Some(_), ..
                } => "its log is damaged",
                Report {
                    is_stalled: true, ..
                } => "its disk has stalled",
                Report { is_short: true, .. }
                    if !other.is_short && other.capacity >= own.capacity + MORE_SEGMENTS =>
                {
                    "its disk is nearly full"
                }
                _ => continue,
            };
            tracing::warn!("This member gives up the leadership, because {why}.");
            if let Err(why) = self.hand_over(joined, Some(&name)).await {
                tracing::warn!("{why}");
            }
        }
    }

    /// The leader's compactor tells whether its disk is too full for puts. It also learns here whether a majority's is.
    pub fn exchange_shortage(&self, is_short: bool) -> Option<String> {
        let joined = self.joined.get()?;
        joined.is_short.store(is_short, SeqCst);
        let reports = self.peers.reports();
        let in_group = reports
            .iter()
            .filter(|(_, report)| report.id_in(joined.group).is_some() && report.is_voter);
        let (short, roomy): (Vec<_>, Vec<_>) = in_group.partition(|(_, report)| report.is_short);
        let is_majority = roomy.len() + 1 > self.settings.names.len() / 2;
        let names: Vec<&str> = short.iter().map(|(name, _)| name.as_str()).collect();
        (!is_majority && !names.is_empty()).then(|| {
            format!(
                "No majority of the group has room for more messages: the disk of {} is nearly full. \
                 Drain the queues, or free space there.",
                names.join(" and of ")
            )
        })
    }
}

impl Joined {
    /// The index after the last entry that the leader knows a member to have.
    fn matched(&self, id: MemberId) -> u64 {
        self.metrics(|metrics| {
            let matched = metrics.replication.as_ref().and_then(|all| all.get(&id));
            matched.map_or(0, LogIdOptionExt::next_index)
        })
    }

    fn has_answered_since(&self, id: MemberId, time: Instant) -> bool {
        let heard = self.metrics(|metrics| *metrics.heartbeat.as_ref()?.get(&id)?);
        heard.is_some_and(|heard| instant_of(heard) >= time)
    }

    fn note_commit(&self) {
        let now = Instant::now();
        let mut commits = self.commits.lock();
        commits.push_back((now, self.metrics(|metrics| metrics.local_committed)));
        while commits
            .pop_front_if(|(time, _)| now.duration_since(*time) > LAG_ALLOWED)
            .is_some()
        {}
    }

    /// On the leader: whether a member has all that was committed a moment ago.
    pub fn is_up_to_date(&self, id: MemberId) -> bool {
        let committed = self
            .commits
            .lock()
            .front()
            .and_then(|(_, committed)| *committed);
        id == self.id || self.matched(id) >= committed.next_index().max(1)
    }
}
