//! The task that owns the socket: it writes what callers queued, and gives each answer to its caller.
//!
//! Invariant: it always reads, whatever the application does, and every way in which it ends gives
//! each waiting call an error.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use keelmq_protocol::{
    CorrelId, Decoder, Outbound, Piece, Pulse, ReadBuffer, Reason, Refusal, Request, Response,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_util::codec::Decoder as _;

use crate::link::{Link, State, Waiter, runtime_gone};
use crate::{Error, Received};

pub(crate) struct Driver {
    link: Arc<Link>,
    decoder: Decoder<Response>,
    input: ReadBuffer,
    pulse: Pulse,
    ending: Ending,
}

struct Ending {
    why: Refusal,
    /// The broker answers all that it carried out before it says goodbye.
    all_answered: bool,
}

fn lost(why: impl std::fmt::Display) -> Ending {
    Ending {
        why: Refusal::new(
            Reason::CONNECTION_BROKEN,
            format!("The connection to the broker was lost: {why}."),
        ),
        all_answered: false,
    }
}

impl Driver {
    pub fn new(link: Arc<Link>, decoder: Decoder<Response>, input: ReadBuffer, pulse: Pulse) -> Self {
        Self { link, decoder, input, pulse, ending: Ending { why: runtime_gone(), all_answered: false } }
    }

    pub async fn run(mut self, socket: impl AsyncRead + AsyncWrite) {
        let Err(ending) = self.converse(socket).await;
        self.ending = ending;
    }

    async fn converse(
        &mut self,
        socket: impl AsyncRead + AsyncWrite,
    ) -> Result<std::convert::Infallible, Ending> {
        let (mut reading, mut writing) = tokio::io::split(socket);
        let mut ticks = tokio::time::interval(self.pulse.tick_interval());
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut outbound = Outbound::default();
        // After a failed write the broker's last words may still be unread.
        let mut can_write = true;
        loop {
            if !outbound.has_remaining() {
                std::mem::swap(&mut outbound, &mut self.link.state.lock().outbound);
            }
            tokio::select! {
                biased;
                _ = ticks.tick() => {
                    let silent = |time| lost(format_args!("it sent nothing for {time:?}"));
                    if self.pulse.tick().map_err(silent)? && !outbound.has_remaining() {
                        self.link.state.lock().tell(&Request::Heartbeat {});
                    }
                }
                written = writing.write_buf(&mut outbound), if can_write && outbound.has_remaining() => {
                    can_write = written.is_ok();
                    self.pulse.sent();
                }
                read = reading.read_buf(self.input.with_room()) => {
                    if read.map_err(lost)? == 0 {
                        return Err(lost("the broker closed it"));
                    }
                    self.pulse.heard();
                    self.input.note_read();
                    self.route_answers()?;
                }
                () = self.link.has_output.notified() => {}
            }
        }
    }

    fn route_answers(&mut self) -> Result<(), Ending> {
        let mut state = self.link.state.lock();
        while let Some(piece) = self.decoder.decode(&mut self.input.bytes).map_err(lost)? {
            match piece {
                Piece::Whole { number: 0, frame: Response::Refused { refusal }, .. } => {
                    return Err(Ending { why: refusal, all_answered: true });
                }
                Piece::Whole { number, frame, body } => route(&mut state, number, frame, body),
                _ => return Err(lost("it sent a body over the limit")),
            }
        }
        Ok(())
    }
}

/// An answer that nobody waits for belongs to a cancelled call, which the broker undoes itself.
fn route(state: &mut State, number: u64, response: Response, body: Bytes) {
    let Entry::Occupied(entry) = state.waiters.entry(number) else { return };
    match (entry.get(), response) {
        (Waiter::Replies, Response::Delivery { delivery, stamp, descriptor }) => {
            state.tell(&Request::Ack { delivery, unit: None });
            state.tell(&Request::Credit { consumer: number, messages: 1, bytes: body.len() as u64 });
            if let Some(CorrelId::Id(request)) = &descriptor.correl_id
                && let Some(requester) = state.requesters.remove(request)
            {
                _ = requester.send(Received { stamp, descriptor, body });
            }
        }
        (Waiter::Replies, Response::Refused { refusal }) => {
            state.replies_ended = Some(refusal);
            state.requesters.clear();
        }
        (Waiter::Replies, _) => {}
        (
            Waiter::Many(answers),
            response @ (Response::Done {} | Response::Delivery { .. } | Response::Browsed { .. }),
        ) => {
            _ = answers.send(Ok((response, body)));
        }
        (_, Response::Refused { refusal }) => finish(entry.remove(), Err(refusal.into())),
        (_, response) => finish(entry.remove(), Ok((response, body))),
    }
}

fn finish(waiter: Waiter, last: crate::link::Answer) {
    match waiter {
        Waiter::Once { answer, .. } => _ = answer.send(last),
        Waiter::Many(answers) => _ = answers.send(last),
        Waiter::Replies => {}
    }
}

/// Here, and not at the end of `run`, so that it also happens when the runtime drops the task.
impl Drop for Driver {
    fn drop(&mut self) {
        let Ending { why, all_answered } = &self.ending;
        let mut state = self.link.state.lock();
        state.ended.get_or_insert_with(|| why.clone());
        state.outbound = Outbound::default();
        state.requesters.clear();
        for (_, waiter) in state.waiters.drain() {
            let in_doubt = matches!(waiter, Waiter::Once { lasting: true, .. }) && !all_answered;
            finish(
                waiter,
                Err(if in_doubt { Error::OutcomeUnknown } else { Error::Disconnected }(why.clone())),
            );
        }
    }
}
