//! The sections of a message. Those before the body are decoded, and the body never is.
//!
//! Invariant: [`Wrapping`] and the body together are the message as it arrived, without its header and its
//! delivery annotations. Those two belong to one hop.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::encoding::{DESCRIBED, NULL, cut_short, length_of_descriptor, malformed, size_of_value};
use crate::types::definitions::AmqpError;
use crate::types::messaging::{Header, MessageAnnotations, Properties};
use crate::types::primitives::{OrderedMap, Value};
use crate::{Descriptor, Error, decode, encode, error};

/// The most that the sections before the body may take, and the most that a footer may.
const MAX_HEAD: usize = 64 << 10;

/// The kinds of section, in the order in which a message has them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Header,
    DeliveryAnnotations,
    Annotations,
    Properties,
    ApplicationProperties,
    Data,
    Sequence,
    Value,
    Footer,
}

impl Kind {
    const FIRST_CODE: u64 = 0x70;
    const ALL: [(Self, &str); 9] = [
        (Self::Header, "amqp:header:list"),
        (Self::DeliveryAnnotations, "amqp:delivery-annotations:map"),
        (Self::Annotations, "amqp:message-annotations:map"),
        (Self::Properties, "amqp:properties:list"),
        (
            Self::ApplicationProperties,
            "amqp:application-properties:map",
        ),
        (Self::Data, "amqp:data:binary"),
        (Self::Sequence, "amqp:amqp-sequence:list"),
        (Self::Value, "amqp:amqp-value:*"),
        (Self::Footer, "amqp:footer:map"),
    ];

    /// `bytes` is one whole descriptor.
    fn of(bytes: &[u8]) -> Option<Self> {
        let code = match *bytes {
            [0x53, code] => code.into(),
            [0x80, ref code @ ..] => u64::from_be_bytes(code.try_into().ok()?),
            [0xa3, _, ref name @ ..] | [0xb3, _, _, _, _, ref name @ ..] => {
                let found = Self::ALL.iter().find(|(_, known)| known.as_bytes() == name);
                return Some(found?.0);
            }
            _ => return None,
        };
        let index = usize::try_from(code.checked_sub(Self::FIRST_CODE)?).ok()?;
        Some(Self::ALL.get(index)?.0)
    }

    fn is_body(self) -> bool {
        matches!(self, Self::Data | Self::Sequence | Self::Value)
    }
}

/// The start of a section. Its contents need not have arrived.
#[derive(Debug, Clone, Copy)]
struct Section {
    kind: Kind,
    /// Where its value starts, and that value's first byte.
    value_start: usize,
    code: u8,
    /// Its length without its contents, and then its whole length.
    prefix: usize,
    length: usize,
}

impl Section {
    fn at(bytes: &[u8]) -> Result<Self, Error> {
        let Some((&DESCRIBED, rest)) = bytes.split_first() else {
            return Err(malformed("a message holds something other than sections"));
        };
        let value_start = 1 + length_of_descriptor(rest)?;
        let kind = Kind::of(&bytes[1..value_start])
            .ok_or_else(|| malformed("a message has an unknown section"))?;
        let code = *bytes.get(value_start).ok_or_else(cut_short)?;
        let mut offset = value_start;
        while bytes.get(offset) == Some(&DESCRIBED) {
            offset += 1 + length_of_descriptor(&bytes[offset + 1..])?;
        }
        let (&innermost, rest) = bytes[offset..].split_first().ok_or_else(cut_short)?;
        let (width, size) = size_of_value(innermost, rest)?;
        let prefix = offset + 1 + width;
        Ok(Self {
            kind,
            value_start,
            code,
            prefix,
            length: prefix + size,
        })
    }

    fn is_text(self) -> bool {
        self.kind == Kind::Value && matches!(self.code, 0xa1 | 0xb1)
    }

    /// Whether its contents are plain bytes or text, which any protocol can use.
    fn has_payload(self) -> bool {
        self.is_text()
            || (matches!(self.kind, Kind::Data | Kind::Value)
                && matches!(self.code, NULL | 0xa0 | 0xb0))
    }
}

fn is_one_footer(bytes: &[u8]) -> bool {
    Section::at(bytes)
        .is_ok_and(|section| section.kind == Kind::Footer && section.length == bytes.len())
}

/// Whether the bytes can begin an encoded body.
pub fn starts_with_body(bytes: &[u8]) -> bool {
    Section::at(bytes).is_ok_and(|section| section.kind.is_body())
}

/// The `x-opt-jms-msg-type` of an encoded body, if it is that of a `MapMessage` or a `StreamMessage`.
pub fn jms_type_of(bytes: &[u8]) -> Option<i8> {
    const MAP: i8 = 2;
    const STREAM: i8 = 4;
    let section = Section::at(bytes).ok()?;
    match (section.kind, section.code) {
        (Kind::Value, 0xc1 | 0xd1) => Some(MAP),
        (Kind::Sequence, _) => Some(STREAM),
        _ => None,
    }
}

/// The sections before the body.
#[derive(Debug, Default)]
#[allow(missing_docs, reason = "each is named after its section")]
pub struct Head {
    pub header: Header,
    pub annotations: MessageAnnotations,
    pub properties: Properties,
    pub application_properties: OrderedMap<String, Value>,
    /// Whether the body is one string.
    pub has_text: bool,
}

/// What lies around a body.
#[derive(Debug, Default, Clone, Copy)]
pub struct Wrapping<'a> {
    /// The annotations, the properties and the application properties.
    head: &'a [u8],
    /// The start of the section whose contents the body is. It is empty if the body holds whole sections.
    pub prefix: &'a [u8],
    /// It follows the body.
    pub footer: &'a [u8],
}

impl<'a> Wrapping<'a> {
    /// The form in which it is stored: the lengths of the first two parts, of four bytes each, and then all three.
    fn to_stored(self) -> Vec<u8> {
        let lengths = [self.head, self.prefix].map(|part| (part.len() as u32).to_le_bytes());
        [
            &lengths[0],
            &lengths[1],
            self.head,
            self.prefix,
            self.footer,
        ]
        .concat()
    }

    /// Any client can store any bytes, so this returns None unless they fit a body of this length.
    pub fn from_stored(mut bytes: &'a [u8], length: usize, is_encoded: bool) -> Option<Self> {
        let head_length = bytes.try_get_u32_le().ok()? as usize;
        let prefix_length = bytes.try_get_u32_le().ok()? as usize;
        let (head, rest) = bytes.split_at_checked(head_length)?;
        let (prefix, footer) = rest.split_at_checked(prefix_length)?;
        let fits = if prefix.is_empty() {
            is_encoded || length == 0
        } else {
            let section = Section::at(prefix).ok()?;
            let declared = section.length - section.prefix;
            section.has_payload()
                && section.prefix == prefix.len()
                && (declared == length || (is_encoded && declared < length))
        };
        (fits && (footer.is_empty() || is_one_footer(footer))).then_some(Self {
            head,
            prefix,
            footer,
        })
    }

    /// Appends the sections before the body. `correct` may change the properties, and returns whether it has.
    ///
    /// Returns None, with `out` in any state, if they are malformed.
    pub fn write_head(
        &self,
        out: &mut Vec<u8>,
        mut correct: impl FnMut(&mut Properties) -> bool,
    ) -> Option<()> {
        let mut rest = self.head;
        let mut last = Kind::DeliveryAnnotations;
        while !rest.is_empty() {
            let section = Section::at(rest).ok()?;
            if section.kind <= last || section.kind > Kind::ApplicationProperties {
                return None;
            }
            last = section.kind;
            let (bytes, after) = rest.split_at_checked(section.length)?;
            rest = after;
            if section.kind == Kind::Properties {
                let (mut properties, _) = decode(bytes).ok()?;
                if correct(&mut properties) {
                    encode(&properties, out);
                    continue;
                }
            }
            out.extend_from_slice(bytes);
        }
        Some(())
    }
}

/// Appends the start of a data section whose contents follow.
pub fn write_data_prefix(out: &mut Vec<u8>, length: u32) {
    out.extend([DESCRIBED, 0x53, 0x75, 0xb0]);
    out.put_u32(length);
}

/// Reads one message, which may be too long to hold at once.
#[derive(Debug)]
pub struct Reader {
    /// What has arrived behind the prefix, and is not yet taken.
    buffer: BytesMut,
    taken: usize,
    head: BytesMut,
    prefix: BytesMut,
    footer: BytesMut,
    /// The length that the prefix declares. None if the body is whole sections.
    declared: Option<usize>,
}

/// The end of a message.
#[derive(Debug)]
pub struct Rest {
    /// All of the body that [`Reader::take_part`] has not given.
    pub body: Bytes,
    /// What [`Wrapping::from_stored`] reads.
    pub wrapping: Vec<u8>,
    /// Whether the body is anything but one run of bytes or text.
    pub is_encoded: bool,
}

impl Reader {
    /// `buffer` must hold the whole message, or much more than the sections before its body.
    pub fn begin(mut buffer: BytesMut) -> Result<(Self, Head), Error> {
        if buffer.is_empty() {
            // Proton sends such a transfer after a reconnect, for each message that had no outcome.
            return Err(malformed("a message has no bytes"));
        }
        let (mut head, kept) = read_head(&buffer)?;
        let kept = buffer.split_to(kept.end).split_off(kept.start);
        // The rhea client writes the footer before the body.
        let footer = match Section::at(&buffer) {
            Ok(section)
                if section.kind == Kind::Footer && section.length <= buffer.len().min(MAX_HEAD) =>
            {
                buffer.split_to(section.length)
            }
            _ => BytesMut::new(),
        };
        let first = if buffer.is_empty() {
            None
        } else {
            Some(Section::at(&buffer)?)
        };
        let (prefix, declared) = match first {
            Some(section) if section.kind.is_body() => {
                let rest = buffer.get(section.length..).unwrap_or_default();
                let has_other_body = starts_with_body(rest);
                if section.has_payload() && !has_other_body {
                    head.has_text = section.is_text();
                    (section.prefix, Some(section.length - section.prefix))
                } else {
                    (0, None)
                }
            }
            Some(_) => return Err(malformed("a message's sections are out of order")),
            None => (0, Some(0)),
        };
        let prefix = buffer.split_to(prefix);
        Ok((
            Self {
                buffer,
                taken: 0,
                head: kept,
                prefix,
                footer,
                declared,
            },
            head,
        ))
    }

    /// Adds the next bytes of the message.
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The bytes that it holds.
    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// The next `length` bytes of the body, if so many have arrived that they cannot be part of a footer.
    pub fn take_part(&mut self, length: usize) -> Option<Bytes> {
        (self.buffer.len() >= length + MAX_HEAD).then(|| {
            self.taken += length;
            self.buffer.split_to(length).freeze()
        })
    }

    /// Call this once the whole message has arrived.
    pub fn finish(mut self) -> Result<Rest, Error> {
        let mut is_encoded = true;
        if let Some(declared) = self.declared {
            let surplus = (self.taken + self.buffer.len())
                .checked_sub(declared)
                .ok_or_else(cut_short)?;
            let end = self.buffer.len().checked_sub(surplus);
            if let Some(end) = end.filter(|end| surplus == 0 || is_one_footer(&self.buffer[*end..]))
            {
                if surplus > 0 {
                    self.footer = self.buffer.split_off(end);
                }
                is_encoded = false;
            } else if let Some(end) = end {
                check_body_sections(&self.buffer[end..])?;
            }
        } else if self.taken == 0 {
            check_body_sections(&self.buffer)?;
        }
        let wrapping = Wrapping {
            head: &self.head,
            prefix: &self.prefix,
            footer: &self.footer,
        };
        Ok(Rest {
            wrapping: wrapping.to_stored(),
            body: self.buffer.freeze(),
            is_encoded,
        })
    }
}

/// Decodes the sections before the body, and says where those that are kept lie.
fn read_head(bytes: &[u8]) -> Result<(Head, std::ops::Range<usize>), Error> {
    let mut head = Head::default();
    let mut kept = 0..0;
    let mut last = None;
    while kept.end < bytes.len() {
        let section = Section::at(&bytes[kept.end..])?;
        if section.kind > Kind::ApplicationProperties {
            break;
        }
        if last.replace(section.kind) >= Some(section.kind) {
            return Err(malformed("a message's sections are out of order"));
        }
        let end = kept.end + section.length;
        if end > MAX_HEAD {
            let text = format!(
                "The message's headers and properties take more than {MAX_HEAD} bytes. Move the large values into the body."
            );
            return Err(error(AmqpError::ResourceLimitExceeded, text));
        }
        let encoded = bytes.get(kept.end..end).ok_or_else(cut_short)?;
        match section.kind {
            Kind::Header => head.header = decode(encoded)?.0,
            Kind::Properties => head.properties = decode(encoded)?.0,
            _ if section.code == NULL => {}
            Kind::Annotations => head.annotations = decode(encoded)?.0,
            Kind::ApplicationProperties => {
                head.application_properties = decode(&encoded[section.value_start..])?.0
            }
            _ => {}
        }
        kept.end = end;
        if section.kind < Kind::Annotations {
            kept.start = end;
        }
    }
    Ok((head, kept))
}

fn check_body_sections(mut bytes: &[u8]) -> Result<(), Error> {
    while !bytes.is_empty() && !is_one_footer(bytes) {
        let section = Section::at(bytes)?;
        if !section.kind.is_body() {
            return Err(malformed("a message's sections are out of order"));
        }
        bytes = bytes.get(section.length..).ok_or_else(cut_short)?;
    }
    Ok(())
}

/// The value of a message whose body is one value, as a message to a transaction's coordinator is.
pub fn value_of(bytes: &[u8]) -> Result<(Descriptor, &[u8]), Error> {
    let body = &bytes[read_head(bytes)?.1.end..];
    let section = Section::at(body)?;
    match body.get(section.value_start..section.length) {
        Some(value @ [DESCRIBED, descriptor @ ..]) if section.kind == Kind::Value => {
            let descriptor = match decode(descriptor)?.0 {
                Value::Ulong(code) => Descriptor::Code(code),
                Value::Symbol(name) => Descriptor::Name(name),
                _ => return Err(malformed("a descriptor is neither a number nor a symbol")),
            };
            Ok((descriptor, value))
        }
        _ => Err(malformed("the body is not one described value")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &[u8] = &[0, 0x53, 0x70, 0xc0, 2, 1, 0x41];
    const PROPERTIES: &[u8] = &[0, 0x53, 0x73, 0xc0, 4, 1, 0xa1, 1, b'i'];
    const FOOTER: &[u8] = &[0, 0x53, 0x78, 0xc1, 1, 0];
    const LIST: &[u8] = &[0, 0x53, 0x77, 0xc0, 2, 1, 0x41];

    fn data(length: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        write_data_prefix(&mut bytes, length);
        bytes.extend((0..length).map(|index| index as u8));
        bytes
    }

    /// Returns the body's length and whether it is encoded, after checking that the message can be rebuilt.
    fn read_in_parts(bare: &[u8]) -> Result<(usize, bool), Error> {
        let message = [HEADER, bare].concat();
        let mut pieces = message.chunks(200_000);
        let (mut reader, head) = Reader::begin(pieces.next().unwrap().into())?;
        assert!(head.header.durable);
        let mut body = Vec::new();
        for piece in pieces {
            reader.push(piece);
            while let Some(part) = reader.take_part(50_000) {
                body.extend(part);
            }
            assert!(reader.buffered() < 50_000 + MAX_HEAD);
        }
        let rest = reader.finish()?;
        body.extend(rest.body);
        let wrapping = Wrapping::from_stored(&rest.wrapping, body.len(), rest.is_encoded).unwrap();
        let mut head = Vec::new();
        wrapping.write_head(&mut head, |_| false).unwrap();
        assert!([&head, wrapping.prefix, &body, wrapping.footer].concat() == bare);
        Ok((body.len(), rest.is_encoded))
    }

    #[test]
    fn a_bare_message_comes_back_byte_for_byte_whatever_its_body() {
        let cases = [
            (vec![], (0, false)),
            (FOOTER.to_vec(), (0, false)),
            (vec![0, 0x53, 0x77, NULL], (0, false)),
            (vec![0, 0x53, 0x77, 0xa1, 2, b'h', b'i'], (2, false)),
            ([&data(5), FOOTER].concat(), (5, false)),
            ([&data(900_000), FOOTER].concat(), (900_000, false)),
            (LIST.to_vec(), (7, true)),
            ([data(5), data(900_000)].concat(), (900_021, true)),
            ([data(900_000), data(5)].concat(), (900_013, true)),
            ([data(900_000), data(900_000)].concat(), (1_800_008, true)),
        ];
        for (body, expected) in cases {
            assert_eq!(read_in_parts(&[PROPERTIES, &body].concat()), Ok(expected));
        }
    }

    #[test]
    fn a_message_that_is_cut_or_out_of_order_is_refused() {
        for bare in [
            &data(900_000)[..800_000],
            &data(5)[..9],
            &LIST[..6],
            &[PROPERTIES, PROPERTIES].concat(),
            &[&data(5), PROPERTIES].concat(),
            b"text",
        ] {
            assert!(read_in_parts(bare).is_err());
        }
    }
}
