//! Two brokers, their clients and a channel, on fake disks, a fake network and a fake clock.
//!
//! The engine, the log, its upkeep and the codec are the real ones. One seed picks every step and every
//! fault, so a failure repeats. `SEEDS=0..1000 cargo test --lib simulator` runs other seeds.

mod client;
mod model;
mod network;
mod node;

use std::time::Duration;

use client::Client;
use keelmq_protocol::{Piece, Request};
use keelmq_storage::{Position, SegmentSize};
use model::Model;
use network::Network;
use node::Node;

use crate::engine::{Engine, Now, Output, Parting};
use crate::upkeep::Host;

const STEPS: usize = 4000;
/// After the faults end, so many steps must be enough to drain every queue.
const PATIENCE: usize = 200_000;
const QUICK_SEEDS: std::ops::Range<u64> = 0..24;

const ON_SENDER: &str = "DEFINE QLOCAL(Q) MAXDEPTH(60)\nDEFINE QLOCAL(B) USAGE(XMITQ) MAXDEPTH(60)
    DEFINE CHANNEL(C) CHLTYPE(SDR) CONNAME(B) XMITQ(B) BATCHSZ(4) SHORTTMR(1) SHORTRTY(999999) DISCINT(2)\nSTART CHANNEL(C)";
/// On both. Its keys hold, so that the model can tell exactly when a keyed message may come.
const WORK_QUEUES: &str = "DEFINE QLOCAL(BO) MAXDEPTH(2)
    DEFINE QLOCAL(W) BOTHRESH(2) BOQNAME(BO) RETRYLIM(1) RETRYMIN(50ms) LEASE(400ms) MAXRATE(20) KEYFAIL(HOLD)
    DEFINE QLOCAL(FIRST) MAXDEPTH(20) TRIGGER TRIGTYPE(DEPTH) TRIGDPTH(2) TRIGMAX(3) TRIGHOLD(50ms) INITQ(I) PROCESS(P)
    DEFINE QLOCAL(SECOND) MAXDEPTH(20)\nDEFINE QLOCAL(I)\nDEFINE PROCESS(P) APPLICID(A)
    DEFINE SUB(FIRST) TOPICSTR('t/+') DEST(FIRST)\nDEFINE SUB(SECOND) TOPICSTR('#') DEST(SECOND)";
const ON_RECEIVER: &str =
    "DEFINE QLOCAL(Q) MAXDEPTH(15)\nDEFINE CHANNEL(C) CHLTYPE(RCVR) MRRTY(1) MRTMR(100)";

/// How often each thing happened, to show that the seeds reach it.
#[derive(Debug, Default, PartialEq, Eq)]
struct Reached {
    restarts: u64,
    cut_recoveries: u64,
    broken_links: u64,
    freed_segments: u64,
    full_disk_refusals: u64,
    crossed: u64,
    backed_out: u64,
    lapsed: u64,
    prepared: u64,
    copies: u64,
    triggers: u64,
    resumed_with_work: u64,
}

struct World {
    random: fastrand::Rng,
    now: Now,
    nodes: [Node; 2],
    clients: [Client; 2],
    network: Network,
    model: Model,
    /// Whether clients still put, and faults still happen.
    is_stormy: bool,
    reached: Reached,
}

/// Lets the rest of the world move between the steps of one node's upkeep, as its threads would.
struct Interleaved<'a> {
    world: &'a mut World,
    side: usize,
    /// The log's end when segments were last retired.
    retired_at: Position,
}

impl Host for Interleaved<'_> {
    fn with_engine<T>(&mut self, work: impl FnOnce(&mut Engine) -> T) -> T {
        for _ in 0..self.world.random.usize(..4) {
            self.world.ordinary_step();
        }
        self.world.with_engine(self.side, |engine| {
            let (was_due, result) = (engine.oldest_segment_is_empty(), work(engine));
            if was_due && !engine.oldest_segment_is_empty() {
                self.retired_at = engine.flush();
            }
            result
        })
    }

    fn wait_for_sync(&mut self) -> bool {
        let Self { world, side, .. } = self;
        let goal = world.with_engine(*side, Engine::flush);
        while world.nodes[*side].engine.synced_to() < goal && !world.nodes[*side].has_failed {
            world.write(*side);
        }
        !world.nodes[*side].has_failed
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut nodes = [("A", ON_SENDER), ("B", ON_RECEIVER)]
            .map(|(name, script)| Node::new(name, &format!("{WORK_QUEUES}\n{script}"), &mut random));
        let clients = [0, 1].map(|side| Client::connect(side, &mut nodes[side].engine, &mut random));
        let now = Now { wall: 1 << 50, uptime: Duration::ZERO };
        Self {
            random,
            now,
            nodes,
            clients,
            network: Network::default(),
            model: Model::default(),
            is_stormy: true,
            reached: Reached::default(),
        }
    }

    /// What the server's lock does: whatever leaves the gate has reached its receiver, or is on the wire.
    fn with_engine<T>(&mut self, side: usize, work: impl FnOnce(&mut Engine) -> T) -> T {
        let node = &mut self.nodes[side];
        node.engine.set_time(self.now);
        let result = work(&mut node.engine);
        node.engine.follow_up();
        node.engine.take_notices();
        node.check_triggers();
        node.engine.dials().for_each(|dial| self.network.call(dial.connection));
        let mut is_welcomed = false;
        for (connection, output) in node.engine.outputs().collect::<Vec<_>>() {
            if matches!(output, Output::Resume) {
                is_welcomed |= connection == self.clients[side].connection && !self.clients[side].is_open;
                continue;
            }
            let is_last = matches!(output, Output::Close(_));
            let bytes = node.encode(output);
            if connection == self.clients[side].connection {
                self.clients[side].hear(bytes, &mut self.model, &mut self.reached);
            } else {
                self.network.send(side, connection, bytes, is_last);
            }
        }
        if is_welcomed {
            let pieces = self.clients[side].open();
            self.send(side, pieces);
        }
        result
    }

    fn send(&mut self, side: usize, pieces: Vec<Piece<Request>>) {
        let connection = self.clients[side].connection;
        self.with_engine(side, |engine| {
            pieces.into_iter().for_each(|piece| engine.handle(connection, piece).unwrap())
        });
    }

    fn write(&mut self, side: usize) {
        self.nodes[side].write_one_frame();
        self.with_engine(side, |_| {});
    }

    fn ordinary_step(&mut self) {
        let side = self.random.usize(..2);
        match self.random.u8(..16) {
            0..=5 => {
                let pieces =
                    self.clients[side].next_request(&mut self.random, &mut self.model, self.is_stormy);
                self.send(side, pieces);
            }
            6..=9 if self.nodes[side].engine.needs_write() => self.write(side),
            6..=14 => self.move_bytes(side),
            _ => {
                let passed = Duration::from_millis(self.random.u64(..200));
                self.now =
                    Now { wall: self.now.wall + passed.as_micros() as u64, uptime: self.now.uptime + passed };
                self.with_engine(side, Engine::tick);
            }
        }
    }

    fn upkeep(&mut self, side: usize) {
        let mut upkeep = self.nodes[side].upkeep.take().expect("upkeep does not nest");
        let before = self.nodes[side].first_segment();
        let mut host = Interleaved { world: self, side, retired_at: Position::default() };
        let (stepped, retired_at) = (upkeep.step(&mut host), host.retired_at);
        self.nodes[side].has_failed |= stepped.is_err();
        self.nodes[side].upkeep = Some(upkeep);
        let has_freed = self.nodes[side].first_segment() != before;
        // Checked directly, because only a rare crash would turn it into a loss.
        assert!(
            !has_freed || self.nodes[side].engine.synced_to() >= retired_at,
            "a segment was freed too soon"
        );
        self.reached.freed_segments += u64::from(has_freed);
        // The moment at which the log has the least to fall back on.
        self.nodes[side].has_failed |= has_freed && self.is_stormy && self.random.bool();
    }

    fn fault(&mut self, side: usize) {
        let disk = self.nodes[side].disk.clone();
        match self.random.u8(..12) {
            0 => self.nodes[side].has_failed = true,
            1 | 2 => disk.die_after(Some(self.random.u64(..30))),
            3 => disk.fail_next_sync(),
            4 => {
                disk.set_capacity(Some(disk.used() + self.random.usize(..SegmentSize::MIN.bytes() as usize)))
            }
            5 => disk.set_capacity(None),
            6 => self.now.wall = self.random.u64(1 << 49..1 << 51),
            7 | 8 => {
                self.with_engine(side, |_| {});
                let old = self.clients[side].connection;
                // Either the broker notices first, or the new connection fences the old.
                let noticed = self.random.bool();
                if noticed {
                    self.with_engine(side, |engine| engine.disconnect(old, Parting::ClientLeft));
                }
                self.reconnect(side, !noticed);
                if !noticed {
                    self.with_engine(side, |engine| engine.disconnect(old, Parting::ClientLeft));
                }
            }
            _ => self.break_link(),
        }
    }

    /// Mostly the client comes back. Now and then it has died, and a new one takes its place.
    fn reconnect(&mut self, side: usize, must_resume: bool) {
        if must_resume || self.random.u8(..4) > 0 {
            self.reached.resumed_with_work += u64::from(self.clients[side].has_work());
            return self.clients[side].resume(&mut self.nodes[side].engine, &mut self.random);
        }
        let successor = Client::connect(side, &mut self.nodes[side].engine, &mut self.random);
        self.clients[side].die(successor, &mut self.model);
    }

    fn restart(&mut self, side: usize) {
        self.reached.restarts += 1;
        self.reached.cut_recoveries += self.nodes[side].crash_and_recover(&mut self.random, self.is_stormy);
        self.network.lose_node(side);
        self.reconnect(side, false);
    }

    fn step(&mut self) {
        let side = self.random.usize(..2);
        match self.random.u16(..1000) {
            0..12 if self.is_stormy => self.fault(side),
            0..40 => self.upkeep(side),
            _ => self.ordinary_step(),
        }
        for side in 0..2 {
            if self.nodes[side].has_failed {
                self.restart(side);
            }
        }
    }

    fn run(mut self) -> Reached {
        (0..STEPS).for_each(|_| self.step());
        // Past every delay that was set before a jump back.
        (self.is_stormy, self.now.wall) = (false, 1 << 52);
        (0..2).for_each(|side| self.restart(side));
        let mut steps = 0;
        while self.nodes.iter().any(|node| node.depth() > 0) || self.clients.iter().any(Client::has_work) {
            self.step();
            steps += 1;
            assert!(steps < PATIENCE, "the queues did not drain after the faults ended");
        }
        self.model.check_at_end();
        self.reached
    }
}

/// Names the seed of a run that fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("Repeat it with: SEEDS={}..{} cargo test --lib simulator", self.0, self.0 + 1);
        }
    }
}

#[test]
fn nothing_acknowledged_is_lost_doubled_reordered_or_brought_back() {
    let asked = std::env::var("SEEDS").ok().map(|range| {
        let (first, end) = range.split_once("..").expect("SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let runs: Vec<Reached> =
        asked.clone().unwrap_or(QUICK_SEEDS).map(Seed).map(|seed| World::new(seed.0).run()).collect();
    let total = |of: fn(&Reached) -> u64| runs.iter().map(of).sum::<u64>();
    let totals = [
        ("restarts", total(|run| run.restarts)),
        ("recoveries cut short", total(|run| run.cut_recoveries)),
        ("broken links", total(|run| run.broken_links)),
        ("sessions resumed with answers outstanding", total(|run| run.resumed_with_work)),
        ("deliveries from a backout queue", total(|run| run.backed_out)),
        ("late acknowledgements", total(|run| run.lapsed)),
        ("prepared units", total(|run| run.prepared)),
        ("copies of publications", total(|run| run.copies)),
        ("triggers", total(|run| run.triggers)),
        ("segments freed", total(|run| run.freed_segments)),
        ("puts refused on a full disk", total(|run| run.full_disk_refusals)),
        ("deliveries at the receiver", total(|run| run.crossed)),
    ];
    println!("{totals:?}");
    assert!(
        asked.is_some() || totals.iter().all(|(_, count)| *count > 0),
        "the quick seeds miss something: {totals:?}"
    );
}

#[test]
fn a_seed_repeats_its_run() {
    assert_eq!(World::new(1).run(), World::new(1).run());
}
