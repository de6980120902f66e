//! What an import says besides an ordinary put.

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_ERROR, MAX_LABEL, MAX_PRIORITY};
use crate::{Reason, Refusal, Stamp, check_topic};

/// The longest explanation in a dead letter's header.
const MAX_EXPLANATION: usize = 3000;

/// The part of a put that only an import has.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Import {
    /// What another broker said about the message, which this one is to keep. It needs the right SETALL.
    pub stamp: Option<Stamp>,
    /// The message's place in its file.
    pub progress: Option<Progress>,
}

/// A message's place in a file. The broker remembers the last place that it stored, and skips all up to there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// What tells this file from others.
    pub file: [u8; 16],
    /// The message's number in the file, from 1.
    pub number: u64,
    /// A hash of the messages up to and including this one.
    pub hash: [u8; 16],
}

impl Import {
    /// Refuses a stamp that no broker could have made.
    pub fn check(&self) -> Result<(), Refusal> {
        let Some(stamp) = &self.stamp else {
            return Ok(());
        };
        let letter = stamp.dead_letter.as_deref();
        let texts = [
            ("user", Some(&*stamp.user), MAX_LABEL),
            ("last error", stamp.last_error.as_deref(), MAX_ERROR),
            (
                "dead letter's text",
                letter.map(|letter| letter.cause.text.as_str()),
                MAX_EXPLANATION,
            ),
            (
                "dead letter's origin",
                letter.map(|letter| letter.by.as_str()),
                2 * MAX_LABEL,
            ),
            (
                "dead letter's queue manager",
                letter.map(|letter| letter.by_qmgr.as_str()),
                MAX_LABEL,
            ),
        ];
        for (what, text, limit) in texts {
            if text.is_some_and(|text| text.len() > limit) {
                let text = format!("The {what} may have {limit} bytes. Shorten it.");
                return Err(Refusal::new(Reason::MD_ERROR, text));
            }
        }
        if stamp.priority > MAX_PRIORITY {
            let text = format!(
                "The priority is {}. Use one from 0 to {MAX_PRIORITY}.",
                stamp.priority
            );
            return Err(Refusal::new(Reason::PRIORITY_ERROR, text));
        }
        if let Some(destination) = &stamp.destination {
            destination.check()?;
            if destination.qmgr.is_none() || letter.is_some() {
                let text = "A message in transit has a destination of the form QUEUE@QMGR, and is no dead letter.";
                return Err(Refusal::new(Reason::XQH_ERROR, text));
            }
        }
        if let Some(letter) = letter {
            letter.intended.check()?;
        }
        stamp
            .publication
            .iter()
            .try_for_each(|publication| check_topic(&publication.topic))
    }
}
