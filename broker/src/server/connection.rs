//! A front end's connection to the engine: operations go in, and events come out with their bodies fetched.
//!
//! Invariant: each pause ends with one `Event::Resume`. A front end submits nothing while it is paused.

use std::collections::VecDeque;
use std::sync::Arc;

use keelmq_protocol::Refusal;

use super::mailbox::Mailbox;
use super::outbox::{Item, Outbox, Unreadable};
use super::shared_engine::SharedEngine;
use crate::engine::{
    Call, ChannelInput, ConnectionId, Dial, DisconnectReason, Engine, Event, Operation, Reply,
};
use crate::status::Segment;

/// Ends the log line about a damaged message. The mark is in memory, so a restart forgets it.
pub const HOW_TO_DISCARD: &str = "Remove it with `keelmq discard QUEUE --damaged`, \
                                  or after a restart with `keelmq discard QUEUE --msg-id ID`.";

/// The engine has ended the connection. A client is told the refusal.
#[derive(Debug, Clone)]
pub struct Closed(pub Option<Refusal>);

/// Dropping it disconnects a client, and counts no backout for the messages that it held.
pub struct Connection {
    engine: Arc<SharedEngine>,
    id: ConnectionId,
    mailbox: Arc<Mailbox>,
    outbox: Outbox,
    /// How many `Event::Resume`s are still to come.
    pauses: u32,
    closed: Option<Closed>,
    /// True for a client until it is disconnected.
    needs_disconnect: bool,
    /// What the engine has done for it since its task last yielded, in the units of `Engine::work_done`.
    work_since_yield: usize,
}

impl Connection {
    pub(super) fn of_channel(
        engine: Arc<SharedEngine>,
        id: ConnectionId,
        mailbox: Arc<Mailbox>,
    ) -> Self {
        Self {
            engine,
            id,
            mailbox,
            outbox: Outbox::default(),
            pauses: 0,
            closed: None,
            needs_disconnect: false,
            work_since_yield: 0,
        }
    }

    pub(super) fn of_client(
        engine: Arc<SharedEngine>,
        id: ConnectionId,
        mailbox: Arc<Mailbox>,
    ) -> Self {
        let mut connection = Self::of_channel(engine, id, mailbox);
        connection.pauses = 1;
        connection.needs_disconnect = true;
        connection
    }

    /// Waits until the engine wants other brokers called. Each call has its connection already.
    pub async fn next_dials(engine: &Arc<SharedEngine>) -> Vec<(Self, Dial)> {
        let dials = engine.next_dials().await.into_iter();
        dials
            .map(|(dial, mailbox)| {
                (
                    Self::of_channel(Arc::clone(engine), dial.connection, mailbox),
                    dial,
                )
            })
            .collect()
    }

    pub fn id(&self) -> ConnectionId {
        self.id
    }

    pub fn engine(&self) -> &Arc<SharedEngine> {
        &self.engine
    }

    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub fn is_paused(&self) -> bool {
        self.pauses > 0
    }

    pub fn closed(&self) -> Option<&Closed> {
        self.closed.as_ref()
    }

    fn call(&self, number: u64) -> Call {
        Call {
            connection: self.id,
            number,
        }
    }

    /// Submits numbered operations under one hold of the lock. Some stay in `batch` if the engine is not
    /// ready for them, or has spent its budget.
    ///
    /// Returns whether the engine wants the rest of a long body. The error ends the connection.
    pub fn submit(&mut self, batch: &mut VecDeque<(u64, Operation)>) -> Result<bool, Refusal> {
        let connection = self.id;
        let began = self.engine.uptime();
        self.engine.with_engine(|engine| {
            let mut is_waiting = false;
            while !batch.is_empty() && !is_waiting && !engine.is_over_budget() {
                match batch
                    .pop_front_if(|(_, operation)| engine.is_ready_for(connection, operation))
                {
                    Some((number, operation)) => {
                        engine.submit(Call { connection, number }, operation)?
                    }
                    None => is_waiting = true,
                }
            }
            self.work_since_yield += engine.work_done();
            engine.note_time(
                Segment::Processing,
                self.engine.uptime().saturating_sub(began),
            );
            if is_waiting || engine.pause_if_behind(connection) {
                self.pauses += 1;
            }
            Ok(engine.expects_body(connection))
        })
    }

    /// The same for what the other end of a channel has sent. Returns the agreed interval between heartbeats.
    pub fn submit_from_channel(
        &mut self,
        batch: &mut VecDeque<ChannelInput>,
    ) -> Option<std::time::Duration> {
        let connection = self.id;
        self.engine.with_engine(|engine| {
            while let Some(input) =
                batch.pop_front_if(|_| engine.ask_for_room_or_pause(connection, 0))
            {
                engine.handle_channel(connection, input);
            }
            self.work_since_yield += engine.work_done();
            if !batch.is_empty() || engine.pause_if_behind(connection) {
                self.pauses += 1;
            }
            engine.heartbeat_of(connection)
        })
    }

    /// Checks the number of a call that the front end answers itself. The error ends the connection.
    pub fn begin_call(&self, number: u64) -> Result<(), Refusal> {
        let call = self.call(number);
        self.engine.with_engine(|engine| engine.begin_call(call))
    }

    /// Computes a reply in a task of its own, and sends it once all that it may reveal is durable.
    ///
    /// The connection is paused meanwhile, so later operations keep their order. Deliveries go on.
    pub fn answer_later(
        &mut self,
        number: u64,
        answer: impl Future<Output = Result<Reply, Refusal>> + Send + 'static,
    ) {
        self.pauses += 1;
        let call = self.call(number);
        let engine = Arc::clone(&self.engine);
        tokio::spawn(async move {
            let reply = answer.await.unwrap_or_else(Reply::Refused);
            engine.with_engine(|engine| {
                engine.reply_when_synced(call, reply);
                engine.resume_after_command(call.connection);
            });
        });
    }

    /// Lets the other tasks of this thread run, once this connection has caused a hold's worth of work.
    ///
    /// The runtime counts calls and not their work, so it would let a busy task go on for over a hundred batches.
    pub async fn yield_if_busy(&mut self) {
        if self.work_since_yield >= Engine::WORK_PER_HOLD {
            self.work_since_yield = 0;
            tokio::task::yield_now().await;
        }
    }

    /// Takes in the events that have arrived. Call it before [`Self::next_item`] and the other queries.
    pub fn collect_events(&mut self) {
        self.mailbox.collect(|event| match event {
            Event::Resume => self.pauses = self.pauses.saturating_sub(1),
            Event::Close(why) => self.closed = Some(Closed(why)),
            event => self.outbox.push(event),
        });
    }

    /// The next thing to send. After `None`, wait with [`Self::changed`].
    pub fn next_item(&mut self) -> Result<Option<Item>, Box<Unreadable>> {
        self.outbox.next_item(&self.engine)
    }

    /// For a front end that can send no message now: the replies with the chosen numbers.
    pub fn take_replies(&mut self, is_chosen: impl Fn(u64) -> bool) -> VecDeque<Event> {
        self.outbox.take_replies(is_chosen)
    }

    /// Returns when events have arrived, or a read from the disk has ended. It is safe to cancel.
    pub async fn changed(&mut self) {
        tokio::select! {
            biased;
            () = self.outbox.finish_read() => {}
            () = self.mailbox.wait() => {}
        }
    }

    /// Logs a message that could not be read for a client. If it is damaged, the engine takes it out of
    /// circulation, and then refuses the get or gives the consumer its next message.
    pub fn report_unreadable(&self, unreadable: &Unreadable) {
        let Unreadable { message, error, .. } = unreadable;
        if !error.is_damage() {
            tracing::error!("Cannot deliver a message: {error}");
            return;
        }
        let call = self.call(message.number);
        let name = self
            .engine
            .with_engine(|engine| engine.set_aside(message.stored, call, message.purpose));
        match name {
            Some(name) => tracing::error!("Set aside {name}: {error}. {HOW_TO_DISCARD}"),
            None => tracing::error!("Set aside a message that is gone: {error}"),
        }
    }

    /// Drops the messages that have not begun to leave, because the engine has taken them back.
    pub fn discard_messages(&mut self) {
        self.outbox.discard_messages();
    }

    /// Frees all that a client held. The connection is then paused until its last reply has arrived.
    pub fn disconnect(&mut self, reason: DisconnectReason) {
        if !std::mem::take(&mut self.needs_disconnect) {
            return;
        }
        self.discard_messages();
        self.pauses += 1;
        self.engine.with_engine(|engine| {
            engine.disconnect(self.id, reason);
            engine.resume_after_events(self.id);
        });
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // After a panic the engine may be half way through a change, and a second panic would hide the first.
        if !std::thread::panicking() {
            self.disconnect(DisconnectReason::BrokerStops);
        }
        self.engine.close_mailbox(self.id);
    }
}
