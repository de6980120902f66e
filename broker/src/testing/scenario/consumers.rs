//! Consumers: their turns, their credit, and who may read.

use keelmq_protocol::{Reason, Request, Selector};

use super::{Put, Scenario, assert_refused};

#[test]
fn consumers_take_turns_and_are_counted() {
    let mut shop = Scenario::for_application("DEF QL(Q)");
    let workers = [(); 3].map(|()| shop.connect());
    let consumers = workers.map(|worker| shop.by(worker).consume("Q", 10).unwrap());
    let producer = shop.open_producer("Q");
    assert_eq!(shop.figure("Q", "ipprocs"), 3);
    assert_eq!(shop.figure("Q", "opprocs"), 1);

    shop.fill("Q", (0..9).map(|number| number.to_string()));
    for number in 0..9 {
        let message = shop.delivered(consumers[number % 3]).unwrap();
        assert_eq!(message.body, number.to_string());
        shop.ack(&message).unwrap();
    }

    for worker in workers {
        shop.by(worker).close("Q");
    }
    shop.call(Request::Close { handle: producer }).unwrap();
    assert_eq!(shop.figure("Q", "ipprocs"), 0);
    assert_eq!(shop.figure("Q", "opprocs"), 0);
}

#[test]
fn credit_bounds_deliveries_in_messages_and_in_bytes_and_always_admits_one() {
    let mut shop = Scenario::for_application("DEF QL(Q)");
    shop.fill("Q", ["ten bytes."; 6]);
    let consumer = shop.consume_bytes("Q", 3, 1).unwrap();
    for (bytes, deliveries) in [(0, 1), (1000, 2), (1000, 0)] {
        let credit = Request::Credit {
            consumer: consumer.number,
            messages: 0,
            bytes,
        };
        shop.call(credit).unwrap();
        let delivered = std::iter::from_fn(|| shop.delivered(consumer));
        assert_eq!(delivered.count(), deliveries);
    }
}

#[test]
fn an_inhibited_queue_pauses_its_consumers_until_it_is_enabled() {
    let mut shop = Scenario::for_application("DEF QL(Q) NOSHARE");
    let consumer = shop.consume("Q", 10).unwrap();
    let other = shop.connect();
    assert_refused(
        shop.by(other).try_get("Q", Selector::default()),
        Reason::OBJECT_IN_USE,
        &["NOSHARE"],
    );
    shop.mqsc("ALTER QL(Q) GET(DISABLED)");
    shop.fill("Q", ["1", "2"]);
    assert!(shop.delivered(consumer).is_none());
    shop.mqsc("ALTER QL(Q) GET(ENABLED)");
    assert_eq!(shop.delivered(consumer).unwrap().body, "1");
}

#[test]
fn a_standby_takes_over_in_order_when_the_exclusive_consumer_goes() {
    let mut shop = Scenario::for_application("DEF QL(Q) EXCLUSIVE");
    let first = shop.connect();
    let active = shop.by(first).consume("Q", 2).unwrap();
    let standby = shop.consume("Q", 10).unwrap();
    shop.fill("Q", ["1", "2", "3", "4"]);
    assert_eq!(shop.delivered(active).unwrap().body, "1");
    assert_eq!(shop.depths("Q").ready, 2);
    assert_refused(
        shop.try_get("Q", Selector::default()),
        Reason::OBJECT_IN_USE,
        &["EXCLUSIVE"],
    );

    shop.disconnect(first);
    for expected in ["1", "2", "3", "4"] {
        let message = shop.delivered(standby).unwrap();
        assert_eq!(message.body, expected);
        shop.ack(&message).unwrap();
    }
}

#[test]
fn a_get_in_the_same_batch_as_a_put_does_not_pass_one_that_waits() {
    let mut shop = Scenario::for_application("DEF QL(Q)");
    let first = shop.start_waiting("Q");
    shop.enqueue_put(Put::to("Q", "only"));
    let second = shop.start_waiting("Q");
    assert!(shop.delivered(first).is_some());
    assert!(shop.delivered(second).is_none());
}
