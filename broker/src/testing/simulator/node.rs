//! One simulated broker: the real engine and log, on a fake disk.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use keelmq_protocol::Outbound;
use keelmq_storage::disk::{Disk, FakeDisk};
use keelmq_storage::{Error, NewLog, Position, Reader, SegmentSize, Writer};

use crate::compactor::{Compactor, Host};
use crate::engine::{Engine, Event, Lender, Logged, Peer, Promotion, Purpose, Replica};
use crate::fetch::{self, FetchError, Fetched};
use crate::frontend::encode::Encode;
use crate::frontend::{channel, native};
use crate::mqsc;
use crate::objects::Namespace;
use crate::server::outbox::Item;
use crate::testing::frames;

pub const SEGMENT: u64 = 1 << 20;

/// Any other error, such as a full disk, is one that the broker must never meet.
pub fn assert_injected(error: &Error) {
    let is_injected =
        matches!(error, Error::Io { cause, .. } if cause.kind() == std::io::ErrorKind::Other);
    assert!(
        is_injected || matches!(error, Error::Closed),
        "the broker stops, because {error}"
    );
}

pub struct Node {
    name: &'static str,
    pub disk: FakeDisk,
    pub engine: Engine,
    writer: Writer,
    pub reader: Reader,
    /// None while a step of it runs.
    pub compactor: Option<Compactor>,
    /// It syncs nothing more, and is about to restart.
    pub has_failed: bool,
    /// The most that its live records have taken.
    peak_live: u64,
    /// How often a reader had to follow a record that compaction had moved.
    pub relocations: u64,
}

impl Lender for Node {
    fn with_engine<T>(&mut self, work: impl FnOnce(&mut Engine) -> T) -> T {
        work(&mut self.engine)
    }
}

impl Host for Node {
    fn wait_for(&mut self, position: Position) -> bool {
        while self.engine.synced_to() < position && !self.has_failed {
            self.write_one_frame();
        }
        !self.has_failed
    }
}

impl Node {
    pub fn new(
        name: &'static str,
        script: &str,
        capacity: Option<usize>,
        random: &mut fastrand::Rng,
    ) -> Self {
        let disk = FakeDisk::default();
        disk.set_capacity(capacity);
        let mut node = Self::recover(name, disk, random).unwrap();
        for statement in mqsc::split(script, 1) {
            let command = mqsc::parse(&statement).unwrap();
            let report = mqsc::execute(&mut node.engine, &Peer::named("", true), &command).unwrap();
            assert_eq!(report.reason, None, "{report}");
        }
        node.wait_for_sync();
        node
    }

    fn recover(
        name: &'static str,
        disk: FakeDisk,
        random: &mut fastrand::Rng,
    ) -> Result<Self, Error> {
        let new = NewLog {
            segment_size: SegmentSize::MIN,
            identity: random.u128(..).to_le_bytes(),
            secret: random.u32(..),
        };
        let mut replica = Replica::default();
        let log = keelmq_storage::open(Arc::new(disk.clone()), new, |extent, fields| {
            replica.apply(extent, fields)
        })?;
        let mut engine = replica
            .promote(
                log.tail,
                Promotion {
                    new_qmgr_name: name,
                    identity: log.identity,
                    seed: random.u64(..),
                    wall: 0,
                    log_folder: String::new(),
                    is_replicated: false,
                },
            )
            .unwrap();
        let compactor = Some(Compactor::start(
            Box::new(log.manager),
            log.reader.clone(),
            &mut engine,
        )?);
        Ok(Self {
            name,
            disk,
            engine,
            writer: log.writer,
            reader: log.reader,
            compactor,
            has_failed: false,
            peak_live: 0,
            relocations: 0,
        })
    }

    /// A crash that keeps the page cache, or a power cut. Returns how often recovery was itself cut short.
    pub fn crash_and_recover(&mut self, random: &mut fastrand::Rng, is_stormy: bool) -> u64 {
        let mut disk = self.disk.clone();
        for cuts in 0.. {
            if random.u8(..3) > 0 {
                disk = disk.after_power_cut(random.u64(..));
            }
            disk.die_after((is_stormy && random.u8(..4) == 0).then(|| random.u64(..25)));
            match Self::recover(self.name, disk.clone(), random) {
                Ok(node) => {
                    *self = Self {
                        peak_live: self.peak_live,
                        relocations: self.relocations,
                        ..node
                    };
                    return cuts;
                }
                Err(error) => assert_injected(&error),
            }
        }
        unreachable!("the loop has no end")
    }

    pub fn write_one_frame(&mut self) {
        if let Some(frame) = self.engine.take_frame().filter(|_| !self.has_failed) {
            match self.writer.write(frame) {
                Ok(position) => self.engine.synced(position),
                Err(error) => {
                    assert_injected(&error);
                    self.has_failed = true;
                }
            }
        }
    }

    /// Runs one step of a scan for a selector. Returns whether one was wanted.
    pub fn scan(&mut self) -> bool {
        let reader = self.reader.clone();
        match crate::scanner::step(self, &reader) {
            Ok(has_scanned) => has_scanned,
            Err(_) if self.has_failed => false,
            Err(error) => panic!("a scan cannot read, because {error}"),
        }
    }

    /// Of the applications' queues.
    pub fn depth(&self) -> u64 {
        self.engine
            .inspector()
            .catalog()
            .starting_with(Namespace::Queue, "")
            .filter(|queue| !queue.name.starts_with("SYSTEM."))
            .map(|queue| self.engine.inspector().depth(queue))
            .sum()
    }

    /// The cap holds, and a backlog lacks a trigger only during a hold-off.
    pub fn check_triggers(&mut self) {
        // Timers do not run while the log needs room.
        let is_waiting = !self.engine.ask_for_room(0);
        let inspector = self.engine.inspector();
        let [queue, initq] =
            ["FIRST", "I"].map(|name| inspector.catalog().find_queue(name).unwrap());
        let triggers = inspector.depth(initq.object);
        let depth = inspector.ready_messages(queue.id);
        assert!(triggers <= 3, "{triggers} triggers are over the cap");
        assert!(
            triggers >= (depth / 2).min(3)
                || is_waiting
                || inspector.is_held_off(queue.id)
                || self
                    .engine
                    .next_tick()
                    .is_some_and(|due| due <= self.engine.now().uptime),
            "a backlog has no trigger"
        );
    }

    /// The bounds that `docs/internals/storage.md` gives.
    pub fn check_disk_bound(&mut self) {
        self.peak_live = self.peak_live.max(self.engine.inspector().live_bytes());
        let (mut total, mut summaries) = (0, 0);
        for name in self
            .disk
            .list()
            .unwrap()
            .into_iter()
            .filter(|name| !name.ends_with(".torn"))
        {
            let length = self.disk.open(&name).unwrap().length().unwrap();
            total += length;
            summaries += if name.ends_with(".sum") { length } else { 0 };
        }
        let live = self.peak_live;
        assert!(
            total - summaries <= live * 5 / 2 + 28 * SEGMENT,
            "{total} bytes of files hold {live} live bytes"
        );
        let limit = self.engine.qmgr().max_log_size.unwrap_or(0);
        assert!(
            limit == 0 || total <= limit * 2 + 22 * SEGMENT,
            "{total} bytes of files under MAXLOGSZ({limit})"
        );
    }

    pub fn first_segment(&self) -> Option<String> {
        self.disk
            .list()
            .unwrap()
            .into_iter()
            .find(|name| name.ends_with(".seg"))
    }

    /// Always from the disk, so that a record that is not there yet, or no longer, fails the run.
    /// None means that the message was removed and its segment recycled, or that the node has failed.
    fn read(&mut self, logged: &Logged) -> Option<Fetched> {
        let reader = self.reader.clone();
        let is_recycled = matches!(
            reader.read(std::slice::from_ref(&logged.pinned))[..],
            [Err(Error::Recycled { .. })]
        );
        self.relocations += u64::from(is_recycled);
        match fetch::read(self, &reader, std::slice::from_ref(logged)).remove(0) {
            Ok(record) => Some(record),
            Err(FetchError::Gone | FetchError::Stopping) if is_recycled => None,
            Err(error) => panic!("a message cannot be read, because {error}"),
        }
    }

    /// None is for a message that a slow reader can no longer have.
    pub fn items_of(&mut self, event: Event) -> Option<Vec<Item>> {
        frames::items_of(event, |logged| self.read(logged))
    }

    pub fn encode(&mut self, event: Event) -> Option<Bytes> {
        let is_for_channel = match &event {
            Event::Message(message) => matches!(message.purpose, Purpose::Transfer(_)),
            event => matches!(event, Event::Signal(_)),
        };
        let qmgr = self.name.into();
        let encoder: &dyn Encode = if is_for_channel {
            &channel::translate::Encoder { qmgr }
        } else {
            &native::translate::Encoder {
                qmgr,
                heartbeat: Duration::from_secs(5),
                version: keelmq_protocol::VERSION_2,
            }
        };
        let mut out = Outbound::default();
        for item in self.items_of(event)? {
            encoder.push_item(item, &mut out);
        }
        Some(out.copy_to_bytes(out.remaining()))
    }
}
