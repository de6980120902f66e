//! Follows a route from broker to broker, for `keelmq route` and PING CHANNEL.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use keelmq_protocol::{
    Address, ChannelFrame, Outbound, Piece, Reason, Refusal, RouteStep, encoding, one_line,
};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, oneshot};

use super::dialer::Dialer;
use super::translate::push_signal;
use crate::engine::{ConnectionId, Onward, Peer, Signal, Trace};
use crate::frontend::wire::{Socket, Wire};
use crate::server::connection::Connection;
use crate::server::port::Admitted;
use crate::server::shared_engine::SharedEngine;

/// How long to wait for the rest of a route. Each further broker waits less, so the one nearest to a fault reports it.
const TIMEOUT: Duration = Duration::from_secs(20);
const LESS_PER_HOP: Duration = Duration::from_millis(400);
/// The most questions from other brokers that are followed at once.
const MAX_QUESTIONS: usize = 256;
/// A route must fit in a frame's fields.
const MAX_ENCODED: u64 = 60_000;
const MAX_FRAME: u32 = 1 << 17;

/// Asks for the rest of a route.
#[derive(Clone)]
pub struct Question {
    /// The asker's name for the question.
    pub id: u64,
    /// `None` asks only whether the channel answers.
    pub address: Option<Address>,
    /// The channels that were crossed before this one.
    pub hops: u8,
}

impl From<Question> for Signal {
    fn from(Question { id, address, hops }: Question) -> Self {
        Self::Trace { id, address, hops }
    }
}

type Steps = Result<Vec<RouteStep>, Refusal>;

pub struct Routes {
    pub(super) dialer: Dialer,
    /// This broker's questions that wait for an answer over a channel's own connection.
    waiting: Mutex<HashMap<u64, oneshot::Sender<Vec<RouteStep>>>>,
    /// One permit for each question of another broker that is being followed.
    following: Arc<Semaphore>,
}

impl Routes {
    pub fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            waiting: Mutex::default(),
            following: Arc::new(Semaphore::new(MAX_QUESTIONS)),
        }
    }

    /// Adds the other brokers' steps to this one's. `crossed` counts the channels before this broker.
    pub async fn complete(
        &self,
        engine: &SharedEngine,
        trace: Trace,
        crossed: u8,
    ) -> Vec<RouteStep> {
        let Trace { mut steps, rest } = trace;
        let Some((onward, address)) = rest else {
            return steps;
        };
        let own_steps = steps.len();
        let problem = match self.ask(engine, onward, Some(address), crossed).await {
            Ok(more) => {
                steps.extend(more);
                if encoding::encoded_length(&steps) <= MAX_ENCODED {
                    return steps;
                }
                Refusal::new(
                    Reason::LIMIT_REACHED,
                    "The rest of the route is too long to list.",
                )
            }
            Err(problem) => problem,
        };
        steps.truncate(own_steps);
        steps[own_steps - 1].problem = Some(problem);
        steps
    }

    /// Asks the other end of a channel. With no address it answers only for itself.
    pub async fn ask(
        &self,
        engine: &SharedEngine,
        onward: Onward,
        address: Option<Address>,
        hops: u8,
    ) -> Steps {
        let id = fastrand::u64(..);
        let asking = self.send_question(engine, onward, Question { id, address, hops });
        let patience = TIMEOUT.saturating_sub(LESS_PER_HOP * hops.into());
        let answer = tokio::time::timeout(patience, asking).await;
        self.waiting.lock().remove(&id);
        let steps = answer.map_err(|_| unanswered("did not answer in time"))??;
        Ok(steps.into_iter().map(sanitized).collect())
    }

    async fn send_question(
        &self,
        engine: &SharedEngine,
        onward: Onward,
        question: Question,
    ) -> Steps {
        let (partner, join) = match onward {
            Onward::Call { partner, join } => (partner, join),
            Onward::Connection(connection) => {
                return self.ask_on_channel(engine, connection, question).await;
            }
        };
        let mut answer = Err(unanswered("has no address"));
        // One address at a time, because a broker may accept the connection and then not answer.
        for address in partner.addresses.chunks(1) {
            let signals = [Signal::clone(&join), question.clone().into()];
            answer = self
                .probe(engine, address, partner.tls.as_ref(), signals)
                .await;
            if !matches!(&answer, Err(why) if why.reason == Reason::HOST_NOT_AVAILABLE) {
                break;
            }
        }
        answer
    }

    async fn ask_on_channel(
        &self,
        engine: &SharedEngine,
        connection: ConnectionId,
        question: Question,
    ) -> Steps {
        let (sender, answer) = oneshot::channel();
        self.waiting.lock().insert(question.id, sender);
        engine.with_engine(|engine| engine.send_signal(connection, question.into()));
        answer.await.map_err(|_| unanswered("did not answer"))
    }

    /// Takes an answer that came over a channel's own connection.
    pub(super) fn receive_answer(&self, id: u64, steps: Vec<RouteStep>) {
        if let Some(asker) = self.waiting.lock().remove(&id) {
            _ = asker.send(steps);
        }
    }

    /// Asks over a connection that carries nothing else.
    async fn probe(
        &self,
        engine: &SharedEngine,
        address: &[(String, u16)],
        tls: Option<&(String, String)>,
        signals: [Signal; 2],
    ) -> Steps {
        let mut dialled = self.dialer.connect(engine, address, tls).await?;
        let mut outbound = Outbound::default();
        for signal in signals {
            push_signal(signal, &mut outbound);
        }
        let written = dialled.wire.writing.write_all_buf(&mut outbound).await;
        written.map_err(|_| unanswered("hung up"))?;
        match next_frame(&mut dialled.wire).await {
            Some(ChannelFrame::Traced { steps, .. }) => Ok(steps),
            Some(ChannelFrame::Refused { refusal }) => Err(refusal.sanitized()),
            _ => Err(unanswered("hung up, or is not keelmq")),
        }
    }

    /// Answers the one question of a broker that has called only to ask it.
    pub(super) async fn answer_probe<S: Socket>(
        &self,
        mut wire: Wire<S>,
        caller: &Admitted,
        channel: &str,
    ) {
        let Ok(Some(ChannelFrame::Trace { id, address, hops })) =
            tokio::time::timeout(TIMEOUT, next_frame(&mut wire)).await
        else {
            return;
        };
        let engine = caller.engine();
        let answer = match self.following.try_acquire() {
            Ok(_permit) => {
                self.follow(
                    engine,
                    channel,
                    caller.peer(),
                    Question { id, address, hops },
                )
                .await
            }
            Err(_) => {
                let qmgr = engine.qmgr_name();
                let text =
                    format!("{qmgr} is following {MAX_QUESTIONS} routes already. Ask again later.");
                Err(Refusal::new(Reason::LIMIT_REACHED, text))
            }
        };
        let frame = match answer {
            Ok(steps) => ChannelFrame::Traced { id, steps },
            Err(refusal) => ChannelFrame::Refused { refusal },
        };
        wire.close_with(0, &frame).await;
    }

    /// Answers a question that came over a channel's own connection. Beyond the limit it goes
    /// unanswered, and its asker reports that.
    pub(super) fn answer_on_channel(self: &Arc<Self>, connection: &Connection, question: Question) {
        let Ok(permit) = Arc::clone(&self.following).try_acquire_owned() else {
            return;
        };
        let routes = Arc::clone(self);
        let engine = Arc::clone(connection.engine());
        let connection = connection.id();
        tokio::spawn(async move {
            let Some((channel, peer)) =
                engine.with_engine(|engine| engine.channel_and_peer_of(connection))
            else {
                return;
            };
            let id = question.id;
            if let Ok(steps) = routes.follow(&engine, &channel, &peer, question).await {
                engine.with_engine(|engine| {
                    engine.send_signal(connection, Signal::Traced { id, steps })
                });
            }
            drop(permit);
        });
    }

    async fn follow(
        &self,
        engine: &SharedEngine,
        channel: &str,
        peer: &Peer,
        question: Question,
    ) -> Steps {
        let Question { address, hops, .. } = question;
        let trace = engine.with_engine(|engine| {
            engine.trace_for_channel(channel, address.as_ref(), hops, peer)
        })?;
        Ok(self.complete(engine, trace, hops.saturating_add(1)).await)
    }
}

async fn next_frame<S: Socket>(wire: &mut Wire<S>) -> Option<ChannelFrame> {
    match wire.next_frame(MAX_FRAME).await {
        Ok(Some(Piece::Whole { frame, .. })) => Some(frame),
        _ => None,
    }
}

/// Another broker's text is shown on an operator's terminal, so it must hold no control characters.
fn sanitized(step: RouteStep) -> RouteStep {
    RouteStep {
        qmgr: one_line(&step.qmgr),
        object: one_line(&step.object),
        note: step.note.as_deref().map(one_line),
        problem: step.problem.map(Refusal::sanitized),
        ..step
    }
}

fn unanswered(why: &str) -> Refusal {
    let text = format!(
        "The other end of the channel {why}. Check CONNAME, the network and that broker's log."
    );
    Refusal::new(Reason::HOST_NOT_AVAILABLE, text)
}
