//! Makes the first connection, and starts its driver task.

use std::fmt::Display;
use std::sync::Arc;

use keelmq_protocol::limits::{MAX_PASSWORD, MAX_USER};
use keelmq_protocol::{Continuity, Reason, Refusal};

use crate::dial::Connection;
use crate::driver::Driver;
use crate::servers::{Dialer, Server};
use crate::shared::Shared;
use crate::{Client, Error, Options};

/// Connects with the default [`Options`].
///
/// `servers` is `host`, `host:port` or `unix:PATH`, or several with commas between, tried in order.
pub async fn connect(servers: impl Display) -> Result<Client, Error> {
    Options::new().connect(servers).await
}

fn start(dialer: Dialer, connection: Connection) -> Client {
    let shared = Arc::new(Shared::new(
        connection.qmgr.clone(),
        connection.ticket,
        connection.version,
    ));
    tokio::spawn(Driver::new(Arc::clone(&shared)).run(dialer, connection));
    Client::new(shared)
}

impl Options {
    /// Connects to the first of `servers` that admits it, and fails at once if none does. See [`connect`].
    ///
    /// If they are the members of a group that is electing a leader, it waits for up to [`Options::timeout`].
    pub async fn connect(&self, servers: impl Display) -> Result<Client, Error> {
        let servers = Server::list(&servers.to_string(), self).collect();
        self.connect_to_any(servers).await
    }

    pub(crate) async fn connect_to_any(&self, servers: Vec<Server>) -> Result<Client, Error> {
        if self
            .login
            .as_ref()
            .is_some_and(|login| login.user.len() > MAX_USER || login.password.len() > MAX_PASSWORD)
        {
            let text = format!(
                "A user's name has up to {MAX_USER} bytes, and a password up to {MAX_PASSWORD}."
            );
            return Err(Error::Disconnected(Refusal::new(
                Reason::NOT_AUTHORIZED,
                text,
            )));
        }
        let mut dialer = Dialer {
            options: self.clone(),
            servers,
        };
        let continuity = if self.reconnect_for.is_zero() {
            Continuity::None
        } else {
            Continuity::Begin
        };
        let connection = dialer
            .dial_first(&continuity)
            .await
            .map_err(Error::Disconnected)?;
        dialer.keep_to(&connection);
        Ok(start(dialer, connection))
    }
}
