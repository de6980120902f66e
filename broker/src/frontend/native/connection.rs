//! One client's connection: it submits requests in batches, and answers those that are not for the engine.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use keelmq_protocol::limits::MAX_SCRIPT;
use keelmq_protocol::{
    Continuity, Decoder, Outbound, OutputFormat, Piece, Quoted, Reason, Refusal, Request, Response,
};
use tokio_util::codec::Decoder as _;

use super::translate::{Body, Encoder, Service, Translated, agree_heartbeat, translate};
use crate::engine::{DisconnectReason, Operation, Reply};
use crate::frontend::admin::commands::Commands;
use crate::frontend::encode::Encode;
use crate::frontend::socket_loop::{End, MAX_BATCH, Protocol, SocketLoop};
use crate::frontend::wire::{LINGER, Socket, Wire};
use crate::server::connection::Connection;
use crate::server::outbox::{Outbox, Unreadable};
use crate::server::port::Admitted;
use crate::server::shared_engine::stopping_refusal;
use crate::server::status;

/// With this much unsent, the client's requests are not read.
const MAX_UNSENT_WEIGHT: usize = 2 << 20;

/// What a client said in its first frame.
pub struct Hello {
    pub number: u64,
    /// The newest version of the protocol that both ends speak.
    pub version: u16,
    pub heartbeat: Duration,
    pub application: String,
    pub channel: Option<String>,
    pub continuity: Continuity,
}

/// How a client's connection ends.
enum Ending {
    /// The socket closed or failed.
    Lost,
    Goodbye {
        number: u64,
    },
    /// The client broke the protocol, or seems dead.
    ClientFault(Refusal),
    /// The broker ends it, and says why.
    BrokerEnds(Refusal),
    /// The broker ends it and can say nothing more, as when half a frame has left.
    Aborted,
}

fn breach(what: impl std::fmt::Display) -> Ending {
    let text = format!("The connection is closed, because {what}.");
    Ending::ClientFault(Refusal::new(Reason::PROTOCOL_ERROR, text))
}

fn presumed_dead(verb: &str, time: Duration) -> Ending {
    let text = format!(
        "The client {verb} nothing for {time:?}, so the messages that it held go to others."
    );
    Ending::ClientFault(Refusal::new(Reason::CONNECTION_BROKEN, text))
}

/// Serves a client until its connection ends. If the engine refuses it, the socket comes back with the cause.
pub async fn serve<S: Socket>(
    wire: Wire<S>,
    caller: Admitted,
    commands: Arc<Commands>,
    origin: &str,
    hello: Hello,
) -> Result<(), (Wire<S>, Refusal)> {
    let connecting = caller.connect(hello.channel.as_deref(), &hello.continuity, hello.number);
    let (connection, connected) = match connecting.await {
        Ok(connected) => connected,
        Err(refusal) => return Err((wire, refusal)),
    };
    let name = format!("{} from {origin}", Quoted(&hello.application));
    tracing::debug!("{name} connected.");

    // A client gives up a silent broker after two heartbeats. By then the group has another leader.
    let term = caller.engine().term();
    let longest = term.map_or(Duration::MAX, |term| {
        term.member.settings().failover_timeout
    });
    let heartbeat = agree_heartbeat(hello.heartbeat.min(longest), &connected);
    let client = Client::new(caller, commands, heartbeat, hello.version);
    let mut socket = SocketLoop::new(wire, client, connection);
    let end = socket.run().await;
    let ending = socket.protocol.ending_of(end, &mut socket.wire.input.bytes);
    match &ending {
        Ending::ClientFault(refusal) => tracing::warn!("Closed {name}: {refusal}"),
        _ => tracing::debug!("{name} left."),
    }
    finish(socket, ending).await;
    Ok(())
}

/// Frees what the client held at once, and then sends the replies that are still in flight.
async fn finish<S: Socket>(mut socket: SocketLoop<S, Client>, ending: Ending) {
    let refused = |refusal| Some((0, Response::Refused { refusal }));
    let (reason, last_frame) = match ending {
        Ending::Lost => (DisconnectReason::ClientLeft, None),
        Ending::Aborted => (DisconnectReason::BrokerStops, None),
        Ending::Goodbye { number } => {
            (DisconnectReason::Goodbye, Some((number, Response::Done {})))
        }
        Ending::ClientFault(refusal) => (DisconnectReason::ClientLeft, refused(refusal)),
        Ending::BrokerEnds(refusal) => (DisconnectReason::BrokerStops, refused(refusal)),
    };
    socket.connection.disconnect(reason);
    // The commit may never have reached the engine.
    socket.protocol.before_commit = 0..0;
    let patience = if last_frame.is_some() {
        LINGER
    } else {
        Duration::ZERO
    };
    let is_drained = socket
        .drain(patience, |connection| !connection.is_paused())
        .await;
    if is_drained && let Some((number, response)) = last_frame {
        socket.into_wire().close_with(number, &response).await;
    }
}

/// MQSC that arrives in parts.
struct LongScript {
    number: u64,
    format: OutputFormat,
    first_line: u32,
    length: usize,
    text: Vec<u8>,
}

/// What was read behind a batch, and must wait until the engine has seen that batch.
enum AfterBatch {
    Service { number: u64, service: Service },
    End(Ending),
}

struct Client {
    caller: Admitted,
    commands: Arc<Commands>,
    decoder: Decoder<Request>,
    encoder: Encoder,
    /// Operations and their numbers. Some stay here while the engine is not ready for them.
    batch: VecDeque<(u64, Operation)>,
    after_batch: Option<AfterBatch>,
    long_script: Option<LongScript>,
    /// The numbers of a unit's calls that came together with its commit. Their replies wait to leave with the next
    /// event, which the commit is sure to cause. That saves a write here, and a wake-up and a read in the client.
    before_commit: Range<u64>,
}

impl Protocol for Client {
    type Exit = Ending;

    const PEER_MUST_READ: bool = true;

    fn push_heartbeat(&self, out: &mut Outbound) {
        out.push_start(0, &Response::Heartbeat {}, 0);
    }

    fn fill(
        &mut self,
        connection: &mut Connection,
        out: &mut Outbound,
    ) -> Result<(), Box<Unreadable>> {
        if connection.outbox().has_only_replies_to(&self.before_commit) {
            return Ok(());
        }
        self.before_commit = 0..0;
        self.encoder.fill(connection, out)
    }

    fn heartbeat(&self) -> Option<Duration> {
        Some(self.encoder.heartbeat)
    }

    fn is_full(&self, outbox: &Outbox) -> bool {
        outbox.unsent_weight() > MAX_UNSENT_WEIGHT
    }

    fn receive(
        &mut self,
        input: &mut BytesMut,
        connection: &mut Connection,
    ) -> Result<bool, Ending> {
        let has_more = !self.batch.is_empty() || self.decode_batch(input);
        if !self.batch.is_empty() {
            let expects_body = connection
                .submit(&mut self.batch)
                .map_err(Ending::ClientFault)?;
            if !self.batch.is_empty() {
                return Ok(true);
            }
            if !expects_body && self.after_batch.is_none() {
                // If a long put has been refused, the rest of its body is of no use.
                self.decoder.skip_body();
            }
        }
        match self.after_batch.take() {
            Some(AfterBatch::Service { number, service }) => {
                self.run_service(number, service, connection)?
            }
            Some(AfterBatch::End(ending)) => return Err(ending),
            None => {}
        }
        Ok(has_more)
    }

    fn skip_unreadable(
        &mut self,
        unreadable: Unreadable,
        connection: &Connection,
    ) -> Result<(), Ending> {
        connection.report_unreadable(&unreadable);
        if unreadable.has_begun {
            Err(Ending::Aborted)
        } else if unreadable.error.is_damage() {
            Ok(())
        } else {
            Err(Ending::BrokerEnds(unreadable.refusal()))
        }
    }
}

impl Client {
    fn new(caller: Admitted, commands: Arc<Commands>, heartbeat: Duration, version: u16) -> Self {
        Self {
            decoder: Decoder::new(u32::MAX, caller.engine().piece_length()),
            encoder: Encoder {
                qmgr: Arc::clone(caller.engine().qmgr_name()),
                heartbeat,
                version,
            },
            caller,
            commands,
            batch: VecDeque::new(),
            after_batch: None,
            long_script: None,
            before_commit: 0..0,
        }
    }

    fn ending_of(&mut self, end: End<Ending>, input: &mut BytesMut) -> Ending {
        match end {
            End::Stopping => Ending::BrokerEnds(stopping_refusal()),
            End::ClosedByEngine(Some(refusal)) => Ending::BrokerEnds(refusal),
            End::ClosedByEngine(None) => Ending::Aborted,
            End::ClosedByPeer => self
                .decoder
                .decode_eof(input)
                .map_or_else(breach, |_| Ending::Lost),
            End::SocketFailed(_) => Ending::Lost,
            End::Silent(time) => presumed_dead("sent", time),
            End::NotReading(time) => presumed_dead("read", time),
            End::Protocol(ending) => ending,
        }
    }

    /// Returns whether more requests may be waiting in the input.
    fn decode_batch(&mut self, input: &mut BytesMut) -> bool {
        while self.batch.len() < MAX_BATCH {
            let piece = match self.decoder.decode(input) {
                Ok(Some(piece)) => piece,
                Ok(None) => return false,
                Err(error) => {
                    self.after_batch = Some(AfterBatch::End(breach(error)));
                    break;
                }
            };
            if self.long_script.is_some()
                && let Piece::Part(part) = &piece
            {
                self.add_to_script(part);
                break;
            }
            match translate(piece) {
                (number, Translated::Operation(operation)) => {
                    if let Operation::Commit { unit, .. } = operation {
                        self.before_commit =
                            self.first_of_last_calls_in(unit).unwrap_or(number)..number;
                    }
                    let is_last = ends_batch(&operation);
                    self.batch.push_back((number, operation));
                    if is_last {
                        break;
                    }
                }
                (number, Translated::Service(service)) => {
                    self.after_batch = Some(AfterBatch::Service { number, service });
                    break;
                }
            }
        }
        true
    }

    /// The first number in the run of the unit's calls with which the batch ends.
    fn first_of_last_calls_in(&self, unit: u64) -> Option<u64> {
        let calls = self.batch.iter().rev();
        let run =
            calls.take_while(|(number, operation)| *number != 0 && operation.unit() == Some(unit));
        run.last().map(|(number, _)| *number)
    }

    fn add_to_script(&mut self, part: &[u8]) {
        if let Some(script) = &mut self.long_script {
            script.text.extend_from_slice(part);
        }
        if let Some(script) = self
            .long_script
            .take_if(|script| script.text.len() == script.length)
        {
            self.after_batch = Some(AfterBatch::Service {
                number: script.number,
                service: Service::Command {
                    format: script.format,
                    first_line: script.first_line,
                    script: Body::Whole(script.text.into()),
                },
            });
        }
    }

    fn run_service(
        &mut self,
        number: u64,
        service: Service,
        connection: &mut Connection,
    ) -> Result<(), Ending> {
        match service {
            Service::Hello => Err(breach("a frame came that may only begin a connection")),
            Service::Goodbye => {
                if number != 0 {
                    connection.begin_call(number).map_err(Ending::ClientFault)?;
                }
                Err(Ending::Goodbye { number })
            }
            Service::Status => {
                let json = status::as_json(self.caller.clone());
                answer(connection, number, async move {
                    Ok(Reply::Output {
                        outcome: keelmq_protocol::Outcome::Done,
                        text: json.await?,
                    })
                })
            }
            Service::Route(address) => {
                let engine = Arc::clone(self.caller.engine());
                let routes = Arc::clone(&self.commands.routes);
                connection.begin_call(number).map_err(Ending::ClientFault)?;
                let trace =
                    engine.with_engine(|engine| engine.trace_for_client(connection.id(), &address));
                connection.answer_later(number, async move {
                    Ok(Reply::Traced(routes.complete(&engine, trace, 0).await))
                });
                Ok(())
            }
            Service::Command {
                format,
                first_line,
                script,
            } => {
                let script = match script {
                    Body::Whole(text) => Some(text),
                    Body::Long { length } if length > MAX_SCRIPT => {
                        self.decoder.skip_body();
                        None
                    }
                    Body::Long { length } => {
                        self.long_script = Some(LongScript {
                            number,
                            format,
                            first_line,
                            length: length as usize,
                            text: Vec::new(),
                        });
                        return Ok(());
                    }
                };
                answer(
                    connection,
                    number,
                    self.run_script(script, format, first_line),
                )
            }
        }
    }

    /// `script` is `None` if it was too long to read.
    fn run_script(
        &self,
        script: Option<Bytes>,
        format: OutputFormat,
        first_line: u32,
    ) -> impl Future<Output = Result<Reply, Refusal>> + use<> {
        let commands = Arc::clone(&self.commands);
        let caller = self.caller.clone();
        async move {
            let output = commands
                .run_script(caller.engine(), caller.peer(), script, format, first_line)
                .await?;
            Ok(Reply::Output {
                outcome: output.outcome(),
                text: output.into_text(),
            })
        }
    }
}

fn answer(
    connection: &mut Connection,
    number: u64,
    reply: impl Future<Output = Result<Reply, Refusal>> + Send + 'static,
) -> Result<(), Ending> {
    connection.begin_call(number).map_err(Ending::ClientFault)?;
    connection.answer_later(number, reply);
    Ok(())
}

/// An operation that can cause much work or output ends its batch, so that backpressure acts before the next.
fn ends_batch(operation: &Operation) -> bool {
    matches!(
        operation,
        Operation::BeginPut { .. }
            | Operation::PutPart(_)
            | Operation::Browse(_)
            | Operation::List { .. }
            | Operation::Cancel(_)
            | Operation::Redrive { .. }
    )
}
