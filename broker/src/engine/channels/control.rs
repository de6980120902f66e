//! What an administrator does to a channel: start, stop, reset, resolve, change and delete.

use keelmq_protocol::{Reason, Refusal};

use super::connection::announce_stop;
use super::{Channels, Due, Role, links};
use crate::engine::api::Resolution;
use crate::engine::store::Store;
use crate::engine::timers::Timer;
use crate::ids::{ChannelId, LinkId, ObjectId, QueueId};
use crate::journal::{DesiredState, Record};
use crate::objects::{ChannelDef, Kind, Namespace};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stop {
    /// Whether a sender does not wait for what is in flight, which then stays in doubt.
    pub force: bool,
    /// Whether the channel still answers calls afterwards.
    pub inactive: bool,
}

/// Refuses a channel that lacks what its type needs.
pub fn check_complete(channel: ChannelDef) -> Result<(), Refusal> {
    let kind = channel.object.kind;
    let missing = if kind.sends() && channel.transmission_queue.is_empty() {
        "XMITQ"
    } else if matches!(kind, Kind::Sender | Kind::Requester) && channel.connection_name.is_empty() {
        "CONNAME"
    } else {
        return Ok(());
    };
    Err(Refusal::new(
        Reason::ATTRIBUTE_MISSING,
        format!(
            "{channel} is an {}, and needs {missing}(...).",
            kind.keyword()
        ),
    ))
}

fn find_with_numbers<'a>(store: &'a Store, name: &str) -> Result<ChannelDef<'a>, Refusal> {
    let channel = store.catalog().find_channel(name)?;
    if channel.object.kind == Kind::ServerConnection {
        return Err(Refusal::new(
            Reason::OBJECT_TYPE_ERROR,
            format!("{channel} is for clients, and has no sequence numbers."),
        ));
    }
    Ok(channel)
}

fn check_nothing_in_doubt(store: &Store, channel: ChannelId) -> Result<(), Refusal> {
    let links = &store.state().links;
    let count = links.own(channel).map_or(0, |link| links[link].in_doubt());
    if count == 0 {
        return Ok(());
    }
    let channel = &store.catalog()[channel];
    let text = format!(
        "{channel} has {count} messages in doubt. Let it reach its receiver, which settles them, or stop it and run RESOLVE {channel} \
         with ACTION(BACKOUT) to send them again or ACTION(COMMIT) to discard them."
    );
    Err(Refusal::new(Reason::CHANNEL_IN_DOUBT, text))
}

pub fn is_running(channel: ChannelDef) -> Refusal {
    Refusal::new(
        Reason::OBJECT_IN_USE,
        format!("{channel} is running. Run STOP {channel} first."),
    )
}

impl Channels {
    pub fn after_restart(store: &mut Store) -> Self {
        let mut channels = Self::default();
        let defined: Vec<ObjectId> = store
            .catalog()
            .starting_with(Namespace::Channel, "")
            .map(|channel| channel.id)
            .collect();
        for channel in defined {
            channels.note_definition(store, channel);
        }
        channels
    }

    pub fn start(&mut self, store: &mut Store, id: ChannelId) -> Result<(), Refusal> {
        let channel = store.catalog().channel(id);
        channel.object.check_built()?;
        check_complete(channel)?;
        self.mark_started(store, id);
        Ok(())
    }

    /// Starts the channel of a triggered transmission queue, unless an administrator has stopped it.
    pub fn trigger(&mut self, store: &mut Store, queue: QueueId) {
        let queue = store.queue(queue);
        let named = &queue.trigger.data;
        let channel = self
            .senders_of(queue.name)
            .find(|channel| named.is_empty() || store.catalog()[*channel].name == *named);
        if let Some(channel) = channel
            && store.state().links.desired_state(channel) == DesiredState::Inactive
        {
            // A channel that cannot start stays inactive, and `keelmq status` reports its backlog.
            _ = self.start(store, channel);
        }
    }

    /// Returns what the channel's partners and clients are told.
    pub fn stop(&mut self, store: &mut Store, channel: ChannelId, stop: Stop) -> Refusal {
        let link = links::own_link(store, channel);
        let desired = if stop.inactive {
            DesiredState::Inactive
        } else {
            DesiredState::Stopped
        };
        links::change_link(store, link, |state| state.desired = desired);
        let why = store.stopped_by_administrator(store.catalog().channel(channel));
        announce_stop(store, channel, &why.text);
        for id in self.connections_of(channel) {
            let open = &self.open[&id];
            // Such a sender ends by itself, once its batches are confirmed.
            let quiesces = matches!(open.role, Role::Sender(_))
                && open.is_settled()
                && !stop.force
                && (open.connection.is_caller || !stop.inactive);
            if !quiesces {
                self.fail_connection(store, id, why.clone());
            }
        }
        // An error from before the stop may have been fixed long ago, and is not why the channel is stopped.
        for link in store.state().links.of(channel) {
            self.runs.entry(link).or_default().last_error = Some(why.clone());
        }
        self.due.insert(Due::Channel(channel));
        why
    }

    /// Ends the sender of a transmission queue that went with its owner, as a managed queue does.
    pub fn note_deleted_queue(&mut self, store: &mut Store, queue: QueueId) {
        let Some(channel) = self.channel_on(queue) else {
            return;
        };
        let why = Refusal::new(
            Reason::UNKNOWN_OBJECT_NAME,
            "The channel's transmission queue was deleted. Give it another XMITQ.",
        );
        for id in self.connections_of(channel) {
            self.fail_connection(store, id, why.clone());
        }
    }

    /// Makes `next` the number of the next message. The other end follows at the next handshake.
    pub fn reset(&mut self, store: &mut Store, name: &str, next: u64) -> Result<(), Refusal> {
        let channel = find_with_numbers(store, name)?.id;
        let own = links::own_link(store, channel);
        self.make_idle(store, channel)?;
        // The id lets a receiver tell this reset from one that a restored sender repeats.
        let reset_id = store.env.random.u64(1..);
        let mut links: Vec<LinkId> = store.state().links.of(channel).collect();
        if links.len() > 1 {
            links.retain(|link| *link != own);
        }
        for link in links {
            links::change_link(store, link, |state| {
                state.number = next - 1;
                state.last_bound = next - 1;
                state.batch = reset_id;
                state.was_reset = true;
            });
        }
        Ok(())
    }

    /// Returns how many messages it settled.
    pub fn resolve(
        &mut self,
        store: &mut Store,
        name: &str,
        resolution: Resolution,
    ) -> Result<u64, Refusal> {
        let channel = find_with_numbers(store, name)?;
        if !channel.object.kind.sends() {
            return Err(Refusal::new(
                Reason::OBJECT_TYPE_ERROR,
                format!(
                    "{channel} receives, and only a sender is ever in doubt. Run this at the other end."
                ),
            ));
        }
        let channel = channel.id;
        self.end_handshakes(store, channel)?;
        let link = links::own_link(store, channel);
        let state = &store.state().links[link];
        let count = state.in_doubt();
        let number = state.last_bound;
        if resolution == Resolution::Commit
            && count > 0
            && let Some(batch) = state.batch_of(number)
        {
            store.record(
                Record::Confirm {
                    link,
                    number,
                    batch,
                },
                true,
            );
        }
        store.record(Record::Unbind { link }, true);
        Ok(count)
    }

    /// A channel that is only trying to connect gives way to a command. One that runs does not.
    fn end_handshakes(&mut self, store: &mut Store, channel: ChannelId) -> Result<(), Refusal> {
        let connections = self.connections_of(channel);
        if connections
            .iter()
            .any(|id| self.open[id].connection.partner.is_some())
        {
            return Err(is_running(store.catalog().channel(channel)));
        }
        for id in connections {
            self.fail_connection(
                store,
                id,
                Refusal::new(
                    Reason::CONNECTION_BROKEN,
                    "An administrator's command ended the handshake.",
                ),
            );
        }
        Ok(())
    }

    /// Ends a channel's handshakes, and refuses if it runs or has messages in doubt.
    /// Call this before a channel is reset, deleted, or given another transmission queue.
    pub fn make_idle(&mut self, store: &mut Store, channel: ChannelId) -> Result<(), Refusal> {
        check_nothing_in_doubt(store, channel)?;
        self.end_handshakes(store, channel)
    }

    /// Call this before the channel's definition is deleted.
    pub fn forget(&mut self, store: &mut Store, channel: ChannelId) {
        for link in store.state().links.of(channel) {
            self.runs.remove(&link);
        }
        store.env.timers.cancel(Timer::Channel(channel));
        self.unlist_sender(store.catalog().channel(channel));
    }

    /// The channel that has a connection on a transmission queue.
    pub fn channel_on(&self, queue: QueueId) -> Option<ChannelId> {
        let sending = self
            .open
            .values()
            .find(|open| matches!(&open.role, Role::Sender(sender) if sender.queue() == queue))?;
        Some(sending.connection.channel)
    }

    /// Takes a sending channel from its transmission queue's list, before its definition changes or ends.
    pub fn unlist_sender(&mut self, channel: ChannelDef) {
        if let Some(senders) = self.by_xmitq.get_mut(&channel.transmission_queue) {
            senders.remove(channel.name);
            if senders.is_empty() {
                self.by_xmitq.remove(&channel.transmission_queue);
            }
        }
    }

    /// Marks as due the channels that a new or changed definition affects.
    pub fn note_definition(&mut self, store: &mut Store, changed: ObjectId) {
        let object = store.catalog().shared(changed);
        if let Some(channel) = object.as_channel() {
            if object.kind.sends() {
                self.by_xmitq
                    .entry(channel.transmission_queue.clone())
                    .or_default()
                    .insert(object.name.clone(), channel.id);
                if let Ok(queue) = store.catalog().find_queue(&channel.transmission_queue) {
                    store.touch(queue.id);
                }
            }
            self.review(store, channel.id);
        } else if object.is_transmission_queue() {
            for channel in self.senders_of(&object.name).collect::<Vec<_>>() {
                self.review(store, channel);
            }
        } else if object.kind == Kind::QueueManager {
            self.due
                .extend(self.open.keys().copied().map(Due::Connection));
        }
    }

    fn review(&mut self, store: &Store, channel: ChannelId) {
        // A channel that waits to try again tries now, since the change may be the cure.
        if let Some(run) = store
            .state()
            .links
            .own(channel)
            .and_then(|link| self.runs.get_mut(&link))
        {
            run.retries.bring_forward(store.uptime());
        }
        self.due.insert(Due::Channel(channel));
        self.due.extend(
            self.connections_of(channel)
                .into_iter()
                .map(Due::Connection),
        );
    }
}
