//! A replica: the state of a queue manager that follows a log, and can then be promoted to lead it.
//!
//! A start replays the whole log into a replica and promotes it at once. Until then nothing is written, and no
//! timer runs, so a replica may take further records for as long as somebody else writes them.

use keelmq_storage::{Extent, Tail};

use super::admin::security;
use super::env::Env;
use super::metrics::Timeline;
use super::store::{Chunk, ID_GAP, LogIdentity, State, Store, Stored};
use super::{Engine, PortSettings};
use crate::ids::{Id, UnitId};
use crate::journal::{Entry, Envelope, Groups, Mark, Origin, Record, Subject};
use crate::objects::{Kind, Object, RuleAction, RuleChange, SUPPLIED_RULES, settings, supplied};

/// What an engine needs besides the log's records.
pub struct Promotion<'a> {
    /// For a log that has no queue manager yet.
    pub new_qmgr_name: &'a str,
    /// The identity of the log.
    pub identity: [u8; 16],
    /// Random, and new at each start: the ids of batches come from it.
    pub seed: u64,
    /// The time, in microseconds since 1970, with which the supplied objects are dated.
    pub wall: u64,
    /// Where a backup finds the log's files.
    pub log_folder: String,
    /// Whether the engine leads a group.
    pub is_replicated: bool,
}

#[derive(Default)]
pub struct Replica {
    groups: Groups<Extent>,
    applied: Applied,
}

/// The result of all complete atomic groups so far.
#[derive(Default)]
struct Applied {
    state: State,
    timeline: Timeline,
    /// The id and the time of the last put by this broker's own clock.
    last_put: Option<(Id, u64)>,
    damaged: Vec<Subject>,
}

impl Replica {
    /// Takes the log's next record. The error says why it cannot belong to this log.
    pub fn apply(&mut self, extent: Extent, fields: &[u8]) -> Result<(), String> {
        self.apply_decoded(
            extent,
            Entry::decode(fields).map_err(|error| error.to_string())?,
        )
    }

    /// As [`Self::apply`], for a caller that decodes the records elsewhere.
    pub fn apply_decoded(&mut self, extent: Extent, entry: Entry) -> Result<(), String> {
        self.groups.admit(extent, entry, |extent, entry| {
            self.applied.apply(extent, entry)
        })
    }

    /// The name of the queue manager that the log belongs to. None if the log is new.
    pub fn qmgr_name(&self) -> Option<&str> {
        let catalog = &self.applied.state.catalog;
        catalog.has_qmgr().then(|| catalog.qmgr().name)
    }

    /// None if the log has no queue manager yet.
    pub fn port_settings(&self) -> Option<PortSettings> {
        let catalog = &self.applied.state.catalog;
        catalog.has_qmgr().then(|| PortSettings::of(catalog.qmgr()))
    }

    /// A replica that follows a live log calls this after each run of records. It returns the oldest segment that
    /// the leader has not released. The error is an older segment in which this replica still has a live record.
    pub fn settle(&mut self) -> Result<u32, u32> {
        let state = &mut self.applied.state;
        state.forget_changes();
        match state.usage.oldest_segment() {
            Some(oldest) if oldest < state.released_before => Err(oldest),
            _ => Ok(state.released_before),
        }
    }

    /// Ends what the last leader left open, and supplies the objects that are missing.
    pub fn promote(self, tail: Tail, promotion: Promotion) -> Result<Engine, String> {
        let is_new = self.qmgr_name().is_none();
        let qmgr = self
            .qmgr_name()
            .unwrap_or(promotion.new_qmgr_name)
            .to_owned();
        let Applied {
            mut state,
            mut timeline,
            last_put,
            damaged,
        } = self.applied;
        check_whole(&mut state)?;
        timeline.thin();
        let last_put_time = last_put
            .filter(|(id, _)| id.0 >= state.clock.first_id)
            .map_or(0, |(_, time)| time);
        let open_units: Vec<UnitId> = state
            .units
            .keys()
            .copied()
            .filter(|unit| !state.prepared.contains_key(unit))
            .collect();

        let log = LogIdentity {
            identity: promotion.identity,
            folder: promotion.log_folder,
            is_replicated: promotion.is_replicated,
        };
        let mut store = Store::new(Env::new(promotion.seed), state, tail, log, last_put_time);
        if self.groups.is_unfinished() {
            store.record(Record::AbandonGroup, true);
        }
        for unit in open_units {
            // The broker ended these units, so their messages are not to blame.
            store.record(
                Record::Rollback {
                    unit,
                    counted: false,
                },
                true,
            );
        }
        for subject in damaged {
            store.mark_damaged(subject);
        }
        store.atomically(|store| supply_objects(store, &qmgr, is_new, promotion.wall));
        Ok(Engine::new(store, timeline))
    }
}

impl Applied {
    fn apply(&mut self, extent: Extent, entry: Entry) -> Result<(), String> {
        let Entry { record, mark } = entry;
        if let Record::Message { state, envelope } = &record {
            self.note_put_time(state.id, envelope);
        }
        if mark == Mark::Damaged {
            self.damaged.extend(Subject::of(&record));
        }
        match record {
            // It was logged only because memory was short.
            Record::Message { state, .. } if !state.persistent => {}
            record => self.state.apply(record, Stored::Log(extent))?,
        }
        if let Mark::Request(request) = mark {
            self.state.sessions.note_request(request);
        }
        self.state.remove_cleared(usize::MAX);
        self.state.became_ready.clear();
        self.state.became_next_in_key.clear();
        Ok(())
    }

    fn note_put_time(&mut self, message: Id, envelope: &Envelope) {
        let time = envelope
            .put_time
            .saturating_add_signed(self.state.clock.offset);
        if !self.timeline.covers(message.0, time) {
            self.timeline.mark(message.0, time);
        }
        let is_later_copy = envelope
            .publication
            .as_ref()
            .is_some_and(|publication| publication.retained);
        if envelope.origin != Origin::Channel && !is_later_copy {
            self.last_put = self.last_put.max(Some((message, envelope.put_time)));
        }
    }
}

/// Drops the bodies and links that nothing uses, and checks that all the rest is defined.
fn check_whole(state: &mut State) -> Result<(), String> {
    state.drop_unused_bodies();
    for id in state.bodies.keys().copied().collect::<Vec<_>>() {
        state.drop_body_if_unused(id);
    }
    if let Some((id, _)) = state
        .bodies
        .iter()
        .find(|(_, body)| body.chunks.values().map(Chunk::length).sum::<u32>() != body.length)
    {
        return Err(format!("part of body number {} is missing", id.0));
    }
    if let Err(link) = state.links.drop_undefined() {
        return Err(format!(
            "it binds messages to link number {}, and does not define it",
            link.0
        ));
    }
    if let Some(queue) = state
        .all_queues()
        .find(|queue| state.catalog.get(queue.id).is_none())
    {
        return Err(format!(
            "it holds messages of queue number {}, and no definition of that queue",
            queue.id.0
        ));
    }
    Ok(())
}

fn supply_objects(store: &mut Store, qmgr: &str, is_new: bool, wall: u64) {
    for (kind, name, attributes) in supplied(qmgr) {
        if store.catalog().lookup(kind.namespace(), name).is_none() {
            let object = Object::new(store.new_id(), kind, name.to_owned(), attributes);
            store.define_at(&object, wall);
        }
    }
    if is_new {
        for (profile, rule_type, rest) in SUPPLIED_RULES {
            let given = settings(Kind::Rule, &format!("TYPE={rule_type} {rest}"));
            let change = RuleChange {
                profile,
                given: &given,
                action: RuleAction::Replace,
            };
            security::set_rule(store, change).expect("a new queue manager has room");
        }
    }
}

/// For the commands that change a stopped broker's log.
impl Engine {
    /// Logs a record that changes nothing, so that the log's last segment has a frame.
    pub fn log_checkpoint(&mut self) {
        self.store.record(self.store.state().checkpoint(), true);
    }

    /// Prepares for a log that may lack its confirmed end. No client can resume a session, and so mistake a lost
    /// request for one that never took effect. No id that the lost records used is given out again.
    pub fn accept_loss(&mut self) {
        let sessions: Vec<_> = self.store.state().sessions.keys().collect();
        for session in sessions {
            self.store.record(Record::EndSession { session }, true);
        }
        self.store.new_sequences(ID_GAP);
        self.log_checkpoint();
    }
}
