//! What SET CHLAUTH does to the attributes of a channel rule.

use keelmq_protocol::{Reason, Refusal};

use super::{Attributes, Kind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RuleAction {
    Add,
    Replace,
    Remove,
    RemoveAll,
}

/// The attributes that a type of rule has.
struct Shape {
    /// The one that it matches by.
    key: &'static str,
    /// Those that only a mapping rule has. A rule without them is a list of what is blocked.
    others: &'static [&'static str],
}

impl Shape {
    fn of(rule: &Attributes) -> Self {
        const MAPPING: &[&str] = &["ADDRESS", "USERSRC", "MCAUSER", "CHCKCLNT"];
        let (key, others): (_, &[&str]) = match rule.text("TYPE") {
            "BLOCKADDR" => ("ADDRLIST", &[]),
            "BLOCKUSER" => ("USERLIST", &[]),
            "QMGRMAP" => ("QMNAME", MAPPING),
            "USERMAP" => ("CLNTUSER", MAPPING),
            "SSLPEERMAP" => (
                "SSLPEER",
                &["ADDRESS", "USERSRC", "MCAUSER", "CHCKCLNT", "SSLCERTI"],
            ),
            _ => ("ADDRESS", MAPPING),
        };
        Self { key, others }
    }

    fn is_list(&self) -> bool {
        self.others.is_empty()
    }

    fn names(&self) -> Vec<&'static str> {
        [&["TYPE", "DESCR", "WARN", "CUSTOM", self.key], self.others].concat()
    }
}

/// The error is a sentence for the user.
pub fn check_rule(profile: &str, given: &Attributes, action: RuleAction) -> Result<(), String> {
    let rule_type = given.text("TYPE");
    if rule_type.is_empty() {
        return Err("SET CHLAUTH needs a TYPE.".to_owned());
    }
    let shape = Shape::of(given);
    let own_names = shape.names();
    if let Some(name) = given
        .names()
        .find(|name| !own_names.contains(name) && !given.text(name).is_empty())
    {
        return Err(format!(
            "{name} is not part of a rule of TYPE({rule_type})."
        ));
    }
    if rule_type == "BLOCKADDR" && profile != "*" {
        return Err("TYPE(BLOCKADDR) applies to all channels. Write CHLAUTH('*').".to_owned());
    }
    let empties =
        action == RuleAction::RemoveAll || (shape.is_list() && action == RuleAction::Replace);
    if given.text(shape.key).is_empty() && !empties {
        return Err(format!("TYPE({rule_type}) needs {}.", shape.key));
    }
    let maps = !shape.is_list()
        && matches!(action, RuleAction::Add | RuleAction::Replace)
        && ["", "MAP"].contains(&given.text("USERSRC"));
    if maps && given.text("MCAUSER").is_empty() {
        return Err("Give MCAUSER, or USERSRC(CHANNEL) or USERSRC(NOACCESS).".to_owned());
    }
    Ok(())
}

/// A rule's profile, and the attributes of its type.
pub fn shown_rule(rule: &Attributes) -> (String, Attributes) {
    (
        rule.text("CHLAUTH").to_owned(),
        rule.only(&Shape::of(rule).names()),
    )
}

/// One SET CHLAUTH command.
#[derive(Debug, Clone, Copy)]
pub struct RuleChange<'a> {
    pub profile: &'a str,
    pub given: &'a Attributes,
    pub action: RuleAction,
}

impl RuleChange<'_> {
    /// What the names of all rules with this profile and type begin with.
    pub fn name_prefix(&self) -> String {
        format!("{}\t{}\t", self.profile, self.given.text("TYPE"))
    }

    /// The name under which the catalog keeps the rule.
    pub fn rule_name(&self) -> String {
        let shape = Shape::of(self.given);
        let prefix = self.name_prefix();
        let address = match self.given.text("ADDRESS") {
            "*" => "",
            address => address,
        };
        match shape.key {
            _ if shape.is_list() => prefix,
            "ADDRESS" => format!("{prefix}{address}"),
            key => format!(
                "{prefix}{}\t{address}\t{}",
                self.given.text(key),
                self.given.text("SSLCERTI")
            ),
        }
    }

    /// The rule's new attributes. None means that no rule is left.
    pub fn apply(&self, old: Option<&Attributes>) -> Result<Option<Attributes>, Refusal> {
        let shape = Shape::of(self.given);
        let mut attributes = Attributes::defaults(Kind::Rule);
        match (self.action, old) {
            (RuleAction::Remove, None) => {
                return Err(Refusal::new(
                    Reason::UNKNOWN_OBJECT_NAME,
                    "There is no such rule. DISPLAY CHLAUTH(*) lists them.",
                ));
            }
            (RuleAction::Add, Some(_)) if !shape.is_list() => {
                return Err(Refusal::new(
                    Reason::OBJECT_ALREADY_EXISTS,
                    "This rule exists already. Add ACTION(REPLACE).",
                ));
            }
            (RuleAction::Remove, _) if !shape.is_list() => return Ok(None),
            (RuleAction::Add | RuleAction::Remove, Some(old)) => {
                attributes = self.edit_list(old, shape.key)?
            }
            _ => attributes.adopt(Kind::Rule, self.given),
        }
        attributes.set_text("CHLAUTH", self.profile);
        Ok(Some(attributes).filter(|attributes| !attributes.text(shape.key).is_empty()))
    }

    fn edit_list(&self, old: &Attributes, key: &'static str) -> Result<Attributes, Refusal> {
        let mut list: Vec<&str> = old
            .list(key)
            .filter(|item| self.given.list(key).all(|other| other != *item))
            .collect();
        if self.action == RuleAction::Add {
            list.extend(self.given.list(key));
        }
        let attribute = Kind::Rule.attribute(key).expect("it is a rule's");
        let list = attribute
            .parse(&list.join(","))
            .map_err(|why| Refusal::new(Reason::LIMIT_REACHED, why))?;
        let mut attributes = old.clone();
        attributes.adopt(Kind::Rule, self.given);
        attributes.set(key, list);
        Ok(attributes)
    }
}
