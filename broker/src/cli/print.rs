//! How `get` and `browse` print a message.

use std::io::Write;

use keelmq_client::{Browsed, DeadLetter, Received};
use keelmq_protocol::one_line;

use crate::describe::dead_letter_time;

/// A terminal gets this many bytes of a long text, and a quarter as many of binary data.
const SHOWN_BYTES: usize = 1024;
const BYTES_PER_ROW: usize = 16;

/// One line on why a message is a dead letter.
pub fn explain(message: &Received, letter: &DeadLetter) -> String {
    let time = jiff::Timestamp::try_from(dead_letter_time(letter)).unwrap_or(jiff::Timestamp::MAX);
    let DeadLetter {
        cause,
        intended,
        by_qmgr,
        by,
        ..
    } = letter;
    let expired = if message.is_expired() {
        " has expired. It"
    } else {
        ""
    };
    one_line(&format!(
        "Dead letter {}{expired} was meant for {intended}. {by} on {by_qmgr} could not deliver it at {time:.0}, because of {cause}",
        message.id()
    ))
}

/// Prints a body and a newline. A terminal gets binary data in hexadecimal, and control characters escaped, so that it
/// shows and never obeys them.
pub fn body(out: &mut impl Write, body: &[u8], is_terminal: bool) -> std::io::Result<()> {
    match as_text(body) {
        _ if !is_terminal => out.write_all(body).and_then(|()| writeln!(out)),
        Some(text) => escaped(out, text),
        None => hexadecimal(out, body),
    }
}

/// Prints the start of a body for a terminal, and says how much is left out.
pub fn start_of_body(out: &mut impl Write, message: &Received) -> std::io::Result<()> {
    let body = message.body();
    let shown = match as_text(body) {
        Some(text) => {
            let start = &text[..text.floor_char_boundary(SHOWN_BYTES)];
            escaped(out, start).map(|()| start.len())?
        }
        None => {
            let start = &body[..body.len().min(SHOWN_BYTES / 4)];
            hexadecimal(out, start).map(|()| start.len())?
        }
    };
    if shown < body.len() {
        writeln!(
            out,
            "[{} more bytes. For all, add --full or --msg-id {}]",
            body.len() - shown,
            message.id()
        )?;
    }
    Ok(())
}

fn as_text(body: &[u8]) -> Option<&str> {
    std::str::from_utf8(body)
        .ok()
        .filter(|text| !text.contains('\0'))
}

fn escaped(out: &mut impl Write, text: &str) -> std::io::Result<()> {
    for character in text.chars() {
        if character.is_control() && !"\n\t".contains(character) {
            write!(out, "{}", character.escape_debug())?;
        } else {
            write!(out, "{character}")?;
        }
    }
    writeln!(out)
}

fn hexadecimal(out: &mut impl Write, body: &[u8]) -> std::io::Result<()> {
    for (index, row) in body.chunks(BYTES_PER_ROW).enumerate() {
        let digits: Vec<String> = row.chunks(4).map(hex::encode).collect();
        let visible = |byte: &u8| {
            if (b' '..=b'~').contains(byte) {
                char::from(*byte)
            } else {
                '.'
            }
        };
        let text: String = row.iter().map(visible).collect();
        writeln!(
            out,
            "{:08x}  {:35}  {text}",
            index * BYTES_PER_ROW,
            digits.join(" ")
        )?;
    }
    Ok(())
}

/// The columns have fixed widths, so that a deep queue is printed as it is read.
fn table_row(
    [
        id,
        time,
        priority,
        persistent,
        length,
        backouts,
        standing,
        details,
    ]: [&str; 8],
) -> String {
    let row = format!(
        "{id:48}  {time:20}  {priority:>3}  {persistent:4}  {length:>9}  {backouts:>8}  {standing:8}  {details}"
    );
    row.trim_end().to_owned()
}

pub fn headings() -> String {
    table_row([
        "MSG ID", "PUT TIME", "PRI", "PERS", "BYTES", "BACKOUTS", "STANDING", "DETAILS",
    ])
}

pub fn headers(message: &Browsed) -> String {
    let time = jiff::Timestamp::try_from(message.put_time()).unwrap_or(jiff::Timestamp::MAX);
    let details = [
        ("user", message.user().map(str::to_owned)),
        ("correl_id", message.correl_id().map(ToString::to_string)),
        ("key", message.key().map(str::to_owned)),
        (
            "destination",
            message.destination().map(ToString::to_string),
        ),
        (
            "reason",
            message
                .dead_letter()
                .map(|letter| letter.cause.reason.0.to_string()),
        ),
        (
            "meant_for",
            message
                .dead_letter()
                .map(|letter| letter.intended.to_string()),
        ),
    ];
    let details: Vec<String> = details
        .into_iter()
        .filter_map(|(name, value)| Some(format!("{name}={}", value?)))
        .collect();
    table_row([
        &message.id().to_string(),
        &format!("{time:.0}"),
        &message.priority().to_string(),
        if message.is_persistent() { "yes" } else { "no" },
        &message.body().len().to_string(),
        &message.backout_count().to_string(),
        &format!("{:?}", message.standing()).to_ascii_lowercase(),
        &one_line(&details.join(" ")),
    ])
}

#[cfg(test)]
mod tests {
    use keelmq_protocol::{MessageId, Stamp};

    use super::*;

    fn on_terminal(body: Vec<u8>) -> String {
        let message = Received::from_parts(
            Stamp::new(MessageId([0; 24]), 0),
            Default::default(),
            body.into(),
        );
        let mut out = Vec::new();
        start_of_body(&mut out, &message).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_terminal_gets_binary_data_in_hexadecimal_and_long_text_cut_at_a_character() {
        assert_eq!(
            on_terminal(b"ab\0\xff\x1b".to_vec()),
            format!("00000000  {:35}  ab...\n", "616200ff 1b")
        );
        let shown = on_terminal(format!("a{}", "é".repeat(1000)).into());
        assert!(
            shown.starts_with(&format!("a{}\n[978 more bytes.", "é".repeat(511))),
            "{shown}"
        );
    }
}
