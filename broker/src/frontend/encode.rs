//! What a protocol of frames must provide to send the engine's events.

use bytes::{Buf, Bytes};
use keelmq_protocol::Outbound;

use super::socket_loop::WRITE_SIZE;
use crate::engine::{Event, Outgoing};
use crate::journal::Envelope;
use crate::server::connection::Connection;
use crate::server::outbox::{Item, Unreadable};

/// Turns the events of one connection into frames.
pub trait Encode {
    /// Adds the frame for a reply or a signal. Other events add nothing.
    fn push_event(&self, event: Event, out: &mut Outbound);

    /// Adds the frame that carries a message, up to its body.
    fn push_message_start(&self, message: &Outgoing, envelope: Envelope, out: &mut Outbound);

    /// Adds that frame and the start of its body. The caller adds any further chunks.
    fn push_message(
        &self,
        message: &Outgoing,
        envelope: Envelope,
        body: Bytes,
        out: &mut Outbound,
    ) {
        self.push_message_start(message, envelope, out);
        // A browse without bodies has a length of 0, although its record holds the body.
        if message.length > 0 {
            out.push_part(body);
        }
    }

    /// Encodes what the connection has, up to one write.
    fn fill(&self, connection: &mut Connection, out: &mut Outbound) -> Result<(), Box<Unreadable>> {
        while out.remaining() < WRITE_SIZE {
            match connection.next_item()? {
                Some(Item::Event(event)) => self.push_event(event, out),
                Some(Item::Message {
                    message,
                    envelope,
                    body,
                }) => self.push_message(&message, envelope, body, out),
                Some(Item::Part(part)) => out.push_part(part),
                None => break,
            }
        }
        Ok(())
    }
}
