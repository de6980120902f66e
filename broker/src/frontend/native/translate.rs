//! From a client's frames to the engine's operations, and from its events to frames. It uses no socket.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use keelmq_protocol::{
    Address, Extension, Outbound, OutputFormat, Piece, Request, Response, VERSION,
};

use crate::engine::{
    Bodies, Browse, Cancel, Chosen, Connected, Consume, Credit, Demand, Event, Flow, OpenTarget,
    Operation, Outgoing, Purpose, Put, Reply, Resolution, Settlement, Subscribe,
};
use crate::frontend::encode::Encode;
use crate::journal::Envelope;
use crate::selector::Expression;

const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(100);
const LONGEST_HEARTBEAT: Duration = Duration::from_secs(300);

/// What a piece of a client's stream asks for.
#[derive(Debug)]
pub enum Translated {
    Operation(Operation),
    Service(Service),
}

/// A request that the front end answers itself.
#[derive(Debug)]
pub enum Service {
    Command {
        format: OutputFormat,
        first_line: u32,
        script: Body,
    },
    Route(Address),
    Status,
    Goodbye,
    Hello,
}

#[derive(Debug)]
pub enum Body {
    Whole(Bytes),
    /// The body follows in parts.
    Long {
        length: u32,
    },
}

impl Body {
    fn put(self, put: Put) -> Operation {
        match self {
            Self::Whole(body) => Operation::Put { put, body },
            Self::Long { length } => Operation::BeginPut { put, length },
        }
    }
}

/// Returns the request's number, which is 0 for a part of a body, and what it asks for.
///
/// Every part is treated as part of a put, so a caller must not pass in the parts of a long script.
pub fn translate(piece: Piece<Request>) -> (u64, Translated) {
    match piece {
        Piece::Whole {
            number,
            frame,
            body,
        } => (number, translate_request(frame, Body::Whole(body))),
        Piece::Start {
            number,
            frame,
            length,
        } => (number, translate_request(frame, Body::Long { length })),
        Piece::Part(part) => (0, Translated::Operation(Operation::PutPart(part))),
    }
}

/// One arm for each kind of frame. The decoder allows a body only on a put and on a command.
fn translate_request(request: Request, body: Body) -> Translated {
    let settle = |delivery, settlement| Operation::Settle {
        delivery,
        settlement,
    };
    let cancel = |(reader, seen_through)| Cancel {
        reader,
        seen_through,
    };
    let operation = match request {
        Request::Hello { .. } | Request::GroupStatus {} | Request::GroupSwitch { .. } => {
            return Translated::Service(Service::Hello);
        }
        Request::Goodbye {} => return Translated::Service(Service::Goodbye),
        Request::Status {} => return Translated::Service(Service::Status),
        Request::Route { address } => return Translated::Service(Service::Route(address)),
        Request::Command { format, first_line } => {
            return Translated::Service(Service::Command {
                format,
                first_line,
                script: body,
            });
        }
        Request::Heartbeat {} => Operation::Ping,
        Request::Open {
            handle,
            address,
            dynamic_name,
            producer,
            last_stored,
        } => Operation::Open {
            handle,
            target: OpenTarget::Queue {
                address,
                dynamic_name,
                producer,
                last_stored,
            },
        },
        Request::OpenTopic {
            handle,
            topic,
            last_stored,
        } => Operation::Open {
            handle,
            target: OpenTarget::Topic { topic, last_stored },
        },
        Request::Subscribe {
            handle,
            filter,
            durable,
            new_only,
        } => Operation::Open {
            handle,
            target: OpenTarget::Subscription(subscription(filter, durable, new_only)),
        },
        Request::OpenSelected {
            handle,
            address,
            selector,
        } => Operation::Open {
            handle,
            target: match Expression::parse(&selector) {
                Ok(selector) => OpenTarget::Selection { address, selector },
                Err(why) => OpenTarget::Invalid(why),
            },
        },
        Request::SubscribeSelected {
            handle,
            filter,
            durable,
            new_only,
            selector,
        } => Operation::Open {
            handle,
            target: match Expression::parse(&selector) {
                Ok(selector) => OpenTarget::Subscription(Subscribe {
                    selector,
                    ..subscription(filter, durable, new_only)
                }),
                Err(why) => OpenTarget::Invalid(why),
            },
        },
        Request::Close { handle } => Operation::Close { handle },
        Request::Unsubscribe { name } => Operation::Unsubscribe { name },
        Request::Put {
            target,
            unit,
            options,
            descriptor,
        } => body.put(Put {
            target,
            unit,
            options,
            descriptor,
            import: None,
        }),
        Request::Import {
            target,
            options,
            import,
            descriptor,
        } => body.put(Put {
            target,
            unit: None,
            options,
            descriptor,
            import: Some(import),
        }),
        Request::Get {
            handle,
            selector,
            wait_ms,
        } => Operation::Get {
            handle,
            selector,
            wait: wait_ms.map(Duration::from_millis),
        },
        Request::Consume {
            handle,
            messages,
            bytes,
            paced,
            replaces,
        } => Operation::Consume(Consume {
            handle,
            credit: Credit { messages, bytes },
            flow: Flow::Credit { paced },
            replaces: replaces.map(cancel),
        }),
        Request::Pull {
            handle,
            bytes,
            replaces,
        } => Operation::Consume(Consume {
            handle,
            credit: Credit { messages: 0, bytes },
            flow: Flow::Demand,
            replaces: replaces.map(cancel),
        }),
        Request::Demand {
            consumer,
            waiting,
            ahead,
        } => Operation::SetDemand {
            consumer,
            demand: Demand { waiting, ahead },
        },
        Request::Taken { deliveries } => {
            let with_age =
                |(delivery, ago_us): (u64, u32)| (delivery, Duration::from_micros(ago_us.into()));
            Operation::NoteTaken(deliveries.into_iter().map(with_age).collect())
        }
        Request::Credit {
            consumer,
            messages,
            bytes,
        } => Operation::AddCredit {
            consumer,
            credit: Credit { messages, bytes },
        },
        Request::Cancel {
            request,
            seen_through,
        } => Operation::Cancel(Cancel {
            reader: request,
            seen_through,
        }),
        Request::Ack { delivery, unit } => settle(delivery, Settlement::Acknowledge { unit }),
        Request::Return {
            delivery,
            counted: false,
            ..
        } => settle(delivery, Settlement::Release),
        Request::Return {
            delivery, error, ..
        } => settle(delivery, Settlement::BackOut { error }),
        Request::Retry {
            delivery,
            delay_ms,
            error,
        } => {
            let delay = delay_ms.map(Duration::from_millis);
            settle(delivery, Settlement::Retry { delay, error })
        }
        Request::Reject { delivery, error } => settle(delivery, Settlement::Reject { error }),
        Request::Extend { delivery, lease_ms } => Operation::ExtendLease {
            delivery,
            length: lease_ms.map(Duration::from_millis),
        },
        Request::Commit { unit, operations } => Operation::Commit { unit, operations },
        Request::Rollback { unit } => Operation::Rollback { unit },
        Request::Prepare {
            unit,
            operations,
            xid,
        } => Operation::Prepare {
            unit,
            operations,
            xid,
        },
        Request::Resolve { xid, commit } => Operation::Resolve {
            xid,
            resolution: if commit {
                Resolution::Commit
            } else {
                Resolution::Backout
            },
        },
        Request::Recover { after } => Operation::ListPrepared { after },
        Request::Browse {
            handle,
            selector,
            after,
            count,
            bodies,
        } => Operation::Browse(Browse {
            handle,
            selector,
            after,
            count,
            bodies: Bodies::whole_if(bodies),
        }),
        Request::List {
            handle,
            message_id,
            after,
        } => Operation::List {
            handle,
            message_id,
            after,
        },
        Request::Count { handle } => Operation::Count { handle },
        Request::Redrive {
            handle,
            messages,
            action,
            dry_run,
        } => Operation::Redrive {
            handle,
            chosen: Chosen::ById(messages),
            action,
            dry_run,
        },
        Request::RedriveListed {
            handle,
            messages,
            action,
            dry_run,
        } => Operation::Redrive {
            handle,
            chosen: Chosen::Listed(messages),
            action,
            dry_run,
        },
        Request::Launch { delivery } => Operation::Launch { delivery },
        Request::Adopt { handle, queue } => Operation::Adopt { handle, queue },
        Request::HoldLog {} => Operation::HoldLog,
        Request::ReleaseLog {} => Operation::ReleaseLog,
        Request::Settled { below } => Operation::ForgetBelow { number: below },
    };
    Translated::Operation(operation)
}

fn subscription(filter: String, durable: Option<String>, new_only: bool) -> Subscribe {
    Subscribe {
        filter,
        is_durable: durable.is_some(),
        name: durable,
        new_only,
        ..Subscribe::default()
    }
}

/// The interval that a client asked for, within the limits of the broker and of its channel.
pub fn agree_heartbeat(asked: Duration, connected: &Connected) -> Duration {
    let channel_limit = connected.max_heartbeat.unwrap_or(LONGEST_HEARTBEAT);
    asked
        .min(channel_limit)
        .clamp(SHORTEST_HEARTBEAT, LONGEST_HEARTBEAT)
}

/// Encodes the events of one client.
#[derive(Debug)]
pub struct Encoder {
    /// This broker's name.
    pub qmgr: Arc<str>,
    /// The agreed interval, which the `Welcome` frame states.
    pub heartbeat: Duration,
    /// The agreed version, likewise.
    pub version: u16,
}

impl Encoder {
    fn push_reply(&self, number: u64, reply: Reply, out: &mut Outbound) {
        let response = match reply {
            Reply::Output { outcome, text } => {
                return out.push(number, &Response::Output { outcome }, text);
            }
            Reply::Connected(connected) => Response::Welcome {
                version: self.version,
                qmgr: self.qmgr.to_string(),
                ticket: connected.ticket,
                max_length: connected.max_length,
                heartbeat_ms: self.heartbeat.as_millis() as u32,
            },
            Reply::Done => Response::Done {},
            Reply::Refused(refusal) => Response::Refused { refusal },
            Reply::Duplicate(original) => Response::Duplicate { original },
            Reply::Opened { name, owns_queue } => Response::Opened { name, owns_queue },
            Reply::Subscribed(subscribed) => Response::Opened {
                name: subscribed.queue,
                owns_queue: !subscribed.is_durable,
            },
            Reply::Pulling { uptime } => Response::Pulling {
                uptime_us: uptime.as_micros() as u64,
            },
            Reply::Pace { paced } => Response::Pace { paced },
            Reply::BrowseEnd { next } => Response::BrowseEnd { next },
            Reply::Listed { messages, next } => Response::Listed { messages, next },
            Reply::Counted(depths) => Response::Counted { depths },
            Reply::Redriven(refusals) => Response::Redriven { refusals },
            Reply::Prepared(xids) => Response::Prepared { xids },
            Reply::Launch(launch) => Response::Run { launch },
            Reply::LogHeld(log) => Response::LogHeld { log },
            Reply::Traced(steps) => Response::Traced { steps },
        };
        out.push_start(number, &response, 0);
    }
}

impl Encode for Encoder {
    fn push_event(&self, event: Event, out: &mut Outbound) {
        if let Event::Reply { number, reply } = event {
            self.push_reply(number, reply, out);
        }
    }

    fn push_message_start(&self, message: &Outgoing, envelope: Envelope, out: &mut Outbound) {
        let (stamp, mut descriptor) = message.describe(envelope, &self.qmgr);
        if self.version == VERSION {
            descriptor.extension = Extension::default();
        }
        let response = match message.purpose {
            Purpose::Delivery {
                delivery,
                lease,
                offer: Some(terms),
            } => Response::Offer {
                delivery,
                lease_ms: lease.map(|lease| lease.as_millis() as u64),
                uptime_us: terms.uptime.as_micros() as u64,
                expires_in_us: terms.expires_in.map(|left| left.as_micros() as u64),
                paced: terms.paced,
                stamp: Box::new(stamp),
                descriptor: Box::new(descriptor),
            },
            Purpose::Delivery {
                delivery,
                lease,
                offer: None,
            } => Response::Delivery {
                delivery,
                lease_ms: lease.map(|lease| lease.as_millis() as u64),
                stamp: Box::new(stamp),
                descriptor: Box::new(descriptor),
            },
            Purpose::Browse { standing, .. } => Response::Browsed {
                standing,
                stamp: Box::new(stamp),
                descriptor: Box::new(descriptor),
            },
            Purpose::Transfer(_) => unreachable!("only a channel transfers messages"),
        };
        out.push_start(message.number, &response, message.length as usize);
    }
}
