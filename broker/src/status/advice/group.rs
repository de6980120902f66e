//! The findings about a group and its members.

use keelmq_group::{GroupStatus, MemberStatus, Role};

use super::finding;
use crate::status::Finding;
use crate::status::Severity::{Critical, Warning};
use crate::status::humanize::{size, time};

/// Expiry, delays and deduplication follow the leader's clock, and so jump by the skew at a failover.
const TOLERATED_SKEW_SECONDS: f64 = 1.0;

const FORCE: &str = "If a majority is permanently lost, stop the rest and run `keelmq group force --data DIR --accept-loss` on one.";

pub fn findings(group: &GroupStatus) -> Vec<Finding> {
    let mut all = Vec::from_iter(of_group(group));
    for member in &group.members {
        // The finding about the group already says what keeps this member out, and the others are not to blame.
        if group.forming.is_none() || (member.role == Role::Unreachable && !is_outvoted(group)) {
            all.extend(of_presence(group, member));
        }
        all.extend(of_disk(group, member));
    }
    all.extend(of_clocks(group));
    all.sort_by_key(|finding| finding.severity);
    all
}

/// Whether the member that answers has a log of its own, which the group's majority does not share.
fn is_outvoted(group: &GroupStatus) -> bool {
    group.forming.is_some() && group.own().is_some_and(|own| own.role != Role::Learner)
}

fn of_group(group: &GroupStatus) -> Option<Finding> {
    let own = &group.member;
    if let Some(why) = &group.forming {
        let text = format!("{own} has not joined the group.");
        return Some(finding(Critical, "group_forming", own, text, why));
    }
    if group.leader.is_some() {
        return None;
    }
    let count = group.members.len();
    let is_voter = |member: &&MemberStatus| matches!(member.role, Role::Leader | Role::Follower);
    let voters = group.members.iter().filter(is_voter).count();
    let any = |holds: fn(&MemberStatus) -> bool| group.members.iter().any(holds);
    let has_leader = any(|member| member.role == Role::Leader);
    let (kind, text, next_step) = if has_leader && voters == 1 {
        (
            "group_forming",
            "The leader does not admit clients yet.".to_owned(),
            "A new group admits them once every member has a copy of the log. Start any member that is unreachable."
                .to_owned(),
        )
    } else if voters <= count / 2 {
        let text = format!(
            "{own} reaches {voters} of the group's {count} voters, itself included. Without a majority, no client is served."
        );
        let next_step = if any(|member| member.misconfigured) {
            "Correct what the other findings name. If they name every other member, the mistake is on this one.".to_owned()
        } else if any(|member| member.role == Role::Learner) {
            format!(
                "A member with an empty folder has no vote. Start a member that has its data. {FORCE}"
            )
        } else {
            format!("Start the other members, or repair the network. {FORCE}")
        };
        ("no_quorum", text, next_step)
    } else {
        let next_step = if has_leader && any(|member| member.disk_short || member.disk_stalled) {
            "No majority can store a write. Start any member that is unreachable, or free space on the disks that the other findings name.".to_owned()
        } else if any(|member| member.damage.is_some())
            && any(|member| member.role == Role::Unreachable)
        {
            format!(
                "A member with a damaged log cannot lead, and neither can one that is behind it. Start the member that is unreachable. {FORCE}"
            )
        } else {
            "An election takes a few seconds, and a member stands only once it has replayed its log. If this lasts, read the members' logs.".to_owned()
        };
        let text = "A majority answers, and no leader serves.".to_owned();
        ("no_leader", text, next_step)
    };
    Some(finding(Critical, kind, own, text, next_step))
}

fn of_presence(group: &GroupStatus, member: &MemberStatus) -> Option<Finding> {
    let name = &member.name;
    if let Some(damage) = &member.damage {
        let text = format!("The log of {name} is damaged, so it is not elected again: {damage}.");
        let next_step = format!(
            "Check its disk. While the others are in sync, stop {name}, move its folder `log` away and start it."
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
        let next_step = if member.misconfigured {
            format!(
                "Compare the settings of {name} and {}, and restart the one that is wrong.",
                group.member
            )
        } else {
            format!(
                "Start {name}, or repair the network. If its disk is lost, start it on an empty folder."
            )
        };
        return Some(finding(Warning, "member_lost", name, text, next_step));
    }
    // A short disk has a finding of its own, and waiting does not cure it.
    (group.leader.is_some() && !member.in_sync && !member.disk_short).then(|| {
        let text = match member.role {
            Role::Learner => format!("{name} has no vote until it has a copy of the log."),
            _ => format!("{name} is behind by {} of log, or is still replaying it, and cannot take over yet.", size(member.backlog)),
        };
        let next_step = format!("It catches up by itself. If the backlog does not fall, read the log of {name}, and check its disk and network.");
        finding(Warning, "member_behind", name, text, next_step)
    })
}

fn of_disk(group: &GroupStatus, member: &MemberStatus) -> Vec<Finding> {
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
            if member.in_sync || member.role == Role::Leader {
                "Free space there, or drain the deepest queues.".to_owned()
            } else if group.leader.is_none() {
                "Free space there.".to_owned()
            } else {
                format!(
                    "It is behind, and has no room to catch up. Free space there. Or drain the queues, and while the others are in sync, stop {name}, delete its folder `log` and start it."
                )
            },
        ));
    }
    all
}

/// If most clocks differ from this member's in the same direction, its own is the one to name.
fn of_clocks(group: &GroupStatus) -> Vec<Finding> {
    let skewed =
        || (group.members.iter()).filter(|member| member.clock_skew.abs() > TOLERATED_SKEW_SECONDS);
    let describe = |name: &str, skew: f64, other: &str| {
        let direction = if skew > 0.0 { "ahead of" } else { "behind" };
        let text = format!(
            "The clock of {name} is {} {direction} that of {other}. Expiry and delays shift by that much at a failover.",
            time(skew.abs())
        );
        finding(
            Warning,
            "clock_skew",
            name,
            text,
            "Run NTP on every member's host.",
        )
    };
    let has_majority = |one: &&MemberStatus| {
        let agrees = |other: &&MemberStatus| {
            (other.clock_skew - one.clock_skew).abs() <= TOLERATED_SKEW_SECONDS
        };
        skewed().filter(agrees).count() > group.members.len() / 2
    };
    match skewed().find(has_majority) {
        Some(other) => vec![describe(&group.member, -other.clock_skew, &other.name)],
        None => skewed()
            .map(|member| describe(&member.name, member.clock_skew, &group.member))
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The findings of member `a`, after `change` has harmed a healthy group of `a`, `b` and `c`, which `b` leads.
    fn advice(change: impl FnOnce(&mut GroupStatus)) -> String {
        let member = |(name, role): (&str, Role)| MemberStatus {
            name: name.to_owned(),
            role,
            in_sync: true,
            backlog: 0,
            address: None,
            disk_short: false,
            disk_stalled: false,
            clock_skew: 0.0,
            damage: None,
            fault: None,
            misconfigured: false,
        };
        let roles = [
            ("a", Role::Follower),
            ("b", Role::Leader),
            ("c", Role::Follower),
        ];
        let mut group = GroupStatus {
            member: "a".to_owned(),
            leader: Some("b".to_owned()),
            forming: None,
            members: roles.map(member).into(),
        };
        change(&mut group);
        let line =
            |found: &Finding| format!("{} {}: {}\n", found.kind, found.subject, found.next_step);
        findings(&group).iter().map(line).collect()
    }

    fn refuse_others(group: &mut GroupStatus) {
        group.leader = None;
        for member in &mut group.members[1..] {
            member.role = Role::Unreachable;
            member.misconfigured = true;
        }
    }

    #[test]
    fn a_member_that_is_wrong_itself_blames_no_other_and_suggests_no_force() {
        let wrong_key = advice(refuse_others);
        assert!(
            wrong_key.contains("the mistake is on this one") && !wrong_key.contains("force"),
            "{wrong_key}"
        );
        let stale = advice(|group| {
            refuse_others(group);
            group.forming = Some("Why.".to_owned());
        });
        assert_eq!(stale, "group_forming a: Why.\n");
        let late = advice(|group| {
            group.members[1..]
                .iter_mut()
                .for_each(|member| member.clock_skew = 5.0)
        });
        assert_eq!(late, "clock_skew a: Run NTP on every member's host.\n");
    }

    #[test]
    fn a_member_that_is_full_and_behind_is_not_said_to_catch_up() {
        let fill = |group: &mut GroupStatus| {
            group.members[2].disk_short = true;
            group.members[2].in_sync = false;
        };
        let text = advice(fill);
        assert!(
            text.starts_with("member_disk_short c: It is behind") && text.lines().count() == 1,
            "{text}"
        );
        let text = advice(|group| {
            fill(group);
            group.leader = None;
        });
        assert!(
            text.starts_with("no_leader a: No majority can store"),
            "{text}"
        );
    }
}
