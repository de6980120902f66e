//! From words to a [`Command`], checked against the attribute tables.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::collections::BTreeSet;

use keelmq_protocol::{Quoted, check_name};

use super::command::{Command, Filter, Pattern, Query, Shown, Test};
use super::script::MAX_STATEMENT;
use super::words::{Fault, Item, Word, words};
use super::{Report, Statement};
use crate::engine::{Definition, Existing};
use crate::objects::{Attribute, Attributes, Kind, Type};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Define,
    Alter,
    Delete,
    Clear,
    Display,
}

/// What follows a verb.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Subject {
    Object(Kind),
    AnyQueue,
    QueueStatus,
}

/// Each row: the keyword, its synonym or the keyword again, and its meaning.
pub(super) const VERBS: &[(&str, &str, Verb)] = &[
    ("DEFINE", "DEF", Verb::Define),
    ("ALTER", "ALT", Verb::Alter),
    ("DELETE", "DELETE", Verb::Delete),
    ("CLEAR", "CLEAR", Verb::Clear),
    ("DISPLAY", "DIS", Verb::Display),
];

pub(super) const SUBJECTS: &[(&str, &str, Subject)] = &[
    ("QMGR", "QMGR", Subject::Object(Kind::QueueManager)),
    ("QLOCAL", "QL", Subject::Object(Kind::LocalQueue)),
    ("QALIAS", "QA", Subject::Object(Kind::AliasQueue)),
    ("QMODEL", "QM", Subject::Object(Kind::ModelQueue)),
    ("QUEUE", "Q", Subject::AnyQueue),
    ("QSTATUS", "QS", Subject::QueueStatus),
];

const UNAVAILABLE_VERBS: &str = "START STA STOP PING RESET RESOLVE SET REFRESH SUSPEND RESUME PURGE";
const UNAVAILABLE_SUBJECTS: &str = "QREMOTE QR CHANNEL CHL CHSTATUS CHS LISTENER LSTR LSSTATUS PROCESS PRO NAMELIST NL \
    TOPIC TOPICSTR TPSTATUS SUB SBSTATUS PUBSUB SERVICE SVSTATUS AUTHINFO CHLAUTH AUTHREC CONN QMSTATUS CLUSQMGR";

const COMPARISONS: &[(&str, &[Ordering])] = &[
    ("LT", &[Less]),
    ("GT", &[Greater]),
    ("EQ", &[Equal]),
    ("NE", &[Less, Greater]),
    ("LE", &[Less, Equal]),
    ("GE", &[Greater, Equal]),
];

pub(super) fn look_up<T: Copy>(table: &[(&str, &str, T)], word: &str) -> Option<T> {
    table.iter().find(|(keyword, synonym, _)| word == *keyword || word == *synonym).map(|row| row.2)
}

impl Verb {
    pub fn takes(self, subject: Subject) -> bool {
        match (self, subject) {
            (Self::Display, _) | (Self::Alter, Subject::Object(_)) => true,
            (Self::Define | Self::Delete, Subject::Object(kind)) => kind != Kind::QueueManager,
            (Self::Clear, _) => subject == Subject::Object(Kind::LocalQueue),
            _ => false,
        }
    }

    /// The keywords that belong to the command and not to the object.
    pub fn options(self, subject: Subject) -> &'static [&'static str] {
        match (self, subject) {
            (Self::Define, _) => &["LIKE", "REPLACE", "NOREPLACE", "FORCE"],
            (Self::Alter, _) => &["FORCE"],
            (Self::Delete, Subject::Object(Kind::LocalQueue)) => &["PURGE", "NOPURGE"],
            (Self::Delete | Self::Clear, _) => &[],
            (Self::Display, Subject::Object(Kind::QueueManager)) => &["ALL", "QMNAME"],
            (Self::Display, _) => &["ALL", "WHERE", "TYPE"],
        }
    }
}

impl Subject {
    pub fn kinds(self) -> Vec<Kind> {
        match self {
            Self::Object(kind) => vec![kind],
            Self::AnyQueue => vec![Kind::LocalQueue, Kind::AliasQueue, Kind::ModelQueue],
            Self::QueueStatus => vec![Kind::LocalQueue],
        }
    }
}

/// The error is the report to print.
pub fn parse(statement: &Statement) -> Result<Command, Box<Report>> {
    let parsed = match statement.is_too_long() {
        true => Err(Fault::new(0, format!("The command is longer than {MAX_STATEMENT} bytes."))),
        false => command(&statement.text),
    };
    parsed.map_err(|fault| Box::new(Report::syntax_error(statement, fault)))
}

fn command(text: &str) -> Result<Command, Fault> {
    let words = words(text)?;
    let is_listed = |list: &str, word: &Word| list.split_whitespace().any(|listed| word.is(listed));
    let first = words
        .first()
        .ok_or_else(|| Fault::new(0, "A command starts with a verb, such as DEFINE or DISPLAY."))?;
    if is_listed(UNAVAILABLE_VERBS, first) {
        return Ok(Command::Unavailable(first.keyword.text.clone()));
    }
    let verb = look_up(VERBS, &first.keyword.text).ok_or_else(|| {
        let mut fault = Fault::unknown(&first.keyword, "a command", VERBS.iter().map(|row| row.0));
        if Kind::ALL.iter().any(|kind| kind.attribute(&first.keyword.text).is_some()) || first.is("REPLACE") {
            fault.text = format!(
                "{} is not a command. If it belongs to the line above, end that line with +.",
                first.keyword.text
            );
        }
        fault
    })?;
    first.no_value()?;
    let subjects = || SUBJECTS.iter().filter(|row| verb.takes(row.2)).map(|row| row.0);
    let [_, second, rest @ ..] = &words[..] else {
        let listed = subjects().collect::<Vec<_>>().join(", ");
        return Err(Fault::new(text.len(), format!("{} needs one of: {listed}.", first.keyword.text)));
    };
    if is_listed(UNAVAILABLE_SUBJECTS, second) {
        return Ok(Command::Unavailable(format!("{} {}", first.keyword.text, second.keyword.text)));
    }
    let subject = look_up(SUBJECTS, &second.keyword.text).filter(|subject| verb.takes(*subject));
    let subject = subject.ok_or_else(|| {
        Fault::unknown(&second.keyword, &format!("a type that {} takes", first.keyword.text), subjects())
    })?;
    let name = name(second, subject, verb == Verb::Display)?;
    let (options, others) = sort_words(rest, verb.options(subject))?;
    let option = |keyword: &str| options.iter().find(|word| word.is(keyword));

    let kind = subject.kinds()[0];
    let definition = || {
        let attributes = attributes(kind, &others, verb.options(subject))?;
        Ok(Definition { kind, name: name.clone(), attributes, force: option("FORCE").is_some() })
    };
    match (verb, others.first()) {
        (Verb::Define, _) => Ok(Command::Define {
            definition: definition()?,
            like: option("LIKE")
                .map(|like| like.value().map(|value| value.text.trim_end().to_owned()))
                .transpose()?,
            existing: if option("REPLACE").is_some() { Existing::Replace } else { Existing::Refuse },
        }),
        (Verb::Alter, _) => definition().map(Command::Alter),
        (Verb::Display, _) => query(subject, &name, &options, &others).map(Command::Display),
        (_, Some(extra)) => Err(Fault::unknown(
            &extra.keyword,
            "an option of this command",
            verb.options(subject).iter().copied(),
        )),
        (Verb::Delete, None) => Ok(Command::Delete { kind, name, purge: option("PURGE").is_some() }),
        (Verb::Clear, None) => Ok(Command::Clear { name }),
    }
}

fn name(word: &Word, subject: Subject, may_be_generic: bool) -> Result<String, Fault> {
    if subject == Subject::Object(Kind::QueueManager) {
        return word.no_value().map(|()| String::new());
    }
    let value = word.value()?;
    let name = value.text.trim_end();
    match name.strip_suffix('*').filter(|_| may_be_generic) {
        Some("") => Ok(()),
        stem => check_name(stem.unwrap_or(name)),
    }
    .map(|()| name.to_owned())
    .map_err(|why| Fault::new(value.at, format!("{} cannot be a name: {why}.", Quoted(name))))
}

fn said_twice(word: &Word, what: &str) -> Fault {
    Fault::new(word.keyword.at, format!("{what} is already given in this command. Keep one."))
}

/// Parts the command's own options from the other words.
fn sort_words<'a>(words: &'a [Word], known: &[&str]) -> Result<(Vec<&'a Word>, Vec<&'a Word>), Fault> {
    let (options, others): (Vec<_>, _) =
        words.iter().partition(|word| known.iter().any(|option| word.is(option)));
    let mut seen = BTreeSet::new();
    for option in &options {
        let stem = option.keyword.text.trim_start_matches("NO");
        if !seen.insert(stem) {
            return Err(said_twice(option, stem));
        }
        if !["LIKE", "WHERE", "TYPE"].contains(&stem) {
            option.no_value()?;
        }
    }
    Ok((options, others))
}

/// Finds an attribute of any of `kinds`. True means that it was a flag's name after NO.
fn attribute(kinds: &[Kind], keyword: &str) -> Option<(&'static Attribute, bool)> {
    let find = |name: &str| kinds.iter().find_map(|kind| kind.attribute(name));
    let negated = || find(keyword.strip_prefix("NO")?).filter(|attribute| attribute.values == Type::Flag);
    find(keyword).map(|attribute| (attribute, false)).or_else(|| negated().map(|attribute| (attribute, true)))
}

fn attributes(kind: Kind, words: &[&Word], options: &[&'static str]) -> Result<Attributes, Fault> {
    let mut attributes = Attributes::default();
    for word in words {
        let (attribute, negated) = attribute(&[kind], &word.keyword.text).ok_or_else(|| {
            let settable = kind
                .attributes()
                .iter()
                .filter(|attribute| attribute.is_settable())
                .map(|attribute| attribute.name);
            Fault::unknown(
                &word.keyword,
                &format!("an attribute of {}", kind.keyword()),
                settable.chain(options.iter().copied()),
            )
        })?;
        if !attribute.is_settable() {
            return Err(Fault::new(
                word.keyword.at,
                format!("{} can be displayed, and not set.", attribute.name),
            ));
        }
        if attributes.get(attribute.name).is_some() {
            return Err(said_twice(word, attribute.name));
        }
        let (at, text) = match attribute.values {
            Type::Flag if negated => word.no_value().map(|()| (word.keyword.at, "NO"))?,
            Type::Flag if word.values.is_none() => (word.keyword.at, "YES"),
            _ => word.value().map(|value| (value.at, value.text.as_str()))?,
        };
        attributes.set(attribute.name, attribute.parse(text).map_err(|why| Fault::new(at, why))?);
    }
    Ok(attributes)
}

fn query(subject: Subject, name: &str, options: &[&Word], others: &[&Word]) -> Result<Query, Fault> {
    let option = |keyword: &str| options.iter().find(|word| word.is(keyword));
    let mut kinds = subject.kinds();
    let find = |word: &Item| {
        attribute(&subject.kinds(), &word.text).map(|(attribute, _)| attribute).ok_or_else(|| {
            let names =
                subject.kinds().into_iter().flat_map(Kind::attributes).map(|attribute| attribute.name);
            Fault::unknown(
                word,
                "an attribute of this type",
                names.chain(Verb::Display.options(subject).iter().copied()),
            )
        })
    };
    let mut named = others
        .iter()
        .map(|word| word.no_value().and(find(&word.keyword)).map(|found| found.name))
        .collect::<Result<Vec<_>, _>>()?;
    if let Some(value) =
        option("TYPE").filter(|word| word.values.is_some()).map(|word| word.value()).transpose()?
    {
        match look_up(SUBJECTS, &value.text) {
            Some(Subject::Object(kind)) if kinds.contains(&kind) => kinds = vec![kind],
            Some(Subject::AnyQueue) => {}
            _ if value.text == "ALL" => {}
            _ => {
                return Err(Fault::unknown(
                    value,
                    "a type to display here",
                    kinds.iter().map(|kind| kind.keyword()),
                ));
            }
        }
    }
    let filter = option("WHERE").map(|word| match word.values.as_deref() {
        Some([name, operator, value]) => filter(find(name)?, operator, value),
        _ => Err(Fault::new(
            word.keyword.at,
            "WHERE takes an attribute, an operator and a value: WHERE(CURDEPTH GT 0).",
        )),
    });
    let filter = filter.transpose()?;
    let pattern = if name.is_empty() { Pattern::Prefix(String::new()) } else { Pattern::new(name) };
    let asked_for_none = named.is_empty() && option("QMNAME").is_none();
    let shown = match subject {
        Subject::QueueStatus if asked_for_none || option("ALL").is_some() => Shown::Status,
        _ if option("ALL").is_some() || (asked_for_none && !name.ends_with('*')) => Shown::All,
        _ => {
            named.extend(filter.as_ref().map(|filter| filter.attribute.name));
            Shown::Only(named)
        }
    };
    Ok(Query { kinds, pattern, shown, filter })
}

fn filter(attribute: &'static Attribute, operator: &Item, value: &Item) -> Result<Filter, Fault> {
    let is_text = matches!(attribute.values, Type::Text(_) | Type::QueueName);
    let test = match (operator.text.as_str(), COMPARISONS.iter().find(|(name, _)| *name == operator.text)) {
        (_, Some((_, accepted))) => {
            Test::Compare(accepted, attribute.parse(&value.text).map_err(|why| Fault::new(value.at, why))?)
        }
        ("LK" | "NL", _) if is_text => {
            Test::Like { pattern: Pattern::new(&value.text), negated: operator.text == "NL" }
        }
        ("LK" | "NL", _) => {
            return Err(Fault::new(
                operator.at,
                format!("{} is not text. Use EQ, NE, LT, GT, LE or GE.", attribute.name),
            ));
        }
        ("CT" | "EX" | "CTG" | "EXG", _) => {
            return Err(Fault::new(
                operator.at,
                format!("{} is not a list. Use EQ, NE, LK or NL.", attribute.name),
            ));
        }
        _ => {
            return Err(Fault::unknown(
                operator,
                "an operator",
                COMPARISONS.iter().map(|row| row.0).chain(["LK", "NL"]),
            ));
        }
    };
    Ok(Filter { attribute, test })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mqsc::split;

    fn parsed(script: &str) -> Result<Command, Box<Report>> {
        parse(&split(script, 1).next().unwrap())
    }

    #[test]
    fn case_synonyms_commas_and_units_do_not_change_a_command() {
        let plain =
            parsed("DEFINE QLOCAL(ORDERS) MAXMSGL(4194304) SHARE(NO) DESCR('It''s') REPLACE").unwrap();
        assert_eq!(parsed("def ql (orders),maxmsgl( 4mb ) noshare descr('It''s  ')replace;").unwrap(), plain);
    }

    #[test]
    fn an_error_gives_its_line_its_column_and_the_remedy() {
        for (script, line, column, says) in [
            ("DEFINE QL(A) +\n   MAXDEPHT(5)", 2, 4, "The nearest valid word is MAXDEPTH."),
            ("\nDEFIN QL(A)", 2, 1, "The nearest valid word is DEFINE."),
            ("DEF QLOCL(A)", 1, 5, "The nearest valid word is QLOCAL."),
            ("DEF QL(A) DEFPRTY(10)", 1, 19, "a number from 0 to 9"),
            ("DEF QL(A) PUT(OFF)", 1, 15, "ENABLED or DISABLED"),
            ("DEF QL(A) SHARE NOSHARE", 1, 17, "already given"),
            ("DEF QL(A) REPLACE NOREPLACE", 1, 19, "already given"),
            ("DEF QL(A) DESCR()", 1, 16, "empty"),
            ("DEF QL(A) DESCR('é) ", 1, 17, "never closed"),
            ("DEF QL(A) DESCR(\"a\")", 1, 17, "single quotes"),
            ("DEF QL(A) CURDEPTH(1)", 1, 11, "not set"),
            ("DEF QL(MY-Q)", 1, 8, "'-'"),
            ("DEF QL(A*)", 1, 8, "'*'"),
            ("MAXDEPTH(5)", 1, 1, "end that line with +"),
            ("DELETE", 1, 7, "QLOCAL, QALIAS, QMODEL"),
            ("DIS QL(*) WHERE(CURDEPTH LK 1*)", 1, 26, "not text"),
        ] {
            let report = parsed(script).unwrap_err();
            let place = report.place.as_ref().unwrap();
            assert_eq!((place.line, place.column), (line, column), "{script}");
            assert!(report.message.contains(says), "{script}: {}", report.message);
        }
    }

    #[test]
    fn any_mixture_of_words_gives_a_command_or_a_located_error() {
        let pieces: Vec<&str> =
            "DEF ,DIS ,QL,Q,QMGR,(,),',(A),*,+\n,-\n,\n,;, ,é,WHERE,TYPE,DESCR,NO,SHARE,\u{feff}"
                .split(',')
                .collect();
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..20_000 {
            let script: String = (0..random.usize(..12)).map(|_| *random.choice(&pieces).unwrap()).collect();
            for report in split(&script, 1).filter_map(|statement| parse(&statement).err()) {
                assert!(report.place.unwrap().line as usize <= script.lines().count(), "{script:?}");
            }
        }
    }
}
