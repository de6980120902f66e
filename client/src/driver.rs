//! The task that owns the socket: it writes what callers queued, and gives each answer to its caller.
//!
//! Invariant: it always reads, whatever the application does, and every way in which it ends gives
//! each waiting call an error.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use keelmq_protocol::{
    Decoder, Outbound, Piece, PutTarget, ReadBuffer, Reason, Refusal, Request, Response,
};
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;
use tokio_util::codec::Decoder as _;

use crate::dial::Connection;
use crate::feeds::SWEEP_INTERVAL;
use crate::servers::Dialer;
use crate::shared::{OpenHandle, Shared, State, runtime_shut_down};
use crate::waiter::Waiter;
use crate::{Error, Received};

pub(crate) struct Driver {
    shared: Arc<Shared>,
    /// The error for the calls that still wait when the driver ends.
    final_error: Refusal,
}

struct Disconnect {
    why: Refusal,
    /// Whether the broker closed the connection itself, which it does only after answering every
    /// request that it carried out.
    all_answered: bool,
}

fn lost(why: impl std::fmt::Display) -> Disconnect {
    Disconnect {
        why: Refusal::new(
            Reason::CONNECTION_BROKEN,
            format!("The connection to the broker was lost: {why}."),
        ),
        all_answered: false,
    }
}

impl Driver {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            final_error: runtime_shut_down(),
        }
    }

    pub async fn run(mut self, dialer: Dialer, mut connection: Connection) {
        self.final_error = loop {
            let Err(Disconnect { why, all_answered }) = self.run_connection(connection).await;
            if dialer.options.reconnect_for.is_zero() || !why.reason.is_transient() {
                return self.shared.state.lock().end_with(&why, all_answered);
            }
            self.shared.state.lock().lose_connection(&why, all_answered);
            match dialer.reconnect(&self.shared, &why).await {
                Ok(next) => connection = next,
                Err(why) => break why,
            }
        };
    }

    async fn run_connection(
        &self,
        connection: Connection,
    ) -> Result<std::convert::Infallible, Disconnect> {
        let Connection {
            socket,
            mut decoder,
            mut input,
            mut heartbeat,
            ..
        } = connection;
        let (mut reading, mut writing) = tokio::io::split(socket);
        let mut ticks = tokio::time::interval(heartbeat.tick_interval());
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut sweeps = tokio::time::interval(SWEEP_INTERVAL);
        sweeps.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut needs_sweep = false;
        let mut outbound = Outbound::default().chain(Outbound::default());
        // Reading goes on after a failed write, because the broker's reason for closing may still
        // be unread.
        let mut can_write = true;
        loop {
            if !outbound.has_remaining() {
                let mut state = self.shared.state.lock();
                state.report_feeds(outbound.first_mut());
                std::mem::swap(outbound.last_mut(), &mut state.outbound);
            }
            tokio::select! {
                biased;
                _ = ticks.tick() => {
                    let silent = |time| lost(format_args!("it sent nothing for {time:?}"));
                    if heartbeat.tick().map_err(silent)? && !outbound.has_remaining() {
                        self.shared.state.lock().notify(&Request::Heartbeat {});
                    }
                }
                _ = sweeps.tick(), if needs_sweep => {
                    let mut state = self.shared.state.lock();
                    state.sweep_feeds();
                    needs_sweep = state.feeds.may_have_buffered;
                }
                written = writing.write_buf(&mut outbound), if can_write && outbound.has_remaining() => {
                    can_write = written.is_ok();
                    heartbeat.sent();
                }
                read = input.read_from(&mut reading) => {
                    if read.map_err(lost)? == 0 {
                        return Err(lost("the broker closed it"));
                    }
                    heartbeat.received();
                    let mut state = self.shared.state.lock();
                    route_answers(&mut state, &mut decoder, &mut input)?;
                    needs_sweep = state.feeds.may_have_buffered;
                }
                () = self.shared.has_output.notified() => {}
            }
        }
    }
}

fn route_answers(
    state: &mut State,
    decoder: &mut Decoder<Response>,
    input: &mut ReadBuffer,
) -> Result<(), Disconnect> {
    let now = Instant::now();
    while let Some(piece) = decoder.decode(&mut input.bytes).map_err(lost)? {
        match piece {
            Piece::Whole {
                number: 0,
                frame: Response::Refused { refusal },
                ..
            } => {
                return Err(Disconnect {
                    why: refusal,
                    all_answered: true,
                });
            }
            Piece::Whole {
                number,
                frame,
                body,
            } => route(state, number, frame, body, now),
            _ => return Err(lost("it sent a body over the limit")),
        }
    }
    Ok(())
}

/// Passes a response to its waiter or its consumer. Any other belongs to a cancelled call, which the
/// broker undoes itself.
fn route(state: &mut State, number: u64, response: Response, body: Bytes, now: Instant) {
    if let Response::Delivery { delivery, .. } | Response::Offer { delivery, .. } = response {
        state.last_delivery = state.last_delivery.max(delivery);
    }
    let Entry::Occupied(entry) = state.waiters.entry(number) else {
        return state.route_to_feed(number, response, body, now);
    };
    match (entry.get(), response) {
        (
            Waiter::Replies(_),
            Response::Delivery {
                delivery,
                stamp,
                descriptor,
                ..
            },
        ) => {
            state.notify(&Request::Ack {
                delivery,
                unit: None,
            });
            state.notify(&Request::Credit {
                consumer: number,
                messages: 1,
                bytes: body.len() as u64,
            });
            if let Some(request) = &descriptor.correl_id
                && let Some(requester) = state.requesters.remove(request)
            {
                _ = requester.send(Received {
                    stamp,
                    descriptor,
                    body,
                });
            }
        }
        (Waiter::Replies(_), Response::Refused { refusal }) => {
            state.replies_ended = Some(refusal);
            state.requesters.clear();
        }
        (Waiter::Replies(_), _) => {}
        (Waiter::Stream(answers, _), response @ Response::Browsed { .. }) => {
            _ = answers.send(Ok((response, body)));
        }
        (_, Response::Refused { refusal }) if refusal.reason == Reason::CALL_INTERRUPTED => {
            entry.remove().finish(Err(Error::OutcomeUnknown(refusal)))
        }
        (_, Response::Refused { refusal }) => entry.remove().finish(Err(refusal.into())),
        (_, response) => {
            let waiter = entry.remove();
            note_for_reopening(state, number, &waiter, &response);
            waiter.finish(Ok((response, body)));
        }
    }
}

/// Records what is needed to open a handle again after a reconnect.
fn note_for_reopening(state: &mut State, number: u64, waiter: &Waiter, answer: &Response) {
    let Waiter::Single { request, .. } = waiter else {
        return;
    };
    match (request, answer) {
        (
            Request::Put {
                target: PutTarget::Handle { handle, .. },
                ..
            }
            | Request::Import {
                target: PutTarget::Handle { handle, .. },
                ..
            },
            _,
        ) => {
            if let Some(OpenHandle {
                request: Request::Open { last_stored, .. } | Request::OpenTopic { last_stored, .. },
                ..
            }) = state.handles.get_mut(handle)
            {
                *last_stored = number.max(*last_stored);
            }
        }
        (
            Request::Open { handle, .. }
            | Request::OpenTopic { handle, .. }
            | Request::OpenSelected { handle, .. }
            | Request::Subscribe { handle, .. }
            | Request::SubscribeSelected { handle, .. },
            Response::Opened { name, owns_queue },
        ) => {
            let mut request = request.clone();
            match &mut request {
                // A temporary queue ends with the connection, and is made again under the same name.
                Request::Open { dynamic_name, .. } if *owns_queue => {
                    *dynamic_name = Some(name.clone())
                }
                Request::Open {
                    address,
                    dynamic_name,
                    ..
                } => {
                    address.queue = name.clone();
                    *dynamic_name = None;
                }
                // An empty filter only resumes, so a durable subscription that an administrator has
                // deleted is not silently made again.
                Request::Subscribe {
                    filter,
                    durable: Some(_),
                    ..
                }
                | Request::SubscribeSelected {
                    filter,
                    durable: Some(_),
                    ..
                } => filter.clear(),
                _ => {}
            }
            state.handles.insert(
                *handle,
                OpenHandle {
                    request,
                    closed_after: None,
                },
            );
        }
        _ => {}
    }
}

/// Waiting calls are failed here, and not at the end of `run`, so that they also fail when the
/// runtime drops the task.
impl Drop for Driver {
    fn drop(&mut self) {
        self.shared.state.lock().end_with(&self.final_error, false);
    }
}
