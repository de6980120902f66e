//! One simulated broker: the real engine and log, on a fake disk.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use keelmq_protocol::Outbound;
use keelmq_storage::disk::{Disk, FakeDisk};
use keelmq_storage::{Error, NewLog, Pinned, Reader, SegmentSize, Writer};

use crate::engine::{Engine, Origin, Output, Recovery, Source};
use crate::journal::{Entry, Record};
use crate::mqsc;
use crate::objects::Namespace;
use crate::upkeep::Upkeep;

pub struct Node {
    name: &'static str,
    pub disk: FakeDisk,
    pub engine: Engine,
    writer: Writer,
    reader: Reader,
    /// None while a step of it runs.
    pub upkeep: Option<Upkeep>,
    /// It syncs nothing more, and is about to restart.
    pub has_failed: bool,
}

impl Node {
    pub fn new(name: &'static str, script: &str, random: &mut fastrand::Rng) -> Self {
        let mut node = Self::recover(name, FakeDisk::default(), random).unwrap();
        for statement in mqsc::split(script, 1) {
            let command = mqsc::parse(&statement).unwrap();
            assert_eq!(
                mqsc::execute(&mut node.engine, &crate::engine::Peer::named("", true), &command)
                    .unwrap()
                    .reason,
                None
            );
        }
        let defined = node.engine.flush();
        while node.engine.synced_to() < defined {
            node.write_one_frame();
        }
        node
    }

    fn recover(name: &'static str, disk: FakeDisk, random: &mut fastrand::Rng) -> Result<Self, Error> {
        let new = NewLog {
            segment_size: SegmentSize::MIN,
            identity: random.u128(..).to_le_bytes(),
            secret: random.u32(..),
        };
        let mut recovery = Recovery::default();
        let mut log = keelmq_storage::open(Arc::new(disk.clone()), new, |extent, fields| {
            recovery.replay(extent, fields)
        })?;
        let mut engine = recovery
            .finish(
                log.tail,
                Origin {
                    new_qmgr_name: name,
                    identity: log.identity,
                    seed: random.u64(..),
                    log_folder: String::new(),
                },
            )
            .unwrap();
        engine.set_disk_full(!log.keeper.fill_reserve()?);
        let upkeep = Some(Upkeep::new(log.keeper, log.reader.clone()));
        Ok(Self { name, disk, engine, writer: log.writer, reader: log.reader, upkeep, has_failed: false })
    }

    /// A crash that keeps the page cache, or a power cut. Returns how often recovery was itself cut short.
    pub fn crash_and_recover(&mut self, random: &mut fastrand::Rng, is_stormy: bool) -> u64 {
        let mut disk = self.disk.clone();
        for cuts in 0.. {
            if random.u8(..3) > 0 {
                disk = disk.after_power_cut(random.u64(..));
            }
            disk.die_after((is_stormy && random.u8(..4) == 0).then(|| random.u64(..25)));
            if !is_stormy {
                disk.set_capacity(None);
            }
            match Self::recover(self.name, disk.clone(), random) {
                Ok(node) => {
                    *self = node;
                    return cuts;
                }
                Err(Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::Other => {}
                Err(error) => panic!("{} cannot recover: {error}", self.name),
            }
        }
        unreachable!("the loop has no end")
    }

    pub fn write_one_frame(&mut self) {
        if let Some(frame) = self.engine.take_frame().filter(|_| !self.has_failed) {
            match self.writer.write(frame) {
                Ok(position) => self.engine.synced(position),
                Err(_) => self.has_failed = true,
            }
        }
    }

    /// Of the applications' queues.
    pub fn depth(&self) -> u64 {
        self.engine
            .objects(Namespace::Queue, "")
            .filter(|queue| !queue.name.starts_with("SYSTEM."))
            .map(|queue| self.engine.depth(queue))
            .sum()
    }

    /// The cap holds, and a backlog lacks a trigger only during a hold-off.
    pub fn check_triggers(&self) {
        let [queue, initq] = ["FIRST", "I"].map(|name| self.engine.find(Namespace::Queue, name).unwrap());
        let (triggers, depth) = (self.engine.depth(initq), self.engine.depths(queue).ready);
        assert!(triggers <= 3, "{triggers} triggers are over the cap");
        assert!(
            triggers >= (depth / 2).min(3)
                || self.engine.is_held_off(queue)
                || self.engine.next_tick().is_some_and(|due| due <= self.engine.now().uptime),
            "a backlog has no trigger"
        );
    }

    pub fn first_segment(&self) -> Option<String> {
        self.disk.list().unwrap().into_iter().min()
    }

    /// Always from the disk, so that a record that is not there yet, or no longer, fails the run.
    fn read(&self, pinned: &Pinned) -> keelmq_storage::Record {
        self.reader.read(std::slice::from_ref(pinned)).remove(0).unwrap()
    }

    pub fn encode(&self, output: Output) -> Bytes {
        let mut out = Outbound::default();
        match output {
            Output::Reply { number, response, body } => out.push(number, &response, body),
            Output::Channel(frame) => out.push(0, &*frame, Bytes::new()),
            Output::Message(message) => {
                let (envelope, body) = match &message.content {
                    Source::Memory(content) => (content.envelope.clone(), content.body.clone()),
                    Source::Log(pinned) => {
                        let record = self.read(pinned);
                        let Ok(Record::Message { envelope, .. }) =
                            Entry::decode(&record.fields).map(|entry| entry.record)
                        else {
                            panic!("an entry points to another record")
                        };
                        (envelope, record.body)
                    }
                };
                message.encode(envelope, body, self.name, &mut out);
                for chunk in &message.chunks {
                    out.push_part(match chunk {
                        Source::Memory(bytes) => bytes.clone(),
                        Source::Log(pinned) => self.read(pinned).body,
                    });
                }
            }
            Output::Resume | Output::Close(_) => {}
        }
        out.copy_to_bytes(out.remaining())
    }
}
