//! Five consumers of orders, an inventory service that browns out, and one malformed message.
//! `docs/guides/flash-sale.md` explains it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use keelmq_client::{Message, Received, Redrive, Tally, Verdict};
use tokio::task::JoinSet;

const ORDERS: usize = 40;
const STEPS: [&str; 3] = ["reserve", "charge", "ship"];
const MALFORMED: &str = "order 7";
const QUEUES: &str = "DEFINE QLOCAL(ORDERS.BACKOUT)
    DEFINE QLOCAL(ORDERS.REQUEST) BOTHRESH(3) BOQNAME(ORDERS.BACKOUT) RETRYMIN(20ms) RETRYMAX(1s) KEYFAIL(HOLD)";

#[derive(Default)]
struct Inventory {
    calls: u32,
    reads_capitals: bool,
    /// The steps that it has carried out for each order.
    done: BTreeMap<String, Vec<String>>,
}

impl Inventory {
    fn handle(&mut self, message: &Received) -> Verdict {
        let step = String::from_utf8_lossy(message.body());
        if !self.reads_capitals && !STEPS.contains(&&*step) {
            return Verdict::Reject(format!("unknown step {step}"));
        }
        self.calls += 1;
        if (30..150).contains(&self.calls) && !self.calls.is_multiple_of(4) {
            return Verdict::Retry("the inventory service timed out".into());
        }
        self.done
            .entry(message.key().unwrap_or_default().to_owned())
            .or_default()
            .push(step.to_lowercase());
        Verdict::Ack
    }
}

/// Five programs would do the same, each with its own connection.
async fn consume_all(
    address: &str,
    inventory: &Arc<Mutex<Inventory>>,
) -> anyhow::Result<Vec<Tally>> {
    let mut consumers = JoinSet::new();
    for _ in 0..5 {
        let client = keelmq_client::connect(address).await?;
        let orders = client.queue("ORDERS.REQUEST").await?;
        let inventory = Arc::clone(inventory);
        consumers.spawn(
            orders
                .workers()
                .until_empty()
                .run(move |message| std::future::ready(inventory.lock().unwrap().handle(&message))),
        );
    }
    Ok(consumers
        .join_all()
        .await
        .into_iter()
        .collect::<Result<_, _>>()?)
}

async fn sale() -> anyhow::Result<()> {
    let broker = keelmq::ScratchBroker::with(QUEUES);
    let address = broker.address().to_string();
    let inventory = Arc::default();
    let client = keelmq_client::connect(&address).await?;
    for step in STEPS {
        for key in (0..ORDERS).map(|number| format!("order {number}")) {
            let body = if key == MALFORMED && step == "charge" {
                "CHARGE"
            } else {
                step
            };
            client
                .put("ORDERS.REQUEST", Message::from(body).key(key))
                .await?;
        }
    }
    let retried: u64 = consume_all(&address, &inventory)
        .await?
        .iter()
        .map(|tally| tally.retried)
        .sum();
    println!("{retried} calls failed in the brownout, and were tried again.");

    let backout = client.queue("ORDERS.BACKOUT").await?;
    let letter = backout
        .browse()
        .next_message()
        .await?
        .context("nothing was backed out")?;
    println!(
        "Message {} was backed out: {}",
        letter.id(),
        letter.dead_letter().context("it has no cause")?.cause
    );
    anyhow::ensure!(
        retried > 0 && inventory.lock().unwrap().done[MALFORMED] == ["reserve"],
        "its order did not wait for it"
    );

    // The consumers are fixed, and the operator replays the message to its original queue, as
    // `keelmq replay` does.
    inventory.lock().unwrap().reads_capitals = true;
    anyhow::ensure!(
        backout.redrive(&[letter.id()], &Redrive::Replay).await? == [None],
        "the replay was refused"
    );
    consume_all(&address, &inventory).await?;
    client.close().await?;
    let done = &inventory.lock().unwrap().done;
    anyhow::ensure!(
        done.len() == ORDERS && done.values().all(|steps| *steps == STEPS),
        "an order is out of sequence: {done:?}"
    );
    println!("All {ORDERS} orders went through their steps once, and in sequence.");
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    sale().await
}

#[tokio::test]
async fn every_order_keeps_its_sequence_through_retries_and_a_replay() {
    sale().await.unwrap();
}
