//! One connection of a channel. Its task dials, reads and writes, and the engine decides everything.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use keelmq_protocol::{ChannelFrame, Decoder, Intent, Outbound, Reason, Refusal};
use tokio_util::codec::Decoder as _;

use super::routes::{Question, Routes};
use super::translate::{Encoder, translate};
use crate::engine::{ChannelInput, Dial, Join, Signal};
use crate::frontend::encode::Encode;
use crate::frontend::socket_loop::{End, MAX_BATCH, Protocol, SocketLoop};
use crate::frontend::wire::{LINGER, Socket, Wire};
use crate::server::acceptor::Acceptor;
use crate::server::auth::look_up_groups;
use crate::server::connection::Connection;
use crate::server::outbox::{Outbox, Unreadable};
use crate::server::port::Admitted;
use crate::server::shared_engine::SharedEngine;

/// More unsent frames than any window holds mean that the other end writes and does not read.
const MAX_UNSENT_EVENTS: usize = 1 << 16;

/// Starts a task for each connection that the engine wants made to another broker.
pub async fn run_dials(engine: Arc<SharedEngine>, routes: Arc<Routes>, tasks: Acceptor) {
    loop {
        for (connection, dial) in Connection::next_dials(&engine).await {
            tasks.spawn(call(connection, dial, Arc::clone(&routes)));
        }
    }
}

async fn call(connection: Connection, Dial { partner, user, .. }: Dial, routes: Arc<Routes>) {
    let engine = Arc::clone(connection.engine());
    if !user.is_empty() {
        look_up_groups(&engine, user).await;
    }
    let connecting = routes
        .dialer
        .connect(&engine, &partner.addresses, partner.tls.as_ref());
    match engine.stopping().run_until_cancelled(connecting).await {
        Some(Ok(dialled)) => {
            engine.with_engine(|engine| engine.reached(connection.id(), dialled.address));
            run(dialled.wire, connection, routes).await;
            drop(dialled.reservation);
        }
        Some(Err(why)) => {
            engine.with_engine(|engine| engine.lose_channel_connection(connection.id(), why))
        }
        None => {}
    }
}

/// Serves another broker that has called.
pub async fn answer<S: Socket>(
    wire: Wire<S>,
    caller: Admitted,
    routes: Arc<Routes>,
    origin: &str,
    join: Join,
) {
    if join.intent == Intent::Probe {
        return routes.answer_probe(wire, &caller, &join.channel).await;
    }
    match caller.join_channel(&join, origin).await {
        Ok(Some(connection)) => run(wire, connection, routes).await,
        Ok(None) => wire.close_with(0, &ChannelFrame::Goodbye {}).await,
        Err(refusal) => {
            tracing::warn!("Refused a channel from {origin}: {refusal}");
            wire.close_with(0, &ChannelFrame::Refused { refusal }).await;
        }
    }
}

/// How a channel's connection ends.
enum Ending {
    ClosedByEngine,
    /// This end found a fault, and tells the other.
    Fault(Refusal),
    /// Nothing more can be sent.
    Lost(Refusal),
}

impl Ending {
    fn of(end: End<Self>, qmgr: &str) -> Self {
        match end {
            End::Stopping => {
                let text =
                    format!("{qmgr} is stopping. The channel goes on once it has started again.");
                Self::Fault(Refusal::new(Reason::Q_MGR_STOPPING, text))
            }
            End::ClosedByEngine(_) => Self::ClosedByEngine,
            End::ClosedByPeer => Self::lost("the other end closed it"),
            End::SocketFailed(error) => Self::lost(error),
            End::Silent(time) => {
                Self::lost(format_args!("the other end sent nothing for {time:?}"))
            }
            End::NotReading(time) => {
                Self::lost(format_args!("the other end read nothing for {time:?}"))
            }
            End::Protocol(ending) => ending,
        }
    }

    fn lost(why: impl std::fmt::Display) -> Self {
        let text = format!(
            "The connection was lost: {why}. The channel settles what was in doubt when it is back."
        );
        Self::Lost(Refusal::new(Reason::CONNECTION_BROKEN, text))
    }
}

async fn run<S: Socket>(wire: Wire<S>, connection: Connection, routes: Arc<Routes>) {
    let engine = Arc::clone(connection.engine());
    let id = connection.id();
    let channel = Channel {
        routes,
        decoder: Decoder::new(u32::MAX, engine.piece_length()),
        encoder: Encoder {
            qmgr: Arc::clone(engine.qmgr_name()),
        },
        heartbeat: None,
        batch: VecDeque::new(),
    };
    let mut socket = SocketLoop::new(wire, channel, connection);
    match Ending::of(socket.run().await, engine.qmgr_name()) {
        Ending::ClosedByEngine => {}
        Ending::Fault(why) => engine.with_engine(|engine| engine.fail_channel_connection(id, why)),
        Ending::Lost(why) => {
            return engine.with_engine(|engine| engine.lose_channel_connection(id, why));
        }
    }
    if socket
        .drain(LINGER, |connection| connection.closed().is_some())
        .await
    {
        socket.into_wire().close(Outbound::default()).await;
    }
}

struct Channel {
    routes: Arc<Routes>,
    decoder: Decoder<ChannelFrame>,
    encoder: Encoder,
    /// `None` until the ends agree on an interval, and for good if they agree on none.
    heartbeat: Option<Duration>,
    /// Input for the engine. Some stays here while the log needs room.
    batch: VecDeque<ChannelInput>,
}

impl Protocol for Channel {
    type Exit = Ending;

    /// A receiver stops reading for as long as its log has no room.
    const PEER_MUST_READ: bool = false;

    fn push_heartbeat(&self, out: &mut Outbound) {
        out.push_start(0, &ChannelFrame::Heartbeat {}, 0);
    }

    fn fill(
        &mut self,
        connection: &mut Connection,
        out: &mut Outbound,
    ) -> Result<(), Box<Unreadable>> {
        self.encoder.fill(connection, out)
    }

    fn heartbeat(&self) -> Option<Duration> {
        self.heartbeat
    }

    fn is_full(&self, outbox: &Outbox) -> bool {
        outbox.unsent_events() >= MAX_UNSENT_EVENTS
    }

    fn receive(
        &mut self,
        input: &mut BytesMut,
        connection: &mut Connection,
    ) -> Result<bool, Ending> {
        // What came before a malformed frame is still submitted.
        let decoded = self.decode_batch(input, connection);
        self.heartbeat = connection.submit_from_channel(&mut self.batch);
        Ok(decoded? || !self.batch.is_empty())
    }

    fn skip_unreadable(
        &mut self,
        unreadable: Unreadable,
        connection: &Connection,
    ) -> Result<(), Ending> {
        tracing::error!("A channel cannot send a message: {}", unreadable.error);
        if unreadable.error.is_damage() {
            let message = unreadable.message.stored;
            connection
                .engine()
                .with_engine(|engine| engine.note_unreadable(message));
        }
        Err(Ending::Lost(unreadable.refusal()))
    }
}

impl Channel {
    /// Returns whether more frames may be waiting in the input.
    fn decode_batch(
        &mut self,
        input: &mut BytesMut,
        connection: &Connection,
    ) -> Result<bool, Ending> {
        // A part of a long body ends its batch, so that backpressure acts before the next.
        while self.batch.len() < MAX_BATCH
            && !matches!(self.batch.back(), Some(ChannelInput::Part(_)))
        {
            let Some(piece) = self.decoder.decode(input).map_err(wrong_protocol)? else {
                return Ok(false);
            };
            match translate(piece) {
                Some(ChannelInput::Signal(Signal::Trace { id, address, hops })) => {
                    self.routes
                        .answer_on_channel(connection, Question { id, address, hops });
                }
                Some(ChannelInput::Signal(Signal::Traced { id, steps })) => {
                    self.routes.receive_answer(id, steps)
                }
                Some(input) => self.batch.push_back(input),
                None => {}
            }
        }
        Ok(true)
    }
}

fn wrong_protocol(error: impl std::fmt::Display) -> Ending {
    let text =
        format!("The other end does not speak keelmq's channel protocol: {error}. Check CONNAME.");
    Ending::Fault(Refusal::new(Reason::PROTOCOL_ERROR, text))
}
