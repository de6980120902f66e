//! Reads the files of IBM's dmpmqmsg and qload: lines of descriptor fields, and then lines of the body.

use std::collections::HashSet;

use anyhow::{Context, bail, ensure};
use keelmq_protocol::Quoted;
use keelmq_protocol::limits::{MAX_BODY, MAX_DESCRIPTOR};
use sha2::{Digest, Sha256};

use super::ibm_headers::{self, Mqmd};
use super::reader::{Lines, Record, checked, id_from};

/// A body, with the headers that IBM MQ keeps at its start.
const MAX_DATA: usize = MAX_BODY as usize + 8 * MAX_DESCRIPTOR;

/// Reads one message. An `A` or `N` line after a body's lines begins the next one. After an empty body, a field that
/// comes again does so.
pub fn next_record(lines: &mut Lines) -> anyhow::Result<Option<Record>> {
    let mut descriptor = Mqmd::default();
    let mut data = None;
    let mut first_line = None;
    let mut fields = HashSet::<Vec<u8>>::new();
    let mut digest = Sha256::new();
    while let Some((kind, rest)) = lines.text.split_first() {
        let kind = kind.to_ascii_uppercase();
        if matches!(kind, b'A' | b'N') {
            let field = rest
                .trim_ascii_start()
                .iter()
                .take(3)
                .map(u8::to_ascii_uppercase)
                .collect();
            if data.is_some() || !fields.insert(field) {
                data.get_or_insert_default();
                break;
            }
        }
        ensure!(
            lines.is_whole || !matches!(kind, b'X' | b'T'),
            "line {} has no line ending, so the file may be cut inside a body. If it is whole, add one",
            lines.number
        );
        if kind != b'*' {
            first_line.get_or_insert(lines.number);
            digest.update(lines.text.trim_ascii_end());
            digest.update(b"\n");
            read_line(kind, rest, &mut descriptor, &mut data)
                .with_context(|| format!("line {} is not valid", lines.number))?;
        }
        let number = lines.number;
        lines.advance()?;
        // IBM's tools end each message with an empty line, which shows that a last one without a body is whole.
        if lines.text.is_empty() && lines.number > number + 1 {
            data.get_or_insert_default();
        }
    }
    let Some(line) = first_line else {
        return Ok(None);
    };
    let data = data.with_context(|| {
        format!("the message at line {line} has no body, so the file is cut short")
    })?;
    let digest = digest.finalize().into();
    let message = ibm_headers::convert(descriptor, data.into(), id_from(digest, line))
        .and_then(checked)
        .with_context(|| format!("the message at line {line} cannot be imported"))?;
    Ok(Some(Record {
        line,
        digest,
        message,
    }))
}

fn read_line(
    kind: u8,
    rest: &[u8],
    descriptor: &mut Mqmd,
    data: &mut Option<Vec<u8>>,
) -> anyhow::Result<()> {
    let content = match rest {
        [] => rest,
        [b' ' | b'\t', content @ ..] => content,
        _ => bail!("a line begins with one of the letters A, N, X, S and T and a blank, or with *"),
    };
    let part = match kind {
        b'A' => return read_field(content.trim_ascii_start(), descriptor),
        b'N' => return Ok(()),
        b'X' => hex_part(content.trim_ascii_start())?,
        b'S' => quoted_part(content.trim_ascii())?,
        b'T' => [content, b"\n"].concat(),
        _ => bail!("a line begins with one of the letters A, N, X, S and T, or with *"),
    };
    let data = data.get_or_insert_default();
    data.extend(part);
    ensure!(
        data.len() <= MAX_DATA,
        "the body is longer than the {MAX_BODY} bytes that one may have"
    );
    Ok(())
}

/// A column of text in angle brackets may follow the digits.
fn hex_part(content: &[u8]) -> anyhow::Result<Vec<u8>> {
    let length = content
        .iter()
        .take_while(|byte| byte.is_ascii_hexdigit())
        .count();
    let (digits, rest) = content.split_at(length);
    ensure!(
        matches!(rest.trim_ascii_start(), [] | [b'<', ..]),
        "it holds something other than hexadecimal digits"
    );
    hex::decode(digits)
        .ok()
        .context("it has an odd number of hexadecimal digits")
}

/// Inside the quotes, `~` makes the next character plain.
fn quoted_part(content: &[u8]) -> anyhow::Result<Vec<u8>> {
    let mut bytes = content
        .strip_prefix(b"\"")
        .context("its text must be in double quotes")?
        .iter();
    let mut part = Vec::new();
    loop {
        match bytes.next() {
            Some(b'"') => break,
            Some(b'~') if matches!(bytes.as_slice(), [b'~' | b'"', ..]) => {
                part.extend(bytes.next())
            }
            Some(byte) => part.push(*byte),
            None => bail!("its quote is never closed"),
        }
    }
    ensure!(
        bytes.as_slice().is_empty(),
        "something follows its closing quote. A quote inside is written ~\""
    );
    Ok(part)
}

fn read_field(content: &[u8], descriptor: &mut Mqmd) -> anyhow::Result<()> {
    let (code, value) = content.split_at_checked(3).context("it names no field")?;
    let code = String::from_utf8_lossy(code).to_ascii_uppercase();
    let text = ibm_headers::text(value);
    let text = text.trim_start();
    let number = || {
        text.parse::<i32>()
            .with_context(|| format!("{code} takes a number, and {} is not one", Quoted(text)))
    };
    let bytes = |length: usize| {
        let bytes = hex::decode(text).ok().filter(|bytes| bytes.len() <= length);
        let mut bytes =
            bytes.with_context(|| format!("{code} takes up to {length} bytes in hexadecimal"))?;
        bytes.resize(length, 0);
        anyhow::Ok(bytes.iter().any(|byte| *byte != 0).then_some(bytes))
    };
    match code.as_str() {
        "RPT" => descriptor.report = number()?,
        "MST" => descriptor.message_type = Some(number()?),
        "EXP" => descriptor.expiry_tenths = number()?.try_into().ok(),
        "FDB" => descriptor.feedback = number()?,
        "ENC" => descriptor.layout.encoding = number()?,
        "CCS" => descriptor.layout.ccsid = number()?,
        "FMT" => descriptor.layout.format = text.to_owned(),
        "PRI" => descriptor.priority = number()?.clamp(0, 9) as u8,
        "PER" => descriptor.is_non_persistent = number()? == 0,
        "MSI" => descriptor.id = bytes(24)?,
        "COI" => descriptor.correl_id = bytes(24)?,
        "BOC" => descriptor.backout_count = number()?.try_into().unwrap_or(0),
        "RTQ" => descriptor.reply_queue = text.to_owned(),
        "RTM" => descriptor.reply_qmgr = text.to_owned(),
        "USR" => descriptor.user = text.to_owned(),
        "ACC" => descriptor.accounting_token = bytes(32)?,
        "AIX" => descriptor.identity_data = ibm_headers::text(&bytes(32)?.unwrap_or_default()),
        "AID" => descriptor.identity_data = text.to_owned(),
        "AOX" => descriptor.origin_data = ibm_headers::text(&bytes(4)?.unwrap_or_default()),
        "AOD" => descriptor.origin_data = text.to_owned(),
        "PAT" => descriptor.application_type = number()?,
        "PAN" => descriptor.application = text.to_owned(),
        "PTD" => descriptor.put_date = text.to_owned(),
        "PTT" => descriptor.put_time = text.to_owned(),
        "GRP" => descriptor.group = bytes(24)?,
        "MSQ" => descriptor.sequence = number()?.try_into().ok(),
        "OFF" => descriptor.offset = number()?,
        "MSF" => descriptor.flags = number()?,
        "VER" | "ORL" => _ = number()?,
        _ => bail!("{} is not a field of a message descriptor", Quoted(&code)),
    }
    Ok(())
}
