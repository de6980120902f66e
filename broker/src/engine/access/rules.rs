//! Finds the channel rules (CHLAUTH) that apply to a caller.

use std::net::IpAddr;

use keelmq_protocol::{Secured, glob};

use crate::engine::catalog::Catalog;
use crate::objects::{
    Config, DEFAULT_CLIENT_CHANNEL, HTTP_CHANNEL, Namespace, Object, RuleConfig, RuleMatch,
    UserSource, in_mqsc, name_specificity, shown_rule,
};

#[derive(Clone, Copy)]
pub struct Rule<'a> {
    pub object: &'a Object,
    pub config: &'a RuleConfig,
}

/// Shows the rule as MQSC would set it.
impl std::fmt::Display for Rule<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (profile, values) = shown_rule(&self.object.attributes);
        write!(f, "CHLAUTH({})", in_mqsc(&profile))?;
        for (name, value) in values.into_sorted() {
            let value = value.to_string();
            if !["DESCR", "WARN", "CHCKCLNT"].contains(&name) && !value.is_empty() {
                write!(f, " {name}({})", in_mqsc(&value))?;
            }
        }
        Ok(())
    }
}

/// What mapping rules know of a caller over TCP.
pub struct Evidence<'a> {
    pub channel: &'a str,
    pub address: IpAddr,
    pub secured: Option<&'a Secured>,
    pub login: Option<&'a str>,
    pub qmgr: Option<&'a str>,
}

pub fn all(catalog: &Catalog) -> impl Iterator<Item = Rule<'_>> {
    catalog
        .starting_with(Namespace::Rule, "")
        .filter_map(|object| match &object.config {
            Config::Rule(config) => Some(Rule { object, config }),
            _ => None,
        })
}

/// The rules whose profile matches a channel. The supplied rule that blocks SYSTEM.* does not apply to the
/// default channels, which clients get when they name none.
fn for_channel<'a>(catalog: &'a Catalog, channel: &str) -> impl Iterator<Item = Rule<'a>> {
    let is_default_channel = [DEFAULT_CLIENT_CHANNEL, HTTP_CHANNEL].contains(&channel);
    all(catalog).filter(move |rule| {
        let is_supplied_bar =
            rule.config.profile == "SYSTEM.*" && rule.config.user_source == UserSource::NoAccess;
        glob(&rule.config.profile, channel) && !(is_supplied_bar && is_default_channel)
    })
}

pub fn address_block(catalog: &Catalog, address: IpAddr) -> Option<Rule<'_>> {
    all(catalog).find(|rule| match &rule.config.matches {
        RuleMatch::BlockedAddresses(patterns) => {
            patterns.iter().any(|pattern| pattern.matches(address))
        }
        _ => false,
    })
}

/// Only the list with the most specific profile applies, and one that only warns hides no other.
pub fn user_blocks<'a>(
    catalog: &'a Catalog,
    channel: &str,
    user: &str,
    is_administrator: bool,
) -> Vec<Rule<'a>> {
    let mut blocks = Vec::new();
    for only_warns in [true, false] {
        let lists = for_channel(catalog, channel).filter_map(|rule| match &rule.config.matches {
            RuleMatch::BlockedUsers(users) if rule.config.only_warns == only_warns => {
                Some((rule, users))
            }
            _ => None,
        });
        if let Some((rule, users)) =
            lists.max_by_key(|(rule, _)| name_specificity(&rule.config.profile))
            && users
                .iter()
                .any(|listed| listed == user || (listed == "*MQADMIN" && is_administrator))
        {
            blocks.push(rule);
        }
    }
    blocks
}

/// The mapping rules that match, best first: by profile, then certificate before name before address, then narrowness.
pub fn mappings<'a>(catalog: &'a Catalog, caller: &Evidence) -> Vec<Rule<'a>> {
    let rank = |rule: &RuleConfig| match &rule.matches {
        RuleMatch::Certificate { subject, issuer } => {
            let secured = caller.secured?;
            let matches =
                subject.matches(secured.subject.as_ref()?) && issuer.matches(&secured.issuer);
            matches.then(|| (2, [subject.specificity(), issuer.specificity()].concat()))
        }
        RuleMatch::User(user) => (caller.login == Some(user)).then(|| (1, Vec::new())),
        RuleMatch::Qmgr(pattern) => {
            glob(pattern, caller.qmgr?).then(|| (1, name_specificity(pattern)))
        }
        RuleMatch::Address => Some((0, Vec::new())),
        RuleMatch::BlockedAddresses(_) | RuleMatch::BlockedUsers(_) => None,
    };
    let mut found = Vec::new();
    for rule in for_channel(catalog, caller.channel) {
        if let Some(address) = &rule.config.address
            && address.matches(caller.address)
            && let Some(rank) = rank(rule.config)
        {
            found.push((
                (
                    name_specificity(&rule.config.profile),
                    rank,
                    address.specificity(),
                ),
                rule,
            ));
        }
    }
    found.sort_by(|(first, _), (second, _)| second.cmp(first));
    found.into_iter().map(|(_, rule)| rule).collect()
}
