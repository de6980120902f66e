//! Reads a password from a file, standard input or a prompt.

use std::io::{BufRead, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use keelmq_protocol::decode_text;
use keelmq_protocol::limits::MAX_PASSWORD;

use super::common::print_notice;

/// The first line of the file or of standard input. On a terminal it asks.
pub fn read_password(file: Option<&Path>, prompt: &str) -> anyhow::Result<String> {
    let source: Box<dyn Read> = match file.filter(|path| path.as_os_str() != "-") {
        Some(path) => Box::new(
            std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?,
        ),
        None if std::io::stdin().is_terminal() => {
            Box::new(std::io::Cursor::new(rpassword::prompt_password(prompt)?))
        }
        None => Box::new(std::io::stdin()),
    };
    let line = std::io::BufReader::new(decode_text(source).take(2 * MAX_PASSWORD as u64))
        .lines()
        .next()
        .transpose()
        .context("the password, on line 1, is not UTF-8 text")?;
    let password = line.unwrap_or_default();
    ensure!(
        (1..=MAX_PASSWORD).contains(&password.len()),
        "the first line must be the password, of 1 to {MAX_PASSWORD} bytes"
    );
    if let Some(file) = file.filter(|_| password.ends_with([' ', '\t'])) {
        print_notice(format_args!(
            "The password in {} ends in a space, which counts as a part of it.",
            file.display()
        ));
    }
    Ok(password)
}
