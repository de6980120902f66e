//! Groups of three real members on loopback: what an operator does to them, and what applications see meanwhile.

use std::path::Path;
use std::process::Command;

use keelmq_client::{Message, Queue, Reason};
use keelmq_harness::{BrokerProcess, GroupProcess, Signal, numbered_body};
use serde_json::Value;

use crate::fixtures::{copy_log, fixture, is_recording};
use crate::http::{curl, url_of};
use crate::pairs::{assert_numbered, named, sender};
use crate::support::*;

pub const QUEUE: &str = "DEFINE QLOCAL(Q) MAXDEPTH(999999)";
const SMALL_SEGMENTS: [&str; 2] = ["--segment-size", "1MB"];

pub async fn group_with(arguments: &[&str]) -> GroupProcess {
    let arguments = [&SMALL_SEGMENTS, arguments].concat();
    let group = GroupProcess::start(Path::new(BINARY), &std::env::temp_dir(), &arguments)
        .await
        .unwrap();
    group.mqsc(QUEUE).await.unwrap();
    group
}

pub fn planned() -> GroupProcess {
    GroupProcess::plan(Path::new(BINARY), &std::env::temp_dir(), &SMALL_SEGMENTS).unwrap()
}

pub async fn queue_of(group: &GroupProcess) -> Queue {
    group.connect().await.unwrap().queue("Q").await.unwrap()
}

pub fn numbers(range: std::ops::Range<u64>) -> impl Iterator<Item = String> {
    range.map(|number| number.to_string())
}

pub fn command_line(arguments: &[&str]) -> Run {
    run(Command::new(BINARY).args(arguments), "")
}

pub fn has_finding(status: &Value, kind: &str, subject: &str) -> bool {
    let mut findings = status["findings"].as_array().into_iter().flatten();
    findings.any(|finding| finding["kind"] == kind && finding["subject"] == subject)
}

/// Starts a stopped broker's folder as the group's next member.
pub fn enrol(group: &mut GroupProcess, mut broker: BrokerProcess) {
    let arguments = group.arguments_of(group.members.len());
    broker
        .start_again_with(&Vec::from_iter(arguments.iter().map(String::as_str)))
        .unwrap();
    group.members.push(broker);
}

pub async fn switch_to(group: &GroupProcess, index: usize) {
    group.until_in_sync().await.unwrap();
    let ran = command_line(&[
        "group",
        "switch",
        &format!("mq-{index}"),
        "--server",
        &group.sockets(),
    ]);
    assert!(ran.out.starts_with(&format!("mq-{index} leads")), "{ran:?}");
}

/// Puts and takes enough to roll the log many times.
pub async fn churn(group: &GroupProcess, megabytes: u64) {
    group.mqsc("DEFINE QLOCAL(CHURN) REPLACE").await.unwrap();
    let queue = group.connect().await.unwrap().queue("CHURN").await.unwrap();
    for number in 0..megabytes * 10 {
        queue.put(numbered_body(number, 100_000)).await.unwrap();
        take(&queue).await.ack().await.unwrap();
    }
}

#[tokio::test]
async fn each_put_takes_effect_once_through_a_switch_a_stop_and_a_kill_of_the_leader() {
    let mut group = group_with(&[]).await;
    let queue = queue_of(&group).await;
    let (stop, mut stopped) = tokio::sync::oneshot::channel::<()>();
    let putting = tokio::spawn({
        let queue = queue.clone();
        async move {
            let mut next = 0;
            while stopped.try_recv().is_err() {
                put_all(&queue, numbers(next..next + 20)).await;
                next += 20;
            }
            next
        }
    });
    let options = keelmq_client::Options::new();
    options
        .switch_leader(group.sockets(), Some("mq-2"))
        .await
        .unwrap();
    assert_eq!(group.until_in_sync().await.unwrap(), 2);

    group.members[2].signal(Signal::TERM).unwrap();
    eventually("the leader has exited", async || {
        !group.members[2].is_running()
    })
    .await;
    assert!(group.members[2].log().contains("Handing over to"));
    group.members[2].start_again().unwrap();

    let leader = group.until_in_sync().await.unwrap();
    group.members[leader].kill().unwrap();
    let name = format!("mq-{leader}");
    let is_replaced =
        |status: &Value| status["leader"].is_string() && has_finding(status, "member_lost", &name);
    let status = group
        .until("another member leads", is_replaced)
        .await
        .unwrap();
    assert_eq!(status["members"][leader]["role"], "unreachable");
    stop.send(()).unwrap();
    assert_numbered(&queue, putting.await.unwrap()).await;
}

#[tokio::test]
async fn a_single_broker_becomes_a_group_and_an_emptied_member_is_replaced() {
    let mut single = broker(QUEUE).await;
    put_all(&open(&single, "Q").await, numbers(0..3000)).await;
    single.terminate().unwrap();
    let mut group = planned();
    group.start_next(vec![BINARY.into()]).unwrap();
    enrol(&mut group, single);
    group.start_next(vec![BINARY.into()]).unwrap();
    assert_eq!(group.until_in_sync().await.unwrap(), 1);

    churn(&group, 6).await;
    group.replace(2).unwrap();
    group
        .until("mq-2 has a new id", |_| {
            group.members[2].log().matches("Joining").count() == 2
        })
        .await
        .unwrap();
    switch_to(&group, 2).await;
    assert_numbered(&queue_of(&group).await, 3000).await;

    let founder = &mut group.members[1];
    founder.terminate().unwrap();
    let alone = founder.start_again_with(&[]).unwrap_err().to_string();
    assert!(alone.contains("belongs to a member of a group"), "{alone}");
    let repair = command_line(&[
        "check",
        "--repair",
        "--data",
        founder.data().to_str().unwrap(),
    ]);
    assert!(
        repair.status == 1 && repair.err.contains("Move its folder"),
        "{repair:?}"
    );
}

#[tokio::test]
async fn a_follower_names_the_leader_over_every_protocol() {
    let group = group_with(&["--http", "127.0.0.1:0"]).await;
    let leader = group.until_in_sync().await.unwrap();
    let follower = &group.members[(leader + 1) % 3];
    let naming = format!(
        "The leader is mq-{leader}, at {}",
        group.members[leader].address()
    );

    assert_refused(
        keelmq_client::connect(follower.address()).await,
        Reason::HOST_NOT_AVAILABLE,
        &[&naming],
    );
    let profile = fe2o3_amqp::sasl_profile::SaslProfile::Anonymous;
    let amqp = crate::amqp::Amqp::connect(follower, profile)
        .await
        .err()
        .unwrap();
    assert!(amqp.contains(&naming), "{amqp}");

    let get = |broker, path: &str| curl(&(url_of(broker) + path), &[]);
    get(
        follower,
        "/ibmmq/rest/v3/messaging/qmgr/QM1/queue/Q/message",
    )
    .expect(503, &naming);
    get(follower, "/leaderz").expect(503, &naming);
    get(&group.members[leader], "/leaderz").expect(200, "ok");
    get(follower, "/healthz").expect(200, "ok");
    eventually("the follower is ready", async || {
        get(follower, "/readyz").status == 200
    })
    .await;
    get(follower, "/metrics").expect(200, "keelmq_group_is_leader{qmgr=\"QM1\"} 0");
    let in_sync = format!("keelmq_member_in_sync{{qmgr=\"QM1\",member=\"mq-{leader}\"}} 1");
    get(follower, "/metrics").expect(200, &in_sync);
    let metrics = get(&group.members[leader], "/metrics").expect(200, "").body;
    let words = include_str!("../../deploy/alerts.yml")
        .split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for name in
        words.filter(|word| word.starts_with("keelmq_group_") || word.starts_with("keelmq_member_"))
    {
        assert!(
            metrics.contains(&format!("\n{name}{{")),
            "{name} is no metric"
        );
    }
}

#[tokio::test]
#[ignore = "waits for several elections: .ci/run runs it"]
async fn a_leader_without_a_majority_confirms_nothing_and_one_survivor_can_be_forced() {
    let mut group = group_with(&["--http", "127.0.0.1:0"]).await;
    let queue = queue_of(&group).await;
    put_all(&queue, numbers(0..100)).await;
    let leader = group.until_in_sync().await.unwrap();
    let followers = [1, 2].map(|step| (leader + step) % 3);
    for follower in followers {
        group.members[follower].signal(Signal::STOP).unwrap();
    }
    let unconfirmed = tokio::spawn(async move { queue.put("100").await });
    let name = format!("mq-{leader}");
    eventually("the leader reports no quorum", async || {
        has_finding(&group.status_at(leader).await.unwrap(), "no_quorum", &name)
    })
    .await;
    assert!(!unconfirmed.is_finished());
    let url = url_of(&group.members[leader]);
    curl(&format!("{url}/readyz"), &[]).expect(503, "not in sync");
    curl(&format!("{url}/metrics"), &[]).expect(200, "keelmq_group_has_leader{qmgr=\"QM1\"} 0");

    for member in &mut group.members {
        member.kill().unwrap();
    }
    let data = group.members[leader].data();
    let force = ["group", "force", "--data", data.to_str().unwrap()];
    assert!(command_line(&force).err.contains("--accept-loss"));
    let forced = command_line(&[&force[..], &["--accept-loss"]].concat());
    assert!(forced.out.contains("single broker's folder"), "{forced:?}");

    // The old members must not overwrite the survivor, nor it them.
    group.members[leader].start_again().unwrap();
    group.members[followers[0]].start_again().unwrap();
    until_logged(&group.members[leader], "a group already exists").await;
    for follower in followers {
        group.replace(follower).unwrap();
    }
    group.until_in_sync().await.unwrap();
    // Its session has ended, so the client is not told that a put which may have been stored had no effect.
    assert_refused(unconfirmed.await.unwrap(), Reason::CALL_INTERRUPTED, &[]);
    let found = bodies(&queue_of(&group).await).await;
    assert!(found.len() <= 101 && found.into_iter().take(100).eq(numbers(0..100)));
}

#[tokio::test]
#[ignore = "moves much data: .ci/run runs it"]
async fn a_member_catches_up_from_entries_or_from_a_copy_and_old_segments_are_freed() {
    let mut group = group_with(&[]).await;
    put_all(&queue_of(&group).await, numbers(0..500)).await;
    let copies = |group: &GroupProcess| group.members[2].log().matches("Receiving a copy").count();
    for (megabytes, expected) in [(1, 1), (20, 2)] {
        switch_to(&group, 0).await;
        group.members[2].kill().unwrap();
        churn(&group, megabytes).await;
        group.members[2].start_again().unwrap();
        switch_to(&group, 2).await;
        assert_eq!(copies(&group), expected);
        assert_numbered(&queue_of(&group).await, 500).await;
    }
    // A new leader does not know where the member's log ends, and probes far beyond it.
    switch_to(&group, 0).await;
    group.members[2].kill().unwrap();
    let bodies = (0..300).map(|number| numbered_body(number, 100_000));
    put_all(&queue_of(&group).await, bodies).await;
    let options = keelmq_client::Options::new();
    options
        .switch_leader(group.sockets(), Some("mq-1"))
        .await
        .unwrap();
    group.members[2].start_again().unwrap();
    switch_to(&group, 2).await;
    assert_eq!(copies(&group), 2);

    churn(&group, 20).await;
    for member in &group.members {
        let first = member.data().join("log/0000000030.seg");
        eventually("each member frees its own files", async || !first.exists()).await;
    }
}

#[tokio::test]
#[ignore = "waits for several elections: .ci/run runs it"]
async fn a_leader_that_finds_damage_hands_over_and_is_never_elected_again() {
    let mut group = group_with(&[]).await;
    let queue = queue_of(&group).await;
    put_all(
        &queue,
        (0..60).map(|number| Message::new(numbered_body(number, 50_000))),
    )
    .await;
    let log = group.members[1].data().join("log");
    eventually("a summary is written", async || {
        log.join("0000000002.sum").exists()
    })
    .await;
    switch_to(&group, 0).await;
    group.members[1].terminate().unwrap();
    let segment = log.join("0000000002.seg");
    let mut bytes = std::fs::read(&segment).unwrap();
    bytes[500_000] ^= 1;
    std::fs::write(&segment, bytes).unwrap();
    group.members[1].start_again().unwrap();
    switch_to(&group, 1).await;

    for number in 0..60 {
        // An acknowledgement that the handover cuts off fails, and its message comes again.
        loop {
            let delivery = take(&queue).await;
            assert!(
                delivery.body() == &numbered_body(number, 50_000),
                "message {number} is wrong"
            );
            if delivery.ack().await.is_ok() {
                break;
            }
        }
    }
    group.members[1].kill_and_restart().unwrap();
    let is_reported = |status: &Value| {
        status["members"][1]["role"] == "follower" && has_finding(status, "member_damaged", "mq-1")
    };
    group
        .until("the damage is remembered", is_reported)
        .await
        .unwrap();
    let refused = command_line(&["group", "switch", "mq-1", "--server", &group.sockets()]);
    assert!(
        refused.status == 1 && refused.err.contains("mq-1 cannot take over"),
        "{refused:?}"
    );
    group.replace(1).unwrap();
    switch_to(&group, 1).await;
}

#[tokio::test]
#[ignore = "starts two groups: .ci/run runs it"]
async fn a_member_without_the_key_or_of_another_group_is_refused() {
    let (mut group, mut other) = (group_with(&[]).await, group_with(&[]).await);
    put_all(&queue_of(&group).await, numbers(0..10)).await;
    let fault_has = |text: &'static str| {
        move |status: &Value| {
            status["members"][2]["fault"]
                .as_str()
                .is_some_and(|fault| fault.contains(text))
        }
    };
    let own = group.arguments_of(2);
    let own: Vec<&str> = own.iter().map(String::as_str).collect();

    let key = group.members[2].data().join("other.pem");
    command_line(&["group", "key", key.to_str().unwrap()]);
    group.members[2].kill().unwrap();
    group.members[2]
        .start_again_with(&[&own[..], &["--group-key", key.to_str().unwrap()]].concat())
        .unwrap();
    group
        .until("the key is named", fault_has("`group-key`"))
        .await
        .unwrap();

    group.members[2].kill().unwrap();
    other.members[2].kill().unwrap();
    std::mem::swap(&mut group.members[2], &mut other.members[2]);
    group.members[2].start_again_with(&own).unwrap();
    group
        .until("the other group is named", fault_has("another group"))
        .await
        .unwrap();
    group.members[1].kill().unwrap();
    group
        .until("the stranger makes no majority", |status| {
            has_finding(status, "no_quorum", "mq-0")
        })
        .await
        .unwrap();
    group.members[1].start_again().unwrap();
    assert_numbered(&queue_of(&group).await, 10).await;
}

#[tokio::test]
#[ignore = "waits for several elections: .ci/run runs it"]
async fn a_member_that_was_restored_from_an_old_copy_is_found_out() {
    let mut group = group_with(&[]).await;
    switch_to(&group, 0).await;
    group.members[2].terminate().unwrap();
    let data = group.members[2].data();
    let copy = data.with_extension("old");
    assert_eq!(
        run(Command::new("cp").arg("-a").args([&data, &copy]), "").status,
        0
    );
    group.members[2].start_again().unwrap();
    group.members[1].kill().unwrap();
    put_all(&queue_of(&group).await, numbers(0..10)).await;
    group.members[1].start_again().unwrap();
    group.until_in_sync().await.unwrap();

    group.members[2].kill().unwrap();
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(&copy, &data).unwrap();
    group.members[2].start_again().unwrap();
    group
        .until("it counts as damaged", |status| {
            has_finding(status, "member_damaged", "mq-2")
        })
        .await
        .unwrap();
    assert_numbered(&queue_of(&group).await, 10).await;
}

#[tokio::test]
#[ignore = "waits for several elections: .ci/run runs it"]
async fn channels_scripts_and_backups_follow_the_leader() {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("start.mqsc");
    std::fs::write(
        &script,
        "ALTER QLOCAL(NONE) MAXDEPTH(1)\nDEFINE CHANNEL(IN) CHLTYPE(RCVR) HBINT(1)",
    )
    .unwrap();
    let mut group = group_with(&["--mqsc", script.to_str().unwrap()]).await;
    switch_to(&group, 2).await;
    until_logged(&group.members[2], "line 1").await;

    // It has the default retry timers, under which a refusal by each follower must not cost a wait.
    let definitions = sender("IN", "QM1", &group.servers()).replace("SHORTTMR(0)", "HBINT(1)");
    let outside = named("QMX", &format!("{definitions}START CHANNEL(IN)")).await;
    let remote = open(&outside, "Q@QM1").await;
    put_all(&remote, numbers(0..2000)).await;
    group.members[2].kill().unwrap();
    put_all(&remote, numbers(2000..3000)).await;
    group.members[2].start_again().unwrap();
    // The first address then accepts connections, and never answers.
    switch_to(&group, 0).await;
    until_figure(&outside, "QM1", "curdepth", 0).await;
    group.members[0].signal(Signal::STOP).unwrap();
    put_all(&remote, numbers(3000..4000)).await;
    until_figure(&outside, "QM1", "curdepth", 0).await;
    group.members[0].kill().unwrap();
    until_figure(&outside, "QM1", "curdepth", 0).await;
    assert_numbered(&queue_of(&group).await, 4000).await;

    let mut restored = start_with(&[]).unwrap();
    restored.terminate().unwrap();
    std::fs::remove_dir_all(restored.data()).unwrap();
    let backup = command_line(&[
        "backup",
        restored.data().to_str().unwrap(),
        "--server",
        &group.sockets(),
    ]);
    assert_eq!(backup.status, 0, "{backup:?}");
    restored.start_again().unwrap();
    assert_numbered(&open(&restored, "Q").await, 4000).await;
}

/// Starts the next member on a copy of a fixture.
fn enrol_fixture(group: &mut GroupProcess, name: &str) {
    let mut broker = start_with(&[]).unwrap();
    broker.kill().unwrap();
    copy_log(&fixture(name), &broker.data().join("log"), u32::MAX);
    enrol(group, broker);
}

#[tokio::test]
#[ignore = "waits for several elections: .ci/run runs it"]
async fn a_folder_of_the_first_release_founds_a_group_with_its_hollow_segments() {
    let mut group = planned();
    enrol_fixture(&mut group, "format-1-hollow");
    for _ in 0..2 {
        group.start_next(vec![BINARY.into()]).unwrap();
    }
    for leader in [1, 2] {
        switch_to(&group, leader).await;
        assert_eq!(bodies(&queue_of(&group).await).await, ["last"]);
        let old = browse_all(&group.connect().await.unwrap().queue("OLD").await.unwrap()).await;
        assert_eq!((old.len(), old[0].retry_count()), (65, 1));
    }
}

/// Member mq-0 of a group that has changed its leader, and has released segments.
async fn record_member() {
    let mut group = group_with(&[]).await;
    put_all(&queue_of(&group).await, numbers(0..10)).await;
    churn(&group, 4).await;
    switch_to(&group, 1).await;
    let log = group.members[0].data().join("log");
    eventually("a segment is freed", async || {
        !log.join("0000000001.seg").exists()
    })
    .await;
    group.members[0].terminate().unwrap();
    let manifest = std::fs::read(log.join("manifest")).unwrap();
    let last = u32::from_le_bytes(manifest[48..52].try_into().unwrap());
    std::fs::remove_file(log.join("ballast")).unwrap();
    copy_log(&log, &fixture("format-2-member"), last);
}

#[tokio::test]
async fn a_members_folder_of_the_second_format_opens_whole() {
    if is_recording() {
        record_member().await;
    }
    let mut group = planned();
    enrol_fixture(&mut group, "format-2-member");
    assert_eq!(
        group.status_at(0).await.unwrap()["members"][0]["role"],
        "follower"
    );

    let member = &mut group.members[0];
    member.terminate().unwrap();
    command_line(&[
        "group",
        "force",
        "--accept-loss",
        "--data",
        member.data().to_str().unwrap(),
    ]);
    member.start_again_with(&[]).unwrap();
    assert_numbered(&open(member, "Q").await, 10).await;
}

#[test]
fn settings_that_cannot_make_a_group_are_refused_with_their_cause() {
    let three = "a=127.0.0.1:1,b=127.0.0.1:2,c=127.0.0.1:3";
    let cases: [(&[&str], &str); 8] = [
        (&["--member", "a"], "List its `members` too"),
        (
            &["--members", "a=127.0.0.1:1,b=127.0.0.1:2"],
            "three or five",
        ),
        (&["--members", "a=127.0.0.1,b=h:2,c=h:3"], "NAME=HOST:PORT"),
        (&["--members", "a=h:1,A=h:2,c=h:3"], "lists A twice"),
        (
            &["--members", three, "--member", "d"],
            "is not one of the members a, b, c",
        ),
        (
            &["--members", three, "--member", "a"],
            "keelmq group key FILE",
        ),
        (
            &["--members", three, "--failover-timeout", "1ms"],
            "from 200ms to 60s",
        ),
        (
            &[
                "--members",
                three,
                "--member",
                "A",
                "--group-key",
                "/dev/null",
            ],
            "makes a group's key",
        ),
    ];
    for (arguments, cause) in cases {
        let error = start_with(arguments).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
#[ignore = "starts three members with large segments: .ci/run runs it"]
async fn the_demo_forms_a_group_and_stops_it() {
    use tokio::io::AsyncBufReadExt;
    let mut command = tokio::process::Command::new(BINARY);
    command
        .args(["group", "demo", "--port", "0"])
        .stdout(std::process::Stdio::piped())
        .kill_on_drop(true);
    let mut demo = command.spawn().unwrap();
    let mut lines = tokio::io::BufReader::new(demo.stdout.take().unwrap()).lines();
    let ready = lines.next_line().await.unwrap().unwrap();
    let servers = ready.strip_prefix("The group is ready on ").unwrap();
    assert_eq!(keelmq_client::connect(servers).await.unwrap().qmgr(), "QM1");

    let pid = rustix::process::Pid::from_raw(demo.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, Signal::INT).unwrap();
    assert!(demo.wait().await.unwrap().success());
    assert_refused(
        keelmq_client::connect(servers).await,
        Reason::HOST_NOT_AVAILABLE,
        &["No broker answers"],
    );
}
