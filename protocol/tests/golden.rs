//! The bytes of every kind of frame. A released kind must keep them for ever.

use std::fmt::Debug;

use bytes::{Buf, Bytes, BytesMut};
use keelmq_protocol::*;
use tokio_util::codec::Decoder as _;

const TICKET: Ticket = Ticket {
    session: SessionId([9; 16]),
    secret: [8; 16],
};

/// Checks each frame's kind and fields against a line of `expected`, both ways.
fn check<F: Frame + Debug + PartialEq>(frames: Vec<F>, expected: &str) {
    let mut lines = String::new();
    for frame in frames {
        let mut outbound = Outbound::default();
        outbound.push(1, &frame, Bytes::new());
        let mut bytes = BytesMut::from(outbound.copy_to_bytes(outbound.remaining()));
        lines += format!("{} {}", frame.kind(), hex::encode(&bytes[16..])).trim_end();
        lines.push('\n');
        let decoded = Decoder::<F>::new(1024, 1024).decode(&mut bytes).unwrap();
        assert_eq!(
            decoded,
            Some(Piece::Whole {
                number: 1,
                frame,
                body: Bytes::new()
            })
        );
    }
    assert!(lines == expected, "the frames are now:\n{lines}");
}

fn descriptor() -> Descriptor {
    Descriptor {
        correl_id: Some("c".into()),
        reply_to: Some("R@QM".into()),
        content_type: Some("t".into()),
        properties: [("k".into(), "v".into())].into(),
        extension: Default::default(),
        key: Some("y".into()),
        reports: Reports {
            arrival: true,
            delivery: false,
            expiry: true,
            exception: false,
        },
    }
}

fn refusal() -> Refusal {
    Refusal {
        cause: Some(Reason::Q_FULL),
        retry_after_ms: Some(2),
        ..Refusal::new(Reason::BACKED_OUT, "why")
    }
}

fn stamp() -> Stamp {
    let letter = DeadLetter {
        cause: refusal(),
        intended: "I@QM".into(),
        time: 6,
        by_qmgr: "B".into(),
        by: "C".into(),
    };
    Stamp {
        id: MessageId([7; 24]),
        persistent: true,
        priority: 2,
        backout_count: 3,
        put_time: 4,
        expires_at: Some(5),
        user: "u".into(),
        destination: Some(Address::from("D@QM").into()),
        dead_letter: Some(letter.into()),
        retry_count: 6,
        last_error: Some("e".into()),
        due_at: Some(7),
        feedback: Some(Feedback::ARRIVED),
        publication: Some(
            Publication {
                topic: "t".into(),
                retained: true,
            }
            .into(),
        ),
    }
}

fn steps() -> Vec<RouteStep> {
    vec![RouteStep {
        qmgr: "QM".into(),
        object: "O".into(),
        max_length: Some(2),
        optional: false,
        note: Some("n".into()),
        problem: Some(refusal()),
    }]
}

#[test]
fn the_header_is_as_documented() {
    let put = Request::Put {
        target: PutTarget::Address("Q".into()),
        unit: None,
        options: PutOptions::default(),
        descriptor: Box::default(),
    };
    let mut outbound = Outbound::default();
    outbound.push(1, &put, "hi".into());
    let documented = "26000000 0600 1400 0100000000000000  01 0151 00  00  000000000000  000000000000000000  6869";
    assert_eq!(
        hex::encode(outbound.copy_to_bytes(outbound.remaining())),
        documented.replace(' ', "")
    );
}

#[test]
fn requests_keep_their_bytes() {
    let id = MessageId([7; 24]);
    let selector = Selector {
        message_id: Some(id),
        correl_id: Some(id.into()),
    };
    let put = |persistence| Request::Put {
        target: PutTarget::Handle {
            handle: 1,
            after: Some(300),
        },
        unit: Some(2),
        options: PutOptions {
            persistence,
            priority: Some(9),
            expiry_ms: Some(70_000),
            dedup_id: Some("d".into()),
            delay_ms: Some(2),
            retain: true,
        },
        descriptor: descriptor().into(),
    };
    let redrive = |action| Request::Redrive {
        handle: 1,
        messages: vec![id],
        action,
        dry_run: true,
    };
    let hello = |continuity| Request::Hello {
        magic: MAGIC,
        min_version: 1,
        max_version: 1,
        heartbeat_ms: 10_000,
        application: "x".into(),
        channel: Some("C".into()),
        continuity,
        login: Some(Login {
            user: "u".into(),
            password: "p".into(),
        }),
    };
    let requests = vec![
        hello(Continuity::None),
        hello(Continuity::Begin),
        hello(Continuity::Resume(Resumption {
            qmgr: "QM".into(),
            ticket: TICKET,
            sent_through: 2,
            last_delivery: 3,
        })),
        Request::Heartbeat {},
        Request::Goodbye {},
        Request::Open {
            handle: 1,
            address: "Q".into(),
            dynamic_name: Some("D*".into()),
            producer: true,
            last_stored: 2,
        },
        Request::Close { handle: 1 },
        put(Persistence::Persistent),
        put(Persistence::NonPersistent),
        put(Persistence::AsQueue),
        Request::Get {
            handle: 1,
            selector: selector.clone(),
            wait_ms: Some(2),
        },
        Request::Consume {
            handle: 1,
            messages: 2,
            bytes: 1 << 40,
            paced: true,
            replaces: Some((3, 4)),
        },
        Request::Credit {
            consumer: 1,
            messages: 2,
            bytes: 3,
        },
        Request::Cancel {
            request: 1,
            seen_through: 2,
        },
        Request::Ack {
            delivery: 3,
            unit: Some(2),
        },
        Request::Return {
            delivery: 2,
            counted: true,
            error: Some("e".into()),
        },
        Request::Commit {
            unit: 1,
            operations: 2,
        },
        Request::Rollback { unit: 1 },
        Request::Browse {
            handle: 1,
            selector,
            after: 2,
            count: 3,
            bodies: true,
        },
        Request::Command {
            format: OutputFormat::Json,
            first_line: 2,
        },
        Request::Route {
            address: "Q".into(),
        },
        redrive(Redrive::Replay),
        redrive(Redrive::MoveTo("Q".into())),
        redrive(Redrive::Discard),
        Request::HoldLog {},
        Request::ReleaseLog {},
        Request::Settled { below: 2 },
        Request::Retry {
            delivery: 1,
            delay_ms: Some(2),
            error: Some("e".into()),
        },
        Request::Reject {
            delivery: 1,
            error: "e".into(),
        },
        Request::Extend {
            delivery: 1,
            lease_ms: Some(2),
        },
        Request::Count { handle: 1 },
        Request::Prepare {
            unit: 1,
            operations: 2,
            xid: "x".into(),
        },
        Request::Resolve {
            xid: "x".into(),
            commit: true,
        },
        Request::Recover { after: "x".into() },
        Request::OpenTopic {
            handle: 1,
            topic: "t".into(),
            last_stored: 2,
        },
        Request::Subscribe {
            handle: 1,
            filter: "#".into(),
            durable: Some("d".into()),
            new_only: true,
        },
        Request::Unsubscribe { name: "d".into() },
        Request::Launch { delivery: 1 },
        Request::Adopt {
            handle: 1,
            queue: "Q".into(),
        },
        Request::Status {},
        Request::List {
            handle: 1,
            message_id: Some(id),
            after: 2,
        },
        Request::RedriveListed {
            handle: 1,
            messages: vec![MessageRef { stored: 2, id }],
            action: Redrive::Discard,
            dry_run: true,
        },
        Request::Pull {
            handle: 1,
            bytes: 2,
            replaces: Some((3, 4)),
        },
        Request::Demand {
            consumer: 1,
            waiting: 2,
            ahead: 3,
        },
        Request::Taken {
            deliveries: vec![(2, 3)],
        },
    ];
    check(requests, include_str!("golden/requests.txt"));
}

#[test]
fn responses_keep_their_bytes() {
    let stamp = stamp();
    let responses = vec![
        Response::Welcome {
            version: 1,
            qmgr: "QM".into(),
            ticket: TICKET,
            max_length: 2,
            heartbeat_ms: 3,
        },
        Response::Heartbeat {},
        Response::Done {},
        Response::Refused { refusal: refusal() },
        Response::Opened {
            name: "Q".into(),
            owns_queue: true,
        },
        Response::Delivery {
            delivery: 6,
            lease_ms: Some(7),
            stamp: stamp.clone().into(),
            descriptor: descriptor().into(),
        },
        Response::Browsed {
            standing: MessageStanding::Parked,
            stamp: stamp.clone().into(),
            descriptor: descriptor().into(),
        },
        Response::BrowseEnd { next: Some(2) },
        Response::Output {
            outcome: Outcome::Failed,
        },
        Response::Output {
            outcome: Outcome::SyntaxError,
        },
        Response::Traced { steps: steps() },
        Response::Redriven {
            refusals: vec![None, Some(refusal())],
        },
        Response::LogHeld {
            log: HeldLog {
                folder: "/d".into(),
                first: 1,
                last: 2,
                end: 3,
            },
        },
        Response::Duplicate {
            original: MessageId([7; 24]),
        },
        Response::Pace { paced: true },
        Response::Counted {
            depths: Depths {
                ready: 1,
                held: 2,
                delayed: 3,
                blocked: 4,
                parked: 5,
            },
        },
        Response::Prepared {
            xids: vec!["x".into()],
        },
        Response::Run {
            launch: Box::new(Launch {
                queue: "Q".into(),
                process: "P".into(),
                applicid: "a".into(),
                envrdata: "e".into(),
                userdata: "u".into(),
                trigdata: "t".into(),
            }),
        },
        Response::Listed {
            messages: vec![Listed {
                message: MessageRef {
                    stored: 2,
                    id: MessageId([7; 24]),
                },
                standing: MessageStanding::Damaged,
                dead_letter: Some((Reason::Q_FULL, "Q".into())),
                length: 4,
                expired: true,
            }],
            next: Some(3),
        },
        Response::Pulling { uptime_us: 2 },
        Response::Offer {
            delivery: 6,
            lease_ms: Some(7),
            uptime_us: 2,
            expires_in_us: Some(3),
            paced: true,
            stamp: stamp.into(),
            descriptor: descriptor().into(),
        },
    ];
    check(responses, include_str!("golden/responses.txt"));
}

#[test]
fn channel_frames_keep_their_bytes() {
    let join = |intent| ChannelFrame::Join {
        magic: MAGIC,
        min_version: 1,
        max_version: 2,
        channel: "C".into(),
        qmgr: "QM".into(),
        intent,
    };
    let obstacle = StallReason {
        paused: true,
        refusal: refusal(),
    };
    let frames = vec![
        ChannelFrame::Heartbeat {},
        ChannelFrame::Refused { refusal: refusal() },
        join(Intent::Send),
        join(Intent::Receive),
        join(Intent::Probe),
        ChannelFrame::Terms {
            qmgr: "QM".into(),
            terms: Terms {
                max_length: 2,
                batch_size: 3,
                heartbeat: 4,
                fast: true,
            },
        },
        ChannelFrame::Position {
            identity: [9; 16],
            number: 2,
            batch: 3,
            was_reset: true,
        },
        ChannelFrame::Reset {
            number: 1,
            batch: 2,
        },
        ChannelFrame::Message {
            number: Some(2),
            batch: 3,
            sent_at: 4,
            hops: 5,
            may_drop_persistence: false,
            stamp: stamp().into(),
            descriptor: descriptor().into(),
        },
        ChannelFrame::EndBatch {},
        ChannelFrame::Confirm {
            count: 1,
            number: 2,
        },
        ChannelFrame::Halt {
            obstacle: obstacle.clone(),
        },
        ChannelFrame::Rewound {},
        ChannelFrame::Obstructed {
            obstacle: Some(obstacle),
        },
        ChannelFrame::Goodbye {},
        ChannelFrame::Trace {
            id: 2,
            address: Some("Q".into()),
            hops: 3,
        },
        ChannelFrame::Traced {
            id: 2,
            steps: steps(),
        },
    ];
    check(frames, include_str!("golden/channel_frames.txt"));
}

#[test]
fn what_version_2_adds_keeps_its_bytes() {
    let mut extended = Descriptor::default();
    extended.set_properties([("n".to_owned(), 5.into())]);
    extended.extension.set_sender_id(&"i".into());
    extended.extension.set_subject("s");
    extended.extension.set_key_sequence(2);
    extended.extension.set_creation_time(3);
    let requests = vec![
        Request::Put {
            target: PutTarget::Address("Q".into()),
            unit: None,
            options: PutOptions::default(),
            descriptor: extended.into(),
        },
        Request::OpenSelected {
            handle: 1,
            address: "Q".into(),
            selector: "a".into(),
        },
        Request::SubscribeSelected {
            handle: 1,
            filter: "t".into(),
            durable: Some("d".into()),
            new_only: true,
            selector: "a".into(),
        },
        Request::GroupStatus {},
        Request::GroupSwitch {
            to: Some("m".into()),
        },
        Request::Import {
            target: PutTarget::Address("Q".into()),
            options: PutOptions::default(),
            import: Box::new(keelmq_protocol::Import {
                stamp: Some(Stamp::new(MessageId([1; 24]), 2)),
                progress: Some(keelmq_protocol::Progress {
                    file: [3; 16],
                    number: 4,
                    hash: [5; 16],
                }),
            }),
            descriptor: Default::default(),
        },
        Request::Redrive {
            handle: 1,
            messages: Vec::new(),
            action: Redrive::Forward("Q".into()),
            dry_run: false,
        },
    ];
    check(requests, include_str!("golden/version_2.txt"));
    check(
        vec![ChannelFrame::Version { version: 2 }],
        include_str!("golden/channel_version.txt"),
    );
}
