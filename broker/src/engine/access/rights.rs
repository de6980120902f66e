//! Whether a user has a right on an object. Every protocol and every command asks here.

use keelmq_protocol::{Address, Refusal};

use super::{Access, Peer};
use crate::engine::catalog::{Catalog, filter_stem};
use crate::engine::routing::{self, Route};
use crate::engine::store::Store;
use crate::objects::{
    BASE_TOPIC, CLASS_PROFILE, Config, DEFAULT_MODEL, JMS_MODEL, Namespace, QMGR_PROFILE, Rights,
    authority_key, in_mqsc, name_specificity, profile_matches,
};

/// The rights of one user or group. The most specific profile that covers the name counts.
fn rights_of_entity(catalog: &Catalog, key: &str, name: &str) -> Rights {
    let records =
        catalog
            .starting_with(Namespace::Authority, key)
            .filter_map(|record| match &record.config {
                Config::Authority(record) if profile_matches(&record.profile, name) => Some(record),
                _ => None,
            });
    records
        .max_by_key(|record| name_specificity(&record.profile))
        .map_or(Rights::empty(), |record| record.rights)
}

impl Access {
    /// The rights of the user and of each of its groups add up.
    fn recorded_rights(
        &self,
        catalog: &Catalog,
        peer: &Peer,
        object_type: &str,
        name: &str,
    ) -> Rights {
        let user = peer.principal();
        let mut rights = rights_of_entity(
            catalog,
            &authority_key(object_type, "PRINCIPAL", user),
            name,
        );
        for group in self.groups_of(catalog, user) {
            rights |= rights_of_entity(catalog, &authority_key(object_type, "GROUP", group), name);
        }
        rights
    }

    /// The object need not exist.
    pub fn rights_on(
        &self,
        catalog: &Catalog,
        peer: &Peer,
        namespace: Namespace,
        name: &str,
    ) -> Rights {
        if peer.administers {
            return Rights::all();
        }
        let Some(object_type) = namespace.object_type() else {
            return Rights::empty();
        };
        if !catalog.qmgr().enforces_rights || peer.is_unnamed_channel {
            let is_reserved = namespace == Namespace::Queue
                && name.starts_with("SYSTEM.")
                && ![DEFAULT_MODEL, JMS_MODEL].contains(&name);
            return if is_reserved {
                Rights::empty()
            } else {
                Rights::WITHOUT_RECORDS
            };
        }
        let name = if namespace == Namespace::QueueManager {
            QMGR_PROFILE
        } else {
            name
        };
        self.recorded_rights(catalog, peer, object_type, name)
    }

    /// Any one of `needed` will do.
    pub fn authorise(
        &mut self,
        store: &mut Store,
        peer: &Peer,
        namespace: Namespace,
        name: &str,
        needed: Rights,
    ) -> Result<(), Refusal> {
        let has_right = |name| {
            self.rights_on(store.catalog(), peer, namespace, name)
                .intersects(needed)
        };
        if has_right(name) || (needed == Rights::CRT && has_right(CLASS_PROFILE)) {
            return Ok(());
        }
        Err(self.deny_right(store, peer, namespace, name, needed))
    }

    pub fn authorise_qmgr(
        &mut self,
        store: &mut Store,
        peer: &Peer,
        needed: Rights,
    ) -> Result<(), Refusal> {
        let name = store.qmgr().name.to_owned();
        self.authorise(store, peer, Namespace::QueueManager, &name, needed)
    }

    fn deny_right(
        &mut self,
        store: &mut Store,
        peer: &Peer,
        namespace: Namespace,
        name: &str,
        needed: Rights,
    ) -> Refusal {
        let noun = namespace.noun();
        let Some(object_type) = namespace.object_type() else {
            return self.deny(
                &mut store.env,
                format_args!("{peer} may not use a {noun}. Only an administrator may."),
            );
        };
        let mut cause = format!("{peer} lacks {needed} on {noun} {name}.");
        if needed.iter().count() > 1 {
            cause += " One of them is enough to open it, so keep only those that its job needs.";
        }
        if name == BASE_TOPIC {
            cause += " That covers every topic: for fewer, DEFINE TOPIC first and name that.";
        }
        cause += " Grant it with: SET AUTHREC ";
        if namespace != Namespace::QueueManager {
            cause += &format!("PROFILE({}) ", in_mqsc(name));
        }
        let user = peer.principal().replace('\'', "''");
        cause += &format!("OBJTYPE({object_type}) PRINCIPAL('{user}') AUTHADD({needed})");
        if !store.qmgr().enforces_rights {
            cause += " The first SET AUTHREC makes every user need rights, CONNECT among them.";
        }
        self.deny(&mut store.env, cause)
    }

    /// A right on any topic object at or above the string will do.
    fn has_right_on_topic(
        &self,
        catalog: &Catalog,
        peer: &Peer,
        topic: &str,
        needed: Rights,
    ) -> bool {
        catalog.lineage(topic).topics().iter().any(|object| {
            self.rights_on(catalog, peer, Namespace::Topic, object.name)
                .intersects(needed)
        })
    }

    pub fn authorise_topic(
        &mut self,
        store: &mut Store,
        peer: &Peer,
        topic: &str,
        needed: Rights,
    ) -> Result<(), Refusal> {
        if self.has_right_on_topic(store.catalog(), peer, topic, needed) {
            return Ok(());
        }
        let nearest = store.catalog().lineage(topic).nearest().name.to_owned();
        Err(self.deny_right(store, peer, Namespace::Topic, &nearest, needed))
    }

    /// The object that the caller named decides, and not what that leads to. PUT on a route to a topic means PUB.
    pub fn rights_on_route(&self, catalog: &Catalog, peer: &Peer, route: &Route) -> Rights {
        if peer.administers {
            return Rights::all();
        }
        if route
            .topic()
            .is_some_and(|topic| !self.has_right_on_topic(catalog, peer, topic, Rights::PUB))
        {
            return Rights::empty();
        }
        let named = &catalog[route.named];
        let mut rights = match &named.config {
            Config::Topic(_) => Rights::MESSAGING,
            Config::Subscription(subscription) => {
                let may_subscribe = self.has_right_on_topic(
                    catalog,
                    peer,
                    &filter_stem(&subscription.filter),
                    Rights::SUB | Rights::RESUME,
                );
                if may_subscribe {
                    Rights::GET | Rights::BROWSE | Rights::INQ
                } else {
                    Rights::empty()
                }
            }
            _ if self.makers.get(&named.id) == Some(&peer.user) => Rights::WITHOUT_RECORDS,
            _ => self.rights_on(catalog, peer, Namespace::Queue, &named.name),
        };
        if let Some(Address {
            qmgr: Some(qmgr), ..
        }) = route.remote_address().map(AsRef::as_ref)
            && named.is_transmission_queue()
        {
            rights |= self.recorded_rights(catalog, peer, "RQMNAME", qmgr);
        }
        rights
    }

    pub fn authorise_route(
        &mut self,
        store: &mut Store,
        peer: &Peer,
        route: &Route,
        needed: Rights,
    ) -> Result<(), Refusal> {
        if self
            .rights_on_route(store.catalog(), peer, route)
            .intersects(needed)
        {
            return Ok(());
        }
        if let Some(topic) = route.topic() {
            self.authorise_topic(store, peer, topic, Rights::PUB)?;
        }
        let name = store.catalog()[route.named].name.clone();
        Err(self.deny_right(store, peer, Namespace::Queue, &name, needed))
    }

    /// For what the broker puts on a user's behalf, now or later: a report or a reply.
    pub fn authorise_address(
        &mut self,
        store: &mut Store,
        peer: &Peer,
        address: &Address,
    ) -> Result<(), Refusal> {
        match routing::resolve(store.catalog(), address) {
            Ok(route) => self.authorise_route(store, peer, &route, Rights::PUT),
            Err(_) => self.authorise(store, peer, Namespace::Queue, &address.queue, Rights::PUT),
        }
    }
}
