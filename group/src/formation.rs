//! How a folder that is not yet a member's becomes one: by founding a group, or by joining one that has a leader.
//!
//! Invariant: a group is founded only while every listed member answers and none belongs to a group. A folder with
//! a single broker's log never joins, because joining would replace its messages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelmq_storage::MemberLog;

use crate::peers::{Folder, Report};
use crate::raft::{GroupId, MemberId, Membership, StoredMembership, Vote, log_id};
use crate::store::{Entries, Mark, Saved};
use crate::wire::{self, FEATURE_LEVEL};
use crate::{Failure, Member, Settings};

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Found,
    Join(GroupId),
    /// The text says what the member waits for.
    Wait(String),
}

/// `reports` are those of the other members that answer.
pub fn next_step(settings: &Settings, own: Folder, reports: &BTreeMap<String, Report>) -> Step {
    let in_group: Vec<&str> = (reports.iter())
        .filter(|(_, report)| report.group().is_some())
        .map(|(name, _)| name.as_str())
        .collect();
    if !in_group.is_empty() {
        let in_group = in_group.join(" and ");
        if own == Folder::SingleLog {
            return Step::Wait(format!(
                "{} holds a single broker's log, and a group already exists on {in_group}. To keep this log, stop \
                 those members and move their folders `log` away. To keep the group, move this member's.",
                settings.name
            ));
        }
        let leader = reports.values().find(|report| report.leading.is_some());
        return match leader.and_then(Report::group) {
            Some(group) => Step::Join(group),
            None => Step::Wait(format!(
                "{} has an empty folder, and waits until the group on {in_group} has a leader. That takes a majority \
                 of members that still have their data.",
                settings.name
            )),
        };
    }
    let folder_of = |name: &String| match reports.get(name) {
        _ if *name == settings.name => Some(own),
        report => report.map(|report| report.folder),
    };
    let having = |folder: Option<Folder>| -> Vec<&str> {
        let names = settings
            .names
            .iter()
            .filter(|name| folder_of(name) == folder);
        names.map(String::as_str).collect()
    };
    let silent = having(None);
    if !silent.is_empty() {
        return Step::Wait(format!(
            "A new group forms once every member answers. Start {}.",
            silent.join(" and ")
        ));
    }
    let founder = match having(Some(Folder::SingleLog))[..] {
        [] => settings.names[0].as_str(),
        [only] => only,
        ref several => {
            return Step::Wait(format!(
                "{} each hold a single broker's log, and a group can begin with only one. Move the folder `log` \
                 away on all but one.",
                several.join(" and ")
            ));
        }
    };
    if founder == settings.name {
        Step::Found
    } else {
        Step::Wait(format!("{founder} is founding the group."))
    }
}

fn new_state(settings: &Settings, group: GroupId, member: MemberId) -> Saved {
    let mut names = settings.names.clone();
    names.sort();
    Saved {
        feature_level: FEATURE_LEVEL,
        group,
        member,
        names,
        ..Saved::default()
    }
}

/// The founder is the only voter of a log whose entries are all purged. So every other member gets a snapshot.
fn founder_state(mut saved: Saved, name: String, next_frame: u64) -> Saved {
    let id = saved.member;
    let first = Some(log_id(1, 1));
    let membership = Membership::new(vec![BTreeSet::from([id])], BTreeMap::from([(id, name)]))
        .expect("its voter is its node");
    saved.vote = Some(Vote::new(1, id));
    let mut entries = Entries { saved, next_frame };
    entries.replace_with(Mark {
        id: first,
        membership: StoredMembership::new(first, membership),
        next_frame,
    });
    entries.saved
}

impl Member {
    /// Returns once the folder is a member's. `prepare` is as in [`Member::run`].
    pub(crate) async fn form(
        &self,
        own: Folder,
        random: u128,
        prepare: impl FnOnce() -> Result<(), Failure> + Send + 'static,
    ) -> Result<(), Failure> {
        let id = random as MemberId;
        let disk = Arc::clone(&self.disk);
        let mut announced = None;
        loop {
            tokio::time::sleep(self.settings.heartbeat() / 2).await;
            match next_step(&self.settings, own, &self.peers.reports()) {
                Step::Found => {
                    tracing::info!("Founding the group.");
                    let saved =
                        new_state(&self.settings, (random >> MemberId::BITS) as GroupId, id);
                    let name = self.settings.name.clone();
                    let state = |next_frame| wire::encode(&founder_state(saved, name, next_frame));
                    let found = move || {
                        prepare()?;
                        MemberLog::found(disk, state).map_err(|error| match error {
                            // This is the only copy, so the remedies of a member do not apply.
                            error if error.is_damage() => Failure::Other(format!(
                                "a group cannot be founded on a damaged log: {}. Run `keelmq check --data DIR --repair`, \
                                 and start again. The folder is still a single broker's",
                                error.cause()
                            )),
                            error => error.into(),
                        })
                    };
                    return self.host.blocking(found).await;
                }
                Step::Join(group) => {
                    tracing::info!("Joining the group with an empty folder.");
                    let state = wire::encode(&new_state(&self.settings, group, id));
                    return Ok(self
                        .host
                        .blocking(move || MemberLog::join(&*disk, state))
                        .await?);
                }
                Step::Wait(why) if announced.as_ref() != Some(&why) => {
                    tracing::info!("{why}");
                    announced = Some(why);
                }
                Step::Wait(_) => {}
            }
        }
    }
}
