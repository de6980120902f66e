//! Reports, and the other messages that the broker itself makes.
//!
//! Invariant: a report is in one atomic group with what it reports, so there is one for each event and no more.

use std::sync::Arc;

use bytes::Bytes;
use keelmq_protocol::{Address, Descriptor, Feedback, MessageId, Refusal};

use super::dead_letters::{self, Undeliverable};
use super::placement::{self, Body, Candidate, NewMessage, Placement};
use crate::engine::env::Level;
use crate::engine::routing;
use crate::engine::store::{MessageStatus, OWN_FIELDS, Slot, Store, Write};
use crate::ids::{Id, UnitId};
use crate::journal::{Envelope, Header, Record};

/// A message of the broker's own making.
pub struct OwnMessage {
    pub envelope: Envelope,
    pub body: Bytes,
    pub priority: u8,
}

impl OwnMessage {
    pub fn json(body: String) -> Self {
        let descriptor = Descriptor {
            content_type: Some("application/json".into()),
            ..Descriptor::default()
        };
        Self {
            envelope: Envelope::new(0, "".into(), descriptor),
            body: body.into(),
            priority: 0,
        }
    }
}

/// A report, or the reply to a command.
pub struct Notification {
    pub to: Address,
    pub persistent: bool,
    pub message: OwnMessage,
}

impl Notification {
    /// The report that a message with this envelope asks for, if it does.
    pub fn report(
        envelope: &Envelope,
        id: MessageId,
        feedback: Feedback,
        persistent: bool,
        priority: u8,
    ) -> Option<Self> {
        let to = envelope
            .reply_to
            .clone()
            .filter(|_| envelope.reports.wants(feedback))?;
        let descriptor = Descriptor {
            correl_id: Some(envelope.id_for_replies(id)),
            ..Descriptor::default()
        };
        let envelope = Envelope {
            feedback: Some(feedback),
            ..Envelope::new(0, Arc::clone(&envelope.user), descriptor)
        };
        Some(Self {
            to,
            persistent,
            message: OwnMessage {
                envelope,
                body: Bytes::new(),
                priority,
            },
        })
    }
}

pub fn report(store: &Store, slot: Slot, feedback: Feedback) -> Option<Notification> {
    let request = store.messages().report_requests.get(&slot)?;
    let entry = &store.messages()[slot];
    Notification::report(
        request,
        store.messages().message_id(slot),
        feedback,
        entry.is_persistent(),
        entry.priority,
    )
}

/// For a message that has come to its present queue.
pub(super) fn arrival_report(store: &Store, slot: Slot) -> Option<Notification> {
    match store.messages().headers.get(&slot) {
        None => report(store, slot, Feedback::ARRIVED),
        Some(Header::Dead(header)) => report(store, slot, Feedback(header.reason)),
        Some(_) => None,
    }
}

/// Taking a dead letter away is no delivery.
fn delivery_report(store: &Store, slot: Slot) -> Option<Notification> {
    report(store, slot, Feedback::DELIVERED)
        .filter(|_| !store.messages().headers.contains_key(&slot))
}

pub(super) fn reports_of_commit(store: &Store, unit: UnitId) -> Vec<Notification> {
    if store.messages().report_requests.is_empty() {
        return Vec::new();
    }
    let report = |slot| match store.messages()[slot].status {
        MessageStatus::Pending => arrival_report(store, slot),
        _ => delivery_report(store, slot),
    };
    store
        .state()
        .messages_of_unit(unit)
        .into_iter()
        .filter_map(report)
        .collect()
}

/// Removes a message, with the report of that if it has one.
pub fn remove_with_report(store: &mut Store, slot: Slot, report: Option<Notification>) {
    store.atomically_if(report.is_some(), |store| {
        store.remove_message(slot);
        if let Some(report) = report {
            send(store, report);
        }
    });
}

/// Removes a message that its consumer has acknowledged.
pub fn remove_delivered(store: &mut Store, slot: Slot) {
    remove_with_report(store, slot, delivery_report(store, slot));
}

/// A notification that no queue takes is dropped, with a line in the log: what it tells of must not be held up.
pub fn send(store: &mut Store, notification: Notification) {
    match place(store, &notification) {
        Ok(placement) => _ = store_own(store, placement, notification.message),
        Err(why) => dead_letter(store, notification, &why),
    }
}

fn place(store: &Store, notification: &Notification) -> Result<Placement, Refusal> {
    let route = routing::resolve(store.catalog(), &notification.to)?;
    let candidate = Candidate::new(
        notification.message.body.len() as u64,
        notification.persistent,
    );
    let placement =
        placement::check_queue(store, &route, candidate.dropping_persistence_if_needed())?;
    check_space(store, &notification.message, placement.persistent)?;
    Ok(placement)
}

fn check_space(store: &Store, message: &OwnMessage, persistent: bool) -> Result<(), Refusal> {
    // The reserve holds room for the reports of the messages that were admitted, and a report has no body.
    let write = if message.body.is_empty() {
        Write::Report
    } else {
        Write::NewData
    };
    store.check_space_for_messages(write, persistent, OWN_FIELDS + message.body.len() as u64)
}

pub fn dead_letter(store: &mut Store, notification: Notification, why: &Refusal) {
    let Notification {
        to,
        persistent,
        message,
    } = notification;
    let undeliverable = Undeliverable {
        why,
        intended: &to,
        length: message.body.len() as u64,
        persistent,
        by: store.qmgr().object,
        forbidden_by: None,
    };
    if let Ok(placement) = dead_letters::place(store, &undeliverable)
        && check_space(store, &message, persistent).is_ok()
    {
        store_own(store, placement, message);
    } else if store.env.may_warn_about(store.qmgr().id) {
        let text = format!(
            "A report or reply for {to} was dropped, since no dead-letter queue takes it either. {why}"
        );
        store.env.log(Level::Warning, text);
    }
}

pub fn store_own(store: &mut Store, placement: Placement, message: OwnMessage) -> Id {
    let OwnMessage {
        envelope,
        body,
        priority,
    } = message;
    // It tells of things that may not be durable yet.
    store.hold_back(placement.target.queue());
    let body = if body.len() > store.piece_length() {
        let id = store.new_id();
        for (index, part) in (0..).zip(body.chunks(store.piece_length())) {
            store.record_with_body(
                Record::Chunk { body: id, index },
                body.slice_ref(part),
                placement.persistent,
            );
        }
        Body::Chunked {
            id,
            length: body.len() as u32,
        }
    } else {
        Body::Inline(body)
    };
    let number = store.new_id();
    let new = NewMessage {
        message_id: store.env.own_message_id(number),
        priority,
        expires_at: None,
        counts: Default::default(),
        is_restored: false,
        envelope: Envelope {
            put_time: store.env.now().wall,
            ..envelope
        },
        body,
    };
    let id = placement::insert(store, placement, new, None);
    if let Some(slot) = store.messages().find(id) {
        dead_letters::announce(store, slot);
    }
    id
}
