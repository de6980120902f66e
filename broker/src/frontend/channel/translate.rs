//! From another broker's frames to the engine's inputs, and from its events to frames. It uses no socket.

use std::sync::Arc;

use bytes::Bytes;
use keelmq_protocol::{ChannelFrame, MAGIC, Outbound, Piece, VERSION, VERSION_2};

use crate::engine::{ChannelInput, Event, Incoming, Join, Outgoing, Purpose, Signal, Transfer};
use crate::frontend::encode::Encode;
use crate::journal::Envelope;

/// Returns `None` for a heartbeat, which only the socket's task needs.
pub fn translate(piece: Piece<ChannelFrame>) -> Option<ChannelInput> {
    match piece {
        Piece::Whole { frame, body, .. } => {
            translate_frame(frame, |message| ChannelInput::Message { message, body })
        }
        Piece::Start { frame, length, .. } => translate_frame(frame, |message| {
            ChannelInput::BeginMessage { message, length }
        }),
        Piece::Part(part) => Some(ChannelInput::Part(part)),
    }
}

/// The decoder allows a body only on a message.
fn translate_frame(
    frame: ChannelFrame,
    with_body: impl FnOnce(Incoming) -> ChannelInput,
) -> Option<ChannelInput> {
    let signal = match frame {
        ChannelFrame::Heartbeat {} => return None,
        ChannelFrame::Message {
            number,
            batch,
            sent_at,
            hops,
            may_drop_persistence,
            stamp,
            descriptor,
        } => {
            let transfer = Transfer {
                number,
                batch,
                sent_at,
                hops,
                may_drop_persistence,
            };
            return Some(with_body(Incoming {
                transfer,
                stamp,
                descriptor,
            }));
        }
        ChannelFrame::Join {
            channel,
            qmgr,
            intent,
            max_version,
            ..
        } => Signal::Join(Join {
            channel,
            qmgr,
            intent,
            version: max_version.min(VERSION_2),
        }),
        ChannelFrame::Version { version } => Signal::Version(version),
        ChannelFrame::Terms { qmgr, terms } => Signal::Terms { qmgr, terms },
        ChannelFrame::Position {
            identity,
            number,
            batch,
            was_reset,
        } => Signal::Position {
            identity,
            number,
            batch,
            was_reset,
        },
        ChannelFrame::Reset { number, batch } => Signal::Reset { number, batch },
        ChannelFrame::EndBatch {} => Signal::EndBatch,
        ChannelFrame::Confirm { count, number } => Signal::Confirm { count, number },
        ChannelFrame::Halt { obstacle } => Signal::Halt(obstacle),
        ChannelFrame::Rewound {} => Signal::Rewound,
        ChannelFrame::Obstructed { obstacle } => Signal::Stalled(obstacle),
        ChannelFrame::Goodbye {} => Signal::Goodbye,
        ChannelFrame::Refused { refusal } => Signal::Refused(refusal),
        ChannelFrame::Trace { id, address, hops } => Signal::Trace { id, address, hops },
        ChannelFrame::Traced { id, steps } => Signal::Traced { id, steps },
    };
    Some(ChannelInput::Signal(signal))
}

/// Adds the frame that carries a signal.
pub fn push_signal(signal: Signal, out: &mut Outbound) {
    out.push(0, &frame_of(signal), Bytes::new());
}

pub fn frame_of(signal: Signal) -> ChannelFrame {
    match signal {
        Signal::Version(version) => ChannelFrame::Version { version },
        Signal::Join(Join {
            channel,
            qmgr,
            intent,
            version,
        }) => ChannelFrame::Join {
            magic: MAGIC,
            min_version: VERSION,
            max_version: version,
            channel,
            qmgr,
            intent,
        },
        Signal::Terms { qmgr, terms } => ChannelFrame::Terms { qmgr, terms },
        Signal::Position {
            identity,
            number,
            batch,
            was_reset,
        } => ChannelFrame::Position {
            identity,
            number,
            batch,
            was_reset,
        },
        Signal::Reset { number, batch } => ChannelFrame::Reset { number, batch },
        Signal::EndBatch => ChannelFrame::EndBatch {},
        Signal::Confirm { count, number } => ChannelFrame::Confirm { count, number },
        Signal::Halt(obstacle) => ChannelFrame::Halt { obstacle },
        Signal::Rewound => ChannelFrame::Rewound {},
        Signal::Stalled(obstacle) => ChannelFrame::Obstructed { obstacle },
        Signal::Goodbye => ChannelFrame::Goodbye {},
        Signal::Refused(refusal) => ChannelFrame::Refused { refusal },
        Signal::Trace { id, address, hops } => ChannelFrame::Trace { id, address, hops },
        Signal::Traced { id, steps } => ChannelFrame::Traced { id, steps },
    }
}

/// Encodes the events of one connection of a channel.
#[derive(Debug)]
pub struct Encoder {
    /// This broker's name.
    pub qmgr: Arc<str>,
}

impl Encode for Encoder {
    fn push_event(&self, event: Event, out: &mut Outbound) {
        if let Event::Signal(signal) = event {
            push_signal(*signal, out);
        }
    }

    fn push_message_start(&self, message: &Outgoing, envelope: Envelope, out: &mut Outbound) {
        let Purpose::Transfer(transfer) = message.purpose else {
            unreachable!("a channel has no readers");
        };
        let (stamp, descriptor) = message.describe(envelope, &self.qmgr);
        let frame = ChannelFrame::Message {
            number: transfer.number,
            batch: transfer.batch,
            sent_at: transfer.sent_at,
            hops: transfer.hops,
            may_drop_persistence: transfer.may_drop_persistence,
            stamp: Box::new(stamp),
            descriptor: Box::new(descriptor),
        };
        out.push_start(0, &frame, message.length as usize);
    }
}
