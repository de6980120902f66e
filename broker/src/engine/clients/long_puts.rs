//! Puts whose bodies arrive in parts. Each part is checked and logged as it comes, and the last one makes the message.

use bytes::Bytes;

use super::puts::{Admission, Admitted, Stage};
use super::usage::Usage;
use super::{Answer, Connection, Services, send_answer};
use crate::engine::api::{Call, Put};
use crate::engine::messaging::placement::Body;
use crate::engine::store::Store;
use crate::ids::Id;
use crate::journal::Record;

/// A put whose body is still arriving. Its message does not exist until the last part does.
#[derive(Debug)]
pub(super) struct LongPut {
    number: u64,
    pub put: Put,
    /// As it was decided at the start: the chunks and their message must agree, whatever changes meanwhile.
    persistent: bool,
    pub body: Id,
    length: u32,
    received: u32,
    chunks: u32,
}

/// The parts so far of a body whose length is not yet known.
#[derive(Debug)]
pub(super) struct Stream {
    /// As in [`LongPut`].
    persistent: bool,
    body: Id,
    length: u32,
    chunks: u32,
}

impl Connection {
    pub(super) fn begin_long_put(
        &mut self,
        services: &mut Services,
        usage: &mut Usage,
        number: u64,
        put: Put,
        length: u32,
    ) -> Answer {
        match self.admit(services, number, &put, length.into(), Stage::First)? {
            Admission::New(Admitted { persistent, .. }) => {
                self.long_put = Some(LongPut {
                    number,
                    put,
                    persistent,
                    body: services.store.new_id(),
                    length,
                    received: 0,
                    chunks: 0,
                });
                Ok(None)
            }
            Admission::Stored(reply) => Ok(Some(self.confirm_earlier(
                services.store,
                usage,
                number,
                &put,
                reply,
            ))),
        }
    }

    /// The parts of a put that was refused or answered are ignored.
    pub(super) fn continue_long_put(
        &mut self,
        services: &mut Services,
        usage: &mut Usage,
        part: Bytes,
    ) {
        let Some(long) = self.long_put.take() else {
            return;
        };
        let call = Call {
            connection: self.id,
            number: long.number,
        };
        let body = long.body;
        let answer = self.add_part(services, usage, long, part);
        if self.long_put.is_none() {
            services.store.drop_body_if_unused(body);
        }
        send_answer(services.store, call, answer);
    }

    fn add_part(
        &mut self,
        services: &mut Services,
        usage: &mut Usage,
        mut long: LongPut,
        part: Bytes,
    ) -> Answer {
        // The queue or the disk may have filled since the last part.
        let stage = Stage::Part {
            persistent: long.persistent,
        };
        let admitted =
            match self.admit(services, long.number, &long.put, long.length.into(), stage)? {
                Admission::New(admitted) => admitted,
                Admission::Stored(reply) => {
                    return Ok(Some(self.confirm_earlier(
                        services.store,
                        usage,
                        long.number,
                        &long.put,
                        reply,
                    )));
                }
            };
        let chunk = Record::Chunk {
            body: long.body,
            index: long.chunks,
        };
        long.chunks += 1;
        long.received += part.len() as u32;
        services
            .store
            .record_with_body(chunk, part, long.persistent);
        if long.received < long.length {
            self.long_put = Some(long);
            return Ok(None);
        }
        let body = Body::Chunked {
            id: long.body,
            length: long.length,
        };
        Ok(Some(self.store(
            services.store,
            usage,
            long.number,
            long.put,
            admitted,
            body,
        )))
    }

    pub(super) fn add_to_stream(
        &mut self,
        services: &mut Services,
        number: u32,
        put: &Put,
        part: Bytes,
    ) {
        let stream = match self.streams.get(&number) {
            Some(Ok(stream)) => Some(stream),
            Some(Err(_)) => return,
            None => None,
        };
        let length = stream.map_or(0, |stream| u64::from(stream.length)) + part.len() as u64;
        let stage = stream.map_or(Stage::First, |stream| Stage::Part {
            persistent: stream.persistent,
        });
        // Only the whole message can be a duplicate, because an id may lapse while the parts arrive.
        let mut put = put.clone();
        put.options.dedup_id = None;
        let persistent = match self.check_put(services, 0, &put, length, stage) {
            Ok(Admission::New(admitted)) => admitted.persistent,
            Ok(Admission::Stored(_)) => unreachable!("it has no deduplication id"),
            Err(why) => {
                self.abort_stream(services.store, number);
                self.streams.insert(number, Err(why));
                return;
            }
        };
        let new = || {
            Ok(Stream {
                persistent,
                body: services.store.new_id(),
                length: 0,
                chunks: 0,
            })
        };
        if let Ok(stream) = self.streams.entry(number).or_insert_with(new) {
            let chunk = Record::Chunk {
                body: stream.body,
                index: stream.chunks,
            };
            stream.chunks += 1;
            stream.length = length as u32;
            services.store.record_with_body(chunk, part, persistent);
        }
    }

    pub(super) fn end_stream(
        &mut self,
        services: &mut Services,
        usage: &mut Usage,
        number: u64,
        stream: u32,
        put: Put,
    ) -> Answer {
        let stream = self
            .streams
            .remove(&stream)
            .expect("its last part was just added");
        if let (Err(why), Some(unit)) = (&stream, put.unit) {
            self.units.note_refusal(services.store, unit, why);
        }
        let Stream {
            persistent,
            body,
            length,
            ..
        } = stream?;
        let admission = self.admit(
            services,
            number,
            &put,
            length.into(),
            Stage::Part { persistent },
        );
        let store = &mut *services.store;
        let answer = admission.map(|admission| match admission {
            Admission::New(admitted) => self.store(
                store,
                usage,
                number,
                put,
                admitted,
                Body::Chunked { id: body, length },
            ),
            Admission::Stored(reply) => self.confirm_earlier(store, usage, number, &put, reply),
        });
        store.drop_body_if_unused(body);
        answer.map(Some)
    }

    pub(super) fn abort_stream(&mut self, store: &mut Store, number: u32) {
        if let Some(Ok(stream)) = self.streams.remove(&number) {
            store.drop_body_if_unused(stream.body);
        }
    }
}
