//! Queues, aliases and models, and the messages on them.

use keelmq_protocol::{MessageStanding, Persistence, Reason, Redrive, Request, Response, Selector};

use super::{MILLISECOND, Put, Scenario, assert_refused};

const DEFAULT_MODEL: &str = "SYSTEM.DEFAULT.MODEL.QUEUE";

fn correlated(id: &str) -> Selector {
    Selector {
        correl_id: Some(id.into()),
        message_id: None,
    }
}

#[test]
fn only_persistent_messages_survive_a_restart() {
    let mut shop = Scenario::for_application("DEF QL(Q)\nDEF QA(SAFE) TARGET(Q) DEFPSIST(YES)");
    shop.store_all([
        Put::to("Q", "default"),
        Put::to("Q", "light").non_persistent(),
        Put::to("Q", "as Q").persistence(Persistence::AsQueue),
        Put::to("SAFE", "as SAFE").persistence(Persistence::AsQueue),
    ]);
    assert_eq!(shop.bodies("Q"), ["default", "light", "as Q", "as SAFE"]);
    shop.restart();
    assert_eq!(shop.bodies("Q"), ["default", "as SAFE"]);
}

#[test]
fn priority_orders_a_queue_unless_it_is_fifo() {
    let mut shop =
        Scenario::for_application("DEF QL(BY.PRIORITY) DEFPRTY(4)\nDEF QL(FIFO) MSGDLVSQ(FIFO)");
    for queue in ["BY.PRIORITY", "FIFO"] {
        shop.store_all([
            Put::to(queue, "a").priority(0),
            Put::to(queue, "b"),
            Put::to(queue, "c").priority(9),
            Put::to(queue, "d").priority(4),
        ]);
    }
    shop.restart();
    assert_eq!(shop.bodies("BY.PRIORITY"), ["c", "b", "d", "a"]);
    assert_eq!(shop.bodies("FIFO"), ["a", "b", "c", "d"]);
    assert_eq!(shop.get("BY.PRIORITY").unwrap().body, "c");
}

#[test]
fn inhibition_anywhere_on_the_path_stops_puts_and_gets() {
    let mut shop = Scenario::for_application("DEF QL(Q)\nDEF QA(A) TARGET(Q)");
    let alias = shop.handle("A");
    for object in ["QLOCAL(Q)", "QALIAS(A)"] {
        let waiting = shop.start_waiting("A");
        assert_eq!(shop.figure("Q", "ipprocs"), 1);
        shop.mqsc(&format!("ALTER {object} PUT(DISABLED) GET(DISABLED)"));
        assert_refused(
            shop.response(waiting.number),
            Reason::GET_INHIBITED,
            &[object],
        );
        assert_refused(
            shop.put(Put::through(alias, "x")),
            Reason::PUT_INHIBITED,
            &[object, "PUT(ENABLED)"],
        );
        assert_refused(shop.consume("A", 1), Reason::GET_INHIBITED, &[object]);
        assert_refused(
            shop.try_browse("A", Selector::default()),
            Reason::GET_INHIBITED,
            &[object],
        );
        shop.mqsc(&format!("ALTER {object} PUT(ENABLED) GET(ENABLED)"));
    }
}

#[test]
fn an_alias_needs_a_local_target_and_force_to_change_while_open() {
    let mut shop = Scenario::for_application("DEF QA(A) TARGET(LATER)\nDEF QA(B) TARGET(A)");
    assert_refused(shop.open("A"), Reason::UNKNOWN_ALIAS_BASE_Q, &["LATER"]);
    assert_refused(
        shop.open("B"),
        Reason::ALIAS_BASE_Q_TYPE_ERROR,
        &["QALIAS(A)"],
    );

    shop.mqsc("DEF QL(LATER)\nDEF QL(OTHER)");
    let alias = shop.handle("A");
    let consumer = shop.consume("A", 1).unwrap();
    assert_eq!(shop.command("ALTER QA(A) TARGET(OTHER)")["reason"], 2042);
    shop.mqsc("ALTER QA(A) TARGET(OTHER) FORCE");
    assert_refused(shop.response(consumer.number), Reason::OBJECT_CHANGED, &[]);
    assert_refused(
        shop.put(Put::through(alias, "x")),
        Reason::OBJECT_CHANGED,
        &[],
    );
    shop.store(Put::to("A", "x"));
    assert_eq!(shop.depth("OTHER"), 1);
}

#[test]
fn a_temporary_queue_takes_no_persistent_message_and_ends_with_its_handle() {
    let mut shop = Scenario::for_application("");
    let owner = shop.connect();
    let name = shop.by(owner).make_queue(DEFAULT_MODEL, None).unwrap();
    shop.store(Put::to(&name, "reply"));
    assert!(!shop.by(owner).get(&name).unwrap().stamp.persistent);
    assert_refused(
        shop.put(Put::to(&name, "x").persistence(Persistence::Persistent)),
        Reason::PERSISTENT_NOT_ALLOWED,
        &[],
    );

    let waiting = shop.send_get(&name, correlated("never"), None);
    shop.store(Put::to(&name, "uncommitted").in_unit(1));
    shop.by(owner).close(&name);
    assert_refused(
        shop.response(waiting.number),
        Reason::Q_DELETED,
        &["temporary"],
    );
    shop.commit(1, 1).unwrap();
}

#[test]
fn a_persistent_message_in_transit_is_not_moved_to_a_temporary_queue() {
    let mut shop = Scenario::with("DEF QL(FAR) USAGE(XMITQ)\nDEF QR(R) RNAME(Q) RQMNAME(FAR)");
    shop.store(Put::to("R", "order"));
    let temporary = shop.make_queue(DEFAULT_MODEL, None).unwrap();
    let request = Request::RedriveListed {
        handle: shop.handle("FAR"),
        messages: vec![shop.list("FAR", None)[0].message],
        action: Redrive::Forward(temporary.into()),
        dry_run: false,
    };
    let Ok(Response::Redriven { refusals }) = shop.call(request) else {
        panic!("each message has its own answer");
    };
    let reason = refusals[0].as_ref().map(|why| why.reason);
    assert_eq!(reason, Some(Reason::PERSISTENT_NOT_ALLOWED));

    shop.restart();
    assert_eq!(shop.depth("FAR"), 1);
}

#[test]
fn a_restart_ends_temporary_queues_and_keeps_permanent_dynamic_ones() {
    let mut shop = Scenario::for_application("DEF QMODEL(KEPT) DEFTYPE(PERMDYN) MAXDEPTH(7)");
    let gone = shop.make_queue(DEFAULT_MODEL, None).unwrap();
    let kept = shop.make_queue("KEPT", Some("APP.*")).unwrap();
    shop.store(Put::to(&kept, "stays"));
    shop.restart();
    assert_refused(shop.open(&gone), Reason::UNKNOWN_OBJECT_NAME, &[]);
    assert_eq!(shop.bodies(&kept), ["stays"]);
    assert_eq!(shop.figure(&kept, "maxdepth"), 7);
}

#[test]
fn a_get_matches_by_either_id_at_once_or_after_a_wait() {
    let mut shop = Scenario::for_application("DEF QL(Q)");
    let waiting = shop.send_get("Q", correlated("late"), None);
    assert_eq!(shop.figure("Q", "ipprocs"), 1);
    for (body, id) in [("1", "a"), ("2", "b"), ("3", "b"), ("4", "late")] {
        shop.store(Put::to("Q", body).correl_id(id));
    }
    let last = shop.store(Put::to("Q", "5"));
    assert_eq!(shop.delivered(waiting).unwrap().body, "4");

    let mut selector = correlated("a");
    selector.message_id = Some(last);
    assert!(shop.try_get("Q", selector.clone()).unwrap().is_none());
    selector.correl_id = None;
    let by_id = shop.try_get("Q", selector).unwrap().unwrap();
    shop.ack(&by_id).unwrap();
    assert_eq!(
        shop.try_get("Q", correlated("b")).unwrap().unwrap().body,
        "2"
    );

    let hopeless = shop.send_get("Q", correlated("none"), Some(20 * MILLISECOND));
    assert_refused(
        shop.wait_for_answer(hopeless.number),
        Reason::NO_MSG_AVAILABLE,
        &[],
    );
    assert_eq!(shop.uptime(), 20 * MILLISECOND);

    assert_eq!(shop.bodies("Q"), ["1", "2", "3", "4"]);
    let messages = shop.browse("Q").into_iter();
    let held: Vec<bool> = messages
        .map(|message| message.standing == MessageStanding::Held)
        .collect();
    assert_eq!(held, [false, true, false, true]);
    assert_eq!(shop.try_browse("Q", correlated("b")).unwrap().len(), 2);
}

#[test]
fn an_expired_message_is_discarded_and_counted_with_nobody_reading() {
    let mut shop = Scenario::for_application("DEF QL(Q)");
    shop.store(Put::to("Q", "brief").expiry(30 * MILLISECOND));
    shop.store(Put::to("Q", "lasting"));
    shop.wait(29 * MILLISECOND);
    assert_eq!(shop.figure("Q", "expired"), 0);
    shop.wait(MILLISECOND);
    assert_eq!(shop.figure("Q", "expired"), 1);
    shop.restart();
    assert_eq!(shop.bodies("Q"), ["lasting"]);
}
