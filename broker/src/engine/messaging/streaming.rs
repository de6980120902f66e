//! STREAMQ: a copy of each message that a client or a channel puts on a queue.
//!
//! Invariant: the copy shares its original's body, its atomic group and its unit of work, so both exist or neither.

use keelmq_protocol::{Reason, Refusal};

use super::placement::{self, Candidate, NewMessage, Placement};
use crate::engine::catalog::Catalog;
use crate::engine::env::{Counter, Level};
use crate::engine::routing::{self, Route};
use crate::engine::store::Store;
use crate::ids::QueueId;
use crate::objects::{QueueDef, StreamConfig};

/// Adds the place of the copy, if the queue streams. It fails only under STRMQOS(MUSTDUP).
///
/// The copy keeps its original's count of channels crossed, or two queues could stream to each other for ever.
pub fn add_copy(
    store: &Store,
    mut placement: Placement,
    length: u64,
    hops: u8,
) -> Result<Placement, Refusal> {
    let queue = store.queue(placement.target.queue());
    let Some(stream) = &queue.config.stream else {
        return Ok(placement);
    };
    let candidate = Candidate {
        hops,
        ..Candidate::new(length, placement.persistent).dropping_persistence_if_needed()
    };
    let copy = route_of_copies(store.catalog(), queue, stream).and_then(|route| {
        if route.remote_address().is_some() {
            placement::check_hops(store, hops)?;
        }
        placement::check_queue(store, &route, candidate)
    });
    if let (Err(why), true) = (&copy, stream.is_required) {
        let text = format!(
            "{queue} has STRMQOS(MUSTDUP), and its STREAMQ takes no copy. {}",
            why.text
        );
        return Err(Refusal::new(why.reason, text));
    }
    placement.stream = Some(Box::new(copy));
    Ok(placement)
}

pub fn route_of_copies(
    catalog: &Catalog,
    queue: QueueDef,
    stream: &StreamConfig,
) -> Result<Route, Refusal> {
    let route = routing::resolve(catalog, &stream.queue.as_str().into())?;
    placement::check_not_for_commands(&catalog[route.last()])?;
    let text = match route.queue() {
        None => "A STREAMQ cannot stand for a topic. Name a queue.".to_owned(),
        Some(target) if target == queue.id => {
            format!("The STREAMQ of {queue} leads back to it. Name another queue.")
        }
        Some(_) => return Ok(route),
    };
    Err(Refusal::new(Reason::OBJECT_TYPE_ERROR, text))
}

/// Refuses a publication's copy for a queue that must stream, since only a put can.
pub(super) fn check_needs_no_copy(queue: QueueDef) -> Result<(), Refusal> {
    if queue
        .stream
        .as_ref()
        .is_some_and(|stream| stream.is_required)
    {
        let text = format!(
            "{queue} has STRMQOS(MUSTDUP), and publications are not streamed. Subscribe its STREAMQ to the topic, and remove the setting."
        );
        return Err(Refusal::new(Reason::FUNCTION_NOT_SUPPORTED, text));
    }
    Ok(())
}

/// A copy is for the record: it asks for no reports, is not delayed, and expires only by its own queue's CAPEXPRY.
pub(super) fn copy_of(original: &NewMessage) -> NewMessage {
    let mut copy = original.clone();
    copy.expires_at = None;
    copy.counts = Default::default();
    copy.envelope.reports = Default::default();
    copy
}

pub(super) fn note_missed_copy(store: &mut Store, queue: QueueId, why: &Refusal) {
    store.env.count(queue, Counter::Unstreamed);
    if store.env.may_warn_about(queue) {
        let text = format!(
            "A message on {} got no copy on its STREAMQ. {why}",
            store.queue(queue)
        );
        store.env.log(Level::Warning, text);
    }
}
