//! Splits a selector into tokens.

use keelmq_protocol::Quoted;

use super::SyntaxError;
use super::number::Number;

const KEYWORDS: [&str; 11] = [
    "AND", "OR", "NOT", "BETWEEN", "IN", "LIKE", "ESCAPE", "IS", "NULL", "TRUE", "FALSE",
];
/// A sign comes before any that is a prefix of it.
const SIGNS: [&str; 13] = [
    "<>", "<=", ">=", "<", ">", "=", "+", "-", "*", "/", "(", ")", ",",
];

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Token<'a> {
    /// A keyword in capitals, or a sign.
    Fixed(&'static str),
    Name(&'a str),
    Text(String),
    /// It is read by [`number`], once its sign is known.
    Digits(&'a str),
    End,
}

/// Each token comes with its offset. The last is [`Token::End`].
pub(super) fn tokens(selector: &str) -> Result<Vec<(usize, Token<'_>)>, SyntaxError> {
    let mut tokens = Vec::new();
    let mut rest = selector.trim_start();
    while !rest.is_empty() {
        let offset = selector.len() - rest.len();
        let (token, length) = first_token(rest).map_err(|what| SyntaxError::at(offset, what))?;
        tokens.push((offset, token));
        rest = rest[length..].trim_start();
    }
    tokens.push((selector.len(), Token::End));
    Ok(tokens)
}

/// Returns the token with its length.
fn first_token(text: &str) -> Result<(Token<'_>, usize), String> {
    let is_in_name = |character: char| character.is_alphanumeric() || "_$.".contains(character);
    if text.starts_with('\'') {
        return string(text);
    }
    if text
        .strip_prefix('.')
        .unwrap_or(text)
        .starts_with(|character: char| character.is_ascii_digit())
    {
        let length = length_of_number(text);
        return Ok((Token::Digits(&text[..length]), length));
    }
    if let Some(sign) = SIGNS.into_iter().find(|sign| text.starts_with(sign)) {
        return Ok((Token::Fixed(sign), sign.len()));
    }
    let word = text.split(|c| !is_in_name(c)).next().unwrap_or_default();
    if word.is_empty() || word.starts_with('.') {
        return Err(match text.chars().next().unwrap_or_default() {
            '"' => "a string takes single quotes".to_owned(),
            '!' => "write <> for unequal, and NOT for a negation".to_owned(),
            other => format!("{} has no meaning here", Quoted(&other.to_string())),
        });
    }
    let keyword = KEYWORDS
        .into_iter()
        .find(|keyword| keyword.eq_ignore_ascii_case(word));
    Ok((keyword.map_or(Token::Name(word), Token::Fixed), word.len()))
}

fn string(text: &str) -> Result<(Token<'_>, usize), String> {
    let mut value = String::new();
    let mut rest = &text[1..];
    loop {
        let (part, after) = rest
            .split_once('\'')
            .ok_or("this string has no closing quote")?;
        value.push_str(part);
        let Some(after_doubled) = after.strip_prefix('\'') else {
            return Ok((Token::Text(value), text.len() - after.len()));
        };
        value.push('\'');
        rest = after_doubled;
    }
}

fn hexadecimal_digits(literal: &str) -> Option<&str> {
    literal.strip_prefix("0x").or(literal.strip_prefix("0X"))
}

fn length_of_number(text: &str) -> usize {
    let is_decimal = hexadecimal_digits(text).is_none();
    let mut previous = 0;
    let is_in_number = |byte: &u8| {
        let is_exponent_sign = is_decimal && b"+-".contains(byte) && b"eE".contains(&previous);
        previous = *byte;
        byte.is_ascii_alphanumeric() || *byte == b'.' || is_exponent_sign
    };
    text.bytes().take_while(is_in_number).count()
}

/// Reads a Java literal. None if it is malformed or out of range.
pub(super) fn number(literal: &str, is_negative: bool) -> Option<Number> {
    let hexadecimal = hexadecimal_digits(literal);
    if hexadecimal.is_none() && literal.contains(['.', 'e', 'E', 'f', 'F', 'd', 'D']) {
        let number = match literal.strip_suffix(['f', 'F']) {
            Some(digits) => Number::Float(digits.parse().ok().filter(|x: &f32| x.is_finite())?),
            None => {
                let digits = literal.strip_suffix(['d', 'D']).unwrap_or(literal);
                Number::Double(digits.parse().ok().filter(|x: &f64| x.is_finite())?)
            }
        };
        return Some(if is_negative {
            number.negative()
        } else {
            number
        });
    }
    let (digits, radix) = match hexadecimal {
        Some(digits) => (digits, 16),
        None if literal.starts_with('0') => (literal, 8),
        None => (literal, 10),
    };
    let long = digits.strip_suffix(['l', 'L']);
    let magnitude = i128::from_str_radix(long.unwrap_or(digits), radix).ok()?;
    let value = i64::try_from(if is_negative { -magnitude } else { magnitude }).ok()?;
    Some(match long {
        Some(_) => Number::Long(value),
        None => Number::integer(value),
    })
}
