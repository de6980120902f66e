//! Reads CAPEXPRY. IBM MQ also accepts it inside CUSTOM, and that form takes precedence over the attribute.

use std::time::Duration;

use crate::objects::Attributes;

/// None leaves it to the topic above, and `Some(None)` is no limit.
pub(super) fn parse(attributes: &Attributes) -> Option<Option<Duration>> {
    in_custom(attributes.text("CUSTOM"))
        .and_then(parse_value)
        .or_else(|| parse_value(&attributes.get("CAPEXPRY")?.to_string()))
        .flatten()
}

/// Whether all that a CUSTOM says is a valid CAPEXPRY.
pub fn is_only_expiry_cap(custom: &str) -> bool {
    custom.matches('(').count() == 1 && in_custom(custom).and_then(parse_value).is_some()
}

fn in_custom(custom: &str) -> Option<&str> {
    custom.split(')').find_map(|setting| {
        let (name, value) = setting.split_once('(')?;
        name.trim()
            .eq_ignore_ascii_case("CAPEXPRY")
            .then_some(value)
    })
}

/// The outer None is a value that is not valid.
fn parse_value(text: &str) -> Option<Option<Option<Duration>>> {
    Some(match text.trim().to_ascii_uppercase().as_str() {
        "ASPARENT" => None,
        "NOLIMIT" => Some(None),
        tenths => {
            let tenths: u32 = tenths.parse().ok().filter(|tenths| *tenths > 0)?;
            Some(Some(Duration::from_millis(100) * tenths))
        }
    })
}
