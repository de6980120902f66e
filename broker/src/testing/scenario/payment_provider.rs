//! The peak of `docs/guides/payment-provider.md`: 140 orders a second, and a provider that takes 120.

use std::time::Duration;

use keelmq_protocol::Reason;

use super::harness::{Held, Reader};
use super::{MILLISECOND, Put, SECOND, Scenario};

const ORDERS_PER_SECOND: u32 = 140;
const WORKERS: usize = 42;
const VALUABLE: u8 = 7;
const STEP: Duration = Duration::from_millis(2);

enum Worker {
    Waiting(Reader),
    Calling { order: Box<Held>, until: Duration },
}

#[derive(Default)]
struct Peak {
    /// The calls that the provider would take now. It allows 120 a second, and saves up 60.
    tokens: f64,
    provider_refusals: u32,
    charged: Vec<u32>,
    refused_at_the_put: Vec<u32>,
    longest_valuable_wait: Duration,
}

impl Peak {
    /// Checks that each order is paid once, or refused at the put.
    fn run(script: &str, orders: u32) -> Self {
        let mut shop = Scenario::for_application(script);
        let mut peak = Self {
            tokens: 60.0,
            ..Self::default()
        };
        let mut workers: Vec<Worker> = (0..WORKERS)
            .map(|_| Worker::Waiting(shop.start_waiting("PAYMENTS")))
            .collect();
        let mut next = 0;
        while peak.charged.len() + peak.refused_at_the_put.len() < orders as usize {
            assert!(shop.uptime() < 60 * SECOND, "an order is never paid");
            if next < orders && shop.uptime() >= next * SECOND / ORDERS_PER_SECOND {
                peak.place_order(&mut shop, next);
                next += 1;
            }
            for worker in &mut workers {
                peak.work(&mut shop, worker);
            }
            shop.wait(STEP);
            peak.tokens = (peak.tokens + 120.0 * STEP.as_secs_f64()).min(60.0);
        }
        let mut all = [&peak.charged[..], &peak.refused_at_the_put].concat();
        all.sort();
        assert!(all.into_iter().eq(0..orders));
        peak
    }

    fn place_order(&mut self, shop: &mut Scenario, number: u32) {
        let priority = if number.is_multiple_of(4) {
            VALUABLE
        } else {
            2
        };
        if let Err(refusal) = shop.put(Put::to("PAYMENTS", &number.to_string()).priority(priority))
        {
            assert_eq!(refusal.reason, Reason::WAIT_TOO_LONG);
            self.refused_at_the_put.push(number);
        }
    }

    fn work(&mut self, shop: &mut Scenario, worker: &mut Worker) {
        match worker {
            Worker::Waiting(get) => {
                if let Some(order) = shop.delivered(*get) {
                    *worker = self.call_provider(shop, order);
                }
            }
            Worker::Calling { order, until } if *until <= shop.uptime() => {
                shop.ack(order).unwrap();
                self.charged.push(order.body.parse().unwrap());
                *worker = Worker::Waiting(shop.start_waiting("PAYMENTS"));
            }
            Worker::Calling { .. } => {}
        }
    }

    fn call_provider(&mut self, shop: &mut Scenario, order: Held) -> Worker {
        if self.tokens < 1.0 {
            self.provider_refusals += 1;
            shop.retry(&order, None, "429 Too Many Requests").unwrap();
            return Worker::Waiting(shop.start_waiting("PAYMENTS"));
        }
        self.tokens -= 1.0;
        if order.stamp.priority == VALUABLE {
            let waited = Duration::from_micros(shop.wall_time() - order.stamp.put_time);
            self.longest_valuable_wait = self.longest_valuable_wait.max(waited);
        }
        let number: u32 = order.body.parse().unwrap();
        let until = shop.uptime() + (200 + number * 37 % 105) * MILLISECOND;
        Worker::Calling {
            order: Box::new(order),
            until,
        }
    }
}

#[test]
fn the_cap_spares_the_provider_and_valuable_orders_meet_their_target() {
    let peak = Peak::run(
        "DEF QL(PAYMENTS.BACKOUT)
         DEF QL(PAYMENTS) MAXRATE(115) LEASE(5s) MAXWAIT(2s) SHEDPRTY(5) BOTHRESH(3) BOQNAME(PAYMENTS.BACKOUT)",
        12 * ORDERS_PER_SECOND,
    );
    assert_eq!(peak.provider_refusals, 0);
    // A valuable order waits only for the next delivery that the rate allows.
    assert!(peak.longest_valuable_wait <= SECOND / 115 + STEP);
    assert!(!peak.refused_at_the_put.is_empty());
    assert!(peak.refused_at_the_put.iter().all(|number| number % 4 != 0));
}

#[test]
fn without_the_cap_the_provider_refuses_and_retries_make_up_for_it() {
    let peak = Peak::run(
        "DEF QL(PAYMENTS) RETRYMIN(100ms) RETRYMAX(1s)",
        8 * ORDERS_PER_SECOND,
    );
    assert!(peak.provider_refusals > 0);
}
