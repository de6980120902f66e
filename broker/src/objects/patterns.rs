//! The patterns of rules and authority records: network addresses, and generic names.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use keelmq_protocol::glob;

/// A range for each part of an IPv4 or IPv6 address. With no parts it stands for any address.
#[derive(Debug, PartialEq, Eq)]
pub enum AddressPattern {
    Parts(Vec<RangeInclusive<u16>>),
    Loopback,
}

impl AddressPattern {
    /// Reads `*`, `10.1.*`, `10.1.2.5-9`, `fd00::1-ff` or `localhost`. A `*` also stands for the missing parts.
    pub fn parse(text: &str) -> Option<Self> {
        let (separator, count, radix, most) = match text {
            "" | "*" => return Some(Self::Parts(Vec::new())),
            _ if text.eq_ignore_ascii_case("localhost") => return Some(Self::Loopback),
            _ if text.contains(':') => (':', 8, 16, u16::MAX),
            _ => ('.', 4, 10, 255),
        };
        let text = text.replacen("::", ":-:", 1);
        let mut parts: Vec<&str> = text.trim_matches(':').split(separator).collect();
        let gap = parts
            .iter()
            .position(|part| *part == "-")
            .or(parts.iter().rposition(|part| *part == "*"));
        if let Some(gap) = gap.filter(|_| parts.len() <= count) {
            let filling = vec![if parts[gap] == "-" { "0" } else { "*" }; count + 1 - parts.len()];
            parts.splice(gap..=gap, filling);
        }
        let number = |text| {
            u16::from_str_radix(text, radix)
                .ok()
                .filter(|number| *number <= most)
        };
        let range = |part| match (part, str::split_once(part, '-')) {
            ("*", _) => Some(0..=most),
            (_, Some((low, high))) => {
                Some(number(low)?..=number(high)?).filter(|range| !range.is_empty())
            }
            _ => number(part).map(|number| number..=number),
        };
        (parts.len() == count).then(|| {
            parts
                .into_iter()
                .map(range)
                .collect::<Option<_>>()
                .map(Self::Parts)
        })?
    }

    pub fn matches(&self, address: IpAddr) -> bool {
        let Self::Parts(ranges) = self else {
            return address.is_loopback();
        };
        let parts = match address {
            IpAddr::V4(address) => address.octets().map(u16::from).to_vec(),
            IpAddr::V6(address) => address.segments().to_vec(),
        };
        ranges.is_empty()
            || (ranges.len() == parts.len()
                && ranges
                    .iter()
                    .zip(parts)
                    .all(|(range, part)| range.contains(&part)))
    }

    /// Higher for a pattern that is narrower further left.
    pub fn specificity(&self) -> Vec<usize> {
        match self {
            Self::Parts(ranges) => ranges.iter().map(|range| (1 << 16) - range.len()).collect(),
            Self::Loopback => vec![0],
        }
    }
}

/// In a profile `?` is one character, `*` any text within a part between dots, and a part `**` any number of parts.
pub fn profile_matches(profile: &str, name: &str) -> bool {
    let (patterns, parts): (Vec<_>, Vec<_>) =
        (profile.split('.').collect(), name.split('.').collect());
    let all_match = |patterns: &[&str], parts: &[&str]| {
        patterns.len() == parts.len()
            && patterns
                .iter()
                .zip(parts)
                .all(|(pattern, part)| part_matches(pattern, part))
    };
    let Some(at) = patterns.iter().position(|pattern| *pattern == "**") else {
        return all_match(&patterns, &parts);
    };
    let (before, after) = (&patterns[..at], &patterns[at + 1..]);
    parts.len() >= before.len() + after.len()
        && all_match(before, &parts[..at])
        && all_match(after, &parts[parts.len() - after.len()..])
}

fn part_matches(pattern: &str, part: &str) -> bool {
    if pattern.contains('?') {
        wildmatch::WildMatch::new(pattern).matches(part)
    } else {
        glob(pattern, part)
    }
}

/// Compared from the left: a character or the end beats `?`, which beats `*`, which beats `**`.
pub fn name_specificity(pattern: &str) -> Vec<usize> {
    let rank = |character| "\0*?".find(character).unwrap_or(3);
    pattern
        .replace("**", "\0")
        .chars()
        .map(rank)
        .chain([if pattern.ends_with('*') { 0 } else { 3 }])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_match_by_part_and_the_narrowest_is_the_most_specific() {
        let parse = |text| AddressPattern::parse(text).unwrap();
        for (address, patterns) in [
            (
                "10.1.2.7",
                &["*", "10.*.7", "10.1.*", "10.1.2.5-9", "10.1.2.7"][..],
            ),
            ("fd00::1", &["*", "fd00:*", "fd00::0-ff", "FD00::1"]),
            ("::1", &["*", "localhost", "::1"]),
        ] {
            assert!(
                patterns
                    .iter()
                    .all(|pattern| parse(pattern).matches(address.parse().unwrap())),
                "{address}"
            );
            assert!(patterns.is_sorted_by_key(|pattern| parse(pattern).specificity()));
            assert!(
                patterns[1..]
                    .iter()
                    .all(|pattern| !parse(pattern).matches("11.1.2.7".parse().unwrap()))
            );
        }
        assert!(
            [
                "10.1",
                "10.1.2.300",
                "10.1.2.9-5",
                "*.example.com",
                "1.2.3.4.*",
                "1::2::3"
            ]
            .iter()
            .all(|text| AddressPattern::parse(text).is_none())
        );
    }

    #[test]
    fn profiles_match_by_part_and_are_ranked_from_the_left() {
        let ranked = [
            "**", "*.*", "APP.**", "APP.*", "APP.?N", "APP.I*", "APP.IN*", "APP.IN",
        ];
        assert!(
            ranked
                .iter()
                .all(|profile| profile_matches(profile, "APP.IN"))
                && ranked.is_sorted_by_key(|profile| name_specificity(profile))
        );
        assert!(
            profile_matches("APP.**", "APP")
                && profile_matches("**.IN", "A.B.IN")
                && !profile_matches("APP.*", "APP.A.B")
                && !profile_matches("*", "A.B")
        );
    }
}
