//! Makes a message from IBM's descriptor (MQMD), and from the headers that lead its data (MQDLH and MQRFH2).
//!
//! A field that keelmq lacks becomes the property by which IBM's JMS shows it. The body is never converted.

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use keelmq_client::Received;
use keelmq_protocol::{
    Address, CorrelId, DeadLetter, Descriptor, Feedback, MessageId, PropertyValue, Reason, Refusal,
    Reports, Stamp,
};

use super::rfh2;

const DEAD_LETTER_HEADER: usize = 172;
const RFH2_HEADER: usize = 36;
const REPORT_TYPE: i32 = 4;
/// This CCSID says that the data after a header has the same character set as the header.
const INHERITED_CCSID: i32 = -2;
const IS_LAST_IN_GROUP: i32 = 0x10;
const IS_SEGMENT: i32 = 0x2 | 0x4;

/// What a descriptor or a header says of the data that follows it.
#[derive(Default)]
pub struct Layout {
    pub encoding: i32,
    pub ccsid: i32,
    pub format: String,
}

/// IBM's message descriptor. An id that is all zeroes is None here.
#[derive(Default)]
pub struct Mqmd {
    pub report: i32,
    pub message_type: Option<i32>,
    pub expiry_tenths: Option<u64>,
    pub feedback: i32,
    pub layout: Layout,
    pub priority: u8,
    pub is_non_persistent: bool,
    pub id: Option<Vec<u8>>,
    pub correl_id: Option<Vec<u8>>,
    pub backout_count: u32,
    pub reply_queue: String,
    pub reply_qmgr: String,
    pub user: String,
    pub accounting_token: Option<Vec<u8>>,
    pub identity_data: String,
    pub origin_data: String,
    pub application_type: i32,
    pub application: String,
    pub put_date: String,
    pub put_time: String,
    pub group: Option<Vec<u8>>,
    pub sequence: Option<u32>,
    pub offset: i32,
    pub flags: i32,
}

/// A text field, without its padding of blanks or zeroes.
pub fn text(field: &[u8]) -> String {
    let field = field.split(|byte| *byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(field).trim_end().to_owned()
}

fn address(queue: String, qmgr: String) -> Address {
    Address {
        queue,
        qmgr: Some(qmgr).filter(|qmgr| !qmgr.is_empty()),
    }
}

fn now() -> u64 {
    jiff::Timestamp::now().as_microsecond().unsigned_abs()
}

/// Reads YYYYMMDD and HHMMSSTH, which are in UTC. A message that was put without context has blanks.
fn micros(date: &str, time: &str) -> anyhow::Result<u64> {
    if date.is_empty() {
        return Ok(now());
    }
    let read = || {
        let (seconds, hundredths) = format!("{time:0<8}")
            .split_at_checked(6)
            .map(|(a, b)| (a.to_owned(), b.parse::<u8>()))?;
        let moment =
            jiff::civil::DateTime::strptime("%Y%m%d%H%M%S", format!("{date}{seconds}")).ok()?;
        let whole = u64::try_from(
            jiff::tz::Offset::UTC
                .to_timestamp(moment)
                .ok()?
                .as_microsecond(),
        )
        .ok()?;
        Some(whole + u64::from(hundredths.ok()?) * 10_000)
    };
    read().context("its date and time must be written YYYYMMDD and HHMMSSTH")
}

/// The start of a header, whose byte order its version shows.
pub struct Header<'a> {
    pub bytes: &'a [u8],
    pub is_big_endian: bool,
}

impl<'a> Header<'a> {
    fn new(data: &'a [u8], id: &str, length: usize) -> anyhow::Result<Self> {
        ensure!(data.len() >= length, "its MQ{id} header is cut short");
        ensure!(
            text(&data[..4]) == id,
            "its data does not begin with an MQ{id} header in ASCII. If it is in EBCDIC, have dmpmqmsg convert it with -c 1208"
        );
        Ok(Self {
            bytes: data,
            is_big_endian: data[4] == 0,
        })
    }

    /// Reads the integer at an offset. None if it lies beyond the end.
    pub fn number(&self, at: usize) -> Option<i32> {
        let bytes = *self.bytes.get(at..)?.first_chunk()?;
        Some(if self.is_big_endian {
            i32::from_be_bytes(bytes)
        } else {
            i32::from_le_bytes(bytes)
        })
    }

    fn text(&self, at: usize, length: usize) -> String {
        text(&self.bytes[at..at + length])
    }

    fn next_layout(&self, at: usize, own: &Layout) -> Layout {
        Layout {
            encoding: self.number(at).unwrap_or_default(),
            ccsid: self
                .number(at + 4)
                .filter(|ccsid| *ccsid != INHERITED_CCSID)
                .unwrap_or(own.ccsid),
            format: self.text(at + 8, 8),
        }
    }
}

fn dead_letter(header: &Header) -> anyhow::Result<DeadLetter> {
    let code = header.number(8).unwrap_or_default();
    // An application may give a feedback code here, which can be larger than any reason.
    let reason = code.try_into().map_or(Reason::REJECTED, Reason);
    Ok(DeadLetter {
        cause: Refusal::new(
            reason,
            format!("IBM MQ made it a dead letter, with reason {code}."),
        ),
        intended: address(header.text(12, 48), header.text(60, 48)),
        time: micros(&header.text(156, 8), &header.text(164, 8))?,
        by_qmgr: "IBM MQ".to_owned(),
        by: header.text(128, 28),
    })
}

/// `spare_id` is for a message without an id.
pub fn convert(mut mqmd: Mqmd, mut data: Bytes, spare_id: MessageId) -> anyhow::Result<Received> {
    let mut stamp = stamp_of(&mqmd, spare_id)?;
    let mut descriptor = descriptor_of(&mqmd);
    let mut layout = std::mem::take(&mut mqmd.layout);
    loop {
        let length;
        (length, layout) = match layout.format.as_str() {
            "MQDEAD" => {
                let header = Header::new(&data, "DLH", DEAD_LETTER_HEADER)?;
                // If it became a dead letter twice, the inner header names the queue that it was first meant for.
                stamp.dead_letter = Some(Box::new(dead_letter(&header)?));
                (DEAD_LETTER_HEADER, header.next_layout(108, &layout))
            }
            "MQHRF2" => {
                let header = Header::new(&data, "RFH", RFH2_HEADER)?;
                let length = header
                    .number(8)
                    .and_then(|length| usize::try_from(length).ok());
                let length = length.filter(|length| (RFH2_HEADER..=data.len()).contains(length));
                let length = length.context("the length of its MQRFH2 header is wrong")?;
                let folders = Header {
                    bytes: &data[RFH2_HEADER..length],
                    ..header
                };
                rfh2::read_folders(
                    &folders,
                    header.number(32).unwrap_or_default(),
                    &mut stamp,
                    &mut descriptor,
                )
                .context("its MQRFH2 header is not valid")?;
                (length, header.next_layout(12, &layout))
            }
            "MQXMIT" => bail!(
                "it was on a transmission queue. Have dmpmqmsg strip that header with -h, or let the channel deliver it"
            ),
            _ => break,
        };
        data = data.slice(length..);
    }
    describe_body(&layout, &mut descriptor);
    if descriptor.reply_to.is_none() {
        descriptor.reports = Reports::default();
    }
    Ok(Received::from_parts(stamp, descriptor, data))
}

fn id_of(bytes: &Option<Vec<u8>>) -> Option<MessageId> {
    Some(MessageId(bytes.as_deref()?.try_into().ok()?))
}

fn stamp_of(mqmd: &Mqmd, spare_id: MessageId) -> anyhow::Result<Stamp> {
    let feedback = mqmd.feedback.try_into().ok().map(Feedback);
    Ok(Stamp {
        persistent: !mqmd.is_non_persistent,
        priority: mqmd.priority,
        backout_count: mqmd.backout_count,
        // The file has the time that was left when it was written, and does not say reliably when that was.
        expires_at: mqmd
            .expiry_tenths
            .map(|tenths| now() + tenths.max(1) * 100_000),
        user: mqmd.user.as_str().into(),
        feedback: feedback.filter(|_| mqmd.message_type == Some(REPORT_TYPE)),
        ..Stamp::new(
            id_of(&mqmd.id).unwrap_or(spare_id),
            micros(&mqmd.put_date, &mqmd.put_time)?,
        )
    })
}

fn descriptor_of(mqmd: &Mqmd) -> Descriptor {
    let mut descriptor = Descriptor {
        correl_id: id_of(&mqmd.correl_id).map(CorrelId::Id),
        reply_to: (!mqmd.reply_queue.is_empty())
            .then(|| address(mqmd.reply_queue.clone(), mqmd.reply_qmgr.clone())),
        key: mqmd
            .group
            .as_ref()
            .map(|group| format!("ID:{}", hex::encode(group))),
        reports: Reports {
            arrival: mqmd.report & 0x100 != 0,
            delivery: mqmd.report & 0x800 != 0,
            expiry: mqmd.report & 0x20_0000 != 0,
            exception: mqmd.report & 0x100_0000 != 0,
        },
        ..Descriptor::default()
    };
    if let (Some(sequence), Some(_)) = (mqmd.sequence, &descriptor.key) {
        descriptor.extension.set_key_sequence(sequence);
    }
    let text = |text: &str| (!text.is_empty()).then(|| PropertyValue::from(text));
    let number = |number: i32| (number != 0).then_some(PropertyValue::Integer(number));
    let is_segment = mqmd.flags & IS_SEGMENT != 0;
    let properties = [
        ("JMSXAppID", text(&mqmd.application)),
        ("JMS_IBM_PutApplType", number(mqmd.application_type)),
        ("JMS_IBM_MsgType", mqmd.message_type.and_then(number)),
        ("JMS_IBM_Feedback", number(mqmd.feedback)),
        (
            "JMS_IBM_Last_Msg_In_Group",
            (mqmd.flags & IS_LAST_IN_GROUP != 0).then(|| true.into()),
        ),
        ("JMS_IBM_MQMD_ApplIdentityData", text(&mqmd.identity_data)),
        ("JMS_IBM_MQMD_ApplOriginData", text(&mqmd.origin_data)),
        (
            "JMS_IBM_MQMD_AccountingToken",
            mqmd.accounting_token.clone().map(PropertyValue::Bytes),
        ),
        (
            "JMS_IBM_MQMD_MsgFlags",
            number(mqmd.flags).filter(|_| is_segment),
        ),
        (
            "JMS_IBM_MQMD_Offset",
            is_segment.then_some(PropertyValue::Integer(mqmd.offset)),
        ),
    ];
    descriptor.set_properties(
        properties
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value?))),
    );
    descriptor
}

fn describe_body(layout: &Layout, descriptor: &mut Descriptor) {
    let property = |name: &str, value| (name.to_owned(), value);
    match layout.format.as_str() {
        "" => {}
        "MQSTR" => {
            let charset = match layout.ccsid {
                0 | 1208 => "utf-8".to_owned(),
                367 => "us-ascii".to_owned(),
                819 => "iso-8859-1".to_owned(),
                923 => "iso-8859-15".to_owned(),
                1200 | 13488 | 17584 if layout.encoding & 0xf == 2 => "utf-16le".to_owned(),
                1200 | 13488 | 17584 => "utf-16be".to_owned(),
                ccsid @ 1250..=1258 => format!("windows-{ccsid}"),
                ccsid => format!("IBM{ccsid:03}"),
            };
            descriptor.content_type = Some(format!("text/plain; charset={charset}"));
        }
        format => descriptor.set_properties([
            property("JMS_IBM_Format", format.into()),
            property("JMS_IBM_Encoding", layout.encoding.into()),
            property(
                "JMS_IBM_Character_Set",
                layout.ccsid.to_string().as_str().into(),
            ),
        ]),
    }
}
