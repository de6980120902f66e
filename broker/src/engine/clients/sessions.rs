//! Sessions, which let a client send a request again over a new connection, and have it take effect once.
//!
//! Invariants: a session has one connection at most. The record by which a request takes effect carries the
//! request's mark, so that neither is ever durable without the other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{Reason, Refusal, Resumption, Ticket};

use crate::engine::access::Peer;
use crate::engine::api::{ConnectionId, DisconnectReason};
use crate::engine::store::{Durable, Store, WORK_PER_HOLD, Write};
use crate::engine::timers::Timer;
use crate::ids::SessionKey;
use crate::journal::{Record, RequestMark, SessionState};

/// The most sessions without a connection. Past it, the one that has waited longest ends.
const MAX_DETACHED: usize = 100_000;

#[derive(Debug, Clone, Copy)]
enum SessionPresence {
    Connected(ConnectionId),
    Away { since: Duration },
}

#[derive(Debug, Clone, Copy)]
struct Session {
    presence: SessionPresence,
    /// Up to this number, a restart has erased what became of non-persistent puts. None until the client says.
    unlogged_through: Option<u64>,
}

/// Where each session's client is. None of it survives a restart, which gives each its full time again.
#[derive(Debug, Default)]
pub struct Sessions {
    all: BTreeMap<SessionKey, Session>,
    away: BTreeSet<(Duration, SessionKey)>,
}

impl Sessions {
    pub fn after_restart(store: &mut Store) -> Self {
        let mut sessions = Self::default();
        let since = Duration::ZERO;
        for key in store.state().sessions.keys() {
            sessions.all.insert(
                key,
                Session {
                    presence: SessionPresence::Away { since },
                    unlogged_through: None,
                },
            );
            sessions.away.insert((since, key));
        }
        sessions.set_timer(store);
        sessions
    }

    /// The session that a client asks for. None means that it has ended.
    pub fn find(
        &self,
        store: &Store,
        peer: &Peer,
        resumption: &Resumption,
    ) -> Result<Option<SessionKey>, Refusal> {
        let here = store.qmgr().name;
        if resumption.qmgr != here {
            return Err(Refusal::new(
                Reason::Q_MGR_NAME_ERROR,
                format!("This is {here}, and the client's session is with another queue manager."),
            ));
        }
        let Some(key) = store.state().sessions.find(resumption.ticket.session) else {
            return Ok(None);
        };
        let state = &store.state().sessions[key];
        // One comparison of whole numbers, so that its time tells nothing of the secret.
        if u128::from_le_bytes(state.ticket.secret) != u128::from_le_bytes(resumption.ticket.secret)
            || state.user != peer.user
        {
            return Err(Refusal::new(
                Reason::NOT_AUTHORIZED,
                "The session belongs to another client. Connect again, with a new session.",
            ));
        }
        Ok(Some(key))
    }

    pub fn connection_of(&self, key: SessionKey) -> Option<ConnectionId> {
        match self.all[&key].presence {
            SessionPresence::Connected(connection) => Some(connection),
            SessionPresence::Away { .. } => None,
        }
    }

    pub fn resume(
        &mut self,
        connection: ConnectionId,
        key: SessionKey,
        sent_through: u64,
    ) -> Attachment {
        let session = self.all.get_mut(&key).expect("it was just found");
        if let SessionPresence::Away { since } = session.presence {
            self.away.remove(&(since, key));
        }
        session.presence = SessionPresence::Connected(connection);
        Attachment {
            session: key,
            sent_through,
            unlogged_through: *session.unlogged_through.get_or_insert(sent_through),
        }
    }

    pub fn begin(
        &mut self,
        store: &mut Store,
        connection: ConnectionId,
        peer: &Peer,
        ticket: Ticket,
    ) -> Attachment {
        let key = store.new_id();
        let state = SessionState {
            ticket,
            user: Arc::clone(&peer.user),
            done: Default::default(),
        };
        // A client must be able to drain a full disk. If a restart then forgets its session, the outcomes
        // of its open calls are reported as unknown.
        store.record(
            Record::Session {
                session: key,
                state,
            },
            store.has_space(Write::Bookkeeping, 0),
        );
        self.all.insert(
            key,
            Session {
                presence: SessionPresence::Connected(connection),
                unlogged_through: Some(0),
            },
        );
        Attachment {
            session: key,
            sent_through: 0,
            unlogged_through: 0,
        }
    }

    /// A client that says goodbye with replies outstanding may yet come back for them, so its session stays.
    pub fn detach(&mut self, store: &mut Store, attachment: Attachment, reason: DisconnectReason) {
        let key = attachment.session;
        if reason == DisconnectReason::Goodbye
            && !store.is_out_of_room()
            && store.state().sessions[key].done.is_empty()
        {
            return self.end(store, key);
        }
        let since = store.uptime();
        self.all.get_mut(&key).expect("it is attached").presence = SessionPresence::Away { since };
        self.away.insert((since, key));
        self.set_timer(store);
    }

    fn end(&mut self, store: &mut Store, key: SessionKey) {
        if let Some(Session {
            presence: SessionPresence::Away { since },
            ..
        }) = self.all.remove(&key)
        {
            self.away.remove(&(since, key));
        }
        store.record_behind(
            Record::EndSession { session: key },
            store.state().sessions.logged(key).is_some(),
        );
    }

    fn next_to_end(&self, store: &Store) -> Option<(Duration, SessionKey)> {
        let &(since, key) = self.away.first()?;
        let lifetime = if self.away.len() > MAX_DETACHED {
            Duration::ZERO
        } else {
            store.qmgr().session_lifetime
        };
        Some((since + lifetime, key))
    }

    fn set_timer(&self, store: &mut Store) {
        if let Some((deadline, _)) = self.next_to_end(store) {
            store.env.timers.set(Timer::OldestSession, deadline);
        }
    }

    pub fn end_old(&mut self, store: &mut Store) {
        for _ in 0..WORK_PER_HOLD {
            match self.next_to_end(store) {
                Some((deadline, key)) if deadline <= store.uptime() && !store.must_wait() => {
                    self.end(store, key)
                }
                _ => break,
            }
        }
        self.set_timer(store);
    }
}

/// A connection's hold on its session.
#[derive(Debug, Clone, Copy)]
pub struct Attachment {
    session: SessionKey,
    /// An earlier connection may have carried requests up to this number.
    sent_through: u64,
    unlogged_through: u64,
}

impl Attachment {
    pub fn forget_below(self, store: &mut Store, number: u64) {
        store.forget_requests_below(self.session, number);
    }
}

/// One call, as the session of its connection sees it.
#[derive(Debug, Clone, Copy)]
pub struct SessionCall {
    pub attachment: Option<Attachment>,
    pub number: u64,
}

fn unknown_outcome(why: &str) -> Refusal {
    Refusal::new(
        Reason::CALL_INTERRUPTED,
        format!("The request was sent again after a lost connection, and {why}."),
    )
}

impl SessionCall {
    /// The attachment, if an earlier connection may have carried this call.
    fn resent(self) -> Option<Attachment> {
        self.attachment
            .filter(|attachment| (1..=attachment.sent_through).contains(&self.number))
    }

    pub fn may_be_resent(self) -> bool {
        self.resent().is_some()
    }

    /// Whether it has already taken effect through an earlier connection.
    pub fn was_done(self, store: &Store) -> Result<bool, Refusal> {
        let Some(attachment) = self.resent() else {
            return Ok(false);
        };
        let done = store.state().sessions[attachment.session]
            .done
            .contains(self.number);
        done.ok_or_else(|| unknown_outcome("the broker no longer knows what became of it"))
    }

    /// A non-persistent message may be lost in a restart, and must still not be doubled by one.
    pub fn check_not_erased(self) -> Result<(), Refusal> {
        if self
            .resent()
            .is_some_and(|attachment| self.number <= attachment.unlogged_through)
        {
            return Err(unknown_outcome(
                "the broker has restarted, which leaves no trace of a non-persistent put",
            ));
        }
        Ok(())
    }

    /// Runs the one record or atomic group by which the call takes effect.
    pub fn take_effect(self, store: &mut Store, effect: impl FnOnce(&mut Store)) -> Durable<()> {
        let mark =
            self.attachment
                .filter(|_| self.number != 0)
                .map(|Attachment { session, .. }| RequestMark {
                    session,
                    number: self.number,
                    settled: store.state().sessions[session].done.floor(),
                });
        store.take_effect(mark, effect)
    }
}
