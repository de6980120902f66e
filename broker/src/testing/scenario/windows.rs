//! Consumers whose credit is only a ceiling, as those of AMQP are.

use keelmq_protocol::{Reason, Request, Response};

use super::harness::{Held, Reader};
use super::{MILLISECOND, MINUTE, Put, SECOND, Scenario, assert_refused};
use crate::engine::{DrainExtent, Operation, Settlement};

fn shop_with(attributes: &str, messages: u32) -> Scenario {
    let mut shop = Scenario::with(&format!(
        "DEFINE QLOCAL(Q) {attributes}\nDEFINE QLOCAL(BACK)"
    ));
    shop.store_all((0..messages).map(|number| Put::to("Q", &number.to_string())));
    shop
}

fn bodies(held: &[Held]) -> Vec<&str> {
    held.iter().map(|held| held.body.as_str()).collect()
}

fn ack_in_unit(shop: &mut Scenario, held: &Held, unit: u64) {
    let ack = Request::Ack {
        delivery: held.delivery,
        unit: Some(unit),
    };
    shop.call(ack).unwrap();
}

/// Drains, and then gives credit again.
fn drain(shop: &mut Scenario, consumer: Reader, extent: DrainExtent) -> Vec<Held> {
    let number = shop.submit(Operation::Drain {
        consumer: consumer.number,
        extent,
    });
    assert_eq!(shop.response(number), Ok(Response::Done {}));
    shop.submit(Operation::SetLimit {
        consumer: consumer.number,
        deliveries: 1000,
    });
    shop.offers(consumer)
}

#[test]
fn a_slow_consumer_holds_little_and_a_quick_one_holds_much() {
    let mut shop = shop_with("BOTHRESH(3) BOQNAME(BACK)", 900);
    let consumer = shop.consume_by_window("Q");
    let mut buffer = Vec::new();
    for _ in 0..10 {
        buffer.extend(shop.offers(consumer));
        shop.wait(SECOND);
        shop.ack(&buffer.remove(0)).unwrap();
    }
    buffer.extend(shop.offers(consumer));
    assert_eq!(buffer.len(), 1);
    for _ in 0..300 {
        shop.wait(MILLISECOND);
        shop.ack(&buffer.remove(0)).unwrap();
        buffer.extend(shop.offers(consumer));
    }
    assert!((100..=200).contains(&buffer.len()), "{}", buffer.len());
}

#[test]
fn a_slow_handler_in_a_unit_of_work_is_not_taken_to_wait_for_a_batch() {
    let mut shop = shop_with("", 100);
    let consumer = shop.consume_by_window("Q");
    let first = shop.offers(consumer).remove(0);
    ack_in_unit(&mut shop, &first, 1);
    shop.wait(MINUTE);
    assert_eq!(bodies(&shop.offers(consumer)), ["1"]);
}

#[test]
fn a_consumer_that_settles_whole_batches_waits_only_for_its_first() {
    let mut shop = shop_with("", 900);
    let consumer = shop.consume_by_window("Q");
    shop.wait(5 * SECOND);
    let mut buffer = shop.offers(consumer);
    for _ in 0..3 {
        for held in buffer.drain(..100) {
            shop.ack(&held).unwrap();
        }
        buffer.extend(shop.offers(consumer));
        shop.wait(SECOND);
    }
}

#[test]
fn with_a_lease_only_a_drain_brings_one_more() {
    let mut shop = shop_with("LEASE(60s)", 10);
    let consumer = shop.consume_by_window("Q");
    shop.wait(30 * SECOND);
    assert_eq!(bodies(&shop.offers(consumer)), ["0"]);
    assert_eq!(
        bodies(&drain(&mut shop, consumer, DrainExtent::Credit)),
        ["1"]
    );
}

#[test]
fn a_drain_sends_all_that_is_ready_and_waits_for_a_scan() {
    let mut shop = shop_with("EXCLUSIVE", 20);
    shop.holds_scans = true;
    shop.select("ALL", "Q", "JMSPriority = 0").unwrap();
    let consumer = shop.consume_by_window("ALL");
    let drain = shop.submit(Operation::Drain {
        consumer: consumer.number,
        extent: DrainExtent::Credit,
    });
    assert!(shop.answer(drain).is_none());
    shop.scan_once();
    assert_eq!(shop.response(drain), Ok(Response::Done {}));
    shop.store(Put::to("Q", "after the credit has gone"));
    assert_eq!(shop.offers(consumer).len(), 20);
}

#[test]
fn a_message_that_is_declined_ten_times_waits_and_counts_no_backout() {
    let mut shop = shop_with("BOTHRESH(3) BOQNAME(BACK)", 2);
    let consumer = shop.consume_by_window("Q");
    let mut others = Vec::new();
    let mut declines = 0;
    while let Some(held) = shop
        .offers(consumer)
        .into_iter()
        .filter_map(|held| {
            if held.body == "0" {
                return Some(held);
            }
            others.push(held.body);
            None
        })
        .last()
    {
        assert_eq!(held.stamp.backout_count, 0);
        declines += 1;
        shop.submit(Operation::Settle {
            delivery: held.delivery,
            settlement: Settlement::Decline,
        });
    }
    assert_eq!(declines, 10);
    assert_eq!(others, ["1"]);
    shop.wait(MINUTE);
    assert_eq!(bodies(&shop.offers(consumer)), ["0"]);
}

#[test]
fn one_unit_gets_a_whole_group_and_no_other_consumer_gets_part_of_it() {
    let mut shop = shop_with("", 0);
    shop.store(Put::to("Q", "a").key("k"));
    shop.store(Put::to("Q", "b").key("k"));
    let consumer = shop.consume_by_window("Q");
    let other = shop.consume_by_window("Q");
    for expected in ["a", "b"] {
        let held = shop.offers(consumer);
        assert_eq!(bodies(&held), [expected]);
        ack_in_unit(&mut shop, &held[0], 1);
    }
    shop.store(Put::to("Q", "c").key("k"));
    let last = shop.offers(consumer);
    assert_eq!(bodies(&last), ["c"]);
    assert!(shop.offers(other).is_empty());

    shop.roll_back(1);
    assert_refused(shop.ack(&last[0]), Reason::LEASE_LOST, &["same key"]);
    assert_eq!(shop.bodies("Q"), ["a", "b", "c"]);
}

#[test]
fn a_crash_counts_against_the_message_in_the_unit_and_not_against_the_next() {
    let mut shop = shop_with("BOTHRESH(2) BOQNAME(BACK)", 2);
    for _ in 0..2 {
        let client = shop.connect();
        let consumer = shop.by(client).consume_by_window("Q");
        let poison = shop.offers(consumer).remove(0);
        ack_in_unit(&mut shop.by(client), &poison, 1);
        assert_eq!(bodies(&shop.offers(consumer)), ["1"]);
        shop.lose(client);
    }
    assert_eq!(shop.bodies("BACK"), ["0"]);
    assert_eq!(shop.backout_counts("Q"), [0]);
}
