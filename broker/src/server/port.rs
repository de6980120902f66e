//! The session port: the one way from a front end to the engine.
//!
//! Invariant: only [`SessionPort::authenticate`] makes an [`Admitted`], and a caller needs one to get a
//! [`Connection`]. So passwords, rules and rights apply to every protocol alike.

use std::fmt::Display;
use std::sync::Arc;

use keelmq_protocol::{Continuity, Login, Reason, Refusal, SessionId, Ticket};
use tokio_util::sync::CancellationToken;

use super::auth::Authenticator;
use super::connection::Connection;
use super::handle::EngineHandle;
use super::shared_engine::SharedEngine;
use super::tls::KeyStore;
use crate::engine::{Caller, Connected, Join, Peer};

pub struct SessionPort {
    handle: Arc<EngineHandle>,
    authenticator: Authenticator,
    keys: Arc<KeyStore>,
}

impl SessionPort {
    pub fn new(handle: Arc<EngineHandle>, keys: Arc<KeyStore>) -> Self {
        Self {
            handle,
            authenticator: Authenticator::new(),
            keys,
        }
    }

    /// For what needs no login: certificates, limits, health and a group's status.
    pub fn handle(&self) -> &EngineHandle {
        &self.handle
    }

    /// Cancelled when the broker stops.
    pub fn stop_token(&self) -> &CancellationToken {
        self.handle.stop_token()
    }

    pub async fn authenticate(
        &self,
        caller: Caller,
        login: Option<Login>,
    ) -> Result<Admitted, Refusal> {
        let engine = self.handle.current()?;
        let peer = self
            .authenticator
            .authenticate(&engine, caller, login)
            .await?;
        Ok(Admitted {
            engine,
            peer,
            keys: Arc::clone(&self.keys),
        })
    }

    /// For a protocol that must answer a password before it knows the caller's channel. It admits nobody.
    pub async fn check_password(&self, caller: &Caller, login: Login) -> Result<(), Refusal> {
        // A follower cannot tell. It lets the caller go on to the step at which it can name the leader.
        let Ok(engine) = self.handle.current() else {
            return Ok(());
        };
        self.authenticator
            .user_of(&engine, caller, login)
            .await
            .map(drop)
    }

    /// Writes why somebody was kept out to the broker's log and the audit log.
    pub fn log_denial(&self, text: impl Display) {
        match self.handle.running() {
            Some(engine) => _ = engine.with_engine(|engine| engine.deny(text)),
            // A follower admits nobody, and has no engine to limit the rate of such lines.
            None => tracing::debug!("{text}"),
        }
    }

    /// Logs the refusal of a client's connection. The engine has logged a NOT_AUTHORIZED itself, with its cause.
    /// A member that sends a caller on to its leader has kept nobody out.
    pub fn log_refusal(&self, origin: &str, refusal: &Refusal) {
        if !matches!(
            refusal.reason,
            Reason::NOT_AUTHORIZED | Reason::HOST_NOT_AVAILABLE
        ) {
            self.log_denial(format_args!("Refused {origin}: {refusal}"));
        }
    }
}

/// A caller that an engine has let in.
#[derive(Clone)]
pub struct Admitted {
    engine: Arc<SharedEngine>,
    peer: Peer,
    keys: Arc<KeyStore>,
}

impl Admitted {
    pub fn engine(&self) -> &Arc<SharedEngine> {
        &self.engine
    }

    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    pub(super) fn keys(&self) -> &KeyStore {
        &self.keys
    }

    /// Connects a client. The connection's first event is `Reply::Connected`, under `number`, and it is
    /// paused until then.
    pub async fn connect(
        &self,
        channel: Option<&str>,
        continuity: &Continuity,
        number: u64,
    ) -> Result<(Connection, Connected), Refusal> {
        let ticket = random_ticket();
        let writes_log = !matches!(continuity, Continuity::None);
        let mut terms = None;
        let opening = self.engine.open_mailbox(writes_log, |engine| {
            let (id, connected) =
                engine.connect(self.peer.clone(), ticket, channel, continuity, number)?;
            terms = Some(connected);
            Ok(Some(id))
        });
        let opened = opening.await?;
        let ((id, mailbox), terms) = opened
            .zip(terms)
            .expect("a client that is not refused is connected");
        let connection = Connection::of_client(Arc::clone(&self.engine), id, mailbox);
        Ok((connection, terms))
    }

    /// Connects another broker that has called a channel. `None` means that the call has done its job already.
    pub async fn join_channel(
        &self,
        join: &Join,
        origin: &str,
    ) -> Result<Option<Connection>, Refusal> {
        let opening = self.engine.open_mailbox(true, |engine| {
            engine.answer_call(join, origin.to_owned(), self.peer.clone())
        });
        let opened = opening.await?;
        Ok(opened
            .map(|(id, mailbox)| Connection::of_channel(Arc::clone(&self.engine), id, mailbox)))
    }
}

fn random_ticket() -> Ticket {
    let random = || {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).expect("the system's random source worked at start");
        bytes
    };
    Ticket {
        session: SessionId(random()),
        secret: random(),
    }
}
