//! The connections of the channel. Bytes arrive late and in any pieces, and each end learns of a break
//! in its own time, so an old connection's frames can arrive after a new one's.

use bytes::{Bytes, BytesMut};
use keelmq_protocol::{ChannelFrame, Decoder, Piece, Reason, Refusal};
use keelmq_storage::SegmentSize;
use tokio_util::codec::Decoder as _;

use super::{Profile, World};
use crate::engine::{ChannelInput, ConnectionId, Peer, Signal};
use crate::frontend::channel::translate::translate;

struct End {
    /// None before the receiver has answered, and after either has finished.
    session: Option<ConnectionId>,
    is_gone: bool,
    on_its_way: BytesMut,
    arrived: BytesMut,
    decoder: Decoder<ChannelFrame>,
    /// A frame that waits for room in the log, and whether the engine has yet to say that there is some.
    waiting: Option<Piece<ChannelFrame>>,
    is_paused: bool,
}

struct Wire {
    ends: [End; 2],
    is_cut: bool,
}

#[derive(Default)]
pub struct Network(Vec<Wire>);

impl Network {
    pub fn call(&mut self, session: ConnectionId) {
        let decoder = || Decoder::new(u32::MAX, SegmentSize::MIN.max_body() as usize);
        let end = |session| End {
            session,
            is_gone: false,
            on_its_way: BytesMut::new(),
            arrived: BytesMut::new(),
            decoder: decoder(),
            waiting: None,
            is_paused: false,
        };
        self.0.push(Wire {
            ends: [end(Some(session)), end(None)],
            is_cut: false,
        });
    }

    pub fn send(&mut self, side: usize, session: ConnectionId, bytes: Bytes, is_last: bool) {
        let Some(wire) = self
            .0
            .iter_mut()
            .find(|wire| wire.ends[side].session == Some(session))
        else {
            return;
        };
        if !wire.is_cut {
            wire.ends[1 - side].on_its_way.extend_from_slice(&bytes);
        }
        if is_last {
            wire.finish(side);
        }
    }

    pub fn resume(&mut self, side: usize, session: ConnectionId) {
        for end in self.0.iter_mut().map(|wire| &mut wire.ends[side]) {
            end.is_paused &= end.session != Some(session);
        }
    }

    pub fn lose_node(&mut self, side: usize) {
        self.0.iter_mut().for_each(|wire| wire.finish(side));
    }
}

impl Wire {
    fn finish(&mut self, side: usize) {
        (
            self.ends[side].session,
            self.ends[side].is_gone,
            self.is_cut,
        ) = (None, true, true);
    }
}

fn broken() -> Refusal {
    Refusal::new(Reason::CONNECTION_BROKEN, "The link broke.")
}

impl World {
    /// Either some of what is on its way is lost, or the sender alone gives the connection up.
    pub fn break_link(&mut self) {
        let Some(wire) = self.network.0.last_mut() else {
            return;
        };
        self.reached.broken_links += 1;
        wire.is_cut = true;
        match wire.ends[0].session.filter(|_| self.random.bool()) {
            Some(session) => self.with_engine(0, |engine| {
                engine.lose_channel_connection(session, broken())
            }),
            None => wire.ends.iter_mut().for_each(|end| {
                end.on_its_way
                    .truncate(self.random.usize(..=end.on_its_way.len()))
            }),
        }
    }

    pub fn move_bytes(&mut self, side: usize) {
        self.network
            .0
            .retain(|wire| wire.ends.iter().any(|end| !end.is_gone));
        let Some(newest) = self.network.0.len().checked_sub(1) else {
            return;
        };
        let index = if self.random.u8(..12) == 0 {
            self.random.usize(..=newest)
        } else {
            newest
        };
        let wire = &mut self.network.0[index];
        let end = &mut wire.ends[side];
        if end.is_paused && !end.is_gone {
            return;
        }
        if wire.is_cut && end.on_its_way.is_empty() {
            let session = end.session;
            wire.finish(side);
            return session.into_iter().for_each(|session| {
                self.with_engine(side, |engine| {
                    engine.lose_channel_connection(session, broken())
                })
            });
        }
        let count = end.on_its_way.len().min(1 << self.random.u8(5..20));
        end.arrived
            .extend_from_slice(&end.on_its_way.split_to(count));
        loop {
            let end = &mut self.network.0[index].ends[side];
            let piece = end
                .waiting
                .take()
                .or_else(|| end.decoder.decode(&mut end.arrived).unwrap());
            let Some(piece) = piece.filter(|_| !end.is_gone) else {
                return;
            };
            match (end.session, piece) {
                (Some(session), piece)
                    if !self.nodes[side].engine.ask_for_room_or_pause(session, 0) =>
                {
                    end.waiting = Some(piece);
                    end.is_paused = true;
                    return;
                }
                (Some(session), piece) => {
                    if let Some(input) = translate(piece) {
                        self.with_engine(side, |engine| engine.handle_channel(session, input));
                    }
                }
                (None, piece) => {
                    let Some(ChannelInput::Signal(Signal::Join(join))) = translate(piece) else {
                        panic!("a call begins with another frame than Join");
                    };
                    let engine = &mut self.nodes[side].engine;
                    match engine.answer_call(&join, "the sender".into(), Peer::default()) {
                        Ok(Some(session)) => end.session = Some(session),
                        answer => {
                            assert!(
                                self.profile == Profile::OddDefinitions,
                                "a call is not taken: {answer:?}"
                            );
                            self.network.0[index].finish(side);
                        }
                    }
                }
            }
        }
    }
}
