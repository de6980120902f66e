//! Reads the folders of an MQRFH2 header, which are XML: an application's properties, and those of JMS.

use anyhow::{Context, bail, ensure};
use keelmq_protocol::limits::MAX_DESCRIPTOR;
use keelmq_protocol::{
    CorrelId, Descriptor, PropertyType, PropertyValue, Publication, Quoted, Stamp,
};
use quick_xml::events::{BytesStart, Event};

use super::ibm_headers::Header;

const MAX_DEPTH: usize = 32;
/// A name repeats those of the elements around it, so a short folder could otherwise need much memory.
const MAX_FOLDER: usize = 2 * MAX_DESCRIPTOR;
const MAX_FOLDERS: usize = 256;

/// Each folder is a length, followed by that many bytes.
pub fn read_folders(
    folders: &Header,
    ccsid: i32,
    stamp: &mut Stamp,
    descriptor: &mut Descriptor,
) -> anyhow::Result<()> {
    let mut properties = Vec::new();
    let mut at = 0;
    let mut count = 0;
    while at < folders.bytes.len() {
        count += 1;
        ensure!(count <= MAX_FOLDERS, "it has over {MAX_FOLDERS} folders");
        let length = folders
            .number(at)
            .and_then(|length| usize::try_from(length).ok());
        let folder = length.and_then(|length| folders.bytes.get(at + 4..)?.get(..length));
        let folder = folder.context("the length of a folder is wrong")?;
        at += 4 + folder.len();
        for (path, value) in read_leaves(&decode(folder, ccsid, folders.is_big_endian)?)? {
            properties.extend(apply(&path, value, stamp, descriptor));
        }
    }
    descriptor.set_properties(properties);
    Ok(())
}

fn decode(folder: &[u8], ccsid: i32, is_big_endian: bool) -> anyhow::Result<String> {
    let text = if [1200, 13488, 17584].contains(&ccsid) {
        let unit = if is_big_endian {
            u16::from_be_bytes
        } else {
            u16::from_le_bytes
        };
        let units: Vec<u16> = folder.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok()
    } else {
        String::from_utf8(folder.to_vec()).ok()
    };
    Ok(text
        .context("a folder is not text")?
        .trim_end_matches(['\0', ' '])
        .to_owned())
}

/// Returns the value of each element that has no others inside it, under its path with dots between the names.
fn read_leaves(xml: &str) -> anyhow::Result<Vec<(String, PropertyValue)>> {
    let mut reader = quick_xml::Reader::from_str(xml);
    reader.config_mut().expand_empty_elements = true;
    let mut leaves = Vec::new();
    let mut path = Vec::new();
    let mut length = 0;
    // The element that was opened last, and where its text begins.
    let mut leaf = None;
    loop {
        let before = reader.buffer_position() as usize;
        match reader.read_event()? {
            Event::Start(element) => {
                path.push(String::from_utf8_lossy(element.name().as_ref()).into_owned());
                ensure!(
                    path.len() <= MAX_DEPTH,
                    "its elements are nested more than {MAX_DEPTH} deep"
                );
                leaf = Some((element, reader.buffer_position() as usize));
            }
            Event::End(_) => {
                if let Some((element, start)) = leaf.take().filter(|_| path.len() > 1) {
                    let name = path.join(".");
                    let text = text_of(xml.get(start..before).unwrap_or_default())?;
                    length += name.len() + text.len();
                    ensure!(
                        length <= MAX_FOLDER,
                        "a folder's names and values have over {MAX_FOLDER} bytes"
                    );
                    let value = value_of(&element, &text)
                        .with_context(|| format!("the property {}", Quoted(&name)))?;
                    leaves.push((name, value));
                }
                path.pop();
            }
            Event::Eof if path.is_empty() => return Ok(leaves),
            Event::Eof => bail!("a folder is cut short"),
            _ => {}
        }
    }
}

/// What stands in a CDATA section is not escaped.
fn text_of(content: &str) -> anyhow::Result<String> {
    let mut text = String::new();
    let mut rest = content;
    while let Some((escaped, section)) = rest.split_once("<![CDATA[") {
        let plain;
        (plain, rest) = section
            .split_once("]]>")
            .context("a CDATA section has no end")?;
        text += &quick_xml::escape::unescape(escaped)?;
        text += plain;
    }
    Ok(text + &quick_xml::escape::unescape(rest)?)
}

fn value_of(element: &BytesStart, text: &str) -> anyhow::Result<PropertyValue> {
    let attribute = |name: &str| {
        anyhow::Ok(
            element
                .try_get_attribute(name)?
                .map(|found| String::from_utf8_lossy(&found.value).into_owned()),
        )
    };
    if attribute("xsi:nil")?.is_some_and(|nil| nil == "true" || nil == "1") {
        return Ok(PropertyValue::Null);
    }
    let kind = match attribute("dt")?
        .unwrap_or_default()
        .to_ascii_lowercase()
        .as_str()
    {
        "boolean" if matches!(text.trim(), "0" | "1") => return Ok((text.trim() == "1").into()),
        "boolean" => PropertyType::Boolean,
        "i1" => PropertyType::Byte,
        "i2" => PropertyType::Short,
        "i4" => PropertyType::Integer,
        "i8" | "int" => PropertyType::Long,
        "r4" => PropertyType::Float,
        "r8" => PropertyType::Double,
        "bin.hex" => PropertyType::Bytes,
        _ => return Ok(text.into()),
    };
    kind.parse(text.trim())
        .with_context(|| format!("{} is no {}", Quoted(text), kind.name()))
}

/// Returns the property, unless the value belongs elsewhere in the message, or only repeats its descriptor.
fn apply(
    path: &str,
    value: PropertyValue,
    stamp: &mut Stamp,
    descriptor: &mut Descriptor,
) -> Option<(String, PropertyValue)> {
    let text = value.to_string();
    match path {
        "jms.Cid" if !text.starts_with("ID:") => descriptor.correl_id = Some(CorrelId::Text(text)),
        "jms.Gid" => descriptor.key = Some(text).filter(|key| !key.is_empty()),
        "jms.Seq" => descriptor.extension.set_key_sequence(text.parse().ok()?),
        "jms.Tms" => descriptor.extension.set_creation_time(text.parse().ok()?),
        "mcd.Type" => descriptor.extension.set_subject(&text),
        "mqps.Top" => {
            stamp.publication = Some(Box::new(Publication {
                topic: text,
                retained: false,
            }))
        }
        "jms.Cid" | "jms.Dst" | "jms.Dlv" | "jms.Exp" | "jms.Pri" => {}
        "jms.Rto" if descriptor.reply_to.is_some() => {}
        "mcd.Msd" if matches!(text.as_str(), "jms_text" | "jms_bytes" | "jms_none") => {}
        _ => return Some((path.strip_prefix("usr.").unwrap_or(path).to_owned(), value)),
    }
    None
}
