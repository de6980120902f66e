//! The durable state of channels: sequence numbers, and the messages that are bound to them.
//!
//! In replay a record may name a link whose `Link` record comes later. The link then holds only its
//! bound messages, until that record replaces the rest.

use std::collections::BTreeMap;

use keelmq_storage::{Extent, Position};

use super::{MessageStatus, Slot, State, UsageKind};
use crate::ids::{ChannelId, LinkId};
use crate::journal::{DesiredState, Id, LinkState, QueuePosition};

#[derive(Debug)]
struct Link {
    state: LinkState,
    logged: Option<Extent>,
    /// By number. A non-persistent message may be gone.
    bound: BTreeMap<u64, Id>,
}

#[derive(Debug, Default)]
pub struct Links {
    links: BTreeMap<LinkId, Link>,
    by_partner: BTreeMap<(ChannelId, String), LinkId>,
}

impl Links {
    pub fn find(&self, channel: ChannelId, partner: &str) -> Option<LinkId> {
        self.by_partner.get(&(channel, partner.to_owned())).copied()
    }

    /// The link that holds the channel's desired state, and a sender's numbers.
    pub fn own(&self, channel: ChannelId) -> Option<LinkId> {
        self.find(channel, "")
    }

    pub fn desired_state(&self, channel: ChannelId) -> DesiredState {
        self.own(channel)
            .map_or(DesiredState::Inactive, |link| self[link].desired)
    }

    /// The channel's own link first, and then its partners' by name.
    pub fn of(&self, channel: ChannelId) -> impl Iterator<Item = LinkId> {
        let from_first = self.by_partner.range((channel, String::new())..);
        from_first
            .take_while(move |((owner, _), _)| *owner == channel)
            .map(|(_, link)| *link)
    }

    pub fn logged(&self, link: LinkId) -> Option<Extent> {
        self.links.get(&link)?.logged
    }

    /// Forgets what replay noted of links that were deleted. The error is a link that still binds messages.
    pub fn drop_undefined(&mut self) -> Result<(), LinkId> {
        let mut undefined = self.links.extract_if(.., |_, link| link.logged.is_none());
        undefined.try_for_each(|(id, link)| {
            if link.bound.is_empty() {
                Ok(())
            } else {
                Err(id)
            }
        })
    }

    fn entry(&mut self, link: LinkId) -> &mut Link {
        self.links.entry(link).or_insert_with(|| Link {
            state: LinkState::new(ChannelId(0), String::new()),
            logged: None,
            bound: BTreeMap::new(),
        })
    }
}

impl std::ops::Index<LinkId> for Links {
    type Output = LinkState;

    fn index(&self, link: LinkId) -> &LinkState {
        &self.links[&link].state
    }
}

impl State {
    pub(super) fn set_link(&mut self, id: LinkId, state: LinkState, logged: Option<Extent>) {
        self.note_id(id.0);
        self.links
            .by_partner
            .insert((state.channel, state.partner.clone()), id);
        let link = self.links.entry(id);
        link.state = state;
        let replaced = std::mem::replace(&mut link.logged, logged);
        self.usage.replace(UsageKind::Other, replaced, logged);
    }

    pub(super) fn delete_links(&mut self, channel: ChannelId) {
        for id in self.links.of(channel).collect::<Vec<_>>() {
            let link = self.links.links.remove(&id).expect("it was just listed");
            self.links.by_partner.remove(&(channel, link.state.partner));
            self.usage.replace(UsageKind::Other, link.logged, None);
        }
    }

    pub(super) fn begin_batch(&mut self, link: LinkId, batch: u64, first: u64) {
        self.links
            .entry(link)
            .state
            .batches
            .push_back((batch, first));
    }

    pub(super) fn bind(&mut self, link: LinkId, message: Id, number: u64, place: QueuePosition) {
        self.note_id(place.sequence());
        self.links.entry(link).state.last_bound = number;
        if let Some(slot) = self.messages.find(message) {
            self.set_place(slot, MessageStatus::Bound, place);
            self.note_binding(slot, link, number);
        }
    }

    pub(super) fn note_binding(&mut self, slot: Slot, link: LinkId, number: u64) {
        self.links
            .entry(link)
            .bound
            .insert(number, self.messages[slot].id);
        self.messages.bindings.insert(slot, (link, number));
    }

    pub(super) fn confirm(&mut self, link: LinkId, number: u64, batch: u64, end: Position) {
        let state = &mut self.links.entry(link).state;
        state.number = number;
        state.batch = batch;
        state.was_reset = false;
        while !state.batches.is_empty()
            && state
                .batches
                .get(1)
                .map_or(state.last_bound, |(_, next)| next - 1)
                <= number
        {
            state.batches.pop_front();
        }
        while let Some(first) = self
            .links
            .entry(link)
            .bound
            .first_entry()
            .filter(|first| *first.key() <= number)
        {
            if let Some(slot) = self.messages.find(first.remove()) {
                self.remove(slot, end);
            }
        }
    }

    pub(super) fn unbind(&mut self, link: LinkId, end: Position) {
        let link = self.links.entry(link);
        link.state.last_bound = link.state.number;
        link.state.batches.clear();
        for message in std::mem::take(&mut link.bound).into_values() {
            if let Some(slot) = self.messages.find(message) {
                self.messages.bindings.remove(&slot);
                self.back_out(slot, false, end);
            }
        }
    }
}
