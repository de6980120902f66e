//! Gets, consumers, browsers and subscriptions with selectors.

use std::time::Duration;

use keelmq_protocol::{Reason, Selector};

use super::{MINUTE, Put, SECOND, Scenario, assert_refused};

fn order(body: &str, region: &str) -> Put {
    Put::to("Q", body).property("region", region)
}

fn shop() -> Scenario {
    Scenario::with("DEFINE QLOCAL(Q) MAXDEPTH(999999) BOQNAME(BACK)\nDEFINE QLOCAL(BACK)")
}

fn select_eu(shop: &mut Scenario) {
    shop.select("EU", "Q", "region = 'eu'").unwrap();
}

#[test]
fn a_match_behind_a_backlog_arrives_and_the_next_needs_no_second_scan() {
    let mut shop = shop();
    shop.store_all((0..5000).map(|_| order("other", "us")));
    shop.store(order("first", "eu"));
    shop.restart();
    select_eu(&mut shop);
    assert_eq!(shop.take("EU").as_deref(), Some("first"));
    let scans = shop.scans;
    assert!(scans >= 10, "the backlog was scanned in {scans} steps");

    shop.close("EU");
    shop.wait(30 * SECOND);
    shop.store(order("second", "eu"));
    shop.store(order("third", "eu").in_unit(1));
    shop.commit(1, 1).unwrap();
    select_eu(&mut shop);
    assert_eq!(shop.drain("EU"), ["second", "third"]);
    assert_eq!(shop.scans, scans);

    shop.close("EU");
    shop.wait(MINUTE);
    select_eu(&mut shop);
    assert_eq!(shop.take("EU"), None);
    assert!(shop.scans > scans, "an unused selection is kept for ever");
}

#[test]
fn nothing_is_delivered_or_denied_before_the_scan_has_got_that_far() {
    let mut shop = shop();
    shop.store(order("old", "eu").priority(5));
    shop.holds_scans = true;
    select_eu(&mut shop);
    let get = shop.send_get("EU", Selector::default(), Some(Duration::ZERO));
    shop.store(order("new", "eu"));
    shop.wait(MINUTE);
    assert!(shop.answer(get.number).is_none());
    shop.scan_once();
    assert_eq!(shop.delivered(get).unwrap().body, "old");
}

#[test]
fn more_matches_than_a_selection_keeps_still_come_in_order() {
    let mut shop = shop();
    select_eu(&mut shop);
    assert_eq!(shop.take("EU"), None);
    let numbered = |number: u32| order(&number.to_string(), "eu");
    shop.store_all((2..4300).map(numbered));
    shop.store(numbered(0).priority(9));
    shop.store(numbered(1).priority(9).in_unit(1));
    shop.commit(1, 1).unwrap();
    let expected: Vec<_> = (0..4300).map(|number| number.to_string()).collect();
    assert_eq!(shop.drain("EU"), expected);
}

#[test]
fn a_selector_lets_no_message_overtake_its_key() {
    let mut shop = shop();
    shop.store(order("before", "us").key("k"));
    shop.store(order("after", "eu").key("k"));
    select_eu(&mut shop);
    let consumer = shop.consume("EU", 10).unwrap();
    assert!(shop.delivered(consumer).is_none());
    assert_eq!(shop.take("Q").as_deref(), Some("before"));
    assert_eq!(shop.delivered(consumer).unwrap().body, "after");
}

#[test]
fn matches_that_are_returned_delayed_moved_or_put_after_a_clear_are_found() {
    let mut shop = shop();
    select_eu(&mut shop);
    shop.select("BACK.EU", "BACK", "region = 'eu'").unwrap();
    let waiting = shop.start_waiting("BACK.EU");
    shop.store(order("late", "eu").delay(MINUTE).non_persistent());
    assert_eq!(shop.take("EU"), None);
    assert_eq!(shop.depths("EU").delayed, 1);
    let held = shop.receive("EU");
    shop.back_out(&held).unwrap();
    shop.reject_next("EU");
    assert_eq!(shop.delivered(waiting).unwrap().body, "late");

    shop.store_all((0..2000).map(|_| order("cleared", "eu")));
    shop.close("EU");
    shop.mqsc("CLEAR QLOCAL(Q)");
    shop.store(order("fresh", "eu"));
    select_eu(&mut shop);
    assert_eq!(shop.drain("EU"), ["fresh"]);
}

#[test]
fn a_correlation_id_alone_needs_no_scan() {
    let mut shop = shop();
    shop.store(order("other", "eu").correl_id("a"));
    shop.store(order("mine", "eu").correl_id("b"));
    shop.select("MINE", "Q", "JMSCorrelationID = 'b'").unwrap();
    let consumer = shop.consume("MINE", 10).unwrap();
    shop.store(order("again", "eu").correl_id("b"));
    assert_eq!(shop.delivered(consumer).unwrap().body, "mine");
    assert_eq!(shop.delivered(consumer).unwrap().body, "again");
    assert_eq!(shop.scans, 0);
}

#[test]
fn a_correlation_id_in_the_spelling_of_ibms_jms_matches_its_bytes_both_ways() {
    let mut shop = shop();
    let digits = "4d".repeat(24);
    let spelled = format!("ID:{digits}");
    shop.store(order("text", "eu").correl_id(&spelled));
    shop.store(order("bytes", "eu").correl_id(&digits));
    shop.select("MINE", "Q", &format!("JMSCorrelationID = '{spelled}'"))
        .unwrap();
    assert_eq!(shop.bodies("MINE"), ["text", "bytes"]);
    for (id, body) in [(digits, "text"), (spelled, "bytes")] {
        let selector = Selector {
            message_id: None,
            correl_id: Some(id.into()),
        };
        assert_eq!(shop.try_get("Q", selector).unwrap().unwrap().body, body);
    }
}

#[test]
fn a_browser_sees_only_matches() {
    let mut shop = shop();
    shop.store_all((0..600).map(|_| order("other", "us")));
    shop.store(order("mine", "eu"));
    select_eu(&mut shop);
    assert_eq!(shop.bodies("EU"), ["mine"]);
    assert_refused(
        shop.select("BAD", "Q", "region ="),
        Reason::SELECTOR_SYNTAX_ERROR,
        &["character 9"],
    );
}

#[test]
fn a_publication_that_patterns_would_search_for_too_long_is_refused() {
    let mut shop = shop();
    for number in 0..50 {
        shop.mqsc(&format!(
            "DEFINE SUB(S{number}) TOPICSTR('p') DEST(Q) SELECTOR('note LIKE ''%a_b%''')"
        ));
    }
    let noted = |length| Put::on_topic("p", "x").property("note", "a".repeat(length) + "-b");
    assert_refused(
        shop.put(noted(20_000)),
        Reason::LIMIT_REACHED,
        &["LIKE", "into the body"],
    );
    shop.store(noted(2000));
    assert_eq!(shop.depth("Q"), 50);
}

#[test]
fn a_subscription_gets_only_what_matches_whether_retained_or_new() {
    let mut shop = shop();
    let price = |topic: &str, amount: i32| {
        Put::on_topic(topic, &amount.to_string()).property("amount", amount)
    };
    shop.store(price("p/a", 1).with(|options| options.retain = true));
    shop.store(price("p/b", 200).with(|options| options.retain = true));
    shop.mqsc("DEFINE SUB(S) TOPICSTR('p/#') DEST(Q) SELECTOR('amount > 100')");
    shop.restart();
    shop.store(price("p/a", 2));
    shop.store(price("p/a", 300));
    assert_eq!(shop.drain("Q"), ["200", "300"]);

    let wrong = shop.command("DEFINE SUB(T) TOPICSTR('p') DEST(Q) SELECTOR('amount >')");
    assert!(wrong.to_string().contains("character 9"), "{wrong}");
    let changed = shop.command("ALTER SUB(S) SELECTOR('amount > 1')");
    assert!(changed.to_string().contains("cannot change"), "{changed}");
}

#[test]
fn overlapping_selectors_take_turns_at_the_messages_of_one_commit() {
    let mut shop = shop();
    let consumers = ["us", "asia", "africa"].map(|other| {
        shop.select(other, "Q", &format!("region <> '{other}'"))
            .unwrap();
        shop.consume(other, 100).unwrap()
    });
    shop.store_all(vec![order("x", "eu").in_unit(1); 60]);
    shop.commit(1, 60).unwrap();
    let counts = consumers.map(|consumer| std::iter::from_fn(|| shop.delivered(consumer)).count());
    assert_eq!(counts, [20; 3]);
}
