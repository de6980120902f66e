//! A full disk and MAXLOGSZ: what is refused, what still moves, and how an operator gets out.

use keelmq_protocol::{Reason, Refusal, Request};
use keelmq_storage::Urgency;
use keelmq_storage::disk::Disk;

use super::{Put, SECOND, Scenario, assert_refused};

/// Returns the refusal that ends it.
fn fill(shop: &mut Scenario, put: impl Fn(usize) -> Put) -> Refusal {
    (0..100_000)
        .find_map(|number| shop.put(put(number)).err())
        .expect("the log never fills")
}

fn large(queue: &str) -> Put {
    Put::to(queue, &"x".repeat(20_000))
}

#[test]
fn garbage_in_the_open_segment_does_not_keep_puts_refused_under_maxlogsz() {
    let mut shop = Scenario::with("ALTER QMGR MAXLOGSZ(1MB)\nDEF QL(Q)");
    for _ in 0..8 {
        assert!(fill(&mut shop, |_| large("Q")).text.contains("MAXLOGSZ"));
        assert!(!shop.drain("Q").is_empty(), "an empty log refused a put");
        shop.run_compactor();
    }
}

#[test]
fn rejected_messages_reach_their_backout_queue_on_a_full_disk() {
    let mut shop = Scenario::on_small_disk("DEF QL(Q) BOQNAME(BO)\nDEF QL(BO)", 9);
    fill(&mut shop, |_| large("Q"));
    let stored = shop.depth("Q");
    for _ in 0..stored {
        shop.reject_next("Q");
    }
    assert_eq!(shop.drain("BO").len() as u64, stored);
}

#[test]
fn messages_in_memory_take_nothing_from_the_disk() {
    let stored_beside = |in_memory: usize| {
        let mut shop = Scenario::on_small_disk("DEF QL(Q)\nDEF QL(LIGHT) MAXDEPTH(99999)", 9);
        shop.store_all((0..in_memory).map(|_| Put::to("LIGHT", "").non_persistent()));
        assert!(!fill(&mut shop, |_| large("Q")).text.contains("LIGHT"));
        shop.depth("Q")
    };
    assert_eq!(stored_beside(20_000), stored_beside(0));
}

#[test]
fn a_lower_dedupint_frees_the_ids_that_fill_the_log() {
    let mut shop =
        Scenario::with("ALTER QMGR MAXLOGSZ(1MB)\nDEF QL(Q) DEDUPINT(168h) MAXDEPTH(99999)");
    let put = |number| Put::to("Q", "").dedup_id(&format!("{number:0200}"));
    shop.store_all((0..1000).map(put));
    let refusal = fill(&mut shop, |_| large("Q"));
    assert!(
        refusal.text.contains("those of Q last longest"),
        "{refusal}"
    );
    shop.mqsc("CLEAR QL(Q)\nALTER QL(Q) DEDUPINT(10s)");
    shop.run_compactor();
    shop.wait(9 * SECOND);
    shop.put(put(999)).unwrap();
    assert_eq!(shop.depth("Q"), 0);
    shop.wait(2 * SECOND);
    shop.store(put(999));
    assert!(!fill(&mut shop, |_| large("Q")).text.contains("1,000"));
}

#[test]
fn empty_prepared_units_cannot_outgrow_maxlogsz() {
    let mut shop = Scenario::with("ALTER QMGR MAXLOGSZ(1MB)\nDEF QL(Q)");
    fill(&mut shop, |_| large("Q"));
    let prepare = |number| Request::Prepare {
        unit: 1,
        operations: 0,
        xid: format!("{number:0200}"),
    };
    let refused = (0..20_000)
        .map(|number| shop.call(prepare(number)))
        .find(Result::is_err);
    assert_refused(
        refused.expect("no limit applies"),
        Reason::BACKED_OUT,
        &["prepared units take"],
    );
}

#[test]
fn a_disk_that_is_too_small_says_what_the_log_needs() {
    let mut shop = Scenario::on_small_disk("", 5);
    let refusal = shop.put(Put::to("SYSTEM.DEAD.LETTER.QUEUE", "x"));
    assert_refused(
        refusal,
        Reason::Q_SPACE_NOT_AVAILABLE,
        &["Draining the queues would not help"],
    );
}

/// The first release could leave its folder so.
#[test]
fn a_log_with_no_room_at_all_says_so_and_goes_on_once_there_is_some() {
    let mut shop = Scenario::with("DEF QL(Q)");
    let segment = shop.node.engine.flush().segment();
    while shop.node.engine.flush().offset() < 960_000 {
        shop.store(large("Q"));
    }
    let disk = shop.node.disk.clone();
    for name in disk.list().unwrap() {
        if name == "ballast" || (name.ends_with(".seg") && name > format!("{segment:010}.seg")) {
            disk.remove(&name).unwrap();
        }
    }
    disk.sync_directory().unwrap();
    disk.set_capacity(Some(disk.used()));
    shop.restart();
    let put = shop.send_put(large("Q"));
    let stall = shop
        .node
        .engine
        .log_stall()
        .expect("the stall is not reported");
    assert!(stall.contains("even gets and commits wait"), "{stall}");
    assert!(
        !shop.node.engine.take_compactor_signal(),
        "the compactor would spin"
    );

    shop.node.disk.set_capacity(None);
    shop.run_compactor();
    shop.wait(SECOND);
    assert_eq!(shop.node.engine.log_stall(), None);
    shop.response(put).unwrap();
}

#[test]
fn a_limit_under_two_segments_draws_a_note() {
    let mut shop = Scenario::with("DEF QL(Q)");
    assert!(
        shop.mqsc("ALTER QMGR MAXLOGSZ(1MB)")
            .contains("Use 2MB or more")
    );
    assert!(!shop.mqsc("ALTER QMGR MAXLOGSZ(2MB)").contains("segments"));
}

#[test]
fn the_compactor_pauses_only_while_the_log_is_under_half_of_its_limit() {
    let mut shop = Scenario::with("DEFINE QLOCAL(Q)\nALTER QMGR MAXLOGSZ(12MB)");
    let body = "x".repeat(50_000);
    for expected in [Urgency::Low, Urgency::High] {
        shop.fill("Q", [body.as_str(); 80]);
        shop.wait(SECOND);
        assert_eq!(shop.node.engine.plan_spares().urgency, expected);
    }
}
