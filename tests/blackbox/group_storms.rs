//! Three members and a fourth broker on four hosts, as network namespaces, under random faults in the manner of Jepsen.
//!
//! Orders reach the group from native clients, from an AMQP client, and over a channel. Transactional consumers
//! forward each to the fourth broker, over another channel. The clients use the members' Unix sockets, so they still
//! reach a member that the others cannot.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::time::{Duration, Instant};

use fe2o3_amqp::types::messaging::{Message as AmqpMessage, Properties};
use fe2o3_amqp::types::primitives::Binary;
use futures_util::TryStreamExt;
use keelmq_client::{Error, Message, Options, Queue};
use keelmq_harness::{BrokerProcess, GroupProcess, Signal};
use tokio::time::{sleep, timeout};

use crate::group_history::{History, Order, Outcome};
use crate::namespaces::Host;
use crate::pairs::sender;
use crate::support::*;

const MEMBERS: usize = 3;
/// Bodies this long roll and free the members' segments every few seconds.
const BODY: usize = 2000;
const BETWEEN_PUTS: Duration = Duration::from_millis(20);

fn address_of(index: usize) -> String {
    format!("10.0.0.{}", index + 1)
}

/// The last of them is the switch between the others.
fn five_hosts() -> Vec<Host> {
    let switch = Host::new("storm-switch");
    switch.run("ip link add bridge up type bridge", "");
    let mut hosts = Vec::new();
    for index in 0..=MEMBERS {
        let host = Host::new(&format!("storm-{index}"));
        switch.run(
            &format!(
                "ip link add port{index} up master bridge type veth peer name wire netns {}",
                host.0
            ),
            "",
        );
        host.run(
            &format!("ip address add {}/24 dev wire", address_of(index)),
            "",
        );
        host.run("ip link set wire up", "");
        host.run("ip link set lo up", "");
        hosts.push(host);
    }
    hosts.push(switch);
    hosts
}

fn body_of((key, number): &Order) -> String {
    format!("{:BODY$}", format!("{key} {number}"))
}

fn order_in(body: &bytes::Bytes) -> Order {
    let text = text(body);
    let (key, number) = text.trim_end().split_once(' ').unwrap();
    (key.to_owned(), number.parse().unwrap())
}

struct Load {
    sockets: String,
    history: RefCell<History>,
    is_producing: Cell<bool>,
    is_consuming: Cell<bool>,
}

impl Load {
    async fn open(&self, queue: &str) -> Queue {
        let client = Options::new()
            .timeout(PATIENCE)
            .connect(&self.sockets)
            .await;
        client.unwrap().queue(queue).await.unwrap()
    }

    async fn produce(&self, key: &str, queue: Queue) {
        for number in (0..).take_while(|_| self.is_producing.get()) {
            let order = (key.to_owned(), number);
            let outcome = match queue.put(Message::new(body_of(&order)).key(key)).await {
                Ok(_) => Outcome::Confirmed,
                Err(error) => panic!("a native client does not follow the leader: {error}"),
            };
            self.history.borrow_mut().puts.insert(order, outcome);
            sleep(BETWEEN_PUTS).await;
        }
    }

    /// It tries each member in turn, and never sends an order again.
    async fn produce_over_amqp(&self) {
        let mut next = 0;
        for socket in self
            .sockets
            .split(',')
            .cycle()
            .take_while(|_| self.is_producing.get())
        {
            _ = self
                .send_over_amqp(socket.trim_start_matches("unix:"), &mut next)
                .await;
            sleep(BETWEEN_PUTS).await;
        }
    }

    async fn send_over_amqp(&self, socket: &str, next: &mut u64) -> anyhow::Result<()> {
        const SILENCE: Duration = Duration::from_secs(3);
        let attaching = async {
            let stream = tokio::net::UnixStream::connect(socket).await?;
            let builder = fe2o3_amqp::Connection::builder()
                .container_id(format!("storm-{next}"))
                .hostname("localhost");
            let mut connection = builder.open_with_stream(stream).await?;
            let mut session = fe2o3_amqp::Session::begin(&mut connection).await?;
            let sender = fe2o3_amqp::Sender::attach(&mut session, "orders", "ORDERS").await?;
            anyhow::Ok((connection, session, sender))
        };
        let (_connection, _session, mut sender) = timeout(SILENCE, attaching).await??;
        while self.is_producing.get() {
            let order = ("amqp".to_owned(), *next);
            *next += 1;
            let properties = Properties::builder().group_id("amqp".to_owned()).build();
            let message = AmqpMessage::builder()
                .properties(properties)
                .data(Binary::from(body_of(&order)))
                .build();
            self.history
                .borrow_mut()
                .puts
                .insert(order.clone(), Outcome::Unknown);
            let answer = timeout(SILENCE, sender.send(message)).await??;
            let outcome = if answer.is_accepted() {
                Outcome::Confirmed
            } else {
                Outcome::Refused
            };
            self.history.borrow_mut().puts.insert(order, outcome);
            sleep(BETWEEN_PUTS).await;
        }
        Ok(())
    }

    async fn consume(&self, orders: Queue) {
        let done = orders.client().queue("DONE@QMX").await.unwrap();
        while self.is_consuming.get() {
            match forward(&orders, &done).await {
                Ok(order) => self.history.borrow_mut().commits.extend(order),
                Err(Error::Refused(_)) => {}
                Err(error) => panic!("a native client does not follow the leader: {error}"),
            }
        }
    }
}

/// Moves one order in a unit of work.
async fn forward(orders: &Queue, done: &Queue) -> Result<Option<Order>, Error> {
    let mut unit = orders.client().begin();
    let Some(message) = unit
        .get(orders.get().wait(Duration::from_millis(200)))
        .await?
    else {
        return Ok(None);
    };
    let order = order_in(message.body());
    unit.put(done, format!("{} {}", order.0, order.1)).await?;
    unit.commit().await?;
    Ok(Some(order))
}

/// Begins one fault, lets it last, and ends it. Returns its name.
async fn disturb(
    group: &mut GroupProcess,
    hosts: &[Host],
    random: &mut fastrand::Rng,
) -> &'static str {
    let leader = group.leader().await.unwrap();
    let victim = if random.u8(..3) > 0 {
        leader
    } else {
        random.usize(..MEMBERS)
    };
    let lasting = sleep(Duration::from_millis(random.u64(200..6000)));
    let others: Vec<usize> = (0..MEMBERS).filter(|other| *other != victim).collect();
    let (name, cuts) = match random.u8(..10) {
        0 | 1 => {
            group.members[victim].kill().unwrap();
            lasting.await;
            group.members[victim].start_again().unwrap();
            return "kill";
        }
        2 => {
            group
                .members
                .iter_mut()
                .for_each(|member| member.kill().unwrap());
            lasting.await;
            group
                .members
                .iter_mut()
                .for_each(|member| member.start_again().unwrap());
            return "kill all";
        }
        3 | 4 => {
            group.members[victim].signal(Signal::STOP).unwrap();
            lasting.await;
            group.members[victim].signal(Signal::CONT).unwrap();
            return "pause";
        }
        5 => {
            group.until_in_sync().await.unwrap();
            group.replace(victim).unwrap();
            lasting.await;
            group.until_in_sync().await.unwrap();
            return "lost disk";
        }
        6 => (
            "deaf",
            others
                .iter()
                .map(|other| (*other, victim))
                .collect::<Vec<_>>(),
        ),
        7 => (
            "mute",
            others.iter().map(|other| (victim, *other)).collect(),
        ),
        8 => ("one link", vec![(victim, others[0]), (others[0], victim)]),
        _ => {
            let all = (0..=MEMBERS).filter(|other| *other != victim);
            (
                "isolated",
                all.flat_map(|other| [(victim, other), (other, victim)])
                    .collect(),
            )
        }
    };
    for (from, to) in &cuts {
        let rule = format!("ip saddr {} drop", address_of(*from));
        hosts[*to].run(
            "nft -f -",
            &format!(
                "table inet cut {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}\n"
            ),
        );
    }
    lasting.await;
    for host in &hosts[..=MEMBERS] {
        host.run("nft flush ruleset", "");
    }
    name
}

fn number_from(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

#[tokio::test]
#[ignore = "needs root, iproute2 and nftables: .ci/run runs it"]
async fn a_group_keeps_its_promises_while_members_are_killed_paused_and_partitioned() {
    let length = Duration::from_secs(number_from("KEELMQ_STORM_SECONDS", 45));
    let seed = number_from("KEELMQ_STORM_SEED", fastrand::u64(..));
    println!("The faults come from KEELMQ_STORM_SEED={seed}");
    let hosts = five_hosts();
    let addresses =
        (0..MEMBERS).map(|index| [1414, 9414].map(|port| format!("{}:{port}", address_of(index))));
    let (binary, folder) = (Path::new(BINARY), std::env::temp_dir());
    let mut group = GroupProcess::plan_at(
        binary,
        &folder,
        &["--segment-size", "1MB"],
        addresses.collect(),
    )
    .unwrap();
    for host in &hosts[..MEMBERS] {
        group.start_next(host.launcher()).unwrap();
    }
    let address = format!("{}:1414", address_of(MEMBERS));
    let outside = BrokerProcess::start_through(
        hosts[MEMBERS].launcher(),
        &folder,
        &["--name", "QMX", "--listen", &address],
    )
    .unwrap();
    let receiver = |channel: &str, from: &str| {
        format!(
            "DEF CHL({channel}) CHLTYPE(RCVR)\nSET CHLAUTH({channel}) TYPE(QMGRMAP) QMNAME({from}) ADDRESS('10.0.0.*') USERSRC(CHANNEL)\n"
        )
    };
    let script = format!(
        "DEF QL(ORDERS) MAXDEPTH(9999999)\n{}{}START CHL(OUT)",
        receiver("IN", "QMX"),
        sender("OUT", "QMX", &address)
    );
    group.mqsc(&script).await.unwrap();
    let script = format!(
        "DEF QL(DONE) MAXDEPTH(9999999)\n{}{}START CHL(IN)",
        receiver("OUT", "QM1"),
        sender("IN", "QM1", &group.servers())
    );
    outside.mqsc(&script).await.unwrap();

    let load = Load {
        sockets: group.sockets(),
        history: RefCell::default(),
        is_producing: Cell::new(true),
        is_consuming: Cell::new(true),
    };
    // All connect before the faults begin, because a first connection fails at once if no member runs.
    let consumed = (load.open("ORDERS").await, load.open("ORDERS").await);
    let queues = (
        load.open("ORDERS").await,
        load.open("ORDERS").await,
        open_as_admin(&outside, "ORDERS@QM1").await,
    );
    let producing = async {
        tokio::join!(
            load.produce("first", queues.0),
            load.produce("second", queues.1),
            load.produce("channel", queues.2),
            load.produce_over_amqp()
        )
    };
    let disturbing = async {
        let mut group = group;
        let (started, mut random, mut faults) =
            (Instant::now(), fastrand::Rng::with_seed(seed), Vec::new());
        while started.elapsed() < length {
            faults.push(disturb(&mut group, &hosts, &mut random).await);
            assert!(
                group.members.iter_mut().all(BrokerProcess::is_running),
                "a member has stopped by itself"
            );
            sleep(Duration::from_millis(random.u64(..3000))).await;
        }
        load.is_producing.set(false);
        (faults, group)
    };
    let storm = async {
        let ((faults, group), _) = tokio::join!(disturbing, producing);
        until_figure(&outside, "QM1", "curdepth", 0).await;
        for queue in ["ORDERS", "QMX"] {
            let display = format!("DISPLAY QLOCAL({queue}) CURDEPTH");
            eventually("the group is drained", async || {
                group
                    .mqsc(&display)
                    .await
                    .is_ok_and(|shown| shown.contains("CURDEPTH(0)"))
            })
            .await;
        }
        load.is_consuming.set(false);
        (faults, group)
    };
    let ((faults, _group), ..) =
        tokio::join!(storm, load.consume(consumed.0), load.consume(consumed.1));

    let mut history = load.history.into_inner();
    let done = open_as_admin(&outside, "DONE").await;
    history.arrivals = done
        .browse()
        .map_ok(|message| order_in(message.body()))
        .try_collect()
        .await
        .unwrap();
    println!(
        "{} puts, {} commits and {} arrivals under {} faults: {faults:?}",
        history.puts.len(),
        history.commits.len(),
        history.arrivals.len(),
        faults.len()
    );
    assert_eq!(history.violations(), [""; 0]);
    for key in ["first", "second", "channel", "amqp"] {
        assert!(
            history.arrivals.iter().any(|order| order.0 == key),
            "no order of {key} has arrived"
        );
    }
}
