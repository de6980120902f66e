//! The loop that serves one socket, for clients and channels alike: it reads, writes and keeps the heartbeat.
//!
//! Invariant: it reads nothing while the connection is paused or its outbox is full, so a peer can make
//! the broker hold only a bounded amount for it.

use std::time::Duration;

use bytes::{Buf, BytesMut};
use keelmq_protocol::{Heartbeat, Outbound, Refusal};
use tokio::io::AsyncWriteExt;
use tokio::time::{Interval, MissedTickBehavior};

use super::wire::{Socket, Wire};
use crate::server::connection::{Closed, Connection};
use crate::server::outbox::{Outbox, Unreadable};

/// The most frames that are submitted under one hold of the engine's lock.
pub const MAX_BATCH: usize = 512;
/// One write to the socket carries about this much.
pub const WRITE_SIZE: usize = 512 << 10;

/// What differs between the protocols.
pub trait Protocol {
    /// A reason of the protocol's own to end the connection.
    type Exit;

    /// Whether a peer that takes no bytes for two heartbeats counts as dead.
    const PEER_MUST_READ: bool;

    /// The interval between heartbeats, once the two ends have agreed on one.
    fn heartbeat(&self) -> Option<Duration>;

    /// The interval at which the peer wants a frame, if that may differ from the heartbeat.
    fn keepalive(&self) -> Option<Duration> {
        None
    }

    fn push_heartbeat(&self, out: &mut Outbound);

    /// Whether so much is unsent that the peer is not to be read.
    fn is_full(&self, outbox: &Outbox) -> bool;

    /// Whether [`Self::receive`] has work although nothing has arrived.
    fn has_operations(&self) -> bool {
        false
    }

    /// Encodes about [`WRITE_SIZE`] bytes into `out`, which is empty. It stops early to wait for the disk.
    fn fill(
        &mut self,
        connection: &mut Connection,
        out: &mut Outbound,
    ) -> Result<(), Box<Unreadable>>;

    /// Decodes and submits one batch. Returns whether more frames may be waiting in `input`.
    fn receive(
        &mut self,
        input: &mut BytesMut,
        connection: &mut Connection,
    ) -> Result<bool, Self::Exit>;

    /// Deals with a message that could not be fetched. `Ok` goes on with the next.
    fn skip_unreadable(
        &mut self,
        unreadable: Unreadable,
        connection: &Connection,
    ) -> Result<(), Self::Exit>;
}

/// Why the loop ends.
pub enum End<E> {
    /// The broker stops, or replaces its engine.
    Stopping,
    ClosedByEngine(Option<Refusal>),
    ClosedByPeer,
    SocketFailed(std::io::Error),
    /// The peer sent nothing for this long.
    Silent(Duration),
    /// The peer took nothing for this long.
    NotReading(Duration),
    Protocol(E),
}

/// Decides when to send a heartbeat, and when the peer is dead.
struct Liveness {
    ticks: Interval,
    input: Heartbeat,
    /// Reset whenever the peer takes bytes, or has none to take. It finds a peer that only writes.
    output: Heartbeat,
}

impl Liveness {
    fn new(interval: Duration) -> Self {
        let input = Heartbeat::new(interval);
        Self {
            ticks: ticks_every(input.tick_interval()),
            input,
            output: Heartbeat::new(interval),
        }
    }
}

fn ticks_every(interval: Duration) -> Interval {
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

/// It never returns if there are no ticks.
async fn next_tick(ticks: Option<&mut Interval>) {
    match ticks {
        Some(ticks) => _ = ticks.tick().await,
        None => std::future::pending().await,
    }
}

pub struct SocketLoop<S, P> {
    pub wire: Wire<S>,
    pub protocol: P,
    pub connection: Connection,
    /// Frames that are encoded and not yet written.
    outbound: Outbound,
    liveness: Option<Liveness>,
}

impl<S: Socket, P: Protocol> SocketLoop<S, P> {
    pub fn new(wire: Wire<S>, protocol: P, connection: Connection) -> Self {
        Self {
            wire,
            liveness: protocol.heartbeat().map(Liveness::new),
            protocol,
            connection,
            outbound: Outbound::default(),
        }
    }

    /// `first` is sent before anything else.
    pub fn with_output(mut self, first: Outbound) -> Self {
        self.outbound = first;
        self
    }

    pub async fn run(&mut self) -> End<P::Exit> {
        let Err(end) = self.run_until_error().await;
        end
    }

    async fn run_until_error(&mut self) -> Result<std::convert::Infallible, End<P::Exit>> {
        let stopping = self.connection.engine().stopping().clone();
        let mut stopping = std::pin::pin!(stopping.cancelled());
        // The handshake may have read more than its own frame.
        let mut has_input = true;
        let mut keepalive = self.protocol.keepalive().map(ticks_every);
        loop {
            self.connection.yield_if_busy().await;
            self.connection.collect_events();
            if let Some(Closed(why)) = self.connection.closed() {
                return Err(End::ClosedByEngine(why.clone()));
            }
            while let Err(unreadable) = self.encode_more() {
                let skipped = self.protocol.skip_unreadable(*unreadable, &self.connection);
                skipped.map_err(End::Protocol)?;
            }
            has_input |= self.protocol.has_operations();
            let may_read =
                !self.connection.is_paused() && !self.protocol.is_full(self.connection.outbox());
            let has_output = self.outbound.has_remaining();
            tokio::select! {
                biased;
                () = &mut stopping => return Err(End::Stopping),
                () = next_tick(self.liveness.as_mut().map(|liveness| &mut liveness.ticks)) => self.check_liveness()?,
                () = next_tick(keepalive.as_mut()), if !has_output => self.protocol.push_heartbeat(&mut self.outbound),
                written = self.wire.writing.write_buf(&mut self.outbound), if has_output => {
                    written.map_err(End::SocketFailed)?;
                    self.note_write();
                }
                () = self.connection.changed() => {}
                () = tokio::task::consume_budget(), if may_read && has_input => has_input = self.receive()?,
                read = self.wire.input.read_from(&mut self.wire.reading), if may_read && !has_input => {
                    self.note_read(read)?;
                    has_input = self.receive()?;
                }
            }
        }
    }

    fn note_write(&mut self) {
        if let Some(liveness) = &mut self.liveness {
            liveness.input.sent();
            liveness.output.received();
        }
    }

    fn note_read(&mut self, read: std::io::Result<usize>) -> Result<(), End<P::Exit>> {
        if read.map_err(End::SocketFailed)? == 0 {
            return Err(End::ClosedByPeer);
        }
        if let Some(liveness) = &mut self.liveness {
            liveness.input.received();
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<bool, End<P::Exit>> {
        let received = self
            .protocol
            .receive(&mut self.wire.input.bytes, &mut self.connection);
        if self.liveness.is_none() {
            self.liveness = self.protocol.heartbeat().map(Liveness::new);
        }
        received.map_err(End::Protocol)
    }

    fn check_liveness(&mut self) -> Result<(), End<P::Exit>> {
        let Some(liveness) = &mut self.liveness else {
            return Ok(());
        };
        let outbox = self.connection.outbox();
        // The peer is not being read, so its silence means nothing. The output check finds a peer that does not read.
        if self.connection.is_paused() || (P::PEER_MUST_READ && self.protocol.is_full(outbox)) {
            liveness.input.received();
        }
        let is_idle = !self.outbound.has_remaining();
        if is_idle || !P::PEER_MUST_READ {
            liveness.output.received();
        }
        liveness.output.tick().map_err(End::NotReading)?;
        let is_due = liveness.input.tick().map_err(End::Silent)?;
        if is_due && is_idle && !outbox.is_inside_body() {
            self.protocol.push_heartbeat(&mut self.outbound);
        }
        Ok(())
    }

    /// Encodes the next write, once the last one has left.
    fn encode_more(&mut self) -> Result<(), Box<Unreadable>> {
        if self.outbound.has_remaining() {
            return Ok(());
        }
        self.protocol.fill(&mut self.connection, &mut self.outbound)
    }

    /// Sends all but new messages until `is_done`, for at most `patience`. Returns whether it got that far.
    pub async fn drain(
        &mut self,
        patience: Duration,
        is_done: impl Fn(&Connection) -> bool,
    ) -> bool {
        self.connection.discard_messages();
        let engine = std::sync::Arc::clone(self.connection.engine());
        let draining = async {
            loop {
                self.connection.collect_events();
                self.encode_more().ok()?;
                if self.outbound.has_remaining() {
                    self.wire.writing.write_buf(&mut self.outbound).await.ok()?;
                } else if self.connection.outbox().is_empty() && is_done(&self.connection) {
                    return Some(());
                } else {
                    self.connection.changed().await;
                }
            }
        };
        tokio::select! {
            biased;
            // The answers that are still owed will never come, and the peer should look for the new leader now.
            () = engine.deposed() => false,
            drained = tokio::time::timeout(patience, draining) => matches!(drained, Ok(Some(()))),
        }
    }

    /// Ends the engine's side of the connection, and returns the socket.
    pub fn into_wire(self) -> Wire<S> {
        self.wire
    }
}
