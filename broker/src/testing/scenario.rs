//! Tests of behaviour in virtual time: one real engine and log, with no thread, socket or real clock.
//!
//! Only this file calls the engine. `harness` builds a client's calls on top of it, from wire requests and MQSC,
//! and the other modules hold the tests.

mod harness;

mod bounded_work;
mod clock;
mod confirmations;
mod consumers;
mod dedup;
mod definitions;
mod events;
mod format;
mod keys;
mod mqsc_commands;
mod offers;
mod ordering;
mod pacing;
mod payment_provider;
mod queues;
mod redelivery;
mod reports;
mod rights;
mod routing;
mod selectors;
mod set_aside;
mod space;
mod status;
mod topics;
mod triggers;
mod units;
mod windows;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use keelmq_protocol::{Continuity, Decoder, Piece, Refusal, Request, Response, SessionId, Ticket};
use tokio_util::codec::Decoder as _;

use self::harness::{HOUR, MILLISECOND, MINUTE, Put, SECOND, assert_refused};
use crate::compactor::Host;
use crate::engine::{
    Call, ConnectionId, DisconnectReason, Engine, Event, Lender, Now, Operation, Peer,
    collect_status,
};
use crate::frontend::native::translate::{Translated, translate};
use crate::mqsc::{self, Report};
use crate::status::{Finding, Status, advice};
use crate::testing::simulator::node::{Node, SEGMENT};

/// One hold of the engine takes at most so many requests, as it does in the server.
const REQUESTS_PER_HOLD: usize = 256;

/// One broker and its clients. The log syncs and timers run at once, unless they are held.
pub struct Scenario {
    node: Node,
    random: fastrand::Rng,
    now: Now,
    /// The client that makes the calls. See [`Self::by`].
    client: Client,
    /// All clients draw the numbers of their requests and handles from this, so that a number names one request.
    last_number: u64,
    handles: BTreeMap<(ConnectionId, String), u32>,
    /// The requests that the engine has not taken yet.
    requests: VecDeque<(Call, Operation)>,
    /// The connections that wait for [`Event::Resume`].
    paused: BTreeSet<ConnectionId>,
    answers: BTreeMap<u64, VecDeque<(Response, Bytes)>>,
    holds_syncs: bool,
    holds_timers: bool,
    /// While it is set, only [`Self::scan_once`] tests backlogs against selectors.
    pub holds_scans: bool,
    /// How many steps those scans have taken.
    pub scans: u64,
    /// Scripts that run while a DISPLAY or a status has let go of the engine, one after each of its holds.
    pub between_holds: VecDeque<String>,
    /// The lines of the broker's log.
    pub log: Vec<String>,
}

/// One connection. No user name identifies it.
#[derive(Debug, Clone, Copy)]
pub struct Client {
    connection: ConnectionId,
    session: SessionId,
    administers: bool,
}

fn connect(node: &mut Node, random: &mut fastrand::Rng, administers: bool) -> Client {
    let ticket = Ticket {
        session: SessionId(random.u128(..).to_le_bytes()),
        secret: [0; 16],
    };
    let (connection, _) = node
        .engine
        .connect(
            Peer::named("", administers),
            ticket,
            None,
            &Continuity::None,
            0,
        )
        .unwrap();
    Client {
        connection,
        session: ticket.session,
        administers,
    }
}

impl Lender for Scenario {
    fn with_engine<T>(&mut self, work: impl FnOnce(&mut Engine) -> T) -> T {
        let result = work(&mut self.node.engine);
        let mut scripts = std::mem::take(&mut self.between_holds);
        if let Some(script) = scripts.pop_front() {
            self.mqsc(&script);
        }
        self.between_holds = scripts;
        result
    }
}

impl Scenario {
    /// Starts a broker that has run this script, and connects an administrator.
    pub fn with(script: &str) -> Self {
        Self::start(script, true, None)
    }

    /// As [`Self::with`], for a client that is no administrator. MQSC still runs as an administrator.
    pub fn for_application(script: &str) -> Self {
        Self::start(script, false, None)
    }

    /// As [`Self::with`], on a disk that has room for so many segments.
    pub fn on_small_disk(script: &str, segments: usize) -> Self {
        Self::start(script, true, Some(segments * SEGMENT as usize))
    }

    fn start(script: &str, administers: bool, capacity: Option<usize>) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut node = Node::new("QM1", script, capacity, &mut random);
        let client = connect(&mut node, &mut random, administers);
        let mut scenario = Self {
            node,
            random,
            now: Now {
                wall: 1 << 50,
                ..Now::default()
            },
            client,
            last_number: 0,
            handles: BTreeMap::new(),
            requests: VecDeque::new(),
            paused: BTreeSet::new(),
            answers: BTreeMap::new(),
            holds_syncs: false,
            holds_timers: false,
            holds_scans: false,
            scans: 0,
            between_holds: VecDeque::new(),
            log: Vec::new(),
        };
        scenario.settle();
        scenario
    }

    /// Connects another application.
    pub fn connect(&mut self) -> Client {
        connect(&mut self.node, &mut self.random, false)
    }

    pub fn connect_administrator(&mut self) -> Client {
        connect(&mut self.node, &mut self.random, true)
    }

    pub fn disconnect(&mut self, client: Client) {
        self.end_connection(client, DisconnectReason::Goodbye);
    }

    /// Ends a connection without a goodbye, as the death of its process does.
    pub fn lose(&mut self, client: Client) {
        self.end_connection(client, DisconnectReason::ClientLeft);
    }

    fn end_connection(&mut self, client: Client, reason: DisconnectReason) {
        self.node.engine.disconnect(client.connection, reason);
        self.requests
            .retain(|(call, _)| call.connection != client.connection);
        self.settle();
    }

    /// Lets the broker do all that it can at this moment.
    fn settle(&mut self) {
        loop {
            self.run_one_hold(!self.holds_timers);
            if self.node.engine.needs_write() && !self.holds_syncs {
                self.node.write_one_frame();
            } else if !self.holds_syncs && self.node.engine.take_compactor_signal() {
                self.run_compactor();
            } else if !self.holds_syncs && !self.holds_scans && self.node.engine.may_have_scan() {
                self.scan_once();
            } else if self.next_request().is_none() && (self.holds_timers || !self.has_work_due()) {
                return;
            }
        }
    }

    fn run_one_hold(&mut self, ticks: bool) {
        self.node.engine.set_time(self.now);
        self.hand_over_requests();
        if ticks {
            self.node.engine.tick();
        }
        self.node.engine.follow_up();
        let notices = self.node.engine.take_notices();
        self.log
            .extend(notices.into_iter().map(|notice| notice.text));
        let events: Vec<_> = self.node.engine.events().collect();
        for (connection, event) in events {
            self.receive_event(connection, event);
        }
    }

    /// The index of the oldest request whose connection is not paused.
    fn next_request(&self) -> Option<usize> {
        self.requests
            .iter()
            .position(|(call, _)| !self.paused.contains(&call.connection))
    }

    fn hand_over_requests(&mut self) {
        for _ in 0..REQUESTS_PER_HOLD {
            let Some(index) = self.next_request() else {
                return;
            };
            let (call, operation) = self.requests.remove(index).unwrap();
            if self.node.engine.is_ready_for(call.connection, &operation) {
                self.node.engine.submit(call, operation).unwrap();
            } else {
                self.paused.insert(call.connection);
                self.requests.insert(index, (call, operation));
            }
        }
    }

    fn receive_event(&mut self, connection: ConnectionId, event: Event) {
        if matches!(event, Event::Resume) {
            self.paused.remove(&connection);
        }
        let mut bytes = BytesMut::from(self.node.encode(event).unwrap());
        let mut decoder = Decoder::<Response>::new(u32::MAX, usize::MAX);
        if let Some(Piece::Whole {
            number,
            frame,
            body,
        }) = decoder.decode(&mut bytes).unwrap()
        {
            let answers = self.answers.entry(number).or_default();
            answers.push_back((frame, body));
        }
    }

    pub fn scan_once(&mut self) {
        self.scans += u64::from(self.node.scan());
        self.run_one_hold(false);
    }

    pub fn run_compactor(&mut self) {
        let mut compactor = self.node.compactor.take().unwrap();
        while compactor.step(&mut self.node).unwrap() {}
        self.node.compactor = Some(compactor);
    }

    pub fn hold_syncs(&mut self, holds: bool) {
        self.holds_syncs = holds;
        self.settle();
    }

    /// While timers are held, the broker serves requests, and does none of the work that it has put off.
    pub fn hold_timers(&mut self, holds: bool) {
        self.holds_timers = holds;
        self.settle();
    }

    /// Runs the held timers for one hold of the engine.
    pub fn tick_once(&mut self) {
        self.run_one_hold(true);
        self.settle();
    }

    /// Whether the broker has put off work, or has a timer that is due.
    pub fn has_work_due(&self) -> bool {
        self.time_to_next_timer() == Some(Duration::ZERO)
    }

    fn time_to_next_timer(&self) -> Option<Duration> {
        let next = self.node.engine.next_tick()?;
        Some(next.saturating_sub(self.now.uptime))
    }

    /// Lets time pass. Each timer runs at its own time, unless timers are held.
    pub fn wait(&mut self, time: Duration) {
        let end = self.now.uptime + time;
        while self.now.uptime < end {
            let left = end - self.now.uptime;
            let step = match self.time_to_next_timer() {
                Some(next) if !self.holds_timers => next.min(left),
                _ => left,
            };
            // The wall clock counts microseconds, and must not drift from the uptime.
            self.now.wall +=
                ((self.now.uptime + step).as_micros() - self.now.uptime.as_micros()) as u64;
            self.now.uptime += step;
            self.settle();
        }
    }

    /// The time since the broker last started.
    pub fn uptime(&self) -> Duration {
        self.now.uptime
    }

    /// Sets the wall clock forward or back, although no time passes.
    pub fn step_clock(&mut self, seconds: i64) {
        self.now.wall = self.now.wall.strict_add_signed(seconds * 1_000_000);
        self.settle();
    }

    pub fn wall_time(&self) -> u64 {
        self.now.wall
    }

    /// Cuts the power, and starts the broker when the wall clock has moved by so many seconds.
    pub fn restart_after(&mut self, seconds: i64) {
        self.node.disk = self.node.disk.synced_only();
        self.node.crash_and_recover(&mut self.random, false);
        self.now = Now {
            wall: self.now.wall.strict_add_signed(seconds * 1_000_000),
            ..Now::default()
        };
        self.client = connect(&mut self.node, &mut self.random, self.client.administers);
        self.handles.clear();
        self.requests.clear();
        self.paused.clear();
        self.hold_syncs(false);
    }

    pub fn restart(&mut self) {
        self.restart_after(0);
    }

    /// Passes messages through a queue until compaction has moved all that was in the log.
    pub fn compact_everything(&mut self) {
        self.mqsc("DEFINE QLOCAL(CHURN) REPLACE");
        let last = self.node.engine.flush().segment();
        while self.node.engine.oldest_segment() <= last {
            let put = self.send_put(Put::to("CHURN", &"x".repeat(60_000)));
            self.tick_until_answered(put);
            let get = self.start_waiting("CHURN");
            let Response::Delivery { delivery, .. } = self.tick_until_answered(get.number) else {
                panic!("the get is answered by no delivery");
            };
            let ack = self.send(
                Request::Ack {
                    delivery,
                    unit: None,
                },
                "",
            );
            self.tick_until_answered(ack);
            self.run_compactor();
        }
        self.node.wait_for_sync();
    }

    /// Runs held timers for no longer than a request needs them to make room in the log.
    fn tick_until_answered(&mut self, number: u64) -> Response {
        loop {
            if let Some(answer) = self.answer(number) {
                return answer.unwrap().0;
            }
            assert!(self.has_work_due(), "the answer never comes");
            self.tick_once();
        }
    }

    /// Runs each command of the script as an administrator, whatever becomes of the others.
    fn run_script(&mut self, script: &str) -> Vec<Report> {
        let mut reports = Vec::new();
        for statement in mqsc::split(script, 1) {
            reports.push(match mqsc::parse(&statement) {
                Ok(command) => mqsc::execute(self, &Peer::named("", true), &command).unwrap(),
                Err(report) => *report,
            });
        }
        // The server answers a command only once all before it is durable.
        self.node.engine.flush();
        self.settle();
        reports
    }

    /// What `keelmq status` shows.
    pub fn finding(&mut self, kind: &str) -> Option<Finding> {
        self.status()
            .findings
            .into_iter()
            .find(|found| found.kind == kind)
    }

    pub fn status(&mut self) -> Status {
        let mut status = collect_status(self, &Peer::named("", true)).unwrap();
        status.findings = advice::findings(&status);
        status
    }

    /// Queues a request behind the client's earlier ones. The broker sees it at the next call that lets it work.
    fn enqueue(&mut self, frame: Request, body: &str) -> u64 {
        self.last_number += 1;
        let piece = Piece::Whole {
            number: self.last_number,
            frame,
            body: body.to_owned().into(),
        };
        let (number, Translated::Operation(operation)) = translate(piece) else {
            panic!("only a server answers this request");
        };
        self.enqueue_numbered(number, operation)
    }

    fn enqueue_numbered(&mut self, number: u64, operation: Operation) -> u64 {
        let connection = self.client.connection;
        self.requests
            .push_back((Call { connection, number }, operation));
        number
    }

    /// As [`Self::send`], for an operation that the native protocol has no frame for.
    pub fn submit(&mut self, operation: Operation) -> u64 {
        self.last_number += 1;
        let number = self.enqueue_numbered(self.last_number, operation);
        self.settle();
        number
    }

    /// Returns the request's number, for [`Self::answer`].
    pub fn send(&mut self, frame: Request, body: &str) -> u64 {
        let number = self.enqueue(frame, body);
        self.settle();
        number
    }

    /// The request's next answer. None if it has not come yet.
    pub fn answer(&mut self, number: u64) -> Option<Result<(Response, Bytes), Refusal>> {
        Some(match self.answers.get_mut(&number)?.pop_front()? {
            (Response::Refused { refusal }, _) => Err(refusal),
            answer => Ok(answer),
        })
    }
}
