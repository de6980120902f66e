//! Exactly once and in order, whatever fails between two brokers.

use std::path::Path;
use std::time::Duration;

use keelmq_client::Message;
use keelmq_harness::{BrokerProcess, Cut};

use crate::pairs::*;
use crate::support::*;

const JOIN: u16 = 201;
const TERMS: u16 = 202;
const POSITION: u16 = 203;
const RESET: u16 = 204;
const MESSAGE: u16 = 205;
const END_BATCH: u16 = 206;
const CONFIRM: u16 = 207;
const HALT: u16 = 208;
const REWOUND: u16 = 209;
const OBSTRUCTED: u16 = 210;

#[tokio::test]
async fn messages_cross_kills_and_cuts_once_and_in_order() {
    // Each step is cut once in each way.
    cross_kills_and_cuts(27, 5).await;
}

#[tokio::test]
#[ignore = "takes a minute: .ci/run runs it"]
async fn a_hundred_thousand_messages_cross_kills_and_cuts_once_and_in_order() {
    cross_kills_and_cuts(40, 50).await;
}

/// Each step of the protocol, cut before, inside and after its frame, while both brokers are killed at random.
/// A round sends 50 batches.
async fn cross_kills_and_cuts(rounds: u64, batch_size: u64) {
    let each = 50 * batch_size;
    let mut pair = Pair::running(
        &format!("ALTER CHL(C) CHLTYPE(SDR) BATCHSZ({batch_size})"),
        "ALTER CHL(C) CHLTYPE(RCVR) MRRTY(999999) MRTMR(10)",
    )
    .await;
    let mut random = fastrand::Rng::with_seed(7);
    let steps = [
        JOIN, TERMS, POSITION, MESSAGE, END_BATCH, CONFIRM, HALT, REWOUND, OBSTRUCTED,
    ];
    let mut cuts = steps
        .into_iter()
        .flat_map(|kind| (0..3).map(move |halves| (kind, halves)))
        .cycle();
    for round in 0..rounds {
        let (kind, halves) = cuts.next().unwrap();
        let (first, needs_halt) = (round * each, kind >= HALT);
        let room = if needs_halt {
            first + random.u64(1..each)
        } else {
            999_999
        };
        pair.b
            .mqsc(&format!("ALTER QL(Q) MAXDEPTH({room})"))
            .await
            .unwrap();
        if kind <= POSITION {
            // A cut in mid-transfer leaves doubt, and brings the handshake that is to be cut.
            pair.relay.plan(Cut {
                kind: CONFIRM,
                skip: random.u32(..3),
                halves: 0,
            });
        }
        let skip = if (MESSAGE..=CONFIRM).contains(&kind) {
            random.u32(..20)
        } else {
            0
        };
        pair.relay.plan(Cut { kind, skip, halves });
        put_all(
            &open(&pair.a, "Q").await,
            (first..first + each).map(|number| number.to_string()),
        )
        .await;

        eventually("the cut is made", async || {
            if kind == OBSTRUCTED && status(&pair.b).await["status"] == "PAUSED" {
                let depth = figure(&pair.b, "Q", "curdepth").await;
                pair.b
                    .mqsc(&format!("ALTER QL(Q) MAXDEPTH({})", depth + 1))
                    .await
                    .unwrap();
            }
            pair.relay.cuts_left() == 0
        })
        .await;
        pair.b.mqsc("ALTER QL(Q) MAXDEPTH(999999)").await.unwrap();
        let kill_at = first + random.u64(..each);
        eventually("the transfer goes on", async || {
            figure(&pair.b, "Q", "curdepth").await >= kill_at
        })
        .await;
        let victims = random.u8(1..4);
        if victims & 1 != 0 {
            pair.kill_b();
            pair.start_b_again();
        }
        if victims & 2 != 0 {
            pair.a.kill_and_restart().unwrap();
        }
    }
    until_figure(&pair.a, "QMB", "curdepth", 0).await;
    assert_numbered(&open(&pair.b, "Q").await, rounds * each).await;
    assert_eq!(status(&pair.a).await["lstseqno"], rounds * each);
}

/// Leaves the sender with messages in doubt and its channel stopped. `arrived` says whether the receiver has them.
async fn leave_in_doubt(pair: &Pair, messages: Vec<Message>, arrived: bool) {
    let (count, depth) = (
        messages.len() as u64,
        figure(&pair.b, "Q", "curdepth").await,
    );
    pair.relay
        .swallow(Some(if arrived { CONFIRM } else { END_BATCH }));
    put_all(&open(&pair.a, "Q").await, messages).await;
    until_figure(&pair.b, "Q", "curdepth", depth + count).await;
    until_figure(&pair.b, "Q", "uncom", if arrived { 0 } else { count }).await;
    pair.a.mqsc("STOP CHANNEL(C) MODE(FORCE)").await.unwrap();
    until_status(&pair.b, "INACTIVE").await;
    pair.relay.swallow(None);
}

#[tokio::test]
async fn a_bound_message_cannot_be_got_cleared_or_expired_and_survives_compaction() {
    let mut pair = Pair::running("DEF QL(BUSY)", "").await;
    leave_in_doubt(
        &pair,
        vec![
            Message::new("bound").expiry(Duration::from_secs(3)),
            "second".into(),
        ],
        false,
    )
    .await;
    let busy = open(&pair.a, "BUSY").await;
    busy.put(Message::new("clock").expiry(Duration::from_secs(3)))
        .await
        .unwrap();
    until_figure(&pair.a, "BUSY", "expired", 1).await;
    eventually("the first segment is freed", async || {
        busy.put(vec![0; 60_000]).await.unwrap();
        take(&busy).await.ack().await.unwrap();
        !pair.a.data().join("log/0000000001.seg").exists()
    })
    .await;
    pair.a.kill_and_restart().unwrap();

    let admin = admin(&pair.a).await;
    for (text, reason) in [
        ("CLEAR QL(QMB)", 2042),
        ("DELETE CHL(C)", 9010),
        ("RESET CHL(C)", 9010),
        ("ALTER CHL(C) CHLTYPE(SDR) XMITQ(X)", 9010),
    ] {
        assert_eq!(command(&admin, text).await["reason"], reason, "{text}");
    }
    assert!(open(&pair.a, "QMB").await.get().await.unwrap().is_none());
    assert!(status(&pair.a).await["curmsgs"] == 2 && figure(&pair.a, "QMB", "curdepth").await == 2);
    pair.a.mqsc("START CHANNEL(C)").await.unwrap();
    assert_eq!(pair.arrived().await, ["second"]);
    assert_eq!(figure(&pair.a, "QMB", "expired").await, 1);
}

#[tokio::test]
async fn doubt_about_non_persistent_messages_that_a_restart_took_is_settled_too() {
    let mut pair = Pair::running("ALTER CHL(C) CHLTYPE(SDR) NPMSPEED(NORMAL)", "").await;
    leave_in_doubt(
        &pair,
        vec!["kept".into(), Message::new("light").non_persistent()],
        true,
    )
    .await;
    pair.a.kill_and_restart().unwrap();
    pair.a.mqsc("START CHANNEL(C)").await.unwrap();
    pair.put("Q", &["next"]).await;
    assert_eq!(pair.arrived().await, ["kept", "light", "next"]);
}

#[tokio::test]
async fn resolve_settles_doubt_by_hand_and_a_wrong_guess_is_caught() {
    let pair = Pair::running("", "").await;
    leave_in_doubt(&pair, vec!["1".into()], true).await;
    pair.a
        .mqsc("RESOLVE CHANNEL(C) ACTION(COMMIT)\nSTART CHANNEL(C)")
        .await
        .unwrap();
    leave_in_doubt(&pair, vec!["2".into()], false).await;
    pair.a
        .mqsc("RESOLVE CHANNEL(C) ACTION(BACKOUT)\nSTART CHANNEL(C)")
        .await
        .unwrap();
    assert_eq!(pair.arrived().await, ["1", "2"]);
    leave_in_doubt(&pair, vec!["3".into()], true).await;
    pair.a
        .mqsc("RESOLVE CHANNEL(C) ACTION(BACKOUT)\nSTART CHANNEL(C)")
        .await
        .unwrap();
    assert_error(
        &until_status(&pair.a, "STOPPED").await,
        9009,
        &["at message 2", "QMB is at 3"],
    );
    assert_eq!(bodies(&open(&pair.b, "Q").await).await, ["1", "2", "3"]);
}

fn copy_log(from: &Path, to: &Path) {
    _ = std::fs::remove_dir_all(to);
    std::fs::create_dir(to).unwrap();
    for file in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), to.join(file.file_name())).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_end_that_was_restored_stops_the_channel_with_both_positions_and_the_choices() {
    for (restores_sender, positions) in [
        (true, ["at message 1", "QMB is at 2"]),
        (false, ["at message 2", "QMB is at 1"]),
    ] {
        let mut pair = Pair::running("", "").await;
        for (body, from, to) in [("1", "log", "copy"), ("2", "copy", "log")] {
            pair.put("Q", &[body]).await;
            pair.arrived().await;
            pair.relay.point_to("");
            let end: &mut BrokerProcess = if restores_sender {
                &mut pair.a
            } else {
                &mut pair.b
            };
            assert!(end.terminate().unwrap().success());
            copy_log(&end.data().join(from), &end.data().join(to));
            end.start_again().unwrap();
            pair.relay.point_to(pair.b.address());
        }
        pair.put("Q", &["3"]).await;
        let says = [
            positions[0],
            positions[1],
            "RESET CHANNEL(C), then START CHANNEL(C)",
        ];
        assert_error(&until_status(&pair.a, "STOPPED").await, 9009, &says);
        assert_error(&until(&pair.b, "lastrc", 9009).await, 9009, &says);
        assert_eq!(figure(&pair.a, "QMB", "curdepth").await, 1);

        (0..3).for_each(|halves| {
            pair.relay.plan(Cut {
                kind: RESET,
                skip: 0,
                halves,
            })
        });
        pair.a
            .mqsc("RESET CHANNEL(C) SEQNUM(50)\nSTART CHANNEL(C)")
            .await
            .unwrap();
        assert_eq!(pair.arrived().await.last().unwrap(), "3");
        assert_eq!(
            (
                status(&pair.b).await["lstseqno"].as_u64(),
                pair.relay.cuts_left()
            ),
            (Some(50), 0)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reset_that_a_restored_sender_repeats_is_not_obeyed_twice() {
    let mut pair = Pair::new("RESET CHANNEL(C)", "").await;
    pair.put("Q", &["1", "2"]).await;
    for (from, to) in [("log", "copy"), ("copy", "log")] {
        assert!(pair.a.terminate().unwrap().success());
        copy_log(&pair.a.data().join(from), &pair.a.data().join(to));
        pair.a.start_again().unwrap();
        pair.a.mqsc("START CHANNEL(C)").await.unwrap();
        until(&pair.b, "lstseqno", 2).await;
    }
    assert_error(
        &until_status(&pair.a, "STOPPED").await,
        9009,
        &["QMA was restored"],
    );
    assert_eq!(bodies(&open(&pair.b, "Q").await).await, ["1", "2"]);
}

/// Both ends are at number 0, so only the receiver's identity shows that it forgot the first batch.
#[tokio::test]
async fn a_receiver_that_was_replaced_is_never_taken_for_the_old_one() {
    let pair = Pair::running("", "").await;
    leave_in_doubt(&pair, vec!["1".into()], true).await;
    pair.b
        .mqsc("DELETE CHANNEL(C)\nDEFINE CHANNEL(C) CHLTYPE(RCVR)")
        .await
        .unwrap();
    pair.a.mqsc("START CHANNEL(C)").await.unwrap();
    assert_error(
        &until_status(&pair.a, "STOPPED").await,
        9009,
        &["was replaced", "RESOLVE CHANNEL(C)"],
    );

    pair.b.mqsc("RESET CHANNEL(C) SEQNUM(2)").await.unwrap();
    pair.a
        .mqsc("RESOLVE CHANNEL(C) ACTION(COMMIT)\nSTART CHANNEL(C)")
        .await
        .unwrap();
    pair.put("Q", &["2"]).await;
    assert_eq!(pair.arrived().await, ["1", "2"]);
}

#[tokio::test]
async fn a_new_connection_takes_over_from_a_stalled_one_which_can_no_longer_commit() {
    let mut pair = Pair::running("", "").await;
    pair.relay.stall(true);
    pair.put("Q", &["1", "2"]).await;
    pair.a.kill_and_restart().unwrap();
    assert_eq!(pair.arrived().await, ["1", "2"]);
    until_logged(&pair.b, "has taken over").await;
    pair.relay.stall(false);
    pair.put("Q", &["3"]).await;
    assert_eq!(pair.arrived().await, ["1", "2", "3"]);
}

#[tokio::test]
async fn a_channel_has_quick_heartbeats_even_if_its_ends_ask_for_none_or_for_the_default() {
    let pair = Pair::running("ALTER CHL(C) CHLTYPE(SDR) HBINT(0)", "").await;
    assert_eq!(status(&pair.a).await["hbint"], 8);
}

#[tokio::test]
async fn heartbeats_find_a_silent_link() {
    let pair = Pair::running(
        "ALTER CHL(C) CHLTYPE(SDR) HBINT(1)",
        "ALTER CHL(C) CHLTYPE(RCVR) HBINT(1)",
    )
    .await;
    pair.relay.stall(true);
    pair.put("Q", &["1"]).await;
    assert_eq!(pair.arrived().await, ["1"]);
    assert_error(&status(&pair.a).await, 2009, &["sent nothing"]);
}

#[tokio::test]
async fn the_largest_message_for_a_missing_queue_is_dead_lettered_whole_in_mid_batch() {
    let pair = Pair::new("", "DEF QL(DLQ) MAXDEPTH(1)\nALTER QMGR DEADQ(DLQ)").await;
    let (client, largest) = (
        pair.a.connect().await.unwrap(),
        keelmq_harness::numbered_body(1, 4 << 20),
    );
    for (queue, body) in [
        ("Q", "1".into()),
        ("NONE@QMB", largest.clone()),
        ("Q", "2".into()),
        ("NONE@QMB", largest.clone()),
        ("Q", "3".into()),
    ] {
        client.put(queue, body).await.unwrap();
    }
    pair.a.mqsc("START CHANNEL(C)").await.unwrap();
    assert_error(
        &until_status(&pair.a, "RETRYING").await,
        2085,
        &["QLOCAL(DLQ) holds 1 messages"],
    );
    assert_eq!(bodies(&open(&pair.b, "Q").await).await, ["1", "2"]);
    let dead = open(&pair.b, "DLQ").await;
    for _ in 0..2 {
        let letter = take(&dead).await;
        assert!(letter.body() == &largest);
        letter.ack().await.unwrap();
    }
    assert_eq!(pair.arrived().await, ["1", "2", "3"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_power_cut_at_either_end_loses_and_doubles_nothing() {
    use crate::faulty_disk::start_named;
    let mut disks = [(); 2].map(|()| keelmq_storage::disk::FakeDisk::default());
    let relay = keelmq_harness::Relay::start("", Duration::ZERO).unwrap();
    let a = start_named(
        "QMA",
        &disks[0],
        &format!(
            "{}ALTER CHL(C) CHLTYPE(SDR) BATCHSZ(10)\nSTART CHL(C)",
            sender("C", "QMB", relay.address())
        ),
    )
    .await;
    put_all(
        &a.client.queue("Q@QMB").await.unwrap(),
        (0..4000).map(|number| number.to_string()),
    )
    .await;
    drop((
        a,
        start_named(
            "QMB",
            &disks[1],
            "DEF QL(Q) MAXDEPTH(99999)\nDEF CHL(C) CHLTYPE(RCVR)",
        )
        .await,
    ));
    for seed in 0.. {
        let ends = [
            start_named("QMA", &disks[0], "").await,
            start_named("QMB", &disks[1], "").await,
        ];
        let victim = seed as usize % 2;
        // Room for only a little more keeps the transfer going through many cuts.
        let room = format!(
            "ALTER QL(Q) MAXDEPTH({})\nALTER CHL(C) CHLTYPE(RCVR) MRRTY(999999)",
            400 * (seed + 1)
        );
        _ = ends[1].client.mqsc(&room).await.unwrap();
        if seed == 10 {
            relay.point_to(&ends[1].broker.address().to_string());
            eventually("all has crossed", async || {
                status_of(&ends[0].client, "C").await["xqmsgsa"] == 0
            })
            .await;
            return assert_numbered(&ends[1].client.queue("Q").await.unwrap(), 4000).await;
        }
        disks[victim].die_after(Some(1 + seed / 2));
        relay.point_to(&ends[1].broker.address().to_string());
        let has_died = ends[victim].broker.stop_token();
        let is_paused = async || {
            ends[0].client.mqsc("DIS CHS(C)").await.is_ok_and(|shown| {
                shown.text.contains("PAUSED") || shown.text.contains("XQMSGSA(0)")
            })
        };
        eventually("the disk dies or the queue fills", async || {
            has_died.is_cancelled() || is_paused().await
        })
        .await;
        disks[victim].die_after(Some(0));
        relay.point_to("");
        drop(ends);
        disks[victim] = disks[victim].synced_only();
    }
}
