//! The keywords by which a rule chooses its messages.

use keelmq_client::{Address, Reason, Received};
use wildmatch::WildMatch;

use crate::cli::filters::parse_reason;

/// What the rules can know of a dead letter.
pub struct Letter<'a> {
    pub reason: Reason,
    pub intended: &'a Address,
    /// It is read only if a rule needs it.
    pub message: Option<&'a Received>,
    /// This queue manager's name. It applies to any address that names no queue manager.
    pub qmgr: &'a str,
}

impl<'a> Letter<'a> {
    pub fn reply_to(&self) -> Option<&'a Address> {
        self.message?.reply_to()
    }

    pub fn qmgr_of(&self, address: &'a Address) -> &'a str {
        address.qmgr.as_deref().unwrap_or(self.qmgr)
    }

    fn property(&self, name: &str) -> Option<&'a str> {
        self.message?.property(name)
    }

    fn number(&self, name: &str) -> Option<i64> {
        self.property(name)?.parse().ok()
    }

    fn format(&self) -> Option<&'a str> {
        let is_text = self
            .message?
            .content_type()
            .is_some_and(|name| name.starts_with("text/"));
        self.property("JMS_IBM_Format")
            .or(is_text.then_some("MQSTR"))
    }

    fn feedback(&self) -> Option<i64> {
        self.message?
            .feedback()
            .map(|feedback| feedback.0.into())
            .or(self.number("JMS_IBM_Feedback"))
    }

    fn message_type(&self) -> i64 {
        self.number("JMS_IBM_MsgType")
            .unwrap_or(match (self.feedback(), self.reply_to()) {
                (Some(_), _) => 4,
                (None, Some(_)) => 1,
                (None, None) => 8,
            })
    }
}

#[derive(Clone, Copy)]
enum Field {
    /// Reads a text field. None is matched as an empty text.
    Text(for<'a> fn(&Letter<'a>) -> Option<&'a str>),
    /// Reads a numeric field. The string is the prefix of its named values, such as `MQRC_`.
    Number(&'static str, fn(&Letter) -> i64),
}

/// The first three are in the dead-letter header, which a listing has.
const FIELDS: [(&str, Field); 13] = [
    (
        "REASON",
        Field::Number("MQRC_", |letter| letter.reason.0.into()),
    ),
    ("DESTQ", Field::Text(|letter| Some(&letter.intended.queue))),
    (
        "DESTQM",
        Field::Text(|letter| Some(letter.qmgr_of(letter.intended))),
    ),
    (
        "REPLYQ",
        Field::Text(|letter| Some(&letter.reply_to()?.queue)),
    ),
    (
        "REPLYQM",
        Field::Text(|letter| Some(letter.qmgr_of(letter.reply_to()?))),
    ),
    ("USERID", Field::Text(|letter| letter.message?.user())),
    ("FORMAT", Field::Text(|letter| letter.format())),
    (
        "APPLNAME",
        Field::Text(|letter| letter.property("JMSXAppID")),
    ),
    (
        "APPLIDAT",
        Field::Text(|letter| letter.property("JMS_IBM_MQMD_ApplIdentityData")),
    ),
    (
        "APPLTYPE",
        Field::Number("MQAT_", |letter| {
            letter.number("JMS_IBM_PutApplType").unwrap_or(0)
        }),
    ),
    (
        "MSGTYPE",
        Field::Number("MQMT_", |letter| letter.message_type()),
    ),
    (
        "FEEDBACK",
        Field::Number("MQFB_", |letter| letter.feedback().unwrap_or(0)),
    ),
    (
        "PERSIST",
        Field::Number("MQPER_", |letter| {
            letter.message.is_some_and(Received::is_persistent).into()
        }),
    ),
];
const FIELDS_OF_HEADER: usize = 3;
/// Only a message that was imported from IBM MQ has these.
const FROM_IBM: [&str; 3] = ["APPLNAME", "APPLIDAT", "APPLTYPE"];

#[rustfmt::skip]
const NAMES: [(&str, i64); 30] = [
    ("MQPER_NOT_PERSISTENT", 0), ("MQPER_PERSISTENT", 1),
    ("MQMT_REQUEST", 1), ("MQMT_REPLY", 2), ("MQMT_REPORT", 4), ("MQMT_DATAGRAM", 8),
    ("MQFB_NONE", 0), ("MQFB_QUIT", 256), ("MQFB_EXPIRATION", 258), ("MQFB_COA", 259), ("MQFB_COD", 260),
    ("MQFB_APPL_CANNOT_BE_STARTED", 265), ("MQFB_TM_ERROR", 266), ("MQFB_APPL_TYPE_ERROR", 267),
    ("MQFB_STOPPED_BY_MSG_EXIT", 268), ("MQFB_XMIT_Q_MSG_ERROR", 271), ("MQFB_PAN", 275), ("MQFB_NAN", 276),
    ("MQAT_NO_CONTEXT", 0), ("MQAT_CICS", 1), ("MQAT_ZOS", 2), ("MQAT_MVS", 2), ("MQAT_IMS", 3), ("MQAT_UNIX", 6), ("MQAT_AIX", 6),
    ("MQAT_QMGR", 7), ("MQAT_OS400", 8), ("MQAT_WINDOWS", 9), ("MQAT_WINDOWS_NT", 11), ("MQAT_JAVA", 28),
];

pub fn keywords() -> impl Iterator<Item = &'static str> {
    FIELDS.iter().map(|(keyword, _)| *keyword)
}

pub struct Pattern {
    /// An index into [`FIELDS`].
    index: usize,
    test: Box<dyn Fn(&Letter) -> bool>,
}

impl Pattern {
    /// None if the keyword does not name a pattern. The error is a sentence for the user.
    pub fn parse(keyword: &str, value: &str) -> Option<Result<Self, String>> {
        let index = keywords().position(|known| known == keyword)?;
        let test: Box<dyn Fn(&Letter) -> bool> = match FIELDS[index].1 {
            _ if value == "*" => Box::new(|_| true),
            Field::Text(field) => {
                let pattern = WildMatch::new(value);
                Box::new(move |letter| pattern.matches(field(letter).unwrap_or_default()))
            }
            Field::Number(prefix, field) => match number(prefix, &value.to_ascii_uppercase()) {
                Some(wanted) => Box::new(move |letter| field(letter) == wanted),
                None => {
                    return Some(Err(format!(
                        "{keyword} takes a number, a lone *, or a name with {prefix} that keelmq knows. Write this one's number."
                    )));
                }
            },
        };
        Some(Ok(Self { index, test }))
    }

    pub fn matches(&self, letter: &Letter) -> bool {
        (self.test)(letter)
    }

    pub fn needs_descriptor(&self) -> bool {
        self.index >= FIELDS_OF_HEADER
    }

    /// Its keyword, if no message that was first put on keelmq has a value for it.
    pub fn only_for_imports(&self) -> Option<&'static str> {
        Some(FIELDS[self.index].0).filter(|keyword| FROM_IBM.contains(keyword))
    }
}

/// A reason may be given as feedback, and feedback as a reason.
fn number(prefix: &str, text: &str) -> Option<i64> {
    let takes_reasons = ["MQRC_", "MQFB_"].contains(&prefix);
    let fits =
        |name: &str| name.starts_with(prefix) || (takes_reasons && name.starts_with("MQFB_"));
    let named = NAMES
        .iter()
        .find(|(name, _)| *name == text && fits(name))
        .map(|(_, number)| *number);
    let reason = || {
        parse_reason(text)
            .ok()
            .filter(|_| takes_reasons)
            .map(|reason| reason.0.into())
    };
    text.parse().ok().or(named).or_else(reason)
}
