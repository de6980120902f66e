//! The bytes of every kind of record. A released record must keep them for ever.

use keelmq_protocol::{SessionId, Ticket};

use super::*;

#[test]
fn records_keep_their_bytes() {
    let object = ObjectId(1);
    let queue = QueueId(2);
    let message = Id(3);
    let unit = UnitId(4);
    let failure = Some(Failure {
        reason: 2362,
        holds_key: true,
    });
    let counts = || Counts {
        backouts: 7,
        history: History {
            retries: 2,
            due: Some(3),
            last_error: Some("e".into()),
            failure,
        },
    };
    let put = |standing, correl_id: CorrelId, header| Record::Message {
        state: MessageState {
            id: message,
            queue,
            message_id: MessageId([7; 24]),
            persistent: true,
            priority: 5,
            place: QueuePosition::new(5, 6),
            standing,
            counts: counts(),
            expires_at: Some(8),
            chunked: Some((Id(11), 9)),
            header,
        },
        envelope: Envelope {
            put_time: 10,
            user: "u".into(),
            correl_id: Some(correl_id),
            reply_to: Some("R@QM".into()),
            content_type: Some("t".into()),
            extension: Default::default(),
            properties: [("k".into(), "v".into())].into(),
            key: Some("y".into()),
            reports: Reports {
                arrival: true,
                delivery: false,
                expiry: true,
                exception: false,
            },
            feedback: Some(Feedback::ARRIVED),
            publication: Some(
                Publication {
                    topic: "t".into(),
                    retained: true,
                }
                .into(),
            ),
            origin: Origin::Administrator,
        },
    };
    let link = LinkId(5);
    let transit = Transit {
        destination: Address::from("D@QM").into(),
        hops: 2,
        may_drop_persistence: true,
    };
    let header = DeadLetterHeader {
        reason: 2053,
        text: "t".into(),
        intended: "I@QM".into(),
        time: 6,
        by_qmgr: "B".into(),
        by: "C".into(),
        backout: Some(Backout {
            backouts: 1,
            retries: 2,
            trail: vec![queue],
            held_turn: Some((queue, 3)),
        }),
    };
    let linked = |desired| Record::Link {
        link,
        state: LinkState {
            desired,
            number: 6,
            batch: 7,
            was_reset: true,
            last_reset: 12,
            receiver: Some([9; 16]),
            last_bound: 8,
            batches: [(10, 11)].into(),
            ..LinkState::new(ChannelId(1), "P".into())
        },
    };
    let values = [
        Value::Number(300),
        Value::Text("t".into()),
        Value::Flag(true),
        Value::Time(2),
    ];
    let ticket = Ticket {
        session: SessionId([9; 16]),
        secret: [8; 16],
    };
    let mut session = SessionState {
        ticket,
        user: "u".into(),
        done: Default::default(),
    };
    session.done.forget_below(70);
    session.done.insert(130);
    let mut records = vec![
        Record::Checkpoint { next_id: 1 << 40 },
        Record::Define {
            object,
            kind: Kind::LocalQueue,
            name: "Q".into(),
            attributes: values.map(|value| ("A".into(), value)).into(),
        },
        Record::Delete { object },
        Record::Clear { queue },
        put(Standing::Queued, "c".into(), None),
        put(Standing::PutIn(unit), MessageId([8; 24]).into(), None),
        put(Standing::TakenIn(unit), "c".into(), None),
        put(
            Standing::Bound { link, number: 6 },
            "c".into(),
            Some(Header::Transit(transit)),
        ),
        put(
            Standing::Queued,
            "c".into(),
            Some(Header::Retained("t".into())),
        ),
        put(Standing::Queued, "c".into(), Some(Header::Trigger(queue))),
        Record::Chunk {
            body: message,
            index: 1,
        },
        Record::Remove { message },
        Record::Requeue {
            message,
            counts: counts(),
        },
        Record::Take { message, unit },
        Record::Commit {
            unit,
            first_sequence: 5,
            puts: 6,
        },
        Record::Rollback {
            unit,
            counted: true,
        },
        Record::Move {
            message,
            queue,
            place: QueuePosition::new(1, 2),
            header: Some(Header::Dead(header.into())),
            counts: counts(),
        },
        linked(DesiredState::Inactive),
        linked(DesiredState::Started),
        linked(DesiredState::Stopped),
        Record::Batch {
            link,
            batch: 6,
            first: 7,
        },
        Record::Bind {
            link,
            message,
            number: 6,
            place: QueuePosition::in_front(7),
        },
        Record::Confirm {
            link,
            number: 6,
            batch: 7,
        },
        Record::Unbind { link },
        Record::Receive {
            link,
            number: 6,
            batch: 7,
            unit,
            first_sequence: 8,
            puts: 9,
        },
        Record::Prepare {
            unit,
            prepared: Prepared {
                xid: "x".into(),
                user: "u".into(),
                time: 5,
                puts: 6,
            },
        },
        Record::EndGroup,
        Record::AbandonGroup,
        Record::Session {
            session: SessionKey(5),
            state: session,
        },
        Record::EndSession {
            session: SessionKey(5),
        },
        Record::Dedup {
            id: Id(5),
            entry: DedupEntry {
                key: "Q k".into(),
                message_id: MessageId([7; 24]),
                until: 6,
                unit: Some(unit),
            },
        },
    ];
    records.extend(Kind::ALL.map(|kind| Record::Define {
        object,
        kind,
        name: kind.keyword().into(),
        attributes: Vec::new(),
    }));

    records.push(Record::Clock(ClockOffset {
        offset: -5,
        first_id: 6,
        wall: 7,
        behind: 8,
    }));
    records.push(Record::Expire { message: Id(9) });

    let mut lines = String::new();
    let marks = [
        Mark::InGroup,
        Mark::Request(RequestMark {
            session: SessionKey(5),
            number: 6,
            settled: 7,
        }),
    ];
    let marked = records
        .into_iter()
        .zip(marks.into_iter().chain(std::iter::repeat(Mark::Plain)));
    let damaged = Record::Chunk {
        body: Id(5),
        index: 1,
    };
    let mut extended = put(Standing::Queued, "c".into(), None);
    if let Record::Message { envelope, .. } = &mut extended {
        envelope.extension.set_subject("s");
    }
    for (record, mark) in marked.chain([
        (damaged, Mark::Damaged),
        (extended, Mark::Plain),
        (Record::Release { before: 300 }, Mark::Plain),
    ]) {
        let record = Entry { record, mark };
        let mut bytes = bytes::BytesMut::new();
        record.encode(&mut bytes);
        assert_eq!(Entry::decode(&bytes).unwrap(), record);
        lines += &(hex::encode(bytes) + "\n");
    }
    assert!(
        lines == include_str!("golden.txt"),
        "the records are now:\n{lines}"
    );
}
