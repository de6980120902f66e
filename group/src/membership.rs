//! The leader makes the voters match the members that answer: at the founding, and after a folder was emptied.
//!
//! Each step is one change of Raft's membership, chosen from the present state alone. So a new leader finishes
//! whatever an earlier one had begun.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use openraft::ChangeMembers;

use crate::Member;
use crate::member::Joined;
use crate::raft::{MemberId, Membership};

type Change = ChangeMembers<MemberId, String>;

/// `present` has the id that each answering member has now. `ready` are the ids that have caught up.
fn next_change(
    names: &[String],
    membership: &Membership,
    present: &BTreeMap<&str, MemberId>,
    ready: &[MemberId],
) -> Option<Change> {
    if let [_, goal] = &membership.get_joint_config()[..] {
        return Some(Change::ReplaceAllVoters(goal.clone()));
    }
    let is_replaced = |id: &MemberId| {
        let now = membership
            .get_node(id)
            .and_then(|name| present.get(name.as_str()));
        now.is_some_and(|now| now != id)
    };
    let replaced: BTreeSet<_> = membership
        .non_write_voter_ids()
        .filter(is_replaced)
        .collect();
    if !replaced.is_empty() {
        return Some(Change::RemoveNodes(replaced));
    }
    let new: BTreeMap<_, _> = (present.iter())
        .filter(|(_, id)| membership.get_node(id).is_none())
        .map(|(name, id)| (*id, (*name).to_owned()))
        .collect();
    if !new.is_empty() {
        return Some(Change::AddNodes(new));
    }
    let voters: BTreeSet<_> = membership.voter_ids().collect();
    let voter_for = |name: &String| {
        let caught_up = present.get(name.as_str()).filter(|id| ready.contains(id));
        let sitting = || {
            voters
                .iter()
                .find(|id| membership.get_node(id) == Some(name))
        };
        caught_up.or_else(sitting).copied()
    };
    let wanted: BTreeSet<_> = names.iter().map(voter_for).collect::<Option<_>>()?;
    (wanted != voters).then_some(Change::ReplaceAllVoters(wanted))
}

impl Member {
    pub(crate) async fn keep_membership(&self, joined: &Joined) -> Infallible {
        loop {
            tokio::time::sleep(self.settings.heartbeat() / 2).await;
            let Some(leading) = self.leading(joined) else {
                continue;
            };
            let reports = self.peers.reports();
            let mut present = BTreeMap::from([(self.settings.name.as_str(), joined.id)]);
            for (name, report) in &reports {
                present.extend(report.id_in(joined.group).map(|id| (name.as_str(), id)));
            }
            let stored = joined.metrics(|metrics| metrics.membership_config.clone());
            let names = &self.settings.names;
            if let Some(change) =
                next_change(names, stored.membership(), &present, &leading.up_to_date)
            {
                let is_promotion = matches!(change, Change::ReplaceAllVoters(_));
                let changing = joined.raft.change_membership(change, false);
                // A change that fails or is cut short is chosen again at the next review.
                let changed = tokio::time::timeout(self.settings.stall_timeout(), changing).await;
                if is_promotion && matches!(changed, Ok(Ok(_))) {
                    tracing::info!("The members that have caught up now vote.");
                }
            }
        }
    }

    /// Whether the group's founding is complete: each listed member has a vote, by a change that is committed.
    pub(crate) fn is_formed(&self, joined: &Joined) -> bool {
        let state = joined.store.lock();
        let configs = state.entries.saved.mark.membership.get_joint_config();
        !configs.is_empty()
            && configs
                .iter()
                .all(|voters| voters.len() == self.settings.names.len())
    }
}
