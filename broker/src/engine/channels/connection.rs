//! What a sender and a receiver both know of their connection, and can do with it.

use std::time::Duration;

use keelmq_protocol::{Address, Reason, Refusal, StallReason, Terms};
use keelmq_storage::Position;

use super::links;
use super::run::LinkRun;
use crate::engine::access::Peer;
use crate::engine::api::{ConnectionId, Event, Signal};
use crate::engine::env::{Level, News};
use crate::engine::messaging::dead_letters::{self, Undeliverable};
use crate::engine::messaging::placement::Placement;
use crate::engine::store::{Durable, Store};
use crate::engine::timers::Timer;
use crate::ids::{ChannelId, LinkId};
use crate::journal::LinkState;
use crate::objects::ChannelDef;

/// How often a channel looks again at what holds it up.
pub const RECHECK: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub struct ChannelConnection {
    pub id: ConnectionId,
    pub channel: ChannelId,
    /// A receiver has its channel's own link until it learns who sends.
    pub link: LinkId,
    /// Whether this end called.
    pub is_caller: bool,
    pub address: String,
    /// Whose rights apply to what comes in.
    pub peer: Peer,
    pub began: Duration,
    /// When a call of this end found something that listens.
    pub reached_at: Option<Duration>,
    pub ours: Terms,
    /// The version of the protocol that both ends are known to speak.
    pub version: u16,
    /// The other end's name and terms.
    pub partner: Option<(String, Terms)>,
    /// The last event waits for this, so the next must too.
    pub after: Position,
    /// What holds the channel up at this end, and at the other.
    pub our_stall: Option<StallReason>,
    pub their_stall: Option<StallReason>,
}

impl ChannelConnection {
    pub fn agreed(&self) -> Option<Terms> {
        self.partner
            .as_ref()
            .map(|(_, theirs)| self.ours.agree(*theirs))
    }

    /// Empty until the other end has sent its terms.
    pub fn partner_name(&self) -> &str {
        self.partner.as_ref().map_or("", |(name, _)| name)
    }

    pub fn send(&self, store: &mut Store, signal: Signal) {
        store.send(
            self.id,
            Durable::after(self.after, Event::Signal(Box::new(signal))),
        );
    }

    pub fn send_terms(&self, store: &mut Store) {
        self.send(
            store,
            Signal::Terms {
                qmgr: store.qmgr().name.to_owned(),
                terms: self.ours,
            },
        );
    }
}

/// A dead partner is noticed after at most 2¼ intervals, so this keeps that below 20 s whatever HBINT says.
const LONGEST_HEARTBEAT: Duration = Duration::from_secs(8);

pub fn terms_of(store: &Store, channel: ChannelDef) -> Terms {
    let heartbeat = channel
        .heartbeat
        .map_or(LONGEST_HEARTBEAT, |asked| asked.min(LONGEST_HEARTBEAT));
    let qmgr = store.qmgr();
    Terms {
        max_length: store.catalog().max_length_of(channel).min(qmgr.max_length) as u32,
        batch_size: channel.batch_size.min(qmgr.max_uncommitted) as u32,
        heartbeat: heartbeat.as_secs() as u32,
        fast: channel.is_fast,
    }
}

/// Why a connection ends.
#[derive(Debug)]
pub enum Ending {
    /// This end has no more to do.
    Goodbye,
    PartnerLeft,
    /// This end found a fault, and tells the other.
    Fault(Refusal),
    /// The other end or the network ended it.
    Broken(Refusal),
}

pub fn breach(what: &str) -> Ending {
    Ending::Fault(Refusal::new(
        Reason::PROTOCOL_ERROR,
        format!("The other end of the channel sent {what}."),
    ))
}

pub fn announce_stop(store: &mut Store, channel: ChannelId, why: &str) {
    store.env.publish(News::ChannelStopped {
        channel,
        why: why.into(),
    });
}

/// This broker's end of a connection, while a sender or a receiver works on it.
pub struct End<'a> {
    pub store: &'a mut Store,
    pub connection: &'a mut ChannelConnection,
    pub run: &'a mut LinkRun,
}

impl End<'_> {
    pub fn channel(&self) -> ChannelDef<'_> {
        self.store.catalog().channel(self.connection.channel)
    }

    pub fn link(&self) -> &LinkState {
        &self.store.state().links[self.connection.link]
    }

    pub fn change_link(&mut self, change: impl FnOnce(&mut LinkState)) {
        links::change_link(self.store, self.connection.link, change);
    }

    pub fn send(&mut self, signal: Signal) {
        self.connection.send(self.store, signal);
    }

    /// Makes every later event of the connection wait for all that is logged so far.
    pub fn wait_for_log(&mut self) {
        self.connection.after = self.store.log_end();
    }

    pub fn wake_at(&mut self, time: Duration) {
        self.store
            .env
            .timers
            .set_unless_earlier(Timer::ChannelConnection(self.connection.id), time);
    }

    pub fn wake_after(&mut self, wait: Duration) {
        self.wake_at(self.store.uptime() + wait);
    }

    pub fn note_running(&mut self) {
        self.run.partner = self.connection.partner_name().to_owned();
        self.run.address = self.connection.address.clone();
        let text = format!(
            "{} is running, with {} at {}.",
            self.channel(),
            self.run.partner,
            self.run.address
        );
        self.store.env.log(Level::Info, text);
    }

    pub fn note_error(&mut self, why: &Refusal) {
        self.run
            .note_error(self.store, self.connection.channel, why);
    }

    /// Places a message on the DEADQ, if the channel's USEDLQ allows that.
    pub fn place_dead_letter(
        &self,
        why: &Refusal,
        intended: &Address,
        length: u32,
        persistent: bool,
    ) -> Result<Placement, Refusal> {
        let channel = self.channel();
        let forbidden_by = (!channel.uses_dead_letter_queue).then_some(channel.object);
        dead_letters::place(
            self.store,
            &Undeliverable {
                why,
                intended,
                length: length.into(),
                persistent,
                by: channel.object,
                forbidden_by,
            },
        )
    }

    /// Tells the other end when what holds this end up changes.
    pub fn set_stall(&mut self, stall: Option<StallReason>) {
        if self.connection.our_stall != stall {
            let old = std::mem::replace(&mut self.connection.our_stall, stall.clone());
            self.note_stall(old.as_ref(), stall.as_ref());
            self.send(Signal::Stalled(stall));
        }
    }

    pub fn receive_stall(&mut self, stall: Option<StallReason>) {
        let stall = stall.map(|stall| StallReason {
            refusal: stall.refusal.sanitized(),
            ..stall
        });
        let old = std::mem::replace(&mut self.connection.their_stall, stall.clone());
        self.note_stall(old.as_ref(), stall.as_ref());
    }

    pub fn note_stall(&mut self, old: Option<&StallReason>, new: Option<&StallReason>) {
        let Some(new) = new else { return };
        self.note_error(&new.refusal);
        // A message that has no way out stops the channel, as far as its users can tell.
        if !new.paused && old.is_none_or(|old| old.paused) {
            announce_stop(self.store, self.connection.channel, &new.refusal.text);
        }
    }
}
