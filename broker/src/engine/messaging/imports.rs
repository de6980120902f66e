//! Imported messages: the stamp that they keep, and how far each file has come.
//!
//! A file's progress is one deduplication entry, which each of its messages replaces in the same atomic group. So
//! an import of any length takes constant memory, and can be run again after a crash at either end.

use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{MessageId, Progress, Reason, Refusal, SessionId, Stamp};

use super::dedup;
use super::placement::NewMessage;
use crate::engine::catalog::Catalog;
use crate::engine::routing::Route;
use crate::engine::store::Store;
use crate::journal::{
    Backout, Counts, DeadLetterHeader, DedupEntry, Header, History, Origin, Transit,
};

pub const PROGRESS_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

/// The deduplication key under which a file's progress is kept. The destination in it is no queue's name, so that no
/// put has the same key, and DEDUPINT does not apply.
///
/// A queue that is defined anew has another key. So has an import that keeps identities, which a user without SETALL
/// could otherwise make the broker skip.
pub fn progress_key(
    catalog: &Catalog,
    route: &Route,
    progress: &Progress,
    keeps_identity: bool,
) -> Arc<str> {
    let ordinary = dedup::key(catalog, route, "-");
    let (destination, _) = DedupEntry::split_key(&ordinary);
    let instance = route
        .queue()
        .filter(|_| route.remote_address().is_none())
        .map_or(0, |queue| queue.0);
    let file = hex::encode(progress.file);
    DedupEntry::key_for_import(destination, &format!("{instance}-{keeps_identity}-{file}"))
}

/// A file's progress in the form of a message id, which is what a deduplication entry holds.
pub fn mark_of(progress: &Progress) -> MessageId {
    MessageId::new(SessionId(progress.hash), progress.number)
}

/// The mark of the last message that was stored from the file, unless this message comes after it.
pub fn passed_mark(
    store: &Store,
    key: &str,
    progress: &Progress,
) -> Result<Option<MessageId>, Refusal> {
    let Some(mark) = dedup::original_of(store, key, None, true)? else {
        return Ok(None);
    };
    if progress.number == mark.number() && mark != mark_of(progress) {
        let text = format!(
            "{} messages were imported here from a file with the same first message, and this file differs from it up to this one. Nothing of it was stored. To store all its messages, those that the other file had too, give it another name with --name.",
            mark.number()
        );
        return Err(Refusal::new(Reason::IMPORT_MISMATCH, text));
    }
    Ok((progress.number <= mark.number()).then_some(mark))
}

fn backouts_of(stamp: &Stamp) -> u16 {
    stamp.backout_count.try_into().unwrap_or(u16::MAX)
}

pub fn header_of(stamp: &Stamp) -> Option<Header> {
    if let Some(destination) = &stamp.destination {
        return Some(Header::Transit(Transit {
            destination: Arc::clone(destination),
            hops: 0,
            may_drop_persistence: false,
        }));
    }
    let letter = stamp.dead_letter.as_deref()?.clone();
    let backout = Backout {
        backouts: backouts_of(stamp),
        retries: stamp.retry_count,
        ..Backout::default()
    };
    Some(Header::Dead(Arc::new(DeadLetterHeader {
        reason: letter.cause.reason.0,
        text: keelmq_protocol::one_line(&letter.cause.text),
        intended: letter.intended,
        time: letter.time,
        by_qmgr: keelmq_protocol::one_line(&letter.by_qmgr),
        by: keelmq_protocol::one_line(&letter.by),
        backout: (backout != Backout::default()).then_some(backout),
    })))
}

/// Gives a new message all that its stamp says.
pub fn restore(store: &Store, new: &mut NewMessage, stamp: Stamp) {
    let due = stamp.due_at.map(|time| store.to_steady_time(time));
    new.counts = Counts {
        backouts: backouts_of(&stamp),
        history: History {
            retries: stamp.retry_count,
            due: due.filter(|due| *due > store.steady_time()),
            last_error: stamp.last_error.as_deref().map(keelmq_protocol::one_line),
            failure: None,
        },
    };
    new.message_id = stamp.id;
    new.expires_at = stamp.expires_at.map(|time| match time {
        Stamp::EXPIRED => Stamp::EXPIRED,
        time => store.to_steady_time(time).max(Stamp::EXPIRED + 1),
    });
    new.is_restored = true;
    let envelope = &mut new.envelope;
    // As over a channel, nobody here has checked the user's name, and the put time is by another clock.
    envelope.origin = Origin::Channel;
    envelope.user = stamp.user;
    envelope.put_time = stamp.put_time;
    envelope.feedback = stamp.feedback;
    envelope.publication = stamp.publication;
}
