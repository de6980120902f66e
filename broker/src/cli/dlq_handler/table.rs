//! The table of rules: an optional first entry of control data, and then one entry for each rule.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::{bail, ensure};
use keelmq_client::{Address, Reason, Redrive, Refusal};
use keelmq_protocol::check_name;

use super::patterns::{self, Letter, Pattern};
use crate::mqsc::{self, Item, SyntaxError, Word};
use crate::text_file;

const MAX_FILE: u64 = 1 << 20;
const MAX_NUMBER: u32 = 999_999_999;
const CONTROL_KEYWORDS: [&str; 4] = ["INPUTQ", "INPUTQM", "RETRYINT", "WAIT"];
const ACTION_KEYWORDS: [&str; 6] = ["ACTION", "FWDQ", "FWDQM", "HEADER", "PUTAUT", "RETRY"];

pub struct Table {
    pub queue: Option<String>,
    pub qmgr: Option<String>,
    pub retry_interval: Duration,
    pub wait: Wait,
    pub rules: Vec<Rule>,
}

/// How long the handler goes on with nothing to do.
#[derive(Clone, Copy)]
pub enum Wait {
    Forever,
    For(Duration),
}

pub struct Rule {
    pub line: u32,
    patterns: Vec<Pattern>,
    pub action: Action,
    pub attempts: u32,
}

pub enum Action {
    Discard,
    Ignore,
    Retry,
    Forward {
        queue: Name,
        qmgr: Option<Name>,
        keeps_header: bool,
    },
}

/// The name of a queue or a queue manager, or where in the message to find it.
#[derive(PartialEq, Eq)]
pub enum Name {
    Fixed(String),
    OfDestination,
    OfReplyTo,
}

impl Action {
    /// None means that the message stays where it is. An error counts as an attempt that failed.
    pub fn for_letter(&self, letter: &Letter) -> Option<Result<Redrive, Refusal>> {
        let (queue, qmgr, keeps_header) = match self {
            Self::Ignore => return None,
            Self::Discard => return Some(Ok(Redrive::Discard)),
            Self::Retry => return Some(Ok(Redrive::Replay)),
            Self::Forward {
                queue,
                qmgr,
                keeps_header,
            } => (queue, qmgr, *keeps_header),
        };
        let resolve = |name: &Name, part: fn(&Address) -> Option<String>| match name {
            Name::Fixed(name) => Some(Some(name.clone())),
            Name::OfDestination => Some(part(letter.intended)),
            Name::OfReplyTo => letter.reply_to().map(part),
        };
        let queue = resolve(queue, |address| Some(address.queue.clone())).flatten();
        let qmgr = qmgr.as_ref().map_or(Some(None), |qmgr| {
            resolve(qmgr, |address| address.qmgr.clone())
        });
        Some(
            match queue.zip(qmgr).map(|(queue, qmgr)| Address { queue, qmgr }) {
                Some(address) if keeps_header => Ok(Redrive::Forward(address)),
                Some(address) => Ok(Redrive::MoveTo(address)),
                None => Err(Refusal::new(
                    Reason::MISSING_REPLY_TO_Q,
                    "The message names no reply-to queue.",
                )),
            },
        )
    }

    fn needs_descriptor(&self) -> bool {
        matches!(self, Self::Forward { queue, qmgr, .. } if *queue == Name::OfReplyTo || *qmgr == Some(Name::OfReplyTo))
    }
}

impl Table {
    /// The error lists every faulty entry.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut table = Self {
            queue: None,
            qmgr: None,
            retry_interval: Duration::from_secs(60),
            wait: Wait::Forever,
            rules: Vec::new(),
        };
        let mut errors = String::new();
        for (index, statement) in mqsc::split(&text_file::read(path, MAX_FILE)?, 1).enumerate() {
            let read = mqsc::parse_words(&statement, |words| {
                let entry = Entry::new(words)?;
                if index == 0
                    && words
                        .iter()
                        .all(|word| CONTROL_KEYWORDS.iter().any(|keyword| word.is(keyword)))
                {
                    return table.read_control_data(&entry);
                }
                entry
                    .to_rule(statement.first_line)
                    .map(|rule| table.rules.push(rule))
            });
            errors.extend(read.err().map(|report| {
                format!(
                    "\n{}",
                    report
                        .to_string()
                        .trim_start_matches("AMQ8405I: ")
                        .trim_end()
                )
            }));
        }
        if !errors.is_empty() {
            bail!("{} is not a valid table of rules.{errors}", path.display());
        }
        ensure!(
            !table.rules.is_empty(),
            "{} has no rule. Add one, such as ACTION(RETRY)",
            path.display()
        );
        Ok(table)
    }

    fn read_control_data(&mut self, entry: &Entry) -> Result<(), SyntaxError> {
        self.queue = entry.name("INPUTQ")?;
        self.qmgr = entry.name("INPUTQM")?;
        let seconds = |value| number(value, 0).map(|seconds| Duration::from_secs(seconds.into()));
        if let Some(value) = entry.get("RETRYINT") {
            self.retry_interval = seconds(value)?;
        }
        self.wait = match entry.get("WAIT") {
            Some(value) if value.text.eq_ignore_ascii_case("NO") => Wait::For(Duration::ZERO),
            Some(value) if !value.text.eq_ignore_ascii_case("YES") => Wait::For(seconds(value)?),
            _ => Wait::Forever,
        };
        Ok(())
    }

    pub fn needs_descriptors(&self) -> bool {
        self.rules.iter().any(|rule| {
            rule.action.needs_descriptor() || rule.patterns.iter().any(Pattern::needs_descriptor)
        })
    }

    /// The first rule from `first` on that matches, with its index.
    pub fn find(&self, letter: &Letter, first: usize) -> Option<(usize, &Rule)> {
        let mut rules = self.rules.iter().enumerate().skip(first);
        rules.find(|(_, rule)| rule.patterns.iter().all(|pattern| pattern.matches(letter)))
    }
}

/// What `--check` prints.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "The table is valid. Rules: {}. Attempts are {} s apart.",
            self.rules.len(),
            self.retry_interval.as_secs()
        )?;
        for rule in &self.rules {
            for keyword in rule.patterns.iter().filter_map(Pattern::only_for_imports) {
                writeln!(
                    f,
                    "Note: line {}: Only messages that were imported from IBM MQ have {keyword}.",
                    rule.line
                )?;
            }
        }
        Ok(())
    }
}

/// The keywords of one entry. Each is known, comes once and has one value.
struct Entry<'a>(Vec<(&'a Item, &'a Item)>);

fn number(value: &Item, least: u32) -> Result<u32, SyntaxError> {
    let number = value
        .text
        .parse()
        .ok()
        .filter(|number| (least..=MAX_NUMBER).contains(number));
    number.ok_or_else(|| {
        SyntaxError::new(
            value.at,
            format!("Write a number from {least} to {MAX_NUMBER}."),
        )
    })
}

impl<'a> Entry<'a> {
    fn new(words: &'a [Word]) -> Result<Self, SyntaxError> {
        let known = || {
            patterns::keywords()
                .chain(CONTROL_KEYWORDS)
                .chain(ACTION_KEYWORDS)
        };
        let mut entry = Self(Vec::new());
        for word in words {
            let keyword = &word.keyword;
            if !known().any(|known| word.is(known)) {
                return Err(SyntaxError::unknown(
                    keyword,
                    "a keyword of a rule",
                    known(),
                ));
            }
            if entry.get(&keyword.text).is_some() {
                return Err(SyntaxError::new(
                    keyword.at,
                    format!("{} is already given in this rule. Keep one.", keyword.text),
                ));
            }
            entry.0.push((keyword, word.value()?));
        }
        Ok(entry)
    }

    fn get(&self, wanted: &str) -> Option<&'a Item> {
        self.0
            .iter()
            .find(|(keyword, _)| keyword.text == wanted)
            .map(|(_, value)| *value)
    }

    /// A blank name is None.
    fn name(&self, keyword: &str) -> Result<Option<String>, SyntaxError> {
        let Some(value) = self
            .get(keyword)
            .filter(|value| !value.text.trim().is_empty())
        else {
            return Ok(None);
        };
        let name = value.text.trim_end();
        check_name(name)
            .map_err(|why| SyntaxError::new(value.at, format!("{keyword} takes a name: {why}.")))?;
        Ok(Some(name.to_owned()))
    }

    /// Reads FWDQ or FWDQM. For the latter, `ending` is the M of &DESTQM and &REPLYQM.
    fn forward_name(&self, keyword: &str, ending: &str) -> Result<Option<Name>, SyntaxError> {
        let is = |stem| {
            self.get(keyword)
                .is_some_and(|value| value.text.eq_ignore_ascii_case(&format!("{stem}{ending}")))
        };
        Ok(match () {
            () if is("&DESTQ") => Some(Name::OfDestination),
            () if is("&REPLYQ") => Some(Name::OfReplyTo),
            () => self.name(keyword)?.map(Name::Fixed),
        })
    }

    /// The first of the choices is the default.
    fn choice(&self, keyword: &str, choices: &[&'static str]) -> Result<&'static str, SyntaxError> {
        let Some(value) = self.get(keyword) else {
            return Ok(choices[0]);
        };
        let chosen = choices
            .iter()
            .copied()
            .find(|choice| value.text.eq_ignore_ascii_case(choice));
        chosen.ok_or_else(|| {
            SyntaxError::unknown(
                value,
                &format!("one of {}", choices.join(", ")),
                choices.iter().copied(),
            )
        })
    }

    fn to_rule(&self, line: u32) -> Result<Rule, SyntaxError> {
        let mut patterns = Vec::new();
        for (keyword, value) in &self.0 {
            if CONTROL_KEYWORDS.contains(&keyword.text.as_str()) {
                let text = format!(
                    "{} is control data, which must be the table's first entry, and have no rule in it.",
                    keyword.text
                );
                return Err(SyntaxError::new(keyword.at, text));
            }
            let pattern = Pattern::parse(&keyword.text, value.text.trim_end()).transpose();
            patterns.extend(pattern.map_err(|why| SyntaxError::new(value.at, why))?);
        }
        Ok(Rule {
            line,
            patterns,
            action: self.action()?,
            attempts: self.get("RETRY").map_or(Ok(1), |value| number(value, 1))?,
        })
    }

    fn action(&self) -> Result<Action, SyntaxError> {
        let Some(named) = self.get("ACTION") else {
            return Err(SyntaxError::new(
                0,
                "A rule needs an ACTION. If it goes on in the next line, end this one with +.",
            ));
        };
        if let (Some(value), "CTX") = (self.get("PUTAUT"), self.choice("PUTAUT", &["DEF", "CTX"])?)
        {
            let text = "PUTAUT(CTX) is not built, since a message's user is not checked again. Use USERID patterns, and PUTAUT(DEF).";
            return Err(SyntaxError::new(value.at, text));
        }
        let keeps_header = self.choice("HEADER", &["YES", "NO"])? == "YES";
        let action = match self.choice("ACTION", &["DISCARD", "IGNORE", "RETRY", "FWD"])? {
            "DISCARD" => Action::Discard,
            "IGNORE" => Action::Ignore,
            "RETRY" => Action::Retry,
            _ => {
                let queue = self.forward_name("FWDQ", "")?;
                return Ok(Action::Forward {
                    queue: queue
                        .ok_or_else(|| SyntaxError::new(named.at, "ACTION(FWD) needs a FWDQ."))?,
                    qmgr: self.forward_name("FWDQM", "M")?,
                    keeps_header,
                });
            }
        };
        match ["FWDQ", "FWDQM"]
            .into_iter()
            .find_map(|keyword| self.get(keyword))
        {
            Some(value) => Err(SyntaxError::new(
                value.at,
                "FWDQ and FWDQM go only with ACTION(FWD).",
            )),
            None => Ok(action),
        }
    }
}
