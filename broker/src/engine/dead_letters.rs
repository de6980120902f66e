//! Messages that cannot be delivered: the one decision on their fate, and their way back.

use std::sync::Arc;

use keelmq_protocol::limits::MAX_REDRIVE;
use keelmq_protocol::{Address, MessageId, Reason, Redrive, Refusal, Selector};

use super::routing::Route;
use super::state::{Object, Slot};
use super::{ConnectionId, Engine};
use crate::journal::{Death, Header, Id, Record, Transit};

#[derive(Debug)]
pub(super) enum Fate {
    /// To this queue.
    DeadLetter(Id),
    Drop,
    /// It has no way out. The text gives both causes, with their remedies.
    Stay(Refusal),
}

impl Engine {
    /// Decides for every caller. `owner` has the USEDLQ, and `droppable` is a fast non-persistent message.
    pub(super) fn fate(
        &self,
        owner: &Object,
        why: &Refusal,
        length: u32,
        persistent: bool,
        droppable: bool,
    ) -> Fate {
        let qmgr = self.qmgr();
        let dead_letter_queue = match qmgr.attributes.text("DEADQ") {
            _ if owner.attributes.text("USEDLQ") == "NO" => {
                Err(format!("{owner} has USEDLQ(NO). ALTER {} USEDLQ(YES) would allow it.", owner.in_alter()))
            }
            "" => Err("there is no DEADQ. Name one with ALTER QMGR DEADQ(name).".to_owned()),
            name => self
                .usable_dead_letter_queue(name, length, persistent)
                .map_err(|refusal| format!("of {refusal}")),
        };
        match dead_letter_queue {
            Ok(queue) => Fate::DeadLetter(queue),
            Err(_) if droppable => Fate::Drop,
            Err(because) => Fate::Stay(Refusal::new(
                why.reason,
                format!("{} Nor can {} dead-letter it, because {because}", why.text, qmgr.name),
            )),
        }
    }

    fn usable_dead_letter_queue(&self, name: &str, length: u32, persistent: bool) -> Result<Id, Refusal> {
        let route = self.resolve(&name.into(), true)?;
        if route.onward.is_some() || self.state.catalog[route.path.queue].rules.transmits {
            return Err(Refusal::new(
                Reason::OBJECT_TYPE_ERROR,
                format!(
                    "DEADQ({name}) leads to another queue manager. Name a local queue with USAGE(NORMAL)."
                ),
            ));
        }
        // Its header takes room, even where its body is logged already.
        self.check_disk(persistent, 0)?;
        self.check_queue(&route, length.into(), persistent).map(|()| route.path.queue)
    }

    pub(super) fn death(&self, owner: &Object, why: &Refusal, intended: &Address) -> Header {
        Header::Dead(Arc::new(Death {
            reason: why.reason.0,
            text: why.text.clone(),
            intended: intended.clone(),
            time: self.now.wall,
            by_qmgr: self.qmgr().name.clone(),
            by: owner.to_string(),
        }))
    }

    /// One record moves it, under the same id, to the back of its new queue.
    pub(super) fn move_message(&mut self, slot: Slot, queue: Id, header: Option<Header>) {
        let entry = &self.state.messages[slot];
        let (message, priority, persistent) = (entry.id, entry.priority, entry.is_persistent());
        let sequence = self.state.take_ids(1).0;
        self.record(
            Record::Move { message, queue, place: self.place_on(queue, priority, sequence), header },
            persistent,
        );
    }

    pub(super) fn redrive(
        &mut self,
        connection: ConnectionId,
        handle: u32,
        messages: &[MessageId],
        action: &Redrive,
        dry_run: bool,
    ) -> Result<Vec<Option<Refusal>>, Refusal> {
        if messages.len() > MAX_REDRIVE {
            return Err(Refusal::new(
                Reason::LIMIT_REACHED,
                format!("One request takes {MAX_REDRIVE} messages. Send several."),
            ));
        }
        let queue = self.readable_path(connection, handle)?.queue;
        let administers = self.connections[&connection].peer.administers;
        let refusals = messages
            .iter()
            .map(|id| self.redrive_one(queue, *id, action, administers, dry_run).err())
            .collect();
        self.depends_on = self.tail.end();
        Ok(refusals)
    }

    fn redrive_one(
        &mut self,
        queue: Id,
        id: MessageId,
        action: &Redrive,
        administers: bool,
        dry_run: bool,
    ) -> Result<(), Refusal> {
        let Some(slot) = self.first_ready(queue, &Selector { message_id: Some(id), correl_id: None }) else {
            let text = format!("Message {id} has left {}, or somebody holds it.", self.state.catalog[queue]);
            return Err(Refusal::new(Reason::NO_MSG_AVAILABLE, text));
        };
        let (message, persistent) = (self.state.messages[slot].id, self.state.messages[slot].is_persistent());
        let address = match (action, self.state.messages.headers.get(&slot)) {
            (Redrive::Discard, _) if dry_run => return Ok(()),
            (Redrive::Discard, _) => {
                self.record(Record::Remove { message }, persistent);
                return Ok(());
            }
            (Redrive::MoveTo(address), _) => address,
            (Redrive::Replay, Some(Header::Dead(death))) => &death.intended,
            (Redrive::Replay, _) => {
                let text = format!("Message {id} is not a dead letter. Name the queue to move it to.");
                return Err(Refusal::new(Reason::NOT_A_DEAD_LETTER, text));
            }
        };
        let route = self.resolve(address, administers)?;
        self.check_queue(&route, self.state.body_length(slot).into(), persistent)?;
        self.check_disk(persistent, 0)?;
        if !dry_run {
            let Route { path, onward } = route;
            self.move_message(
                slot,
                path.queue,
                onward
                    .map(|destination| Header::Transit(Transit { destination, hops: 0, may_lighten: false })),
            );
        }
        Ok(())
    }
}
