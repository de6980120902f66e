//! One AMQP client's connection, from its first bytes to its close.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::BytesMut;
use keelmq_amqp::Error;
use keelmq_amqp::frame::{self, Layer};
use keelmq_amqp::types::performatives::{Close, Open};
use keelmq_amqp::types::primitives::Value;
use keelmq_protocol::{Continuity, Login, Outbound, Quoted, Reason};
use tokio::time::{Instant, timeout_at};

use super::address::has;
use super::bridge::{Bridge, Pause, Settings};
use super::client_ids::{Claim, ClientIds};
use super::errors::{describe, error_of, refused};
use super::opening::{self, Failure, Opening, SOLE_CONNECTION};
use crate::engine::DisconnectReason;
use crate::frontend::socket_loop::{End, Protocol, SocketLoop, WRITE_SIZE};
use crate::frontend::wire::{LINGER, Socket, Wire};
use crate::server::acceptor::RemotePeer;
use crate::server::connection::Connection;
use crate::server::outbox::{Item, Outbox, Unreadable};
use crate::server::port::SessionPort;
use crate::server::shared_engine::stopping_refusal;

/// A client is asked for a frame at least this often, unless its channel's HBINT is shorter.
const HEARTBEAT: Duration = Duration::from_secs(30);
/// The broker sends heartbeats no more often, whatever a client asks for.
const SHORTEST_KEEPALIVE: Duration = Duration::from_millis(25);
/// With this much unsent, the client is not read.
const MAX_UNSENT: usize = 2 << 20;
/// The same while the client's window is closed. It must be read then, because only it can open that.
const MAX_UNSENT_WHILE_BLOCKED: usize = 128 << 20;
/// A virtual host that starts with this names the SVRCONN channel.
const CHANNEL_PREFIX: &str = "channel:";
/// It must fit in a subscription's name, beside the link's.
const MAX_CLIENT_ID: usize = 160;

/// How a connection ends.
enum Ending {
    Lost,
    PeerCloses,
    /// The client broke the protocol, or seems dead.
    ClientFault(Error),
    BrokerEnds(Error),
}

/// Serves a peer whose first bytes are `AMQP`. It must have sent its open frame by `deadline`.
pub async fn serve<S: Socket>(
    mut wire: Wire<S>,
    port: &SessionPort,
    ids: &ClientIds,
    mut peer: RemotePeer,
    deadline: Instant,
) {
    let mut out = Outbound::default();
    peer.caller.application = "AMQP".to_owned();
    let mut opening = Opening {
        wire: &mut wire,
        last: &mut out,
    };
    let opened = port
        .stop_token()
        .run_until_cancelled(timeout_at(deadline, opening.run(port, &peer)))
        .await;
    let (open, login) = match opened {
        Some(Ok(Ok(opened))) => opened,
        None | Some(Ok(Err(Failure::Silent))) => return wire.close(out).await,
        Some(Ok(Err(Failure::Refused(why)))) => {
            port.log_denial(format_args!(
                "Refused an AMQP client at {}. {why}",
                peer.origin
            ));
            return wire.close(out).await;
        }
        Some(Err(_)) => {
            return port.log_denial(format_args!(
                "An AMQP client at {} sent no open frame in time.",
                peer.origin
            ));
        }
    };
    let qmgr = port.handle().port_settings().qmgr;
    let name = format!(
        "AMQP client {} from {}",
        Quoted(&open.container_id),
        peer.origin
    );
    let (client, connection, claim) = match admit(port, ids, &mut peer, &open, login).await {
        Ok(admitted) => admitted,
        Err(error) => {
            opening::refuse(&mut out, &qmgr, error);
            return wire.close(out).await;
        }
    };
    tracing::debug!("{name} connected.");
    opening::welcome(&mut out, &qmgr, client.heartbeat);
    let mut socket = SocketLoop::new(wire, client, connection).with_output(out);
    let ending = Ending::of(socket.run().await);
    match &ending {
        Ending::ClientFault(error) => tracing::warn!("Closed {name}: {}", describe(error)),
        _ => tracing::debug!("{name} left."),
    }
    finish(socket, ending, claim).await;
}

async fn admit<'a>(
    port: &SessionPort,
    ids: &'a ClientIds,
    peer: &mut RemotePeer,
    open: &Open,
    login: Option<Login>,
) -> Result<(Client, Connection, Claim<'a>), Error> {
    if let Some(refusal) = &peer.over_limit {
        return Err(error_of(refusal));
    }
    let client_id = Arc::<str>::from(open.container_id.as_str());
    if client_id.len() > MAX_CLIENT_ID || client_id.contains(char::is_control) {
        return Err(opening::client_id_error(format!(
            "A client id is one line of up to {MAX_CLIENT_ID} bytes."
        )));
    }
    let log_refusal = |refusal| {
        port.log_refusal(&peer.origin, &refusal);
        error_of(&refusal)
    };
    let channel = open
        .hostname
        .as_deref()
        .and_then(|host| host.strip_prefix(CHANNEL_PREFIX));
    let mut caller = peer.caller.clone();
    caller.application = format!("AMQP {client_id}");
    caller.client_id = Some(Arc::clone(&client_id));
    caller.channel = channel.map(str::to_owned);
    let admitted = port
        .authenticate(caller, login)
        .await
        .map_err(log_refusal)?;
    let claim = ids
        .claim(&client_id, has(&open.desired_capabilities, SOLE_CONNECTION))
        .ok_or_else(|| {
            opening::client_id_error(format!(
                "Another connection has the client id {}. Close that one, or choose another id.",
                Quoted(&client_id)
            ))
        })?;
    let (connection, connected) = admitted
        .connect(channel, &Continuity::None, 0)
        .await
        .map_err(log_refusal)?;
    let settings = Settings {
        qmgr: Arc::clone(admitted.engine().qmgr_name()),
        user: Arc::clone(&admitted.peer().user),
        client_id,
        session: connected.ticket.session,
        max_frame: open.max_frame_size.0,
        piece_length: admitted.engine().piece_length(),
        is_qpid_jms: is_qpid_jms(open),
    };
    let idle_limit = open
        .idle_time_out
        .filter(|limit| *limit > 0)
        .map(|limit| Duration::from_millis(limit.into()));
    let client = Client {
        bridge: Bridge::new(settings),
        heartbeat: connected
            .max_heartbeat
            .map_or(HEARTBEAT, |limit| limit.min(HEARTBEAT)),
        keepalive: idle_limit.map(|limit| (limit / 2).max(SHORTEST_KEEPALIVE)),
        after_batch: None,
    };
    Ok((client, connection, claim))
}

fn is_qpid_jms(open: &Open) -> bool {
    let mut properties = open.properties.iter().flat_map(|all| all.iter());
    properties.any(|(name, value)| name.as_str() == "product" && *value == Value::from("QpidJMS"))
}

impl Ending {
    fn of(end: End<Self>) -> Self {
        let presumed_dead = |verb: &str, time: Duration| {
            let text = format!(
                "The client {verb} nothing for {time:?}, so the messages that it held go to others."
            );
            Self::ClientFault(refused(Reason::CONNECTION_BROKEN, text))
        };
        match end {
            End::Stopping | End::ClosedByEngine(None) => {
                Self::BrokerEnds(error_of(&stopping_refusal()))
            }
            End::ClosedByEngine(Some(refusal)) => Self::BrokerEnds(error_of(&refusal)),
            End::ClosedByPeer | End::SocketFailed(_) => Self::Lost,
            End::Silent(time) => presumed_dead("sent", time),
            End::NotReading(time) => presumed_dead("read", time),
            End::Protocol(ending) => ending,
        }
    }
}

/// Frees what the client held at once, and then sends the outcomes that are still in flight.
async fn finish<S: Socket>(mut socket: SocketLoop<S, Client>, ending: Ending, claim: Claim<'_>) {
    let (reason, close) = match ending {
        Ending::Lost => (DisconnectReason::ClientLeft, None),
        Ending::PeerCloses => (DisconnectReason::Goodbye, Some(Close { error: None })),
        Ending::ClientFault(error) => (
            DisconnectReason::ClientLeft,
            Some(Close { error: Some(error) }),
        ),
        Ending::BrokerEnds(error) => (
            DisconnectReason::BrokerStops,
            Some(Close { error: Some(error) }),
        ),
    };
    socket.connection.disconnect(reason);
    // The client may connect again as soon as it has the close frame.
    drop(claim);
    socket.protocol.bridge.stop_sending();
    if let Some(close) = close
        && socket
            .drain(LINGER, |connection| !connection.is_paused())
            .await
    {
        let mut last = Outbound::default();
        frame::write(&mut last, Layer::Amqp, 0, &close, 0);
        socket.into_wire().close(last).await;
    }
}

struct Client {
    bridge: Bridge,
    heartbeat: Duration,
    keepalive: Option<Duration>,
    /// How the connection ends, once the engine has taken all that came before.
    after_batch: Option<Ending>,
}

impl Client {
    fn set_time(&mut self) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.bridge.context.now = now.as_millis() as i64;
    }
}

impl Protocol for Client {
    type Exit = Ending;

    const PEER_MUST_READ: bool = true;

    fn heartbeat(&self) -> Option<Duration> {
        Some(self.heartbeat)
    }

    fn keepalive(&self) -> Option<Duration> {
        self.keepalive
    }

    fn push_heartbeat(&self, out: &mut Outbound) {
        frame::write_heartbeat(out);
    }

    fn is_full(&self, outbox: &Outbox) -> bool {
        let endpoint = &self.bridge.context.endpoint;
        endpoint.unsent() > MAX_UNSENT
            || (!endpoint.is_blocked() && outbox.unsent_weight() > MAX_UNSENT)
    }

    fn has_operations(&self) -> bool {
        !self.bridge.context.calls.batch.is_empty()
    }

    fn fill(
        &mut self,
        connection: &mut Connection,
        out: &mut Outbound,
    ) -> Result<(), Box<Unreadable>> {
        self.set_time();
        let bridge = &mut self.bridge;
        while bridge.context.endpoint.unsent() < WRITE_SIZE
            && !bridge.context.endpoint.is_blocked()
            && let Some(item) = connection.next_item()?
        {
            bridge.handle_item(item);
        }
        // A client may wait for the outcome of a send before it reads on and opens its window.
        if bridge.context.endpoint.is_blocked() {
            for reply in connection.take_replies(|number| bridge.context.calls.may_overtake(number))
            {
                bridge.handle_item(Item::Event(reply));
            }
        }
        bridge.context.endpoint.swap_output(out);
        Ok(())
    }

    fn receive(
        &mut self,
        input: &mut BytesMut,
        connection: &mut Connection,
    ) -> Result<bool, Ending> {
        if connection.outbox().unsent_weight() > MAX_UNSENT_WHILE_BLOCKED {
            let text = "The client asks for more while its session's window stays closed.";
            return Err(Ending::ClientFault(refused(Reason::LIMIT_REACHED, text)));
        }
        let mut has_more = true;
        if !self.has_operations() && self.after_batch.is_none() {
            self.set_time();
            match self.bridge.read(input) {
                Ok(Pause::NeedsInput) => has_more = false,
                Ok(Pause::BatchIsFull) => {}
                Ok(Pause::PeerCloses) => self.after_batch = Some(Ending::PeerCloses),
                Err(error) => self.after_batch = Some(Ending::ClientFault(error)),
            }
        }
        if self.has_operations() {
            let submitted = connection.submit(&mut self.bridge.context.calls.batch);
            submitted.map_err(|why| Ending::BrokerEnds(error_of(&why)))?;
        }
        let is_submitted = !self.has_operations();
        self.after_batch
            .take_if(|_| is_submitted)
            .map_or(Ok(has_more), Err)
    }

    fn skip_unreadable(
        &mut self,
        unreadable: Unreadable,
        connection: &Connection,
    ) -> Result<(), Ending> {
        connection.report_unreadable(&unreadable);
        self.bridge.skip_message(unreadable.message.number);
        if unreadable.error.is_damage() {
            Ok(())
        } else {
            Err(Ending::BrokerEnds(error_of(&unreadable.refusal())))
        }
    }
}
