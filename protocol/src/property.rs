//! Typed properties. A descriptor holds each value as text, which every client can read, and its
//! extension block names the type of each one that is not text.

use std::collections::BTreeMap;
use std::fmt;

use crate::{Descriptor, Extension, Tag};

/// The value of a property, with one of the types that JMS and IBM MQ have.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs, reason = "each is named after its type in Java")]
pub enum PropertyValue {
    Null,
    Boolean(bool),
    Byte(i8),
    Short(i16),
    Integer(i32),
    Long(i64),
    Float(f32),
    Double(f64),
    String(String),
    Bytes(Vec<u8>),
}

/// The type of a [`PropertyValue`]. The numbers are those of the extension block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is named after its value")]
pub enum PropertyType {
    String = 0,
    Null = 1,
    Boolean = 2,
    Byte = 3,
    Short = 4,
    Integer = 5,
    Long = 6,
    Float = 7,
    Double = 8,
    Bytes = 9,
}

impl PropertyType {
    const ALL: [(Self, &str); 10] = [
        (Self::String, "string"),
        (Self::Null, "null"),
        (Self::Boolean, "boolean"),
        (Self::Byte, "byte"),
        (Self::Short, "short"),
        (Self::Integer, "integer"),
        (Self::Long, "long"),
        (Self::Float, "float"),
        (Self::Double, "double"),
        (Self::Bytes, "bytes"),
    ];

    /// The name that JSON and HTTP use.
    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    /// The type with this [name](Self::name), in either case.
    pub fn named(wanted: &str) -> Option<Self> {
        let found = Self::ALL
            .iter()
            .find(|(_, name)| name.eq_ignore_ascii_case(wanted));
        found.map(|(kind, _)| *kind)
    }

    /// Reads a value as it is displayed. None if the text is no value of this type.
    pub fn parse(self, text: &str) -> Option<PropertyValue> {
        Some(match self {
            Self::String => PropertyValue::String(text.to_owned()),
            Self::Null => PropertyValue::Null,
            Self::Boolean => PropertyValue::Boolean(text.to_ascii_lowercase().parse().ok()?),
            Self::Byte => PropertyValue::Byte(text.parse().ok()?),
            Self::Short => PropertyValue::Short(text.parse().ok()?),
            Self::Integer => PropertyValue::Integer(text.parse().ok()?),
            Self::Long => PropertyValue::Long(text.parse().ok()?),
            Self::Float => PropertyValue::Float(text.parse().ok()?),
            Self::Double => PropertyValue::Double(text.parse().ok()?),
            Self::Bytes => PropertyValue::Bytes(hex::decode(text).ok()?),
        })
    }
}

impl PropertyValue {
    /// Its type.
    pub fn kind(&self) -> PropertyType {
        match self {
            Self::Null => PropertyType::Null,
            Self::Boolean(_) => PropertyType::Boolean,
            Self::Byte(_) => PropertyType::Byte,
            Self::Short(_) => PropertyType::Short,
            Self::Integer(_) => PropertyType::Integer,
            Self::Long(_) => PropertyType::Long,
            Self::Float(_) => PropertyType::Float,
            Self::Double(_) => PropertyType::Double,
            Self::String(_) => PropertyType::String,
            Self::Bytes(_) => PropertyType::Bytes,
        }
    }

    fn into_text(self) -> String {
        match self {
            Self::String(text) => text,
            other => other.to_string(),
        }
    }
}

/// Null is the empty text, and bytes are hexadecimal.
impl fmt::Display for PropertyValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => Ok(()),
            Self::Boolean(value) => value.fmt(f),
            Self::Byte(value) => value.fmt(f),
            Self::Short(value) => value.fmt(f),
            Self::Integer(value) => value.fmt(f),
            Self::Long(value) => value.fmt(f),
            // This form uses an exponent where the other would write hundreds of digits.
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Double(value) => write!(f, "{value:?}"),
            Self::String(text) => text.fmt(f),
            Self::Bytes(bytes) => hex::encode(bytes).fmt(f),
        }
    }
}

macro_rules! conversions {
    ($($type:ty => $variant:ident,)*) => {$(
        impl From<$type> for PropertyValue {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

conversions! {
    bool => Boolean,
    i8 => Byte,
    i16 => Short,
    i32 => Integer,
    i64 => Long,
    f32 => Float,
    f64 => Double,
    String => String,
    &str => String,
    Vec<u8> => Bytes,
}

/// A message's properties, with their types.
#[derive(Debug)]
pub struct Properties<'a> {
    texts: &'a BTreeMap<String, String>,
    /// In the order of the names.
    types: Vec<(&'a [u8], PropertyType)>,
}

impl<'a> Properties<'a> {
    /// Joins the two halves. A type that this version does not know is read as text.
    pub fn new(texts: &'a BTreeMap<String, String>, extension: &'a Extension) -> Self {
        let mut rest = extension.get(Tag::PROPERTY_TYPES).unwrap_or_default();
        let mut types = Vec::new();
        while let Some((&[number, low, high], after)) = rest.split_first_chunk()
            && let Some((name, after)) =
                after.split_at_checked(u16::from_le_bytes([low, high]).into())
        {
            if let Some((kind, _)) = PropertyType::ALL.get(usize::from(number)) {
                types.push((name, *kind));
            }
            rest = after;
        }
        Self { texts, types }
    }

    /// The value as text, and its type.
    pub fn get_text(&self, name: &str) -> Option<(&'a str, PropertyType)> {
        let text = self.texts.get(name)?;
        let index = self
            .types
            .binary_search_by_key(&name.as_bytes(), |(name, _)| name);
        let kind = index.map_or(PropertyType::String, |index| self.types[index].1);
        Some((text, kind))
    }

    /// A text that is no value of its type stays text.
    pub fn get(&self, name: &str) -> Option<PropertyValue> {
        let (text, kind) = self.get_text(name)?;
        Some(kind.parse(text).unwrap_or_else(|| text.into()))
    }

    /// In the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&'a str, PropertyValue)> {
        let names = self.texts.keys();
        names.filter_map(|name| Some((name.as_str(), self.get(name)?)))
    }
}

impl Descriptor {
    /// The properties with their types.
    pub fn typed_properties(&self) -> Properties<'_> {
        Properties::new(&self.properties, &self.extension)
    }

    /// Adds or replaces properties.
    pub fn set_properties(&mut self, new: impl IntoIterator<Item = (String, PropertyValue)>) {
        let known = self.typed_properties().types.into_iter();
        let mut types: BTreeMap<Vec<u8>, PropertyType> =
            known.map(|(name, kind)| (name.to_vec(), kind)).collect();
        for (name, value) in new {
            match value.kind() {
                PropertyType::String => types.remove(name.as_bytes()),
                kind => types.insert(name.as_bytes().to_vec(), kind),
            };
            self.properties.insert(name, value.into_text());
        }
        if types.is_empty() {
            return self.extension.remove(Tag::PROPERTY_TYPES);
        }
        let mut entry = Vec::new();
        for (name, kind) in types {
            entry.push(kind as u8);
            // A name that does not fit makes the descriptor too large.
            entry.extend_from_slice(&(name.len() as u16).to_le_bytes());
            entry.extend_from_slice(&name);
        }
        self.extension.set(Tag::PROPERTY_TYPES, &entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_keeps_its_exact_value() {
        let values: [PropertyValue; 10] = [
            PropertyValue::Null,
            true.into(),
            i8::MIN.into(),
            i16::MIN.into(),
            i32::MIN.into(),
            i64::MIN.into(),
            0.1f32.into(),
            f64::MIN_POSITIVE.into(),
            "7".into(),
            vec![0, 255].into(),
        ];
        let mut descriptor = Descriptor::default();
        let names = (0..).map(|number: u8| number.to_string());
        descriptor.set_properties(names.zip(values.clone()));
        let properties = descriptor.typed_properties();
        assert!(properties.iter().map(|(_, value)| value).eq(values));
        assert_eq!(descriptor.properties["6"], "0.1");
    }

    #[test]
    fn text_in_place_of_the_last_typed_value_makes_the_message_plain_again() {
        let mut descriptor = Descriptor::default();
        descriptor.set_properties([("n".to_owned(), 5.into())]);
        assert!(!descriptor.extension.is_empty());
        descriptor.set_properties([("n".to_owned(), "5".into())]);
        assert!(descriptor.extension.is_empty());
    }
}
