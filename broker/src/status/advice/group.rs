//! The findings about a group and its members.

use keelmq_group::{GroupStatus, MemberStatus, Role};

use super::finding;
use crate::status::Finding;
use crate::status::Severity::{Critical, Warning};
use crate::status::humanize::{size, time};

/// Expiry, delays and deduplication follow the leader's clock, and so jump by the skew at a failover.
const TOLERATED_SKEW_SECONDS: f64 = 1.0;

pub fn findings(group: &GroupStatus) -> Vec<Finding> {
    let mut all = Vec::from_iter(of_group(group));
    for member in &group.members {
        all.extend(of_presence(group, member));
        all.extend(of_host(group, member));
    }
    all.sort_by_key(|finding| finding.severity);
    all
}

fn of_group(group: &GroupStatus) -> Option<Finding> {
    if group.leader.is_some() {
        return None;
    }
    let own = &group.member;
    let count = group.members.len();
    let voters = group
        .members
        .iter()
        .filter(|member| matches!(member.role, Role::Leader | Role::Follower))
        .count();
    let has_leader = group
        .members
        .iter()
        .any(|member| member.role == Role::Leader);
    let (kind, text, next_step) = match &group.forming {
        Some(why) => (
            "group_forming",
            format!("{own} has not joined a group yet."),
            why.as_str(),
        ),
        None if has_leader && voters < count => (
            "group_forming",
            "The leader does not admit clients yet.".to_owned(),
            "A new group admits them once every member has a copy of the log. Start any member that is unreachable.",
        ),
        None if voters <= count / 2 => (
            "no_quorum",
            format!(
                "{own} reaches {voters} of the group's {count} voters, itself included. Without a majority, no client is served."
            ),
            "Start the other members, or repair the network. If a majority is lost for good, stop the rest and run `keelmq group force --data DIR --accept-loss` on one.",
        ),
        None => (
            "no_leader",
            "A majority answers, and no leader serves.".to_owned(),
            "An election takes a few seconds, and a member stands only once it has replayed its log. If this lasts, read the members' logs.",
        ),
    };
    Some(finding(Critical, kind, own, text, next_step))
}

fn of_presence(group: &GroupStatus, member: &MemberStatus) -> Option<Finding> {
    let name = &member.name;
    if let Some(damage) = &member.damage {
        let text = format!("The log of {name} is damaged, so it is not elected again: {damage}.");
        let next_step = format!(
            "Check its disk. While the others are in sync, stop {name}, empty its data folder and start it."
        );
        return Some(finding(Critical, "member_damaged", name, text, next_step));
    }
    if member.role == Role::Unreachable {
        let cause = member.fault.as_deref().unwrap_or("it has not answered yet");
        let in_sync = group.members.iter().filter(|member| member.in_sync).count();
        let is_at_risk = group.leader.is_some() && in_sync <= group.members.len() / 2 + 1;
        let risk = if is_at_risk {
            " The group stops if it loses another member."
        } else {
            ""
        };
        let text = format!("{name} cannot be reached: {cause}.{risk}");
        let next_step = format!(
            "Start {name}, or repair the network. If its disk is lost, start it on an empty folder."
        );
        return Some(finding(Warning, "member_lost", name, text, next_step));
    }
    (group.leader.is_some() && !member.in_sync).then(|| {
        let text = match member.role {
            Role::Learner => format!("{name} has no vote until it has a copy of the log."),
            _ => format!("{name} is behind by {} of log, or is still replaying it, and cannot take over yet.", size(member.backlog)),
        };
        let next_step = format!("It catches up by itself. If the backlog does not fall, read the log of {name}, and check its disk and network.");
        finding(Warning, "member_behind", name, text, next_step)
    })
}

fn of_host(group: &GroupStatus, member: &MemberStatus) -> Vec<Finding> {
    let name = &member.name;
    let mut all = Vec::new();
    if member.disk_stalled {
        let text = format!("A write to the disk of {name} has not ended for seconds.");
        all.push(finding(
            Critical,
            "member_disk_stalled",
            name,
            text,
            "Check that disk. The group goes on if a majority is well.",
        ));
    }
    if member.disk_short {
        let text = format!(
            "The disk of {name} is nearly full. Puts are refused once no majority has room."
        );
        all.push(finding(
            Critical,
            "member_disk_short",
            name,
            text,
            "Free space there, or drain the deepest queues.",
        ));
    }
    if member.clock_skew.abs() > TOLERATED_SKEW_SECONDS {
        let direction = if member.clock_skew > 0.0 {
            "ahead of"
        } else {
            "behind"
        };
        let text = format!(
            "The clock of {name} is {} {direction} that of {}. Expiry and delays shift by that much at a failover.",
            time(member.clock_skew.abs()),
            group.member
        );
        all.push(finding(
            Warning,
            "clock_skew",
            name,
            text,
            "Run NTP on every member's host.",
        ));
    }
    all
}
