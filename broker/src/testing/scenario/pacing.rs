//! MAXRATE and MAXWAIT.

use std::time::Duration;

use keelmq_protocol::Reason;

use super::{MILLISECOND, Put, SECOND, Scenario, assert_refused};

#[test]
fn one_rate_covers_all_consumers_and_their_retries_and_changes_live() {
    let mut shop = Scenario::for_application("DEF QL(Q) MAXRATE(100)");
    shop.fill("Q", ["x"; 200]);
    let workers = [shop.connect(), shop.connect()];
    for _ in 0..25 {
        let gets = workers.map(|worker| shop.by(worker).start_waiting("Q"));
        for get in gets {
            let message = shop.wait_for_delivery(get);
            shop.retry(&message, Some(Duration::ZERO), "").unwrap();
        }
    }
    // Three go in the first burst, and each of the other 47 takes 10 ms.
    assert_eq!(shop.uptime(), 470 * MILLISECOND);

    shop.mqsc("ALTER QL(Q) MAXRATE(1)");
    shop.receive("Q");
    let before = shop.uptime();
    shop.receive("Q");
    assert_eq!(shop.uptime() - before, SECOND);

    let waiting = shop.start_waiting("Q");
    assert!(shop.delivered(waiting).is_none());
    shop.mqsc("ALTER QL(Q) MAXRATE(0)");
    assert!(shop.delivered(waiting).is_some());
    assert_eq!(shop.drain("Q").len(), 197);
}

#[test]
fn a_long_predicted_wait_refuses_low_priorities_with_a_hint() {
    let mut shop = Scenario::for_application("DEF QL(Q) MAXRATE(1) MAXWAIT(60s) SHEDPRTY(5)");
    shop.store_all(vec![Put::to("Q", "valuable").priority(5); 70]);
    let cheap = shop.put(Put::to("Q", "cheap"));
    let refusal = cheap.clone().unwrap_err();
    assert!(refusal.reason.is_transient());
    // Valuable puts arrive faster than the rate, so the hint is its longest: MAXWAIT itself.
    assert_eq!(refusal.retry_after_ms, Some(60_000));
    assert_refused(
        cheap,
        Reason::WAIT_TOO_LONG,
        &["behind 70 others", "MAXWAIT(1m) SHEDPRTY(5)"],
    );
}

/// Puts until a put is refused for its wait, and returns how many were stored.
fn accepted_of_a_burst(shop: &mut Scenario, put: Put) -> usize {
    for stored in 0..1000 {
        if let Err(refusal) = shop.put(put.clone()) {
            assert_eq!(refusal.reason, Reason::WAIT_TOO_LONG);
            return stored;
        }
    }
    panic!("no put was refused");
}

#[test]
fn the_wait_is_predicted_for_a_keyed_backlog() {
    let mut shop = Scenario::for_application("DEF QL(Q) MAXRATE(1) MAXWAIT(20s)");
    // The last one waits behind 20 others, for a second each.
    assert_eq!(
        accepted_of_a_burst(&mut shop, Put::to("Q", "x").key("k")),
        21
    );
}

#[test]
fn the_wait_is_predicted_for_a_burst_after_light_load() {
    let mut shop = Scenario::for_application("DEF QL(Q) MAXWAIT(20s)");
    shop.store(Put::to("Q", "light"));
    let light = shop.receive("Q");
    shop.wait(125 * MILLISECOND);
    shop.ack(&light).unwrap();
    // The last one waits behind 160 others, for 125 ms each.
    assert_eq!(accepted_of_a_burst(&mut shop, Put::to("Q", "x")), 161);
}

#[test]
fn handlers_that_wait_count_towards_the_capacity() {
    // 42 handlers of 300 ms take 140 a second. With MAXRATE the lower limit counts.
    for (rate, fitting) in [("", 42 + 700), ("MAXRATE(115)", 3 + 575)] {
        let mut shop = Scenario::for_application(&format!("DEF QL(Q) MAXWAIT(5s) {rate}"));
        shop.store(Put::to("Q", "light"));
        let light = shop.receive("Q");
        shop.wait(300 * MILLISECOND);
        shop.ack(&light).unwrap();
        for _ in 0..42 {
            shop.start_waiting("Q");
        }
        shop.wait(10 * SECOND);
        let accepted = accepted_of_a_burst(&mut shop, Put::to("Q", "x"));
        assert!(accepted.abs_diff(fitting) <= 1, "{accepted}");
        let queues = shop.status().queues;
        assert_eq!(
            queues
                .iter()
                .find(|queue| queue.name == "Q")
                .unwrap()
                .consumers,
            42
        );
    }
}

#[test]
fn one_slow_message_does_not_spoil_the_prediction() {
    let mut shop = Scenario::for_application("DEF QL(Q) MAXWAIT(20s)");
    for took in [125, 125, 5000] {
        shop.store(Put::to("Q", "light"));
        let light = shop.receive("Q");
        shop.wait(took * MILLISECOND);
        shop.ack(&light).unwrap();
    }
    assert_eq!(accepted_of_a_burst(&mut shop, Put::to("Q", "x")), 161);
}

#[test]
fn puts_are_shed_while_handlers_only_retry_and_one_success_ends_that() {
    let mut shop = Scenario::for_application("DEF QL(Q) MAXWAIT(60s)");
    shop.fill("Q", ["payment"; 10]);
    for _ in 0..10 {
        let payment = shop.receive("Q");
        shop.retry(&payment, Some(600 * SECOND), "timed out")
            .unwrap();
    }
    shop.wait(61 * SECOND);
    assert_eq!(accepted_of_a_burst(&mut shop, Put::to("Q", "trial")), 1);
    shop.take("Q").unwrap();
    shop.fill("Q", ["payment"; 10]);
}

#[test]
fn a_batch_of_puts_is_no_backlog_while_handlers_wait() {
    let mut shop = Scenario::for_application("DEF QL(Q) MAXWAIT(100ms)");
    shop.store(Put::to("Q", "light"));
    let light = shop.receive("Q");
    shop.wait(300 * MILLISECOND);
    shop.ack(&light).unwrap();
    let gets = [(); 40].map(|()| shop.start_waiting("Q"));
    shop.store_all(vec![Put::to("Q", "x"); 40]);
    assert!(gets.into_iter().all(|get| shop.delivered(get).is_some()));
}
