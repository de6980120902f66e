//! Does a server's part for an engine that has none: it submits frames, and fetches messages.

use keelmq_protocol::{Piece, Reason, Refusal, Request};

use crate::engine::{Call, ConnectionId, Engine, Event, Logged, Reply, Source};
use crate::fetch::Fetched;
use crate::frontend::native::translate::{Translated, translate};
use crate::server::outbox::Item;

/// Requests that only a server can answer, such as MQSC, are refused. The error ends the connection.
pub fn submit(
    engine: &mut Engine,
    connection: ConnectionId,
    piece: Piece<Request>,
) -> Result<(), Refusal> {
    let (number, translated) = translate(piece);
    let call = Call { connection, number };
    match translated {
        Translated::Operation(operation) => engine.submit(call, operation),
        Translated::Service(_) => {
            engine.begin_call(call)?;
            let refusal = Refusal::new(
                Reason::PROTOCOL_ERROR,
                "Only a server answers this request.",
            );
            engine.reply_when_synced(call, Reply::Refused(refusal));
            Ok(())
        }
    }
}

/// What an outbox makes of an event. None means that `read` has found a record gone.
pub fn items_of(
    event: Event,
    mut read: impl FnMut(&Logged) -> Option<Fetched>,
) -> Option<Vec<Item>> {
    let Event::Message(message) = event else {
        return Some(vec![Item::Event(event)]);
    };
    let (envelope, mut body) = match &message.content {
        Source::Memory(content) => (Box::new(content.envelope.clone()), content.body.clone()),
        Source::Log(logged) => read(logged)?.into_message(),
    };
    if !message.is_wanted(&envelope) {
        return Some(Vec::new());
    }
    let mut parts = Vec::new();
    for (index, chunk) in message.chunks.iter().enumerate() {
        let part = match chunk {
            Source::Memory(bytes) => bytes.clone(),
            Source::Log(logged) => read(logged)?.body,
        };
        if index == 0 {
            body = part;
        } else {
            parts.push(Item::Part(part));
        }
    }
    parts.insert(
        0,
        Item::Message {
            message,
            envelope,
            body,
        },
    );
    Some(parts)
}
