//! The checks that every message passes: a put, a channel's, a dead letter, a replay and the broker's own.
//!
//! Invariant: a message is stored only on a [`Target`], which only [`check_destination`] makes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use keelmq_protocol::limits::MAX_BODY;
use keelmq_protocol::{MessageId, Reason, Refusal};

use crate::engine::catalog::Catalog;
use crate::engine::routing::Route;
use crate::engine::store::Store;
use crate::ids::{ChannelId, Id, QueueId, UnitId};
use crate::journal::{
    Counts, Envelope, Header, MessageState, QueuePosition, Record, Standing, Transit,
};
use crate::objects::{COMMAND_QUEUE, Object};

/// A local queue that may hold the message that it was checked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Target(QueueId);

impl Target {
    pub fn queue(self) -> QueueId {
        self.0
    }
}

/// What the checks need to know of a message.
#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    /// Of the body alone.
    pub length: u64,
    pub persistent: bool,
    /// Whether a temporary queue may take it as non-persistent.
    pub may_drop_persistence: bool,
    /// The channels that it has crossed.
    pub hops: u8,
}

impl Candidate {
    pub fn new(length: u64, persistent: bool) -> Self {
        Self {
            length,
            persistent,
            may_drop_persistence: false,
            hops: 0,
        }
    }

    pub fn dropping_persistence_if_needed(self) -> Self {
        Self {
            may_drop_persistence: true,
            ..self
        }
    }
}

/// Where a message goes, and as what.
#[derive(Debug, Clone)]
pub struct Placement {
    pub target: Target,
    pub header: Option<Header>,
    pub persistent: bool,
    /// The lowest CAPEXPRY on its route.
    pub expiry_cap: Option<Duration>,
    /// Where the copy for the queue's STREAMQ goes, or why the put goes on without one.
    pub stream: Option<Box<Result<Placement, Refusal>>>,
}

impl Placement {
    pub fn with_header(self, header: Header) -> Self {
        Self {
            header: Some(header),
            ..self
        }
    }
}

#[derive(Clone)]
pub enum Body {
    Inline(Bytes),
    /// It is stored already, as chunks under this id.
    Chunked {
        id: Id,
        length: u32,
    },
}

/// A message's place among the puts of a unit of work.
#[derive(Debug, Clone, Copy)]
pub struct InUnit {
    pub unit: UnitId,
    pub ordinal: u32,
}

#[derive(Clone)]
pub struct NewMessage {
    pub message_id: MessageId,
    pub priority: u8,
    pub expires_at: Option<u64>,
    pub counts: Counts,
    /// Whether it has been on a queue before, so that its arrival is reported to nobody.
    pub is_restored: bool,
    pub envelope: Envelope,
    pub body: Body,
}

fn too_long(object: &Object, limit: u64, length: u64, reason: Reason) -> Refusal {
    let remedy = if length > MAX_BODY.into() {
        format!("No queue takes more than {MAX_BODY}: split it, or send its location")
    } else {
        format!(
            "Send less, or raise it with ALTER {} MAXMSGL({length})",
            object.in_alter()
        )
    };
    Refusal::new(
        reason,
        format!("The body has {length} bytes, and {object} has MAXMSGL({limit}). {remedy}."),
    )
}

/// Whether a client's channel carries a body. One that carries the longest body of all has no limit of its own.
pub fn check_client_channel(
    catalog: &Catalog,
    channel: Option<ChannelId>,
    length: u64,
) -> Result<(), Refusal> {
    let Some(channel) = channel.map(|channel| catalog.channel(channel)) else {
        return Ok(());
    };
    let limit = catalog.max_length_of(channel);
    if length > limit && limit < MAX_BODY.into() {
        return Err(too_long(
            channel.object,
            limit,
            length,
            Reason::DATA_LENGTH_ERROR,
        ));
    }
    Ok(())
}

/// The checks that hold for a queue and a topic alike.
pub fn check_route(catalog: &Catalog, route: &Route, length: u64) -> Result<(), Refusal> {
    if let Some(inhibited) = route
        .objects()
        .map(|id| &catalog[id])
        .find(|object| !object.policy.allows_put)
    {
        let text = format!(
            "{inhibited} has PUT(DISABLED). Allow puts with ALTER {inhibited} PUT(ENABLED)."
        );
        return Err(Refusal::new(Reason::PUT_INHIBITED, text));
    }
    catalog[route.last()].check_built()?;
    let qmgr = catalog.qmgr();
    if length > qmgr.max_length {
        return Err(too_long(
            qmgr.object,
            qmgr.max_length,
            length,
            Reason::MSG_TOO_BIG_FOR_Q_MGR,
        ));
    }
    Ok(())
}

/// Whether the queue takes the message now.
pub fn check_queue(store: &Store, route: &Route, message: Candidate) -> Result<Placement, Refusal> {
    let placement = check_destination(store.catalog(), route, message)?;
    check_room(store, placement.target.queue(), 0, message.length)?;
    Ok(placement)
}

/// Whether the queue could hold the message if it had room.
pub fn check_destination(
    catalog: &Catalog,
    route: &Route,
    message: Candidate,
) -> Result<Placement, Refusal> {
    let Some(queue) = route.queue().map(|queue| catalog.queue(queue)) else {
        let text = format!(
            "{} stands for a topic, and only a client's put can publish. Name a queue.",
            catalog[route.first()]
        );
        return Err(Refusal::new(Reason::OBJECT_TYPE_ERROR, text));
    };
    if message.length > queue.max_length {
        return Err(too_long(
            queue.object,
            queue.max_length,
            message.length,
            Reason::MSG_TOO_BIG_FOR_Q,
        ));
    }
    check_route(catalog, route, message.length)?;
    if route.named != queue.object.id {
        check_not_for_commands(queue.object)?;
    }
    if queue.transmits && route.remote_address().is_none() {
        let text = format!(
            "{queue} is a transmission queue, and the message names no queue beyond it. Put to a QREMOTE, or to QUEUE@QMGR."
        );
        return Err(Refusal::new(Reason::XQH_ERROR, text));
    }
    let is_temporary = queue.object.policy.is_temporary;
    if message.persistent && is_temporary && !message.may_drop_persistence {
        let text = format!(
            "{queue} is temporary, and cannot keep a persistent message. Send it as non-persistent, or use a permanent queue."
        );
        return Err(Refusal::new(Reason::PERSISTENT_NOT_ALLOWED, text));
    }
    let header = route.remote_address().map(|to| {
        Header::Transit(Transit {
            destination: Arc::clone(to),
            hops: message.hops,
            may_drop_persistence: message.may_drop_persistence,
        })
    });
    Ok(Placement {
        target: Target(queue.id),
        header,
        persistent: message.persistent && !is_temporary,
        expiry_cap: expiry_cap(catalog, route),
        stream: None,
    })
}

/// The lowest CAPEXPRY of the queues on a route, and of its topic.
pub fn expiry_cap(catalog: &Catalog, route: &Route) -> Option<Duration> {
    let of_topic = route
        .topic()
        .and_then(|topic| catalog.lineage(topic).get(|topic| topic.expiry_cap));
    let of_queues = route
        .objects()
        .filter_map(|id| catalog[id].policy.expiry_cap);
    of_queues.chain(of_topic).min()
}

/// A command runs with its sender's authority, so nobody else's definition may steer a message to the command queue.
pub fn check_not_for_commands(queue: &Object) -> Result<(), Refusal> {
    if queue.name == COMMAND_QUEUE {
        return Err(Refusal::new(
            Reason::OBJECT_TYPE_ERROR,
            format!("{COMMAND_QUEUE} takes only puts that name it. Name another queue."),
        ));
    }
    Ok(())
}

/// Whether a message fits behind so many `earlier` ones of its length that are not yet stored.
pub fn check_room(store: &Store, queue: QueueId, earlier: u64, length: u64) -> Result<(), Refusal> {
    let contents = store.state().queue(queue);
    let queue = store.queue(queue);
    let depth = contents.depth + earlier;
    if depth >= queue.max_depth {
        let text = format!(
            "{queue} holds {depth} messages, and has MAXDEPTH({}). Try again later, add consumers, or raise it with ALTER {queue} MAXDEPTH(n).",
            queue.max_depth
        );
        return Err(Refusal::new(Reason::Q_FULL, text));
    }
    let bytes = contents.bytes + earlier * length;
    if let Some(limit) = queue.max_bytes
        && depth > 0
        && bytes + length > limit
    {
        let text = format!(
            "{queue} holds {bytes} bytes, and has MAXFSIZE({}), in MB. Try again later, or raise it with ALTER {queue} MAXFSIZE(n).",
            limit >> 20
        );
        return Err(Refusal::new(Reason::Q_SPACE_NOT_AVAILABLE, text));
    }
    Ok(())
}

/// `crossed` counts the channels behind a message that is to cross one more.
pub fn check_hops(store: &Store, crossed: u8) -> Result<(), Refusal> {
    let limit = store.qmgr().max_hops;
    if u64::from(crossed) >= limit {
        let text = format!(
            "It has crossed {crossed} channels, and MAXHOPS is {limit}. Look for a circle of DEFXMITQ or QREMOTE with `keelmq route`."
        );
        return Err(Refusal::new(Reason::HOP_LIMIT_REACHED, text));
    }
    Ok(())
}

/// `keeps_key_order` is for a message that a channel or a replay takes next, since those go by place and know no keys.
pub(super) fn place_on(
    store: &Store,
    queue: QueueId,
    priority: u8,
    sequence: u64,
    keeps_key_order: bool,
) -> QueuePosition {
    let definition = store.queue(queue);
    let default_priority = definition.object.policy.default_priority;
    // A message that must keep its order shares a priority with the ones before it, even if DEFPRTY has changed.
    let priority = if definition.is_fifo {
        store
            .state()
            .queue(queue)
            .last_priority()
            .unwrap_or(default_priority)
    } else if keeps_key_order {
        store
            .state()
            .queue(queue)
            .last_keyed_priority()
            .unwrap_or(default_priority)
    } else {
        priority
    };
    QueuePosition::new(priority, sequence)
}

/// Records a message, and nothing that follows from its arrival.
pub(super) fn insert(
    store: &mut Store,
    placement: Placement,
    new: NewMessage,
    in_unit: Option<InUnit>,
) -> Id {
    let Placement {
        target: Target(queue),
        header,
        persistent,
        expiry_cap,
        ..
    } = placement;
    let NewMessage {
        message_id,
        priority,
        expires_at,
        counts,
        envelope,
        body,
        ..
    } = new;
    let capped = expiry_cap.map(|cap| store.steady_time_after(cap));
    let expires_at = expires_at.into_iter().chain(capped).min();
    let id = store.new_id();
    let (body, chunked) = match body {
        Body::Inline(body) => (body, None),
        Body::Chunked { id, length } => (Bytes::new(), Some((id, length))),
    };
    let (standing, sequence) = match in_unit {
        Some(InUnit { unit, ordinal }) => (Standing::PutIn(unit), ordinal.into()),
        None => (Standing::Queued, store.new_sequences(1)),
    };
    let place = place_on(
        store,
        queue,
        priority,
        sequence,
        envelope.key.is_some() && header.is_some(),
    );
    let state = MessageState {
        id,
        queue,
        message_id,
        persistent,
        priority,
        place,
        standing,
        counts,
        expires_at,
        chunked,
        header,
    };
    store.record_with_body(Record::Message { state, envelope }, body, persistent);
    id
}
