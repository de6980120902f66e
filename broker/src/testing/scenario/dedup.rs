//! Deduplication ids.

use keelmq_protocol::Reason;

use super::{MILLISECOND, Put, Scenario, assert_refused};

fn order(id: &str) -> Put {
    Put::to("Q", id).dedup_id(id)
}

#[test]
fn only_a_put_that_takes_effect_uses_up_its_id() {
    let mut shop = Scenario::for_application("DEF QL(Q) MAXDEPTH(1)");
    let pending = shop.store(order("y").in_unit(1));
    assert_eq!(shop.store(order("y").in_unit(1)), pending);
    assert_refused(shop.put(order("y")), Reason::OBJECT_IN_USE, &["still open"]);
    assert_refused(shop.put(order("z")), Reason::Q_FULL, &[]);
    shop.roll_back(1);

    shop.store(order("y").in_unit(2));
    shop.mqsc("ALTER QL(Q) MAXDEPTH(9)");
    shop.restart();
    shop.store_all(["y", "y", "z", "z"].map(order));
    assert_eq!(shop.bodies("Q"), ["y", "z"]);
    assert_refused(shop.put(order("")), Reason::MD_ERROR, &["deduplication id"]);
}

#[test]
fn an_id_lapses_at_the_end_of_its_window() {
    let mut shop = Scenario::for_application("DEF QL(Q) DEDUPINT(50ms)");
    let first = shop.store(order("x"));
    shop.wait(49 * MILLISECOND);
    assert_eq!(shop.store(order("x")), first);
    shop.wait(MILLISECOND);
    assert_ne!(shop.store(order("x")), first);
}

#[test]
fn a_remote_id_is_not_shortened_to_the_window_of_another_transmission_queue() {
    let mut shop = Scenario::with(
        "DEF QL(FAR) USAGE(XMITQ) DEDUPINT(10ms)\nDEF QL(OWN) USAGE(XMITQ) DEDUPINT(24h)
         DEF QR(Q) RNAME(T) RQMNAME(FAR) XMITQ(OWN)\nDEF QL(OTHER)",
    );
    let first = shop.store(order("x"));
    shop.mqsc("ALTER QL(OTHER) DEDUPINT(10m)");
    shop.wait(50 * MILLISECOND);
    assert_eq!(shop.store(order("x")), first);

    shop.mqsc(
        "ALTER QL(OWN) DEDUPINT(10ms)\nALTER QL(SYSTEM.CLUSTER.TRANSMIT.QUEUE) DEDUPINT(10ms)",
    );
    shop.wait(50 * MILLISECOND);
    assert_ne!(shop.store(order("x")), first);
}
