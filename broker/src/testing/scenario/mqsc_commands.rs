//! DEFINE, ALTER, CLEAR and DELETE.

use serde_json::json;

use super::{Put, Scenario};

#[test]
fn definitions_inherit_are_replaced_and_survive_a_restart() {
    let mut shop = Scenario::with(
        "ALTER QL(SYSTEM.DEFAULT.LOCAL.QUEUE) MAXDEPTH(9)
         DEF QL(A) DESCR('It''s A') DEFPRTY(3)\nDEF QL('b') LIKE(A) MAXMSGL(1KB)
         DEF QL(GONE)\nDELETE QL(GONE)",
    );
    shop.store(Put::to("A", "kept"));
    shop.mqsc("DEF QL(A) NOSHARE REPLACE\nALTER QL('b') DEFPRTY(4)");
    shop.restart();
    let shown = shop.command("DIS QL(*) DESCR DEFPRTY MAXMSGL SHARE CURDEPTH WHERE(MAXDEPTH EQ 9)");
    let row = |name, descr, priority, length, share, depth| {
        json!({
            "queue": name, "type": "QLOCAL", "curdepth": depth, "defprty": priority,
            "descr": descr, "maxdepth": 9, "maxmsgl": length, "share": share,
        })
    };
    assert_eq!(
        shown["objects"],
        json!([
            row("A", "", 0, 4194304, false, 1),
            row("SYSTEM.DEFAULT.LOCAL.QUEUE", "", 0, 4194304, true, 0),
            row("b", "It's A", 4, 1024, true, 0)
        ])
    );
}

#[test]
fn what_is_allowed_but_doubtful_draws_a_note() {
    let mut shop = Scenario::with("");
    for (command, note) in [
        ("DEF QA(A) TARGQ(LATER)", "does not exist yet"),
        ("DEF QL(B) NOHARDENBO", "no effect"),
        ("DEF QL(C) MAXMSGL(5MB)", "ALTER QMGR"),
    ] {
        let answer = shop.command(command);
        assert_eq!(answer["ok"], true, "{answer}");
        assert!(
            answer["notes"][0].as_str().unwrap().contains(note),
            "{answer}"
        );
    }
    assert_eq!(shop.command("DEF QA(B) REPLACE")["reason"], 2043);
    assert_eq!(shop.command("DEF STGCLASS(X)")["reason"], 2298);
}

#[test]
fn delete_and_clear_never_discard_by_accident() {
    let mut shop = Scenario::with("DEF QL(Q)");
    let handle = shop.handle("Q");
    shop.store_all(["1", "2"].map(|body| Put::through(handle, body)));
    let held = shop.get("Q").unwrap();
    assert_eq!(shop.command("CLEAR QL(Q)")["reason"], 2042);
    shop.close("Q");
    assert_eq!(shop.figure("Q", "opprocs"), 0);
    assert_eq!(shop.command("DELETE QL(Q) PURGE")["reason"], 2042);
    shop.ack(&held).unwrap();
    assert_eq!(shop.command("DELETE QL(Q)")["reason"], 2055);

    shop.mqsc("CLEAR QL(Q)\nDEF QL(R)");
    shop.store(Put::to("R", "old"));
    shop.mqsc("DELETE QL(R) PURGE\nDEF QL(R)");
    shop.restart();
    assert_eq!(shop.depth("Q"), 0);
    assert_eq!(shop.depth("R"), 0);
}
