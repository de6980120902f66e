//! A client's put: which queue it reaches, whether it is persistent, and long bodies in parts.

use std::sync::Arc;

use bytes::Bytes;
use keelmq_protocol::{
    Descriptor, MessageId, Persistence, PutOptions, PutTarget, Reason, Refusal, Request, Response,
};

use super::admission::{Body, NewMessage};
use super::routing::Route;
use super::{Call, ConnectionId, Engine};
use crate::journal::{Envelope, Header, Id, Record, Transit};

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
    /// As it was decided at the start: the chunks and their message must agree, whatever changes meanwhile.
    persistent: bool,
    id: Id,
    length: u32,
    received: u32,
    chunks: u32,
}

/// A put that passed every check.
struct Admitted {
    route: Route,
    persistent: bool,
}

impl Engine {
    pub(super) fn put(&mut self, call: Call, put: Put, body: Bytes) -> Result<(), Refusal> {
        let admitted = self.admit(call.connection, &put, body.len() as u64, None)?;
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
        let put = Put { target, unit, options, descriptor };
        let Admitted { persistent, .. } = self.admit(call.connection, &put, length.into(), None)?;
        let id = self.state.take_ids(1);
        self.connection(call.connection).long_put =
            Some(LongPut { number: call.number, put, persistent, id, length, received: 0, chunks: 0 });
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
        let call = Call { connection, number: long.number };
        // The queue or the disk may have filled since the last part.
        match self.admit(connection, &long.put, long.length.into(), Some(long.persistent)) {
            Err(refusal) => {
                self.state.drop_long_body(long.id);
                self.answer(call, Err(refusal));
            }
            Ok(admitted) => {
                self.keep(chunk, part, admitted.persistent);
                if long.received < long.length {
                    self.connection(connection).long_put = Some(long);
                    return;
                }
                self.store(call, long.put, admitted, Body::Chunked { id: long.id, length: long.length });
                self.answer(call, Ok(Some(Response::Done {})));
            }
        }
    }

    pub(super) fn abandon_long_put(&mut self, connection: ConnectionId) {
        if let Some(long) = self.connection(connection).long_put.take() {
            self.state.drop_long_body(long.id);
        }
    }

    fn admit(
        &mut self,
        connection: ConnectionId,
        put: &Put,
        length: u64,
        persistent: Option<bool>,
    ) -> Result<Admitted, Refusal> {
        let admitted = self.check_put(connection, put, length, persistent);
        admitted.inspect_err(|refusal| self.spoil_unit(connection, put.unit, refusal))
    }

    fn check_put(
        &mut self,
        connection: ConnectionId,
        put: &Put,
        length: u64,
        persistent: Option<bool>,
    ) -> Result<Admitted, Refusal> {
        let route = match &put.target {
            PutTarget::Address(address) => {
                self.resolve(address, self.connections[&connection].peer.administers)?
            }
            PutTarget::Handle { handle, after } => {
                let handle = self.handle_of(connection, *handle)?;
                if let Some(after) = after.filter(|after| *after != handle.last_stored) {
                    let text = format!(
                        "This put follows request {after}, which was not stored. To go on, resume the producer and send again from that one."
                    );
                    return Err(Refusal::new(Reason::PREDECESSOR_REFUSED, text));
                }
                handle.route.clone()
            }
        };
        put.options.check()?;
        put.descriptor.check()?;
        self.check_client_channel(connection, length)?;
        let persistent = persistent.unwrap_or(match put.options.persistence {
            Persistence::Default => !self.state.catalog[route.path.queue].rules.temporary,
            Persistence::Persistent => true,
            Persistence::NonPersistent => false,
            Persistence::AsQueue => self.state.catalog[route.path.first()].rules.default_persistent,
        });
        self.check_queue(&route, length, persistent).inspect_err(|refusal| {
            if refusal.reason == Reason::Q_FULL {
                self.depends_on = self.state.queue(route.path.queue).changed_at;
            }
        })?;
        self.check_disk(persistent, length)?;
        put.unit.map_or(Ok(()), |unit| self.check_room_in_unit(connection, unit))?;
        Ok(Admitted { route, persistent })
    }

    fn store(
        &mut self,
        call: Call,
        put: Put,
        Admitted { route: Route { path, onward }, persistent }: Admitted,
        body: Body,
    ) {
        let unit = put.unit.map(|unit| self.enlist_put(call.connection, unit, persistent));
        let connection = &self.connections[&call.connection];
        let may_lighten = put.options.persistence == Persistence::Default;
        self.store_message(NewMessage {
            queue: path.queue,
            message_id: MessageId::new(connection.session, call.number),
            persistent,
            priority: put.options.priority.unwrap_or(self.state.catalog[path.first()].rules.default_priority),
            expires_at: put.options.expiry_ms.map(|ms| self.now.wall.saturating_add(ms.saturating_mul(1000))),
            header: onward.map(|destination| Header::Transit(Transit { destination, hops: 0, may_lighten })),
            envelope: Envelope::new(self.now.wall, Arc::clone(&connection.peer.user), put.descriptor),
            body,
            unit,
        });

        // Inside a unit of work the answer promises nothing: the commit's does.
        let definitions = path.objects().filter_map(|object| self.state.catalog[object].logged);
        self.depends_on = match unit {
            None if persistent => self.tail.end(),
            _ => definitions.map(|extent| extent.end()).max().unwrap_or_default(),
        };
        if let PutTarget::Handle { handle, .. } = put.target {
            let handle = self.handle_of(call.connection, handle).expect("the put was admitted");
            handle.last_stored = call.number;
            if !std::mem::replace(&mut handle.produces, true) {
                self.activity_of(path.queue).producing_handles += 1;
            }
        }
    }
}
