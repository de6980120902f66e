//! Resolves a name to its destination: through aliases, remote queues and queue manager aliases, to a local queue, a
//! transmission queue or a topic.

use std::sync::Arc;

use keelmq_protocol::{Address, Quoted, Reason, Refusal, check_topic};

use super::catalog::Catalog;
use crate::ids::{ObjectId, QueueId};
use crate::objects::{AliasConfig, BASE_TOPIC, Config, Kind, Namespace, Object, QueueDef, in_mqsc};

/// The most definitions that a name may lead through. More means a circle.
const MAX_VIA: usize = 4;

/// The aliases and remote queues that a name leads through.
type Via = [Option<ObjectId>; MAX_VIA];

#[derive(Debug, Clone)]
pub enum Destination {
    Local(QueueId),
    Remote {
        xmitq: QueueId,
        to: Arc<Address>,
    },
    /// `object` is the topic that an alias names, or else the base topic.
    Topic {
        object: ObjectId,
        string: Arc<str>,
    },
}

#[derive(Debug, Clone)]
pub struct Route {
    via: Via,
    /// The object whose rights count: the one that the caller chose, and no definition did.
    pub named: ObjectId,
    pub destination: Destination,
}

impl Route {
    pub fn to(queue: QueueId) -> Self {
        Self {
            via: Via::default(),
            named: queue.into(),
            destination: Destination::Local(queue),
        }
    }

    /// The same destination, reached through this object alone.
    pub fn behind(self, object: ObjectId) -> Self {
        let mut via = Via::default();
        via[0] = Some(object);
        Self {
            via,
            named: object,
            ..self
        }
    }

    /// The route beyond the transmission queue at which this one ends.
    pub fn onward_to(self, to: Arc<Address>) -> Self {
        match self.destination {
            Destination::Local(xmitq) => Self {
                destination: Destination::Remote { xmitq, to },
                ..self
            },
            _ => self,
        }
    }

    /// The local queue that takes the messages. A topic has none.
    pub fn queue(&self) -> Option<QueueId> {
        match self.destination {
            Destination::Local(queue) | Destination::Remote { xmitq: queue, .. } => Some(queue),
            Destination::Topic { .. } => None,
        }
    }

    pub fn topic(&self) -> Option<&Arc<str>> {
        if let Destination::Topic { string, .. } = &self.destination {
            Some(string)
        } else {
            None
        }
    }

    /// The queue and the queue manager beyond, if the route ends at a transmission queue.
    pub fn remote_address(&self) -> Option<&Arc<Address>> {
        if let Destination::Remote { to, .. } = &self.destination {
            Some(to)
        } else {
            None
        }
    }

    pub fn last(&self) -> ObjectId {
        match self.destination {
            Destination::Local(queue) | Destination::Remote { xmitq: queue, .. } => queue.into(),
            Destination::Topic { object, .. } => object,
        }
    }

    /// The object that gives a put its defaults.
    pub fn first(&self) -> ObjectId {
        self.via[0].unwrap_or(self.last())
    }

    /// Any of them may inhibit a put or a get.
    pub fn objects(&self) -> impl Iterator<Item = ObjectId> + use<> {
        self.via.into_iter().flatten().chain([self.last()])
    }

    pub fn check_gets_allowed(&self, catalog: &Catalog) -> Result<(), Refusal> {
        match self
            .objects()
            .map(|id| &catalog[id])
            .find(|object| !object.policy.allows_get)
        {
            Some(inhibited) => {
                let text = format!(
                    "{inhibited} has GET(DISABLED). Allow gets with ALTER {inhibited} GET(ENABLED)."
                );
                Err(Refusal::new(Reason::GET_INHIBITED, text))
            }
            None => Ok(()),
        }
    }

    /// The queue, if messages may be got through this route now.
    pub fn readable_queue(&self, catalog: &Catalog) -> Result<QueueId, Refusal> {
        let text = match &self.destination {
            Destination::Topic { .. } => "A topic holds no messages. Subscribe to it.".to_owned(),
            Destination::Remote { to, .. } => {
                format!(
                    "The queue is {to}, on another queue manager, and takes only puts from here. Connect there to get."
                )
            }
            // A QREMOTE that leads back here has no GET attribute, and so allows none.
            Destination::Local(queue) => match self
                .objects()
                .map(|id| &catalog[id])
                .find(|object| object.kind == Kind::RemoteQueue)
            {
                Some(remote) => format!("{remote} takes only puts. Get from {}.", catalog[*queue]),
                None => return self.check_gets_allowed(catalog).map(|()| *queue),
            },
        };
        Err(Refusal::new(Reason::OPTION_NOT_VALID_FOR_TYPE, text))
    }
}

pub fn is_here(catalog: &Catalog, qmgr: Option<&str>) -> bool {
    qmgr.is_none_or(|qmgr| qmgr.is_empty() || qmgr == catalog.qmgr().name)
}

/// The route ends at the base topic, so that an open handle keeps no other topic object from being deleted.
pub fn resolve_topic(catalog: &Catalog, topic: &str) -> Result<Route, Refusal> {
    check_topic(topic)?;
    let object = catalog.find(Namespace::Topic, BASE_TOPIC)?.id;
    Ok(Route {
        via: Via::default(),
        named: object,
        destination: Destination::Topic {
            object,
            string: topic.into(),
        },
    })
}

pub fn resolve(catalog: &Catalog, address: &Address) -> Result<Route, Refusal> {
    let mut walk = Walk {
        catalog,
        queue: &address.queue,
        qmgr: address.qmgr.as_deref(),
        via: Via::default(),
        named: None,
        is_callers_name: true,
    };
    for depth in 0..=MAX_VIA {
        if let Some(destination) = walk.step(depth)? {
            let mut route = Route {
                via: walk.via,
                named: ObjectId(0),
                destination,
            };
            route.named = walk.named.unwrap_or(route.last());
            return Ok(route);
        }
    }
    let names: Vec<String> = walk
        .via
        .iter()
        .flatten()
        .map(|id| catalog[*id].to_string())
        .collect();
    let text = format!(
        "The name leads through {}, and so on in a loop. Break the loop with ALTER QREMOTE.",
        names.join(", ")
    );
    Err(Refusal::new(Reason::REMOTE_Q_NAME_ERROR, text))
}

/// How far the resolution of one address has come.
struct Walk<'a> {
    catalog: &'a Catalog,
    queue: &'a str,
    qmgr: Option<&'a str>,
    via: Via,
    named: Option<ObjectId>,
    /// Whether `queue` is still the caller's name, and not one from an administrator's definition.
    is_callers_name: bool,
}

impl<'a> Walk<'a> {
    /// Follows one definition. None means that there is more to follow.
    fn step(&mut self, depth: usize) -> Result<Option<Destination>, Refusal> {
        let other_qmgr = self.qmgr.filter(|_| !is_here(self.catalog, self.qmgr));
        let object = match other_qmgr {
            None => self.catalog.find(Namespace::Queue, self.queue)?,
            Some(qmgr) => match self.catalog.lookup(Namespace::Queue, qmgr) {
                Some(
                    alias @ Object {
                        config: Config::Remote(remote),
                        ..
                    },
                ) if remote.queue.is_none() => alias,
                _ => return self.leave_for(qmgr, None).map(Some),
            },
        };
        if self.is_callers_name {
            self.named = Some(object.id);
        }
        if let Some(queue) = object.as_queue() {
            return Ok(Some(Destination::Local(queue.id)));
        }
        let Some(free) = self.via.get_mut(depth) else {
            return Ok(None);
        };
        *free = Some(object.id);
        match &object.config {
            Config::Alias(alias) if alias.is_for_topic => {
                return topic_of(self.catalog, object, alias).map(Some);
            }
            Config::Alias(alias) => {
                self.queue = &target_of(self.catalog, object, alias)?.name;
                self.qmgr = None;
                self.is_callers_name = false;
            }
            Config::Remote(remote) => {
                if let Some(queue) = &remote.queue {
                    self.queue = queue;
                    self.is_callers_name = false;
                } else if other_qmgr.is_none() {
                    let text = format!(
                        "{object} has no RNAME, so it stands for a queue manager. Write QUEUE@{}, or give it an RNAME.",
                        object.name
                    );
                    return Err(Refusal::new(Reason::REMOTE_Q_NAME_ERROR, text));
                }
                let names_itself = remote.queue.is_none() && remote.qmgr == object.name;
                if !is_here(self.catalog, Some(&remote.qmgr))
                    && (names_itself || remote.transmission_queue.is_some())
                {
                    let chosen = remote
                        .transmission_queue
                        .as_deref()
                        .map(|name| (object, name));
                    return self.leave_for(&remote.qmgr, chosen).map(Some);
                }
                self.qmgr = Some(&remote.qmgr);
            }
            _ => {
                return Err(Refusal::new(
                    Reason::OBJECT_TYPE_ERROR,
                    format!("{object} holds no messages. Open it to make a queue from it."),
                ));
            }
        }
        Ok(None)
    }

    /// The transmission queue is the one that a QREMOTE has `chosen`, or the one named like `qmgr`, or the default.
    fn leave_for(
        &self,
        qmgr: &str,
        chosen: Option<(&Object, &str)>,
    ) -> Result<Destination, Refusal> {
        let to = Address {
            queue: self.queue.to_owned(),
            qmgr: Some(qmgr.to_owned()),
        };
        to.check()?;
        let here = self.catalog.qmgr();
        let namesake = self
            .catalog
            .lookup(Namespace::Queue, qmgr)
            .and_then(Object::as_queue)
            .map(|queue| queue.name);
        let fallback = namesake
            .or(here.config.default_transmission_queue.as_deref())
            .map(|name| (here.object, name));
        let Some((user, name)) = chosen.or(fallback) else {
            let text = format!(
                "{} has no route to queue manager {}. Make one with DEFINE QLOCAL({}) USAGE(XMITQ) and a sender channel, or set DEFXMITQ.",
                here.name,
                Quoted(qmgr),
                in_mqsc(qmgr)
            );
            return Err(Refusal::new(Reason::UNKNOWN_REMOTE_Q_MGR, text));
        };
        Ok(Destination::Remote {
            xmitq: transmission_queue(self.catalog, user, name)?.id,
            to: Arc::new(to),
        })
    }
}

fn topic_of(
    catalog: &Catalog,
    alias: &Object,
    config: &AliasConfig,
) -> Result<Destination, Refusal> {
    let leads_nowhere = |why: Refusal| {
        Refusal::new(
            Reason::UNKNOWN_ALIAS_BASE_Q,
            format!("{alias} leads nowhere. {}", why.text),
        )
    };
    let topic = catalog
        .find(Namespace::Topic, &config.target)
        .map_err(leads_nowhere)?;
    let topic = topic.as_topic().expect("its namespace has only topics");
    check_topic(&topic.string)?;
    Ok(Destination::Topic {
        object: topic.id,
        string: topic.string.as_str().into(),
    })
}

fn target_of<'a>(
    catalog: &'a Catalog,
    alias: &Object,
    config: &AliasConfig,
) -> Result<&'a Object, Refusal> {
    match catalog.lookup(Namespace::Queue, &config.target) {
        Some(target) if matches!(target.kind, Kind::LocalQueue | Kind::RemoteQueue) => Ok(target),
        Some(target) => {
            let text = format!(
                "{alias} points to {target}. Name a local or remote queue with ALTER {alias} TARGET(name)."
            );
            Err(Refusal::new(Reason::ALIAS_BASE_Q_TYPE_ERROR, text))
        }
        None => {
            let text = format!(
                "{alias} has TARGET({}), and there is no such queue. Define it, or use ALTER {alias} TARGET(name).",
                Quoted(&config.target)
            );
            Err(Refusal::new(Reason::UNKNOWN_ALIAS_BASE_Q, text))
        }
    }
}

/// The queue that `user`'s definition needs as a transmission queue.
pub fn transmission_queue<'a>(
    catalog: &'a Catalog,
    user: &Object,
    name: &str,
) -> Result<QueueDef<'a>, Refusal> {
    let Some(object) = catalog.lookup(Namespace::Queue, name) else {
        let text = format!(
            "{user} names the transmission queue {}, and there is none. Make it with DEFINE QLOCAL({}) USAGE(XMITQ).",
            Quoted(name),
            in_mqsc(name)
        );
        return Err(Refusal::new(Reason::UNKNOWN_XMIT_Q, text));
    };
    object.as_queue().filter(|queue| queue.transmits).ok_or_else(|| {
        let text = format!("{user} needs {object} as a transmission queue. It must be a QLOCAL with USAGE(XMITQ).");
        Refusal::new(Reason::XMIT_Q_USAGE_ERROR, text)
    })
}
