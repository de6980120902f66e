//! One simulated member. It does for its engine what the server's threads do.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use keelmq_group::{Deposed, Elected, Failure, GroupStatus, Leadership, Member, Settings};
use keelmq_storage::disk::{Disk, FakeDisk};
use keelmq_storage::{Error, Extent, NewLog, Position, Reader, SegmentSize, Tail};
use parking_lot::Mutex;
use tokio::runtime::{Handle, Runtime};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::STEP;
use super::network::{FakeHost, Network, name_of};
use crate::compactor::Compactor;
use crate::engine::{Engine, Now, Peer, Promotion, Replica};
use crate::mqsc;
use crate::server::startup::write_all;

const SCRIPT: &str = "DEFINE QLOCAL(ORDERS) MAXDEPTH(999999) DEDUPINT(1s)\nDEFINE QLOCAL(KEPT)";
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(1);

/// The fields of each record that any replica has replayed. Only committed records are, so no two may differ.
pub type Records = Mutex<HashMap<Position, Vec<u8>>>;

struct Follower {
    replica: Replica,
    records: Arc<Records>,
}

impl keelmq_group::Replica for Follower {
    fn apply(&mut self, extent: Extent, fields: &[u8]) -> Result<(), String> {
        let mut records = self.records.lock();
        let known = records
            .entry(extent.start())
            .or_insert_with(|| fields.to_vec());
        assert!(
            known == fields,
            "two members have replayed different records at one position"
        );
        self.replica.apply(extent, fields)
    }

    fn settle(&mut self) -> u32 {
        self.replica
            .settle()
            .expect("a released segment holds nothing live")
    }
}

/// One term's engine.
#[derive(Clone)]
pub struct Service {
    engine: Rc<RefCell<Engine>>,
    pub leadership: Arc<Leadership>,
    pub reader: Reader,
    pub runtime: Handle,
    began: Duration,
}

impl Service {
    pub fn with_engine<T>(&self, now: Now, work: impl FnOnce(&mut Engine) -> T) -> T {
        let engine = &mut *self.engine.borrow_mut();
        let uptime = now.uptime - self.began;
        engine.set_time(Now { uptime, ..now });
        let result = work(engine);
        engine.follow_up();
        engine.take_notices();
        result
    }

    pub fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.engine, &other.engine)
    }

    pub fn has_lease(&self) -> bool {
        let _clock = self.runtime.enter();
        self.leadership.check_lease().is_ok()
    }
}

enum Role {
    Starting(oneshot::Receiver<Arc<Member>>),
    Following(JoinHandle<Elected<Follower>>),
    Leading {
        service: Service,
        /// None while a step of it runs.
        compactor: Option<Box<Compactor>>,
        proposal: Option<JoinHandle<Result<Position, Deposed>>>,
    },
}

struct Process {
    role: Role,
    member: Option<Arc<Member>>,
    main: JoinHandle<Failure>,
    runtime: Runtime,
}

pub enum Event {
    Committed(Position),
    Happened(&'static str),
}

pub struct Node {
    index: usize,
    network: Arc<Network>,
    records: Arc<Records>,
    random: fastrand::Rng,
    pub disk: FakeDisk,
    process: Option<Process>,
    /// Why it last stopped by itself.
    pub failure: Option<Failure>,
    /// It is started again only when this is false.
    pub is_held_down: bool,
    pub is_paused: bool,
    /// Its clock stood still during a pause, so it may trust a lease that has passed.
    has_wrong_clock: bool,
    pub may_be_damaged: bool,
    /// It knew of damage while it did not lead, and so must never lead again.
    is_barred: bool,
    pub harmed_at: Option<Duration>,
    is_compacting: bool,
}

fn promote(replica: Replica, tail: Tail, identity: [u8; 16], seed: u64) -> Engine {
    let promotion = Promotion {
        new_qmgr_name: "QM1",
        identity,
        seed,
        wall: 0,
        log_folder: String::new(),
        is_replicated: true,
    };
    replica.promote(tail, promotion).unwrap()
}

/// Makes the single broker's log with which a group begins.
fn prepare(disk: FakeDisk, seed: u64) -> Result<(), Failure> {
    let new = NewLog {
        segment_size: SegmentSize::MIN,
        identity: u128::from(seed).to_le_bytes(),
        secret: seed as u32,
    };
    let mut replica = Replica::default();
    let mut log = keelmq_storage::open(Arc::new(disk), new, |extent, fields| {
        replica.apply(extent, fields)
    })?;
    let mut engine = promote(replica, log.tail, log.identity, seed);
    for statement in mqsc::split(SCRIPT, 1) {
        let command = mqsc::parse(&statement).unwrap();
        mqsc::execute(&mut engine, &Peer::named("", true), &command).unwrap();
    }
    engine.log_checkpoint();
    Ok(write_all(&mut engine, &mut log.writer)?)
}

fn finished<T>(task: &mut JoinHandle<T>) -> Option<T> {
    let result = task.now_or_never()?;
    Some(result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())))
}

impl Node {
    pub fn new(
        index: usize,
        network: Arc<Network>,
        records: Arc<Records>,
        random: fastrand::Rng,
    ) -> Self {
        Self {
            index,
            network,
            records,
            random,
            disk: FakeDisk::default(),
            process: None,
            failure: None,
            is_held_down: false,
            is_paused: false,
            has_wrong_clock: false,
            may_be_damaged: false,
            is_barred: false,
            harmed_at: None,
            is_compacting: false,
        }
    }

    fn start(&mut self) {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        let settings = Settings {
            name: name_of(self.index),
            names: self.network.names(),
            failover_timeout: FAILOVER_TIMEOUT,
            client_address: String::new(),
        };
        let host = Arc::new(FakeHost {
            network: Arc::clone(&self.network),
            index: self.index,
        });
        let mut listener = self.network.listen(self.index);
        let (disk, random) = (self.disk.clone(), self.random.u128(..));
        let (opened, has_opened) = oneshot::channel();
        let main = runtime.spawn(async move {
            let member = match Member::open(settings, Arc::new(disk.clone()), host).await {
                Ok(member) => Arc::new(member),
                Err(failure) => return failure,
            };
            _ = opened.send(Arc::clone(&member));
            let mut running =
                std::pin::pin!(member.run(random, move || prepare(disk, random as u64)));
            let mut calls = FuturesUnordered::new();
            loop {
                tokio::select! {
                    biased;
                    failure = &mut running => return failure,
                    Some(()) = calls.next() => {}
                    Some(stream) = listener.recv() => calls.push(member.serve(stream)),
                }
            }
        });
        self.failure = None;
        self.process = Some(Process {
            role: Role::Starting(has_opened),
            member: None,
            main,
            runtime,
        });
    }

    /// Ends the process at once. A power cut also loses what was not synced.
    pub fn crash(&mut self, is_power_cut: bool) {
        self.process = None;
        self.is_paused = false;
        self.has_wrong_clock = false;
        if is_power_cut {
            self.disk = self.disk.after_power_cut(self.random.u64(..));
        }
    }

    pub fn replace_disk(&mut self, now: Duration) {
        self.crash(false);
        self.disk = FakeDisk::default();
        self.failure = None;
        self.may_be_damaged = false;
        self.is_barred = false;
        self.harmed_at = Some(now);
    }

    /// Whether its disk may lack bytes that it has acknowledged, through no fault of its own.
    pub fn has_been_harmed(&self, now: Duration) -> bool {
        self.harmed_at
            .is_some_and(|time| now < time + Duration::from_secs(15))
    }

    /// `lost` is the time that has passed on its clock meanwhile. None means that the clock stood still.
    pub fn resume(&mut self, lost: Option<Duration>) {
        if std::mem::take(&mut self.is_paused)
            && let Some(process) = &self.process
        {
            match lost {
                Some(time) => process.runtime.block_on(tokio::time::advance(time)),
                None => self.has_wrong_clock = true,
            }
        }
    }

    fn running(&self) -> Option<&Process> {
        self.process.as_ref().filter(|_| !self.is_paused)
    }

    pub fn status(&self) -> Option<GroupStatus> {
        let process = self.running()?;
        let _clock = process.runtime.enter();
        Some(process.member.as_ref()?.status())
    }

    pub fn knows_of_damage(&self) -> bool {
        let is_reported = self
            .status()
            .is_some_and(|status| status.members[self.index].damage.is_some());
        is_reported || matches!(self.failure, Some(Failure::Damaged(_)))
    }

    pub fn switch(&self) {
        if let Some(Process {
            member: Some(member),
            runtime,
            ..
        }) = self.running()
        {
            let member = Arc::clone(member);
            runtime.spawn(async move { member.switch(None).await });
        }
    }

    /// None while it is paused.
    pub fn service(&self) -> Option<&Service> {
        match &self.running()?.role {
            Role::Leading { service, .. } => Some(service),
            _ => None,
        }
    }

    /// Whether the service still exists, paused or not.
    pub fn is_serving(&self, other: &Service) -> bool {
        matches!(&self.process, Some(Process { role: Role::Leading { service, .. }, .. }) if service.is(other))
    }

    pub fn trusts_its_lease(&self) -> bool {
        !self.has_wrong_clock && self.service().is_some_and(Service::has_lease)
    }

    pub fn lend_compactor(&mut self) -> Option<(Box<Compactor>, Service)> {
        match &mut self.process.as_mut().filter(|_| !self.is_paused)?.role {
            Role::Leading {
                service, compactor, ..
            } => {
                self.is_compacting = true;
                Some((compactor.take()?, service.clone()))
            }
            _ => None,
        }
    }

    pub fn return_compactor(&mut self, lent: Box<Compactor>, from: &Service, error: Option<Error>) {
        self.is_compacting = false;
        let is_current = self.is_serving(from);
        match (&mut self.process, error) {
            (_, Some(error)) if is_current => self.fail(error.into()),
            (
                Some(Process {
                    role: Role::Leading { compactor, .. },
                    ..
                }),
                None,
            ) if is_current => *compactor = Some(lent),
            _ => {}
        }
    }

    /// A member may stop only for a fault that was injected.
    fn fail(&mut self, failure: Failure) {
        let is_injected = match &failure {
            Failure::Damaged(_) => self.may_be_damaged,
            Failure::Disk(why) => why.contains("the fake disk"),
            Failure::Other(_) => false,
        };
        assert!(is_injected, "{} stops: {failure}", name_of(self.index));
        self.disk.die_after(None);
        let is_power_cut = self.random.bool();
        self.crash(is_power_cut);
        self.failure = Some(failure);
    }

    pub fn step(&mut self, now: Now) -> Vec<Event> {
        let mut events = Vec::new();
        let is_damaged = matches!(self.failure, Some(Failure::Damaged(_)));
        if self.process.is_none() && !self.is_held_down && !self.is_compacting && !is_damaged {
            self.start();
        }
        let Some(process) = self.process.as_mut().filter(|_| !self.is_paused) else {
            return events;
        };
        process
            .runtime
            .block_on(async { tokio::time::sleep(STEP).await });
        let stepped = match finished(&mut process.main) {
            Some(failure) => Err(failure),
            None => self.step_role(now, &mut events),
        };
        if let Err(failure) = stepped {
            events.push(Event::Happened("members that stopped by themselves"));
            self.fail(failure);
        }
        events
    }

    fn step_role(&mut self, now: Now, events: &mut Vec<Event>) -> Result<(), Failure> {
        if self.may_be_damaged
            && let Some(status) = self.status()
        {
            let own = &status.members[self.index];
            let has_other_leader = status
                .leader
                .as_ref()
                .is_some_and(|leader| *leader != own.name);
            self.is_barred |= own.damage.is_some() && has_other_leader && !own.disk_stalled;
        }
        let process = self.process.as_mut().expect("it runs");
        let _clock = process.runtime.enter();
        match &mut process.role {
            Role::Starting(opened) => match opened.try_recv() {
                Ok(member) => process.member = Some(member),
                Err(_) => return Ok(()),
            },
            Role::Following(task) => {
                if let Some(elected) = finished(task) {
                    assert!(
                        !self.is_barred,
                        "a member is elected with a log that it knows to be damaged"
                    );
                    events.push(Event::Happened("takeovers"));
                    let mut engine = promote(
                        elected.replica.replica,
                        elected.tail,
                        elected.identity,
                        self.random.u64(..),
                    );
                    let compactor =
                        Compactor::start(elected.manager, elected.reader.clone(), &mut engine)?;
                    let service = Service {
                        engine: Rc::new(RefCell::new(engine)),
                        leadership: Arc::new(elected.leadership),
                        reader: elected.reader,
                        runtime: process.runtime.handle().clone(),
                        began: now.uptime,
                    };
                    process.role = Role::Leading {
                        service,
                        compactor: Some(Box::new(compactor)),
                        proposal: None,
                    };
                }
                return Ok(());
            }
            Role::Leading {
                service, proposal, ..
            } => {
                if let Some(result) = proposal.as_mut().and_then(finished) {
                    *proposal = None;
                    if let Ok(position) = result {
                        events.push(Event::Committed(position));
                        service.with_engine(now, |engine| engine.synced(position));
                    }
                }
                let member = process.member.as_ref().expect("it was elected");
                if !service.leadership.winding_down().is_cancelled() {
                    service.with_engine(now, |engine| {
                        engine.set_log_fault(member.exchange_shortage(engine.is_disk_full()));
                        engine.tick();
                        if proposal.is_none()
                            && engine.needs_write()
                            && let Some(frame) = engine.take_frame()
                        {
                            let leadership = Arc::clone(&service.leadership);
                            *proposal =
                                Some(tokio::spawn(async move { leadership.propose(frame).await }));
                        }
                    });
                    return Ok(());
                }
                if proposal.is_some() {
                    return Ok(());
                }
                service.leadership.end();
                self.has_wrong_clock = false;
            }
        }
        let member = Arc::clone(process.member.as_ref().expect("it has opened"));
        let records = Arc::clone(&self.records);
        let new = move || Follower {
            replica: Replica::default(),
            records: Arc::clone(&records),
        };
        process.role = Role::Following(tokio::spawn(async move { member.follow(new).await }));
        Ok(())
    }

    /// The last bytes of the frame that ends at `end`, as this member's disk has them.
    pub fn bytes_before(&self, end: Position) -> Option<Vec<u8>> {
        // A frame can reach into its last block with only a few zeroes, which would look like a missing frame.
        // No frame is shorter than this, so the bytes never include an earlier one.
        const LEAST: u32 = 48;
        let start = (end.offset() - LEAST) / 4096 * 4096;
        let mut bytes = vec![0; (end.offset() - start) as usize];
        let file = self.disk.open(&format!("{:010}.seg", end.segment())).ok()?;
        file.read_at(&mut bytes, start.into()).ok()?;
        bytes.iter().any(|byte| *byte != 0).then_some(bytes)
    }

    /// The depths of ORDERS and KEPT, if the power were cut now and this member forced to be a single broker.
    pub fn depths_after_forcing(&self) -> [u64; 2] {
        let mut depths = [0; 2];
        let disk = self.disk.synced_only();
        disk.set_capacity(None);
        keelmq_storage::leave_group(
            Arc::new(disk),
            Replica::default(),
            Replica::apply,
            |replica, log| {
                let engine = promote(replica, log.tail, log.identity, 0);
                let inspector = engine.inspector();
                depths = ["ORDERS", "KEPT"].map(|name| {
                    inspector.depth(inspector.catalog().find_queue(name).unwrap().object)
                });
                Ok::<_, Error>(())
            },
        )
        .unwrap();
        depths
    }
}
