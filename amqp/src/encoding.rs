//! The one place that calls the AMQP codec, and the checks that must come first.
//!
//! The decoder recurses, and trusts the counts that it reads: a few kilobytes of nested lists would overflow
//! its stack, and six bytes could make it reserve 256 MiB. So every value is first walked without recursion.
//!
//! Invariant: the decoder starts to read a value only where the walk found one. It loses its place in any array
//! that is empty, or whose values are described, compound or of no length, so it gets a null in place of those.
//! The broker uses no such array, and a message keeps the bytes that it came with.

use std::borrow::Cow;
use std::ops::Range;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::types::definitions::AmqpError;
use crate::{Error, error};

const MAX_DEPTH: usize = 32;
/// The most values inside one value. Each takes far more memory than its one byte.
const MAX_VALUES: usize = 16_384;

pub(crate) const DESCRIBED: u8 = 0x00;
pub(crate) const NULL: u8 = 0x40;

pub(crate) fn malformed(what: impl std::fmt::Display) -> Error {
    error(
        AmqpError::DecodeError,
        format!("The input is not valid AMQP: {what}."),
    )
}

pub(crate) fn cut_short() -> Error {
    malformed("a value ends too early")
}

/// Reads the number of `width` bytes at the start.
fn number(bytes: &[u8], width: usize) -> Result<usize, Error> {
    let digits = bytes.get(..width).ok_or_else(cut_short)?;
    Ok(digits
        .iter()
        .fold(0, |sum, byte| sum << 8 | usize::from(*byte)))
}

/// For the value that follows a format code: the width of its size field, and the bytes after that field.
pub(crate) fn size_of_value(code: u8, bytes: &[u8]) -> Result<(usize, usize), Error> {
    let width = match code >> 4 {
        0x4 => return Ok((0, 0)),
        fixed @ 0x5..=0x9 => return Ok((0, 1 << (fixed - 0x5))),
        0xa | 0xc | 0xe => 1,
        0xb | 0xd | 0xf => 4,
        _ => return Err(malformed(format_args!("{code:#04x} is no format code"))),
    };
    Ok((width, number(bytes, width)?))
}

/// The length of a descriptor, which is a number or a symbol.
pub(crate) fn length_of_descriptor(bytes: &[u8]) -> Result<usize, Error> {
    let (&code, rest) = bytes.split_first().ok_or_else(cut_short)?;
    if !matches!(code, 0x44 | 0x53 | 0x80 | 0xa3 | 0xb3) {
        return Err(malformed("a descriptor is neither a number nor a symbol"));
    }
    let (width, size) = size_of_value(code, rest)?;
    if width + size > rest.len() {
        return Err(cut_short());
    }
    Ok(1 + width + size)
}

/// A list, a map or an array that the walk is inside.
#[derive(Clone, Copy, Default)]
struct Level {
    end: usize,
    values_left: usize,
    /// The format code that all values of an array share.
    shared_code: Option<u8>,
    /// How many descriptors lead up to it, and to the levels around it.
    descriptors: usize,
}

/// Skips any descriptors, and returns the format code with the number of descriptors.
fn constructor(bytes: &[u8], offset: &mut usize) -> Result<(u8, usize), Error> {
    for descriptors in 0..MAX_DEPTH {
        let code = *bytes.get(*offset).ok_or_else(cut_short)?;
        *offset += 1;
        if code != DESCRIBED {
            return Ok((code, descriptors));
        }
        *offset += length_of_descriptor(&bytes[*offset..])?;
    }
    Err(too_deep())
}

fn too_deep() -> Error {
    malformed(format_args!("values are nested more than {MAX_DEPTH} deep"))
}

/// Returns the length of the first value, if its sizes, counts and depth are sound.
/// The arrays that the decoder must not see are added to `hidden`.
fn check(bytes: &[u8], hidden: &mut Vec<Range<usize>>) -> Result<usize, Error> {
    let mut levels = [Level::default(); MAX_DEPTH + 1];
    levels[0] = Level {
        end: bytes.len(),
        values_left: 1,
        ..Level::default()
    };
    let mut depth = 0;
    let mut offset = 0;
    let mut values = 0;
    loop {
        let level = &mut levels[depth];
        if level.values_left == 0 {
            if depth == 0 {
                return Ok(offset);
            } else if offset != level.end {
                return Err(malformed(
                    "the size of a list, map or array does not fit its contents",
                ));
            }
            depth -= 1;
            continue;
        }
        level.values_left -= 1;
        let inside = &bytes[..level.end];
        let (code, descriptors) = match level.shared_code {
            Some(code) => (code, 0),
            None => constructor(inside, &mut offset)?,
        };
        let (width, size) = size_of_value(code, &inside[offset..])?;
        offset += width;
        let inside = inside.get(..offset + size).ok_or_else(cut_short)?;
        if code < 0xc0 {
            offset += size;
            continue;
        }
        let mut inner = Level {
            end: inside.len(),
            values_left: number(&inside[offset..], width)?,
            shared_code: None,
            descriptors: level.descriptors + descriptors,
        };
        offset += width;
        if code >= 0xe0 {
            inner.shared_code = inside.get(offset).copied();
            if inner.values_left == 0 || !matches!(inner.shared_code, Some(0x50..0xc0)) {
                hidden.push(offset - 2 * width - 1..inner.end);
                offset = inner.end;
                continue;
            }
            offset += 1;
        } else if matches!(code, 0xc1 | 0xd1) && inner.values_left % 2 == 1 {
            return Err(malformed("a map has a key without a value"));
        }
        values += inner.values_left;
        if values > MAX_VALUES {
            return Err(malformed(format_args!(
                "it holds more than {MAX_VALUES} values"
            )));
        }
        depth += 1;
        if depth + inner.descriptors > MAX_DEPTH {
            return Err(too_deep());
        }
        levels[depth] = inner;
    }
}

/// Replaces each hidden array with a null. The sizes around it need no change, because the decoder goes by counts.
fn with_nulls<'a>(bytes: &'a [u8], hidden: &[Range<usize>]) -> Cow<'a, [u8]> {
    if hidden.is_empty() {
        return bytes.into();
    }
    let mut copy = Vec::new();
    let mut start = 0;
    for range in hidden {
        copy.extend_from_slice(&bytes[start..range.start]);
        copy.push(NULL);
        start = range.end;
    }
    copy.extend_from_slice(&bytes[start..]);
    copy.into()
}

/// Reads the first value, and returns it with its length.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, usize), Error> {
    let mut hidden = Vec::new();
    let length = check(bytes, &mut hidden)?;
    let value = serde_amqp::from_slice(&with_nulls(&bytes[..length], &hidden)).map_err(|why| {
        // The decoder's text can quote the input.
        let text = why.to_string();
        malformed(keelmq_protocol::one_line(&text))
    })?;
    Ok((value, length))
}

/// Appends a value to `out`.
pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) {
    let mut serializer = serde_amqp::ser::Serializer::new(out);
    value
        .serialize(&mut serializer)
        .expect("the broker's own values encode");
}

#[cfg(test)]
mod tests {
    use serde_amqp::Value;

    use super::*;

    fn refusal(bytes: &[u8]) -> String {
        decode::<Value>(bytes).unwrap_err().description.unwrap()
    }

    #[test]
    fn deep_nesting_is_refused_without_recursion() {
        let mut lists = vec![NULL];
        for _ in 0..2000 {
            let size = (lists.len() as u32 + 4).to_be_bytes();
            lists = [&[0xd0], &size[..], &[0, 0, 0, 1], &lists].concat();
        }
        assert!(refusal(&lists).contains("nested"));
        assert!(refusal(&[DESCRIBED, 0x44].repeat(5000)).contains("nested"));
    }

    const SIMPLE_CODES: &[u8] = b"\x40\x41\x42\x43\x44\x45\x50\x51\x52\x53\x54\x55\x56\x60\x61\x70\x71\x72\x73\x74\x80\x81\x82\x83\x84\x94\x98\xa0\xa1\xa3\xb0\xb1\xb3";

    fn random_constructor(random: &mut fastrand::Rng, depth: u8) -> (Vec<u8>, u8) {
        let codes = if random.u8(..4) > depth {
            &[0xc0, 0xc1, 0xd0, 0xd1, 0xe0, 0xf0]
        } else {
            SIMPLE_CODES
        };
        let code = codes[random.usize(..codes.len())];
        let descriptors = [DESCRIBED, 0x53, 1].repeat(random.usize(..8).saturating_sub(5));
        ([descriptors, vec![code]].concat(), code)
    }

    /// What follows a format code. None if it is too long for the code's size field.
    fn random_contents(random: &mut fastrand::Rng, code: u8, depth: u8) -> Option<Vec<u8>> {
        let (width, fixed) = size_of_value(code, &[0; 4]).unwrap();
        if width == 0 {
            return Some(vec![0; fixed]);
        }
        let field = |number: usize| (number as u32).to_be_bytes()[4 - width..].to_vec();
        let count = random.usize(..3) * if code & 0xef == 0xc1 { 2 } else { 1 };
        let mut contents = if code < 0xc0 {
            vec![b'a'; count]
        } else {
            field(count)
        };
        let mut inner = 0;
        for index in (0..count.max(usize::from(code >= 0xe0))).filter(|_| code >= 0xc0) {
            if code < 0xe0 || index == 0 {
                let (constructor, next) = random_constructor(random, depth + 1);
                contents.extend(constructor);
                inner = next;
            }
            if index < count {
                contents.extend(random_contents(random, inner, depth + 1)?);
            }
        }
        (width == 4 || contents.len() < 256).then(|| [field(contents.len()), contents].concat())
    }

    #[test]
    fn the_decoder_keeps_its_place_in_any_valid_value() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let (constructor, code) = random_constructor(&mut random, 0);
            let Some(contents) = random_contents(&mut random, code, 0) else {
                continue;
            };
            let values = [&constructor[..], &contents, b"\xa1\x03end"].concat();
            let size = (values.len() as u32 + 4).to_be_bytes();
            let list = [&[0xd0], &size[..], &[0, 0, 0, 2], &values].concat();
            let decoded = decode::<Vec<Value>>(&list).map(|(values, _)| values[1].clone());
            assert_eq!(decoded, Ok(Value::from("end")), "{values:02x?}");
        }
    }

    #[test]
    fn false_sizes_and_counts_are_refused_before_memory_is_reserved() {
        assert!(refusal(&[0xb0, 0x10, 0, 0, 0, 1]).contains("too early"));
        assert!(refusal(&[0xf0, 0, 0, 0, 5, 0xff, 0xff, 0xff, 0xff, 0x50]).contains("more than"));
        assert!(refusal(&[0xc0, 0]).contains("too early"));
        assert!(refusal(&[0xc1, 2, 1, NULL]).contains("without a value"));
        assert!(refusal(&[0xc0, 3, 1, NULL, NULL]).contains("does not fit"));
    }
}
