//! What an operator is told of a channel: its state, its counters and its last error.

use keelmq_protocol::{Refusal, Terms};

use super::calls::backlog_of;
use super::run::{LinkRun, NextCall};
use super::{Channels, Open, Role};
use crate::engine::store::Store;
use crate::ids::LinkId;
use crate::journal::DesiredState;
use crate::objects::ChannelDef;
use crate::status::Latency;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChannelState {
    Inactive,
    Binding,
    Running,
    Paused,
    Retrying,
    Stopping,
    Stopped,
}

impl ChannelState {
    pub fn keyword(self) -> &'static str {
        match self {
            Self::Inactive => "INACTIVE",
            Self::Binding => "BINDING",
            Self::Running => "RUNNING",
            Self::Paused => "PAUSED",
            Self::Retrying => "RETRYING",
            Self::Stopping => "STOPPING",
            Self::Stopped => "STOPPED",
        }
    }
}

/// A channel with one of its partners, at one moment.
#[derive(Debug)]
pub struct ChannelSnapshot {
    pub state: ChannelState,
    /// The clients of an SVRCONN.
    pub clients: u64,
    pub address: String,
    pub partner: String,
    pub last_error: Option<Refusal>,
    /// The last message that is known to be delivered, and how many more are in doubt or uncommitted.
    pub last_number: u64,
    pub unconfirmed: u64,
    /// The depth of a sender's transmission queue.
    pub backlog: u64,
    pub messages: u64,
    pub bytes: u64,
    pub batches: u64,
    pub last_batch_at: Option<u64>,
    pub recent_batch_size: u64,
    pub recent_transit_micros: u64,
    pub transit: Option<Latency>,
    pub dead_letters: u64,
    pub dropped: u64,
    pub short_tries_left: u64,
    pub long_tries_left: u64,
    pub agreed: Option<Terms>,
}

impl Channels {
    /// One snapshot for each sender of a receiving channel, and else one. `clients` counts those of an SVRCONN.
    pub fn snapshots(
        &self,
        store: &Store,
        channel: ChannelDef,
        clients: u64,
    ) -> Vec<ChannelSnapshot> {
        let partners: Vec<LinkId> = store.state().links.of(channel.id).skip(1).collect();
        if partners.is_empty() {
            return vec![self.snapshot(
                store,
                channel,
                store.state().links.own(channel.id),
                clients,
            )];
        }
        partners
            .into_iter()
            .map(|link| self.snapshot(store, channel, Some(link), clients))
            .collect()
    }

    /// With its first partner.
    pub(super) fn state_of(&self, store: &Store, channel: ChannelDef) -> ChannelState {
        let links = &store.state().links;
        self.snapshot(
            store,
            channel,
            links.of(channel.id).nth(1).or(links.own(channel.id)),
            0,
        )
        .state
    }

    fn snapshot(
        &self,
        store: &Store,
        channel: ChannelDef,
        link: Option<LinkId>,
        clients: u64,
    ) -> ChannelSnapshot {
        let links = &store.state().links;
        let never_ran = LinkRun::default();
        let run_of = |link: Option<LinkId>| {
            link.and_then(|link| self.runs.get(&link))
                .unwrap_or(&never_ran)
        };
        let run = run_of(link);
        let own_run = run_of(links.own(channel.id));
        let link = link.map(|link| &links[link]);
        let open = run
            .connection
            .or(own_run.connection)
            .and_then(|id| self.open.get(&id))
            .map(Box::as_ref);
        let desired = links.desired_state(channel.id);
        let state = match open {
            _ if clients > 0 => ChannelState::Running,
            Some(open) => connected_state(open, desired, own_run.retries.next),
            None => idle_state(channel, desired, own_run.retries.next),
        };
        // A requester's failed calls belong to no sender.
        let error_of_call = own_run
            .last_error
            .as_ref()
            .filter(|_| state == ChannelState::Retrying && open.is_none());
        let shows_last_address =
            !run.address.is_empty() && (open.is_some() || channel.connection_name.is_empty());
        let sends = channel.object.kind.sends();
        let counters = &run.counters;
        ChannelSnapshot {
            state,
            clients,
            address: if shows_last_address {
                &run.address
            } else {
                &channel.connection_name
            }
            .clone(),
            partner: link
                .map(|link| &link.partner)
                .filter(|name| !name.is_empty())
                .unwrap_or(&run.partner)
                .clone(),
            last_error: error_of_call.or(run.last_error.as_ref()).cloned(),
            last_number: link.map_or(0, |link| link.number),
            unconfirmed: match open.map(|open| &open.role) {
                Some(Role::Receiver(receiver)) => receiver.uncommitted(),
                _ => link.filter(|_| sends).map_or(0, |link| link.in_doubt()),
            },
            backlog: if sends { backlog_of(store, channel) } else { 0 },
            messages: counters.messages,
            bytes: counters.bytes,
            batches: counters.batches,
            last_batch_at: counters.last_batch_at,
            recent_batch_size: counters.batch_size.get(),
            recent_transit_micros: counters.transit_micros.get(),
            transit: own_run.counters.transit.latency(),
            dead_letters: counters.dead_letters,
            dropped: counters.dropped,
            short_tries_left: channel
                .short_tries
                .saturating_sub(own_run.retries.short_tries),
            long_tries_left: channel
                .long_tries
                .saturating_sub(own_run.retries.long_tries),
            agreed: open.and_then(|open| open.connection.agreed()),
        }
    }
}

fn idle_state(channel: ChannelDef, desired: DesiredState, next: NextCall) -> ChannelState {
    let calls = desired == DesiredState::Started && channel.addresses.is_some();
    match next {
        _ if desired == DesiredState::Stopped => ChannelState::Stopped,
        NextCall::Never => ChannelState::Stopped,
        NextCall::At(_) if calls => ChannelState::Retrying,
        NextCall::Now if calls => ChannelState::Binding,
        _ => ChannelState::Inactive,
    }
}

fn connected_state(open: &Open, desired: DesiredState, next: NextCall) -> ChannelState {
    let connection = &open.connection;
    if !open.is_settled() {
        return if matches!(next, NextCall::At(_)) {
            ChannelState::Retrying
        } else {
            ChannelState::Binding
        };
    }
    if desired == DesiredState::Stopped
        || (connection.is_caller && desired == DesiredState::Inactive)
    {
        return ChannelState::Stopping;
    }
    match connection
        .our_stall
        .as_ref()
        .or(connection.their_stall.as_ref())
    {
        Some(stall) if stall.paused => ChannelState::Paused,
        Some(_) => ChannelState::Retrying,
        None => ChannelState::Running,
    }
}
