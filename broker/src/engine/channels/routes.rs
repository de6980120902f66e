//! This broker's part of a route: the objects that a message passes here, and whom to ask for the rest.

use std::collections::BTreeSet;

use keelmq_protocol::{Address, Intent, Reason, Refusal, RouteStep};

use super::calls::{Partner, called_channel, join_signal};
use super::{ChannelState, Channels};
use crate::engine::access::{Access, Peer};
use crate::engine::api::{ConnectionId, Signal};
use crate::engine::messaging::placement::check_hops;
use crate::engine::messaging::placement::{self, Candidate};
use crate::engine::routing::{self, Destination};
use crate::engine::store::Store;
use crate::ids::{ChannelId, QueueId};
use crate::journal::DesiredState;
use crate::objects::{ChannelDef, Config, Kind, Namespace, Object, Rights};

/// The most client channels that are listed at the end of a route.
const MAX_CLIENT_CHANNELS: usize = 32;

#[derive(Debug)]
pub struct Trace {
    pub steps: Vec<RouteStep>,
    /// The next broker, and the address as it will get it.
    pub rest: Option<(Onward, Address)>,
}

/// How to reach the other end of a channel.
#[derive(Debug)]
pub enum Onward {
    /// On a connection of its own, so that a stopped channel answers too.
    Call { partner: Partner, join: Box<Signal> },
    /// Over the channel's connection, because only the other end can call.
    Connection(ConnectionId),
}

impl Channels {
    pub fn reach_partner(&self, store: &Store, channel: ChannelDef) -> Result<Onward, Refusal> {
        if let Some(partner) = Partner::of(channel) {
            return Ok(Onward::Call {
                partner,
                join: Box::new(join_signal(store, channel, Intent::Probe)),
            });
        }
        self.connections_of(channel.id).pop().map(Onward::Connection).ok_or_else(|| {
            let text = format!("{channel} has no CONNAME, and its partner is not connected. Start the channel from the other end.");
            Refusal::new(Reason::CHANNEL_NOT_AVAILABLE, text)
        })
    }
}

/// Follows an address as a put by `peer` would.
pub struct Tracer<'a> {
    pub store: &'a Store,
    pub access: &'a Access,
    pub channels: &'a Channels,
    pub peer: &'a Peer,
    /// Gives the channels of the clients that read a queue now.
    pub channels_reading: &'a dyn Fn(QueueId) -> BTreeSet<ChannelId>,
}

impl Tracer<'_> {
    /// The route of a message that has come through the channel `name`, after `hops` others.
    pub fn trace_from_channel(
        &self,
        name: &str,
        address: Option<&Address>,
        hops: u8,
    ) -> Result<Trace, Refusal> {
        let channel = called_channel(
            self.store,
            name,
            if address.is_some() {
                Intent::Send
            } else {
                Intent::Probe
            },
        )?;
        Ok(self.trace(Some(channel.id), address, hops.saturating_add(1)))
    }

    /// `entry` is the channel by which the message comes in, and `crossed` counts the channels behind it.
    pub fn trace(&self, entry: Option<ChannelId>, address: Option<&Address>, crossed: u8) -> Trace {
        let entry = entry.map(|channel| &self.store.catalog()[channel]);
        let mut steps: Vec<RouteStep> = entry
            .into_iter()
            .chain([self.store.qmgr().object])
            .map(|object| self.step(object))
            .collect();
        let rest = address.map_or(Ok(None), |address| {
            self.follow(address, crossed, &mut steps)
        });
        let rest = rest.unwrap_or_else(|problem| {
            steps
                .last_mut()
                .expect("the queue manager is a step")
                .problem = Some(problem);
            None
        });
        Trace { steps, rest }
    }

    fn follow(
        &self,
        address: &Address,
        crossed: u8,
        steps: &mut Vec<RouteStep>,
    ) -> Result<Option<(Onward, Address)>, Refusal> {
        let catalog = self.store.catalog();
        let route = routing::resolve(catalog, address)?;
        if !self
            .access
            .rights_on_route(catalog, self.peer, &route)
            .intersects(Rights::PUT | Rights::INQ)
        {
            let text = format!(
                "The user may not put to {address}. A real put would log the command that grants it."
            );
            return Err(Refusal::new(Reason::NOT_AUTHORIZED, text));
        }
        steps.extend(route.objects().map(|object| self.step(&catalog[object])));
        if route.topic().is_some() && crossed == 0 {
            return Ok(None);
        }
        let last = steps.last_mut().expect("the queue is a step");
        match placement::check_queue(self.store, &route, Candidate::new(0, false)) {
            Err(refusal)
                if matches!(
                    refusal.reason,
                    Reason::Q_FULL | Reason::Q_SPACE_NOT_AVAILABLE
                ) =>
            {
                last.note = Some("It is full now.".into())
            }
            checked => last.problem = checked.err(),
        }
        match &route.destination {
            Destination::Topic { .. } => Ok(None),
            Destination::Local(queue) => {
                steps.extend(self.reader_channels(*queue));
                steps.extend(self.queues_for_failures(*queue));
                Ok(None)
            }
            Destination::Remote { xmitq, to } => {
                check_hops(self.store, crossed)?;
                let channel = self.sender_of(*xmitq)?;
                steps.push(self.step(channel.object));
                Ok(Some((
                    self.channels.reach_partner(self.store, channel)?,
                    Address::clone(to),
                )))
            }
        }
    }

    /// It prefers a channel that is started.
    fn sender_of(&self, xmitq: QueueId) -> Result<ChannelDef<'_>, Refusal> {
        let queue = self.store.queue(xmitq);
        let senders = self
            .channels
            .senders_of(queue.name)
            .map(|channel| self.store.catalog().channel(channel));
        let is_idle = |channel: &ChannelDef| {
            matches!(
                self.channels.state_of(self.store, *channel),
                ChannelState::Stopped | ChannelState::Inactive
            )
        };
        senders.min_by_key(is_idle).ok_or_else(|| {
            let text = format!("No channel empties {queue}. Make one with DEFINE CHANNEL, CHLTYPE(SDR), CONNAME and XMITQ({}).", queue.name);
            Refusal::new(Reason::UNKNOWN_CHANNEL_NAME, text)
        })
    }

    /// The channels of the clients that read the queue now, and then those that an administrator defined.
    fn reader_channels(&self, queue: QueueId) -> impl Iterator<Item = RouteStep> {
        let in_use = (self.channels_reading)(queue);
        let channels = self
            .store
            .catalog()
            .starting_with(Namespace::Channel, "")
            .filter_map(Object::as_channel);
        let mut channels: Vec<(bool, ChannelDef)> = channels
            .filter(|channel| channel.object.kind == Kind::ServerConnection)
            .map(|channel| (!in_use.contains(&channel.id), channel))
            .filter(|(optional, channel)| !optional || !channel.name.starts_with("SYSTEM."))
            .collect();
        channels.sort_by_key(|(optional, _)| *optional);
        channels
            .into_iter()
            .take(MAX_CLIENT_CHANNELS)
            .map(|(optional, channel)| RouteStep {
                optional,
                ..self.step(channel.object)
            })
    }

    /// The backout queue and the dead-letter queue. A message that fails needs one of them to take it.
    fn queues_for_failures(&self, queue: QueueId) -> Vec<RouteStep> {
        let catalog = self.store.catalog();
        let named = [
            ("BOQNAME", &self.store.queue(queue).config.backout_queue),
            ("DEADQ", &self.store.qmgr().config.dead_letter_queue),
        ];
        let mut seen = vec![queue];
        let mut steps = Vec::new();
        for (attribute, name) in named {
            if let Some(name) = name
                && let Ok(route) = routing::resolve(catalog, &name.into())
                && let Destination::Local(found) = route.destination
                && !seen.contains(&found)
            {
                seen.push(found);
                steps.push(RouteStep {
                    optional: true,
                    note: Some(format!("the {attribute}, for a message that fails")),
                    ..self.step(&catalog[found])
                });
            }
        }
        steps
    }

    fn step(&self, object: &Object) -> RouteStep {
        let max_length = match &object.config {
            Config::Qmgr(qmgr) => Some(qmgr.max_length),
            Config::Queue(queue) => Some(queue.max_length),
            _ => object
                .as_channel()
                .map(|channel| self.store.catalog().max_length_of(channel)),
        };
        RouteStep {
            qmgr: self.store.qmgr().name.to_owned(),
            object: object.in_alter(),
            max_length: max_length.map(|length| length as u32),
            optional: false,
            note: object
                .as_channel()
                .and_then(|channel| self.why_messages_wait(channel)),
            problem: None,
        }
    }

    fn why_messages_wait(&self, channel: ChannelDef) -> Option<String> {
        let is_started =
            self.store.state().links.desired_state(channel.id) == DesiredState::Started;
        match self.channels.state_of(self.store, channel) {
            state @ (ChannelState::Stopped | ChannelState::Retrying | ChannelState::Paused) => {
                Some(format!(
                    "It is {}, so messages wait: see DISPLAY CHSTATUS.",
                    state.keyword()
                ))
            }
            ChannelState::Inactive if channel.object.kind == Kind::Sender && !is_started => Some(
                format!("It is not started, so messages wait: run START {channel}."),
            ),
            _ => None,
        }
    }
}
