//! From words to a [`Command`], checked against the attribute tables.

use keelmq_protocol::limits::{MAX_CHANNEL_NAME, MAX_LABEL, MAX_USER};
use keelmq_protocol::{Quoted, check_name};

use super::command::{ChannelOrder, Command, Pattern, ServerCommand};
use super::lexer::{SyntaxError, Word, words};
use super::options::split_options;
use super::options::{Options, attributes};
use super::query::query;
use super::report::Report;
use super::script::MAX_STATEMENT;
use super::script::Statement;
use super::vocabulary::{
    SUBJECTS, Subject, Table, UNAVAILABLE_PAIRS, UNAVAILABLE_SUBJECTS, UNAVAILABLE_VERBS, VERBS,
    Verb, is_listed, look_up,
};
use super::{access, ibm};
use crate::engine::{Definition, Existing, Resolution, Stop};
use crate::objects::{Kind, Namespace};

/// The error is the report to print.
pub fn parse(statement: &Statement) -> Result<Command, Box<Report>> {
    parse_words(statement, |words| {
        command(&statement.text, words).map_err(|error| explain_insert(&statement.text, error))
    })
}

/// Reads a statement that has MQSC's grammar, whatever its keywords are. The error is the report to print.
pub fn parse_words<T>(
    statement: &Statement,
    read: impl FnOnce(&[Word]) -> Result<T, SyntaxError>,
) -> Result<T, Box<Report>> {
    let parsed = match statement.text.find(['\0', char::REPLACEMENT_CHARACTER]) {
        Some(at) => Err(SyntaxError::new(
            at,
            "This is not UTF-8 text. Save the file as UTF-8, or as UTF-16 with a byte order mark.",
        )),
        None if statement.is_too_long() => Err(SyntaxError::new(
            0,
            format!("The command is longer than {MAX_STATEMENT} bytes."),
        )),
        None => words(&statement.text).and_then(|words| read(&words)),
    };
    parsed.map_err(|error| Box::new(Report::syntax_error(statement, error)))
}

/// IBM's automatic configuration replaces inserts such as +QMNAME+ before it runs a script.
fn explain_insert(text: &str, mut error: SyntaxError) -> SyntaxError {
    let value = text[error.at..].split(')').next().unwrap_or_default();
    let is_insert =
        |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_ascii_uppercase() || c == '_');
    if let [_, name, _, ..] = value.split('+').collect::<Vec<_>>()[..]
        && is_insert(&name)
    {
        error.text = format!(
            "+{name}+ is an insert, which IBM's automatic configuration replaces and keelmq does not. Write its value in its place."
        );
    }
    error
}

const YES_NO: &[(&str, bool)] = &[("YES", true), ("NO", false)];

fn verb(first: &Word) -> Result<Verb, SyntaxError> {
    let text = &first.keyword.text;
    let is_attribute = Kind::ALL.iter().any(|kind| kind.attribute(text).is_some())
        || ["REPLACE", "CHLTYPE"].contains(&text.as_str());
    match look_up(VERBS, text) {
        Some(verb) => first.no_value().map(|()| verb),
        None if is_attribute => Err(SyntaxError::new(
            first.keyword.at,
            format!(
                "{text} is not a command. If it belongs to the line above, end that line with +."
            ),
        )),
        None => Err(SyntaxError::unknown(
            &first.keyword,
            "a command",
            VERBS.iter().map(|row| row.0),
        )),
    }
}

fn command(text: &str, words: &[Word]) -> Result<Command, SyntaxError> {
    let first = words.first().ok_or_else(|| {
        SyntaxError::new(
            0,
            "A command starts with a verb, such as DEFINE or DISPLAY.",
        )
    })?;
    if is_listed(UNAVAILABLE_VERBS, &first.keyword.text) {
        return Ok(Command::Unavailable(first.keyword.text.clone()));
    }
    let verb = verb(first)?;

    let [_, second, rest @ ..] = words else {
        let listed = subject_keywords(verb).collect::<Vec<_>>().join(", ");
        return Err(SyntaxError::new(
            text.len(),
            format!("{} needs one of: {listed}.", first.keyword.text),
        ));
    };
    let subject = look_up(SUBJECTS, &second.keyword.text);
    if is_listed(UNAVAILABLE_SUBJECTS, &second.keyword.text)
        || subject.is_some_and(|subject| UNAVAILABLE_PAIRS.contains(&(verb, subject)))
    {
        return Ok(Command::Unavailable(format!(
            "{} {}",
            first.keyword.text, second.keyword.text
        )));
    }
    let subject = subject
        .filter(|subject| verb.takes(*subject))
        .ok_or_else(|| {
            SyntaxError::unknown(
                &second.keyword,
                &format!("a type that {} takes", first.keyword.text),
                subject_keywords(verb),
            )
        })?;
    if let Some(form) = unbuilt_form(subject, second, rest) {
        return Ok(Command::Unavailable(format!(
            "{} {} {form}",
            first.keyword.text, second.keyword.text
        )));
    }
    let name = name(
        second,
        subject,
        verb == Verb::Display || subject == Subject::QueueStatistics,
    )?;
    let (options, others) = split_options(rest, verb.options(subject))?;
    if verb != Verb::Display
        && let Some(word) = others
            .iter()
            .find(|word| is_unbuilt_option(verb, subject, &word.keyword.text))
    {
        return Ok(Command::Unavailable(format!(
            "{} for {} {}",
            word.keyword.text, first.keyword.text, second.keyword.text
        )));
    }
    match (verb, others.first()) {
        (Verb::Define | Verb::Alter, _) => {
            definition(verb, subject, name, second, &options, &others)
        }
        (Verb::Display, _) => query(subject, &name, &options, &others),
        (Verb::Set, _) if subject == Subject::Table(Table::Rules) => {
            access::set_rule(name, second, &options, &others)
        }
        (Verb::Set | Verb::Delete, _) if subject == Subject::Table(Table::Authorities) => {
            access::change_authority(verb, second, &others)
        }
        (_, Some(extra)) => Err(SyntaxError::unknown(
            &extra.keyword,
            "an option of this command",
            verb.options(subject).iter().copied(),
        )),
        (Verb::Reset, None) if subject == Subject::QueueStatistics => {
            Ok(Command::ResetStatistics(Pattern::new(&name)))
        }
        (Verb::Delete, None) => delete(subject, name, &options),
        (Verb::Clear, None) if subject == Subject::TopicString => {
            options.choice("CLTRTYPE", &[("RETAINED", ())])?;
            options.choice("CLRTYPE", &[("RETAINED", ())])?;
            options
                .choice("SCOPE", &[("LOCAL", ())])
                .map(|_| Command::ClearRetained { topic: name })
        }
        (Verb::Clear, None) => Ok(Command::Clear { name }),
        (_, None) => control(verb, subject, name, second, &options),
    }
}

/// IBM's forms that have no name, or that use a value for something which keelmq lacks.
fn unbuilt_form(subject: Subject, named: &Word, rest: &[Word]) -> Option<&'static str> {
    let has = |keyword: &str, wanted: Option<&str>| {
        let has_value = |word: &Word| {
            wanted.is_none_or(|wanted| word.value().is_ok_and(|value| value.text == wanted))
        };
        rest.iter()
            .any(|word| word.keyword.text == keyword && has_value(word))
    };
    match subject {
        _ if named.values.is_none() && has("SUBID", None) => Some("by SUBID"),
        Subject::Object(Kind::Listener) if named.values.is_none() => Some("without a name"),
        Subject::AnyQueue if has("TYPE", Some("QCLUSTER")) => Some("with TYPE(QCLUSTER)"),
        Subject::Object(Kind::ModelQueue) if has("DEFTYPE", Some("SHAREDYN")) => {
            Some("with DEFTYPE(SHAREDYN)")
        }
        _ => None,
    }
}

/// Whether this is an option of IBM MQ that keelmq lacks. Such an option could narrow what a command does, so the
/// command must not run without it.
fn is_unbuilt_option(verb: Verb, subject: Subject, keyword: &str) -> bool {
    let is_attribute = subject
        .attributes()
        .iter()
        .any(|attribute| attribute.name == keyword);
    match verb {
        Verb::Define | Verb::Alter | Verb::Set => {
            !is_attribute && ibm::is_unbuilt(subject, keyword)
        }
        Verb::Stop if subject == Subject::Channel && ["CONNAME", "QMNAME"].contains(&keyword) => {
            true
        }
        Verb::Start | Verb::Stop if ["PORT", "IPADDR", "TRPTYPE", "CHLTYPE"].contains(&keyword) => {
            true
        }
        _ => ibm::is_unbuilt(subject, keyword),
    }
}

/// The keywords of the types that can follow a verb.
fn subject_keywords(verb: Verb) -> impl Iterator<Item = &'static str> {
    SUBJECTS
        .iter()
        .filter(move |row| verb.takes(row.2))
        .map(|row| row.0)
}

/// The value of the CHLTYPE option, if it is given.
fn channel_type(subject: Subject, options: &Options) -> Result<Option<Kind>, SyntaxError> {
    let types: Vec<_> = subject
        .kinds()
        .into_iter()
        .map(|kind| (kind.keyword(), kind))
        .collect();
    options.choice("CHLTYPE", &types)
}

fn delete(subject: Subject, name: String, options: &Options) -> Result<Command, SyntaxError> {
    let tables = [("QMGRTBL", None), ("CLNTTBL", Some(Kind::ClientConnection))];
    let of_table = options.choice("CHLTABLE", &tables)?.flatten();
    let kinds = match channel_type(subject, options)?.or(of_table) {
        Some(kind) => vec![kind],
        None => subject.kinds(),
    };
    Ok(Command::Delete {
        kinds,
        name,
        purge: options.has("PURGE"),
        may_be_missing: options.choice("IGNSTATE", YES_NO)?.unwrap_or(false),
    })
}

fn definition(
    verb: Verb,
    subject: Subject,
    name: String,
    named: &Word,
    options: &Options,
    others: &[&Word],
) -> Result<Command, SyntaxError> {
    let kind = match subject {
        Subject::Object(kind) => kind,
        _ => {
            let missing = || {
                SyntaxError::new(
                    named.keyword.at,
                    "A channel needs its CHLTYPE: SDR, RCVR, SVR, RQSTR, SVRCONN or another.",
                )
            };
            channel_type(subject, options)?.ok_or_else(missing)?
        }
    };
    let definition = Definition {
        kind,
        name,
        attributes: attributes(kind, others, verb.options(subject))?,
        force: options.has("FORCE"),
    };
    if verb == Verb::Alter {
        return Ok(Command::Alter(definition));
    }
    Ok(Command::Define {
        definition,
        like: options
            .get("LIKE")
            .map(|like| like.value().map(|value| value.text.trim_end().to_owned()))
            .transpose()?,
        existing: if options.has("REPLACE") {
            Existing::Replace
        } else {
            Existing::Refuse
        },
    })
}

/// Parses the commands that act on something, and change no definition: START, STOP and the like.
fn control(
    verb: Verb,
    subject: Subject,
    name: String,
    named: &Word,
    options: &Options,
) -> Result<Command, SyntaxError> {
    options.choice("IGNSTATE", YES_NO)?;
    let for_server = Command::ServerCommand;
    Ok(match (verb, subject) {
        (Verb::Dump, _) => Command::Dump,
        (Verb::Refresh, Subject::Security) => {
            let types = [
                ("SSL", true),
                ("CONNAUTH", false),
                ("AUTHSERV", false),
                ("CLASSES", false),
            ];
            let keys = options.choice("TYPE", &types)?.unwrap_or(true);
            for_server(ServerCommand::RefreshSecurity { keys })
        }
        (Verb::Refresh, _) => Command::Nothing(
            "REFRESH QMGR has no effect: there are no configuration events, and no proxy subscriptions.",
        ),
        (Verb::Ping, Subject::Channel) => for_server(ServerCommand::PingChannel(name)),
        (Verb::Ping, _) => for_server(ServerCommand::PingQmgr),
        (_, Subject::Channel) => Command::Channel {
            name,
            order: channel_order(verb, named, options)?,
        },
        (Verb::Start, Subject::Object(Kind::Service)) => Command::StartService(name),
        (Verb::Stop, Subject::Object(Kind::Service)) => {
            Command::Nothing("The service is not running, since the broker starts none.")
        }
        (Verb::Stop, Subject::Table(_)) => Command::StopConnection(name),
        (Verb::Start, _) => for_server(ServerCommand::StartListener(name)),
        (Verb::Stop, _) => for_server(ServerCommand::StopListener(name)),
        _ => Command::ResolveTransaction {
            xid: name,
            resolution: resolution(named, options)?,
        },
    })
}

fn channel_order(verb: Verb, named: &Word, options: &Options) -> Result<ChannelOrder, SyntaxError> {
    Ok(match verb {
        Verb::Start => ChannelOrder::Start,
        Verb::Stop => {
            let modes = [("QUIESCE", false), ("FORCE", true), ("TERMINATE", true)];
            let states = [("STOPPED", false), ("INACTIVE", true)];
            ChannelOrder::Stop(Stop {
                force: options.choice("MODE", &modes)?.unwrap_or(false),
                inactive: options.choice("STATUS", &states)?.unwrap_or(false),
            })
        }
        Verb::Reset => ChannelOrder::Reset(sequence_number(options)?),
        _ => ChannelOrder::Resolve(resolution(named, options)?),
    })
}

fn sequence_number(options: &Options) -> Result<u64, SyntaxError> {
    let Some(word) = options.get("SEQNUM") else {
        return Ok(1);
    };
    let value = word.value()?;
    match value.text.parse() {
        Ok(number) if (1..=u64::MAX / 4).contains(&number) => Ok(number),
        _ => Err(SyntaxError::new(
            value.at,
            "SEQNUM takes the number of the next message, from 1.",
        )),
    }
}

fn resolution(named: &Word, options: &Options) -> Result<Resolution, SyntaxError> {
    let actions = [
        ("COMMIT", Resolution::Commit),
        ("BACKOUT", Resolution::Backout),
    ];
    let text = "RESOLVE needs ACTION(COMMIT) or ACTION(BACKOUT).";
    options
        .choice("ACTION", &actions)?
        .ok_or_else(|| SyntaxError::new(named.keyword.at, text))
}

fn name(word: &Word, subject: Subject, may_be_generic: bool) -> Result<String, SyntaxError> {
    if subject == Subject::Security {
        return Ok(String::new());
    }
    if matches!(
        subject,
        Subject::Object(Kind::QueueManager)
            | Subject::QmgrStatus
            | Subject::Table(Table::Authorities)
    ) {
        return word.no_value().map(|()| String::new());
    }
    let value = word.value()?;
    let name = value.text.trim_end();
    let is_user = |name: &str| {
        (1..=MAX_USER).contains(&name.len())
            && name
                .chars()
                .all(|c| c.is_alphanumeric() || "._-@$".contains(c))
    };
    match subject {
        Subject::Object(Kind::User) if is_user(name) || (may_be_generic && name.ends_with('*')) => {
            return Ok(name.to_owned());
        }
        Subject::Object(Kind::User) => {
            return Err(SyntaxError::new(
                value.at,
                format!("A user's name has up to {MAX_USER} letters, digits and . _ - @ $."),
            ));
        }
        Subject::Table(Table::Rules) => check_name(&name.replace('*', "A")).map_err(|why| {
            SyntaxError::new(
                value.at,
                format!("{} is not a pattern for channels: {why}.", Quoted(name)),
            )
        })?,
        _ => {}
    }
    if matches!(subject.kinds()[..], [] | [Kind::Subscription]) {
        if name.is_empty()
            || name.contains(char::is_control)
            || (name.len() > MAX_LABEL && !subject.kinds().is_empty())
        {
            return Err(SyntaxError::new(
                value.at,
                format!(
                    "A name is one line of text. A subscription's has up to {MAX_LABEL} bytes."
                ),
            ));
        }
        return Ok(name.to_owned());
    }
    match check_object_name(name, subject, may_be_generic) {
        Ok(()) => Ok(name.to_owned()),
        Err(why) => Err(SyntaxError::new(
            value.at,
            format!("{} cannot be a name: {why}.", Quoted(name)),
        )),
    }
}

/// The error says what is wrong with the name.
fn check_object_name(name: &str, subject: Subject, may_be_generic: bool) -> Result<(), String> {
    let stem = match name.strip_suffix('*') {
        Some("") if may_be_generic => return Ok(()),
        Some(stem) if may_be_generic => stem,
        _ => name,
    };
    check_name(stem).map_err(|why| why.to_string())?;
    if subject.kinds()[0].namespace() == Namespace::Channel && stem.len() > MAX_CHANNEL_NAME {
        return Err(format!(
            "it has {} characters, and a channel's may have {MAX_CHANNEL_NAME}",
            stem.len()
        ));
    }
    Ok(())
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
            parsed("DEFINE QLOCAL(ORDERS) MAXMSGL(4194304) SHARE(NO) DESCR('It''s') REPLACE")
                .unwrap();
        assert_eq!(
            parsed("def ql (orders),maxmsgl( 4mb ) noshare descr('It''s  ')replace;").unwrap(),
            plain
        );
    }

    #[test]
    fn an_error_gives_its_line_its_column_and_the_remedy() {
        for (script, line, column, expected) in [
            (
                "DEFINE QL(A) +\n   MAXDEPHT(5)",
                2,
                4,
                "The nearest valid word is MAXDEPTH.",
            ),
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
            ("DEF CHL(A) CONNAME(H)", 1, 5, "needs its CHLTYPE"),
            (
                "DEF CHL(A) CHLTYPE(RCVR) XMITQ(X)",
                1,
                26,
                "not an attribute of RCVR",
            ),
            (
                "DEF CHL(A) CHLTYPE(SDR) CONNAME('h(0)')",
                1,
                33,
                "host(port)",
            ),
            ("DEF QL(A) DESCR('caf\u{fffd}')", 1, 21, "not UTF-8"),
            ("DELETE", 1, 7, "QLOCAL, QALIAS, QMODEL"),
            ("DIS QL(*) WHERE(CURDEPTH LK 1*)", 1, 26, "not text"),
        ] {
            let report = parsed(script).unwrap_err();
            let location = report.location.as_ref().unwrap();
            assert_eq!((location.line, location.column), (line, column), "{script}");
            assert!(
                report.message.contains(expected),
                "{script}: {}",
                report.message
            );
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
            let script: String = (0..random.usize(..12))
                .map(|_| *random.choice(&pieces).unwrap())
                .collect();
            for report in split(&script, 1).filter_map(|statement| parse(&statement).err()) {
                assert!(
                    report.location.unwrap().line as usize <= script.lines().count(),
                    "{script:?}"
                );
            }
        }
    }
}
