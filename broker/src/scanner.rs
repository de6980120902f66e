//! Tests a queue's backlog against a selector, a step at a time and away from the engine's lock.

use keelmq_storage::Reader;

use crate::compactor::Host;
use crate::engine::{Scan, Source};
use crate::fetch::{self, FetchError};
use crate::ids::Id;

/// Runs the next scan, and blocks for the disk. Returns false if none was wanted.
///
/// After an error the same messages are scanned again.
pub fn step(host: &mut impl Host, reader: &Reader) -> Result<bool, FetchError> {
    let Some(scan) = host.with_engine(|engine| engine.begin_scan()) else {
        return Ok(false);
    };
    let matches = find_matches(host, reader, &scan);
    host.with_engine(|engine| engine.end_scan(&scan, matches.as_ref().ok().cloned()));
    matches.map(|_| true)
}

fn find_matches(host: &mut impl Host, reader: &Reader, scan: &Scan) -> Result<Vec<Id>, FetchError> {
    if !host.wait_for(scan.after) {
        return Err(FetchError::Stopping);
    }
    let mut matches = Vec::new();
    let mut logged = Vec::new();
    let mut records = Vec::new();
    for message in &scan.messages {
        match &message.content {
            Source::Memory(content)
                if scan.expression.selects(&message.subject(&content.envelope)) =>
            {
                matches.push(message.stored);
            }
            Source::Memory(_) => {}
            Source::Log(record) => {
                logged.push(message);
                records.push(record.clone());
            }
        }
    }
    for (message, fetched) in logged.into_iter().zip(fetch::read(host, reader, &records)) {
        let is_match = match fetched {
            Ok(record) => scan
                .expression
                .selects(&message.subject(&record.into_message().0)),
            Err(FetchError::Gone) => false,
            Err(error) if error.is_damage() => {
                host.with_engine(|engine| engine.note_damage_in_scan(message.stored, &error));
                false
            }
            Err(error) => return Err(error),
        };
        if is_match {
            matches.push(message.stored);
        }
    }
    Ok(matches)
}
