//! Answers the calls of the other members.

use std::io;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, SinkExt, StreamExt};
use keelmq_storage::EncodedFrame;
use openraft::raft::AppendEntriesRequest;
use openraft::{EntryPayload, LogIdOptionExt};

use crate::member::Joined;
use crate::network::PIPELINED_APPENDS;
use crate::raft::Types;
use crate::wire::{self, FEATURE_LEVEL, Hello, Link, Request, Response, Welcome, within};
use crate::{Member, Stream, snapshot};

/// A connection that is silent for this many failover timeouts is closed, in case its other end is gone.
const IDLE_TIMEOUTS: u32 = 30;

impl Member {
    /// Serves one connection to its end. The caller has checked that the other end holds the group's key.
    pub fn serve(&self, stream: Box<dyn Stream>) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if let Err(error) = self.serve_link(Link::new(stream)).await {
                tracing::debug!("A member's connection ended: {error}");
            }
        })
    }

    async fn serve_link(&self, mut link: Link) -> io::Result<()> {
        let patience = self.settings.stall_timeout();
        let hello = tokio::time::timeout(patience, link.0.next()).await?;
        let hello = hello.ok_or(io::ErrorKind::UnexpectedEof)??;
        let admitted = self.admit(&hello);
        let welcome: Welcome = admitted.clone().map(drop);
        link.send(&welcome).await?;
        let joined = admitted.map_err(io::Error::other)?;

        let idle = self.settings.failover_timeout * IDLE_TIMEOUTS;
        loop {
            let request = within(idle, link.receive()).await?;
            let response = match (request, joined) {
                (Request::Offer(outline), Some(joined)) => {
                    return snapshot::receive(self, joined, link, &outline).await;
                }
                (request @ Request::Append(_), Some(joined)) => {
                    return self.serve_appends(joined, link, request).await;
                }
                (request, _) => self.answer(joined, request).await,
            };
            link.send(&response).await?;
        }
    }

    /// Returns this member's Raft if the caller may use it.
    fn admit(&self, hello: &[u8]) -> Result<Option<&Joined>, String> {
        let settings = &self.settings;
        let level: u32 = wire::decode(hello).map_err(|error| error.to_string())?;
        if level != FEATURE_LEVEL {
            return Err(format!(
                "it has feature level {FEATURE_LEVEL}, and not {level}. Run the same release on every member"
            ));
        }
        let hello: Hello = wire::decode(hello).map_err(|error| error.to_string())?;
        if hello.names != settings.names {
            return Err(format!(
                "its `members` are {}. Give every member the same list, in the same order",
                settings.names.join(", ")
            ));
        }
        if hello.to_name != settings.name {
            return Err(format!(
                "the member at that address is {}. Check `members` and `--member`",
                settings.name
            ));
        }
        let Some(to) = hello.to else {
            return Ok(None);
        };
        match self.joined.get() {
            Some(joined) if (joined.group, joined.id) == to => Ok(Some(joined)),
            _ => Err("it belongs to another group, or its folder was emptied".to_owned()),
        }
    }

    /// Hands each append to Raft as it comes, without waiting for the disk, and answers them in order.
    async fn serve_appends(&self, joined: &Joined, link: Link, first: Request) -> io::Result<()> {
        let (mut responses, messages) = link.0.split();
        let idle = self.settings.failover_timeout * IDLE_TIMEOUTS;
        let rest = futures_util::stream::unfold(messages, |mut messages| async move {
            let message = tokio::time::timeout(idle, messages.next()).await.ok()??;
            Some((wire::decode(&message.ok()?).ok()?, messages))
        });
        let mut expected = 0;
        let answers = futures_util::stream::iter([first])
            .chain(rest)
            .map(|mut request| {
                if let Request::Append(append) = &mut request {
                    drop_entries_beyond_gap(joined, append, &mut expected);
                }
                request
            })
            .then(|request| async move {
                if let Request::Append(append) = &request {
                    self.check_frames(joined, append).await?;
                }
                Ok(request)
            })
            .map(|checked| {
                begin_now(async move {
                    match checked {
                        Ok(request) => self.answer(Some(joined), request).await,
                        Err(why) => Response::Refused(why),
                    }
                })
            })
            .buffered(PIPELINED_APPENDS);
        let mut answers: BoxStream<Response> = answers.boxed();
        while let Some(response) = answers.next().await {
            responses.send(Bytes::from(wire::encode(&response))).await?;
        }
        Ok(())
    }

    /// Refuses frames that are not intact, or that the disk has no file for. Raft would take either for a fatal error.
    async fn check_frames(
        &self,
        joined: &Joined,
        append: &AppendEntriesRequest<Types>,
    ) -> Result<(), String> {
        let frames = joined.store.lock().frames.clone();
        // A member without a log matches no entry, so Raft refuses these itself.
        let Some(frames) = frames else {
            return Ok(());
        };
        let mut segment = 0;
        for entry in &append.entries {
            if let EntryPayload::Normal(payload) = &entry.payload {
                let frame =
                    EncodedFrame::parse(payload.0.clone()).filter(|frame| frames.is_intact(frame));
                segment = frame.ok_or("a frame fails its checksum")?.start().segment();
            }
        }
        joined
            .wait_for_file(segment, self.settings.failover_timeout)
            .await
    }

    async fn answer(&self, joined: Option<&Joined>, request: Request) -> Response {
        let answered = match (request, joined) {
            (Request::Report, _) => Ok(Response::Report(self.report())),
            (Request::Switch(to), Some(joined)) => {
                let switched = self.hand_over(joined, to.as_deref()).await;
                switched.map(Response::Switched)
            }
            (request, Some(joined)) => answer_raft(joined, request)
                .await
                .map_err(|error| error.to_string()),
            (_, None) => Err("this connection may only ask for reports".to_owned()),
        };
        answered.unwrap_or_else(Response::Refused)
    }
}

/// Runs a call up to its first real wait, which for an append is after Raft has queued it.
///
/// A task that has used up its turn in the runtime would put that off, and a later append could then overtake it.
fn begin_now<F: Future>(call: F) -> impl Future<Output = F::Output> {
    let mut call = Box::pin(tokio::task::unconstrained(call));
    match call.as_mut().now_or_never() {
        Some(answer) => std::future::ready(answer).left_future(),
        None => call.right_future(),
    }
}

/// A new leader probes for the end of this log with entries from far beyond it. Raft must reject those, so they may
/// not wait for files that would never be made. `expected` is the index after the last entry on this connection.
fn drop_entries_beyond_gap(
    joined: &Joined,
    append: &mut AppendEntriesRequest<Types>,
    expected: &mut u64,
) {
    let own_end = joined.store.lock().entries.last().next_index();
    let first = append.prev_log_id.next_index();
    if first > own_end.max(*expected) {
        append.entries.clear();
    } else {
        *expected = first + append.entries.len() as u64;
    }
}

async fn answer_raft(
    joined: &Joined,
    request: Request,
) -> Result<Response, Box<dyn std::error::Error>> {
    let Joined { raft, store, .. } = joined;
    Ok(match request {
        Request::Append(append) => {
            let has_entries = !append.entries.is_empty();
            let appended = raft.append_entries(append).await?;
            if has_entries && appended.is_ok() {
                // It follows by entries again, and so needs no copy.
                joined.note_room_for_copy(true);
            }
            Response::Appended(appended.map_err(Into::into))
        }
        Request::Vote(request) => Response::Voted(raft.vote(request).await?),
        Request::PreVote(request) => Response::Voted(raft.pre_vote(request).await?),
        // A transfer starts an election although elections are disabled.
        Request::TakeOver(request) if *request.to_node_id() == joined.id && !joined.may_stand() => {
            return Err("it cannot lead now".into());
        }
        Request::TakeOver(request) => {
            Response::TookOver(raft.handle_transfer_leader(request).await?)
        }
        Request::EntriesLost => {
            let cause = "it has lost entries that it had acknowledged, as a folder does that was restored from a copy";
            store.note_damage(cause.to_owned()).await;
            Response::Done
        }
        _ => return Err("the request is out of turn".into()),
    })
}

#[tokio::test]
async fn a_call_is_queued_at_once_although_its_task_has_used_up_its_turn() {
    let (sender, mut queue) = tokio::sync::mpsc::channel(8);
    while tokio::task::coop::has_budget_remaining() {
        tokio::task::consume_budget().await;
    }
    let call = begin_now(sender.send("first"));
    assert_eq!(queue.try_recv(), Ok("first"));
    assert!(call.await.is_ok());
}
