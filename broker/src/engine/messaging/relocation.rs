//! Places a message that keeps its header: one that an operator moves as it is, or imports.

use std::sync::Arc;

use keelmq_protocol::{Address, Reason, Refusal};

use super::dead_letters;
use super::placement::{self, Candidate, Placement};
use crate::engine::routing::Route;
use crate::engine::store::Store;
use crate::journal::Header;

/// It does not check for room. `has_expired` is for a message that was kept after its expiry.
pub fn place(
    store: &Store,
    route: &Route,
    mut message: Candidate,
    header: Option<&Header>,
    has_expired: bool,
) -> Result<Placement, Refusal> {
    let mut route = route.clone();
    if let Some(Header::Transit(transit)) = header {
        message.hops = transit.hops;
        message.may_drop_persistence = transit.may_drop_persistence;
        if route.remote_address().is_none() && store.catalog()[route.last()].is_transmission_queue()
        {
            route = route.onward_to(Arc::clone(&transit.destination));
        }
    }
    let placement = placement::check_destination(store.catalog(), &route, message)?;
    let as_dead_letter = |reason, text, intended: &Address| {
        let why = Refusal::new(reason, text);
        Arc::new(dead_letters::header(
            store,
            store.qmgr().object,
            &why,
            intended,
        ))
    };
    let dead = match header {
        Some(Header::Dead(header)) => Arc::clone(header),
        // Only a header remembers where it was going.
        Some(Header::Transit(transit)) if placement.header.is_none() => as_dead_letter(
            Reason::XQH_ERROR,
            "An operator took it off its transmission queue.",
            &transit.destination,
        ),
        // Only a dead letter outlives its expiry.
        _ if has_expired => as_dead_letter(
            Reason::MESSAGE_EXPIRED,
            "It expired while it was parked.",
            &store.queue(placement.target.queue()).name.into(),
        ),
        _ => return Ok(placement),
    };
    if placement.header.is_some() {
        let text = "A dead-letter header cannot cross a channel. Name a local queue, or send the message without its header, as `keelmq replay --to` and HEADER(NO) do.";
        return Err(Refusal::new(Reason::OPTION_NOT_VALID_FOR_TYPE, text));
    }
    Ok(placement.with_header(Header::Dead(dead)))
}
