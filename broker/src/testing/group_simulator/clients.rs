//! Applications that follow the leader as the native client does, and the ledger of what they were told.
//!
//! They reach every member that runs, even one that the others cannot reach, and believe whatever it tells them.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use keelmq_group::Deposed;
use keelmq_protocol::{Continuity, PutOptions, PutTarget, Reason, Resumption, SessionId, Ticket};
use tokio::task::JoinHandle;

use super::World;
use super::node::Service;
use crate::engine::{
    Call, ConnectionId, DisconnectReason, Event, OpenTarget, Operation, Outgoing, Peer, Purpose,
    Put, Reply, Settlement, Source,
};
use crate::fetch;

const HANDLE: u32 = 1;
const PRODUCERS: usize = 3;
/// A client gives up a connection that has been silent for so long.
const PATIENCE: Duration = Duration::from_secs(2);

/// What was confirmed, and is not yet known to be consumed.
#[derive(Default)]
pub struct Ledger {
    /// Each producer's orders, oldest first. The last may still await its confirmation.
    orders: [VecDeque<u64>; PRODUCERS],
    pub consumed: u64,
    /// The messages on a queue that nobody reads, which compaction must carry along.
    pub kept: u64,
}

impl Ledger {
    pub fn is_drained(&self) -> bool {
        self.orders.iter().all(VecDeque::is_empty)
    }
}

#[derive(Debug, Clone, Copy)]
enum Task {
    Put { order: u64, is_kept: bool },
    Get,
    Commit { producer: usize, unit: u64 },
}

enum Link {
    None,
    Confirming(usize, Service, JoinHandle<Result<(), Deposed>>),
    Open {
        member: usize,
        service: Service,
        connection: ConnectionId,
        is_welcomed: bool,
        unsent: VecDeque<(u64, Operation)>,
    },
}

pub struct Client {
    /// The last client is the consumer.
    index: usize,
    link: Link,
    ticket: Option<Ticket>,
    last_number: u64,
    last_delivery: u64,
    /// The request that awaits its answer, with its number.
    task: Option<(u64, Task)>,
    last_heard: Duration,
    rests_until: Duration,
    inbox: Vec<Event>,
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "client {} awaits {:?}", self.index, self.task)
    }
}

pub fn all() -> Vec<Client> {
    let client = |index| Client {
        index,
        link: Link::None,
        ticket: None,
        last_number: 0,
        last_delivery: 0,
        task: None,
        last_heard: Duration::ZERO,
        rests_until: Duration::ZERO,
        inbox: Vec::new(),
    };
    (0..=PRODUCERS).map(client).collect()
}

fn body_of(producer: usize, order: u64) -> Bytes {
    let length = [10, 10, 3_000, 60_000][order as usize % 4];
    let mut body = vec![order as u8 | 1; length];
    body[0] = producer as u8;
    body[1..9].copy_from_slice(&order.to_le_bytes());
    body.into()
}

impl World {
    pub(super) fn run_clients(&mut self) {
        let mut clients = std::mem::take(&mut self.clients);
        for service in self.nodes.iter().filter_map(|node| node.service()) {
            let events: Vec<_> =
                service.with_engine(self.time(), |engine| engine.events().collect());
            for (to, event) in events {
                let is_addressed = |client: &&mut Client| matches!(&client.link, Link::Open { service: own, connection, .. } if own.is(service) && *connection == to);
                if let Some(client) = clients.iter_mut().find(is_addressed) {
                    client.inbox.push(event);
                }
            }
        }
        for client in &mut clients {
            client.step(self);
        }
        self.clients = clients;
    }
}

impl Client {
    pub fn is_finished(&self) -> bool {
        self.index == PRODUCERS || self.task.is_none()
    }

    fn step(&mut self, world: &mut World) {
        let (Link::Confirming(member, service, _)
        | Link::Open {
            member, service, ..
        }) = &self.link
        else {
            return self.dial(world);
        };
        let node = &world.nodes[*member];
        let is_silent = self.task.is_some() && world.now > self.last_heard + PATIENCE;
        if !node.is_serving(service) || is_silent || (!node.is_paused && !service.has_lease()) {
            return self.hang_up(world);
        }
        if node.is_paused {
            return;
        }
        if let Link::Confirming(member, service, confirming) = &mut self.link {
            match confirming.now_or_never() {
                Some(Ok(Ok(()))) => {
                    let (member, service) = (*member, service.clone());
                    self.connect(world, member, service);
                }
                Some(_) => self.link = Link::None,
                None => {}
            }
            return;
        }
        for event in std::mem::take(&mut self.inbox) {
            if matches!(self.link, Link::Open { .. }) {
                self.last_heard = world.now;
                self.hear(world, event);
            }
        }
        // A connection can also break while its member is well.
        if world.is_stormy && world.random.u16(..1500) == 0 {
            return self.hang_up(world);
        }
        self.begin_task(world);
        self.flush(world);
    }

    fn dial(&mut self, world: &mut World) {
        let member = world.random.usize(..world.nodes.len());
        if let Some(service) = world.nodes[member].service().cloned() {
            let leadership = service.leadership.clone();
            let confirming = service
                .runtime
                .spawn(async move { leadership.confirm().await });
            self.link = Link::Confirming(member, service, confirming);
            self.last_heard = world.now;
        }
    }

    fn connect(&mut self, world: &mut World, member: usize, service: Service) {
        let continuity = self.ticket.map_or(Continuity::Begin, |ticket| {
            Continuity::Resume(Resumption {
                qmgr: "QM1".to_owned(),
                ticket,
                sent_through: self.last_number,
                last_delivery: self.last_delivery,
            })
        });
        let ticket = Ticket {
            session: SessionId(world.random.u128(..).to_le_bytes()),
            secret: [1; 16],
        };
        let connected = service.with_engine(world.time(), |engine| {
            // A session that a full disk kept out of the log could be forgotten, which these clients do not model.
            let has_room = engine.ask_for_room(0)
                && (self.ticket.is_some() || engine.check_takes_puts().is_ok());
            has_room.then(|| {
                engine
                    .connect(Peer::named("app", true), ticket, None, &continuity, 0)
                    .unwrap()
            })
        });
        self.link = connected.map_or(Link::None, |(connection, _)| Link::Open {
            member,
            service,
            connection,
            is_welcomed: false,
            unsent: VecDeque::new(),
        });
    }

    fn hang_up(&mut self, world: &World) {
        self.inbox.clear();
        if let Link::Open {
            service,
            connection,
            ..
        } = std::mem::replace(&mut self.link, Link::None)
        {
            service.with_engine(world.time(), |engine| {
                engine.disconnect(connection, DisconnectReason::BrokerStops)
            });
        }
        self.task.take_if(|(_, task)| matches!(task, Task::Get));
    }

    fn send(&mut self, number: u64, operation: Operation) {
        if let Link::Open { unsent, .. } = &mut self.link {
            unsent.push_back((number, operation));
        }
    }

    fn flush(&mut self, world: &World) {
        if let Link::Open {
            service,
            connection,
            unsent,
            ..
        } = &mut self.link
            && !unsent.is_empty()
        {
            let connection = *connection;
            service.with_engine(world.time(), |engine| {
                while let Some((number, operation)) =
                    unsent.pop_front_if(|(_, next)| engine.is_ready_for(connection, next))
                {
                    engine
                        .submit(Call { connection, number }, operation)
                        .unwrap();
                }
            });
        }
    }

    fn request(&mut self, task: Task) {
        self.last_number += 1;
        self.task = Some((self.last_number, task));
        self.send_task();
    }

    fn send_task(&mut self) {
        let Some((number, task)) = self.task else {
            return;
        };
        let operation = match task {
            Task::Put { order, is_kept } => {
                let put = Put {
                    import: None,
                    target: PutTarget::Address(if is_kept { "KEPT" } else { "ORDERS" }.into()),
                    unit: None,
                    options: PutOptions {
                        // These lapse without a record, so only a `Release` frees a replica of them.
                        dedup_id: (self.index == 0).then(|| order.to_string()),
                        ..PutOptions::default()
                    },
                    descriptor: Box::default(),
                };
                Operation::Put {
                    put,
                    body: body_of(self.index, order),
                }
            }
            Task::Get => Operation::Get {
                handle: HANDLE,
                selector: Default::default(),
                wait: Some(Duration::from_millis(200)),
            },
            Task::Commit { unit, .. } => Operation::Commit {
                unit,
                operations: 1,
            },
        };
        self.send(number, operation);
    }

    fn begin_task(&mut self, world: &mut World) {
        let is_ready = matches!(
            self.link,
            Link::Open {
                is_welcomed: true,
                ..
            }
        );
        if !is_ready || self.task.is_some() || (world.is_stormy && world.now < self.rests_until) {
            return;
        }
        self.last_heard = world.now;
        if self.index == PRODUCERS {
            if world.random.u8(..100) == 0 {
                self.rests_until = world.now + Duration::from_secs(2);
            }
            self.request(Task::Get);
        } else if world.is_stormy {
            self.rests_until = world.now + Duration::from_millis(world.random.u64(..120));
            let order = self.last_number + 1;
            let is_kept = world.random.u8(..40) == 0;
            if !is_kept {
                world.ledger.orders[self.index].push_back(order);
            }
            self.request(Task::Put { order, is_kept });
        }
    }

    fn hear(&mut self, world: &mut World, event: Event) {
        match event {
            Event::Reply {
                reply: Reply::Connected(connected),
                ..
            } => {
                let ticket = *self.ticket.get_or_insert(connected.ticket);
                assert_eq!(ticket, connected.ticket, "a confirmed session is forgotten");
                if let Link::Open { is_welcomed, .. } = &mut self.link {
                    *is_welcomed = true;
                }
                let target = OpenTarget::Queue {
                    address: "ORDERS".into(),
                    dynamic_name: None,
                    producer: false,
                    last_stored: 0,
                };
                self.send(
                    0,
                    Operation::Open {
                        handle: HANDLE,
                        target,
                    },
                );
                if self.task.is_some() {
                    world.count("resent requests");
                }
                self.send_task();
            }
            Event::Reply { number, reply } => {
                if let Some((_, task)) = self.task.take_if(|(awaited, _)| *awaited == number) {
                    self.finish(world, task, reply);
                }
            }
            Event::Message(message) => self.receive(world, &message),
            Event::Close(_) => self.hang_up(world),
            Event::Resume | Event::Signal(_) => {}
        }
    }

    fn finish(&mut self, world: &mut World, task: Task, reply: Reply) {
        let ledger = &mut world.ledger;
        let refused = match reply {
            Reply::Refused(refusal) => Some(refusal.reason),
            _ => None,
        };
        match (task, refused) {
            (Task::Put { is_kept, .. }, None) => ledger.kept += u64::from(is_kept),
            (Task::Put { order, is_kept }, Some(Reason::Q_SPACE_NOT_AVAILABLE)) => {
                let dropped = ledger.orders[self.index].pop_back_if(|last| *last == order);
                assert!(is_kept || dropped.is_some(), "a refused order was consumed");
                world.count("refused puts");
            }
            (Task::Commit { producer, .. }, None) => {
                ledger.orders[producer].pop_front();
                ledger.consumed += 1;
            }
            (Task::Commit { .. }, Some(Reason::BACKED_OUT)) => {
                world.count("units that were rolled back")
            }
            (Task::Get, Some(Reason::NO_MSG_AVAILABLE)) => {}
            other => panic!("a client is told {other:?}"),
        }
    }

    fn receive(&mut self, world: &mut World, message: &Outgoing) {
        let (
            Link::Open {
                member, service, ..
            },
            Source::Log(logged),
            Purpose::Delivery { delivery, .. },
        ) = (&self.link, &message.content, message.purpose)
        else {
            panic!("only the consumer gets messages, and they are persistent");
        };
        let body = match service
            .reader
            .read(std::slice::from_ref(&logged.pinned))
            .remove(0)
        {
            Ok(record) => {
                fetch::decode(record)
                    .expect("no damaged copy is replicated")
                    .body
            }
            Err(error) => {
                let is_moved = matches!(error, keelmq_storage::Error::Recycled { .. });
                assert!(
                    is_moved || world.nodes[*member].may_be_damaged,
                    "a message cannot be read: {error}"
                );
                return self.hang_up(world);
            }
        };
        let producer = usize::from(body[0]);
        let order = u64::from_le_bytes(body[1..9].try_into().unwrap());
        assert!(body == body_of(producer, order), "a body has changed");
        self.last_delivery = delivery;
        assert_eq!(
            Some(&order),
            world.ledger.orders[producer].front(),
            "an order is lost, doubled or out of turn"
        );
        let unit = self.last_number;
        self.last_number += 1;
        self.send(
            self.last_number,
            Operation::Settle {
                delivery,
                settlement: Settlement::Acknowledge { unit: Some(unit) },
            },
        );
        self.request(Task::Commit { producer, unit });
    }
}
