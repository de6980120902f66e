//! Puts: the one place that checks a message against every limit, and then stores it.

use std::sync::Arc;

use bytes::Bytes;
use keelmq_protocol::limits::MAX_BODY;
use keelmq_protocol::{Descriptor, MessageId, Persistence, PutOptions, PutTarget, Reason, Refusal, Request};

use super::handles::Path;
use super::{Call, ConnectionId, Engine};
use crate::journal::{Envelope, Id, MessageState, Place, Record, Standing};

/// Beyond this, non-persistent messages go to the log too.
const MAX_MEMORY: usize = 64 << 20;
/// A shorter body that stays in memory is copied, or it would keep its whole read buffer alive.
const COPY_BELOW: usize = 64 << 10;
/// Slots are 32 bits wide.
const MAX_MESSAGES: usize = 4_000_000_000;

#[derive(Debug)]
pub(super) struct Put {
    pub target: PutTarget,
    pub unit: Option<u64>,
    pub options: PutOptions,
    pub descriptor: Descriptor,
}

/// A put whose body is still arriving. Its message does not exist until the last part does.
#[derive(Debug)]
pub(super) struct LongPut {
    number: u64,
    put: Put,
    id: Id,
    length: u32,
    received: u32,
    chunks: u32,
}

enum Body {
    Inline(Bytes),
    Chunked { id: Id, length: u32 },
}

/// A put that passed every check.
struct Admitted {
    path: Path,
    persistent: bool,
}

impl Engine {
    pub(super) fn put(&mut self, call: Call, put: Put, body: Bytes) -> Result<(), Refusal> {
        let admitted = self.admit(call.connection, &put, body.len() as u64)?;
        self.store(call, put, admitted, Body::Inline(body));
        Ok(())
    }

    pub(super) fn start_long_put(
        &mut self,
        call: Call,
        request: Request,
        length: u32,
    ) -> Result<(), Refusal> {
        let Request::Put { target, unit, options, descriptor } = request else {
            return Err(Refusal::new(Reason::PROTOCOL_ERROR, "Only a put takes so long a body."));
        };
        let mut put = Put { target, unit, options, descriptor };
        // The chunks and their message must agree, even if DEFPSIST changes meanwhile.
        let Admitted { persistent, .. } = self.admit(call.connection, &put, length.into())?;
        put.options.persistence =
            if persistent { Persistence::Persistent } else { Persistence::NonPersistent };
        let id = self.state.take_ids(1);
        self.connection(call.connection).long_put =
            Some(LongPut { number: call.number, put, id, length, received: 0, chunks: 0 });
        Ok(())
    }

    /// Whether the body that the connection is sending is still wanted.
    pub fn expects_body(&self, connection: ConnectionId) -> bool {
        self.connections[&connection].long_put.is_some()
    }

    pub(super) fn continue_long_put(&mut self, connection: ConnectionId, part: Bytes) {
        let Some(mut long) = self.connection(connection).long_put.take() else { return };
        let chunk = Record::Chunk { message: long.id, index: long.chunks };
        long.chunks += 1;
        long.received += part.len() as u32;
        // The queue or the disk may have filled since the last part.
        let result = self.admit(connection, &long.put, long.length.into());
        let call = Call { connection, number: long.number };
        match result {
            Err(refusal) => {
                self.state.drop_long_body(long.id);
                self.answer(call, Err(refusal));
            }
            Ok(admitted) => {
                self.keep(connection, chunk, part, admitted.persistent);
                if long.received < long.length {
                    self.connection(connection).long_put = Some(long);
                    return;
                }
                self.store(call, long.put, admitted, Body::Chunked { id: long.id, length: long.length });
                self.answer(call, Ok(Some(keelmq_protocol::Response::Done {})));
            }
        }
    }

    pub(super) fn abandon_long_put(&mut self, connection: ConnectionId) {
        if let Some(long) = self.connection(connection).long_put.take() {
            self.state.drop_long_body(long.id);
        }
    }

    fn admit(&mut self, connection: ConnectionId, put: &Put, length: u64) -> Result<Admitted, Refusal> {
        let admitted = self.check_put(connection, put, length);
        admitted.inspect_err(|refusal| self.spoil_unit(connection, put.unit, refusal))
    }

    fn check_put(&mut self, connection: ConnectionId, put: &Put, length: u64) -> Result<Admitted, Refusal> {
        let path = match &put.target {
            PutTarget::Address(address) => self.path_from(self.look_up(connection, address)?)?,
            PutTarget::Handle { handle, after } => {
                let handle = self.handle_of(connection, *handle)?;
                if let Some(after) = after.filter(|after| *after != handle.last_stored) {
                    let text = format!(
                        "This put follows request {after}, which was not stored. Send both again, in order."
                    );
                    return Err(Refusal::new(Reason::PREDECESSOR_REFUSED, text));
                }
                handle.path
            }
        };
        put.options.check()?;
        put.descriptor.check()?;
        self.check_limits(path, length)?;
        let (first, queue) = (&self.state.catalog[path.first()], &self.state.catalog[path.queue]);
        let persistent = match put.options.persistence {
            Persistence::Default => !queue.rules.temporary,
            Persistence::Persistent => true,
            Persistence::NonPersistent => false,
            Persistence::AsQueue => first.rules.default_persistent,
        };
        if persistent && queue.rules.temporary {
            let text = format!(
                "{queue} is temporary, and cannot keep a persistent message. Send it as non-persistent, or use a permanent queue."
            );
            return Err(Refusal::new(Reason::PERSISTENT_NOT_ALLOWED, text));
        }
        if self.disk_full && (persistent || !self.fits_in_memory(length as usize)) {
            let text = format!(
                "The broker's disk is full, so {queue} takes no more. Gets still work: drain some queues or free space, and puts resume."
            );
            return Err(Refusal::new(Reason::Q_SPACE_NOT_AVAILABLE, text));
        }
        put.unit.map_or(Ok(()), |unit| self.check_room_in_unit(connection, unit))?;
        Ok(Admitted { path, persistent })
    }

    fn check_limits(&mut self, path: Path, length: u64) -> Result<(), Refusal> {
        let catalog = &self.state.catalog;
        if let Some(inhibited) =
            path.objects().map(|object| &catalog[object]).find(|object| !object.rules.put)
        {
            let text =
                format!("{inhibited} has PUT(DISABLED). Allow puts with ALTER {inhibited} PUT(ENABLED).");
            return Err(Refusal::new(Reason::PUT_INHIBITED, text));
        }
        let queue = &catalog[path.queue];
        for (object, reason) in
            [(queue, Reason::MSG_TOO_BIG_FOR_Q), (catalog.qmgr(), Reason::MSG_TOO_BIG_FOR_Q_MGR)]
        {
            if length > object.rules.max_length {
                let remedy = match length > MAX_BODY.into() {
                    true => format!("No queue takes more than {MAX_BODY}: split it, or send its location"),
                    false => format!("Send less, or raise it with ALTER {object} MAXMSGL({length})"),
                };
                let text = format!(
                    "The body has {length} bytes, and {object} has MAXMSGL({}). {remedy}.",
                    object.rules.max_length
                );
                return Err(Refusal::new(reason, text));
            }
        }
        let stored = self.state.queue(path.queue);
        if stored.depth >= queue.rules.max_depth {
            self.depends_on = stored.changed_at;
            let text = format!(
                "{queue} holds {} messages, and has MAXDEPTH({}). Try again later, add consumers, or raise it with ALTER {queue} MAXDEPTH(n).",
                stored.depth, queue.rules.max_depth
            );
            return Err(Refusal::new(Reason::Q_FULL, text));
        }
        if self.state.messages.len() >= MAX_MESSAGES {
            let text = format!(
                "The queue manager holds {MAX_MESSAGES} messages, which is its limit. Drain some queues."
            );
            return Err(Refusal::new(Reason::Q_SPACE_NOT_AVAILABLE, text));
        }
        Ok(())
    }

    fn store(&mut self, call: Call, put: Put, Admitted { path, persistent }: Admitted, body: Body) {
        let (first, queue) = (self.state.catalog[path.first()].rules, self.state.catalog[path.queue].rules);
        let priority = put.options.priority.unwrap_or(first.default_priority);
        let (id, body, chunked_length) = match body {
            Body::Inline(body) => (self.state.take_ids(1), body, None),
            Body::Chunked { id, length } => (id, Bytes::new(), Some(length)),
        };
        let (standing, sequence) = match put.unit {
            Some(unit) => {
                let (unit, ordinal) = self.enlist_put(call.connection, unit, persistent);
                (Standing::PutIn(unit), ordinal.into())
            }
            None => (Standing::Queued, self.state.take_ids(1).0),
        };
        let connection = &self.connections[&call.connection];
        let state = MessageState {
            id,
            queue: path.queue,
            message_id: MessageId::new(connection.session, call.number),
            persistent,
            priority,
            place: Place::new(if queue.fifo { queue.default_priority } else { priority }, sequence),
            standing,
            backout_count: 0,
            expires_at: put.options.expiry_ms.map(|ms| self.now.wall.saturating_add(ms.saturating_mul(1000))),
            chunked_length,
        };
        let envelope = Envelope::new(self.now.wall, Arc::clone(&connection.peer.user), put.descriptor);
        self.keep(call.connection, Record::Message { state, envelope }, body, persistent);

        // Inside a unit of work the answer promises nothing: the commit's does.
        self.depends_on = match standing {
            Standing::Queued if persistent => self.tail.end(),
            _ => path
                .objects()
                .filter_map(|object| self.state.catalog[object].logged)
                .map(|extent| extent.end())
                .max()
                .unwrap_or_default(),
        };
        if let PutTarget::Handle { handle, .. } = put.target {
            let handle = self.handle_of(call.connection, handle).expect("the put was admitted");
            handle.last_stored = call.number;
            if !std::mem::replace(&mut handle.produces, true) {
                self.activity_of(path.queue).producing_handles += 1;
            }
        }
    }

    fn fits_in_memory(&self, length: usize) -> bool {
        self.state.usage.memory + length <= MAX_MEMORY
    }

    fn keep(&mut self, connection: ConnectionId, record: Record, body: Bytes, persistent: bool) {
        if persistent || !self.fits_in_memory(body.len()) {
            self.connection(connection).logged_a_body = true;
            self.log_behind(record, body);
        } else {
            let body = if body.len() < COPY_BELOW { Bytes::copy_from_slice(&body) } else { body };
            self.apply_unlogged(record, body);
        }
    }
}
