//! Two brokers, their clients and a channel, on fake disks, a fake network and a fake clock.
//!
//! The engine, the log, its compactor and the codec are the real ones. One seed picks every step and every
//! fault, so a failure repeats. `SEEDS=0..1000 cargo test --lib simulator` runs other seeds.

mod amqp_client;
mod amqp_peer;
mod client;
mod faults;
mod model;
mod network;
pub mod node;
mod odd;
mod profile;
mod slow_reader;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use amqp_client::AmqpClient;
use client::Client;
use keelmq_protocol::{Piece, Request};
use keelmq_storage::Position;
use model::Model;
use network::Network;
use node::{Node, assert_injected};
use odd::OddClient;
use profile::Profile;
use slow_reader::{Backlog, SlowReader};

use crate::compactor::Host;
use crate::engine::{
    Call, ConnectionId, DisconnectReason, Engine, Event, Lender, Now, Operation, Reply,
};
use crate::frontend::native::translate::{Translated, translate};

const STEPS: usize = 4000;
/// After the faults end, so many steps must be enough to drain every queue.
const PATIENCE: usize = 200_000;
const QUICK_SEEDS: std::ops::Range<u64> = 0..20;

/// Declares [`Reached`] with a description of each count.
macro_rules! reached {
    ($($name:ident: $what:literal,)*) => {
        /// How often each thing happened, to show that the seeds reach it.
        #[derive(Debug, Default, PartialEq, Eq)]
        struct Reached { $($name: u64,)* }

        fn totals(runs: &[Reached]) -> Vec<(&'static str, u64)> {
            vec![$(($what, runs.iter().map(|run| run.$name).sum()),)*]
        }
    };
}

reached! {
    restarts: "restarts",
    cut_recoveries: "recoveries cut short",
    broken_links: "broken links",
    resumed_with_work: "sessions resumed with answers outstanding",
    backed_out: "deliveries from a backout queue",
    lapsed: "late acknowledgements",
    offers: "offers",
    suspects: "offers of messages whose consumer was lost",
    prepared: "prepared units",
    copies: "copies of publications",
    triggers: "triggers",
    freed_segments: "segments freed",
    full_disk_refusals: "puts refused on a full disk",
    waits_for_room: "requests that waited for room",
    relocations: "records that moved under a slow reader",
    snapshots: "snapshots",
    clock_steps: "steps of the clock",
    crossed: "deliveries at the receiver",
    non_persistent: "non-persistent deliveries",
    reports: "reports",
    duplicates: "duplicates",
    dead_letters: "dead letters of the channel",
    selected: "AMQP deliveries through a selector",
    streamed: "AMQP deliveries of streamed bodies",
    drains: "drains",
    scans: "scans for a selector",
    odd_commands: "odd commands that were accepted",
    odd_deliveries: "deliveries through odd definitions",
}

/// The applications of one node.
enum Applications {
    Modelled(Box<Client>, Option<SlowReader>),
    Odd(OddClient),
}

type Unsent = VecDeque<(Call, Operation)>;

struct World {
    profile: Profile,
    random: fastrand::Rng,
    now: Now,
    nodes: [Node; 2],
    applications: [Applications; 2],
    /// One seed in three has this, on the first node.
    amqp: Option<AmqpClient>,
    /// By side and connection: the requests that wait for room in the log, and whether the engine has resumed them.
    unsent: BTreeMap<(usize, ConnectionId), (Unsent, bool)>,
    network: Network,
    model: Model,
    /// Whether clients still put, and faults still happen.
    is_stormy: bool,
    has_snapshot: [bool; 2],
    /// Few runs have one, since it takes long.
    has_tiny_backlog: bool,
    reached: Reached,
}

/// Lets the rest of the world move between the steps of one node's compactor, as its threads would.
struct Interleaved<'a> {
    world: &'a mut World,
    side: usize,
    /// The log's end when segments were last retired.
    retired_at: Position,
}

impl Lender for Interleaved<'_> {
    fn with_engine<T>(&mut self, work: impl FnOnce(&mut Engine) -> T) -> T {
        for _ in 0..self.world.random.usize(..5).saturating_sub(2) {
            self.world.ordinary_step();
        }
        self.world.with_engine(self.side, |engine| {
            let (oldest, result) = (engine.oldest_segment(), work(engine));
            if engine.oldest_segment() > oldest {
                self.retired_at = engine.flush();
            }
            result
        })
    }
}

impl Host for Interleaved<'_> {
    fn wait_for(&mut self, position: Position) -> bool {
        let Self { world, side, .. } = self;
        while world.nodes[*side].engine.synced_to() < position && !world.nodes[*side].has_failed {
            world.write(*side);
        }
        !world.nodes[*side].has_failed
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let profile = Profile::of(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut nodes = [0, 1].map(|side| {
            Node::new(
                ["A", "B"][side],
                &profile.script(side),
                profile.capacity(),
                &mut random,
            )
        });
        let applications = [0, 1].map(|side| match profile {
            Profile::OddDefinitions => {
                Applications::Odd(OddClient::connect(&mut nodes[side].engine, &mut random))
            }
            _ => Applications::Modelled(
                Client::connect(side, profile, &mut nodes[side].engine, &mut random).into(),
                None,
            ),
        });
        let has_amqp = seed % 3 == 2 && profile != Profile::OddDefinitions;
        let amqp = has_amqp.then(|| AmqpClient::connect(&mut nodes[0].engine, &mut random));
        let mut model = Model::default();
        model.are_deadlines_exact = true;
        Self {
            profile,
            random,
            now: Now {
                wall: 1 << 50,
                ..Now::default()
            },
            nodes,
            applications,
            amqp,
            unsent: BTreeMap::new(),
            network: Network::default(),
            model,
            is_stormy: true,
            has_snapshot: [false; 2],
            has_tiny_backlog: seed % 20 == 6,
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
        if self.profile != Profile::OddDefinitions {
            node.check_triggers();
        }
        // Only the first node's calls get through. Those of the second time out.
        for dial in node.engine.dials().filter(|_| side == 0) {
            self.network.call(dial.connection);
        }
        let mut opening = None;
        for (connection, output) in node.engine.events().collect::<Vec<_>>() {
            let is_last = matches!(output, Event::Close(_));
            match (&mut self.applications[side], output) {
                // Each client took its ticket from `Engine::connect`.
                (
                    _,
                    Event::Reply {
                        reply: Reply::Connected(_),
                        ..
                    },
                ) => {}
                (Applications::Modelled(client, _), Event::Resume)
                    if connection == client.connection && !client.is_open =>
                {
                    opening = Some((connection, client.open()))
                }
                (_, Event::Resume) => {
                    self.unsent
                        .entry((side, connection))
                        .and_modify(|(_, is_resumed)| *is_resumed = true);
                    self.network.resume(side, connection);
                }
                (Applications::Modelled(_, Some(slow)), output)
                    if connection == slow.connection =>
                {
                    slow.unread.push_back(output)
                }
                (_, output)
                    if let Some(amqp) = &mut self.amqp
                        && (side, connection) == (0, amqp.peer.connection) =>
                {
                    for item in node
                        .items_of(output)
                        .expect("a message that is read at once is there")
                    {
                        amqp.peer.bridge.handle_item(item);
                    }
                    amqp.listen(&mut self.reached);
                }
                (applications, output) => {
                    let bytes = node
                        .encode(output)
                        .expect("a message that is read at once is there");
                    match applications {
                        Applications::Modelled(client, _) if connection == client.connection => {
                            client.hear(bytes, &mut self.model, &mut self.reached)
                        }
                        Applications::Odd(client) if connection == client.connection => {
                            client.receive(bytes, &mut self.reached)
                        }
                        _ => self.network.send(side, connection, bytes, is_last),
                    }
                }
            }
        }
        if let Some((connection, pieces)) = opening {
            self.send(side, connection, pieces);
        }
        result
    }

    fn send(&mut self, side: usize, connection: ConnectionId, pieces: Vec<Piece<Request>>) {
        let operations = pieces.into_iter().map(|piece| match translate(piece) {
            (number, Translated::Operation(operation)) => (number, operation),
            _ => panic!("simulated clients send only operations"),
        });
        self.submit(side, connection, operations.collect());
    }

    /// As the server does, it keeps the operations that the engine is not ready for until that resumes them.
    fn submit(&mut self, side: usize, connection: ConnectionId, operations: Vec<(u64, Operation)>) {
        let (mut waiting, is_resumed) = self
            .unsent
            .remove(&(side, connection))
            .unwrap_or((VecDeque::new(), true));
        for (number, operation) in operations {
            waiting.push_back((Call { connection, number }, operation));
        }
        if is_resumed {
            let engine = &mut self.nodes[side].engine;
            engine.set_time(self.now);
            while let Some((call, operation)) =
                waiting.pop_front_if(|(_, operation)| engine.is_ready_for(connection, operation))
            {
                engine.submit(call, operation).unwrap();
            }
            self.reached.waits_for_room += u64::from(!waiting.is_empty());
        }
        if !waiting.is_empty() {
            self.unsent.insert((side, connection), (waiting, false));
        }
        self.with_engine(side, |_| {});
    }

    fn disconnect(&mut self, side: usize, connection: ConnectionId, reason: DisconnectReason) {
        self.unsent.remove(&(side, connection));
        self.with_engine(side, |engine| engine.disconnect(connection, reason));
    }

    fn write(&mut self, side: usize) {
        self.nodes[side].write_one_frame();
        self.with_engine(side, |_| {});
    }

    fn run_application(&mut self, side: usize) {
        let (node, random) = (&mut self.nodes[side], &mut self.random);
        let is_waiting = |connection| self.unsent.contains_key(&(side, connection));
        let (connection, pieces) = match &mut self.applications[side] {
            Applications::Odd(_) if random.u8(..3) == 0 => {
                node.engine.set_time(self.now);
                if node.engine.ask_for_room(0) {
                    odd::administer(&mut node.engine, random, &mut self.reached);
                }
                return self.with_engine(side, |_| {});
            }
            Applications::Odd(client) if is_waiting(client.connection) => {
                (client.connection, Vec::new())
            }
            Applications::Odd(client) => (
                client.connection,
                client.next_request(&mut node.engine, random),
            ),
            Applications::Modelled(_, slow)
                if self.profile.has_backlog() && self.is_stormy && random.u8(..20) == 0 =>
            {
                let backlog = if self.has_tiny_backlog && side == 0 {
                    Backlog::Tiny
                } else {
                    Backlog::Large
                };
                let reader =
                    slow.get_or_insert_with(|| SlowReader::connect(&mut node.engine, backlog));
                let connection = reader.connection;
                let Some(pieces) = reader.next_requests(node, &self.model, random) else {
                    *slow = None;
                    return self.disconnect(side, connection, DisconnectReason::ClientLeft);
                };
                (connection, pieces)
            }
            Applications::Modelled(client, _) if is_waiting(client.connection) => {
                (client.connection, Vec::new())
            }
            Applications::Modelled(client, _) => (
                client.connection,
                client.next_request(random, &mut self.model, self.is_stormy),
            ),
        };
        self.send(side, connection, pieces);
    }

    fn run_amqp_client(&mut self) {
        let Some(amqp) = &mut self.amqp else { return };
        let connection = amqp.peer.connection;
        if !self.unsent.contains_key(&(0, connection)) {
            amqp.act(&mut self.random, self.is_stormy);
        }
        let operations = amqp.peer.operations();
        amqp.listen(&mut self.reached);
        self.submit(0, connection, operations);
    }

    fn scan(&mut self, side: usize) {
        let reader = self.nodes[side].reader.clone();
        let mut host = Interleaved {
            world: self,
            side,
            retired_at: Position::default(),
        };
        match crate::scanner::step(&mut host, &reader) {
            Ok(has_scanned) => self.reached.scans += u64::from(has_scanned),
            Err(error) => assert!(
                self.nodes[side].has_failed,
                "a scan cannot read, because {error}"
            ),
        }
    }

    fn ordinary_step(&mut self) {
        if self.amqp.is_some() && self.random.u8(..3) == 0 {
            self.run_amqp_client();
        }
        let side = self.random.usize(..2);
        match self.random.u8(..16) {
            0..=5 => self.run_application(side),
            6..=9 if self.nodes[side].engine.needs_write() => self.write(side),
            6..=14 => self.move_bytes(side),
            _ => {
                let passed = Duration::from_millis(self.random.u64(..200));
                self.now.wall += passed.as_micros() as u64;
                self.now.uptime += passed;
                self.model.time += passed;
                self.with_engine(side, Engine::tick);
            }
        }
    }

    fn compact(&mut self, side: usize) {
        let mut compactor = self.nodes[side]
            .compactor
            .take()
            .expect("the compactor's steps do not nest");
        let before = self.nodes[side].first_segment();
        let mut host = Interleaved {
            world: self,
            side,
            retired_at: Position::default(),
        };
        let stepped = compactor.step(&mut host);
        let retired_at = host.retired_at;
        assert_eq!(compactor.fault(), None);
        let node = &mut self.nodes[side];
        node.compactor = Some(compactor);
        if let Err(error) = stepped {
            assert_injected(&error);
            node.has_failed = true;
        }
        let has_freed = retired_at > Position::default() && node.first_segment() != before;
        // Checked directly, because only a rare crash would turn it into a loss.
        assert!(
            !has_freed || node.engine.synced_to() >= retired_at,
            "a segment was freed too soon"
        );
        node.check_disk_bound();
        self.reached.freed_segments += u64::from(has_freed);
        // The moment at which the log has the least to fall back on.
        node.has_failed |= has_freed && self.is_stormy && self.random.u8(..4) == 0;
    }

    fn step(&mut self) {
        let side = self.random.usize(..2);
        match self.random.u16(..1000) {
            0..12 if self.is_stormy => self.fault(side),
            0..60 => self.compact(side),
            0..200 if self.nodes[side].engine.may_have_scan() => self.scan(side),
            _ => self.ordinary_step(),
        }
        for side in 0..2 {
            self.cut_power_if_invited(side);
            if self.nodes[side].has_failed {
                self.restart(side, false);
            }
        }
    }

    fn has_work(&self) -> bool {
        let has_calls = |applications: &Applications| matches!(applications, Applications::Modelled(client, _) if client.has_work());
        self.nodes.iter().any(|node| node.depth() > 0) || self.applications.iter().any(has_calls)
    }

    fn run_until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        for _ in 0..PATIENCE {
            if is_done(self) {
                return;
            }
            self.step();
        }
        panic!("{what} after the faults ended");
    }

    fn run(mut self) -> Reached {
        for _ in 0..STEPS {
            self.step();
        }
        self.end_faults();
        if self.profile != Profile::OddDefinitions {
            // A disk that is full stays so: its queues must drain all the same.
            for side in 0..2 {
                if self.has_snapshot[side] || side == 1 {
                    // A snapshot keeps what is freed, and a receiver needs room for what is still to cross.
                    self.nodes[side].disk.set_capacity(self.profile.capacity());
                }
            }
            self.run_until("the queues did not drain", |world| !world.has_work());
            self.model.check_at_end();
            if let Some(amqp) = &self.amqp {
                amqp.check_at_end();
            }
            self.nodes[0].disk.set_capacity(self.profile.capacity());
            self.run_until("puts did not resume", |world| {
                world
                    .nodes
                    .iter()
                    .all(|node| node.engine.check_takes_puts().is_ok())
            });
        }
        self.reached.relocations = self.nodes.iter().map(|node| node.relocations).sum();
        self.reached
    }
}

/// Names the seed of a run that fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "Repeat it with: SEEDS={}..{} cargo test --lib testing::simulator",
                self.0,
                self.0 + 1
            );
        }
    }
}

#[test]
fn nothing_acknowledged_is_lost_doubled_reordered_or_brought_back() {
    let asked = std::env::var("SEEDS").ok().map(|range| {
        let (first, end) = range.split_once("..").expect("SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let runs: Vec<Reached> = asked
        .clone()
        .unwrap_or(QUICK_SEEDS)
        .map(Seed)
        .map(|seed| World::new(seed.0).run())
        .collect();
    let totals = totals(&runs);
    println!("{totals:?}");
    assert!(
        asked.is_some() || totals.iter().all(|(_, count)| *count > 0),
        "the quick seeds miss something: {totals:?}"
    );
}

#[test]
fn a_seed_repeats_its_run() {
    for seed in [1, 2, 4] {
        assert_eq!(World::new(seed).run(), World::new(seed).run());
    }
}
