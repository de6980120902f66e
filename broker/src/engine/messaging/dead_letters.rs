//! The one decision on a message that its destination refuses.

use std::sync::Arc;

use keelmq_protocol::{Address, Reason, Refusal};

use super::placement::{Candidate, Placement, check_not_for_commands, check_queue};
use crate::engine::env::News;
use crate::engine::routing;
use crate::engine::store::{Slot, Store, Write};
use crate::journal::{DeadLetterHeader, Header};
use crate::objects::Object;

/// A message that could not be placed.
pub struct Undeliverable<'a> {
    pub why: &'a Refusal,
    pub intended: &'a Address,
    pub length: u64,
    pub persistent: bool,
    /// The channel, subscription or queue manager that was to place it.
    pub by: &'a Object,
    /// The channel or topic whose USEDLQ(NO) applies, if one does.
    pub forbidden_by: Option<&'a Object>,
}

/// Places a dead letter on the queue manager's DEADQ. The error gives both causes, with their remedies.
pub fn place(store: &Store, message: &Undeliverable) -> Result<Placement, Refusal> {
    let qmgr = store.qmgr();
    let because = match (message.forbidden_by, &qmgr.dead_letter_queue) {
        (Some(owner), _) => format!(
            "{owner} has USEDLQ(NO). ALTER {} USEDLQ(YES) would allow it, but gives up order: later messages would pass this one.",
            owner.in_alter()
        ),
        (None, None) => "there is no DEADQ. Name one with ALTER QMGR DEADQ(name).".to_owned(),
        (None, Some(name)) => match check_dead_letter_queue(
            store,
            "DEADQ",
            name,
            Candidate::new(message.length, message.persistent),
            Write::NewData,
        ) {
            Ok(placement) => {
                let header = header(store, message.by, message.why, message.intended);
                return Ok(placement.with_header(Header::Dead(Arc::new(header))));
            }
            Err(refusal) => format!("of {refusal}"),
        },
    };
    Err(Refusal::new(
        message.why.reason,
        format!(
            "{} Nor can {} dead-letter it, because {because}",
            message.why.text, qmgr.name
        ),
    ))
}

/// Whether the queue that a DEADQ or a BOQNAME names takes the message now.
pub(super) fn check_dead_letter_queue(
    store: &Store,
    attribute: &str,
    name: &str,
    message: Candidate,
    write: Write,
) -> Result<Placement, Refusal> {
    let route = routing::resolve(store.catalog(), &name.into())?;
    let queue = &store.catalog()[route.last()];
    if queue.is_transmission_queue() {
        let text = format!(
            "{attribute}({name}) leads to another queue manager. Name a local queue with USAGE(NORMAL)."
        );
        return Err(Refusal::new(Reason::OBJECT_TYPE_ERROR, text));
    }
    check_not_for_commands(queue)?;
    // Its header takes room, even where its body is logged already.
    store.check_space_for_messages(write, message.persistent, 0)?;
    check_queue(store, &route, message)
}

pub(super) fn header(
    store: &Store,
    by: &Object,
    why: &Refusal,
    intended: &Address,
) -> DeadLetterHeader {
    DeadLetterHeader {
        reason: why.reason.0,
        text: why.text.clone(),
        intended: intended.clone(),
        time: store.env.now().wall,
        by_qmgr: store.qmgr().name.to_owned(),
        by: by.to_string(),
        backout: None,
    }
}

/// Asks for the event of a dead letter that has reached its queue for good.
pub(super) fn announce(store: &mut Store, slot: Slot) {
    if let Some(Header::Dead(header)) = store.messages().headers.get(&slot) {
        let news = News::DeadLettered {
            queue: store.queue_of(slot),
            message_id: store.messages().message_id(slot),
            header: Arc::clone(header),
        };
        store.env.publish(news);
    }
}
