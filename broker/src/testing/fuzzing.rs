//! What any bytes must not break. `cargo fuzz` and the seeded tests below run the same functions.

use std::sync::{Arc, LazyLock};

use bytes::{Buf, Bytes, BytesMut};
use keelmq_protocol::{
    ChannelFrame, Continuity, Decoder, Descriptor, Frame, MessageId, Outbound, OutputFormat, Piece,
    PutTarget, Reason, Request, Response, SessionId, Ticket,
};
use keelmq_storage::disk::{Disk, FakeDisk};
use keelmq_storage::{Log, NewLog, Position, Reader, SegmentSize};
use tokio_util::codec::Decoder as _;

use crate::compactor::Host;
use crate::engine::{
    Call, ConnectionId, DisconnectReason, Engine, Lender, Logged, Now, Peer, Promotion, Replica,
};
use crate::frontend::amqp::bridge::{Bridge, Settings};
use crate::journal::{Entry, Envelope, Record};
use crate::selector::{Expression, Subject};
use crate::testing::frames::{items_of, submit};
use crate::{fetch, mqsc, scanner};

const NEW: NewLog = NewLog {
    segment_size: SegmentSize::MIN,
    identity: [7; 16],
    secret: 9,
};

fn engine(disk: &FakeDisk) -> (Engine, keelmq_storage::Writer, Reader, ConnectionId) {
    let Log {
        reader,
        tail,
        writer,
        identity,
        ..
    } = keelmq_storage::open(Arc::new(disk.clone()), NEW, |_, _| Ok(())).unwrap();
    let promotion = Promotion {
        new_qmgr_name: "QM",
        identity,
        seed: 1,
        wall: 0,
        log_folder: String::new(),
        is_replicated: false,
    };
    let mut engine = Replica::default().promote(tail, promotion).unwrap();
    run_script(&mut engine, "DEFINE QLOCAL(Q)");
    let (peer, ticket) = (
        Peer::named("", true),
        Ticket {
            session: SessionId([1; 16]),
            secret: [2; 16],
        },
    );
    let (connection, _) = engine
        .connect(peer, ticket, None, &Continuity::Begin, 0)
        .unwrap();
    (engine, writer, reader, connection)
}

fn run_script(engine: &mut Engine, script: &str) {
    for statement in mqsc::split(script, 1) {
        let report = mqsc::parse(&statement).map_or_else(
            |_| Some(mqsc::check(&statement)),
            |command| mqsc::execute(engine, &crate::engine::Peer::named("", true), &command).ok(),
        );
        for format in [OutputFormat::Text, OutputFormat::Json] {
            assert!(
                report
                    .iter()
                    .all(|report| report.render(format).ends_with('\n'))
            );
        }
    }
}

/// Every statement gives a report, and whatever it logs can be replayed.
pub fn mqsc(bytes: &[u8]) {
    let (disk, script) = (FakeDisk::default(), String::from_utf8_lossy(bytes));
    let (mut engine, writer, _, _) = engine(&disk);
    mqsc::completions(&script, &[]);
    run_script(&mut engine, &script);
    check_replay(engine, writer, &disk);
}

/// What decodes also encodes to the same frame, and no run of requests upsets the engine or its log.
pub fn wire(bytes: &[u8]) {
    pieces::<Response>(bytes);
    pieces::<ChannelFrame>(bytes);
    let requests = pieces::<Request>(bytes);
    if requests.is_empty() {
        return;
    }
    let disk = FakeDisk::default();
    let (mut engine, writer, _, connection) = engine(&disk);
    _ = requests
        .into_iter()
        .try_for_each(|piece| submit(&mut engine, connection, piece));
    engine.tick();
    engine.disconnect(connection, DisconnectReason::ClientLeft);
    check_replay(engine, writer, &disk);
}

/// No frames that follow an AMQP client's open frame upset the decoder, the bridge, the engine or its log.
pub fn amqp(bytes: &[u8]) {
    let disk = FakeDisk::default();
    let (engine, writer, reader, connection) = engine(&disk);
    let mut broker = Unthreaded { engine, writer };
    let mut bridge = Bridge::new(Settings {
        qmgr: "QM".into(),
        user: "".into(),
        client_id: "fuzzer".into(),
        session: SessionId([1; 16]),
        max_frame: 512,
        piece_length: 256,
        is_qpid_jms: false,
    });
    // One frame arrives at a time, because a client waits for the broker's answers.
    let mut rest = bytes;
    while let Some(size) = rest.first_chunk().copied().map(u32::from_be_bytes)
        && let Some((frame, after)) = rest.split_at_checked(size.max(8) as usize)
        && bridge.read(&mut frame.into()).is_ok()
    {
        rest = after;
        broker.serve(&mut bridge, connection, &reader);
    }
    broker
        .engine
        .disconnect(connection, DisconnectReason::ClientLeft);
    check_replay(broker.engine, broker.writer, &disk);
}

struct Unthreaded {
    engine: Engine,
    writer: keelmq_storage::Writer,
}

impl Lender for Unthreaded {
    fn with_engine<T>(&mut self, work: impl FnOnce(&mut Engine) -> T) -> T {
        self.engine.set_time(Now::default());
        let result = work(&mut self.engine);
        self.engine.follow_up();
        result
    }
}

impl Host for Unthreaded {
    fn wait_for(&mut self, _: Position) -> bool {
        while let Some(frame) = self.engine.take_frame() {
            self.engine.synced(self.writer.write(frame).unwrap());
        }
        true
    }
}

impl Unthreaded {
    /// Runs until neither the bridge nor the engine has more for the other.
    fn serve(&mut self, bridge: &mut Bridge, connection: ConnectionId, reader: &Reader) {
        loop {
            for (number, operation) in bridge.context.calls.batch.drain(..) {
                self.with_engine(|engine| engine.submit(Call { connection, number }, operation))
                    .unwrap();
            }
            while scanner::step(self, reader).unwrap() {}
            self.wait_for(Position::default());
            for (_, event) in self.engine.events().collect::<Vec<_>>() {
                let read = |logged: &Logged| {
                    fetch::read(self, reader, std::slice::from_ref(logged))
                        .remove(0)
                        .ok()
                };
                for item in items_of(event, read).unwrap() {
                    bridge.handle_item(item);
                }
            }
            bridge
                .context
                .endpoint
                .swap_output(&mut Outbound::default());
            if bridge.context.calls.batch.is_empty() || bridge.context.endpoint.is_blocked() {
                return;
            }
        }
    }
}

/// Any text is refused as a selector, or can be tested against a message.
pub fn selector(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let mut descriptor = Descriptor::default();
    let values = [
        ("i", 7.into()),
        ("l", i64::MIN.into()),
        ("d", f64::NAN.into()),
        ("s", "a_é%".into()),
    ];
    descriptor.set_properties(values.map(|(name, value)| (name.to_owned(), value)));
    let envelope = Envelope::new(0, "".into(), descriptor);
    match Expression::parse(&text) {
        Ok(None) => assert!(text.trim().is_empty()),
        Ok(Some(expression)) => {
            _ = expression.selects(&Subject::new(&envelope, MessageId([0; 24]), 0, true))
        }
        Err(refusal) => assert_eq!(refusal.reason, Reason::SELECTOR_SYNTAX_ERROR),
    }
}

fn pieces<F: Frame + PartialEq + std::fmt::Debug>(bytes: &[u8]) -> Vec<Piece<F>> {
    let (mut input, mut decoder) = (BytesMut::from(bytes), Decoder::<F>::new(u32::MAX, 256));
    let pieces: Vec<_> = std::iter::from_fn(|| decoder.decode(&mut input).ok()?).collect();
    for piece in &pieces {
        if let Piece::Whole {
            number,
            frame,
            body,
        } = piece
        {
            let mut out = Outbound::default();
            out.push(*number, frame, body.clone());
            let again = Decoder::<F>::new(u32::MAX, 256)
                .decode(&mut out.copy_to_bytes(out.remaining()).into());
            assert_eq!(again.unwrap().as_ref(), Some(piece));
        }
    }
    pieces
}

fn check_replay(mut engine: Engine, mut writer: keelmq_storage::Writer, disk: &FakeDisk) {
    engine.follow_up();
    std::iter::from_fn(|| engine.take_frame()).for_each(|frame| _ = writer.write(frame).unwrap());
    let mut replica = Replica::default();
    let log = keelmq_storage::open(Arc::new(disk.clone()), NEW, |extent, fields| {
        replica.apply(extent, fields)
    })
    .unwrap();
    let promotion = Promotion {
        new_qmgr_name: "QM",
        identity: log.identity,
        seed: 1,
        wall: 0,
        log_folder: String::new(),
        is_replicated: false,
    };
    assert!(
        replica
            .promote(log.tail, promotion)
            .unwrap()
            .inspector()
            .message_count()
            <= engine.inspector().message_count()
    );
}

const MESSAGES: u8 = 24;

fn body(number: u8) -> Bytes {
    vec![number; 50_000].into()
}

/// Two segments, with each message in a frame of its own.
static SOUND: LazyLock<FakeDisk> = LazyLock::new(|| {
    let disk = FakeDisk::default();
    let (mut engine, mut writer, _, connection) = engine(&disk);
    for number in 1..=MESSAGES {
        let frame = Request::Put {
            target: PutTarget::Address("Q".into()),
            unit: None,
            options: Default::default(),
            descriptor: Default::default(),
        };
        submit(
            &mut engine,
            connection,
            Piece::Whole {
                number: number.into(),
                frame,
                body: body(number),
            },
        )
        .unwrap();
        std::iter::from_fn(|| engine.take_frame())
            .for_each(|frame| _ = writer.write(frame).unwrap());
    }
    // A start ends the log with a closing frame, so that no damage passes for a torn write.
    keelmq_storage::open(Arc::new(disk.clone()), NEW, |_, _| Ok(())).unwrap();
    disk
});

/// The bytes say where to overwrite a sound log, and with what. Recovery refuses, or gives no gap and no wrong body.
pub fn recovery(bytes: &[u8]) {
    _ = Entry::decode(bytes);
    let (disk, mut names) = (SOUND.synced_only(), SOUND.list().unwrap());
    names.sort();
    for edit in bytes.chunks_exact(12).take(8) {
        let file = disk
            .open(&names[usize::from(edit[0]) % names.len()])
            .unwrap();
        let (within, length) = (
            u64::from(u16::from_le_bytes([edit[2], edit[3]]) >> (edit[4] % 12)),
            file.length().unwrap(),
        );
        let offset = (u64::from(edit[1]) * 4096 + within) % length;
        file.write_at(&edit[5..][..(length - offset).min(7) as usize], offset)
            .unwrap();
    }
    let mut messages = Vec::new();
    let opened = keelmq_storage::open(Arc::new(disk), NEW, |extent, fields| {
        messages.extend(
            matches!(
                Entry::decode(fields).unwrap().record,
                Record::Message { .. }
            )
            .then_some(extent),
        );
        Ok(())
    });
    let Ok(log) = opened else { return };
    // With its closing frame damaged too, the last frame may pass for a torn write, which is reported.
    assert!(
        messages.len() == usize::from(MESSAGES) || log.torn_tail.is_some(),
        "a silent gap"
    );
    for (number, extent) in (1..).zip(messages) {
        let read = log.reader.read(&[log.tail.pin(extent)]).remove(0);
        assert!(
            read.into_iter().all(|record| record.body == body(number)),
            "a wrong body"
        );
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    /// Runs each kept input as it is, and with seeded changes.
    fn shake(name: &str, target: fn(&[u8])) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../fuzz/kept")
            .join(name);
        let mut paths: Vec<_> = folder
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect();
        paths.sort();
        let kept: Vec<Vec<u8>> = paths
            .iter()
            .map(|path| std::fs::read(path).unwrap())
            .collect();
        kept.iter().for_each(|input| target(input));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut input = random.choice(&kept).expect("an input is kept").clone();
            for _ in 0..random.u8(1..5) {
                let (at, from) = (random.usize(..input.len()), random.usize(..input.len()));
                input[at] = if random.bool() {
                    input[from]
                } else {
                    random.u8(..)
                };
            }
            target(&input);
        }
    }

    #[test]
    fn no_script_upsets_the_engine() {
        shake("mqsc", mqsc);
    }

    #[test]
    fn no_frames_upset_the_codec_or_the_engine() {
        shake("wire", wire);
    }

    #[test]
    fn no_amqp_frames_upset_the_decoder_or_the_engine() {
        shake("amqp", amqp);
    }

    #[test]
    fn no_text_upsets_the_selector_parser() {
        shake("selector", selector);
    }

    #[test]
    fn no_damage_gives_a_silent_gap_or_a_wrong_body() {
        shake("recovery", recovery);
    }
}
