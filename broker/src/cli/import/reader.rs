//! Reads the messages of a file one at a time, in either format.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, bail, ensure};
use keelmq_client::Received;
use keelmq_protocol::{MessageId, SessionId, decode_text};
use sha2::{Digest, Sha256};

use super::dmpmqmsg;
use crate::cli::put_json::{self, MAX_LINE};

pub struct Record {
    /// The line on which it begins.
    pub line: u64,
    /// The hash of its lines in the file, without line endings and comments.
    pub digest: [u8; 32],
    pub message: Received,
}

/// The lines of a file that are not blank, without their endings.
pub struct Lines {
    input: Box<dyn BufRead>,
    pub number: u64,
    /// The present line. It is empty only at the end of the file.
    pub text: Vec<u8>,
    /// Whether the present line has its ending.
    pub is_whole: bool,
}

impl Lines {
    pub fn advance(&mut self) -> anyhow::Result<()> {
        loop {
            self.text.clear();
            self.number += 1;
            let number = self.number;
            let length = (&mut self.input)
                .take(MAX_LINE)
                .read_until(b'\n', &mut self.text)
                .with_context(|| format!("cannot read line {number}"))?;
            ensure!(
                (length as u64) < MAX_LINE,
                "line {number} is longer than that of any message"
            );
            self.is_whole = self.text.pop_if(|last| *last == b'\n').is_some();
            while self.text.pop_if(|last| *last == b'\r').is_some() {}
            if length == 0 || !self.text.trim_ascii().is_empty() {
                return Ok(());
            }
        }
    }
}

pub struct Reader {
    lines: Lines,
    is_json: bool,
    /// Whether the present line belongs to a record that was returned. A slow pipe must not hold that record up.
    is_used: bool,
}

impl Reader {
    pub fn new(file: impl Read + 'static) -> anyhow::Result<Self> {
        let mut lines = Lines {
            input: Box::new(BufReader::with_capacity(64 << 10, decode_text(file))),
            number: 0,
            text: Vec::new(),
            is_whole: true,
        };
        lines.advance()?;
        ensure!(
            !lines.text.contains(&b'\r'),
            "its lines end with a carriage return alone. Save it with LF or CRLF"
        );
        let is_json = match lines.text.trim_ascii_start().first() {
            None | Some(b'{' | b'[') => true,
            Some(b'*' | b'A' | b'N' | b'a' | b'n') => false,
            Some(_) => bail!(
                "line {} begins neither a file from `keelmq export` nor one from dmpmqmsg",
                lines.number
            ),
        };
        Ok(Self {
            lines,
            is_json,
            is_used: false,
        })
    }

    pub fn next_record(&mut self) -> anyhow::Result<Option<Record>> {
        if !self.is_json {
            return dmpmqmsg::next_record(&mut self.lines);
        }
        if std::mem::replace(&mut self.is_used, true) {
            self.lines.advance()?;
        }
        let Lines { number, text, .. } = &self.lines;
        if text.is_empty() {
            return Ok(None);
        }
        let digest = Sha256::digest(text.trim_ascii()).into();
        let message = put_json::parse_whole(text, id_from(digest, *number))
            .and_then(checked)
            .with_context(|| format!("line {number} is not a message"))?;
        Ok(Some(Record {
            line: *number,
            digest,
            message,
        }))
    }
}

/// An id for a message that has none in its file.
pub fn id_from(digest: [u8; 32], line: u64) -> MessageId {
    MessageId::new(
        SessionId(*digest.first_chunk().expect("a digest has 32 bytes")),
        line,
    )
}

/// Refuses what the broker would, so that it is found before anything is stored.
pub fn checked(message: Received) -> anyhow::Result<Received> {
    message.to_message_with_identity().check()?;
    Ok(message)
}
