//! Checks the settings that make a broker a member of a group.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, ensure};
use keelmq_protocol::{Quoted, parse_addresses};

use super::settings::Settings;
use crate::{GroupConfig, MemberAddress};

const FAILOVER_TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(200)..=Duration::from_secs(60);
/// A member's name may be as long as one label of a host name.
const MAX_NAME: usize = 63;

/// None for a single broker.
pub fn group_config(settings: &Settings) -> anyhow::Result<Option<GroupConfig>> {
    if settings.members.is_empty() {
        let is_meant = settings.member.is_some()
            || settings.group_key.is_some()
            || settings.group_listen.is_some()
            || settings.failover_timeout.is_some();
        ensure!(
            !is_meant,
            "`member`, `group-key`, `group-listen` and `failover-timeout` are for a group. List its `members` too, or leave them out"
        );
        return Ok(None);
    }
    ensure!(
        !settings.is_standby(),
        "a group has no use for --standby, since each member has a data folder of its own"
    );
    let members: Vec<_> = settings
        .members
        .iter()
        .map(|entry| parse_member(entry))
        .collect::<Result<_, _>>()?;
    ensure!(
        matches!(members.len(), 3 | 5),
        "a group has three or five members, and `members` lists {}",
        members.len()
    );
    for (index, member) in members.iter().enumerate() {
        for other in &members[..index] {
            ensure!(
                !other.name.eq_ignore_ascii_case(&member.name),
                "`members` lists {} twice",
                member.name
            );
            ensure!(
                !other.host.eq_ignore_ascii_case(&member.host) || other.port != member.port,
                "`members` gives {} and {} the same address",
                other.name,
                member.name
            );
        }
    }
    let failover_timeout = settings
        .failover_timeout
        .unwrap_or(keelmq_group::Settings::FAILOVER_TIMEOUT);
    ensure!(
        FAILOVER_TIMEOUTS.contains(&failover_timeout),
        "`failover-timeout` must be from 200ms to 60s"
    );
    Ok(Some(GroupConfig {
        member: own_name(settings.member.as_deref(), &members)?,
        members,
        key: settings.group_key.clone().context("a group needs `group-key`. Make the file with `keelmq group key FILE`, and give every member a copy")?,
        listen: settings.group_listen.clone(),
        failover_timeout,
    }))
}

fn parse_member(entry: &str) -> anyhow::Result<MemberAddress> {
    let misspelt = || {
        format!(
            "{} is not a member's address. Write NAME=HOST:PORT, such as mq-0=mq-0.example.com:9414",
            Quoted(entry)
        )
    };
    let (name, address) = entry.split_once('=').with_context(misspelt)?;
    let (name, address) = (name.trim(), address.trim());
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    ensure!(
        (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_allowed),
        "{} cannot name a member. A name has up to {MAX_NAME} letters, digits, hyphens, underscores and dots",
        Quoted(name)
    );
    // Without a port, an address would get the clients' 1414.
    let has_port =
        |(_, port): &(String, u16)| address.trim_end_matches(')').ends_with(&port.to_string());
    let parsed = parse_addresses(address).and_then(|all| <[_; 1]>::try_from(all).ok());
    let [(host, port)] = parsed
        .filter(|[only]| has_port(only))
        .with_context(misspelt)?;
    Ok(MemberAddress {
        name: name.to_owned(),
        host,
        port,
    })
}

/// The listed name that the flag gives, or else the host's name with or without its domain.
fn own_name(given: Option<&str>, members: &[MemberAddress]) -> anyhow::Result<String> {
    let host = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned();
    let candidates = match given {
        Some(name) => [name, name],
        None => [host.as_str(), host.split('.').next().unwrap_or_default()],
    };
    let is_own = |member: &&MemberAddress| {
        candidates
            .iter()
            .any(|name| member.name.eq_ignore_ascii_case(name))
    };
    let own = members.iter().find(is_own).with_context(|| {
        let names: Vec<&str> = members.iter().map(|member| member.name.as_str()).collect();
        format!(
            "{} is not one of the members {}. Say which this is with --member NAME",
            Quoted(candidates[0]),
            names.join(", ")
        )
    })?;
    Ok(own.name.clone())
}
