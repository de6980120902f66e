//! Typed properties as JSON. JSON has one type of number and no bytes, so a second object names the other types.

use std::collections::BTreeMap;

use keelmq_protocol::{Properties, PropertyType, PropertyValue, Quoted};
use serde_json::{Map, Value, json};

/// A whole number is an integer if it fits, because JMS can read an integer as a long, and not a long as an integer.
pub fn value_of(json: &Value) -> Result<PropertyValue, &'static str> {
    Ok(match json {
        Value::Null => PropertyValue::Null,
        Value::Bool(value) => (*value).into(),
        Value::String(text) => text.as_str().into(),
        Value::Number(number) => match (number.as_i64(), number.as_f64()) {
            (Some(long), _) => i32::try_from(long).map_or(long.into(), Into::into),
            (None, Some(double)) if number.is_f64() => double.into(),
            _ => return Err("the number is too large for a long"),
        },
        Value::Array(_) | Value::Object(_) => {
            return Err("a property cannot be a list or an object");
        }
    })
}

/// Returns the values, and the types of those that JSON alone would not bring back.
pub fn to_json(properties: &Properties) -> (Map<String, Value>, Map<String, Value>) {
    let mut values = Map::new();
    let mut types = Map::new();
    for (name, value) in properties.iter() {
        let text = value.to_string();
        let json = match value.kind() {
            PropertyType::Null => Value::Null,
            PropertyType::String | PropertyType::Bytes => json!(text),
            // An infinity and NaN are no JSON, and stay text.
            _ => text.parse().unwrap_or(json!(text)),
        };
        if value_of(&json).map(|read| read.kind()) != Ok(value.kind()) {
            types.insert(name.to_owned(), json!(value.kind().name()));
        }
        values.insert(name.to_owned(), json);
    }
    (values, types)
}

/// Reads what [`to_json`] wrote.
pub fn from_json(
    values: Map<String, Value>,
    types: &BTreeMap<String, String>,
) -> Result<Vec<(String, PropertyValue)>, String> {
    let read = |(name, json): (String, Value)| {
        let value = match types.get(&name) {
            None => value_of(&json),
            Some(kind) => {
                let text = json
                    .as_str()
                    .map_or_else(|| json.to_string(), str::to_owned);
                let value = PropertyType::named(kind).and_then(|kind| kind.parse(&text));
                value.ok_or("it is not a value of the type in property_types")
            }
        };
        match value {
            Ok(value) => Ok((name, value)),
            Err(why) => Err(format!(
                "the property {} is not valid: {why}",
                Quoted(&name)
            )),
        }
    };
    values.into_iter().map(read).collect()
}
