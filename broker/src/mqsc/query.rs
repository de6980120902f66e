//! Parses what follows DISPLAY and its type.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use super::command::{Command, Filter, Match, OpenType, Pattern, Query, Shown, Test, View};
use super::ibm;
use super::lexer::{Item, SyntaxError, Word};
use super::options::{Options, attribute, attributes};
use super::vocabulary::{SUBJECTS, Subject, Table, Verb, look_up};
use crate::objects::{Attribute, Attributes, HANDLE, Kind, Role, Type};

const MATCHES: &[(&str, Match)] = &[
    ("GENERIC", Match::Generic),
    ("PROFILE", Match::Generic),
    ("MEMBERSHIP", Match::Generic),
    ("EXACT", Match::Exact),
    ("ALL", Match::All),
    ("RUNCHECK", Match::RunCheck),
];

const COMPARISONS: &[(&str, &[Ordering])] = &[
    ("LT", &[Less]),
    ("GT", &[Greater]),
    ("EQ", &[Equal]),
    ("NE", &[Less, Greater]),
    ("LE", &[Less, Equal]),
    ("GE", &[Greater, Equal]),
];

/// What MONITOR stands for, in the status of a queue or a channel.
const MONITOR: [&str; 11] = [
    "LGETDATE", "LGETTIME", "LPUTDATE", "LPUTTIME", "MONQ", "MSGAGE", "QTIME", "MONCHL", "NETTIME",
    "XBATCHSZ", "XQMSGSA",
];

/// Attributes by whose value IBM MQ selects. keelmq does that with WHERE.
const SELECTIONS: [&str; 12] = [
    "AUTHTYPE", "CFSTRUCT", "CLUSNL", "CLUSTER", "CONNAME", "DURABLE", "QSGDISP", "STGCLASS",
    "SUBTYPE", "TARGTYPE", "TRPTYPE", "XMITQ",
];

pub fn query(
    subject: Subject,
    name: &str,
    options: &Options,
    others: &[&Word],
) -> Result<Command, SyntaxError> {
    let (kinds, condition) = select_kinds(subject, options)?;
    let condition = condition.map(parts_of_condition).transpose()?;
    let keywords = others
        .iter()
        .map(|word| &word.keyword)
        .chain(condition.map(|[name, ..]| name));
    let view = view_of(subject, options, keywords, condition.is_some())?;
    let known = match view {
        View::QueueHandles(_) => Subject::Table(Table::Connections).attributes(),
        _ => subject.attributes(),
    };
    let is_unbuilt = |word: &Item| {
        attribute(&known, &word.text).is_none() && ibm::is_unbuilt(subject, &word.text)
    };
    let (unbuilt, others): (Vec<&Word>, Vec<&Word>) =
        others.iter().partition(|word| is_unbuilt(&word.keyword));
    let (given, others) = split_selectors(subject, &others)?;
    // Leaving a selection out would show objects that were not asked for.
    let selects =
        |word: &&&Word| word.values.is_some() && SELECTIONS.contains(&word.keyword.text.as_str());
    let unbuilt_selection = unbuilt
        .iter()
        .find(|word| word.values.is_some())
        .or(others.iter().find(selects));
    let unbuilt_condition = condition
        .map(|[name, ..]| name)
        .filter(|name| is_unbuilt(name));
    if let Some(word) = unbuilt_selection
        .map(|word| &word.keyword)
        .or(unbuilt_condition)
    {
        return Ok(Command::Unavailable(format!(
            "selection by {} in this form",
            word.text
        )));
    }
    let find = |word: &Item| find_attribute(subject, &known, word);
    let mut named = others
        .iter()
        .map(|word| {
            word.no_value()
                .and(find(&word.keyword))
                .map(|found| found.name)
        })
        .collect::<Result<Vec<_>, _>>()?;
    if options.has("MONITOR") {
        named.extend(MONITOR);
    }
    let filter = condition
        .map(|[name, operator, value]| filter(find(name)?, operator, value))
        .transpose()?;
    let wants_all = options.has("ALL")
        || (named.is_empty()
            && unbuilt.is_empty()
            && !options.has("QMNAME")
            && (view != View::Definition || !name.ends_with('*')));
    let shown = match (subject, view) {
        (Subject::QueueStatus | Subject::QmgrStatus, View::Status) if wants_all => {
            let counted = known
                .iter()
                .filter(|attribute| matches!(attribute.role, Role::Status(_)));
            let monitoring = (subject == Subject::QueueStatus).then_some("MONQ");
            Shown::Only(
                counted
                    .map(|attribute| attribute.name)
                    .chain(monitoring)
                    .collect(),
            )
        }
        _ if wants_all => Shown::All,
        _ => {
            named.extend(filter.as_ref().map(|filter| filter.attribute.name));
            named.extend(always_shown(subject, view));
            Shown::Only(named)
        }
    };
    Ok(Command::Display(Query {
        kinds,
        view,
        pattern: Pattern::new(if name.is_empty() { "*" } else { name }),
        shown,
        filter,
        given,
        matching: options.choice("MATCH", MATCHES)?.unwrap_or(Match::Generic),
        unbuilt: unbuilt
            .iter()
            .map(|word| word.keyword.text.clone())
            .collect(),
    }))
}

fn parts_of_condition(word: &Word) -> Result<&[Item; 3], SyntaxError> {
    let text = "WHERE takes an attribute, an operator and a value: WHERE(CURDEPTH GT 0).";
    let parts = word
        .values
        .as_deref()
        .and_then(|values| values.try_into().ok());
    parts.ok_or_else(|| SyntaxError::new(word.keyword.at, text))
}

fn always_shown(subject: Subject, view: View) -> &'static [&'static str] {
    match (subject, view) {
        (Subject::ChannelStatus, _) => &["STATUS", "SUBSTATE", "CONNAME", "RQMNAME", "XMITQ"],
        (Subject::QmgrStatus, _) => &["STATUS"],
        (_, View::ConnectionHandles { .. }) => &["OBJNAME", "OBJTYPE"],
        _ => &[],
    }
}

fn find_attribute(
    subject: Subject,
    known: &[&'static Attribute],
    word: &Item,
) -> Result<&'static Attribute, SyntaxError> {
    if let Some((found, _)) = attribute(known, &word.text) {
        return Ok(found);
    }
    let names = known.iter().map(|attribute| attribute.name);
    let valid = names.chain(Verb::Display.options(subject).iter().copied());
    Err(SyntaxError::unknown(
        word,
        "an attribute of this type",
        valid,
    ))
}

/// `keywords` are those that the command shows or tests.
fn view_of<'a>(
    subject: Subject,
    options: &Options,
    mut keywords: impl Iterator<Item = &'a Item>,
    has_condition: bool,
) -> Result<View, SyntaxError> {
    Ok(match subject {
        Subject::QueueStatus if is_for_handles(options) => {
            let types = [
                ("ALL", OpenType::All),
                ("INPUT", OpenType::Input),
                ("OUTPUT", OpenType::Output),
            ];
            View::QueueHandles(options.choice("OPENTYPE", &types)?.unwrap_or(OpenType::All))
        }
        Subject::Table(Table::Connections) => {
            let is_of_handles = |word: &Item| {
                (has_condition && word.text == "OBJNAME")
                    || HANDLE[1..]
                        .iter()
                        .any(|attribute| attribute.name == word.text)
            };
            let types = [
                ("CONN", None),
                ("HANDLE", Some(false)),
                ("ALL", Some(true)),
                ("*", Some(true)),
            ];
            let asked = options.choice("TYPE", &types)?.flatten();
            match asked.or(keywords.any(is_of_handles).then_some(true)) {
                Some(includes_idle) => View::ConnectionHandles { includes_idle },
                None => View::Table(Table::Connections),
            }
        }
        Subject::QueueStatus
        | Subject::QmgrStatus
        | Subject::ChannelStatus
        | Subject::ListenerStatus
        | Subject::SubscriptionStatus => View::Status,
        Subject::Table(table) => View::Table(table),
        _ => View::Definition,
    })
}

fn is_for_handles(options: &Options) -> bool {
    options
        .get("TYPE")
        .is_some_and(|word| word.value().is_ok_and(|value| value.text == "HANDLE"))
}

/// For CHLAUTH and AUTHREC, a word with a value selects records. Returns those attributes, and the
/// other words, which name the attributes to show.
fn split_selectors<'a>(
    subject: Subject,
    words: &[&'a Word],
) -> Result<(Attributes, Vec<&'a Word>), SyntaxError> {
    let kind = match subject {
        Subject::Table(Table::Rules) => Kind::Rule,
        Subject::Table(Table::Authorities) => Kind::Authority,
        _ => return Ok((Attributes::default(), words.to_vec())),
    };
    let (mut selectors, others): (Vec<&Word>, Vec<&Word>) =
        words.iter().partition(|word| word.values.is_some());
    selectors
        .retain(|word| !word.is("TYPE") || word.value().is_ok_and(|value| value.text != "ALL"));
    Ok((attributes(kind, &selectors, &[])?, others))
}

/// Narrows the subject's kinds by TYPE, CHLTYPE or `WHERE(TYPE EQ ...)`. Also returns the WHERE
/// clause, unless it was used for that.
fn select_kinds<'a>(
    subject: Subject,
    options: &'a Options,
) -> Result<(Vec<Kind>, Option<&'a Word>), SyntaxError> {
    const TYPE_KEYWORDS: [&str; 2] = ["TYPE", "CHLTYPE"];
    let mut kinds = subject.kinds();
    let given = TYPE_KEYWORDS
        .into_iter()
        .filter_map(|keyword| options.get(keyword))
        .filter(|word| word.values.is_some() && !matches!(subject, Subject::Table(_)));
    let mut types = given.map(Word::value).collect::<Result<Vec<_>, _>>()?;
    let mut condition = options.get("WHERE");
    if let Some([name, operator, value]) = condition.and_then(|word| word.values.as_deref())
        && TYPE_KEYWORDS.contains(&name.text.as_str())
        && operator.text == "EQ"
        && !kinds.is_empty()
    {
        types.push(value);
        condition = None;
    }
    for value in types {
        let meant = look_up(SUBJECTS, &value.text);
        let is_meant =
            |kind: &Kind| kind.keyword() == value.text || meant == Some(Subject::Object(*kind));
        let means_all = ["ALL", "TOPIC", "LOCAL", "MULTICAST"].contains(&value.text.as_str())
            || (subject == Subject::QueueStatus && value.text == "HANDLE")
            || meant == Some(Subject::AnyQueue);
        if let Some(kind) = kinds.iter().copied().find(is_meant) {
            kinds = vec![kind];
        } else if !means_all {
            let valid = kinds.iter().map(|kind| kind.keyword());
            return Err(SyntaxError::unknown(value, "a type to display here", valid));
        }
    }
    Ok((kinds, condition))
}

fn filter(
    attribute: &'static Attribute,
    operator: &Item,
    value: &Item,
) -> Result<Filter, SyntaxError> {
    // IBM MQ shows no uncommitted messages as NO, and takes YES for any.
    if attribute.name == "UNCOM"
        && ["YES", "NO"].contains(&&*value.text)
        && ["EQ", "NE"].contains(&&*operator.text)
    {
        let wants_none = (value.text == "NO") == (operator.text == "EQ");
        let with_text = |item: &Item, text: &str| Item {
            text: text.to_owned(),
            ..item.clone()
        };
        return filter(
            attribute,
            &with_text(operator, if wants_none { "EQ" } else { "NE" }),
            &with_text(value, "0"),
        );
    }
    let is_text = matches!(
        attribute.values,
        Type::Text(_)
            | Type::QueueName
            | Type::Name
            | Type::Addresses
            | Type::Address
            | Type::Cipher
            | Type::DistinguishedName
    );
    let test = match (
        operator.text.as_str(),
        COMPARISONS.iter().find(|(name, _)| *name == operator.text),
    ) {
        (_, Some((_, accepted))) => Test::Compare(
            accepted,
            attribute
                .parse(&value.text)
                .map_err(|why| SyntaxError::new(value.at, why))?,
        ),
        ("LK" | "NL", _) if is_text => Test::Like {
            pattern: Pattern::new(&value.text),
            negated: operator.text == "NL",
        },
        ("LK" | "NL", _) => {
            return Err(SyntaxError::new(
                operator.at,
                format!(
                    "{} is not text. Use EQ, NE, LT, GT, LE or GE.",
                    attribute.name
                ),
            ));
        }
        ("CT" | "EX" | "CTG" | "EXG", _) if matches!(attribute.values, Type::List(_)) => {
            Test::Contains {
                pattern: Pattern::new(&value.text),
                negated: operator.text.starts_with("EX"),
            }
        }
        ("CT" | "EX" | "CTG" | "EXG", _) => {
            return Err(SyntaxError::new(
                operator.at,
                format!("{} is not a list. Use EQ, NE, LK or NL.", attribute.name),
            ));
        }
        _ => {
            return Err(SyntaxError::unknown(
                operator,
                "an operator",
                COMPARISONS.iter().map(|row| row.0).chain(["LK", "NL"]),
            ));
        }
    };
    Ok(Filter { attribute, test })
}
