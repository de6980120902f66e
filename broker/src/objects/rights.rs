//! Rights, and the authority records that SET AUTHREC makes of them.

use super::{Attributes, Kind};

/// The profile under which the rights on the queue manager are kept.
pub const QMGR_PROFILE: &str = "self";
/// The profile under which IBM MQ keeps the right to define objects of a type.
pub const CLASS_PROFILE: &str = "@class";

bitflags::bitflags! {
    /// Each has the name that MQSC gives it.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct Rights: u32 {
        const ALTUSR = 1 << 0;
        const BROWSE = 1 << 1;
        const CHG = 1 << 2;
        const CLR = 1 << 3;
        const CONNECT = 1 << 4;
        const CRT = 1 << 5;
        const CTRL = 1 << 6;
        const CTRLX = 1 << 7;
        const DLT = 1 << 8;
        const DSP = 1 << 9;
        const GET = 1 << 10;
        const INQ = 1 << 11;
        const PASSALL = 1 << 12;
        const PASSID = 1 << 13;
        const PUB = 1 << 14;
        const PUT = 1 << 15;
        const RESUME = 1 << 16;
        const SET = 1 << 17;
        const SETALL = 1 << 18;
        const SETID = 1 << 19;
        const SUB = 1 << 20;
        const SYSTEM = 1 << 21;
    }
}

impl Rights {
    const ADMINISTRATION: Self = Self::CHG
        .union(Self::CLR)
        .union(Self::CTRL)
        .union(Self::CTRLX)
        .union(Self::DLT)
        .union(Self::DSP);
    pub const MESSAGING: Self = Self::ADMINISTRATION
        .union(Self::CRT)
        .union(Self::SYSTEM)
        .complement();
    /// What a user gets without an authority record. Nobody may pass for another user without one.
    pub const WITHOUT_RECORDS: Self = Self::MESSAGING.difference(Self::SETALL);

    /// As in IBM MQ, ALL leaves out CRT.
    pub(super) fn parse<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let parse_one = |name| match name {
            "ALL" => Self::CRT.complement(),
            "ALLADM" => Self::ADMINISTRATION,
            "ALLMQI" => Self::MESSAGING,
            name => Self::from_name(name).unwrap_or_default(),
        };
        names.map(parse_one).collect()
    }
}

impl std::fmt::Display for Rights {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.is_empty() {
            return f.write_str("NONE");
        }
        let names: Vec<&str> = self.iter_names().map(|(name, _)| name).collect();
        f.write_str(&names.join(","))
    }
}

/// What the names of one user's or group's records for one type of object begin with.
pub fn authority_key(object_type: &str, entity_type: &str, entity: &str) -> String {
    format!("{object_type}\t{entity_type}\t{entity}\t")
}

/// What a SET AUTHREC or DELETE AUTHREC says about one user or group.
pub struct AuthorityChange<'a> {
    given: &'a Attributes,
    profile: &'a str,
    entity_type: &'static str,
    entity: &'a str,
}

impl<'a> AuthorityChange<'a> {
    pub fn all(given: &'a Attributes) -> impl Iterator<Item = Self> {
        let profile = match given.text("PROFILE") {
            _ if given.text("OBJTYPE") == "QMGR" => QMGR_PROFILE,
            profile if profile.eq_ignore_ascii_case(CLASS_PROFILE) => CLASS_PROFILE,
            profile => profile,
        };
        ["PRINCIPAL", "GROUP"]
            .into_iter()
            .flat_map(move |entity_type| {
                given.list(entity_type).map(move |entity| Self {
                    given,
                    profile,
                    entity_type,
                    entity,
                })
            })
    }

    pub fn record_name(&self) -> String {
        authority_key(self.given.text("OBJTYPE"), self.entity_type, self.entity) + self.profile
    }

    /// The attributes of the record, which had the `old` rights before.
    pub fn apply(&self, old: Rights) -> Attributes {
        let rights = (old - Rights::parse(self.given.list("AUTHRMV")))
            | Rights::parse(self.given.list("AUTHADD"));
        let mut attributes = Attributes::defaults(Kind::Authority);
        attributes.set_text("PROFILE", self.profile);
        attributes.set_text("OBJTYPE", self.given.text("OBJTYPE"));
        attributes.set_text("ENTITY", self.entity);
        attributes.set_text("ENTTYPE", self.entity_type);
        attributes.set_text("AUTHLIST", rights.to_string());
        attributes
    }
}

#[test]
fn every_word_that_mqsc_takes_but_none_gives_some_right() {
    for name in super::access_tables::RIGHTS {
        assert_eq!(
            Rights::parse([name].into_iter()).is_empty(),
            name == "NONE",
            "{name}"
        );
    }
}
