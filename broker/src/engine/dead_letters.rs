//! Messages that cannot be delivered: the one decision on their fate, and their way back.

use keelmq_protocol::limits::MAX_REDRIVE;
use keelmq_protocol::{Address, MessageId, Reason, Redrive, Refusal};

use super::routing::Route;
use super::state::{Object, Queue, Slot};
use super::{ConnectionId, Engine, Peer, Rights};
use crate::journal::{Counts, Death, Header, Id, Record, Transit};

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
                .usable_dead_letter_queue("DEADQ", name, length, persistent)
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

    pub(super) fn usable_dead_letter_queue(
        &self,
        attribute: &str,
        name: &str,
        length: u32,
        persistent: bool,
    ) -> Result<Id, Refusal> {
        let route = self.resolve(&name.into())?;
        if route.onward.is_some() || self.state.catalog[route.path.queue].rules.transmits {
            return Err(Refusal::new(
                Reason::OBJECT_TYPE_ERROR,
                format!(
                    "{attribute}({name}) leads to another queue manager. Name a local queue with USAGE(NORMAL)."
                ),
            ));
        }
        self.check_not_for_commands(route.path.queue)?;
        // Its header takes room, even where its body is logged already.
        self.check_disk(persistent, 0)?;
        self.check_queue(&route, length.into(), persistent).map(|()| route.path.queue)
    }

    pub(super) fn death(&self, owner: &Object, why: &Refusal, intended: &Address) -> Death {
        Death {
            reason: why.reason.0,
            text: why.text.clone(),
            intended: intended.clone(),
            time: self.now.wall,
            by_qmgr: self.qmgr().name.clone(),
            by: owner.to_string(),
            backout: None,
        }
    }

    /// One record moves it, under the same id: to the back of its new queue, unless its key waits for it there.
    pub(super) fn move_message(&mut self, slot: Slot, queue: Id, header: Option<Header>, counts: Counts) {
        let (entry, is_keyed) = (&self.state.messages[slot], self.state.messages.keys.contains_key(&slot));
        let (message, priority, persistent) = (entry.id, entry.priority, entry.is_persistent());
        let sequence = match self.state.turn_of(slot) {
            Some((held_on, _, sequence)) if held_on == queue && header.is_none() => sequence,
            _ => self.state.take_ids(1).0,
        };
        let place = self.place_on(queue, priority, sequence, is_keyed && header.is_some());
        self.in_one_step(self.state.messages.report_requests.contains_key(&slot), |engine| {
            engine.record(Record::Move { message, queue, place, header, counts }, persistent);
            engine.report_arrival(message);
            engine.follow_header(message);
        });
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
        let queue = self.readable_path(connection, handle, Rights::GET)?.queue;
        let peer = self.connections[&connection].peer.clone();
        let refusals =
            messages.iter().map(|id| self.redrive_one(queue, *id, action, &peer, dry_run).err()).collect();
        self.depends_on = self.tail.end();
        Ok(refusals)
    }

    fn redrive_one(
        &mut self,
        queue: Id,
        id: MessageId,
        action: &Redrive,
        peer: &Peer,
        dry_run: bool,
    ) -> Result<(), Refusal> {
        let Some(slot) = Queue::queued_with_id(self.state.queue_key(queue), id, &self.state.messages) else {
            let text = format!("Message {id} has left {}, or somebody holds it.", self.state.catalog[queue]);
            return Err(Refusal::new(Reason::NO_MSG_AVAILABLE, text));
        };
        let (message, persistent) = (self.state.messages[slot].id, self.state.messages[slot].is_persistent());
        let here = Address::from(&self.state.catalog[queue].name);
        let address = match (action, self.state.messages.headers.get(&slot)) {
            (Redrive::Discard, _) if dry_run => return Ok(()),
            (Redrive::Discard, _) => {
                self.record(Record::Remove { message }, persistent);
                return Ok(());
            }
            (Redrive::MoveTo(address), _) => address,
            (Redrive::Replay, Some(Header::Dead(death))) => &death.intended,
            (Redrive::Replay, None) if self.state.messages.verdict(slot).is_some() => &here,
            (Redrive::Replay, _) => {
                let text = format!("Message {id} is not a dead letter. Name the queue to move it to.");
                return Err(Refusal::new(Reason::NOT_A_DEAD_LETTER, text));
            }
        };
        let route = self.resolve(address)?;
        self.authorise_route(peer, &route, Rights::PUT)?;
        if self.state.catalog[route.path.queue].name == crate::objects::COMMAND_QUEUE {
            // It would run with the authority of whoever first put it.
            self.require_administrator(peer, "move a message to the command queue")?;
        }
        // The messages that wait for it could fill its queue, and none of them can leave before it.
        let has_its_place = (route.path.queue == queue && route.onward.is_none())
            || self.state.turn_of(slot).is_some_and(|(held_on, ..)| held_on == route.path.queue);
        match self.check_queue(&route, self.state.body_length(slot).into(), persistent) {
            Err(full)
                if has_its_place && matches!(full.reason, Reason::Q_FULL | Reason::Q_SPACE_NOT_AVAILABLE) => {
            }
            checked => checked?,
        }
        self.check_disk(persistent, 0)?;
        if !dry_run {
            let Route { path, onward, .. } = route;
            self.move_message(
                slot,
                path.queue,
                onward
                    .map(|destination| Header::Transit(Transit { destination, hops: 0, may_lighten: false })),
                Counts::default(),
            );
        }
        Ok(())
    }
}
