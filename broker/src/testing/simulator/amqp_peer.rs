//! The client's end of one AMQP session, joined to the real bridge. It speaks in encoded frames.

use bytes::{Buf, BytesMut};
use keelmq_amqp::frame::{self, Layer, MAX_FRAME};
use keelmq_amqp::types::definitions::{Handle, Role};
use keelmq_amqp::types::messaging::{DeliveryState, Source, TargetArchetype};
use keelmq_amqp::types::performatives::{Attach, Begin, Disposition, Flow, Performative, Transfer};
use keelmq_protocol::{Continuity, Outbound, SessionId, Ticket};
use serde::Serialize;

use crate::engine::{ConnectionId, Engine, Operation, Peer};
use crate::frontend::amqp::bridge::{Bridge, Pause, Settings};

/// The payload of one frame. Long messages take several.
const PAYLOAD: usize = 50_000;
const WINDOW: u32 = 1 << 30;

pub struct AmqpPeer {
    pub connection: ConnectionId,
    pub bridge: Bridge,
    unsent: Outbound,
    next_delivery: u32,
}

impl AmqpPeer {
    pub fn connect(engine: &mut Engine, random: &mut fastrand::Rng) -> Self {
        let session = SessionId(random.u128(..).to_le_bytes());
        let ticket = Ticket {
            session,
            secret: [0; 16],
        };
        let (connection, _) = engine
            .connect(Peer::default(), ticket, None, &Continuity::None, 0)
            .unwrap();
        let settings = Settings {
            qmgr: engine.qmgr().name.into(),
            user: "".into(),
            client_id: "simulator".into(),
            session,
            max_frame: PAYLOAD as u32,
            piece_length: engine.piece_length(),
            is_qpid_jms: random.bool(),
        };
        let mut peer = Self {
            connection,
            bridge: Bridge::new(settings),
            unsent: Outbound::default(),
            next_delivery: 0,
        };
        peer.write(&Begin {
            remote_channel: None,
            next_outgoing_id: 0,
            incoming_window: WINDOW,
            outgoing_window: WINDOW,
            handle_max: Handle(9),
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        });
        peer
    }

    fn write(&mut self, performative: &impl Serialize) {
        frame::write(&mut self.unsent, Layer::Amqp, 0, performative, 0);
    }

    /// With a source the client receives, and with a target it sends. The link's name is its handle.
    pub fn attach(&mut self, handle: u32, source: Option<Source>, target: Option<TargetArchetype>) {
        self.write(&Attach {
            name: handle.to_string(),
            handle: Handle(handle),
            role: if source.is_some() {
                Role::Receiver
            } else {
                Role::Sender
            },
            snd_settle_mode: Default::default(),
            rcv_settle_mode: Default::default(),
            source: source.map(Box::new),
            target: target.map(Box::new),
            unsettled: None,
            incomplete_unsettled: false,
            initial_delivery_count: Some(0),
            max_message_size: None,
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        });
    }

    pub fn flow(&mut self, handle: u32, delivery_count: u32, credit: u32, drain: bool) {
        self.write(&Flow {
            next_incoming_id: None,
            incoming_window: WINDOW,
            next_outgoing_id: 0,
            outgoing_window: WINDOW,
            handle: Some(Handle(handle)),
            delivery_count: Some(delivery_count),
            link_credit: Some(credit),
            available: None,
            drain,
            echo: false,
            properties: None,
        });
    }

    /// Returns the delivery's id.
    pub fn transfer(&mut self, handle: u32, message: &[u8], state: Option<DeliveryState>) -> u32 {
        let mut parts = message.chunks(PAYLOAD).peekable();
        while let Some(part) = parts.next() {
            let transfer = Transfer {
                handle: Handle(handle),
                delivery_id: Some(self.next_delivery),
                delivery_tag: Some(Default::default()),
                message_format: Some(0),
                settled: None,
                more: parts.peek().is_some(),
                rcv_settle_mode: None,
                state: state.clone(),
                resume: false,
                aborted: false,
                batchable: false,
            };
            frame::write(&mut self.unsent, Layer::Amqp, 0, &transfer, part.len());
            self.unsent.push_bytes(part);
        }
        self.next_delivery += 1;
        self.next_delivery - 1
    }

    pub fn decide(&mut self, delivery: u32, state: DeliveryState, settled: bool) {
        self.write(&Disposition {
            role: Role::Receiver,
            first: delivery,
            last: None,
            settled,
            state: Some(state),
            batchable: false,
        });
    }

    /// Lets the bridge read all that was written, and returns what it then has for the engine.
    pub fn operations(&mut self) -> Vec<(u64, Operation)> {
        let mut input = BytesMut::from(self.unsent.copy_to_bytes(self.unsent.remaining()));
        while self.bridge.read(&mut input).unwrap() != Pause::NeedsInput {}
        self.bridge.context.calls.batch.drain(..).collect()
    }

    /// The frames that the bridge has written, each with its payload.
    pub fn frames(&mut self) -> Vec<(Performative, BytesMut)> {
        let mut out = Outbound::default();
        self.bridge.context.endpoint.swap_output(&mut out);
        let mut input = BytesMut::from(out.copy_to_bytes(out.remaining()));
        let mut frames = Vec::new();
        while let Some(mut frame) = frame::read(&mut input, Layer::Amqp, MAX_FRAME).unwrap() {
            let (performative, length) = keelmq_amqp::decode(&frame.body).unwrap();
            frames.push((performative, frame.body.split_off(length)));
        }
        frames
    }
}
