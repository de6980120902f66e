//! An administrator and an application that use a few names for objects of every type, in every attribute.
//!
//! Most of what they ask is refused. The broker must not panic, and must recover from whatever it accepts.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use keelmq_protocol::{
    Continuity, DeadLetter, Decoder, Descriptor, Import, MessageId, MessageRef, Persistence, Piece,
    Progress, PutOptions, PutTarget, Reason, Redrive, Refusal, Reports, Request, Response,
    Selector, SessionId, Stamp, Ticket,
};
use tokio_util::codec::Decoder as _;

use super::Reached;
use super::client::pieces_of;
use crate::engine::{ConnectionId, Engine, Peer, collect_status};
use crate::mqsc;
use crate::objects::{
    Attribute, BASE_TOPIC, COMMAND_QUEUE, EVENT_QUEUES, Kind, RETAINED_QUEUE, Role, Type,
};

const NAMES: [&str; 6] = ["N1", "N2", "N3", "N4", "A", "B"];
const TOPICS: [&str; 4] = ["a", "a/b", "b", "#"];
const HANDLES: u32 = 4;

fn name(random: &mut fastrand::Rng) -> &'static str {
    let supplied = [
        COMMAND_QUEUE,
        RETAINED_QUEUE,
        EVENT_QUEUES[2],
        BASE_TOPIC,
        "SYSTEM.DURABLE.MODEL.QUEUE",
        "SYSTEM.NDURABLE.MODEL.QUEUE",
    ];
    if random.u8(..12) == 0 {
        supplied[random.usize(..supplied.len())]
    } else {
        NAMES[random.usize(..NAMES.len())]
    }
}

fn topic(random: &mut fastrand::Rng) -> &'static str {
    TOPICS[random.usize(..TOPICS.len())]
}

/// None leaves the attribute out. Those that name an object, and those that change what a name means, come often.
fn setting(attribute: &Attribute, random: &mut fastrand::Rng) -> Option<String> {
    let key = attribute.name;
    let value = match attribute.values {
        _ if attribute.role != Role::Setting || key == "MAXLOGSZ" || key == "CONNAUTH" => {
            return None;
        }
        _ if [
            "TOPICOBJ", "DESTQMGR", "MDURMDL", "MNDURMDL", "XMITQ", "STREAMQ",
        ]
        .contains(&key)
            && random.u8(..3) > 0 =>
        {
            return None;
        }
        _ if key == "TOPICSTR" => format!("'{}'", topic(random)),
        Type::QueueName | Type::Name if random.u8(..6) > 0 => name(random).to_owned(),
        Type::Addresses => "B".to_owned(),
        Type::Choice(choices)
            if random.u8(
                ..if ["USAGE", "TARGTYPE", "DEFTYPE", "TRIGTYPE"].contains(&key) {
                    2
                } else {
                    12
                },
            ) == 0 =>
        {
            choices[random.usize(..choices.len())].to_owned()
        }
        Type::Flag if random.u8(..3) == 0 => {
            return Some(format!("{}{key}", if random.bool() { "NO" } else { "" }));
        }
        Type::Number(least, most) | Type::NumberOr(_, least, most) if random.u8(..10) == 0 => {
            (least + random.u64(..3)).min(most).to_string()
        }
        Type::Size(..) if random.u8(..20) == 0 => "50".to_owned(),
        _ => return None,
    };
    Some(format!("{key}({value})"))
}

/// Runs one random command.
pub fn administer(engine: &mut Engine, random: &mut fastrand::Rng, reached: &mut Reached) {
    use Kind::*;
    let kinds = [
        LocalQueue,
        LocalQueue,
        LocalQueue,
        AliasQueue,
        AliasQueue,
        RemoteQueue,
        ModelQueue,
        Topic,
        Subscription,
        Subscription,
        Process,
        Sender,
        Receiver,
        QueueManager,
    ];
    let kind = kinds[random.usize(..kinds.len())];
    // Most names keep their usual type, or hardly any message would get anywhere.
    let object = match kind {
        _ if random.u8(..4) == 0 => name(random),
        LocalQueue => ["N1", "N2", "B"][random.usize(..3)],
        AliasQueue => "N3",
        RemoteQueue | ModelQueue => "N4",
        _ => NAMES[random.usize(..4)],
    };
    let (head, channel_type) = match kind {
        QueueManager => ("QMGR".to_owned(), String::new()),
        _ if kind.is_channel() => (
            format!("CHANNEL({object})"),
            format!("CHLTYPE({})", kind.keyword()),
        ),
        _ => (format!("{}({object})", kind.keyword()), String::new()),
    };
    let settings: Vec<String> = kind
        .attributes()
        .iter()
        .filter_map(|attribute| setting(attribute, random))
        .collect();
    let few: Vec<&str> = settings
        .iter()
        .map(String::as_str)
        .filter(|_| random.bool())
        .collect();
    let text = match random.u8(..24) {
        // Chance alone rarely builds a chain of three objects, so its links come ready-made too.
        20 => "DEFINE TOPIC(N2) TOPICSTR('b') REPLACE".to_owned(),
        21 => "DEFINE QALIAS(N3) TARGTYPE(TOPIC) TARGET(N2) REPLACE FORCE".to_owned(),
        22 | 23 => format!("DEFINE SUB({}) TOPICSTR('a') DEST(N3)", name(random)),
        0..7 => format!(
            "DEFINE {head} {channel_type} {} REPLACE",
            settings.join(" ")
        ),
        7..10 => format!("ALTER {head} {channel_type} {}", few.join(" ")),
        10..12 => format!("ALTER {head} {} FORCE", few.join(" ")),
        12 => format!("DELETE {head}"),
        13 => format!("DELETE QLOCAL({object}) PURGE"),
        14 => format!("CLEAR QLOCAL({object})"),
        15 => format!("START CHANNEL({object})"),
        16 => format!("{} CHANNEL({object})", ["STOP", "RESET"][random.usize(..2)]),
        17 => format!(
            "DISPLAY {}(*) ALL",
            ["QSTATUS", "CHSTATUS", "SBSTATUS", "QUEUE", "CONN"][random.usize(..5)]
        ),
        18 if random.bool() => {
            "DISPLAY QSTATUS(*) TYPE(HANDLE); DISPLAY CONN(*) TYPE(ALL); RESET QSTATS(*)".to_owned()
        }
        18 => format!("DISPLAY TPSTATUS('{}')", topic(random)),
        _ => format!("RESOLVE CHANNEL({object}) ACTION(BACKOUT)"),
    };
    for statement in mqsc::split(&text, 1) {
        if let Ok(command) = mqsc::parse(&statement)
            && let Ok(report) = mqsc::execute(engine, &Peer::named("", true), &command)
        {
            reached.odd_commands +=
                u64::from(report.reason.is_none() && command.changes_something());
        }
    }
}

pub struct OddClient {
    pub connection: ConnectionId,
    last_number: u64,
    open: Vec<u32>,
    /// The requests that would open a handle.
    opening: Vec<(u64, u32)>,
    held: Vec<u64>,
    /// Those that state their demand. Some have ended.
    consumers: Vec<u64>,
    listed: Vec<MessageRef>,
    /// The operations that were sent in its one unit of work.
    operations: u32,
}

impl OddClient {
    pub fn connect(engine: &mut Engine, random: &mut fastrand::Rng) -> Self {
        let ticket = Ticket {
            session: SessionId(random.u128(..).to_le_bytes()),
            secret: [1; 16],
        };
        let (connection, _) = engine
            .connect(Peer::named("", true), ticket, None, &Continuity::None, 0)
            .unwrap();
        Self {
            connection,
            last_number: 0,
            open: Vec::new(),
            opening: Vec::new(),
            held: Vec::new(),
            consumers: Vec::new(),
            listed: Vec::new(),
            operations: 0,
        }
    }

    pub fn next_request(
        &mut self,
        engine: &mut Engine,
        random: &mut fastrand::Rng,
    ) -> Vec<Piece<Request>> {
        self.last_number += 1;
        let handle = random.u32(..HANDLES);
        let unit = (random.u8(..8) == 0).then_some(1);
        // A handle that is not open is opened, to a queue, a topic or a subscription.
        let is_open = self.open.contains(&handle);
        let choice = if is_open {
            [random.u8(..8), random.u8(16..32), random.u8(16..32)][random.usize(..3)]
        } else {
            random.u8(8..14)
        };
        if !is_open {
            self.opening.push((self.last_number, handle));
        }
        let frame = match choice {
            0..8 => return self.put(handle, unit, random),
            8..11 => Request::Open {
                handle,
                address: address(random).into(),
                dynamic_name: None,
                producer: false,
                last_stored: 0,
            },
            11 => Request::OpenTopic {
                handle,
                topic: topic(random).into(),
                last_stored: 0,
            },
            12 | 13 => Request::Subscribe {
                handle,
                filter: if random.bool() {
                    topic(random).into()
                } else {
                    String::new()
                },
                durable: (random.u8(..4) > 0).then(|| name(random).into()),
                new_only: random.bool(),
            },
            16 => {
                self.open.retain(|other| *other != handle);
                Request::Close { handle }
            }
            17..20 => Request::Get {
                handle,
                selector: Selector::default(),
                wait_ms: Some(random.u64(..2) * 200),
            },
            20 if random.bool() => Request::Pull {
                handle,
                bytes: 1 << 20,
                replaces: None,
            },
            21 if !self.consumers.is_empty() => Request::Demand {
                consumer: self.consumers[random.usize(..self.consumers.len())],
                waiting: random.u32(..3),
                ahead: random.u32(..4),
            },
            22 if !self.held.is_empty() && random.bool() => Request::Taken {
                deliveries: vec![(self.held[random.usize(..self.held.len())], random.u32(..))],
            },
            20 => Request::Consume {
                handle,
                messages: 2,
                bytes: 1 << 20,
                paced: random.bool(),
                replaces: None,
            },
            21..26 if !self.held.is_empty() => {
                let delivery = self.held.swap_remove(random.usize(..self.held.len()));
                match random.u8(..6) {
                    0 => Request::Reject {
                        delivery,
                        error: "bad".into(),
                    },
                    1 => Request::Retry {
                        delivery,
                        delay_ms: None,
                        error: None,
                    },
                    2 => Request::Return {
                        delivery,
                        counted: true,
                        error: None,
                    },
                    3 => {
                        self.held.push(delivery);
                        Request::Launch { delivery }
                    }
                    _ => {
                        self.operations += u32::from(unit.is_some());
                        Request::Ack { delivery, unit }
                    }
                }
            }
            21..23 => Request::Browse {
                handle,
                selector: Selector::default(),
                after: 0,
                count: 3,
                bodies: true,
            },
            23 => Request::Count { handle },
            24 => Request::Unsubscribe {
                name: name(random).into(),
            },
            25 => {
                _ = collect_status(engine, &Peer::named("", true));
                engine.trace_for_client(self.connection, &address(random).into());
                return Vec::new();
            }
            26 => Request::Adopt {
                handle,
                queue: name(random).into(),
            },
            27 | 28 => Request::List {
                handle,
                message_id: None,
                after: 0,
            },
            29 | 30 => {
                let action = [
                    Redrive::Replay,
                    Redrive::ReplayEvenIfExpired,
                    Redrive::Discard,
                    Redrive::MoveTo(address(random).into()),
                    Redrive::Forward(address(random).into()),
                ][random.usize(..5)]
                .clone();
                Request::RedriveListed {
                    handle,
                    messages: self.listed.clone(),
                    action,
                    dry_run: false,
                }
            }
            _ => Request::Commit {
                unit: 1,
                operations: std::mem::take(&mut self.operations),
            },
        };
        pieces_of(self.last_number, frame, Vec::new())
    }

    fn put(
        &mut self,
        handle: u32,
        unit: Option<u64>,
        random: &mut fastrand::Rng,
    ) -> Vec<Piece<Request>> {
        self.operations += u32::from(unit.is_some());
        let target = match random.bool() {
            true => PutTarget::Handle {
                handle,
                after: None,
            },
            false => PutTarget::Address(address(random).into()),
        };
        let options = PutOptions {
            persistence: [
                Persistence::Default,
                Persistence::NonPersistent,
                Persistence::AsQueue,
            ][random.usize(..3)],
            priority: random.bool().then(|| random.u8(..10)),
            expiry_ms: (random.u8(..4) == 0).then(|| random.u64(1..2000)),
            dedup_id: (random.u8(..8) == 0).then(|| random.u8(..20).to_string()),
            delay_ms: (random.u8(..8) == 0).then(|| random.u64(..500)),
            retain: random.u8(..5) == 0,
        };
        let wants_reports = random.u8(..3) == 0;
        let descriptor = Descriptor {
            reply_to: wants_reports.then(|| address(random).into()),
            reports: Reports {
                arrival: wants_reports,
                delivery: wants_reports,
                expiry: wants_reports,
                exception: wants_reports,
            },
            key: (random.u8(..4) == 0).then(|| random.u8(..2).to_string()),
            ..Descriptor::default()
        };
        let body = vec![7; [0, 100, 100, 100, 70_000][random.usize(..5)]];
        if unit.is_none() && random.u8(..6) == 0 {
            let (import, descriptor) = (Box::new(import(random)), descriptor.into());
            return pieces_of(
                self.last_number,
                Request::Import {
                    target,
                    options,
                    import,
                    descriptor,
                },
                body,
            );
        }
        pieces_of(
            self.last_number,
            Request::Put {
                target,
                unit,
                options,
                descriptor: descriptor.into(),
            },
            body,
        )
    }

    pub fn receive(&mut self, bytes: Bytes, reached: &mut Reached) {
        match Decoder::<Response>::new(u32::MAX, usize::MAX)
            .decode(&mut BytesMut::from(bytes))
            .unwrap()
        {
            Some(Piece::Whole {
                frame: Response::Delivery { delivery, .. } | Response::Offer { delivery, .. },
                ..
            }) => {
                reached.odd_deliveries += 1;
                self.held.push(delivery);
            }
            Some(Piece::Whole {
                number,
                frame: Response::Pulling { .. },
                ..
            }) => self.consumers.push(number),
            Some(Piece::Whole {
                number,
                frame: Response::Opened { .. },
                ..
            }) => {
                self.open.extend(
                    self.opening
                        .extract_if(.., |(request, _)| *request == number)
                        .map(|(_, handle)| handle),
                );
            }
            Some(Piece::Whole {
                frame: Response::Listed { messages, .. },
                ..
            }) => {
                self.listed = messages
                    .iter()
                    .take(3)
                    .map(|listed| listed.message)
                    .collect();
            }
            _ => {}
        }
    }
}

fn import(random: &mut fastrand::Rng) -> Import {
    let mut time = || [0, 1, 1 << 50, u64::MAX][random.usize(..4)];
    let mut stamp = Stamp {
        expires_at: Some(time()),
        due_at: Some(time() / 2).filter(|time| *time < 2),
        ..Stamp::new(MessageId([0; 24]), time())
    };
    stamp.backout_count = random.u32(..4);
    match random.u8(..3) {
        0 => stamp.destination = Some(Arc::new(address(random).into())),
        1 => {
            stamp.dead_letter = Some(Box::new(DeadLetter {
                cause: Refusal::new(Reason::Q_FULL, "full"),
                intended: address(random).into(),
                time: stamp.put_time,
                by_qmgr: "A".into(),
                by: "QMGR".into(),
            }));
        }
        _ => {}
    }
    let progress = Progress {
        file: [random.u8(..9); 16],
        number: random.u64(1..99),
        hash: [0; 16],
    };
    Import {
        stamp: Some(stamp),
        progress: Some(progress).filter(|_| random.bool()),
    }
}

fn address(random: &mut fastrand::Rng) -> String {
    if random.u8(..4) == 0 {
        format!("{}@{}", name(random), name(random))
    } else {
        name(random).to_owned()
    }
}
