//! Publish and subscribe.

use keelmq_protocol::{Persistence, Reason, Redrive, Request, Selector};

use super::{Put, Scenario, assert_refused};
use crate::engine::{OpenTarget, Operation, Subscribe};

/// A publication meets a full subscriber, of each kind, under every setting.
#[test]
fn each_cell_of_the_decision_table() {
    let mut shop = Scenario::for_application(
        "DEF QL(DLQ)\nDEF QL(GOOD)\nDEF QL(FULL) MAXDEPTH(0)\nDEF QMODEL(NO.ROOM) MAXDEPTH(0)
         DEF TOPIC(ABOVE) TOPICSTR('t') MNDURMDL(NO.ROOM)\nDEF TOPIC(BETWEEN) TOPICSTR('t/x')
         DEF SUB(GOOD) TOPICSTR('t/#') DEST(GOOD)\nDEF SUB(FULL) TOPICSTR('t/x/durable') DEST(FULL)",
    );
    shop.subscribe("t/x/transient", None).unwrap();
    for (setting, other, persistence) in [
        ("PMSGDLV", "NPMSGDLV", Persistence::Default),
        ("NPMSGDLV", "PMSGDLV", Persistence::NonPersistent),
    ] {
        for (delivery, opposite, fails_for) in [
            ("ALL", "ALLAVAIL", &["durable", "transient"][..]),
            ("ALLDUR", "ALLAVAIL", &["durable"]),
            ("ALLAVAIL", "ALL", &[]),
        ] {
            for (usedlq, deadq, room, is_dead_letter) in [
                ("YES", "DLQ", 9, true),
                ("NO", "DLQ", 9, false),
                ("YES", "' '", 9, false),
                ("YES", "DLQ", 0, false),
            ] {
                let script = format!(
                    "ALTER TOPIC(ABOVE) {setting}({delivery}) {other}({opposite}) USEDLQ({usedlq})
                     ALTER QMGR DEADQ({deadq})\nALTER QL(DLQ) MAXDEPTH({room})"
                );
                shop.mqsc(&script);
                for subscriber in ["durable", "transient"] {
                    let cell = format!("{script} for {subscriber}");
                    let succeeds = is_dead_letter || !fails_for.contains(&subscriber);
                    let topic = format!("t/x/{subscriber}");
                    let published = shop.put(Put::on_topic(&topic, "x").persistence(persistence));
                    assert_eq!(
                        published.err().map(|refusal| refusal.reason),
                        (!succeeds).then_some(Reason::PUBLICATION_FAILURE),
                        "{cell}"
                    );
                    assert_eq!(shop.drain("GOOD").len(), usize::from(succeeds), "{cell}");
                    assert_eq!(
                        shop.drain("DLQ").len(),
                        usize::from(is_dead_letter),
                        "{cell}"
                    );
                }
            }
        }
    }
}

#[test]
fn copies_for_one_queue_count_together_and_a_dead_one_is_replayed_to_its_subscriber_alone() {
    let mut shop = Scenario::with(
        "DEF QL(DLQ)\nDEF QL(Q) MAXDEPTH(1)
         DEF SUB(A) TOPICSTR('t') DEST(Q)\nDEF SUB(B) TOPICSTR('+') DEST(Q)",
    );
    assert_refused(
        shop.put(Put::on_topic("t", "x")),
        Reason::PUBLICATION_FAILURE,
        &["2502", "SUB(B)", "MAXDEPTH(1)"],
    );
    shop.mqsc("ALTER QMGR DEADQ(DLQ)");
    shop.store(Put::on_topic("t", "x"));
    shop.mqsc("ALTER QL(Q) MAXDEPTH(9)");
    shop.redrive_all("DLQ", Redrive::Replay);
    assert_eq!(shop.bodies("Q"), ["x", "x"]);
}

#[test]
fn a_durable_subscription_outlives_all_and_another_kind_ends_with_its_handle() {
    const AUDIT: Option<&str> = Some("audit log");
    let mut shop = Scenario::for_application("");
    shop.subscribe("a/#", AUDIT).unwrap();
    let transient = shop.subscribe("a/+", None).unwrap();
    assert_refused(
        shop.subscribe("a/#", AUDIT),
        Reason::SUBSCRIPTION_IN_USE,
        &["'audit log'"],
    );
    shop.store(Put::on_topic("a/b", "second").in_unit(1));
    shop.store(Put::on_topic("a/b", "first").dedup_id("1"));
    shop.store(Put::on_topic("a/b", "again").dedup_id("1"));
    shop.commit(1, 1).unwrap();
    assert_eq!(shop.bodies(&transient), ["first", "second"]);
    shop.close(&transient);
    assert!(shop.mqsc("DISPLAY TPSTATUS('a/b')").contains("SUBCOUNT(1)"));

    shop.restart();
    assert_refused(
        shop.subscribe("b", AUDIT),
        Reason::SUBSCRIPTION_MISMATCH,
        &["a/#"],
    );
    assert!(
        shop.mqsc("DISPLAY SBSTATUS('audit*')")
            .contains("CURDEPTH(2)")
    );
    let resumed = shop.subscribe("", AUDIT).unwrap();
    assert_eq!(shop.drain(&resumed), ["first", "second"]);
    shop.close(&resumed);

    let name = "audit log".to_owned();
    shop.call(Request::Unsubscribe { name }).unwrap();
    assert_eq!(
        shop.command("DISPLAY QLOCAL(SYSTEM.MANAGED.*)")["ok"],
        false
    );
    assert_refused(shop.subscribe("", AUDIT), Reason::NO_SUBSCRIPTION, &[]);
}

#[test]
fn aliases_remote_subscribers_and_inherited_settings() {
    let mut shop = Scenario::for_application(
        "DEF QL(QM2) USAGE(XMITQ)\nDEF TOPIC(SALES) TOPICSTR('sales') DEFPRTY(4)
         DEF QA(A) TARGTYPE(TOPIC) TARGET(SALES)
         DEF SUB(FAR) TOPICOBJ(SALES) TOPICSTR('#') DEST(R) DESTQMGR(QM2)",
    );
    shop.store(Put::to("A", "by alias"));
    shop.store(Put::on_topic("sales/eu", "below"));
    let waiting = shop.browse("QM2");
    assert_eq!(waiting.len(), 2);
    for (copy, (topic, priority)) in waiting.into_iter().zip([("sales/eu", 4), ("sales", 0)]) {
        assert_eq!(copy.stamp.publication.unwrap().topic, topic);
        assert_eq!(copy.stamp.priority, priority);
        assert_eq!(copy.stamp.destination.unwrap().to_string(), "R@QM2");
    }
    assert_refused(
        shop.try_get("A", Selector::default()),
        Reason::OPTION_NOT_VALID_FOR_TYPE,
        &["Subscribe"],
    );

    shop.mqsc("ALTER TOPIC(SALES) PUB(DISABLED) DURSUB(NO)");
    assert_refused(
        shop.put(Put::on_topic("sales/eu", "x")),
        Reason::PUT_INHIBITED,
        &["ALTER TOPIC(SALES) PUB(ENABLED)"],
    );
    assert_refused(
        shop.subscribe("sales/#", Some("d")),
        Reason::DURABILITY_NOT_ALLOWED,
        &[],
    );
    for wrong in [
        "DEFINE TOPIC(TWIN) TOPICSTR('sales')",
        "ALTER TOPIC(SALES) TOPICSTR('x')",
        "ALTER SUB(FAR) TOPICSTR('x')",
        "DELETE TOPIC(SYSTEM.BASE.TOPIC)",
        "ALTER TOPIC(SYSTEM.BASE.TOPIC) PUB(ASPARENT)",
        "DEFINE SUB(S) TOPICSTR('x')",
    ] {
        assert_eq!(shop.command(wrong)["ok"], false, "{wrong}");
    }
}

#[test]
fn a_skipped_subscriber_is_counted_and_what_topics_need_cannot_be_taken_away() {
    let mut shop = Scenario::with(
        "DEF QL(F) MAXDEPTH(1)\nDEF SUB(F) TOPICSTR('f') DEST(F)
         DEF SUB(M) TOPICSTR('m') DESTCLAS(MANAGED)",
    );
    shop.store_all(["a", "b"].map(|body| Put::on_topic("f", body).non_persistent()));
    assert!(shop.mqsc("DISPLAY SBSTATUS(F)").contains("SKIPPED(1)"));
    assert!(shop.event_names("PERFM").contains(&"queue_full".to_owned()));
    for refused in [
        "DEF SUB(N) LIKE(M) DESTCLAS(PROVIDED)",
        "DELETE QL(SYSTEM.RETAINED.PUB.QUEUE)",
        "ALTER TOPIC(SYSTEM.BASE.TOPIC) MDURMDL('')",
    ] {
        assert_eq!(shop.command(refused)["ok"], false, "{refused}");
    }
}

#[test]
fn a_managed_queue_goes_only_with_its_subscription() {
    let mut shop = Scenario::with("DEF SUB(S) TOPICSTR('prices') DESTCLAS(MANAGED)");
    let queues = shop.status().queues;
    let managed = queues
        .iter()
        .find(|queue| queue.name.contains("MANAGED.DURABLE"));
    let name = &managed.unwrap().name;
    let report = shop
        .command(&format!("DELETE QL({name}) PURGE"))
        .to_string();
    assert!(report.contains("DELETE SUB(S) deletes both"), "{report}");
    shop.store(Put::on_topic("prices", "42"));
    assert_eq!(shop.depth(name), 1);
}

#[test]
fn a_subscription_that_blocks_its_topic_is_a_finding() {
    let mut shop = Scenario::with("DEF QL(Q) MAXDEPTH(1)\nDEF SUB(S) TOPICSTR('prices/#') DEST(Q)");
    assert!(shop.finding("topic_blocked").is_none());
    shop.store(Put::on_topic("prices/gold", "42"));
    assert!(shop.put(Put::on_topic("prices/gold", "43")).is_err());
    let found = shop.finding("topic_blocked").unwrap();
    assert!(
        found.subject == "S" && found.next_step.contains("MAXDEPTH"),
        "{found:?}"
    );

    shop.mqsc("ALTER QMGR DEADQ(SYSTEM.DEAD.LETTER.QUEUE)");
    shop.store(Put::on_topic("prices/gold", "43"));
    assert!(shop.finding("topic_blocked").is_none());

    shop.mqsc("DEF TOPIC(GOLD) TOPICSTR('prices/gold') USEDLQ(NO)");
    assert!(shop.put(Put::on_topic("prices/gold", "44")).is_err());
    let found = shop.finding("topic_blocked").unwrap();
    assert!(found.next_step.contains("USEDLQ(NO)"), "{found:?}");
}

#[test]
fn a_topic_objects_name_is_not_taken_for_its_string() {
    let mut shop = Scenario::with(
        "DEF TOPIC(PRICES) TOPICSTR('shop/prices')\nDEF SUB(ALL) TOPICSTR('#') DESTCLAS(MANAGED)",
    );
    assert_refused(
        shop.put(Put::on_topic("PRICES", "42")),
        Reason::TOPIC_STRING_ERROR,
        &["TOPIC(PRICES)", "'shop/prices'"],
    );
    shop.store(Put::on_topic("shop/prices", "42"));

    shop.mqsc("DEF QL(Q)\nDEF SUB(S) TOPICSTR(PRICES) DEST(Q)");
    shop.store(Put::on_topic("PRICES", "meant"));
    shop.mqsc("DELETE SUB(S)\nDEF TOPIC(OTHER) TOPICSTR(PRICES)");
    shop.store(Put::on_topic("PRICES", "meant too"));
}

#[test]
fn a_subscription_keeps_its_messages_if_its_replacement_is_refused() {
    let mut shop = Scenario::with("DEF TOPIC(NEW) TOPICSTR('new') MDURMDL(MISSING)");
    let queue = shop.subscribe("old", Some("audit")).unwrap();
    shop.close(&queue);
    shop.store(Put::on_topic("old", "kept"));
    let replace = |shop: &mut Scenario| {
        let number = shop.submit(Operation::Open {
            handle: 1,
            target: OpenTarget::Subscription(Subscribe {
                filter: "new".to_owned(),
                name: Some("audit".to_owned()),
                is_durable: true,
                is_shared: false,
                new_only: false,
                selector: None,
                excluded_client: None,
                replaces: true,
            }),
        });
        shop.response(number)
    };

    assert_refused(
        replace(&mut shop),
        Reason::UNKNOWN_OBJECT_NAME,
        &["MISSING"],
    );
    assert_eq!(shop.depth(&queue), 1);

    shop.mqsc("DEF QMODEL(MISSING) DEFTYPE(PERMDYN)");
    replace(&mut shop).unwrap();
    shop.restart();
    let replaced = shop.subscribe("new", Some("audit")).unwrap();
    assert_ne!(replaced, queue);
}
