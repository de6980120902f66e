//! Runs whole groups in virtual time: real Raft, storage and engines, on fake disks and a fake network.
//!
//! Each member has a runtime of its own with a paused clock, which the world advances in small steps. A pause skips a
//! member's steps, and a power cut drops its runtime. A seed fixes the faults and the workload. It does not fix the
//! run exactly, because openraft draws its election timeouts, and tokio the order of some wake-ups, from the system.

mod clients;
mod faults;
mod network;
mod node;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use clients::{Client, Ledger};
use keelmq_group::Role;
use keelmq_storage::Position;
use network::Network;
use node::{Node, Records};

use crate::compactor::Host;
use crate::engine::{Engine, Lender, Now};

const QUICK_SEEDS: Range<u64> = 0..8;
const STEP: Duration = Duration::from_millis(5);
const STORM: Duration = Duration::from_secs(24);
/// A group that has not recovered so long after the last fault is stuck.
const RECOVERY: Duration = Duration::from_secs(90);

/// How often each thing happened, so that the quick seeds can show that they reach it.
type Reached = BTreeMap<&'static str, u64>;

struct World {
    random: fastrand::Rng,
    now: Duration,
    network: Arc<Network>,
    nodes: Vec<Node>,
    clients: Vec<Client>,
    ledger: Ledger,
    /// What ends each fault, and when.
    repairs: Vec<(Duration, faults::Repair)>,
    is_stormy: bool,
    reached: Reached,
}

/// One member's engine, as its compactor sees it. A wait for a commit lets the whole world go on.
struct Serving<'a> {
    world: &'a mut World,
    index: usize,
    service: node::Service,
}

impl Lender for Serving<'_> {
    fn with_engine<T>(&mut self, work: impl FnOnce(&mut Engine) -> T) -> T {
        self.service.with_engine(self.world.time(), work)
    }
}

impl Host for Serving<'_> {
    fn wait_for(&mut self, position: Position) -> bool {
        self.with_engine(|engine| engine.flush_to(position));
        while self.world.nodes[self.index].is_serving(&self.service) {
            if self.with_engine(|engine| engine.synced_to()) >= position {
                return true;
            }
            self.world.step_all_but_compactors();
        }
        false
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let count = if seed % 4 == 3 { 5 } else { 3 };
        let network = Arc::new(Network::new(count));
        let records = Arc::new(Records::default());
        let node = |index| {
            Node::new(
                index,
                Arc::clone(&network),
                Arc::clone(&records),
                random.fork(),
            )
        };
        Self {
            nodes: (0..count).map(node).collect(),
            clients: clients::all(),
            random,
            now: Duration::ZERO,
            network,
            ledger: Ledger::default(),
            repairs: Vec::new(),
            is_stormy: false,
            reached: Reached::new(),
        }
    }

    fn count(&mut self, what: &'static str) {
        *self.reached.entry(what).or_default() += 1;
    }

    fn time(&self) -> Now {
        Now {
            wall: 1_800_000_000_000_000 + self.now.as_micros() as u64,
            uptime: self.now,
            suspended: Duration::ZERO,
        }
    }

    fn step_all_but_compactors(&mut self) {
        self.now += STEP;
        assert!(
            self.now < STORM + RECOVERY,
            "the group does not recover: {}",
            self.describe()
        );
        self.run_faults();
        self.run_clients();
        let time = self.time();
        for index in 0..self.nodes.len() {
            let _span = tracing::info_span!("mq", index, now = ?self.now).entered();
            for event in self.nodes[index].step(time) {
                match event {
                    node::Event::Committed(position) => self.check_on_majority(index, position),
                    node::Event::Happened(what) => self.count(what),
                }
            }
        }
        let leased = self.nodes.iter().filter(|node| node.trusts_its_lease());
        assert!(leased.count() <= 1, "two members serve at once");
    }

    fn step(&mut self) {
        self.step_all_but_compactors();
        for index in 0..self.nodes.len() {
            let is_due = self.random.u8(..4) == 0;
            if is_due && let Some((mut compactor, service)) = self.nodes[index].lend_compactor() {
                let mut host = Serving {
                    world: self,
                    index,
                    service: service.clone(),
                };
                let stepped = compactor.step(&mut host);
                self.nodes[index].return_compactor(compactor, &service, stepped.err());
            }
        }
    }

    /// A write to a fake disk includes its sync, so what a disk holds is durable.
    fn check_on_majority(&self, leader: usize, end: Position) {
        let own = self.nodes[leader].bytes_before(end);
        assert!(
            own.is_some(),
            "a frame is committed before the leader has it"
        );
        let has_it = |node: &&Node| node.has_been_harmed(self.now) || node.bytes_before(end) == own;
        let holders = self.nodes.iter().filter(has_it).count();
        assert!(
            holders > self.nodes.len() / 2,
            "a frame is committed on only {holders} disks"
        );
    }

    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self) {
            self.step();
        }
    }

    /// Whether every member but `except` is in sync with a leader that serves.
    fn is_healthy_except(&self, except: Option<usize>) -> bool {
        let leaders = self.nodes.iter().filter(|node| node.service().is_some());
        leaders.filter_map(Node::status).any(|status| {
            let mut members = status.members.iter().enumerate();
            members.all(|(index, member)| {
                Some(index) == except || (member.in_sync && member.role != Role::Learner)
            })
        })
    }

    fn describe(&self) -> String {
        let nodes: Vec<_> = self
            .nodes
            .iter()
            .map(|node| (&node.failure, node.service().is_some(), node.status()))
            .collect();
        format!("{nodes:#?}\n{:?}", self.clients)
    }

    fn run(mut self) -> Reached {
        self.is_stormy = true;
        self.run_until(|world| world.now >= STORM);
        self.is_stormy = false;
        self.run_until(|world| {
            world.repairs.is_empty() && world.clients.iter().all(Client::is_finished)
        });
        self.run_until(|world| world.ledger.is_drained() && world.is_healthy_except(None));
        self.check_copies();
        self.reached.insert("messages", self.ledger.consumed);
        self.reached
    }

    /// Once all is quiet, a cold replay of any member's disk has the kept messages, and no others.
    fn check_copies(&mut self) {
        let has_everything = |world: &Self| {
            let mut statuses = world.nodes.iter().map(Node::status);
            statuses.all(|status| {
                status.is_some_and(|status| status.members.iter().all(|member| member.backlog == 0))
            })
        };
        let quiet_until = self.now + Duration::from_millis(500);
        self.run_until(|world| world.now >= quiet_until && has_everything(world));
        for node in self.nodes.iter().filter(|node| !node.may_be_damaged) {
            assert_eq!(
                node.depths_after_forcing(),
                [0, self.ledger.kept],
                "a member's copy differs"
            );
        }
    }
}

#[test]
fn a_group_loses_doubles_and_reorders_nothing_that_it_confirmed() {
    let asked = std::env::var("SEEDS").ok().map(|range| {
        let (first, end) = range.split_once("..").expect("SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    // KEELMQ_LOG=info shows what the members log, and when.
    let filter = tracing_subscriber::EnvFilter::from_env("KEELMQ_LOG");
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .without_time()
        .with_ansi(false);
    let _logging = std::env::var_os("KEELMQ_LOG")
        .map(|_| tracing::subscriber::set_default(logs.with_test_writer().finish()));
    let mut totals = Reached::new();
    for seed in asked.clone().unwrap_or(QUICK_SEEDS) {
        let reached = std::panic::catch_unwind(|| World::new(seed).run()).unwrap_or_else(|panic| {
            eprintln!(
                "Repeat it with: SEEDS={seed}..{} cargo test --lib group_simulator",
                seed + 1
            );
            std::panic::resume_unwind(panic)
        });
        for (what, count) in reached {
            *totals.entry(what).or_default() += count;
        }
    }
    println!("{totals:?}");
    let expected = [
        "messages",
        "takeovers",
        "resent requests",
        "partitions",
        "pauses",
        "power cuts",
        "lost disks",
        "full disks",
        "slow disks",
    ];
    assert!(
        asked.is_some() || expected.iter().all(|what| totals.contains_key(what)),
        "the quick seeds miss something: {totals:?}"
    );
}
