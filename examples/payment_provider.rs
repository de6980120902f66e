//! 140 orders a second, and a payment provider that takes 120. `docs/guides/payment-provider.md` explains it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use keelmq_client::{Error, Message, Queue, Reason, Received, Verdict};
use tokio::task::JoinSet;

const ORDERS_PER_SECOND: u32 = 140;
const WORKERS: usize = 42;
const VALUABLE: u8 = 7;
/// A real shop would allow 60 s. The backlog reaches this within the run.
const WAIT_TARGET: Duration = Duration::from_secs(2);
const QUEUES: &str = "DEFINE QLOCAL(PAYMENTS.BACKOUT)
    DEFINE QLOCAL(PAYMENTS) MAXRATE(115) LEASE(5s) MAXWAIT(2s) SHEDPRTY(5) BOTHRESH(3) BOQNAME(PAYMENTS.BACKOUT)";

/// It allows 120 calls a second, and saves up half a second's worth.
struct Provider {
    tokens: f64,
    refilled: Instant,
    refusals: u32,
    /// Each order that it has charged, with its priority and its wait on the queue.
    charged: Vec<(u32, u8, Duration)>,
}

impl Provider {
    fn admits(&mut self) -> bool {
        let since = std::mem::replace(&mut self.refilled, Instant::now());
        self.tokens = (self.tokens + 120.0 * (self.refilled - since).as_secs_f64()).min(60.0);
        let admits = self.tokens >= 1.0;
        if admits {
            self.tokens -= 1.0
        } else {
            self.refusals += 1
        }
        admits
    }
}

async fn pay(provider: Arc<Mutex<Provider>>, order: Received) -> Verdict {
    let Ok(number) = String::from_utf8_lossy(order.body()).parse::<u32>() else {
        return Verdict::Reject("this is no order".into());
    };
    let waited = order.put_time().elapsed().unwrap_or_default();
    if !provider.lock().unwrap().admits() {
        return Verdict::Retry("429 Too Many Requests".into());
    }
    tokio::time::sleep(Duration::from_millis(200 + u64::from(number) * 37 % 105)).await;
    provider
        .lock()
        .unwrap()
        .charged
        .push((number, order.priority(), waited));
    Verdict::Ack
}

/// Returns the orders that were refused at the put.
async fn shop(payments: &Queue, orders: u32) -> anyhow::Result<Vec<u32>> {
    let mut pace = tokio::time::interval(Duration::from_secs(1) / ORDERS_PER_SECOND);
    let mut puts = JoinSet::new();
    for number in 0..orders {
        pace.tick().await;
        let payments = payments.clone();
        let priority = if number % 4 == 0 { VALUABLE } else { 2 };
        let order = Message::new(number.to_string()).priority(priority);
        puts.spawn(async move {
            match payments.put(order).await {
                Err(error) if error.reason() == Reason::WAIT_TOO_LONG => Ok(Some(number)),
                stored => stored.map(|_| None),
            }
        });
    }
    Ok(puts
        .join_all()
        .await
        .into_iter()
        .filter_map(Result::transpose)
        .collect::<Result<_, Error>>()?)
}

async fn peak(queues: &str, orders: u32) -> anyhow::Result<(Provider, Vec<u32>)> {
    let broker = keelmq::ScratchBroker::with(queues);
    let payments = keelmq_client::connect(broker.address())
        .await?
        .queue("PAYMENTS")
        .await?;
    let provider = Arc::new(Mutex::new(Provider {
        tokens: 60.0,
        refilled: Instant::now(),
        refusals: 0,
        charged: Vec::new(),
    }));
    let shared = Arc::clone(&provider);
    let mut refused = Ok(Vec::new());
    let pool = payments
        .workers()
        .concurrency(WORKERS)
        .timeout(Duration::from_secs(2));
    let handler = move |order| pay(Arc::clone(&shared), order);
    pool.clone()
        .run_until(
            async { refused = shop(&payments, orders).await },
            handler.clone(),
        )
        .await?;
    pool.until_empty().run(handler).await?;
    payments.client().close().await?;
    Ok((
        Arc::into_inner(provider)
            .expect("the pool has ended")
            .into_inner()?,
        refused?,
    ))
}

fn longest_wait(provider: &Provider, is_valuable: bool) -> Duration {
    let chosen = provider
        .charged
        .iter()
        .filter(|(_, priority, _)| (*priority == VALUABLE) == is_valuable);
    chosen.map(|(.., waited)| *waited).max().unwrap_or_default()
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (provider, refused) = peak(QUEUES, 20 * ORDERS_PER_SECOND).await?;
    println!(
        "Charged: {}. Refused at the put: {}.",
        provider.charged.len(),
        refused.len()
    );
    println!("Calls that the provider refused: {}.", provider.refusals);
    println!(
        "Longest wait, against a target of {WAIT_TARGET:?}: {:.2?} for valuable orders, {:.2?} for others.",
        longest_wait(&provider, true),
        longest_wait(&provider, false)
    );
    Ok(())
}

/// The whole peak is tested in virtual time, where a busy machine cannot change its rates and waits.
#[tokio::test]
async fn each_order_is_paid_once_or_refused_at_the_put() {
    let (provider, mut all) = peak(QUEUES, ORDERS_PER_SECOND).await.unwrap();
    all.extend(provider.charged.iter().map(|(number, ..)| *number));
    all.sort();
    assert!(all.into_iter().eq(0..ORDERS_PER_SECOND));
}
