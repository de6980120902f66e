//! What a protocol of frames must provide to send the engine's events.

use bytes::Buf;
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

    fn push_item(&self, item: Item, out: &mut Outbound) {
        match item {
            Item::Event(event) => self.push_event(event, out),
            Item::Message {
                message,
                envelope,
                body,
            } => {
                self.push_message_start(&message, *envelope, out);
                // A browse without bodies has a length of 0, although its record holds the body.
                if message.length > 0 {
                    out.push_part(body);
                }
            }
            Item::Part(part) => out.push_part(part),
        }
    }

    /// Encodes what the connection has, up to one write.
    fn fill(&self, connection: &mut Connection, out: &mut Outbound) -> Result<(), Box<Unreadable>> {
        while out.remaining() < WRITE_SIZE
            && let Some(item) = connection.next_item()?
        {
            self.push_item(item, out);
        }
        Ok(())
    }
}
