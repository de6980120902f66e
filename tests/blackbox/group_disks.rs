//! Groups whose disks fill up, lose files or rot.

use std::path::Path;

use keelmq_client::Reason;
use keelmq_harness::{GroupProcess, numbered_body};

use crate::groups::*;
use crate::pairs::assert_numbered;
use crate::space::SmallDisk;
use crate::support::*;

/// Changes one byte of the first body that holds `marker`.
fn rot(log: &Path, marker: &[u8]) {
    for entry in std::fs::read_dir(log).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "seg") {
            let mut bytes = std::fs::read(&path).unwrap();
            if let Some(at) = bytes.windows(marker.len()).position(|part| part == marker) {
                bytes[at] ^= 1;
                return std::fs::write(path, bytes).unwrap();
            }
        }
    }
    panic!("no file has the marker");
}

/// Moves a member to an empty disk of that size.
async fn shrink(group: &mut GroupProcess, index: usize, megabytes: u32) -> SmallDisk {
    let member = &mut group.members[index];
    member.terminate().unwrap();
    let disk = SmallDisk::mount(&member.data(), megabytes);
    member.start_again().unwrap();
    switch_to(group, index).await;
    disk
}

#[tokio::test]
async fn a_damaged_record_that_is_no_longer_needed_is_repaired_before_a_founding() {
    let mut single = broker(QUEUE).await;
    let queue = open(&single, "Q").await;
    queue.put("this body rots").await.unwrap();
    take(&queue).await.ack().await.unwrap();
    put_all(&queue, numbers(0..10)).await;
    single.terminate().unwrap();
    let data = single.data();
    rot(&data.join("log"), b"body rots");

    let mut group = planned();
    enrol(&mut group, single);
    for _ in 0..2 {
        group.start_next(vec![BINARY.into()]).unwrap();
    }
    until_logged(&group.members[0], "cannot be founded on a damaged log").await;
    eventually("the founder has exited", async || {
        !group.members[0].is_running()
    })
    .await;
    let check = ["check", "--data", data.to_str().unwrap()];
    let checked = command_line(&check);
    assert!(
        checked.status == 0 && checked.out.contains("no message needs any more: 1"),
        "{checked:?}"
    );
    assert!(
        command_line(&[&check[..], &["--repair"]].concat())
            .out
            .contains("Repaired")
    );
    group.members[0].start_again().unwrap();
    assert_numbered(&queue_of(&group).await, 10).await;
}

#[tokio::test]
#[ignore = "waits for several elections: .ci/run runs it"]
async fn a_leader_that_loses_a_segment_or_its_folder_hands_over() {
    let mut group = group_with(&[]).await;
    put_all(&queue_of(&group).await, numbers(0..10)).await;
    group.mqsc("DEFINE QLOCAL(LONG)").await.unwrap();
    let long = group.connect().await.unwrap().queue("LONG").await.unwrap();
    put_all(&long, (0..60).map(|number| numbered_body(number, 50_000))).await;
    // A leader that has only followed so far has no file open.
    switch_to(&group, 1).await;
    std::fs::remove_file(group.members[1].data().join("log/0000000001.seg")).unwrap();
    assert_numbered(&queue_of(&group).await, 10).await;
    let is_reported = |status: &_| has_finding(status, "member_damaged", "mq-1");
    group
        .until("the loss is reported", is_reported)
        .await
        .unwrap();
    group.replace(1).unwrap();

    switch_to(&group, 2).await;
    let log = group.members[2].data().join("log");
    std::fs::rename(&log, log.with_extension("old")).unwrap();
    let has_moved =
        |status: &serde_json::Value| status["leader"].as_str().is_some_and(|name| name != "mq-2");
    group
        .until("another member leads", has_moved)
        .await
        .unwrap();
    queue_of(&group).await.put("10").await.unwrap();
}

#[tokio::test]
#[ignore = "waits for several elections: .ci/run runs it"]
async fn a_leader_that_meets_damage_while_it_catches_a_member_up_hands_over_and_stays() {
    let mut group = group_with(&[]).await;
    let queue = queue_of(&group).await;
    switch_to(&group, 0).await;
    group.members[2].terminate().unwrap();
    queue.put("this body rots").await.unwrap();
    put_all(
        &queue,
        (0..400).map(|number| numbered_body(number, 100_000)),
    )
    .await;
    rot(&group.members[0].data().join("log"), b"body rots");
    group.members[2].start_again().unwrap();
    let is_mended = |status: &serde_json::Value| {
        status["members"][2]["in_sync"] == true && has_finding(status, "member_damaged", "mq-0")
    };
    group
        .until("another leader has caught it up", is_mended)
        .await
        .unwrap();
    assert!(group.members[0].is_running());
    assert_eq!(text(take(&queue).await.body()), "this body rots");
}

#[tokio::test]
#[ignore = "needs root, to mount small file systems: .ci/run runs it"]
async fn members_with_equally_full_disks_keep_their_leader_until_the_queue_is_drained() {
    let mut group = group_with(&[]).await;
    let mut disks = Vec::new();
    for index in 0..3 {
        disks.push(shrink(&mut group, index, 40).await);
    }
    let takeovers = || -> usize {
        let logs = group.members.iter().map(|member| member.log());
        logs.map(|log| log.matches("leads the group").count()).sum()
    };
    let before = takeovers();
    let queue = queue_of(&group).await;
    let mut stored = 0;
    let refused = loop {
        let puts = (0..500).map(|_| queue.put(vec![7; 300]));
        let results = futures_util::future::join_all(puts).await;
        stored += results.iter().filter(|result| result.is_ok()).count();
        if let Some(refused) = results.into_iter().find(Result::is_err) {
            break refused;
        }
    };
    assert_refused(refused, Reason::Q_SPACE_NOT_AVAILABLE, &[]);
    let mut consumer = queue.consume().await.unwrap();
    for number in 1..=stored {
        let delivery = consumer.receive().await.unwrap();
        if number <= 2000 || number == stored {
            delivery.ack().await.unwrap();
        } else {
            delivery.ack_pipelined();
        }
    }
    assert_eq!(takeovers(), before);
}

#[tokio::test]
#[ignore = "needs root, to mount a small file system: .ci/run runs it"]
async fn a_leader_makes_way_for_a_larger_disk_and_says_when_no_majority_can_store_a_write() {
    let mut group = group_with(&[]).await;
    let _disk = shrink(&mut group, 2, 16).await;
    let queue = queue_of(&group).await;
    for number in 0..300 {
        let body = numbered_body(number, 100_000);
        eventually("a leader has room", async || {
            queue.put(body.clone()).await.is_ok()
        })
        .await;
    }
    let leader = group.leader().await.unwrap();
    assert_ne!(leader, 2);

    group.members[1 - leader].kill().unwrap();
    let client = keelmq_client::Options::new().timeout(std::time::Duration::from_secs(120));
    let waiting = tokio::spawn(async move { take(&queue).await.ack().await });
    let is_explained =
        |status: &serde_json::Value| status.to_string().contains("No majority can store a write");
    group
        .until("the cause is named", is_explained)
        .await
        .unwrap();
    waiting.abort();
    group.members[1 - leader].start_again().unwrap();
    let client = client.connect(group.servers()).await.unwrap();
    // Until the leader hears from that member, a put is rightly refused for lack of room.
    eventually("puts resume", async || {
        client.put("Q", "last").await.is_ok()
    })
    .await;
}
