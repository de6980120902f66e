//! Sends the log's files to a member that is too far behind for entries, and receives them there.
//!
//! Invariant: each end holds one segment in memory at a time. A transfer that is begun again skips the sealed
//! segments that had arrived.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use keelmq_storage::{Outline, Staging};
use openraft::raft::SnapshotResponse;
use openraft::type_config::alias::SnapshotOf;

use crate::Member;
use crate::member::Joined;
use crate::network::Network;
use crate::raft::{Types, Vote};
use crate::store::{Files, SnapshotData};
use crate::wire::{Link, Request, Response, within};

const PIECE: usize = 1 << 20;
/// For the receiver to sync one segment, or to put them all in place.
const DISK_PATIENCE: Duration = Duration::from_secs(60);

pub async fn send(
    network: &Network,
    mut link: Link,
    vote: Vote,
    snapshot: SnapshotOf<Types, SnapshotData>,
) -> io::Result<SnapshotResponse<Types>> {
    let Network {
        store, settings, ..
    } = network;
    let SnapshotData {
        files: Files::Own(hold),
        next_frame,
    } = snapshot.snapshot
    else {
        return Err(io::Error::other("only a member's own files can be sent"));
    };
    let first = hold.first;
    let replaced = || io::Error::other("the log was changed meanwhile");
    let outline = store
        .read(move |frames| frames.outline(first, next_frame - 1))
        .await;
    let outline = outline.map_err(io::Error::other)?.ok_or_else(replaced)?;
    let offer = Request::Offer(outline.to_bytes());
    let lacking = match within(settings.stall_timeout(), link.call(&offer)).await? {
        Response::Lacking(segments) => segments,
        other => return Err(other.into_error()),
    };
    for segment in lacking
        .into_iter()
        .filter(|segment| outline.segments().contains(segment))
    {
        // A short disk breaks the hold. A file that was freed for that reason is not damaged.
        let retention = Arc::clone(&store.retention);
        let read = store.read(move |frames| match frames.read_segment(&outline, segment) {
            _ if retention.free_before() > segment => Ok(None),
            read => read.map(Some),
        });
        let mut bytes = read
            .await
            .map_err(io::Error::other)?
            .flatten()
            .ok_or_else(replaced)?;
        while !bytes.is_empty() {
            let piece = Request::Piece {
                bytes: bytes.split_to(PIECE.min(bytes.len())),
            };
            within(settings.stall_timeout(), link.send(&piece)).await?;
        }
        within(DISK_PATIENCE, link.call(&Request::EndSegment(segment))).await?;
    }
    drop(hold);
    let install = Request::Install {
        vote,
        meta: snapshot.meta,
        next_frame,
    };
    match within(DISK_PATIENCE, link.call(&install)).await? {
        Response::Installed(response) => Ok(response),
        other => Err(other.into_error()),
    }
}

/// Serves the rest of a connection that has offered a snapshot. Pieces get no answer.
pub async fn receive(
    member: &Member,
    joined: &Joined,
    mut link: Link,
    outline: &[u8],
) -> io::Result<()> {
    let response = match stage_and_install(member, joined, &mut link, outline).await {
        Ok(response) => Response::Installed(response),
        Err(error) => {
            tracing::warn!("The copy of the leader's log was not completed: {error}");
            // The leader tries again at once, and reads a whole segment each time.
            tokio::time::sleep(member.settings.failover_timeout).await;
            Response::Refused(error.to_string())
        }
    };
    link.send(&response).await
}

async fn stage_and_install(
    member: &Member,
    joined: &Joined,
    link: &mut Link,
    outline: &[u8],
) -> io::Result<SnapshotResponse<Types>> {
    let outline =
        Outline::from_bytes(outline).ok_or_else(|| io::Error::other("the outline is malformed"))?;
    let _only_transfer = joined.transfer.try_lock().map_err(io::Error::other)?;
    let host = &member.host;
    let disk = Arc::clone(&member.disk);
    let begun = host.blocking(move || Staging::begin(disk, outline)).await;
    let (staging, mut lacking) = begun.map_err(io::Error::other)?;
    tracing::info!(
        "Receiving a copy of the leader's log: {} of its {} files are still to come.",
        lacking.len(),
        outline.segments().count()
    );
    link.send(&Response::Lacking(lacking.clone())).await?;
    lacking.reverse();

    let mut bytes = Vec::new();
    loop {
        // Reading a segment from the leader's disk takes a while, but its pieces then follow each other closely.
        match within(2 * member.settings.stall_timeout(), link.receive()).await? {
            Request::Piece { bytes: piece }
                if bytes.len() <= outline.segment_size().bytes() as usize =>
            {
                bytes.extend_from_slice(&piece)
            }
            Request::EndSegment(segment) if lacking.pop() == Some(segment) => {
                let staging = staging.clone();
                let bytes = std::mem::take(&mut bytes);
                let added = host.blocking(move || staging.add(segment, bytes)).await;
                joined.note_room_for_copy(!added.as_ref().is_err_and(|error| error.is_disk_full()));
                added.map_err(io::Error::other)?;
                link.send(&Response::Done).await?;
            }
            Request::Install {
                vote,
                meta,
                next_frame,
            } if lacking.is_empty() => {
                let files = Files::Staged(outline);
                let snapshot = SnapshotOf::<Types, _> {
                    meta,
                    snapshot: SnapshotData { files, next_frame },
                };
                let installed = joined.raft.install_full_snapshot(vote, snapshot).await;
                let response = installed.map_err(io::Error::other)?;
                // If the sender was deposed, its successor can use what is staged.
                if response.vote == vote {
                    let disk = Arc::clone(&member.disk);
                    let discarded = host.blocking(move || Staging::discard(&*disk)).await;
                    discarded.map_err(io::Error::other)?;
                }
                return Ok(response);
            }
            _ => return Err(io::Error::other("the request is out of turn")),
        }
    }
}
