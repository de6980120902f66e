//! The rest of what the server's threads and tasks call. Each method hands on to the part that does the work.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use keelmq_protocol::{Address, Continuity, Descriptor, Refusal, Ticket};
use keelmq_storage::{Extent, Frame, Inventory, Pinned, Position, Segment};

use super::channels::Tracer;
use super::command_queue::{self, TakenCommand};
use super::store::{Durable, SparePlan, WORK_PER_HOLD};
use super::{
    Call, Caller, ChannelInput, Connected, ConnectionId, Copied, Dial, DisconnectReason, Engine,
    Event, Join, Level, Notice, Now, Onward, Operation, Outgoing, PasswordPolicy, Peer,
    PortSettings, Purpose, Reply, Scan, Signal, Trace, access,
};
use crate::ids::{Id, ObjectId};
use crate::journal::{Envelope, Subject};
use crate::objects::QmgrDef;
use crate::status;

/// The hold of the lock, and what leaves it.
impl Engine {
    pub const WORK_PER_HOLD: usize = WORK_PER_HOLD;

    pub fn qmgr(&self) -> QmgrDef<'_> {
        self.store.qmgr()
    }

    pub fn now(&self) -> Now {
        self.store.env.now()
    }

    /// The messages that this hold has added, changed or removed.
    pub fn work_done(&self) -> usize {
        self.store.state().work
    }

    /// Whether the driver should let go of the lock before it hands over more.
    pub fn is_over_budget(&self) -> bool {
        self.store.is_over_budget()
    }

    /// What may be sent now. It must reach each connection in this order.
    pub fn events(&mut self) -> impl Iterator<Item = (ConnectionId, Event)> {
        self.store.released_events()
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.store.env.take_notices()
    }

    pub fn audit(&mut self, level: Level, text: String) {
        self.store.env.log(level, text);
    }

    pub fn note_time(&mut self, segment: status::Segment, took: Duration) {
        self.metrics.note_time(&self.store, segment, took);
    }
}

/// Admission.
impl Engine {
    pub fn password_policy(&self, caller: &Caller, user: &str) -> Option<PasswordPolicy> {
        access::password_policy(self.store.catalog(), caller, user)
    }

    /// The user that a caller would be admitted as, whose groups the driver then looks up.
    pub fn user_of(&self, caller: &Caller) -> Option<String> {
        self.access.user_of(self.store.catalog(), caller)
    }

    pub fn note_os_groups(&mut self, user: &str, groups: Vec<String>) {
        if self.access.set_os_groups(user, groups) {
            let (clients, mut services) = self.clients();
            clients.review_rights(&mut services);
        }
    }

    pub fn users_with_os_groups(&self) -> Vec<String> {
        self.access.users_with_os_groups()
    }

    pub fn screen(&mut self, caller: &Caller) -> Result<Peer, Refusal> {
        self.access.admit(&mut self.store, caller)
    }

    /// Logs the cause of a refusal, and returns what the caller may be told.
    pub fn deny(&mut self, cause: impl std::fmt::Display) -> Refusal {
        self.access.deny(&mut self.store.env, cause)
    }

    pub fn port_settings(&self) -> PortSettings {
        PortSettings::of(self.store.qmgr())
    }

    /// The driver has started or stopped a listener.
    pub fn set_listening(&mut self, listener: ObjectId, address: Option<SocketAddr>) {
        self.listeners.remove(&listener);
        self.listeners
            .extend(address.map(|address| (listener, address)));
    }
}

/// Clients' connections.
impl Engine {
    /// `ticket` must be random, and is used unless a session is resumed. The client then gets [`Reply::Connected`]
    /// under `number`, and [`Event::Resume`].
    pub fn connect(
        &mut self,
        peer: Peer,
        ticket: Ticket,
        channel: Option<&str>,
        continuity: &Continuity,
        number: u64,
    ) -> Result<(ConnectionId, Connected), Refusal> {
        let (clients, mut services) = self.clients();
        let connected = clients.connect(&mut services, peer, ticket, channel, continuity, number);
        self.settle();
        connected
    }

    pub fn disconnect(&mut self, connection: ConnectionId, reason: DisconnectReason) {
        let (clients, mut services) = self.clients();
        clients.disconnect(&mut services, connection, reason);
        self.settle();
    }

    /// Whether [`Self::submit`] may be given this operation now. If not, the connection waits for [`Event::Resume`].
    pub fn is_ready_for(&mut self, connection: ConnectionId, operation: &Operation) -> bool {
        !self.dispatcher.pause_behind_get(connection)
            && self
                .clients
                .is_ready_for(&mut self.store, connection, operation)
    }

    /// Checks the number of a call that the front end carries out itself.
    pub fn begin_call(&mut self, call: Call) -> Result<(), Refusal> {
        self.clients.begin_call(call, true)
    }

    /// Replies once all that has happened so far is durable, as the output of a command needs.
    pub fn reply_when_synced(&mut self, call: Call, reply: Reply) {
        self.store.reply(call, self.store.when_synced(reply));
    }

    /// The longest body that one operation takes.
    pub fn piece_length(&self) -> usize {
        self.store.piece_length()
    }

    /// Whether the connection is sending a long body that is still wanted.
    pub fn expects_body(&self, connection: ConnectionId) -> bool {
        self.clients
            .get(connection)
            .is_some_and(|client| client.expects_body())
    }

    /// Backpressure, after a batch of operations. True means: read no more until [`Event::Resume`].
    pub fn pause_if_behind(&mut self, connection: ConnectionId) -> bool {
        if self.dispatcher.pause_behind_get(connection) {
            return true;
        }
        let is_behind = self.store.take_is_behind(self.expects_body(connection))
            || self.store.is_gate_crowded();
        if is_behind {
            self.store
                .send(connection, self.store.when_synced(Event::Resume));
        }
        is_behind
    }

    /// Lets a connection that a command paused be read again. Its next commands can then share one sync with it.
    pub fn resume_after_command(&mut self, connection: ConnectionId) {
        let is_behind = self.store.is_gate_crowded() || self.store.has_long_backlog();
        let resume = if is_behind {
            self.store.when_synced(Event::Resume)
        } else {
            Durable::at_once(Event::Resume)
        };
        self.store.send(connection, resume);
    }

    /// Sends [`Event::Resume`] behind all that a connection which has ended was sent.
    pub fn resume_after_events(&mut self, connection: ConnectionId) {
        self.dispatcher
            .resume_after_return(&mut self.store, connection);
    }

    /// Takes a message that could not be read for the call `failed` out of circulation. Returns its description.
    pub fn set_aside(&mut self, message: Id, failed: Call, purpose: Purpose) -> Option<String> {
        self.dispatcher
            .set_aside(&mut self.store, message, failed, purpose)
    }
}

/// Channels' connections, and routes.
impl Engine {
    /// The calls to make now.
    pub fn dials(&mut self) -> impl Iterator<Item = Dial> {
        self.channels.dials()
    }

    pub fn reached(&mut self, connection: ConnectionId, address: String) {
        self.channels
            .reached(&self.store, &self.access, connection, address);
    }

    /// Answers another broker's `Join`. None means that a sender will call its requester back.
    pub fn answer_call(
        &mut self,
        join: &Join,
        address: String,
        peer: Peer,
    ) -> Result<Option<ConnectionId>, Refusal> {
        self.channels
            .answer_call(&mut self.store, join, address, peer)
    }

    pub fn handle_channel(&mut self, connection: ConnectionId, input: ChannelInput) {
        self.channels
            .receive(&mut self.store, &mut self.access, connection, input);
        self.settle();
    }

    /// The driver could not make a channel's connection, or has lost it.
    pub fn lose_channel_connection(&mut self, connection: ConnectionId, why: Refusal) {
        self.channels
            .lose_connection(&mut self.store, connection, why);
    }

    /// Ends a channel's connection from this end, and tells the other why.
    pub fn fail_channel_connection(&mut self, connection: ConnectionId, why: Refusal) {
        self.channels
            .fail_connection(&mut self.store, connection, why);
    }

    /// The driver could not read a message that a channel was to send.
    pub fn note_unreadable(&mut self, message: Id) {
        self.channels.note_unreadable(message);
    }

    pub fn heartbeat_of(&self, connection: ConnectionId) -> Option<Duration> {
        self.channels.heartbeat_of(connection)
    }

    pub fn send_signal(&mut self, connection: ConnectionId, signal: Signal) {
        self.channels
            .send_signal(&mut self.store, connection, signal);
    }

    pub fn channel_and_peer_of(&self, connection: ConnectionId) -> Option<(String, Peer)> {
        let (channel, peer) = self.channels.channel_and_peer_of(connection)?;
        Some((self.store.catalog()[channel].name.clone(), peer.clone()))
    }

    fn with_tracer<T>(&self, peer: &Peer, work: impl FnOnce(&Tracer) -> T) -> T {
        let channels_reading = &|queue| self.clients.channels_reading(queue);
        work(&Tracer {
            store: &self.store,
            access: &self.access,
            channels: &self.channels,
            peer,
            channels_reading,
        })
    }

    /// The route of a put by this client.
    pub fn trace_for_client(&self, connection: ConnectionId, address: &Address) -> Trace {
        let client = self
            .clients
            .get(connection)
            .expect("the driver uses only connections that it has not ended");
        self.with_tracer(client.peer(), |tracer| {
            tracer.trace(client.channel(), Some(address), 0)
        })
    }

    /// The route of a message that has come through this channel, after `hops` others.
    pub fn trace_for_channel(
        &self,
        name: &str,
        address: Option<&Address>,
        hops: u8,
        peer: &Peer,
    ) -> Result<Trace, Refusal> {
        self.with_tracer(peer, |tracer| {
            tracer.trace_from_channel(name, address, hops)
        })
    }

    pub fn reach_partner(&self, name: &str) -> Result<Onward, Refusal> {
        self.channels
            .reach_partner(&self.store, self.store.catalog().find_channel(name)?)
    }
}

/// The scanner, which tests backlogs against selectors.
impl Engine {
    pub fn may_have_scan(&self) -> bool {
        self.store.may_have_scan()
    }

    pub fn begin_scan(&mut self) -> Option<Scan> {
        self.store.begin_scan()
    }

    /// `matches` is None if the messages could not be read.
    pub fn end_scan(&mut self, scan: &Scan, matches: Option<Vec<Id>>) {
        self.store.end_scan(scan, matches);
        self.dispatcher
            .serve_selection(&mut self.store, scan.queue, scan.selection);
        self.settle();
    }

    /// Takes a message out of circulation, because nobody can tell what it matches.
    pub fn note_damage_in_scan(&mut self, message: Id, error: impl std::fmt::Display) {
        let store = &mut self.store;
        if let Some(slot) = store.messages().find(message) {
            let text = format!(
                "Set aside message {} on {}: {error}. Remove it with `keelmq discard QUEUE --damaged`.",
                store.messages().message_id(slot),
                store.queue(store.queue_of(slot))
            );
            store.env.log(Level::Warning, text);
            store.mark_damaged(Subject::Message(message));
        }
    }
}

/// The command server.
impl Engine {
    /// Whether the command queue has changed since this was last asked.
    pub fn take_command_signal(&mut self) -> bool {
        std::mem::take(&mut self.command_queue_changed)
    }

    pub fn next_command(&mut self) -> Option<Outgoing> {
        command_queue::next(&mut self.store)
    }

    pub fn take_command(&mut self, message: Id, is_readable: bool) -> Option<TakenCommand> {
        command_queue::take(&mut self.store, message, is_readable)
    }

    pub fn answer_command(
        &mut self,
        peer: &Peer,
        command: &Envelope,
        taken: TakenCommand,
        answer: Descriptor,
        body: Bytes,
    ) {
        command_queue::answer(
            &mut self.store,
            &mut self.access,
            peer,
            command,
            taken,
            answer,
            body,
        );
    }
}

/// The writer, and room in the log.
impl Engine {
    /// Whether [`Self::take_frame`] has a frame that is worth a sync.
    pub fn needs_write(&self) -> bool {
        self.store.needs_write()
    }

    pub fn take_frame(&mut self) -> Option<Frame> {
        self.store.take_frame()
    }

    pub fn synced(&mut self, position: Position) {
        self.store.synced(position);
    }

    pub fn synced_to(&self) -> Position {
        self.store.synced_to()
    }

    /// Asks for everything so far to be written, and returns the position that shows it.
    pub fn flush(&mut self) -> Position {
        self.store.flush()
    }

    pub fn flush_to(&mut self, position: Position) {
        self.store.flush_to(position);
    }

    /// False means: ask again later.
    pub fn ask_for_room(&mut self, bytes: u64) -> bool {
        self.store.ask_for_room(bytes)
    }

    /// After false, the connection is not to be read until [`Event::Resume`].
    pub fn ask_for_room_or_pause(&mut self, connection: ConnectionId, bytes: u64) -> bool {
        self.store.ask_for_room_or_pause(connection, bytes)
    }

    pub fn check_takes_puts(&self) -> Result<(), Refusal> {
        self.store.check_takes_puts()
    }

    /// Whether the disk is too full for puts.
    pub fn is_disk_full(&self) -> bool {
        self.store.refuses_puts()
    }

    pub fn log_stall(&self) -> Option<String> {
        self.store.log_stall()
    }
}

/// The compactor. `store/compaction.rs` and `store/space.rs` describe each call.
impl Engine {
    pub fn take_compactor_signal(&mut self) -> bool {
        self.store.take_compactor_signal()
    }

    pub fn plan_spares(&mut self) -> SparePlan {
        self.store.plan_spares()
    }

    pub fn set_files(&mut self, files: Inventory, is_disk_full: bool) {
        self.store.set_files(files, is_disk_full);
        self.events.review_disk(&mut self.store);
    }

    pub fn set_log_fault(&mut self, fault: Option<String>) {
        self.store.set_log_fault(fault);
    }

    pub fn oldest_segment(&self) -> u32 {
        self.store.oldest_segment()
    }

    pub fn oldest_segment_is_empty(&self) -> bool {
        self.store.oldest_segment_is_empty()
    }

    pub fn segment_to_compact(&self) -> Option<u32> {
        self.store.segment_to_compact()
    }

    pub fn may_compact(&self) -> bool {
        self.store.may_compact()
    }

    pub fn pin_if_live(&self, subject: Subject, extent: Extent) -> Option<Pinned> {
        self.store.pin_if_live(subject, extent)
    }

    pub fn locate(&self, subject: Subject) -> Option<Pinned> {
        self.store.locate(subject)
    }

    pub fn copy_forward(&mut self, copies: Vec<Copied>, passed: u64) -> bool {
        self.store.copy_forward(copies, passed)
    }

    pub fn seal_segment(&mut self, segment: u32) {
        self.store.seal_segment(segment);
    }

    pub fn retire_empty_segments(&mut self) -> Option<Vec<Arc<Segment>>> {
        self.store.retire_empty_segments()
    }
}
